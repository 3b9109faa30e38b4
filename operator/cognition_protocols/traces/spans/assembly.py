"""Assembles a session from its steps: each call's agent, scores, and warnings of missing data."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from copy import replace
from statistics import mean

from cognition_protocols.base.codes import CodedWarning, replace_text
from cognition_protocols.detection.content_warnings import describe_missing_content
from cognition_protocols.session import UNKNOWN_AGENT, AgentCall, LLMCall, Session, ToolCall
from cognition_protocols.session.context import include_cached_tokens
from cognition_protocols.session.merging import find_mixed_labels, normalize_resource
from cognition_protocols.session.payloads import JsonObject, to_number, to_text
from cognition_protocols.session.scores import parse_scores
from cognition_protocols.traces.provider_usage import get_extra_call_tier
from cognition_protocols.traces.spans.ancestry import assign_agents, find_nearest_ancestors
from cognition_protocols.traces.spans.billing import add_billed_parts, get_service_tier
from cognition_protocols.traces.spans.conventions import CONVENTIONS, CONVENTIONS_BY_NAME
from cognition_protocols.traces.spans.duplicates import merge_duplicates
from cognition_protocols.traces.spans.interpretation import select_outermost_harness
from cognition_protocols.traces.spans.joining import (
    attach_logged_messages,
    fill_texts,
    join_log_records,
)
from cognition_protocols.traces.spans.model import (
    Kind,
    Log,
    LoggedMessages,
    LoggedScore,
    SpanKey,
    Step,
)
from cognition_protocols.traces.spans.usage import (
    attach_fetched_tokens,
    build_calls_from_totals,
    classify_unrecognized_steps,
    normalize_usage,
)

EVALUATION_EVENT = "gen_ai.evaluation.result"
#: Marks the events that we export. A collector may send them back.
PROTOCOL_ATTRIBUTE = "cognition.protocol"

_VALUES_BY_LABEL = dict.fromkeys(("pass", "passed", "true", "yes", "correct"), 1.0) | dict.fromkeys(
    ("fail", "failed", "false", "no", "incorrect"), 0.0
)


def parse_logged_score(log: Log, span: SpanKey) -> LoggedScore | None:
    """Return the score that ``log`` gives to ``span``, or None if it has none."""
    attributes = log.attributes
    if log.name != EVALUATION_EVENT or PROTOCOL_ATTRIBUTE in attributes:
        return None
    name = to_text(attributes.get("gen_ai.evaluation.name"))
    value = to_number(attributes.get("gen_ai.evaluation.score.value"))
    if value is None:
        label = to_text(attributes.get("gen_ai.evaluation.score.label"))
        value = _VALUES_BY_LABEL.get(label.lower())
    if not name or value is None or attributes.get("error.type"):
        return None
    return LoggedScore(span, to_text(attributes.get("gen_ai.response.id")), name, log.time, value)


def combine_scores(logged_scores: Iterable[LoggedScore]) -> tuple[dict[str, float], list[str]]:
    """Average each score over the responses that it rates, using the latest value for each."""
    values: dict[str, dict[object, float]] = defaultdict(dict)
    for score in sorted(logged_scores, key=lambda score: (score.time, score.value)):
        values[score.name][score.response_id or score.span] = score.value
    return parse_scores([{name: mean(values[name].values()) for name in sorted(values)}])


_TRUNCATION_ADVICE = "raise OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT in the traced program"


def collect_warnings(
    session: Session, calls: list[Step], steps: dict[SpanKey, Step]
) -> Iterator[str]:
    if dropped := sum(call.dropped_attributes for call in calls):
        yield (
            CodedWarning(
                "AttributesDropped",
                f"attributes were dropped from {dropped} of {len(calls)} calls, "
                "so tokens or messages "
                "may be missing; raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT in the traced program",
            )
        )
    truncated_counts = Counter(
        CONVENTIONS_BY_NAME[c.convention].truncation_advice or _TRUNCATION_ADVICE
        for c in calls
        if c.is_truncated
    )
    for advice, count in truncated_counts.items():
        scope = f"{count} of {len(calls)} calls"
        yield CodedWarning(
            "ContentTruncated", f"content is cut off in {scope}, so skills may be missed; {advice}"
        )
    if (missing := describe_missing_content(session)) and (
        empty := [c for c in calls if not c.input]
    ):
        advice = f"set {empty[0].capture_setting} in the traced program"
        advice = CONVENTIONS_BY_NAME[empty[0].convention].missing_content_advice or advice
        yield replace_text(missing, f"{missing}; {advice}")
    has_cache_reads = any(call.usage and call.usage.cache_read for call in calls)
    if not has_cache_reads and any(
        call.harness == "smolagents" and call.label.endswith(".generate_stream") for call in calls
    ):
        yield CodedWarning(
            "CacheUsageMissing",
            "smolagents records no cached tokens for a streamed call, so the cost may be too high; "
            "set stream_outputs=False",
        )
    if steps and all(step.response_id and _is_orphan(step, steps) for step in steps.values()):
        yield (
            CodedWarning(
                "CallsMayRepeat",
                "only model calls were exported, without the spans above them, so another session "
                "may count the same calls; export those spans, "
                "or turn off the client's own tracing",
            )
        )
    at_risk = [call for call in calls if CONVENTIONS_BY_NAME[call.convention].orphan_warning]
    orphaned = find_nearest_ancestors(steps, at_risk, lambda step: _is_orphan(step, steps))
    orphans = [call for call in at_risk if call in orphaned or _is_orphan(call, steps)]
    yield from sorted({CONVENTIONS_BY_NAME[call.convention].orphan_warning for call in orphans})


def _is_orphan(step: Step, steps: dict[SpanKey, Step]) -> bool:
    return bool(step.parent[1]) and step.parent not in steps


_OTLP_IDS = re.compile(r"[0-9a-f]{32}(?: [0-9a-f]{16})?")


def assemble_session(session_id: str, bodies: list[Step | LoggedMessages | LoggedScore]) -> Session:
    """Build a session from ``bodies``, ignoring order and duplicates. They are not modified."""
    steps = _deduplicate_steps(body for body in bodies if isinstance(body, Step))
    for step in steps.values():
        if step.fails_parent and (parent := steps.get(step.parent)) and parent.is_call:
            parent.success = False
    attach_fetched_tokens(list(steps.values()))
    warnings = normalize_usage(list(steps.values()))
    warnings += classify_unrecognized_steps(steps)
    warnings += join_log_records(steps)
    attach_logged_messages(steps, [body for body in bodies if isinstance(body, LoggedMessages)])
    active = _sort_steps(step for step in steps.values() if step.is_activity)
    # If programs differ, keep the earliest step's value. ``mixed_labels`` has all the values.
    resource = {name: value for step in reversed(active) for name, value in step.resource.items()}
    assign_agents(steps, active)
    calls = [step for step in active if step.is_call]
    totals = [step for step in active if step.usage and step.kind in (Kind.AGENT, Kind.OTHER)]
    enclosing = find_nearest_ancestors(steps, calls, lambda step: step.is_call)
    calls = _postprocess_calls(merge_duplicates(calls, enclosing))
    added, total_warnings = build_calls_from_totals(steps, totals, calls)
    calls = _sort_steps(calls + added) if added else calls
    agents, llms, tools = (
        [call for call in calls if call.kind is kind] for kind in (Kind.AGENT, Kind.LLM, Kind.TOOL)
    )
    fill_texts(agents, llms, tools)
    scores, score_warnings = combine_scores(b for b in bodies if isinstance(b, LoggedScore))
    session = Session(
        id=session_id,
        agent_calls=[AgentCall(**_build_call_fields(call, enclosing)) for call in agents],
        llm_calls=[built for call in llms for built in _iter_llm_calls(call, enclosing)],
        tool_calls=[
            ToolCall(name=call.name, skill=call.skill, **_build_call_fields(call, enclosing))
            for call in tools
        ],
        resource=dict(sorted(resource.items())),
        mixed_labels=find_mixed_labels(normalize_resource(step.resource) for step in active),
        scores=scores,
        anchor=_find_anchor(active),
        trace_ids=frozenset(step.key[0] for step in steps.values() if step.key[0]),
    )
    if harness := select_outermost_harness(step.harness for step in active):
        session.labels["harness"] = harness
    session.warnings += [
        *warnings,
        *total_warnings,
        *score_warnings,
        *collect_warnings(session, llms + tools + agents, steps),
    ]
    return session


def _find_anchor(active: list[Step]) -> tuple[str, str]:
    """Return the trace id and span id of the outermost call in the session's first trace."""
    for step in active:
        if _OTLP_IDS.fullmatch(" ".join(step.key)):
            return step.key
    # Calls that were only logged have at most a trace id, and no span id.
    return min((step.key[0] for step in active if _OTLP_IDS.fullmatch(step.key[0])), default=""), ""


