"""Formats the input and output of a call for reading."""

import re
from collections.abc import Iterable, Iterator
from operator import ne
from typing import Any, NamedTuple

from cognition_protocols.activity.events import strip_agent_prefix
from cognition_protocols.base.formatting import pluralize, truncate_line
from cognition_protocols.results.timeline.model import PartName
from cognition_protocols.session import Call, LLMCall, PromptMessage, ToolCall
from cognition_protocols.session.payloads import decode_payload, to_optional_text
from cognition_protocols.session.prompts import read_messages

_PREVIEW_LENGTH = 160
_MATCH_CONTEXT_LENGTH = 30
# A preview decodes no more than this.
_PREVIEW_SOURCE_LENGTH = 4_000
# Indenting multiplies the size of deeply nested JSON, so the rest stays JSON.
_MAX_DEPTH = 8


class Text(NamedTuple):
    title: str
    text: str | None


def get_recorded_text(call: Call) -> dict[PartName, Text]:
    return {
        "input": Text("Input, as recorded", to_optional_text(call.input)),
        "output": Text("Output, as recorded", to_optional_text(call.output)),
    }


def format_text(call: Call, previous: LLMCall | None) -> dict[PartName, Text]:
    """Format the input and output of ``call``. ``previous`` is its agent's previous model call."""
    if isinstance(call, LLMCall):
        return {
            "input": _format_prompt(call, previous),
            "output": Text("Answer", _format_model_output(call.output)),
        }
    titles = ("Arguments", "Output") if isinstance(call, ToolCall) else ("Request", "Reply")
    arguments, output = (
        None
        if text is None
        else _format_outline(decode_payload(strip_agent_prefix(text, call.agent)))
        for text in (call.input, call.output)
    )
    return {"input": Text(titles[0], arguments), "output": Text(titles[1], output)}


def format_preview(call: Call) -> str:
    text = call.output if isinstance(call, LLMCall) else call.input
    start = strip_agent_prefix((text or "")[:_PREVIEW_SOURCE_LENGTH], call.agent)
    if isinstance(call, LLMCall):
        return truncate_line(_format_model_output(start) or "", _PREVIEW_LENGTH)
    return truncate_line(_format_outline(decode_payload(start, partial=True)), _PREVIEW_LENGTH)


def format_error(call: Call) -> str:
    start = (call.output or "")[:_PREVIEW_SOURCE_LENGTH]
    return truncate_line(_format_outline(decode_payload(start, partial=True)), _PREVIEW_LENGTH)


def format_match(match: re.Match[str]) -> str:
    start = max(match.start() - _MATCH_CONTEXT_LENGTH, 0)
    excerpt = truncate_line(match.string[start : start + 2 * _PREVIEW_LENGTH], _PREVIEW_LENGTH)
    return f"…{excerpt}" if start else excerpt


def _format_prompt(call: LLMCall, previous: LLMCall | None) -> Text:
    """Omit the leading messages that ``previous`` already had."""
    if not (messages := read_messages(call.input)):
        return Text("Prompt", to_optional_text(call.input))
    earlier = read_messages(previous.input) if previous else ()
    changed = (
        index for index, pair in enumerate(zip(earlier, messages, strict=False)) if ne(*pair)
    )
    repeated = min(next(changed, len(earlier)), len(messages) - 1)
    title = f"Prompt ({pluralize(repeated, 'repeated message')} left out)"
    return Text(title if repeated else "Prompt", _format_messages(messages[repeated:]))


def _format_model_output(output: str | None) -> str | None:
    messages = read_messages(output)
    if messages and all(message.role for message in messages):
        return "\n\n".join(map(_format_message, messages))
    return None if output is None else _format_outline(decode_payload(output))


def _format_messages(messages: Iterable[PromptMessage]) -> str:
    return "\n\n".join(
        f"[{message.role}]\n{_format_message(message)}"
        if message.role
        else _format_message(message)
        for message in messages
    )


def _format_message(message: PromptMessage) -> str:
    text = _format_outline(decode_payload(message.text)) if message.role == "tool" else message.text
    requests = (
        f"→ {name}\n{_format_outline(decode_payload(args) if isinstance(args, str) else args)}"
        for name, args in message.requests
    )
    return to_optional_text("\n\n".join(filter(None, (text, *requests)))) or ""


def _format_outline(value: Any) -> str:
    """Format JSON as an indented outline, with strings unescaped."""
    return to_optional_text("\n".join(_iter_outline_lines(value, 0))) or ""


def _iter_outline_lines(value: Any, depth: int) -> Iterator[str]:
    indent = "  " * depth
    if not _is_nested(value, depth):
        yield _format_scalar(value)
        return
    named = value.items() if isinstance(value, dict) else ((None, item) for item in value)
    for key, item in named:
        label = indent + ("-" if key is None else f"{key}:")
        if isinstance(item, str) and isinstance(inner := decode_payload(item), dict | list):
            item = inner
        if _is_nested(item, depth + 1):
            yield label
            yield from _iter_outline_lines(item, depth + 1)
        else:
            text = _format_scalar(item)
            yield label + ("\n" if "\n" in text.strip() else " ") + text


def _is_nested(value: Any, depth: int) -> bool:
    return bool(value) and isinstance(value, dict | list) and depth < _MAX_DEPTH


def _format_scalar(value: Any) -> str:
    return "null" if value is None else to_optional_text(value) or ""
