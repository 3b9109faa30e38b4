"""JSON values that are larger than the read buffer."""

import io
import json
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import MIB
from cognition_protocols.session import to_context
from cognition_protocols.traces.json_stream import DocumentReader
from cognition_protocols.traces.spill import SpillFile, materialize
from tests.traces.builders import build_chat_span, build_otlp_request
from tools.harnesses.catalog import RECORDINGS

pytestmark = pytest.mark.slow

TEXT = st.text(st.sampled_from('au"\\\n é会😀'), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(st.just("spans") | TEXT, inner),
    max_leaves=12,
)


def parse_documents(text, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cognition_protocols.traces.json_stream.WINDOW", window)
        patch.setattr("cognition_protocols.traces.json_stream._BATCH_LENGTH", window)
        return [materialize(d) for d in DocumentReader(io.BytesIO(text.encode()), 200, SpillFile())]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(VALUES, st.integers(4, 24), st.booleans(), st.sampled_from([None, 1]))
@example(["\\" * 40, "😀" * 20, 10**30], 7, True, None)
def test_any_buffer_size_matches_the_standard_parser(value, window, ensure_ascii, indent):
    text = json.dumps({"key": value}, ensure_ascii=ensure_ascii, indent=indent)
    assert parse_documents(text, window) == [{"key": value}]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.builds(json.dumps, VALUES, ensure_ascii=st.booleans()))
@example("[1e999, NaN, -Infinity]")
@example(f"[-0, -0.0, 1E2, 1e-999, {10**30}, {-(2**63) - 1}, {2**64}, 0.1234567890123456789012]")
@example('{"a": 1, "b": 2, "a": 3}')
@example(r'"\ud83d\u0041 \ude00"')
def test_a_line_is_parsed_like_any_other_value(value):
    on_one_line = parse_documents(f'{{"key": {value}}}\n', MIB)
    assert repr(on_one_line) == repr(parse_documents(f'{{\n"key": {value}}}', MIB))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": [1, 2,\n 3 4]}', "line 2: invalid JSON: expecting ',' or ']'"),
        ('{"a": 1,\n\n b: 2}', "line 3: invalid JSON: expecting property name"),
        ('{"a long key"\n 1}', "line 2: invalid JSON: expecting ':'"),
        ('{"a": [1, 2, 3,], "b": "the rest of it"}', "line 1: invalid JSON: expecting value"),
        ('{"a":\n"some \\x text that goes on"}', "line 2: invalid JSON: invalid \\\\escape"),
        ('{"a": [1,\n"cut off here\n', "line 2: invalid JSON: unexpected end of file"),
        ('{"a": ' + "[" * 200 + "]" * 200 + "}", "line 1: nested more than 200 levels deep"),
    ],
    ids=lambda value: value[:24],
)
def test_a_syntax_error_in_a_large_value_reports_its_line(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_documents(text, 4)


def test_a_lone_surrogate_in_a_long_string_is_replaced():
    for window in range(4, 30):
        assert parse_documents(r'{"a": "xx\ud83d\ud83d\ude00\ude00 \ud83d"}', window) == [
            {"a": "xx?😀? ?"}
        ]


def test_lists_spilled_to_disk_give_the_same_sessions(recorded_data, read_files, monkeypatch):
    paths = [str(recorded_data / "traces/public"), str(recorded_data / "faults/traces")]
    paths += [
        str(path)
        for name in ("gemini-cli", "opencode")
        for path in (RECORDINGS / name / "subagent").iterdir()
        if path.name not in ("expected.json", "otel.jsonl")
    ]
    nested = {"session_id": "s", "tool_spans": [{"toolOutput": {"spans": list(range(999))}}]}

    def read_all():
        result = read_files([nested], paths=["0", *paths])
        return [to_context(session) for session in result.sessions], result.errors

    expected = read_all()
    monkeypatch.setattr("cognition_protocols.traces.json_stream.WINDOW", 500)
    monkeypatch.setattr("cognition_protocols.traces.json_stream._BATCH_LENGTH", 2000)
    assert len(expected[0]) > 10
    assert read_all() == expected


def test_a_large_truncated_last_line_gives_a_warning(read_files, monkeypatch):
    monkeypatch.setattr("cognition_protocols.traces.json_stream.WINDOW", 16)
    first, last = (
        json.dumps(build_otlp_request(build_chat_span(name, name="😀"))) for name in "ab"
    )
    for length in range(1, len(last), 7):
        session = read_files(f"{first}\n{last[:length]}\n").only_session
        assert len(session.llm_calls) == 1
        assert session.warnings[0].startswith("0: line 2 is cut off")


PROMPT = "😀" + "x" * 50_000


@pytest.mark.parametrize(
    "document",
    [
        lambda: {"llm_spans": [{"prompt": PROMPT}] * 160, "session_id": "large"},
        lambda: {"session_id": "large", "llm_spans": [{"prompt": PROMPT * 160}]},
        lambda: build_otlp_request(
            *(build_chat_span(str(n), "", {"gen_ai.input.messages": PROMPT}) for n in range(160))
        ),
        lambda: {
            "sessionId": "large",
            "projectHash": "made up",
            "messages": [{"id": str(n), "type": "user", "content": PROMPT} for n in range(160)],
        },
    ],
    ids=["many prompts", "one prompt", "OTLP", "a history in one value"],
)
def test_an_oversized_session_is_rejected_with_bounded_memory(
    read_files, tmp_path, monkeypatch, document
):
    monkeypatch.setattr("cognition_protocols.traces.json_stream.WINDOW", MIB // 8)
    text = json.dumps(document(), ensure_ascii=False)
    (tmp_path / "large").write_text(text, encoding="utf-8")
    tracemalloc.start()
    result = read_files([{"session_id": "small"}], paths=["large", "0"], max_session_bytes=2 * MIB)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    (error,) = result.errors
    assert "more than 2,097,152 bytes of text; raise COGNITION_PROTOCOLS_MAX_SESSION_BYTES" in error
    assert result.ids == ["small"]
    # Loading the full text would take four bytes per character.
    assert peak < 1.5 * len(text)
