"""GitHub Copilot CLI's events.jsonl: one line per event, including those of subagents.

Recent releases record the token usage of each call. Earlier ones record only a reply's output
tokens, and each model's totals when the program exits.
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import replace
from dataclasses import astuple

from msgspec import Struct, field

from cognition_protocols.session import Usage
from cognition_protocols.session.messages import SYSTEM, USER
from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_list,
    to_number,
    to_object,
    to_text,
)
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
from cognition_protocols.traces.history.reader import TIME_RESOLUTION, HistoryFormat
from cognition_protocols.traces.values import hash_json, to_unix_seconds, validate_session_id

# The prefixes of a user message's `source` if the harness wrote the message.
_HARNESS_SOURCES = ("skill-", "system")


class _Reply(Struct):
    #: The reply's first entry.
    entry: HistoryEntry
    api_call_id: str
    usage: Usage | None = None
    output_tokens: int = 0


class _ModelTotals(Struct):
    request_count: int = 0
    usage: Usage = field(default_factory=lambda: Usage(0))


class CopilotCli(HistoryFormat):
    service = "github-copilot"

    def __init__(self) -> None:
        super().__init__()
        self._session = ""
        self._begin_session({})

    def _begin_session(self, start: JsonObject) -> None:
        self._version, self._time = start.get("copilotVersion"), 0.0
        self._start_time = to_unix_seconds(start.get("startTime"))
        #: By thread: the selected model, the current reply, and the time of an unanswered prompt.
        self._models = {"": to_text(start.get("selectedModel"))}
        self._open_replies: dict[str, _Reply] = {}
        self._prompt_times: dict[str, float] = {}
        #: Each subagent's thread by the id of the tool call that started it, and its name.
        self._threads: dict[str, str] = {}
        self._agents: dict[str, str] = {}
        self._requested_tools: set[str] = set()
        #: The replies since the program started, and each model's totals when it last exited.
        self._replies: list[_Reply] = []
        self._totals: dict[str, _ModelTotals] = defaultdict(_ModelTotals)
        self._has_usage_records = False

    def can_parse(self, document: JsonObject) -> bool:
        if not isinstance(data := document.get("data"), dict):
            return False
        if document.get("type") == "session.start":
            return "sessionId" in data
        return bool(self._session) and "type" in document

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        kind, data = document["type"], document["data"]
        if kind == "session.start":
            self._session = validate_session_id(data["sessionId"])
            self._begin_session(data)
            return
        self._time = max(to_unix_seconds(document.get("timestamp")), self._time)
        self._session_times[self._session] = self._time
        entry = HistoryEntry(to_text(document.get("id")) or hash_json(document), self._time, [])
        caller = to_text(data.get("parentToolCallId"))
        if thread := to_text(document.get("agentId")) or self._threads.get(caller, caller):
            entry.thread, entry.agent = thread, self._agents.get(thread, thread)
        if kind == "session.shutdown":
            entries = list(self._assign_totals(to_object(data.get("modelMetrics")), entry))
        else:
            self._read_event(kind, data, entry)
            entries = [entry] if entry.messages or entry.reply else []
        for entry in entries:
            entry.origin = f"{entry.id} {entry.time}" if entry.reply == entry.id else ""
            yield from self._emit_fragments(
                entry, self._session, version=self._version, is_copy=entry.time < self._start_time
            )

    def _read_event(self, kind: object, data: JsonObject, entry: HistoryEntry) -> None:
        match kind:
            case "user.message":
                entry.messages = [build_message(USER, data.get("content"))]
                entry.is_meta = bool(data.get("isAutopilotContinuation")) or to_text(
                    data.get("source")
                ).startswith(_HARNESS_SOURCES)
                self._prompt_times[entry.thread] = entry.time
            case "system.message":
                entry.messages = [build_message(SYSTEM, data.get("content"))]
                # The system prompt is recorded after the user message that it precedes.
                if prompt_time := self._prompt_times.get(entry.thread):
                    entry.time = prompt_time - TIME_RESOLUTION
            case "skill.invoked" if data.get("trigger") != "agent-invoked":
                text = f'<skill-context name="{data.get("name")}">\n{to_text(data.get("content"))}'
                entry.messages = [build_message(USER, f"{text}\n</skill-context>")]
                entry.is_meta = True
            case "assistant.turn_start":
                self._open_replies.pop(entry.thread, None)
            case "session.usage_record":
                self._has_usage_records = True
                self._read_usage(to_object(data.get("usage")), entry)
            case "session.compaction_complete" if not self._has_usage_records:
                self._read_usage(to_object(data.get("compactionTokensUsed")), entry)
            case "assistant.message":
                self._read_message(data, entry)
            case "tool.execution_start" | "tool.user_requested":
                if (call_id := to_text(data.get("toolCallId"))) not in self._requested_tools:
                    self._requested_tools.add(call_id)
                    entry.messages = [build_reply_message("", [data])]
                    entry.reply, entry.is_meta = entry.id, True
            case "tool.execution_complete":
                self._read_tool_result(data, entry)
            case "subagent.started":
                call_id = to_text(data.get("toolCallId"))
                thread = self._threads[call_id] = entry.thread or call_id
                self._agents[thread] = to_text(data.get("agentName")) or thread
                self._models[thread] = to_text(data.get("model"))
            case "session.model_change":
                self._models[entry.thread] = to_text(data.get("newModel"))
            case "session.resume":
                self._replies = []

    def _assign_reply(self, data: JsonObject, entry: HistoryEntry) -> _Reply:
        """Add ``entry`` to its thread's current reply if both are of one API call, or start one."""
        api_call_id, reply = to_text(data.get("apiCallId")), self._open_replies.get(entry.thread)
        if not reply or not (
            data.get("chunkIndex") or (api_call_id and api_call_id == reply.api_call_id)
        ):
            reply = self._open_replies[entry.thread] = _Reply(entry, api_call_id)
            self._replies.append(reply)
        self._prompt_times.pop(entry.thread, None)
        entry.reply = reply.entry.id
        entry.model = to_text(data.get("model")) or self._models.get(entry.thread, "")
        return reply

    def _read_usage(self, counts: JsonObject, entry: HistoryEntry) -> None:
        if usage := _parse_usage(counts):
            entry.usage = self._assign_reply(counts, entry).usage = usage

    def _read_message(self, data: JsonObject, entry: HistoryEntry) -> None:
        requests = list(map(to_object, to_list(data.get("toolRequests"))))
        self._requested_tools.update(to_text(request.get("toolCallId")) for request in requests)
        entry.messages = [build_reply_message(data.get("content"), requests)]
        reply = self._assign_reply(data, entry)
        reply.output_tokens = max(reply.output_tokens, to_count(data.get("outputTokens")))

    def _read_tool_result(self, data: JsonObject, entry: HistoryEntry) -> None:
        call_id, error = to_text(data.get("toolCallId")), data.get("error")
        result = data.get("result")
        content = to_object(result).get("content", result) or to_object(error).get("message", error)
        entry.messages = [build_result_message(call_id, content)]
        exit_code = to_number(to_object(data.get("shellExecution")).get("exitCode"))
        entry.failed_tool = call_id if data.get("success") is False or exit_code else ""
        entry.subagent = self._threads.get(call_id, "")

    def _assign_totals(self, metrics: JsonObject, end: HistoryEntry) -> Iterator[HistoryEntry]:
        """Yield the part of each model's totals that no reply has, on the replies without usage."""
        all_replies, self._replies = self._replies, []
        for model, recorded in metrics.items():
            models = (model, "") if len(metrics) == 1 else (model,)
            replies = [reply for reply in all_replies if reply.entry.model in models]
            usage = self._update_totals(model, to_object(recorded), len(replies))
            for reply in replies:
                usage = _subtract_usage(usage, reply.usage or Usage(0))
            unmetered = [reply for reply in replies if not reply.usage]
            if not usage.prompt or (self._has_usage_records and not unmetered):
                continue
            if not unmetered:
                key = f"{end.id}-{model}"
                yield replace(end, id=key, reply=key, model=model, usage=usage)
                continue
            shares = divide_usage(usage, [reply.output_tokens for reply in unmetered])
            for reply, share in zip(unmetered, shares, strict=True):
                entry = replace(reply.entry, id=f"{reply.entry.id}-usage", messages=[], usage=share)
                entry.model, entry.warning = model, TOKENS_DIVIDED if len(unmetered) > 1 else ""
                yield entry

    def _update_totals(self, model: str, metrics: JsonObject, reply_count: int) -> Usage:
        """Store the totals of ``model``, and return its usage since the program started."""
        count = to_count(to_object(metrics.get("requests")).get("count"))
        usage = _parse_usage(to_object(metrics.get("usage"))) or Usage(0)
        previous, self._totals[model] = self._totals[model], _ModelTotals(count, usage)
        # Some releases continue the totals of a resumed session, and others start again at 0.
        is_cumulative = usage.prompt >= previous.usage.prompt and abs(
            count - previous.request_count - reply_count
        ) <= abs(count - reply_count)
        return _subtract_usage(usage, previous.usage) if is_cumulative else usage


def _parse_usage(counts: JsonObject) -> Usage | None:
    """Convert ``counts``, whose input includes the cache and whose output includes reasoning."""
    return build_usage(
        get_first_value(counts, "inputTokens", "input"),
        get_first_value(counts, "outputTokens", "output"),
        get_first_value(counts, "cacheReadTokens", "cachedInput"),
        counts.get("cacheWriteTokens"),
    )


def _subtract_usage(total: Usage, part: Usage) -> Usage:
    return Usage(*(max(a - b, 0) for a, b in zip(astuple(total), astuple(part), strict=True)))
