"""From a resource to a report, through one real operator."""

import json
import re
import shlex

import pytest

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.base.settings import Limits
from cognition_protocols.kube.kinds import ANALYSES, PROTOCOLS
from cognition_protocols.sandbox.judge import PROMPT_TOKENS, Response
from cognition_protocols.traces import read_sessions
from tests.support.command import ROOT
from tests.support.concord import load_scripted_session
from tests.support.http_server import run_server
from tests.support.kube import get_condition, get_condition_state, get_status_metrics
from tests.support.services import scrape_metric
from tests.support.waiting import wait_until


def count_status_writes(cluster):
    lines = cluster.kubectl("get", "--raw", "/metrics").splitlines()
    substrings = ("apiserver_request_total{", 'resource="protocolanalyses"', 'subresource="status"')
    return sum(
        float(line.split()[-1])
        for line in lines
        if all(substring in line for substring in substrings)
    )


def test_success_takes_two_status_writes_and_matches_the_graph(
    shared_namespace, load_example, graph, cluster
):
    session, before = load_example("both-protocols"), count_status_writes(cluster)
    name = shared_namespace.create(session, judgePolicy="Never")
    cluster.kubectl(
        "wait", "--for=condition=Ready", "--timeout=60s", "-n", shared_namespace.name, "pa", name
    )

    analysis = shared_namespace.get(name)
    assert analysis["status"]["protocolsActivated"] == ["accord", "concord"]
    assert get_status_metrics(analysis) == graph.read_metrics(session) != {}
    assert all(protocol["skipped"] for protocol in analysis["status"]["protocols"])
    header, row = cluster.kubectl("get", "pa", name, "-n", shared_namespace.name).splitlines()
    assert header.split() == ["NAME", "SESSION", "PHASE", "ACTIVATED", "READY", "AGE", "STALE"]
    assert row.split()[1:5] == [session, "Succeeded", '["accord","concord"]', "True"]
    assert count_status_writes(cluster) - before == 2
    assert shared_namespace.events(name, 0) == []


def test_both_protocols_store_46_metrics_and_a_rerun_makes_no_judge_requests(
    shared_namespace, load_example, graph, cluster
):
    session = load_example("both-protocols")

    def apply_analysis(request_id):
        """Apply the analysis. Return it once succeeded, with the number of judge requests."""
        before = len(shared_namespace.judge.requests)
        body = {"apiVersion": ANALYSES.api_version, "kind": ANALYSES.name}
        body |= {"metadata": {"name": session}}
        body |= {"spec": {"sessionId": session, "requestId": request_id}}
        cluster.kubectl("apply", "-n", shared_namespace.name, "-f", "-", input=json.dumps(body))
        return shared_namespace.wait(session, "Succeeded"), len(
            shared_namespace.judge.requests
        ) - before

    def scrape_prompt_tokens():
        return scrape_metric(shared_namespace.operator, "judge_tokens_total", kind="prompt") or 0

    tokens_before = scrape_prompt_tokens()
    first, calls = apply_analysis("first")
    stored = graph.read_metrics(session)
    assert len(stored) == 46
    assert get_status_metrics(first) == stored
    assert first["status"]["judge"]["calls"] == calls > 0

    second, calls_again = apply_analysis("second")
    judge = second["status"]["judge"]
    assert second["status"]["observedGeneration"] == 2
    assert (calls_again, judge["calls"], judge["reused"]) == (0, 0, calls)
    assert get_status_metrics(second) == graph.read_metrics(session) == stored
    assert scrape_prompt_tokens() - tokens_before == calls * PROMPT_TOKENS


def test_a_rejected_key_stalls_immediately_and_other_metrics_are_stored(
    shared_namespace, load_example, graph, monkeypatch
):
    monkeypatch.setattr(shared_namespace.judge, "respond", lambda _: Response(status=401))
    session = load_example("both-protocols")
    analysis = shared_namespace.wait(shared_namespace.create(session), "Failed")
    assert get_condition_state(analysis, "Stalled") == ("True", "JudgeUnavailable")
    assert analysis["status"]["attempts"] == 1
    assert len(graph.read_metrics(session)) == 40
    assert (
        shared_namespace.judge.env["LLM_API_KEY"]
        not in json.dumps(analysis) + shared_namespace.operator.log()
    )


