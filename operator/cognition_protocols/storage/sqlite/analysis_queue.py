"""The sessions that await an analysis. A change enqueues its session in the same transaction.

It takes the role of a cluster's ProtocolAnalysis resources, and has one consumer at a time.
"""

from collections.abc import Collection
from sqlite3 import Connection
from typing import NamedTuple

from cognition_protocols.storage.sqlite.database import (
    IN_ARRAY,
    fetch_value,
    get_time_ms,
    to_json_array,
)

_RESET = "revision = revision + 1, due_at = excluded.due_at, failure_count = 0"


class DueAnalysis(NamedTuple):
    session_id: str
    #: Increases with each request, so that finishing an older one does not dequeue the session.
    revision: int
    failure_count: int
    #: Whether only the protocols or the configuration have changed, and not the session.
    is_reanalysis: bool


def enqueue_analysis(db: Connection, session_id: str) -> None:
    db.execute(
        "INSERT INTO analyses (session_id, due_at, is_reanalysis) VALUES (?, ?, FALSE) "
        f"ON CONFLICT DO UPDATE SET {_RESET}, is_reanalysis = FALSE",
        [session_id, get_time_ms()],
    )


def enqueue_reanalyses(db: Connection) -> None:
    """Enqueue every session that can be analysed. Earlier due times put newer sessions first."""
    db.execute(
        "INSERT INTO analyses (session_id, due_at, is_reanalysis) "
        "SELECT session_id, -changed_at / 1000000, TRUE FROM sessions WHERE refusal IS NULL "
        f"ON CONFLICT DO UPDATE SET {_RESET}"
    )


def record_configuration(db: Connection, configuration_hash: str, *, reanalyze: bool) -> None:
    """Call before analysing. Without ``reanalyze``, a change is left to a later call with it."""
    if fetch_value(db, "SELECT hash FROM configuration") not in (None, configuration_hash):
        if reanalyze:
            enqueue_reanalyses(db)
        else:
            configuration_hash = ""
    db.execute("REPLACE INTO configuration VALUES (1, ?)", [configuration_hash])


def list_due_analyses(
    db: Connection, count: int, excluded_ids: Collection[str]
) -> list[DueAnalysis]:
    """Return up to ``count`` analyses, those of changed sessions first."""
    rows = db.execute(
        "SELECT session_id, revision, failure_count, is_reanalysis FROM analyses "
        f"WHERE is_reanalysis IN (0, 1) AND due_at <= ? AND session_id NOT {IN_ARRAY} "
        "ORDER BY is_reanalysis, due_at LIMIT ?",
        [get_time_ms(), to_json_array(excluded_ids), count],
    )
    return [DueAnalysis(*row) for row in rows]


def finish_analysis(db: Connection, analysis: DueAnalysis) -> None:
    db.execute(
        "DELETE FROM analyses WHERE session_id = ? AND revision = ?",
        [analysis.session_id, analysis.revision],
    )


def fail_analysis(db: Connection, analysis: DueAnalysis, retry_seconds: float | None) -> None:
    """With no ``retry_seconds``, the analysis awaits a new request or a restart."""
    due_at = None if retry_seconds is None else get_time_ms() + int(retry_seconds * 1000)
    db.execute(
        "UPDATE analyses SET failure_count = failure_count + 1, due_at = ? "
        "WHERE session_id = ? AND revision = ?",
        [due_at, analysis.session_id, analysis.revision],
    )


def retry_failed_analyses(db: Connection) -> None:
    db.execute(
        "UPDATE analyses SET failure_count = 0, due_at = ? WHERE failure_count > 0", [get_time_ms()]
    )


def count_missing_results(db: Connection) -> int:
    """Count the sessions whose analysis is pending or has failed, and that have no result."""
    statement = (
        "SELECT count(*) FROM analyses WHERE session_id NOT IN (SELECT session_id FROM results)"
    )
    return int(fetch_value(db, statement))
