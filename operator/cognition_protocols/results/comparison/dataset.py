"""The data of a comparison: grouping keys, measures, and their values in columns."""

import os
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np
from numpy.typing import NDArray

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.formatting import format_list
from cognition_protocols.evaluation.metrics import MetricDescription
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared.evaluator import ALL_RULES_METRIC
from cognition_protocols.results.comparison.model import SCORE_PREFIX
from cognition_protocols.results.model import Counts
from cognition_protocols.results.summary import SessionSummary, SkillSummary

PATH, SESSION_ID, _ACTIVATED = "path", "sessionId", "activated."
_RULE, _SKILL, _SKILL_VERSION = "rule", "skill", "skillVersion"
#: The code of a session that has no value.
MISSING_CODE = -1

_BOOLEAN_NAMES = {True: "true", False: "false"}
_RULE_STATUSES = {1.0: "passed", 0.0: "violated"}
_BOOLEAN_ALIASES = {"yes": "true", "1": "true", "no": "false", "0": "false"}
_DEFAULT_BASELINES = ("baseline", "control", "before", "old")


class GroupingKey:
    """A key, and each session's value.

    A key is a label, ``path``, ``sessionId``, ``activated.<protocol>``, ``rule.<name>``,
    ``skill.<name>`` or ``skillVersion.<name>``. A label takes precedence over the last three.
    """

    def __init__(self, name: str) -> None:
        self.name = name.strip()
        self.protocol = self.name[len(_ACTIVATED) :] if self.name.startswith(_ACTIVATED) else None
        kind, _, self._subject = self.name.partition(".")
        self._kind = kind if self._subject and kind in (_RULE, _SKILL, _SKILL_VERSION) else None
        #: The protocol whose rule this key names, once a session has a value for it.
        self._rule_protocol: str | None = None
        #: Maps each value to its integer code, in order of first occurrence.
        self.values: dict[str, int] = {}
        self._codes = array("i")

    def add(self, session: SessionSummary) -> None:
        if self._kind and self.name in session.labels:
            self._kind = self._rule_protocol = None
            self.values, self._codes = {}, array("i", [MISSING_CODE]) * len(self._codes)
        value = self._get_value(session)
        self._codes.append(
            self.values.setdefault(value, len(self.values)) if value else MISSING_CODE
        )

    def get_codes(self) -> NDArray[np.int32]:
        return np.array(self._codes)

    def list_names(self) -> list[str]:
        """Return the values: paths in input order, others in natural order (1.9 before 1.10)."""
        return (
            list(self.values)
            if self.name == PATH
            else sorted(self.values, key=_to_natural_sort_key)
        )

    def select_baseline(self, requested: str | None) -> str:
        names = self.list_names()
        if requested is None:
            defaults = (name for name in names if name.lower() in _DEFAULT_BASELINES)
            return names[0] if self.name == PATH else next(defaults, names[0])
        for name in names:
            if self._normalize_value(name) == self._normalize_value(requested):
                return name
        raise InputError(
            f"no session has {self.name}={requested}; the groups are {format_list(names)}"
        )

    def validate(self, labels: Collection[str], protocols: Sequence[str]) -> None:
        """Raise InputError if no session has a value for this key."""
        if self.protocol is not None:
            if self.protocol.lower() not in map(str.lower, protocols):
                raise InputError(
                    f"unknown protocol {self.protocol!r}; "
                    f"the known ones are {format_list(protocols)}"
                )
            if not self.values:
                raise InputError(f"no session shows whether it used {self.protocol}")
        if self._kind and not self.values:
            cause = {
                _RULE: "passed or violated the rule",
                _SKILL: "shows whether it used the skill",
                _SKILL_VERSION: "has the complete loaded text of the skill",
            }[self._kind]
            raise InputError(f"no session {cause} {self._subject!r}")
        if not self.values:
            keys = ", ".join([*sorted(labels)[:30], PATH, SESSION_ID])
            raise InputError(
                f"no session has the label {self.name!r}; use {keys} or {_ACTIVATED}PROTOCOL"
            )

    @property
    def missing_reason(self) -> str:
        return "unknown or not applicable" if self._kind == _RULE else "unknown"

    def is_restated_by(self, measure: Measure) -> bool:
        """Return whether the values of ``measure`` follow from the groups, and so say nothing."""
        if self._rule_protocol == measure.protocol:
            return measure.metric in (self._subject.rpartition("/")[2], ALL_RULES_METRIC, ACTIVATED)
        return self.protocol is not None and self.protocol.lower() == measure.protocol.lower()

    def _get_value(self, session: SessionSummary) -> str | None:
        if self.protocol is not None:
            used = session.protocol_use.get(self.protocol)
            return None if used is None else _BOOLEAN_NAMES[used]
        if self._kind == _RULE:
            return self._get_rule_status(session)
        if self._kind:
            unlisted = SkillSummary(False if session.use_seen else None, None)
            used, version = session.skills.get(self._subject, unlisted)
            if self._kind == _SKILL_VERSION:
                return version
            return None if used is None else _BOOLEAN_NAMES[used]
        if self.name == SESSION_ID:
            return session.session_id
        return session.path if self.name == PATH else session.labels.get(self.name)

    def _get_rule_status(self, session: SessionSummary) -> str | None:
        """Read the rule's metric. The subject is ``<rule>`` or ``<protocol>/<rule>``."""
        protocol, _, rule = self._subject.rpartition("/")
        status = None
        for run in session.runs:
            if protocol in ("", run.protocol) and run.values.get(rule) in _RULE_STATUSES:
                if self._rule_protocol not in (None, run.protocol):
                    raise InputError(
                        f"the protocols {self._rule_protocol} and {run.protocol} both have the "
                        f"rule {rule}; name one, as in {_RULE}.{run.protocol}/{rule}"
                    )
                self._rule_protocol, status = run.protocol, _RULE_STATUSES[run.values[rule]]
        return status

    def _normalize_value(self, value: str) -> str:
        if self.protocol is not None or self._kind == _SKILL:
            return _BOOLEAN_ALIASES.get(value.lower(), value.lower())
        return os.path.realpath(os.path.expanduser(value)) if self.name == PATH else value  # noqa: PTH111


