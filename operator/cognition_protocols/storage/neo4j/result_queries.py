"""Reads results, whether we or the old worker wrote them.

The platform's nodes are authoritative. Our own nodes add evidence, skip reasons and chart data, but
only if they are as new as the report, because the old worker may have run since.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import Any

from cognition_protocols.base.codes import copy_codes, has_code, restore_codes
from cognition_protocols.base.masking import mask_if_enabled
from cognition_protocols.evaluation import Failed, Outcome, Scored
from cognition_protocols.evaluation.metrics import MetricDescription
from cognition_protocols.evaluation.outcomes import JudgeUsage
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import Selection
from cognition_protocols.results.model import (
    Counts,
    ProtocolResult,
    ProtocolUse,
    SessionResult,
    to_datetime,
)
from cognition_protocols.results.revisions import exclude_stale_protocols, mark_stale_protocols
from cognition_protocols.results.summary import (
    OnSummary,
    PartialResult,
    RunSummary,
    SessionSummary,
    decode_partial_result,
)
from cognition_protocols.session import LLMCall
from cognition_protocols.session.context import include_cached_tokens, parse_usage
from cognition_protocols.session.harness import (
    add_cache_reads,
    is_claude_code,
    is_harness_id,
    strip_agent_labels,
)
from cognition_protocols.session.model import compute_token_totals
from cognition_protocols.session.payloads import to_number
from cognition_protocols.storage.annotations import Annotations, mask_label_value
from cognition_protocols.storage.neo4j.connection import Connection
from cognition_protocols.storage.neo4j.filters import (
    FILTER_REPORTED,
    RETURN_IDS,
    UNLIMITED_PAGE_SIZE,
    Row,
    build_report_query,
    fetch_ids_after,
    iter_id_pages,
    scan_sessions,
    to_filter_parameters,
    uses_secondary_index,
)
from cognition_protocols.storage.neo4j.versions import IS_STALE, fetch_unbuilt_session_ids
from cognition_protocols.storage.reports import (
    make_earlier_metric_warning,
    make_earlier_results_warning,
    make_not_evaluated_warning,
    mark_stale,
)
from cognition_protocols.storage.upgrades import upgrade_result, upgrade_warnings

_RESULT_BATCH_SIZE, _ID_PAGE_SIZE = 100, 10_000

# The columns that replace ``own``, the current detection, if it is null.
_FALLBACK_COLUMNS = """
  CASE WHEN own IS NULL THEN [(session)<-[edge:givesLabel]-(n)
    WHERE 'CognitionDetection' IN labels(n) | [edge.key, edge.value]] END AS labels,
  CASE WHEN own IS NULL THEN [(session)-[:hasMASCall]->()-[:hasAgentCall]->(turn) | {
    id: turn.id,
    agent: head([(turn)-[:executesAgent]->(agent) | agent.name]),
    tokens: [(turn)-[:hasLLMCall]->(c) |
      [c.promptTokenCount, c.completionTokenCount, c.cacheReadTokenCount]],
    tools: COUNT { (turn)-[:hasToolCall]->() }
  }] END AS turns"""
# The session-level columns. It ends inside RETURN, so that columns for ``runs`` can be appended.
_RETURN_SESSION = f"""
WITH session, report, runs,
  head([(session)<-[:detectionOf]-(own) WHERE own.reportedAt = report.reportedAt | own.result])
    AS own
