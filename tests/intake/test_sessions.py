"""When a received session is analysed, and what happens when a session changes."""

import json
import time
from contextlib import contextmanager

import pytest

from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.storage.neo4j.build_queue import lease_due_sessions
from cognition_protocols.storage.neo4j.connection import Connection
from tests.graph.conftest import PLATFORM_SESSION, PROMPT
from tests.support.command import run_cli
from tests.support.kube import get_condition_state
from tests.support.otlp import (
    generate_spans,
    list_session_analyses,
    read_stored_reports,
    send_otlp,
    wait_until_analyzed,
    wait_until_built,
)
from tests.support.waiting import wait_until
from tests.traces.builders import build_otlp_request, build_tool_span

pytestmark = pytest.mark.usefixtures("operator")
AGREED = [{"metric": "ConcordWorstOffSatisfaction", "min": 0.6}]


@pytest.fixture(scope="module")
def operator_env(neo4j_server, judge):
    return neo4j_server.env | judge.env


def count_calls(graph, session_id):
    counts = read_stored_reports(graph, session_id).get(session_id, {}).get("counts", {})
    return sum(counts.get(f"{kind}Calls", 0) for kind in ("agent", "llm", "tool"))


@contextmanager
def suspend_intake(intake):
    intake.stop()
    try:
        yield
    finally:
        intake.start()


def wait_for_rerun(namespace, name, phase):
    wait_until(lambda: namespace.get(name)["metadata"]["generation"] > 1, 60)
    return namespace.wait(name, phase)


def write_platform_session(graph, session_id):
    graph.query(PLATFORM_SESSION, id=session_id, prompt=PROMPT, arguments="{}")


def test_a_session_is_built_after_the_quiet_period_or_the_refresh_interval(
    new_intake, graph, namespace
):
    session_id, spans = generate_spans()
    with new_intake("--quiet-seconds=3600") as intake:
        send_otlp(intake, spans[-1:])
        time.sleep(1.5)
        assert graph.query("MATCH (s:Session {id: $id}) RETURN s", id=session_id) == []
    with new_intake("--quiet-seconds=3600", refresh_seconds=0.5) as intake:
        send_otlp(intake, spans[1:-1])
        wait_until(lambda: list_session_analyses(namespace, session_id))
    # The session stays due until it is quiet.
    assert graph.query("MATCH (feed:CognitionFeed) WHERE feed.dueAt IS NOT NULL RETURN feed.id")
    with new_intake() as intake:
        send_otlp(intake, spans[:1])
        wait_until_analyzed(graph, namespace)
    assert count_calls(graph, session_id) == len(spans)


def test_a_late_span_refreshes_the_report_without_judge_requests(intake, graph, namespace, judge):
    session_id, spans = generate_spans("both-protocols")
    send_otlp(intake, spans)
    wait_until_analyzed(graph, namespace)
    (first,), request_count = list_session_analyses(namespace, session_id), len(judge.requests)
    assert request_count > 0
    assert first["metadata"]["labels"]["protocols.cognition.io/source"] == "intake"

    send_otlp(intake, spans[:5], "json")
    wait_until_analyzed(graph, namespace)
    assert list_session_analyses(namespace, session_id) == [first]

    user_analysis = namespace.create(session_id)
    namespace.wait(user_analysis, "Succeeded")
    late = next(item for item in generate_spans()[1] if item["name"] == "execute_tool")
    send_otlp(
        intake, [late | {"traceId": spans[0]["traceId"], "parentSpanId": spans[-1]["spanId"]}]
    )
    wait_until_analyzed(graph, namespace)

    assert count_calls(graph, session_id) == len(spans) + 1
    assert [
        item["metadata"]["generation"] for item in list_session_analyses(namespace, session_id)
    ] == [2, 2]
    assert len(judge.requests) == request_count


def test_a_report_is_stale_from_a_span_s_arrival_until_the_next_analysis(
    intake, new_intake, operator, graph, namespace
):
    session_id, spans = generate_spans()
    send_otlp(intake, spans[2:])
    wait_until_analyzed(graph, namespace)
    assert "stale" not in run_cli("report", session_id, env=graph.env).stdout

    with new_intake("--quiet-seconds=3600") as delayed_intake:
        send_otlp(delayed_intake, spans[:1])
    assert read_stored_reports(graph, session_id)[session_id]["stale"]
    operator.freeze()
    try:
        send_otlp(intake, spans[1:2])
        wait_until_built(graph)
        assert "stale" in run_cli("report", session_id, env=graph.env).stdout
    finally:
        operator.thaw()
    wait_until_analyzed(graph, namespace)
    assert "stale" not in read_stored_reports(graph, session_id)[session_id]
    assert count_calls(graph, session_id) == len(spans)


@pytest.mark.parametrize("session_id", ["a,b=c\\", '会話 "1" {x}'])
def test_a_reloaded_session_is_checked_against_its_threshold_again(
    session_id, cluster, graph, namespace
):
    def load(example, **env):
        text = json.dumps(generate_session(session_id, EXAMPLES[example]))
        process = run_cli("load", "-", stdin=text, env=graph.env | env)
        assert process.returncode == 0, process.stderr
        return process.stderr

    def get_passed_status():
        return get_condition_state(namespace.wait(name, "Succeeded"), "Passed")[0]

    graph.load(generate_session(session_id, EXAMPLES["both-protocols"]))
    name = namespace.create(session_id, thresholds=AGREED)
    assert get_passed_status() == "True"
    assert load("both-protocols", **cluster.env) == ""
    assert "stale" not in read_stored_reports(graph, session_id)[session_id]

    assert load("no-agreement", **cluster.env) == "Analyses restarted: 1\n"
    assert get_passed_status() == "False"

    # Without cluster access, `load` cannot rerun analyses; the next backfill does.
    load("both-protocols")
    assert read_stored_reports(graph, session_id)[session_id]["stale"]
    assert (
        session_id in run_cli("backfill", "-n", namespace.name, env=graph.env | cluster.env).stdout
    )
    assert get_passed_status() == "True"
    wait_until_analyzed(graph, namespace)
    assert "stale" not in read_stored_reports(graph, session_id)[session_id]


