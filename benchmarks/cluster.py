"""The operator's speed against a baseline of the same writes, and its memory use.

Both sides run 16 analyses at a time over 300 resources, and alternate in going first. The cores are
saturated, so the difference is the operator's own CPU time. Memory is resident size, including
child processes. Half of the backlog's sessions have an emoji in every prompt.
"""

import asyncio
import json
import ssl
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import combinations, cycle
from typing import Any, cast
from uuid import uuid4

import aiohttp
import neo4j
from neo4j import AsyncResult, AsyncTransaction
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import population
from benchmarks.measurements import ROUNDS, Measurement
from benchmarks.population import SHORT_IDS, SMALL_IDS, run_concurrently
from cognition_protocols.analysis.memory import MemoryBudget
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.settings import MIB
from cognition_protocols.kube.kinds import ANALYSES
from cognition_protocols.sandbox.cluster import Cluster
from cognition_protocols.sandbox.examples import TYPICAL, generate_session
from cognition_protocols.sandbox.stack import Sandbox, Service
from cognition_protocols.session import parse_context
from cognition_protocols.storage.neo4j.session_writer import load_session
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore

Body = dict[str, Any]


class ApiClient:
    """A minimal client of the sandbox's API server, which creates and watches analyses."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        #: The latest status that was seen in each phase.
        self.statuses: dict[str, Body] = {}

    async def send_request(
        self, method: str, path: str, body: object = None, content_subtype: str = "json"
    ) -> Body:
        headers = {"Content-Type": f"application/{content_subtype}"}
        async with self._http.request(method, path, json=body, headers=headers) as response:
            response_body: Body = json.loads(await response.read())
            return response_body

    async def create_namespace(self) -> str:
        name = f"bench-{uuid4().hex[:8]}"
        await self.send_request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    async def time_until_ready(
        self,
        namespace: str,
        session_ids: Sequence[str],
        on_created: Callable[[Body], Awaitable[None]] | None = None,
    ) -> float:
        """Create an analysis per session, and return the seconds until a watch saw all succeed.

        ``on_created`` is called with each new resource, to simulate the operator.
        """
        path = ANALYSES.build_path(namespace)
        version = (await self.send_request("GET", f"{path}?limit=1"))["metadata"]["resourceVersion"]

        async def create_analysis(session_id: str) -> None:
            # These names sort after all earlier ones.
            metadata = {"name": f"n{time.time_ns()}-{session_id}"}
            body = {"apiVersion": ANALYSES.api_version, "kind": ANALYSES.name, "metadata": metadata}
            created = await self.send_request(
                "POST", path, body | {"spec": {"sessionId": session_id}}
            )
            if on_created:
                await on_created(created)

        async with self._http.get(f"{path}?watch=true&resourceVersion={version}") as watch:
            start_time = time.perf_counter()
            await asyncio.gather(
                run_concurrently(session_ids, create_analysis, 16),
                self._wait_for_success(watch, len(session_ids)),
            )
            return time.perf_counter() - start_time

    async def wait_for_condition(self, path: str, resource: Body, condition_type: str) -> Body:
        """Watch the list ``path``, and return the status once ``condition_type`` is true."""
        metadata = resource["metadata"]
        expected = condition_type, "True", metadata["generation"]
        parameters = {
            "watch": "true",
            "resourceVersion": metadata["resourceVersion"],
            "fieldSelector": f"metadata.name={metadata['name']}",
        }
        async with self._http.get(path, params=parameters) as watch:
            async for line in watch.content:
                status: Body = json.loads(line)["object"].get("status", {})
                if any(
                    (item["type"], item["status"], item["observedGeneration"]) == expected
                    for item in status.get("conditions", ())
                ):
                    return status
        raise RuntimeError(f"the watch ended before {condition_type} was true")

    async def count_writes(self) -> float:
        """Return the number of write requests for analyses, from the API server's metrics."""
        async with self._http.get("/metrics") as response:
            lines = (await response.text()).splitlines()
        request_metrics = "\n".join(
            line for line in lines if line.startswith("apiserver_request_total")
        )
        return sum(
            sample.value
            for family in text_string_to_metric_families(request_metrics)
            for sample in family.samples
            if sample.labels["resource"] == ANALYSES.plural
            and sample.labels["verb"] in ("PATCH", "PUT", "APPLY", "DELETE")
        )

    async def _wait_for_success(self, watch: aiohttp.ClientResponse, count: int) -> None:
        ready = set()
        async for line in watch.content:
            resource = json.loads(line)["object"]
            phase = resource.get("status", {}).get("phase")
            if phase:
                self.statuses[phase] = resource["status"]
            if phase == "Succeeded":
                ready.add(resource["metadata"]["uid"])
            if len(ready) == count:
                return
        raise RuntimeError(f"the watch ended with {len(ready)} of {count} analyses ready")


