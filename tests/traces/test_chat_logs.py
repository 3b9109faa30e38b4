import json

import pytest

from cognition_protocols.base.codes import list_codes
from tests.support.command import run_cli


def build_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def build_request(call_id, name, **arguments):
    return {"id": call_id, "function": {"name": name, "arguments": json.dumps(arguments)}}


GREETING = [build_message("user", "Hello"), build_message("assistant", "Hi")]
OPENAI = {
    "messages": [
        build_message("system", "Be brief."),
        build_message("user", "Cancel 7"),
        build_message("assistant", "Checking", tool_calls=[build_request("a", "get_order", id=7)]),
        build_message("tool", '{"state": "open"}', tool_call_id="a"),
        build_message("assistant", "Done"),
        build_message("user", "Thanks"),
    ]
}
TOOL_USE = {"type": "tool_use", "id": "a", "name": "get_order", "input": {"id": 7}}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "a", "content": '{"state": "open"}'}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        build_message("user", "Cancel 7"),
        build_message("assistant", [{"type": "text", "text": "Checking"}, TOOL_USE]),
        build_message("user", [TOOL_RESULT]),
        build_message("assistant", [{"type": "text", "text": "Done"}]),
        build_message("user", "Thanks"),
    ],
}
RESPONSES = {
    "messages": [
        build_message("developer", "Be brief."),
        build_message("user", "Cancel 7"),
        {"type": "reasoning", "summary": []},
        build_message("assistant", [{"type": "output_text", "text": "Checking"}], type="message"),
        {"type": "function_call", "call_id": "a", "name": "get_order", "arguments": '{"id": 7}'},
        {"type": "function_call_output", "call_id": "a", "output": '{"state": "open"}'},
        build_message("assistant", "Done"),
        build_message("user", "Thanks"),
    ]
}


@pytest.mark.parametrize("log", [OPENAI, ANTHROPIC, RESPONSES])
def test_each_shape_yields_the_same_calls_in_order(read_files, log):
    session = read_files([log | {"id": 7, "model": "m", "labels": {"task": 1}}]).only_session

    assert (session.id, session.labels, session.warnings) == ("7", {"task": "1"}, [])
    calls = sorted(session.calls, key=lambda call: call.start)
    assert [call.span_id for call in calls] == ["turn-1", "reply-1", "a", "reply-2", "turn-2"]
    assert [turn.input for turn in session.agent_calls] == ["Cancel 7", "Thanks"]
    assert [message.text for message in session.llm_calls[0].messages] == ["Be brief.", "Cancel 7"]
    assert (session.llm_calls[0].model, session.output_text) == ("m", "Done")
    (tool,) = session.tool_calls
    assert (tool.name, tool.arguments, tool.result) == ("get_order", {"id": 7}, {"state": "open"})
    assert (tool.success, tool.failed) == (log is ANTHROPIC, False)


@pytest.mark.parametrize(
    ("text", "session_count"),
    [
        (json.dumps({"messages": GREETING}, indent=2), 1),
        (json.dumps([{"messages": GREETING}] * 2), 2),
        ((json.dumps({"messages": GREETING}) + "\n") * 2, 2),
        (json.dumps(GREETING, indent=2), 1),
        (json.dumps([GREETING] * 3), 3),
        ((json.dumps(GREETING) + "\n") * 2, 2),
    ],
)
def test_each_list_is_one_session_and_a_copied_file_adds_none(read_files, text, session_count):
    result = read_files(text, text)

    assert result.errors == []
    assert [session.output_text for session in result.sessions] == ["Hi"] * session_count


def test_bare_list_may_exceed_the_parser_window(read_files):
    parts = [{"type": "text", "text": "x " * 500}] * 3000
    session = read_files(json.dumps([build_message("user", parts), GREETING[1]])).only_session

    assert (session.input_text.count("x"), session.output_text) == (1_500_000, "Hi")


def test_result_belongs_to_the_latest_unanswered_call_of_its_id(read_files):
    messages = [
        *(build_message("assistant", None, tool_calls=[build_request("a", n)]) for n in "xyz"),
        *(build_message("tool", text, tool_call_id="a") for text in ("first", "second")),
    ]
    calls = read_files([{"messages": messages}]).only_session.tool_calls

    assert [(call.span_id, call.name, call.output) for call in calls] == [
        ("a", "x", None),
        ("a#2", "y", "second"),
        ("a#3", "z", "first"),
    ]


def test_error_flag_fails_the_call_and_an_unmatched_result_warns(read_files):
    results = [TOOL_RESULT | {"is_error": True}, TOOL_RESULT]
    messages = [build_message("assistant", [TOOL_USE]), build_message("user", results)]
    session = read_files([{"messages": messages}]).only_session

    assert [(call.success, call.failed) for call in session.tool_calls] == [(False, True)]
    assert list_codes(session.warnings) == ["CallsMissing"]


def test_logs_with_one_id_must_be_prefixes_of_one_conversation(read_files):
    logs = [{"id": "s", "messages": messages} for messages in (GREETING * 2, GREETING)]

    assert len(read_files(logs).only_session.llm_calls) == 2
    assert read_files([*logs, OPENAI | {"id": "s"}]).errors == [
        "different chat logs have the id 's'; give each conversation its own id"
    ]


def test_invalid_message_rejects_only_its_own_log(read_files):
    result = read_files([{"messages": [*GREETING, "text"]}, {"id": "s", "messages": GREETING}])

    assert result.ids == ["s"]
    assert result.errors[0].startswith("0: line 1: messages[2] must be an object whose role is")


def test_times_and_tokens_are_unknown(tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps(OPENAI))

    (result,) = json.loads(run_cli("analyze", str(path), "--format", "json").stdout)["sessions"]

    counts = result["counts"]
    assert (result["startTime"], counts["seconds"], counts["inputTokens"]) == (None, None, None)
    assert (counts["llmCalls"], counts["toolCalls"]) == (2, 1)


def test_tau_bench_runs_have_the_expected_calls(recorded_data, read_files):
    expected = json.loads((recorded_data / "../cases/rules/expected.json").read_bytes())
    result = read_files(paths=[str(recorded_data / "../cases/rules/tau-retail-gpt-4o.jsonl.gz")])

    assert (result.errors, len(result.sessions)) == ([], expected["sessions"])
    assert sum(len(session.llm_calls) for session in result.sessions) == expected["llmCalls"]
    assert sum(len(session.tool_calls) for session in result.sessions) == expected["toolCalls"]
    assert [warning for session in result.sessions for warning in session.warnings] == []
