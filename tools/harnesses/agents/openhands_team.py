"""A lead and a helper in the OpenHands SDK. Running it again continues the conversation."""

import os
import sys
import uuid

from openhands.sdk import LLM, Agent, AgentContext, Conversation, Tool
from openhands.sdk.skills import load_skills_from_dir
from openhands.sdk.subagent import register_agent
from openhands.tools.task import TaskToolSet
from openhands.tools.terminal import TerminalTool


def create_agent(llm, *tools):
    *_, skills = load_skills_from_dir("skills")
    return Agent(
        llm=llm,
        tools=[Tool(name=TerminalTool.name, params={"terminal_type": "subprocess"}), *tools],
        agent_context=AgentContext(skills=list(skills.values())),
    )


register_agent("helper", create_agent, "Holds votes.")
conversation = Conversation(
    create_agent(LLM(model=f"openai/{os.environ['MODEL']}"), Tool(name=TaskToolSet.name)),
    workspace=".",
    persistence_dir="conversations",
    conversation_id=uuid.uuid5(uuid.NAMESPACE_OID, "release-day"),
    delete_on_close=False,
)
conversation.send_message(sys.argv[1])
conversation.run()
conversation.close()
