"""Merges what ``load`` and the intake hold of a session, and writes it into the graph.

A ``CognitionLoad`` node, the marker, identifies these sessions; no other session is modified. It
also holds the fields that the platform's nodes have no property for. With one source, the calls in
the graph are that source. With several, the marker holds a compressed copy of each, and the calls
in the graph are their merge.
"""

import asyncio
import sys
from dataclasses import replace

from neo4j import AsyncTransaction

from cognition_protocols.base.codes import has_code
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import Limits
from cognition_protocols.results.model import ProtocolResult, SessionResult
from cognition_protocols.session import Session
from cognition_protocols.storage.model import Origin
from cognition_protocols.storage.neo4j import schema
from cognition_protocols.storage.neo4j.call_writer import CallWriter
from cognition_protocols.storage.neo4j.connection import Connection, fetch_rows
from cognition_protocols.storage.neo4j.deletion import (
    NodeCounts,
    erase_calls,
    erase_session,
    read_origin,
)
from cognition_protocols.storage.neo4j.session_reader import (
    Extras,
    fetch_session,
)
from cognition_protocols.storage.neo4j.span_store import make_trace_id
from cognition_protocols.storage.neo4j.versions import mark_changed
from cognition_protocols.storage.sources import (
    CALLS_DELETED_WARNING,
    EXPIRED_REASON,
    PARTIAL_REFUSAL,
    Sources,
    compute_fingerprint,
    decode_session,
    encode_session,
    is_superset,
)
from cognition_protocols.storage.upgrades import upgrade_result

_NO_LIMITS = Limits.model_construct(max_session_bytes=sys.maxsize, max_session_calls=sys.maxsize)

_LOCK_SOURCES = """
MERGE (marker:CognitionLoad {id: $marker})
SET marker._lock = true REMOVE marker._lock
WITH marker
OPTIONAL MATCH (feed:CognitionFeed {id: $feed})
RETURN [marker.loadedSource, marker.receivedSource, marker.expiredSource] AS copies,
  marker.receivedAt AS receivedAt, marker.refusal AS refusal, marker.anchor AS anchor,
  CASE WHEN marker.receivedAt IS NULL THEN marker.extras END AS extras,
  coalesce(feed.expired, marker.expired, marker.refusal[0] = $expired, false) AS hasExpired,
  EXISTS { (marker)-[:loadOf]->()-[:hasMASCall]->() } AS hasCalls
"""
_SET_REFUSAL = "MATCH (marker:CognitionLoad {id: $marker}) SET marker.refusal = $refusal"
_STORE_SOURCES = """
MATCH (marker:CognitionLoad {id: $marker})
SET marker.loadedSource = $copies[0], marker.receivedSource = $copies[1],
  marker.expiredSource = $copies[2], marker.receivedAt = $receivedAt, marker.refusal = $refusal,
  marker.anchor = $anchor
"""
# Hashes only. They outlast the chunks, so that `forget` can give each trace a tombstone.
_RECORD_TRACES = """
MATCH (marker:CognitionLoad {id: $marker})
SET marker.traces = [id IN coalesce(marker.traces, []) WHERE NOT id IN $traces] + $traces
"""
_CLEAR_MARKER = """
MATCH (marker:CognitionLoad {id: $marker})
REMOVE marker.extras, marker.warnings, marker.warningCodes, marker.fingerprint
"""
_READ_STORED_RESULT = """
MATCH (own:CognitionDetection {id: $detection})
RETURN own.result, [(own)-[:detectionOf]->()<-[:evaluationOf]-(evaluation) | evaluation.result]
"""


async def lock_sources(
    tx: AsyncTransaction, session_id: str, replaced: Origin | None = None
) -> Sources:
    """Lock the session and read its sources. The calls of ``replaced`` may be left unread."""
    (row,) = await fetch_rows(
        tx,
        _LOCK_SOURCES,
        marker=schema.make_marker_id(session_id),
        feed=schema.FEED_PREFIX + session_id,
        expired=EXPIRED_REASON,
    )
    sources = Sources(
        session_id,
        received_at=row["receivedAt"],
        refusal=row["refusal"],
        anchor=row["anchor"] and tuple(row["anchor"]),
        has_expired=row["hasExpired"],
        has_calls=row["hasCalls"],
    )
    if any(row["copies"]):
        copies = [await asyncio.to_thread(decode_session, copy) for copy in row["copies"]]
        sources.loaded, sources.received, sources.expired = copies
    elif sources.has_calls and sources.received_at is None:
        if replaced is Origin.LOAD:
            scores = Extras.model_validate_json(row["extras"] or "{}").scores
            sources.loaded = Session(session_id, scores=scores)
        else:
            sources.loaded = await _read_calls(tx, sources)
    elif sources.has_calls and (replaced is not Origin.INTAKE or sources.has_expired):
        sources.received = await _read_calls(tx, sources)
    return sources


async def store_sources(tx: AsyncTransaction, sources: Sources) -> None:
    copies: list[bytes | None] = [None, None, None]
    if sources.expired or (sources.loaded and sources.received):
        parts = sources.loaded, sources.received, sources.expired
        copies = [await asyncio.to_thread(encode_session, part) for part in parts]
    await fetch_rows(
        tx,
        _STORE_SOURCES,
        marker=schema.make_marker_id(sources.session_id),
        copies=copies,
        receivedAt=sources.received_at,
        refusal=sources.refusal,
        anchor=sources.anchor,
    )


async def set_refusal(tx: AsyncTransaction, session_id: str, refusal: list[str] | None) -> None:
    await fetch_rows(tx, _SET_REFUSAL, marker=schema.make_marker_id(session_id), refusal=refusal)


