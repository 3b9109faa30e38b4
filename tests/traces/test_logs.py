"""Synthetic MAS-Lab events and Claude Code transcripts."""

import json

import pytest

from cognition_protocols.session import Usage
from tests.traces.builders import build_maslab_event, build_transcript_line


def build_turn(time, **id_fields):
    return [
        build_maslab_event("mas_call_start", f"mas-{time}", time),
        build_maslab_event("execution_start", "lead-u1-exec", time, input="Hi"),
        build_maslab_event("llm_call_start", f"m{time}", time + 1, **id_fields),
        build_maslab_event("llm_call_end", f"m{time}", time + 2, output="Hello"),
        build_maslab_event("execution_end", "lead-u1-exec", time + 3),
    ]


def test_events_inherit_the_session_id_of_other_events(read_files):
    result = read_files(
        build_turn(0, session_id="a") + build_turn(10, session_id="b") + build_turn(20)
    )

    assert [(s.id, [c.end - c.start for c in s.calls]) for s in result.sessions] == [
        ("a", [3, 1]),
        ("b", [3, 3, 1, 1]),
    ]


def test_events_without_a_session_id_use_a_formatting_independent_hash(read_files):
    events = build_turn(0) + build_turn(10)
    reformatted = "\r\n\r\n".join(json.dumps(record, sort_keys=True) for record in events)
    result = read_files(events, reformatted, build_turn(20))

    assert [len(session.llm_calls) for session in result.sessions] == [2, 1]


@pytest.mark.parametrize(
    ("tokens_used", "usage"),
    [({"prompt_tokens": 9, "completion_tokens": 2}, Usage(9, 2)), (11, Usage(11)), (0, None)],
)
def test_tokens_of_newer_events(read_files, tokens_used, usage):
    events = [
        build_maslab_event("llm_call_start", "m", 0),
        build_maslab_event("llm_call_end", "m", 1, tokens_used=tokens_used),
    ]
    assert read_files(events).only_session.llm_calls[0].usage == usage


@pytest.mark.parametrize("link", [{"llm_call_id": "m"}, {"llm_call_id": "", "parent_call_id": "m"}])
@pytest.mark.parametrize("time", [0, 2])
def test_a_prompt_is_linked_to_its_call_in_either_order(read_files, link, time):
    messages = [{"role": "system", "content": "Be brief."}]
    prompt = build_maslab_event("context_assembled", "", time, messages=messages, **link)
    (call,) = read_files(
        [prompt, build_maslab_event("llm_call_start", "m", 1)]
    ).only_session.llm_calls
    assert json.loads(call.input) == messages


def test_a_transcript_call_has_only_its_new_messages(read_files):
    listing = {"type": "skill_listing", "content": "- a: First", "names": ["a", "p:b"]}
    request = {"type": "tool_use", "id": "t1", "name": "Skill", "input": {"skill": "c"}}
    error_result = {
        "type": "tool_result",
        "tool_use_id": "t1",
        "content": "Unknown",
        "is_error": True,
    }
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 2, "cache_read_input_tokens": 4}
    session = read_files(
        [
            {"type": "summary", "summary": "A talk"},
            build_transcript_line("attachment", None, 0, attachment=listing),
            build_transcript_line("user", "Hi", 1),
            build_transcript_line(
                "assistant", "Let me see.", 2, message={"id": "m1", "usage": usage}
            ),
            build_transcript_line(
                "assistant",
                [request],
                3,
                message={"id": "m1", "usage": usage | {"output_tokens": 5}},
            ),
            build_transcript_line("user", [error_result], 4),
            build_transcript_line("user", "A reminder", 5, isMeta=True),
            build_transcript_line(
                "assistant", "Sorry.", 6, message={"id": "m2", "usage": {"output_tokens": 3}}
            ),
            build_transcript_line(
                "assistant", "API error", 7, message={"id": "m3", "model": "<synthetic>"}
            ),
            {"type": "something new"},
        ]
    ).only_session

    first, second = session.llm_calls
    assert [(m.role, m.text) for m in first.messages] == [
        ("system", "<skill_listing>\n- a: First\n- p:b: \n</skill_listing>"),
        ("user", "Hi"),
    ]
    assert (first.usage, second.usage) == (Usage(7, 5, 4, 2), None)
    assert not first.prompt_is_whole
    assert [(c.success, c.failed) for c in session.tool_calls] == [(False, True)]
    assert [m.role for m in second.messages] == ["tool", "user"]
    assert [(c.name, c.arguments, c.result) for c in session.tool_calls] == [
        ("Skill", {"skill": "c"}, {"status": "error", "content": "Unknown"})
    ]
    assert (session.input_text, session.output_text) == ("Hi", "Sorry.")


@pytest.mark.parametrize(("id_fields", "name"), [({"agentId": "a1"}, "a1"), ({}, "unknown")])
def test_subagent_calls_are_attributed_to_the_subagent(read_files, id_fields, name):
    sidechain_fields = {"isSidechain": True, **id_fields}
    parent = [build_transcript_line("user", "Hi", 0), build_transcript_line("assistant", "Done", 3)]
    answer = build_transcript_line("assistant", "Seen", 2, parentUuid="user-1", **sidechain_fields)
    session = read_files(
        [build_transcript_line("user", "Look", 1, **sidechain_fields), answer], parent
    ).only_session

    assert [(c.agent, c.input, c.output) for c in session.agent_calls] == [
        ("(main)", "Hi", "Done"),
        (name, "Look", "Seen"),
    ]
    assert {c.agent: c.messages[0].text for c in session.llm_calls} == {
        "(main)": "Hi",
        name: "Look",
    }
    assert session.agents == list(id_fields.values())