def test_the_manuals_examples_and_commands_work(shared_namespace, load_example, cluster):
    def kubectl(command, **options):
        arguments = shlex.split(command.replace("NAME", "both-protocols"))
        return cluster.kubectl(*arguments, "-n", shared_namespace.name, **options)

    manual = (ROOT / "docs/reference/data-model.md").read_text()
    analysis, definition = re.findall(r"```yaml\n(.*?)```", manual, re.S)
    load_example("both-protocols", "both-protocols")
    kubectl("apply -f -", input=definition)
    try:
        assert get_condition_state(wait_for_definition(shared_namespace, "handoff"), "Ready") == (
            "True",
            "Registered",
        )
    finally:
        kubectl("delete -f -", input=definition)

    transcript = re.findall(r"(?m)^\$ kubectl (.*)\n((?:[^$`].*\n)+)", manual)
    assert len(transcript) == 3
    age = r" [\dms]+ *\n$"
    for command, expected_output in transcript:
        # The namespace also holds the analyses of other tests.
        test_command = command.replace("analysis.yaml", "-").replace("get pa", "get pa NAME")
        output = kubectl(test_command, input=analysis)
        assert re.sub(age, "", output).split() == re.sub(age, "", expected_output).split()

    tasks = re.findall(r"(?m)^\| [^|]+ \| `kubectl ([^`]+)`", manual)
    ready, passed, find, rerun, read, describe = tasks
    assert "condition met" in kubectl(ready)
    assert "condition met" in kubectl(passed)
    find = find.replace("=ID", "=both-protocols")
    assert "both-protocols" not in kubectl(find)
    assert "both-protocols" in kubectl(find.replace("Failed", "Succeeded"))
    kubectl(rerun)
    second = shared_namespace.wait("both-protocols", "Succeeded")
    assert second["status"]["observedGeneration"] == 2
    assert float(kubectl(read)) == get_status_metrics(second)["ConcordRounds"]
    assert "ThresholdsMet" in kubectl(describe)


def test_the_recorded_concord_run_reaches_graph_and_status(shared_namespace, graph, recorded_data):
    graph.load(load_scripted_session(recorded_data, "scripted-for-the-operator"))
    analysis = shared_namespace.wait(
        shared_namespace.create("scripted-for-the-operator"), "Succeeded"
    )
    for metrics in (get_status_metrics(analysis), graph.read_metrics("scripted-for-the-operator")):
        assert metrics["ConcordCommitted"] == 1
        assert metrics["ConcordRounds"] == 2
        assert metrics["ConcordWorstOffSatisfaction"] == pytest.approx(0.92)


@pytest.mark.parametrize("trace", ["maslab-delegation", "maslab-tutorial"])
def test_a_recorded_trace_without_protocols_gives_two_empty_lists(
    shared_namespace, graph, recorded_data, trace
):
    path = recorded_data / f"traces/public/{trace}.events.jsonl"
    (session,) = read_sessions([str(path)], Limits(), on_error=pytest.fail)
    graph.load(session)
    status = shared_namespace.wait(shared_namespace.create(session.id), "Succeeded")["status"]
    report = graph.read_report(session.id)
    assert status["protocolsEnabled"] == status["protocolsActivated"] == []
    assert report["protocolsEnabled"] == report["protocolsActivated"] == []


@pytest.mark.parametrize(
    "session_id",
    ["a/b/../c?d#e", " two  words ", 'it\'s "quoted" `x` %s\n', "会话-сессия-جلسة", "🙂" * 512],
    ids=["slashes", "spaces", "quotes", "scripts", "longest"],
)
def test_any_session_id_works(shared_namespace, load_example, graph, session_id):
    shared_namespace.wait(shared_namespace.create(load_example(session_id=session_id)), "Succeeded")
    assert graph.read_report(session_id)


