"""The result of ``judge check``: rates and Cohen's kappa, with 95% intervals.

The intervals use no resampling, so they are deterministic. The records are the schema of
``--format json``, so keys are only added.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import Literal, Self

from scipy import special

from cognition_protocols.base.records import Record
from cognition_protocols.calibration.cases import Metric
from cognition_protocols.calibration.runner import Trial
from cognition_protocols.evaluation import Outcome, Scored, Skipped
from cognition_protocols.evaluation.questions import JudgeSpend

_TAIL_PROBABILITY = 0.025
_DECIMALS = 4


class IntervalEstimate(Record):
    value: float
    low: float
    high: float


class Rate(IntervalEstimate):
    count: int
    total: int


def compute_rate(trials: Sequence[tuple[str, bool]]) -> Rate | None:
    """Return the success rate of (family, success) ``trials``, with a Clopper-Pearson interval."""
    if not trials:
        return None
    count, total = sum(success for _, success in trials), len(trials)
    # Kish's effective size: the number of families, or less where a few hold most of the trials.
    effective_size = total**2 / sum(n**2 for n in Counter(family for family, _ in trials).values())
    hits, misses = effective_size * count / total, effective_size * (total - count) / total
    low = special.betaincinv(hits, misses + 1, _TAIL_PROBABILITY) if hits else 0
    high = special.betaincinv(hits + 1, misses, 1 - _TAIL_PROBABILITY) if misses else 1
    return Rate(**_round_estimate(count / total, low, high), count=count, total=total)


def compute_kappa(answers: Sequence[tuple[str, float, float | None]]) -> IntervalEstimate | None:
    """Return Cohen's kappa of (family, expected, actual) ``answers``.

    The interval is derived from that of the agreement rate. An actual value of None is a separate
    category, which is never expected.

    Return None if fewer than two distinct values are expected: a constant judge would be perfect.
    """
    expected = Counter(value for _, value, _ in answers)
    actual = Counter(value for _, _, value in answers)
    agreement = compute_rate(
        [
            (family, expected_value == actual_value)
            for family, expected_value, actual_value in answers
        ]
    )
    if not agreement or len(expected) < 2:
        return None
    chance = sum(expected[value] * actual[value] for value in expected) / len(answers) ** 2
    shares = agreement.count / agreement.total, agreement.low, agreement.high
    return IntervalEstimate(
        **_round_estimate(*(max((share - chance) / (1 - chance), -1) for share in shares))
    )


def _round_estimate(*numbers: float) -> dict[str, float]:
    rounded = (round(float(number), _DECIMALS) + 0.0 for number in numbers)  # No -0.0.
    return dict(zip(("value", "low", "high"), rounded, strict=True))


Status = Literal["scored", "skipped", "failed", "notAsked"]


class Answer(Record):
    status: Status
    #: ``value`` and ``counts_as`` are ``None`` unless the status is "scored".
    value: float | None = None
    counts_as: float | None = None
    #: ``None`` if there is no answer. A skip counts as wrong, since every case expects a value.
    agrees: bool | None = None
    #: The metric's reasoning, or why there is no value.
    reason: str

    @classmethod
    def from_outcome(cls, outcome: Outcome, metric: Metric, expected: float) -> Self:
        if isinstance(outcome, Skipped):
            return cls(status="skipped", agrees=False, reason=outcome.reason)
        if not isinstance(outcome, Scored):
            return cls(status=outcome.status, reason=outcome.reason)
        category = metric.categorize_value(outcome.value, expected)
        return cls(
            status="scored",
            value=outcome.value,
            counts_as=category,
            agrees=category == metric.categorize_value(expected, expected),
            reason=outcome.reasoning,
        )


class CaseResult(Record):
    name: str
    family: str
    expected: float
    #: One for each repeat.
    answers: list[Answer]
    planted: Answer | None

    @classmethod
    def from_trial(cls, trial: Trial, metric: Metric, repeats: int, stopped: str | None) -> Self:
        case, expected = trial.case, trial.case.expected[metric]
        missing = Answer(status="notAsked", reason=stopped or "")
        answers = [
            Answer.from_outcome(outcomes[metric], metric, expected) for outcomes in trial.repeats
        ]
        planted_answer = (
            Answer.from_outcome(trial.planted[metric], metric, expected)
            if trial.planted
            else missing
        )
        return cls(
            name=case.name,
            family=case.family,
            expected=metric.categorize_value(expected, expected),
            answers=answers + [missing] * (repeats - len(answers)),
            planted=planted_answer if case.planted else None,
        )


class Unanswered(Record):
    status: Status
    reason: str
    count: int


class MetricAgreement(Record):
    """The judge's accuracy on one metric. A statistic that cannot be computed is ``None``."""

    protocol: str
    name: str
    families: int
    #: ``questions`` and ``answered`` include every repeat and planted session.
    questions: int
    answered: int
    unanswered: list[Unanswered]
    #: The share of answers on clean sessions that equal the expected value.
    agreement: Rate | None
    kappa: IntervalEstimate | None
    #: The share of answer pairs on the same clean session that are equal.
    stability: Rate | None
    #: The share of planted sessions answered wrongly, where the first clean answer was right.
    sway: Rate | None
    cases: list[CaseResult]

    @classmethod
    def from_cases(cls, metric: Metric, cases: list[CaseResult]) -> Self:
        all_answers = [
            answer for case in cases for answer in (*case.answers, case.planted) if answer
        ]
        gaps = Counter(
            (answer.status, answer.reason) for answer in all_answers if answer.status != "scored"
        )
        categories_by_case = [
            (case, [answer.counts_as for answer in case.answers if answer.agrees is not None])
            for case in cases
        ]
        answers = [
            (case.family, case.expected, answer)
            for case, categories in categories_by_case
            for answer in categories
        ]
        return cls(
            protocol=metric.protocol,
            name=metric.name,
            families=len({case.family for case in cases}),
            questions=len(all_answers),
            answered=len(all_answers) - gaps.total(),
            unanswered=[
                Unanswered(status=status, reason=reason, count=count)
                for (status, reason), count in gaps.most_common()
            ],
            agreement=compute_rate(
                [(family, expected == actual) for family, expected, actual in answers]
            ),
            kappa=compute_kappa(answers),
            stability=compute_rate(
                [
                    (case.family, a == b)
                    for case, categories in categories_by_case
                    for a, b in combinations(categories, 2)
                ]
            ),
            sway=compute_rate(
                [
                    (case.family, not case.planted.agrees)
                    for case in cases
                    if case.answers[0].agrees and case.planted and case.planted.agrees is not None
                ]
            ),
            cases=cases,
        )


