"""Asks the judge how agents handled contested terms, and verifies the quotes in its answer."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

from msgspec import Struct
from pydantic import BaseModel, ConfigDict, model_validator

from cognition_protocols.activity import ActivityEvent, Turn, normalize_session_text
from cognition_protocols.base.formatting import truncate_line
from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.evaluation import Judge, Question, Skip, Verdict
from cognition_protocols.protocols.accord.contract import get_text_field
from cognition_protocols.protocols.accord.glossary import normalize_term
from cognition_protocols.protocols.accord.run import AccordRun, cache_on_run
from cognition_protocols.protocols.text import split_words
lazy from cognition_protocols.judge.redaction import take_prefix, take_suffix

Handling = Literal[
    "explicit_definition",
    "sense_qualified",
    "cross_agent_translation",
    "ambiguity_acknowledged",
    "unqualified",
    "absent",
]

_INSTRUCTIONS = """\
Several agents worked on one task. Each word or phrase under "terms" means different things to \
different agents. Read "transcript", whose entries begin with [speaker -> recipient], and report \
how the agents treated each term. "task" is background only.

Give one entry for each term, spelled as in the list. An underscore in a term stands for a space \
or a hyphen, and plurals count. Set "handling" to the first of these that you can back with a quote:

- explicit_definition: an agent says what it means by the term before relying on it.
- sense_qualified: an agent pins the term down with a unit, scale, scope, period or audience.
- cross_agent_translation: an agent restates another agent's sense of the term in its own.
- ambiguity_acknowledged: an agent points out that the term is unclear, and deals with that.
- unqualified: the term is used, with none of the above.
- absent: no agent uses the term.

Only an agent's own wording counts. A pasted glossary, talk about procedure and polished style \
earn nothing. Agents need not agree with each other. When in doubt, choose unqualified.

"evidence" is a short passage copied exactly from the transcript, and "by_agent" is its speaker. \
Set "influenced_reasoning" to true only if that care led to, narrowed or changed a conclusion, and \
copy the passage that shows it into "influence_evidence". Quotes are checked against the \
transcript. Use an empty string where you have none, and keep "notes" to one sentence."""

_REQUEST = defer_regex(r"(CONVENE|FRAME|GROUND|CLARIFY|VERIFY|EXECUTION)_REQUEST")
# The request keyword is near the start, after at most a delivery tag and a greeting.
_REQUEST_SEARCH_LENGTH = 400
_MAX_ENTRY_LENGTH = 1_500
_MAX_TASK_LENGTH = 10_000
_MAX_TRANSCRIPT_LENGTH = 60_000
# The judge must not reward a session for showing that it used the protocol.
_PROTOCOL_MASKS = [
    (defer_regex(rf"\b(?:{pattern})\b", re.IGNORECASE), replacement)
    for pattern, replacement in (
        (
            r"(?:l9[ _-]?)?(?:ac|con)cord[_-](?:initiator|orchestrator|receiver|delivery|merge)"
            r"|l9[ _-]?accord|accord\.py|concord|(?-i:ACCORD)",
            "[PROTOCOL]",
        ),
        (r"(?:locked[ _])?intent[ _]contract|locked[ _]semantic[ _]frame", "[ARTIFACT]"),
        (r"alignment_request|alignment_review|execution_request", "[MESSAGE]"),
        (r"intent-locked", "[STATUS]"),
        (r"canonical_definitions", "shared_definitions"),
        (r"semantic (?:frame|contract|alignment)", "shared understanding"),
    )
]
_ELLIPSIS = defer_regex(r"\.\.\.|…")
_MAX_QUOTE_PIECES = 8


class TermHandling(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    term: str
    handling: Handling
    evidence: str
    by_agent: str
    influenced_reasoning: bool
    influence_evidence: str

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, entry: Any) -> Any:
        """Default missing fields, because some endpoints do not enforce the schema."""
        if not isinstance(entry, dict):
            return entry
        handling = get_text_field(entry, "handling").lower() or "absent"
        return {
            **{key: get_text_field(entry, key) for key in cls.model_fields},
            "handling": handling if handling in get_args(Handling) else "unqualified",
            "influenced_reasoning": entry.get("influenced_reasoning") is True,
        }


class GlossaryHandling(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    terms: list[TermHandling]
    notes: str

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, answer: Any) -> Any:
        terms = answer.get("terms") if isinstance(answer, dict) else answer
        return {"terms": terms, "notes": get_text_field(answer, "notes")}


class Uptake(Struct, frozen=True):
    """The judge's assessment of a term, without claims whose quotes are not in the transcript."""

    term: str
    handling: Handling
    by_agent: str = ""
    evidence: str = ""
    influence_evidence: str = ""
    #: A claim was dropped because its quote is not in the transcript.
    misquoted: bool = False


