"""How the time of an analysis grows with the session and with the graph."""

import statistics
from collections.abc import AsyncIterator
from functools import partial

from benchmarks import population
from benchmarks.measurements import Measurement, time_awaitable
from benchmarks.offline import TENFOLD
from benchmarks.population import SHORT_IDS, SMALL_IDS, USUAL_IDS
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.sandbox.stack import Sandbox
from cognition_protocols.storage.neo4j.reanalysis import iter_backfill_ids
from cognition_protocols.storage.neo4j.store import GraphStore


async def measure_growth(
    servers: Sandbox, store: GraphStore, pipeline: Pipeline
) -> AsyncIterator[Measurement]:
    """Run this part last, since it shrinks the graph. The small graph gets the warmer server."""

    async def measure_median_ms(names: list[str]) -> float:
        times = []
        for name in names:
            await population.delete_session_reports(store, name)
            times.append(await time_awaitable(pipeline.run(store, name)))
        return 1000 * statistics.median(times)

    await population.load_sessions(store, ["tenfold"], TENFOLD)
    yield Measurement(
        name="Time, 10x session from the graph",
        against="1x",
        unit="ms",
        rounds=[
            (await measure_median_ms(["tenfold"]), await measure_median_ms(USUAL_IDS[:1]))
            for _ in range(5)
        ],
        at_most=11,
    )

    # The number of reports must scale with the graph too. The memory part has created them all.
    unreported = [name async for name in iter_backfill_ids(store, only_unreported=True, since=None)]
    await population.run_concurrently(unreported, partial(pipeline.run, store), 4)
    sample_ids = {"small": SMALL_IDS[::100], "with both protocols": SHORT_IDS[::100] * 10}
    large_graph_ms = {
        kind: [await measure_median_ms(names) for _ in range(5)]
        for kind, names in sample_ids.items()
    }
    await population.delete_other_sessions(
        store, [name for names in sample_ids.values() for name in names]
    )
    for kind, names in sample_ids.items():
        yield Measurement(
            name=f"Time a session, {kind}, 100x graph",
            against="1x",
            unit="ms",
            rounds=[(time, await measure_median_ms(names)) for time in large_graph_ms[kind]],
            at_most=1.25,
        )
