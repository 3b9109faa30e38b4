"""Codex with its default model, which reaches the shell by writing JavaScript."""

import json

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, PROJECT, Harness, Settings
from tools.harnesses.model.exchange import Call

SKILLS = f"{PROJECT}/.agents/skills"
_MODEL = f"""\
model_provider = "scripted"
sandbox_mode = "danger-full-access"

[model_providers.scripted]
name = "scripted"
base_url = "{MODEL_URL}/v1"
env_key = "SCRIPTED_API_KEY"

"""
_OTEL = f"""\
[otel]
log_user_prompt = true
exporter.otlp-http = {{ endpoint = "{OTLP_URL}/v1/logs", protocol = "json" }}
trace_exporter.otlp-http = {{ endpoint = "{OTLP_URL}/v1/traces", protocol = "json" }}
"""


def _build_shell_call(command: str) -> Call:
    arguments = f"{{ cmd: {json.dumps(command)}, login: false }}"
    return Call("exec", f"const result = await tools.exec_command({arguments});\ntext(result);")


def _build_delegation_calls(task: str) -> list[Call]:
    spawn = Call("spawn_agent", {"task_name": "helper", "message": task}, "collaboration")
    return [spawn, Call("wait_agent", {}, "collaboration")]


def _is_conversation_span(span: dict) -> bool:
    keys = [attribute["key"] for attribute in span.get("attributes", [])]
    return bool(span.get("events")) or any("usage" in key for key in keys)


HARNESS = Harness(
    name="codex",
    title="Codex",
    installer="npm",
    packages=("@openai/codex",),
    skills=".agents/skills",
    command=("codex", "exec", "--skip-git-repo-check"),
    resume=("codex", "exec", "--skip-git-repo-check", "resume", "--last"),
    tracing=Settings(files={"~/.codex/config.toml": _OTEL}),
    scripting=Settings({"SCRIPTED_API_KEY": KEY}, {"~/.codex/config.toml": _MODEL}),
    load=lambda skill: [_build_shell_call(f"cat {SKILLS}/{skill}/SKILL.md")],
    run_script=lambda skill, script, arguments: _build_shell_call(
        f"sh {SKILLS}/{skill}/{script} {arguments}"
    ),
    delegate=_build_delegation_calls,
    keep_span=_is_conversation_span,
    preserved_patterns=(
        r"^#+ (Skills|Skill roots|Available skills)$",
        r"^- `r\d+` = .*",
        r"^- [\w-]+: (?=.*\(file: )|\(file: [^)]*\)$",
        r"^(Chunk ID|Wall time|Process exited|Original token count|Output:).*",
    ),
    id_patterns=(r'(?:Chunk ID: |chunk_id\\*":\\*")([0-9a-f]{6})', r'"agent_nickname":"(\w+)"'),
    caveats="Only the history has the listing.",
    history_directory="~/.codex",
    history=("sessions/**/*",),
)
