"""The operator applies changed CognitionProtocols to stored sessions."""

import asyncio
from collections import Counter
from copy import deepcopy
from types import SimpleNamespace
from unittest import mock

import pytest

from cognition_protocols.base.errors import GraphUnavailable
from cognition_protocols.kube import reanalysis
from cognition_protocols.kube.client import Conflict
from cognition_protocols.kube.definitions import DefinitionController
from cognition_protocols.kube.kinds import PROTOCOLS
from cognition_protocols.kube.shards import Shard
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.storage.test_revisions_contract import RULE, store_session
from tests.support.kube import get_condition, get_condition_state
from tests.support.waiting import wait_until

SPEC = {"rules": [RULE | {"maxCount": 1}], "reanalyzeWindow": "9999d"}


class FakeCluster:
    """One CognitionProtocol, and ten stale sessions. Those that end in 0 have expired."""

    def __init__(self, **spec):
        metadata = {"name": "shop", "uid": "u", "generation": 1, "resourceVersion": "0"}
        self.resource = {"metadata": metadata, "spec": SPEC | spec, "status": {}}
        self.stale_ids = [f"s{index}" for index in range(10)]
        self.attempted_ids, self.judged_count, self.error = [], 0, None

    async def get(self, *_):
        resource = deepcopy(self.resource)
        await asyncio.sleep(0)
        return resource

    async def replace_status(self, kind, namespace, name, status, *, resource_version):
        if resource_version != self.resource["metadata"]["resourceVersion"]:
            raise Conflict("the resource has changed")
        self.resource["metadata"]["resourceVersion"] += "0"
        self.resource["status"] = status

    async def list_stale_ids(self, *_):
        return list(self.stale_ids)

    async def reanalyze_sessions(
        self, pipeline, store, protocol, session_ids, reserve_judge, slots
    ):
        if self.attempted_ids and self.error:
            raise self.error
        self.attempted_ids += session_ids
        granted_count = await reserve_judge(len(session_ids))
        self.judged_count += granted_count
        self.stale_ids = [
            item for item in self.stale_ids if item not in session_ids or item == "s0"
        ]
        return Counter("expired" if item == "s0" else "updated" for item in session_ids)

    async def run_until(self, reason, shard_count=1, has_live_work=lambda: False):
        """Start new operators, and stop them when the condition Reanalyzed has `reason`."""
        async with asyncio.timeout(10), asyncio.TaskGroup() as group:
            tasks = []
            for index in range(shard_count):
                pipeline = SimpleNamespace(catalog=Catalog(), limit_concurrency=lambda count: count)
                definitions = DefinitionController(self, pipeline.catalog, shard_count)
                definitions._load_definition(self.resource)
                controller = reanalysis.ReanalysisController(
                    definitions, pipeline, self, Shard(index, shard_count), has_live_work
                )
                tasks.append(group.create_task(controller.run()))
            await asyncio.sleep(0.02)
            while get_condition_state(self.resource, "Reanalyzed")[1] != reason:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            for task in tasks:
                task.cancel()
        return self.resource["status"]["reanalysis"]


@pytest.fixture
def fake(monkeypatch):
    fake = FakeCluster(reanalyzeJudgeSessions=4)
    monkeypatch.setattr(reanalysis, "reanalyze_sessions", fake.reanalyze_sessions)
    monkeypatch.setattr(reanalysis, "_BATCH_SIZE", 3)
    return fake


async def test_shards_split_the_sessions_and_share_the_judge_budget(fake):
    status = await fake.run_until("Succeeded", shard_count=3)

    assert sorted(fake.attempted_ids) == [f"s{index}" for index in range(10)]
    assert (status["total"], status["updated"], status["expired"]) == (10, 9, 1)
    assert (status["judged"], fake.judged_count) == (4, 4)
    assert all(shard["total"] for shard in status["shards"])


async def test_the_status_holds_no_session_id(fake):
    fake.stale_ids = [f"private-{index}" for index in range(10)]
    status = await fake.run_until("Succeeded")

    assert status["updated"] == 10
    assert "private" not in str(fake.resource)


