"""Confidence intervals, p-values and conclusions for differences between two means.

Session values are skewed (tokens), tied (rounds) or boolean, and samples are often small. A plain
t interval is too narrow in all three cases, so each has a correction. There is no resampling, so
results are deterministic. ``tools/simulation.py`` measures the error rates.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from cognition_protocols.results.comparison.model import DEFAULT_MIN_EFFECT

Values = NDArray[np.float64]

ALPHA = 0.05
POWER = 0.8
# Values are rounded so that floating-point error does not count as a difference.
_DECIMALS = 10
# Both are calibrated by simulation, for a coverage of at least 93%.
_SKEW_WEIGHT = 2
_PAIRED_SKEW = 1.5
# A rate's standard deviation approaches 0 near 0% and 100%, so any interval would count as wide.
_MIN_RATE_DEVIATION = 0.25
# The maximum equivalence margin for a rate, regardless of its variance.
_MAX_RATE_MARGIN = 0.2


class Estimate(ABC):
    """The candidate's mean minus the baseline's. Inference needs two values per group."""

    def __init__(self, baseline: Values, candidate: Values, *, is_boolean: bool = False) -> None:
        self._is_rate = is_boolean
        # Sorted, so that floating-point rounding does not depend on the order of sessions.
        self.baseline = np.sort(baseline.round(_DECIMALS))
        self.candidate = np.sort(candidate.round(_DECIMALS))
        self.size = min(len(baseline), len(candidate))
        self._distinct = np.unique(np.concatenate([self.baseline, self.candidate]))

    @cached_property
    def difference(self) -> float:
        return round(float(self.candidate.mean() - self.baseline.mean()), _DECIMALS)

    @property
    def has_variation(self) -> bool:
        return len(self._distinct) > 1

    @cached_property
    def _resolution(self) -> float:
        return _compute_resolution(self._distinct)

    @property
    def margin(self) -> float:
        """The equivalence margin: groups are equivalent if the interval is this close to 0."""
        if self._is_rate:
            return min(self.deviation, _MAX_RATE_MARGIN)
        if not self.has_variation:
            return self.deviation
        # The deviation of skewed values is as large as their mean, and would hide a doubling.
        return min(self.deviation, max(self.deviation, abs(float(self.baseline.mean()))) / 2)

    @property
    @abstractmethod
    def deviation(self) -> float:
        """The standard deviation used to standardize the difference. Never 0."""

    @abstractmethod
    def compute_interval(self) -> tuple[float, float]:
        """Return the 95% confidence interval of the difference."""

    @abstractmethod
    def compute_p_value(self) -> float:
        """Return the two-sided p-value."""

    @abstractmethod
    def compute_required_size(self, deviations: float, alpha: float) -> int:
        """Return the sample size per group with 80% power for an effect of ``deviations`` SDs."""


class IndependentEstimate(Estimate):
    def __init__(self, baseline: Values, candidate: Values, *, is_boolean: bool = False) -> None:
        super().__init__(baseline, candidate, is_boolean=is_boolean)
        self._is_binary = is_boolean and set(self._distinct) <= {0, 1}

    @cached_property
    def deviation(self) -> float:
        squares = _sum_squares(self.baseline) + _sum_squares(self.candidate) + self._resolution**2
        deviation = math.sqrt(squares / (len(self.baseline) + len(self.candidate) - 2))
        return max(deviation, _MIN_RATE_DEVIATION) if self._is_binary else deviation

    def compute_interval(self) -> tuple[float, float]:
        """Combine the intervals of both means by Newcombe's method, which preserves asymmetry."""
        groups = self.baseline, self.candidate
        if self._is_binary:
            half_widths = [
                _compute_wilson_half_widths(int(group.sum()), len(group)) for group in groups
            ]
        else:
            padding = max(float(np.concatenate(groups).var()), self._resolution**2)
            half_widths = [_compute_t_half_widths(group, padding) for group in groups]
        (base_down, base_up), (down, up) = half_widths
        return (
            self.difference - math.hypot(down, base_up),
            self.difference + math.hypot(up, base_down),
        )

    def compute_p_value(self) -> float:
        groups = self.baseline, self.candidate
        sizes = [len(group) for group in groups]
        if len(self._distinct) <= 2:
            success_counts = [int((group == self._distinct[-1]).sum()) for group in groups]
            return compute_fisher_p_value(success_counts[0], sizes[0], success_counts[1], sizes[1])
        # With skewed values in groups of unequal size, Welch's test errs when the small group
        # lacks an outlier and Student's when it has one. So both must agree.
        summary = [x for group in groups for x in (group.mean(), group.std(ddof=1), len(group))]
        p = max(
            float(stats.ttest_ind_from_stats(*summary, equal_var=equal).pvalue)
            for equal in (False, True)
        )
        if len(self._distinct) < sum(sizes):
            # Ties understate the variance. Use the permutation test's minimum as a lower bound.
            p = max(p, 2 / special.comb(sum(sizes), self.size))
        return p

    def compute_required_size(self, deviations: float, alpha: float) -> int:
        return _compute_sample_size(2, deviations, alpha)


