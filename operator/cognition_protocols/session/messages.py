"""Normalizes the chat messages of every provider and framework.

A normalized message is ``{role, content}`` with text content, plus ``tool_calls`` on a request and
``tool_call_id`` on a result. Normalizing is idempotent.

A message's parts are text, tool requests and tool results. OpenAI, Anthropic, LangChain,
OpenTelemetry and the Vercel AI SDK give a part a ``type``. Gemini and Bedrock nest it under a key
that names its type.
"""

from collections.abc import Sequence
from typing import Any

from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_list,
    to_object,
    to_optional_text,
    to_text,
)

# Tuples, since a recorded `type` need not be hashable.
_REQUEST_TYPES = ("tool_call", "tool_use", "function_call", "custom_tool_call", "tool-call")
_REQUEST_KEYS = ("function_call", "functionCall", "toolUse")
_RESULT_TYPES = (
    "tool_call_response",
    "tool_result",
    "function_call_output",
    "custom_tool_call_output",
    "tool-result",
    "tool-error",
)
RESULT_KEYS = ("function_response", "functionResponse", "toolResult")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_NON_TEXT_TYPES = (
    *("image", "image_url", "input_image", "audio", "input_audio", "video", "media"),
    *("blob", "document", "input_file", "encrypted_content", "step-start"),
)
_NON_TEXT_KEYS = ("inline_data", "inlineData", "file_data", "fileData", "cachePoint")
_GEMINI_THOUGHT_KEYS = frozenset({"thought", "thoughtSignature", "thought_signature"})
_CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "toolCallId", "toolUseId", "id")
# The `type` values of the Vercel AI SDK's tool outputs.
_FAILED_OUTPUT_TYPES = ("error-text", "error-json", "execution-denied")
_OUTPUT_TYPES = ("text", "json", "content")


def is_reasoning(part: JsonObject) -> bool:
    return (
        part.get("type") in _REASONING_TYPES
        or part.get("thought") is True
        or "reasoningContent" in part
    )


def match_tool_request(part: JsonObject) -> JsonObject | None:
    """Return ``part`` as a normalized tool request, or None if it is not a request."""
    if part.get("type") == "local_shell_call":
        return normalize_tool_request(
            part | {"name": "local_shell", "arguments": part.get("action")}
        )
    call = part if part.get("type") in _REQUEST_TYPES else get_first_value(part, *_REQUEST_KEYS)
    return normalize_tool_request(call) if call else None


def normalize_tool_request(value: Any) -> JsonObject:
    call = to_object(value)
    function = call
    if "function" in call or "custom" in call:
        function = to_object(get_first_value(call, "function", "custom")) or call
    arguments = get_first_value(function, "arguments", "args", "input")
    return {
        "id": to_text(get_first_value(call, *_CALL_ID_KEYS)),
        "name": to_text(get_first_value(function, "name", "toolName")),
        "arguments": decode_payload(arguments) if isinstance(arguments, str) else arguments or {},
    }


def match_tool_result(part: JsonObject) -> JsonObject | None:
    """Return ``part`` as a normalized tool message, or None if it is not a tool result."""
    result = part if part.get("type") in _RESULT_TYPES else get_first_value(part, *RESULT_KEYS)
    return normalize_tool_result(to_object(result)) if result else None


def normalize_tool_result(source: JsonObject) -> JsonObject:
    content = get_first_value(source, "content", "response", "result", "output")
    if content is None and source.get("error"):
        content, source = source["error"], source | {"is_error": True}
    failed = has_error_flag(source)
    if isinstance(content, dict):
        # Gemini reports a failure as a response whose only key is `error`.
        failed |= content.keys() == {"error"} and bool(content["error"])
        if is_typed_output(content):
            failed |= content["type"] in _FAILED_OUTPUT_TYPES
            content = get_first_value(content, "value", "reason")
    text = extract_content_text(content)
    return {
        "role": "tool",
        "tool_call_id": to_text(get_first_value(source, *_CALL_ID_KEYS)),
        "content": wrap_error_result(text) if failed else text,
    }


def is_typed_output(value: JsonObject) -> bool:
    if value.get("type") in _FAILED_OUTPUT_TYPES:
        return True
    return value.get("type") in _OUTPUT_TYPES and value.keys() - {"providerOptions"} == {
        "type",
        "value",
    }


def has_error_flag(result: JsonObject) -> bool:
    """Return whether the wrapper of a tool result marks it as an error."""
    return (
        result.get("is_error") is True
        or result.get("isError") is True
        or result.get("status") == "error"
        or result.get("type") == "tool-error"
    )


def wrap_error_result(text: str) -> str:
    """Wrap ``text`` in the JSON that represents a failed tool result."""
    return to_text({"status": "error", "content": text})


