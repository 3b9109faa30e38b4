"""A dedicated kind cluster for the release tests."""

import re
import secrets
import socket
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import yaml

from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.downloads import print_status
from cognition_protocols.sandbox.loopback import HOST, find_free_port, is_listening
from cognition_protocols.sandbox.process import Process
from tests.release.docker import REPOSITORY
from tests.release.installation import NAMESPACE, Installation, create_namespace
from tests.support.chart import RELEASE, CommandFailed, run_program
from tests.support.waiting import scale_timeout, wait_until

SERVERS = "servers"
_CALLERS = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": SERVERS}}}]
VALUES = {
    "image": {"repository": REPOSITORY, "tag": "test", "pullPolicy": "Never"},
    "neo4j": {"uri": f"bolt://neo4j.{SERVERS}:7687"},
    "rabbitmq": {"host": f"rabbitmq.{SERVERS}"},
    "networkPolicy": {"enabled": True, "intakeFrom": _CALLERS, "serveFrom": _CALLERS},
    "operator": {"resources": {"requests": {"cpu": "50m"}}},
}
RELEASE_SELECTOR = f"--selector=app.kubernetes.io/name={RELEASE}"


class KindCluster(ExitStack):
    """A kind cluster with a dedicated kubeconfig. The user's kubeconfig is never used."""

    def __init__(self, directory, docker):
        super().__init__()
        self.name, self._directory, self._docker = (
            f"{RELEASE}-{secrets.token_hex(3)}",
            directory,
            docker,
        )
        self.env = {"KUBECONFIG": str(directory / "kubeconfig")}
        self._kubectl = conda_tools("kubernetes-client=1.34.3") / "kubectl"

    def create(self):
        print_status(f"creating the kind cluster {self.name}")
        self.callback(self.kind, "delete", "cluster")
        self.kind("create", "cluster", "--config=-", input=yaml.safe_dump(self._docker.kind_config))
        config = self.kind("get", "kubeconfig")
        local_config = re.sub(r"(?<=server: https://).*", self.get_address(6443), config)
        (self._directory / "kubeconfig").write_text(local_config)

    def kind(self, *args, input=""):
        command = (self._docker.kind, *args, f"--name={self.name}")
        return self._docker.run(*command, input=input, env=self.env)

    def kubectl(self, *args, input=None):
        return run_program(self._kubectl, *args, input=input or "", env=self.env)

    def get_address(self, node_port):
        node = f"{self.name}-control-plane"
        published = self._docker.run("docker", "port", node, f"{node_port}/tcp").split()[0]
        return f"{HOST}:{self._docker.forward_port(int(published.rpartition(':')[2]))}"

    @property
    def intake(self):
        return SimpleNamespace(http_port=self._start_port_forward("intake", 4318))

    @property
    def serving(self):
        return SimpleNamespace(page_url=f"http://{HOST}:{self._start_port_forward('serve', 8484)}")

    def wait_for_rollout(self, namespace=NAMESPACE):
        """Wait until the new pods are ready, and the old ones are gone."""
        timeout = f"--timeout={scale_timeout(600)}s"
        self.kubectl("rollout", "status", "deployments", "-n", namespace, timeout)
        deletion_query = "jsonpath={.items[*].metadata.deletionTimestamp}"
        wait_until(lambda: not self.kubectl("get", "pods", "-n", namespace, "-o", deletion_query))

    def read_logs(self):
        text = self.kubectl("get", "pods,events", "--all-namespaces")
        with suppress(CommandFailed):
            flags = ("--prefix", "--tail=100", "--ignore-errors")
            text += self.kubectl("logs", "-n", NAMESPACE, RELEASE_SELECTOR, *flags)
        return text

    def _start_port_forward(self, component, port):
        local_port, service = find_free_port(), f"service/{RELEASE}-{component}"
        command = [self._kubectl, "port-forward", "-n", NAMESPACE, service, f"{local_port}:{port}"]
        log = self._directory / "port-forward.log"
        self.enter_context(
            Process(
                "port-forward",
                command,
                log,
                variables=self.env,
                is_ready=lambda: is_listening(local_port),
            )
        )
        return local_port


@contextmanager
def prepare_kind_installation(directory, docker, sources):
    """Yield an Installation on kind. `sources` maps image tags to build directories."""
    with KindCluster(directory, docker) as cluster:
        cluster.create()
        for tag, source in sources.items():
            print_status(f"loading {REPOSITORY}:{tag}")
            cluster.kind("load", "image-archive", docker.get_image_archive(source, tag))
        login = f"neo4j/{docker.password}"
        bolt, amqp = cluster.get_address(30687), cluster.get_address(30672)
        neo4j = {"NEO4J_URI": f"bolt://{bolt}", "NEO4J_AUTH": login}
        rabbitmq_url = f"amqp://cognition:{docker.password}@{amqp}/"
        create_namespace(cluster, SERVERS, login, rabbitmq_url)
        cluster.kubectl("apply", "-n", SERVERS, "-f", "manifests/kind-servers.yaml")
        cluster.wait_for_rollout(SERVERS)
        # kube-proxy opens a Service's port some time after its pod is ready.
        wait_until(lambda: _is_responding(bolt) and _is_responding(amqp))
        yield Installation(cluster, cluster, neo4j, rabbitmq_url, VALUES)


def _is_responding(address):
    """Probe `address` with a request, since Docker accepts connections before a server listens."""
    with suppress(OSError), socket.create_connection(address.split(":"), 10) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return connection.recv(1)
