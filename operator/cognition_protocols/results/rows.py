"""One row per session: the input of all totals, and the JSON that the page's overview reads."""

from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from cognition_protocols.evaluation import Failed, Scored
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import list_label_pairs
from cognition_protocols.results.model import ProtocolResult, SessionResult
from cognition_protocols.results.outcomes import classify_outcome, format_outcomes, get_stages
from cognition_protocols.results.row_facts import RowNumbers, combine_rule_statuses, get_row_numbers
from cognition_protocols.results.row_names import (
    AGENT_PREFIX,
    NOT_CHECKED_REASON,
    RowNames,
    format_prefix,
    format_reason_key,
    get_prefix_protocol,
    group_detected_names,
    group_rule_names,
)
from cognition_protocols.results.rules import list_unchecked_rules

_DEFAULT_HEADLINE_COUNT = 3
AGENT_USE_KINDS = ("agent-enabled", "agent-activated", "agent-uncertain")


class RunRow(TypedDict):
    """One protocol in one session."""

    name: str
    #: The key of a funnel stage, and that stage's tone.
    outcome: str
    tone: str
    enabled: bool
    finished: bool | None
    dollars: float | None
    #: Includes ``agentsActivated``, which has no name in common with ``agentsUncertain``.
    agentsEnabled: list[str]
    agentsActivated: list[str]
    agentsUncertain: list[str]
    values: dict[str, float]
    failed: list[str]


class Row(RowNumbers):
    id: str
    scores: dict[str, float]
    #: 1 if a rule applies and all that do passed, and 0 if one was violated.
    rulesPassed: int | None
    #: Each ``NAME=VALUE`` for which the page's URL parameter ``NAME`` selects the session.
    facets: list[str]
    stale: bool
    agents: list[str]
    labels: list[str]
    verdicts: list[str]
    hasWarnings: bool
    hasFailures: bool
    #: Whether the session may have used a protocol that is not among ``runs``.
    activationUnknown: bool
    #: The protocols that are left out of ``runs``, and of totals.
    staleProtocols: list[str]
    runs: list[RunRow]


def build_row(result: SessionResult, catalog: Catalog) -> Row:
    names = group_detected_names(result)
    for run in result.protocols:
        names |= group_rule_names(run)
    row = build_row_without_names(result, catalog)
    return add_names(row, omit_stale_names(names, result.stale_protocols))


def omit_stale_names(names: RowNames, stale_protocols: list[str]) -> RowNames:
    if not stale_protocols:
        return names
    return {key: names[key] for key in names if get_prefix_protocol(key) not in stale_protocols}


def add_names(row: Row, names: RowNames) -> Row:
    """Add ``names`` to ``row`` and its runs in place, and return it."""
    row["agents"] = list(names.get(AGENT_PREFIX, ()))
    row["facets"] = row["facets"] + [key + name for key in sorted(names) for name in names[key]]
    for run in row["runs"]:
        run["agentsEnabled"], run["agentsActivated"], run["agentsUncertain"] = (
            list(names.get(format_prefix(kind, run["name"]), ())) for kind in AGENT_USE_KINDS
        )
    return row


def build_row_without_names(
    result: SessionResult, catalog: Catalog, outcomes: Mapping[str, str] = frozendict()
) -> Row:
    """Read only fields that ``row_facts`` keeps, because ``result`` may be one of its outlines.

    ``outcomes`` has the protocols that are classified already. Their verdicts are left empty.
    """
    use = result.protocol_use
    failed_protocols = {failure.protocol for failure in result.failures}
    runs = []
    for run in result.current_protocols:
        used, has_failed = use.by_protocol[run.name], run.name in failed_protocols
        outcome = outcomes.get(run.name) or classify_outcome(
            run, catalog.get_profile(run.name), used=used, has_failed=has_failed
        )
        runs.append(_build_run_row(run, catalog, outcome))
    unchecked_rules = list_unchecked_rules(result, catalog)
    statuses = {rule.status for run in result.current_protocols for rule in run.rules}
    overall_status = combine_rule_statuses(statuses | {"unknown"} if unchecked_rules else statuses)
    row: Row = {
        "id": result.session_id,
        **get_row_numbers(result),
        "scores": result.scores,
        "rulesPassed": {"passed": 1, "violated": 0}.get(overall_status),
        "facets": [],
        "stale": result.stale,
        "agents": [],
        "labels": [
            f"{key}={value}" for key, value in list_label_pairs(result.labels, result.mixed_labels)
        ],
        "verdicts": format_outcomes(result, catalog, outcomes),
        "hasWarnings": bool(result.warnings),
        "hasFailures": bool(result.problems),
        "activationUnknown": use.default is None
        or any(failure.reason == "DetectorFailed" for failure in result.failures),
        "staleProtocols": result.stale_protocols,
        "runs": runs,
    }
    if overall_status != "not-applicable":
        row["facets"].append(f"rules={overall_status}")
    for rule in unchecked_rules:
        reason_key = format_reason_key(rule, NOT_CHECKED_REASON)
        row["facets"] += [f"unknown={rule}", f"unknown-reason={reason_key}"]
    row["facets"] += _iter_facets(row)
    return row


