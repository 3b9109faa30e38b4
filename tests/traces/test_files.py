"""File encodings, invalid files, compression and multiple inputs."""

import gzip
import io
import json
import sys
import tracemalloc

import pytest

from cognition_protocols.base.settings import MIB, Limits
from cognition_protocols.traces import read_sessions
from tests.traces.builders import EPOCH, build_chat_span, build_transcript_line

FIRST_SESSION = {
    "session_id": "é/会話 1",
    "tool_spans": [{"toolName": "grep", "toolOutput": "Ünïcode ✓"}],
}
SECOND_SESSION = {"session_id": "two"}
TEXT = json.dumps(FIRST_SESSION, ensure_ascii=False)
LINES = f"{TEXT}\n{json.dumps(SECOND_SESSION)}\n"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(LINES, id="lines"),
        pytest.param(LINES.rstrip(), id="no last newline"),
        pytest.param("\n\n" + LINES.replace("\n", "\r\n \r\n"), id="CRLF and blank lines"),
        pytest.param(LINES.encode("utf-8-sig"), id="BOM"),
        pytest.param(b"".join(s.encode("utf-8-sig") for s in LINES.splitlines(True)), id="joined"),
        pytest.param(
            json.dumps([FIRST_SESSION, SECOND_SESSION], indent="\t", sort_keys=True), id="array"
        ),
        pytest.param(
            json.dumps(FIRST_SESSION, indent=1) + json.dumps(SECOND_SESSION, indent=1),
            id="indented values",
        ),
        pytest.param(gzip.compress(LINES.encode()), id="gzip"),
    ],
)
def test_every_file_encoding_gives_the_same_sessions(read_files, content):
    result = read_files(content)

    assert (result.ids, result.errors) == (["é/会話 1", "two"], [])
    assert result.sessions[0].tool_calls[0].output == "Ünïcode ✓"


