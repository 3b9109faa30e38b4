"""Gemini CLI."""

import json

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, PROJECT, Harness, Settings
from tools.harnesses.model.exchange import Call

_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
}


def _build_script_call(skill: str, script: str, arguments: str) -> Call:
    command = f"sh {PROJECT}/.gemini/skills/{skill}/{script} {arguments}"
    return Call("run_shell_command", {"command": command})


HARNESS = Harness(
    name="gemini-cli",
    title="Gemini CLI",
    installer="npm",
    packages=("@google/gemini-cli",),
    skills=".gemini/skills",
    command=("gemini", "--yolo", "--prompt"),
    resume=("gemini", "--yolo", "--resume", "latest", "--prompt"),
    tracing=Settings(
        {
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            "GEMINI_TELEMETRY_ENABLED": "true",
            "GEMINI_TELEMETRY_TRACES_ENABLED": "true",
            "GEMINI_TELEMETRY_LOG_PROMPTS": "true",
            "GEMINI_TELEMETRY_OTLP_PROTOCOL": "http",
            "GEMINI_TELEMETRY_OTLP_ENDPOINT": OTLP_URL,
        }
    ),
    scripting=Settings(
        {"GOOGLE_GEMINI_BASE_URL": MODEL_URL, "GEMINI_API_KEY": KEY},
        {"~/.gemini/settings.json": json.dumps(_SETTINGS) + "\n"},
    ),
    load=lambda skill: [Call("activate_skill", {"name": skill})],
    run_script=_build_script_call,
    delegate=lambda task: [Call("invoke_agent", {"agent_name": "generalist", "prompt": task})],
    report=lambda answer: Call("complete_task", {"result": {"response": answer}}),
    preserved_patterns=(
        r"^# Available Agent Skills$",
        r"^\s*</?available_resources>$",
        r"^(Output: |Process Group |params/).*",
    ),
    answer_side_call=lambda request: (
        None
        if request.has_tools
        else ("routing", '{"complexity_reasoning": "Scripted.", "complexity_score": 1}')
    ),
    caveats="The history has no listing.",
    prerequisites="`--yolo` runs every tool call without asking, so that the skill can load.",
    history_directory="~/.gemini",
    history=("tmp/*/chats/**/*",),
)
