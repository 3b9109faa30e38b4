"""A lead and a helper in Pydantic AI. Running it again continues the conversation."""

import os
import sys
from pathlib import Path

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent, ModelMessagesTypeAdapter
from pydantic_ai_skills import SkillsCapability

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
Agent.instrument_all()


def create_agent(name, *tools):
    return Agent(
        f"openai-chat:{os.environ['MODEL']}",
        name=name,
        instructions="You plan releases.",
        capabilities=[SkillsCapability("skills")],
        tools=tools,
    )


async def delegate_to_helper(task: str) -> str:
    return (await create_agent("helper").run(task)).output


path = Path("messages.json")
history = ModelMessagesTypeAdapter.validate_json(path.read_bytes()) if path.exists() else None
result = create_agent("lead", delegate_to_helper).run_sync(sys.argv[1], message_history=history)
path.write_bytes(result.all_messages_json())
print(result.output)
