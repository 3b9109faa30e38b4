"""SCENARIOS_ON selects what runs the chart's pods: `processes` (the default), `image` or `kind`.

`guest` runs kind on the Docker daemon of a virtual machine.
"""

import os
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from cognition_protocols.sandbox.cluster import Cluster
from tests.release.docker import Docker
from tests.release.guest.docker import start_guest_docker
from tests.release.image import Containers, Podman
from tests.release.installation import NAMESPACE, Installation
from tests.release.kind import prepare_kind_installation
from tests.release.pods import Pods
from tests.support.chart import run_program
from tests.support.command import ROOT

LAST_RELEASE = "69b56d7"
_BACKEND = os.environ.get("SCENARIOS_ON", "processes")
_HAS_KUBELET = _BACKEND in ("kind", "guest")


@pytest.fixture(scope="module")
def empty_cluster(tmp_path_factory):
    """A cluster without the project's CRDs, for tests that install and remove them."""
    with Cluster(tmp_path_factory.mktemp("own-cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def podman():
    # Not under pytest's temporary directory: podman limits the length of its storage paths.
    with tempfile.TemporaryDirectory() as directory, closing(Podman(Path(directory))) as podman:
        yield podman


@pytest.fixture(scope="session")
def image(podman):
    return podman.build(ROOT, "test")


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """The source directories of this checkout and of the last release, by image tag."""
    directory = tmp_path_factory.mktemp("release")
    run_program("git", "archive", f"--output={directory}/all.tar", LAST_RELEASE)
    run_program("tar", "-xf", "all.tar", cwd=directory)
    return {"test": ROOT, "released": directory}


@pytest.fixture(scope="session")
def docker(request, sources):
    # ssh limits the length of its socket's path.
    with tempfile.TemporaryDirectory() as directory:
        if _BACKEND == "guest":
            with start_guest_docker(
                Path(directory), request.getfixturevalue("podman"), sources
            ) as guest:
                yield guest
        else:
            yield Docker(Path(directory))


@pytest.fixture(scope="session" if _HAS_KUBELET else "module")
def environment(request, tmp_path_factory):
    """An installation with its servers and Secrets, before Helm has run."""
    directory = tmp_path_factory.mktemp("pods")
    if _HAS_KUBELET:
        context_manager = prepare_kind_installation(
            directory, *map(request.getfixturevalue, ("docker", "sources"))
        )
    else:
        context_manager = _prepare_sandbox_installation(request, directory)
    with context_manager as installation, closing(installation.graph):
        yield installation


@pytest.fixture(scope="module")
def installation(environment):
    try:
        environment.upgrade()
    except Exception:
        print(environment.pods.read_logs())
        raise
    return environment


@pytest.fixture
def logs_on_failure(environment, request):
    failure_count = request.session.testsfailed
    yield
    if request.session.testsfailed > failure_count:
        print(environment.pods.read_logs())


@contextmanager
def _prepare_sandbox_installation(request, directory):
    cluster, neo4j, rabbitmq = map(
        request.getfixturevalue, ("empty_cluster", "neo4j_server", "rabbitmq_server")
    )
    url = rabbitmq.env["RABBITMQ_URL"]
    values = {
        "neo4j": {"uri": neo4j.env["NEO4J_URI"]},
        "rabbitmq": {"host": urlsplit(url).hostname, "port": urlsplit(url).port},
    }
    pod_arguments = (cluster, NAMESPACE, directory)
    if _BACKEND == "image":
        pods = Containers(*map(request.getfixturevalue, ("podman", "image")), *pod_arguments)
    else:
        pods = Pods(*pod_arguments)
    with closing(pods):
        yield Installation(cluster, pods, neo4j.env, url, values)
