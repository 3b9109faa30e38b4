"""Bulk analysis: lists the sessions to backfill, and reads and writes many in one statement."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from neo4j import AsyncTransaction, Record

from cognition_protocols.analysis.counter_deltas import CounterDelta, CounterSink
from cognition_protocols.analysis.store import Reanalysis, SnapshotBuilder
from cognition_protocols.base.settings import Limits
from cognition_protocols.results.filters import Selection, Where
from cognition_protocols.storage.neo4j import result_writer, session_reader
from cognition_protocols.storage.neo4j.connection import Connection, fetch_rows
from cognition_protocols.storage.neo4j.filters import (
    LABEL_SOURCE_ANY,
    RETURN_IDS,
    UNLIMITED_PAGE_SIZE,
    build_match_clause,
    build_report_query,
    iter_id_pages,
    to_filter_parameters,
    uses_secondary_index,
)
from cognition_protocols.storage.neo4j.session_reader import REFUSAL_EXPRESSION
from cognition_protocols.storage.neo4j.versions import (
    IS_OUTDATED,
    LACKS_REVISION,
    list_revision_keys,
)
from cognition_protocols.storage.sources import EXPIRED_REASON

_BACKFILL_PAGE_SIZE = 1000

# Keeps the sessions that a backfill should analyse. A report is complete when no detector failed,
# and each activated protocol either has no evaluator or was evaluated with no failed metric. The
# old worker's reports record no failures. A session with a refusal cannot be analysed at all.
_FILTER_BACKFILL = f"""
WITH session,
  head([(session)<-[:reportsOn]-(n)
    WHERE 'CognitionProtocolReport' IN labels(n) | n.protocolsActivated]) AS activated,
  [(session)<-[:reportsOn]-(n) WHERE n.metricCount IS NOT NULL | n.protocol] +
    coalesce(head([(session)<-[:detectionOf]-(own) | own.withoutEvaluator]), []) AS settled
WHERE {REFUSAL_EXPRESSION} IS NULL
WITH session, activated, settled
WHERE NOT $onlyUnreported
  OR activated IS NULL
  OR any(protocol IN activated WHERE NOT protocol IN settled)
  OR EXISTS {{ (session)<-[:detectionOf|evaluationOf]-({{complete: false}}) }}
  OR {IS_OUTDATED}
  OR {LACKS_REVISION}