@pytest.mark.parametrize(("range_size", "updated_count"), [(1, 2), (2, 3)])
async def test_a_restart_resumes_after_the_last_batch(fake, monkeypatch, range_size, updated_count):
    monkeypatch.setattr(reanalysis, "compute_hash_range", lambda item: int(item[1]) // range_size)
    fake.error = GraphUnavailable("no graph")
    assert (await fake.run_until("RetryScheduled"))["updated"] == updated_count
    assert get_condition(fake.resource, "Reanalyzed")["message"].endswith("no graph")

    fake.error = None
    status = await fake.run_until("Succeeded")

    assert fake.attempted_ids == [f"s{index}" for index in range(10)]
    assert (status["total"], status["updated"], status["expired"]) == (10, 9, 1)
    assert fake.judged_count == 4


async def test_a_retry_finds_a_session_that_became_stale_below_the_cursor(fake, monkeypatch):
    async def fail_once(*arguments):
        if fake.attempted_ids and "r0" not in fake.stale_ids + fake.attempted_ids:
            fake.stale_ids.append("r0")
            raise GraphUnavailable("no graph")
        return await fake.reanalyze_sessions(*arguments)

    monkeypatch.setattr(reanalysis, "compute_hash_range", lambda item: int(item[1]))
    monkeypatch.setattr(reanalysis, "reanalyze_sessions", fail_once)
    monkeypatch.setattr(reanalysis, "_CONCURRENT_BATCHES", 1)
    monkeypatch.setattr(reanalysis, "_RETRY_SECONDS", 0)
    status = await fake.run_until("Succeeded")

    assert (status["total"], status["updated"], status["expired"]) == (11, 10, 1)


async def test_no_batch_starts_while_there_is_live_work(fake):
    has_live_work = mock.Mock(return_value=True)
    await fake.run_until("Progressing", has_live_work=has_live_work)

    assert (has_live_work.called, fake.attempted_ids) == (True, [])


@pytest.mark.server
async def test_two_shards_apply_a_new_and_a_changed_protocol(graph, namespace, start_operators):
    graph.clear()
    async with GraphStore(graph.settings) as store:
        for index in range(6):
            await store_session(store, f"s{index}")
    operators = start_operators(*(["--shards=2", f"--shard={index}"] for index in range(2)))
    path = PROTOCOLS.build_path(None, "shop")

    def get_final_status():
        resource = namespace.request("GET", path)
        condition = get_condition(resource, "Reanalyzed") or {}
        state = condition.get("status"), condition.get("observedGeneration")
        return state == ("True", resource["metadata"]["generation"]) and resource["status"]

    header = {"apiVersion": PROTOCOLS.api_version, "kind": PROTOCOLS.name}
    body = header | {"metadata": {"name": "shop"}, "spec": SPEC}
    namespace.request("POST", PROTOCOLS.build_path(None), body)
    try:
        first = wait_until(get_final_status, 60)
        assert {graph.read_metrics(f"s{index}")["FewRefunds"] for index in range(6)} == {1}
        name = namespace.create("s0")
        finished = namespace.wait(name, "Succeeded")["status"]
        namespace.request("PATCH", path, {"spec": {"rules": [RULE | {"maxCount": 0}]}})
        second = wait_until(get_final_status, 60)
        wait_until(lambda: namespace.get(name)["status"] == finished | {"staleProtocols": ["shop"]})
        table = namespace.cluster.kubectl("get", "pa", "-n", namespace.name)
    finally:
        namespace.request("DELETE", path)
        for operator in operators:
            operator.kill()
        # Otherwise the sessions of later tests would be stale.
        graph.query("MATCH (node:CognitionDefinition) DELETE node")

    assert {graph.read_metrics(f"s{index}")["FewRefunds"] for index in range(6)} == {0}
    assert first["revision"] != second["revision"]
    assert [status["reanalysis"]["updated"] for status in (first, second)] == [6, 6]
    assert (len(second["reanalysis"]["shards"]), list(namespace.all())) == (2, [name])
    assert finished["revisions"] == {"shop": first["revision"]}
    assert [row.split()[-1] for row in table.splitlines()] == ["STALE", '["shop"]']
