"""Exports the totals over all sessions as Prometheus metrics.

Label values are protocol and metric names. A plugin may derive those from session content, so
their cardinality is capped.
"""

import logging
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from threading import Lock

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from cognition_protocols.analysis.counter_deltas import (
    STATES,
    TOKEN_KINDS,
    VIOLATED_SESSIONS,
    Amounts,
    CounterDelta,
)
from cognition_protocols.evaluation import Scored
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared.evaluator import list_evaluator_metrics
from cognition_protocols.results.model import ProtocolResult
from cognition_protocols.results.rows import iter_counted_values

logger = logging.getLogger(__name__)

MAX_PROTOCOLS = 50
MAX_METRICS = 400
#: The label value for protocols beyond ``MAX_PROTOCOLS``. It is not a valid protocol name.
OTHER_PROTOCOL = "(other)"

#: For each counter: its help text, and the name and values of its label other than `protocol`.
_COUNTERS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "sessions": ("Analysed sessions. Each session is counted once.", "", ("",)),
    "sessions_priced": ("Sessions whose cost is known.", "", ("",)),
    "session_tokens": ("Total tokens of analysed sessions.", "kind", TOKEN_KINDS),
    "session_dollars": ("Total cost in USD of sessions whose cost is known.", "", ("",)),
    "protocol_sessions": ("Sessions in which a protocol reached this stage.", "state", STATES),
    "protocol_tokens": ("Tokens of the model calls attributed to a protocol.", "kind", TOKEN_KINDS),
    "protocol_dollars": (
        "Known cost in USD of the model calls attributed to a protocol.",
        "",
        ("",),
    ),
}
_TENTHS = tuple(tenth / 10 for tenth in range(11))
# No bound is negative, because such a histogram cannot have a sum, and so no mean.
_BUCKETS: dict[str, tuple[float, ...]] = {
    "boolean": (0, 1),
    "share": _TENTHS,
    "count": (0, 1, 2, 3, 4, 5, 7, 10, 20, 50, 100),
    "tokens": (0, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5, 3e5, 1e6, 1e7),
    "score": (*_TENTHS, 2, 5, 10, 100),
}


class _Histogram:
    """A histogram series with its own buckets. prometheus_client shares them across series."""

    def __init__(self, unit: str) -> None:
        self._bounds = (*_BUCKETS.get(unit, _BUCKETS["score"]), math.inf)
        self._counts = [0] * len(self._bounds)
        #: ``None`` after a negative value: Prometheus treats a decreasing sum as a restart.
        self.sum: float | None = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum = None if self.sum is None or value < 0 else self.sum + value

    @property
    def buckets(self) -> list[tuple[str, float]]:
        return list(zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True))


class TotalsExporter(Collector):
    def __init__(self) -> None:
        #: Its protocols are exported at 0: a series that first appears at 1 shows no increase.
        self.catalog: Catalog | None = None
        self.has_judge = False
        self._lock = Lock()
        self._amounts: Amounts = defaultdict(float)
        self._protocols: set[str] = set()
        self._histograms: dict[tuple[str, str], _Histogram] = {}
        self._has_warned = False

    def list_scores(self, run: ProtocolResult) -> list[Scored]:
        """Return the values that ``run`` adds to the histograms."""
        units = {metric.name: metric.unit for metric in run.metrics}
        values = iter_counted_values(run, self.catalog or Catalog(), has_judge=self.has_judge)
        return [Scored(name=name, unit=units[name], value=value) for name, value in values]

    def add(self, delta: CounterDelta) -> None:
        with self._lock:
            for (counter, protocol, kind), amount in delta.amounts.items():
                self._amounts[counter, protocol and self._register_protocol(protocol), kind] += (
                    amount
                )
            for protocol, score in delta.scores:
                if histogram := self._get_histogram(protocol, score.name, score.unit):
                    histogram.observe(score.value)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            self._register_catalog_series()
            families = [*map(self._build_counter_family, _COUNTERS), self._build_histogram_family()]
            families.append(self._build_violation_family())
        return iter(families)

    def _register_catalog_series(self) -> None:
        if self.catalog:
            for name in self.catalog.detectors.names():
                self._register_protocol(name)
                evaluator = self.catalog.evaluators.get(name)
                for metric in (evaluator and list_evaluator_metrics(evaluator)) or ():
                    self._get_histogram(name, metric.name, metric.unit)
            for name, definition in self.catalog.declared.items():
                for rule in definition.spec.rules:
                    self._amounts.setdefault((VIOLATED_SESSIONS, name, rule.name), 0)

    def _build_counter_family(self, name: str) -> Metric:
        help_text, label, kinds = _COUNTERS[name]
        by_protocol = name.startswith("protocol_")
        names = [item for item in ("protocol" if by_protocol else "", label) if item]
        family = CounterMetricFamily(f"cognition_protocols_{name}", help_text, labels=names)
        for protocol in sorted(self._protocols) if by_protocol else [""]:
            for kind in kinds:
                values = [item for item in (protocol, kind) if item]
                family.add_metric(values, self._amounts[name, protocol, kind])
        return family

    def _build_violation_family(self) -> Metric:
        family = CounterMetricFamily(
            f"cognition_protocols_{VIOLATED_SESSIONS}",
            "Sessions that violated a rule in any of their analyses.",
            labels=["protocol", "rule"],
        )
        # Iterating over the histograms applies their cap.
        for labels in self._histograms:
            if (amount := self._amounts.get((VIOLATED_SESSIONS, *labels))) is not None:
                family.add_metric(labels, amount)
        return family

    def _build_histogram_family(self) -> Metric:
        family = HistogramMetricFamily(
            "cognition_protocols_metric_value",
            "The first value of each metric in each session.",
            labels=["protocol", "metric"],
        )
        for labels, histogram in self._histograms.items():
            family.add_metric(labels, histogram.buckets, histogram.sum)
        return family

    def _register_protocol(self, protocol: str) -> str:
        if protocol not in self._protocols and len(self._protocols) >= MAX_PROTOCOLS:
            self._warn_about_cap()
            protocol = OTHER_PROTOCOL
        self._protocols.add(protocol)
        return protocol

    def _get_histogram(self, protocol: str, metric: str, unit: str) -> _Histogram | None:
        key = (protocol, metric[:128])
        if key not in self._histograms:
            if (
                len(self._histograms) >= MAX_METRICS
                or self._register_protocol(protocol) == OTHER_PROTOCOL
            ):
                self._warn_about_cap()
                return None
            self._histograms[key] = _Histogram(unit)
        return self._histograms[key]

    def _warn_about_cap(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            limits = f"{MAX_PROTOCOLS} protocols and {MAX_METRICS} metrics"
            logger.warning("exporting Prometheus series for only the first %s", limits)


EXPORTER = TotalsExporter()


def register_exporter(catalog: Catalog, *, has_judge: bool) -> None:
    """Add the totals to ``/metrics``. Call it in the processes that run analyses."""
    if EXPORTER.catalog is None:
        REGISTRY.register(EXPORTER)
    EXPORTER.catalog, EXPORTER.has_judge = catalog, has_judge
