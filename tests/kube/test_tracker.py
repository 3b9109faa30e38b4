"""ResourceTracker's count of unfinished resources, with scripted watch events."""

import asyncio
from collections import defaultdict

from cognition_protocols.kube.client import WatchEvent
from cognition_protocols.kube.managed.tracker import ResourceTracker
from cognition_protocols.kube.settings import ResourceSettings
from cognition_protocols.kube.types import Key
from cognition_protocols.runtime.shutdown import run_background_tasks


class ScriptedClient:
    def __init__(self):
        self._changes = defaultdict(asyncio.Queue)

    async def create(self, kind, namespace, body):
        return body

    async def watch(self, kind, namespace, selector, **options):
        while True:
            yield await self._changes[namespace].get()
            self._changes[namespace].task_done()

    async def relist(self, namespace):
        for change_type in ("LISTING", "LISTED"):
            self._changes[namespace].put_nowait(WatchEvent(change_type, {}))
        await self._changes[namespace].join()


async def count_after_relists(scope, relisted_namespaces):
    client = ScriptedClient()
    tracker = ResourceTracker(client, scope, {}, ResourceSettings())
    counts = []
    async with run_background_tasks(tracker.run()):
        for key in (Key("a", "first"), Key("b", "second"), Key("b", "third")):
            await tracker.create(key, {"sessionId": key.name, "requestId": "1"}, {})
        for namespace in relisted_namespaces:
            await client.relist(namespace)
            counts.append(tracker.unfinished_count)
    return counts


async def test_a_relist_clears_only_the_pending_writes_of_its_namespace():
    assert await count_after_relists(["a", "b"], ["a", "b"]) == [2, 0]


async def test_a_cluster_wide_relist_clears_all_pending_writes():
    assert await count_after_relists([None], [None]) == [0]
