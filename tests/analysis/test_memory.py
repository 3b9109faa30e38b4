"""Sessions are admitted by their size."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from cognition_protocols.analysis import memory
from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.analysis.memory import (
    MemoryBudget,
    MemoryReservationDenied,
    estimate_call_bytes,
)
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.analysis.timeout import run_with_timeout
from cognition_protocols.base.errors import SessionTooLarge, WaitingForMemory
from cognition_protocols.base.settings import MIB
from cognition_protocols.sandbox.examples import EXAMPLES, generate_session

MEBIBYTE_CALL = ["x" * (MIB // 4 - 2000)]


async def reserve_memory(budget, name, mebibytes, exit_stack):
    """Reserve memory as the operator does, and keep it until `exit_stack` closes."""
    while True:
        async with AsyncExitStack() as stack:
            reservation = await stack.enter_async_context(budget.admit(name))
            reservation.begin_read()
            for _ in range(mebibytes):
                reservation.reserve_call(MEBIBYTE_CALL)
            try:
                reservation.end_read()
            except MemoryReservationDenied:
                continue
            exit_stack.push_async_exit(stack.pop_all())
            return name


async def poll_done(*tasks):
    for _ in range(10):
        await asyncio.sleep(0)
    return [task.done() for task in tasks]


async def test_small_sessions_bypass_large_ones_and_large_ones_keep_their_order():
    budget, first, rest = MemoryBudget(100 * MIB, 8), AsyncExitStack(), AsyncExitStack()
    await reserve_memory(budget, "first", 60, first)
    huge = asyncio.create_task(reserve_memory(budget, "huge", 80, second := AsyncExitStack()))
    medium = asyncio.create_task(reserve_memory(budget, "medium", 10, rest))
    small = asyncio.create_task(reserve_memory(budget, "small", 2, rest))
    assert await poll_done(huge, medium, small) == [False, False, True]
    await first.aclose()
    assert await poll_done(huge, medium) == [True, False]
    await second.aclose()
    assert await poll_done(medium) == [True]
    await rest.aclose()


async def test_large_sessions_never_occupy_every_slot():
    budget = MemoryBudget(100 * MIB, 4)
    async with AsyncExitStack() as exit_stack:
        tasks = [
            asyncio.create_task(reserve_memory(budget, str(n), 60, exit_stack)) for n in range(4)
        ]
        assert await poll_done(*tasks) == [True, False, False, True]
        assert isinstance(tasks[3].exception(), WaitingForMemory)
        for task in tasks:
            task.cancel()


async def test_a_wait_times_out_and_releases_its_reservation(monkeypatch):
    monkeypatch.setattr(memory, "_MAX_WAIT_SECONDS", 0.01)
    budget = MemoryBudget(100 * MIB, 8)
    async with AsyncExitStack() as exit_stack:
        await reserve_memory(budget, "first", 60, exit_stack)
        with pytest.raises(WaitingForMemory, match="about 59 MiB"):
            await reserve_memory(budget, "second", 60, exit_stack)
        assert await reserve_memory(budget, "third", 20, exit_stack) == "third"


async def test_a_session_that_can_never_fit_is_refused():
    with pytest.raises(SessionTooLarge, match=r"may take 87; .*MEMORY_LIMIT_BYTES"):
        await reserve_memory(MemoryBudget(100 * MIB, 8), "vast", 90, AsyncExitStack())


def test_one_emoji_increases_the_memory_estimate_of_a_text():
    assert estimate_call_bytes(["x" * MIB + "😀"]) > 2 * estimate_call_bytes(["x" * MIB])


def make_padded_session(session_id, *texts):
    session = generate_session(session_id, EXAMPLES["no-agreement"])
    for span, text in zip(session["llm_spans"], texts, strict=False):
        span["completion"] = text
    return session


@pytest.mark.parametrize("texts", [["y" * 400_000] * 10, ["😀" + "y" * 2_500_000]], ids=len)
async def test_a_session_is_read_completely_after_waiting(graph, store, texts):
    graph.load(make_padded_session("padded", *texts))
    budget = MemoryBudget(40 * MIB, 8)

    async def read_from_graph():
        while True:
            async with budget.admit("padded") as reservation:
                try:
                    return await store.read_within("padded", reservation)
                except MemoryReservationDenied:
                    measured.set()

    measured = asyncio.Event()
    async with AsyncExitStack() as exit_stack:
        await reserve_memory(budget, "other", 30, exit_stack)
        reading = asyncio.create_task(read_from_graph())
        await measured.wait()
        assert await poll_done(reading) == [False]
    expected_session = (await store.read("padded")).session
    assert [call.output for call in (await reading).session.calls] == [
        call.output for call in expected_session.calls
    ]
    assert expected_session.size > sum(map(len, texts))


async def test_an_attempt_continues_after_measuring_a_long_text(graph, store):
    graph.load(make_padded_session("long", "y" * 2_500_000))
    with Pipeline.from_environment().isolated(1) as pipeline:
        result = await run_with_timeout(
            pipeline, store, "long", AnalysisOptions(), seconds=200, setting=""
        )
    assert result.protocols_activated == ["concord"]


async def test_reading_a_large_session_stops_while_all_large_session_slots_are_in_use(graph, store):
    graph.load(make_padded_session("late", *["y" * 400_000] * 10))
    budget = MemoryBudget(40 * MIB, 2)
    async with AsyncExitStack() as exit_stack:
        await reserve_memory(budget, "other", 30, exit_stack)
        async with budget.admit("late") as reservation:
            with pytest.raises(WaitingForMemory):
                await store.read_within("late", reservation)
    assert reservation.size < 4 * MIB
    async with budget.admit("late") as reservation:
        assert (await store.read_within("late", reservation)).session.size > 4_000_000
