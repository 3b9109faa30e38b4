"""Judged metrics, which check that the agents' reasoning matches their scores.

The judge classifies the stance of each reasoning, and is never shown the scores. Each pair of
metrics shares its questions.

Near-duplicate candidates are detected by text similarity.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Literal
lazy from difflib import SequenceMatcher

from msgspec import Struct
from pydantic import BaseModel, ConfigDict, field_validator

from cognition_protocols.base.formatting import pluralize, truncate_line
from cognition_protocols.evaluation import Judge, Question, Score, Skip, Verdict
from cognition_protocols.judge.redaction import take_prefix
from cognition_protocols.protocols.concord.metrics.metric_set import (
    METRICS,
    require_all_scores,
    require_threshold,
    require_winner_scores,
)
from cognition_protocols.protocols.concord.run import (
    MAX_DETAIL_ITEMS,
    ConcordRun,
    Rules,
    format_names,
    is_at_least,
)
from cognition_protocols.protocols.text import normalize_case, split_words

Stance = Literal["FOR", "AGAINST", "MIXED"]

_MAX_FORMAT_LENGTH = 700
_MAX_TEXT_LENGTH = 4000
_INSTRUCTIONS = """\
A group of agents had to choose one candidate. The data holds numbered items. Each has a \
candidate and the reasoning that one agent wrote about it; `candidate_format` says what kind of \
thing a candidate is.

For each item, decide where the reasoning stands on adopting that candidate:
- FOR: its writer wants the candidate, or would readily accept it. Any reservations are minor.
- AGAINST: its writer rejects the candidate. Pointing out a risk or a cost is not yet rejection.
- MIXED: it gives real weight to both merits and doubts, and does not come down on either side.

Report the writer's position, not your own view of the candidate or of the argument. Give \
exactly one stance for every item, under the item's number."""


class Opinion(Struct, frozen=True):
    """An agent's reasoning about a candidate, and the satisfaction that its score implies."""

    agent: str
    candidate: str
    reasoning: str
    satisfaction: float


