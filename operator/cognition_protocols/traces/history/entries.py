"""The common representation of every harness's history records."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct, field

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.session import UNKNOWN_AGENT, LLMCall, Usage
from cognition_protocols.session.context import parse_usage
from cognition_protocols.session.messages import extract_content_text, normalize_tool_request
from cognition_protocols.session.model import MAIN_AGENT
from cognition_protocols.session.payloads import JsonObject, to_number
from cognition_protocols.traces.provider_usage import ExtraCalls

TOKENS_DIVIDED = CodedWarning(
    "TokensUncertain",
    "only token totals were recorded, and were divided evenly among the model calls, "
    "so the share of each call, agent and protocol is an estimate",
)


class HistoryEntry(msgspec.Struct):
    """An input to a model, or a part of the model's reply."""

    #: Entries of one thread with the same id are copies.
    id: str
    time: float
    messages: list[JsonObject]
    #: Empty for the main conversation; otherwise the id of a subagent's thread.
    thread: str = ""
    agent: str = MAIN_AGENT
    #: Written by the harness, and not by the user or the model.
    is_meta: bool = False
    #: Known to be a copy of the conversation that started this thread.
    is_inherited: bool = False
    #: Read from the caller's history, which omits some of a subagent's calls.
    is_relayed: bool = False

    #: The id of the model reply that this entry is a part of.
    reply: str = ""
    #: ``False`` if a different reply in another thread may have the same ``reply`` id.
    is_reply_id_unique: bool = True
    #: Identifies the reply across all sessions that it is copied to. Set on one part only.
    origin: str = ""
    model: str = ""
    provider: str = ""
    #: The tier that the call is billed at, as recorded.
    service_tier: str = ""
    usage: Usage | None = None
    extra_calls: ExtraCalls = ()
    #: Only the token usage of a call. The reply may also be recorded, without a link to this entry.
    is_usage_record: bool = False
    #: The model call ended in an error.
    failed: bool = False

    #: The id of the tool call that failed, if the result's text does not show the failure.
    failed_tool: str = ""
    #: The exit code of this result's command, if the result's text does not show it.
    exit_code: int | None = None
    #: The thread or name of a subagent that this entry reports on, and the subagent's display name.
    subagent: str = ""
    subagent_name: str = ""
    warning: str = ""

    @property
    def size(self) -> int:
        """The length of the messages' text and tool requests."""
        size = 0
        for message in self.messages:
            size += len(message["content"])
            if "tool_calls" in message:
                size += len(msgspec.json.encode(message["tool_calls"]).decode())
        return size


def to_count(value: Any) -> int:
    return max(int(to_number(value) or 0), 0)


def build_message(role: str, content: Any) -> JsonObject:
    return {"role": role, "content": extract_content_text(content)}


def build_reply_message(content: Any, requests: Sequence[JsonObject]) -> JsonObject:
    tool_calls = {"tool_calls": list(map(normalize_tool_request, requests))} if requests else {}
    return build_message("assistant", content) | tool_calls


def build_result_message(call_id: str, content: Any) -> JsonObject:
    return {"role": "tool", "tool_call_id": call_id, "content": extract_content_text(content)}


def build_usage(
    prompt: Any, completion: Any, cache_read: Any, cache_write: Any = 0, cache_write_1h: Any = 0
) -> Usage | None:
    """Build a Usage from raw counts. ``prompt`` includes ``cache_read`` and ``cache_write``."""
    usage = parse_usage(prompt, completion, cache_read)
    if not usage or not cache_write:
        return usage
    written = min(to_count(cache_write), usage.prompt)
    return replace(
        usage, cache_write=written, cache_write_1h=min(to_count(cache_write_1h), written)
    )


