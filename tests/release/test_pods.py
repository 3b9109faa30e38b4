"""Tests that need a kubelet. `make test-kind` runs these in order, before the scenarios."""

import json
import re
from contextlib import suppress

import pytest
import yaml

from tests.release.installation import NAMESPACE, TOKEN
from tests.release.kind import RELEASE_SELECTOR, SERVERS, VALUES
from tests.support.chart import CHART, RELEASE, CommandFailed
from tests.support.otlp import export_http
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("logs_on_failure")]

COMPONENTS = ["bridge", "intake", "operator", "serve"]


def list_pods(installation, selector=RELEASE_SELECTOR):
    return installation.get("pods", selector)["items"]


def get_container_status(pod):
    return pod["status"]["containerStatuses"][0]


def exec_in_pod(installation, pod, *command):
    return installation.kubectl("exec", pod["metadata"]["name"], "--", *command)


def get_leader_pod(installation):
    """Return the name of the leader's pod, or an empty string if there is no leader."""
    spec = installation.get("lease", f"{RELEASE}-operator-0")["spec"]
    return spec.get("holderIdentity", "").partition("_")[0]


def wait_until_running(installation, session_id):
    def list_running_sessions():
        started = [item for item in installation.get("pa")["items"] if "status" in item]
        return [e["spec"]["sessionId"] for e in started if e["status"]["phase"] == "Running"]

    wait_until(lambda: session_id in list_running_sessions())


@pytest.fixture
def released_chart(environment, sources):
    """The last release's chart, installed for one test and uninstalled afterwards."""
    chart = sources["released"] / "manifests" / "chart"
    image = VALUES["image"] | {"tag": "released"}
    environment.upgrade(chart, image=image, networkPolicy={"enabled": True})
    yield chart
    environment.helm("uninstall", RELEASE)
    wait_until(lambda: not list_pods(environment))
    environment.kubectl("delete", "--filename=crds/", "--ignore-not-found")
    environment.kubectl("delete", "leases", "--all")


def test_chart_image_tag_differs_from_the_last_release(sources):
    """With the same tag, a node would go on running the old image after an upgrade."""
    charts = [source / "manifests" / "chart" / "Chart.yaml" for source in sources.values()]
    assert len({yaml.safe_load(chart.read_text())["appVersion"] for chart in charts}) == 2


def test_an_upgrade_from_the_last_release_keeps_results_and_loses_no_work(
    environment, released_chart
):
    queues = environment.queues
    finished, running, announced = (environment.load_example() for _ in range(3))
    environment.create_analysis(finished)
    status, metrics = (
        environment.wait_until_ready(f"pa/{finished}"),
        environment.graph.read_metrics(finished),
    )

    with environment.graph.lock_session(running), environment.graph.lock_session(announced):
        environment.create_analysis(running, timeoutSeconds=3600)
        queues.send(announced)
        for session_id in (running, announced):
            wait_until_running(environment, session_id)
        environment.helm(
            "upgrade", RELEASE, CHART, "--reset-then-reuse-values", "--set=image.tag=test"
        )
        environment.pods.wait_for_rollout()

    tags = [get_container_status(pod)["image"].rpartition(":")[2] for pod in list_pods(environment)]
    assert tags == ["test"] * len(COMPONENTS)
    assert environment.wait_until_ready(f"pa/{running}")["attempts"] == 1
    assert [item["session_id"] for item in queues.take_json(queues.output, 1)] == [announced]
    assert environment.get("pa", finished)["status"] == status
    assert environment.graph.read_metrics(finished) == metrics
    assert metrics["AccordConverged"] == 1


def test_every_pod_has_passed_its_probes_at_its_first_start(installation):
    pods = list_pods(installation)

    assert sorted(get_container_status(pod)["name"] for pod in pods) == COMPONENTS
    for pod in pods:
        assert {"startupProbe", "livenessProbe", "readinessProbe"} < {*pod["spec"]["containers"][0]}
        assert (get_container_status(pod)["ready"], get_container_status(pod)["restartCount"]) == (
            True,
            0,
        )


