"""Removes the wrappers that instrumentation adds to the input and output of tools and agents.

Some wrappers are unambiguous, such as a LangChain message or an MCP result. ``unwrap_arguments``
and ``unwrap_result`` remove only those, and return the text that a session stores. Others, such as
``{"result": ...}``, may be the tool's own value, so they stay in that text. ``read_arguments`` and
``read_result`` remove both kinds, and also parse truncated JSON.
"""

import re
from typing import Any

from cognition_protocols.session.messages import (
    RESULT_KEYS,
    SYSTEM,
    extract_content_text,
    find_last_text,
    find_structured_messages,
    has_error_flag,
    is_text,
    is_typed_output,
    match_tool_result,
    normalize_messages,
    normalize_tool_result,
    wrap_error_result,
)
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_list,
    to_object,
    to_text,
)

# Real wrappers are three deep at most; the bound stops a payload that encodes itself.
_MAX_WRAPPERS = 8
_ARGUMENT_WRAPPER_KEYS = ("input", "inputs", "arguments", "kwargs")
# Every wrapper of arguments has one of these keys. Most arguments have none, and skip the checks.
_ALL_ARGUMENT_WRAPPER_KEYS = frozenset({*_ARGUMENT_WRAPPER_KEYS, "input_str", "type"})
_MESSAGE_BODY_KEYS = frozenset({"content", "parts", "data"})
_MCP_KEYS = frozenset({"content", "structuredContent", "structured_content", "meta", "_meta"})
# Every wrapper of a result has one of these keys. Most results have none, and skip the checks.
_RESULT_WRAPPER_KEYS = frozenset(
    {"content", "output", "result", "value", "parts", "type", "role", "update", "lc", *RESULT_KEYS}
    | {"tool_call_id", "toolUseId"}
)
# The repr of the MCP SDK's result, recorded when instrumentation does not serialise it.
_PRINTED_MCP_ERROR = re.compile(r"(?:CallToolResult\(|meta=).* is_?[eE]rror=True\)?", re.DOTALL)


def unwrap_arguments(text: str) -> str:
    """Return the unwrapped arguments as text. Incomplete JSON is returned unchanged."""
    value = decode_payload(text)
    for _ in range(_MAX_WRAPPERS):
        if (inner := _strip_argument_wrapper(value)) is None:
            break
        value = inner
    return to_text(value)


def read_arguments(recorded: Any) -> tuple[Any, bool]:
    """Return a tool's decoded arguments, and whether they are truncated or missing."""
    value, is_truncated = recorded, recorded is None
    for _ in range(_MAX_WRAPPERS):
        if isinstance(value, str):
            value, is_level_truncated = _decode_partial(value)
            is_truncated |= is_level_truncated
        if isinstance(value, dict) and _ALL_ARGUMENT_WRAPPER_KEYS.isdisjoint(value):
            break
        if not (
            inner := _strip_argument_wrapper(value)
            or _strip_ambiguous_argument_wrapper(to_object(value))
        ):
            break
        value = inner
    return value, is_truncated