RETURN session.id AS id, session.startTime AS start, own,
  head([(session)<-[:annotationOf]-(n) | n.annotations]) AS annotations, {_FALLBACK_COLUMNS}"""
_SESSION_COLUMNS = ("id", "start", "own", "annotations", "labels", "turns")
_RETURN_RESULTS = (
    f"{_RETURN_SESSION}, {IS_STALE} AS stale,"
    + """
  report.protocolsEnabled AS enabled, report.protocolsActivated AS activated,
  head([(session)<-[:detectionOf]-(n) | n.withoutEvaluator]) AS withoutEvaluator,
  [run IN runs | run {
    .*,
    own: head([(session)<-[:evaluationOf]-(n)
      WHERE n.protocol = run.protocol AND n.reportedAt = run.reportedAt | n.result]),
    failure: head([(session)<-[:evaluationOf]-(n)
      WHERE n.protocol = run.protocol AND n.failedAt >= run.reportedAt | n.failure]),
    // Our own result has every value, unless a metric failed and keeps an earlier one.
    results: CASE WHEN head([(session)<-[:evaluationOf]-(n)
      WHERE n.protocol = run.protocol AND n.reportedAt = run.reportedAt
      | n.complete AND NOT n.result CONTAINS '"status":"failed"']) THEN []
    ELSE [(run)<-[:measures]-(result) WHERE 'MetricResult' IN labels(result) | result {
      .name, .result, .reasoning, .evaluationModel, .evaluationCost,
      .evaluationPromptTokenCount, .evaluationCompletionTokenCount,
      provider: head([(result)-[:ofMetricType]->(metric) | metric.metricProvider])
    }] END
  }] AS runs
