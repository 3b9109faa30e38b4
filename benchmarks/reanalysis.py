"""Applying a changed protocol with ``reanalyzeWindow``, against one resource for each session.

The protocol has one rule, the sessions are small, and the two ways alternate in going first.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from itertools import count

from benchmarks import population
from benchmarks.cluster import ApiClient, Body, connect, create_operator
from benchmarks.measurements import Measurement
from cognition_protocols.kube.kinds import ANALYSES, PROTOCOLS
from cognition_protocols.sandbox.examples import SMALL
from cognition_protocols.sandbox.stack import start_sandbox
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore

MAX_SESSION_COUNT = 1000
_NAME = "bench"


async def measure_reanalysis(session_count: int, rounds: int) -> AsyncIterator[Measurement]:
    session_ids, max_counts = population.SMALL_IDS[: min(session_count, MAX_SESSION_COUNT)], count()

    def build_spec(window: str | None) -> Body:
        """Return a new revision, which applies to every session."""
        rule = {"name": "FewCalls", "when": {"tools": ["*"]}, "maxCount": next(max_counts)}
        return {"rules": [rule], "reanalyzeWindow": window}

    with start_sandbox(bare=True) as servers:
        os.environ.update(servers.neo4j.env)
        async with GraphStore(GraphSettings.load()) as store, connect(servers.cluster) as api:
            await population.load_sessions(store, session_ids, SMALL)
            namespace = await api.create_namespace()
            header = {"apiVersion": PROTOCOLS.api_version, "kind": PROTOCOLS.name}
            body = header | {"metadata": {"name": _NAME}, "spec": build_spec(None)}
            await api.send_request("POST", PROTOCOLS.build_path(None), body)

            async def measure_resources() -> float:
                await _apply_spec(api, build_spec(None), "Ready")
                seconds = await api.time_until_ready(namespace, session_ids)
                # Otherwise the operator would mark them as stale during the next measurements.
                await api.send_request("DELETE", ANALYSES.build_path(namespace))
                return len(session_ids) / seconds

            async def measure_bulk() -> float:
                start_time = time.perf_counter()
                status = await _apply_spec(api, build_spec("9999d"), "Reanalyzed")
                if status["reanalysis"]["updated"] != len(session_ids):
                    raise RuntimeError(f"not every session was updated: {status['reanalysis']}")
                return len(session_ids) / (time.perf_counter() - start_time)

            with create_operator(servers, namespace):
                # The first two write the reports, and warm up the servers for both sides.
                order = [measure_resources, measure_bulk]
                rates = []
                for _ in range(rounds + 1):
                    by_side = {measure: await measure() for measure in order}
                    rates.append((by_side[measure_bulk], by_side[measure_resources]))
                    order.reverse()
    yield Measurement(
        name="Small sessions a second, reanalyzeWindow",
        against="a resource for each",
        unit="/s",
        rounds=rates[1:],
        at_least=3,
    )


async def _apply_spec(api: ApiClient, spec: Body, condition_type: str) -> Body:
    """Change the protocol, and return its status once the condition ``condition_type`` is true."""
    path = PROTOCOLS.build_path(None, _NAME)
    resource = await api.send_request("PATCH", path, {"spec": spec}, "merge-patch+json")
    async with asyncio.timeout(600):
        return await api.wait_for_condition(PROTOCOLS.build_path(None), resource, condition_type)
