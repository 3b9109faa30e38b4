"""Raw spans and log records, and the steps that they become once a convention is applied."""

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import msgspec

from cognition_protocols.session import Usage
from cognition_protocols.session.payloads import JsonObject, decode_payload, to_object, to_text
from cognition_protocols.traces.provider_usage import ExtraCalls

#: The trace id and the span id.
SpanKey = tuple[str, str]


@dataclass(kw_only=True)
class Log:
    """A log record, or an event of a span."""

    trace: str = ""
    span: str = ""
    name: str = ""
    time: float = 0.0
    attributes: JsonObject = field(default_factory=dict)
    body: object = None
    resource: JsonObject = field(default_factory=dict)


@dataclass(kw_only=True)
class Span:
    trace: str
    id: str
    parent: str
    name: str
    start: float
    end: float
    attributes: JsonObject
    resource: JsonObject = field(default_factory=dict)
    scope: str = ""
    events: list[Log] = field(default_factory=list)
    failed: bool = False
    status_message: str = ""
    dropped_attributes: bool = False
    #: The session id under which the file lists the span.
    filed_under: str = ""
    #: For a synthetic span made from a log record: the name of the record's convention.
    logged_by: str = ""

    def get_text(self, *keys: str) -> str:
        """Return the text of the first attribute in ``keys`` that has a value."""
        for key in keys:
            if key in self.attributes and (text := to_text(self.attributes[key])):
                return text
        return ""

    def get_event(self, name: str) -> JsonObject:
        """Return the attributes of the first event called ``name``."""
        return next((event.attributes for event in self.events if event.name == name), {})

    @cached_property
    def metadata(self) -> JsonObject:
        """LangChain's metadata, from OpenInference's JSON. A truncated last entry is dropped."""
        text = self.get_text("metadata")
        if isinstance(decoded := decode_payload(text), dict):
            return decoded
        return dict(list(to_object(decode_payload(text, partial=True)).items())[:-1])


class Kind(Enum):
    AGENT = "agent"
    LLM = "llm"
    TOOL = "tool"
    #: Not a call. It is kept because it links calls to their agent.
    OTHER = "other"
    #: The span has a model or token counts, but no convention recognizes it.
    UNRECOGNIZED = "unclaimed"


class TokenCounts(NamedTuple):
    """Raw token counts. Producers differ in whether ``input`` and ``output`` include the rest."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0
    total: int = 0


class Billing(NamedTuple):
    """What a model call's price depends on, besides its model and counts. Names are as recorded."""

    requested_tier: str = ""
    served_tier: str = ""
    requested_speed: str = ""
    served_speed: str = ""
    server_address: str = ""
    is_cached_response: bool = False
    #: Token counts that are included in those of ``TokenCounts``.
    one_hour_writes: int = 0
    five_minute_writes: int = 0
    audio_input: int = 0
    audio_output: int = 0
    audio_cache_read: int = 0
    #: From the provider's response: the model that answered after another declined, if any.
    fallback_model: str = ""
    extra_calls: ExtraCalls = ()


NO_BILLING = Billing()


class Step(msgspec.Struct, eq=False):
    """An interpreted span. It is plain data, so it can be spilled until its session is complete."""

    key: SpanKey
    parent: SpanKey
    kind: Kind
    start: float
    end: float
    convention: str = "GenAI"
    #: The instrumentation that recorded the step. One source never records a call twice.
    source: str = ""
    #: The name of the span or the log record.
    label: str = ""
    is_logged: bool = False
    #: Keys shared by the spans and log records of one call, most reliable first.
    join_keys: tuple[str, ...] = ()
    #: The step's conversation, in a harness that has one conversation per agent.
    thread: str = ""
    agent: str = ""
    #: The step's agent, provided that the session has an agent of that name.
    agent_hint: str = ""
    #: The LangGraph node that names the step's agent, if nothing else does.
    graph_node: str = ""
    #: The name of the tool or the model.
    name: str = ""
    provider: str = ""
    #: The id of the model's tool call request.
    request_id: str = ""
    #: The provider's id for the model's response.
    response_id: str = ""
    input: str | None = None
    output: str | None = None
    tokens: TokenCounts | None = None
    #: ``tokens``, normalized once the session's other calls show how the producer counts them.
    usage: Usage | None = None
    billing: Billing = NO_BILLING
    #: The counts of the earlier response, ``response_id``, that the step only fetched.
    fetched_tokens: TokenCounts | None = None
    #: An agent's ``tokens`` are those of its own model calls, without its subagents'.
    excludes_subagents: bool = False
    #: The skill that a tool call loads, reads or runs.
    skill: str = ""
    #: The step is the MCP request of a tool call, as its client or its server recorded it.
    is_mcp_request: bool = False
    prompt_is_whole: bool = True
    success: bool = False
    #: The step is part of its parent's call, and records a failure that the parent does not show.
    fails_parent: bool = False
    resource: dict[str, str] = {}
    harness: str = ""
    #: The producer's setting that enables content capture.
    capture_setting: str = ""
    dropped_attributes: bool = False
    is_truncated: bool = False

    @property
    def is_call(self) -> bool:
        return self.kind in (Kind.AGENT, Kind.LLM, Kind.TOOL)

    @property
    def is_activity(self) -> bool:
        """Whether the step is agent activity, which makes its trace a session."""
        return self.kind is not Kind.OTHER or self.tokens is not None


@dataclass(slots=True)
class LoggedMessages:
    """Messages of a model call that were logged separately from its span."""

    span: SpanKey
    time: float
    prompt: list[JsonObject]
    completion: list[JsonObject]
    resource: JsonObject = field(default_factory=dict)


@dataclass(slots=True)
class LoggedScore:
    """The score that another program's evaluation gave to a span or a model's response."""

    span: SpanKey
    response_id: str
    name: str
    time: float
    value: float
