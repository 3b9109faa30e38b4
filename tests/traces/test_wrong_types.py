"""A field of any type gives sessions or an error message, never an exception."""

import json
from itertools import islice

import pytest

from tests.traces.builders import (
    build_flat_span,
    build_maslab_event,
    build_tool_span,
    build_transcript_line,
)
from tests.traces.test_exports import EXPORT_FORMATS
from tests.traces.test_spans import CONTAINERS, PROMPTS

pytestmark = pytest.mark.slow

BLOCKS = [
    {"type": "text", "text": "Hi"},
    {"type": "tool_use", "id": "t", "name": "x", "input": {}},
    {"type": "tool_result", "tool_use_id": "t", "content": "ok"},
]
SAMPLES = CONTAINERS | {
    **{
        name: EXPORT_FORMATS[name]
        for name in (
            "Langfuse download",
            "LangSmith query",
            "MLflow 2",
            "Phoenix tree",
            "Zipkin traces",
        )
    },
    "prompts": [
        build_flat_span(name, "") | {"attributes": attributes}
        for name, attributes in PROMPTS.items()
    ],
    "tool": [build_tool_span("t", "", "x", {"input.value": "{}", "output.value": "{}"})],
    "events": [
        build_maslab_event("llm_call_start", "m", 0, session_id="s", run_id="r"),
        build_maslab_event(
            "context_assembled", "", 0, llm_call_id="m", messages=[{"role": "user"}]
        ),
        build_maslab_event("llm_call_end", "m", 1, status="ok", tokens_used={"total": 1}),
    ],
    "transcript": [
        build_transcript_line("assistant", BLOCKS, 0, message={"usage": {"input_tokens": 1}}),
        build_transcript_line("user", BLOCKS, 1, isSidechain=True),
    ],
    "session file": [{"session_id": "s", "llm_spans": [{"startTime": 1, "duration": 1}]}],
}
INVALID_VALUES = (None, -1e308, "x\ud83d", [[], {}], {"type": []})


def iter_mutations(value):
    yield from INVALID_VALUES
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: mutated} for mutated in iter_mutations(item))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from (
                [*value[:index], mutated, *value[index + 1 :]] for mutated in iter_mutations(item)
            )


@pytest.mark.parametrize("records", SAMPLES.values(), ids=SAMPLES)
def test_any_field_may_have_any_type(read_files, records):
    # Every third mutation still covers each field with one or two invalid values.
    for mutated in islice(iter_mutations(records), 0, None, 3):
        result = read_files(mutated if isinstance(mutated, list) else json.dumps(mutated))
        assert result.sessions or result.errors, mutated
