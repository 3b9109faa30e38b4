import json

from cognition_protocols.sandbox.process import Process
from cognition_protocols.sandbox.stack import COMMAND
from tests.support.command import run_cli
from tests.support.kube import list_analyses, write_final_status
from tests.support.services import WORKER, create_bridge_login
from tests.support.waiting import wait_until

BACKFILL = (*COMMAND, "backfill")


def test_a_dry_run_lists_unreported_sessions_without_a_cluster(
    run_process, load_sessions, graph, tmp_path
):
    load_sessions("a", "b", "c", "reported")
    run_once_flags = ["--run-once", "--input", json.dumps({"session_id": "reported"})]
    assert (
        run_process([*WORKER, *run_once_flags, "--output", tmp_path / "out"], graph.env).returncode
        == 0
    )
    graph.query("MATCH (s:Session {id: 'a'}) SET s.startTime = 1.0")

    def list_session_ids(*flags):
        process = run_cli("backfill", "--dry-run", *flags, env=graph.env)
        assert process.returncode == 0, process.stderr
        return process.stdout.split()

    assert list_session_ids() == ["a", "b", "c"]
    assert list_session_ids("--all", "--since", "2020-01-01") == ["b", "c", "reported"]


def test_backfill_waits_for_capacity_and_resumes_after_an_interruption(
    launch_service, load_sessions, graph, cluster, namespace, tmp_path
):
    load_sessions(*"abcde")
    graph.query("CREATE (:Session {id: $id})", id="d" * 513)
    env = graph.env | create_bridge_login(cluster, namespace)
    limits = {"COGNITION_PROTOCOLS_MAX_UNFINISHED": "2", "COGNITION_PROTOCOLS_KEEP_SUCCEEDED": "0"}

    def get_analyses():
        return {
            analysis["spec"]["sessionId"]: analysis
            for analysis in list_analyses(cluster, namespace)
        }

    first = launch_service(Process("backfill", BACKFILL, tmp_path / "log", variables=env | limits))
    wait_until(lambda: set(get_analyses()) == {"a", "b"})
    write_final_status(cluster, get_analyses()["a"])
    wait_until(lambda: set(get_analyses()) == {"b", "c"})
    assert first.running
    first.stop()

    write_final_status(cluster, get_analyses()["b"], stalled="BackoffLimitExceeded")
    rerun = run_cli("backfill", env=env)
    assert (rerun.returncode, rerun.stdout.split()) == (2, [*"abcde"])
    assert "512" in rerun.stderr
    generations = {
        name: analysis["metadata"]["generation"] for name, analysis in get_analyses().items()
    }
    assert generations == {"a": 1, "b": 2, "c": 1, "d": 1, "e": 1}
    assert {
        analysis["spec"]["ttlSecondsAfterFinished"] for analysis in get_analyses().values()
    } == {3600}
