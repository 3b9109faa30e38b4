"""The contract of `SpanStore` and `SessionStore`."""

import asyncio
from functools import partial

import pytest

from cognition_protocols.base.errors import AttemptError, SessionNotFound
from cognition_protocols.intake.chunks import ChunkPacker, store_filtered_chunks
from cognition_protocols.intake.sessions import extract_links, filter_out_session
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import Selection
from cognition_protocols.session import LLMCall, Session
from cognition_protocols.storage.model import Chunk, LeaseLost, Origin, Schedule, SplitState
from cognition_protocols.traces.chat_logs import ChatLog
from cognition_protocols.traces.spans.containers.otlp import parse_records
from tests.support.in_process_intake import (
    IMMEDIATELY,
    analyze_stored,
    expire_everything,
    make_request,
    read_report,
    receive_records,
    receive_spans,
)
from tests.support.protocols import StubProtocol, make_pipeline
from tests.traces.builders import (
    TRACE,
    build_agent_span,
    build_chat_span,
    build_client_span,
    build_framework_span,
)
from tests.traces.test_chat_logs import OPENAI as OPENAI_CHAT_LOG
from tests.traces.test_frameworks import build_openhands_run

HOUR = 3600
ENVIRONMENT = "deployment.environment.name"


def make_chunk(data, session_id="s1", group="trace 1", rank=1):
    return Chunk(group, data.hex(), data, len(data), rank, frozenset([session_id]))


def make_call(digit, session_id="s1", trace=TRACE):
    return build_chat_span(digit * 16, "", {"session.id": session_id}, trace=trace)


async def lease_session(store):
    await store.store_chunks([make_chunk(b"a")], IMMEDIATELY)
    (lease,) = await store.lease_due_sessions(10)
    return lease


async def list_call_ids(store, session_id="s1"):
    session = await store.read_conversation(session_id)
    return sorted(call.span_id[0] for call in session.llm_calls)


async def forget_session(store, session_id, dry_run=False):
    filter_chunks = partial(filter_out_session, session_id)
    return await store.forget_session(session_id, filter_chunks, extract_links, dry_run=dry_run)


async def test_chunks_are_stored_once_and_visible_to_another_connection(store, create_store):
    await store.warm_up()
    for data in (b"first", b"second", b"first"):
        assert await store.store_chunks([make_chunk(data)], IMMEDIATELY) == []

    async with create_store() as other:
        chunks, received_at = await other.read_chunks("s1")
        assert (sorted(chunks), received_at > 0) == ([b"first", b"second"], True)
        assert await other.get_received_size("s1") == 11
        assert await other.read_chunks("unknown") == ([], None)


@pytest.mark.parametrize("step", [1, -1])
async def test_a_group_feeds_the_session_of_its_best_claim_in_any_order(store, step):
    for chunk in [make_chunk(b"a", "weak", rank=2), make_chunk(b"b", "strong", rank=1)][::step]:
        await store.store_chunks([chunk], IMMEDIATELY)

    assert sorted((await store.read_chunks("strong"))[0]) == [b"a", b"b"]
    assert await store.read_chunks("weak") == ([], None)


@pytest.mark.parametrize(
    ("schedule", "due_count"),
    [(Schedule(HOUR, HOUR), 0), (Schedule(0, HOUR), 1), (Schedule(HOUR, 0), 1)],
)
async def test_a_session_is_due_after_the_shorter_delay(store, schedule, due_count):
    await store.store_chunks([make_chunk(b"a")], schedule)
    assert len(await store.lease_due_sessions(10)) == due_count


async def test_concurrent_callers_get_one_lease(store):
    await store.store_chunks([make_chunk(b"a")], IMMEDIATELY)

    batches = await asyncio.gather(*(store.lease_due_sessions(10) for _ in range(3)))

    (lease,) = [lease for batch in batches for lease in batch]
    await store.renew_lease(lease)
    assert await store.lease_due_sessions(10) == []


async def test_a_released_lease_cannot_write(store):
    released = await lease_session(store)
    await store.release_lease(released)
    assert len(await store.lease_due_sessions(10)) == 1

    with pytest.raises(LeaseLost):
        await store.write_received_session(released, Session("s1"), "fingerprint", None)
    with pytest.raises(SessionNotFound):
        await store.read("s1")


async def test_a_finished_session_is_due_only_if_records_arrived_during_the_lease(store):
    first = await lease_session(store)
    await store.store_chunks([make_chunk(b"b")], IMMEDIATELY)
    await store.finish_build(first, "fingerprint", IMMEDIATELY)

    (second,) = await store.lease_due_sessions(10)
    assert (first.fingerprint, second.fingerprint) == (None, "fingerprint")
    await store.finish_build(second, "fingerprint", IMMEDIATELY)
    assert await store.lease_due_sessions(10) == []


