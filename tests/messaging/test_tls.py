import pytest

from cognition_protocols.messaging.broker import BrokerRefused, probe_broker
from cognition_protocols.messaging.settings import BrokerSettings
from cognition_protocols.sandbox.examples import SMALL, generate_session
from cognition_protocols.sandbox.loopback import HOST
from tests.support.graph import Graph
from tests.support.services import WORKER


async def test_both_servers_are_reached_over_tls_and_verified(
    run_process, queues, neo4j_server, rabbitmq_server, server_certificate, tmp_path, monkeypatch
):
    certificate = server_certificate
    amqps = "amqps://{}:{}@{}:{}/".format(*rabbitmq_server.auth, HOST, rabbitmq_server.tls_port)
    env = queues.env | neo4j_server.env | {"NEO4J_URI": f"neo4j+s://{HOST}:{neo4j_server.port}"}
    env["RABBITMQ_URL"] = amqps

    with pytest.raises(BrokerRefused, match="is not trusted"):
        await probe_broker(BrokerSettings.load().with_url(amqps))
    assert "RabbitMQ" in await probe_broker(
        BrokerSettings.load().with_url(f"{amqps}?cafile={certificate}")
    )
    run_once_flags = ["--run-once", "--input", '{"session_id": "s1"}', "--output", tmp_path / "out"]
    assert "cannot reach Neo4j" in run_process([*WORKER, *run_once_flags], env).stderr

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    graph = Graph(env)
    graph.clear()
    graph.load(generate_session("s1", SMALL))
    queues.send("s1")
    process = run_process([*WORKER, "--max-sessions", "1"], env)
    assert process.returncode == 0, process.stderr
    assert queues.count_messages(queues.output) == 1
    assert graph.read_report("s1")["protocolsEnabled"] == []
    graph.close()
