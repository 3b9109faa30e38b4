"""Compares groups of sessions with a baseline, and warns of possible bias.

The groups are the values of a key, or the sessions that passed and that violated a rule.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.formatting import format_list, pluralize
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.aggregates import fill_unfinished
from cognition_protocols.results.comparison.dataset import (
    ACTIVATED,
    MISSING_CODE,
    GroupingKey,
    Measure,
    MeasureColumns,
    build_cost_measure,
    list_measures,
    validate_measure_names,
)
from cognition_protocols.results.comparison.inference import (
    ALPHA,
    Conclusion,
    Estimate,
    IndependentEstimate,
    PairedEstimate,
    Values,
    compute_fisher_p_value,
    draw_conclusions,
)
from cognition_protocols.results.comparison.model import (
    DEFAULT_MIN_EFFECT,
    Comparison,
    ComparisonReport,
    Group,
    Side,
    Verdict,
)
from cognition_protocols.results.model import Counts, ProtocolUse
from cognition_protocols.results.revisions import format_stale_counts
from cognition_protocols.results.summary import SessionSummary

RowMask = NDArray[np.bool_]

# A difference in missing-value rates that causes a warning even if it is not significant.
_MISSING_RATE_THRESHOLD = 0.1


@dataclass(frozen=True)
class Sample:
    estimate: Estimate
    #: The number of sessions used from the baseline and from the candidate.
    session_counts: tuple[int, int]


def build_sample(
    values: Values,
    groups: tuple[RowMask, RowMask],
    pairs: NDArray[np.int32] | None,
    *,
    is_boolean: bool,
) -> Sample:
    first, second = (rows & ~np.isnan(values) for rows in groups)
    estimate: Estimate
    if pairs is None:
        estimate = IndependentEstimate(values[first], values[second], is_boolean=is_boolean)
        return Sample(estimate, (int(first.sum()), int(second.sum())))
    # Several runs of one task are not independent, so they count once, with their mean.
    size, sides = int(pairs.max()) + 1, [rows & (pairs != MISSING_CODE) for rows in (first, second)]
    runs = [np.bincount(pairs[rows], minlength=size) for rows in sides]
    sums = [np.bincount(pairs[rows], values[rows], minlength=size) for rows in sides]
    paired = (runs[0] > 0) & (runs[1] > 0)
    means = [total[paired] / count[paired] for total, count in zip(sums, runs, strict=True)]
    estimate = PairedEstimate(*means, is_boolean=is_boolean)
    return Sample(estimate, (int(runs[0][paired].sum()), int(runs[1][paired].sum())))


def find_censoring_bias(values: Values, finished: Values, group: RowMask) -> tuple[int, int] | None:
    """Return (missing, total) for finished runs, if many have no value while stalled runs do."""
    ended, missing = group & (finished == 1), np.isnan(values)
    missing_count, size = int((ended & missing).sum()), int(ended.sum())
    counts_stalled = (group & (finished == 0) & ~missing).any()
    return (
        (missing_count, size)
        if counts_stalled and missing_count > _MISSING_RATE_THRESHOLD * size
        else None
    )


def find_uneven_missing_values(
    values: Values, groups: tuple[RowMask, RowMask]
) -> tuple[int, int, int, int] | None:
    """Return (missing, total) for both groups, if their rates of missing values differ."""
    missing = np.isnan(values)
    missing_count, other_missing_count = (int((rows & missing).sum()) for rows in groups)
    size, other_size = (int(rows.sum()) for rows in groups)
    if not size or not other_size:
        return None
    counts = missing_count, size, other_missing_count, other_size
    gap = abs(missing_count / size - other_missing_count / other_size)
    return (
        counts
        if gap >= _MISSING_RATE_THRESHOLD or (gap and compute_fisher_p_value(*counts) < ALPHA)
        else None
    )


MAX_GROUPS = 50


class MeasureSample(NamedTuple):
    group: Group
    measure: Measure
    sample: Sample


class Comparer:
    def __init__(self, catalog: Catalog, by: str, pair_by: str | None = None) -> None:
        self._catalog = catalog
        self._by, self._pair_by = GroupingKey(by), None if pair_by is None else GroupingKey(pair_by)
        if self._pair_by and self._pair_by.name == self._by.name:
            raise InputError(f"sessions cannot be both grouped and paired by {self._by.name}")
        self.columns = MeasureColumns()
        self._labels: set[str] = set()
        self.session_count = self._stale_count = 0
        self._stale_protocols: Counter[str] = Counter()

    def add(self, session: SessionSummary) -> None:
        self.session_count += 1
        self._stale_count += session.stale
        if session.stale_protocols:
            self._stale_protocols.update(session.stale_protocols)
        self._by.add(session)
        if len(self._by.values) > MAX_GROUPS:
            raise InputError(
                f"{self._by.name} has more than {MAX_GROUPS} values, the maximum number of "
                "groups; select fewer with --where"
            )
        if self._pair_by:
            self._pair_by.add(session)
        self._labels.update(session.labels)
        self.columns.add(session)

    def build_report(
        self,
        baseline: str | None = None,
        measures: Sequence[str] = (),
        min_effect: float = DEFAULT_MIN_EFFECT,
        lower_is_better: Sequence[str] = (),
    ) -> ComparisonReport:
        self._check_keys()
        baseline, codes = self._by.select_baseline(baseline), self._by.get_codes()
        names = sorted(self._by.list_names(), key=lambda name: name != baseline)
        rows = {name: codes == self._by.values[name] for name in names}
        base, *others = (Group(name=name, sessions=int(rows[name].sum())) for name in names)
        selected, pairs = (
            self._select_measures(measures, lower_is_better),
            self._pair_by.get_codes() if self._pair_by else None,
        )
        cases, warnings = (
            [],
            [
                *self._check_stale_sessions(),
                *format_stale_counts(self._stale_protocols),
                *self._check_ungrouped_sessions(),
                *self._check_unknown_directions(selected),
            ],
        )
        for group in others:
            masks = rows[base.name], rows[group.name]
            for measure in selected:
                values, is_boolean = self._get_values(measure, masks), measure.unit == "boolean"
                cases.append(
                    MeasureSample(
                        group, measure, build_sample(values, masks, pairs, is_boolean=is_boolean)
                    )
                )
            warnings += self._check_unpaired_sessions(base, group, masks)
            warnings += self._check_uneven_missing_values(base, group, masks, selected)
        for name in names:
            warnings += self._check_censoring_bias(name, rows[name], selected)
        conclusions = draw_conclusions([case.sample.estimate for case in cases], min_effect)
        return ComparisonReport(
            by=self._by.name,
            baseline=baseline,
            pair_by=self._pair_by.name if self._pair_by else None,
            min_effect=min_effect,
            groups=[base, *others],
            comparisons=[
                build_comparison(base, case, conclusion, is_paired=bool(self._pair_by))
                for case, conclusion in zip(cases, conclusions, strict=True)
            ],
            warnings=warnings,
        )

    def _check_keys(self) -> None:
        if not self.session_count:
            raise InputError("there is no session to compare; check the paths and the filters")
        protocols = sorted({*self._catalog.detectors.names(), *self.columns.protocols})
        for key in filter(None, (self._by, self._pair_by)):
            key.validate(self._labels, protocols)
        if len(self._by.values) < 2:
            (only,) = self._by.values
            raise InputError(f"there is only one group, {self._by.name}={only}; two are needed")

    def _select_measures(
        self, names: Sequence[str], lower_is_better: Sequence[str]
    ) -> list[Measure]:
        """Return the measures that ``names`` select, including those that no session has."""
        measures = self.columns.list_score_measures(lower_is_better)
        measures += list_measures(self._catalog, self.columns.protocols, self.columns.metrics)
        validate_measure_names(names, measures)
        informative = [
            measure
            for measure in measures
            if self.columns.has_values(measure) and not self._by.is_restated_by(measure)
        ]
        if not names:
            return informative
        requested: set[str] = set()
        for name in names:
            matching = [measure for measure in measures if measure.matches_name(name)]
            requested.update(
                measure.name
                for measure in [match for match in matching if match in informative] or matching
            )
        return [measure for measure in measures if measure.name in requested]

    def _get_values(self, measure: Measure, groups: Sequence[RowMask]) -> Values:
        values = self.columns.get_values(measure)
        if measure.if_unfinished is not None:
            finished = self.columns.get_finished(measure.protocol)
            for group in groups:
                values = fill_unfinished(values, finished, group, measure.if_unfinished)
        return values

    def _check_stale_sessions(self) -> Iterator[str]:
        if self._stale_count:
            sessions = pluralize(self._stale_count, "session")
            yield CodedWarning(
                "Stale",
                f"{sessions} changed after the last analysis, whose values are the ones compared",
            )

    def _check_ungrouped_sessions(self) -> Iterator[str]:
        if count := int((self._by.get_codes() == MISSING_CODE).sum()):
            yield CodedWarning(
                "SessionsExcluded",
                f"{self._by.name} is {self._by.missing_reason} for "
                f"{pluralize(count, 'session')}, left in no group",
            )

    def _check_unknown_directions(self, measures: Sequence[Measure]) -> Iterator[str]:
        if names := [measure.name for measure in measures if not measure.description]:
            yield (
                CodedWarning(
                    "DirectionUnknown",
                    f"whether more is better is unknown for {format_list(names)}, "
                    "so a difference is only "
                    "'changed'; give the protocol's definition with --protocol FILE",
                )
            )

    def _check_unpaired_sessions(
        self, base: Group, group: Group, masks: tuple[RowMask, RowMask]
    ) -> Iterator[str]:
        if not self._pair_by:
            return
        pairs = self._pair_by.get_codes()
        used = build_sample(pairs.astype(float), masks, pairs, is_boolean=False).session_counts
        if used != (base.sessions, group.sessions):
            yield (
                CodedWarning(
                    "SessionsExcluded",
                    f"{base.sessions - used[0]:,} of {base.sessions:,} sessions of {base.name} and "
                    f"{group.sessions - used[1]:,} of {group.sessions:,} of {group.name} "
                    "are left out, "
                    f"as the other group has none with the same {self._pair_by.name}",
                )
            )

    def _check_censoring_bias(
        self, name: str, group: RowMask, measures: Sequence[Measure]
    ) -> Iterator[str]:
        for measure in (item for item in measures if item.if_unfinished is not None):
            values = self._get_values(measure, [group])
            if counts := find_censoring_bias(
                values, self.columns.get_finished(measure.protocol), group
            ):
                yield (
                    CodedWarning(
                        "CensoringBias",
                        f"stalled runs weigh too much in {measure.name} of {name}: they all count, "
                        f"while {counts[0]:,} of {counts[1]:,} finished runs have no value",
                    )
                )

    def _check_uneven_missing_values(
        self, base: Group, group: Group, masks: tuple[RowMask, RowMask], measures: Sequence[Measure]
    ) -> Iterator[str]:
        """Yield one warning for all measures that lose the same sessions.

        Argo Rollouts templates of 0.2.0 match the text before the first comma. Do not reword it.
        """
        measures_by_counts = defaultdict(list)
        for measure in measures:
            values, scopes = self._get_values(measure, masks), {"sessions": masks}
            if measure.protocol and measure.metric != ACTIVATED:
                started = self.columns.get_activated(measure.protocol) == 1
                scopes = {"runs": (masks[0] & started, masks[1] & started)} | scopes
            for noun, rows in scopes.items():
                if counts := find_uneven_missing_values(values, rows):
                    measures_by_counts[noun, *counts].append(measure.name)
                    break
        for (noun, missing, size, other_missing, other_size), names in measures_by_counts.items():
            yield (
                CodedWarning(
                    "UnevenMissingValues",
                    "the groups differ in what is left out, "
                    f"which can bias {format_list(names)}: no value "
                    f"in {missing:,} of {size:,} {noun} of {base.name}, "
                    f"and in {other_missing:,} of {other_size:,} of {group.name}",
                )
            )


def build_comparison(
    base: Group, case: MeasureSample, conclusion: Conclusion, *, is_paired: bool
) -> Comparison:
    estimate, description = case.sample.estimate, case.measure.description
    sides = [
        Side(
            n=len(values),
            mean=float(values.mean()) if len(values) else None,
            left_out=group.sessions - used,
        )
        for group, values, used in zip(
            (base, case.group),
            (estimate.baseline, estimate.candidate),
            case.sample.session_counts,
            strict=True,
        )
    ]
    low, high = conclusion.interval or (None, None)
    if low is not None and high is not None and case.measure.unit == "boolean":
        low, high = max(low, -1), min(high, 1)
    needed = conclusion.required_size if estimate.size else None
    if needed and not is_paired:
        # Assume that the same share of sessions will be excluded as so far.
        needed = math.ceil(needed * max((side.n + side.left_out) / side.n for side in sides))
    better = description.better if description else "neither"
    return Comparison(
        group=case.group.name,
        measure=case.measure.name,
        baseline=sides[0],
        candidate=sides[1],
        difference=estimate.difference if estimate.size else None,
        low=low,
        high=high,
        verdict=_to_verdict(conclusion, better),
        unit=case.measure.unit,
        better=better,
        p_value=conclusion.p_value,
        sessions_needed=needed and _round_up(needed),
        outcome=case.measure.unit == "boolean" and better != "neither",
    )


def _to_verdict(conclusion: Conclusion, better: str) -> Verdict:
    if conclusion.finding == "unknown":
        return "unknown"
    if conclusion.finding == "alike":
        return "no-difference"
    return (
        "changed" if better == "neither" else "better" if conclusion.finding == better else "worse"
    )


def _round_up(count: int) -> int:
    """Round ``count`` up to two significant digits."""
    unit: int = 10 ** max(len(str(count)) - 2, 0)
    return math.ceil(count / unit) * unit


#: The indices of the sessions that passed a rule, and of those that violated it.
type Split = tuple[Sequence[int], Sequence[int]]


class EffectTable:
    """Stores the scores and costs of sessions, indexed in the order in which they are added."""

    def __init__(self) -> None:
        self._columns = MeasureColumns()

    def add(self, scores: Mapping[str, float], counts: Counts) -> None:
        self._columns.add(SessionSummary("", {}, counts, ProtocolUse({}, None), (), scores=scores))

    def compare_splits(
        self, splits: Sequence[Split], lower_is_better: Sequence[str] = ()
    ) -> list[list[Comparison]]:
        """Return each split's comparisons. Verdicts are corrected over all splits together."""
        measures = self._columns.list_score_measures(lower_is_better)
        measures.append(build_cost_measure("dollars"))
        cases: list[tuple[int, Group, MeasureSample]] = []
        for measure in measures:
            values = self._columns.get_values(measure)
            rows = np.arange(len(values))
            for index, (passed, violated) in enumerate(splits):
                if passed and violated:
                    masks = np.isin(rows, passed), np.isin(rows, violated)
                    sample = build_sample(values, masks, None, is_boolean=measure.unit == "boolean")
                    case = MeasureSample(
                        Group(name="violated", sessions=len(violated)), measure, sample
                    )
                    cases.append((index, Group(name="passed", sessions=len(passed)), case))
        conclusions = draw_conclusions([case.sample.estimate for _, _, case in cases])
        comparisons: list[list[Comparison]] = [[] for _ in splits]
        for (index, base, case), conclusion in zip(cases, conclusions, strict=True):
            comparisons[index].append(build_comparison(base, case, conclusion, is_paired=False))
        return comparisons
