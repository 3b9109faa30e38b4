"""Detects that a session has changed since its analysis, and that results have changed.

Staleness is known only for sessions that ``load`` or the intake wrote: the platform does not record
when it writes.
"""

import math
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from neo4j import AsyncTransaction

from cognition_protocols.storage.model import VersionUpdate
from cognition_protocols.storage.neo4j import schema
from cognition_protocols.storage.neo4j.connection import Connection, fetch_rows

#: Whether ``session`` was written after an analysis read it.
IS_OUTDATED = """
any(changedAt IN [(session)<-[:loadOf]-(marker) | marker.changedAt]
  WHERE any(readAt IN [(session)<-[:detectionOf|evaluationOf]-(analysis) | analysis.readAt]
    WHERE readAt < changedAt))
"""
#: Whether ``session`` is outdated, or has received records that are not built yet. A scan of
#: summaries applies the same rule in Python, with ``fetch_unbuilt_session_ids``.
IS_STALE = f"""
coalesce({IS_OUTDATED} OR (
  EXISTS {{ (session)<-[:loadOf]-() }}
  AND head(COLLECT {{
    MATCH (feed:CognitionFeed {{id: '{schema.FEED_PREFIX}' + session.id}}) RETURN feed.dueAt
  }}) IS NOT NULL
), false)
"""
#: Whether the detection or an evaluation of ``session`` lacks one of ``$revisions``, which is a
#: value of ``list_revision_keys``.
LACKS_REVISION = """
any(key IN $revisions WHERE
  NOT key IN coalesce(head([(session)<-[:detectionOf]-(n) | n.revisions]), [])
  OR [(session)<-[:evaluationOf]-(n) WHERE key STARTS WITH n.protocol + '='
    AND key <> n.protocol + '=' + coalesce(n.revision, '') | 1] <> [])
"""

_SET_CHANGED_AT = """
WITH datetime.realtime() AS now
MATCH (marker:CognitionLoad {id: $marker})
SET marker.changedAt = now.epochSeconds * 1000000000 + now.nanosecond
"""
_CHECK_OUTDATED = f"MATCH (session:Session {{id: $session}}) WHERE {IS_OUTDATED} RETURN 1"
_LIST_DUE_FEEDS = "MATCH (feed:CognitionFeed) WHERE feed.dueAt IS NOT NULL RETURN collect(feed.id)"


def list_revision_keys(revisions: Mapping[str, str]) -> list[str]:
    """Encode ``revisions`` for a property, which cannot be a map."""
    return [f"{protocol}={revision}" for protocol, revision in revisions.items()]


async def mark_changed(tx: AsyncTransaction, session_id: str) -> None:
    """Set the session's change time to now.

    Call it in the transaction that changes the session, and again after the commit, because an
    analysis that read in between saw the old calls.
    """
    await fetch_rows(tx, _SET_CHANGED_AT, marker=schema.make_marker_id(session_id))


async def is_outdated(graph: Connection, session_id: str) -> bool:
    return bool(await graph.query(_CHECK_OUTDATED, session=session_id))


async def fetch_unbuilt_session_ids(graph: Connection) -> set[str]:
    """Return the ids of the sessions that have received records which are not built yet."""
    ((feed_ids,),) = await graph.query(_LIST_DUE_FEEDS)
    return {feed_id.removeprefix(schema.FEED_PREFIX) for feed_id in feed_ids}


# A report has the start time of its statement, but is visible only after the commit.
_OVERLAP = timedelta(seconds=30)
_INITIAL_SESSION_COUNT = 200
# The interval between full listings, as a multiple of the last listing's duration.
_LISTING_INTERVAL_FACTOR, _DELETION_INTERVAL_FACTOR = 20, 2

