"""Codex with a model that it does not know, which calls each tool directly."""

import json
from dataclasses import replace

from tools.harnesses.model.exchange import Call, Request
from tools.harnesses.programs import codex

_AGENT_TOOLS = "multi_agent_v1"
_COMMAND = (*codex.HARNESS.command, "--model", "scripted")


def _build_shell_call(command: str) -> Call:
    return Call("exec_command", {"cmd": command, "login": False})


def _build_script_call(skill: str, script: str, arguments: str) -> Call:
    return _build_shell_call(f"sh {codex.SKILLS}/{skill}/{script} {arguments}")


def _build_wait_call(request: Request) -> Call:
    outputs = [item["output"] for item in request.body["input"] if "output" in item]
    return Call("wait_agent", {"targets": [json.loads(outputs[-1])["agent_id"]]}, _AGENT_TOOLS)


HARNESS = replace(
    codex.HARNESS,
    name="codex-direct",
    title="Codex with another model",
    variant_of="Codex",
    command=_COMMAND,
    resume=(*_COMMAND, "resume", "--last"),
    load=lambda skill: [_build_shell_call(f"cat {codex.SKILLS}/{skill}/SKILL.md")],
    run_script=_build_script_call,
    delegate=lambda task: [Call("spawn_agent", {"message": task}, _AGENT_TOOLS), _build_wait_call],
)
