"""Reads and validates the agent definitions of a Cognition project, without running anything.

Keys of the ``.cognition`` directory that do not affect protocols are ignored.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.records import Record
from cognition_protocols.base.yaml_files import (
    format_validation_error,
    parse_documents,
    read_documents,
)
from cognition_protocols.detection.dialects import SCRIPT_SKILLS
from cognition_protocols.detection.listings import parse_skill_name
from cognition_protocols.detection.skills import SkillProtocolDetector
from cognition_protocols.session import Session

__all__ = ["Project", "apply_definitions", "read_project"]


_DECLARED_NAME = re.compile(r"""^name:[ \t]*+["']?([\w.:-]++)""", re.MULTILINE)


class _Section(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, data: Any) -> Any:
        """Drop null values, which YAML gives a key whose entries are all commented out."""
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class Skill(_Section):
    name: str
    #: The text of its SKILL.md.
    content: str = ""
    files: dict[str, Any] = {}


class Middleware(_Section):
    name: str
    run_limit: int | None = None
    thread_limit: int | None = None
    #: The tool that both limits apply to. By default they count all calls.
    tool_name: str = ""
    per_tool_limits: dict[str, int] = {}
    approve_tools: list[str] = []


class ToolPolicy(_Section):
    excluded_tools: list[str] = []
    blocked_tools: list[str] = []


class Mcp(_Section):
    servers: dict[str, Any] = {}


class A2a(_Section):
    exposed: bool = False


class Agent(_Section):
    name: str = "default"
    mode: Literal["primary", "subagent", "all"] = "all"
    skills: list[Skill] = []
    memory: list[str] = []
    middleware: list[Middleware] = []
    config: ToolPolicy = Field(default_factory=ToolPolicy)
    mcp: Mcp = Field(default_factory=Mcp)
    a2a: A2a = Field(default_factory=A2a)

    @field_validator("skills", mode="before")
    @classmethod
    def _normalize_skills(cls, data: Any) -> Any:
        return list(map(_normalize_skill, data)) if isinstance(data, list) else data

    @field_validator("middleware", mode="before")
    @classmethod
    def _normalize_middleware(cls, data: Any) -> Any:
        """Expand each string entry, which is the import path of custom middleware."""
        if not isinstance(data, list):
            return data
        return [{"name": entry} if isinstance(entry, str) else entry for entry in data]


class Config(_Section):
    """``.cognition/config.yaml``."""

    agent: Agent = Field(default_factory=Agent)


def _normalize_skill(entry: Any) -> Any:
    if isinstance(entry, str):
        return {"name": PurePosixPath(entry.removesuffix("SKILL.md")).name}
    content = entry.get("content") if isinstance(entry, dict) else None
    if isinstance(content, str) and (declared := _DECLARED_NAME.search(content)):
        return {"name": declared[1], **entry}
    return entry


_CONFIG_DIRECTORY = ".cognition"
_SUFFIXES = (".md", ".yaml", ".yml")
_DEFAULT_MEMORY = "AGENTS.md"
_FENCE = re.compile(r"^---[^\S\n]*+$", re.MULTILINE)


@dataclass(frozen=True)
class Project:
    #: By name. Each agent's middleware and memory files include the project-wide ones.
    agents: dict[str, Agent]
    #: The text of each memory file, or ``None`` if it is not in the project directory.
    memory: dict[str, str | None]


def read_project(directory: Path) -> Project:
    """Read the project in ``directory``: its root, ``.cognition`` or ``.cognition/agents``."""
    root = _find_root(directory)
    config_path = root / _CONFIG_DIRECTORY / "config.yaml"
    documents = read_documents(config_path) if config_path.is_file() else []
    shared = _validate_model(Config, _get_single_mapping(documents, config_path), config_path).agent
    if "memory" not in shared.model_fields_set and (root / _DEFAULT_MEMORY).is_file():
        shared.memory = [_DEFAULT_MEMORY]

    agents: dict[str, Agent] = {}
    for path in sorted((root / _CONFIG_DIRECTORY / "agents").glob("[!.]*")):
        if path.suffix.lower() not in _SUFFIXES or not path.is_file():
            continue
        agent = _read_agent(path)
        if agent.name in agents:
            raise InputError(f"{path}: another file already defines the agent {agent.name!r}")
        agent.middleware = [*shared.middleware, *agent.middleware]
        agent.memory = list(dict.fromkeys([*shared.memory, *agent.memory]))
        agents[agent.name] = agent
    # config.yaml describes the built-in agent. Include it if it has skills or is the only agent.
    if shared.skills or not agents:
        agents.setdefault(shared.name, shared)

    memory = {
        name: _read_memory_file(root, name) for agent in agents.values() for name in agent.memory
    }
    return Project(dict(sorted(agents.items())), memory)


def apply_definitions(session: Session, project: Project) -> None:
    """Set ``session.defined_skills``, the fallback for missing prompts. Call before detection."""
    session.defined_skills = {
        name: [parse_skill_name(skill.name) for skill in project.agents[name].skills]
        for name in session.agents
        if name in project.agents
    }


