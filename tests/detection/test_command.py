"""Agent and protocol definitions passed to `analyze`."""

import json

from tests.detection.builders import (
    build_call_context,
    build_llm_call,
    build_system_message,
    build_tool_call,
)
from tests.support.command import run_cli


def run_analyze(*options, spans):
    process = run_cli(
        "analyze", "-", "--format", "json", *options, stdin=json.dumps(build_call_context(*spans))
    )
    assert (process.returncode, process.stderr) == (0, "")
    (session,) = json.loads(process.stdout)["sessions"]
    return session


def test_definitions_are_the_fallback_for_unrecorded_prompts():
    prompt = [build_system_message("You have no skills today."), {"role": "user", "content": "Hi"}]
    spans = [build_llm_call(None, agent="api"), build_llm_call(prompt, agent="lead")]
    session = run_analyze("--agents", "examples/project", spans=spans)

    assert (session["protocolsEnabled"], session["protocolsActivated"]) == (["concord"], [])
    (concord,) = session["protocols"]
    assert (concord["enabledEvidence"], concord["agentsEnabled"]) == ("definition", ["api"])


def test_a_declared_protocol_is_detected_and_measured():
    command = {"command": "python /skills/handoff-giver/scripts/hand.py"}
    spans = [
        build_tool_call("execute", command, {"exit_code": code, "stdout": ""}) for code in (1, 0)
    ]
    session = run_analyze("--protocol", "examples/protocol.yaml", spans=spans)

    (handoff,) = session["protocols"]
    assert (handoff["name"], handoff["agentsActivated"]) == ("handoff", ["lead"])
    assert {m["name"]: m.get("value") for m in handoff["metrics"]} == {
        "AgentsActivated": 1,
        "ScriptCalls": 2,
        "ScriptFailures": 1,
        "TokensWhileActive": None,
        "HandoffAcknowledged": None,
    }
