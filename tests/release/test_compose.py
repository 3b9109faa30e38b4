"""Compose and its demo in docs/guides/install.md. Only `make test-guest` runs this file.

The image is built beforehand, and the health checks get more time.
"""

import json
import sys

import httpx
import pytest

from cognition_protocols.sandbox.loopback import HOST
from tests.release.docker import REPOSITORY
from tests.support.chart import run_program
from tests.support.waiting import scale_timeout, wait_until

pytestmark = pytest.mark.extended


@pytest.fixture
def compose(docker, sources):
    variables = dict.fromkeys(("NEO4J_PASSWORD", "RABBITMQ_PASSWORD"), docker.password)
    variables["COGNITION_PROTOCOLS_QUIET_SECONDS"] = "2"
    variables["COGNITION_PROTOCOLS_SERVE_TOKEN"] = "made-up-serve-token"
    variables["COGNITION_PROTOCOLS_INTAKE_TOKEN"] = "made-up-intake-token"
    check = {"start_period": f"{scale_timeout(120)}s", "start_interval": "20s", "interval": "60s"}
    check["timeout"] = f"{scale_timeout(30)}s"
    # Under emulation each check takes seconds, so frequent ones starve the services.
    services = ("worker", "intake", "serve", "neo4j", "rabbitmq")
    service_overrides = {name: {"healthcheck": check} for name in services}

    def compose(*args):
        command = ("docker", "compose", "--file=manifests/compose.yaml", "--file=-", *args)
        return docker.run(
            *command, input=json.dumps({"services": service_overrides}), env=variables
        )

    docker.run("docker", "load", f"--input={docker.get_image_archive(sources['test'], 'test')}")
    for name in compose("config", "--images", "worker", "intake", "serve").split():
        if name.startswith("cognition-protocols:"):
            docker.run("docker", "tag", f"{REPOSITORY}:test", name)
    yield compose
    print(compose("logs", "--tail=20"))
    compose("down", "--volumes")


def test_a_session_that_is_sent_is_analysed_and_served(docker, compose):
    compose("up", "--wait", "--no-build", "--pull=never")
    page = f"http://{HOST}:{docker.forward_port(8484)}"
    url = f"{page}/api/v1/sessions/sent-live"
    auth_headers = {"Authorization": "Bearer made-up-serve-token"}

    def get_evaluated_protocols():
        response = httpx.get(url, headers=auth_headers, trust_env=False, timeout=120)
        protocols = response.json()["protocols"] if response.is_success else []
        return [protocol["name"] for protocol in protocols if protocol["metrics"]]

    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{docker.forward_port(4318)}"}
    endpoint["OTEL_EXPORTER_OTLP_HEADERS"] = "authorization=Bearer%20made-up-intake-token"
    example = ("examples/send.py", "examples/sessions/both-protocols.json", "sent-live")
    run_program(sys.executable, *example, env=endpoint)

    wait_until(lambda: get_evaluated_protocols() == ["accord", "concord"])
    assert httpx.get(url, trust_env=False, timeout=120).status_code == 401
    assert "<title>" in httpx.get(page, headers=auth_headers, trust_env=False, timeout=120).text