"""
)


async def count_results(graph: Connection, selection: Selection) -> int:
    statement = build_report_query(selection, "RETURN count(DISTINCT session.id)")
    (row,) = await graph.query(statement, after="", **to_filter_parameters(selection))
    return int(row[0])


async def iter_results(
    graph: Connection, selection: Selection, catalog: Catalog | None = None
) -> AsyncIterator[SessionResult]:
    """Yield results sorted by session id, holding one page in memory at a time."""
    catalog = catalog or Catalog.load()
    statement, page_size = (
        build_report_query(selection, RETURN_IDS),
        UNLIMITED_PAGE_SIZE if uses_secondary_index(selection) else _ID_PAGE_SIZE,
    )
    async for session_ids in iter_id_pages(
        graph, statement, to_filter_parameters(selection), page_size
    ):
        for offset in range(0, len(session_ids), _RESULT_BATCH_SIZE):
            for result in await read_results(
                graph, session_ids[offset : offset + _RESULT_BATCH_SIZE], catalog
            ):
                yield result


async def read_results(
    graph: Connection, session_ids: Sequence[str], catalog: Catalog
) -> list[SessionResult]:
    """Return the results of ``session_ids`` in order, omitting those without a report."""
    results: dict[str, SessionResult] = {}
    for offset in range(0, len(session_ids), _RESULT_BATCH_SIZE):
        selection = Selection(sessions=session_ids[offset : offset + _RESULT_BATCH_SIZE])
        statement = build_report_query(selection, _RETURN_RESULTS)
        for row in await graph.query(statement, after="", **to_filter_parameters(selection)):
            results.setdefault(row["id"], _build_result(row, catalog))
    return [results[session_id] for session_id in session_ids if session_id in results]


def parse_detection(row: Row) -> SessionResult:
    result = _parse_unannotated_detection(row)
    if row["annotations"]:
        Annotations.model_validate_json(row["annotations"]).apply_to_result(result)
    return result


def _parse_unannotated_detection(row: Row) -> SessionResult:
    if not row["own"]:
        return _build_result_from_calls(row)
    result = SessionResult.model_validate_json(mask_if_enabled(row["own"], exempt=[row["id"]]))
    if has_code(upgrade_result(result).warnings, "CallsDeleted"):
        # The result covers only the session's later calls, so its totals and absences are unknown.
        result.counts, result.agent_counts = Counts(), {}
        result.use_seen = result.listing_seen = False
        for skill in result.skills or ():
            skill.used, skill.listed = skill.used or None, skill.listed or None
    return result


def _build_result(row: Row, catalog: Catalog) -> SessionResult:
    result = parse_detection(row)
    if row["stale"]:
        mark_stale(result)
    protocols = {protocol.name: protocol for protocol in result.protocols}
    runs = {run["protocol"]: run for run in row["runs"]}
    activated = {*(row["activated"] or ()), *runs}
    for name in sorted({*(row["enabled"] or ()), *activated}):
        protocol = protocols.setdefault(name, ProtocolResult(name=name))
        protocol.enabled, protocol.activated = True, name in activated
        if name in runs:
            result.warnings += _apply_execution_report(protocol, runs[name], catalog)
            if "metricCount" not in runs[name] and name not in (row["withoutEvaluator"] or ()):
                result.warnings.append(make_not_evaluated_warning(name))
            elif failure := mask_if_enabled(runs[name]["failure"] or ""):
                result.warnings.append(make_earlier_results_warning(name, failure))
    result.protocols = list(protocols.values())
    result.sort_protocols()
    return mark_stale_protocols(upgrade_result(result), catalog)


def _build_result_from_calls(row: Row) -> SessionResult:
    """Build a result from the calls of a session that has no current detection of ours."""
    turns = row["turns"]
    tokens = [
        (
            add_cache_reads(prompt, cached) if _is_cache_excluded(turn) else prompt,
            completion,
            cached,
        )
        for turn in turns
        for prompt, completion, cached in turn["tokens"]
    ]
    agents = sorted({turn["agent"] for turn in turns} - {None})
    stripped_names = strip_agent_labels(agents)
    totals = compute_token_totals(
        [LLMCall(usage=include_cached_tokens(parse_usage(*counts))) for counts in tokens]
    )
    return SessionResult(
        session_id=row["id"],
        start_time=to_datetime(to_number(row["start"])),
        labels={key: mask_label_value(key, value) for key, value in sorted(row["labels"])},
        agents=sorted(stripped_names.get(agent, agent) for agent in agents),
        warnings=totals.warnings,
        counts=Counts(
            agent_calls=len(turns),
            llm_calls=len(tokens),
            tool_calls=sum(turn["tools"] for turn in turns),
            input_tokens=totals.input_tokens,
            output_tokens=totals.output_tokens,
            uncounted_calls=totals.omitted_call_count,
        ),
    )


def _is_cache_excluded(turn: Row) -> bool:
    return is_harness_id(turn["id"]) and is_claude_code(turn["agent"] or "")


def _apply_execution_report(
    protocol: ProtocolResult, run: dict[str, Any], catalog: Catalog
) -> list[str]:
    """Add execution report ``run`` to ``protocol``. Return warnings about outdated metrics."""
    protocol.enabled_evidence = run.get("enabledEvidence", "")
    enabled, activated = run.get("agentsEnabled", []), run.get("agentsActivated", [])
    # The platform's worker stores agent names with their harness labels.
    stripped_names = strip_agent_labels(sorted({*enabled, *activated}))
    protocol.agents_enabled = [stripped_names.get(agent, agent) for agent in enabled]
    protocol.agents_activated = [stripped_names.get(agent, agent) for agent in activated]
    protocol.skills_enabled = run.get("skillsEnabled", [])
    protocol.skills_activated = run.get("skillsActivated", [])
    stored = {result["name"]: result for result in run["results"]}
    if not run["own"]:
        descriptions = catalog.describe_metrics(protocol.name, stored)
        protocol.metrics = [
            _to_outcome(stored[name], description) for name, description in descriptions.items()
        ]
        values = {name: result["result"] for name, result in stored.items()}
        protocol.finished = catalog.get_profile(protocol.name).infer_finished(values)
        return []

    evaluated = ProtocolResult.model_validate_json(mask_if_enabled(run["own"]))
    protocol.adopt_evaluation(evaluated)
    if "counts" not in evaluated.model_fields_set:
        for metric in protocol.metrics:
            if isinstance(metric, Scored) and metric.judge:
                _clear_zero_cost(metric.judge)
    warnings: list[str] = []
    for index, metric in enumerate(protocol.metrics):
        if isinstance(metric, Failed) and metric.name in stored:
            description = catalog.describe_metrics(protocol.name, [metric.name])[metric.name]
            protocol.metrics[index] = _to_outcome(stored[metric.name], description)
            warnings.append(make_earlier_metric_warning(metric))
    return warnings


def _to_outcome(result: dict[str, Any], definition: MetricDescription | None) -> Outcome:
    fields = {"name": result["name"]}
    if definition:
        fields |= {"group": definition.group, "unit": definition.unit}
    value = to_number(result["result"])
    if value is None:
        return Failed(**fields, reason=f"the stored value is {result['result']}")
    judge = JudgeUsage(
        model=result["evaluationModel"] or "",
        prompt_tokens=result["evaluationPromptTokenCount"] or 0,
        completion_tokens=result["evaluationCompletionTokenCount"] or 0,
        cost_usd=to_number(result["evaluationCost"]),
    )
    _clear_zero_cost(judge)
    return Scored(
        **fields,
        value=value,
        reasoning=mask_if_enabled(result["reasoning"] or ""),
        provider=result["provider"] or "API",
        judge=judge if judge.model else None,
    )


def _clear_zero_cost(judge: JudgeUsage) -> None:
    """Replace a cost of 0 with None: the platform's nodes and old results store unknown as 0."""
    if judge.prompt_tokens + judge.completion_tokens and not judge.cost_usd:
        judge.cost_usd = None


