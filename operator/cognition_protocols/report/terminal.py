"""Renders results for a terminal: one session in full, or a summary of many."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TextIO

from cognition_protocols.base.formatting import (
    format_duration,
    format_quantity,
    format_usd,
    pluralize,
)
from cognition_protocols.evaluation import Scored, Skipped
from cognition_protocols.evaluation.outcomes import RULES_GROUP
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report.layout import Layout
from cognition_protocols.results.model import Counts, ProtocolResult, SessionResult
from cognition_protocols.results.outcomes import format_outcomes
lazy from cognition_protocols.results.revisions import format_stale_counts
lazy from cognition_protocols.results.running_totals import RunningStatistics, RunningTotals

_LISTED_SESSIONS = 20
_LISTED_AGENTS = 10
_LISTED_VIOLATIONS = 5
_MAX_DISTINCT_WARNINGS = 10


def write_table(results: Iterable[SessionResult], stream: TextIO, catalog: Catalog) -> None:
    remaining = iter(results)
    first = list(islice(remaining, _LISTED_SESSIONS))
    layout = Layout(stream, pipe_width=80)
    if not first:
        layout.add_text("No sessions.")
    elif len(first) == 1:
        _add_session(layout, first[0], catalog)
    else:
        _add_totals(layout, first, remaining, catalog)
    layout.write_lines()


def _add_grid(
    layout: Layout, rows: Iterable[Iterable[str]], max_label_width: int | None = None
) -> None:
    layout.add_table(rows, indent=2, label_style="dim", max_label_width=max_label_width)


def _add_session(layout: Layout, result: SessionResult, catalog: Catalog) -> None:
    for line in format_outcomes(result, catalog):
        layout.add_text(line, "bold")
    for warning in result.warnings:
        layout.add_text(f"Warning: {warning}", "yellow")
    for failure in result.failures:
        layout.add_text(f"{failure.reason} for {failure.protocol}: {failure.message}", "red")
    layout.add_text()
    layout.add_text(f"Session {result.session_id}", "bold")
    _add_grid(layout, _format_facts(result))
    for protocol in result.protocols:
        layout.add_text()
        layout.add_text(protocol.name.upper(), "bold cyan")
        _add_grid(layout, _format_participation(protocol))
    for protocol in result.protocols:
        if protocol.rules:
            layout.add_text()
            layout.add_text(f"{protocol.name.upper()} rules", "bold cyan")
            _add_grid(layout, _format_rules(protocol))
        if any(not protocol.rules or metric.group != RULES_GROUP for metric in protocol.metrics):
            layout.add_text()
            layout.add_text(f"{protocol.name.upper()} metrics", "bold cyan")
            _add_metrics(layout, protocol)


def _format_facts(result: SessionResult) -> Iterator[tuple[str, str]]:
    counts = result.counts
    if result.start_time:
        yield "began", f"{result.start_time:%Y-%m-%d %H:%M} UTC"
    yield "agents", ", ".join(result.agents) or "none named"
    if result.labels:
        yield "labels", ", ".join(f"{key}={value}" for key, value in result.labels.items())
    yield "calls", f"{counts.agent_calls} agent, {counts.llm_calls} model, {counts.tool_calls} tool"
    known = counts.input_tokens is not None
    output = "unknown" if counts.output_tokens is None else f"{counts.output_tokens:,}"
    yield "tokens", f"{counts.input_tokens:,} in, {output} out" if known else "unknown"
    if counts.cache_read_tokens or counts.cache_write_tokens:
        written = (
            "unknown" if counts.cache_write_tokens is None else f"{counts.cache_write_tokens:,}"
        )
        yield "cache", f"{counts.cache_read_tokens:,} read, {written} written"
    yield "cost", _format_dollars(counts)
    yield "time", format_duration(counts.seconds)
    usage_by_agent = {
        name: usage for name, usage in (result.agent_counts or {}).items() if usage.llm_calls
    }
    if 1 < len(usage_by_agent) <= _LISTED_AGENTS:
        for index, (name, usage) in enumerate(usage_by_agent.items()):
            yield "" if index else "by agent", f"{name}: {_format_usage(usage)}"
    if judge := result.judge:
        tokens = judge.prompt_tokens + judge.completion_tokens
        cost = (
            f"cost of {judge.model} unknown" if judge.dollars is None else format_usd(judge.dollars)
        )
        failed = f"; {pluralize(judge.unanswered, 'request')} failed" if judge.unanswered else ""
        yield "judge", f"{pluralize(judge.calls, 'call')}, {tokens:,} tokens, {cost}{failed}"


def _format_dollars(counts: Counts) -> str:
    if counts.dollars_lower_bound is None:
        return format_usd(counts.dollars)
    # Round down, so that the printed amount is a lower bound too.
    scale = 10_000 if counts.dollars_lower_bound < 1 else 100
    lower_bound = int(round(counts.dollars_lower_bound * scale, 6)) / scale
    return f"unknown, at least {format_usd(lower_bound)}" if lower_bound else "unknown"


def _format_usage(counts: Counts) -> str:
    parts = [pluralize(counts.llm_calls or 0, "model call")]
    if counts.dollars is not None:
        parts.append(format_usd(counts.dollars))
    elif counts.dollars_lower_bound is not None:
        parts.append(f"cost {_format_dollars(counts)}")
    if counts.seconds is not None:
        parts.append(format_duration(counts.seconds))
    return ", ".join(parts)


def _format_participation(protocol: ProtocolResult) -> Iterator[tuple[str, str]]:
    uncertain = ", ".join(protocol.agents_uncertain)
    placeholder = "unknown" if uncertain else "nobody"
    for label, agents, skills in (
        ("had it", protocol.agents_enabled, protocol.skills_enabled),
        ("used it", protocol.agents_activated, protocol.skills_activated),
    ):
        suffix = f" ({', '.join(skills)})" if skills else ""
        yield label, f"{', '.join(agents)}{suffix}" if agents else placeholder
    if uncertain:
        yield "may have used it", uncertain
    refused = {f"{e.agent} ({e.skill})" for e in protocol.evidence if e.kind == "attempted"}
    if refused:
        yield "refused", ", ".join(sorted(refused))
    if protocol.counts:
        yield "its part", _format_usage(protocol.counts)


def _format_rules(protocol: ProtocolResult) -> Iterator[tuple[str, str]]:
    for rule in protocol.rules:
        status = "VIOLATED" if rule.status == "violated" else rule.status.replace("-", " ")
        yield status, f"{rule.name}: {rule.reason}" if rule.reason else rule.name
        for violation in rule.violations[:_LISTED_VIOLATIONS]:
            yield "", violation.describe()
        if rule.violation_count > _LISTED_VIOLATIONS:
            yield "", f"and {rule.violation_count - _LISTED_VIOLATIONS:,} more"


def _add_metrics(layout: Layout, protocol: ProtocolResult) -> None:
    groups: dict[str, list[Scored]] = {}
    unscored: dict[tuple[str, str], list[str]] = {}
    for metric in protocol.metrics:
        if protocol.rules and metric.group == RULES_GROUP:
            continue
        if isinstance(metric, Scored):
            groups.setdefault(metric.group, []).append(metric)
        else:
            label = "skipped" if isinstance(metric, Skipped) else "FAILED"
            unscored.setdefault((label, metric.reason), []).append(metric.name)
    rows = (
        ("" if index else group, metric.name, format_quantity(metric.value, metric.unit))
        for group, metrics in groups.items()
        for index, metric in enumerate(metrics)
    )
    _add_grid(layout, rows)
    for (label, reason), names in unscored.items():
        is_all = len(names) == len(protocol.metrics) > 1
        metric_names = f"all {len(names)} metrics" if is_all else ", ".join(names)
        _add_grid(layout, [(label, reason), ("", metric_names)])


def _add_totals(
    layout: Layout, listed: list[SessionResult], others: Iterable[SessionResult], catalog: Catalog
) -> None:
    totals, warnings = RunningTotals(catalog), Counter[str]()
    for result in chain(listed, others):
        totals.add(result)
        _count_warnings(result, warnings)
    layout.add_text(pluralize(totals.session_count, "session"), "bold")
    if totals.dollars.count:
        cost = _format_cost(totals.dollars, totals.session_count, "session")
        _add_grid(layout, [("cost", cost)])
    for name in sorted(totals.protocols):
        layout.add_text()
        layout.add_text(name.upper(), "bold cyan")
        _add_grid(layout, _format_protocol_totals(totals, name))
    if totals.stale_counts:
        layout.add_text()
    for warning in format_stale_counts(totals.stale_counts):
        layout.add_text(warning, "yellow")
    layout.add_text()
    layout.add_text("Sessions", "bold cyan")
    rows = (
        ("" if index else result.session_id, line)
        for result in listed
        for index, line in enumerate(format_outcomes(result, catalog))
    )
    _add_grid(layout, rows, max_label_width=26)
    if more := totals.session_count - len(listed):
        layout.add_text(f"  and {more:,} more; --format html or csv shows them all")
    if warnings:
        layout.add_text()
    for warning, count in warnings.most_common():
        layout.add_text(f"Warning, {pluralize(count, 'session')}: {warning}", "yellow")


def _count_warnings(result: SessionResult, counts: Counter[str]) -> None:
    texts = result.warnings + [f"{p.protocol} failed: {p.message}" for p in result.problems]
    is_below_limit = len(counts) < _MAX_DISTINCT_WARNINGS
    counts.update(
        {text if is_below_limit or text in counts else "other warnings": 1 for text in texts}
    )


def _format_protocol_totals(all_totals: RunningTotals, name: str) -> Iterator[tuple[str, str]]:
    totals, legend = all_totals.protocols[name], all_totals.legend.describe_protocol(name)
    members = {stage["key"]: set(stage["counts"]) for stage in legend["stages"]}
    stages = {key: sum(totals.outcome_counts[item] for item in members[key]) for key in members}
    line = f"{totals.enabled_count:,} enabled, {stages['activated']:,} activated"
    if totals.finished_counts[True] or totals.finished_counts[False]:
        line += f", {totals.finished_counts[True]:,} finished"
    yield "sessions", line
    if stages["uncertain"]:
        yield "", f"{stages['uncertain']:,} may have used it"
    if outcomes := [
        f"{stage['title'].lower()}: {stages[stage['key']]:,}"
        for stage in legend["stages"]
        if stage["depth"] == 2 and stages[stage["key"]]
    ]:
        yield "outcomes", ", ".join(outcomes)
    if inactive_agents := sorted(totals.agents - totals.active_agents):
        yield "never used by", ", ".join(inactive_agents)
    metrics = {metric["name"]: metric for metric in legend["metrics"]}
    for metric in map(metrics.__getitem__, legend["headlines"]):
        values = totals.summarize_metric(metric["name"], metric["ifUnfinished"])
        if values.count:
            mean, low, high = (
                format_quantity(value, metric["unit"])
                for value in (values.mean, values.minimum, values.maximum)
            )
            yield metric["name"], mean if low == high else f"mean {mean}, from {low} to {high}"
    if totals.dollars.count:
        yield "cost of its part", _format_cost(totals.dollars, stages["activated"], "run")
    if means := all_totals.compare_mean_tokens(name, members["activated"], members["uncertain"]):
        yield "mean tokens a session", f"{means[0]:,.0f} with it, {means[1]:,.0f} without"
        yield "", "(observed, not causal)"


def _format_cost(dollars: RunningStatistics, total_count: int, noun: str) -> str:
    total, mean = format_usd(dollars.total), f"{format_usd(dollars.mean)} a {noun}"
    if dollars.count == total_count:
        return f"{total}, {mean}"
    return f"{total} for {dollars.count:,} of {total_count:,}, {mean}; the rest is unknown"
