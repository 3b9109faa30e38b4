"""The intake against Arize Phoenix, and the cost of a batch as a session or the graph grows.

Four senders give both the same sessions, in protobuf batches of 512 spans. Storing ends at the
intake's last response, and at Phoenix's last commit. The quiet period is 0, so analysis overlaps
with storing.
"""

import asyncio
import os
import sqlite3
import statistics
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

import aiohttp

from benchmarks import population
from benchmarks.measurements import ROUNDS, Measurement, time_awaitable
from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.downloads import ensure_cached
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, SMALL, Scenario, generate_session
from cognition_protocols.sandbox.examples.otlp import (
    Json,
    build_export_request,
    to_otlp_spans,
    to_protobuf,
)
from cognition_protocols.sandbox.loopback import HOST, find_free_port, is_http_ok
from cognition_protocols.sandbox.process import Process
from cognition_protocols.sandbox.stack import IntakeProcess, Sandbox, Service, start_sandbox
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore

# The SDK version of the Phoenix image: Phoenix does not start with a later version.
_PHOENIX_REQUIREMENTS = (
    "arize-phoenix==20.26.1",
    "opentelemetry-sdk==1.45.0",
    "opentelemetry-exporter-otlp==1.45.0",
)
# Disables the unused gRPC listener, which would bind all addresses regardless of PHOENIX_HOST.
_PHOENIX_SCRIPT = """
from phoenix.server.grpc_server import GrpcServer
async def stay_closed(self): pass
GrpcServer.__aenter__ = stay_closed
from phoenix.server.main import main
main()
"""


class Phoenix(Process):
    """Arize Phoenix with its default SQLite store, in its own virtual environment."""

    def __init__(self, directory: Path) -> None:
        self._database, port = directory / "phoenix.db", find_free_port()
        self.endpoint = f"http://{HOST}:{port}"
        super().__init__(
            "Phoenix",
            [ensure_phoenix() / "bin" / "python", "-c", _PHOENIX_SCRIPT, "serve"],
            directory / "phoenix.log",
            variables={
                "PHOENIX_WORKING_DIR": str(directory),
                "PHOENIX_HOST": HOST,
                "PHOENIX_PORT": str(port),
                "PHOENIX_TELEMETRY_ENABLED": "false",
                "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
            },
            is_ready=lambda: is_http_ok(port, "/healthz"),
        )

    def count_spans(self) -> int:
        """Return the number of committed spans. Phoenix responds to a request before it commits."""
        with closing(sqlite3.connect(f"{self._database.as_uri()}?mode=ro", uri=True)) as database:
            return int(database.execute("SELECT count(*) FROM spans").fetchone()[0])


def ensure_phoenix() -> Path:
    """Return Phoenix's virtual environment, which the first call installs."""
    return ensure_cached(
        "phoenix", _PHOENIX_REQUIREMENTS, _install_phoenix, Path("build").absolute()
    )


def _install_phoenix(directory: Path) -> None:
    # Phoenix has no release for Python 3.15.
    python = conda_tools("python=3.14") / "python"
    subprocess.run([python, "-m", "venv", directory], check=True)
    options = ["--quiet", "--no-compile", "--only-binary=:all:"]
    subprocess.run(
        [directory / "bin" / "pip", "install", *options, *_PHOENIX_REQUIREMENTS], check=True
    )


_SESSION_COUNT = 40
SCENARIO = replace(BOTH_PROTOCOLS, model_calls=50)
#: The maximum batch size of the SDKs' batch processors.
BATCH_SIZE = 512
_SENDER_COUNT = 4
_SMALL_BATCH_SIZE = 50
_MAX_MEMORY_MIB = 300
_TIMEOUT_SECONDS = 900
_session_ids = (f"bench-{number}" for number in count())

_UNREPORTED_QUERY = """
UNWIND $names AS name
WITH name WHERE NOT EXISTS {
  (session:Session {id: name}) WHERE COUNT { (session)<-[:evaluationOf]-() } = 2
}
RETURN name LIMIT 1
"""


async def measure_intake(*, against_phoenix: bool, growth: bool) -> AsyncIterator[Measurement]:
    with start_sandbox(bare=True) as servers:
        os.environ.update(servers.neo4j.env)
        async with GraphStore(GraphSettings.load()) as store, aiohttp.ClientSession() as http:
            for part in [_measure_against_phoenix] * against_phoenix + [
                _measure_batch_growth
            ] * growth:
                async for figure in part(servers, store, http):
                    yield figure


