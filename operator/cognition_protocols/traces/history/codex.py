"""Codex rollouts: one file per thread, with one line per conversation item or event.

The format does not group items into replies. A reply is therefore the items around one token usage
report, which some releases write before the items and others after the tool results.
"""

import re
from collections.abc import Iterator

from msgspec import Struct

from cognition_protocols.session.messages import (
    SYSTEM,
    USER,
    extract_content_text,
    normalize_messages,
)
from cognition_protocols.session.model import MAIN_AGENT
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_list,
    to_object,
    to_text,
)
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFragment
from cognition_protocols.traces.history.entries import HistoryEntry, build_usage, to_count
from cognition_protocols.traces.history.reader import HistoryFormat
from cognition_protocols.traces.values import hash_json, to_unix_seconds, validate_session_id

_LINE_TYPES = (
    *("session_meta", "response_item", "event_msg"),
    *("turn_context", "compacted", "token_usage_record"),
)
_TOOL_CALL_TYPES = ("function_call", "custom_tool_call", "local_shell_call")
_TOOL_RESULT_TYPES = ("function_call_output", "custom_tool_call_output")
# The earliest rollouts have these items as top-level lines, without an envelope.
_ITEM_TYPES = ("message", "reasoning", *_TOOL_CALL_TYPES, *_TOOL_RESULT_TYPES)
# Codex sends these instructions with the user role. Earlier releases list skills in them.
_INSTRUCTION_PREFIXES = ("# AGENTS.md instructions", "<user_instructions>")
# The length of a UUID. The turn ids of earlier releases are counters.
_UNIQUE_TURN_ID_LENGTH = 36
# The header of a result of exec_command or write_stdin.
_PROCESS_STATUS = re.compile(
    r"(?:[^\n]*+\n){0,3}?Process (?:running with session ID (\d++)|exited with code (-?\d++))\n"
)
# Codex's own messages, unlike a user's <task>. The last is a subagent's report to its caller.
_NOTICE = re.compile(r"\s*<(?:skill|image|[^\W_]++_\w++)>|Message Type: FINAL_ANSWER")


class _Reply(Struct):
    id: str
    has_tokens: bool = False
    has_results: bool = False
    accepts_items: bool = True