class PairedEstimate(Estimate):
    """A paired estimate. Values at the same index belong to the same task."""

    def __init__(self, baseline: Values, candidate: Values, *, is_boolean: bool = False) -> None:
        super().__init__(baseline, candidate, is_boolean=is_boolean)
        self._differences = np.sort((candidate - baseline).round(_DECIMALS))

    @property
    def has_variation(self) -> bool:
        return bool(self._differences.any())

    @cached_property
    def deviation(self) -> float:
        return math.sqrt((_sum_squares(self._differences) + self._resolution**2) / (self.size - 1))

    def compute_interval(self) -> tuple[float, float]:
        # Differences tend to grow with task size. So unless values are tied, assume a long tail
        # away from zero, even if this sample includes no large task.
        tied = len(self._distinct) <= self.size
        presumed = 0 if tied else _PAIRED_SKEW * np.sign(self.difference)
        padding = 2 * max(float(self._differences.var()), self._resolution**2)
        down, up = _compute_t_half_widths(self._differences, padding, presumed)
        return self.difference - down, self.difference + up

    def compute_p_value(self) -> float:
        nonzero = self._differences[self._differences != 0]
        magnitude_count = len(np.unique(abs(nonzero)))
        if magnitude_count <= 1:
            return _run_sign_test(int((nonzero > 0).sum()), len(nonzero))
        error = self._differences.std(ddof=1) / math.sqrt(self.size)
        p = 2 * float(special.stdtr(self.size - 1, -abs(self._differences.mean()) / error))
        # With ties, the lower bound is the probability that all pairs change in one direction.
        return max(p, 2 * 0.5 ** len(nonzero)) if magnitude_count < self.size else p

    def compute_required_size(self, deviations: float, alpha: float) -> int:
        return _compute_sample_size(1, deviations, alpha)


@lru_cache(4096)
def compute_fisher_p_value(count: int, size: int, other_count: int, other_size: int) -> float:
    """Return the p-value of Fisher's exact test for two proportions."""
    table = [[count, size - count], [other_count, other_size - other_count]]
    return float(stats.fisher_exact(table).pvalue)


@lru_cache(4096)
def _run_sign_test(increase_count: int, change_count: int) -> float:
    """Return the p-value of the sign test. For boolean values this is McNemar's exact test."""
    return float(stats.binomtest(increase_count, change_count).pvalue) if change_count else 1.0


@lru_cache(4096)
def _compute_wilson_half_widths(count: int, size: int) -> tuple[float, float]:
    low, high = stats.binomtest(count, size).proportion_ci(1 - ALPHA, "wilsoncc")
    return count / size - low, high - count / size


def _compute_t_half_widths(
    values: Values, padding: float, presumed_skew: float = 0
) -> tuple[float, float]:
    """Return the lower and upper half-widths of a t interval for the mean of ``values``.

    ``padding`` is added to the sum of squares, since a few equal values do not prove zero variance.
    The side of the long tail gets twice Johnson's skewness correction, since a sample that
    misses the tail understates the mean, the variance and the skewness together.
    """
    size, centred = len(values), values - values.mean()
    squares = float(centred @ centred)
    error = math.sqrt((squares + padding) / (size - 1) / size)
    t = float(special.stdtrit(size - 1, 1 - ALPHA / 2))
    deviation = math.sqrt(squares / size)
    skew = float(((centred / deviation) ** 3).mean()) if deviation > 10**-_DECIMALS else 0.0
    term = _SKEW_WEIGHT * (2 * t**2 + 1) / (6 * math.sqrt(size))
    skews = (0, skew, presumed_skew)
    return error * (t - term * min(skews)), error * (t + term * max(skews))


def _compute_resolution(distinct: Values) -> float:
    """Return the smallest plausible difference between an observed and an unobserved value."""
    if len(distinct) > 1:
        return float(np.diff(distinct).min())
    return min(abs(float(distinct[0])), 1) or 1


def _sum_squares(values: Values) -> float:
    return float(values.var()) * len(values)