async def read_page(
    graph: Connection, selection: Selection, after: str, limit: int, catalog: Catalog
) -> list[SessionResult]:
    """Read a page. Its ids are fetched first, so that duplicate Session nodes count once."""
    statement, parameters = (
        build_report_query(selection, RETURN_IDS),
        to_filter_parameters(selection),
    )
    return await read_results(
        graph, await fetch_ids_after(graph, statement, parameters, after, limit), catalog
    )


async def scan_detections(
    graph: Connection, selection: Selection, add: Callable[[SessionResult], None]
) -> None:
    """Call ``add`` with each result without its metrics, in any order."""
    body = FILTER_REPORTED + _RETURN_SESSION
    await scan_sessions(
        graph, selection, body, _SESSION_COLUMNS, lambda row: add(parse_detection(row))
    )


# Each expansion or index seek of a session costs about as much as reading its detection. So one
# expansion returns all of its nodes, as lists that start with their kind, and Python joins them.
RETURN_SUMMARIES = (
    """
WITH session, [(session)<-[edge:reportsOn|evaluationOf|detectionOf|loadOf|annotationOf]-(n) |
  CASE type(edge)
  WHEN 'reportsOn' THEN CASE
    WHEN n:CognitionProtocolReport THEN
      ['report', n.reportedAt.epochMillis, n.protocolsEnabled, n.protocolsActivated]
    WHEN n:CognitionProtocolExecutionReport THEN
      ['run', n.reportedAt.epochMillis, n.protocol, CASE WHEN $metrics = [] THEN [] ELSE
        [(n)<-[:measures]-(result)
          WHERE CASE WHEN $metrics IS NULL OR result.name IN $metrics THEN result:MetricResult END
          | [result.name, toFloatOrNull(result.result)]] END]
    ELSE ['other'] END
  WHEN 'evaluationOf' THEN
    ['evaluation', n.reportedAt.epochMillis, n.readAt, n.protocol, n.notApplicable, n.revision,
      CASE WHEN n.finished IS NOT NULL OR n.notApplicable IS NOT NULL THEN n.finished
        // Before 0.3.0, `finished` was only in the JSON, as the first key of that name.
        ELSE CASE left(split(n.result, ',"finished":')[1], 1)
          WHEN 't' THEN true WHEN 'f' THEN false END END]
  WHEN 'detectionOf' THEN ['detection', n.reportedAt.epochMillis, n.readAt, n.result]
  WHEN 'loadOf' THEN ['load', n.changedAt]
  ELSE ['annotation', n.annotations] END] AS nodes
WITH session, nodes, head([n IN nodes WHERE n[0] = 'report']) AS report
WHERE report IS NOT NULL OR any(n IN nodes WHERE n[0] = 'run')
WITH session, nodes, head([n IN nodes WHERE n[0] = 'detection' AND n[1] = report[1] | n[3]]) AS own
RETURN session.id AS id, session.startTime AS start, nodes,"""
    + _FALLBACK_COLUMNS
)
_SUMMARY_COLUMNS = ("id", "start", "nodes", "labels", "turns")


