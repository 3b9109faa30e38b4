"""The OpenAI Agents SDK, with its sandbox's skills, traced by OpenInference."""

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, Harness, Settings
from tools.harnesses.model.exchange import Call


def _build_shell_call(command: str) -> Call:
    return Call("exec_command", {"cmd": command, "login": False})


def _build_load_calls(skill: str) -> list[Call]:
    # The tool only copies the skill into the sandbox.
    return [
        Call("load_skill", {"skill_name": skill}),
        _build_shell_call(f"cat .agents/{skill}/SKILL.md"),
    ]


HARNESS = Harness(
    name="openai-agents",
    title="OpenAI Agents SDK",
    installer="pip",
    packages=(
        "openai-agents",
        "openinference-instrumentation-openai-agents",
        "opentelemetry-sdk",
        "opentelemetry-exporter-otlp-proto-http",
    ),
    skills="skills",
    command=("python", "openai_team.py"),
    tracing=Settings({"OTEL_EXPORTER_OTLP_ENDPOINT": OTLP_URL}),
    scripting=Settings(
        {"MODEL": "scripted", "OPENAI_BASE_URL": f"{MODEL_URL}/v1", "OPENAI_API_KEY": KEY}
    ),
    load=_build_load_calls,
    failed_load_is_fatal=True,
    run_script=lambda skill, script, arguments: _build_shell_call(
        f"sh .agents/{skill}/{script} {arguments}"
    ),
    delegate=lambda task: [Call("helper", {"input": task})],
    history_directory="history",
    history=("*.db",),
    preserved_patterns=(
        r"^## Skills$",
        r"^### (Available skills|Lazy loading)$",
        r"^(Wall time|Process exited).*",
    ),
    id_patterns=(r"Chunk ID: ([0-9a-f]{6})",),
    caveats="The SDK has no OpenTelemetry of its own; OpenInference writes the spans.",
)
