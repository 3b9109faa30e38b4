"""A lead and a helper in Google ADK. Running it again continues the conversation."""

import asyncio
import os
import sys
from pathlib import Path

from google.adk import Agent, Runner
from google.adk.code_executors import UnsafeLocalCodeExecutor
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.skills import load_skill_from_dir
from google.adk.telemetry.setup import maybe_set_otel_providers
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.skill_toolset import SkillToolset

maybe_set_otel_providers()


def agent(name, *tools):
    skills = [load_skill_from_dir(directory) for directory in sorted(Path("skills").iterdir())]
    return Agent(
        name=name,
        model=os.environ["MODEL"],
        instruction="You plan releases.",
        tools=[SkillToolset(skills, code_executor=UnsafeLocalCodeExecutor()), *tools],
    )


Path("history").mkdir(exist_ok=True)
runner = Runner(
    app_name="team",
    agent=agent("lead", AgentTool(agent("helper"))),
    session_service=SqliteSessionService("history/sessions.db"),
)
asyncio.run(runner.run_debug(sys.argv[1], user_id="user", session_id="release-day"))
