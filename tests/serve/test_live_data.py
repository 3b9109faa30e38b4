"""`serve --data`: the intake's promises, and the commands on its store, with no other server."""

import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest

from cognition_protocols import compare, reports
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import GraphUnavailable
from cognition_protocols.intake.local_analyses import AnalyzerLocked, lock_analyzer
from cognition_protocols.intake.settings import IntakeSettings
from cognition_protocols.queries.watched_files import WatchedFiles
from cognition_protocols.sandbox.examples.otlp import build_export_request
from cognition_protocols.sandbox.stack import ServeProcess
from cognition_protocols.serve.live_data import LiveDataDirectory
from tests.support.command import ROOT, run_cli
from tests.support.http_server import ServerClient, make_minimal_session, run_server, write_sessions
from tests.support.otlp import export_http, generate_spans, run_analyze, send_otlp
from tests.support.waiting import wait_until

# Each server starts a worker process.
pytestmark = pytest.mark.slow

CODING_RULES = ROOT / "examples" / "rules" / "coding.yaml"
PUSH_TRACE = json.loads((ROOT / "examples" / "rules" / "trace.json").read_bytes())
PUSH_SESSION = "made-up-live-push"


@contextmanager
def run_live_server(directory, *, protocol_files=(), files=None, prices_file=None, **settings):
    repository = LiveDataDirectory(
        directory / "data",
        Pipeline.from_options(protocol_files=protocol_files, prices_file=prices_file),
        IntakeSettings.load(quiet_seconds=0, **settings),
        otlp_port=0,
        protocol_files=protocol_files,
        files=files,
    )
    with run_server(repository=repository) as client:
        client.http_port = urlsplit(repository.otlp_url).port
        client.data = repository.directory
        yield client


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Has the protocol `coding` from the file `rules_path`, and follows the directory `traces`."""
    directory = tmp_path_factory.mktemp("live")
    rules_path, traces = shutil.copy(CODING_RULES, directory / "rules.yaml"), directory / "traces"
    traces.mkdir()
    files = WatchedFiles(traces, poll_seconds=0.1, evaluate=False)
    with run_live_server(directory, protocol_files=[rules_path], files=files) as client:
        client.rules_path, client.traces = rules_path, traces
        yield client


def get_result(client, session_id):
    """Return the session's result, or an empty dict if it is missing or stale."""
    response = client.get(f"/api/v1/sessions/{session_id}")
    return response.json() if response.is_success and not response.json().get("stale") else {}


def get_rule_statuses(client):
    protocols = get_result(client, PUSH_SESSION).get("protocols", ())
    return {rule["name"]: rule["status"] for run in protocols for rule in run.get("rules", ())}


def test_any_order_and_repetition_gives_the_result_of_the_file(server):
    session_id, spans = generate_spans("both-protocols")
    request_path = server.traces.parent / "request.json"
    request_path.write_text(json.dumps(build_export_request(spans)))
    expected = run_analyze(request_path, "--protocol", CODING_RULES)[session_id]
    shuffled = random.Random(1).sample(spans * 2, 2 * len(spans))

    for offset in range(0, len(shuffled), 25):
        send_otlp(server, shuffled[offset : offset + 25])

    wait_until(lambda: get_result(server, session_id) == expected)