def test_every_pod_is_confined_and_has_no_service_link_variables(installation):
    for pod in list_pods(installation):
        assert exec_in_pod(installation, pod, "sh", "-c", "touch /tmp/file && id -u") == "65532\n"
        with pytest.raises(CommandFailed, match="Read-only file system"):
            exec_in_pod(installation, pod, "touch", "/var/tmp/file")
        variables = exec_in_pod(installation, pod, "env")
        # A Service named rabbitmq would likewise set RABBITMQ_PORT, to a URL.
        assert re.findall(r"(\w+)_SERVICE_HOST=", variables) == ["KUBERNETES"]


@pytest.mark.parametrize(
    ("component", "port", "call"),
    [("intake", 4318, "POST /v1/traces"), ("serve", 8484, "GET /api/v1/sessions")],
)
def test_a_pod_of_another_namespace_reaches_the_service(installation, component, port, call):
    host = f"{RELEASE}-{component}.{NAMESPACE}"
    request = f"{call} HTTP/1.1\r\nHost: {host}\r\nContent-Length: 0\r\n\r\n"
    script = f"exec 3<>/dev/tcp/{host}/{port}; printf '{request}' >&3; head -n1 <&3"
    caller = ("exec", "-n", SERVERS, "deployment/neo4j", "--")

    assert installation.kubectl(*caller, "bash", "-c", script).startswith("HTTP/1.1 401")


def test_the_namespace_refuses_a_pod_that_is_not_restricted(installation):
    with pytest.raises(CommandFailed, match='violates PodSecurity "restricted'):
        installation.kubectl("run", "plain", "--image=none", "--dry-run=server")


def test_intake_reloads_a_rotated_token(installation):
    intake = installation.pods.intake

    def get_status_code(token):
        return export_http(intake, {}, Authorization=f"Bearer {token}").status

    def rotate_token(token):
        patch = json.dumps({"stringData": {"token": token}})
        installation.kubectl("patch", "secret", f"{RELEASE}-intake", "--patch", patch)
        wait_until(lambda: get_status_code(token) == 200, 180)

    rotate_token("renewed")
    assert get_status_code(TOKEN) == 401
    rotate_token(TOKEN)


def test_an_attempt_that_is_killed_for_memory_is_counted_and_repeated(installation):
    session_id, name = installation.load_example(), get_leader_pod(installation)
    with installation.graph.lock_session(session_id):
        installation.create_analysis(session_id)
        wait_until_running(installation, session_id)
        with suppress(CommandFailed):
            # Allocate the chart's memory limit, so that the kernel kills the whole container.
            exec_in_pod(installation, installation.get("pod", name), "python", "-c", "b'x' * 2**31")
        last_state = wait_until(
            lambda: get_container_status(installation.get("pod", name))["lastState"]
        )

    # Do not check the reason: containerd sometimes misses the OOM event, and reports "Error".
    assert last_state["terminated"]["exitCode"] == 137
    assert installation.wait_until_ready(f"pa/{session_id}")["attempts"] == 2


def test_a_standby_finishes_the_work_of_a_deleted_leader(installation):
    installation.upgrade(operator=VALUES["operator"] | {"replicas": 2})
    session_id, first = (
        installation.load_example(),
        wait_until(lambda: get_leader_pod(installation)),
    )
    operators = list_pods(installation, "--selector=app.kubernetes.io/component=operator")
    (standby,) = {pod["metadata"]["name"] for pod in operators} - {first}
    with installation.graph.lock_session(session_id):
        installation.create_analysis(session_id)
        wait_until_running(installation, session_id)
        installation.kubectl("delete", "pod", first)

    assert installation.wait_until_ready(f"pa/{session_id}")["attempts"] == 1
    assert get_leader_pod(installation) == standby
