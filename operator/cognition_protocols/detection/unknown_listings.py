"""Finds text that appears to list skills in a layout that no dialect describes.

Such text is not evidence. It only changes "not listed" and "not used" to unknown.
"""

import re
from collections.abc import Iterable

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.dialects import PUBLISHED_SKILLS

#: The names that the Agent Skills format allows, also with underscores.
CANDIDATE_NAME = r"[a-z][a-z0-9]*+(?:[-_][a-z0-9]++)*+"

_SKILL_TERMS = ("skill", "技能", "スキル", "스킬")
_ALL_TERMS = (
    *_SKILL_TERMS,
    *("capabilit", "playbook", "runbook", "procedure", "recipe", "workflow", "guide"),
    *("instruction", "module"),
)
_EXPLICIT_HEADING = defer_regex(
    r"(?<!no )\b(?:(?:available|installed|enabled)[ _-]?(?:agent )?skills\W*+$"
    r"|access to (?:the following|these) skills|skills (?:are )?available\W*+$"
    r"|following skills are (?:available|installed))",
    re.I,
)
_TABLE_HEADER = defer_regex(r"(?:\|[^|]*+)*?\|[\s*]*+skill(?:s| name)?[\s*]*+\|", re.I)
# An entry that needs no heading.
_SKILL_FIELD = defer_regex(r"\W{0,8}skill(?:[ _]name)?:\s", re.I)
# A Markdown heading, an opening tag, a line that introduces a list, or a short title.
_HEADING = defer_regex(r"""\s*+(?:#|[<\[{=]|\S++(?: \S++){0,2}\s*+$)|.*:[\s*\[{]*+$""")
_LOAD_VERB = defer_regex(r"\b(?:load|open|activat|invok|fetch|retriev)", re.I)
_SKILL_MECHANISM = defer_regex(
    r"skill\.md|(?:available|installed)[ _-]?skill|[<\"_]skill|skills?[_/>]"
    r"|\b(?:load|open|activat|invok|read|fetch|call)[^\n.]{0,60}skill",
    re.I,
)
_LINE_ENTRY = defer_regex(
    rf"""\s*+(?:(?:[-*+•|]|\#++|\d++[.)])\s*+)?(?:(?i:skill|name|id):?\s++)?[*`"'\[/$@]*+"""
    rf"""(?P<name>{CANDIDATE_NAME})[*`"'\]]*+"""
    r"""(?:\s*+(?:[:(|=→\u2013\u2014]|--?[ >])(?P<text>.*)|,?\s*+$)"""
)
_TITLE_ENTRY = defer_regex(
    r"""(?:[-*+•]|\d++[.)])\s++[*`"'\[]*+(\w[\w./-]{0,60}+(?: [A-Z][\w-]{0,30}+){0,3})[*`"'\]]*+"""
    r"(?::|\s++[-\u2013\u2014])\s*+\S"
)
# An XML attribute or element, or a JSON or YAML member.
_FIELD_ENTRY = defer_regex(
    rf"""\b(?:name|id|slug|skill|skill_name)(?:["']?\s*+[=:]\s*+["']|>\s*+)({CANDIDATE_NAME})["'<]"""
    rf"|^\W*+name: ({CANDIDATE_NAME})\s*+$"
)
_MANIFEST_PATH = defer_regex(rf"/({CANDIDATE_NAME})/SKILL\.md")
_INLINE_LIST = defer_regex(
    rf"""(?i:skills)[^\n:.]{{0,40}}:[ *\[]*+((?:[`"']?{CANDIDATE_NAME}[`"']?"""
    r"(?: \([^()\n]*+\))?(?:[,;] (?:and )?| and |\]?\.?\s*+$))++)$"
)
_FIELD_NAMES = frozenset(
    {"name", "id", "description", "location", "path", "summary", "type", "skills", "skill"}
)
# The number of consecutive non-blank lines without an entry that ends a list.
_MAX_GAP = 8
_MAX_HEADING_LENGTH = 120
# The limits of an explicit heading's line, and of the instructions that may follow it.
_MAX_INTRODUCTION_LENGTH, _MAX_INTRODUCTION_LINES = 400, 20


