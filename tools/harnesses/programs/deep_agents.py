"""Deep Agents, traced by LangSmith's OpenTelemetry bridge."""

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, PROJECT, Harness, Settings
from tools.harnesses.model.exchange import Call

_SKILLS = f"{PROJECT}/skills"


def _build_script_call(skill: str, script: str, arguments: str) -> Call:
    return Call("execute", {"command": f"sh {_SKILLS}/{skill}/{script} {arguments}"})


HARNESS = Harness(
    name="deep-agents",
    title="Deep Agents",
    installer="pip",
    packages=("deepagents", "langsmith[otel]", "langgraph-checkpoint-sqlite"),
    skills="skills",
    command=("python", "deep_team.py"),
    tracing=Settings(
        {
            "LANGSMITH_TRACING": "true",
            "LANGSMITH_TRACING_MODE": "otel",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{OTLP_URL}/v1/traces",
        }
    ),
    scripting=Settings(
        {"MODEL": "anthropic:scripted", "ANTHROPIC_BASE_URL": MODEL_URL, "ANTHROPIC_API_KEY": KEY}
    ),
    load=lambda skill: [Call("read_file", {"file_path": f"{_SKILLS}/{skill}/SKILL.md"})],
    run_script=_build_script_call,
    preserved_patterns=(
        r"^## Skills System$",
        r"^\*\*(Available Skills|How to Use Skills).*",
        r"^(@@ lines|\[Command ).*",
    ),
    caveats="LangGraph's binary checkpoints cannot be analysed.",
    delegate=lambda task: [Call("task", {"subagent_type": "helper", "description": task})],
)
