"""Writes reports and results, and queues their scores for export.

Each ``write_`` function is one transaction. It first locks the Session, which serialises the writes
for one session, and it keeps the results of a run that read the session later. The platform's nodes
have exactly the platform's properties. Our additions are on a ``CognitionDetection`` for the
session and a ``CognitionEvaluation`` for each protocol.

Labels are tested with ``IN labels(n)`` where ``n:Label`` would let the planner start from a scan of
that label. The planner does so while the graph is small, and keeps the plan as the graph grows.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from neo4j import AsyncTransaction, Record

from cognition_protocols.analysis.counter_deltas import (
    CounterDelta,
    compute_detection_delta,
    compute_evaluation_delta,
)
from cognition_protocols.analysis.store import Detection, EvaluationRecord
from cognition_protocols.base.codes import has_code
from cognition_protocols.base.masking import mask_if_enabled, mask_text
from cognition_protocols.evaluation import Failed, Scored, Verdict
from cognition_protocols.evaluation.outcomes import JudgeUsage
from cognition_protocols.evaluation.profile import list_not_applicable
from cognition_protocols.judge.service import merge_verdicts
from cognition_protocols.results.filters import list_label_pairs
from cognition_protocols.results.model import Failure, ProtocolResult
from cognition_protocols.results.row_facts import EvaluationFacts, RowFacts
from cognition_protocols.storage.model import PendingExport
from cognition_protocols.storage.neo4j import filters, schema
from cognition_protocols.storage.neo4j.connection import Connection, fetch_rows
from cognition_protocols.storage.neo4j.session_reader import make_not_found_error
from cognition_protocols.storage.neo4j.versions import list_revision_keys
from cognition_protocols.storage.reports import (
    VERDICTS_ADAPTER,
    dump_detection,
    dump_evaluation,
    merge_detection,
)

# Setting and removing a property takes the node's write lock without changing it. The platform has
# no constraint on Session, so an id may have several nodes; the same one is always chosen.
_MATCH_SESSION = """
MATCH (session:Session {id: $session})
WITH session ORDER BY elementId(session) LIMIT 1
"""
LOCK_SESSION = _MATCH_SESSION + "SET session._lock = true REMOVE session._lock\n"

LOCK_FOR_DETECTION = (
    LOCK_SESSION
    + """
WITH session
OPTIONAL MATCH (report:CognitionProtocolReport {id: $report})
OPTIONAL MATCH (own:CognitionDetection {id: $own})
RETURN
  report.protocolsEnabled AS enabled, report.protocolsActivated AS activated,
  own.readAt AS readAt, own.protocolsReadAt AS protocolsReadAt, own.result AS result,
  own.withoutEvaluator AS withoutEvaluator, own.counted AS counted,
  [(session)<-[:reportsOn]-(run) | run.protocol] AS runs
"""
)

WRITE_DETECTION = (
    _MATCH_SESSION
    + """
MERGE (report:CognitionProtocolReport {id: $report.id})
SET report += $report, report.reportedAt = datetime()
MERGE (report)-[:reportsOn]->(session)
MERGE (own:CognitionDetection {id: $own.id})
SET own = $own, own.reportedAt = datetime()
MERGE (own)-[:detectionOf]->(session)
FOREACH (properties IN $runs |
  MERGE (run:CognitionProtocolExecutionReport {id: properties.id})
  // Old metrics must not appear current if this run's evaluator fails.
  SET run += properties,
      run.reportedAt = CASE WHEN run.metricCount IS NULL THEN datetime() ELSE run.reportedAt END
  MERGE (run)-[:reportsOn]->(session)
)
"""
    + filters.WRITE_LABELS
)

REMOVE_RUNS = """
MATCH (session:Session {id: $session})<-[:reportsOn|evaluationOf]-(node)
WHERE node.protocol IN $protocols
  AND labels(node)[0] IN ['CognitionProtocolExecutionReport', 'CognitionEvaluation']
FOREACH (result IN [(node)<-[:measures]-(old) WHERE 'MetricResult' IN labels(old) | old] |
  DETACH DELETE result)
DETACH DELETE node
"""

LOCK_FOR_EVALUATION = (
    LOCK_SESSION
    + """
WITH session
OPTIONAL MATCH (run:CognitionProtocolExecutionReport {id: $run})
OPTIONAL MATCH (own:CognitionEvaluation {id: $own})
RETURN run IS NOT NULL AS reported, own.readAt AS readAt, own.verdicts AS verdicts,
  own.counted AS counted, own.revision AS revision
