"""The dashboard's queries and the session alerts, evaluated by a real Prometheus.

One scrape loads two days of synthetic samples, each with a timestamp.
"""

import json
import re
import threading
import time
from itertools import product
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener
from wsgiref.simple_server import make_server

import pytest

from cognition_protocols.analysis.counter_deltas import (
    compute_detection_delta,
    compute_evaluation_delta,
)
from cognition_protocols.analysis.exporter import TotalsExporter
from cognition_protocols.evaluation import Scored
from cognition_protocols.results.model import Counts, ProtocolResult, SessionResult
from cognition_protocols.runtime import monitoring
from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.loopback import HOST, find_free_port, is_http_ok
from cognition_protocols.sandbox.process import Process
from tests.support.chart import RELEASE, filter_by_kind, render_chart
from tests.support.waiting import wait_until

pytestmark = pytest.mark.server

HOURS = 48
MONITOR_STATUSES = ("true", "false", "unknown")
#: Hourly counts of all, CONCORD, finished and priced sessions, then the cost of a session.
BASELINE_HOUR = (40, 30, 27, 36, 0.5)
#: The hourly values of each release in the last eight hours.
RECENT_HOURS = {"well": BASELINE_HOUR, "unwell": (40, 10, 2, 10, 1.5), "quiet": (2, 0, 0, 0, 0)}
VALUES = {
    key: {"enabled": True} for key in ("serviceMonitor", "prometheusRule", "grafanaDashboard")
}


def render_with_monitoring(namespace):
    return render_chart(VALUES, "--api-versions=monitoring.coreos.com/v1", namespace=namespace)


def add_hour(totals, sessions, used, finished, priced, dollars):
    for index in range(sessions):
        counts = Counts(input_tokens=900, cache_read_tokens=600, output_tokens=100)
        counts.dollars = dollars if index < priced else None
        run = ProtocolResult(name="concord", enabled=True, activated=index < used)
        result = SessionResult(session_id="s", counts=counts, protocols=[run])
        totals.add(compute_detection_delta(result, None))
        if run.activated:
            run.finished = index < finished
            run.counts = Counts(input_tokens=400, output_tokens=0, dollars=0.2)
            run.metrics = [Scored(name="ConcordRounds", unit="count", value=1 + index % 3)]
            totals.add(compute_evaluation_delta(run, run.metrics, None))


def generate_history(end):
    """Yield samples in time order, since Prometheus rejects those much older than its first."""
    processes = {namespace: TotalsExporter() for namespace in RECENT_HOURS}
    originals = (
        monitoring.ANALYSES,
        monitoring.QUEUE_DEPTH,
        monitoring.STAGE_SECONDS,
        monitoring.JUDGE_DOLLARS,
        monitoring.MONITOR_PASSED,
        monitoring.MONITOR_VALUE,
    )
    process_metrics = [
        type(m)(m.describe()[0].name, "", m._labelnames, registry=None) for m in originals
    ]
    analyses, depth, stages, judge, monitor_passed, monitor_value = process_metrics
    for monitor, status in product(MONITOR_STATUSES, repeat=2):
        monitor_passed.labels("team", monitor, status).set(monitor == status)
    monitor_value.labels("team", "false", "dollars").set(0.3)
    for hour in range(HOURS + 1):
        milliseconds = (end - (HOURS - hour) * 3600) * 1000
        analyses.labels("succeeded").inc(40)
        depth.set(7)
        stages.labels("read").observe(0.2)
        judge.inc(0.25)
        for namespace, totals in processes.items():
            if hour == HOURS - 3:  # The operator restarts.
                totals = processes[namespace] = TotalsExporter()
            add_hour(totals, *(RECENT_HOURS[namespace] if hour > HOURS - 8 else BASELINE_HOUR))
            families = [
                family for collector in (totals, *process_metrics) for family in collector.collect()
            ]
            for sample in (sample for family in families for sample in family.samples):
                labels = sample.labels | {"namespace": namespace, "job": f"{RELEASE}-metrics"}
                pairs = ",".join(f'{key}="{value}"' for key, value in labels.items())
                yield f"{sample.name}{{{pairs}}} {sample.value} {milliseconds}\n"


@pytest.fixture(scope="module")
def rules():
    resources = {
        name: filter_by_kind(render_with_monitoring(name), "PrometheusRule", component="sessions")
        for name in RECENT_HOURS
    }
    return [rule["spec"]["groups"][0] | {"name": name} for name, (rule,) in resources.items()]


