"""Finds contested terms by comparing definitions as strings, in any writing system.

Definitions are read from the bullet lists in each agent's system prompt, and compared with the
locked glossary.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from difflib import Match, SequenceMatcher
from itertools import combinations
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.evaluation import Skip
from cognition_protocols.protocols.accord.contract import Contract, get_list_field, get_text_field
from cognition_protocols.protocols.text import normalize_case, split_words
from cognition_protocols.session import UNKNOWN_AGENT, Session
from cognition_protocols.session.messages import SYSTEM

# Thai, Lao, Burmese, Khmer, Chinese and Japanese put no space between words, and Korean none
# before a particle.
_UNSPACED = defer_regex("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7af\uf900-\ufaff]")
# A few seconds of work.
_MAX_STEPS = 30_000_000
_STEPS_PER_PAIR = 100
_STEPS_PER_PATTERN = 2_000
_CHARACTERS_PER_STEP = 20


class WorkBudget:
    """Limits superlinear work, so that a malicious session cannot stall an analysis."""

    def __init__(self) -> None:
        self._remaining_steps = _MAX_STEPS

    def spend(self, steps: int) -> None:
        self._remaining_steps -= steps
        if self._remaining_steps < 0:
            raise Skip(
                "the session has too many terms, or too long definitions, to compare",
                code="LimitExceeded",
            )


def normalize_term(term: str) -> str:
    """Return the canonical form of ``term``: "Error rates" becomes ``error_rate``."""
    parts = split_words(term)
    if parts and len(parts[-1]) > 3 and not parts[-1].endswith("ss"):
        parts[-1] = parts[-1].removesuffix("s")
    return "_".join(parts)


def compute_min_similarity(definitions: Iterable[str], budget: WorkBudget) -> float:
    """Return the lowest pairwise similarity of ``definitions``, from 0 to 1."""
    # The ratio is not symmetric, so pairs are taken in sorted order. A definition without words,
    # such as a currency sign, is compared verbatim.
    distinct = sorted({" ".join(split_words(text)) or text.strip() for text in definitions})
    ratios = (_BudgetedMatcher(*pair, budget).ratio() for pair in combinations(distinct, 2))
    return min(ratios, default=1.0)


class _BudgetedMatcher(SequenceMatcher[str]):
    """A ``SequenceMatcher`` that charges each search to ``budget``. Its worst case is cubic."""

    b2j: dict[str, list[int]]

    def __init__(self, first: str, second: str, budget: WorkBudget) -> None:
        budget.spend(_STEPS_PER_PAIR + len(second))
        super().__init__(None, first, second)
        self._budget = budget
        self._steps = [1 + len(self.b2j.get(char, ())) for char in first]

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        self._budget.spend(sum(self._steps[alo:ahi]))
        return super().find_longest_match(alo, ahi, blo, bhi)


def count_uses(terms: Sequence[str], texts: Sequence[str]) -> dict[str, int]:
    """Count the ``texts`` that use each normalized term, with any separator or as a plural."""
    return {term: len(indices) for term, indices in find_uses(terms, texts).items()}


def find_uses(terms: Sequence[str], texts: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of the ``texts`` that use each term."""
    size = sum(map(len, texts)) // _CHARACTERS_PER_STEP + len(texts) + _STEPS_PER_PATTERN
    WorkBudget().spend(sum((term.count("_") + 1) * size + len(term) for term in terms))
    lowered = [normalize_case(text) for text in texts]
    patterns = {term: _compile_term_pattern(term) for term in terms}
    return {
        term: [index for index, text in enumerate(lowered) if _has_word_match(pattern, text)]
        for term, pattern in patterns.items()
    }


def _compile_term_pattern(term: str) -> re.Pattern[str]:
    # The lookahead is an optimization: `_is_boundary` would reject the same matches.
    ending = "" if _has_unspaced_script(term[-1]) else "s?(?![a-z0-9])"
    return re.compile(r"[\s_-]*+".join(term.split("_")) + ending)


def _has_unspaced_script(text: str) -> bool:
    # Most text is ASCII, and the pattern is slow to compile.
    return not text.isascii() and bool(_UNSPACED.search(text))


