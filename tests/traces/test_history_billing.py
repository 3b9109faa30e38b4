"""Tiers, fallbacks and repeated replies in made-up histories of Claude Code and Codex."""

import uuid
from datetime import UTC, datetime

import pytest

from tests.traces.builders import EPOCH, build_transcript_line

TOOL_RESULT = [{"type": "tool_result", "tool_use_id": "t1", "content": "ok"}]


def build_reply(time, prompt_tokens, message_id="msg_1", usage=(), **fields):
    counts = {"input_tokens": prompt_tokens, "output_tokens": 1, **dict(usage)}
    message = {"id": message_id, "model": "first", "usage": counts}
    return build_transcript_line("assistant", "Yes", time, message=message, **fields)


def get_prompt_tokens(session):
    return [call.usage.prompt for call in session.llm_calls]


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"speed": "fast", "service_tier": "standard"}, "fast"),
        ({"speed": "standard", "service_tier": "batch"}, "batch"),
        ({"speed": "standard", "service_tier": "standard"}, ""),
    ],
)
def test_claude_code_records_the_tier_in_its_usage(read_files, usage, expected):
    (call,) = read_files([build_reply(0, 5, usage=usage)]).only_session.llm_calls
    assert call.service_tier == expected


@pytest.mark.parametrize(
    ("output_tokens", "expected"), [(7, [("first", 9), ("second", 5)]), (0, [("second", 5)])]
)
def test_a_declined_attempt_is_billed_if_it_wrote_output(read_files, output_tokens, expected):
    iterations = [
        {"type": "message", "model": "first", "input_tokens": 9, "output_tokens": output_tokens},
        {"type": "fallback_message", "model": "second", "input_tokens": 5, "output_tokens": 1},
    ]
    session = read_files([build_reply(0, 5, usage={"iterations": iterations})]).only_session
    assert sorted((call.model, call.usage.prompt) for call in session.llm_calls) == expected


@pytest.mark.parametrize("message_id", ["msg_gateway", "chatcmpl-" + "0" * 32])
@pytest.mark.parametrize("has_request_ids", [True, False])
def test_a_repeated_message_id_does_not_merge_calls(read_files, message_id, has_request_ids):
    def build_part(time, prompt_tokens, **fields):
        fields |= {"requestId": f"req_{prompt_tokens}"} if has_request_ids else {}
        return build_reply(time, prompt_tokens, message_id, **fields)

    main = [
        build_part(0, 10),
        # A tool may finish between two parts of one reply.
        build_transcript_line("user", TOOL_RESULT, 1),
        build_part(2, 10),
        build_transcript_line("user", TOOL_RESULT, 3),
        build_part(4, 20),
        build_transcript_line("user", "And then?", 5),
        build_part(6, 30),
        build_part(7, 30),
    ]
    subagent = [build_part(8, 40, isSidechain=True, agentId="a1")]

    assert get_prompt_tokens(read_files(main, subagent, main).only_session) == [10, 20, 30, 40]


def build_line(time, kind, **payload):
    timestamp = datetime.fromtimestamp(EPOCH + time, UTC).isoformat()
    return {"timestamp": timestamp, "type": kind, "payload": payload}


def build_meta(time, thread, parent=""):
    source = {"subagent": {"thread_spawn": {"parent_thread_id": parent}}} if parent else "cli"
    return build_line(time, "session_meta", id=thread, session_id="root", source=source)


def build_turn(time, tokens, *, has_usage_record=True):
    usage = {"input_tokens": tokens, "output_tokens": 1}
    record = build_line(time, "token_usage_record", response_id=f"resp_{tokens}", usage=usage)
    return [
        build_line(time, "event_msg", type="task_started", turn_id=str(uuid.UUID(int=tokens))),
        build_line(time, "response_item", type="message", role="assistant", content="Done"),
        *([record] if has_usage_record else []),
        build_line(time, "event_msg", type="token_count", info={"last_token_usage": usage}),
    ]


@pytest.mark.parametrize("keeps_timestamps", [True, False])
def test_codex_subagents_do_not_repeat_their_ancestors_calls(read_files, keeps_timestamps):
    def build_replay(time, spawn_time, tokens):
        return build_turn(time if keeps_timestamps else spawn_time, tokens, has_usage_record=False)

    root = [build_meta(0, "root"), *build_turn(1, 10)]
    child = [build_meta(2, "child", "root"), *build_replay(1, 2, 10), *build_turn(3, 20)]
    grandchild = [build_meta(4, "grandchild", "child"), *build_replay(1, 4, 10)]
    grandchild += [*build_replay(3, 4, 20), *build_turn(5, 30)]

    assert get_prompt_tokens(read_files(grandchild, child, root).only_session) == [10, 20, 30]


def test_a_codex_snapshot_is_no_call_even_without_the_parent(read_files):
    child = [build_meta(2, "child", "root"), build_turn(2, 10)[-1], *build_turn(3, 20)]
    assert get_prompt_tokens(read_files(child).only_session) == [20]


def test_codex_applies_the_tier_of_the_latest_settings(read_files):
    lines = [build_meta(0, "root")]
    for time, settings in enumerate(({"service_tier": "priority"}, {}), 1):
        lines.append(
            build_line(time, "event_msg", type="thread_settings_applied", thread_settings=settings)
        )
        lines += build_turn(time, time)

    calls = read_files(lines).only_session.llm_calls
    assert [call.service_tier for call in calls] == ["priority", ""]
