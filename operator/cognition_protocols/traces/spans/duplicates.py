"""Merge the steps of a call that was recorded more than once."""

import re
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from itertools import islice, product
from operator import attrgetter

from cognition_protocols.traces.spans.model import NO_BILLING, Billing, Kind, Step

_END = attrgetter("end")
# Far above any real program's count. Avoids quadratic time if every span has a distinct source.
_MAX_POOLS = 32
# What providers add to a model name: a vendor or path prefix, and a snapshot suffix.
_MODEL_DECORATION = re.compile(
    r"^.*/|^(?:[a-z]+[.:])+(?=[a-z])|(?:[-@](?:\d{8}|\d{4}-\d\d-\d\d|\d{3,4}|latest|v\d:\d))+$"
)
_MAX_MODEL_NAME = 200
_PUNCTUATION = re.compile(r"\W")

#: The key that duplicates share, and the indices of the fields that at most one of them may have.
MatchKey = tuple[Hashable, frozenset[int]]


def merge_duplicates(calls: list[Step], enclosing: Mapping[Step, Step]) -> list[Step]:
    """Merge duplicate ``calls``, which are sorted by start. ``enclosing`` maps to parent calls."""
    return merge_sibling_duplicates(_merge_nested_calls(calls, enclosing))


def _merge_nested_calls(calls: list[Step], enclosing: Mapping[Step, Step]) -> list[Step]:
    """Merge each model call nested in a model call, and each agent or tool nested in itself."""
    inner: dict[Step, list[Step]] = {}
    for call in calls:
        outer = enclosing.get(call)
        if outer and outer.kind is call.kind and _is_wrapper(outer, call):
            inner.setdefault(outer, []).append(call)
    wrapped = {call for group in inner.values() for call in group}
    merged: list[Step] = []
    for top in calls:
        if top in wrapped:
            continue
        subtree = [top]
        for call in subtree:
            subtree += inner.get(call, ())
        if top.kind is not Kind.LLM:
            for call in subtree[1:]:
                merge_step(top, call)
            merged.append(top)
            continue
        # Several innermost calls are separately billed attempts, and their wrapper has the sum.
        innermost = [call for call in subtree if call not in inner]
        has_usage = any(call.usage for call in innermost)
        for wrapper in reversed([call for call in subtree if call in inner]):
            if has_usage and len(innermost) > 1:
                # Each attempt has its own tier and its own share of the wrapper's counts.
                wrapper.usage, wrapper.billing = None, NO_BILLING
            merge_step(innermost[-1], wrapper, prefer_longer_input=len(innermost) == 1)
        if len(innermost) == 1 and top.source == innermost[0].source and not top.tokens:
            # The inner span may cover only the receipt of the response.
            innermost[0].start = min(innermost[0].start, top.start)
        merged += innermost
    return sorted(merged, key=lambda call: call.start)


def _is_wrapper(outer: Step, call: Step) -> bool:
    if call.kind is Kind.TOOL:
        if call.is_mcp_request:
            # A framework may prefix the name with its server's, and replace punctuation.
            outer_name, name = (_PUNCTUATION.sub("_", f"_{step.name}") for step in (outer, call))
            return outer_name.endswith(name)
        return outer.name == call.name and outer.source != call.source
    return call.kind is Kind.LLM or outer.agent == call.agent


def merge_sibling_duplicates(calls: list[Step]) -> list[Step]:
    """Merge calls that two instrumentations both recorded, where neither span is the parent."""
    merged: list[Step] = []
    for kind in (Kind.AGENT, Kind.LLM, Kind.TOOL):
        calls_of_kind = [call for call in calls if call.kind is kind]
        if len({call.source for call in calls_of_kind}) > 1:
            sources = {call: frozenset([call.source]) for call in calls_of_kind}
            for get_match_key in _MATCH_KEY_FUNCTIONS:
                calls_of_kind = _merge_matching_calls(calls_of_kind, sources, get_match_key)
        merged += calls_of_kind
    return merged


def _get_usage_key(call: Step) -> MatchKey | None:
    if call.kind is not Kind.LLM or not call.usage:
        return None
    return (call.usage.prompt, call.usage.completion), frozenset()


def _get_raw_tokens_key(call: Step) -> MatchKey | None:
    """Key on the raw counts: only one duplicate may have the separately counted tokens."""
    return (call.tokens[:2], frozenset()) if call.tokens and _get_usage_key(call) else None


