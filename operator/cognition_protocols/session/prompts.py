"""Parses a stored prompt into typed messages for detectors and evaluators."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.session.messages import (
    SYSTEM,
    USER,
    deduplicate_requests,
    normalize_messages,
    normalize_tool_request,
    parse_instructions,
)
from cognition_protocols.session.payloads import JsonObject, decode_payload, to_list

_MESSAGE_LIST = defer_regex(r'\n\r?\n(?=\[\s*\{\s*"(?:role|content|parts|type)")')
_NEXT_MESSAGE = defer_regex(r",\s*(?=\{)")
# Claude Code's latest turn consists of sections with these headers, separated by `---`.
_TURN_HEADER = defer_regex(
    r"(?:\A|\n\n---\n\n)\[(?:USER(?: PROMPT)?|(TOOL RESULT)[^\]\n]{0,200})\]\n"
)
_PLAIN_KEYS = frozenset({"role", "content", "tool_call_id", "name"})
#: By role, the keys of a message whose text needs no normalization.
_PLAIN_KEYS_BY_ROLE = {
    **dict.fromkeys((SYSTEM, USER, "tool"), _PLAIN_KEYS),
    "assistant": _PLAIN_KEYS | {"tool_calls"},
}
_PLAIN_ROLES = tuple(_PLAIN_KEYS_BY_ROLE)


class ToolRequest(NamedTuple):
    """A tool call that the model requested. The tool did not necessarily run."""

    name: str
    #: An object, or the text that encodes one.
    arguments: Any


class PromptMessage(NamedTuple):
    #: ``system``, ``user``, ``assistant``, ``tool``, or empty when it is not known.
    role: str
    #: All text blocks of the message, joined by newlines.
    text: str
    requests: tuple[ToolRequest, ...] = ()


def read_messages(prompt: str | None) -> tuple[PromptMessage, ...]:
    """Parse the messages of ``prompt``. For a truncated prompt, return the recorded part."""
    if not prompt:
        return ()
    if _TURN_HEADER.match(prompt):
        _, *parts = _TURN_HEADER.split(prompt)
        sections = zip(parts[::2], parts[1::2], strict=True)
        return tuple(PromptMessage("tool" if is_tool else USER, text) for is_tool, text in sections)
    value = decode_payload(prompt)
    # The platform puts separately captured system instructions in front of the JSON.
    if isinstance(value, str) and (boundary := _MESSAGE_LIST.search(value)):
        before, rest = value[: boundary.start()], value[boundary.end() :]
        return _to_prompt_messages(parse_instructions(before) + normalize_messages(rest))
    if isinstance(value, str) and isinstance(start := decode_payload(value, partial=True), str):
        value = start or value
    return _parse_decoded(value) or _to_prompt_messages(normalize_messages(prompt))


def read_appended_messages(earlier: str, prompt: str) -> tuple[PromptMessage, ...] | None:
    """Return the messages that ``prompt`` appends to ``earlier``, or None if it diverges.

    Each prompt repeats the whole conversation, so this avoids decoding most of a session.
    """
    if prompt == earlier:
        return ()
    if earlier.endswith("}]") and prompt.startswith(earlier[:-1]):
        comma = _NEXT_MESSAGE.match(prompt, len(earlier) - 1)
        if comma and isinstance(added := decode_payload("[" + prompt[comma.end() :]), list):
            return _parse_decoded(added)
    return None


def _parse_decoded(value: Any) -> tuple[PromptMessage, ...]:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return _to_prompt_messages(normalize_messages(value))
    # Each prompt repeats the conversation so far, and most of that needs no decoding.
    messages: list[PromptMessage] = []
    for item in value:
        if (
            type(item) is dict
            and (role := item.get("role")) in _PLAIN_ROLES
            and item.keys() <= _PLAIN_KEYS_BY_ROLE[role]
            and type(text := item.get("content")) is str
        ):
            requests: tuple[ToolRequest, ...] = ()
            if "tool_calls" in item:
                normalized = list(map(normalize_tool_request, to_list(item["tool_calls"])))
                requests = _to_tool_requests(deduplicate_requests(normalized))
            messages.append(PromptMessage(role, text, requests))
        else:
            messages += _to_prompt_messages(normalize_messages([item]))
    return tuple(messages)


def _to_prompt_messages(messages: list[JsonObject]) -> tuple[PromptMessage, ...]:
    return tuple(
        PromptMessage(
            message["role"], message["content"], _to_tool_requests(message.get("tool_calls", ()))
        )
        for message in messages
    )


def _to_tool_requests(requests: Iterable[JsonObject]) -> tuple[ToolRequest, ...]:
    return tuple([ToolRequest(request["name"], request["arguments"]) for request in requests])