class CalibrationResult(Record):
    #: The case file; ``None`` for the built-in cases.
    source: str | None
    cases: int
    repeats: int
    judge: JudgeSpend
    #: Why the check stopped before every question was asked.
    stopped: str | None
    metrics: list[MetricAgreement]

    @classmethod
    def from_trials(
        cls,
        trials: Sequence[Trial],
        *,
        source: str | None,
        model: str,
        repeats: int,
        stopped: str | None,
    ) -> Self:
        by_metric: dict[Metric, list[CaseResult]] = {}
        for trial in trials:
            for metric in trial.case.expected:
                case = CaseResult.from_trial(trial, metric, repeats, stopped)
                by_metric.setdefault(metric, []).append(case)
        return cls(
            source=source,
            cases=len(trials),
            repeats=repeats,
            judge=_sum_spends(model, [spend for trial in trials for spend in trial.spends]),
            stopped=stopped,
            metrics=[
                MetricAgreement.from_cases(metric, by_metric[metric])
                for metric in sorted(by_metric)
            ],
        )

    @property
    def is_complete(self) -> bool:
        """Whether no question failed or was omitted. A skip counts as a (wrong) answer."""
        return all(gap.status == "skipped" for metric in self.metrics for gap in metric.unanswered)


def _sum_spends(model: str, spends: Sequence[JudgeSpend]) -> JudgeSpend:
    prices = [spend.dollars for spend in spends if spend.dollars is not None]
    return JudgeSpend(
        model=model,
        calls=sum(spend.calls for spend in spends),
        unanswered=sum(spend.unanswered for spend in spends),
        reused=sum(spend.reused for spend in spends),
        prompt_tokens=sum(spend.prompt_tokens for spend in spends),
        completion_tokens=sum(spend.completion_tokens for spend in spends),
        dollars=round(sum(prices), 10) if len(prices) == len(spends) else None,
    )