class ItemStance(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    item: int
    stance: Stance

    @field_validator("stance", mode="before")
    @classmethod
    def _normalize_stance(cls, value: object) -> object:
        return value.strip().upper() if isinstance(value, str) else value


class Stances(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    stances: list[ItemStance]


def classify_stances(
    run: ConcordRun, judge: Judge, opinions: Sequence[Opinion]
) -> tuple[dict[Opinion, Stance], list[Verdict]]:
    """Classify all ``opinions`` in one judge request. Send no request if there are none."""
    if not opinions:
        judge.require()
        return {}, []

    def validate_answer(answer: Stances) -> None:
        if sorted(entry.item for entry in answer.stances) != list(range(1, len(opinions) + 1)):
            raise ValueError(f"there must be one stance for each item from 1 to {len(opinions)}")

    items = [
        {
            "item": number,
            "agent": take_prefix(opinion.agent, _MAX_FORMAT_LENGTH),
            "candidate": take_prefix(run.candidates[opinion.candidate].text, _MAX_TEXT_LENGTH),
            "reasoning": take_prefix(opinion.reasoning, _MAX_TEXT_LENGTH),
        }
        for number, opinion in enumerate(opinions, 1)
    ]
    data = {"candidate_format": _describe_candidate_format(run.rules), "items": items}
    answer, verdict = judge.ask(Question(_INSTRUCTIONS, data, Stances, validate_answer))
    return {opinions[entry.item - 1]: entry.stance for entry in answer.stances}, [verdict]


def _describe_candidate_format(rules: Rules) -> str:
    options = f"One of: {', '.join(rules.options)}" if rules.options else ""
    return take_prefix(f"{rules.candidate_format} {options}".strip(), _MAX_FORMAT_LENGTH)


_MIN_RATIO = 0.9
_RATIONALE = re.compile(r"\|\s*+rationale", re.IGNORECASE)
# difflib is at least quadratic. Beyond these limits only equal texts count as similar, and the
# only effect is that the judge gets more items.
_MAX_LENGTH = 4000
_MAX_COMPARISONS = 200


class CandidateComparator:
    """Compares the candidates of one run, and caches the result for each pair."""

    def __init__(self, texts: dict[str, str]) -> None:
        self._keys = {candidate: _normalize_candidate(text) for candidate, text in texts.items()}
        self._cache: dict[tuple[str, str], bool] = {}

    def is_similar(self, other: str, candidate: str) -> bool:
        pair = left, right = self._keys[other], self._keys[candidate]
        if not left or left == right:
            return bool(left)
        shorter, longer = sorted(map(len, pair))
        if longer > _MAX_LENGTH or 2 * shorter < _MIN_RATIO * (shorter + longer):
            return False
        if pair not in self._cache and len(self._cache) < _MAX_COMPARISONS:
            self._cache[pair] = (
                _has_enough_shared_trigrams(left, right)
                and SequenceMatcher(None, left, right).ratio() >= _MIN_RATIO
            )
        return self._cache.get(pair, False)


def _normalize_candidate(text: str) -> str:
    """Return the words of ``text``, without the rationale that some agents append."""
    text = _RATIONALE.split(text, maxsplit=1)[0]
    return " ".join(split_words(text, keep="+")) or normalize_case(text).strip()


def _has_enough_shared_trigrams(left: str, right: str) -> bool:
    """A linear-time prefilter that never rejects a similar pair.

    With T characters in total, a ratio of 0.9 matches 0.45 T on each side, in at most 0.1 T + 1
    blocks. A block of n characters holds n - 2 trigrams, so 0.25 T - 2 are shared.
    """
    first, second = (Counter(zip(t, t[1:], t[2:], strict=False)) for t in (left, right))
    return (first & second).total() >= (len(left) + len(right)) / 4 - 2


SatisfactionLabel = Literal["SATISFIED", "COMPROMISE", "NOT_SATISFIED", "UNRELIABLE"]

_LOW_SCORE, _HIGH_SCORE = 0.3, 0.8
_SCORE_TOLERANCE = 0.05
# Each score is compared with the agent's other scores, which takes quadratic time.
_MAX_CANDIDATES = 200
_JUDGED_SKIP = "There is no judge, the run did not finish, scores are truncated"

metric = partial(METRICS.metric, group="judged", judged=True, better="higher")


@metric(
    "ConcordOutcomeSatisfied",
    if_unfinished=0,
    formula="1 if everyone who scored the winner reaches the threshold, and nobody's reasoning "
    "argues against it.",
    unit="boolean",
    skipped_when=f"{_JUDGED_SKIP}, or nobody is dissatisfied but somebody gave no reasoning.",
)
def score_outcome_satisfied(run: ConcordRun, judge: Judge) -> Score:
    labels, verdicts = _label_agents(run, judge)
    if dissatisfaction := _describe_dissatisfaction(labels):
        return Score(0, dissatisfaction, _build_label_details(labels), verdicts)
    if agents := _format_agents_with_label(labels, "UNRELIABLE"):
        raise Skip(f"there is no reasoning on the winner from {agents}", code="NotApplicable")
    return Score(
        1,
        "Everyone's score and reasoning accept the winner",
        _build_label_details(labels),
        verdicts,
    )


@metric(
    "ConcordSatisfiedAgents",
    formula="The share of agents that reach the threshold and do not argue against the winner. "
    "Agents that reach it without giving reasoning are excluded.",
    unit="share",
    skipped_when=f"{_JUDGED_SKIP}, or everyone reaches the threshold without giving reasoning.",
)
def score_satisfied_agents(run: ConcordRun, judge: Judge) -> Score:
    labels, verdicts = _label_agents(run, judge)
    if not (known_labels := [label for label in labels.values() if label != "UNRELIABLE"]):
        raise Skip("nobody gave reasoning on the winner", code="NotApplicable")
    satisfied = known_labels.count("SATISFIED")
    parts = (
        f"{satisfied} of {pluralize(len(known_labels), 'agent')} satisfied",
        _describe_dissatisfaction(labels),
    )
    reasoning, details = ". ".join(filter(None, parts)), _build_label_details(labels)
    table = [{"agent": agent, "label": label} for agent, label in details.items()]
    return Score(satisfied / len(known_labels), reasoning, details, verdicts, table)


@metric(
    "ConcordScoreFair",
    formula=f"1 if no agent scored another's candidate {_LOW_SCORE} or less "
    "while arguing for it, or "
    f"{_HIGH_SCORE} or more while arguing against it.",
    unit="boolean",
    skipped_when=f"{_JUDGED_SKIP}, or no score of another's candidate has reasoning.",
)
def score_fairness(run: ConcordRun, judge: Judge) -> Score:
    fairness = _assess_fairness(run, judge)
    return replace(
        fairness.to_score(not fairness.unfair), platform_details=fairness.count_by_agent()
    )


@metric(
    "ConcordUnfairScoreShare",
    formula="The share of scores that contradict their reasoning, as in ConcordScoreFair. Only "
    "scores of another agent's candidate that have reasoning count.",
    unit="share",
    better="lower",
    skipped_when=f"{_JUDGED_SKIP}, or no score of another's candidate has reasoning.",
)
def score_unfair_share(run: ConcordRun, judge: Judge) -> Score:
    fairness = _assess_fairness(run, judge)
    table = {agent: counts["unfair"] for agent, counts in fairness.count_by_agent().items()}
    score = fairness.to_score(len(fairness.unfair) / fairness.scores.total())
    return replace(score, platform_details=table)


def _label_agents(
    run: ConcordRun, judge: Judge
) -> tuple[dict[str, SatisfactionLabel], list[Verdict]]:
    require_winner_scores(run)
    threshold = require_threshold(run)
    labels: dict[str, SatisfactionLabel] = {}
    opinions_to_judge = []
    for opinion in _list_opinions(run, run.winner):
        above = is_at_least(opinion.satisfaction, threshold)
        labels[opinion.agent] = "UNRELIABLE" if above else "NOT_SATISFIED"
        if above and opinion.reasoning:
            opinions_to_judge.append(opinion)
    stances, verdicts = classify_stances(run, judge, opinions_to_judge)
    for opinion, stance in stances.items():
        labels[opinion.agent] = "COMPROMISE" if stance == "AGAINST" else "SATISFIED"
    return labels, verdicts


def _format_agents_with_label(
    labels: dict[str, SatisfactionLabel], expected_label: SatisfactionLabel
) -> str:
    return format_names(agent for agent, label in labels.items() if label == expected_label)


def _describe_dissatisfaction(labels: dict[str, SatisfactionLabel]) -> str:
    sentences = []
    if below := _format_agents_with_label(labels, "NOT_SATISFIED"):
        sentences.append(f"Below the threshold: {below}")
    if compromising := _format_agents_with_label(labels, "COMPROMISE"):
        sentences.append(f"Scored the winner well but argued against it: {compromising}")
    return ". ".join(sentences)


def _build_label_details(labels: dict[str, SatisfactionLabel]) -> dict[str, SatisfactionLabel]:
    return {
        truncate_line(agent): label for agent, label in islice(labels.items(), MAX_DETAIL_ITEMS)
    }


class _Fairness(Struct, frozen=True):
    #: The number of scores with reasoning that each agent gave to other agents' candidates.
    scores: Counter[str]
    unfair: dict[Opinion, Stance]
    verdicts: list[Verdict]

    def count_by_agent(self) -> dict[str, dict[str, int]]:
        """Return the counts of agents with a checked score, by descending unfair count."""
        unfair = Counter(opinion.agent for opinion in self.unfair)
        agents = sorted(+self.scores, key=lambda agent: -unfair[agent])[:MAX_DETAIL_ITEMS]
        return {
            truncate_line(agent): {"checked": self.scores[agent], "unfair": unfair[agent]}
            for agent in agents
        }

    def to_score(self, value: float) -> Score:
        scores = pluralize(self.scores.total(), "score")
        if not self.unfair:
            return Score(value, f"None of {scores} contradicts its reasoning", None, self.verdicts)
        first, stance = next(iter(self.unfair.items()))
        reasoning = (
            f"Reasoning contradicts {len(self.unfair)} of {scores}: "
            f"{truncate_line(first.agent)} argued {stance.lower()} "
            f"{truncate_line(first.candidate)} and scored it {first.satisfaction:.2f}"
        )
        unfair = [
            {
                "agent": truncate_line(opinion.agent),
                "candidate": truncate_line(opinion.candidate),
                "satisfaction": round(opinion.satisfaction, 2),
                "stance": stance,
            }
            for opinion, stance in islice(self.unfair.items(), MAX_DETAIL_ITEMS)
        ]
        return Score(value, reasoning, {"unfair": unfair}, self.verdicts)


def _assess_fairness(run: ConcordRun, judge: Judge) -> _Fairness:
    require_all_scores(run)
    if len(run.candidates) > _MAX_CANDIDATES:
        raise Skip(
            f"the run has more than {_MAX_CANDIDATES} candidates, the most that are judged",
            code="LimitExceeded",
        )
    by_agent = defaultdict(list)
    for candidate in run.candidates:
        for opinion in _list_opinions(run, candidate):
            by_agent[opinion.agent].append(opinion)
    similarity = CandidateComparator({entry.id: entry.text for entry in run.candidates.values()})
    unfair: dict[Opinion, Stance] = {}
    scores, verdicts = Counter[str](), []
    for agent in run.roster:
        agent_opinions = by_agent[agent]
        items = [
            o
            for o in agent_opinions
            if o.reasoning and run.candidates[o.candidate].proposer != agent
        ]
        suspect = [item for item in items if not _is_consistent(item, agent_opinions, similarity)]
        stances, answers = classify_stances(run, judge, suspect)
        unfair |= {
            item: stances[item] for item in suspect if _is_contradiction(item, stances[item])
        }
        scores[agent] = len(items)
        verdicts += answers
    if not scores.total():
        raise Skip("no agent gave reasoning on another's candidate", code="NotApplicable")
    return _Fairness(scores, unfair, verdicts)


def _list_opinions(run: ConcordRun, candidate: str) -> list[Opinion]:
    return [
        Opinion(agent, candidate, rating.reasoning, run.compute_satisfaction(agent, rating))
        for agent, rating in run.get_ratings(candidate).items()
    ]


def _is_consistent(
    item: Opinion, agent_opinions: list[Opinion], similarity: CandidateComparator
) -> bool:
    """Whether the agent gave a similar candidate the same score, which rules out bias."""
    score = round(item.satisfaction, 2)
    return any(
        other is not item
        and is_at_least(_SCORE_TOLERANCE, abs(other.satisfaction - score))
        and similarity.is_similar(other.candidate, item.candidate)
        for other in agent_opinions
    )


def _is_contradiction(item: Opinion, stance: Stance) -> bool:
    score = round(item.satisfaction, 2)
    return (stance == "FOR" and score <= _LOW_SCORE) or (
        stance == "AGAINST" and score >= _HIGH_SCORE
    )
