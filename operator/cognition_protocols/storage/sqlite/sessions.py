"""Writes the sources of sessions, each as one compressed value, and merges them on reading."""

import json
import time
from collections import Counter
from collections.abc import Callable
from sqlite3 import Connection

from cognition_protocols.analysis.labels import LabelSettings, compute_labels
from cognition_protocols.analysis.store import Snapshot
from cognition_protocols.base.codes import has_code
from cognition_protocols.base.errors import AttemptError, Error
from cognition_protocols.base.settings import Limits
from cognition_protocols.session import Session
from cognition_protocols.session.masking import mask_session
from cognition_protocols.session.merging import ENVIRONMENT
from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.model import BuildLease, Origin, hash_key
from cognition_protocols.storage.sources import (
    PARTIAL_REFUSAL,
    Sources,
    compute_fingerprint,
    decode_session,
    encode_session,
)
from cognition_protocols.storage.sqlite import results
from cognition_protocols.storage.sqlite.analysis_queue import enqueue_analysis
from cognition_protocols.storage.sqlite.database import fetch_column, fetch_value
from cognition_protocols.storage.sqlite.spans import check_lease
from cognition_protocols.traces.environments import SEPARATOR, format_split_warning

#: The values of ``sources.kind``, which are attributes of ``Sources``.
_KINDS = ("loaded", "received", "expired")


def fetch_snapshot(db: Connection, session_id: str, limits: Limits) -> Callable[[], Snapshot]:
    """Read the session's rows, and return a function that decodes them outside the transaction.

    In a write transaction, ``read_at`` is later than exactly the changes that the snapshot has.
    """
    row = results.fetch_session_row(db, session_id)
    if row["refusal"]:
        raise AttemptError(*json.loads(row["refusal"]), permanent=True)
    limits.check_session(session_id, calls=row["call_count"], size=row["size"])
    encoded_sources = _fetch_encoded_sources(db, session_id)
    read_at, verdicts = _get_next_time(db, session_id), results.read_verdicts(db, session_id)
    previous = results.read_last_result(db, session_id) if "expired" in encoded_sources else None
    annotations = results.read_annotations(db, session_id)

    def decode_snapshot() -> Snapshot:
        loaded, received, expired = (decode_session(encoded_sources.get(kind)) for kind in _KINDS)
        session = Sources(session_id, loaded, received, expired).merge()
        annotations.apply_to_session(session)
        mask_session(session)
        is_partial = has_code(session.warnings, "ContentExpired")
        return Snapshot(session, read_at, verdicts, previous if is_partial else None)

    return decode_snapshot


def _fetch_encoded_sources(db: Connection, session_id: str) -> dict[str, bytes]:
    return dict(db.execute("SELECT kind, data FROM sources WHERE session_id = ?", [session_id]))


def _get_next_time(db: Connection, session_id: str) -> int:
    """Return now, or a time after the session's stored times if the clock was set back."""
    latest = fetch_value(
        db,
        "SELECT max(changed_at, coalesce(read_at, 0)) "
        "FROM sessions LEFT JOIN detections USING (session_id) WHERE session_id = ?",
        session_id,
    )
    return max(time.time_ns(), int(latest or 0) + 1)


def read_origin(db: Connection, session_id: str) -> Origin:
    is_received = fetch_value(
        db, "SELECT received_at IS NOT NULL FROM sessions WHERE session_id = ?", session_id
    )
    return {None: Origin.NOBODY, 0: Origin.LOAD, 1: Origin.INTAKE}[is_received]


def list_session_ids(db: Connection, after: str, limit: int) -> list[str]:
    statement = "SELECT session_id FROM sessions WHERE session_id > ? ORDER BY 1 LIMIT ?"
    return fetch_column(db, statement, after, limit)


