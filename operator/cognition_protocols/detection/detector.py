"""The detector interface, the findings that it returns, and its view of a session's spans."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from cognition_protocols.base.records import Record
from cognition_protocols.session.context import AgentResolver, Span, get_context_spans

EvidenceKind = Literal["enabled", "activated", "attempted"]


class Evidence(Record):
    """One place in a session that bears on a finding."""

    kind: EvidenceKind
    agent: str
    skill: str
    span_id: str = ""
    #: The rule that matched, such as the name of the tool that was called.
    rule: str = ""


@dataclass
class ProtocolFinding:
    """Whether a protocol was available in a session and used, and by whom."""

    protocol: str
    enabled: bool = False
    activated: bool = False
    #: Each agent's skills, in the order in which they were first seen.
    enabled_by_agent: dict[str, list[str]] = field(default_factory=dict)
    activated_by_agent: dict[str, list[str]] = field(default_factory=dict)
    #: ``system_prompt``, ``definition``, ``activation``, or empty when it was not enabled.
    enabled_evidence: str = ""
    evidence: list[Evidence] = field(default_factory=list)
    #: The agents whose activation cannot be determined. None is in ``activated_by_agent``.
    agents_uncertain: list[str] = field(default_factory=list, kw_only=True)
    #: Reasons why the finding may be incomplete. They are added to the session's warnings.
    warnings: list[str] = field(default_factory=list, kw_only=True)

    @property
    def skills_enabled(self) -> list[str]:
        return sorted(set().union(*self.enabled_by_agent.values()))

    @property
    def skills_activated(self) -> list[str]:
        return sorted(set().union(*self.activated_by_agent.values()))

    @property
    def agents_enabled(self) -> list[str]:
        return sorted(self.enabled_by_agent)

    @property
    def agents_activated(self) -> list[str]:
        return sorted(self.activated_by_agent)


class ProtocolDetector(ABC):
    """Detects one protocol. ``detect`` runs off the event loop, so it may block."""

    name: str = ""

    @abstractmethod
    def detect(self, context: Mapping[str, Any]) -> ProtocolFinding:
        """Return the finding for ``context``, a session in the dict form of a session file."""


@dataclass
class SessionSpans:
    agents: list[Span] = field(default_factory=list)
    llms: list[Span] = field(default_factory=list)
    tools: list[Span] = field(default_factory=list)

    @classmethod
    def of(cls, context: Mapping[str, Any]) -> Self:
        return cls(*(get_context_spans(context, kind) for kind in ("agent", "llm", "tool")))

    @cached_property
    def owner(self) -> dict[str, str]:
        """The name of each agent span's agent, by span id."""
        return {span["spanId"]: self.agent_of(span) for span in self.agents if span.get("spanId")}

    @property
    def owner_by_call(self) -> dict[str, str]:
        """The name of each agent span's agent, by the ``id`` that ``agentCallId`` refers to."""
        return self._resolver.agents_by_call_id

    def agent_of(self, span: Span) -> str:
        """Return the agent of ``span``, else of its nearest agent ancestor, else ``unknown``."""
        return self._resolver.resolve_agent(span)

    @cached_property
    def _resolver(self) -> AgentResolver:
        return AgentResolver(self.agents, [*self.llms, *self.tools])
