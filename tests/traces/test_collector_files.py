"""Output of the Collector's file exporter, and other OTLP protobuf files."""

import base64
import gzip
import json
import random

import pytest

from cognition_protocols.base.settings import MIB
from cognition_protocols.session import to_context
from cognition_protocols.traces.files import zstd
from tests.traces.builders import build_chat_span, build_otlp_request
from tests.traces.test_exports import HELLO, RECORDINGS


def load_collector_file(file_format):
    return gzip.decompress((RECORDINGS / f"collector-{file_format}.gz").read_bytes())


def iter_requests(data):
    while data:
        end = 4 + int.from_bytes(data[:4])
        yield data[4:end]
        data = data[end:]


@pytest.mark.parametrize(
    "data",
    [
        *map(
            load_collector_file, ("json-zstd", "json-native", "proto", "proto-zstd", "proto-native")
        ),
        b"".join(iter_requests(load_collector_file("proto"))),
        bytes(4) + load_collector_file("proto"),
        gzip.compress(load_collector_file("proto")),
    ],
    ids=["json-zstd", "json-native", "proto", "zstd", "native", "bare", "empty first", "gzip"],
)
def test_every_format_gives_the_same_session_as_jsonl(read_files, data):
    session = read_files(data).only_session

    assert to_context(session) == to_context(read_files(load_collector_file("json")).only_session)
    assert [call.name for call in session.tool_calls] == ["activate_skill", "run_shell_command"]
    assert "concord-initiator" in session.llm_calls[1].input
    assert session.warnings == []


@pytest.mark.parametrize("file_format", ["json", "proto", "json-zstd", "proto-zstd"])
def test_a_truncated_request_is_skipped_with_a_warning(read_files, file_format):
    session = read_files(load_collector_file(file_format)[:-9]).only_session

    assert len(session.llm_calls) == 4
    (warning,) = session.warnings
    assert "is cut off and was left out" in warning


def test_a_truncated_zstd_stream_is_rejected(read_files):
    assert read_files(load_collector_file("json-native")[:-9]).errors == [
        "0: invalid zstd file: unexpected end of file; read it again once its writer has finished"
    ]


@pytest.mark.parametrize("file_format", ["proto", "proto-zstd"])
def test_a_corrupted_file_gives_sessions_or_an_error(read_files, file_format):
    rng = random.Random(file_format)
    for _ in range(15):
        data = bytearray(load_collector_file(file_format))
        data[rng.randrange(600)] = rng.randrange(256)
        result = read_files(bytes(data))
        assert result.sessions or result.errors


def test_the_size_limit_applies_after_zstd_decompression(read_files):
    compressed = zstd.compress(bytes(4 * MIB))
    for data in (compressed, len(compressed).to_bytes(4) + compressed):
        (error,) = read_files(data, max_file_bytes=MIB).errors
        assert "COGNITION_PROTOCOLS_MAX_FILE_BYTES" in error


def test_an_attribute_in_bytes_is_read_as_text(read_files):
    request = build_otlp_request(build_chat_span("a"))
    messages = request["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["attributes"][1]
    messages["value"] = {"bytesValue": base64.b64encode(json.dumps(HELLO).encode()).decode()}
    assert json.loads(read_files([request]).only_session.llm_calls[0].input) == HELLO