"""
)

# Metric nodes are shared by all sessions. They are only set when new, and their edges are created
# rather than merged, so that writes for different sessions do not queue for their locks.
WRITE_EVALUATION = (
    _MATCH_SESSION
    + """
MATCH (run:CognitionProtocolExecutionReport {id: $run})
WITH session, run ORDER BY elementId(run) LIMIT 1
MERGE (own:CognitionEvaluation {id: $own.id})
SET own = $own, own.reportedAt = datetime(), run.reportedAt = datetime(),
  // Scores are exported only if the session has an anchor span to attach them to.
  own.sendAt = head([(session)<-[:loadOf]-(marker) WHERE marker.anchor IS NOT NULL | timestamp()])
MERGE (own)-[:evaluationOf]->(session)
WITH DISTINCT run
WITH run, [(run)<-[:measures]-(old)
  WHERE 'MetricResult' IN labels(old) AND NOT old.id IN $ids | old] AS others
WITH run, others, [old IN others WHERE old.name IN $failed] AS retained
SET run.metricCount = size($ids) + size(retained)
FOREACH (old IN [old IN others WHERE NOT old IN retained] | DETACH DELETE old)
WITH run
UNWIND $results AS row
MERGE (metric:Metric {id: row.metric.id}) ON CREATE SET metric = row.metric
WITH run, row, head(collect(metric)) AS metric
MERGE (result:MetricResult {id: row.result.id})
SET result += row.result, result.timestamp = datetime()
WITH run, metric, result,
     EXISTS { (result)-[:measures]->() } AS measures,
     EXISTS { (result)-[:ofMetricType]->() } AS typed
FOREACH (_ IN CASE WHEN measures THEN [] ELSE [1] END | CREATE (result)-[:measures]->(run))
FOREACH (_ IN CASE WHEN typed THEN [] ELSE [1] END | CREATE (result)-[:ofMetricType]->(metric))
"""
)

# ``readAt`` is not changed, so that a slower run which has results can still store them.
WRITE_FAILURE = (
    _MATCH_SESSION
    + """