def _to_natural_sort_key(name: str) -> list[tuple[int, str]]:
    # Numbers are ordered by their length and then their digits, which works for any length.
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) if position % 2 else 0, part) for position, part in enumerate(parts)]


ACTIVATED = "activated"


def _sum_tokens(counts: Counts) -> int | None:
    # An incomplete sum would make missing telemetry look like a saving.
    if counts.input_tokens is None or counts.output_tokens is None or counts.uncounted_calls:
        return None
    return counts.input_tokens + counts.output_tokens


COSTS: dict[str, Callable[[Counts], float | None]] = {
    "tokens": _sum_tokens,
    "dollars": lambda counts: counts.dollars,
    "seconds": lambda counts: counts.seconds,
    # Every agent calls a model, so 0 means "not recorded".
    "llmCalls": lambda counts: counts.llm_calls or None,
    "toolCalls": lambda counts: counts.tool_calls,
}


@dataclass(frozen=True)
class Measure:
    #: Empty for a cost or a score.
    protocol: str
    metric: str
    #: ``None`` for a metric that this process has no definition of.
    description: MetricDescription | None

    @property
    def name(self) -> str:
        return f"{self.protocol}/{self.metric}" if self.protocol else self.metric

    @property
    def unit(self) -> str:
        if self.metric in ("dollars", "seconds") and not self.protocol:
            return self.metric
        return self.description.unit if self.description else ""

    @property
    def if_unfinished(self) -> float | None:
        return self.description.if_unfinished if self.description else None

    def matches_name(self, name: str) -> bool:
        """Return whether ``name`` is the full, metric or protocol name, ignoring case."""
        names = [self.name, self.metric, self.protocol or self.name]
        if self.metric == ACTIVATED:
            names.append(f"{ACTIVATED}.{self.protocol}")
        return name.strip().lower() in map(str.lower, names)


def list_measures(
    catalog: Catalog, protocols: Iterable[str], metrics: Iterable[tuple[str, str]]
) -> list[Measure]:
    """Return the measures of ``catalog``, ``protocols`` and ``metrics``, in report order."""
    catalog_metrics = {
        name: entry or [] for name, entry in catalog.list_metrics_by_protocol().items()
    }
    recorded_metrics = sorted(metrics)
    measures = list(map(build_cost_measure, COSTS))
    for protocol in sorted({*catalog.detectors.names(), *protocols}):
        described: dict[str, MetricDescription | None] = {ACTIVATED: _ACTIVATION}
        described |= {entry.name: entry for entry in catalog_metrics.get(protocol, ())}
        stored = [name for owner, name in recorded_metrics if owner == protocol]
        descriptions = catalog.describe_metrics(protocol, stored)
        described |= {name: descriptions[name] for name in stored}
        measures += [Measure(protocol, name, entry) for name, entry in described.items()]
    return measures


def validate_measure_names(names: Sequence[str], measures: Sequence[Measure]) -> None:
    for name in names:
        if not any(measure.matches_name(name) for measure in measures):
            known = {text.lower(): text for m in measures for text in (m.name, m.metric)}
            nearest = get_close_matches(name.lower(), known, n=1)
            hint = (
                f"did you mean {known[nearest[0]]!r}?"
                if nearest
                else f"name a metric, a protocol, or one of {', '.join(COSTS)} and {ACTIVATED}"
            )
            raise InputError(f"unknown measure {name!r}; {hint}")


