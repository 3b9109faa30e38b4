"""Checks of the CI workflow and of the Compose and kind manifests that need no Docker."""

import json
import sys

import httpx
import pytest
import yaml

from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.examples.otlp import build_export_request
from cognition_protocols.sandbox.stack import IntakeProcess, ServeProcess, Service
from tests.release import kind
from tests.support.chart import (
    CommandFailed,
    apply_objects,
    filter_by_kind,
    render_chart,
    run_program,
)
from tests.support.command import ROOT
from tests.support.kube import create_namespace
from tests.support.otlp import export_http, generate_spans
from tests.support.queue import Queues
from tests.support.services import WORKER
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

MANIFESTS = ROOT / "manifests"


def test_the_workflow_passes_actionlint_and_names_targets_that_exist():
    workflow = ROOT / ".github" / "workflows" / "test.yaml"
    run_program(conda_tools("actionlint=1.7.12") / "actionlint", workflow)
    targets = yaml.safe_load(workflow.read_text())["jobs"]["test"]["strategy"]["matrix"]["target"]
    make_targets = [
        line.split()[0] for line in run_program("make", "--silent", "help").splitlines()
    ]
    assert {"test", "test-install", "test-neo4j", "test-kind"} == set(targets) <= set(make_targets)


def test_the_kind_manifests_are_valid_and_agree_on_their_ports(cluster):
    servers = list(yaml.safe_load_all((MANIFESTS / "kind-servers.yaml").read_text()))
    namespace, strict_flags = create_namespace(cluster), ("--dry-run=server", "--validate=strict")
    apply_objects(cluster, servers, f"--namespace={namespace}", *strict_flags)
    apply_objects(
        cluster,
        render_chart(kind.VALUES | {"crds": {"install": False}}, namespace=namespace),
        *strict_flags,
    )

    (node,) = yaml.safe_load((MANIFESTS / "kind.yaml").read_text())["nodes"]
    node_ports = {
        item["spec"]["ports"][0]["nodePort"] for item in filter_by_kind(servers, "Service")
    }
    assert node_ports == {item["containerPort"] for item in node["extraPortMappings"]}


def test_the_kind_target_says_that_it_needs_docker(tmp_path):
    with pytest.raises(CommandFailed, match=r"failed: make test-kind needs Docker.*\n$"):
        run_program(sys.executable, "-m", "tests.release.docker", env={"PATH": str(tmp_path)})


def render_compose_services(**variables):
    program = conda_tools("docker-compose=5.5.1") / "docker-compose"
    flags = ("--file", MANIFESTS / "compose.yaml", "config", "--format=json")
    return json.loads(run_program(program, *flags, env=variables))["services"]


CREDENTIALS = {
    "NEO4J_PASSWORD": "long-enough",
    "RABBITMQ_PASSWORD": "unused",
    "COGNITION_PROTOCOLS_INTAKE_TOKEN": "made-up-intake-token",
    "COGNITION_PROTOCOLS_SERVE_TOKEN": "made-up-serve-token",
}


@pytest.mark.parametrize("missing", CREDENTIALS)
def test_compose_requires_each_password_and_token(missing):
    with pytest.raises(CommandFailed, match=missing):
        render_compose_services(**CREDENTIALS | {missing: ""})


def test_the_processes_run_with_the_commands_and_variables_of_compose(
    tmp_path, neo4j_server, rabbitmq_server, graph
):
    queues = Queues(rabbitmq_server.env["RABBITMQ_URL"])
    password = neo4j_server.env["NEO4J_AUTH"].partition("/")[2]
    services = render_compose_services(**CREDENTIALS | queues.env | {"NEO4J_PASSWORD": password})
    worker = services["worker"]
    assert services["neo4j"]["environment"]["NEO4J_AUTH"] == neo4j_server.env["NEO4J_AUTH"]
    assert worker["entrypoint"] == [WORKER[0].name]

    addresses = {"NEO4J_URI": neo4j_server.env["NEO4J_URI"], **rabbitmq_server.env}
    graph.load({"session_id": "from-compose"})
    queues.send("from-compose")
    with Service([], tmp_path, worker["environment"] | addresses, program=WORKER):
        assert queues.take_json(queues.output, 1)[0]["session_id"] == "from-compose"
        command, variables = (services["intake"][key] for key in ("command", "environment"))
        with IntakeProcess(
            tmp_path, variables | addresses, [*command, "--quiet-seconds=0"]
        ) as intake:
            session_id, spans = generate_spans()
            assert export_http(intake, build_export_request(spans)).status == 401
            auth_headers = {"Authorization": "Bearer made-up-intake-token"}
            wait_until(
                lambda: (
                    export_http(intake, build_export_request(spans), **auth_headers).status == 200
                )
            )
            assert queues.take_json(queues.output, 1)[0]["session_id"] == session_id
    command, variables = (services["serve"][key] for key in ("command", "environment"))
    with ServeProcess(tmp_path, variables | addresses, command) as serving:
        url = f"{serving.page_url}/api/v1/sessions/{session_id}"
        for token, status in ((password, 401), ("made-up-serve-token", 200)):
            headers = {"Authorization": f"Bearer {token}"}
            assert (
                httpx.get(url, headers=headers, trust_env=False, timeout=120).status_code == status
            )
        assert serving.stop() == 0
    ports = services["intake"]["ports"] + services["serve"]["ports"]
    assert {item["host_ip"] for item in ports} == {"127.0.0.1"}