@pytest.mark.clears_query_plans
def test_a_failed_rebuild_resets_passed_to_unknown(intake, new_intake, graph, namespace):
    graph.clear()
    session_id, spans = generate_spans("both-protocols")
    late = build_tool_span("f" * 16, "", "refused", {"session.id": session_id}, trace="f" * 32)
    # Any replica may lease the session, and the module's intake must not log a traceback.
    with suspend_intake(intake), new_intake() as other:
        send_otlp(other, spans)
        wait_until_analyzed(graph, namespace)
        name = namespace.create(session_id, thresholds=AGREED)
        assert get_condition_state(namespace.wait(name, "Succeeded"), "Passed")[0] == "True"

        graph.query("CREATE (:Tool {name: 'refused'})")
        graph.query("CREATE CONSTRAINT refusing FOR (n:Tool) REQUIRE n.name IS UNIQUE")
        try:
            send_otlp(other, build_otlp_request(late))
            refused = wait_for_rerun(namespace, name, "Failed")
        finally:
            graph.query("DROP CONSTRAINT refusing")
        assert get_condition_state(refused, "Stalled") == ("True", "SessionNotBuilt")
        assert get_condition_state(refused, "Passed")[0] == "Unknown"

        graph.query("MATCH (feed:CognitionFeed) WHERE feed.lost >= 0 SET feed.leasedUntil = 0")
        wait_until_analyzed(graph, namespace)
    assert get_condition_state(namespace.get(name), "Passed")[0] == "True"
    assert count_calls(graph, session_id) == len(spans) + 1


def test_a_withdrawn_trace_id_resets_passed_to_unknown(intake, graph, namespace, request):
    request.addfinalizer(namespace.delete)
    spans = generate_spans("both-protocols")[1]
    trace = spans[0]["traceId"]
    send_otlp(
        intake, [span for span in spans if "session.id" not in json.dumps(span["attributes"])]
    )
    wait_until_analyzed(graph, namespace)
    # The intake's cleanup does the same after an hour.
    namespace.delete(list_session_analyses(namespace, trace)[0]["metadata"]["name"])
    name = namespace.create(trace, thresholds=[{"metric": "ConcordRounds", "min": 0}])
    assert get_condition_state(namespace.wait(name, "Succeeded"), "Passed")[0] == "True"

    send_otlp(intake, spans)

    assert (
        get_condition_state(wait_for_rerun(namespace, name, "Retrying"), "Passed")[0] == "Unknown"
    )


def test_a_session_of_the_platform_is_never_touched(intake, graph, namespace):
    def read_platform_nodes():
        return graph.query("MATCH (n {sessionId: $id}) RETURN n ORDER BY n.id", id=session_id)

    session_id, spans = generate_spans()
    write_platform_session(graph, session_id)
    before = read_platform_nodes()

    send_otlp(intake, spans)
    wait_until_built(graph)

    assert read_platform_nodes() == before
    assert list_session_analyses(namespace, session_id) == []


def test_calls_added_by_the_platform_replace_received_calls(intake, graph, namespace):
    session_id, spans = generate_spans()
    send_otlp(intake, spans)
    wait_until_analyzed(graph, namespace)
    graph.query(
        "MATCH (s:Session {id: $id}) "
        "CREATE (s)-[:hasMASCall]->(:MASCall {id: 'run'})-[:hasAgentCall]->(:AgentCall {id: 'a'})",
        id=session_id,
    )

    namespace.wait(namespace.create(session_id), "Succeeded")

    assert count_calls(graph, session_id) == 1


def test_an_oversized_session_stalls_and_names_the_limit(intake, new_intake, graph, namespace):
    session_id, spans = generate_spans()
    with suspend_intake(intake), new_intake(max_session_calls=3) as strict:
        send_otlp(strict, spans)
        wait_until_analyzed(graph, namespace)

    (analysis,) = list_session_analyses(namespace, session_id)
    assert get_condition_state(analysis, "Stalled") == ("True", "SessionTooLarge")
    assert "MAX_SESSION_CALLS" in json.dumps(analysis["status"])


def test_analyses_can_be_selected_by_session_and_phase(intake, cluster, graph, namespace):
    session_id, spans = generate_spans()
    send_otlp(intake, spans)

    def select_by_phase(phase):
        fields = f"--field-selector=spec.sessionId={session_id},status.phase={phase}"
        return cluster.kubectl("get", "pa", "-n", namespace.name, fields, "-o", "name").split()

    assert len(wait_until(lambda: select_by_phase("Succeeded"))) == 1
    assert select_by_phase("Failed") == []


async def test_a_feed_deleted_during_listing_is_skipped(graph):
    """A deleted node has no id. The test creates such a node, since it cannot force the race."""
    due = "SET feed.dueAt = 0, feed.staged = true"
    graph.query(
        f"UNWIND [null, 'cognitionfeed:x'] AS id CREATE (feed:CognitionFeed {{id: id}}) {due}"
    )
    try:
        async with Connection(graph.settings) as connection:
            # The module's intake may have leased the other feed first.
            assert [lease.session_id for lease in await lease_due_sessions(connection, 4)] in (
                [],
                ["x"],
            )
    finally:
        graph.query("MATCH (feed:CognitionFeed {staged: true}) DELETE feed")