def test_a_missing_session_succeeds_once_it_arrives(shared_namespace, load_example, graph):
    name = shared_namespace.create("late-for-the-operator")
    assert get_condition_state(shared_namespace.wait(name, "Retrying"), "Ready") == (
        "False",
        "SessionNotFound",
    )
    assert graph.query("MATCH (n {sessionId: 'late-for-the-operator'}) RETURN n") == []
    load_example(session_id="late-for-the-operator")
    assert shared_namespace.wait(name, "Succeeded")["status"]["attempts"] > 1
    assert shared_namespace.events(name, 2) == [
        ("Warning", "SessionNotFound"),
        ("Normal", "Recovered"),
    ]


def test_exhausted_retries_fail_the_analysis(shared_namespace):
    analysis = shared_namespace.wait(
        shared_namespace.create("never-there", backoffLimit=1), "Failed"
    )
    assert analysis["status"]["attempts"] == 2
    assert get_condition_state(analysis, "Stalled") == ("True", "BackoffLimitExceeded")
    assert shared_namespace.events(analysis["metadata"]["name"], 2)[1] == (
        "Warning",
        "BackoffLimitExceeded",
    )


@pytest.mark.parametrize(
    ("fault", "stage", "reason"),
    [
        ("detector-raises", "Detected", "DetectorFailed"),
        ("evaluator-raises", "Evaluated", "EvaluatorFailed"),
    ],
)
def test_a_plugin_that_raises_is_skipped_and_retried(
    shared_namespace, make_faulty_session, graph, fault, stage, reason
):
    session = make_faulty_session(fault, example="no-agreement")
    name = shared_namespace.create(session.id)
    analysis = shared_namespace.wait(name, "Retrying")
    assert (
        get_condition_state(analysis, "Ready")
        == get_condition_state(analysis, stage)
        == ("False", reason)
    )
    assert "ConcordRounds" in graph.read_metrics(session.id)
    records = [json.loads(line) for line in shared_namespace.operator.log().splitlines()]
    logged = next(r for r in records if r.get("session") == session.id and "exception" in r)
    assert logged["resource"] == f"{shared_namespace.name}/{name}"
    assert "bad mood" in logged["exception"]
    session.clear_faults()
    assert get_status_metrics(shared_namespace.wait(name, "Succeeded"))["Mood"] == 0.5


def test_thresholds_are_reported_and_cause_no_retry(shared_namespace, make_faulty_session):
    name = shared_namespace.create(
        make_faulty_session().id, thresholds=[{"metric": "Mood", "min": 0.6}]
    )
    analysis = shared_namespace.wait(name, "Succeeded")
    assert get_condition(analysis, "Passed")["message"] == "Mood is 0.5, below 0.6"
    assert shared_namespace.events(name, 1) == [("Warning", "ThresholdNotMet")]
    shared_namespace.edit(name, thresholds=[{"metric": "Mood", "min": 0, "max": 0.5}])
    assert get_condition_state(shared_namespace.wait(name, "Succeeded"), "Passed") == (
        "True",
        "ThresholdsMet",
    )


def test_a_strict_gate_fails_on_missing_metrics_and_unused_protocols(
    shared_namespace, load_example
):
    share = {"metric": "ConcordProtocolShare", "max": 30}
    name = shared_namespace.create(load_example("never-used"), thresholds=[share], failOn="Unknown")
    analysis = shared_namespace.wait(name, "Succeeded")
    assert get_condition_state(analysis, "Passed") == ("False", "MetricMissing")
    assert "outside its range, 0 to 1; for 30%, write 0.3" in analysis["status"]["warnings"][0]
    shared_namespace.edit(name, thresholds=[], require=["concord"])
    assert get_condition_state(shared_namespace.wait(name, "Succeeded"), "Passed") == (
        "False",
        "ProtocolNotUsed",
    )


