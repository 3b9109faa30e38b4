"""Normalize token counts to match what the provider bills.

Input should include cache reads and writes, and output should include reasoning. Many producers
pass on the provider's counts, which exclude those, and nothing in a span says so.

Spans that are not marked as model calls may have token totals too. Most repeat the counts of the
model calls inside them, and must not be counted again. If those calls have no spans or no counts,
however, the totals are the only record.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from copy import replace
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.session import Usage
from cognition_protocols.session.context import parse_usage
from cognition_protocols.traces.spans.ancestry import find_nearest_ancestors
from cognition_protocols.traces.spans.conventions import SHARED_CONVENTIONS
from cognition_protocols.traces.spans.duplicates import merge_sibling_duplicates
from cognition_protocols.traces.spans.model import Kind, Span, SpanKey, Step, TokenCounts

_FIELDS = ("input", "output", "cached", "cache_write", "reasoning", "total")
_ATTRIBUTES_BY_FIELD = [
    [
        name
        for convention in SHARED_CONVENTIONS
        for name in attrgetter(f"{field}_tokens")(convention)
    ]
    for field in _FIELDS
]
# These attribute names changed often, and producers invented their own before they were specified.
_USAGE_PREFIXES = ("gen_ai.usage.", "gen_ai.aggregated_usage.", "llm.usage.", "llm.token_count.")
_FIELD_PATTERNS = {
    "cache_write": re.compile("cache_?.{0,8}(?:writ|creat)"),
    "cache_read": re.compile("cache_?.{0,8}(?:read|hit)|(?<!un)(?<!non)(?<!non_)cached"),
    "reasoning": re.compile("reasoning|thought|thinking"),
}
_MAX_ATTRIBUTE_LENGTH = 200


def parse_token_counts(span: Span) -> TokenCounts | None:
    """Return the raw counts. Return None without an input count, or if all are 0 (unreported)."""
    if not (prompt := span.get_text(*_ATTRIBUTES_BY_FIELD[0])) or not (
        usage := parse_usage(prompt, 1)
    ):
        return None
    tokens = TokenCounts(
        usage.prompt, *(parse_count(span.get_text(*names)) for names in _ATTRIBUTES_BY_FIELD[1:])
    )
    nonstandard_counts: dict[str, int] = {}
    for name, value in span.attributes.items():
        if name.startswith(_USAGE_PREFIXES) and (
            field := _match_field(name[:_MAX_ATTRIBUTE_LENGTH])
        ):
            # Take the maximum: a count may appear with its breakdown, such as by cache lifetime.
            count = max(parse_count(value), nonstandard_counts.get(field, 0))
            nonstandard_counts[field] = getattr(tokens, field) or count
    tokens = tokens._replace(**nonstandard_counts)
    return tokens if any(tokens) else None


def parse_count(value: object) -> int:
    return usage.prompt if value and (usage := parse_usage(value)) else 0


@lru_cache(maxsize=1024)
def _match_field(name: str) -> str:
    name = name.lower()
    patterns = () if "cost" in name else _FIELD_PATTERNS.items()
    return next((field for field, pattern in patterns if pattern.search(name)), "")


def attach_fetched_tokens(steps: list[Step]) -> None:
    """Give a model call without counts, such as a background one, those of a later fetch."""
    fetches = sorted((step for step in steps if step.fetched_tokens), key=attrgetter("end"))
    tokens_by_response = {step.response_id: step.fetched_tokens for step in fetches}
    calls = [step for step in steps if step.kind is Kind.LLM and step.response_id]
    counted_responses = {call.response_id for call in calls if call.tokens}
    for call in calls:
        if call.response_id not in counted_responses and not call.billing.is_cached_response:
            call.tokens = tokens_by_response.pop(call.response_id, None)


def normalize_usage(steps: list[Step]) -> list[str]:
    """Set each step's ``usage``. Return a warning if totals exceed input plus output.

    An instrumentation counts one model's tokens consistently, so one unambiguous call determines
    how the ambiguous calls are read.
    """
    groups: dict[tuple[str, str, Kind], list[tuple[Step, TokenCounts]]] = {}
    for step in steps:
        if step.tokens:
            groups.setdefault((step.source, step.name, step.kind), []).append((step, step.tokens))
    unexplained = 0
    for group in groups.values():
        is_cache_excluded = any(
            _is_counted_separately(t, _count_cache_tokens(t), t.input, t.reasoning)
            for _, t in group
        )
        is_reasoning_excluded = any(
            _is_counted_separately(t, t.reasoning, t.output, _count_cache_tokens(t))
            for _, t in group
        )
        for step, tokens in group:
            prompt = tokens.input + (_count_cache_tokens(tokens) if is_cache_excluded else 0)
            completion = tokens.output + (tokens.reasoning if is_reasoning_excluded else 0)
            remainder = max(tokens.total - prompt - completion, 0)
            if not tokens.reasoning and "gemini" in step.name.lower():
                # Gemini's reasoning tokens often appear only in the total.
                completion += remainder
            elif step.kind is Kind.LLM:
                unexplained += remainder
            step.usage = Usage(prompt, completion, tokens.cache_read, tokens.cache_write)
    if not unexplained:
        return []
    return [
        CodedWarning(
            "TokensUncertain",
            f"the recorded totals have {unexplained:,} tokens more than input and output together; "
            "those are not counted, since nothing says which they are",
        )
    ]


def _count_cache_tokens(tokens: TokenCounts) -> int:
    return tokens.cache_read + tokens.cache_write


def _is_counted_separately(tokens: TokenCounts, part: int, whole: int, other_part: int) -> bool:
    """Return whether ``part`` is excluded from ``whole``: it is larger, or the total adds it.

    A total without ``part`` proves nothing, since the producer may just add input and output.
    """
    remainder = tokens.total - tokens.input - tokens.output
    return part > whole or (part > 0 and remainder in (part, part + other_part))


_MAX_NAMES, _MAX_NAME_LENGTH = 5, 80


def classify_unrecognized_steps(steps: dict[SpanKey, Step]) -> list[str]:
    """Classify each unrecognized span. Return warnings for those outside any known model call."""
    unrecognized = [step for step in steps.values() if step.kind is Kind.UNRECOGNIZED]
    if not unrecognized:
        return []
    calls = [step for step in steps.values() if step.is_call]
    ancestors = find_nearest_ancestors(steps, calls + unrecognized, lambda step: step.is_activity)
    enclosing = _collect_ancestors([c for c in calls if c.kind is Kind.LLM], ancestors)
    enclosing |= _collect_ancestors([step for step in unrecognized if step.usage], ancestors)
    inside = {
        step for step in unrecognized if step in ancestors and ancestors[step].kind is Kind.LLM
    }
    counted: list[Step] = []
    uncounted: list[Step] = []
    for step in unrecognized:
        step.kind = Kind.LLM if step.usage and step not in enclosing else Kind.OTHER
        if step in enclosing or (step in inside and not step.usage):
            continue
        if step not in inside or step.usage != ancestors[step].usage:
            (counted if step.usage else uncounted).append(step)
    outcomes = {"each is counted as a model call": counted, "they are not counted": uncounted}
    return [
        CodedWarning(
            "SpansUnrecognized",
            f"spans with a model or tokens are not marked in any known way, and {outcome}: "
            f"{_format_span_names(spans)}; "
            "set gen_ai.operation.name and gen_ai.usage.* on those that call a model",
        )
        for outcome, spans in outcomes.items()
        if spans
    ]


def _collect_ancestors(steps: list[Step], ancestors: dict[Step, Step]) -> set[Step]:
    collected: set[Step] = set()
    for step in steps:
        while (outer := ancestors.get(step)) and outer not in collected:
            collected.add(step := outer)
    return collected


def build_calls_from_totals(
    steps: dict[SpanKey, Step], totals: list[Step], calls: list[Step]
) -> tuple[list[Step], list[str]]:
    """Count the ``totals`` that no model call accounts for. Return new calls and warnings."""
    if not totals:
        return [], []
    llms = [call for call in calls if call.kind is Kind.LLM]
    ancestors = find_nearest_ancestors(steps, llms + totals, set(totals).__contains__)
    children: dict[Step, list[Step]] = {}
    for step in llms + totals:
        if step in ancestors:
            children.setdefault(ancestors[step], []).append(step)
    outermost_first = [total for total in totals if total not in ancestors]
    for total in outermost_first:
        outermost_first += [step for step in children.get(total, ()) if step.kind is not Kind.LLM]
    counted = {call: call.usage for call in llms if call.usage}
    call_index = _CallTimeIndex(list(counted))
    turns = {call for call in calls if call.kind is Kind.AGENT}
    added, used = [], []
    for total in reversed(outermost_first):
        inner = children.get(total, [])
        known = [step for step in inner if step in counted]
        usage = _compute_residual_usage(total, {step: counted[step] for step in known}, turns)
        if not known and call_index.accounts_for(total):
            usage = None
        if total.usage:
            parts = [counted[step] for step in known] + ([usage] if usage else [])
            counted[total] = _sum_usage(parts) if parts else total.usage
        if usage:
            used.append(total)
            if uncounted := [s for s in inner if s.kind is Kind.LLM and s not in counted]:
                uncounted[-1].usage = usage
            else:
                added.append(_build_synthetic_call(total, usage))
    warning = CodedWarning(
        "TokensUncertain",
        f"tokens were recorded only as the totals of {_format_span_names(used)}, "
        "and each total counts as one "
        "model call's; instrument the model's client to see how many calls there were, and when",
    )
    added.sort(key=lambda call: (call.start, call.key))
    return merge_sibling_duplicates(added), [warning] if used else []


def _compute_residual_usage(
    total: Step, inner: dict[Step, Usage], turns: set[Step]
) -> Usage | None:
    """Return the usage of ``total`` that ``inner`` does not account for, if it is an agent's.

    ``turns`` has no duplicates, so a step in it is a subagent even if it has its caller's name.
    """
    usage = total.usage
    if not inner or not usage:
        return usage
    if total.kind is not Kind.AGENT or any(
        s.agent == total.agent and s not in turns for s in inner
    ):
        return None
    others = _sum_usage(list(inner.values()))
    if usage.prompt < others.prompt or usage.completion < others.completion:
        return usage
    # Exactly equal counts are a repetition, whatever the convention says.
    if total.excludes_subagents and usage.total != others.total:
        return usage
    remainder = Usage(
        usage.prompt - others.prompt,
        usage.completion - others.completion,
        max(usage.cache_read - others.cache_read, 0),
        max(usage.cache_write - others.cache_write, 0),
    )
    return remainder if remainder.total else None


def _sum_usage(usages: list[Usage]) -> Usage:
    counts = ((u.prompt, u.completion, u.cache_read, u.cache_write) for u in usages)
    return Usage(*map(sum, zip(*counts, strict=True)))


def _build_synthetic_call(total: Step, usage: Usage) -> Step:
    trace, span = total.key
    return replace(
        total,
        key=(trace, f"{span}-tokens"),
        parent=total.key,
        kind=Kind.LLM,
        usage=usage,
        input=None,
        output=None,
        prompt_is_whole=False,
        dropped_attributes=False,
        is_truncated=False,
    )


class _CallTimeIndex:
    """Model calls by start time. A call may be a sibling of its total, or in another trace."""

    def __init__(self, calls: list[Step]) -> None:
        calls = sorted(calls, key=lambda call: call.start)
        self._starts = [call.start for call in calls]
        self._sums = [0, *accumulate(call.usage.total if call.usage else 0 for call in calls)]
        self._by_agent: dict[str, list[float]] = {}
        for call in calls:
            self._by_agent.setdefault(call.agent, []).append(call.start)

    def accounts_for(self, total: Step) -> bool:
        low, high = _find_index_range(total, self._starts)
        if total.kind is not Kind.AGENT:
            return low < high
        if total.usage and self._sums[high] - self._sums[low] == total.usage.total:
            return True
        ranges = (
            _find_index_range(total, self._by_agent.get(agent, [])) for agent in (total.agent, "")
        )
        return any(low < high for low, high in ranges)


def _find_index_range(step: Step, times: list[float]) -> tuple[int, int]:
    return bisect_left(times, step.start), bisect_right(times, step.end)


def _format_span_names(spans: list[Step]) -> str:
    counts = sorted(Counter(span.label[:_MAX_NAME_LENGTH] for span in spans).items())
    shown = [f"{name!r} ({n} spans)" if n > 1 else repr(name) for name, n in counts[:_MAX_NAMES]]
    return ", ".join(shown) + (
        f" and {omitted_count} more" if (omitted_count := len(counts) - len(shown)) else ""
    )
