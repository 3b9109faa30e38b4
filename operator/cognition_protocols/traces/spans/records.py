"""Build sessions from spans and log records in memory. Files take the same steps, through disk.

A trace is the unit of grouping: the session of its records depends only on that trace. A store can
therefore keep records by trace, and rebuild a session from its traces. Log records outside any
trace are grouped by the session that they name. Two kinds of link cross groups: from a caller to
its subagent's records, and between two traces that record the same model response.
"""

from collections.abc import Iterable, Iterator

from cognition_protocols.session import Session
from cognition_protocols.session.payloads import get_first_value, to_text
from cognition_protocols.traces.fragments import (
    FALLBACK_RANK,
    SessionIdCandidate,
    TraceFragment,
    group_by_session,
)
from cognition_protocols.traces.spans.assembly import (
    EVALUATION_EVENT,
    assemble_session,
    parse_logged_score,
)
from cognition_protocols.traces.spans.continuations import iter_continuation_links
from cognition_protocols.traces.spans.conventions import CONVENTIONS_BY_NAME, SESSION_ATTRIBUTES
from cognition_protocols.traces.spans.conventions.convention import SUBAGENT_SESSION, Convention
from cognition_protocols.traces.spans.conventions.genai import GENAI
from cognition_protocols.traces.spans.interpretation import (
    convert_log_to_span,
    find_convention,
    find_session_attribute,
    interpret_span,
    parse_logged_messages,
)
from cognition_protocols.traces.spans.model import Log, Span, SpanKey
from cognition_protocols.traces.values import hash_json, validate_session_id

# Outranks every session attribute, since a subagent has a session id of its own.
_CALLER_RANK = -1
# Ranks below every session attribute.
_CONTAINER_KEY_RANK = 100
TRACE_ID_RANK = FALLBACK_RANK


def build_sessions(records: Iterable[Span | Log]) -> dict[str, Session]:
    """Return sessions by id, ignoring record order and duplicates. A session needs a call."""
    grouped = group_by_session(item for record in records for item in split_record(record))
    return {
        session_id: assemble_session(session_id, [fragment.body for fragment in fragments])
        for session_id, fragments in grouped.items()
        if any(fragment.calls for fragment in fragments)
    }


def split_record(
    record: Span | Log, group: str = ""
) -> Iterator[TraceFragment | SessionIdCandidate]:
    """Yield the fragments and session id candidates of ``record``, for its trace or ``group``.

    Raise ``InputError`` if the record names its session with an invalid id.
    """
    if isinstance(record, Span):
        group = group or get_trace_group(record)
        yield from _split_span(record, group)
        for event in record.events:
            yield from _split_evaluation(event, (record.trace, record.id), group)
    elif record.name == EVALUATION_EVENT:
        group = get_trace_group(record) if record.trace else ""
        yield from _split_evaluation(record, (record.trace, record.span), group)
    elif span := convert_log_to_span(record):
        yield from _split_logged_span(span, group)
    elif record.trace and (note := parse_logged_messages(record)):
        group = group or get_trace_group(record)
        content = to_text([note.span, note.time, note.prompt, note.completion])
        # A completion proves a model call, even if no span was exported.
        if note.completion:
            yield SessionIdCandidate(group, validate_session_id(record.trace), TRACE_ID_RANK)
        calls, parent = int(bool(note.completion)), " ".join(note.span)
        yield TraceFragment(group, hash_json(content), note, calls, len(content), parent)


def get_trace_group(record: Span | Log) -> str:
    return f"trace {record.trace}"


def find_named_candidate(
    span: Span, group: str, convention: Convention | None = None
) -> SessionIdCandidate | None:
    """Return the session id that ``span`` names, without reading the span's content."""
    if named := find_session_attribute(span, convention or find_convention(span)[0]):
        rank, session = named
        return SessionIdCandidate(group, validate_session_id(session), rank, span.start)
    return None


def _split_evaluation(
    event: Log, span: SpanKey, group: str
) -> Iterator[TraceFragment | SessionIdCandidate]:
    """Give the score in ``event`` to the session that it names, and to the trace ``group``.

    An evaluator may use its own trace, or its own name for the session, so either may be absent.
    """
    if not (score := parse_logged_score(event, span)):
        return
    key = hash_json(repr(score))
    if group:
        yield TraceFragment(group, key, score, parent=" ".join(span))
    if session := to_text(get_first_value(event.attributes, *SESSION_ATTRIBUTES)):
        group = f"session {validate_session_id(session)}"
        # The low rank lets a subagent's group still join its caller.
        yield SessionIdCandidate(group, session, _CONTAINER_KEY_RANK)
        yield TraceFragment(group, key, score)


def _split_logged_span(span: Span, group: str) -> Iterator[TraceFragment | SessionIdCandidate]:
    named = find_named_candidate(span, "")
    session = named.session if named else span.id
    group = group or (get_trace_group(span) if span.trace else f"session {session}")
    yield from _split_span(span, group)
    if not (named or span.trace):
        yield SessionIdCandidate(group, session, TRACE_ID_RANK)
    if named and (subagent := span.get_text(SUBAGENT_SESSION)):
        for linked_group in (group, f"session {validate_session_id(subagent)}"):
            yield SessionIdCandidate(linked_group, session, _CALLER_RANK, span.start)


def _split_span(span: Span, group: str) -> Iterator[TraceFragment | SessionIdCandidate]:
    span.id = span.id or hash_json([span.name, span.start, span.attributes])
    if span.trace:
        yield SessionIdCandidate(group, validate_session_id(span.trace), TRACE_ID_RANK)
    convention, kind = find_convention(span)
    candidate = find_named_candidate(span, group, convention)
    if not candidate and span.filed_under:
        yield SessionIdCandidate(group, validate_session_id(span.filed_under), _CONTAINER_KEY_RANK)
    step = interpret_span(span, convention, kind)
    # A model's client library may trace a call separately from the framework that made it.
    response_key = (
        f"{step.response_id} {step.tokens[:2]}" if step.response_id and step.tokens else ""
    )
    is_plain_genai = step.convention == GENAI.name
    key, parent = " ".join(step.key), " ".join(step.parent) if span.parent else ""
    yield TraceFragment(
        group,
        key,
        step,
        calls=int(
            step.is_activity
            and step.label not in CONVENTIONS_BY_NAME[step.convention].supplemental_records
        ),
        size=len(step.input or "") + len(step.output or ""),
        parent=parent,
        candidate=candidate,
        leads="" if is_plain_genai else response_key,
        follows=response_key if is_plain_genai and not candidate else "",
    )
    # A fragment holds one link. These have the same key and no content, so are later dropped.
    for leads, follows in iter_continuation_links(span, step.kind):
        yield TraceFragment(group, key, None, parent=parent, leads=leads, follows=follows)
