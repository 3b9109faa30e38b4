"""The OpenHands SDK, which exports its spans through Laminar's library."""

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, Harness, Settings
from tools.harnesses.model.exchange import Call

HARNESS = Harness(
    name="openhands",
    title="OpenHands",
    installer="pip",
    packages=("openhands-sdk", "openhands-tools"),
    skills="skills",
    command=("python", "openhands_team.py"),
    tracing=Settings(
        {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{OTLP_URL}/v1/traces",
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        }
    ),
    scripting=Settings(
        {
            "MODEL": "scripted",
            "OPENAI_BASE_URL": f"{MODEL_URL}/v1",
            "OPENAI_API_KEY": KEY,
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "DO_NOT_TRACK": "1",
        }
    ),
    load=lambda skill: [Call("invoke_skill", {"name": skill})],
    run_script=lambda skill, script, arguments: Call(
        "terminal", {"command": f"sh skills/{skill}/{script} {arguments}"}
    ),
    delegate=lambda task: [Call("task", {"prompt": task, "subagent_type": "helper"})],
    id_patterns=(r"object at 0x([0-9a-f]{12})",),
)
