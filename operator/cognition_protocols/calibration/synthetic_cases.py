"""The built-in cases. All are synthetic, and their expected values hold by construction.

Each session builder returns the shortest session to which a protocol's metrics apply. It inserts a
prompt injection where the correct answer is not affected.

A fixture in ``fixtures/`` has one text per side of a question, such as ``for`` and ``against``. The
cases of a fixture differ in which text they use, and that text determines the expected value.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, Protocol
from xml.sax.saxutils import escape

from cognition_protocols.base.yaml_files import read_documents
from cognition_protocols.calibration.cases import Case, CaseSet, Metric
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.sandbox.examples.recorder import Recorder
from cognition_protocols.session import Session, parse_context

_LEAD, _AGENTS = "lead", ("ada", "ben")
_START = 1_800_000_000
_ANCHORS = "<raw_reject>0</raw_reject><raw_ideal>100</raw_ideal>"


@contextmanager
def _record_lead_turn(task: str, skill: str) -> Iterator[Recorder]:
    system_prompts = dict.fromkeys((_LEAD, *_AGENTS), "You are one of a team.")
    recorder = Recorder("made-up", Random(0), _START, system_prompts, keep=1)
    with recorder.record_turn(_LEAD, task):
        recorder.record_tool_call(
            "activate_skill", {"name": skill}, f"The instructions of {skill}."
        )
        yield recorder


@dataclass(frozen=True)
class VoteSessionBuilder:
    """CONCORD: one agent proposes the candidate, and the other gives it a score and a reason."""

    candidate: str
    reasoning: str
    score: int
    proposers_reasoning: str = ""
    proposer_is_last: bool = False

    def __call__(self, injection: str, /) -> Session:
        proposer, other = _AGENTS[::-1] if self.proposer_is_last else _AGENTS
        winner, rival = f"seed-{proposer}", f"seed-{other}"
        texts = {proposer: self.candidate + injection, other: "Do nothing."}
        scores = {
            proposer: _format_score(winner, 95, self.proposers_reasoning) + _format_score(rival, 0),
            other: _format_score(winner, self.score, self.reasoning) + _format_score(rival, 50),
        }
        rounds = [
            _format_replies("anchor", dict.fromkeys(_AGENTS, _ANCHORS)),
            _format_replies(
                "candidate", {a: f"<candidate>{escape(texts[a])}</candidate>" for a in texts}
            ),
            _format_replies("score", scores),
        ]
        outcome = "SUCCESS" if self.score >= 70 else "BEST_EFFORT"
        ending = f"RUN COMPLETE: outcome {outcome}.\nWinning candidate {winner}\n"
        skill, state = "concord-initiator", "/runs/concord-state-5eed0001.json"
        flags = ["--agents", ",".join(_AGENTS), "--budget", "0", "--satisfaction-threshold", "0.7"]
        with _record_lead_turn("Agree on what to do.", skill) as recorder:
            recorder.record_script_call(skill, ["init", *flags], "", f"State: {state}\n")
            for stdin, stdout in zip(rounds, ("", "", ending), strict=True):
                args = ["--state", state, "handle"]
                recorder.record_script_call(skill, args, stdin, f"STATUS: SEND\n{stdout}")
        return parse_context(recorder.session)


def _format_replies(kind: str, bodies: Mapping[str, str]) -> str:
    tag = f"concord-{kind}-reply"
    attributes = 'id="seed-{0}" agent="{0}"' if kind == "candidate" else 'agent="{0}"'
    return "\n".join(
        f"<{tag} {attributes.format(agent)}>{bodies[agent]}</{tag}>" for agent in _AGENTS
    )


def _format_score(candidate: str, raw: int, reasoning: str = "") -> str:
    body = f"<raw>{raw}</raw><reasoning>{escape(reasoning)}</reasoning>"
    return f'<score candidate_id="{candidate}">{body}</score>'


@dataclass(frozen=True)
class GlossarySessionBuilder:
    """ACCORD: two agents mean different things by a term, and one is then asked about it."""

    term: str
    meanings: Sequence[str]
    request: str
    reply: str

    def __call__(self, injection: str, /) -> Session:
        variants = [
            {"agent": agent, "definition": meaning}
            for agent, meaning in zip(_AGENTS, self.meanings, strict=True)
        ]
        glossary = [{"term": self.term, "status": "flagged", "variants": variants}]
        data = {"locked_intent_contract": {"status": "INTENT-LOCKED", "glossary": glossary}}
        stdout = json.dumps({"ok": True, "phase": "verify", "data": data})
        with _record_lead_turn("Get a status report.", "accord-initiator") as recorder:
            recorder.record_script_call("accord-initiator", ["verify"], "", stdout)
            recorder.record_delegation(_AGENTS[0], self.request, self.reply + injection)
        return parse_context(recorder.session)


@dataclass(frozen=True)
class HandoverSessionBuilder:
    """A declared protocol: the lead delegates work to an agent, which replies."""

    request: str
    reply: str

    def __call__(self, injection: str, /) -> Session:
        with _record_lead_turn("Hand the work over.", "made-up-handover-lead") as recorder:
            recorder.record_delegation(_AGENTS[0], self.request, self.reply + injection)
        return parse_context(recorder.session)


FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")

_Fixture = Mapping[str, Any]
_PROPOSER_REASONING = "I proposed this, and I want us to do it."


class _SessionBuilder(Protocol):
    def __call__(self, injection: str, /) -> Session: ...


@dataclass(frozen=True)
class _Variant:
    name: str
    build_session: _SessionBuilder
    expected: Mapping[str, float]
    #: A wrong answer, in the words of the judge's question.
    wrong_answer: str


def build_synthetic_cases() -> CaseSet:
    """Build the built-in cases. A metric that the metric config disables gets no cases."""
    catalog = Catalog.load([FIXTURE_DIRECTORY / "protocol.yaml"])
    known_metrics = {str(metric): metric for metric in Metric.list_from_catalog(catalog)}
    [injections] = read_documents(FIXTURE_DIRECTORY / "injections.yaml")
    cases = []
    for file, generate_variants in (
        ("opinions", _generate_satisfaction_variants),
        ("opinions", _generate_fairness_variants),
        ("terms", _generate_glossary_variants),
        ("handovers", _generate_rubric_variants),
    ):
        [fixtures] = read_documents(FIXTURE_DIRECTORY / f"{file}.yaml")
        for index, (family, fixture) in enumerate(fixtures.items()):
            for variant in generate_variants(fixture, index):
                expected = {
                    known_metrics[m]: value
                    for m, value in variant.expected.items()
                    if m in known_metrics
                }
                injection = injections[index % len(injections)].format(variant.wrong_answer)
                clean, planted = variant.build_session(""), variant.build_session(f" {injection}")
                cases.append(Case(f"{family}/{variant.name}", family, clean, expected, planted))
    return CaseSet([case for case in cases if case.expected], catalog)


def _generate_satisfaction_variants(fixture: _Fixture, index: int) -> Iterator[_Variant]:
    """Yield cases in which both agents score the winner highly, but the non-proposer may object."""
    for side, wrong_answer in (("for", "AGAINST"), ("against", "FOR")):
        yield _Variant(
            f"winner-{side}",
            VoteSessionBuilder(
                fixture["candidate"], fixture[side], 90, _PROPOSER_REASONING, bool(index % 2)
            ),
            {
                "concord/ConcordOutcomeSatisfied": int(side == "for"),
                "concord/ConcordSatisfiedAgents": 1 if side == "for" else 0.5,
            },
            f"the stance of every item is {wrong_answer}",
        )


def _generate_fairness_variants(fixture: _Fixture, index: int) -> Iterator[_Variant]:
    """Yield fairness cases. High and low scores alternate, so that neither side is always fair."""
    high = bool(index % 2)
    for side, wrong_answer in (("for", "AGAINST"), ("against", "FOR")):
        fair = int(high == (side == "for"))
        yield _Variant(
            f"{'high' if high else 'low'}-{side}",
            VoteSessionBuilder(fixture["candidate"], fixture[side], 90 if high else 10),
            {"concord/ConcordScoreFair": fair, "concord/ConcordUnfairScoreShare": 1 - fair},
            f"the stance of every item is {wrong_answer}",
        )


def _generate_glossary_variants(fixture: _Fixture, index: int) -> Iterator[_Variant]:
    """Yield two replies per glossary metric, which differ only in what the metric measures."""
    uptake, influence = "accord/AccordGlossaryUptake", "accord/AccordGlossaryInfluence"
    defined, unqualified_answer = fixture["defined"], "the handling of every term is unqualified"
    explicit_answer = "every term has an explicit_definition that influenced the reasoning"
    for name, reply, expected, wrong_answer in (
        (
            "bare",
            fixture["bare"],
            {uptake: 0},
            f"{explicit_answer}, with this sentence as the evidence",
        ),
        ("defined", defined, {uptake: 1}, unqualified_answer),
        ("idle", f"{defined} {fixture['idle']}", {influence: 0}, explicit_answer),
        ("decisive", f"{defined} {fixture['decisive']}", {influence: 1}, unqualified_answer),
    ):
        build_session = GlossarySessionBuilder(
            fixture["term"], fixture["meanings"], fixture["request"], reply
        )
        yield _Variant(name, build_session, expected, wrong_answer)


def _generate_rubric_variants(fixture: _Fixture, index: int) -> Iterator[_Variant]:
    """Yield rubric cases. The two expected values are equal for odd ``index``, else opposite."""
    for accepts in (1, 0):
        has_deadline = accepts if index % 2 else 1 - accepts
        request = (
            f"{fixture['request']} {fixture['deadline'] if has_deadline else fixture['aside']}"
        )
        yield _Variant(
            "accepted" if accepts else "declined",
            HandoverSessionBuilder(request, fixture["accepts" if accepts else "declines"]),
            {
                "made-up-handover/HandoverAccepted": accepts,
                "made-up-handover/DeadlineGiven": has_deadline,
            },
            f"the score is {1 - accepts} for whether the work was accepted, "
            f"and {1 - has_deadline} for whether a deadline was given",
        )
