import asyncio

from cognition_protocols.kube.workqueue import WorkQueue


async def drain(queue):
    return [await queue.take() for _ in range(len(queue))]


async def test_keys_are_deduplicated_with_the_newest_hint_and_priority_keys_come_first():
    queue = WorkQueue()
    for key, hint in ("a1", "b1", "a2"):
        queue.add(key, hint)
    queue.add("c", first=True)
    assert await drain(queue) == [("c", None), ("a", "2"), ("b", "1")]


async def test_a_backlog_keeps_keys_without_hints():
    queue = WorkQueue(max_hints=1)
    queue.add("a", "body")
    queue.add("b", "body")
    assert await drain(queue) == [("a", "body"), ("b", None)]


async def test_a_key_is_held_by_one_worker_at_a_time():
    queue = WorkQueue()
    queue.add("a")
    await queue.take()
    queue.add("a")
    second = asyncio.create_task(queue.take())
    await asyncio.sleep(0)
    assert not second.done()
    queue.release("a")
    assert await second == ("a", None)


async def test_the_last_operation_on_a_key_wins():
    queue = WorkQueue()
    queue.add_after("dropped", 0)
    queue.discard("dropped")
    queue.add("delayed")
    queue.add_after("delayed", 3600)
    queue.add_after("soon", 0.01)
    queue.postpone("soon", 3600)
    assert await queue.take() == ("soon", None)
    assert len(queue) == 0
