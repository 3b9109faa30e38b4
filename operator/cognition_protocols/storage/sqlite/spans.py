"""Stores received records, links their groups to sessions, and queues the sessions' builds."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from sqlite3 import Connection
from uuid import uuid4

from cognition_protocols.storage.model import (
    LEASE_SECONDS,
    NO_CANDIDATE_RANK,
    AnswerLink,
    BuildLease,
    Chunk,
    LeaseLost,
    Schedule,
    SplitState,
    Tombstone,
    hash_key,
)
from cognition_protocols.storage.sqlite.database import (
    IN_ARRAY,
    fetch_column,
    fetch_value,
    get_time_ms,
    to_json_array,
)
from cognition_protocols.storage.sqlite.results import update_staleness
from cognition_protocols.traces.environments import SEPARATOR
from cognition_protocols.traces.fragments import FOLLOWER_RANK, Leader, resolve_leader_chains

IMMEDIATELY = Schedule(0, 0)
#: Whether no group feeds the session of a row of ``builds``.
HAS_NO_GROUPS = "NOT EXISTS (SELECT 1 FROM feeds WHERE feeds.session_id = builds.session_id)"
END_LEASE = "holder = NULL, leased_until = NULL, lost_lease_count = NULL"
# A build reads the whole session. With geometrically growing intervals between early builds, their
# total cost is linear in the session's length.
_FIRST_EARLY_INTERVAL_MS, _EARLY_INTERVAL_FACTOR = 500, 1.2
_IS_HELD = "session_id = :session_id AND holder = :holder"
_SESSION_CHUNKS = "FROM feeds JOIN chunks USING (group_id) WHERE session_id = ?"


def store_chunks(
    db: Connection, chunks: Sequence[Chunk], schedule: Schedule, received_at: int | None = None
) -> list[tuple[Chunk, Tombstone]]:
    rejected, changed_ids = [], set[str]()
    received_at = received_at or get_time_ms()
    for chunk in chunks:
        group_id = hash_key(chunk.group)
        if row := db.execute(
            "SELECT forgotten_at, erased_hashes, retained_hashes FROM tombstones "
            "WHERE group_id = ? AND forgotten_at > ?",
            [group_id, chunk.filtered_at],
        ).fetchone():
            rejected.append((chunk, Tombstone(row[0], json.loads(row[1]), json.loads(row[2]))))
            continue
        rank = fetch_value(db, "SELECT rank FROM groups WHERE id = ?", group_id)
        if rank is None:
            rank = NO_CANDIDATE_RANK
            db.execute("INSERT INTO groups VALUES (?, ?)", [group_id, rank])
        if not db.execute(
            "INSERT OR IGNORE INTO chunks VALUES (?, ?, ?, ?, ?)",
            [group_id, chunk.digest, chunk.size, received_at, chunk.data],
        ).rowcount:
            continue
        # A session that loses the group has changed too.
        changed_ids.update(list_fed_sessions(db, group_id))
        if chunk.rank <= rank:
            changed_ids |= chunk.sessions
            _link_group(db, group_id, chunk.sessions, chunk.rank if chunk.rank < rank else None)
    schedule_builds(db, changed_ids, schedule)
    return rejected


def list_fed_sessions(db: Connection, group_id: str) -> list[str]:
    return fetch_column(db, "SELECT session_id FROM feeds WHERE group_id = ?", group_id)


def _link_group(
    db: Connection, group_id: str, session_ids: Iterable[str], new_rank: int | None = None
) -> int:
    """Make the group feed ``session_ids``, and only them if it has a ``new_rank``."""
    if new_rank is not None:
        db.execute("UPDATE groups SET rank = ? WHERE id = ?", [new_rank, group_id])
        db.execute("DELETE FROM feeds WHERE group_id = ?", [group_id])
    rows = [(group_id, session_id) for session_id in session_ids]
    return db.executemany("INSERT OR IGNORE INTO feeds VALUES (?, ?)", rows).rowcount


def schedule_builds(db: Connection, session_ids: Collection[str], schedule: Schedule) -> None:
    now = get_time_ms()
    quiet_at, max_delay = now + int(schedule.quiet_seconds * 1000), _to_max_delay_ms(schedule)
    db.executemany(
        """
        INSERT INTO builds (session_id, quiet_at, pending_since, due_at)
        VALUES (?1, ?2, ?3, min(?2, ?3 + ?4))
        ON CONFLICT DO UPDATE SET revision = revision + 1, quiet_at = ?2,
          pending_since = coalesce(pending_since, ?3),
          due_at = min(?2, coalesce(pending_since, ?3) + ?4)
        """,
        [(session_id, quiet_at, now, max_delay) for session_id in session_ids],
    )
    update_staleness(db, session_ids)


def _to_max_delay_ms(schedule: Schedule) -> int:
    return int(schedule.max_delay_seconds * 1000)


def get_received_size(db: Connection, session_id: str) -> int:
    return int(fetch_value(db, f"SELECT total(size) {_SESSION_CHUNKS}", session_id))


def read_chunks(db: Connection, session_id: str) -> tuple[list[bytes], int | None]:
    rows = db.execute(f"SELECT data, received_at {_SESSION_CHUNKS}", [session_id]).fetchall()
    return [row[0] for row in rows], min((row[1] for row in rows), default=None)


def lease_due_sessions(db: Connection, count: int, *, builds_early: bool) -> list[BuildLease]:
    """With ``builds_early``, a session with new records is also due at its ``early_due_at``."""
    now, holder = get_time_ms(), uuid4().hex
    rows = db.execute(
        """
        SELECT session_id, revision, builds.fingerprint,
          builds.has_expired OR coalesce(sessions.has_expired, FALSE), quiet_at > ?1
        FROM builds LEFT JOIN sessions USING (session_id)
        WHERE due_at IS NOT NULL AND coalesce(leased_until, 0) <= ?1
          AND (due_at <= ?1 OR (?3 AND early_due_at <= ?1 AND revision > built_revision))
        ORDER BY due_at LIMIT ?2
        """,
        [now, count, builds_early],
    ).fetchall()
    leases = [
        BuildLease(session_id, holder, revision, now, fingerprint, bool(is_partial), bool(is_live))
        for session_id, revision, fingerprint, is_partial, is_live in rows
    ]
    for lease in leases:
        db.execute(
            "UPDATE builds SET holder = :holder, fingerprint = NULL, "
            "lost_lease_count = coalesce(lost_lease_count + 1, 0) WHERE session_id = :session_id",
            vars(lease),
        )
        renew_lease(db, lease)
    return leases


def renew_lease(db: Connection, lease: BuildLease) -> None:
    # The lease doubles for each holder that let it expire, in case the session crashes its process.
    db.execute(
        "UPDATE builds SET leased_until = :now + (:duration << min(lost_lease_count, 8)) "
        f"WHERE {_IS_HELD}",
        vars(lease) | {"now": get_time_ms(), "duration": LEASE_SECONDS * 1000},
    )


def release_lease(db: Connection, lease: BuildLease) -> None:
    db.execute(f"UPDATE builds SET {END_LEASE} WHERE {_IS_HELD}", vars(lease))


def reclaim_leases(db: Connection) -> None:
    """End the leases of a process that has exited, unless a session may have crashed it before."""
    db.execute("UPDATE builds SET leased_until = NULL WHERE lost_lease_count = 0")


def check_lease(db: Connection, lease: BuildLease) -> None:
    if not db.execute(f"SELECT 1 FROM builds WHERE {_IS_HELD}", vars(lease)).fetchone():
        raise LeaseLost(f"the lease on building session {lease.session_id!r} was lost")


def finish_build(
    db: Connection, lease: BuildLease, fingerprint: str | None, schedule: Schedule
) -> None:
    build_count = fetch_value(
        db, "SELECT min(build_count, 100) FROM builds WHERE session_id = ?", lease.session_id
    )
    early_interval = _FIRST_EARLY_INTERVAL_MS * _EARLY_INTERVAL_FACTOR ** (build_count or 0)
    if db.execute(
        f"""
        UPDATE builds SET {END_LEASE}, fingerprint = :fingerprint, is_withdrawn = FALSE,
          built_revision = :revision, build_count = build_count + 1,
          early_due_at = :taken_at + :early_interval,
          pending_since = iif(revision = :revision AND NOT :is_live, NULL, :taken_at),
          due_at = iif(revision = :revision AND NOT :is_live,
            NULL, min(quiet_at, :taken_at + :max_delay))
        WHERE {_IS_HELD}
        """,
        vars(lease)
        | {
            "fingerprint": fingerprint,
            "max_delay": _to_max_delay_ms(schedule),
            "early_interval": int(early_interval),
        },
    ).rowcount:
        db.execute(
            "DELETE FROM builds WHERE session_id = ? AND due_at IS NULL AND fingerprint IS NULL "
            f"AND NOT has_expired AND {HAS_NO_GROUPS}",
            [lease.session_id],
        )
        update_staleness(db, [lease.session_id])


def join_traces(
    db: Connection, session_id: str, answers: Collection[AnswerLink], schedule: Schedule
) -> bool:
    # A build that read the group before it was named may be the last to write.
    db.executemany(
        """
        INSERT INTO answers SELECT id, ?, ?, ?, ? FROM groups WHERE id = ?
        ON CONFLICT DO UPDATE SET session_id = excluded.session_id, rank = excluded.rank
        WHERE excluded.rank <= rank AND (excluded.rank, excluded.session_id) != (rank, session_id)
        """,
        [
            (hash_key(key), bool(session), session, rank, hash_key(group))
            for key, group, rank, session in answers
        ],
    )
    followers = fetch_column(
        db,
        "SELECT DISTINCT group_id FROM answers JOIN groups ON id = group_id "
        f"WHERE key {IN_ARRAY} AND NOT leads AND groups.rank >= ?",
        to_json_array({hash_key(answer.key) for answer in answers}),
        FOLLOWER_RANK,
    )
    root_sessions = resolve_leader_chains(_find_leaders(db, followers))
    changed_ids: set[str] = set()
    for group_id in root_sessions.keys() & followers:
        root, session_ids = root_sessions[group_id], list_fed_sessions(db, group_id)
        # It may also feed one environment of that session.
        if [name for name in session_ids if not name.startswith(root + SEPARATOR)] != [root]:
            changed_ids.update(session_ids, [root])
            _link_group(db, group_id, [root], FOLLOWER_RANK)
    schedule_builds(db, changed_ids, schedule)
    return session_id in changed_ids


def _find_leaders(db: Connection, group_ids: list[str]) -> dict[str, Leader]:
    """Return the leader of each of ``group_ids`` that has one, and transitively of each leader."""
    leaders: dict[str, Leader] = {}
    pending_ids = list(group_ids)
    while pending_ids:
        if (group_id := pending_ids.pop()) not in leaders and (
            row := db.execute(
                """
                SELECT leader.session_id, iif(groups.rank >= ?, groups.id, '')
                FROM answers AS follower JOIN answers AS leader USING (key)
                  JOIN groups ON groups.id = leader.group_id
                WHERE follower.group_id = ? AND NOT follower.leads AND leader.leads
                ORDER BY 1, 2 LIMIT 1
                """,
                [FOLLOWER_RANK, group_id],
            ).fetchone()
        ):
            leaders[group_id] = Leader(*row)
            pending_ids.append(row[1])
    return leaders


def read_split_state(db: Connection, session_id: str) -> SplitState:
    row = db.execute(
        """
        SELECT EXISTS (SELECT 1 FROM splits WHERE session_id = ?1), (
          SELECT environment FROM sessions WHERE session_id = ?1 AND (
            builds.has_expired OR received_at IS NULL
            OR EXISTS (SELECT 1 FROM sources WHERE session_id = ?1 AND kind != 'received')))
        FROM builds WHERE session_id = ?1
        """,
        [session_id],
    ).fetchone()
    return SplitState(bool(row[0]), row[1] or "") if row else SplitState()


def link_environments(
    db: Connection, session_id: str, groups_by_session: Mapping[str, Collection[str]]
) -> None:
    """The groups also keep feeding ``session_id``, whose builds assign each new group."""
    for qualified_id, groups in groups_by_session.items():
        db.execute(
            "INSERT OR IGNORE INTO splits SELECT session_id, ? FROM builds WHERE session_id = ?",
            [qualified_id, session_id],
        )
        if sum(
            _link_group(db, group_id, [qualified_id])
            for group_id in map(hash_key, groups)
            if session_id in list_fed_sessions(db, group_id)
        ):
            schedule_builds(db, [qualified_id], IMMEDIATELY)