def _has_word_match(pattern: re.Pattern[str], text: str) -> bool:
    return any(
        _is_boundary(text, match.start()) and _is_boundary(text, match.end())
        for match in pattern.finditer(text)
    )


def _is_boundary(text: str, index: int) -> bool:
    around = text[max(index - 1, 0) : index + 1]
    inside_word = all(char == "_" or unicodedata.category(char)[0] in "LNM" for char in around)
    return len(around) < 2 or not inside_word or _has_unspaced_script(around)


#: Definitions keyed by agent, then by normalized term.
Vocabulary = dict[str, dict[str, str]]

# Matches instructions, and bold bullets, which list skills and tools.
_NOT_A_DEFINITION = defer_regex(
    r"\*\*|(?:do not|don't|always|never|must|should|your output)\b|call\s++delegate|step\s*+\d"
)
# \w does not match the vowel signs of Indic and South-East Asian scripts.
_TERM = "[\\w \\-/\u0900-\u0eff]"
_DEFINITION_PATTERNS = [
    defer_regex(rf"[-*]\s*+{form}(.+)", re.IGNORECASE)
    for form in (
        rf'["“]?({_TERM}{{2,40}}?)["”]?\s++means\s++',
        rf"([^\W\d_]{_TERM}{{1,30}}?):\s*+",
        rf"([^\W\d_]{_TERM}{{1,30}}?)\s++(?:is|are)\s++",
    )
]
#: Longer text is treated as an instruction. Stored metric values depend on this limit.
MAX_DEFINITION_LENGTH = 120
_MAX_PHRASE_WORDS = 4


def read_vocabulary(session: Session, locked: Collection[str]) -> Vocabulary:
    """Return each agent's definitions. ``locked`` and defined terms also match short bullets."""
    bullets = session.derive(_read_bullets_by_agent)
    declared: Vocabulary = {agent: {} for agent in bullets}
    for agent, lines in bullets.items():
        for term, definition in filter(None, map(_parse_explicit_definition, lines)):
            if len(definition) <= MAX_DEFINITION_LENGTH:
                declared[agent].setdefault(term, definition)
    known_terms = set(locked).union(*declared.values())
    for agent, lines in bullets.items():
        for term, definition in filter(
            None, (_parse_short_definition(line, known_terms) for line in lines)
        ):
            declared[agent].setdefault(term, definition)
    return {agent: terms for agent, terms in declared.items() if terms}


def find_overlong_definitions(session: Session) -> dict[str, list[str]]:
    """Return the terms whose definitions exceed the length limit, each with its agents."""
    agents_by_term: dict[str, list[str]] = {}
    for agent, lines in session.derive(_read_bullets_by_agent).items():
        definitions = filter(None, map(_parse_explicit_definition, lines))
        for term in dict.fromkeys(
            term for term, text in definitions if len(text) > MAX_DEFINITION_LENGTH
        ):
            agents_by_term.setdefault(term, []).append(agent)
    return agents_by_term


def _read_bullets_by_agent(session: Session) -> dict[str, list[str]]:
    return {
        agent: _extract_bullets(prompt) for agent, prompt in _read_system_prompts(session).items()
    }


def _read_system_prompts(session: Session) -> dict[str, str]:
    prompts: dict[str, str] = {}
    for call in session.llm_calls:
        if call.agent not in prompts and call.agent != UNKNOWN_AGENT:
            prompt = next((m.text for m in call.messages if m.role == SYSTEM), None)
            if prompt is not None:
                prompts[call.agent] = prompt
    return prompts


def _extract_bullets(prompt: str) -> list[str]:
    text = unicodedata.normalize("NFC", prompt).removeprefix("\ufeff")
    return [
        line
        for line in map(str.strip, text.splitlines())
        if line.startswith(("-", "*")) and not _NOT_A_DEFINITION.search(line.lower())
    ]


def _parse_explicit_definition(line: str) -> tuple[str, str] | None:
    """Parse ``- lag means rows behind``, ``- lag: rows behind`` or ``- lag is rows behind``."""
    match = next(filter(None, (form.match(line) for form in _DEFINITION_PATTERNS)), None)
    if match is None:
        return None
    term, definition = normalize_term(match[1]), match[2].strip().rstrip(".")
    return (term, definition) if term and definition else None


