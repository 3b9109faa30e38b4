"""Copied messages, subagents and tokens in synthetic histories of command-line harnesses."""

import json
from itertools import permutations

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.session import Usage
from tests.traces.builders import build_transcript_line

SKILL_REQUEST = [
    {"type": "tool_use", "id": "t1", "name": "Skill", "input": {"skill": "concord-initiator"}}
]
SKILL_RESULT = [{"type": "tool_result", "tool_use_id": "t1", "content": "Launching skill"}]
SUBAGENT_FIELDS = {"isSidechain": True, "agentId": "a1"}
REGRESSION_CASES = (
    *("claude-advisor-tokens.jsonl", "claude-copied-history.jsonl"),
    *("claude-subagent-in-progress-lines.jsonl", "codex-rollout.jsonl"),
    *("gemini-cli-chat.json", "qwen-code-chat.jsonl"),
)


def build_reply(number, time, content="Yes", usage=(), **fields):
    """Build an assistant line whose input token count is ``number``."""
    counts = {"input_tokens": number, "output_tokens": 1, **dict(usage)}
    message = {"id": f"msg_{number:024}", "model": "small", "usage": counts}
    return build_transcript_line("assistant", content, time, message=message, **fields)


def wrap_in_progress(inner, agent="a1"):
    data = {"type": "agent_progress", "agentId": agent, "message": inner}
    return {"type": "progress", "sessionId": "s1", "data": data, "parentToolUseID": "t0"}


def get_prompt_tokens(session):
    return sorted((call.agent, call.usage.prompt) for call in session.llm_calls)


def get_tokens_by_session(read_result):
    assert read_result.errors == []
    return {s.id: [call.usage.prompt for call in s.llm_calls] for s in read_result.sessions}


@pytest.mark.parametrize("name", REGRESSION_CASES)
def test_files_with_known_values(recorded_data, read_files, name):
    expected = json.loads((recorded_data / "faults/traces/expected.json").read_text())[name]
    read_result = read_files(paths=[str(recorded_data / "faults/traces" / name)])
    results = list(map(Pipeline.from_environment().analyze, read_result.sessions))

    counts = [result.counts.model_dump(by_alias=True) for result in results]
    totals = {key: sum(session_counts[key] or 0 for session_counts in counts) for key in counts[0]}
    totals |= {"sessions": len(results), "protocolsActivated": results[0].protocols_activated}
    del expected["fault"]
    assert ({key: totals[key] for key in expected}, read_result.errors) == (expected, [])


@pytest.mark.parametrize("kind", ["advisor_message", "compaction"])
@pytest.mark.parametrize("lines", [(0,), (1,), (0, 1)])
def test_separately_billed_steps_count_once(read_files, kind, lines):
    step = {"type": kind, "model": "large", "input_tokens": 90, "cache_read_input_tokens": 10}
    steps = [{"type": "message", "input_tokens": 5}, step, {"type": "fallback_message"}, step]
    blocks = [
        build_reply(5, time, usage={"iterations": steps if time in lines else []})
        for time in (0, 1)
    ]

    assert [(call.model, call.usage) for call in read_files(blocks).only_session.llm_calls] == [
        ("small", Usage(5, 1)),
        *[("large", Usage(100, 0, 10))] * 2,
    ]


def test_interleaved_sessions_keep_their_entries_across_batches(read_files):
    texts = {number: "x" * 70_000 if number == 100 else f"Yes {number}" for number in range(1, 200)}
    lines = [
        build_reply(number, 1, text, uuid=f"u{number}", sessionId=f"s{number % 2}")
        for number, text in texts.items()
    ]

    assert {
        session.id: [(call.usage.prompt, call.output) for call in session.llm_calls]
        for session in read_files(lines).sessions
    } == {
        f"s{parity}": [item for item in texts.items() if item[0] % 2 == parity] for parity in (0, 1)
    }


def test_a_relayed_subagent_counts_once_beside_its_own_file(read_files):
    subagent_history = [
        build_reply(2, 2, SKILL_REQUEST, **SUBAGENT_FIELDS),
        build_transcript_line("user", SKILL_RESULT, 3, **SUBAGENT_FIELDS),
        build_reply(3, 4, **SUBAGENT_FIELDS),
    ]
    caller = [
        build_reply(1, 1),
        *map(wrap_in_progress, subagent_history[:2]),
        wrap_in_progress(subagent_history[0]),
    ]

    assert get_prompt_tokens(read_files(caller).only_session) == [("(main)", 1), ("a1", 2)]
    for files in permutations([caller, subagent_history]):
        session = read_files(*files).only_session
        assert get_prompt_tokens(session) == [("(main)", 1), ("a1", 2), ("a1", 3)]
        assert [(call.agent, call.success) for call in session.tool_calls] == [("a1", True)]