@asynccontextmanager
async def connect(cluster: Cluster) -> AsyncIterator[ApiClient]:
    async with aiohttp.ClientSession(
        cluster.url,
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=cluster.certificate)),
        headers={"Authorization": f"Bearer {cluster.token}"},
        timeout=aiohttp.ClientTimeout(sock_read=120),
        raise_for_status=True,
    ) as http:
        yield ApiClient(http)


_Statements = list[tuple[str, dict[str, Any]]]


class _RecordingTransaction:
    def __init__(self, tx: AsyncTransaction, recorded: _Statements) -> None:
        self._tx, self._recorded = tx, recorded

    async def run(self, statement: str, parameters: dict[str, Any]) -> AsyncResult:
        self._recorded.append((statement, parameters))
        return await self._tx.run(statement, parameters)


class _RecordingStore(GraphStore):
    transactions: list[_Statements]

    async def transact[T](self, work: Callable[[AsyncTransaction], Awaitable[T]]) -> T:
        recorded: _Statements = []
        self.transactions.append(recorded)
        return await super().transact(
            lambda tx: work(cast(AsyncTransaction, _RecordingTransaction(tx, recorded)))
        )


class Baseline:
    """Performs only the operator's API writes and graph transactions, to show the servers' limit.

    The transactions are recorded during a real analysis, and replayed through the Neo4j driver.
    """

    def __init__(self, api: ApiClient, driver: neo4j.AsyncDriver) -> None:
        self._api, self._driver = api, driver
        self._transactions: dict[str, list[_Statements]] = {}

    async def record_transactions(self, pipeline: Pipeline, session_ids: list[str]) -> None:
        budget = MemoryBudget(2**30, concurrency=1)
        async with _RecordingStore(GraphSettings.load()) as store:
            for session_id in session_ids:
                store.transactions = self._transactions[session_id] = []
                async with budget.admit(session_id) as memory:
                    await pipeline.run(store, session_id, memory=memory)

    async def replay_analysis(self, resource: Body) -> None:
        await self._write_status(resource, "Running")
        for statements in self._transactions[resource["spec"]["sessionId"]]:
            session = self._driver.session(database="neo4j")
            async with session, await session.begin_transaction() as tx:
                for statement, parameters in statements:
                    await (await tx.run(statement, parameters)).values()
        await self._write_status(resource, "Succeeded")

    async def _write_status(self, resource: Body, phase: str) -> None:
        path = ANALYSES.build_path(resource["metadata"]["namespace"], resource["metadata"]["name"])
        patch = [{"op": "add", "path": "/status", "value": self._api.statuses[phase]}]
        await self._api.send_request("PATCH", f"{path}/status", patch, "json-patch+json")


