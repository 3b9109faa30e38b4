"""Buffer fragments on disk, so that memory use does not grow with the number of files."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import replace
from itertools import groupby, starmap
from operator import attrgetter, itemgetter
from typing import Any

from msgspec import Struct

from cognition_protocols.base.errors import SessionTooLarge
from cognition_protocols.base.settings import Limits
from cognition_protocols.traces.fragments import (
    FOLLOWER_RANK,
    Claim,
    Leader,
    SessionIdCandidate,
    TraceFormat,
    TraceFragment,
    assign_group,
    deduplicate_fragments,
    resolve_leader_chains,
)
from cognition_protocols.traces.spill import SpillFile, SpillLocation, read_spilled_value

# A `fragment` row stands for a slice of a spilled batch, and has the key of its first fragment.
_TABLES = """
CREATE TABLE fragment (
  grp TEXT, key TEXT, format INTEGER, calls INTEGER, size INTEGER, parent TEXT,
  named TEXT, named_rank INTEGER, named_time REAL,
  spill_key INTEGER, spill_start INTEGER, spill_end INTEGER,
  batch_start INTEGER, batch_end INTEGER, file INTEGER, session TEXT
);
CREATE INDEX fragment_group ON fragment (grp, key);
CREATE INDEX fragment_session ON fragment (session) WHERE session IS NOT NULL;
CREATE TABLE candidate (
  grp TEXT, session TEXT, rank INTEGER, time REAL, PRIMARY KEY (grp, session, rank, time)
) WITHOUT ROWID;
CREATE TABLE leader (link TEXT, grp TEXT, key TEXT);
CREATE TABLE follower (link TEXT, grp TEXT, PRIMARY KEY (link, grp)) WITHOUT ROWID;
CREATE TABLE claim (format INTEGER, session TEXT, rank INTEGER, time REAL, keys TEXT, file INTEGER);
CREATE INDEX claim_session ON claim (session);
CREATE TABLE lost (session TEXT, format INTEGER, key TEXT, winner TEXT, file INTEGER);
CREATE INDEX lost_session ON lost (session);
"""
# The limits of a batch, in fragments and in characters. A larger fragment is stored alone.
_MAX_BATCH_LENGTH, _MAX_BATCH_SIZE = 128, 256 * 1024
_MAX_BUFFERED_ROWS = 500
#: The maximum number of spans that instrumentations are assumed to record for one call.
_MAX_SPANS_PER_CALL = 4
_INSERT_FRAGMENT = f"INSERT INTO fragment VALUES ({'?, ' * 15}NULL)"
# Each follower group with its minimum ``Leader``.
_FOLLOWED = """
CREATE TABLE followed AS
WITH led AS (
  SELECT link, session,
    iif((SELECT min(rank) FROM candidate WHERE grp = leader.grp) > ?, grp, '') AS unnamed
  FROM leader JOIN fragment USING (grp, key) WHERE session IS NOT NULL
), least AS (
  SELECT *, row_number() OVER (PARTITION BY link ORDER BY session, unnamed) AS position FROM led
)
SELECT grp, session, unnamed FROM (
  SELECT grp, session, unnamed, row_number() OVER (PARTITION BY grp ORDER BY session, unnamed) AS n
  FROM least JOIN follower USING (link) WHERE position = 1
) WHERE n = 1
"""
_FOLLOWING_LEADERS = "SELECT * FROM followed WHERE grp IN (SELECT unnamed FROM followed)"
_FOLLOWER_CANDIDATES = """
SELECT * FROM candidate
WHERE grp IN (SELECT grp FROM follower WHERE link IN (SELECT link FROM leader))
ORDER BY grp
"""
# Nearly every group has candidates for only one session, which leaves nothing to decide.
_ASSIGN_UNCONTESTED = """
UPDATE fragment SET session = only.session FROM (
  SELECT grp, min(session) AS session FROM candidate GROUP BY grp HAVING min(session) = max(session)
) AS only WHERE fragment.grp = only.grp
"""
_CONTESTED_CANDIDATES = """
SELECT * FROM candidate
WHERE grp IN (SELECT grp FROM candidate GROUP BY grp HAVING min(session) < max(session))
ORDER BY grp
"""
_FIND_LOST_CLAIMS = """
WITH claimed AS NOT MATERIALIZED (
  SELECT session, format, value AS key, rank, time, file FROM claim, json_each(keys)
), contested AS (
  SELECT *,
    first_value(session) OVER (PARTITION BY format, key ORDER BY rank, time, session) AS winner
  FROM claimed
  WHERE key IN (SELECT key FROM claimed GROUP BY key HAVING min(session) < max(session))
)
INSERT INTO lost SELECT session, format, key, winner, file FROM contested WHERE session != winner
"""
# A session also appears in each file that copies its records.
_ADD_COPYING_FILES = """
INSERT INTO fragment (session, file) SELECT winner, file FROM lost
GROUP BY winner, file ORDER BY winner
"""
_SESSIONS = """
SELECT min(file), session FROM fragment WHERE session IS NOT NULL
GROUP BY session ORDER BY min((file << 32) + rowid)
"""
_BATCHES = """
SELECT format, spill_key, spill_start, spill_end, batch_start, batch_end FROM fragment
WHERE session = ? AND spill_key IS NOT NULL ORDER BY rowid
"""

type _Row = tuple[Any, ...]
#: The location of a batch of fragments, and the start and end indices of a slice of it.
type _BatchSlice = tuple[SpillLocation, int, int]
#: The bodies of a session's fragments, by the index of their format.
type Bodies = dict[int, list[Any]]


class _Rows(Struct):
    """Rows for each table of the spool, without their file."""

    candidates: set[_Row] = set()
    fragments: list[_Row] = []
    leaders: list[_Row] = []
    followers: list[_Row] = []
    claims: list[tuple[int, Claim]] = []


class SpoolWriter:
    """Writes the fragments of one file, and the rows that describe them, to ``spill_file``."""

    def __init__(self, spill_file: SpillFile, max_size: int) -> None:
        self._spill_file, self._max_size = spill_file, max_size
        self._rows = _Rows()
        self._row_locations: list[SpillLocation] = []
        #: Consecutive fragments of one group. They are pickled faster together.
        self._batch: list[TraceFragment] = []
        self._batch_group, self._batch_size = "", 0
        self._batch_format, self._is_batch_indivisible = -1, False

    def add_items(
        self,
        items: Iterable[TraceFragment | SessionIdCandidate | Claim],
        format_index: int,
        reader: TraceFormat,
    ) -> None:
        if format_index != self._batch_format:
            self._write_batch()
            self._batch_format = format_index
            self._is_batch_indivisible = reader.has_indivisible_groups
        for item in items:
            if isinstance(item, TraceFragment):
                if (
                    item.group != self._batch_group
                    or self._batch_size + item.size > _MAX_BATCH_SIZE
                ):
                    self._write_batch()
                    self._batch_group = item.group
                # An oversized body is not stored: its session is rejected before it is loaded.
                self._batch.append(replace(item, body=None) if item.size > self._max_size else item)
                self._batch_size += item.size
                is_full = (
                    self._batch_size > _MAX_BATCH_SIZE or len(self._batch) == _MAX_BATCH_LENGTH
                )
                if is_full or not reader.allows_batching:
                    self._write_batch()
            elif isinstance(item, Claim):
                self._rows.claims.append((format_index, item))
            else:
                self._rows.candidates.add((item.group, item.session, item.rank, item.time))

    def finish(self) -> list[SpillLocation]:
        """Write what is buffered, and return the locations of all rows."""
        self._write_batch()
        self._write_rows()
        return self._row_locations

    def _write_batch(self) -> None:
        if not (batch := self._batch):
            return
        self._batch, self._batch_size = [], 0
        location = self._spill_file.put(batch)
        step = len(batch) if self._is_batch_indivisible else 1
        for start in range(0, len(batch), step):
            self._add_row(batch[start : start + step], (*location, start, start + step))
        if len(self._rows.fragments) >= _MAX_BUFFERED_ROWS:
            self._write_rows()

    def _add_row(self, fragments: list[TraceFragment], location_columns: _Row) -> None:
        first, rows, calls, size = fragments[0], self._rows, 0, 0
        for fragment in fragments:
            calls, size = calls + fragment.calls, size + fragment.size
            if fragment.leads:
                rows.leaders.append((fragment.leads, first.group, first.key))
            if fragment.follows:
                rows.followers.append((fragment.follows, first.group))
        named: _Row = (None, None, None)
        if candidate := first.candidate:
            named = candidate.session, candidate.rank, candidate.time
            rows.candidates.add((candidate.group, *named))
        header = first.group, first.key, self._batch_format, calls, size, first.parent
        rows.fragments.append((*header, *named, *location_columns))

    def _write_rows(self) -> None:
        self._row_locations.append(self._spill_file.put(self._rows))
        self._rows = _Rows()


def encode_links(row_locations: Iterable[SpillLocation]) -> str:
    """Return a JSON array with a hash of each id by which a file's rows can join another file's."""
    ids: set[str] = set()
    for rows in map(read_spilled_value, row_locations):
        ids.update(name for row in rows.candidates for name in row[:2])
        ids.update(row[0] for row in (*rows.fragments, *rows.leaders, *rows.followers))
        for _, claim in rows.claims:
            ids.update(claim.keys, [claim.session])
    hashes = {hashlib.sha256(name.encode()).digest()[:7] for name in ids if name}
    return json.dumps(list(map(int.from_bytes, hashes)))


class SpooledSession(Struct):
    """The location of a session's fragments. Any process with the spill files can load it."""

    id: str
    #: The recorded call count and text length, including duplicates.
    calls: int
    size: int
    #: The locations of the fragments, and the keys of the claims won, by format index.
    locations: dict[int, list[_BatchSlice]] = {}
    won_keys: dict[int, set[str]] = {}
    warnings: list[str] = []

    def load_bodies(self) -> Bodies:
        """Return the bodies without duplicates, in insertion order."""
        return {
            index: [
                *(fragment.body for fragment in deduplicate_fragments(_load_fragments(locations))),
                *self.won_keys.get(index, ()),
            ]
            for index, locations in self.locations.items()
        }

    def check_limits(self, limits: Limits) -> None:
        """Raise SessionTooLarge if it exceeds ``limits``, with at most one batch in memory."""
        try:
            limits.check_session(self.id, calls=self.calls // _MAX_SPANS_PER_CALL, size=self.size)
        except SessionTooLarge:
            for calls, size in self._iter_distinct_totals():
                limits.check_session(self.id, calls=calls // _MAX_SPANS_PER_CALL, size=size)

    def _iter_distinct_totals(self) -> Iterator[tuple[int, int]]:
        """Yield the running totals of the calls and the text length, without duplicates."""
        total_calls = total_size = 0
        for locations in self.locations.values():
            counted: dict[str, tuple[int, int]] = {}
            for fragment in _load_fragments(locations):
                calls, size = counted.get(fragment.key, (0, 0))
                counted[fragment.key] = max(calls, fragment.calls), max(size, fragment.size)
                total_calls += max(fragment.calls - calls, 0)
                total_size += max(fragment.size - size, 0)
                yield total_calls, total_size


def _load_fragments(slices: Iterable[_BatchSlice]) -> Iterator[TraceFragment]:
    for location, batch_slices in groupby(slices, itemgetter(0)):
        batch = read_spilled_value(location)
        for _, start, end in batch_slices:
            yield from batch[start:end]


class Spool:
    """Fragments in private temporary files, which are removed however the process exits."""

    def __init__(self) -> None:
        #: Holds the fragment bodies, and the spilled lists that they refer to.
        self.spill_file = SpillFile()
        # Callers may request each session from a different thread, but never concurrently.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_TABLES)

    def close(self) -> None:
        self._db.close()
        self.spill_file.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._db:
            yield

    def insert_rows(self, row_locations: Iterable[SpillLocation], file: int) -> None:
        insert = self._db.executemany
        for rows in map(read_spilled_value, row_locations):
            insert("INSERT OR IGNORE INTO candidate VALUES (?, ?, ?, ?)", rows.candidates)
            insert(_INSERT_FRAGMENT, [(*row, file) for row in rows.fragments])
            insert("INSERT INTO leader VALUES (?, ?, ?)", rows.leaders)
            insert("INSERT OR IGNORE INTO follower VALUES (?, ?)", rows.followers)
            insert(
                "INSERT INTO claim VALUES (?, ?, ?, ?, ?, ?)",
                [
                    (index, claim.session, claim.rank, claim.time, json.dumps(claim.keys), file)
                    for index, claim in rows.claims
                ],
            )

    def assign_sessions(self) -> int:
        """Assign each fragment a session and return the session count. Call after all inserts."""
        with self._db:
            self._db.execute(_ASSIGN_UNCONTESTED)
            self._assign_groups(_CONTESTED_CANDIDATES)
            self._link_followers()
            self._assign_groups(_FOLLOWER_CANDIDATES)
            self._db.execute(_FIND_LOST_CLAIMS)
            self._db.execute(_ADD_COPYING_FILES)
        return int(self._db.execute("SELECT count(DISTINCT session) FROM fragment").fetchone()[0])

    def _link_followers(self) -> None:
        self._db.execute(_FOLLOWED, (FOLLOWER_RANK,))
        # Only groups that both lead and follow are loaded into memory, and those are rare.
        intermediate_leaders = self._db.execute(_FOLLOWING_LEADERS)
        ends = resolve_leader_chains(
            {group: Leader(*leader) for group, *leader in intermediate_leaders}
        )
        self._db.executemany(
            "INSERT OR IGNORE INTO candidate VALUES (?, ?, ?, 0)",
            (
                (group, ends.get(unnamed, session), FOLLOWER_RANK)
                for group, session, unnamed in self._db.execute("SELECT * FROM followed")
            ),
        )

    def _assign_groups(self, query: str) -> None:
        for group, candidates in groupby(
            starmap(SessionIdCandidate, self._db.execute(query)), attrgetter("group")
        ):
            assignment = assign_group(candidates, self._iter_fragment_headers(group))
            update = "UPDATE fragment SET session = ? WHERE grp = ?"
            self._db.execute(update, (assignment.session, group))
            self._db.executemany(
                f"{update} AND key = ?",
                ((session, group, key) for key, session in assignment.exceptions.items()),
            )

    def _iter_fragment_headers(self, group: str) -> Iterator[TraceFragment]:
        query = (
            "SELECT key, calls, parent, named, named_rank, named_time FROM fragment WHERE grp = ?"
        )
        for key, calls, parent, *named in self._db.execute(query, (group,)):
            candidate = SessionIdCandidate(group, *named) if named[0] else None
            yield TraceFragment(group, key, None, calls, parent=parent, candidate=candidate)

    def iter_session_ids(self) -> Iterator[tuple[int, str]]:
        """Return the first file and the id of each session, in order of first appearance."""
        return self._db.execute(_SESSIONS)

    def measure_sessions(self) -> tuple[int, int]:
        query = "SELECT total(calls), total(size) FROM fragment WHERE session IS NOT NULL"
        calls, size = self._db.execute(query).fetchone()
        return int(calls), int(size)

    def list_files(self, session: str) -> list[int]:
        query = "SELECT DISTINCT file FROM fragment WHERE session = ? ORDER BY file"
        return [file for (file,) in self._db.execute(query, (session,))]

    def locate_session(self, session_id: str) -> SpooledSession:
        def select(query: str) -> sqlite3.Cursor:
            return self._db.execute(query, (session_id,))

        totals = select("SELECT total(calls), total(size) FROM fragment WHERE session = ?")
        calls, size = map(int, totals.fetchone())
        session = SpooledSession(session_id, calls, size)
        for row in select(_BATCHES):
            slices, location, (start, end) = (
                session.locations.setdefault(row[0], []),
                row[1:4],
                row[4:],
            )
            if slices and slices[-1][0] == location and slices[-1][2] == start:
                start = slices.pop()[1]
            slices.append((location, start, end))
        for index, keys in select("SELECT format, keys FROM claim WHERE session = ?"):
            session.won_keys.setdefault(index, set()).update(json.loads(keys))
        for index, key in select("SELECT format, key FROM lost WHERE session = ?"):
            session.won_keys[index].discard(key)
        return session