#: A number that grows with every write of a result or an annotation of ``session``.
RESULT_VERSION = """
reduce(sum = 0, at IN [(session)<-[:reportsOn]-(n) | coalesce(n.reportedAt.epochMillis, 1)]
  + [(session)<-[:evaluationOf]-(n) | coalesce(n.failedAt.epochMillis, 0)]
  + [(session)<-[:annotationOf]-(n) | n.revision] | sum + at)
"""
_RETURN_VERSIONS = f"""
WITH session WHERE EXISTS {{ (session)<-[:reportsOn]-() }}
WITH session, 2 * {RESULT_VERSION} + CASE WHEN {IS_STALE} THEN 1 ELSE 0 END AS version
ORDER BY coalesce(toFloatOrNull(session.startTime), 0)
RETURN collect(session.id), collect(version)
"""
_ALL_VERSIONS = f"MATCH (session:Session) WHERE session.id > '' {_RETURN_VERSIONS}"
_NEWEST_VERSIONS = f"""
MATCH (session:Session) WHERE session.startTime > 0 AND session.id > ''
WITH session ORDER BY session.startTime DESC LIMIT {_INITIAL_SESSION_COUNT}
{_RETURN_VERSIONS}
"""
_CHANGED_VERSIONS = f"""
MATCH (report:CognitionProtocolReport|CognitionProtocolExecutionReport|CognitionAnnotation)
WHERE report.reportedAt > $since
WITH DISTINCT report
MATCH (report)-[:reportsOn|annotationOf]->(session) WHERE session.id > ''
WITH DISTINCT session
{_RETURN_VERSIONS}
"""
_COUNT_REPORTS = (
    "MATCH (report:CognitionProtocolReport) WITH count(report) AS n RETURN n, datetime()"
)


class VersionPoller:
    """Finds the results that have changed since the previous poll.

    A session's version is computed from the times of its reports, so the old worker's writes count
    too. New reports are found by scanning their times, which needs no index and so slows no write.
    Deletion and staleness leave no time on a report, and are found by a full listing.
    """

    def __init__(self, graph: Connection) -> None:
        self._graph = graph
        self._since: Any = None
        self._known_ids: set[str] = set()
        self._listed_at, self._listing_seconds = -math.inf, 0.0
        #: A lower bound on the reports of sessions not in ``_known_ids``. Fewer means a deletion.
        self._unknown_report_count = 0
        self._has_deletion = False

    async def poll(self) -> VersionUpdate:
        """Return the changed versions. The first call returns only the newest sessions, quickly."""
        ((count, now),) = await self._graph.query(_COUNT_REPORTS)
        interval = (
            _DELETION_INTERVAL_FACTOR if self._has_deletion else _LISTING_INTERVAL_FACTOR
        ) * self._listing_seconds
        if self._since is None:
            update = VersionUpdate(await self._read_versions(_NEWEST_VERSIONS), is_complete=False)
        elif (start_time := time.monotonic()) >= self._listed_at + interval:
            update = VersionUpdate(await self._read_versions(_ALL_VERSIONS), is_complete=True)
            self._listed_at = time.monotonic()
            self._listing_seconds = self._listed_at - start_time
            self._known_ids, self._has_deletion = set(update.versions), False
            self._unknown_report_count = count - len(self._known_ids)
        else:
            update = VersionUpdate(
                await self._read_versions(_CHANGED_VERSIONS, since=self._since), is_complete=False
            )
            # Count before and after the read, so that a concurrent write is not misinterpreted.
            ((count_after, _),) = await self._graph.query(_COUNT_REPORTS)
            self._known_ids.update(update.versions)
            self._has_deletion |= count_after - len(self._known_ids) < self._unknown_report_count
            self._unknown_report_count = max(
                self._unknown_report_count, count - len(self._known_ids)
            )
        self._since = now - _OVERLAP
        return update

    async def _read_versions(self, statement: str, **parameters: Any) -> dict[str, object]:
        # The driver decodes two lists in one record much faster than one record per session.
        ((session_ids, versions),) = await self._graph.query(statement, **parameters)
        return dict(zip(session_ids, versions, strict=True))
