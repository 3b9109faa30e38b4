"""A lead and a helper in CrewAI. Each run adds a task to the same session."""

import os
import sys
from pathlib import Path

from crewai import LLM, Agent, Crew, Task
from openinference.instrumentation import using_session
from openinference.instrumentation.crewai import CrewAIInstrumentor
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
CrewAIInstrumentor().instrument(tracer_provider=provider)
OpenAIInstrumentor().instrument(tracer_provider=provider)


def create_agent(role, **options):
    return Agent(
        role=role,
        goal="Ship it.",
        backstory="You plan releases.",
        llm=LLM(model=os.environ["MODEL"], provider="openai"),
        skills=[Path("skills")],
        **options,
    )


lead = create_agent("lead", allow_delegation=True)
task = Task(description=sys.argv[1], expected_output="One sentence.", agent=lead)
with using_session("release-day"):
    print(Crew(agents=[lead, create_agent("helper")], tasks=[task]).kickoff())