def _get_fields_key(shared: tuple[bool, ...], call: Step) -> MatchKey | None:
    """Key on content, agent and model. ``shared`` flags which of those both duplicates have."""
    is_tool = call.kind is Kind.TOOL
    content = call.usage or (call.input if is_tool and not call.is_truncated else None)
    fields = (content, call.agent, not is_tool and _normalize_model_name(call.name))
    shared_values = tuple(value for value, needed in zip(fields, shared, strict=True) if needed)
    if not all(shared_values):
        return None
    name = call.name if is_tool else call.kind is Kind.AGENT and call.agent
    # Unless their content matches, calls of different traces are different calls.
    trace = "" if shared[0] else call.key[0]
    exclusive_fields = frozenset(
        index for index, value in enumerate(fields) if value and not shared[index]
    )
    return (name, trace, shared_values), exclusive_fields


def _normalize_model_name(name: str) -> str:
    """Strip the vendor and snapshot: duplicates may name the requested or the responding model."""
    return _MODEL_DECORATION.sub("", name[:_MAX_MODEL_NAME].lower())


# Most reliable first, so that a call with few fields cannot take another call's duplicate.
_MATCH_KEY_FUNCTIONS: tuple[Callable[[Step], MatchKey | None], ...] = (
    _get_usage_key,
    _get_raw_tokens_key,
    *(partial(_get_fields_key, shared) for shared in product((True, False), repeat=3)),
)


def _merge_matching_calls(
    calls: list[Step],
    sources: dict[Step, frozenset[str]],
    get_match_key: Callable[[Step], MatchKey | None],
) -> list[Step]:
    """Merge each call with the matching call from another source whose end time is closest."""
    pools_by_key: dict[Hashable, dict[tuple[frozenset[str], frozenset[int]], list[Step]]] = {}
    merged: list[Step] = []
    for call in calls:
        if not (match_key := get_match_key(call)):
            merged.append(call)
            continue
        key, fields = match_key
        pools = pools_by_key.setdefault(key, {})
        candidates = [
            (abs(pool[index].end - call.end), pool[index].key, index, pool, other_fields)
            for (other_sources, other_fields), pool in islice(reversed(pools.items()), _MAX_POOLS)
            if other_sources.isdisjoint(sources[call]) and other_fields.isdisjoint(fields)
            for index in _get_neighbor_indices(pool, call.end)
            if _has_overlap(pool[index], call)
        ]
        if candidates:
            _, _, index, pool, other_fields = min(candidates, key=lambda candidate: candidate[:2])
            duplicate = pool.pop(index)
            merge_step(duplicate, call)
            sources[duplicate] |= sources[call]
            call, fields = duplicate, fields | other_fields
        else:
            merged.append(call)
        insort(pools.setdefault((sources[call], fields), []), call, key=_END)
    return merged


def _get_neighbor_indices(pool: list[Step], end: float) -> range:
    index = bisect_left(pool, end, key=_END)
    return range(max(index - 1, 0), min(index + 1, len(pool)))


def _has_overlap(earlier: Step, later: Step) -> bool:
    shorter = min(earlier.end - earlier.start, later.end - later.start)
    return min(earlier.end, later.end) - later.start >= shorter / 2


def merge_step(call: Step, copy: Step, *, prefer_longer_input: bool = True) -> None:
    """Fill in the fields of ``call`` that only ``copy`` has."""
    has_longer_input = (
        prefer_longer_input
        and call.kind is Kind.LLM
        and len(copy.input or "") > len(call.input or "")
    )
    if copy.input and (has_longer_input or not call.input):
        call.input, call.prompt_is_whole = copy.input, copy.prompt_is_whole
    same_tokens = call.tokens and copy.tokens and call.tokens[:2] == copy.tokens[:2]
    same_tokens = same_tokens or _get_usage_key(call) == _get_usage_key(copy)
    if copy.usage and (
        not call.usage
        or (same_tokens and _count_recorded_tokens(copy) > _count_recorded_tokens(call))
    ):
        call.usage, call.tokens = copy.usage, copy.tokens
    if call.kind is Kind.TOOL:
        call.success &= copy.success
    call.billing = Billing._make(
        own or other for own, other in zip(call.billing, copy.billing, strict=True)
    )
    for field in ("agent", "name", "provider", "output", "skill", "resource"):
        setattr(call, field, getattr(call, field) or getattr(copy, field))


def _count_recorded_tokens(call: Step) -> int:
    return call.usage.total + call.usage.cache_read + call.usage.cache_write if call.usage else 0