def test_success_is_reported_only_after_the_commit(server, monkeypatch):
    session_id, spans = generate_spans()
    store = server.repository.store

    async def fail_to_commit(chunks, schedule):
        raise GraphUnavailable("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(store, "store_chunks", fail_to_commit)
        assert export_http(server, build_export_request(spans)).status == 503

    assert export_http(server, build_export_request(spans)).status == 200
    preview = run_cli("forget", session_id, "--dry-run", "--data", server.data)
    assert "would erase 1 chunk" in preview.stdout


def test_an_edited_protocol_is_applied_to_stored_sessions(server):
    send_otlp(server, PUSH_TRACE, "json")
    original = {"TestsBeforePush": "violated", "NoForcePush": "passed"}
    wait_until(lambda: get_rule_statuses(server) == original)

    server.rules_path.write_text("kind: [")
    wait_until(lambda: "stay in effect" in str(server.json("/api/v1/sessions")["warnings"]))
    assert get_rule_statuses(server) == original

    server.rules_path.write_text(CODING_RULES.read_text().replace("git push -f", "git push"))
    wait_until(lambda: get_rule_statuses(server).get("NoForcePush") == "violated")
    assert "stay in effect" not in str(server.json("/api/v1/sessions")["warnings"])

    def list_protocols():
        return [item["name"] for item in get_result(server, PUSH_SESSION).get("protocols", ())]

    server.rules_path.write_text(CODING_RULES.read_text().replace("coding", "renamed"))
    wait_until(lambda: list_protocols() == ["renamed"])

    shutil.copy(CODING_RULES, server.rules_path)
    wait_until(lambda: list_protocols() == ["coding"] and get_rule_statuses(server) == original)


def test_the_sessions_of_a_path_are_stored_as_they_change(server):
    for tokens in (10, 20):
        write_sessions(server.traces / "one.json", [make_minimal_session("from-file", tokens)])
        wait_until(
            lambda tokens=tokens: (
                get_result(server, "from-file").get("counts", {}).get("inputTokens") == tokens
            )
        )


def test_commands_use_the_store_while_the_server_runs(server, tmp_path):
    def run_on_store(*arguments):
        process = run_cli(*arguments, "--data", server.data)
        assert process.returncode == 0, process.stderr
        return process.stdout

    sessions = [make_minimal_session(f"cli-{team}", team=team, suite="cli") for team in "ab"]
    run_on_store("load", write_sessions(tmp_path / "sessions.json", sessions))
    wait_until(lambda: get_result(server, "cli-a") and get_result(server, "cli-b"))
    run_on_store("annotate", "cli-a", "--score", "reward=1")
    assert get_result(server, "cli-a")["scores"] == {"reward": 1}

    flags = "--where", "suite=cli", "--format", "json"
    assert len(json.loads(run_on_store("report", *flags))["sessions"]) == 2
    assert json.loads(run_on_store("skills", *flags))["sessions"] == 2
    assert json.loads(run_on_store("rules", "report", *flags))["sessions"] == 2
    assert len(json.loads(run_on_store("compare", "--by", "team", *flags))["groups"]) == 2
    assert [result.session_id for result in reports("cli-b", data=server.data)] == ["cli-b"]
    assert [group.name for group in compare(by="team", data=server.data).groups] == ["a", "b"]

    run_on_store("forget", "cli-a")
    assert server.get("/api/v1/sessions/cli-a").status_code == 404


def test_only_one_process_analyses_a_store(server):
    with pytest.raises(AnalyzerLocked, match="is running on"), lock_analyzer(server.data):
        pass


def test_after_a_restart_the_protocols_stay_and_old_content_expires(tmp_path):
    with run_live_server(tmp_path, protocol_files=[CODING_RULES]) as client:
        send_otlp(client, PUSH_TRACE, "json")
        wait_until(lambda: get_rule_statuses(client))
        result = get_result(client, PUSH_SESSION)

    with run_live_server(tmp_path, keep_days=0.1 / 86400) as client:
        timeline_path = f"/api/v1/sessions/{PUSH_SESSION}/timeline"
        wait_until(lambda: "--keep-days" in client.get(timeline_path).text)

        assert get_result(client, PUSH_SESSION) == result
        assert list(client.repository.catalog.declared) == ["coding"]


def test_a_restart_with_other_prices_applies_them_to_stored_sessions(tmp_path):
    def get_cost(client):
        return get_result(client, PUSH_SESSION).get("counts", {}).get("dollars")

    with run_live_server(tmp_path) as client:
        send_otlp(client, PUSH_TRACE, "json")
        wait_until(lambda: get_cost(client))

    (prices_file := tmp_path / "prices").write_text("models: [{name: gpt-4o, input: 0, output: 0}]")
    with run_live_server(tmp_path, prices_file=prices_file) as client:
        wait_until(lambda: get_cost(client) == 0)


def test_a_restart_loads_only_the_changed_sessions_that_are_not_forgotten(tmp_path):
    @contextmanager
    def serve_sessions(**token_counts):
        sessions = [make_minimal_session(*item) for item in token_counts.items()]
        files = WatchedFiles(write_sessions(tmp_path / "sessions.json", sessions), evaluate=False)
        files.get_session = Mock(wraps=files.get_session)
        with run_live_server(tmp_path, files=files) as client:
            # Sessions that start at the same time are loaded in reverse order of id.
            wait_until(
                lambda: (
                    get_result(client, "changed").get("counts", {}).get("inputTokens")
                    == token_counts["changed"]
                )
            )
            yield [call.args[0] for call in files.get_session.call_args_list]

    with serve_sessions(changed=10, forgotten=10, unchanged=10) as loaded_ids:
        assert loaded_ids == ["unchanged", "forgotten", "changed"]
        assert run_cli("forget", "forgotten", "--data", tmp_path / "data").returncode == 0

    with serve_sessions(changed=20, forgotten=20, unchanged=10) as loaded_ids:
        assert loaded_ids == ["changed"]


@pytest.mark.parametrize("has_judge", [False, True])
def test_a_changing_file_is_live_and_is_not_sent_to_a_judge(has_judge, tmp_path, monkeypatch):
    monkeypatch.setattr(Pipeline, "has_judge", has_judge)
    (traces := tmp_path / "traces").mkdir()
    write_sessions(traces / "live.json", [make_minimal_session("live")])
    os.utime(write_sessions(traces / "idle.json", [make_minimal_session("idle")]), (1, 1))
    files = WatchedFiles(traces, quiet_seconds=3600, marks_live=True, evaluate=False)
    with run_live_server(tmp_path, files=files) as client:
        wait_until(lambda: get_result(client, "idle") and (has_judge or get_result(client, "live")))

        assert "SessionLive" not in str(get_result(client, "idle"))
        if has_judge:
            assert "no data" in run_cli("forget", "live", "--data", client.data).stderr
        else:
            assert "SessionLive" in str(get_result(client, "live"))


def test_a_store_inside_a_served_path_keeps_its_locks(tmp_path):
    write_sessions(tmp_path / "sessions.json", [make_minimal_session("s1")])
    with run_live_server(tmp_path, files=WatchedFiles(tmp_path, evaluate=False)) as client:
        wait_until(lambda: get_result(client, "s1"))
        # A connection that finds no lock of another process deletes the log when it closes.
        script = "import sqlite3; sqlite3.connect('store.sqlite').execute('PRAGMA user_version')"
        subprocess.run([sys.executable, "-c", script], cwd=client.data, check=True)

        assert (client.data / "store.sqlite-wal").exists()
        assert client.json("/api/v1/sessions")["warnings"] == []
        assert "read it with --data" in run_cli("analyze", client.data / "store.sqlite").stderr


@pytest.mark.parametrize(
    "arguments",
    [["report"], ["skills"], ["compare", "--by=a"], ["rules", "report"], ["forget", "s1"]],
)
def test_a_misspelt_directory_is_refused(arguments, tmp_path):
    process = run_cli(*arguments, "--data", tmp_path / "misspelt")
    assert (process.returncode, "contains no store" in process.stderr) == (2, True)
    assert not (tmp_path / "misspelt").exists()


def test_the_tutorial_shows_a_violation_that_survives_sigkill(tmp_path):
    tutorial = (ROOT / "docs" / "getting-started.md").read_text()
    serve_command = re.search(r"(?m)^cognition-protocols (serve --data .*)", tutorial)[1]
    curl_command = re.search(r"(?m)^curl .*", tutorial)[0]
    arguments = [
        str(ROOT / word) if word.startswith("examples/") else word
        for word in shlex.split(serve_command)
    ]
    arguments[2] = str(tmp_path / arguments[2])
    process = ServeProcess(tmp_path, {}, [*arguments, "--otlp-port=0"])

    def read_printed(pattern):
        return re.findall(pattern, process.log_path.read_text())[-1]

    with process:
        endpoint = read_printed(r"export OTEL_EXPORTER_OTLP_ENDPOINT=(\S+)")
        command = curl_command.replace("http://127.0.0.1:4318", endpoint)
        subprocess.run([*shlex.split(command), "--fail", "--noproxy", "*"], cwd=ROOT, check=True)
        process.kill()
        process.start()
        with ServerClient(process.page_url, None) as client:
            client.headers["Authorization"] = "Bearer " + read_printed(r"Sign in at \S+=(\w+)")
            wait_until(lambda: get_rule_statuses(client).get("TestsBeforePush") == "violated")
