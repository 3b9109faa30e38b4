"""Records detections and evaluations, and keeps the rows that are derived from them current."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from sqlite3 import Connection, Row

from pydantic import TypeAdapter

from cognition_protocols.analysis.counter_deltas import (
    CounterDelta,
    compute_detection_delta,
    compute_evaluation_delta,
)
from cognition_protocols.analysis.store import Detection
from cognition_protocols.base.codes import list_codes, restore_codes
from cognition_protocols.base.errors import SessionNotFound
from cognition_protocols.evaluation import Failed, Scored, Verdict
from cognition_protocols.judge.service import merge_verdicts
from cognition_protocols.results.filters import list_label_pairs
from cognition_protocols.results.model import Failure, ProtocolResult, SessionResult
from cognition_protocols.results.row_facts import RowFacts
from cognition_protocols.results.summary import SessionSummary
from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.model import PendingExport, hash_key
from cognition_protocols.storage.reports import (
    VERDICTS_ADAPTER,
    dump_detection,
    dump_evaluation,
    make_earlier_metric_warning,
    make_earlier_results_warning,
    make_not_evaluated_warning,
    merge_detection,
)
from cognition_protocols.storage.sqlite.database import (
    IN_ARRAY,
    fetch_column,
    fetch_value,
    get_time_ms,
    to_json_array,
)

_NO_ANNOTATIONS = Annotations()
_METRICS_ADAPTER = TypeAdapter(list[Scored])
#: A summary, and the codes of its caveats.
_SUMMARY_ADAPTER = TypeAdapter(tuple[SessionSummary, list[str]])

_IS_OUTDATED = "oldest_read_at < (SELECT changed_at FROM sessions WHERE session_id = :id)"
_IS_STALE = f"""({_IS_OUTDATED}
  OR EXISTS (SELECT 1 FROM builds WHERE session_id = :id AND revision > built_revision))"""
# Greater than every stored version. The clock keeps a deleted session's version from being reused.
_NEXT_VERSION = "max(:now, (SELECT coalesce(max(version), 0) + 1 FROM results))"


def fetch_session_row(db: Connection, session_id: str) -> Row:
    row: Row | None = db.execute(
        "SELECT * FROM sessions WHERE session_id = ?", [session_id]
    ).fetchone()
    if not row:
        raise SessionNotFound(f"session {session_id!r} is not in the store")
    return row


def _fetch_detection(db: Connection, session_id: str) -> Row | None:
    row: Row | None = db.execute(
        "SELECT * FROM detections WHERE session_id = ?", [session_id]
    ).fetchone()
    return row


def record_detection(db: Connection, detection: Detection, read_at: int) -> CounterDelta | None:
    session_id = detection.result.session_id
    fetch_session_row(db, session_id)
    stored = dict(_fetch_detection(db, session_id) or {})
    # No analysis would update the findings of a removed protocol, so they count as not found.
    removed_names = set(fetch_column(db, "SELECT name FROM definitions WHERE is_deleted"))
    removed_names.difference_update(detection.checked)
    detection = replace(detection, checked=[*detection.checked, *removed_names])
    merged = merge_detection(
        detection,
        read_at,
        stored.get("result"),
        stored.get("read_at"),
        stored.get("protocol_read_times"),
    )
    if not merged:
        return None
    delta = compute_detection_delta(merged.result, stored.get("counted"))
    without_evaluator = merged.merge_names(
        json.loads(stored.get("without_evaluator", "[]")), detection.without_evaluator
    )
    db.execute(
        "REPLACE INTO detections VALUES (?, ?, ?, ?, ?, ?)",
        [
            session_id,
            merged.read_at,
            merged.read_times_json,
            to_json_array(without_evaluator),
            delta.state_json,
            dump_detection(merged.result),
        ],
    )
    # The judge's answers are kept, in case the protocol is declared again.
    db.execute(
        "UPDATE evaluations SET read_at = NULL, send_at = NULL, failure = NULL, result = NULL "
        f"WHERE session_id = ? AND protocol {IN_ARRAY}",
        [session_id, to_json_array(removed_names)],
    )
    db.execute(
        f"DELETE FROM evaluations WHERE session_id = ? AND protocol NOT {IN_ARRAY}",
        [session_id, to_json_array([*merged.result.protocols_activated, *removed_names])],
    )
    _index_result(db, session_id)
    return delta


def _ensure_evaluation(db: Connection, session_id: str, protocol: str) -> Row | None:
    """Return the protocol's row, or None if a run that read later found no activation."""
    fetch_session_row(db, session_id)
    if not fetch_value(
        db,
        "SELECT 1 FROM detections, json_each(result, '$.protocols') "
        "WHERE session_id = ? AND value ->> 'name' = ? AND value ->> 'activated'",
        session_id,
        protocol,
    ):
        return None
    key = session_id, protocol
    db.execute(
        "INSERT OR IGNORE INTO evaluations (session_id, protocol, verdicts) VALUES (?, ?, '[]')",
        key,
    )
    row: Row = db.execute(
        "SELECT * FROM evaluations WHERE session_id = ? AND protocol = ?", key
    ).fetchone()
    return row


