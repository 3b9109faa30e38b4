"""Pydantic AI, with each skill as a deferred capability."""

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, Harness, Settings
from tools.harnesses.model.exchange import Call


def _build_script_call(skill: str, script: str, arguments: str) -> Call:
    # The tool accepts only named options.
    options = {f"vote{index}": word for index, word in enumerate(arguments.split(), 1)}
    return Call("run_skill_script", {"skill_name": skill, "script_name": script, "args": options})


HARNESS = Harness(
    name="pydantic-ai",
    title="Pydantic AI",
    installer="pip",
    packages=(
        "pydantic-ai-slim[openai]",
        "pydantic-ai-skills",
        "opentelemetry-sdk",
        "opentelemetry-exporter-otlp-proto-http",
    ),
    skills="skills",
    command=("python", "pydantic_team.py"),
    tracing=Settings({"OTEL_EXPORTER_OTLP_ENDPOINT": OTLP_URL}),
    scripting=Settings(
        {"MODEL": "scripted", "OPENAI_BASE_URL": f"{MODEL_URL}/v1", "OPENAI_API_KEY": KEY}
    ),
    load=lambda skill: [Call("load_capability", {"id": skill})],
    run_script=_build_script_call,
    delegate=lambda task: [Call("delegate_to_helper", {"task": task})],
    preserved_patterns=(r"^</?pyai:context\b[^<>]*>$", r"^No capability found with id"),
    id_patterns=(r"<skills_capability:([0-9a-f]{6})>",),
    caveats="Every deferred capability counts as a skill.",
)
