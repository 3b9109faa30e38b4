"""The description of an attribute convention, and helpers that several conventions share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cognition_protocols.session.payloads import JsonObject, get_first_value, to_number
from cognition_protocols.traces.spans.model import Kind, Log, Span, Step
from cognition_protocols.traces.values import hash_json

#: On a synthetic span from a log record: the id of the session that was started for a subagent.
SUBAGENT_SESSION = "subagent.session.id"
#: In a rebuilt prompt, stands for messages that were not recorded. An empty role means unknown.
UNRECORDED_MESSAGE = {"role": "", "content": "[not recorded]"}
# Far more than the attribute limit of any producer allows.
_MAX_INDEX_DIGITS = 9


def _return_none(span: Span | Log) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Convention:
    """How one producer's spans are read. Tuples list attribute names in order of preference."""

    name: str
    #: The setting that enables the capture of prompts and tool payloads.
    capture_setting: str
    #: Returns ``None`` for a span that this convention does not recognize.
    kind: Callable[[Span], Kind | None]
    #: Returns the name of the span's agent.
    get_agent: Callable[[Span], str | None] = _return_none
    agent_hint: tuple[str, ...] = ()
    parse_prompt: Callable[[Span], list[JsonObject] | None] = _return_none
    parse_completion: Callable[[Span], list[JsonObject] | None] = _return_none
    tool_name: tuple[str, ...] = ()
    #: The input and output of a tool or an agent.
    input: tuple[str, ...] = ()
    output: tuple[str, ...] = ()
    model: tuple[str, ...] = ()
    provider: tuple[str, ...] = ()
    input_tokens: tuple[str, ...] = ()
    output_tokens: tuple[str, ...] = ()
    cached_tokens: tuple[str, ...] = ()
    cache_write_tokens: tuple[str, ...] = ()
    reasoning_tokens: tuple[str, ...] = ()
    total_tokens: tuple[str, ...] = ()

    # The remaining fields apply only to spans and log records that this convention recognizes.

    #: Returns GenAI attributes to add to the span. A ``None`` value keeps the existing attribute.
    translate: Callable[[Span], JsonObject | None] = _return_none
    #: The session id attributes, which replace the default ones.
    session: tuple[str, ...] = ()
    #: The attributes with an agent's thread id. The session's first thread is the main agent's.
    thread: tuple[str, ...] = ()
    #: The default name for an agent without one.
    default_agent: str = ""
    #: Converts a log record to a synthetic span, if the record describes a call.
    parse_log: Callable[[Log], Span | None] = _return_none
    #: The names of log records that only supplement a call, in the order in which they are joined.
    supplemental_records: tuple[str, ...] = ()
    get_join_keys: Callable[[Span], tuple[str, ...] | None] = _return_none
    #: Returns whether a non-call span marks its parent call as failed.
    fails_parent: Callable[[Span], bool | None] = _return_none
    #: Makes corrections that need all of the convention's calls, which are sorted by start time.
    postprocess_calls: Callable[[list[Step]], list[Step]] | None = None
    #: Advice for missing or truncated content, which replaces the default advice.
    missing_content_advice: str = ""
    truncation_advice: str = ""
    #: Warnings for a model call without a log record, and for a call with missing ancestors.
    missing_log_warning: str = ""
    orphan_warning: str = ""


def build_log_span(log: Log, name: str, extra_attributes: JsonObject | None = None) -> Span:
    """Build a synthetic span that ends at the time of ``log``, and lasts its ``duration_ms``."""
    duration = max(to_number(log.attributes.get("duration_ms")) or 0, 0) / 1000
    return Span(
        trace=log.trace,
        id=hash_json([name, log.span, log.time, log.attributes])[:16],
        parent=log.span,
        name=name,
        start=max(log.time - duration, 0),
        end=log.time,
        attributes=log.attributes | (extra_attributes or {}),
        resource=log.resource,
    )


def get_error_type(span: Span, name: str) -> str | None:
    """Return an ``error.type`` if attribute ``name`` is false, which log records write as text."""
    return "failed" if span.get_text(name).lower() == "false" else None


def renamed(attributes: JsonObject, names: Mapping[str, tuple[str, ...]]) -> JsonObject:
    """Map each new name in ``names`` to the value of the first of its old names that is set."""
    return {new: get_first_value(attributes, *old) for new, old in names.items()}


def unflatten_list(attributes: JsonObject, prefix: str) -> list[JsonObject]:
    """Rebuild the list that was flattened into attributes named ``<prefix>.<index>.<key>``."""
    items: dict[int, JsonObject] = {}
    prefix += "."
    for name, value in attributes.items():
        if name.startswith(prefix):
            index, _, key = name.removeprefix(prefix).partition(".")
            if index.isdecimal() and len(index) <= _MAX_INDEX_DIGITS:
                items.setdefault(int(index), {})[key] = value
    return [items[index] for index in sorted(items)]