async def test_a_failed_build_fails_reads_until_the_next_write(store):
    lease = await lease_session(store)

    assert await store.mark_build_failed(lease, AttemptError("SessionNotBuilt", "out of disk"))
    with pytest.raises(AttemptError, match="out of disk"):
        await store.read("s1")

    session = Session("s1", llm_calls=[LLMCall(span_id="a" * 16)])
    await store.write_received_session(lease, session, "fingerprint", lease.taken_at)
    assert await list_call_ids(store) == ["a"]
    assert not await store.is_platform_session("s1")


async def test_a_trace_without_a_session_joins_the_session_with_the_same_answer(store):
    await receive_spans(store, build_client_span("x", trace="1" * 32))
    assert len(await list_call_ids(store, "1" * 32)) == 1

    lead = build_agent_span("a" * 16, "", "lead", {"session.id": "s1"})
    await receive_spans(store, lead, build_framework_span("x", "a" * 16))

    assert len((await store.read_chunks("s1"))[0]) == 2
    with pytest.raises(SessionNotFound):
        await store.read("1" * 32)


@pytest.mark.parametrize("depths", [(0, 1, 2), (2, 1, 0)])
async def test_nested_subagents_traces_join_the_outermost_caller(store, depths):
    for depth in depths:
        await receive_spans(store, build_openhands_run(depth))

    assert len((await store.read_conversation("s0")).agent_calls) == 3
    for session_id in ("s1", f"{2:032}", f"{3:032}"):
        with pytest.raises(SessionNotFound):
            await store.read(session_id)

    await forget_session(store, "s0")
    for session_id in ("s0", "s1", f"{2:032}", f"{3:032}"):
        assert (await store.read_chunks(session_id))[0] == []


async def test_a_session_id_of_two_environments_is_split(store):
    assert await store.read_split_state("s1") == SplitState()
    for digit, environment in [("1", "prod"), ("2", "staging")]:
        call = make_call(digit, trace=digit * 32)
        await receive_spans(store, call, resource={ENVIRONMENT: environment})

    assert (await store.read_split_state("s1")).is_split
    assert await list_call_ids(store, "s1@prod") == ["1"]
    assert await list_call_ids(store, "s1@staging") == ["2"]


async def test_expiry_deletes_only_old_content_and_keeps_the_result(store):
    await receive_spans(store, make_call("a"))
    result = await analyze_stored(store, "s1")
    assert not await store.expire_chunks(HOUR)
    assert not await store.expire_calls(HOUR)
    assert await list_call_ids(store) == ["a"]
    assert await store.get_received_size("s1") > 0

    await expire_everything(store)

    assert await store.read_chunks("s1") == ([], None)
    with pytest.raises(AttemptError) as raised:
        await store.read("s1")
    assert raised.value.reason == "SessionExpired"
    assert await read_report(store, "s1") == result


async def test_an_evaluation_is_pending_export_until_it_is_finished(store):
    lease, anchor = await lease_session(store), (TRACE, "a" * 16)
    await store.write_received_session(lease, Session("s1"), "fingerprint", lease.taken_at, anchor)
    await make_pipeline(StubProtocol("p")).run(store, "s1")

    (export,) = await store.lease_pending_exports(10, HOUR)
    assert (export.session_id, tuple(export.anchor), export.protocol.name) == ("s1", anchor, "p")
    assert await store.lease_pending_exports(10, HOUR) == []

    await store.finish_exports([export], retry_seconds=0)
    assert await store.lease_pending_exports(10, 0) == [export]
    await store.finish_exports([export], retry_seconds=None)
    assert await store.lease_pending_exports(10, 0) == []


async def test_loading_replaces_loaded_calls_and_keeps_received_calls(store):
    await receive_spans(store, make_call("a"))
    for digit, is_changed in [("b", True), ("c", True), ("c", False)]:
        session = Session("s1", llm_calls=[LLMCall(span_id=digit * 16)])
        assert await store.load_session(session) is is_changed

    assert await list_call_ids(store) == ["a", "c"]


async def test_session_ids_are_listed_in_pages_without_an_analysis(store):
    await receive_spans(store, make_call("a", "b"))
    for session_id in "ca":
        await store.load_session(Session(session_id))

    pages = [await store.list_session_ids(after, 2) for after in ("", "b", "c")]

    assert pages == [["a", "b"], ["c"], []]


async def test_a_session_is_outdated_from_a_change_until_its_next_analysis(store):
    await store.load_session(Session("s1"))
    await analyze_stored(store, "s1")
    assert not await store.is_outdated("s1")

    await store.load_session(Session("s1", labels={"team": "a"}))
    assert await store.is_outdated("s1")
    assert (await read_report(store, "s1")).stale

    assert not (await analyze_stored(store, "s1")).stale
    assert not await store.is_outdated("s1")