def test_only_requested_protocols_are_evaluated(shared_namespace, load_example):
    name = shared_namespace.create(load_example("both-protocols"), evaluate=["concord"])
    protocols = shared_namespace.wait(name, "Succeeded")["status"]["protocols"]
    assert {p["name"]: "metrics" in p for p in protocols} == {"accord": False, "concord": True}


def test_unknown_names_stall_with_a_hint(shared_namespace):
    cases = {
        "the known ones are accord, concord": {"evaluate": ["concorde"]},
        "spec.require: unknown protocol 'acord'": {"require": ["acord"]},
        "did you mean 'ConcordRounds'": {"thresholds": [{"metric": "ConcordRound", "max": 3}]},
    }
    for hint, name in {
        key: shared_namespace.create("any", **spec) for key, spec in cases.items()
    }.items():
        analysis = shared_namespace.wait(name, "Failed")
        assert get_condition_state(analysis, "Stalled") == ("True", "InvalidSpec")
        assert hint in get_condition(analysis, "Ready")["message"]


def test_wait_never_passes_on_an_older_result(shared_namespace, make_faulty_session, cluster):
    name = shared_namespace.create(make_faulty_session().id)
    shared_namespace.wait(name, "Succeeded")
    wait = ("wait", "--for=condition=Ready", "-n", shared_namespace.name, "pa", name)
    shared_namespace.operator.freeze()
    try:
        shared_namespace.edit(name, requestId="again")
        with pytest.raises(DependencyError, match="timed out"):
            cluster.kubectl(*wait, "--timeout=1s")
    finally:
        shared_namespace.operator.thaw()
    cluster.kubectl(*wait, "--timeout=60s")
    assert shared_namespace.get(name)["status"]["observedGeneration"] == 2


def test_edits_suspension_and_deletion_cancel_a_running_attempt(
    shared_namespace, make_faulty_session, load_example
):
    session = make_faulty_session("hangs")
    name = shared_namespace.create(session.id)
    wait_until(lambda: len(session.get_parent_pids()) == 1)
    shared_namespace.wait(shared_namespace.create(load_example()), "Succeeded")

    shared_namespace.edit(name, requestId="again")
    wait_until(lambda: len(session.get_parent_pids()) == 2)
    assert shared_namespace.get(name)["status"]["attempts"] == 1
    shared_namespace.edit(name, suspend=True)
    assert get_condition_state(shared_namespace.wait(name, "Suspended"), "Ready") == (
        "False",
        "Suspended",
    )
    shared_namespace.edit(name, suspend=False)
    wait_until(lambda: len(session.get_parent_pids()) == 3)
    assert scrape_metric(shared_namespace.operator, "analyses_in_progress") == 1
    shared_namespace.delete(name)
    wait_until(lambda: scrape_metric(shared_namespace.operator, "analyses_in_progress") == 0)
    session.clear_faults()


def test_a_label_edit_neither_restarts_an_attempt_nor_loses_its_result(
    shared_namespace, make_faulty_session
):
    session = make_faulty_session("hangs")
    name = shared_namespace.create(session.id)
    wait_until(session.get_parent_pids)
    shared_namespace.request(
        "PATCH",
        ANALYSES.build_path(shared_namespace.name, name),
        {"metadata": {"labels": {"a": "b"}}},
    )
    session.clear_faults()
    analysis = shared_namespace.wait(name, "Succeeded")
    assert (analysis["status"]["attempts"], len(session.get_parent_pids())) == (1, 1)
    assert analysis["metadata"]["labels"] == {"a": "b"}


def test_an_attempt_times_out(shared_namespace, make_faulty_session):
    session = make_faulty_session("spins")
    analysis = shared_namespace.wait(
        shared_namespace.create(session.id, timeoutSeconds=4, backoffLimit=0), "Failed"
    )
    assert get_condition_state(analysis, "Ready") == ("False", "TimedOut")
    wait_until(lambda: session.list_live_pids() == [])