async def _measure_against_phoenix(
    servers: Sandbox, store: GraphStore, http: aiohttp.ClientSession
) -> AsyncIterator[Measurement]:
    # With no quiet period, sessions are built and analysed while spans are still being stored.
    intake = IntakeProcess(servers.directory, servers.env, ["intake", "--quiet-seconds=0"])
    operator, phoenix = (
        Service(["operator"], servers.directory, servers.env),
        Phoenix(servers.directory / "phoenix"),
    )
    memory = [0.0]

    async def run_round(sessions: int) -> tuple[int, float, float, float]:
        """Return the span count, and the seconds to store, to report, and to store in Phoenix."""
        names, spans = generate_sessions(sessions, SCENARIO)
        batches = encode_batches(spans, BATCH_SIZE)

        async def are_reported() -> bool:
            memory.append(intake.measure_rss_mib())
            return not await store.query(_UNREPORTED_QUERY, names=names)

        async def are_stored() -> bool:
            return phoenix.count_spans() >= expected

        start_time = time.perf_counter()
        report_task = asyncio.create_task(wait_until(are_reported))
        stored = await time_awaitable(send_batches(http, intake.endpoint, batches))
        await report_task
        reported = time.perf_counter() - start_time
        expected = phoenix.count_spans() + len(spans)
        sending = asyncio.gather(
            send_batches(http, phoenix.endpoint, batches), wait_until(are_stored)
        )
        return len(spans), stored, reported, await time_awaitable(sending)

    with intake, operator, phoenix:
        await run_round(_SESSION_COUNT // 2)
        rounds = [await run_round(_SESSION_COUNT) for _ in range(ROUNDS)]
        single_session_rounds = [await run_round(1) for _ in range(2 * ROUNDS + 1)]
    yield Measurement(
        name="Spans a second, durably stored",
        against="Phoenix",
        unit="/s",
        rounds=[(spans / measured, spans / baseline) for spans, measured, _, baseline in rounds],
        at_least=5,
    )
    yield Measurement(
        name="Spans a second, stored and reported on",
        against="Phoenix, only stored",
        unit="/s",
        rounds=[(spans / measured, spans / baseline) for spans, _, measured, baseline in rounds],
    )
    yield Measurement(
        name="From a session's last span to its report",
        against="Phoenix, until stored",
        unit="s",
        rounds=[(measured, baseline) for _, _, measured, baseline in single_session_rounds],
    )
    yield Measurement(
        name="Peak memory of the intake",
        against="its budget",
        unit="MiB",
        rounds=[(max(memory), _MAX_MEMORY_MIB)],
        at_most=1,
    )


async def _measure_batch_growth(
    servers: Sandbox, store: GraphStore, http: aiohttp.ClientSession
) -> AsyncIterator[Measurement]:
    template = generate_sessions(1, SCENARIO)[1]
    numbers = count(1)

    def build_trace_batches(trace: int, batches: int) -> list[bytes]:
        """Return batches of new spans for ``trace``, whose root span has the session id."""
        session_attribute = {"key": "session.id", "value": {"stringValue": f"growing-{trace}"}}
        calls = [
            *template[: _SMALL_BATCH_SIZE - 1],
            template[-1] | {"attributes": [session_attribute]},
        ]
        ids = ({"traceId": f"{trace:032x}", "spanId": f"{number:016x}"} for number in numbers)
        return encode_batches([call | next(ids) for call in calls * batches], _SMALL_BATCH_SIZE)

    async def measure_batch_ms(*traces: int) -> list[float]:
        """Return the median batch time per trace. Traces alternate, so drift affects all alike."""
        turns = list(zip(*(build_trace_batches(trace, 9) for trace in traces), strict=True))
        times = [
            [await time_awaitable(send_batches(http, intake.endpoint, [batch])) for batch in turn]
            for turn in turns
        ]
        return [1000 * statistics.median(trace_times) for trace_times in zip(*times, strict=True)]

    async def fill_graph(sessions: int) -> None:
        spans = generate_sessions(1, SMALL)[1][-3:]
        traces = (f"{next(numbers):032x}" for _ in range(sessions))
        unnamed = [
            span | {"traceId": trace, "attributes": span["attributes"][:2]}
            for trace in traces
            for span in spans
        ]
        await send_batches(http, intake.endpoint, encode_batches(unnamed, BATCH_SIZE))

    store_only_env = {
        f"COGNITION_PROTOCOLS_{name}_SECONDS": "3600" for name in ("QUIET", "REFRESH")
    }
    with IntakeProcess(servers.directory, servers.env | store_only_env) as intake:
        lengths = {next(numbers): batches for batches in (10, 100, 1000)}
        for trace, batches in lengths.items():
            await send_batches(http, intake.endpoint, build_trace_batches(trace, batches))
        by_length = [await measure_batch_ms(*lengths) for _ in range(ROUNDS)]

        by_size = []
        for _ in range(ROUNDS):
            await population.clear_graph(store)
            sizes = []
            for sessions in (200, 1800, 18000):
                await fill_graph(sessions)
                sizes += await measure_batch_ms(next(numbers))
            by_size.append(sizes)
    for dimension, rounds in {"session": by_length, "graph": by_size}.items():
        for index, factor in ((1, 10), (2, 100)):
            yield Measurement(
                name=f"Time for a batch, in a {factor}x {dimension}",
                against="1x",
                unit="ms",
                rounds=[(round_times[index], round_times[0]) for round_times in rounds],
                at_most=1.25,
            )


def generate_sessions(session_count: int, scenario: Scenario) -> tuple[list[str], list[Json]]:
    names = [next(_session_ids) for _ in range(session_count)]
    return names, [
        span for name in names for span in to_otlp_spans(generate_session(name, scenario))
    ]


def encode_batches(spans: list[Json], size: int) -> list[bytes]:
    return [
        to_protobuf(build_export_request(spans[start : start + size]))
        for start in range(0, len(spans), size)
    ]


async def send_batches(
    http: aiohttp.ClientSession, endpoint: str, batches: Iterable[bytes]
) -> None:
    async def post_batch(batch: bytes) -> None:
        headers = {"Content-Type": "application/x-protobuf"}
        while True:
            async with http.post(f"{endpoint}/v1/traces", data=batch, headers=headers) as response:
                if response.status != 503:
                    return response.raise_for_status()
            await asyncio.sleep(0.2)

    await population.run_concurrently(batches, post_batch, _SENDER_COUNT)


async def wait_until(is_done: Callable[[], Awaitable[bool]]) -> None:
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        while not await is_done():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
