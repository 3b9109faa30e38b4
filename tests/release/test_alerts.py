"""The chart's alert rules, evaluated by a real Prometheus on the metrics that we export."""

import json
import re
import shutil
import threading
from contextlib import contextmanager
from itertools import count
from urllib.request import ProxyHandler, build_opener
from wsgiref.simple_server import make_server

import pytest
import yaml
from prometheus_client import generate_latest

from cognition_protocols.intake.receiver import REQUESTS
from cognition_protocols.messaging.consumer import WAITING
from cognition_protocols.runtime import monitoring
from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.loopback import HOST, find_free_port, is_http_ok
from cognition_protocols.sandbox.process import Process
from tests.support.chart import filter_by_kind, render_chart
from tests.support.command import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.server

ALERTMANAGER = shutil.which("alertmanager") or shutil.which("prometheus-alertmanager")
VALUES = {"serviceMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}}


def render_with_monitoring(namespace):
    return render_chart(VALUES, "--api-versions=monitoring.coreos.com/v1", namespace=namespace)


def clone_metric(metric):
    """Return an unregistered metric with the name and labels of `metric`, and no samples."""
    return type(metric)(metric.describe()[0].name, "", metric._labelnames, registry=None)


def generate_samples(is_unhealthy, scrapes):
    originals = (monitoring.LEADER, monitoring.QUEUE_DEPTH, monitoring.ANALYSES, monitoring.RETRIES)
    metrics = [*map(clone_metric, (*originals, WAITING, REQUESTS, monitoring.MONITOR_PASSED))]
    leader, depth, analyses, retries, waiting, requests, monitors = metrics
    for status in ("false", "unknown"):
        monitors.labels("team", f"monitor-{status}", status).set(is_unhealthy)
    requests.labels("traces", "unavailable" if is_unhealthy else "accepted").inc(scrapes)
    leader.set(not is_unhealthy)
    depth.set(900 if is_unhealthy else 20)
    analyses.labels("succeeded").inc(50 * scrapes)
    analyses.labels("failed").inc((50 if is_unhealthy else 1) * scrapes)
    retries.labels("GraphUnavailable" if is_unhealthy else "SessionNotFound").inc(scrapes)
    waiting.labels("input").set(100)
    waiting.labels("dead").set(is_unhealthy)
    return list(map(generate_latest, metrics))


@pytest.fixture
def exporter():
    scrapes = count()

    def respond(request, start):
        start("200 OK", [("Content-Type", "text/plain")])
        return generate_samples(request["PATH_INFO"] == "/unwell", next(scrapes))

    with serve_wsgi(respond) as address:
        yield address


@contextmanager
def serve_wsgi(application):
    with make_server(HOST, 0, application) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"{HOST}:{server.server_port}"
        server.shutdown()


@contextmanager
def run_prometheus(tmp_path, exporter, alertmanagers=()):
    """Evaluate the rules of a healthy and an unhealthy release. Yield the port, and one's rules."""
    groups, targets = [], []
    for namespace, container in {"well": "bridge", "unwell": "operator"}.items():
        objects = render_with_monitoring(namespace)
        (group,) = filter_by_kind(objects, "PrometheusRule")[0]["spec"]["groups"]
        groups.append(group | {"name": namespace})
        # The labels that the Prometheus Operator gives to a ServiceMonitor's targets.
        job = filter_by_kind(objects, "Service", component="metrics")[0]["metadata"]["name"]
        labels = {"job": job, "namespace": namespace, "container": container}
        labels["__metrics_path__"] = f"/{namespace}"
        targets.append({"targets": [exporter], "labels": labels})
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": groups}))
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": ["rules.yaml"],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": alertmanagers}]}]},
        "scrape_configs": [{"job_name": "chart", "static_configs": targets}],
    }
    (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
    port = find_free_port()
    command = [
        conda_tools("prometheus=2.34.0") / "prometheus",
        f"--config.file={tmp_path / 'prometheus.yaml'}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address={HOST}:{port}",
    ]
    with Process(
        "prometheus", command, tmp_path / "log", is_ready=lambda: is_http_ok(port, "/-/ready")
    ):
        yield port, group["rules"]


def test_every_alert_fires_only_for_the_unhealthy_release(tmp_path, exporter):
    def get_active_alerts():
        with build_opener(ProxyHandler({})).open(f"http://{HOST}:{port}/api/v1/alerts") as response:
            alerts = json.load(response)["data"]["alerts"]
        return {(alert["labels"]["namespace"], alert["labels"]["alertname"]) for alert in alerts}

    with run_prometheus(tmp_path, exporter) as (port, rules):
        expected = {("unwell", rule["alert"]) for rule in rules}
        assert len(expected) == 9
        wait_until(lambda: get_active_alerts() == expected)


@pytest.mark.skipif(
    not ALERTMANAGER, reason="needs Alertmanager: apt install prometheus-alertmanager"
)
def test_the_documented_route_sends_a_failed_monitor_to_slack(tmp_path, exporter):
    guide = (ROOT / "docs/guides/compare.md").read_text()
    config = yaml.safe_load(re.search(r"(?s)```yaml\n(route:.*?)```", guide)[1])
    config["route"]["group_wait"] = "0s"
    config["receivers"][1]["slack_configs"][0]["api_url_file"] = str(tmp_path / "url")
    (tmp_path / "alertmanager.yaml").write_text(json.dumps(config))
    port, messages = find_free_port(), []
    command = [
        ALERTMANAGER,
        f"--config.file={tmp_path / 'alertmanager.yaml'}",
        f"--storage.path={tmp_path / 'alerts'}",
        f"--web.listen-address={HOST}:{port}",
        "--cluster.listen-address=",
    ]

    def receive_message(request, start):
        messages.append(json.loads(request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))))
        start("200 OK", [("Content-Type", "text/plain")])
        return [b"ok"]

    log_path = tmp_path / "alertmanager.log"
    with serve_wsgi(receive_message) as receiver:
        (tmp_path / "url").write_text(f"http://{receiver}/")
        with (
            Process(
                "alertmanager", command, log_path, is_ready=lambda: is_http_ok(port, "/-/ready")
            ),
            run_prometheus(tmp_path, exporter, [f"{HOST}:{port}"]),
        ):
            wait_until(lambda: messages)

    (attachment,) = messages[0]["attachments"]
    assert attachment["title"] == "[firing] The monitor team/monitor-false failed."
    assert "`kubectl describe pm -n team monitor-false`" in attachment["text"]


def test_service_monitor_selects_the_metrics_port_of_every_pod():
    objects = render_with_monitoring("well")
    (monitor,), (service,) = (
        filter_by_kind(objects, "ServiceMonitor"),
        filter_by_kind(objects, "Service", component="metrics"),
    )
    (port,) = service["spec"]["ports"]
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert monitor["spec"]["endpoints"][0]["port"] == port["name"]
    for deployment in filter_by_kind(objects, "Deployment"):
        pod = deployment["spec"]["template"]
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert pod["spec"]["containers"][0]["ports"][0]["name"] == port["targetPort"]
