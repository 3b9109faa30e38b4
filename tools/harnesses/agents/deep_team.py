"""A lead and a helper in Deep Agents. Running it again continues the conversation."""

import os
import sys
from pathlib import Path

from deepagents import create_deep_agent
from deepagents.backends import LocalShellBackend
from langchain_core.tracers.langchain import wait_for_all_tracers
from langgraph.checkpoint.sqlite import SqliteSaver

common = {"system_prompt": "You plan releases.", "skills": [str(Path("skills").absolute())]}
with SqliteSaver.from_conn_string("checkpoints.db") as checkpoints:
    lead = create_deep_agent(
        name="lead",
        model=os.environ["MODEL"],
        backend=LocalShellBackend(virtual_mode=False, inherit_env=True),
        subagents=[{"name": "helper", "description": "Holds votes.", **common}],
        checkpointer=checkpoints,
        **common,
    )
    state = lead.invoke({"messages": sys.argv[1]}, {"configurable": {"thread_id": "release-day"}})
print(state["messages"][-1].text)
wait_for_all_tracers()
