"""`forget`, and the expiry of received content."""

import json

import pytest

from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from tests.graph.conftest import PLATFORM_SESSION, PROMPT
from tests.support.command import run_cli
from tests.support.in_process_intake import get_contents_without_tombstones
from tests.support.kube import Namespace, get_condition_state
from tests.support.otlp import (
    generate_spans,
    list_session_analyses,
    read_stored_reports,
    send_otlp,
    wait_until_analyzed,
)
from tests.support.queue import Queues
from tests.support.services import make_bridge_service
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("operator")


@pytest.fixture(scope="module")
def operator_env(neo4j_server, judge):
    return neo4j_server.env | judge.env


@pytest.fixture(autouse=True)
def _clean_state(graph, namespace):
    namespace.delete()
    graph.clear()


@pytest.fixture
def queues(rabbitmq_server):
    return Queues(rabbitmq_server.url)


@pytest.fixture
def forget(graph, cluster, queues):
    def forget(*arguments):
        process = run_cli("forget", *arguments, env=graph.env | cluster.env | queues.env)
        assert process.returncode == 0, process.stderr
        return process

    return forget


def list_node_labels(graph):
    return {row["labels"][0] for row in get_contents_without_tombstones(graph)[0]}


def test_forget_restores_the_graph_to_its_state_before_the_session(
    intake, forget, graph, cluster, namespace, queues
):
    other, spans = generate_spans("no-agreement")
    send_otlp(intake, spans)
    wait_until_analyzed(graph, namespace)
    before = graph.dump_contents()
    session_id, spans = generate_spans("both-protocols")
    send_otlp(intake, spans)
    graph.load(generate_session("loaded", EXAMPLES["never-used"]))
    other_namespace = Namespace(cluster)
    other_namespace.create(session_id)
    wait_until_analyzed(graph, namespace)
    letters = Queues(queues.url)
    letters.input = queues.dead
    letters.send("first", session_id, f'{{"session_id": "{session_id}",'.encode(), f"{session_id}2")
    full_contents = graph.dump_contents()

    dry_run_output = forget("--dry-run", session_id, "loaded").stdout

    assert (
        graph.dump_contents(),
        len(other_namespace.all()),
        queues.count_messages(queues.dead),
    ) == (
        full_contents,
        1,
        4,
    )
    for kind in ("CognitionChunk", "LLMCall", "MetricResult", "ProtocolAnalysis", "2 dead letters"):
        assert kind in dry_run_output

    output = forget(session_id, "loaded").stdout

    assert output == dry_run_output.replace("would erase", "erased")
    assert get_contents_without_tombstones(graph) == before
    assert [item["spec"]["sessionId"] for item in namespace.all().values()] == [other]
    assert other_namespace.all() == {}
    remaining_ids = [item["session_id"] for item in queues.take_json(queues.dead, 2)]
    assert remaining_ids == ["first", f"{session_id}2"]
    assert "no data for session" in forget(session_id).stderr


def test_forget_keeps_platform_data_and_creates_no_dead_letter(
    forget, graph, cluster, namespace, queues, tmp_path
):
    graph.query(PLATFORM_SESSION, id="s1", prompt=PROMPT, arguments='{"name": "accord-receiver"}')
    before = graph.dump_contents()
    with make_bridge_service(tmp_path, cluster, namespace.name, queues):
        queues.send("s1", "not-yet-there")
        queues.take(queues.output, 1)
        assert graph.read_report("s1")
        wait_until(lambda: len(namespace.all()) == 2)

        assert "written by the platform" in forget("s1", "not-yet-there").stderr

        assert (graph.dump_contents(), namespace.all()) == (before, {})
        queues.send("s1")
        queues.take(queues.output, 1)
        assert queues.count_messages(queues.dead) == 0


def test_forget_keeps_the_other_session_of_a_shared_trace(intake, forget, graph, namespace):
    (forgotten_id, first), (retained_id, second) = generate_spans(), generate_spans("no-protocol")
    send_otlp(intake, first + [span | {"traceId": first[0]["traceId"]} for span in second])
    wait_until_analyzed(graph, namespace)
    before = read_stored_reports(graph)
    assert set(before) == {forgotten_id, retained_id}

    forget(forgotten_id)
    wait_until_analyzed(graph, namespace)

    assert read_stored_reports(graph) == {retained_id: before[retained_id]}
    assert forgotten_id not in json.dumps(graph.dump_contents(), default=str)
    forget(retained_id)
    assert list_node_labels(graph) == set()


def test_forget_reports_the_stores_that_it_could_not_check(graph):
    graph.load({"session_id": "s1"})
    process = run_cli("forget", "s1", env=graph.env)
    assert (process.returncode, list_node_labels(graph)) == (0, set())
    assert "did not search for analyses" in process.stderr
    assert "did not search for dead letters" in process.stderr


def test_received_content_expires_and_the_reports_stay(intake, new_intake, graph, namespace):
    session_id, spans = generate_spans("both-protocols")
    send_otlp(intake, spans)
    send_otlp(intake, [generate_spans()[1][0] | {"attributes": []}])
    graph.load(generate_session("loaded", EXAMPLES["never-used"]))
    wait_until_analyzed(graph, namespace)
    before = read_stored_reports(graph)

    def list_content_owners():
        calls = graph.query("MATCH (n:State|LLMCall|ToolCall) RETURN DISTINCT n.sessionId AS id")
        return {row["id"] for row in calls} | list_node_labels(graph) & {
            "CognitionChunk",
            "CognitionTrace",
        }

    with new_intake(f"--keep-days={1 / 86400}"):
        wait_until(lambda: list_content_owners() == {"loaded"})

    assert read_stored_reports(graph) == before
    assert session_id in run_cli("report", "--agent=lead", "--format=csv", env=graph.env).stdout
    assert run_cli("backfill", "--all", "--dry-run", env=graph.env).stdout == "loaded\n"
    rerun = namespace.wait(namespace.create(session_id), "Failed")
    assert get_condition_state(rerun, "Stalled") == ("True", "SessionExpired")
    assert read_stored_reports(graph) == before

    # A session that resumes after expiry gets a warning about the expired calls.
    resumed = generate_spans("never-used", session_id)[1]
    send_otlp(intake, resumed)
    wait_until_analyzed(graph, namespace)
    assert "earlier calls has expired" in read_stored_reports(graph)[session_id]["warnings"][0]
    assert {
        analysis["status"]["phase"] for analysis in list_session_analyses(namespace, session_id)
    } == {"Succeeded"}
