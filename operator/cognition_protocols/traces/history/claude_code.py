"""Claude Code transcripts: a line per user message, content block or attachment."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct, field

from cognition_protocols.session import UNKNOWN_AGENT, Usage
from cognition_protocols.session.messages import normalize_content
from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_list,
    to_object,
    to_text,
)
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFragment
from cognition_protocols.traces.history.entries import HistoryEntry
from cognition_protocols.traces.history.reader import HistoryFormat
from cognition_protocols.traces.provider_usage import (
    ExtraCalls,
    find_extra_calls,
    find_fallback_model,
    parse_anthropic_usage,
    read_service_tier,
)
from cognition_protocols.traces.values import hash_json, to_unix_seconds, validate_session_id

# Line types without a session id. A transcript can consist of only such lines.
_METADATA_TYPES = ("summary", "file-history-snapshot")
# The harness writes its own notices as replies of this model.
_SYNTHETIC_MODEL = "<synthetic>"
_AGENT_TOOLS = ("Agent", "Task")
# Anthropic's message ids are random and at least this long. A proxy's ids may be sequential.
_MIN_UNIQUE_ID_LENGTH = 24
_ANTHROPIC_ID = re.compile(r"msg_(?:bdrk_|vrtx_)?01[0-9A-Za-z]{18,}")


class _ReplyIds(Struct):
    """Assigns the ids of one thread's replies. A gateway may give all the same ``message.id``."""

    #: By message id, then by request id: the id of the latest such reply.
    _by_message: dict[str, dict[str, str]] = field(default_factory=dict)
    _by_line: dict[str, str] = field(default_factory=dict)
    _prompt_tokens: int = 0
    _follows_prompt: bool = False
    _follows_result: bool = False

    def record_input(self, entry: HistoryEntry) -> None:
        is_prompt = not entry.is_meta
        for message in entry.messages:
            self._follows_result |= "tool_call_id" in message
            is_prompt &= message["role"] == "user"
        self._follows_prompt |= is_prompt

    def assign_id(self, entry: HistoryEntry, message_id: str, request_id: str) -> str:
        if entry.id in self._by_line:
            return self._by_line[entry.id]
        prompt_tokens = entry.usage.prompt if entry.usage else 0
        # A tool may finish while its reply is still being written, but the prompt does not change.
        is_new_prompt = self._follows_prompt or (
            self._follows_result and 0 < self._prompt_tokens != prompt_tokens > 0
        )
        replies = self._by_message.setdefault(message_id, {})
        if not replies:
            replies[request_id] = message_id
        elif not request_id and "" not in replies:
            replies[""] = next(reversed(replies.values()))
        elif request_id not in replies or (is_new_prompt and not entry.is_reply_id_unique):
            replies[request_id] = f"{message_id}-{entry.id}"
        self._prompt_tokens = prompt_tokens
        self._follows_prompt = self._follows_result = False
        return self._by_line.setdefault(entry.id, replies[request_id])