def _find_root(directory: Path) -> Path:
    if (directory / _CONFIG_DIRECTORY).is_dir():
        return directory
    resolved = directory.resolve()
    for candidate in (resolved, resolved.parent):
        if candidate.name == _CONFIG_DIRECTORY and resolved.is_dir():
            return candidate.parent
    problem = f"has no {_CONFIG_DIRECTORY} directory" if directory.is_dir() else "not a directory"
    raise InputError(f"{directory}: {problem}; expected the root of a Cognition project")


def _read_agent(path: Path) -> Agent:
    if path.suffix.lower() == ".md":
        fields = _get_single_mapping(parse_documents(_read_front_matter(path), path), path)
        return _validate_model(Agent, fields | {"name": path.stem}, path)
    fields = _get_single_mapping(read_documents(path), path)
    # Some files repeat the ``agent:`` key of config.yaml.
    if isinstance(fields.get("agent"), dict):
        fields |= fields["agent"]
    return _validate_model(Agent, {"name": path.stem} | fields, path)


def _read_front_matter(path: Path) -> str:
    """Return the front matter with its leading lines, so that error line numbers match the file."""
    before, *rest = _FENCE.split(_read_text(path), maxsplit=2)
    if before.strip() or not rest:
        return ""
    if len(rest) == 1:
        raise InputError(f"{path}: the front matter has no closing --- line")
    return before + rest[0]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not a text file in UTF-8") from None


def _get_single_mapping(documents: list[Any], path: Path) -> dict[str, Any]:
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise InputError(f"{path}: must be one mapping of keys to values")
    return documents[0] if documents else {}


def _validate_model[Model: BaseModel](
    model: type[Model], fields: dict[str, Any], path: Path
) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{path}: {format_validation_error(error)}") from None


def _read_memory_file(root: Path, name: str) -> str | None:
    """Read memory file ``name``. It may be any path, so only files inside ``root`` are opened."""
    path = root / name
    # Unlike Path.is_file, this does not raise for an overlong name.
    is_file = os.path.isfile(path)  # noqa: PTH113
    return _read_text(path) if is_file and path.resolve().is_relative_to(root.resolve()) else None


INITIATOR = "initiator"
RECEIVER = "receiver"
_ROLES = {INITIATOR: INITIATOR, "orchestrator": INITIATOR, RECEIVER: RECEIVER}

# The runtime's middleware examples call the shell tool `execute_bash`.
_SHELL_TOOLS = ("execute", "execute_bash")
_SCRIPT = re.compile(r"\bscripts/|\buvx |\w\.(?:py|sh)\b")
_WORD = re.compile(r"[\w-]++")


class Role(Record):
    protocol: str
    #: ``initiator``, ``receiver``, or ``participant`` if the skill's name contains neither.
    role: str
    skill: str


class AgentSummary(Record):
    name: str
    mode: str
    protocols: list[Role]
    skills: list[str]
    memory: list[str]
    excluded_tools: list[str]
    blocked_tools: list[str]
    middleware: list[str]
    #: Names only, since a URL can contain a secret.
    mcp_servers: list[str]
    exposed: bool


class ValidationIssue(Record):
    reason: str
    message: str
    agent: str = ""
    protocol: str = ""


class ProjectReport(Record):
    agents: list[AgentSummary]
    warnings: list[ValidationIssue]


@dataclass(frozen=True)
class _AgentSkill:
    """One protocol skill of one agent."""

    agent: Agent
    skill: Skill
    protocol: str
    role: str

    @property
    def runs_script(self) -> bool:
        known = parse_skill_name(self.skill.name).removeprefix("l9-") in SCRIPT_SKILLS.values()
        return known or any(map(_SCRIPT.search, [self.skill.content, *self.skill.files]))


_Check = Callable[[_AgentSkill, Sequence[_AgentSkill]], Iterator[tuple[str, str]]]


def validate_project(project: Project, detectors: Sequence[SkillProtocolDetector]) -> ProjectReport:
    agents = project.agents.values()
    agent_skills = [
        _AgentSkill(agent, skill, detector.name, _infer_role(skill))
        for agent in agents
        for skill in agent.skills
        for detector in detectors
        if detector.owns(parse_skill_name(skill.name))
    ]
    warnings = [
        ValidationIssue(
            reason=reason,
            message=message,
            agent=agent_skill.agent.name,
            protocol=agent_skill.protocol,
        )
        for agent_skill in agent_skills
        for check in _CHECKS
        for reason, message in check(agent_skill, agent_skills)
    ]
    warnings += _check_project(project, agent_skills, detectors)
    return ProjectReport(
        agents=[_summarize_agent(agent, agent_skills) for agent in agents], warnings=warnings
    )


def _infer_role(skill: Skill) -> str:
    return next((_ROLES[word] for word in skill.name.split("-") if word in _ROLES), "participant")


