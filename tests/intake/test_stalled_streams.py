"""gRPC calls that never send their message. The listener runs in this process."""

import asyncio

import grpc

from cognition_protocols.intake.grpc import _MAX_CONCURRENT_READS, serve_grpc
from cognition_protocols.intake.receiver import READ_TIMEOUT_SECONDS, SIGNALS, Receiver
from cognition_protocols.intake.settings import IntakeSettings
from cognition_protocols.sandbox.loopback import HOST, find_free_port
from cognition_protocols.storage.model import Schedule

METHOD = f"/{SIGNALS[0].service}/Export"


async def test_stalled_streams_do_not_block_another_sender(monkeypatch):
    monkeypatch.setattr("cognition_protocols.intake.grpc._PREEMPTION_SECONDS", 0.05)
    receiver, port = Receiver(None, IntakeSettings.load(), Schedule(1, 1)), find_free_port()
    async with (
        serve_grpc(receiver, HOST, port, None),
        grpc.aio.insecure_channel(f"{HOST}:{port}") as channel,
    ):
        stalled = [channel.stream_unary(METHOD)() for _ in range(_MAX_CONCURRENT_READS + 1)]
        codes = [asyncio.create_task(stream.code()) for stream in stalled]
        # One is preempted by the last, so from then on the others hold every slot.
        done, _ = await asyncio.wait(
            codes, timeout=READ_TIMEOUT_SECONDS / 2, return_when=asyncio.FIRST_COMPLETED
        )
        assert {task.result() for task in done} == {grpc.StatusCode.UNAVAILABLE}

        assert await channel.unary_unary(METHOD)(b"", timeout=READ_TIMEOUT_SECONDS / 2) == b""

        for stream in stalled:
            stream.cancel()
