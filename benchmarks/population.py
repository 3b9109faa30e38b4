"""The sessions in the benchmarks' graph."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from cognition_protocols.sandbox.examples import Scenario, generate_session
from cognition_protocols.session import parse_context
from cognition_protocols.storage.neo4j.session_writer import load_session
from cognition_protocols.storage.neo4j.store import GraphStore

SMALL_IDS = [f"small-{number:04}" for number in range(5000)]
#: Sessions that use both protocols and have no other calls.
SHORT_IDS = [f"short-{number:03}" for number in range(100)]
USUAL_IDS = [f"usual-{number:02}" for number in range(12)]

_REPORT_LABELS = (
    "CognitionProtocolReport",
    "CognitionProtocolExecutionReport",
    "MetricResult",
    "CognitionDetection",
    "CognitionEvaluation",
)


async def run_concurrently[T](
    items: Iterable[T], work: Callable[[T], Awaitable[object]], concurrency: int
) -> None:
    remaining = iter(items)

    async def run_worker() -> None:
        for item in remaining:
            await work(item)

    await asyncio.gather(*(run_worker() for _ in range(concurrency)))


async def load_sessions(store: GraphStore, names: Iterable[str], scenario: Scenario) -> None:
    await run_concurrently(
        names, lambda name: load_session(store, parse_context(generate_session(name, scenario))), 4
    )


async def delete_all_reports(store: GraphStore) -> None:
    """Delete all reports, so that each round creates them instead of updating them."""
    for label in _REPORT_LABELS:
        await store.query(f"MATCH (n:{label}) DETACH DELETE n")


async def delete_session_reports(store: GraphStore, name: str) -> None:
    await store.query(
        "MATCH (:Session {id: $name})<-[:reportsOn|detectionOf|evaluationOf]-(report) "
        "OPTIONAL MATCH (report)<-[:measures]-(result) DETACH DELETE report, result",
        name=name,
    )


async def delete_other_sessions(store: GraphStore, names: list[str]) -> None:
    await delete_all_reports(store)
    await store.query("MATCH (marker:CognitionLoad) DETACH DELETE marker")
    delete_query = (
        "MATCH (n) WHERE NOT n.sessionId IN $names WITH n LIMIT 30000 DETACH DELETE n "
        "RETURN count(*)"
    )
    while (await store.query(delete_query, names=names))[0][0]:
        pass


async def clear_graph(store: GraphStore) -> None:
    while (await store.query("MATCH (n) WITH n LIMIT 30000 DETACH DELETE n RETURN count(*)"))[0][0]:
        pass
