"""Trajectories in Harbor's Agent Trajectory Interchange Format (ATIF): one object with all steps.

A subagent's trajectory is embedded or in another file, which does not identify itself as a
subagent's. Each trajectory is therefore a thread, until `assemble` finds the main one.
"""

from collections.abc import Iterator
from copy import replace
from typing import Any

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.errors import InputError
from cognition_protocols.session import UNKNOWN_AGENT, Session, Usage
from cognition_protocols.session.messages import SYSTEM, USER, has_error_flag
from cognition_protocols.session.model import MAIN_AGENT
from cognition_protocols.session.payloads import JsonObject, get_first_value, to_object, to_text
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFragment
from cognition_protocols.traces.history.entries import (
    TOKENS_DIVIDED,
    HistoryEntry,
    build_message,
    build_reply_message,
    build_result_message,
    build_usage,
    divide_usage,
    to_count,
)
from cognition_protocols.traces.history.reader import HistoryFormat
from cognition_protocols.traces.provider_usage import read_service_tier
from cognition_protocols.traces.values import (
    get_object_list,
    hash_json,
    to_unix_seconds,
    validate_session_id,
)

# The format has no field for cache writes. Harbor's converters use these keys of `extra`.
_CACHE_WRITE_KEYS = (
    *("cache_creation_input_tokens", "cache_creation_tokens"),
    *("cache_write_input_tokens", "cache_write_tokens", "cache_write"),
)
_MAX_CALLS_PER_STEP = 1000
# The prefix of a thread that the document itself identifies as a subagent's.
_SUBAGENT_PREFIX = "subagent "
_CONTINUED = CodedWarning(
    "CallsMissing",
    "the trajectory continues in a file that was not read, so calls and skills may be missing; "
    "pass its directory",
)


class Atif(HistoryFormat):
    service = "atif"

    def can_parse(self, document: JsonObject) -> bool:
        version = document.get("schema_version")
        return isinstance(version, str) and version.startswith("ATIF-") and "steps" in document

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        session = validate_session_id(
            get_first_value(document, "session_id", "trajectory_id") or hash_json(document)
        )
        agent = to_object(document.get("agent"))
        if _get_continuation_index(agent):
            session = session.partition("-cont-")[0] or session
        thread = to_text(document.get("trajectory_id")) or session
        for item in self._parse_trajectory(document, session, thread, 0.0):
            if isinstance(item, HistoryEntry):
                yield from self._emit_fragments(item, session, version=agent.get("version"))
            else:
                yield item

    def _parse_trajectory(
        self, trajectory: JsonObject, session: str, thread: str, time: float
    ) -> Iterator[HistoryEntry | TraceFragment]:
        agent, steps = to_object(trajectory.get("agent")), get_object_list(trajectory, "steps")
        embedded = {
            to_text(child.get("trajectory_id")) or hash_json(child): child
            for child in get_object_list(trajectory, "subagent_trajectories")
        }
        # The step ids of every trajectory start at 1, also in a continuation.
        prefix = f"{_get_continuation_index(agent):02}{hash_json([thread, agent, steps[:1]])[:8]}"
        time = next(filter(None, (to_unix_seconds(step.get("timestamp")) for step in steps)), time)
        start_times = dict.fromkeys(embedded, time)
        entries: list[HistoryEntry] = []
        for number, step in enumerate(steps, 1):
            time = max(to_unix_seconds(step.get("timestamp")), time)
            entry = HistoryEntry(f"{prefix}-{number}", time, [], thread)
            entry.agent = to_text(agent.get("name")) or UNKNOWN_AGENT
            entry.is_inherited = bool(step.get("is_copied_context"))
            if (extra := to_object(step.get("extra"))).get("is_sidechain"):
                entry.agent = to_text(extra.get("agent_id")) or UNKNOWN_AGENT
                entry.thread = _SUBAGENT_PREFIX + entry.agent
            results = get_object_list(to_object(step.get("observation")), "results")
            entries += _parse_step(step, results, entry, to_text(agent.get("model_name")))
            references = (
                r for result in results for r in get_object_list(result, "subagent_trajectory_ref")
            )
            for index, reference in enumerate(references):
                child = to_text(
                    get_first_value(reference, "trajectory_id", "session_id", "trajectory_path")
                )
                if child in embedded:
                    start_times[child] = time
                elif child != thread:
                    if (child_session := to_text(reference.get("session_id")) or child) != session:
                        yield self._link_subagent(session, child_session)
                    entries.append(replace(entry, id=f"{entry.id}-ref{index}", subagent=child))
        if not embedded:
            _assign_totals(to_object(trajectory.get("final_metrics")), entries)
        if entries and trajectory.get("continued_trajectory_ref"):
            entries[-1].warning = _CONTINUED
        yield from entries
        for key, document in embedded.items():
            child_thread = f"{_SUBAGENT_PREFIX}{prefix} {key}"
            yield from self._parse_trajectory(document, session, child_thread, start_times[key])

    @staticmethod
    def assemble(session_id: str, bodies: list[Any]) -> Session:
        entries = [body for body in bodies if isinstance(body, HistoryEntry)]
        subagents = {entry.subagent for entry in entries}
        main_entries = [
            entry
            for entry in entries
            if entry.thread not in subagents and not entry.thread.startswith(_SUBAGENT_PREFIX)
        ]
        continued = [entry for entry in main_entries if entry.warning == _CONTINUED]
        if len(set(map(_get_prefix, main_entries))) > len(continued):
            for entry in continued:
                entry.warning = ""
        names = {entry.agent for entry in main_entries}
        # Trajectories of different agents may share a session id without referring to each other.
        if len(names) == 1:
            for entry in main_entries:
                entry.thread, entry.agent = "", MAIN_AGENT
        # Timestamps are optional, and this order decides among equal ones.
        continued_prefixes = set(map(_get_prefix, continued))
        entries.sort(
            key=lambda e: (bool(e.thread), _get_prefix(e) not in continued_prefixes, _get_prefix(e))
        )
        others = [body for body in bodies if not isinstance(body, HistoryEntry)]
        session = HistoryFormat.assemble(session_id, entries + others)
        if len(names) == 1 and UNKNOWN_AGENT not in names:
            session.labels["harness"] = session.resource["service.name"] = names.pop()
        return session


