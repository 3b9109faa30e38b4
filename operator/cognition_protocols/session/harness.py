"""Reads the spans that the platform's harness normaliser writes for Claude Code, Codex and Muse.

They have the keys of any other span, with other meanings: names carry a label, ``success: false``
is a recorded failure, and Claude Code's prompts and token counts are incremental.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.session.payloads import to_number, to_object, to_text

Span = Mapping[str, Any]

#: The span key that holds the original values of the rewritten keys, for plugins.
PLATFORM_VALUES = "platformValues"

_ID_PREFIX = "harness:"
_CLAUDE_CODE = "claude-code"
_HARNESS = f"{_CLAUDE_CODE}|codex|muse-code"
_NAMED_AGENT = defer_regex(rf"(?P<name>.+) \((?P<harness>{_HARNESS})\)", re.DOTALL)
_ANONYMOUS_AGENT = defer_regex(r"(?P<name>(?P<harness>[\w-]+)) \[harness:agent:\w+\]")
_LABELLED_NAME = defer_regex(r"(?P<name>.*) \[(?:harness:(?:tool|llm)(?::\w+)?|mcp:[^\[\]]*)\]")
_UNKNOWN_MODEL = "Unknown model"
_EMPTY_REPLY = defer_regex(r"\(no text; stop reason: [^\s()]+\)")


def strip_agent_labels(labelled_names: Iterable[str]) -> dict[str, str]:
    """Map each agent name that has a harness label to the name without it.

    Agents that differ only in the label stay distinct: the second one gets the suffix `` #2``.
    """
    matches = {name: _match_agent(name) for name in labelled_names}
    used_names = {name for name, match in matches.items() if not match}
    last_numbers: dict[str, int] = {}
    stripped = {}
    for labelled_name, match in matches.items():
        if match:
            name = base = match["name"]
            while name in used_names:
                last_numbers[base] = last_numbers.get(base, 1) + 1
                name = f"{base} #{last_numbers[base]}"
            used_names.add(name)
            stripped[labelled_name] = name
    return stripped


def get_platform_agent_name(span: Span) -> str:
    """Return the agent name that plugins get for a normalized ``span``, if it had a label."""
    return to_text(to_object(span.get(PLATFORM_VALUES)).get("agentName"))


def is_harness_id(node_id: Any) -> bool:
    return to_text(node_id).startswith(_ID_PREFIX)


def is_claude_code(agent_name: str) -> bool:
    match = _match_agent(agent_name)
    return match is not None and match["harness"] == _CLAUDE_CODE


def add_cache_reads(prompt_tokens: Any, cache_read_tokens: Any) -> Any:
    """Return Claude Code's ``promptTokenCount`` plus the cache reads, which it always excludes."""
    prompt, cached = to_number(prompt_tokens), to_number(cache_read_tokens)
    return prompt_tokens if prompt is None or not cached else int(prompt + cached)


def normalize_span(
    span: Span, kind: str, agent_name: str, stripped_names: Mapping[str, str]
) -> Span:
    """Return ``span`` with the usual meaning of each key. Other producers' spans are unchanged.

    ``kind`` is ``agent``, ``llm`` or ``tool``. ``agent_name`` is the owner as the platform spells
    it, and ``stripped_names`` is the result of ``strip_agent_labels``.
    """
    values: dict[str, Any] = {}
    if agent_name in stripped_names:
        values["agentName"] = stripped_names[agent_name]
    for key in ("toolName", "name", "modelName", "llmName"):
        name = span.get(key)
        if isinstance(name, str) and name.endswith("]") and (m := _LABELLED_NAME.fullmatch(name)):
            values[key] = "" if m["name"] == _UNKNOWN_MODEL else m["name"]
    # A session file may omit node ids. A node that `load` wrote has an id of its own.
    node_id = span.get("id")
    is_harness_span = is_harness_id(node_id) or (
        bool(values) and node_id in (None, span.get("spanId"))
    )
    if not values and not is_harness_span:
        return span
    originals = {key: span.get(key) for key in values}
    if "agentName" in values:
        originals["agentName"] = agent_name
    # `to_context` sets `failed` on every span, whose values must not be converted twice.
    if is_harness_span and "failed" not in span:
        values["failed"] = originals["contains_error"] = span.get("success") in (False, "false")
        for key in ("completion", "outputContent"):
            if isinstance(text := span.get(key), str) and _EMPTY_REPLY.fullmatch(text):
                values[key], originals[key] = None, text
        if kind == "llm" and is_claude_code(agent_name):
            values["promptIsWhole"] = False
            values["promptOmitsCacheWrites"] = "cacheWriteTokenCount" not in span
            values["promptTokenCount"] = add_cache_reads(
                span.get("promptTokenCount"), span.get("cacheReadTokenCount")
            )
    return {**span, **values, PLATFORM_VALUES: originals}


def _match_agent(name: str) -> re.Match[str] | None:
    if not name.endswith((")", "]")):
        return None
    return _NAMED_AGENT.fullmatch(name) or _ANONYMOUS_AGENT.fullmatch(name)