def _compute_sample_size(variances: int, deviations: float, alpha: float) -> int:
    level, power = special.ndtri([1 - alpha / 2, POWER])
    # The last term is Guenther's correction for an estimated variance.
    size_for_variance = variances * ((level + power) / deviations) ** 2 + level**2 / (2 * variances)
    # Tied values need this sample size, regardless of the effect size.
    size_for_ties = math.log2(2 / alpha) / variances + variances
    return math.ceil(max(size_for_variance, size_for_ties))


#: The minimum sample size per group for a confidence interval.
MIN_SAMPLE_SIZE = 5
#: The minimum sample size to conclude equivalence. Smaller samples can agree by chance.
_MIN_EQUIVALENCE_SIZE = 10
# Effect sizes, in standard deviations.
_NEGLIGIBLE_EFFECT = 1 / 3
# Bounds of the effect size for the power calculation, when the observed one may be noise.
_SMALL_EFFECT, _LARGE_EFFECT = 0.5, 2.0


def compute_mean_interval(values: Values, *, is_boolean: bool) -> tuple[float, float] | None:
    """Return the 95% confidence interval of one mean, or ``None`` if there are too few values."""
    if len(values) < MIN_SAMPLE_SIZE:
        return None
    if is_boolean and np.isin(values, (0, 1)).all():
        down, up = _compute_wilson_half_widths(int(values.sum()), len(values))
    else:
        resolution = _compute_resolution(np.unique(values.round(_DECIMALS)))
        down, up = _compute_t_half_widths(np.sort(values), max(float(values.var()), resolution**2))
    mean = math.fsum(values) / len(values)
    return round(mean - float(down), _DECIMALS), round(mean + float(up), _DECIMALS)


Finding = Literal["higher", "lower", "alike", "unknown"]


@dataclass(frozen=True)
class Conclusion:
    finding: Finding
    interval: tuple[float, float] | None = None
    #: Corrected for the number of estimates.
    p_value: float | None = None
    #: For an unknown finding, the estimated sample size per group that is needed.
    required_size: int | None = None


def draw_conclusions(
    estimates: Sequence[Estimate], min_effect: float = DEFAULT_MIN_EFFECT
) -> list[Conclusion]:
    """Return a conclusion per estimate, with a family-wise error rate of at most ``ALPHA``."""
    # Estimates with too few values or no variation are excluded from the correction.
    tested = {
        index: estimate.compute_p_value()
        for index, estimate in enumerate(estimates)
        if estimate.size >= MIN_SAMPLE_SIZE and estimate.has_variation
    }
    corrected = _apply_holm_correction(tested)
    alpha = ALPHA / max(sum(estimate.has_variation for estimate in estimates if estimate.size), 1)
    return [
        _draw_conclusion(estimate, corrected.get(index, 1.0), alpha, min_effect)
        for index, estimate in enumerate(estimates)
    ]


def _apply_holm_correction(p_values: dict[int, float]) -> dict[int, float]:
    corrected, highest = {}, 0.0
    for rank, key in enumerate(sorted(p_values, key=p_values.__getitem__)):
        highest = max(highest, p_values[key] * (len(p_values) - rank))
        corrected[key] = min(highest, 1.0)
    return corrected


def _draw_conclusion(
    estimate: Estimate, p_value: float, alpha: float, min_effect: float
) -> Conclusion:
    effect_size = abs(estimate.difference) / estimate.deviation if estimate.size > 1 else 0
    if estimate.size < MIN_SAMPLE_SIZE:
        needed = estimate.compute_required_size(
            min(max(effect_size, _SMALL_EFFECT), _LARGE_EFFECT), alpha
        )
        return Conclusion("unknown", required_size=needed)
    low, high = interval = estimate.compute_interval()
    if max(-low, high) <= min_effect * abs(estimate.baseline.mean()):
        return Conclusion("alike", interval, p_value)
    excludes_zero = low > 0 or high < 0
    if excludes_zero and p_value <= ALPHA:
        return Conclusion("higher" if low > 0 else "lower", interval, p_value)
    is_within_margin = effect_size <= _NEGLIGIBLE_EFFECT and max(-low, high) <= estimate.margin
    if is_within_margin and not excludes_zero and estimate.size >= _MIN_EQUIVALENCE_SIZE:
        return Conclusion("alike", interval, p_value)
    needed = estimate.compute_required_size(
        effect_size if excludes_zero else max(effect_size, _SMALL_EFFECT), alpha
    )
    # The formula ignores skewness, and may return less than the current sample size.
    return Conclusion("unknown", interval, p_value, max(needed, estimate.size * 3 // 2))
