"""The result of a comparison. It is the ``--format json`` output, so keys may only be added."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Literal

from pydantic import Field

from cognition_protocols.base.codes import CodedWarning, WarningText
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.records import Record, RecordWithWarnings

Verdict = Literal["better", "worse", "changed", "no-difference", "unknown"]

#: A score's measure is this prefix and its name.
SCORE_PREFIX = "score."

DEFAULT_MIN_EFFECT = 0.05
MIN_EFFECT_HELP = (
    "A difference whose whole interval is within this share of the baseline is no-difference. "
    "Write 5% or 0.05."
)

#: Argo Rollouts templates of 0.2.0 match the text before the comma. Do not reword it.
INCOMPLETE_WARNING = CodedWarning(
    "ReadError", "some files or sessions had errors, so values are missing"
)
CAUSALITY_NOTE = (
    "Unless sessions were assigned to the groups at random, a difference shows association, "
    "not cause."
)


class Group(Record):
    name: str
    sessions: int


class Side(Record):
    #: The number of sessions or pairs in the mean.
    n: int
    mean: float | None
    #: The number of the group's sessions that are excluded from the mean.
    left_out: int


class Comparison(Record):
    """One measure of one group, against the baseline."""

    group: str
    measure: str
    baseline: Side
    candidate: Side
    #: The candidate's mean minus the baseline's, and its 95% confidence interval.
    difference: float | None
    low: float | None
    high: float | None
    verdict: Verdict
    unit: str
    better: Literal["higher", "lower", "neither"]
    #: Corrected for the number of comparisons.
    p_value: float | None
    #: For an unknown verdict, the sessions per group (or pairs) that give 80% power.
    sessions_needed: int | None
    #: Whether the measure is boolean and has a preferred direction.
    outcome: bool

    def is_named_by(self, names: Iterable[str]) -> bool:
        """Return whether one of ``names`` is the measure's full or metric name, ignoring case."""
        measure = self.measure.lower()
        return any(name.strip().lower() in (measure, measure.rpartition("/")[2]) for name in names)


class ComparisonReport(RecordWithWarnings):
    by: str
    baseline: str
    pair_by: str | None
    #: As a fraction of the baseline's mean.
    min_effect: float
    #: The baseline comes first.
    groups: list[Group]
    comparisons: list[Comparison]
    warnings: list[WarningText] = Field(default_factory=list)
    note: str = CAUSALITY_NOTE


def parse_min_effect(value: float | str) -> float:
    """Return the fraction for ``0.05``, ``"0.05"`` or ``"5%"``."""
    text = str(value).strip()
    try:
        fraction = float(Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except ArithmeticError:
        fraction = None
    # 1 is refused, since it may have been meant as 1%.
    if fraction is None or not 0 <= fraction < 1:
        raise InputError(
            f"invalid min-effect {text!r}: expected a share of at least 0 and below 100%, "
            "such as 5% or 0.05"
        )
    return fraction