def _summarize_agent(agent: Agent, agent_skills: Sequence[_AgentSkill]) -> AgentSummary:
    return AgentSummary(
        name=agent.name,
        mode=agent.mode,
        protocols=[
            Role(protocol=agent_skill.protocol, role=agent_skill.role, skill=agent_skill.skill.name)
            for agent_skill in agent_skills
            if agent_skill.agent is agent
        ],
        skills=[skill.name for skill in agent.skills],
        memory=agent.memory,
        excluded_tools=agent.config.excluded_tools,
        blocked_tools=agent.config.blocked_tools,
        middleware=[entry.name for entry in agent.middleware],
        mcp_servers=list(agent.mcp.servers),
        exposed=_is_exposed(agent),
    )


def _is_exposed(agent: Agent) -> bool:
    return agent.a2a.exposed and agent.mode != "subagent"


def _get_denial(agent: Agent, tool: str) -> str:
    """Return ``Blocked`` or ``Excluded``, or an empty string if ``agent`` may use ``tool``."""
    if tool in agent.config.blocked_tools:
        return "Blocked"
    return "Excluded" if tool in agent.config.excluded_tools else ""


def _check_receivers(
    agent_skill: _AgentSkill, agent_skills: Sequence[_AgentSkill]
) -> Iterator[tuple[str, str]]:
    if agent_skill.role != INITIATOR:
        return
    receivers = [
        other.agent
        for other in agent_skills
        if (other.protocol, other.role) == (agent_skill.protocol, RECEIVER)
        and other.agent is not agent_skill.agent
    ]
    if not receivers:
        yield (
            "NoReceiver",
            f"no other agent has a receiver skill to answer {agent_skill.skill.name}",
        )
    elif any(map(_is_exposed, receivers)):
        return
    elif all(agent.mode == "primary" for agent in receivers):
        yield "ReceiverUnreachable", "every receiver has mode primary; give one subagent or all"
    elif agent_skill.agent.mode == "subagent":
        yield "CannotDelegate", "a subagent cannot delegate to receivers; give it primary or all"
    elif denial := _get_denial(agent_skill.agent, "task"):
        yield "CannotDelegate", f"receivers are reached through task, which is {denial.lower()}"


def _check_tools(
    agent_skill: _AgentSkill, agent_skills: Sequence[_AgentSkill]
) -> Iterator[tuple[str, str]]:
    name = agent_skill.skill.name
    if denial := _get_denial(agent_skill.agent, "read_file"):
        yield f"Read{denial}", f"{name} is loaded through read_file, which is {denial.lower()}"
    if agent_skill.runs_script and (denial := _get_denial(agent_skill.agent, "execute")):
        yield f"Execute{denial}", f"{name} runs a script, but execute is {denial.lower()}"


def _check_middleware(
    agent_skill: _AgentSkill, agent_skills: Sequence[_AgentSkill]
) -> Iterator[tuple[str, str]]:
    if not agent_skill.runs_script:
        return
    script = f"{agent_skill.skill.name} runs a script at each step"
    for entry in agent_skill.agent.middleware:
        if entry.name == "tool_call_limit":
            configured_limits = list(map(entry.per_tool_limits.get, _SHELL_TOOLS))
            if entry.tool_name in ("", *_SHELL_TOOLS):
                configured_limits += [entry.run_limit, entry.thread_limit]
            if limits := [limit for limit in configured_limits if limit is not None]:
                yield "CallLimit", f"{script}, and tool_call_limit stops it at {min(limits)} calls"
        elif entry.name == "human_in_the_loop" and set(entry.approve_tools) & set(_SHELL_TOOLS):
            yield "ApprovalGate", f"{script}, and human_in_the_loop holds each for approval"


_CHECKS: tuple[_Check, ...] = (_check_receivers, _check_tools, _check_middleware)


def _check_project(
    project: Project,
    agent_skills: Sequence[_AgentSkill],
    detectors: Sequence[SkillProtocolDetector],
) -> Iterator[ValidationIssue]:
    for agent in project.agents.values():
        if agent.a2a.exposed and not _is_exposed(agent):
            message = "a subagent cannot be exposed through A2A; give it mode all"
            yield ValidationIssue(reason="NotExposable", message=message, agent=agent.name)
    enabled_protocols = {agent_skill.protocol for agent_skill in agent_skills}
    for name, text in project.memory.items():
        if text is None:
            message = f"the memory file {name} is not in the project"
            yield ValidationIssue(reason="MemoryMissing", message=message)
            continue
        words = set(_WORD.findall(text))
        for detector in detectors:
            if detector.name not in enabled_protocols and (
                mentioned_skills := sorted(filter(detector.owns, words))
            ):
                message = (
                    f"{name} names {mentioned_skills[0]}, but no agent has a skill of this protocol"
                )
                yield ValidationIssue(reason="MentionOnly", message=message, protocol=detector.name)
