"""A failed call counts as an attempt, for every source format and result text."""

import json

import pytest

from cognition_protocols.session import to_context
from tests.detection.builders import (
    CONCORD,
    MANIFEST,
    SCRIPT,
    SKILL,
    detect_script_calls,
    to_parametrize_args,
)
from tests.detection.builders import build_tool_call as stored_tool
from tests.traces.builders import build_maslab_event, build_tool_span, build_transcript_line

TEXT = "The skills service did not answer."
CALLS = {
    "a load": ("activate_skill", {"name": SKILL}),
    "a read": ("read_file", {"file_path": MANIFEST}),
    "a script": ("run_skill_script", {"skill": SKILL, "script": "concord_initiator.py"}),
    "a command line": ("Bash", {"command": f"python {SCRIPT} status"}),
}


def build_spans(name, arguments, result, failed):
    payloads = {"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": result}
    return [
        build_tool_span("t1", "", name, payloads, status={"code": "ERROR" if failed else "UNSET"})
    ]


def build_events(name, arguments, result, failed):
    return [
        build_maslab_event("tool_call_start", "t1", 0, tool_name=name, arguments=arguments),
        build_maslab_event(
            "tool_call_end", "t1", 1, output=result, status="error" if failed else "ok"
        ),
    ]


def build_session_file(name, arguments, result, failed):
    span = stored_tool(name, arguments, result) | {"success": False, "failed": failed}
    return [{"session_id": "s1", "tool_spans": [span]}]


def build_transcript(name, arguments, result, failed):
    answer = {"type": "tool_result", "tool_use_id": "t1", "content": result, "is_error": failed}
    return [
        build_transcript_line(
            "assistant", [{"type": "tool_use", "id": "t1", "name": name, "input": arguments}], 0
        ),
        build_transcript_line("user", [answer], 1),
    ]


def get_evidence_kinds(session):
    return [item.kind for item in CONCORD.detect(to_context(session)).evidence]


@pytest.mark.parametrize(
    "source", [build_spans, build_events, build_session_file, build_transcript]
)
@pytest.mark.parametrize("call", **to_parametrize_args(CALLS))
def test_a_failed_call_with_a_result_is_an_attempt(read_files, source, call):
    assert get_evidence_kinds(read_files(source(*call, TEXT, failed=True)).only_session) == [
        "attempted"
    ]
    assert get_evidence_kinds(read_files(source(*call, TEXT, failed=False)).only_session) == [
        "activated"
    ]


def build_mcp_result(is_error, key="isError"):
    return {"content": [{"type": "text", "text": TEXT}], key: is_error}


MCP_RESULTS = {
    "as it is": lambda is_error: json.dumps(build_mcp_result(is_error)),
    "in snake case": lambda is_error: json.dumps(build_mcp_result(is_error, "is_error")),
    "with more keys": lambda is_error: json.dumps(
        build_mcp_result(is_error) | {"structuredContent": None, "x": 1}
    ),
    "in JSON-RPC": lambda is_error: json.dumps(
        {"jsonrpc": "2.0", "id": 1, "result": build_mcp_result(is_error)}
    ),
    "wrapped": lambda is_error: json.dumps({"output": json.dumps(build_mcp_result(is_error))}),
    "as a Python dict": lambda is_error: repr(build_mcp_result(is_error)),
    "printed": lambda is_error: (
        f"meta=None content=[TextContent(text='{TEXT}')] isError={is_error}"
    ),
}


@pytest.mark.parametrize("source", [build_spans, build_events, build_session_file])
@pytest.mark.parametrize("result", **to_parametrize_args(MCP_RESULTS))
def test_an_mcp_error_is_an_attempt(read_files, source, result):
    for is_error, kind in ((True, "attempted"), (False, "activated")):
        assert get_evidence_kinds(
            read_files(source(*CALLS["a load"], result(is_error), failed=False)).only_session
        ) == [kind]


@pytest.mark.parametrize(
    "result",
    [
        {"role": "tool", "error": TEXT},
        {"role": "tool", "content": None, "error": TEXT},
        {"type": "tool_result", "error": TEXT},
        {"functionResponse": {"response": {"error": TEXT}}},
        {"toolResult": {"status": "error", "content": [{"text": TEXT}]}},
        {"type": "error-text", "value": TEXT},
    ],
)
@pytest.mark.parametrize("source", [build_spans, build_session_file])
def test_each_providers_way_to_report_an_error_is_an_attempt(read_files, source, result):
    assert get_evidence_kinds(
        read_files(source(*CALLS["a load"], result, failed=False)).only_session
    ) == ["attempted"]


def test_a_script_that_ran_and_exited_with_an_error_still_ran():
    span = stored_tool(*CALLS["a script"], {"exit_code": 2, "stdout": "", "stderr": "usage:"})
    assert [call.exit_code for call in detect_script_calls(span | {"failed": True})] == [2]