def extract_content_text(content: Any) -> str:
    """Join the text parts of ``content`` by newlines. Drop reasoning and media; keep other JSON."""
    if not isinstance(content, list):
        return _extract_part_text(content)
    if len(content) > 1 and not any(map(_is_part, content)):
        return to_text(content)
    return "\n".join([text for part in content if (text := _extract_part_text(part))])


def _is_part(part: Any) -> bool:
    return isinstance(part, str) or bool(to_object(part).keys() & {"type", "text", "parts"})


def is_text(part: JsonObject) -> bool:
    if part.get("type") in _TEXT_TYPES:
        return True
    # Gemini's SDK writes every field of a part, the empty ones too.
    populated_keys = {key for key, value in part.items() if value is not None}
    return populated_keys - _GEMINI_THOUGHT_KEYS == {"text"}


def _extract_part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return to_text(part)
    if _is_plain_text(part):
        return to_text(part["text"])
    if is_reasoning(part) or _is_non_text(part):
        return ""
    if "parts" in part:
        return extract_content_text(part["parts"])
    if is_text(part):
        return to_text(get_first_value(part, "text", "content", "refusal"))
    return to_text(part["json"] if part.keys() == {"json"} else part)


def _is_plain_text(part: JsonObject) -> bool:
    """Whether ``part`` has no key that could make it anything but text. Most parts do not."""
    return len(part) == 2 and "text" in part and part.get("type") in _TEXT_TYPES


def _is_non_text(part: JsonObject) -> bool:
    if part.get("type") in _NON_TEXT_TYPES or get_first_value(part, *_NON_TEXT_KEYS):
        return True
    # A tool's own data may use these keys too, so the rest of the structure must match.
    if part.get("type") in ("file", "uri"):
        return bool(part.keys() & {"mediaType", "mime_type", "modality", "file"})
    media = get_first_value(part, "image", "document", "video") if len(part) == 1 else None
    return "source" in to_object(media)


SYSTEM = "system"
USER = "user"
#: The role of text whose author is unknown.
UNKNOWN = ""

#: Maps each provider's and framework's role names to the normalized role.
ROLES = {
    **{role: role for role in (SYSTEM, USER, "assistant", "tool")},
    "developer": SYSTEM,
    "human": USER,
    "ai": "assistant",
    "model": "assistant",
    "function": "tool",
}
_ROLE_NAMES = tuple(ROLES)
_LANGCHAIN_TYPES = ("system", "human", "ai", "tool")
# The keys under which a request, a response or a graph state stores its messages.
_MESSAGE_KEYS = ("messages", "contents", "generations", "choices", "message", "update")
# Any JSON may have these keys, so they count only if their value contains a role.
_GENERIC_MESSAGE_KEYS = ("input", "prompt", "output", "candidates", "content")
# The request keys of the system prompt, and of the user prompt if there is no message list.
_INSTRUCTION_KEYS = ("system", "instructions", "systemInstruction", "system_instruction")
_USER_PROMPT_KEYS = ("input", "prompt", "contents")


def normalize_messages(value: Any, role: str = UNKNOWN) -> list[JsonObject]:
    """Return the messages in ``value``, with ``role`` as the default. Accepts truncated JSON."""
    if isinstance(value, str):
        decoded = decode_payload(value, partial=True)
        messages = _collect_messages(decoded, role) if isinstance(decoded, dict | list) else []
        return messages or ([{"role": role, "content": value}] if value else [])
    return _collect_messages(value, role)


def find_structured_messages(value: Any) -> list[JsonObject]:
    """Return the messages in ``value`` that have an explicit role."""
    return [message for message in _collect_messages(value, UNKNOWN) if message["role"]]


def parse_instructions(value: Any) -> list[JsonObject]:
    """Parse system instructions from text, a list of parts, or the JSON encoding of either."""
    decoded = decode_payload(value, partial=True) if isinstance(value, str) else value
    if isinstance(value, str) and isinstance(decoded, dict):
        # Other objects are instructions that were written in JSON.
        decoded = decoded if decoded.keys() & {"parts", "text", "content"} else value
    parts = decoded if isinstance(decoded, list) else [decoded]
    text = "\n".join(filter(None, map(_extract_instruction_text, parts)))
    return [{"role": SYSTEM, "content": text}] if text else []


def _extract_instruction_text(part: Any) -> str:
    """Return all text of an instruction ``part``, which may itself be a complete message."""
    return extract_content_text(get_first_value(to_object(part), "text", "content") or part)


