"""Strands Agents, with its skills plugin."""

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, Harness, Settings
from tools.harnesses.model.exchange import Call

HARNESS = Harness(
    name="strands",
    title="Strands",
    installer="pip",
    packages=("strands-agents[otel,openai]",),
    skills="skills",
    command=("python", "strands_team.py"),
    tracing=Settings({"OTEL_EXPORTER_OTLP_ENDPOINT": OTLP_URL}),
    scripting=Settings(
        {"MODEL": "scripted", "OPENAI_BASE_URL": f"{MODEL_URL}/v1", "OPENAI_API_KEY": KEY}
    ),
    load=lambda skill: [Call("skills", {"skill_name": skill})],
    delegate=lambda task: [Call("helper", {"input": task})],
    history_directory="history",
    history=("**/*",),
    caveats="Skill scripts are untested, because the core package cannot run them.",
)