def find_candidate_skills(system_prompt: str) -> list[str]:
    """Return the names in ``system_prompt`` that appear to be entries of a skill listing.

    Every entry counts under an explicit heading, such as "Available skills". Under another heading
    that says "skills", the prompt must say how skills are loaded, or the entry must be distinctive.
    Under a synonym, a distinctive entry needs a verb such as "load" as well.
    """
    has_published_name = any(map(system_prompt.__contains__, PUBLISHED_SKILLS))
    if not (has_published_name or _has_term(system_prompt, _ALL_TERMS)):
        return []
    has_mechanism = _has_term(system_prompt) and bool(_SKILL_MECHANISM.search(system_prompt))
    names: list[str] = _MANIFEST_PATH.findall(system_prompt)
    is_explicit = has_skill_term = has_load_verb = False
    # The number of further lines in which the current list may have an entry.
    remaining_lines = 0
    for line in filter(None, map(str.strip, system_prompt.splitlines())):
        entries = _parse_entries(line)
        remaining_lines -= 1
        if remaining_lines <= 0:
            is_explicit = has_skill_term = has_load_verb = False
        may_be_heading = not entries or line.startswith(("<", "{", "[", '"'))
        is_about_skills = _has_term(line)
        if (
            is_about_skills
            and len(line) <= _MAX_INTRODUCTION_LENGTH
            and _EXPLICIT_HEADING.search(line)
        ):
            is_explicit, remaining_lines = True, _MAX_INTRODUCTION_LINES
        elif _SKILL_FIELD.match(line) or (may_be_heading and _is_heading(line)):
            has_skill_term |= is_about_skills
            remaining_lines = max(remaining_lines, _MAX_GAP)
        elif may_be_heading and line.startswith("#"):
            remaining_lines = 0
        elif not entries and (is_explicit or (has_skill_term and has_load_verb)):
            entries = _parse_title_entry(line)
        if may_be_heading and (remaining_lines > 0 or entries):
            has_load_verb |= bool(_LOAD_VERB.search(line))
        for name, is_distinctive in entries:
            is_entry = is_explicit or (
                has_mechanism or is_distinctive
                if has_skill_term
                else has_load_verb and is_distinctive
            )
            if name in PUBLISHED_SKILLS or (remaining_lines > 0 and is_entry):
                names.append(name)
                remaining_lines = _MAX_GAP
        if has_mechanism and is_about_skills:
            names += _parse_inline_list(line)
    return [name for name in dict.fromkeys(names) if name != "none"]


def _has_term(text: str, terms: Iterable[str] = _SKILL_TERMS) -> bool:
    """Whether ``text`` has one of ``terms`` in any case. Many times as fast as ``re.I``."""
    return any(map(text.casefold().__contains__, terms))


def _is_heading(line: str) -> bool:
    """Return whether ``line`` may introduce a list of skills, unlike a long paragraph."""
    is_markup = line.startswith(("<", "{", "["))
    return bool(
        (is_markup or len(line) <= _MAX_HEADING_LENGTH)
        and _has_term(line, _ALL_TERMS)
        and (_HEADING.match(line) or _TABLE_HEADER.match(line) or "following skills" in line)
    )


def _parse_title_entry(line: str) -> list[tuple[str, bool]]:
    """Parse an entry whose name the Agent Skills format does not allow, such as ``PDF Tools``."""
    entry = _TITLE_ENTRY.match(line)
    return [(re.sub(r"[ /]", "-", entry[1].lower()), True)] if entry else []


def _parse_entries(line: str) -> list[tuple[str, bool]]:
    """Return each name in ``line`` that has an entry's syntax, and whether it is distinctive.

    A distinctive entry has a hyphenated name, and is a field, is a heading or has a description.
    So is any name after the label "Skill:".
    """
    has_field = ":" in line or "=" in line or ">" in line
    if has_field and (names := ["".join(groups) for groups in _FIELD_ENTRY.findall(line)]):
        return [(name, "-" in name) for name in names]
    entry = None if line.startswith("```") else _LINE_ENTRY.match(line)
    if entry and entry["name"] not in _FIELD_NAMES:
        is_described = bool(entry["text"]) or line.startswith("#")
        is_distinctive = (is_described and "-" in entry["name"]) or _SKILL_FIELD.match(line)
        return [(entry["name"], bool(is_distinctive))]
    return []


def _parse_inline_list(line: str) -> list[str]:
    match = _INLINE_LIST.search(line)
    return re.findall(CANDIDATE_NAME, re.sub(r"\(.*?\)| and ", " ", match[1])) if match else []