def divide_usage(total: Usage, output_tokens: Sequence[int]) -> list[Usage]:
    """Divide ``total`` evenly among calls, each of which keeps its known ``output_tokens``."""
    count = len(output_tokens)
    if sum(output_tokens) > total.completion:
        output_tokens = [0] * count
    remainder = astuple(replace(total, completion=total.completion - sum(output_tokens)))
    shares = (Usage(*((n + index) // count for n in remainder)) for index in range(count))
    return [
        replace(share, completion=share.completion + known)
        for share, known in zip(shares, output_tokens, strict=True)
    ]


def count_output_tokens(prompt: int, output: int, reasoning: int, total: int) -> int:
    """Return the output tokens with reasoning. ``total`` shows if ``output`` already has it."""
    return output if total == prompt + output else output + reasoning


_ReplyKey = tuple[str, str]


class CopiedReplies(Struct):
    """The replies, as (thread, reply id), that a fork copied and that are counted elsewhere."""

    from_other_sessions: set[_ReplyKey] = field(default_factory=set)
    from_other_threads: set[_ReplyKey] = field(default_factory=set)


def find_copied_replies(entries: list[HistoryEntry], origins: set[str]) -> CopiedReplies:
    """Find the replies that were copied by a fork, and set ``is_inherited`` on copied entries.

    ``origins`` identifies the replies that this session produced itself.
    """
    copies = CopiedReplies()
    # Only a session with several threads can have a copy of one of its own entries.
    has_threads = len({entry.thread for entry in entries}) > 1
    owners: dict[tuple[str, str], str] = {}
    for entry in sorted(entries, key=_get_precedence) if has_threads else entries:
        if entry.is_inherited:
            continue
        if has_threads and any(
            owners.setdefault(identifier, entry.thread) != entry.thread
            for identifier in _iter_identifiers(entry)
        ):
            entry.is_inherited = True
            if entry.reply:
                copies.from_other_threads.add((entry.thread, entry.reply))
        elif entry.origin and entry.origin not in origins:
            copies.from_other_sessions.add((entry.thread, entry.reply))
    # Whatever precedes a copied reply was copied with it.
    forked_threads: set[str] = set()
    for entry in reversed(entries) if copies.from_other_threads else ():
        if (entry.thread, entry.reply) in copies.from_other_threads:
            forked_threads.add(entry.thread)
            entry.is_inherited = True
        elif entry.thread in forked_threads and not entry.reply:
            entry.is_inherited = True
    return copies


def _get_precedence(entry: HistoryEntry) -> tuple[bool, bool, float, str]:
    return bool(entry.thread), entry.agent == UNKNOWN_AGENT, entry.time, entry.thread


def _iter_identifiers(entry: HistoryEntry) -> Iterable[tuple[str, str]]:
    reply = entry.reply if entry.is_reply_id_unique else ""
    identifiers = {"id": entry.id, "reply": reply, "origin": entry.origin}
    return (identifier for identifier in identifiers.items() if identifier[1])


#: The maximum delay between a reply and its usage record, in seconds.
_MAX_USAGE_DELAY_SECONDS = 1.0


def attach_usage_records(calls: list[LLMCall], usage_records: list[HistoryEntry]) -> list[LLMCall]:
    """Attach each usage record to its call. Return ``calls`` plus a call per unmatched record."""
    if not usage_records:
        return calls
    calls_by_prompt_tokens: dict[int, list[LLMCall]] = {}
    calls_without_usage: dict[str, deque[LLMCall]] = {}
    for call in sorted(calls, key=attrgetter("end")):
        if call.usage:
            calls_by_prompt_tokens.setdefault(call.usage.prompt, []).append(call)
        else:
            calls_without_usage.setdefault(call.agent, deque()).append(call)
    extra_calls = []
    for record in usage_records:
        candidates = calls_without_usage.get(record.agent, deque())
        while candidates and candidates[0].end < record.time - _MAX_USAGE_DELAY_SECONDS:
            candidates.popleft()
        if record.usage and calls_by_prompt_tokens.get(record.usage.prompt):
            call = calls_by_prompt_tokens[record.usage.prompt].pop()
        elif candidates and candidates[0].start <= record.time:
            call = candidates.popleft()
        else:
            call = LLMCall(
                span_id=record.id, agent=record.agent, start=record.time, end=record.time
            )
            call.success, call.prompt_is_whole = True, False
            extra_calls.append(call)
        call.model, call.usage = call.model or record.model, call.usage or record.usage
    return calls + extra_calls
