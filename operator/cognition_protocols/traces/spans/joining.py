"""Completes calls from the log records that describe them, and from model calls' messages.

Harnesses split the data of a call between its span and several log records. Users export either or
both, so a record without a matching span becomes a call itself.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import groupby
from operator import attrgetter

from cognition_protocols.session.messages import (
    find_last_text,
    normalize_messages,
    serialize_completion,
    serialize_prompt,
)
from cognition_protocols.session.payloads import JsonObject, decode_payload, to_object, to_text
from cognition_protocols.traces.spans.conventions import CONVENTIONS_BY_NAME
from cognition_protocols.traces.spans.conventions.genai import GENAI
from cognition_protocols.traces.spans.duplicates import merge_step
from cognition_protocols.traces.spans.interpretation import is_partial_prompt
from cognition_protocols.traces.spans.model import Kind, LoggedMessages, SpanKey, Step

_START = attrgetter("start")
_ROLE_ORDER = ("system", "user", "assistant", "tool")


def join_log_records(steps: dict[SpanKey, Step]) -> list[str]:
    """Merge log records into their calls and remove them from ``steps``.

    Return a warning for each convention whose model calls need a log record and got none.
    """
    calls = [step for step in steps.values() if step.is_call and not step.is_logged]
    calls_without_log = {call for call in calls if call.kind is Kind.LLM}
    logged = [step for step in steps.values() if step.is_call and step.is_logged]
    logged.sort(key=lambda record: (_get_join_order(record), record.start, record.key))
    for (addendum, _), records in groupby(logged, _get_join_order):
        # Each call matches at most one record per record name.
        unmatched = _UnmatchedCalls(calls)
        for record in records:
            call = unmatched.pop_match(record)
            if call:
                _merge_record(call, record)
                calls_without_log.discard(call)
            if call or addendum:
                del steps[record.key]
            else:
                calls.append(record)
    return sorted(
        {CONVENTIONS_BY_NAME[call.convention].missing_log_warning for call in calls_without_log}
        - {""}
    )


def _get_join_order(record: Step) -> tuple[int, str]:
    addenda = CONVENTIONS_BY_NAME[record.convention].supplemental_records
    return addenda.index(record.label) + 1 if record.label in addenda else 0, record.label


def _get_join_keys(step: Step) -> list[tuple[object, ...]]:
    keys: list[object] = list(step.join_keys)
    if step.kind is Kind.LLM:
        keys.append(step.parent if step.is_logged else step.key)
        # Records are often written outside their span, and then share only the token counts.
        keys += [step.tokens[:2]] if step.tokens else []
    return [(step.kind, join_key) for join_key in keys]


class _UnmatchedCalls:
    """The calls that have not matched a record yet, by join key and sorted by start time."""

    def __init__(self, calls: list[Step]) -> None:
        self._pools: dict[object, list[Step]] = {}
        self._matched: set[Step] = set()
        for call in sorted(calls, key=_START):
            for join_key in _get_join_keys(call):
                # A logged call's parent is the span that it was written in, not its own span.
                if not (call.is_logged and join_key[1] == call.parent):
                    self._pools.setdefault(join_key, []).append(call)

    def pop_match(self, record: Step) -> Step | None:
        """Remove and return the call nearest in time that has the best join key of ``record``."""
        for join_key in _get_join_keys(record):
            pool = self._pools.get(join_key, [])
            while pool:
                after = bisect_right(pool, record.start, key=_START)
                neighbors = range(max(after - 1, 0), min(after + 1, len(pool)))
                gaps = ((_compute_time_gap(pool[index], record), index) for index in neighbors)
                if (call := pool.pop(min(gaps)[1])) not in self._matched:
                    self._matched.add(call)
                    return call
        return None


def _compute_time_gap(call: Step, record: Step) -> float:
    return max(call.start - record.start, record.start - call.end, 0)


def _merge_record(call: Step, record: Step) -> None:
    if call.kind is Kind.TOOL and len(record.input or "") > len(call.input or ""):
        call.input = record.input
    if record.input and (call.is_truncated or not call.input):
        call.input, call.prompt_is_whole = record.input, record.prompt_is_whole
        call.is_truncated = record.is_truncated
    merge_step(call, record, prefer_longer_input=False)
    call.join_keys += tuple(
        join_key for join_key in record.join_keys if join_key not in call.join_keys
    )
    call.thread = call.thread or record.thread


def attach_logged_messages(steps: dict[SpanKey, Step], notes: list[LoggedMessages]) -> None:
    by_span: dict[SpanKey, list[LoggedMessages]] = {}
    distinct = {_get_sort_key(note): note for note in notes}
    for _, note in sorted(distinct.items()):
        by_span.setdefault(note.span, []).append(note)
    if not any(step.kind is Kind.LLM for step in steps.values()):
        _add_synthetic_calls(by_span, steps)
    for key, span_notes in by_span.items():
        if (step := steps.get(key)) and step.kind is Kind.LLM:
            if not step.input:
                prompt = [message for note in span_notes for message in note.prompt]
                step.input = serialize_prompt(prompt)
                step.prompt_is_whole &= not is_partial_prompt(prompt)
            step.output = step.output or serialize_completion(
                [m for note in span_notes for m in note.completion]
            )


def _add_synthetic_calls(
    by_span: dict[SpanKey, list[LoggedMessages]], steps: dict[SpanKey, Step]
) -> None:
    """Add a model call with unknown usage per logged completion, for lack of model call spans."""
    for key in list(by_span):
        turn: list[LoggedMessages] = []
        for index, note in enumerate(by_span.pop(key)):
            turn.append(note)
            if note.completion:
                call_key = key[0], f"{key[1]}-{index}"
                steps[call_key] = Step(
                    key=call_key,
                    parent=key,
                    kind=Kind.LLM,
                    start=turn[0].time,
                    end=note.time,
                    success=True,
                    resource={name: to_text(value) for name, value in note.resource.items()},
                    capture_setting=GENAI.capture_setting,
                )
                by_span[call_key], turn = turn, []


def _get_sort_key(note: LoggedMessages) -> tuple[float, int, str]:
    """Sort by time. Messages with the same timestamp follow the role order of a turn."""
    role = note.prompt[0]["role"] if note.prompt else ""
    return (
        note.time,
        _ROLE_ORDER.index(role) if role in _ROLE_ORDER else len(_ROLE_ORDER),
        repr(note),
    )


def fill_texts(agents: list[Step], llms: list[Step], tools: list[Step]) -> None:
    """Fill in the texts of ``agents`` and ``tools``. Each list must be sorted by start time."""
    by_agent: dict[str, list[Step]] = {}
    for call in llms:
        by_agent.setdefault(call.agent, []).append(call)
    _fill_agent_texts(agents, by_agent)
    _fill_tool_texts(tools, llms)
    _fill_by_position(tools, by_agent)
    _restore_argument_names(tools, llms)


def _fill_agent_texts(agents: list[Step], by_agent: dict[str, list[Step]]) -> None:
    """Fill in an agent's missing input and output from its first and last model calls."""
    for turn in agents:
        agent_llms = by_agent.get(turn.agent, [])
        low, high = (
            bisect_left(agent_llms, turn.start, key=_START),
            bisect_right(agent_llms, turn.end, key=_START),
        )
        if low < high:
            turn.input = turn.input or find_last_text(
                normalize_messages(agent_llms[low].input), "user"
            )
            turn.output = turn.output or agent_llms[high - 1].output