MERGE (own:CognitionEvaluation {id: $own.id})
SET own += $own, own.failedAt = datetime()
MERGE (own)-[:evaluationOf]->(session)
"""
)


class PlannedWrite(NamedTuple):
    #: For ``WRITE_DETECTION`` or ``WRITE_EVALUATION``.
    parameters: dict[str, Any]
    delta: CounterDelta
    #: The parameters of ``REMOVE_RUNS``, if a protocol is no longer activated.
    removal: dict[str, Any] | None = None


def build_detection_keys(session_id: str) -> dict[str, str]:
    """Return the parameters of ``LOCK_FOR_DETECTION``."""
    report_id, node_id = schema.make_report_id(session_id), schema.make_detection_id(session_id)
    return {"session": session_id, "report": report_id, "own": node_id}


def build_evaluation_keys(session_id: str, protocol: str) -> dict[str, str]:
    """Return the parameters of ``LOCK_FOR_EVALUATION``."""
    return {
        "session": session_id,
        "run": schema.make_execution_report_id(protocol, session_id),
        "own": schema.make_evaluation_id(protocol, session_id),
    }


async def _lock_and_read(tx: AsyncTransaction, statement: str, keys: dict[str, str]) -> Record:
    records = await fetch_rows(tx, statement, **keys)
    if not records:
        raise make_not_found_error(keys["session"])
    return records[0]


async def write_detection(
    tx: AsyncTransaction, detection: Detection, read_at: int
) -> CounterDelta | None:
    """Merge ``detection`` into the report, and return what it adds to the totals."""
    keys = build_detection_keys(detection.result.session_id)
    stored = await _lock_and_read(tx, LOCK_FOR_DETECTION, keys)
    if not (write := plan_detection(stored, detection, read_at)):
        return None
    await fetch_rows(tx, WRITE_DETECTION, **write.parameters)
    if write.removal:
        await fetch_rows(tx, REMOVE_RUNS, **write.removal)
    return write.delta


def plan_detection(stored: Record, detection: Detection, read_at: int) -> PlannedWrite | None:
    """``stored`` is a row of ``LOCK_FOR_DETECTION``. Return None if all of it is newer."""
    result, session_id = detection.result, detection.result.session_id
    report_id, node_id = schema.make_report_id(session_id), schema.make_detection_id(session_id)
    merged = merge_detection(
        detection, read_at, stored["result"], stored["readAt"], stored["protocolsReadAt"]
    )
    if not merged:
        return None
    merged_result, merge_names = merged.result, merged.merge_names
    findings = [item for item in result.protocols if item.name in merged.updated_protocols]
    label_pairs = list_label_pairs(merged_result.labels, merged_result.mixed_labels)
    delta = compute_detection_delta(merged_result, stored["counted"])
    enabled = merge_names(stored["enabled"], result.protocols_enabled)
    activated = merge_names(stored["activated"], result.protocols_activated)
    text = dump_detection(merged_result)
    # A result that a reader would correct or mask gets its facts from the first reader instead.
    is_read_unchanged = (
        (enabled, activated) == (merged_result.protocols_enabled, merged_result.protocols_activated)
        and not has_code(merged_result.warnings, "CallsDeleted")
        and mask_text(text, exempt=[session_id]) == text
    )
    parameters = {
        "session": session_id,
        "report": {
            "id": report_id,
            "name": "Cognition protocol report",
            "sessionId": session_id,
            "protocolsEnabled": enabled,
            "protocolsActivated": activated,
        },
        "own": {
            "id": node_id,
            "readAt": merged.read_at,
            "protocolsReadAt": merged.read_times_json,
            "complete": not merged_result.failures,
            "withoutEvaluator": merge_names(
                stored["withoutEvaluator"], list(detection.without_evaluator)
            ),
            "revisions": list_revision_keys(merged_result.revisions),
            "result": text,
            "rowFacts": RowFacts.from_detection(merged_result).encode()
            if is_read_unchanged
            else None,
            "counted": delta.state_json,
        },
        "runs": [
            _build_execution_report(session_id, protocol)
            for protocol in findings
            if protocol.activated
        ],
        "labels": None if merged_result.agent_counts is None else label_pairs,
    }
    deactivated = merged.updated_protocols.intersection(stored["runs"]).difference(
        result.protocols_activated
    )
    removal = {"session": session_id, "protocols": sorted(deactivated)} if deactivated else None
    return PlannedWrite(parameters, delta, removal)


def _build_execution_report(session_id: str, protocol: ProtocolResult) -> dict[str, Any]:
    return {
        "id": schema.make_execution_report_id(protocol.name, session_id),
        "name": protocol.name,
        "protocol": protocol.name,
        "sessionId": session_id,
        "enabledEvidence": protocol.enabled_evidence,
        "skillsEnabled": protocol.skills_enabled,
        "skillsActivated": protocol.skills_activated,
        "agentsEnabled": protocol.agents_enabled,
        "agentsActivated": protocol.agents_activated,
    }


async def write_evaluation(
    tx: AsyncTransaction,
    session_id: str,
    evaluation: EvaluationRecord,
    scores: Sequence[Scored],
    read_at: int,
) -> CounterDelta | None:
    """Replace the protocol's results, and return what they add to the totals."""
    keys = build_evaluation_keys(session_id, evaluation.result.name)
    stored = await _lock_and_read(tx, LOCK_FOR_EVALUATION, keys)
    if not (write := plan_evaluation(stored, session_id, evaluation, scores, read_at)):
        return None
    await fetch_rows(tx, WRITE_EVALUATION, **write.parameters)
    return write.delta


def plan_evaluation(
    stored: Record,
    session_id: str,
    evaluation: EvaluationRecord,
    scores: Sequence[Scored],
    read_at: int,
) -> PlannedWrite | None:
    """``stored`` is a row of ``LOCK_FOR_EVALUATION``. Return None if it is newer."""
    protocol, verdicts, platform_reasoning = evaluation
    run_id = schema.make_execution_report_id(protocol.name, session_id)
    node_id = schema.make_evaluation_id(protocol.name, session_id)
    # The report is gone if a run that read later found no activation.
    if not stored["reported"] or (stored["readAt"] or 0) > read_at:
        return None

    delta = compute_evaluation_delta(protocol, scores, stored["counted"])
    scored = (
        _build_metric_row(metric, run_id, platform_reasoning)
        for metric in protocol.metrics
        if isinstance(metric, Scored)
    )
    results = {row["result"]["id"]: row for row in scored}
    failed = [metric.name for metric in protocol.metrics if isinstance(metric, Failed)]
    facts = EvaluationFacts.from_run(protocol)
    # A reader would give a failed metric its earlier value, and mask a secret.
    is_read_unchanged = not failed and mask_text(facts.verdict) == facts.verdict
    parameters = {
        "session": session_id,
        "run": run_id,
        "ids": list(results),
        # A failed metric keeps its earlier value only if the same revision computed it.
        "failed": failed if stored["revision"] == protocol.revision else [],
        # Locks on the shared Metric nodes are always taken in one order.
        "results": sorted(results.values(), key=lambda row: row["metric"]["id"]),
        "own": {
            "id": node_id,
            "protocol": protocol.name,
            "readAt": read_at,
            "complete": not failed,
            # Copies of values in "result", which a comparison or a monitor then need not read.
            "finished": protocol.finished,
            "revision": protocol.revision,
            "notApplicable": list_not_applicable(protocol),
            "result": dump_evaluation(protocol),
            "rowFacts": facts.encode() if is_read_unchanged else None,
            "verdicts": VERDICTS_ADAPTER.dump_json(list(verdicts)).decode(),
            "counted": delta.state_json,
        },
    }
    return PlannedWrite(parameters, delta)