def _sort_steps(steps: Iterable[Step]) -> list[Step]:
    # The span key breaks ties, so that the order of the files does not matter.
    return sorted(steps, key=lambda step: (step.start, -step.end, step.key))


def _postprocess_calls(calls: list[Step]) -> list[Step]:
    for convention in CONVENTIONS:
        if convention.postprocess_calls and (
            convention_calls := [c for c in calls if c.convention == convention.name]
        ):
            others = [call for call in calls if call.convention != convention.name]
            calls = _sort_steps(
                others + convention.postprocess_calls(_sort_steps(convention_calls))
            )
    return calls


def _deduplicate_steps(recorded: Iterable[Step]) -> dict[SpanKey, Step]:
    steps: dict[SpanKey, Step] = {}
    for step in recorded:
        other = steps.get(step.key)
        steps[step.key] = max(step, other, key=_rank_completeness) if other else step
    # Copy the steps that later stages modify.
    return {
        key: replace(step) if step.is_activity or step.thread else step
        for key, step in sorted(steps.items())
    }


def _rank_completeness(step: Step) -> tuple[object, ...]:
    """Rank duplicates. A span may be exported unfinished, or by a back end that drops content."""
    size = len(step.input or "") + len(step.output or "")
    return step.is_call, size, bool(step.tokens), step.end, repr(step)


