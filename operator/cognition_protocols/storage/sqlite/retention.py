"""Deletes stored content when it expires, and whole sessions for ``forget``."""

import json
from collections import Counter
from dataclasses import replace
from sqlite3 import Connection

from cognition_protocols.storage.model import (
    EXPIRY_GRACE_SECONDS,
    AnswerLink,
    ChunkFilter,
    DeletionResult,
    FilteredGroup,
    LinkExtractor,
    Origin,
    hash_key,
)
from cognition_protocols.storage.sqlite import sessions, spans
from cognition_protocols.storage.sqlite.database import (
    IN_ARRAY,
    fetch_column,
    fetch_value,
    get_time_ms,
    to_json_array,
)
from cognition_protocols.storage.sqlite.spans import END_LEASE, HAS_NO_GROUPS, IMMEDIATELY
from cognition_protocols.traces.fragments import FOLLOWER_RANK

_CHUNK_BATCH_SIZE, _SESSION_BATCH_SIZE = 2000, 20
#: A VACUUM rewrites the whole file, so expiry, which is continuous, causes at most one a day.
_EXPIRY_VACUUM_DELAY_MS = 24 * 3600 * 1000


def expire_chunks(db: Connection, keep_seconds: float) -> bool:
    group_ids = fetch_column(
        db,
        "DELETE FROM chunks WHERE rowid IN "
        "(SELECT rowid FROM chunks WHERE received_at < ? LIMIT ?) RETURNING group_id",
        get_time_ms() - int(keep_seconds * 1000),
        _CHUNK_BATCH_SIZE,
    )
    if not group_ids:
        return False
    groups = to_json_array(set(group_ids))
    session_ids = to_json_array(
        fetch_column(db, f"SELECT DISTINCT session_id FROM feeds WHERE group_id {IN_ARRAY}", groups)
    )
    db.execute(
        f"DELETE FROM groups WHERE id {IN_ARRAY} "
        "AND NOT EXISTS (SELECT 1 FROM chunks WHERE group_id = id)",
        [groups],
    )
    for table in ("builds", "sessions"):
        db.execute(
            f"UPDATE {table} SET has_expired = TRUE WHERE session_id {IN_ARRAY}", [session_ids]
        )
    db.execute(
        f"DELETE FROM builds WHERE session_id {IN_ARRAY} AND holder IS NULL "
        f"AND (fingerprint IS NULL OR due_at IS NULL) AND {HAS_NO_GROUPS}",
        [session_ids],
    )
    _schedule_vacuum(db, _EXPIRY_VACUUM_DELAY_MS)
    return len(group_ids) == _CHUNK_BATCH_SIZE


def expire_calls(db: Connection, keep_seconds: float) -> bool:
    now = get_time_ms()
    session_ids = fetch_column(
        db,
        "SELECT session_id FROM sessions WHERE received_at < ? AND changed_at / 1e6 < ? LIMIT ?",
        now - keep_seconds * 1000,
        now - min(keep_seconds, EXPIRY_GRACE_SECONDS) * 1000,
        _SESSION_BATCH_SIZE,
    )
    for session_id in session_ids:
        sessions.expire_received_calls(db, session_id)
    if session_ids:
        _schedule_vacuum(db, _EXPIRY_VACUUM_DELAY_MS)
    return len(session_ids) == _SESSION_BATCH_SIZE


def _schedule_vacuum(db: Connection, delay_ms: int) -> None:
    db.execute("INSERT INTO pending_vacuums (due_at) VALUES (?)", [get_time_ms() + delay_ms])


def forget_session(
    db: Connection,
    session_id: str,
    filter_chunks: ChunkFilter,
    extract_links: LinkExtractor,
    *,
    dry_run: bool,
) -> DeletionResult:
    origin = sessions.read_origin(db, session_id)
    split_ids = fetch_column(
        db,
        "SELECT qualified_id FROM splits WHERE session_id = ?1 "
        "UNION SELECT session_id FROM sessions WHERE split_from = ?1 ORDER BY 1",
        session_id,
    )
    deleted_ids = [session_id, *split_ids]
    recorded_groups = fetch_column(
        db,
        f"SELECT group_id FROM session_groups WHERE session_id {IN_ARRAY}",
        to_json_array(deleted_ids),
    )
    named_ids = _join_pending_groups(db, session_id, extract_links)
    counts, enclosing_sessions = _delete_records(db, session_id, filter_chunks)
    for group_id in recorded_groups:
        if not fetch_value(
            db,
            "SELECT 1 FROM groups WHERE id = ?1 UNION SELECT 1 FROM tombstones WHERE group_id = ?1",
            group_id,
        ):
            _write_tombstone(db, group_id, session_id, FilteredGroup())
    aliases = _remove_aliases(db, named_ids - set(deleted_ids))
    for alias in aliases:
        counts += sessions.remove_received_calls(db, alias)
    for deleted_id in deleted_ids:
        counts += sessions.delete_session(db, deleted_id)
        db.execute("INSERT OR IGNORE INTO forgotten_sessions VALUES (?)", [hash_key(deleted_id)])
        db.execute(f"DELETE FROM builds WHERE session_id = ? AND {HAS_NO_GROUPS}", [deleted_id])
        # If the row remains, end its lease, so that a running build cannot write what it has read.
        db.execute(
            f"UPDATE builds SET {END_LEASE}, fingerprint = NULL WHERE session_id = ?", [deleted_id]
        )
    if counts:
        _schedule_vacuum(db, 0)
    if dry_run:
        db.rollback()
    return DeletionResult(origin, counts, enclosing_sessions, aliases + split_ids)