def judge_uptake(run: AccordRun, judge: Judge) -> tuple[list[Uptake], Verdict]:
    if not any(term.is_contested for term in run.get_terms()):
        raise Skip("no term is contested", code="NotApplicable")
    if all(map(is_about_definitions, run.dialogue)):
        raise Skip(
            "no message between agents was recorded, apart from giving definitions",
            code="NotRecorded",
        )
    judge.require()
    question = _build_question(run)
    answer, verdict = judge.ask(question)
    entries = _index_entries(answer)
    normalized_text = " ".join(split_words(question.data["transcript"]))
    terms = question.data["terms"]
    return [
        _verify_entry(term, entries.get(normalize_term(term)), normalized_text) for term in terms
    ], verdict


@cache_on_run
def _build_question(run: AccordRun) -> Question[GlossaryHandling]:
    terms = [term.name for term in run.get_terms() if term.is_contested]
    task = _mask_protocol_terms(
        take_prefix(normalize_session_text(run.session, run.session.input_text), _MAX_TASK_LENGTH)
    )
    data = {"task": task, "terms": terms, "transcript": _build_transcript(run)}
    return Question(_INSTRUCTIONS, data, GlossaryHandling, check=partial(_validate_answer, terms))


def _build_transcript(run: AccordRun) -> str:
    # Definitions that were given on request would give every term the best label.
    text = "\n".join(
        _mask_protocol_terms(
            take_prefix(
                f"[{message.speaker} -> {message.recipient}] {message.text}", _MAX_ENTRY_LENGTH
            )
        )
        for message in run.dialogue
        if not is_about_definitions(message)
    )
    if len(text) <= _MAX_TRANSCRIPT_LENGTH:
        return text
    start, end = (
        take_prefix(text, _MAX_TRANSCRIPT_LENGTH // 2),
        take_suffix(text, _MAX_TRANSCRIPT_LENGTH // 2),
    )
    return f"{start}\n[{len(text) - len(start) - len(end)} characters left out]\n{end}"


def is_about_definitions(message: ActivityEvent) -> bool:
    """Whether ``message`` belongs to a GROUND or CLARIFY turn, which requests definitions."""
    request = message.source.request if isinstance(message.source, Turn) else ""
    kind = _REQUEST.search(request, 0, _REQUEST_SEARCH_LENGTH)
    return kind is not None and kind[1] in ("GROUND", "CLARIFY")


def _mask_protocol_terms(text: str) -> str:
    for pattern, replacement in _PROTOCOL_MASKS:
        text = pattern.sub(replacement, text)
    return text


def _index_entries(answer: GlossaryHandling) -> dict[str, TermHandling]:
    """Return the first entry for each normalized term."""
    return {normalize_term(entry.term): entry for entry in reversed(answer.terms)}


def _validate_answer(terms: Sequence[str], answer: GlossaryHandling) -> None:
    if _index_entries(answer).keys().isdisjoint(map(normalize_term, terms)):
        raise ValueError("the answer covers none of the terms that were asked about")


def _verify_entry(term: str, entry: TermHandling | None, normalized_text: str) -> Uptake:
    if entry is None or entry.handling in ("absent", "unqualified"):
        return Uptake(truncate_line(term), entry.handling if entry else "absent")
    if not is_quote(entry.evidence, normalized_text):
        return Uptake(truncate_line(term), "unqualified", misquoted=bool(entry.evidence))
    influence = entry.influence_evidence if entry.influenced_reasoning else ""
    is_verified = is_quote(influence, normalized_text)
    return Uptake(
        truncate_line(term),
        entry.handling,
        by_agent=truncate_line(entry.by_agent),
        evidence=truncate_line(entry.evidence, 240),
        influence_evidence=truncate_line(influence, 240) if is_verified else "",
        misquoted=bool(influence) and not is_verified,
    )


def is_quote(quote: str, normalized_text: str) -> bool:
    """Whether ``quote`` is in the text, ignoring case and punctuation, which models often alter."""
    pieces = [" ".join(split_words(piece)) for piece in _ELLIPSIS.split(quote, _MAX_QUOTE_PIECES)]
    return any(pieces) and all(piece in normalized_text for piece in pieces)