def _iter_llm_calls(call: Step, enclosing: dict[Step, Step]) -> Iterator[LLMCall]:
    """Yield the model call ``call``, then each additional call that its response reports."""
    usage = include_cached_tokens(call.usage)
    main_call = LLMCall(
        model=call.billing.fallback_model or call.name,
        provider=call.provider,
        usage=usage and add_billed_parts(usage, call.billing),
        service_tier=get_service_tier(call.billing),
        server_address=call.billing.server_address,
        is_cached_response=call.billing.is_cached_response,
        prompt_is_whole=call.prompt_is_whole,
        **_build_call_fields(call, enclosing),
    )
    yield main_call
    for index, (recorded_model, extra_usage) in enumerate(call.billing.extra_calls, 1):
        model = recorded_model or main_call.model
        yield replace(
            main_call,
            span_id=f"{main_call.span_id}-{index}",
            model=model,
            usage=extra_usage,
            service_tier=get_extra_call_tier(
                main_call.service_tier, is_same_model=model == main_call.model
            ),
            input=None,
            output=None,
            prompt_is_whole=False,
        )


def _build_call_fields(call: Step, enclosing: dict[Step, Step]) -> JsonObject:
    return {
        "span_id": call.key[1],
        # Intermediate spans are not kept, so refer to the nearest enclosing call.
        "parent_span_id": (enclosing[call].key if call in enclosing else call.parent)[1],
        "agent": call.agent or UNKNOWN_AGENT,
        "start": call.start,
        "end": call.end,
        "input": call.input,
        "output": call.output,
        "success": call.success,
        "failed": not call.success,
    }
