"""Finds relays: copies of a contract that an agent forwarded to an agent or tool."""

import re
from collections.abc import Iterator
from copy import replace
from typing import Any

from msgspec import Struct
from pydantic_core import from_json

from cognition_protocols.activity import get_recorded_turns
from cognition_protocols.base.formatting import truncate_line
from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.tool_payloads import OMISSION_MARKER
from cognition_protocols.protocols.accord.contract import Contract, is_contract
from cognition_protocols.protocols.text import iter_json_objects, iter_strings, parse_object_at
from cognition_protocols.session import UNKNOWN_AGENT, Session
from cognition_protocols.session.payloads import decode_payload

MARKER = "LOCKED_INTENT_CONTRACT"

_OBJECT = defer_regex(r'\{\s*+"')
# The marker, followed by an object with only punctuation or a code fence in between.
_HEADING = defer_regex(rf"""{MARKER}(?:[\s:=*`"'>]|json|\\++[nr"])*+(?=\{{)""")
# Matches {...} or {the contract}, except before ASSIGNMENT:, where it is an unfilled template.
_PLACEHOLDER = defer_regex(r"\{++[^{}:]{1,80}+\}++(?!\s*+ASSIGNMENT:)")
_ESCAPED_OBJECT = defer_regex(r'\{(?:\s|\\++[nr])*+\\++"')
_STRING_BODY = defer_regex(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_ESCAPE = defer_regex(r'\\(["\\nr])')
_TRUNCATION_NOTICE = defer_regex(
    r"(?:\.\.\.|…|[\[(<][. ]{0,4}truncated)[^{}]{0,60}\Z", re.IGNORECASE
)
_MAX_ENCODING_DEPTH = 3


class Relay(Struct, frozen=True):
    #: The agent or tool that received the contract.
    recipient: str
    #: ``None`` if the text does not parse as a locked contract.
    contract: Contract | None
    #: The recording is truncated, so the contract may have been complete when it was sent.
    is_truncated: bool = False
    #: The first call that contained the contract.
    span_id: str = ""


def read_relays(session: Session, initiator: str | None) -> list[Relay]:
    """Return one relay per distinct text that contains a contract, ignoring mere mentions."""
    turns = get_recorded_turns(session)
    callees = {turn.span_id: turn.agent for turn in turns if turn.delegated and turn.span_id}
    texts = [(callees.get(c.span_id, c.name), c.input, c.span_id) for c in session.tool_calls]
    inputs = [(turn.agent, turn.request, turn.span_id) for turn in turns if not turn.delegated]
    # Requests to the lead and the initiator come from the user, and may only describe the format.
    # They count only if they hold a complete contract, and the lead is not the initiator.
    lead = inputs[0][0] if inputs else None
    user_facing_agents = {lead, initiator} - {UNKNOWN_AGENT}
    texts += [request for request in inputs[1:] if request[0] not in user_facing_agents]
    first_recipients: dict[str, tuple[str, str]] = {}
    for recipient, text, span_id in texts:
        for marked_text in _iter_marked_texts(text or ""):
            first_recipients.setdefault(marked_text, (recipient, span_id))
    relays = [(_parse_relay(to, text), span_id) for text, (to, span_id) in first_recipients.items()]
    for agent, text, span_id in inputs:
        if agent == lead != initiator:
            candidates = (
                _parse_relay(agent, marked_text) for marked_text in _iter_marked_texts(text)
            )
            relays += [(relay, span_id) for relay in candidates if relay and relay.contract]
    return [replace(relay, span_id=span_id) for relay, span_id in relays if relay]


def _iter_marked_texts(text: str, max_depth: int = _MAX_ENCODING_DEPTH) -> Iterator[str]:
    """Yield the innermost JSON strings that contain ``MARKER``, starting at the marker."""
    if (start := text.find(MARKER)) < 0:
        return
    value = decode_payload(text, partial=True) if max_depth else text
    inner = [] if value is text else [item for item in iter_strings(value) if MARKER in item]
    for item in inner:
        yield from _iter_marked_texts(item, max_depth - 1)
    if not inner:
        yield text[start:]


def _parse_relay(recipient: str, text: str, max_depth: int = _MAX_ENCODING_DEPTH) -> Relay | None:
    is_truncated = False
    for value, source in iter_json_objects(text, _OBJECT):
        if is_contract(value):
            return Relay(recipient, value)
        is_truncated = value is None and "INTENT-LOCKED" in source and _is_truncated_object(source)
    headings = (h for h in _HEADING.finditer(text) if not _PLACEHOLDER.match(text, h.end()))
    if heading := next(headings, None):
        rest = text[heading.end() :]
        if max_depth and _ESCAPED_OBJECT.match(rest):
            return _parse_relay(recipient, MARKER + _unescape_string(rest), max_depth - 1)
        return Relay(recipient, None, is_truncated or _is_truncated_object(rest))
    return Relay(recipient, None, is_truncated=True) if is_truncated else None


def _unescape_string(text: str) -> str:
    body = _STRING_BODY.match(text)
    return _ESCAPE.sub(
        lambda match: "\n" if match[1] in "nr" else match[1], body[0] if body else ""
    )


def _is_truncated_object(source: str) -> bool:
    """Whether ``source`` is a valid prefix of a JSON object, truncated by the recording."""
    source = OMISSION_MARKER.split(source, maxsplit=1)[0]
    if parse_object_at(source, 0)[1] < len(source):
        return False
    notice = _TRUNCATION_NOTICE.search(source, max(len(source) - 80, 0))
    try:
        from_json(source[: notice.start() if notice else None].rstrip().encode(errors="replace"))
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


def diff_contracts(relayed: Contract, locked: Contract) -> list[str]:
    """Return the path of the first difference under each top-level key that differs."""
    return [
        truncate_line(key + _find_first_difference(relayed.get(key), locked.get(key)))
        for key in locked | relayed
        if relayed.get(key) != locked.get(key)
    ]


def _find_first_difference(first: Any, second: Any) -> str:
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            if first.get(key) != second.get(key):
                return f".{key}{_find_first_difference(first.get(key), second.get(key))}"
    elif isinstance(first, list) and isinstance(second, list):
        for index, (left, right) in enumerate(zip(first, second, strict=False)):
            if left != right:
                return f"[{index}]{_find_first_difference(left, right)}"
    return ""