def test_a_relayed_subagent_with_no_id_is_the_one_whose_file_was_read(read_files):
    subagent_history = build_reply(2, 2, SKILL_REQUEST, **SUBAGENT_FIELDS)
    assert get_prompt_tokens(
        read_files([wrap_in_progress(subagent_history, agent="")], [subagent_history]).only_session
    ) == [("a1", 2)]


def test_subagents_of_subagents_and_other_progress(read_files):
    hook = wrap_in_progress({}) | {"data": {"type": "hook_progress", "message": "Running"}}
    session = read_files(
        [
            hook,
            wrap_in_progress(build_reply(1, 1)),
            wrap_in_progress(wrap_in_progress(build_reply(2, 2), "a2")),
        ]
    ).only_session
    assert get_prompt_tokens(session) == [("a1", 1), ("a2", 2)]


@pytest.mark.parametrize("overrides", [{}, {"uuid": "another"}])
def test_inherited_messages_are_attributed_to_the_caller(read_files, overrides):
    caller = [build_reply(1, 1, SKILL_REQUEST), build_transcript_line("user", SKILL_RESULT, 2)]
    subagent_history = [
        caller[0] | SUBAGENT_FIELDS | overrides,
        caller[1] | SUBAGENT_FIELDS,
        build_reply(2, 3, **SUBAGENT_FIELDS),
    ]

    for files in permutations([caller, subagent_history]):
        session = read_files(*files).only_session
        assert get_prompt_tokens(session) == [("(main)", 1), ("a1", 2)]
        assert [call.agent for call in session.tool_calls] == ["(main)"]


def test_a_reply_inherited_by_two_subagents_counts_once(read_files):
    one, other = ([build_reply(1, 1, isSidechain=True, agentId=name)] for name in ("a1", "a2"))
    assert get_prompt_tokens(read_files(other, one).only_session) == [("a1", 1)]


@pytest.mark.parametrize(
    "copied", [build_reply(1, 1), build_reply(1, 5), build_reply(1, 1, forkedFrom={})]
)
def test_a_copied_reply_counts_in_the_session_that_made_it(read_files, copied):
    original = [build_reply(1, 1, session="z"), build_reply(2, 2, session="z")]
    fork = [copied, build_reply(3, 6)]

    for files in permutations([original, fork]):
        assert get_tokens_by_session(read_files(*files)) == {"z": [1, 2], "s1": [3]}
    assert get_tokens_by_session(read_files(fork)) == {"s1": [1, 3]}


def test_the_original_session_takes_precedence_over_a_marked_fork(read_files):
    original = [build_reply(1, 1, session="z"), build_reply(2, 9, session="z")]
    fork = [build_reply(1, 1, forkedFrom={"sessionId": "z"}), build_reply(3, 6)]
    assert get_tokens_by_session(read_files(fork, original)) == {"z": [1, 2], "s1": [3]}


@pytest.mark.parametrize(("content", "time"), [("Yes", 2), ("No", 1)])
def test_a_proxys_ids_may_recur_in_unrelated_sessions(read_files, content, time):
    message = {"id": "msg_1", "usage": {"input_tokens": 7}}
    one = build_transcript_line("assistant", "Yes", 1, message=message)
    other = build_transcript_line("assistant", content, time, message=message, session="s2")
    assert get_tokens_by_session(read_files([one], [other])) == {"s1": [7], "s2": [7]}


def build_rollout(thread, *records, **meta):
    records = [("session_meta", {"id": thread, **meta}), *records]
    return [
        {
            "timestamp": f"2026-01-01T00:{len(thread):02}:{time:02}Z",
            "type": kind,
            "payload": payload,
        }
        for time, (kind, payload) in enumerate(records)
    ]


def build_token_event(total, last=None):
    info = {"total_token_usage": {"input_tokens": total, "output_tokens": 0}}
    info |= {"last_token_usage": {"input_tokens": last}} if last else {}
    return "event_msg", {"type": "token_count", "info": info}


ASSISTANT_ITEM = "response_item", {"type": "message", "role": "assistant", "content": "Yes"}
USER_ITEM = "response_item", {"type": "message", "role": "user", "content": "Well?"}


