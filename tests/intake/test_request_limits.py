"""The limit on records, and isolation between requests. The listeners run in this process."""

import asyncio
import gzip
import json
import zlib
from compression import zstd
from functools import partial
from threading import Event
from types import SimpleNamespace

import grpc
import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.intake.grpc import serve_grpc
from cognition_protocols.intake.http import serve_http
from cognition_protocols.intake.receiver import SIGNALS, OtlpError, Receiver
from cognition_protocols.intake.settings import IntakeSettings
from cognition_protocols.runtime.http_server import open_listeners
from cognition_protocols.sandbox.examples.otlp import to_protobuf
from cognition_protocols.sandbox.loopback import HOST, find_free_port
from cognition_protocols.storage.model import Schedule
from tests.support.otlp import JSON, PROTOBUF, export_grpc, export_http

TRACES, LOGS, _ = SIGNALS


def make_receiver(**settings):
    """It has no graph: no request here gets as far as being stored."""
    return Receiver(None, IntakeSettings.load(**settings), Schedule(1, 1))


def make_request(signal, *record_counts):
    if signal is LOGS:
        scopes = [{"logRecords": [{}] * count} for count in record_counts]
        return {"resourceLogs": [{"scopeLogs": scopes}]}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [{}] * count} for count in record_counts]}]}


def encode_field(number, payload):
    length = bytes(len(payload) >> shift & 0x7F | 0x80 for shift in (0, 7, 14)) + b"\0"
    return bytes([number << 3 | 2]) + length + payload


@pytest.mark.parametrize("signal", [TRACES, LOGS], ids=["spans", "logs"])
def test_the_limit_is_exact_across_scopes_in_both_encodings(signal):
    for decode in (
        lambda request: signal.parse_protobuf(to_protobuf(request), 5),
        lambda request: signal.parse_json(json.dumps(request).encode(), 200, 5),
    ):
        assert len(list(decode(make_request(signal, 2, 3)))) == 5
        with pytest.raises(OtlpError, match="more than 5 spans or log records"):
            decode(make_request(signal, 3, 3))


def test_one_span_with_too_many_events_is_refused():
    request = {"resourceSpans": [{"scopeSpans": [{"spans": [{"events": [{}] * 600}]}]}]}
    with pytest.raises(OtlpError, match="more than 500 fields"):
        TRACES.parse_protobuf(to_protobuf(request), 5)
    with pytest.raises(OtlpError, match="more than 500 fields"):
        TRACES.parse_json(json.dumps(request).encode(), 200, 5)
    request["resourceSpans"][0]["scopeSpans"][0]["spans"] = [{"name": '",' * 600}]
    assert len(list(TRACES.parse_json(json.dumps(request).encode(), 200, 5))) == 1


@pytest.mark.parametrize("body", [b"\x0a", b"\x0a\x7f\x12", b"\xff" * 20, b"\x0f"])
def test_malformed_protobuf_is_bad_data(body):
    with pytest.raises(InputError, match="is not a valid ExportTraceServiceRequest"):
        TRACES.parse_protobuf(body, 5)


async def test_a_million_empty_spans_are_refused_over_http_and_grpc():
    receiver = make_receiver()
    ports = SimpleNamespace(http_port=find_free_port(), grpc_port=find_free_port())
    protobuf = encode_field(1, encode_field(2, b"\x12\x00" * 1_000_000))
    bodies = {PROTOBUF: protobuf, JSON: json.dumps(make_request(TRACES, 1_000_000)).encode()}
    async with (
        serve_http(receiver, open_listeners(HOST, ports.http_port, hint=""), None, 200),
        serve_grpc(receiver, HOST, ports.grpc_port, None),
    ):
        for media_type, body in bodies.items():
            arguments = ports, gzip.compress(body), media_type
            response = await asyncio.to_thread(export_http, *arguments, Content_Encoding="gzip")
            assert (response.status, b"MAX_REQUEST_RECORDS" in response.body) == (413, True)
        with pytest.raises(grpc.RpcError, match="more than 50,000 spans") as failure:
            await asyncio.to_thread(export_grpc, ports, protobuf)
    assert failure.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


async def test_each_content_encoding_is_decoded_within_the_size_limit():
    receiver, ports = make_receiver(max_request_bytes=2000), SimpleNamespace()
    ports.http_port = find_free_port()
    compressors = [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("deflate", partial(zlib.compress, wbits=-zlib.MAX_WBITS)),
        ("zstd", zstd.compress),
    ]
    async with serve_http(receiver, open_listeners(HOST, ports.http_port, hint=""), None, 200):
        for encoding, compress in compressors:
            at_limit = compress(b"{}".ljust(2000))
            bodies = at_limit, compress(b"{}".ljust(2001)), at_limit[:-3], b"plain text"
            responses = [
                await asyncio.to_thread(export_http, ports, body, Content_Encoding=encoding)
                for body in bodies
            ]
            assert [response.status for response in responses] == [200, 413, 400, 400], encoding


async def test_a_request_is_answered_while_another_is_being_decoded():
    receiver, release = make_receiver(), Event()
    blocked = asyncio.create_task(receiver.run_in_decoder(lambda: release.wait(60)))
    await asyncio.sleep(0)
    assert await receiver.export(TRACES, list) == TRACES.response_type()
    release.set()
    assert await blocked


def test_large_requests_leave_capacity_for_small_ones():
    receiver = make_receiver(max_request_bytes=1600)
    with receiver.admit(TRACES, "") as reserve_first, receiver.admit(TRACES, "") as reserve_second:
        reserve_first(1600)
        with pytest.raises(OtlpError, match="saturated"):
            reserve_second(800)
        reserve_second(400)
        with receiver.admit(TRACES, "") as reserve_small:
            reserve_small(100)
