"""A made-up lead and helper in LangChain. Their prompt lists skills as Deep Agents does."""

from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tools.harnesses.scenarios import PROMPT, read_skill_texts

SESSION = "release-day"


def run(model_url: str, callbacks: list) -> None:
    skills = read_skill_texts()
    listing = "\n".join(f"- **{name}**: {texts[0]}" for name, texts in skills.items())
    common = {
        "model": ChatOpenAI(model="scripted", base_url=model_url, api_key="unused"),
        "system_prompt": f"## Skills System\n\n**Available Skills:**\n\n{listing}",
    }

    @tool
    def read_file(file_path: str) -> str:
        """Read a skill."""
        return skills[file_path.split("/")[-2]][1]

    @tool
    def task(subagent_type: str, description: str) -> str:
        """Ask a helper."""
        helper = create_agent(name=subagent_type, tools=[read_file], **common)
        return helper.invoke({"messages": description})["messages"][-1].text

    config = {"callbacks": callbacks, "configurable": {"thread_id": SESSION}}
    config["metadata"] = {"langfuse_session_id": SESSION}
    create_agent(name="lead", tools=[task], **common).invoke({"messages": PROMPT}, config)
