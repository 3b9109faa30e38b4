"""A lead and a helper in the OpenAI Agents SDK. Running it again continues the conversation."""

import os
import sys
from pathlib import Path

from agents import RunConfig, Runner, SQLiteSession, UserError
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import LocalDirLazySkillSource, Shell, Skills
from agents.sandbox.entries import LocalDir
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient
from openinference.instrumentation import using_session
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
OpenAIAgentsInstrumentor().instrument(tracer_provider=provider)


def agent(name, *tools):
    skills = LocalDirLazySkillSource(source=LocalDir(src=Path("skills")))
    return SandboxAgent(
        name=name,
        model=os.environ["MODEL"],
        instructions="You plan releases.",
        capabilities=[Shell(), Skills(lazy_from=skills)],
        tools=list(tools),
    )


config = RunConfig(sandbox=SandboxRunConfig(client=UnixLocalSandboxClient()))
lead = agent("lead", agent("helper").as_tool("helper", "Holds votes.", run_config=config))
Path("history").mkdir(exist_ok=True)
session = SQLiteSession("release-day", "history/sessions.db")
with using_session("release-day"):
    try:
        print(Runner.run_sync(lead, sys.argv[1], session=session, run_config=config).final_output)
    except UserError as error:  # Asking for a skill that does not exist ends the run.
        print(error)
