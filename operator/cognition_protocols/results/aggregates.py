"""The overview's totals, overall and over time. ``report/page/totals.js`` must return the same.

``report/page/totals.js`` computes the same for an exported file, which has no Python.

Each measure is reduced to sums and counts of known values. The page derives the rest from those.
"""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cognition_protocols.results.comparison.model import SCORE_PREFIX
from cognition_protocols.results.filters import Selection
from cognition_protocols.results.name_columns import RowIndices
from cognition_protocols.results.row_names import format_prefix
from cognition_protocols.results.row_templates import RowTemplate
from cognition_protocols.results.rows import AGENT_USE_KINDS
from cognition_protocols.results.table import SessionTable, Values


@dataclass
class AgentUse:
    """Session counts of one agent. ``enabled`` includes ``activated``."""

    name: str
    #: The sessions that are in any of the other counts.
    sessions: int
    enabled: int
    activated: int
    uncertain: int


class ProtocolAggregates:
    """The totals of one protocol over the rows of ``table`` at ``sessions``."""

    def __init__(self, table: SessionTable, protocol: str, sessions: RowIndices) -> None:
        self.name, self.legend = protocol, table.legend.describe_protocol(protocol)
        self._table, self._sessions = table, sessions
        #: Each distinct run, with its number of sessions.
        self._runs = [
            (template.runs[protocol], count)
            for template, count in table.count_templates(sessions)
            if protocol in template.runs
        ]
        self.run_count = sum(count for _, count in self._runs)
        self._outcomes = {stage["key"]: set(stage["counts"]) for stage in self.legend["stages"]}
        self._metrics = {metric["name"]: metric for metric in self.legend["metrics"]}

    def count_values(self, column: Literal["outcome", "enabled", "finished"]) -> Counter[Any]:
        """Count the runs by their value of the ``RunRow`` key ``column``."""
        counts: Counter[Any] = Counter()
        for run, count in self._runs:
            counts[run[column]] += count
        return counts

    def count_stages(self) -> dict[str, int]:
        counts = self.count_values("outcome")
        stages = {stage: sum(counts[key] for key in keys) for stage, keys in self._outcomes.items()}
        return stages | {"enabled": self.count_values("enabled")[True]}

    def count_metric_failures(self) -> Counter[str]:
        failures: Counter[str] = Counter()
        for run, count in self._runs:
            failures.update(dict.fromkeys(run["failed"], count))
        return failures

    def count_agent_use(self, limit: int) -> tuple[list[AgentUse], int]:
        """Return ``limit`` agents in ascending order of activation rate, and the number of all."""
        columns, indices = self._table.name_columns, self._sessions
        prefixes = [format_prefix(kind, self.name) for kind in AGENT_USE_KINDS]
        enabled, activated, uncertain = (columns.count_names(item, indices) for item in prefixes)
        sessions = enabled + uncertain
        sessions -= columns.count_common_names(prefixes[2], prefixes[0], indices)
        codes = np.flatnonzero(sessions)
        rates = (activated + uncertain)[codes] / sessions[codes]
        # There may be an agent for each session, so only tied ones are compared by name.
        order = np.lexsort((-sessions[codes], rates))
        codes, rates = codes[order], rates[order]
        starts = np.flatnonzero((np.diff(rates) != 0) | (np.diff(sessions[codes]) != 0)) + 1
        first_codes: list[int] = []
        for tied in np.split(codes, starts[:limit]):
            remaining_count = limit - len(first_codes)
            first_codes += heapq.nsmallest(
                remaining_count, tied.tolist(), columns.names.__getitem__
            )
        counts = np.column_stack((sessions, enabled, activated, uncertain))
        agents = [AgentUse(columns.names[code], *counts[code].tolist()) for code in first_codes]
        return agents, len(codes)

    def split_tokens(self) -> tuple[Values, Values]:
        """Return the known token counts of the sessions with, and without, a use of the protocol.

        A session whose use is unknown is in neither.
        """

        def get_use(template: RowTemplate) -> bool | None:
            if not (run := template.runs.get(self.name)):
                row = template.row
                return (
                    None
                    if row["activationUnknown"] or self.name in row["staleProtocols"]
                    else False
                )
            if run["outcome"] in self._outcomes["uncertain"]:
                return None
            return run["outcome"] in self._outcomes["activated"]

        used = self._table.map_templates(self._sessions, get_use, float)
        tokens = self._table.get_numbers("tokens")[self._sessions]
        return drop_unknown(tokens[used == 1]), drop_unknown(tokens[used == 0])

    def get_unit(self, metric: str) -> str:
        return str(self._metrics[metric]["unit"])

    def get_metric(self, metric: str) -> tuple[Values, Values]:
        """Return the known values of ``metric``, and the start times of their sessions."""
        values = self._table.get_numbers((self.name, metric))[self._sessions]
        if (if_unfinished := self._metrics[metric]["ifUnfinished"]) is not None:
            values = fill_unfinished(values, self._finished, np.True_, if_unfinished)
        is_known = ~np.isnan(values)
        return values[is_known], self._table.get_numbers("time")[self._sessions[is_known]]

    @cached_property
    def _finished(self) -> Values:
        """For each session, 1 or 0 by whether its run finished, or NaN."""

        def get_finished(template: RowTemplate) -> bool | None:
            return template.runs[self.name]["finished"] if self.name in template.runs else None

        return self._table.map_templates(self._sessions, get_finished, float)


