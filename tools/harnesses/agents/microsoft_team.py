"""A lead and a helper in Microsoft Agent Framework. Running it again continues the conversation."""

import asyncio
import os
import subprocess
import sys

from agent_framework import Agent, FileHistoryProvider, SkillsProvider
from agent_framework.observability import configure_otel_providers
from agent_framework.openai import OpenAIChatCompletionClient
from opentelemetry import trace

configure_otel_providers()


def run_script(skill, script, args=None):
    result = subprocess.run(["sh", script.full_path, *(args or ())], capture_output=True, text=True)
    return {"exit_code": result.returncode, "stdout": result.stdout, "stderr": result.stderr}


def create_agent(name, *providers, **options):
    skills = SkillsProvider.from_paths(
        "skills",
        script_runner=run_script,
        script_extensions=(".sh",),
        disable_load_skill_approval=True,
        disable_run_skill_script_approval=True,
    )
    return Agent(
        client=OpenAIChatCompletionClient(model=os.environ["MODEL"]),
        name=name,
        instructions="You plan releases.",
        context_providers=[*providers, skills],
        **options,
    )


lead = create_agent("lead", FileHistoryProvider("messages"), tools=create_agent("helper").as_tool())
session = lead.create_session(session_id="release-day")


async def run_turn(prompt):
    # The framework's spans do not record the id of a local session.
    with trace.get_tracer("app").start_as_current_span("turn") as span:
        span.set_attribute("session.id", session.session_id)
        return await lead.run(prompt, session=session)


print(asyncio.run(run_turn(sys.argv[1])).text)