def needs_file_version(db: Connection, session_id: str, version: str) -> bool:
    """Whether the session is not forgotten, and ``version`` is not the last one from its files."""
    return not db.execute(
        "SELECT 1 FROM sessions WHERE session_id = ? AND file_version = ? "
        "UNION ALL SELECT 1 FROM forgotten_sessions WHERE id_hash = ?",
        [session_id, version, hash_key(session_id)],
    ).fetchall()


def load_file_version(db: Connection, session: Session, version: str) -> None:
    # Check again, because `forget` may have run while the session was being read.
    if needs_file_version(db, session.id, version):
        load_session(db, session)
        if session.score_notes:
            # The user may have annotated the session since it was exported.
            notes = Annotations.from_score_notes(session)
            results.annotate_session(
                db, session.id, notes.merge(results.read_annotations(db, session.id))
            )
        db.execute(
            "UPDATE sessions SET file_version = ? WHERE session_id = ?", [version, session.id]
        )


def load_session(db: Connection, session: Session) -> bool:
    db.execute("DELETE FROM forgotten_sessions WHERE id_hash = ?", [hash_key(session.id)])
    sources = _read_sources(db, session.id)
    sources.replace_loaded(session)
    return _write_sources(db, sources, session, compute_fingerprint(session))


def write_received_session(
    db: Connection,
    lease: BuildLease,
    built: Session | Error,
    fingerprint: str,
    received_at: int | None,
    anchor: tuple[str, str] | None = None,
) -> None:
    check_lease(db, lease)
    sources = _read_sources(db, lease.session_id, needs_received=False)
    if sources.has_unrecorded_calls:
        _set_refusal(db, lease.session_id, PARTIAL_REFUSAL)
        return
    refusal = [built.reason, str(built)] if isinstance(built, Error) else None
    session = Session(lease.session_id) if isinstance(built, Error) else built
    sources.replace_received(session, received_at, refusal, anchor)
    _write_sources(db, sources, session, fingerprint)


def mark_build_failed(db: Connection, lease: BuildLease, error: Error) -> bool:
    check_lease(db, lease)
    if read_origin(db, lease.session_id) is Origin.NOBODY:
        write_received_session(db, lease, error, str(error), lease.taken_at)
    else:
        _set_refusal(db, lease.session_id, [error.reason, str(error)])
    return True


def withdraw_session(db: Connection, lease: BuildLease) -> bool:
    session_id = lease.session_id
    if read_origin(db, session_id) is Origin.INTAKE:
        check_lease(db, lease)
        remove_received_calls(db, session_id)
        # The flag stays until a build finishes, so that the next holder withdraws the analyses.
        db.execute("UPDATE builds SET is_withdrawn = TRUE WHERE session_id = ?", [session_id])
    return bool(fetch_value(db, "SELECT is_withdrawn FROM builds WHERE session_id = ?", session_id))


def remove_received_calls(db: Connection, session_id: str) -> Counter[str]:
    """Delete what the intake wrote: the whole session, unless ``load`` wrote a part of it."""
    sources = _read_sources(db, session_id, needs_received=False)
    if not sources.loaded:
        return delete_session(db, session_id)
    _write_sources(db, Sources(session_id, loaded=sources.loaded, anchor=sources.anchor))
    return Counter()


def delete_session(db: Connection, session_id: str) -> Counter[str]:
    """Delete the session's calls and results, and count them."""
    row = db.execute(
        """
        SELECT 1 AS session, call_count AS call,
          (SELECT count(*) FROM detections WHERE session_id = ?1) AS report,
          (SELECT count(*) FROM evaluations WHERE session_id = ?1) AS evaluation,
          (SELECT count(*) FROM annotations WHERE session_id = ?1) AS annotation
        FROM sessions WHERE session_id = ?1
        """,
        [session_id],
    ).fetchone()
    db.execute("DELETE FROM sessions WHERE session_id = ?", [session_id])
    return +Counter(dict(row or {}))


def expire_received_calls(db: Connection, session_id: str) -> None:
    sources = _read_sources(db, session_id)
    sources.expire_received()
    _write_sources(db, sources, marks_changed=False)


