"""``serve --data``: its throughput against Arize Phoenix, and the cost of a growing session.

Storing excludes the analyses that finish after the last response. The live session's cost is the
CPU time of the server and its workers until the final result, less their idle time.
"""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks.intake import (
    BATCH_SIZE,
    SCENARIO,
    Phoenix,
    encode_batches,
    generate_sessions,
    send_batches,
    wait_until,
)
from benchmarks.measurements import ROUNDS, Measurement
from cognition_protocols.base.codes import has_code
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import Selection
from cognition_protocols.sandbox.loopback import HOST, find_free_port
from cognition_protocols.sandbox.process import Process
from cognition_protocols.sandbox.stack import ServeProcess
from cognition_protocols.storage.sqlite.store import SqliteStore

_SESSION_COUNT = 16
#: The model calls that give sessions of 1,280 and 128 calls in all.
_LONG_CALL_COUNT, _SHORT_CALL_COUNT = 626, 50
_SPANS_PER_REQUEST, _REQUEST_INTERVAL_SECONDS = 3, 0.2
#: Shorter than the default, to end sooner, and still much longer than the request interval.
_QUIET_SECONDS = 10
_IDLE_SECONDS = 10


class _Cost(NamedTuple):
    seconds: float
    cpu_seconds: float


class _Server(NamedTuple):
    process: Process
    endpoint: str
    store: SqliteStore

    async def wait_for_final_results(self, session_ids: list[str]) -> None:
        async def are_final() -> bool:
            await asyncio.sleep(0.2)
            results = await self.store.read_page(
                Selection(session_ids), "", len(session_ids), Catalog()
            )
            return len(results) == len(session_ids) and not any(
                result.stale or has_code(result.warnings, "SessionLive") for result in results
            )

        await wait_until(are_final)


@asynccontextmanager
async def _run_server() -> AsyncIterator[tuple[_Server, aiohttp.ClientSession, Path]]:
    with tempfile.TemporaryDirectory() as name:
        directory, port = Path(name), find_free_port()
        arguments = ["serve", f"--data={directory / 'data'}", f"--otlp-port={port}"]
        variables = {"COGNITION_PROTOCOLS_QUIET_SECONDS": str(_QUIET_SECONDS)}
        with ServeProcess(directory, variables, arguments) as process:
            async with SqliteStore(directory / "data") as store, aiohttp.ClientSession() as http:
                server = _Server(process, f"http://{HOST}:{port}", store)
                session_ids, spans = generate_sessions(2, SCENARIO)
                await send_batches(http, server.endpoint, encode_batches(spans, BATCH_SIZE))
                await server.wait_for_final_results(session_ids)
                yield server, http, directory


async def _measure_cost(process: Process, work: Awaitable[object]) -> _Cost:
    """Return the duration of ``work``, and the CPU time of ``process`` and its children in it."""

    def get_cpu_seconds() -> float:
        parent = psutil.Process(process.pid)
        # The four fields are user and system time, and those of the children that have exited.
        return sum(sum(member.cpu_times()[:4]) for member in (parent, *parent.children(True)))

    start_time, start_cpu_seconds = time.perf_counter(), get_cpu_seconds()
    await work
    return _Cost(time.perf_counter() - start_time, get_cpu_seconds() - start_cpu_seconds)


async def measure_throughput() -> AsyncIterator[Measurement]:
    async with _run_server() as (server, http, directory):

        async def run_round(session_count: int) -> tuple[int, _Cost, _Cost]:
            session_ids, spans = generate_sessions(session_count, SCENARIO)
            batches, expected_count = encode_batches(spans, BATCH_SIZE), phoenix.count_spans()
            expected_count += len(spans)

            async def are_stored() -> bool:
                return phoenix.count_spans() >= expected_count

            ours = await _measure_cost(server.process, send_batches(http, server.endpoint, batches))
            await server.wait_for_final_results(session_ids)
            sending = send_batches(http, phoenix.endpoint, batches)
            theirs = await _measure_cost(phoenix, asyncio.gather(sending, wait_until(are_stored)))
            return len(spans), ours, theirs

        with Phoenix(directory / "phoenix") as phoenix:
            await run_round(2)
            rounds = [await run_round(_SESSION_COUNT) for _ in range(ROUNDS)]
    for index, unit in enumerate(("second", "CPU second")):
        yield Measurement(
            name=f"Spans a {unit}, durably stored by serve --data",
            against="Phoenix",
            unit="/s",
            rounds=[(count / ours[index], count / theirs[index]) for count, ours, theirs in rounds],
            at_least=20,
        )


async def measure_live_session() -> AsyncIterator[Measurement]:
    """Send a session's spans at a steady rate, and measure all CPU time until its final result."""
    async with _run_server() as (server, http, _):
        idle = await _measure_cost(server.process, asyncio.sleep(_IDLE_SECONDS))

        async def measure_session(model_call_count: int) -> float:
            session_ids, spans = generate_sessions(
                1, replace(SCENARIO, model_calls=model_call_count)
            )
            attribute = {"key": "session.id", "value": {"stringValue": session_ids[0]}}
            spans = [span | {"attributes": [*span["attributes"], attribute]} for span in spans]
            batches = encode_batches(spans, _SPANS_PER_REQUEST)

            async def send_session() -> None:
                for batch in batches:
                    sending = send_batches(http, server.endpoint, [batch])
                    await asyncio.gather(sending, asyncio.sleep(_REQUEST_INTERVAL_SECONDS))
                await server.wait_for_final_results(session_ids)

            cost = await _measure_cost(server.process, send_session())
            # Idle polling would add a constant to both sides, and so lower the ratio.
            return cost.cpu_seconds - cost.seconds * idle.cpu_seconds / idle.seconds

        rounds = [
            (await measure_session(_LONG_CALL_COUNT), await measure_session(_SHORT_CALL_COUNT))
            for _ in range(ROUNDS)
        ]
    yield Measurement(
        name="Total CPU time of a live session with 10x the calls",
        against="1x",
        unit="s",
        rounds=rounds,
        at_most=15,
    )
