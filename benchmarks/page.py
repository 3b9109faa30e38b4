"""The live page in a real browser: on large stores, and on a long session."""

import asyncio
import os
import sqlite3
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from itertools import batched
from pathlib import Path
from random import Random
from typing import Any

import aiohttp
import psutil
from playwright.async_api import Browser, async_playwright

from benchmarks import compare
from benchmarks.measurements import ROUNDS, Measurement, time_awaitable
from benchmarks.population import run_concurrently
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.settings import MIB
from cognition_protocols.cli.console import print_message
from cognition_protocols.results.filters import ALL_SESSIONS, Selection
from cognition_protocols.results.row_facts import RowFacts
from cognition_protocols.results.row_names import RowNames
from cognition_protocols.sandbox.examples import (
    BOTH_PROTOCOLS,
    Scenario,
    generate_session,
    pick_scenario,
)
from cognition_protocols.sandbox.loopback import find_free_port
from cognition_protocols.sandbox.neo4j import Neo4j
from cognition_protocols.sandbox.process import find_browser_executable
from cognition_protocols.sandbox.stack import COMMAND
from cognition_protocols.session import parse_context
from cognition_protocols.storage.interface import Store
from cognition_protocols.storage.neo4j.deletion import erase_session
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore
from cognition_protocols.storage.sqlite.store import SqliteStore
from cognition_protocols.traces.files import STORE_FILE_NAME

# Slightly over 10,000 calls.
_LONG_SCENARIO = Scenario(
    uses_accord=True, concord_ending="SUCCESS", model_calls=5300, history_length=1
)
_MAX_MEMORY_MIB = 500
_ROW_SELECTOR = "#table td a"
# The server caches totals by their filters, so each round has a different From date.
_OVERVIEW_ADDRESS = "#/?from=2000-01-1{}"

# The start times of the copies are spread over this many seconds, so that no batch is uniform.
_COPY_PERIOD_SECONDS = 90 * 24 * 3600
_LISTED_SKILLS = tuple(f"made-up-skill-{number}" for number in range(20))
_COPIED_TABLES = ("sessions", "detections", "evaluations", "results", "row_facts", "facets")
_COPIED_VALUES = {
    "session_id": "copies.id",
    "start_time": "copies.start_time",
    "data": "copies.facts",
    "result": "replace(result, copies.original, copies.id)",
    "summary": "replace(summary, copies.original, copies.id)",
}
# Copies omit calls, MetricResult nodes and the JSON of results, none of which the overview reads.
_COPY_QUERY = """
MATCH (original:Session {id: $original})<-[:detectionOf]-(own)
WITH own {.*, result: null} AS detection,
  [(original)<-[:evaluationOf]-(n) | n {.*, result: null}] AS evaluations,
  [(original)<-[:reportsOn]-(n) WHERE n.protocol IS NOT NULL | properties(n)] AS runs,
  head([(original)<-[:reportsOn]-(n) WHERE n.protocol IS NULL | properties(n)]) AS report
UNWIND $copies AS copy
CREATE (session:Session {id: copy[0], startTime: copy[1]}),
  (newReport:CognitionProtocolReport)-[:reportsOn]->(session),
  (newOwn:CognitionDetection)-[:detectionOf]->(session)
SET newReport = report {.*, id: null}, newOwn = detection {.*, id: null, rowFacts: copy[2]}
FOREACH (run IN runs |
  CREATE (new:CognitionProtocolExecutionReport)-[:reportsOn]->(session)
  SET new = run {.protocol, .reportedAt, .metricCount})
FOREACH (evaluation IN evaluations |
  CREATE (new:CognitionEvaluation)-[:evaluationOf]->(session) SET new = evaluation {.*, id: null})
"""
# Resolves to the seconds from navigation start to the first frame that contains the element.
_PAINT_SCRIPT = """
window.painted = new Promise((resolve) => new MutationObserver((_, observer) => {
  if (!document.querySelector(%r)) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => resolve(performance.now() / 1000)));
}).observe(document, { childList: true, subtree: true }));
"""

Totals = dict[str, Any]
#: A copy's session id, start time and encoded row facts.
type Copy = tuple[str, float, bytes]