async def scan_summaries(
    graph: Connection,
    selection: Selection,
    catalog: Catalog,
    add: OnSummary,
    metrics: Sequence[str] | None = None,
) -> None:
    """Call ``add`` with each summary: names, labels and numbers, but no conversation text."""
    unbuilt_ids = await fetch_unbuilt_session_ids(graph)
    report_filter = FILTER_REPORTED if selection.protocols or selection.agents else ""
    await scan_sessions(
        graph,
        selection,
        report_filter + RETURN_SUMMARIES,
        _SUMMARY_COLUMNS,
        lambda row: add(exclude_stale_protocols(_to_summary(row, catalog, unbuilt_ids), catalog)),
        metrics=metrics,
    )


#: The lists of ``RETURN_SUMMARIES`` by their first item. Any other kind has an empty list.
type _NodesByKind = defaultdict[str, list[list[Any]]]


def _to_summary(row: Row, catalog: Catalog, unbuilt_ids: Collection[str]) -> SessionSummary:
    nodes: _NodesByKind = defaultdict(list)
    for node in row["nodes"]:
        nodes[node[0]].append(node)
    _, report_time, enabled, activated = nodes["report"][0] if nodes["report"] else [None] * 4
    detection = _parse_partial_detection(row, nodes, report_time)
    evaluations = {
        (protocol, reported_at): fields
        for _, reported_at, _, protocol, *fields in nodes["evaluation"]
        if reported_at is not None
    }
    runs = {}
    revisions = {protocol.name: protocol.revision for protocol in detection.protocols}
    for _, reported_at, protocol, pairs in nodes["run"]:
        values = {name: value for name, value in pairs if value is not None}
        if evaluation := evaluations.get((protocol, reported_at)):
            not_applicable, revisions[protocol], finished = evaluation
        else:
            finished, not_applicable = catalog.get_profile(protocol).infer_finished(values), None
        runs[protocol] = RunSummary(protocol, finished, values, not_applicable or ())
    # As in a report, the platform's nodes decide what was activated.
    use = ProtocolUse.from_findings(
        detected=[*(enabled or ()), *(protocol.name for protocol in detection.protocols)],
        activated=[*(activated or ()), *runs],
        uncertain=[
            protocol.name
            for protocol in detection.protocols
            if protocol.agents_uncertain and not protocol.activated
        ],
        failures=detection.failures,
        use_seen=detection.use_seen,
    )
    return SessionSummary.from_detection(
        row["id"],
        detection,
        use,
        list(runs.values()),
        revisions,
        stale=_is_stale(nodes, row["id"] in unbuilt_ids),
        start_time=to_number(row["start"]) or None,
    )


def _parse_partial_detection(
    row: Row, nodes: _NodesByKind, report_time: int | None
) -> SessionResult | PartialResult:
    own = None
    for _, reported_at, _, text in nodes["detection"]:
        if report_time is not None and reported_at == report_time:
            own = text
    partial = decode_partial_result(own or "{}")
    # Results from before 0.3.0 have no ``warningCodes``, and were not masked when they were stored.
    is_unmasked = partial.warning_codes is None
    if own and is_unmasked and (masked := mask_if_enabled(own, exempt=[row["id"]])) != own:
        partial = decode_partial_result(masked)
    warnings = upgrade_warnings(restore_codes(partial.warnings, partial.warning_codes))
    if partial.caveats:
        partial.caveats = copy_codes(warnings, partial.caveats)
    is_complete = own and not has_code(warnings, "CallsDeleted")
    detection = partial if is_complete else _parse_unannotated_detection({**row, "own": own})
    if nodes["annotation"] and (annotations := nodes["annotation"][0][1]):
        Annotations.model_validate_json(annotations).apply_to_result(detection)
    return detection


def _is_stale(nodes: _NodesByKind, has_unbuilt_records: bool) -> bool:
    """Evaluate ``IS_STALE`` on ``nodes``."""
    for _, changed_at in nodes["load"]:
        if has_unbuilt_records:
            return True
        for _, _, read_at, *_ in nodes["detection"] + nodes["evaluation"]:
            if read_at is not None and changed_at is not None and read_at < changed_at:
                return True
    return False
