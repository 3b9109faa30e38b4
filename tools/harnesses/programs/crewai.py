"""CrewAI, traced by OpenInference."""

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, Harness, Settings
from tools.harnesses.model.exchange import Call

HARNESS = Harness(
    name="crewai",
    title="CrewAI",
    installer="pip",
    python="python3.13",
    packages=(
        "crewai",
        "openinference-instrumentation-crewai",
        "openinference-instrumentation-openai",
        "opentelemetry-sdk",
        "opentelemetry-exporter-otlp-proto-http",
    ),
    skills="skills",
    command=("python", "crewai_team.py"),
    tracing=Settings({"OTEL_EXPORTER_OTLP_ENDPOINT": OTLP_URL}),
    scripting=Settings(
        {
            "MODEL": "scripted",
            "OPENAI_BASE_URL": f"{MODEL_URL}/v1",
            "OPENAI_API_KEY": KEY,
            "CREWAI_DISABLE_TELEMETRY": "true",
            "CREWAI_DISABLE_TRACKING": "true",
            "CREWAI_DISABLE_VERSION_CHECK": "true",
            "CREWAI_TRACING_ENABLED": "false",
        }
    ),
    load=lambda skill: [Call("load_skill", {"skill_name": skill})],
    delegate=lambda task: [
        Call("delegate_work_to_coworker", {"task": task, "context": "", "coworker": "helper"})
    ],
    prerequisites="CrewAI needs Python 3.13 or older.",
    caveats="OpenInference writes the spans. CrewAI has no tool that runs a skill's script.",
)
