"""Parse Gemini CLI and Qwen Code chats, which store the messages and usage of Gemini's API.

A Gemini CLI chat is one object with all messages, or a header line and then a line per change.
A Qwen Code chat has lines like Claude Code's, each of which wraps a Gemini message.
"""

from collections.abc import Iterator
from typing import Any

from cognition_protocols.session import UNKNOWN_AGENT, Usage
from cognition_protocols.session.messages import normalize_messages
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
    HistoryEntry,
    build_usage,
    count_output_tokens,
    to_count,
)
from cognition_protocols.traces.history.reader import HistoryFormat
from cognition_protocols.traces.provider_usage import read_service_tier
from cognition_protocols.traces.spill import materialize
from cognition_protocols.traces.values import (
    get_object_list,
    hash_json,
    to_unix_seconds,
    validate_session_id,
)


def parse_gemini_messages(parts: Any, role: str) -> list[JsonObject]:
    parts = parts if isinstance(parts, list) else [parts]
    return normalize_messages({"role": role, "content": list(map(_unwrap_tool_result, parts))})


def _unwrap_tool_result(part: Any) -> Any:
    """If ``part`` is a tool result, reduce its response to the text that the model read."""
    result = to_object(to_object(part).get("functionResponse"))
    response = to_object(result.get("response"))
    if not response.keys() & {"output", "error"}:
        return part
    unwrapped = {
        "response": get_first_value(response, "error", "output"),
        "is_error": bool(response.get("error")),
    }
    return {"functionResponse": result | unwrapped}


def parse_gemini_usage(counts: JsonObject, keys: tuple[str, ...]) -> Usage | None:
    """Parse ``counts``. ``keys`` name the prompt, tool, output, thought, total and cache counts."""
    if to_number(counts.get(keys[0])) is None:
        return None
    prompt, tools, output, thoughts, total, cached = (to_count(counts.get(key)) for key in keys)
    prompt += tools
    return build_usage(prompt, count_output_tokens(prompt, output, thoughts, total), cached)


# Early releases of Qwen Code kept their chats in this shape too.
_REPLY_TYPES = ("gemini", "qwen")
_GEMINI_USAGE_KEYS = ("input", "tool", "output", "thoughts", "total", "cached")


class GeminiCli(HistoryFormat):
    service = "gemini-cli"
    accepts_spilled_lists = True

    def __init__(self) -> None:
        super().__init__()
        self._session = self._thread = ""
        self._time = 0.0

    def can_parse(self, document: JsonObject) -> bool:
        if document.keys() >= {"sessionId", "projectHash"}:
            return True
        return bool(self._session) and ("$set" in document or document.keys() >= {"id", "type"})

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        if document.keys() >= {"sessionId", "projectHash"}:
            self._session = validate_session_id(document["sessionId"])
            self._thread = self._session if document.get("kind") == "subagent" else ""
            self._session_times[self._session] = to_unix_seconds(document.get("startTime"))
            messages = get_object_list(document, "messages")
        elif "$set" in document:
            messages = get_object_list(to_object(document["$set"]), "messages")
        else:
            messages = [materialize(document)]
        for message in messages:
            for entry in self._parse_entries(message):
                if self._thread:
                    entry.thread, entry.agent, entry.origin = self._thread, UNKNOWN_AGENT, ""
                if entry.subagent:
                    # A subagent's file does not identify its caller.
                    yield self._link_subagent(self._session, entry.subagent)
                yield from self._emit_fragments(entry, self._session)

    def _parse_entries(self, message: JsonObject) -> Iterator[HistoryEntry]:
        key = f"{self._thread}{to_text(message.get('id')) or hash_json(message)}"
        time = self._time = to_unix_seconds(message.get("timestamp")) or self._time
        if message.get("type") == "user":
            # Drop tool results here: they are also stored with their tool calls.
            user_messages = [
                m
                for m in parse_gemini_messages(message.get("content"), "user")
                if m["role"] == "user"
            ]
            if user_messages:
                is_context = user_messages[0]["content"].startswith("<session_context>")
                yield HistoryEntry(key, time, user_messages, is_meta=is_context)
        elif message.get("type") in _REPLY_TYPES:
            reply = HistoryEntry(
                key, time, parse_gemini_messages(message.get("content"), "assistant"), reply=key
            )
            reply.model = to_text(message.get("model"))
            reply.usage = parse_gemini_usage(to_object(message.get("tokens")), _GEMINI_USAGE_KEYS)
            # The harness also writes synthetic model replies, as after compressing a chat.
            reply.is_meta = not message.keys() & {"model", "tokens", "toolCalls"}
            reply.origin = f"{key} {time}"
            yield reply
            for index, call in enumerate(get_object_list(message, "toolCalls")):
                yield from _parse_tool_entries(call, f"{key}-{index}", reply)