def _read_sources(db: Connection, session_id: str, *, needs_received: bool = True) -> Sources:
    row = db.execute(
        """
        SELECT received_at, refusal, anchor, sessions.has_expired OR builds.has_expired
        FROM (SELECT ? AS session_id)
          LEFT JOIN sessions USING (session_id) LEFT JOIN builds USING (session_id)
        """,
        [session_id],
    ).fetchone()
    received_at, refusal, anchor, has_expired = row
    encoded_sources = _fetch_encoded_sources(db, session_id)
    if not (needs_received or has_expired):
        encoded_sources.pop("received", None)
    loaded, received, expired = (decode_session(encoded_sources.get(kind)) for kind in _KINDS)
    return Sources(
        session_id,
        loaded,
        received,
        expired,
        received_at=received_at,
        refusal=refusal and json.loads(refusal),
        anchor=anchor and tuple(json.loads(anchor)),
        has_expired=bool(has_expired),
    )


def _write_sources(
    db: Connection,
    sources: Sources,
    source: Session | None = None,
    fingerprint: str = "",
    *,
    marks_changed: bool = True,
) -> bool:
    """Store ``sources``, and return whether their merge differs from the stored session.

    ``fingerprint`` is that of ``source``, and is reused if there is nothing to merge it with.
    """
    session_id, session = sources.session_id, sources.merge()
    if session is not source:
        fingerprint = compute_fingerprint(session)
    refusal = sources.refusal and json.dumps(sources.refusal)
    db.execute("INSERT OR IGNORE INTO sessions (session_id) VALUES (?)", [session_id])
    row = results.fetch_session_row(db, session_id)
    is_changed = bool((row["fingerprint"], row["refusal"]) != (fingerprint, refusal))
    db.execute(
        """
        UPDATE sessions SET fingerprint = ?, call_count = ?, size = ?, received_at = ?, refusal = ?,
          anchor = ?, has_expired = ?, environment = ?, split_from = coalesce(?, split_from)
        WHERE session_id = ?
        """,
        [
            fingerprint,
            len(session.calls),
            session.size,
            sources.received_at,
            refusal,
            sources.anchor and json.dumps(sources.anchor),
            sources.has_expired or bool(sources.expired),
            compute_labels(session, LabelSettings.load().attributes).labels.get(ENVIRONMENT),
            _find_plain_id(session),
            session_id,
        ],
    )
    db.execute("DELETE FROM sources WHERE session_id = ?", [session_id])
    for kind in _KINDS:
        if data := encode_session(getattr(sources, kind)):
            db.execute("INSERT INTO sources VALUES (?, ?, ?)", [session_id, kind, data])
    db.executemany(
        "INSERT OR IGNORE INTO session_groups VALUES (?, ?)",
        [(session_id, hash_key(f"trace {trace}")) for trace in (source or session).trace_ids],
    )
    if is_changed and marks_changed:
        mark_changed(db, session_id)
    return is_changed


def _find_plain_id(session: Session) -> str | None:
    """Return the session id that ``session`` was split from by environment, if any."""
    prefixes = (session.id[:index] for index, char in enumerate(session.id) if char == SEPARATOR)
    return next((p for p in prefixes if format_split_warning(p) in session.warnings), None)


def _set_refusal(db: Connection, session_id: str, refusal: list[str]) -> None:
    db.execute(
        "INSERT INTO sessions (session_id, refusal) VALUES (?1, ?2) "
        "ON CONFLICT DO UPDATE SET refusal = ?2",
        [session_id, json.dumps(refusal)],
    )
    mark_changed(db, session_id)


def mark_changed(db: Connection, session_id: str) -> None:
    db.execute(
        "UPDATE sessions SET changed_at = ? WHERE session_id = ?",
        [_get_next_time(db, session_id), session_id],
    )
    results.update_staleness(db, [session_id])
    enqueue_analysis(db, session_id)
