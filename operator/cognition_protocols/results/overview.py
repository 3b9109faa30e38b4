"""Computes the live page's overview. ``report/page/totals.js`` must return the same values."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from cognition_protocols.base.errors import InputError
from cognition_protocols.results.aggregates import (
    DAY_MS,
    HOUR_MS,
    ProtocolAggregates,
    summarize_sessions,
)
from cognition_protocols.results.comparison.model import SCORE_PREFIX
from cognition_protocols.results.filters import Selection
from cognition_protocols.results.name_columns import RowIndices
from cognition_protocols.results.outcomes import get_stages
from cognition_protocols.results.row_names import AGENT_PREFIX
from cognition_protocols.results.rows import AGENT_USE_KINDS, RunRow
from cognition_protocols.results.table import NUMBER_COLUMNS, SessionTable, Values

PAGE_SIZE = 25
_MAX_AGENTS = _MAX_LABEL_VALUES = 50
_BIN_COUNT = 16
#: The URL parameters that select rows by their ``facets``. All given values must match.
_FACET_PARAMETERS = (
    *AGENT_USE_KINDS,
    *("skill", "skill-listed", "skill-refused"),
    *("rules", "violated", "violation", "passed", "unknown", "unknown-reason"),
    *("score", "cost", "notes"),
)

type Json = dict[str, Any]


class ViewFilters(BaseModel):
    """The URL parameters that all views share. Users edit URLs, so unknown ones are ignored."""

    model_config = ConfigDict(frozen=True)

    where: tuple[str, ...] = ()
    agent: tuple[str, ...] = ()
    #: Dates in UTC, both inclusive.
    first_day: str = Field("", alias="from")
    last_day: str = Field("", alias="to")

    def to_selection(self) -> Selection:
        labels = defaultdict(list)
        for label in self.where:
            key, _, value = label.partition("=")
            labels[key].append(value)
        since, until = _parse_day("from", self.first_day), _parse_day("to", self.last_day)
        if since and until and since > until:
            raise InputError("the From date must not be after the To date")
        # The year 9999 has no day after its last.
        until = until + timedelta(days=1) if until and until.year < datetime.max.year else None
        agents = list(filter(None, self.agent))
        return Selection(agents=agents, since=since, until=until, where=dict(labels))


class OverviewQuery(ViewFilters):
    search_text: str = Field("", alias="q")
    protocol: str = ""
    #: The key of a funnel stage.
    outcome: str = ""
    #: Each ``NAME=VALUE`` of the parameters in ``_FACET_PARAMETERS``.
    facets: frozenset[str] = frozenset()
    #: ``PROTOCOL/RULE``. It selects the rows that have no status of that rule among their facets.
    not_applicable_rule: str = Field("", alias="not-applicable")
    #: A column, such as ``tokens`` or ``PROTOCOL/METRIC``, with "-" in front for descending.
    sort: str = ""
    page: str = ""
    #: Metrics to aggregate, in addition to each protocol's headline metrics.
    chart: tuple[str, ...] = ()

    @classmethod
    def from_parameters(cls, parameters: Sequence[tuple[str, str]]) -> Self:
        """Parse the names and values of a query string."""
        lists = {
            field: [value for name, value in parameters if name == field]
            for field in ("where", "agent", "chart")
        }
        facets = [
            f"{name}={value}" for name, value in parameters if value and name in _FACET_PARAMETERS
        ]
        return cls.model_validate({**dict(reversed(parameters)), **lists, "facets": facets})

    @property
    def page_number(self) -> int:
        digits = re.match(r"[0-9]{1,18}", self.page)
        return int(digits[0]) if digits else 1


def _parse_day(parameter: str, text: str) -> datetime | None:
    if not text:
        return None
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
        with suppress(ValueError):
            return datetime.fromisoformat(text).replace(tzinfo=UTC)
    raise InputError(f"{parameter} must be a date such as 2026-11-30")


def list_sorted_matches(table: SessionTable, query: OverviewQuery) -> RowIndices:
    return _sort_rows(table, _find_matches(table, query), query.sort or "-time")


def get_page(table: SessionTable, query: OverviewQuery) -> Json:
    matches = list_sorted_matches(table, query)
    page = max(1, min(query.page_number, math.ceil(len(matches) / PAGE_SIZE)))
    indices = matches[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
    return {"page": page, "rows": [table.get_row(index) for index in indices.tolist()]}


def compute_totals(table: SessionTable, query: OverviewQuery, now: float = math.inf) -> Json:
    """Return the totals for ``query``, which do not depend on its ``sort`` or ``page``.

    ``now``, in milliseconds since the Unix epoch, ends a period that has no last day.
    """
    selection, names = query.to_selection(), table.list_protocols()
    of_any_time = _find_matches(table, query.model_copy(update={"first_day": "", "last_day": ""}))
    matches = table.select(replace(selection, where={}), of_any_time)
    # A line of a funnel replaces the chosen outcome, so its count must not depend on that.
    of_any_outcome = matches
    if query.outcome:
        of_any_outcome = _find_matches(table, query.model_copy(update={"outcome": ""}))
    protocols, funnels = [], []
    for name in (name for name in names if query.protocol in ("", name)):
        aggregates = ProtocolAggregates(table, name, matches)
        if aggregates.run_count:
            protocols.append(_summarize_protocol(aggregates, query.chart))
        if query.outcome:
            aggregates = ProtocolAggregates(table, name, of_any_outcome)
        if aggregates.run_count:
            stages = list(aggregates.count_stages().values())
            funnels.append({"name": name, "count": aggregates.run_count, "stages": stages})
    return {
        "total": len(table.index_by_key),
        "matched": len(matches),
        "now": now,
        "stale": _count_stale_sessions(table, matches),
        "legend": [table.legend.describe_protocol(name) for name in names],
        "labels": list_labels(table),
        "summary": summarize_sessions(table, of_any_time, selection, now),
        "funnels": funnels,
        "protocols": protocols,
    }


def _count_stale_sessions(table: SessionTable, indices: RowIndices) -> dict[str, int]:
    """Return, by protocol, how many of the rows at ``indices`` its totals leave out."""
    counts: Counter[str] = Counter()
    for template, row_count in table.count_templates(indices):
        counts.update(dict.fromkeys(template.row["staleProtocols"], row_count))
    return counts


def list_labels(table: SessionTable) -> list[Json]:
    labels_by_key = defaultdict(list)
    for label in table.label_counts:
        labels_by_key[label.partition("=")[0]].append(label)
    return [
        {
            "key": key,
            "count": len(labels),
            "values": sorted(labels) if len(labels) <= _MAX_LABEL_VALUES else [],
        }
        for key, labels in sorted(labels_by_key.items())
    ]


def _find_matches(table: SessionTable, query: OverviewQuery) -> RowIndices:
    selection, rule = query.to_selection(), query.not_applicable_rule

    def is_matching_run(run: RunRow) -> bool:
        if query.protocol not in ("", run["name"]):
            return False
        if query.outcome in ("", "enabled"):
            return not query.outcome or run["enabled"]
        stage = get_stages(table.catalog.get_profile(run["name"])).get(query.outcome)
        return stage is not None and run["outcome"] in stage.outcomes

    indices = table.indices
    if query.protocol or query.outcome:
        indices = table.filter_templates(
            indices, lambda template: any(map(is_matching_run, template.row["runs"]))
        )
    for facet in query.facets:
        indices = indices[table.match_facets(indices, [facet])]
    if rule:
        statuses = (f"{status}={rule}" for status in ("violated", "passed", "unknown"))
        indices = indices[~table.match_facets(indices, statuses)]
    if selection.agents:
        agents = (AGENT_PREFIX + name for name in selection.agents)
        indices = indices[table.match_facets(indices, agents)]
    indices = table.select(selection, indices)
    if search_text := query.search_text.strip().lower():
        indices = table.filter_by("text", indices, lambda text: search_text in text)
    return indices


def _sort_rows(table: SessionTable, indices: RowIndices, sort: str) -> RowIndices:
    """Sort ``indices``, with unknown values last in both directions and ties by session id."""
    column, indices = sort.removeprefix("-"), table.sort_by_id(indices)
    if column == "id":
        return indices if column == sort else indices[::-1]
    if column in NUMBER_COLUMNS or column.startswith(SCORE_PREFIX):
        values = table.get_numbers(column)
    else:
        names = (name for name in table.list_protocols() if column.startswith(f"{name}/"))
        protocol = max(names, default="")
        values = table.get_numbers((protocol, column.removeprefix(f"{protocol}/")))
    return indices[np.argsort(values[indices] * (1 if column == sort else -1), kind="stable")]


def _summarize_protocol(totals: ProtocolAggregates, charts: Collection[str]) -> Json:
    names = (metric["name"] for metric in totals.legend["metrics"])
    requested = [name for name in names if f"{totals.name}/{name}" in charts]
    agents, agent_count = totals.count_agent_use(_MAX_AGENTS)
    failures = totals.count_metric_failures()
    tokens_with, tokens_without = map(_compute_quartiles, totals.split_tokens())
    return {
        "name": totals.name,
        "agents": [vars(agent) for agent in agents],
        "agentCount": agent_count,
        "tokens": {"with": tokens_with, "without": tokens_without},
        "metrics": [
            {"name": name, "unit": totals.get_unit(name), "failed": failures[name]}
            | _summarize_metric(*totals.get_metric(name), totals.get_unit(name))
            for name in dict.fromkeys([*totals.legend["headlines"], *requested])
        ],
    }


def _compute_quartiles(values: Values) -> list[float] | None:
    return np.quantile(values, [0, 0.25, 0.5, 0.75, 1]).tolist() if len(values) else None


def _summarize_metric(values: Values, times: Values, unit: str) -> Json:
    if not len(values):
        return {"count": 0}
    has_time = ~np.isnan(times)
    return {
        "count": len(values),
        "mean": float(values.mean()),
        "median": float(np.median(values)),
        "histogram": _compute_histogram(values, unit),
        "trend": _compute_trend(values[has_time], times[has_time]),
    }


def _compute_histogram(values: Values, unit: str) -> Json:
    low, high = float(values.min()), float(values.max())
    start, size, count = low, high / _BIN_COUNT - low / _BIN_COUNT, _BIN_COUNT
    if unit == "share" and low >= 0 and high <= 1:
        start, size, count = -0.025, 0.05, 21
    elif not size or (high - low <= 12 and not (values % 1).any()):
        start, size, count = low - 0.5, 1, int(high - low) + 1
    bins = np.minimum(np.floor((values - start) / size), count - 1).astype(np.intp)
    return {"start": start, "size": size, "counts": np.bincount(bins, minlength=count).tolist()}


def _compute_trend(values: Values, times: Values) -> Json:
    span = np.ptp(times) if len(times) else 0
    width = 7 * DAY_MS if span > 90 * DAY_MS else DAY_MS if span > 2 * DAY_MS else HOUR_MS
    buckets = np.floor(times / width).astype(np.intp)
    first_bucket = buckets.min() if len(buckets) else 0
    counts = np.bincount(buckets - first_bucket)
    used = np.flatnonzero(counts)
    means = np.bincount(buckets - first_bucket, values)[used] / counts[used]
    starts = (used + first_bucket) * float(width)
    return {"width": width, "times": starts.tolist(), "means": means.tolist()}