def build_cost_measure(name: str) -> Measure:
    description = MetricDescription(
        name=name,
        formula="Of the whole session.",
        unit="tokens" if name == "tokens" else "count",
        range="0 or more",
        better="lower",
    )
    return Measure("", name, description)


_ACTIVATION = MetricDescription(
    name=ACTIVATED, formula="1 if an agent used the protocol.", unit="boolean", range="0 or 1"
)


_UNKNOWN = float("nan")
# The cube of a larger value would overflow.
_MAX_VALUE = 1e100


class _Column:
    def __init__(self) -> None:
        self.rows, self.values = array("I"), array("d")

    def add(self, row: int, value: float | None) -> None:
        self.rows.append(row)
        self.values.append(_UNKNOWN if value is None else value)


class MeasureColumns:
    """Stores one row per session, at 12 bytes per value. A missing value is NaN."""

    def __init__(self) -> None:
        self._costs = {name: _Column() for name in COSTS}
        self._scores: dict[str, _Column] = defaultdict(_Column)
        self._default_activation = array("d")
        self._activated: dict[str, _Column] = defaultdict(_Column)
        self._metrics: dict[str, dict[str, _Column]] = defaultdict(lambda: defaultdict(_Column))
        self._finished: dict[str, _Column] = defaultdict(_Column)

    def add(self, session: SessionSummary) -> None:
        row = len(self._default_activation)
        use = session.protocol_use
        self._default_activation.append(_UNKNOWN if use.default is None else use.default)
        for name, read in COSTS.items():
            self._costs[name].add(row, read(session.counts))
        for name, score in session.scores.items():
            self._scores[SCORE_PREFIX + name].add(row, score)
        for name, activated in use.by_protocol.items():
            self._activated[name].add(row, activated)
        for run in session.runs:
            columns = self._metrics[run.protocol]
            for name, value in run.values.items():
                # ``add`` is inlined, because a large graph has millions of values.
                column = columns[name]
                column.rows.append(row)
                column.values.append(value)
            self._finished[run.protocol].add(row, run.finished)

    @property
    def protocols(self) -> list[str]:
        return list(self._activated)

    @property
    def metrics(self) -> list[tuple[str, str]]:
        return [(protocol, name) for protocol, columns in self._metrics.items() for name in columns]

    def list_score_measures(self, lower_is_better: Collection[str] = ()) -> list[Measure]:
        """Return a measure for each score. One whose values are all 0 or 1 is a rate."""
        inverted = {SCORE_PREFIX + name.removeprefix(SCORE_PREFIX) for name in lower_is_better}
        if unknown := sorted(inverted - self._scores.keys()):
            raise InputError(f"--lower-is-better: no session has {format_list(unknown)}")
        measures = []
        for name, column in sorted(self._scores.items()):
            is_boolean = set(column.values) <= {0, 1}
            description = MetricDescription(
                name=name,
                formula="Given by the user.",
                unit="boolean" if is_boolean else "score",
                range="0 or 1" if is_boolean else "any number",
                better="lower" if name in inverted else "higher",
            )
            measures.append(Measure("", name, description))
        return measures

    def has_values(self, measure: Measure) -> bool:
        """Return whether any session has a recorded value for ``measure``."""
        column = self._get_column(measure)
        return column is not None and not np.isnan(column.values).all()

    def get_values(self, measure: Measure) -> NDArray[np.float64]:
        if measure.metric == ACTIVATED:
            return self.get_activated(measure.protocol)
        values = _fill_values(
            np.full(len(self._default_activation), _UNKNOWN), self._get_column(measure)
        )
        return np.where(abs(values) < _MAX_VALUE, values, _UNKNOWN)

    def get_activated(self, protocol: str) -> NDArray[np.float64]:
        return _fill_values(np.array(self._default_activation), self._activated.get(protocol))

    def get_finished(self, protocol: str) -> NDArray[np.float64]:
        return _fill_values(
            np.full(len(self._default_activation), _UNKNOWN), self._finished.get(protocol)
        )

    def _get_column(self, measure: Measure) -> _Column | None:
        if not measure.protocol:
            return self._costs.get(measure.metric) or self._scores[measure.metric]
        if measure.metric == ACTIVATED:
            return self._activated.get(measure.protocol)
        return self._metrics.get(measure.protocol, {}).get(measure.metric)


def _fill_values(values: NDArray[np.float64], column: _Column | None) -> NDArray[np.float64]:
    if column:
        values[np.asarray(column.rows)] = column.values
    return values
