"""Trace files and stored prompts share one decoder, so each case is tested with both."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cognition_protocols.session.messages import (
    normalize_messages,
    parse_instructions,
    serialize_completion,
    serialize_prompt,
)
from cognition_protocols.session.prompts import read_messages
from tests.detection.builders import (
    LISTING,
    SKILL,
    build_llm_call,
    detect_evidence_kinds,
    to_parametrize_args,
)

GEMINI_TURN = {"role": "user", "parts": [{"text": "Why?"}]}
RESPONSES_TURN = {
    "type": "message",
    "role": "user",
    "content": [{"type": "input_text", "text": "Why?"}],
}
REQUESTS = {
    "Anthropic": {
        "system": [{"type": "text", "text": LISTING}],
        "messages": [{"role": "user", "content": "Why?"}],
    },
    "parts of no known type": [
        {"role": "system", "content": [{"text": LISTING, "cache_control": {"type": "ephemeral"}}]},
        GEMINI_TURN,
    ],
    "Bedrock": {
        "system": [{"text": LISTING}, {"cachePoint": {"type": "default"}}],
        "messages": [{"role": "user", "content": [{"text": "Why?"}]}],
    },
    "Gemini's REST API": {
        "systemInstruction": {"parts": [{"text": LISTING}]},
        "contents": [GEMINI_TURN],
    },
    "Gemini, with a role on the instructions": {
        "system_instruction": {"role": "user", "parts": [{"text": LISTING}]},
        "contents": [GEMINI_TURN],
    },
    "Gemini's SDK": {"config": {"system_instruction": LISTING}, "contents": [GEMINI_TURN]},
    "Gemini, with a question as text": {"system_instruction": LISTING, "contents": "Why?"},
    "OpenAI Responses": {"instructions": LISTING, "input": [RESPONSES_TURN]},
    "OpenAI Responses, with a question as text": {"instructions": LISTING, "input": "Why?"},
    "OpenAI Responses, with a developer message": {
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": LISTING}]},
            RESPONSES_TURN,
        ]
    },
}


@pytest.mark.parametrize("body", **to_parametrize_args(REQUESTS))
def test_raw_and_normalized_requests_give_the_same_messages(body):
    for stored in (json.dumps(body), serialize_prompt(normalize_messages(body))):
        actual = [(message.role, message.text) for message in read_messages(stored)]
        assert actual == [("system", LISTING), ("user", "Why?")]
        assert detect_evidence_kinds(build_llm_call(stored)) == [("enabled", SKILL)]


PARTS = [{"type": "text", "content": LISTING}]
INSTRUCTIONS = {
    "text": LISTING,
    "parts": PARTS,
    "strings": [LISTING],
    "one part": PARTS[0],
    "whole messages": [{"role": "system", "parts": PARTS}],
    "a message with content": [{"role": "system", "content": LISTING}],
    "Gemini's content": {"parts": [{"text": LISTING}]},
}


@pytest.mark.parametrize("instructions", **to_parametrize_args(INSTRUCTIONS))
def test_instructions_are_read_in_every_shape_and_encoding(instructions):
    for value in (instructions, json.dumps(instructions), json.dumps(json.dumps(instructions))):
        assert parse_instructions(value) == [{"role": "system", "content": LISTING}]
    prefixed_prompt = f"{json.dumps(instructions)}\n\n{json.dumps([GEMINI_TURN])}"
    assert detect_evidence_kinds(build_llm_call(prefixed_prompt)) == [("enabled", SKILL)]


@pytest.mark.parametrize("text", ["[1] Be brief.", '{"tone": "brief"}', '"Brief" is best.'])
def test_instructions_that_only_look_like_an_encoding_stay_as_they_are(text):
    assert parse_instructions(text) == [{"role": "system", "content": text}]


ANSWERS = {
    "Anthropic": {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Lag."}],
    },
    "Bedrock": {
        "role": "assistant",
        "content": [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "Lag."}],
    },
    "Gemini": {
        "candidates": [
            {
                "content": {
                    "role": "model",
                    "parts": [{"text": "Hm.", "thought": True}, {"text": "Lag."}],
                }
            }
        ]
    },
    "OpenAI Responses": {
        "instructions": "Be brief.",
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Lag."}]},
        ],
    },
    "OpenTelemetry": [
        {"parts": [{"type": "reasoning", "content": "Hm."}, {"type": "text", "content": "Lag."}]}
    ],
}


@pytest.mark.parametrize("answer", **to_parametrize_args(ANSWERS))
def test_reasoning_is_no_part_of_an_answer(answer):
    assert serialize_completion(normalize_messages(json.dumps(answer), "assistant")) == "Lag."


TEXTS = st.sampled_from(["", "Why?", "é", '{"a": 1}', '"quoted"'])
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "tool", "Human", None])},
    optional={
        "content": TEXTS | st.none() | st.lists(st.fixed_dictionaries({"text": TEXTS})),
        "name": TEXTS,
        "tool_call_id": TEXTS,
        "is_error": st.booleans(),
        "tool_calls": st.just([{"id": "1", "name": "ls", "args": {}}]),
    },
)


@given(st.lists(MESSAGES, min_size=1))
def test_the_fast_path_for_plain_messages_matches_the_decoder(messages):
    assert [(m.role, m.text, len(m.requests)) for m in read_messages(json.dumps(messages))] == [
        (m["role"], m["content"], len(m.get("tool_calls", ())))
        for m in normalize_messages(messages)
    ]