def record_evaluation(
    db: Connection,
    session_id: str,
    protocol: ProtocolResult,
    scores: Sequence[Scored],
    verdicts: Sequence[Verdict],
    read_at: int,
) -> CounterDelta | None:
    stored = _ensure_evaluation(db, session_id, protocol.name)
    if not stored or (stored["read_at"] or 0) > read_at:
        return None
    earlier_metrics = []
    failed_names = {metric.name for metric in protocol.metrics if isinstance(metric, Failed)}
    if failed_names and stored["result"]:
        previous = ProtocolResult.model_validate_json(stored["result"])
        if previous.revision == protocol.revision:
            earlier_metrics = _METRICS_ADAPTER.validate_json(stored["earlier_metrics"])
            earlier_metrics += [metric for metric in previous.metrics if isinstance(metric, Scored)]
    delta = compute_evaluation_delta(protocol, scores, stored["counted"])
    db.execute(
        "UPDATE evaluations SET read_at = ?, send_at = ?, failure = NULL, counted = ?, "
        "earlier_metrics = ?, result = ?, verdicts = ? WHERE session_id = ? AND protocol = ?",
        [
            read_at,
            get_time_ms() if fetch_session_row(db, session_id)["anchor"] else None,
            delta.state_json,
            _METRICS_ADAPTER.dump_json(
                [metric for metric in earlier_metrics if metric.name in failed_names]
            ).decode(),
            dump_evaluation(protocol),
            VERDICTS_ADAPTER.dump_json(list(verdicts)).decode(),
            session_id,
            protocol.name,
        ],
    )
    _index_result(db, session_id)
    return delta


def record_failure(
    db: Connection, session_id: str, failure: Failure, verdicts: Sequence[Verdict], read_at: int
) -> None:
    stored = _ensure_evaluation(db, session_id, failure.protocol)
    if not stored or (stored["read_at"] or 0) >= read_at:
        return
    merged = merge_verdicts(verdicts, VERDICTS_ADAPTER.validate_json(stored["verdicts"]))
    # ``read_at`` is not changed, so that a slower run which has results can still store them.
    db.execute(
        "UPDATE evaluations SET failure = ?, verdicts = ? WHERE session_id = ? AND protocol = ?",
        [
            failure.message,
            VERDICTS_ADAPTER.dump_json(merged).decode(),
            session_id,
            failure.protocol,
        ],
    )
    _index_result(db, session_id)


def annotate_session(db: Connection, session_id: str, update: Annotations) -> Annotations:
    fetch_session_row(db, session_id)
    merged = read_annotations(db, session_id).merge(update)
    db.execute("REPLACE INTO annotations VALUES (?, ?)", [session_id, merged.model_dump_json()])
    _index_result(db, session_id)
    return merged


def read_annotations(db: Connection, session_id: str) -> Annotations:
    text = fetch_value(db, "SELECT annotations FROM annotations WHERE session_id = ?", session_id)
    return Annotations.model_validate_json(text) if text else _NO_ANNOTATIONS


def read_verdicts(db: Connection, session_id: str) -> dict[str, list[Verdict]]:
    rows = db.execute(
        "SELECT protocol, verdicts FROM evaluations WHERE session_id = ?", [session_id]
    )
    return {protocol: VERDICTS_ADAPTER.validate_json(text) for protocol, text in rows}


def read_last_result(
    db: Connection, session_id: str, *, as_report: bool = False
) -> SessionResult | None:
    """Return the last detection with its evaluations and annotations.

    ``as_report`` fills in failed metrics from earlier runs, and warns of what is missing or old.
    """
    if not (detection := _fetch_detection(db, session_id)):
        return None
    result = SessionResult.model_validate_json(detection["result"])
    result.sort_protocols()
    read_annotations(db, session_id).apply_to_result(result)
    for protocol in (protocol for protocol in result.protocols if protocol.activated):
        row = db.execute(
            "SELECT result, earlier_metrics, failure FROM evaluations "
            "WHERE session_id = ? AND protocol = ? AND result IS NOT NULL",
            [session_id, protocol.name],
        ).fetchone()
        if row:
            protocol.adopt_evaluation(ProtocolResult.model_validate_json(row["result"]))
        if row and as_report:
            result.warnings += _restore_earlier_metrics(protocol, row["earlier_metrics"])
            if row["failure"]:
                result.warnings.append(make_earlier_results_warning(protocol.name, row["failure"]))
        elif as_report and protocol.name not in json.loads(detection["without_evaluator"]):
            result.warnings.append(make_not_evaluated_warning(protocol.name))
    return result