def _iter_facets(row: Row) -> Iterator[str]:
    for facet, is_present in (
        ("cost=unknown", row["dollars"] is None),
        ("notes=warned", row["hasWarnings"]),
        ("notes=broken", row["hasFailures"]),
        ("notes=stale", row["stale"]),
    ):
        if is_present:
            yield facet
    yield from (f"score={name}" for name in row["scores"])


def _build_run_row(run: ProtocolResult, catalog: Catalog, outcome: str) -> RunRow:
    return {
        "name": run.name,
        "outcome": outcome,
        "tone": get_stages(catalog.get_profile(run.name))[outcome].tone,
        "enabled": run.enabled,
        "finished": run.finished,
        "dollars": run.counts.dollars if run.counts else None,
        "agentsEnabled": [],
        "agentsActivated": [],
        "agentsUncertain": [],
        "values": dict(iter_counted_values(run, catalog)),
        "failed": [metric.name for metric in run.metrics if isinstance(metric, Failed)],
    }


def iter_counted_values(
    run: ProtocolResult, catalog: Catalog, *, has_judge: bool = False
) -> Iterator[tuple[str, float]]:
    """Yield the metric values that ``run`` adds to totals: its scores, and ``if_unfinished``."""
    descriptions = {}
    if run.finished is False:
        descriptions = catalog.describe_metrics(run.name, {metric.name for metric in run.metrics})
    for metric in run.metrics:
        if isinstance(metric, Scored):
            yield metric.name, metric.value
        elif description := descriptions.get(metric.name):
            value = description.get_aggregate_value(metric, run.finished, has_judge=has_judge)
            if value is not None:
                yield metric.name, value


class Legend:
    """Describes the keys in rows: each protocol's stages and metrics."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._units: dict[str, dict[str, str]] = {}
        self._protocols_with_skills: set[str] = set()

    def add(self, result: SessionResult) -> None:
        for run in result.current_protocols:
            if run.enabled_evidence != "selector":
                self._protocols_with_skills.add(run.name)
            units = self._units.setdefault(run.name, {})
            new_units = {metric.name: metric.unit for metric in run.metrics}
            if not new_units.items() <= units.items():
                units |= {name: unit or units.get(name, "") for name, unit in new_units.items()}

    def describe_protocol(self, protocol: str) -> dict[str, Any]:
        units, profile = self._units[protocol], self._catalog.get_profile(protocol)
        metrics = self._catalog.describe_metrics(protocol, units)
        headlines = profile.headline_metrics or list(metrics)[:_DEFAULT_HEADLINE_COUNT]
        return {
            "name": protocol,
            "hasSkills": protocol in self._protocols_with_skills,
            "stages": [
                {"key": key, "title": title, "depth": depth, "tone": tone, "counts": outcomes}
                for key, (title, depth, tone, outcomes, _) in get_stages(profile).items()
            ],
            "metrics": [
                {
                    "name": name,
                    "unit": units[name],
                    "ifUnfinished": metric and metric.if_unfinished,
                    "better": metric and metric.better,
                }
                for name, metric in sorted(metrics.items())
            ],
            "headlines": [name for name in headlines if name in units],
        }

    def describe_protocols(self) -> list[dict[str, Any]]:
        return [self.describe_protocol(name) for name in sorted(self._units)]
