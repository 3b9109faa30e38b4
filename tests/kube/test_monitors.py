"""ProtocolMonitors: their schedule and status, and their reconciliation on real servers."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from cognition_protocols.kube import monitors
from cognition_protocols.kube.client import WatchHealth, connect
from cognition_protocols.kube.conditions import measure_json_size
from cognition_protocols.kube.controller import to_body
from cognition_protocols.kube.kinds import MONITORS
from cognition_protocols.kube.monitor_status import build_event, build_status, compute_delay
from cognition_protocols.kube.shards import BUCKET_LABEL
from cognition_protocols.kube.types import Monitor
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.monitors.model import (
    ComparisonResult,
    MonitorResult,
    ObjectiveResult,
    Regression,
)
from cognition_protocols.runtime import monitoring
from cognition_protocols.sandbox.loopback import HOST, find_free_port
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.support.http_server import load_and_analyze, make_minimal_session
from tests.support.kube import ApiRequestError, Namespace, get_condition_state
from tests.support.prometheus import collect_samples
from tests.support.services import create_operator_kubeconfig, scrape_metric
from tests.support.waiting import wait_until

NOW = datetime(2026, 12, 1, tzinfo=UTC)
SPEC = {"objectives": [{"measure": "tokens", "max": 50}]}


def build_monitor(spec=SPEC, generation=1, **status):
    metadata = {"name": "m", "uid": "u", "generation": generation, "resourceVersion": "1"}
    return Monitor(metadata=metadata, spec=spec, status=status)


def build_result(passed, reason, **fields):
    return MonitorResult(passed=passed, reason=reason, message="made up", **fields)


@pytest.mark.parametrize(
    ("generation", "age_seconds", "expected_seconds"),
    [(1, 0, 60), (1, 45, 15), (1, 600, 0), (2, 45, 0), (1, -3600, 0)],
)
def test_delay_follows_from_the_status(generation, age_seconds, expected_seconds):
    last_time = NOW - timedelta(seconds=age_seconds)
    monitor = build_monitor(SPEC, generation, observedGeneration=1, lastEvaluationTime=last_time)
    assert compute_delay(monitor, NOW) == timedelta(seconds=expected_seconds)


def test_only_transitions_have_events():
    monitor, events = build_monitor(), []
    outcomes = [("Unknown", "TooFewSessions"), ("Unknown", "GraphUnavailable")]
    outcomes += [("True", "ObjectiveMet"), ("False", "Worse"), ("True", "ObjectiveMet")]
    for outcome in outcomes:
        for _ in range(2):
            status = build_status(monitor, build_result(*outcome), NOW)
            events.append(build_event(monitor.status, status))
            monitor.status = status
    assert events[1::2] == [None] * len(outcomes)
    assert [event[:2] for event in events[::2]] == [
        ("Warning", "TooFewSessions"),
        ("Warning", "GraphUnavailable"),
        ("Normal", "ObjectiveMet"),
        ("Warning", "Worse"),
        ("Normal", "Recovered"),
    ]


@pytest.mark.parametrize("character", ["x", "<", "\U0001f600"])
def test_status_stays_under_32_kib_with_whole_session_ids(character):
    text, number = character * 512, -1.2345678901234567e-100
    check = {"passed": "False", "reason": "InvalidSpec", "message": text * 4}
    numbers = dict.fromkeys(("value", "low", "high"), number) | {"count": 10**9, "unit": "boolean"}
    objective = ObjectiveResult(**check, **numbers, measure=text, offending_sessions=[text] * 10)
    regression = Regression(group=text, measure=text, baseline_count=10**9, **numbers)
    result = MonitorResult(
        **check,
        objectives=[objective] * 20,
        comparison=ComparisonResult(**check, regressions=[regression] * 5),
        warnings=[text] * 50,
    )
    status = build_status(build_monitor(), result, NOW)
    assert measure_json_size(to_body(status)) < 32 * 1024
    assert {name for item in status.objectives for name in item.offending_sessions} <= {text}


def create_monitor(namespace, name, spec, labels=None):
    body = {"apiVersion": MONITORS.api_version, "kind": MONITORS.name, "spec": spec}
    body["metadata"] = {"name": name, "labels": labels}
    namespace.request("POST", MONITORS.build_path(namespace.name), body)


def get_monitor(namespace, name):
    return namespace.request("GET", MONITORS.build_path(namespace.name, name))


def wait_for_passed(namespace, name, status, reason):
    wait_until(
        lambda: get_condition_state(get_monitor(namespace, name), "Passed") == (status, reason)
    )
    return get_monitor(namespace, name)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "a monitor needs objectives, compare or both"),
        ({"objectives": [{"measure": "tokens"}]}, "needs min, max or both"),
        ({"objectives": [{"measure": "tokens", "min": 2, "max": 1.5}]}, "min must not be greater"),
        (SPEC | {"interval": "0s"}, "spec.interval in body should match"),
    ],
)
def test_invalid_monitor_is_refused(namespace, spec, message):
    with pytest.raises(ApiRequestError, match=message):
        create_monitor(namespace, "m", spec)


def test_operator_reconciles_a_monitor_until_it_is_deleted(
    cluster, namespace, graph, start_operators
):
    team, unserved = uuid4().hex, Namespace(cluster)
    spec = SPEC | {"window": "9999d", "interval": "1s", "minSessions": 1}
    spec["selector"] = {"matchLabels": {"team": team}}
    create_monitor(namespace, "m", spec)
    create_monitor(namespace, "other-shard", spec, {BUCKET_LABEL: "1"})
    create_monitor(unserved, "m", spec)
    expression = {"key": "team", "operator": "In"}
    create_monitor(namespace, "invalid", SPEC | {"selector": {"matchExpressions": [expression]}})
    (operator,) = start_operators(["--shards=2", "--shard=0"])

    def scrape_gauge(name, **labels):
        return scrape_metric(
            operator, name, monitor_namespace=namespace.name, monitor="m", **labels
        )

    wait_for_passed(namespace, "m", "Unknown", "TooFewSessions")
    load_and_analyze(graph, [make_minimal_session(team, 99, team=team)])
    monitor = wait_for_passed(namespace, "m", "False", "ObjectiveNotMet")
    assert monitor["status"]["objectives"][0]["offendingSessions"] == [team]
    row = cluster.kubectl("get", "pm", "m", "-n", namespace.name, "--no-headers")
    assert row.split()[:5] == ["m", "False", "ObjectiveNotMet", "1", "9999d"]
    assert row.strip().endswith("tokens is 100 in 1 session, above max 50")
    wait_until(lambda: scrape_gauge("monitor_passed", status="false") == 1)
    assert scrape_gauge("monitor_value", measure="tokens") == 100

    patch = {"spec": {"interval": "1h", "objectives": [{"measure": "tokens", "max": 100}]}}
    namespace.request("PATCH", MONITORS.build_path(namespace.name, "m"), patch)
    cluster.kubectl("wait", "pm/m", "-n", namespace.name, "--for=condition=Passed")
    assert namespace.events("m", 3) == [
        ("Warning", "TooFewSessions"),
        ("Warning", "ObjectiveNotMet"),
        ("Normal", "Recovered"),
    ]
    invalid = wait_for_passed(namespace, "invalid", "Unknown", "InvalidSpec")
    assert get_condition_state(invalid, "Stalled") == ("True", "InvalidSpec")
    for ignored in (get_monitor(namespace, "other-shard"), get_monitor(unserved, "m")):
        assert ignored["status"] == {"observedGeneration": 0}

    namespace.request("DELETE", MONITORS.build_path(namespace.name, "m"))
    wait_until(lambda: scrape_gauge("monitor_passed", status="true") is None)
    assert scrape_gauge("monitor_value", measure="tokens") is None


async def test_controller_waits_for_its_role_and_reports_an_unreachable_graph(
    cluster, namespace, monkeypatch, caplog
):
    kubeconfig = create_operator_kubeconfig(cluster, namespace.name)
    role_name = "role/cognition-protocols-operator-analyses"
    role = json.loads(cluster.kubectl("get", role_name, "-n", namespace.name, "-o", "json"))
    del role["metadata"]["resourceVersion"]
    old_rules = [rule for rule in role["rules"] if "monitors" not in rule["resources"][0]]
    cluster.kubectl("replace", "-f", "-", input=json.dumps(role | {"rules": old_rules}))
    create_monitor(namespace, "m", SPEC)
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    monkeypatch.setenv("NEO4J_URI", f"bolt://{HOST}:{find_free_port()}")
    monkeypatch.setenv("NEO4J_AUTH", "none")
    monkeypatch.setattr(monitors, "_INSTALLATION_CHECK_SECONDS", 0.1)
    gauge_key = "monitor_passed", namespace.name, "m", "unknown"

    async with connect() as client, GraphStore(GraphSettings.load()) as store:
        controller = monitors.MonitorController(client, store, Catalog())
        async with asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(
                controller.watch_monitors(namespace.name, None, WatchHealth())
            )
            work = tasks.create_task(controller.run())
            await asyncio.to_thread(wait_until, lambda: "not evaluated" in caplog.text)
            assert "may not list, watch protocolmonitors in namespace" in caplog.text
            cluster.kubectl("replace", "-f", "-", input=json.dumps(role))
            await asyncio.to_thread(
                wait_until, lambda: collect_samples(monitoring.MONITOR_PASSED).get(gauge_key)
            )
            work.cancel()
            watch.cancel()

    monitor = get_monitor(namespace, "m")
    assert get_condition_state(monitor, "Passed") == ("Unknown", "GraphUnavailable")
    assert get_condition_state(monitor, "Ready") == ("False", "GraphUnavailable")
    assert gauge_key not in collect_samples(monitoring.MONITOR_PASSED)
