"""`report --monitor` and `serve --monitor`."""

import json
import time
from uuid import uuid4

import pytest

from cognition_protocols.results.monitors.spec import read_monitors
from tests.support.command import ROOT, run_cli
from tests.support.http_server import (
    load_and_analyze,
    make_minimal_session,
    run_server,
    write_sessions,
)

TOKENS_OBJECTIVE = {"measure": "tokens", "max": 50}


def write_monitor(directory, **spec):
    resource = {"apiVersion": "protocols.cognition.io/v1alpha1", "kind": "ProtocolMonitor"}
    spec = {"minSessions": 2, "objectives": [TOKENS_OBJECTIVE]} | spec
    path = directory / "monitor.yaml"
    path.write_text(json.dumps(resource | {"metadata": {"name": "support"}, "spec": spec}))
    return path


def build_session(session_id, tokens, age_hours, **labels):
    session = make_minimal_session(session_id, tokens, **labels)
    start_time = time.time() - age_hours * 3600
    session["llm_spans"][0] |= {"startTime": start_time, "endTime": start_time + 1}
    return session


@pytest.mark.parametrize(
    ("spec", "flags", "message"),
    [
        ({"window": "1 day"}, [], "spec.window: must be a duration such as"),
        ({"interval": 60}, [], "spec.interval: must be a duration such as"),
        ({"objectives": []}, [], "a monitor needs objectives, compare or both"),
        ({"objectives": [{"measure": "tokens"}]}, [], "needs min, max or both"),
        ({"objectives": [TOKENS_OBJECTIVE | {"min": 51}]}, [], "min must not be greater"),
        ({"minSession": 5}, [], "spec.minSession: unknown key"),
        ({}, ["--since=1d"], "--since cannot be combined with --monitor"),
        ({}, ["--format=csv"], "the formats table and json, not csv"),
    ],
)
def test_invalid_input_exits_with_2(tmp_path, spec, flags, message):
    path = write_monitor(tmp_path, **spec)
    process = run_cli("report", "--monitor", path, *flags, env={"NEO4J_AUTH": "none"})
    assert process.returncode == 2
    assert message in process.stderr


def test_server_evaluates_the_selected_sessions_in_the_window(tmp_path):
    sessions = [
        build_session("new", 199, 1, team="x"),
        build_session("older", 99, 2, team="x"),
        build_session("expired", 9999, 25, team="x"),
        build_session("unselected", 9999, 1, team="y"),
    ]
    path = write_sessions(tmp_path / "sessions.jsonl", sessions)
    monitors = read_monitors([write_monitor(tmp_path, selector={"matchLabels": {"team": "x"}})])
    with run_server(path, monitors=monitors) as server:
        response = server.json("/api/v1/monitors")
        assert server.json("/api/v1/monitors") == response

    (monitor,) = response["monitors"]
    assert (monitor["name"], monitor["passed"], monitor["sessionCount"]) == ("support", "False", 2)
    (objective,) = monitor["objectives"]
    assert (objective["value"], objective["offendingSessions"]) == (150, ["new", "older"])


def test_unreadable_file_makes_a_passing_monitor_unknown(tmp_path):
    sessions = [build_session(session_id, 1, 1) for session_id in "ab"]
    directory = write_sessions(tmp_path / "sessions" / "valid.jsonl", sessions).parent
    (directory / "truncated.json").write_text('{"session_id": "c", "llm_spans": [')
    with run_server(directory, monitors=read_monitors([write_monitor(tmp_path)])) as server:
        (monitor,) = server.json("/api/v1/monitors")["monitors"]
    assert (monitor["passed"], monitor["reason"]) == ("Unknown", "ReadError")
    assert monitor["objectives"][0]["passed"] == "True"


def test_gate_exit_codes_on_the_graph(graph, tmp_path):
    team = uuid4().hex
    ages = {f"{team}-new": 1, f"{team}-older": 2, f"{team}-expired": 25}
    load_and_analyze(graph, [build_session(name, 99, age, team=team) for name, age in ages.items()])

    def run_gate(*flags, **spec):
        path = write_monitor(tmp_path, selector={"matchLabels": {"team": team}}, **spec)
        return run_cli("report", "--monitor", path, *flags, env=graph.env)

    failed = run_gate()
    assert failed.returncode == 1
    row = " ".join(failed.stdout.splitlines()[1].split())
    assert row == "support tokens max 50 100 - 2 0 False"
    assert f"{team}-new, {team}-older\n" in failed.stderr
    passed = run_gate("--format=json", objectives=[{"measure": "tokens", "max": 100}])
    assert (passed.returncode, json.loads(passed.stdout)["monitors"][0]["passed"]) == (0, "True")
    assert run_gate(minSessions=3).returncode == 1
    assert run_gate("--allow-unknown", minSessions=3).returncode == 0
    assert run_gate("--allow-unknown", objectives=[{"measure": "x", "max": 1}]).returncode == 2


def test_example_is_valid():
    assert list(read_monitors([ROOT / "examples/monitor.yaml"])) == ["agreements"]
