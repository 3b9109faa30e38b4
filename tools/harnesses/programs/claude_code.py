"""Claude Code."""

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, PROJECT, Harness, Settings
from tools.harnesses.model.exchange import Call

_SETTINGS = (
    '{"permissions": {"defaultMode": "default", "allow": ["Skill", "Agent", "Bash(sh *)"]}}\n'
)


def _build_script_call(skill: str, script: str, arguments: str) -> Call:
    command = f"sh {PROJECT}/.claude/skills/{skill}/{script} {arguments}"
    return Call("Bash", {"command": command})


HARNESS = Harness(
    name="claude-code",
    title="Claude Code",
    installer="npm",
    packages=("@anthropic-ai/claude-code",),
    skills=".claude/skills",
    command=("claude", "--print"),
    resume=("claude", "--continue", "--print"),
    tracing=Settings(
        {
            "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
            "CLAUDE_CODE_ENHANCED_TELEMETRY_BETA": "1",
            "OTEL_TRACES_EXPORTER": "otlp",
            "OTEL_LOGS_EXPORTER": "otlp",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
            "OTEL_EXPORTER_OTLP_ENDPOINT": OTLP_URL,
            "OTEL_LOG_USER_PROMPTS": "1",
            "OTEL_LOG_TOOL_DETAILS": "1",
            "OTEL_LOG_TOOL_CONTENT": "1",
            "OTEL_LOG_RAW_API_BODIES": "1",
        }
    ),
    scripting=Settings(
        {"ANTHROPIC_BASE_URL": MODEL_URL, "ANTHROPIC_API_KEY": KEY},
        {"~/.claude/settings.json": _SETTINGS},
    ),
    load=lambda skill: [Call("Skill", {"skill": skill})],
    run_script=_build_script_call,
    delegate=lambda task: [
        Call(
            "Agent",
            {
                "subagent_type": "general-purpose",
                "description": "Vote",
                "prompt": task,
                "run_in_background": False,
            },
        )
    ],
    answer_side_call=lambda request: None if request.has_tools else ("title", "Release day"),
    preserved_patterns=(
        r"^The following skills are available.*",
        r"^- [a-z][\w:-]*: ",
        r"^agentId: \w+",
    ),
    history_directory="~/.claude",
    history=("projects/**/*",),
)