def _parse_short_definition(line: str, known_terms: Collection[str]) -> tuple[str, str] | None:
    """Parse ``- lag in seconds``, where ``lag`` is in ``known_terms``."""
    parts = line.lstrip("-* ").rstrip(".").split()
    for length in range(min(len(parts), _MAX_PHRASE_WORDS), 0, -1):
        if (term := normalize_term(" ".join(parts[:length]))) in known_terms:
            definition = " ".join(parts[length:]).strip(" :-")
            return (term, definition) if 0 < len(definition.split()) <= _MAX_PHRASE_WORDS else None
    return None


#: The minimum similarity at which the kernel merges two definitions.
SIMILARITY_THRESHOLD = 0.72

TermClassification = Literal["justified", "over_selected", "under_selected"]

# Ignored when matching terms, so that "severity level" and "severity" are the same term.
_FILLER_WORDS = {
    "this",
    "that",
    "whether",
    "check",
    "specific",
    "last",
    "most",
    "public",
    "accepted",
}
_FILLER_WORDS |= {
    noun + plural
    for noun in ("label", "scale", "type", "value", "unit", "level")
    for plural in ("", "s")
}


class GlossaryEntry(Struct, frozen=True):
    """A glossary term's definitions: one per agent if flagged, or a single agreed one."""

    variants: dict[str, str]
    agreed_definition: str


class Term(Struct, frozen=True):
    name: str
    #: ``None`` for a term that was not locked.
    entry: GlossaryEntry | None
    #: The definitions that were compared, by agent.
    definitions: dict[str, str]
    similarity: float

    @property
    def is_contested(self) -> bool:
        return self.similarity < SIMILARITY_THRESHOLD

    @property
    def classification(self) -> TermClassification:
        if self.entry is None:
            return "under_selected"
        return "justified" if self.is_contested else "over_selected"


def read_glossary(contract: Contract) -> dict[str, GlossaryEntry]:
    """Return the glossary entries by normalized term, even if ``contract`` is invalid."""
    entries: dict[str, GlossaryEntry] = {}
    for item in get_list_field(contract, "glossary"):
        if name := normalize_term(get_text_field(item, "term")):
            entry = entries.setdefault(name, GlossaryEntry({}, get_text_field(item, "definition")))
            for variant in get_list_field(item, "variants"):
                agent, definition = (
                    get_text_field(variant, "agent"),
                    get_text_field(variant, "definition"),
                )
                if agent and definition:
                    entry.variants[agent] = definition
    return entries


def assess_terms(glossary: dict[str, GlossaryEntry], vocabulary: Vocabulary) -> list[Term]:
    """Return all locked terms and all contested terms that were not locked, sorted by name."""
    declared: dict[frozenset[str], dict[str, str]] = defaultdict(dict)
    spellings: dict[frozenset[str], list[str]] = defaultdict(list)
    for agent, definitions in vocabulary.items():
        for name, definition in definitions.items():
            match_key = _get_match_key(name)
            declared[match_key].setdefault(agent, definition)
            spellings[match_key].append(name)

    budget = WorkBudget()

    def build_term(name: str, entry: GlossaryEntry | None, definitions: dict[str, str]) -> Term:
        budget.spend(sum(map(len, definitions.values())))
        return Term(name, entry, definitions, compute_min_similarity(definitions.values(), budget))

    terms = []
    for name, entry in glossary.items():
        prompt_definitions = declared.get(_get_match_key(name)) if len(entry.variants) < 2 else None
        terms.append(build_term(name, entry, prompt_definitions or entry.variants))
    for match_key in declared.keys() - map(_get_match_key, glossary):
        shortest = min(spellings[match_key], key=lambda name: (len(name), name))
        if (missed := build_term(shortest, None, declared[match_key])).is_contested:
            terms.append(missed)
    return sorted(terms, key=attrgetter("name"))


def _get_match_key(name: str) -> frozenset[str]:
    parts = frozenset(name.split("_"))
    return frozenset(part for part in parts - _FILLER_WORDS if len(part) > 3) or parts
