"""A served session that is still being written has not yet violated `requireAfter`."""

import asyncio
import os
import time

from cognition_protocols.queries.files import Files
from cognition_protocols.queries.watched_files import WatchedFiles
from tests.support.rules import write_protocol, write_refund_logs

RULE = "name: Notified, when: {tools: [refund]}, requireAfter: {tools: [notify]}"
HOUR = 3600


async def wait_for_statuses(repository, expected):
    async with asyncio.timeout(20):
        while True:
            results = [result async for batch in repository.iter_batches() for result in batch]
            if {r.session_id: r.protocols[0].rules[0].status for r in results} == expected:
                return
            await asyncio.sleep(0.01)


async def test_only_a_session_that_just_changed_is_unknown(tmp_path, monkeypatch):
    options = {"protocol_files": write_protocol(tmp_path, RULE), "cache": True}
    path, get_time = write_refund_logs(tmp_path, 1, 0), time.time
    os.utime(path, (get_time() - 2 * HOUR,) * 2)
    repository = WatchedFiles(path, poll_seconds=0.01, quiet_seconds=HOUR, **options)

    async with repository:
        await wait_for_statuses(repository, {"s000": "violated"})
        write_refund_logs(tmp_path, 2, 0)
        await wait_for_statuses(repository, {"s000": "violated", "s001": "unknown"})
        # `analyze` takes files to be complete, although it shares the cache.
        results = await asyncio.to_thread(list, Files(path, **options).stream())
        assert [result.protocols[0].rules[0].status for result in results] == ["violated"] * 2

        monkeypatch.setattr(time, "time", lambda: get_time() + HOUR)
        await wait_for_statuses(repository, {"s000": "violated", "s001": "violated"})