async def read_stored_result(tx: AsyncTransaction, session_id: str) -> SessionResult | None:
    """Return the result of the last analysis, with its evaluations."""
    for detection, evaluations in await fetch_rows(
        tx, _READ_STORED_RESULT, detection=schema.make_detection_id(session_id)
    ):
        result = SessionResult.model_validate_json(detection)
        protocols = {protocol.name: protocol for protocol in result.protocols}
        for evaluation in map(ProtocolResult.model_validate_json, filter(None, evaluations)):
            if evaluation.name in protocols:
                protocols[evaluation.name].adopt_evaluation(evaluation)
        return upgrade_result(result)
    return None


async def _read_calls(tx: AsyncTransaction, sources: Sources) -> Session:
    if sources.refusal:
        await set_refusal(tx, sources.session_id, None)
    build_snapshot = await fetch_session(tx, sources.session_id, _NO_LIMITS)
    session = build_snapshot(with_annotations=False).session
    if sources.refusal:
        await set_refusal(tx, sources.session_id, sources.refusal)
    session.properties = {}
    for call in session.calls:
        # The node's id and caption, which would be read as a span id and a tool name.
        call.properties.pop("id", None)
        call.properties.pop("name", None)
    return session


async def load_session(graph: Connection, session: Session) -> bool:
    """Replace what ``load`` wrote for the session, and return whether the session has changed.

    Its reports stay, and so do the calls that the intake received.
    """
    fingerprint = compute_fingerprint(session)

    async def write_loaded(tx: AsyncTransaction) -> bool:
        sources = await lock_sources(tx, session.id, Origin.LOAD)
        await _check_loadable(tx, session, sources)
        sources.replace_loaded(session)
        if is_changed := await _write_sources(tx, sources, session, fingerprint):
            await mark_changed(tx, session.id)
        return is_changed

    if is_changed := await graph.transact(write_loaded):
        await graph.transact(lambda tx: mark_changed(tx, session.id))
    return is_changed


async def _check_loadable(tx: AsyncTransaction, session: Session, sources: Sources) -> None:
    if sources.has_unrecorded_calls and not (sources.received or sources.has_calls):
        result = await read_stored_result(tx, session.id)
        if result and not is_superset(session, result):
            raise InputError(
                f"session {session.id!r} has expired, and its report covers calls that the file "
                "lacks; load the complete session, or forget it first"
            )


async def write_received_calls(
    tx: AsyncTransaction,
    session: Session,
    fingerprint: str,
    received_at: int | None,
    refusal: list[str] | None,
    anchor: tuple[str, str] | None,
) -> None:
    """Replace what the intake wrote for the session. See ``Sources`` for the last parameters."""
    sources = await lock_sources(tx, session.id, Origin.INTAKE)
    if sources.has_unrecorded_calls:
        result = await read_stored_result(tx, session.id)
        candidate = replace(sources, received=session).merge()
        if (
            not result
            or has_code(result.warnings, "CallsDeleted")
            or not is_superset(candidate, result)
        ):
            await _refuse_partial_session(tx, session.id)
            return
    sources.replace_received(session, received_at, refusal, anchor)
    await _write_sources(tx, sources, session, fingerprint)
    await mark_changed(tx, session.id)


async def _refuse_partial_session(tx: AsyncTransaction, session_id: str) -> None:
    """Make analyses fail, so that a report of only the later calls cannot replace the last one."""
    if await read_origin(tx, session_id) is Origin.NOBODY:
        await CallWriter(Session(session_id, warnings=[CALLS_DELETED_WARNING])).write(tx, "")
    await set_refusal(tx, session_id, PARTIAL_REFUSAL)
    await mark_changed(tx, session_id)


async def remove_received_calls(tx: AsyncTransaction, session_id: str) -> NodeCounts:
    """Erase what the intake wrote: the whole session, unless ``load`` wrote a part of it."""
    sources = await lock_sources(tx, session_id, Origin.INTAKE)
    if not sources.loaded:
        return await erase_session(tx, session_id)
    await _write_sources(tx, Sources(session_id, loaded=sources.loaded, anchor=sources.anchor))
    await mark_changed(tx, session_id)
    return NodeCounts()


async def expire_received_calls(tx: AsyncTransaction, session_id: str) -> None:
    """Delete the content of the received calls, and keep their ids, times and token counts."""
    if await read_origin(tx, session_id) is Origin.PLATFORM:
        sources = Sources(session_id)
    else:
        sources = await lock_sources(tx, session_id)
    sources.expire_received()
    if sources.loaded:
        await _write_sources(tx, sources)
        return
    await store_sources(tx, sources)
    await fetch_rows(tx, _CLEAR_MARKER, marker=schema.make_marker_id(session_id))
    await erase_calls(tx, session_id)


async def _write_sources(
    tx: AsyncTransaction, sources: Sources, source: Session | None = None, fingerprint: str = ""
) -> bool:
    """Write the merge of ``sources``, and return whether it differs from the stored session.

    ``fingerprint`` is that of ``source``, and is reused if there is nothing to merge it with.
    """
    session = await asyncio.to_thread(sources.merge)
    if session is not source:
        fingerprint = await asyncio.to_thread(compute_fingerprint, session)
    is_changed = await CallWriter(session).write(tx, fingerprint)
    await store_sources(tx, sources)
    if source and source.trace_ids:
        traces = sorted(make_trace_id(f"trace {trace}") for trace in source.trace_ids)
        await fetch_rows(
            tx, _RECORD_TRACES, marker=schema.make_marker_id(sources.session_id), traces=traces
        )
    return is_changed