async def test_a_summary_is_stale_from_the_receipt_of_spans_until_the_next_analysis(store):
    async def list_stale_ids():
        summaries = []
        await store.scan_summaries(Selection(), Catalog.load(), summaries.append, metrics=[])
        assert len(summaries) == 2
        return [summary.session_id for summary in summaries if summary.stale]

    await receive_spans(store, make_call("a", "s1"), make_call("b", "s2", trace="f" * 32))
    for session_id in ("s1", "s2"):
        await analyze_stored(store, session_id)
    assert await list_stale_ids() == []

    for batch in ChunkPacker().iter_batches(parse_records(make_request(make_call("c", "s1")))):
        await store_filtered_chunks(store, batch, IMMEDIATELY)
    assert not await store.is_outdated("s1")
    assert await list_stale_ids() == ["s1"]

    await receive_records(store, [])
    assert await store.is_outdated("s1")
    assert await list_stale_ids() == ["s1"]

    await analyze_stored(store, "s1")
    assert await list_stale_ids() == []


async def test_a_forgotten_session_is_deleted_and_not_received_again(store):
    await receive_spans(store, make_call("a"))
    await analyze_stored(store, "s1")
    preview = await forget_session(store, "s1", dry_run=True)
    assert await list_call_ids(store) == ["a"]

    deleted = await forget_session(store, "s1")
    await receive_spans(store, make_call("a"))

    assert (deleted, deleted.origin, deleted.counts.total() > 0) == (preview, Origin.INTAKE, True)
    assert await store.read_chunks("s1") == ([], None)
    assert await store.count_results(Selection()) == 0
    with pytest.raises(SessionNotFound):
        await store.read("s1")
    assert not (await forget_session(store, "s1")).counts


async def test_forgetting_deletes_each_environment_of_a_split_session(store):
    for digit, environment in [("1", "prod"), ("2", "staging")]:
        await receive_spans(
            store, make_call(digit, trace=digit * 32), resource={ENVIRONMENT: environment}
        )

    deleted = await forget_session(store, "s1")
    await receive_spans(store, make_call("1", trace="1" * 32), resource={ENVIRONMENT: "prod"})

    assert deleted.aliases == ["s1@prod", "s1@staging"]
    assert await store.list_session_ids("", 10) == []


async def test_forgetting_deletes_a_trace_that_has_not_joined_the_session_yet(store):
    await receive_spans(store, build_client_span("x", trace="1" * 32))
    lead = build_agent_span("a" * 16, "", "lead", {"session.id": "s1"})
    records = parse_records(make_request(lead, build_framework_span("x", "a" * 16)))
    (batch,) = ChunkPacker().iter_batches(records)
    await store.store_chunks(batch, IMMEDIATELY)

    assert (await forget_session(store, "s1")).aliases == ["1" * 32]

    assert await store.list_session_ids("", 10) == []
    assert await store.read_chunks("1" * 32) == ([], None)


async def test_forgetting_after_expiry_still_rejects_the_trace(store):
    await receive_spans(store, make_call("a"))
    await expire_everything(store)

    await forget_session(store, "s1")
    await receive_spans(store, make_call("a"))

    assert await store.list_session_ids("", 10) == []


async def test_forgetting_keeps_the_other_session_of_a_shared_trace(store):
    calls = make_call("a", "s1"), make_call("b", "s2")
    await receive_spans(store, *calls)

    await forget_session(store, "s1")
    await receive_spans(store, *calls)

    assert await list_call_ids(store, "s2") == ["b"]
    with pytest.raises(SessionNotFound):
        await store.read("s1")


async def test_scores_survive_new_spans_and_expiry_until_the_session_is_forgotten(store):
    assert await store.load_session(Session("s1", scores={"reward": 0.0}))
    assert not await store.load_session(Session("s1", scores={"reward": 0.0}))
    assert await store.load_session(Session("s1", scores={"reward": 1.0}))
    assert (await analyze_stored(store, "s1")).scores == {"reward": 1}

    await receive_spans(store, make_call("a"))
    received = await analyze_stored(store, "s1")
    await expire_everything(store)
    expired = await analyze_stored(store, "s1")
    summaries = []
    await store.scan_summaries(Selection(), Catalog.load(), summaries.append)

    for result in (received, expired, *summaries):
        assert (result.scores, result.counts.llm_calls) == ({"reward": 1}, 1)
    assert len(summaries) == 1

    await forget_session(store, "s1")
    await receive_spans(store, make_call("b", trace="f" * 32))
    assert (await analyze_stored(store, "s1")).scores == {}


async def test_a_stored_chat_log_keeps_its_order_without_times(store):
    session = ChatLog.assemble("s1", [OPENAI_CHAT_LOG])
    await store.load_session(session)

    calls = sorted((await store.read_conversation("s1")).calls, key=lambda call: call.start)
    result = await analyze_stored(store, "s1")

    assert [call.span_id for call in calls] == ["turn-1", "reply-1", "a", "reply-2", "turn-2"]
    assert (result.start_time, result.counts.seconds) == (None, None)