def test_values_are_parsed_across_buffer_boundaries(read_files, monkeypatch):
    record = FIRST_SESSION | {"session": {"n": -1.5e-7, "ok": True, "no": None, "face": "😀\\"}}
    for size in range(4, 200):
        monkeypatch.setattr("cognition_protocols.traces.json_stream.WINDOW", size)
        result = read_files(
            json.dumps(record)
            + "\n"
            + json.dumps([SECOND_SESSION, FIRST_SESSION], ensure_ascii=False)
        )
        assert (result.ids, result.errors) == (["é/会話 1", "two"], [])
        assert result.sessions[0].properties == record["session"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not a trace, as it is empty"),
        ("id,name", "not a trace, as it does not begin with { or [; the formats are session files"),
        ("# Notes", "not a trace"),
        (b"\x89PNG\r\n\x1a\n", "not a trace"),
        ('{"name": "package", "version": 1}', "not a trace; the formats are session files"),
        ("[1, 2]", "not a trace"),
        ('{\n "session_id": "a"\n "x": 1\n}', "line 3: invalid JSON: expecting ',' delimiter"),
        (f"{TEXT}\n{{oops}}\n{TEXT}", "line 2: invalid JSON: expecting property name"),
        (f"{TEXT}\n{TEXT[:30]}\n{TEXT}", "line 2: invalid JSON"),
        (f"[{TEXT},\n{TEXT}", "line 2: invalid JSON: unexpected end of file"),
        (TEXT[:-9], "line 1: invalid JSON: unexpected end of file"),
        ('{"a": ' + "9" * 5000 + "}", "line 1: invalid JSON: a number has too many digits"),
        ('{\n"session_id": "é"}'.encode("latin-1"), "not a trace, as line 2 is not UTF-8 text"),
        (LINES.encode("utf-16"), "not a trace, as line 1 is not UTF-8 text"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], "invalid gzip file"),
        ('{"session_id": 7}', "line 1: the session id must be a non-empty string"),
        ('{"session_id": ""}', "line 1: the session id must be a non-empty string"),
        ([{"session_id": "x" * 513}], "line 1: the session id has more than 512 characters"),
        (
            [build_chat_span("a", "", {"session.id": "x" * 513})],
            "line 1: the session id has more than 512",
        ),
        ('{"tool_spans": []}', "line 1: the session has no session_id"),
        ('{"session_id": "a", "llm_spans": [1]}', "line 1: llm_spans must be a list of objects"),
        ('{"resourceSpans": [{"scopeSpans": 3}]}', "line 1: scopeSpans must be a list of objects"),
        ('{"a":' * 201 + "1" + "}" * 201, "line 1: nested more than 200 levels deep"),
        ('{"a":' * 201 + "1" + "}" * 201 + "\n", "line 1: nested more than 200 levels deep"),
        ('{"a":' * 100_000 + "\n", "line 1: nested more than 200 levels deep"),
        ("[" * 100_000, "line 1: nested more than 200 levels deep"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_invalid_file_is_reported_and_the_next_is_read(read_files, content, cause):
    result = read_files(content, [SECOND_SESSION])

    (error,) = result.errors
    assert error.startswith(f"0: {cause}")
    assert result.ids == ["two"]


def test_an_invalid_session_does_not_affect_others_in_its_file(read_files):
    result = read_files([FIRST_SESSION, {"session_id": None}, {"what": 1}, SECOND_SESSION])

    assert result.ids == ["é/会話 1", "two"]
    assert [error[:22] for error in result.errors] == [
        "0: line 2: the session",
        "0: line 3: not a trace",
    ]


def test_a_truncated_last_line_gives_a_warning(read_files):
    last = json.dumps(
        build_chat_span("b", "", {"note": "会話", "ok": True}), ensure_ascii=False
    ).encode()
    for length in range(1, len(last)):
        session = read_files(
            json.dumps(build_chat_span("a")).encode() + b"\n" + last[:length]
        ).only_session
        assert len(session.llm_calls) == 1
        assert session.warnings[0].startswith("0: line 2 is cut off")


def test_directories_are_read_in_name_order_with_progress(tmp_path):
    for name in ("b/c.json", "a.txt", ".hidden", ".git/d"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"session_id": name}))
    (tmp_path / "empty").mkdir()
    errors, progress = [], []
    paths = [str(tmp_path / name) for name in ("", "missing", "empty")]
    sessions = read_sessions(
        paths, Limits(), errors.append, lambda *counts: progress.append(counts)
    )

    assert [(s.id, progress[-1]) for s in sessions] == [("a.txt", (3, 6)), ("b/c.json", (4, 5))]
    assert progress == [(1, 6), (2, 6), (3, 6), (4, 5), (5, 5)]
    assert [str(error).removeprefix(f"{tmp_path}/") for error in errors] == [
        "empty: the directory contains no files",
        "missing: No such file or directory",
    ]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_standard_input(read_files, monkeypatch, compress):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(compress(LINES.encode()))))
    assert read_files(paths=["-"]).ids == ["é/会話 1", "two"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_an_oversized_file_is_rejected_with_bounded_memory(read_files, tmp_path, compress):
    (tmp_path / "large").write_bytes(compress(b'{"session_id": "' + b"x" * 20 * MIB))
    tracemalloc.start()
    result = read_files(paths=["large"], max_file_bytes=16 * MIB)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert result.errors == [
        "large: contains more than 16,777,216 bytes; "
        "split it, or raise COGNITION_PROTOCOLS_MAX_FILE_BYTES"
    ]
    assert peak < 8 * MIB


@pytest.mark.parametrize(
    ("limit", "exact_limit"), [("max_session_calls", 3), ("max_session_bytes", 3 * 35)]
)
def test_a_session_beyond_a_limit_is_refused_and_the_rest_is_read(read_files, limit, exact_limit):
    files = [[build_chat_span(name, at=(n, n + 1))] for n, name in enumerate("abc")] + [
        [SECOND_SESSION]
    ]

    assert len(read_files(*files, **{limit: exact_limit}).ids) == 2
    result = read_files(*files, **{limit: exact_limit - 1})
    assert result.ids == ["two"]
    assert f"COGNITION_PROTOCOLS_{limit.upper()}" in result.errors[0]


def test_overlapping_copies_of_a_history_count_once_toward_the_size_limit(read_files):
    lines = [build_transcript_line("assistant", "x" * 100, second) for second in range(4)]
    files = [lines, lines[1:], lines[:3]]

    assert read_files(*files, max_session_bytes=1000).errors == []
    assert "MAX_SESSION_BYTES" in read_files(*files, max_session_bytes=350).errors[0]


def test_a_session_file_in_parts_counts_each_span_once(read_files):
    a, b, span_without_id = {"spanId": "a"}, {"spanId": "b"}, {"toolName": "same"}
    parts = [
        [{"session_id": "s", "tool_spans": spans}]
        for spans in ([a, span_without_id, span_without_id], [b, a])
    ]

    calls = read_files(*parts, parts[0]).only_session.tool_calls
    assert [call.span_id for call in calls] == ["a", "", "", "b"]


@pytest.mark.parametrize(
    "time", [EPOCH, str(EPOCH), EPOCH * 1000, "2026-05-28T20:26:40Z", "2026-05-28 22:26:40+02:00"]
)
def test_session_file_timestamps_may_be_numbers_or_strings(read_files, time):
    assert (
        read_files([{"session_id": "s", "llm_spans": [{"startTime": time}]}]).only_session.start
        == EPOCH
    )


def test_an_unparsable_timestamp_gives_a_warning(read_files):
    spans = [{"startTime": 0}, {"startTime": "01/02/2026 10:00"}]
    (warning,) = read_files([{"session_id": "s", "llm_spans": spans}]).only_session.warnings
    assert warning.startswith("times such as '01/02/2026 10:00' cannot be read")


def test_a_lone_surrogate_is_replaced(read_files):
    span = {"toolName": "t\ud83d", "toolOutput": "😀\ud83d", "own\ud83d": ["\ud83d"]}
    inner = build_chat_span(
        "a", "", {"gen_ai.output.messages": [{"role": "assistant", "content": "\ud83d"}]}
    )
    one, other = read_files([{"session_id": "s\ud83d", "tool_spans": [span]}, inner]).sessions

    call = one.tool_calls[0]
    assert (one.id, call.name, call.output, call.properties["own?"]) == ("s?", "t?", "😀?", ["?"])
    assert other.llm_calls[0].output == "?"
