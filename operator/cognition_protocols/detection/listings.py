"""Finds skill listings in a text, and measures the length of each entry."""

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from msgspec import Struct, field

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.dialects import (
    SKILL_NAME_PATTERN,
    ListingFormat,
    get_listing_formats,
)
from cognition_protocols.session import Declaration

_NAME = defer_regex(SKILL_NAME_PATTERN)
# The directory of an entry's SKILL.md, as Codex, Deep Agents and agentskills.io list it.
_LOCATION = defer_regex(
    r"(?:\((?:file|path): |-> Read `|<location>\s*+)([^\n<]{1,1000}?)[/\\]SKILL\.md"
)
_PROSE = defer_regex(r"\n[^\s*-]|\n\*\*")
_PARAGRAPH_END = defer_regex(r"\n[ \t\r]*+\n")
_UNINDENTED = defer_regex(r"\n(?![ \t]++\S)")


class ListingBlock(Struct, eq=False):
    """Consecutive listing entries. Without a heading, they may be an unrelated bold list."""

    rule: str
    #: The block is the first under a harness's heading, or is inside a delimited listing.
    is_certain: bool
    #: The block is under such a heading, or the preceding line mentions skills.
    has_skills_context: bool
    #: The length in characters of each skill's entry, by qualified name.
    entry_sizes: dict[str, int] = field(default_factory=dict)
    #: The entries that include the skill's instructions.
    injected_names: list[str] = field(default_factory=list)
    #: The directory of each skill whose entry gives it, by qualified name.
    directories: dict[str, str] = field(default_factory=dict)


class SkillDirectories:
    """Maps a directory's name to the listed skill in it, whose name may be different."""

    def __init__(self, blocks: Iterable[ListingBlock]) -> None:
        #: By directory name: each listed path, and its skill.
        self._skills: dict[str, dict[str, str]] = {}
        for block in dict.fromkeys(blocks):
            for skill, directory in block.directories.items():
                self._skills.setdefault(directory.rpartition("/")[2], {})[directory] = skill
        #: The directory names that differ from the name of a skill in them.
        self.aliases = {
            name
            for name, skills in self._skills.items()
            if any(parse_skill_name(skill) != name for skill in skills.values())
        }

    def add_alias(self, name: str, skill: str) -> None:
        """Record that the directory ``name`` has ``skill``, unless a listing gave its skill."""
        self._skills.setdefault(name, {name: skill})
        self.aliases.add(name)

    def resolve(self, name: str, path: str = "") -> str:
        """Return the skill in the directory ``name``. The text ``path`` selects among several."""
        if name not in self.aliases:
            return name
        text, skills = re.sub(r"\\++", "/", path), self._skills[name]

        def count_matching_segments(directory: str) -> int:
            segments = directory.split("/")
            return sum("/".join(segments[index:]) in text for index in range(len(segments)))

        return skills[max(skills, key=count_matching_segments)]


def parse_skill_name(raw_name: str) -> str:
    """Return the unqualified skill name in ``raw_name``, or an empty string if it is invalid."""
    return get_qualified_name(raw_name).rpartition(":")[2]


def get_qualified_name(raw_name: str) -> str:
    """Return the skill name in ``raw_name``, including any ``plugin:`` prefix."""
    name = raw_name.strip().removeprefix("/").strip(":")
    return name if _NAME.fullmatch(name) else ""


def find_listing_blocks(
    text: str, declared: tuple[Declaration, ...] = (), *, require_heading: bool
) -> Iterator[ListingBlock]:
    lowercase_text = text.lower()
    for listing in get_listing_formats(declared):
        has_keyword = listing.keyword in lowercase_text
        headings = list(re.finditer(listing.heading, text, re.MULTILINE)) if has_keyword else []
        if listing.is_heading_optional and not require_heading:
            yield from _parse_blocks(listing, text[: headings[0].start()] if headings else text, 0)
        for heading, following in zip_longest(headings, headings[1:]):
            body = text[heading.end() : following and following.start()]
            if listing.closing:
                body = body.partition(listing.closing)[0]
            yield from _parse_blocks(listing, body, _find_section_end(heading[0], body))


def _find_section_end(heading: str, body: str) -> int:
    """Return the index in ``body`` of the next Markdown heading of the same or a higher level."""
    level = min(heading.count("#"), 6) or 6
    following = re.search(rf"\n#{{1,{level}}} ", body)
    return following.start() if following else len(body)


def _parse_blocks(listing: ListingFormat, body: str, section_end: int) -> list[ListingBlock]:
    blocks: list[ListingBlock] = []
    entries = list(re.finditer(listing.entry, body, re.MULTILINE))
    previous_end = 0
    for entry, following in zip_longest(entries, entries[1:]):
        start = entry.start()
        if not blocks or (not listing.closing and _PROSE.search(body, previous_end, start)):
            is_under_heading = start < section_end
            preceding_line = body[previous_end:start].rstrip().rpartition("\n")[2]
            is_certain = bool(listing.closing) or (is_under_heading and not blocks)
            blocks.append(
                ListingBlock(
                    listing.rule, is_certain, is_under_heading or "skills" in preceding_line.lower()
                )
            )
        limit = following.start() if following else len(body)
        if listing.element:
            size = _measure_element(listing.element, body, range(previous_end, limit), start)
        else:
            # A description may continue unindented, which is certain only if an entry follows.
            ending = _PARAGRAPH_END if following and listing.closing else _UNINDENTED
            end = ending.search(body, start, limit)
            size = (end.start() + 1 if end else limit) - start
        blocks[-1].entry_sizes[get_qualified_name(entry[1])] = size
        if location := _LOCATION.search(body, entry.end(), limit):
            blocks[-1].directories[get_qualified_name(entry[1])] = location[1].replace("\\", "/")
        if listing.injected_entry and re.match(listing.injected_entry, body[start:limit]):
            blocks[-1].injected_names.append(entry[1])
        previous_end = entry.end()
    return blocks


def _measure_element(name: str, body: str, bounds: range, position: int) -> int:
    opening = body.rfind(f"<{name}>", bounds.start, position)
    closing = body.find(f"</{name}>", position, bounds.stop)
    end = bounds.stop if closing < 0 else closing + len(f"</{name}>")
    return end - (position if opening < 0 else opening)