@pytest.mark.parametrize(
    "records",
    [
        [
            ASSISTANT_ITEM,
            build_token_event(10, 10),
            build_token_event(10, 10),
            USER_ITEM,
            ASSISTANT_ITEM,
            build_token_event(30, 20),
        ],
        [
            build_token_event(10, 10),
            ASSISTANT_ITEM,
            USER_ITEM,
            build_token_event(30, 20),
            ASSISTANT_ITEM,
        ],
        [ASSISTANT_ITEM, build_token_event(10), USER_ITEM, ASSISTANT_ITEM, build_token_event(30)],
    ],
    ids=["repeated", "before the reply", "totals only"],
)
def test_codex_reports_tokens_in_several_ways(read_files, records):
    assert get_tokens_by_session(read_files(build_rollout("a", *records))) == {"a": [10, 20]}


def test_a_codex_fork_counts_only_its_own_calls(read_files):
    before = [USER_ITEM, ASSISTANT_ITEM, build_token_event(10, 10)]
    copied = [("session_meta", {"id": "z"}), *before]
    fork = build_rollout(
        "aa", *copied, USER_ITEM, ASSISTANT_ITEM, build_token_event(30, 20), forked_from_id="z"
    )
    assert get_tokens_by_session(read_files(fork, build_rollout("z", *before))) == {
        "z": [10],
        "aa": [20],
    }


def test_gemini_cli_message_updates_are_merged(read_files):
    payload = {"id": "m1", "type": "gemini", "content": "Yes", "model": "g", "timestamp": 1}
    with_tokens = payload | {
        "tokens": {"input": 10, "tool": 2, "output": 3, "thoughts": 4, "total": 19}
    }
    with_tool_call = with_tokens | {"toolCalls": [{"id": "c", "name": "x", "status": "cancelled"}]}
    header = {"sessionId": "s1", "projectHash": "p"}
    session = read_files(
        [header, payload, with_tokens, with_tool_call, {"$set": {"messages": [with_tool_call]}}]
    ).only_session

    assert [call.usage for call in session.llm_calls] == [Usage(12, 7)]
    assert [(call.name, call.failed) for call in session.tool_calls] == [("x", True)]


def test_qwen_codes_events_give_the_tokens_that_its_replies_lack(read_files):
    def build_api_event(time, count, **fields):
        payload = {"event.name": "qwen-code.api_response", "input_token_count": count, **fields}
        return build_transcript_line("system", None, time, systemPayload={"uiEvent": payload})

    def build_answer(time, **fields):
        return build_transcript_line(
            "assistant", None, time, message={"parts": [{"text": "Yes"}]}, **fields
        )

    with_tokens = build_answer(2, usageMetadata={"promptTokenCount": 10})
    chat = [
        build_api_event(1, 10),
        with_tokens,
        build_api_event(3, 20, subagent_name="a1"),
        build_api_event(4, 30),
        build_answer(5),
    ]
    assert get_prompt_tokens(read_files(chat).only_session) == [
        ("(main)", 10),
        ("(main)", 30),
        ("a1", 20),
    ]


def test_spans_without_prompts_do_not_replace_a_history(read_files):
    def build_model_span(number):
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": number}
        return {"span_id": f"m{number}", "attributes": attributes | {"session.id": "s1"}}

    session = read_files(
        [build_reply(1, 1, SKILL_REQUEST)], [build_model_span(1), build_model_span(2)]
    ).only_session
    assert (get_prompt_tokens(session), len(session.tool_calls)) == ([("(main)", 1)], 1)
    assert "lacks model calls that its spans record: 1" in session.warnings[0]


@pytest.mark.parametrize(
    ("agent_arguments", "names"),
    [
        ([{"subagent_type": "voter"}], ["voter"]),
        ([{"subagent_type": "voter", "name": name} for name in ("db", "api")], ["db", "api"]),
        ([{"subagent_type": "voter"}] * 2, ["voter a0", "voter a1"]),
        ([{}], ["a0"]),
    ],
)
def test_claude_code_subagents_are_named_from_their_arguments(read_files, agent_arguments, names):
    lines = []
    for n, arguments in enumerate(agent_arguments):
        request = [{"type": "tool_use", "id": f"t{n}", "name": "Agent", "input": arguments}]
        result = [{"type": "tool_result", "tool_use_id": f"t{n}", "content": "Done"}]
        lines += [
            build_reply(10 + n, 3 * n, request),
            build_reply(20 + n, 3 * n + 1, isSidechain=True, agentId=f"a{n}"),
            build_transcript_line("user", result, 3 * n + 2, toolUseResult={"agentId": f"a{n}"}),
        ]
    session = read_files(lines).only_session
    assert [call.agent for call in session.agent_calls] == ["(main)", *names]
    assert session.warnings == []
