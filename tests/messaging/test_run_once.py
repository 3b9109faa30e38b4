"""The worker's `--run-once` mode, without a broker or broker settings."""

import json
import sys
from uuid import UUID

import pytest

from cognition_protocols.cli import worker
from tests.support.rules import build_call, build_session, write_protocol
from tests.support.services import WORKER


@pytest.fixture
def run_worker(monkeypatch, neo4j_server):
    """A function that runs the worker in this process and returns its exit code."""
    for name, value in neo4j_server.env.items():
        monkeypatch.setenv(name, value)
    # `configure_logs` would remove pytest's handlers.
    monkeypatch.setattr("cognition_protocols.runtime.logs.configure_logs", lambda level: None)

    def run_main(*flags):
        monkeypatch.setattr(sys, "argv", ["worker", *map(str, flags)])
        with pytest.raises(SystemExit) as caught:
            worker.main()
        return caught.value.code

    return run_main


@pytest.fixture
def run_once(run_worker, tmp_path):
    def run_with_input(payload):
        output = tmp_path / "out.json"
        source = payload if isinstance(payload, str) else json.dumps(payload)
        code = run_worker("--run-once", "--input", source, "--output", output)
        return code, json.loads(output.read_text()) if output.exists() else None

    return run_with_input


def test_rules_from_a_protocol_file_reach_the_graph(run_worker, graph, tmp_path):
    graph.clear()
    graph.load(build_session(build_call("refund")))
    protocol = write_protocol(tmp_path, "name: NoRefund, when: {tools: [refund]}, maxCount: 0")
    flags = "--input", '{"session_id": "made-up"}', "--output", tmp_path / "out.json"

    assert run_worker("--run-once", *flags, "--protocol", protocol) == 0

    assert graph.read_metrics("made-up") == {"NoRefund": 0, "RulesPassed": 0}


def test_one_message_from_a_file(run_process, neo4j_server, load_sessions, graph, tmp_path):
    load_sessions("sé")
    source, output = tmp_path / "message.json", tmp_path / "new" / "folder" / "out.json"
    source.write_text('{"session_id": "sé",\r\n "workflow_id": "w1"}\r\n', encoding="utf-8-sig")
    process = run_process(
        [*WORKER, "--run-once", "--input", source, "--output", output], neo4j_server.env
    )
    assert process.returncode == 0, process.stderr
    assert output.read_text() == '{\n  "workflow_id": "w1",\n  "session_id": "s\\u00e9"\n}'
    assert graph.read_report("sé")["protocolsEnabled"] == ["accord", "concord"]


def test_inline_json_gets_a_workflow_id(run_once, load_sessions):
    load_sessions("s1")
    code, written = run_once({"session_id": "s1", "padding": "x" * 5000})
    assert (code, written["session_id"], UUID(written["workflow_id"]).version) == (0, "s1", 4)


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ({"session_id": "absent"}, "is not in the graph"),
        ({"session_id": ""}, "session_id is missing"),
        ('{"session_id": ', "not JSON"),
        ("no-such-file.json", "No such file"),
    ],
)
def test_one_message_that_fails_writes_nothing(run_once, capsys, payload, cause):
    assert run_once(payload) == (1, None)
    assert cause in capsys.readouterr().err


def test_an_array_lists_failed_sessions_but_not_those_that_raised(
    run_once, load_sessions, monkeypatch
):
    load_sessions("s1")
    load_sessions("large", example="both-protocols")
    monkeypatch.setenv("COGNITION_PROTOCOLS_MAX_SESSION_CALLS", "20")
    code, written = run_once([{"session_id": name} for name in ("large", "absent", "s1")])
    assert (code, [item["session_id"] for item in written]) == (0, ["absent", "s1"])


def test_an_array_ends_at_an_invalid_item(run_once, load_sessions, capsys):
    load_sessions("s1")
    code, written = run_once([{"session_id": "s1"}, {"job_id": "j"}, {"session_id": "s1"}])
    assert (code, len(written)) == (1, 1)
    assert "item 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "code", "expected_output"),
    [
        (["--test"], 0, "I'm Alive\n"),
        (["-h"], 0, "--max-sessions"),
        (["--run-once", "--input", "{}"], 2, ""),
        (["--run-once", "--output", "out.json"], 2, ""),
        (["--debug", "--max-inflight-messages", "0"], 2, ""),
    ],
)
def test_flags_that_exit_without_processing(run_worker, capsys, flags, code, expected_output):
    assert run_worker(*flags) == code
    assert expected_output in capsys.readouterr().out