def _strip_argument_wrapper(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1 and "parts" in to_object(value[0]):
        requests = [
            c for message in find_structured_messages(value) for c in message.get("tool_calls", ())
        ]
        return requests[0]["arguments"] if len(requests) == 1 else None
    wrapper = to_object(value)
    if "input_str" in wrapper:
        return wrapper.get("inputs") or decode_payload(to_text(wrapper["input_str"]))
    # smolagents adds a flag of its own.
    if wrapper.keys() - {"sanitize_inputs_outputs"} == {"args", "kwargs"}:
        if not (positional := to_list(wrapper["args"])):
            return wrapper["kwargs"]
        return positional[0] if len(positional) == 1 and not wrapper["kwargs"] else None
    if wrapper.get("type") == "tool_call":
        return wrapper.get("args")
    if wrapper.keys() == {"input"}:
        inner = wrapper["input"]
        inner = decode_payload(inner) if isinstance(inner, str) else inner
        return inner if isinstance(inner, dict) else None
    return None


def _strip_ambiguous_argument_wrapper(value: JsonObject) -> Any:
    if value.keys() == {"args", "kwargs"}:
        return next(iter(to_list(value["args"])), None)
    return get_first_value(value, *_ARGUMENT_WRAPPER_KEYS) if len(value) == 1 else None


def unwrap_result(text: str) -> str:
    """Return the unwrapped result as text, keeping its error flag. Invalid JSON is unchanged."""
    value = decode_payload(text)
    printed, flagged = text if isinstance(value, list) else value, False
    for _ in range(_MAX_WRAPPERS):
        if (inner := _strip_result_wrapper(value)) is None:
            break
        flagged |= has_error_flag(to_object(value))
        printed, value = inner, decode_payload(inner) if isinstance(inner, str) else inner
    return wrap_error_result(to_text(printed)) if flagged else to_text(printed)


def unwrap_genai_result(text: str) -> str:
    """Unwrap ``gen_ai.tool.call.result``, which earlier conventions recorded without a wrapper."""
    inner = _strip_genai_wrapper(to_object(decode_payload(text)))
    return text if inner is None else to_text(inner)


def _strip_genai_wrapper(wrapper: JsonObject) -> Any:
    """Return the result from OpenTelemetry's ``value``, or else from its message ``parts``."""
    parts = wrapper.get("parts") or []
    if not (wrapper and wrapper.keys() <= {"value", "parts"} and isinstance(parts, list)):
        return None
    if not all("type" in to_object(part) for part in parts):
        return None
    if wrapper.get("value") is not None:
        return wrapper["value"]
    return (_is_message(wrapper) and _find_last_result(wrapper)) or extract_content_text(parts)


def read_result(recorded: str | None) -> tuple[Any, bool, bool, str]:
    """Return a tool's result: its decoded value, two flags, and its text as the tool printed it.

    The flags say whether a wrapper marks it as an error, and whether it is truncated or missing.
    """
    inner: Any = recorded
    flagged, is_truncated = False, recorded is None
    for _ in range(_MAX_WRAPPERS):
        value = printed = inner
        if isinstance(printed, str):
            value, is_level_truncated = _decode_partial(printed)
            is_truncated |= is_level_truncated
        if isinstance(value, str) or (
            isinstance(value, dict) and _RESULT_WRAPPER_KEYS.isdisjoint(value)
        ):
            break
        if (inner := _strip_result_wrapper(value)) is None and (
            inner := _strip_ambiguous_result_wrapper(value)
        ) is None:
            break
        flagged |= has_error_flag(to_object(value))
    if isinstance(value, str):
        return value, flagged or bool(_PRINTED_MCP_ERROR.fullmatch(value)), is_truncated, value
    flagged |= isinstance(value, dict) and value.get("isError") is True
    return value, flagged, is_truncated, to_text(printed)


def _strip_result_wrapper(value: Any) -> Any:
    if isinstance(value, list):
        sole_item = to_object(value[0]) if len(value) == 1 else {}
        return _find_last_result(sole_item) if _is_message(sole_item) else None
    if not isinstance(value, dict):
        return None
    if "output" in value and value.keys() <= {"output", "kwargs"}:
        return "" if value["output"] is None else value["output"]
    if value.keys() == {"status", "content"} and value["status"] == "error":
        return value["content"]
    if _is_mcp(value):
        structured = get_first_value(value, "structuredContent", "structured_content")
        return extract_content_text(value["content"]) or structured or ""
    if is_typed_output(value):
        return normalize_tool_result({"output": value})["content"]
    return _find_last_result(value) if _is_message(value) else None


def _is_mcp(value: JsonObject) -> bool:
    if "isError" in value:
        return "content" in value
    return isinstance(value.get("content"), list) and value.keys() - {"is_error"} <= _MCP_KEYS


def _is_message(value: JsonObject) -> bool:
    # A subagent's answer comes as a LangGraph command, whose `update` adds it to the conversation.
    return bool(
        value.keys() & {"lc", "tool_call_id", "toolUseId", "update"}
        or value.get("type") == "constructor"
        or ("tool" in (value.get("type"), value.get("role")) and value.keys() & _MESSAGE_BODY_KEYS)
        or match_tool_result(value)
        or any(match_tool_result(to_object(part)) for part in to_list(value.get("parts")))
    )


def _find_last_result(value: JsonObject) -> str | None:
    role = "" if "update" in value else "tool"
    results = [m["content"] for m in normalize_messages(value, role) if "tool_call_id" in m]
    return results[-1] if results else None


def _strip_ambiguous_result_wrapper(value: Any) -> Any:
    if isinstance(value, list):
        is_parts = value and all(is_text(to_object(part)) for part in value)
        return extract_content_text(value) if is_parts else None
    wrapper = to_object(value)
    if "content" in wrapper and wrapper.keys() <= {"content", "status", "is_error", "role"}:
        return wrapper["content"]
    if messages := to_list(to_object(wrapper.get("update")).get("messages")):
        return messages[-1]
    if "jsonrpc" in wrapper or wrapper.keys() <= {"output", "result", "kwargs"}:
        return wrapper.get("output", wrapper.get("result"))
    return _strip_genai_wrapper(wrapper)


def _decode_partial(text: str) -> tuple[Any, bool]:
    complete = decode_payload(text)
    if not isinstance(complete, str):
        return complete, False
    prefix = decode_payload(complete, partial=True)
    return (prefix, True) if isinstance(prefix, dict) else (complete, False)


def extract_agent_text(text: str, role: str) -> str:
    """Extract the last message of ``role`` from ``text``, an agent's serialized graph state."""
    value = decode_payload(text)
    if isinstance(value, str):
        # A truncated state contains neither the latest question nor the answer.
        return "" if value.startswith(('{"', "[{")) else value
    state = get_first_value(to_object(value), "inputs", "outputs", "args", "output") or value
    messages = find_structured_messages(state)
    # An answer in JSON may well have a key named `instructions`.
    if len(messages) == 1 and messages[0]["role"] == SYSTEM and isinstance(state, dict):
        return text
    return find_last_text(messages, role) or (messages[-1]["content"] if messages else text)
