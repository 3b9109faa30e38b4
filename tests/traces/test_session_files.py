import pytest

from cognition_protocols.session import Usage

PROMPT_SPAN = {"spanId": "m1", "startTime": 5, "prompt": "Why?"}
COMPLETED_SPAN = PROMPT_SPAN | {
    "completion": "Lag.",
    "promptTokenCount": 10,
    "completionTokenCount": 2,
}


def build_record(*spans, **fields):
    return {"session_id": "s1", "llm_spans": spans, **fields}


@pytest.mark.parametrize(
    "records",
    [
        [build_record(COMPLETED_SPAN, COMPLETED_SPAN)],
        [build_record(PROMPT_SPAN, COMPLETED_SPAN)],
        [build_record(COMPLETED_SPAN, PROMPT_SPAN)],
        [build_record(COMPLETED_SPAN, COMPLETED_SPAN | {"startTime": "1970-01-01T00:00:05Z"})],
        [build_record(*[COMPLETED_SPAN | {"startTime": None}] * 2)],
        [build_record(PROMPT_SPAN, PROMPT_SPAN), build_record(COMPLETED_SPAN)],
    ],
)
def test_duplicate_spans_are_merged(read_files, records):
    session = read_files(records).only_session
    assert [(call.output, call.usage) for call in session.llm_calls] == [("Lag.", Usage(10, 2))]
    assert session.warnings == []


@pytest.mark.parametrize(
    "spans",
    [
        [COMPLETED_SPAN, COMPLETED_SPAN | {"startTime": 9}],
        [{"spanId": "m1", "prompt": "Why?"}, {"spanId": "m1", "prompt": "How?"}],
    ],
)
def test_calls_that_only_share_an_id_are_each_counted_with_a_warning(read_files, spans):
    session = read_files([build_record(*spans)]).only_session
    assert len(session.llm_calls) == 2
    assert ["share a spanId such as 'm1'" in warning for warning in session.warnings] == [True]


def test_equal_spans_with_no_id_are_separate_calls(read_files):
    assert (
        len(
            read_files(
                [build_record({"prompt": "Why?"}, {"prompt": "Why?"})]
            ).only_session.llm_calls
        )
        == 2
    )


def test_the_resources_of_all_records_are_kept_as_text(read_files):
    records = [
        build_record(resource={"a": "first", "n": 2}),
        build_record(resource={"a": "later", "b": "x"}),
    ]
    assert read_files(records).only_session.resource == {"a": "first", "b": "x", "n": "2"}


@pytest.mark.parametrize(
    "record",
    [
        {"type": "assistant", "message": {"usage": {"input_tokens": 7}}},
        {"response": "Tuesday", "stats": {"models": {}}},
        {"session_type": "AGENT"},
        {"steps": [{"source": "agent"}]},
    ],
)
def test_a_record_of_an_unknown_format_is_an_error(read_files, record):
    result = read_files([record | {"session_id": "s1"}])
    assert result.sessions == []
    assert "not a trace" in result.errors[0]
