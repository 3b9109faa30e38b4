"""Extracts CONCORD's XML messages from agents' text, and parses their common elements.

Each complete element is parsed in isolation, so the input cannot supply a DTD. Every pattern here
runs in linear time.

Anchors, scores, ids and parameters have the same form in every generation.
"""

import re
from collections.abc import Iterable, Iterator
from copy import replace
from functools import cache
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder
lazy import html

from defusedxml.ElementTree import DefusedXMLParser

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.protocols.concord.run import (
    Anchors,
    Candidate,
    Rating,
    Rules,
    RunOutcome,
    parse_round_number,
)
from cognition_protocols.protocols.text import iter_strings
from cognition_protocols.session.payloads import decode_payload, to_number, to_optional_text

#: A pattern for the tag name of any CONCORD message.
MESSAGE_TAG_PATTERN = "concord-[a-z-]{0,30}"

_MAX_DEPTH = 200
# Far beyond any meaningful score, and small enough that differences stay finite.
_MAX_NUMBER = 1e100
# Agents write "R&D" and "<5%" without escaping, and the scripts accept that.
_UNESCAPED_CHARACTER = defer_regex(
    r"<!\[CDATA\[.*?(?:\]\]>|\Z)|<(?![A-Za-z/?!])|&(?!(?:amp|lt|gt|quot|apos|#x?\w{1,8});)",
    re.DOTALL,
)
_ESCAPES = {"<": "&lt;", "&": "&amp;"}


def unwrap_json(payload: str, marker: str) -> str:
    """Return the decoded strings of a JSON ``payload``, whose escapes would break XML attributes.

    If the result lacks ``marker``, ``payload`` only starts like JSON, and is returned unchanged.
    """
    text = "\n".join(iter_strings(decode_payload(payload, partial=True)))
    return text if marker in text else payload


def unwrap_message(payload: str) -> str:
    """Remove the JSON encoding or HTML entities that a transport added to ``payload``."""
    if "concord-" not in payload:
        return payload
    text = unwrap_json(payload, "concord-")
    return text if "<concord-" in text else html.unescape(text)


def iter_element_ranges(text: str, name: str = MESSAGE_TAG_PATTERN) -> Iterator[tuple[int, int]]:
    """Yield the offsets of the innermost complete ``name`` elements, which never overlap.

    A wrapper element yields only its content, and a tag that is only mentioned yields nothing.
    """
    open_offsets: dict[str, int] = {}
    for tag in _compile_tag_pattern(name).finditer(text):
        if tag[0].endswith("/>"):
            yield tag.span()
            open_offsets.clear()
        elif not tag["closing"]:
            open_offsets[tag["name"]] = tag.start()
        elif tag["name"] in open_offsets:
            yield open_offsets[tag["name"]], tag.end()
            open_offsets.clear()


def iter_elements(text: str, name: str = MESSAGE_TAG_PATTERN) -> Iterator[Element]:
    """Yield the well-formed ``name`` elements in ``text``."""
    for start, end in iter_element_ranges(text, name):
        if (element := parse_element(text[start:end])) is not None:
            yield element


def find_unclosed_tag(text: str, name: str = MESSAGE_TAG_PATTERN) -> re.Match[str] | None:
    """Match the opening tag of a truncated last element. Group ``name`` holds the tag name."""
    end = max((end for _, end in iter_element_ranges(text, name)), default=0)
    return _compile_opening_tag_pattern(name).search(text, end)


def parse_element(source: str) -> Element | None:
    parser = DefusedXMLParser(target=_DepthLimitedTreeBuilder(), forbid_dtd=True)
    try:
        parser.feed(
            _UNESCAPED_CHARACTER.sub(lambda match: _ESCAPES.get(match[0], match[0]), source)
        )
        root: Element = parser.close()
    except ParseError, ValueError:
        return None
    return root


def get_element_text(element: Element | None, path: str = ".") -> str:
    """Return the text at ``path``, with whitespace collapsed."""
    node = None if element is None else element.find(path)
    return "" if node is None else " ".join("".join(node.itertext()).split())


