"""Runs the intake's storing and building steps in the test's process."""

from unittest import mock

from cognition_protocols.base.settings import Limits
from cognition_protocols.intake.builder import AnalysisRequester, SessionBuilder
from cognition_protocols.intake.chunks import ChunkPacker, store_filtered_chunks
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import Selection
from cognition_protocols.storage.model import Schedule
from cognition_protocols.traces.spans.containers.otlp import parse_records
from tests.support.protocols import make_pipeline
from tests.traces.builders import build_otlp_request, to_otlp_attributes

IMMEDIATELY = Schedule(0, 0)
_MAX_BUILD_ROUNDS = 8


def make_request(*spans, resource=None):
    request = build_otlp_request(*spans)
    request["resourceSpans"][0]["resource"] = {"attributes": to_otlp_attributes(resource or {})}
    return request


async def receive_spans(store, *spans, resource=None):
    await receive_request(store, make_request(*spans, resource=resource))


async def receive_request(store, request):
    await receive_records(store, parse_records(request))


async def receive_records(store, records, schedule=IMMEDIATELY, rounds=None):
    """Store `records`, then build sessions until none is due, or for `rounds` rounds."""
    for batch in ChunkPacker().iter_batches(records):
        await store_filtered_chunks(store, batch, schedule)
    analyses = mock.AsyncMock(AnalysisRequester)
    builder = SessionBuilder(store, analyses, Limits.load(), schedule, sends_results=False)
    for _ in range(rounds or _MAX_BUILD_ROUNDS):
        if not (leases := await store.lease_due_sessions(10)):
            return
        for lease in leases:
            await builder._process_lease(lease)
    assert rounds, f"sessions are still due after {_MAX_BUILD_ROUNDS} rounds"


async def analyze_stored(store, session_id):
    """Analyze a stored session and return its stored report."""
    await make_pipeline().run(store, session_id)
    return await read_report(store, session_id)


async def read_report(store, session_id):
    (result,) = await store.read_page(Selection([session_id]), "", 1, Catalog.load())
    return result


async def expire_everything(store):
    await store.expire_chunks(-1)
    await store.expire_calls(-1)


def get_contents_without_tombstones(graph):
    nodes, edges = graph.dump_contents()
    return [row for row in nodes if "forgottenAt" not in row["n"]], edges
