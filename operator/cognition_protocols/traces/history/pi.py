"""pi sessions: a header line, then one line per entry.

The entries form a tree. Every branch is read, because its calls were made and billed.
"""

from collections.abc import Iterator
from copy import replace

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.session import Usage
from cognition_protocols.session.messages import SYSTEM, USER, extract_content_text
from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_list,
    to_object,
    to_text,
)
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFragment
from cognition_protocols.traces.history.entries import (
    HistoryEntry,
    build_message,
    build_reply_message,
    build_result_message,
    build_usage,
    to_count,
)
from cognition_protocols.traces.history.reader import HistoryFormat
from cognition_protocols.traces.values import hash_json, to_unix_seconds, validate_session_id

_ENTRY_TYPES = ("message", "custom_message", "compaction", "branch_summary", "usage")
_SHELL_TOOLS = ("bash", "powershell")
_NESTED_CALLS_MISSING = CodedWarning(
    "CallsMissing",
    "a tool ran a subagent or other tools whose calls pi did not record in full, "
    "so calls and skills may be missing",
)


class Pi(HistoryFormat):
    service = "pi"

    def __init__(self) -> None:
        super().__init__()
        self._session = self._model = self._provider = ""
        self._time = self._start_time = 0.0

    def can_parse(self, document: JsonObject) -> bool:
        if document.get("type") == "session":
            return document.keys() >= {"id", "timestamp", "cwd"}
        return bool(self._session) and document.get("type") in _ENTRY_TYPES

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        time = to_unix_seconds(document.get("timestamp"))
        if document["type"] == "session":
            self._session, self._time = validate_session_id(document["id"]), 0.0
            self._session_times[self._session] = self._start_time = time
            return
        self._time = max(time, self._time)
        # Version 1 has no entry ids.
        key = to_text(document.get("id")) or hash_json(document)
        for entry in self._parse_entries(document, HistoryEntry(key, self._time, [])):
            # A fork keeps the ids and timestamps. An id alone has only 32 bits.
            entry.origin = f"{entry.id} {time}" if entry.reply else ""
            yield from self._emit_fragments(entry, self._session, is_copy=time < self._start_time)

    def _parse_entries(self, line: JsonObject, entry: HistoryEntry) -> Iterator[HistoryEntry]:
        message = to_object(line.get("message")) or line
        role, content = message.get("role"), message.get("content")
        if role == "assistant":
            self._read_reply(message, entry)
            yield entry
            return
        if role == "toolResult":
            yield from _parse_tool_result(message, entry)
        elif role == SYSTEM:
            sections = map(to_text, to_object(message.get("sections")).values())
            text = "\n\n".join(filter(None, [extract_content_text(content), *sections]))
            yield replace(entry, messages=[build_message(SYSTEM, text)])
        elif content:
            yield replace(entry, messages=[build_message(USER, content)], is_meta=role != USER)
        # A summary, a cache refresh or a tool may call a model outside the conversation.
        if usage := _parse_usage(to_object(message.get("usage"))):
            key = f"{entry.id}-usage"
            call = HistoryEntry(key, entry.time, [], reply=key, usage=usage)
            if role != "toolResult":
                call.model = to_text(line.get("model")) or self._model
                call.provider = to_text(line.get("provider")) or self._provider
            yield call

    def _read_reply(self, message: JsonObject, entry: HistoryEntry) -> None:
        blocks = to_list(message.get("content")) or [message.get("content")]
        requests = [block for block in blocks if to_object(block).get("type") == "toolCall"]
        texts = [block for block in blocks if to_object(block).get("type") != "toolCall"]
        entry.reply, entry.messages = entry.id, [build_reply_message(texts, requests)]
        entry.model = self._model = to_text(get_first_value(message, "responseModel", "model"))
        entry.provider = self._provider = to_text(message.get("provider"))
        entry.usage = _parse_usage(to_object(message.get("usage")))
        entry.failed = message.get("stopReason") in ("error", "aborted")


def _parse_tool_result(message: JsonObject, entry: HistoryEntry) -> Iterator[HistoryEntry]:
    nested = to_object(message.get("nestedCalls"))
    for index, call in enumerate(map(to_object, to_list(nested.get("calls")))):
        key = f"{entry.id}-{index}"
        request = build_reply_message("", [call | {"id": key}])
        yield HistoryEntry(key, entry.time, [request], reply=key, is_meta=True)
        if call.get("status") == "error":
            yield HistoryEntry(f"{key} result", entry.time, [], failed_tool=key)
    call_id, tool = to_text(message.get("toolCallId")), message.get("toolName")
    result = replace(entry, messages=[build_result_message(call_id, message.get("content"))])
    if message.get("isError"):
        result.failed_tool = call_id
    elif tool in _SHELL_TOOLS:
        result.exit_code = 0
    # Subagents are an extension, which runs them in processes that save no session.
    if nested.get("complete") is False or tool == "subagent":
        result.warning = _NESTED_CALLS_MISSING
    yield result


def _parse_usage(counts: JsonObject) -> Usage | None:
    """Convert ``counts``, whose input excludes the cache and whose output includes reasoning."""
    read, written = to_count(counts.get("cacheRead")), to_count(counts.get("cacheWrite"))
    prompt = to_count(counts.get("input")) + read + written
    return build_usage(prompt, counts.get("output"), read, written, counts.get("cacheWrite1h"))