def _collect_messages(value: Any, role: str) -> list[JsonObject]:
    if isinstance(value, list):
        if len(value) == 2 and value[0] in (*_LANGCHAIN_TYPES, USER, "assistant"):
            return _normalize_message({"role": value[0], "content": value[1]}, role)
        return [message for item in value for message in _collect_messages(item, role)]
    if not isinstance(value, dict):
        return [{"role": role, "content": value}] if isinstance(value, str) else []
    value = _unwrap_langchain(value)
    if "role" in value or value.get("type") in _LANGCHAIN_TYPES:
        return _normalize_message(value, role)
    if is_reasoning(value):
        # Keep an empty message, so that a reasoning-only response is not parsed as plain text.
        return [{"role": "assistant", "content": ""}]
    if match_tool_request(value) or match_tool_result(value):
        return _normalize_message({"role": "assistant", "content": [value]}, role)
    # A response echoes the instructions, which are not model output.
    instructions = [] if role == "assistant" else _find_instructions(value)
    inner = _find_nested_messages(value, role, is_request=bool(instructions) or "model" in value)
    if inner is not None or instructions:
        return instructions + (inner or [])
    return (
        _normalize_message(value, role)
        if value.keys() & {"content", "parts", "tool_calls", "text"}
        else []
    )


def _find_instructions(request: JsonObject) -> list[JsonObject]:
    instructions = get_first_value(request, *_INSTRUCTION_KEYS) or get_first_value(
        to_object(request.get("config")), *_INSTRUCTION_KEYS
    )
    return parse_instructions(instructions) if instructions else []


def _find_nested_messages(
    value: JsonObject, role: str, *, is_request: bool
) -> list[JsonObject] | None:
    if isinstance(inner := get_first_value(value, *_MESSAGE_KEYS), dict | list):
        return _collect_messages(inner, role)
    for key in _GENERIC_MESSAGE_KEYS:
        # A list under `content` holds the parts of this message, not nested messages.
        if isinstance(inner := value.get(key), dict if key == "content" else dict | list):
            messages = _collect_messages(inner, UNKNOWN)
            if any(message["role"] for message in messages):
                return [message | {"role": message["role"] or role} for message in messages]
    if (
        is_request
        and not role
        and isinstance(user_prompt := get_first_value(value, *_USER_PROMPT_KEYS), str)
    ):
        return [{"role": USER, "content": user_prompt}]
    return None


def _unwrap_langchain(value: JsonObject) -> JsonObject:
    if isinstance(fields := value.get("kwargs"), dict) and ("lc" in value or "content" in fields):
        name = to_text((to_list(value.get("id")) or [""])[-1]).removesuffix("Chunk")
        kind = {"type": name.removesuffix("Message").lower()} if name.endswith("Message") else {}
        return fields | kind
    if value.get("type") in _LANGCHAIN_TYPES and isinstance(value.get("data"), dict):
        return to_object(value["data"]) | {"type": value["type"]}
    return value


def _normalize_message(source: JsonObject, default_role: str) -> list[JsonObject]:
    kind = source.get("type") if source.get("type") in _ROLE_NAMES else None
    role = to_text(source.get("role") or kind or default_role).lower()
    role = ROLES.get(role, role)
    content = get_first_value(source, "content", "parts", "text", "refusal")
    if content == []:
        content = source.get("parts")
    requests = [
        normalize_tool_request(call)
        for call in to_list(get_first_value(source, "tool_calls", "toolCalls"))
    ]
    if call := source.get("function_call"):
        requests.append(normalize_tool_request(call))
    return normalize_content(role, content, requests, source)


def normalize_content(
    role: str,
    content: Any,
    other_requests: Sequence[JsonObject] = (),
    source: JsonObject | None = None,
) -> list[JsonObject]:
    """Return the messages in ``content``, for a normalized ``role``.

    ``source`` is the message that has ``content``, and ``other_requests`` beside it.
    """
    requests = [*other_requests]
    results: list[JsonObject] = []
    texts: list[Any] = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict) or _is_plain_text(part):
            texts.append(part)
        elif request := match_tool_request(part):
            requests.append(request)
        elif result := match_tool_result(part):
            results.append(result)
        elif not is_reasoning(part):
            texts.append(part)
    if role == "tool" and not results and not requests:
        return [normalize_tool_result((source or {}) | {"content": content})]
    if role == SYSTEM:
        texts = list(map(_extract_instruction_text, texts))
    message: JsonObject = {"role": role, "content": extract_content_text(texts) if texts else ""}
    if requests:
        message["tool_calls"] = deduplicate_requests(requests)
    return results if results and not (message["content"] or requests) else [*results, message]


def deduplicate_requests(requests: list[JsonObject]) -> list[JsonObject]:
    """Keep one request per id. LangChain lists one both as a block and under ``tool_calls``."""
    if len(requests) < 2:
        return requests
    return list({item["id"] or index: item for index, item in enumerate(requests)}.values())


def serialize_prompt(messages: list[JsonObject]) -> str | None:
    return to_optional_text(messages) if messages else None


def serialize_completion(messages: list[JsonObject]) -> str | None:
    """Serialize ``messages`` as plain text, or as JSON if they contain tool requests."""
    if any("tool_calls" in message for message in messages):
        return to_optional_text(messages)
    return "\n".join(message["content"] for message in messages if message["content"]) or None


def find_last_text(messages: list[JsonObject], role: str) -> str | None:
    for message in reversed(messages):
        if message["role"] == role and message["content"]:
            return str(message["content"])
    return None