def _fill_tool_texts(tools: list[Step], llms: list[Step]) -> None:
    """Fill in missing tool payloads from the model's messages, matching by tool call id."""
    incomplete = [tool for tool in tools if tool.request_id and not (tool.input and tool.output)]
    if not incomplete:
        return
    # Some models restart their tool call ids each turn, so scope an id to one trace and agent.
    arguments: dict[tuple[str, ...], str] = {}
    results: dict[tuple[str, ...], str] = {}
    for call in llms:
        scope = call.key[0], call.agent
        for message in (*normalize_messages(call.input), *normalize_messages(call.output)):
            if "tool_call_id" in message:
                results[*scope, message["tool_call_id"]] = message["content"]
            for request in message.get("tool_calls", ()):
                arguments[*scope, request["id"]] = to_text(request["arguments"])
    keys = [(tool.key[0], tool.agent, tool.request_id) for tool in incomplete]
    key_counts = Counter(keys)
    for tool, key in zip(incomplete, keys, strict=True):
        if key_counts[key] == 1:
            tool.input = tool.input or arguments.get(key)
            tool.output = tool.output or results.get(key) or None


def _fill_by_position(tools: list[Step], by_agent: dict[str, list[Step]]) -> None:
    """Fill in tool payloads by order: the tools that follow a model call are its requests."""
    tools_by_llm: dict[tuple[str, int], list[Step]] = {}
    for tool in tools:
        index = bisect_right(by_agent.get(tool.agent, []), tool.start, key=_START) - 1
        tools_by_llm.setdefault((tool.agent, index), []).append(tool)
    for (agent, index), executed in tools_by_llm.items():
        if index < 0 or all(tool.input for tool in executed):
            continue
        requester, *following = by_agent[agent][index : index + 2]
        requests = [
            r
            for message in normalize_messages(requester.output)
            for r in message.get("tool_calls", ())
        ]
        if [request["name"] for request in requests] != [tool.name for tool in executed]:
            continue
        results = _match_results(
            requests, normalize_messages(following[0].input) if following else []
        )
        for tool, request, result in zip(executed, requests, results, strict=True):
            if not tool.input:
                tool.input = to_text(request["arguments"])
                tool.output = tool.output or result


def _match_results(requests: list[JsonObject], prompt: list[JsonObject]) -> list[str | None]:
    """Return the result in ``prompt`` for each of ``requests``, or all None if ambiguous."""
    index = next(
        (index for index in reversed(range(len(prompt))) if "tool_calls" in prompt[index]), -1
    )
    results = [message for message in prompt[index + 1 :] if "tool_call_id" in message]
    repeated = (
        [request["arguments"] for request in prompt[index]["tool_calls"]] if index >= 0 else None
    )
    if len(results) != len(requests) or repeated not in (None, [r["arguments"] for r in requests]):
        return [None] * len(requests)
    ids = [request["id"] for request in requests]
    by_id = {result["tool_call_id"]: result for result in results}
    if len(by_id) == len(ids) and by_id.keys() == set(ids):
        results = [by_id[request_id] for request_id in ids]
    return [result["content"] or None for result in results]


def _restore_argument_names(tools: list[Step], llms: list[Step]) -> None:
    """Restore the name of a tool's only argument, from the model's request, if it was omitted."""
    unnamed = [
        tool for tool in tools if tool.input and not isinstance(decode_payload(tool.input), dict)
    ]
    if not unnamed:
        return
    requested = {
        (request["name"], to_text(value)): to_text(arguments)
        for call in llms
        for message in normalize_messages(call.output)
        for request in message.get("tool_calls", ())
        if len(arguments := to_object(request["arguments"])) == 1
        for value in arguments.values()
    }
    for tool in unnamed:
        tool.input = requested.get((tool.name, tool.input or ""), tool.input)