@pytest.fixture(scope="module")
def prometheus_api(tmp_path_factory, rules):
    directory, end, port = (
        tmp_path_factory.mktemp("prometheus"),
        int(time.time()) - 60,
        find_free_port(),
    )
    bodies = ["".join(generate_history(end)).encode()]

    def respond(request, start):
        start("200 OK", [("Content-Type", "text/plain")])
        return [bodies.pop() if bodies else b""]

    def prometheus_api(path, **parameters):
        url = f"http://{HOST}:{port}/api/v1/{path}?{urlencode(parameters | {'time': end})}"
        with build_opener(ProxyHandler({})).open(url) as response:
            return json.load(response)["data"]

    with make_server(HOST, 0, respond) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        job = {"job_name": "history", "honor_labels": True, "scrape_interval": "5s"}
        job["static_configs"] = [{"targets": [f"{HOST}:{server.server_port}"]}]
        # Prometheus refuses to start if it cannot parse a rule or a template.
        (directory / "rules.yaml").write_text(json.dumps({"groups": rules}))
        config = {"rule_files": ["rules.yaml"], "scrape_configs": [job]}
        (directory / "prometheus.yaml").write_text(json.dumps(config))
        command = [
            conda_tools("prometheus=2.34.0") / "prometheus",
            f"--config.file={directory / 'prometheus.yaml'}",
            f"--storage.tsdb.path={directory / 'data'}",
            f"--web.listen-address={HOST}:{port}",
        ]
        with Process(
            "prometheus", command, directory / "log", is_ready=lambda: is_http_ok(port, "/-/ready")
        ):
            wait_until(
                lambda: prometheus_api("query", query="cognition_protocols_queue_depth")["result"]
            )
            yield prometheus_api
        server.shutdown()


@pytest.fixture(scope="module")
def dashboard():
    (config_map,) = filter_by_kind(
        render_with_monitoring("well"), "ConfigMap", component="dashboard"
    )
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    return json.loads(config_map["data"]["cognition-protocols.json"])


def expand_variables(query, namespace="well"):
    variables = {"namespace": namespace, "protocol": ".*", "metric": "ConcordRounds"}
    variables |= {"window": "6h", "__range": "6h"}
    return re.sub(r"\$(\w+)", lambda name: variables[name[1]], query)


def query_panels(prometheus_api, dashboard, namespace):
    """Return the values of each panel, by panel title and series legend."""
    panel_values = {}
    for panel in (panel for panel in dashboard["panels"] if panel["type"] != "row"):
        (target,) = panel["targets"]
        panel_values[panel["title"]] = {
            re.sub(r"{{(\w+)}}", r"{\1}", target["legendFormat"]).format(**series["metric"]): (
                pytest.approx(float(series["value"][1]))
            )
            for series in prometheus_api(
                "query", query=expand_variables(target["expr"], namespace)
            )["result"]
        }
    return panel_values


def test_every_panel_shows_the_right_numbers(prometheus_api, dashboard):
    panel_values = query_panels(prometheus_api, dashboard, "well")
    by_value = panel_values.pop("Sessions by value")
    assert [by_value[bound] for bound in ("0.0", "1.0", "2.0", "+Inf")] == [0, 60, 120, 180]
    assert panel_values == {
        "Sessions": {"sessions": 240},
        "Cost": {"cost": 108},
        "Sessions with a known cost": {"priced": 0.9},
        "Cost of the judge": {"judge": 1.5},
        "Monitor results": {"team/true": 1, "team/unknown": 0, "team/false": -1},
        "Objectives": {"team/false: dollars": 0.3},
        "Sessions that had the protocol": {"concord": 1},
        "Sessions that used it": {"concord": 0.75},
        "Runs that finished": {"concord": 0.9},
        "Cost of a session": {"session": 0.5},
        "Cost of a run": {"concord": 0.2},
        "Tokens of all sessions": {
            "uncached_input": 72_000,
            "cache_read": 144_000,
            "cache_write": 0,
            "output": 24_000,
        },
        "Share of all tokens": {"concord": 0.3},
        "Mean": {"concord": 2},
        "Analyses": {"succeeded": 240},
        "Waiting": {"waiting": 7},
        "Time of each stage": {"read": 0.2425},
    }


def test_unknown_values_are_not_shown_as_zero(prometheus_api, dashboard):
    panel_values = query_panels(prometheus_api, dashboard, "quiet")
    for title in ("Cost", "Cost of a session", "Cost of a run", "Runs that finished", "Mean"):
        assert panel_values[title] == {}, title


def test_variables_list_the_exported_label_values(prometheus_api, dashboard):
    options = {}
    for variable in dashboard["templating"]["list"]:
        if query_match := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            match = {"match[]": expand_variables(query_match[1])}
            options[variable["name"]] = prometheus_api(f"label/{query_match[2]}/values", **match)
    assert options == {
        "namespace": sorted(RECENT_HOURS),
        "protocol": ["concord"],
        "metric": ["ConcordRounds"],
    }


def test_alerts_fire_for_the_unhealthy_release_and_not_for_few_sessions(prometheus_api, rules):
    firing = [
        (series["metric"]["namespace"], rule["alert"].removeprefix("CognitionProtocols"))
        for group in rules
        for rule in group["rules"]
        for series in prometheus_api("query", query=rule["expr"])["result"]
    ]
    names = ("AdoptionFell", "RunsUnfinished", "CostRose", "CostUnknown")
    assert firing == [("unwell", name) for name in names]
    assert [len(group["rules"]) for group in prometheus_api("rules")["groups"]] == [
        len(names)
    ] * len(RECENT_HOURS)
