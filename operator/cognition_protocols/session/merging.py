"""Merges two recordings of one session by span id."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from cognition_protocols.session.model import UNKNOWN_AGENT, Call, LLMCall, Session, ToolCall

ENVIRONMENT = "deployment.environment.name"
_LEGACY_ENVIRONMENT = "deployment.environment"
#: The maximum number of values stored per label.
_MAX_LABEL_VALUES = 64


def merge_sessions(first: Session, second: Session) -> Session:
    """Merge the calls of both sessions. Of two calls with one span id, keep the more complete."""
    by_start = sorted((first, second), key=lambda session: session.start or 0.0)
    by_end = sorted((first, second), key=_get_end_time)
    explicit_labels, resource_labels = zip(
        _list_label_sets(first), _list_label_sets(second), strict=True
    )
    mixed = find_mixed_labels(chain(*explicit_labels))
    labels = second.labels | first.labels
    merged = replace(
        first,
        agent_calls=_merge_calls(first.agent_calls, second.agent_calls),
        llm_calls=_merge_calls(first.llm_calls, second.llm_calls),
        tool_calls=_merge_calls(first.tool_calls, second.tool_calls),
        input_text=by_start[0].input_text or by_start[1].input_text,
        output_text=by_end[1].output_text or by_end[0].output_text,
        warnings=list(dict.fromkeys(first.warnings + second.warnings)),
        properties=first.properties | second.properties,
        resource=second.resource | first.resource,
        labels={key: value for key, value in labels.items() if key not in mixed},
        mixed_labels=find_mixed_labels(chain(*resource_labels)) | mixed,
        scores=second.scores | first.scores,
        score_notes=second.score_notes | first.score_notes,
        anchor=max(first.anchor, second.anchor),
        trace_ids=first.trace_ids | second.trace_ids,
    )
    _inherit_agents(merged)
    return merged


def align_span_ids(session: Session, reference: Session) -> None:
    """Give the calls of ``session`` the span ids of their copies in ``reference``.

    Converting a recording may replace its ids. A copy has the same times, and the same token counts
    or name. Nothing changes unless two model calls have a copy, since one may be a coincidence.
    """
    shared_ids = {call.span_id for call in session.calls} & {c.span_id for c in reference.calls}
    shared_ids.discard("")
    reference_ids = defaultdict(list)
    for call in reversed(reference.calls):
        if call.start and call.span_id not in shared_ids:
            reference_ids[_get_signature(call)].append(call.span_id)
    candidates = [call for call in session.calls if call.span_id not in shared_ids]
    model_signatures = {_get_signature(call) for call in candidates if isinstance(call, LLMCall)}
    if len(model_signatures & reference_ids.keys()) < 2:
        return
    new_ids = {}
    for call in candidates:
        if span_ids := reference_ids.get(_get_signature(call)):
            new_ids[call.span_id] = call.span_id = span_ids.pop()
    for call in session.calls:
        if call.parent_span_id:
            call.parent_span_id = new_ids.get(call.parent_span_id, call.parent_span_id)


def normalize_resource(resource: Mapping[str, str]) -> Mapping[str, str]:
    """Add ``deployment.environment.name`` if only its deprecated predecessor is set."""
    if legacy_value := resource.get(_LEGACY_ENVIRONMENT):
        return {ENVIRONMENT: legacy_value, **resource}
    return resource


def find_mixed_labels(mappings: Iterable[Mapping[str, str]]) -> dict[str, list[str]]:
    """Return each key that has several values in ``mappings``, with those values."""
    values_by_key: dict[str, set[str]] = defaultdict(set)
    for mapping in mappings:
        for key, value in mapping.items():
            if stripped := value.strip():
                values_by_key[key].add(stripped)
    return {
        key: sorted(values)[:_MAX_LABEL_VALUES]
        for key, values in sorted(values_by_key.items())
        if len(values) > 1
    }


def _list_label_sets(session: Session) -> tuple[list[Mapping[str, str]], list[Mapping[str, str]]]:
    """Return every value of the session's labels, and every value of its resource attributes."""
    resource = normalize_resource(session.resource)
    explicit_labels: list[Mapping[str, str]] = [session.labels]
    resource_labels = [resource]
    for key, values in session.mixed_labels.items():
        if key not in session.labels:
            (resource_labels if key in resource else explicit_labels).extend(
                {key: value} for value in values
            )
    return explicit_labels, resource_labels


def _merge_calls[C: Call](first: Sequence[C], second: Sequence[C]) -> list[C]:
    # Some harnesses reuse a span id within one recording, so the n-th use matches the n-th use.
    merged: dict[object, C] = {}
    for calls in (first, second):
        use_counts: Counter[str] = Counter()
        for call in calls:
            use_counts[call.span_id] += 1
            key = (call.span_id, use_counts[call.span_id]) if call.span_id else call
            best = max(merged.get(key, call), call, key=_rank_completeness)
            if best.agent == UNKNOWN_AGENT:
                other = merged.get(key, call) if best is call else call
                best = replace(best, agent=other.agent)
            merged[key] = best
    return list(merged.values())


def _rank_completeness(call: Call) -> tuple[int, bool]:
    has_usage = isinstance(call, LLMCall) and call.usage is not None
    return len(call.input or "") + len(call.output or ""), has_usage


def _inherit_agents(session: Session) -> None:
    """Assign the parent's agent to each call whose parent was only in the other recording."""
    agents = {call.span_id: call.agent for call in session.calls if call.span_id}
    for call in sorted((*session.llm_calls, *session.tool_calls), key=lambda call: call.start):
        if call.agent == UNKNOWN_AGENT:
            call.agent = agents.get(call.parent_span_id, UNKNOWN_AGENT)
            if call.span_id:
                agents[call.span_id] = call.agent


def _get_signature(call: Call) -> tuple[object, ...]:
    detail: object = call.name if isinstance(call, ToolCall) else call.agent
    if isinstance(call, LLMCall):
        detail = call.usage and (call.usage.prompt, call.usage.completion)
    return type(call), round(call.start, 3), round(call.end, 3), detail


def _get_end_time(session: Session) -> float:
    return max((call.end for call in session.calls), default=0.0)
