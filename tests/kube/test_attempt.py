"""Validation, timeouts and interruption of an attempt, without a cluster."""

import asyncio
import socket

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import InputError
from cognition_protocols.judge import JudgeService
from cognition_protocols.kube.controller import Controller, attempt_analysis, validate_spec_names
from cognition_protocols.kube.types import Analysis, AnalysisSpec
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.sandbox.loopback import HOST
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore


@pytest.mark.parametrize(
    ("protocol", "message"),
    [
        ("accord", "protocol 'accord' has no metric ConcordRounds"),
        ("concorde", "no protocol 'concorde' has metrics"),
    ],
)
def test_a_threshold_on_an_unknown_metric_or_protocol_is_rejected(protocol, message):
    threshold = {"protocol": protocol, "metric": "ConcordRounds", "max": 3}
    with pytest.raises(InputError, match=f"^spec.thresholds: {message}"):
        validate_spec_names(AnalysisSpec(session_id="s", thresholds=[threshold]), Catalog.load())


async def test_an_unresponsive_graph_is_an_outage_not_a_timeout(monkeypatch):
    monkeypatch.setenv("COGNITION_PROTOCOLS_GRAPH_CHECK_SECONDS", "0.1")
    pipeline = Pipeline(Catalog(), JudgeService(None))
    with socket.create_server((HOST, 0)) as unresponsive_server:
        monkeypatch.setenv("NEO4J_URI", f"bolt://{HOST}:{unresponsive_server.getsockname()[1]}")
        store = GraphStore(GraphSettings.load())
        error = await attempt_analysis(
            pipeline, store, AnalysisSpec(session_id="s", timeout_seconds=1)
        )
        await store.close()
    assert error.reason == "GraphUnavailable"
    assert "did not answer within 0.1 s" in str(error)


async def test_an_attempt_whose_event_arrives_during_a_lease_loss_is_resumed():
    resources = {
        name: {"metadata": {"name": name, "uid": name, "generation": 1, "resourceVersion": "1"}}
        | {"spec": {"sessionId": name}}
        for name in ("quick", "slow")
    }
    started, is_slow_released = asyncio.Queue(), asyncio.Event()

    class Client:
        async def get(self, kind, namespace, name):
            return resources[name]

        async def replace_status(self, kind, namespace, name, status, resource_version):
            resources[name]["status"] = status
            return resources[name]

    async def run_attempt(spec):
        started.put_nowait(spec.session_id)
        try:
            await asyncio.Future()
        finally:
            if spec.session_id == "slow":
                await is_slow_released.wait()

    async def list_started():
        async with asyncio.timeout(10):
            return {await started.get(), await started.get()}

    controller = Controller(Client(), run_attempt, concurrency=2)
    for resource in resources.values():
        controller.handle_event(Analysis.model_validate(resource), is_deleted=False)
    for _ in range(2):
        leadership = asyncio.create_task(controller.run())
        assert await list_started() == {"quick", "slow"}
        leadership.cancel()
        await asyncio.sleep(0.05)
        controller.handle_event(Analysis.model_validate(resources["quick"]), is_deleted=False)
        is_slow_released.set()
        await asyncio.wait([leadership])
