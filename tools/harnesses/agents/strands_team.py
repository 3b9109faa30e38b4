"""A lead and a helper in Strands. Running it again continues the conversation."""

import os
import sys

from strands import Agent, AgentSkills
from strands.models.openai import OpenAIModel
from strands.session import FileSessionManager
from strands.telemetry import StrandsTelemetry

StrandsTelemetry().setup_otlp_exporter()


def agent(name, **options):
    return Agent(
        name=name,
        model=OpenAIModel(model_id=os.environ["MODEL"]),
        system_prompt="You plan releases.",
        plugins=[AgentSkills(skills="./skills")],
        **options,
    )


lead = agent(
    "lead",
    tools=[agent("helper").as_tool()],
    session_manager=FileSessionManager("release-day", storage_dir="history"),
    trace_attributes={"session.id": "release-day"},
)
lead(sys.argv[1])