def get_element_number(element: Element | None, path: str = ".") -> float | None:
    number = to_number(get_element_text(element, path))
    return None if number is None else max(-_MAX_NUMBER, min(number, _MAX_NUMBER))


@cache
def _compile_tag_pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf"<(?P<closing>/?)(?P<name>{name})(?=[\s/>])[^<>]*+>")


@cache
def _compile_opening_tag_pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf"<(?P<name>{name})(?=[\s>]|\Z)")


class _DepthLimitedTreeBuilder(TreeBuilder):
    _depth = 0

    def start(self, tag: str, attrs: dict[str, str]) -> Element:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        return super().start(tag, attrs)

    def end(self, tag: str) -> Element:
        self._depth -= 1
        return super().end(tag)


_DECISIONS: dict[str, RunOutcome] = {"SUCCESS": "SUCCESS", "BEST_EFFORT": "BEST_EFFORT"}
_MAX_BUDGET = 10**9


def parse_anchors(element: Element | None) -> Anchors | None:
    """Parse anchors. Return ``None`` unless both are numbers and ideal exceeds reject."""
    reject, ideal = (
        get_element_number(element, "raw_reject"),
        get_element_number(element, "raw_ideal"),
    )
    if reject is None or ideal is None or ideal <= reject:
        return None
    return Anchors(reject, ideal)


def parse_rating(score: Element | None) -> Rating | None:
    if (raw := get_element_number(score, "raw")) is None:
        return None
    return Rating(raw, get_element_text(score, "reasoning") or get_element_text(score, "rationale"))


def parse_ratings(scores: Iterable[Element]) -> dict[str, Rating]:
    """Return ratings by candidate id, or {} if any score is invalid, as the scripts do."""
    ratings: dict[str, Rating] = {}
    for score in scores:
        candidate, rating = score.get("candidate_id", "").strip(), parse_rating(score)
        if not candidate or rating is None:
            return {}
        ratings.setdefault(candidate, rating)
    return ratings


def build_listed_candidate(candidate_id: str, text: str, repairs: int) -> Candidate:
    """Build a candidate that a request lists. ``repairs`` is the number requested so far."""
    is_seed = candidate_id.startswith("seed-")
    number = 0 if is_seed else parse_round_number(candidate_id) or repairs
    return Candidate(candidate_id, candidate_id.partition("-")[2], text, number)


def format_candidate_id(agent: str, repairs: int) -> str:
    """Return the id that a script assigns to the proposal of ``agent``."""
    return f"r{repairs}-{agent}" if repairs else f"seed-{agent}"


def parse_decision(word: str) -> RunOutcome | None:
    return _DECISIONS.get(word.strip().upper())


def parse_fraction(text: str | None) -> float | None:
    number = to_number(text)
    return number if number is not None and 0 <= number <= 1 else None


def parse_count(text: str | None) -> int | None:
    number = to_number(text)
    if number is None or not number.is_integer() or not 0 <= number <= _MAX_BUDGET:
        return None
    return int(number)


def parse_rule_params(params: Element | None) -> dict[str, Any]:
    """Return the fields of ``Rules`` that ``params`` specifies."""
    values = {
        "threshold": parse_fraction(get_element_text(params, "satisfaction_threshold")),
        "eps": parse_fraction(get_element_text(params, "eps")),
        "budget": parse_count(get_element_text(params, "budget")),
    }
    return {name: value for name, value in values.items() if value is not None}


def apply_candidate_schema(rules: Rules, text: str) -> Rules:
    """Apply the candidate schema ``text``: prose or JSON Schema. ``@path`` is never opened."""
    schema = decode_payload(text)
    if not isinstance(schema, dict):
        return replace(rules, candidate_format="" if text.startswith("@") else text)
    enum_values = schema.get("enum")
    options = (
        [to_optional_text(option) or "" for option in enum_values]
        if isinstance(enum_values, list)
        else []
    )
    description = to_optional_text(schema.get("description")) or ""
    return replace(rules, candidate_format=description, options=tuple(options))