class Codex(HistoryFormat):
    service = "codex"

    def __init__(self) -> None:
        super().__init__()
        self._meta: JsonObject = {}
        self._id = self._session = self._thread = ""
        #: The root of this thread's chain of forks, and the id of the current turn.
        self._ancestor = self._turn = ""
        self._agent, self._model = MAIN_AGENT, ""
        self._time, self._line_number = 0.0, 0
        self._reply: _Reply | None = None
        self._totals: JsonObject = {}
        #: The call that started each running process, and the process that each call polls.
        self._process_calls: dict[str, str] = {}
        self._polled_processes: dict[str, str] = {}
        self._has_usage_records = False
        #: The entry of the last usage record, until its token_count event is read.
        self._usage_record: HistoryEntry | None = None
        self._provider = self._service_tier = ""
        #: When a subagent's thread was created, or 0. Earlier lines are copies of its parent's.
        self._spawn_time = 0.0
        self._first_own_ordinal = 0
        #: The thread continues another, and has no conversation item or turn of its own yet.
        self._is_at_fork = False

    def can_parse(self, document: JsonObject) -> bool:
        if document.get("type") in _LINE_TYPES:
            return isinstance(document.get("payload"), dict)
        if self._id:
            return document.get("type") in _ITEM_TYPES
        return document.keys() - {"git"} == {"id", "timestamp", "instructions"}

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        kind, payload = document.get("type", "session_meta"), to_object(document.get("payload"))
        if "payload" not in document:
            kind, payload = "response_item" if kind in _ITEM_TYPES else kind, document
        self._line_number += 1
        # Line order is authoritative, so clamp timestamps that go backwards.
        time = to_unix_seconds(document.get("timestamp"))
        self._time = max(time, self._time)
        if kind == "session_meta":
            self._begin_thread(payload, time)
        elif not self._id:
            self._begin_thread({"id": hash_json(document)}, time)
        entry = HistoryEntry(
            f"{self._id}-{self._line_number}", self._time, [], self._thread, self._agent
        )
        entry.is_inherited = 0 < time < self._spawn_time or (
            "ordinal" in document and to_count(document["ordinal"]) < self._first_own_ordinal
        )
        if kind == "response_item":
            self._is_at_fork = False
            self._read_item(payload, entry)
        elif kind == "token_usage_record":
            self._has_usage_records = True
            self._read_tokens(to_object(payload.get("usage")), payload.get("response_id"), entry)
            self._usage_record = entry if entry.usage else None
        elif kind == "event_msg":
            self._read_event(payload, entry)
        elif kind in ("turn_context", "compacted"):
            self._model = to_text(payload.get("model")) or self._model
            self._service_tier = to_text(payload.get("service_tier", self._service_tier))
            self._begin_turn(payload)
        if entry.reply:
            entry.model, entry.provider = self._model, self._provider
            entry.service_tier = self._service_tier
        if entry.messages or entry.reply or entry.failed_tool:
            yield from self._emit_fragments(
                entry, self._session, version=self._meta.get("cli_version")
            )

    def _begin_thread(self, meta: JsonObject, time: float) -> None:
        thread = validate_session_id(meta.get("id"))
        # A fork repeats the session_meta line of each ancestor thread.
        if self._id and (thread == self._ancestor or self._meta.get("forked_from_id") == thread):
            self._ancestor = to_text(meta.get("forked_from_id")) or thread
            return
        self._meta, self._id, self._line_number, self._time = meta, thread, 0, time
        self._ancestor = to_text(meta.get("forked_from_id")) or thread
        self._reply, self._totals, self._has_usage_records = None, {}, False
        self._usage_record, self._spawn_time = None, 0.0
        self._first_own_ordinal = to_count(meta.get("subagent_history_start_ordinal"))
        self._provider, self._service_tier = to_text(meta.get("model_provider")), ""
        source = to_object(to_object(meta.get("source")).get("subagent"))
        spawn = to_object(source.get("thread_spawn")) | meta
        self._session, self._thread, self._agent = thread, "", MAIN_AGENT
        if parent := spawn.get("parent_thread_id"):
            root = meta.get("session_id")
            self._session = validate_session_id(root if root and root != thread else parent)
            self._thread = thread
            self._agent = to_text(get_first_value(spawn, "agent_path", "agent_nickname")) or thread
            self._ancestor = to_text(meta.get("forked_from_id") or parent)
            self._spawn_time = min(to_unix_seconds(meta.get("timestamp")) or time, time)
        self._is_at_fork = self._ancestor != thread
        self._session_times.setdefault(self._session, time)

    def _begin_turn(self, context: JsonObject) -> None:
        self._turn = to_text(context.get("turn_id")) or self._turn
        self._reply = None

    def _read_item(self, item: JsonObject, entry: HistoryEntry) -> None:
        kind, reply = item.get("type"), self._reply
        if kind in _TOOL_RESULT_TYPES:
            entry.messages = normalize_messages(item)
            self._read_tool_result(item, entry)
            if reply:
                reply.has_results = True
        elif kind in (*_TOOL_CALL_TYPES, "reasoning") or item.get("role") == "assistant":
            # Some releases write each request of a reply together with its result.
            if (
                not reply
                or not reply.accepts_items
                or (reply.has_results and kind not in _TOOL_CALL_TYPES)
            ):
                reply = self._reply = _Reply(entry.id)
            entry.reply, entry.messages = reply.id, normalize_messages(item)
            if item.get("name") == "write_stdin":
                process = to_object(decode_payload(to_text(item.get("arguments")))).get(
                    "session_id"
                )
                self._polled_processes[to_text(item.get("call_id"))] = to_text(process)
        elif kind in ("message", "agent_message"):
            role = item.get("role", USER)
            for part in to_list(item.get("content")) or [item.get("content")]:
                text = extract_content_text([part])
                author = SYSTEM if text.startswith(_INSTRUCTION_PREFIXES) else role
                entry.messages += (
                    normalize_messages({"role": author, "content": text}) if text else []
                )
            entry.is_meta = all(_NOTICE.match(message["content"]) for message in entry.messages)
            entry.is_meta |= kind == "agent_message" and not entry.thread
            if reply:
                reply.accepts_items = False

    def _read_event(self, event: JsonObject, entry: HistoryEntry) -> None:
        kind = event.get("type")
        if kind in ("task_started", "turn_aborted"):
            self._is_at_fork = False
            self._begin_turn(event)
        elif kind == "thread_settings_applied":
            settings = to_object(event.get("thread_settings"))
            self._provider = to_text(settings.get("model_provider_id")) or self._provider
            self._service_tier = to_text(settings.get("service_tier"))
        elif kind == "token_count":
            self._read_token_count(to_object(event.get("info")), entry)
        elif kind in ("item_completed", "exec_command_end"):
            item = to_object(event.get("item")) or event
            if item.get("status") in ("failed", "declined"):
                entry.failed_tool = to_text(get_first_value(item, "call_id", "id"))

    def _read_token_count(self, info: JsonObject, entry: HistoryEntry) -> None:
        last = to_object(info.get("last_token_usage"))
        totals = to_object(info.get("total_token_usage")) or last
        # The event is sent again whenever a rate limit changes.
        if not totals or totals == self._totals:
            return
        counts = last or {
            key: to_count(n) - to_count(self._totals.get(key)) for key, n in totals.items()
        }
        self._totals = totals
        identity = [self._turn, totals]
        if record := self._usage_record:
            # A fork copies this event without the usage record, so the reply needs both origins.
            entry.reply, entry.time, entry.is_meta = record.reply, record.time, True
            entry.origin, self._usage_record = self._hash_origin(identity), None
        # An event at the start of a fork is a snapshot of the parent's counts.
        elif not (self._has_usage_records or self._is_at_fork):
            self._read_tokens(counts, identity, entry)

    def _hash_origin(self, identity: object) -> str:
        """Identify a reply without its timestamp, which a fork may change."""
        # A nested subagent names only its parent, and a unique turn id needs no ancestor.
        scope = self._turn if len(self._turn) >= _UNIQUE_TURN_ID_LENGTH else self._ancestor
        return hash_json([scope, identity])

    def _read_tokens(self, counts: JsonObject, identity: object, entry: HistoryEntry) -> None:
        keys = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")
        entry.usage = build_usage(*map(counts.get, keys))
        if not entry.usage:
            return
        if self._reply and not self._reply.has_tokens:
            self._reply.accepts_items = False
        else:
            self._reply = _Reply(entry.id)
        self._reply.has_tokens = True
        entry.reply = self._reply.id
        entry.origin = self._hash_origin(identity or entry.id)

    def _read_tool_result(self, item: JsonObject, entry: HistoryEntry) -> None:
        output, call_id = extract_content_text(item.get("output")), to_text(item.get("call_id"))
        process = self._polled_processes.pop(call_id, "")
        if output.startswith("Script failed"):
            entry.failed_tool = call_id
        elif output.startswith(('{"agent_id"', '{"task_name"')):
            entry.subagent = to_text(
                get_first_value(to_object(decode_payload(output)), "agent_id", "task_name")
            )
        elif status := _PROCESS_STATUS.match(output):
            if status[1] and not process:
                self._process_calls[status[1]] = call_id
            elif status[2] and status[2] != "0":
                # A long command reports its exit code to a later call, which polls it.
                entry.failed_tool = self._process_calls.pop(process, call_id)
