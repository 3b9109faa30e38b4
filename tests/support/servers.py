"""Session-scoped fixtures for real servers, which start on first use.

`.env` holds the variables that a client needs. A test may stop, kill or freeze a server: it is
restarted, on the same port and with the same data, before the next test.
"""

import pytest

from cognition_protocols.sandbox.cluster import Cluster
from cognition_protocols.sandbox.loopback import HOST, find_free_port
from cognition_protocols.sandbox.neo4j import Neo4j
from cognition_protocols.sandbox.rabbitmq import RabbitMQ
from cognition_protocols.sandbox.stack import download_servers
from tests.support.certificates import write_self_signed_certificate


@pytest.fixture(scope="session")
def _shared_servers():
    return []


@pytest.fixture(autouse=True)
def _server_recovery(_shared_servers):
    # In teardown, because the next test's module fixtures are set up before its function fixtures.
    yield
    for server in _shared_servers:
        server.start()


def _run_shared_server(server, shared):
    with server:
        shared.append(server)
        yield server
        shared.remove(server)


@pytest.fixture(scope="session")
def server_certificate(tmp_path_factory):
    """The self-signed certificate of Neo4j and RabbitMQ, which accept TLS beside plain text."""
    certificate, _ = write_self_signed_certificate(tmp_path_factory.mktemp("tls"))
    return certificate


@pytest.fixture(scope="session")
def neo4j_server(tmp_path_factory, server_certificate, _shared_servers):
    config = [
        "server.bolt.tls_level=OPTIONAL",
        "dbms.ssl.policy.bolt.enabled=true",
        f"dbms.ssl.policy.bolt.base_directory={server_certificate.parent}",
        "dbms.ssl.policy.bolt.client_auth=NONE",
    ]
    server = Neo4j(tmp_path_factory.mktemp("neo4j"), config=config, light=True)
    yield from _run_shared_server(server, _shared_servers)


@pytest.fixture(scope="session")
def rabbitmq_server(tmp_path_factory, server_certificate, _shared_servers):
    """`.tls_port` is the port of its TLS listener."""
    tls_port = find_free_port()
    config = [
        f"listeners.ssl.1 = {HOST}:{tls_port}",
        f"ssl_options.certfile = {server_certificate}",
        f"ssl_options.keyfile = {server_certificate.with_name('private.key')}",
        "ssl_options.verify = verify_none",
        "ssl_options.fail_if_no_peer_cert = false",
    ]
    server = RabbitMQ(tmp_path_factory.mktemp("rabbitmq"), config=config)
    server.tls_port = tls_port
    yield from _run_shared_server(server, _shared_servers)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, _shared_servers):
    for server in _run_shared_server(Cluster(tmp_path_factory.mktemp("cluster")), _shared_servers):
        server.install_crds()
        yield server


if __name__ == "__main__":
    # `make test` downloads the servers while it lints.
    download_servers()