def _parse_tool_entries(call: JsonObject, key: str, reply: HistoryEntry) -> Iterator[HistoryEntry]:
    call_id = to_text(call.get("id")) or key
    request = {"id": call_id, "name": call.get("name"), "args": call.get("args")}
    request_messages = parse_gemini_messages({"functionCall": request}, "assistant")
    yield HistoryEntry(f"{reply.id} {call_id}", reply.time, request_messages, reply=reply.id)
    failed = call.get("status") in ("error", "cancelled")
    parts = to_list(call.get("result")) or [call.get("result")]
    responses = (to_object(to_object(part).get("functionResponse")) for part in parts)
    response = next(filter(None, responses), {}).get("response", call.get("result"))
    if response is None and not failed:
        return
    result_messages = parse_gemini_messages(
        {"functionResponse": {"id": call_id, "response": response}}, "user"
    )
    time = max(to_unix_seconds(call.get("timestamp")), reply.time)
    result = HistoryEntry(f"{reply.id} {call_id} result", time, result_messages)
    result.failed_tool = call_id if failed else ""
    if agent := to_text(call.get("agentId")):
        name = to_object(call.get("args")).get("agent_name") or call.get("name")
        result.subagent, result.subagent_name = agent, to_text(name)
    yield result


_METADATA_USAGE_KEYS = (
    *("promptTokenCount", "toolUsePromptTokenCount", "candidatesTokenCount"),
    *("thoughtsTokenCount", "totalTokenCount", "cachedContentTokenCount"),
)
_EVENT_USAGE_KEYS = (
    *("input_token_count", "tool_token_count", "output_token_count"),
    *("thoughts_token_count", "total_token_count", "cached_content_token_count"),
)


class QwenCode(HistoryFormat):
    service = "qwen-code"

    def __init__(self) -> None:
        super().__init__()
        self._time = 0.0
        #: The current reply's id. A subagent's tool calls are on separate lines after the reply.
        self._reply = ""
        self._has_rounds = False

    def can_parse(self, document: JsonObject) -> bool:
        return (
            "sessionId" in document
            and "type" in document
            and (
                "parts" in to_object(document.get("message"))
                or "usageMetadata" in document
                or "systemPayload" in document
            )
        )

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        session = validate_session_id(document["sessionId"])
        self._time = self._session_times[session] = (
            to_unix_seconds(document.get("timestamp")) or self._time
        )
        role = "assistant" if document["type"] == "assistant" else "user"
        messages = parse_gemini_messages(to_object(document.get("message")).get("parts"), role)
        entry = HistoryEntry(
            to_text(document.get("uuid")) or hash_json(document), self._time, messages
        )
        if document.get("isSidechain"):
            entry.thread = to_text(document.get("agentId")) or UNKNOWN_AGENT
            entry.agent = (
                to_text(get_first_value(document, "agentName", "agentId")) or UNKNOWN_AGENT
            )
        if role == "assistant":
            self._read_reply(document, entry)
        elif document["type"] == "system":
            event = to_object(to_object(document.get("systemPayload")).get("uiEvent"))
            if not _read_usage_event(event, entry):
                return
        elif not self._has_rounds:
            self._reply = ""
        outcome = to_object(document.get("toolCallResult"))
        if outcome.get("status") in ("error", "cancelled"):
            entry.failed_tool = to_text(outcome.get("callId"))
        entry.subagent = to_text(to_object(outcome.get("resultDisplay")).get("subagentName"))
        is_copy = "forkedFrom" in document
        yield from self._emit_fragments(
            entry, session, version=document.get("version"), is_copy=is_copy
        )

    def _read_reply(self, line: JsonObject, entry: HistoryEntry) -> None:
        parts = map(to_object, to_list(to_object(line.get("message")).get("parts")))
        starts_reply = line.keys() & {"usageMetadata", "agentRound"}
        if self._reply and not starts_reply and all("functionCall" in part for part in parts):
            entry.reply = self._reply
            return
        entry.reply, entry.origin = entry.id, f"{entry.id} {entry.time}"
        entry.model = to_text(line.get("model"))
        counts = to_object(line.get("usageMetadata"))
        entry.usage = parse_gemini_usage(counts, _METADATA_USAGE_KEYS)
        entry.service_tier = read_service_tier(counts)
        entry.is_meta = bool(line.get("clientInitiatedSkills"))
        self._reply, self._has_rounds = entry.id if entry.thread else "", "agentRound" in line


def _read_usage_event(event: JsonObject, entry: HistoryEntry) -> bool:
    """Fill ``entry`` from an API response event, and return whether the event had token usage.

    The chat has such an event for every model call, including subagents' and the harness's own.
    """
    if event.get("event.name") != "qwen-code.api_response":
        return False
    entry.reply, entry.origin = entry.id, f"{entry.id} {entry.time}"
    entry.agent = to_text(event.get("subagent_name")) or entry.agent
    entry.model, entry.usage = (
        to_text(event.get("model")),
        parse_gemini_usage(event, _EVENT_USAGE_KEYS),
    )
    entry.is_usage_record = entry.is_relayed = True
    return entry.usage is not None
