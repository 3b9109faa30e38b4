"""Totals over a stream of sessions, in constant memory.

``aggregates`` computes the same from stored rows, which the live page needs for its filters.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass

from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.rows import Legend, Row, RunRow, build_row


@dataclass
class RunningStatistics:
    count: int = 0
    total: float = 0.0
    minimum: float = math.inf
    maximum: float = -math.inf

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add(self, value: float | None, count: int = 1) -> None:
        """Add ``value`` ``count`` times, unless it is unknown."""
        if value is not None and count:
            self.count, self.total = self.count + count, self.total + value * count
            self.minimum, self.maximum = min(self.minimum, value), max(self.maximum, value)


class ProtocolTotals:
    def __init__(self) -> None:
        self.enabled_count = 0
        self.outcome_counts: Counter[str] = Counter()
        self.finished_counts: Counter[bool | None] = Counter()
        self.dollars = RunningStatistics()
        self.agents: set[str] = set()
        #: The agents that used the protocol, or may have, in any session.
        self.active_agents: set[str] = set()
        self.tokens_by_outcome: dict[str, RunningStatistics] = defaultdict(RunningStatistics)
        #: The tokens of those of its sessions that are also in ``RunningTotals.observed_tokens``.
        self.observed_tokens = RunningStatistics()
        self._metrics: dict[str, RunningStatistics] = defaultdict(RunningStatistics)
        #: The number of runs with a value, by metric and by whether the run finished.
        self._value_counts: Counter[tuple[str, bool | None]] = Counter()

    def add(self, run: RunRow, row: Row) -> None:
        self.enabled_count += run["enabled"]
        self.outcome_counts[run["outcome"]] += 1
        self.finished_counts[run["finished"]] += 1
        self.dollars.add(run["dollars"])
        self.active_agents.update(run["agentsActivated"], run["agentsUncertain"])
        self.agents.update(run["agentsEnabled"])
        self.tokens_by_outcome[run["outcome"]].add(row["tokens"])
        self.observed_tokens.add(None if row["activationUnknown"] else row["tokens"])
        for name, value in run["values"].items():
            self._metrics[name].add(value)
            self._value_counts[name, run["finished"]] += 1

    def summarize_metric(self, name: str, if_unfinished: float | None) -> RunningStatistics:
        """Unfinished runs without a value count as ``if_unfinished``; see ``fill_unfinished``."""
        statistics = RunningStatistics(**vars(self._metrics[name]))
        if self._value_counts[name, True] or not self.finished_counts[True]:
            missing_count = self.finished_counts[False] - self._value_counts[name, False]
            statistics.add(if_unfinished, missing_count)
        return statistics


class RunningTotals:
    def __init__(self, catalog: Catalog) -> None:
        self.session_count = 0
        self.dollars = RunningStatistics()
        #: The tokens of the sessions that are known to use no protocol but those of their runs.
        self.observed_tokens = RunningStatistics()
        self.protocols: dict[str, ProtocolTotals] = defaultdict(ProtocolTotals)
        #: By protocol, the sessions that are left out as stale, and their ``observed_tokens``.
        self.stale_counts: Counter[str] = Counter()
        self._stale_tokens: dict[str, RunningStatistics] = defaultdict(RunningStatistics)
        self._catalog, self.legend = catalog, Legend(catalog)

    def add(self, result: SessionResult) -> None:
        row = build_row(result, self._catalog)
        self.legend.add(result)
        self.session_count += 1
        self.dollars.add(row["dollars"])
        observed_tokens = None if row["activationUnknown"] else row["tokens"]
        self.observed_tokens.add(observed_tokens)
        for name in result.stale_protocols:
            self.stale_counts[name] += 1
            self._stale_tokens[name].add(observed_tokens)
        for run in row["runs"]:
            self.protocols[run["name"]].add(run, row)

    def compare_mean_tokens(
        self, protocol: str, activated: Container[str], uncertain: Container[str]
    ) -> tuple[float, float] | None:
        """Return the mean tokens of sessions with and without a use, if there are both kinds.

        ``activated`` and ``uncertain`` are the outcomes of those stages.
        """
        totals, used = self.protocols[protocol], RunningStatistics()
        stale = self._stale_tokens[protocol]
        unused = RunningStatistics(
            self.observed_tokens.count - totals.observed_tokens.count - stale.count,
            self.observed_tokens.total - totals.observed_tokens.total - stale.total,
        )
        for outcome, tokens in totals.tokens_by_outcome.items():
            if outcome in activated or outcome not in uncertain:
                group = used if outcome in activated else unused
                group.count, group.total = group.count + tokens.count, group.total + tokens.total
        return (used.mean, unused.mean) if used.count and unused.count else None
