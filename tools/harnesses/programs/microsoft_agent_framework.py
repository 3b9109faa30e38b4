"""Microsoft Agent Framework, with its skills provider."""

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, Harness, Settings
from tools.harnesses.model.exchange import Call

HARNESS = Harness(
    name="agent-framework",
    title="Microsoft Agent Framework",
    installer="pip",
    packages=(
        "agent-framework-core",
        "agent-framework-openai",
        "opentelemetry-sdk",
        "opentelemetry-instrumentation-logging",
        "opentelemetry-exporter-otlp-proto-http",
    ),
    skills="skills",
    command=("python", "microsoft_team.py"),
    tracing=Settings(
        {
            "OTEL_EXPORTER_OTLP_ENDPOINT": OTLP_URL,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "ENABLE_SENSITIVE_DATA": "true",
        }
    ),
    scripting=Settings(
        {
            "MODEL": "scripted",
            "OPENAI_BASE_URL": f"{MODEL_URL}/v1",
            "OPENAI_API_KEY": KEY,
            "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
        }
    ),
    load=lambda skill: [Call("load_skill", {"skill_name": skill})],
    run_script=lambda skill, script, arguments: Call(
        "run_skill_script", {"skill_name": skill, "script_name": script, "args": arguments.split()}
    ),
    delegate=lambda task: [Call("helper", {"task": task})],
)