async def write_failure(
    tx: AsyncTransaction,
    session_id: str,
    failure: Failure,
    verdicts: Sequence[Verdict],
    read_at: int,
) -> None:
    keys = build_evaluation_keys(session_id, failure.protocol)
    stored = await _lock_and_read(tx, LOCK_FOR_EVALUATION, keys)
    if not stored["reported"] or (stored["readAt"] or 0) >= read_at:
        return
    merged_verdicts = merge_verdicts(
        verdicts, VERDICTS_ADAPTER.validate_json(stored["verdicts"] or "[]")
    )
    properties = {
        "id": keys["own"],
        "protocol": failure.protocol,
        "complete": False,
        "failure": failure.message,
        "verdicts": VERDICTS_ADAPTER.dump_json(merged_verdicts).decode(),
    }
    await fetch_rows(tx, WRITE_FAILURE, session=session_id, own=properties)


def _build_metric_row(
    metric: Scored, run_id: str, platform_reasoning: Mapping[str, str] | None
) -> dict[str, dict[str, Any]]:
    reasoning = {}
    if platform_reasoning is not None:
        reasoning["reasoning"] = platform_reasoning.get(metric.name, metric.reasoning)
    provider = metric.provider or "API"
    metric_id = schema.make_metric_id(provider, metric.name)
    judge = metric.judge or JudgeUsage()
    return {
        "metric": {
            "id": metric_id,
            "name": metric.name,
            "metricProvider": provider,
            "unit": "",
            "valueRange": "",
        },
        "result": {
            "id": schema.make_metric_result_id(metric_id, run_id),
            "name": metric.name,
            "result": metric.value,
            **reasoning,
            "evaluationModel": judge.model,
            "evaluationPromptTokenCount": judge.prompt_tokens,
            "evaluationCompletionTokenCount": judge.completion_tokens,
            "evaluationTotalTokenCount": judge.prompt_tokens + judge.completion_tokens,
            # Null leaves the property out, which the platform's ontology allows.
            "evaluationCost": judge.cost_usd,
        },
    }


_LEASE_EXPORTS = """
MATCH (own:CognitionEvaluation) WHERE own.sendAt <= timestamp()
WITH own LIMIT $count
WITH own ORDER BY own.id
SET own._lock = true REMOVE own._lock
WITH own WHERE own.sendAt <= timestamp()
SET own.sendAt = timestamp() + $lease
WITH own, head([(own)-[:evaluationOf]->(session) | session]) AS session
RETURN own.id, own.readAt, session.id,
  head([(session)<-[:loadOf]-(marker) | marker.anchor]), own.result
"""

# An evaluation with another read time has new scores to send, and stays due.
_FINISH_EXPORTS = """
UNWIND $exports AS row
MATCH (own:CognitionEvaluation {id: row[0]})
SET own._lock = true REMOVE own._lock
WITH own, row WHERE own.readAt = row[1]
SET own.sendAt = timestamp() + $pause
"""


async def lease_pending_exports(
    graph: Connection, count: int, lease_seconds: int
) -> list[PendingExport]:
    """Lease exports by moving their ``sendAt`` forward. They are due again if the caller dies."""
    records = await graph.query(_LEASE_EXPORTS, count=count, lease=lease_seconds * 1000)
    return [
        PendingExport(
            node,
            read_at,
            session,
            anchor or ("", ""),
            ProtocolResult.model_validate_json(mask_if_enabled(text)),
        )
        for node, read_at, session, anchor, text in records
        if session and text
    ]


async def finish_exports(
    graph: Connection, exports: Sequence[PendingExport], retry_seconds: int | None
) -> None:
    """Mark ``exports`` as sent, or as due again after ``retry_seconds``."""
    delay_ms = None if retry_seconds is None else retry_seconds * 1000
    await graph.query(
        _FINISH_EXPORTS, exports=[[export.id, export.read_at] for export in exports], pause=delay_ms
    )
