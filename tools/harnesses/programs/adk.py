"""Google's Agent Development Kit, with its skill toolset."""

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, Harness, Settings
from tools.harnesses.model.exchange import Call


def _build_script_call(skill: str, script: str, arguments: str) -> Call:
    parameters = {"skill_name": skill, "file_path": script, "args": arguments.split()}
    return Call("run_skill_script", parameters)


HARNESS = Harness(
    name="adk",
    title="Google ADK",
    installer="pip",
    packages=("google-adk", "opentelemetry-exporter-otlp-proto-http"),
    skills="skills",
    command=("python", "adk_team.py"),
    tracing=Settings(
        {
            "OTEL_EXPORTER_OTLP_ENDPOINT": OTLP_URL,
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true",
        }
    ),
    scripting=Settings(
        {"MODEL": "gemini-scripted", "GOOGLE_GEMINI_BASE_URL": MODEL_URL, "GOOGLE_API_KEY": KEY}
    ),
    listing_calls=(Call("list_skills", {}),),
    load=lambda skill: [Call("load_skill", {"skill_name": skill})],
    run_script=_build_script_call,
    delegate=lambda task: [Call("helper", {"request": task})],
    history_directory="history",
    history=("*.db",),
)