def test_a_crash_counts_as_an_attempt_and_the_operator_survives(
    shared_namespace, make_faulty_session
):
    session = make_faulty_session("segfaults")
    analysis = shared_namespace.wait(shared_namespace.create(session.id, backoffLimit=1), "Failed")
    assert get_condition_state(analysis, "Detected") == ("True", "Succeeded")
    assert get_condition_state(analysis, "Evaluated") == ("False", "Crashed")
    assert session.get_parent_pids() == [shared_namespace.operator.pid] * 2


def test_the_time_to_live_deletes_the_resource_and_leaves_the_report(
    shared_namespace, load_example, graph
):
    session = load_example()
    retained_name = shared_namespace.create(session, ttlSecondsAfterFinished=3600)
    shared_namespace.wait(retained_name, "Succeeded")
    name = shared_namespace.create(session, ttlSecondsAfterFinished=2)
    wait_until(lambda: name not in shared_namespace.all())
    assert retained_name in shared_namespace.all()
    assert graph.read_report(session)


def test_metrics_count_analyses_protocols_and_stages(shared_namespace, load_example):
    def scrape_counts():
        return [
            scrape_metric(shared_namespace.operator, name, **labels) or 0
            for name, labels in {
                "analyses_total": {"outcome": "succeeded"},
                "protocols_seen_total": {"protocol": "concord", "state": "activated"},
                "stage_duration_seconds_count": {"stage": "evaluate"},
            }.items()
        ]

    before, session = scrape_counts(), load_example("no-agreement")
    shared_namespace.wait(shared_namespace.create(session), "Succeeded")
    wait_until(lambda: scrape_counts() == [count + 1 for count in before])

    def scrape_totals():
        return [
            scrape_metric(shared_namespace.operator, f"{name}_total")
            for name in ("sessions", "session_dollars")
        ]

    first_totals = scrape_totals()
    shared_namespace.wait(shared_namespace.create(session), "Succeeded")
    assert all(first_totals)
    assert scrape_totals() == first_totals


def create_definition(shared_namespace, name, *prefixes):
    body = {"apiVersion": PROTOCOLS.api_version, "kind": PROTOCOLS.name}
    body |= {"metadata": {"name": name}, "spec": {"skillPrefixes": prefixes}}
    shared_namespace.request("POST", PROTOCOLS.build_path(None), body)


def wait_for_definition(shared_namespace, name):
    def get_if_observed():
        resource = shared_namespace.request("GET", PROTOCOLS.build_path(None, name))
        return (
            resource["status"]["observedGeneration"] == resource["metadata"]["generation"]
            and resource
        )

    return wait_until(get_if_observed)


def test_a_definition_is_used_changed_and_withdrawn_without_a_restart(
    shared_namespace, load_example
):
    session, path = load_example("no-agreement"), PROTOCOLS.build_path(None, "haggle")

    def get_metrics_if_activated(**spec):
        analysis = shared_namespace.wait(shared_namespace.create(session, **spec), "Succeeded")
        return "haggle" in analysis["status"]["protocolsActivated"] and get_status_metrics(analysis)

    create_definition(shared_namespace, "haggle", "concord-", "l9-concord-")
    try:
        assert get_metrics_if_activated(evaluate=["haggle"])["ScriptCalls"] > 0
        assert get_condition_state(wait_for_definition(shared_namespace, "haggle"), "Ready") == (
            "True",
            "Registered",
        )
        shared_namespace.operator.restart()
        assert get_metrics_if_activated()
        shared_namespace.request("PATCH", path, {"spec": {"skillPrefixes": ["other-"]}})
        wait_for_definition(shared_namespace, "haggle")
        assert not get_metrics_if_activated()
    finally:
        shared_namespace.request("DELETE", path)
    wait_until(lambda: "'haggle' was deleted" in shared_namespace.operator.log())
    analysis = shared_namespace.wait(
        shared_namespace.create(session, evaluate=["haggle"]), "Failed"
    )
    assert "unknown protocol 'haggle'" in get_condition(analysis, "Ready")["message"]