async def measure_embedded_page(
    pipeline: Pipeline, sessions: int, data: Path | None
) -> AsyncIterator[Measurement]:
    """Use the store in ``data``, which is kept. Populate it first if it does not exist."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = data or Path(temporary_directory)
        if not (directory / STORE_FILE_NAME).exists():
            print_message(f"Storing {sessions:,} sessions in the embedded store")
            await populate_data_directory(directory, pipeline, sessions)
        async with SqliteStore(directory) as store:
            session_count = await store.count_results(ALL_SESSIONS)
        size_label = f"{session_count:,} sessions in the embedded store"
        async with _run_server("--data", str(directory), "--otlp-port=0") as (url, pid):
            async for measurement in _time_start(url, pid, size_label, session_count):
                yield measurement
            async for measurement in _time_views(url, size_label):
                yield measurement


async def measure_graph_page(pipeline: Pipeline, sessions: int) -> AsyncIterator[Measurement]:
    with tempfile.TemporaryDirectory() as directory, Neo4j(Path(directory)) as neo4j:
        os.environ.update(neo4j.env)
        print_message(f"Storing {sessions:,} sessions in Neo4j")
        async with GraphStore(GraphSettings.load()) as store:
            await populate_graph(store, pipeline, sessions)
            session_count = await store.count_results(ALL_SESSIONS)
            async with _run_server() as (url, pid):
                size_label = f"{session_count:,} stored sessions"
                async for measurement in _time_start(url, pid, size_label, session_count):
                    yield measurement
                async for measurement in _time_changes(url, store, pipeline, session_count):
                    yield measurement
                async for measurement in _time_views(url, size_label):
                    yield measurement


async def _analyze_session(store: Store, pipeline: Pipeline, name: str, scenario: Scenario) -> None:
    await store.load_session(parse_context(generate_session(name, scenario)))
    await pipeline.run(store, name)


async def _plan_copies(
    store: Store, pipeline: Pipeline, sessions: int, *, with_evaluations: bool
) -> dict[str, list[Copy]]:
    """Analyse the long sessions and a few usual ones. Return the copies of each usual one."""
    # There are more of these than the server caches timelines, so no round finds its own cached.
    for number in range(ROUNDS):
        await _analyze_session(store, pipeline, f"long-{number}", _LONG_SCENARIO)
    copies: dict[str, list[Copy]] = {}
    random = Random(0)
    for name in compare.ORIGINAL_IDS:
        await _analyze_session(store, pipeline, name, pick_scenario(name))
        (result,) = await store.read_page(Selection(sessions=[name]), "", 1, pipeline.catalog)
        facts = RowFacts.from_result(result)
        time_ms, *other_numbers = facts.numbers
        assert time_ms
        copies[name], original_names = [], facts.names
        for number in range(1, sessions // len(compare.ORIGINAL_IDS)):
            start_time = time_ms / 1000 - random.uniform(0, _COPY_PERIOD_SECONDS)
            facts.numbers = (start_time * 1000, *other_numbers)
            facts.names = _vary_names(original_names, f"{name}-{number}", random)
            data = facts.encode(with_evaluations=with_evaluations)
            copies[name].append((f"{name}-{number:05}", start_time, data))
    return copies


def _vary_names(names: RowNames, copy_id: str, random: Random) -> RowNames:
    """Add two subagents, one of which no other session has, and a choice of skills."""
    subagents: tuple[str, ...] = (f"worker-{random.getrandbits(8)}", f"subagent-{copy_id}")
    used_skills = tuple(dict.fromkeys(random.choices(_LISTED_SKILLS, k=3)))
    added = {key: subagents for key in names if key.startswith(("agent=", "agent-enabled="))}
    added |= {"skill=": used_skills, "skill-listed=": _LISTED_SKILLS}
    return names | {prefix: names.get(prefix, ()) + items for prefix, items in added.items()}


async def populate_data_directory(directory: Path, pipeline: Pipeline, sessions: int) -> None:
    async with SqliteStore(directory, create=True) as store:
        copies = await _plan_copies(store, pipeline, sessions, with_evaluations=True)
    with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
        db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -200000;"
            "BEGIN; DELETE FROM analyses;"
            "CREATE TEMP TABLE copies (original, id, start_time, facts)"
        )
        rows = ((name, *copy) for name, items in copies.items() for copy in items)
        db.executemany("INSERT INTO copies VALUES (?, ?, ?, ?)", rows)
        for table in _COPIED_TABLES:
            columns = [column[1] for column in db.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(_COPIED_VALUES.get(column, column) for column in columns)
            db.execute(f"CREATE TEMP TABLE originals AS SELECT * FROM {table}")
            db.execute(
                f"INSERT INTO {table} SELECT {values} "
                "FROM copies CROSS JOIN originals ON session_id = original"
            )
            db.execute("DROP TABLE originals")
        db.execute("COMMIT")


async def populate_graph(store: GraphStore, pipeline: Pipeline, sessions: int) -> None:
    copies = await _plan_copies(store, pipeline, sessions, with_evaluations=False)
    await run_concurrently(
        ((name, batch) for name in copies for batch in batched(copies[name], 2000, strict=False)),
        lambda item: store.query(_COPY_QUERY, original=item[0], copies=item[1]),
        concurrency=2,
    )


@asynccontextmanager
async def _run_server(*arguments: str) -> AsyncIterator[tuple[str, int]]:
    """Start ``serve``, and yield its URL and process id."""
    port = find_free_port()
    server = await asyncio.create_subprocess_exec(
        *COMMAND, "serve", "--no-auth", f"--port={port}", *arguments
    )
    try:
        yield f"http://127.0.0.1:{port}/", server.pid
    finally:
        server.terminate()
        await server.wait()


async def _time_start(
    url: str, pid: int, size_label: str, session_count: int
) -> AsyncIterator[Measurement]:
    start_time = time.perf_counter()
    await _wait_until(url, lambda totals: totals["total"])
    newest_seconds = time.perf_counter() - start_time
    await _wait_until(
        url, lambda totals: not totals["reading"] and totals["total"] == session_count
    )
    all_seconds, server = time.perf_counter() - start_time, psutil.Process(pid)
    cpu_seconds = sum(server.cpu_times()[:2])
    yield _build_timing(f"From the start of `serve` to the newest of {size_label}", newest_seconds)
    yield _build_timing(f"From the start of `serve` to all of {size_label}", all_seconds)
    yield _build_timing("CPU time of `serve` until then", cpu_seconds)
    yield Measurement(
        name=f"Memory of `serve`, {size_label}",
        against=f"{_MAX_MEMORY_MIB} MiB",
        unit="MiB",
        rounds=[(server.memory_info().rss / MIB, _MAX_MEMORY_MIB)],
        at_most=1,
    )


async def _time_changes(
    url: str, store: GraphStore, pipeline: Pipeline, session_count: int
) -> AsyncIterator[Measurement]:
    size_label = f"{session_count:,} stored sessions"

    def time_until_total(count: int) -> Awaitable[float]:
        return time_awaitable(_wait_until(url, lambda totals: totals["total"] == count))

    await _analyze_session(store, pipeline, "arriving", BOTH_PROTOCOLS)
    yield _build_timing(
        f"Until a new report shows, {size_label}", await time_until_total(session_count + 1)
    )
    await store.transact(lambda tx: erase_session(tx, "arriving"))
    yield _build_timing(
        f"Until a forgotten session is gone, {size_label}", await time_until_total(session_count)
    )


async def _time_views(url: str, size_label: str) -> AsyncIterator[Measurement]:
    filter_query = "q=agree&protocol=concord&outcome=agreed&sort=-concord/ConcordRounds"
    # Each has an address with {} for the round, and an element to wait for.
    views = {
        f"the overview of {size_label}": (_OVERVIEW_ADDRESS, _ROW_SELECTOR),
        "the same, searched, filtered and sorted by a metric": (
            f"{_OVERVIEW_ADDRESS}&{filter_query}",
            _ROW_SELECTOR,
        ),
        "the verdicts of a session of 10,000 calls": ("#/sessions/long-{}", "#session .verdict"),
        "the calls of such a session": ("#/sessions/long-{}", "#timeline .call"),
    }
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_browser_executable())
        await _time_first_paint(browser, f"{url}#/none", "#problem h1")
        for name, (address, element) in views.items():
            times = [
                await _time_first_paint(browser, url + address.format(n), element)
                for n in range(ROUNDS)
            ]
            yield _build_timing(f"First useful paint, {name}", *times, at_most=1)


def _build_timing(name: str, *times: float, at_most: float | None = None) -> Measurement:
    rounds = [(seconds, 1.0) for seconds in times]
    return Measurement(name=name, against="One second", unit="s", rounds=rounds, at_most=at_most)


async def _wait_until(url: str, predicate: Callable[[Totals], object]) -> None:
    async with aiohttp.ClientSession(raise_for_status=True) as client, asyncio.timeout(3600):
        while True:
            try:
                async with client.get(f"{url}page/overview") as response:
                    if predicate(await response.json()):
                        return
            except aiohttp.ClientConnectorError:
                pass  # The server is not listening yet.
            await asyncio.sleep(0.5)


async def _time_first_paint(browser: Browser, url: str, element: str) -> float:
    """Return the seconds until ``element`` is painted, with an empty browser cache."""
    async with await browser.new_context() as context:
        page = await context.new_page()
        await page.add_init_script(_PAINT_SCRIPT % element)
        await page.goto(url)
        seconds = float(await asyncio.wait_for(page.evaluate("painted"), 120))
        # Otherwise the next round would wait for the server to finish this round's requests.
        await page.wait_for_load_state("networkidle", timeout=120_000)
        return seconds