class ClaudeCode(HistoryFormat):
    service = "claude-code"

    def __init__(self) -> None:
        super().__init__()
        self._time = 0.0
        self._start_time = 0.0
        self._threads: dict[str, str] = {}
        self._reply = ("", "", "")
        self._counts: object = None
        self._billing = _parse_billing({})
        #: By session and thread.
        self._reply_ids: defaultdict[tuple[str, str], _ReplyIds] = defaultdict(_ReplyIds)
        #: The subagent name that each call of the agent tool requested, by tool call id.
        self._subagent_names: dict[str, str] = {}

    def can_parse(self, document: JsonObject) -> bool:
        return "type" in document and (
            "sessionId" in document or document["type"] in _METADATA_TYPES
        )

    def split(self, document: JsonObject) -> Iterable[TraceFragment | SessionIdCandidate]:
        line, thread, agent = self._unwrap_line(document)
        self._time = (
            to_unix_seconds(line.get("timestamp") or document.get("timestamp")) or self._time
        )
        self._start_time = self._start_time or self._time
        kind, message = line.get("type"), to_object(line.get("message"))
        if kind in ("user", "assistant"):
            messages = normalize_content(kind, message.get("content"))
        else:
            messages = _parse_listing(line)
        if not messages or message.get("model") == _SYNTHETIC_MODEL:
            return ()
        session = validate_session_id(document.get("sessionId"))
        entry = HistoryEntry(
            _get_line_id(line), self._time, messages, thread, is_relayed=line is not document
        )
        if thread:
            entry.agent = agent or UNKNOWN_AGENT
        self._name_subagent(line, message, entry)
        if kind == "assistant":
            self._read_billing(message, entry)
            self._identify_reply(line, message, session, entry)
        else:
            entry.is_meta = bool(line.get("isMeta"))
            self._reply_ids[session, thread].record_input(entry)
        # Not every fork is marked. Most start after the copied entries, or end after the original.
        is_copy = "forkedFrom" in document or entry.time < self._start_time
        self._session_times[session] = self._time
        return self._emit_fragments(
            entry, session, version=document.get("version"), is_copy=is_copy
        )

    def _read_billing(self, message: JsonObject, entry: HistoryEntry) -> None:
        # Each line of a reply repeats its token counts.
        if (counts := message.get("usage")) != self._counts:
            self._counts, self._billing = counts, _parse_billing(to_object(counts))
        fallback_model, entry.usage, entry.extra_calls, entry.service_tier = self._billing
        entry.model = fallback_model or to_text(message.get("model"))

    def _identify_reply(
        self, line: JsonObject, message: JsonObject, session: str, entry: HistoryEntry
    ) -> None:
        request_id = to_text(line.get("requestId"))
        message_id = to_text(message.get("id")) or request_id or entry.id
        entry.is_reply_id_unique = bool(_ANTHROPIC_ID.fullmatch(message_id))
        reply_ids = self._reply_ids[session, entry.thread]
        entry.reply = reply_ids.assign_id(entry, message_id, request_id)
        if self._reply == (session, entry.thread, entry.reply):
            return
        self._reply = session, entry.thread, entry.reply
        if entry.is_reply_id_unique:
            entry.origin = entry.reply
        elif len(message_id) >= _MIN_UNIQUE_ID_LENGTH:
            entry.origin = hash_json([entry.reply, entry.usage and entry.usage.prompt])
        else:
            entry.origin = hash_json([message_id, entry.time, entry.messages])

    def _name_subagent(self, line: JsonObject, message: JsonObject, entry: HistoryEntry) -> None:
        """Set the subagent of ``entry``. Transcripts repeat the name and type in meta.json."""
        requested_name = ""
        for block in to_list(message.get("content")):
            kind = block.get("type") if isinstance(block, dict) else None
            if kind == "tool_use" and block.get("name") in _AGENT_TOOLS:
                name = get_first_value(to_object(block.get("input")), "name", "subagent_type")
                self._subagent_names[to_text(block.get("id"))] = to_text(name)
            elif kind == "tool_result" and self._subagent_names:
                requested_name = self._subagent_names.pop(
                    to_text(block.get("tool_use_id")), requested_name
                )
        outcome = line.get("toolUseResult")
        if (
            isinstance(outcome, dict)
            and "agentId" in outcome
            and (subagent := to_text(outcome["agentId"]))
        ):
            entry.subagent = subagent
            entry.subagent_name = requested_name or to_text(outcome.get("agentType"))
        elif entry.thread and line["type"] == "assistant":
            entry.subagent = entry.thread
            entry.subagent_name = to_text(line.get("attributionAgent"))

    def _unwrap_line(self, line: JsonObject) -> tuple[JsonObject, str, str]:
        """Return ``line`` or the subagent line that it relays, with the thread and the agent."""
        agent = thread = to_text(line.get("agentId")) if line.get("isSidechain") else ""
        if line.get("isSidechain") and not agent:
            key, parent = _get_line_id(line), to_text(line.get("parentUuid"))
            thread = self._threads[key] = self._threads.get(parent, key)
        while line.get("type") == "progress":
            data = to_object(line.get("data"))
            agent = to_text(data.get("agentId"))
            thread = (
                agent
                or to_text(get_first_value(line, "parentToolUseID", "toolUseID"))
                or UNKNOWN_AGENT
            )
            line = to_object(data.get("message"))
        return line, thread, agent


def _get_line_id(line: JsonObject) -> str:
    return to_text(line.get("uuid")) or hash_json(line)


def _parse_listing(line: JsonObject) -> list[JsonObject]:
    attachment = to_object(line.get("attachment"))
    if line.get("type") != "attachment" or attachment.get("type") != "skill_listing":
        return []
    listing = to_text(attachment.get("content")).strip().splitlines()
    described = {entry.removeprefix("- ").partition(": ")[0] for entry in listing}
    names = map(to_text, to_list(attachment.get("names")))
    listing += [f"- {name}: " for name in names if name not in described]
    content = "\n".join(["<skill_listing>", *listing, "</skill_listing>"])
    return [{"role": "system", "content": content}]


def _parse_billing(counts: JsonObject) -> tuple[str, Usage | None, ExtraCalls, str]:
    """Return the fallback model, the usage, the extra calls and the tier in ``counts``."""
    usage, tier = parse_anthropic_usage(counts), read_service_tier(counts)
    return find_fallback_model(counts), usage, find_extra_calls(counts), tier