def _get_continuation_index(agent: JsonObject) -> int:
    return to_count(to_object(agent.get("extra")).get("continuation_index"))


def _get_prefix(entry: HistoryEntry) -> str:
    """Return the part of the id of ``entry`` that identifies its trajectory."""
    return entry.id.partition("-")[0]


def _parse_step(
    step: JsonObject, results: list[JsonObject], entry: HistoryEntry, default_model: str
) -> Iterator[HistoryEntry]:
    """Yield the entries of ``step``, each a copy of ``entry``."""
    if step.get("source") != "agent":
        role = USER if step.get("source") == USER else SYSTEM
        yield replace(entry, messages=[build_message(role, step.get("message"))])
        return
    # A tool call's id is unique only within its step.
    requests = [
        {
            "id": f"{entry.id}-{to_text(call.get('tool_call_id')) or index}",
            "name": call.get("function_name"),
            "arguments": call.get("arguments"),
        }
        for index, call in enumerate(get_object_list(step, "tool_calls"))
    ]
    reply = replace(entry, reply=entry.id, is_meta=step.get("llm_call_count") == 0)
    reply.messages = [build_reply_message(step.get("message"), requests)]
    reply.model = to_text(step.get("model_name")) or default_model
    _read_metrics(step, reply)
    yield reply
    for index, result in enumerate(results):
        output = replace(entry, id=f"{entry.id}-result{index}", is_meta=True)
        if source := to_text(result.get("source_call_id")):
            call_id = f"{entry.id}-{source}"
        else:
            call_id = to_text(requests[index]["id"]) if len(requests) == len(results) else ""
        output.messages = [build_result_message(call_id, result.get("content"))]
        extra = to_object(result.get("extra"))
        if (
            has_error_flag(extra)
            or extra.get("tool_result_is_error")
            or (len(requests) == 1 and to_object(step.get("extra")).get("tool_result_is_error"))
        ):
            output.failed_tool = call_id
        yield output


def _read_metrics(step: JsonObject, reply: HistoryEntry) -> None:
    metrics = to_object(step.get("metrics"))
    reply.usage = _parse_usage(metrics)
    reply.service_tier = read_service_tier(to_object(metrics.get("extra")))
    call_count = to_count(step.get("llm_call_count"))
    if call_count > _MAX_CALLS_PER_STEP:
        raise InputError(f"llm_call_count is {call_count}; the limit is {_MAX_CALLS_PER_STEP}")
    if reply.usage and call_count > 1:
        reply.usage, *shares = divide_usage(reply.usage, [0] * call_count)
        reply.extra_calls = tuple((reply.model, share) for share in shares)
        reply.warning = TOKENS_DIVIDED


def _assign_totals(totals: JsonObject, entries: list[HistoryEntry]) -> None:
    """Divide ``totals`` among the replies in ``entries``, if none has its own token counts."""
    replies = [e for e in entries if e.reply and not e.is_meta and not e.is_inherited]
    if not replies or any(reply.usage for reply in replies):
        return
    metrics = {key.removeprefix("total_"): value for key, value in totals.items()}
    extra = to_object(totals.get("extra"))
    metrics["extra"] = {key.removeprefix("total_"): value for key, value in extra.items()}
    if usage := _parse_usage(metrics):
        for reply, share in zip(replies, divide_usage(usage, [0] * len(replies)), strict=True):
            reply.usage, reply.warning = share, TOKENS_DIVIDED if len(replies) > 1 else ""


def _parse_usage(metrics: JsonObject) -> Usage | None:
    extra = to_object(metrics.get("extra"))
    return build_usage(
        metrics.get("prompt_tokens"),
        metrics.get("completion_tokens"),
        metrics.get("cached_tokens"),
        get_first_value(extra, *_CACHE_WRITE_KEYS),
        to_object(extra.get("cache_creation")).get("ephemeral_1h_input_tokens"),
    )