def _list_groups(db: Connection, session_id: str) -> set[str]:
    return set(fetch_column(db, "SELECT group_id FROM feeds WHERE session_id = ?", session_id))


def _read_group(db: Connection, group_id: str) -> list[bytes]:
    return fetch_column(db, "SELECT data FROM chunks WHERE group_id = ?", group_id)


def _join_pending_groups(db: Connection, session_id: str, extract_links: LinkExtractor) -> set[str]:
    """Join the unbuilt groups that belong to the session. Return the ids that its groups name."""
    named_ids, seen_groups = set[str](), set[str]()
    pending_answers: list[AnswerLink] | None = None
    while group_ids := _list_groups(db, session_id) - seen_groups:
        seen_groups |= group_ids
        answers: set[AnswerLink] = set()
        for links in (extract_links(_read_group(db, group_id)) for group_id in group_ids):
            answers |= links.answers
            named_ids |= links.session_ids
        if not (leading_keys := {answer.key for answer in answers if answer.session}):
            continue
        if pending_answers is None:
            unbuilt_groups = fetch_column(
                db,
                "SELECT id FROM builds JOIN feeds USING (session_id) JOIN groups ON id = group_id "
                "WHERE due_at IS NOT NULL AND rank >= ?",
                FOLLOWER_RANK,
            )
            pending_answers = [
                answer
                for group_id in set(unbuilt_groups) - seen_groups
                for answer in extract_links(_read_group(db, group_id)).answers
            ]
        answers.update(answer for answer in pending_answers if answer.key in leading_keys)
        spans.join_traces(db, session_id, answers, IMMEDIATELY)
    return named_ids


def _delete_records(
    db: Connection, session_id: str, filter_chunks: ChunkFilter
) -> tuple[Counter[str], set[str]]:
    """Delete the session's records. Return their counts, and the sessions that own any others."""
    counts, enclosing_sessions = Counter[str](), set[str]()
    for group_id in _list_groups(db, session_id):
        fed_ids = spans.list_fed_sessions(db, group_id)
        filtered = filter_chunks(_read_group(db, group_id)) if fed_ids[1:] else FilteredGroup()
        if filtered.owners:
            enclosing_sessions |= filtered.owners
            continue
        chunk_count, received_at = db.execute(
            "SELECT count(*), min(received_at) FROM chunks WHERE group_id = ?", [group_id]
        ).fetchone()
        counts.update({"trace": 1, "chunk": chunk_count})
        db.execute("DELETE FROM groups WHERE id = ?", [group_id])
        forgotten_at = _write_tombstone(db, group_id, session_id, filtered)
        if filtered.remainder:
            remainder = replace(filtered.remainder, filtered_at=forgotten_at)
            spans.store_chunks(db, [remainder], IMMEDIATELY, received_at)
        # These are subagents, which were never sessions.
        db.execute(
            f"DELETE FROM builds WHERE session_id {IN_ARRAY} "
            f"AND fingerprint IS NULL AND due_at IS NULL AND {HAS_NO_GROUPS}",
            [to_json_array(fed_ids)],
        )
    return counts, enclosing_sessions


def _write_tombstone(
    db: Connection, group_id: str, session_id: str, filtered: FilteredGroup
) -> int:
    """Write the group's tombstone, and return its ``forgotten_at``."""
    previous = db.execute("SELECT * FROM tombstones WHERE group_id = ?", [group_id]).fetchone()
    forgotten_at = max(get_time_ms(), previous["forgotten_at"] + 1 if previous else 0)
    erased_hashes = json.loads(previous["erased_hashes"]) if previous else []
    erased_hashes += sorted(map(hash_key, {session_id, *filtered.erased_keys}))
    db.execute(
        "REPLACE INTO tombstones VALUES (?, ?, ?, ?)",
        [
            group_id,
            forgotten_at,
            to_json_array(erased_hashes if filtered.retained_keys else []),
            to_json_array(sorted(map(hash_key, filtered.retained_keys))),
        ],
    )
    return forgotten_at


def _remove_aliases(db: Connection, session_ids: set[str]) -> list[str]:
    """Dequeue those of ``session_ids`` that have no groups. Return the ones still to withdraw."""
    # An id with expired records was a separate session.
    rows = db.execute(
        f"""
        DELETE FROM builds WHERE session_id {IN_ARRAY} AND NOT has_expired AND {HAS_NO_GROUPS}
          AND NOT EXISTS (
            SELECT 1 FROM sessions WHERE session_id = builds.session_id AND sessions.has_expired)
        RETURNING session_id, is_withdrawn
        """,
        [to_json_array(session_ids)],
    ).fetchall()
    return sorted(
        alias
        for alias, is_withdrawn in rows
        if (origin := sessions.read_origin(db, alias)) is Origin.INTAKE
        or (is_withdrawn and origin is Origin.NOBODY)
    )