def _restore_earlier_metrics(protocol: ProtocolResult, earlier_metrics_json: str) -> list[str]:
    earlier = {item.name: item for item in _METRICS_ADAPTER.validate_json(earlier_metrics_json)}
    warnings: list[str] = []
    for index, metric in enumerate(protocol.metrics):
        if isinstance(metric, Failed) and metric.name in earlier:
            protocol.metrics[index] = earlier[metric.name]
            warnings.append(make_earlier_metric_warning(metric))
    return warnings


def _index_facets(db: Connection, result: SessionResult) -> None:
    facets = [
        *(("label", *pair) for pair in list_label_pairs(result.labels, result.mixed_labels)),
        *(("agent", "", agent) for agent in result.agents),
        *(("protocol", "", name.lower()) for name in result.protocols_enabled),
    ]
    db.execute("DELETE FROM facets WHERE session_id = ?", [result.session_id])
    db.executemany(
        "INSERT OR IGNORE INTO facets VALUES (?, ?, ?, ?)",
        [(result.session_id, *facet) for facet in facets],
    )


def _index_result(db: Connection, session_id: str) -> None:
    """Rewrite the session's row of ``results``, if it has a detection."""
    if not (result := read_last_result(db, session_id, as_report=True)):
        return
    _index_facets(db, result)
    summary = SessionSummary.from_result(result), list_codes(result.caveats)
    db.execute(
        f"""
        REPLACE INTO results VALUES (:id, :start_time, (
          SELECT min(read_at) FROM (
            SELECT read_at FROM detections WHERE session_id = :id
            UNION ALL SELECT read_at FROM evaluations WHERE session_id = :id)
        ), {_NEXT_VERSION}, FALSE, :summary)
        """,
        {
            "id": session_id,
            "now": time.time_ns() // 1000,
            "start_time": result.start_time and result.start_time.timestamp(),
            "summary": _SUMMARY_ADAPTER.dump_json(summary).decode(),
        },
    )
    db.execute(
        "REPLACE INTO row_facts VALUES (?, ?)", [session_id, RowFacts.from_result(result).encode()]
    )
    update_staleness(db, [session_id])


def write_row_facts(
    db: Connection, facts_by_id: Mapping[str, RowFacts], versions: Mapping[str, object]
) -> None:
    db.executemany(
        "REPLACE INTO row_facts SELECT session_id, ? FROM results "
        "WHERE session_id = ? AND version = ?",
        [(facts.encode(), key, versions[key]) for key, facts in facts_by_id.items()],
    )


def parse_summary(text: str, is_stale: bool) -> SessionSummary:
    summary, codes = _SUMMARY_ADAPTER.validate_json(text)
    if not (is_stale or codes):
        return summary
    return summary._replace(stale=bool(is_stale), caveats=restore_codes(summary.caveats, codes))


def update_staleness(db: Connection, session_ids: Iterable[str]) -> None:
    """Call after changing a session, or the records that await its build."""
    now = time.time_ns() // 1000
    db.executemany(
        f"UPDATE results SET is_stale = NOT is_stale, version = {_NEXT_VERSION} "
        f"WHERE session_id = :id AND is_stale != {_IS_STALE}",
        [{"id": session_id, "now": now} for session_id in session_ids],
    )


def is_outdated(db: Connection, session_id: str) -> bool:
    statement = f"SELECT 1 FROM results WHERE session_id = :id AND {_IS_OUTDATED}"
    return bool(db.execute(statement, {"id": session_id}).fetchall())


def lease_pending_exports(db: Connection, count: int, lease_seconds: int) -> list[PendingExport]:
    """Lease exports by moving their ``send_at`` forward. They are due again if the caller dies."""
    now = get_time_ms()
    rows = db.execute(
        """
        UPDATE evaluations SET send_at = ?
        WHERE rowid IN (SELECT rowid FROM evaluations WHERE send_at <= ? LIMIT ?)
        RETURNING read_at, session_id, result,
          (SELECT anchor FROM sessions WHERE sessions.session_id = evaluations.session_id)
        """,
        [now + lease_seconds * 1000, now, count],
    )
    exports = []
    for read_at, session_id, text, anchor in rows:
        protocol = ProtocolResult.model_validate_json(text)
        export_id = hash_key(json.dumps([session_id, protocol.name]))
        anchor = json.loads(anchor) if anchor else ("", "")
        exports.append(PendingExport(export_id, read_at, session_id, anchor, protocol))
    return exports


def finish_exports(
    db: Connection, exports: Sequence[PendingExport], retry_seconds: int | None
) -> None:
    send_at = None if retry_seconds is None else get_time_ms() + retry_seconds * 1000
    # An evaluation with another read time has new scores to send, and stays due.
    db.executemany(
        "UPDATE evaluations SET send_at = ? WHERE session_id = ? AND protocol = ? AND read_at = ?",
        [(send_at, export.session_id, export.protocol.name, export.read_at) for export in exports],
    )