_BASELINE_NAME = "a bare client's same writes"
_BURST_IDS = SMALL_IDS[:300]
# Every fiftieth session is evaluated, and has metrics in its status.
_MIXED_IDS = [name if n % 50 else SHORT_IDS[n // 50] for n, name in enumerate(SMALL_IDS)]


def create_operator(servers: Sandbox, *namespaces: str) -> Service:
    return Service(
        ["operator", *(f"--namespace={name}" for name in namespaces)],
        servers.directory,
        servers.env,
    )


async def measure_operator_speed(
    servers: Sandbox, store: GraphStore, pipeline: Pipeline
) -> AsyncIterator[Measurement]:
    driver = neo4j.AsyncGraphDatabase.driver(
        servers.neo4j.uri, auth=servers.neo4j.auth, notifications_min_severity="OFF"
    )
    async with driver, connect(servers.cluster) as api:
        baseline = Baseline(api, driver)
        await population.delete_all_reports(store)
        await baseline.record_transactions(pipeline, _BURST_IDS)
        watched, unwatched = await api.create_namespace(), await api.create_namespace()
        Run = Callable[[list[str]], Awaitable[float]]

        async def measure_rate(run: Run) -> float:
            return len(_BURST_IDS) / await run(_BURST_IDS)

        async def measure_latency(run: Run) -> float:
            return 1000 * statistics.median([await run([name]) for name in _BURST_IDS[:25]])

        run_operator: Run = partial(api.time_until_ready, watched)
        run_baseline: Run = partial(
            api.time_until_ready, unwatched, on_created=baseline.replay_analysis
        )
        # The servers speed up as they run, so alternate which side goes first.
        orders = cycle([(run_operator, run_baseline), (run_baseline, run_operator)])

        async def measure_both(
            measure_run: Callable[[Run], Awaitable[float]],
        ) -> tuple[float, float]:
            values = {}
            for run in next(orders):
                await population.delete_all_reports(store)
                values[run] = await measure_run(run)
            return values[run_operator], values[run_baseline]

        with create_operator(servers, watched):
            for _ in range(2):
                await measure_both(measure_rate)  # Warm up the servers' caches for both sides.
            yield Measurement(
                name="Small sessions a second, created to Ready",
                against=_BASELINE_NAME,
                unit="/s",
                rounds=[await measure_both(measure_rate) for _ in range(6)],
            )
            yield Measurement(
                name="One analysis when idle, created to Ready",
                against=_BASELINE_NAME,
                unit="ms",
                rounds=[await measure_both(measure_latency) for _ in range(ROUNDS)],
                at_most=2,
            )


async def measure_operator_memory(
    servers: Sandbox, store: GraphStore, pipeline: Pipeline
) -> AsyncIterator[Measurement]:
    async with connect(servers.cluster) as api:
        namespaces = [await api.create_namespace() for _ in range(ROUNDS)]

        async def process_sessions(index: int) -> tuple[float, float]:
            # Each operator starts at a different session, to avoid lock contention.
            start = index * len(_MIXED_IDS) // ROUNDS
            before = operators[index].measure_rss_mib()
            await api.time_until_ready(namespaces[index], _MIXED_IDS[start:] + _MIXED_IDS[:start])
            return before, operators[index].measure_rss_mib()

        with ExitStack() as stack:
            operators = [stack.enter_context(create_operator(servers, name)) for name in namespaces]
            idle_memory, final_memory = zip(
                *await asyncio.gather(*map(process_sessions, range(ROUNDS))), strict=True
            )
        restart_memory, write_counts = [], []
        for pair in combinations(namespaces, 2):
            before = await api.count_writes()
            with create_operator(servers, *pair) as operator:
                # A new analysis is listed last, so once it is ready, all others have been seen.
                for namespace in pair:
                    await api.time_until_ready(namespace, SMALL_IDS[:1])
                restart_memory.append(operator.measure_rss_mib())
            write_counts.append(await api.count_writes() - before)

    if min(write_counts) < 4:
        raise RuntimeError(
            f"the API server's count misses the new analyses' writes: {write_counts}"
        )
    for name, sizes in (
        ("after 5,000 analyses", final_memory),
        ("with 10,000 finished", restart_memory),
    ):
        rounds = list(zip(sizes, idle_memory, strict=True))
        yield Measurement(
            name=f"Operator memory {name}", against="idle", unit="MiB", rounds=rounds, at_most=1.5
        )
    yield Measurement(
        name="Status writes after that restart",
        against="those of two new analyses",
        unit="",
        rounds=[(count, 4) for count in write_counts],
        at_most=1,
    )


# The memory limit in the Helm chart.
_LIMIT_MIB = 2048
_LARGE_SCENARIO = replace(TYPICAL, model_calls=600, text_bytes=97_000_000)
_PROMPT_PREFIXES = {"ascii": "", "emoji": "\N{SLIGHTLY SMILING FACE}"}


async def measure_backlog(
    servers: Sandbox, store: GraphStore, pipeline: Pipeline
) -> AsyncIterator[Measurement]:
    """Measure the operator under a backlog of sessions that together exceed its memory limit."""
    for name, prefix in _PROMPT_PREFIXES.items():
        session = generate_session(name, _LARGE_SCENARIO)
        for span in session["llm_spans"]:
            span["prompt"] = span["prompt"].replace('"content": "', f'"content": "{prefix}', 1)
        await load_session(store, parse_context(session))
    env = servers.env | {"COGNITION_PROTOCOLS_MEMORY_LIMIT_BYTES": str(_LIMIT_MIB * MIB)}

    async with connect(servers.cluster) as api:
        large_namespace, small_namespace = (
            await api.create_namespace(),
            await api.create_namespace(),
        )
        arguments = ["operator", f"--namespace={large_namespace}", f"--namespace={small_namespace}"]

        async def time_small_sessions() -> float:
            await asyncio.sleep(1)
            return await api.time_until_ready(small_namespace, SMALL_IDS[:20])

        with Service(arguments, servers.directory, env) as operator:
            work = asyncio.gather(
                api.time_until_ready(large_namespace, [*_PROMPT_PREFIXES] * 5),
                time_small_sessions(),
            )
            peak = 0.0
            while not work.done():
                peak = max(peak, operator.measure_rss_mib())
                await asyncio.sleep(0.05)
            large_seconds, small_seconds = await work
            if "OutOfMemory" in operator.log():
                raise RuntimeError("a session took more memory than it had reserved")
    yield Measurement(
        name="Operator's peak memory, ten sessions of 97 MB waiting",
        against="the chart's limit",
        unit="MiB",
        rounds=[(peak, _LIMIT_MIB)],
        at_most=1,
    )
    yield Measurement(
        name="Time for 20 small sessions that come after those",
        against="the large ones",
        unit="s",
        rounds=[(small_seconds, large_seconds)],
        at_most=0.5,
    )