"""
_COUNT_BACKFILL = _FILTER_BACKFILL + "RETURN count(DISTINCT session.id)"


async def iter_backfill_ids(
    graph: Connection,
    *,
    only_unreported: bool,
    since: datetime | None = None,
    until: datetime | None = None,
    where: Where | None = None,
    revisions: Mapping[str, str] = frozendict(),
) -> AsyncIterator[str]:
    """Yield the sorted ids of the sessions to backfill, with no transaction held open meanwhile."""
    selection = Selection(since=since, until=until, where=where or {})
    statement = build_match_clause(selection, LABEL_SOURCE_ANY) + _FILTER_BACKFILL + RETURN_IDS
    parameters = _build_parameters(selection, only_unreported, revisions)
    page_size = UNLIMITED_PAGE_SIZE if uses_secondary_index(selection) else _BACKFILL_PAGE_SIZE
    async for page in iter_id_pages(graph, statement, parameters, page_size):
        for session_id in page:
            yield session_id


async def count_backfill_sessions(
    graph: Connection,
    *,
    only_unreported: bool,
    since: datetime | None = None,
    until: datetime | None = None,
    where: Where | None = None,
    revisions: Mapping[str, str] = frozendict(),
) -> int:
    selection = Selection(since=since, until=until, where=where or {})
    parameters = _build_parameters(selection, only_unreported, revisions)
    (row,) = await graph.query(
        build_match_clause(selection, LABEL_SOURCE_ANY) + _COUNT_BACKFILL, after="", **parameters
    )
    return int(row[0])


def _build_parameters(
    selection: Selection, only_unreported: bool, revisions: Mapping[str, str]
) -> dict[str, Any]:
    return to_filter_parameters(selection) | {
        "onlyUnreported": only_unreported,
        "revisions": list_revision_keys(revisions),
    }


# A batch is held outside the memory budget, so a session beyond these limits is read singly.
_MAX_CALLS, _MAX_CHARACTERS = 500, 200_000

type _Parameters = dict[str, Any]


def _to_batch_statement(statement: str, ending: str = "") -> str:
    """Run ``statement`` once for each of ``$items``, which holds its parameters."""
    body = re.sub(r"\$(\w+)", r"item.\1", statement)
    return f"UNWIND $items AS item CALL (item) {{ {body} }} {ending}"


READ_SESSIONS = _to_batch_statement(
    session_reader.omit_long_texts(session_reader.READ_SESSION), "RETURN *"
)
READ_CALLS = _to_batch_statement(
    f"""{session_reader.omit_long_texts(session_reader.COLLECT_CALLS)}
    WITH calls WHERE reduce(total = 0, text IN [call IN calls | call[4]] + [call IN calls | call[5]]
      | total + CASE WHEN text IS :: MAP NOT NULL THEN text.length
        ELSE coalesce(size(toStringOrNull(text)), 0) END) <= $longest
    RETURN calls""",
    "RETURN item.id, calls",
)
LOCK_FOR_DETECTIONS = _to_batch_statement(
    f"{result_writer.LOCK_FOR_DETECTION}, report IS NOT NULL AND NOT {IS_OUTDATED} AS isCurrent",
    "RETURN *",
)
WRITE_DETECTIONS = _to_batch_statement(result_writer.WRITE_DETECTION)
REMOVE_RUNS = _to_batch_statement(result_writer.REMOVE_RUNS)
LOCK_FOR_EVALUATIONS = _to_batch_statement(result_writer.LOCK_FOR_EVALUATION, "RETURN *")
WRITE_EVALUATIONS = _to_batch_statement(result_writer.WRITE_EVALUATION)


async def list_stale_ids(
    graph: Connection, protocol: str, revision: str, since: datetime
) -> list[str]:
    selection = Selection(since=since)
    ((session_ids,),) = await graph.query(
        build_report_query(
            selection, f"WITH session WHERE {LACKS_REVISION} RETURN collect(DISTINCT session.id)"
        ),
        after="",
        revisions=list_revision_keys({protocol: revision}),
        **to_filter_parameters(selection),
    )
    return sorted(session_ids)


async def fetch_snapshots(
    tx: AsyncTransaction, session_ids: Sequence[str], limits: Limits
) -> tuple[dict[str, SnapshotBuilder], list[str]]:
    """Return a builder for each small session, and the ids of the expired ones."""
    items = {
        session_id: {"id": session_id, "longest": _MAX_CHARACTERS} for session_id in session_ids
    }
    rows = await fetch_rows(tx, READ_SESSIONS, items=list(items.values()))
    rows_by_id = {row["item"]["id"]: row for row in reversed(rows)}
    expired_ids = [
        session_id
        for session_id, row in rows_by_id.items()
        if row["refusal"] and row["refusal"][0] == EXPIRED_REASON
    ]
    small_items = [
        items[session_id]
        for session_id, row in rows_by_id.items()
        if not row["refusal"]
        and row["calls"] <= _MAX_CALLS
        and not any(isinstance(row[key], dict) for key in ("input", "output"))
    ]
    builders: dict[str, SnapshotBuilder] = {
        session_id: partial(
            session_reader.parse_rows, session_id, rows_by_id[session_id], calls, limits
        )
        for session_id, calls in await _run_batch(tx, READ_CALLS, small_items)
    }
    return builders, expired_ids


async def write_reanalyses(
    tx: AsyncTransaction, reanalyses: Sequence[Reanalysis], totals: CounterSink | None
) -> tuple[set[str], list[CounterDelta]]:
    """Return the ids of the sessions that were written, and what they add to ``totals``."""
    by_id = {item.detection.result.session_id: item for item in reanalyses}
    # Sessions are always locked in one order.
    keys = [result_writer.build_detection_keys(session_id) for session_id in sorted(by_id)]
    detections = {
        session_id: write
        for session_id, stored in await _lock_sessions(tx, LOCK_FOR_DETECTIONS, keys)
        if stored["isCurrent"]
        and (
            write := result_writer.plan_detection(
                stored, by_id[session_id].detection, by_id[session_id].read_at
            )
        )
    }
    await _run_batch(tx, WRITE_DETECTIONS, [write.parameters for write in detections.values()])
    await _run_batch(
        tx, REMOVE_RUNS, [item.removal for item in detections.values() if item.removal]
    )

    records = {key: record for key in detections if (record := by_id[key].evaluation)}
    keys = [
        result_writer.build_evaluation_keys(session_id, record.result.name)
        for session_id, record in records.items()
    ]
    evaluations = []
    for session_id, stored in await _lock_sessions(tx, LOCK_FOR_EVALUATIONS, keys):
        record, read_at = records[session_id], by_id[session_id].read_at
        scores = totals.list_scores(record.result) if totals else []
        if write := result_writer.plan_evaluation(stored, session_id, record, scores, read_at):
            evaluations.append(write)
    await _run_batch(tx, WRITE_EVALUATIONS, [write.parameters for write in evaluations])
    return set(detections), [write.delta for write in (*detections.values(), *evaluations)]


async def _run_batch(
    tx: AsyncTransaction, statement: str, items: list[_Parameters]
) -> list[Record]:
    return await fetch_rows(tx, statement, items=items) if items else []


async def _lock_sessions(
    tx: AsyncTransaction, statement: str, items: list[_Parameters]
) -> list[tuple[str, Record]]:
    """Return the id and the first row of each session that exists."""
    rows: dict[str, Record] = {}
    for row in await _run_batch(tx, statement, items):
        rows.setdefault(row["item"]["session"], row)
    return list(rows.items())