def fill_unfinished(
    values: Values, finished: NDArray[Any], group: NDArray[np.bool_] | np.bool_, fill_value: float
) -> Values:
    """Give ``fill_value`` to the unfinished runs of ``group`` that have no value.

    Fill nothing if no finished run has a value, as for a judged metric when there was no judge.
    """
    is_finished, is_missing = group & (finished == 1), np.isnan(values)
    if is_finished.any() and is_missing[is_finished].all():
        return values
    return np.where(group & (finished == 0) & is_missing, fill_value, values)


def drop_unknown(values: Values) -> Values:
    return values[~np.isnan(values)]


HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
_DEFAULT_PERIOD_MS = 7 * DAY_MS
_MAX_BUCKETS = 90
_MAX_SCORES = _MAX_FACET_VALUES = 5
_COUNTED_FACETS = ("cost", "notes", "rules", "skill", "violated")


def summarize_sessions(
    table: SessionTable, indices: RowIndices, selection: Selection, now: float
) -> dict[str, Any]:
    """``indices`` match every filter but the time range of ``selection``. ``now`` is in ms."""
    since, until = (
        time.timestamp() * 1000 if time else None for time in (selection.since, selection.until)
    )
    times = table.get_numbers("time")[indices]
    is_selected = np.ones(len(indices), bool)
    if selection.has_time_range:
        is_selected = selection.matches_time(times / 1000)
    is_dated = is_selected & ~np.isnan(times)
    period = trend = None
    buckets, bucket_count = np.zeros(0, np.intp), 0
    is_current = is_previous = np.zeros(len(indices), bool)
    if is_dated.any():
        first_time, last_time = float(times[is_dated].min()), float(times[is_dated].max())
        limit = now if until is None else min(until, now)
        if period := _choose_period(since, limit, last_time):
            start, end, offset = period["start"], period["end"], period["offset"]
            is_current = (times >= start) & (times < end)
            is_previous = (times >= start - offset) & (times < end - offset)
            oldest_time = float(np.nanmin(table.get_numbers("time")))
            period["hasHistory"] = oldest_time < start - offset + DAY_MS
        trend, bucket_count = _choose_buckets(
            first_time if since is None else since,
            last_time if since is None else max(last_time, limit - 1),
        )
        buckets = ((times[is_dated] - trend["start"]) // trend["width"]).astype(np.intp)

    def summarize_measure(name: str) -> dict[str, Any]:
        values = np.ones(len(indices)) if name == "sessions" else table.get_numbers(name)[indices]
        is_known = ~np.isnan(dated_values := values[is_dated])
        sums = np.bincount(buckets[is_known], dated_values[is_known], bucket_count)
        counts = np.bincount(buckets[is_known], minlength=bucket_count)
        return {
            "name": name,
            "total": _sum_known(values[is_selected]),
            "current": _sum_known(values[is_current]),
            "previous": _sum_known(values[is_previous]),
            "buckets": list(zip(sums.tolist(), counts.tolist(), strict=True)),
        }

    facets = table.count_facets(indices[is_selected], (*_COUNTED_FACETS, "score", "passed"))
    scores = [SCORE_PREFIX + name for name, _ in _rank_values(facets, "score", _MAX_SCORES)]
    rankings = {name: _rank_values(facets, name, _MAX_FACET_VALUES) for name in _COUNTED_FACETS}
    # The sessions that passed each of the most violated rules, for its rate.
    rankings["passed"] = [(key, facets[f"passed={key}"]) for key, _ in rankings["violated"]]
    return {
        "period": period,
        "trend": trend,
        "measures": list(map(summarize_measure, ("sessions", "dollars", "rulesPassed", *scores))),
        "facets": rankings,
    }


def _choose_period(since: float | None, limit: float, last_time: float) -> dict[str, Any] | None:
    """Return the period to compare with the one that is ``offset`` earlier.

    Without ``since``, it is the last week that has sessions. It ends by ``limit``, so that part of
    a day is compared with the same part of an earlier day.
    """
    if since is None:
        day_end = (last_time // DAY_MS + 1) * DAY_MS
        start, end = day_end - _DEFAULT_PERIOD_MS, min(day_end, limit)
    else:
        start, end = since, limit
    if start >= end:
        return None
    return {"start": start, "end": end, "offset": math.ceil((end - start) / DAY_MS) * DAY_MS}


def _choose_buckets(first_time: float, last_time: float) -> tuple[dict[str, float], int]:
    """Return the start and width of buckets that cover both times, and their number."""
    unit = HOUR_MS if last_time - first_time < 2 * DAY_MS else DAY_MS
    start = first_time // unit * unit
    width = unit * math.ceil(((last_time - start) // unit + 1) / _MAX_BUCKETS)
    return {"start": start, "width": width}, int((last_time - start) // width) + 1


def _sum_known(values: Values) -> tuple[float, int]:
    return float(np.nansum(values)), int(np.count_nonzero(~np.isnan(values)))


def _rank_values(facets: Counter[str], name: str, limit: int) -> list[tuple[str, int]]:
    """Return the most frequent values of the facet ``name``, with their counts."""
    prefix = f"{name}="
    matches = [(key[len(prefix) :], n) for key, n in facets.items() if key.startswith(prefix)]
    return sorted(matches, key=lambda match: (-match[1], match[0]))[:limit]