def test_rules_reach_the_status_and_an_invalid_expression_has_its_position(shared_namespace, graph):
    session_id, path = "large-refund", PROTOCOLS.build_path(None, "shop")
    call = {"toolName": "refund", "toolArguments": '{"amount": 150.5}', "toolOutput": "ok"}
    graph.load({"session_id": session_id, "labels": {"team": "shop"}, "tool_spans": [call]})

    def build_spec(condition):
        rule = {"name": "NoLargeRefund", "when": {"tools": ["refund"], "where": condition}}
        return {"selector": {"matchLabels": {"team": "shop"}}, "rules": [rule | {"maxCount": 0}]}

    body = {"apiVersion": PROTOCOLS.api_version, "kind": PROTOCOLS.name}
    body |= {"metadata": {"name": "shop"}, "spec": build_spec("event.arguments.amount > )")}
    shared_namespace.request("POST", PROTOCOLS.build_path(None), body)
    try:
        ready = get_condition(wait_for_definition(shared_namespace, "shop"), "Ready")
        assert ready["status"] == "False"
        assert "spec.rules[0].when.where: line 1, column 26" in ready["message"]

        spec = build_spec("event.arguments.amount > 100")
        shared_namespace.request("PATCH", path, {"spec": spec})
        wait_for_definition(shared_namespace, "shop")
        name = shared_namespace.create(session_id, thresholds=[{"metric": "RulesPassed", "min": 1}])
        analysis = shared_namespace.wait(name, "Succeeded")
    finally:
        shared_namespace.request("DELETE", path)
    assert get_status_metrics(analysis)["NoLargeRefund"] == 0
    assert get_condition(analysis, "Passed")["status"] == "False"


def test_the_server_lists_the_metrics_of_protocols_that_are_applied_in_the_cluster(
    shared_namespace, graph
):
    with run_server(graph=graph) as server:

        def list_metric_names():
            metrics = server.json("/api/v1/metrics")["metrics"]
            return [metric["name"] for metric in metrics if metric["protocol"] == "barter"]

        create_definition(shared_namespace, "barter", "barter-")
        try:
            assert "ScriptFailures" in wait_until(list_metric_names)
        finally:
            shared_namespace.request("DELETE", PROTOCOLS.build_path(None, "barter"))
        wait_until(lambda: not list_metric_names())


def test_a_definition_cannot_take_a_registered_name(shared_namespace, load_example):
    create_definition(shared_namespace, "concord", "other-")
    try:
        assert get_condition_state(wait_for_definition(shared_namespace, "concord"), "Stalled") == (
            "True",
            "InvalidSpec",
        )
    finally:
        shared_namespace.request("DELETE", PROTOCOLS.build_path(None, "concord"))
    analysis = shared_namespace.wait(
        shared_namespace.create(load_example("no-agreement")), "Succeeded"
    )
    assert analysis["status"]["protocolsActivated"] == ["concord"]


def test_a_step_threshold_fails_a_run_that_skipped_a_step(shared_namespace, graph, cluster):
    examples = ROOT / "examples"
    (session,) = read_sessions([str(examples / "release-session.json")], Limits(), pytest.fail)
    graph.load(session)
    cluster.kubectl("apply", "-f", str(examples / "release-protocol.yaml"))
    try:
        cluster.kubectl("wait", "--for=condition=Ready", "cognitionprotocol/release")
        name = shared_namespace.create(
            session.id, thresholds=[{"metric": "StepsCompleted", "min": 1}]
        )
        analysis = shared_namespace.wait(name, "Succeeded")
    finally:
        shared_namespace.request("DELETE", PROTOCOLS.build_path(None, "release"))
    assert get_condition_state(analysis, "Passed")[0] == "False"
    stored = graph.read_metrics(session.id)
    assert (stored["StepOrderViolations"], stored["Step2Tokens"]) == (1, 2130)
