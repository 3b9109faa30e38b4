"""The bridge without an operator. The tests write the statuses."""

import json

import pytest

from cognition_protocols.kube.shards import build_shard_labels
from cognition_protocols.sandbox.stack import COMMAND
from tests.support.kube import list_analyses, write_final_status
from tests.support.services import create_bridge_login, make_bridge_service, scrape_metric
from tests.support.waiting import wait_until

ROLE = "cognition-protocols-bridge-analyses"


@pytest.fixture
def start_bridge(launch_service, tmp_path, cluster, namespace, queues):
    def start(**settings):
        env = {f"COGNITION_PROTOCOLS_{name.upper()}": str(v) for name, v in settings.items()}
        return launch_service(
            make_bridge_service(tmp_path, cluster, namespace, queues, env)
        ).start()

    return start


@pytest.fixture
def wait_for_analyses(cluster, namespace):
    """A function that waits for `count` analyses and returns them by session id."""

    def get_by_session(count):
        wait_until(lambda: len(list_analyses(cluster, namespace)) == count)
        return {
            analysis["spec"]["sessionId"]: analysis
            for analysis in list_analyses(cluster, namespace)
        }

    return get_by_session


def test_messages_become_resources_and_get_replies(
    start_bridge, wait_for_analyses, queues, cluster
):
    failing = '\ufeff{ "session_id": "fails", "note": "é" }\r\n'.encode()
    unusual = "nul\x00 会議/😀"
    queues.send(b"not JSON", failing, {"session_id": unusual, "workflow_id": "w1"})
    queues.send({"session_id": "padded", "padding": "x" * 300_000})
    queues.send({"session_id": "refused", "job_id": "x" * 300_000})
    service = start_bridge(keep_succeeded=1)

    dead = {message.headers["cognition-reason"]: message for message in queues.take(queues.dead, 2)}
    assert dead["InvalidMessage"].body == b"not JSON"
    assert json.loads(dead["InvalidSpec"].body)["session_id"] == "refused"
    by_session_id = wait_for_analyses(3)
    metadata = by_session_id["fails"]["metadata"]
    assert metadata["annotations"]["protocols.cognition.io/message"].encode() == failing
    assert build_shard_labels("fails").items() <= metadata["labels"].items()
    assert scrape_metric(service, "bridge_unfinished") == 3
    assert scrape_metric(service, "dead_letters_total", reason="InvalidSpec") == 1
    assert queues.count_messages(queues.output) == 0

    # Analyses that finish while the bridge is stopped get their replies after it restarts.
    assert service.stop() == 0
    write_final_status(cluster, by_session_id["fails"], stalled="SessionTooLarge")
    write_final_status(cluster, by_session_id[unusual])
    service.start()
    output = {"session_id": unusual, "job_id": None, "workflow_id": "w1", "local_file": None}
    assert queues.take_json(queues.output, 1) == [output]
    (letter,) = queues.take(queues.dead, 1)
    assert (letter.body, letter.headers["cognition-reason"]) == (failing, "SessionTooLarge")

    write_final_status(cluster, by_session_id["padded"])
    feedback = queues.take_json(queues.feedback, 8)
    for name, last in {unusual: "complete", "padded": "complete", "fails": "error"}.items():
        events = [message for message in feedback if message["session_id"] == name]
        assert [message["event"] for message in events] == ["start", last]
        assert len({message["workflow_id"] for message in events}) == 1
    assert "fails" in wait_for_analyses(2)
    assert len(queues.take(queues.output)) == 1


def test_the_backlog_waits_in_the_broker(
    start_bridge, wait_for_analyses, queues, cluster, namespace
):
    queues.send(*(f"s{number:02}" for number in range(30)))
    service = start_bridge(max_unfinished=3)
    by_session_id = wait_for_analyses(3)
    wait_until(lambda: queues.count_consumers() == 0)
    wait_until(lambda: scrape_metric(service, "broker_messages", queue="input") == 27)
    assert queues.count_messages(queues.input) == 27

    write_final_status(cluster, by_session_id["s00"])
    assert "s03" in wait_for_analyses(4)
    cluster.kubectl("delete", "pa", "-n", namespace, by_session_id["s01"]["metadata"]["name"])
    (letter,) = queues.take(queues.dead, 1)
    assert json.loads(letter.body) == {"session_id": "s01"}
    assert letter.headers["cognition-reason"] == "ResourceDeleted"
    assert set(wait_for_analyses(4)) == {"s00", "s02", "s03", "s04"}
    assert [message.redelivered for message in queues.take(queues.input)] == [False] * 25


@pytest.mark.parametrize(
    ("limit", "stalled"), [("keep_succeeded", None), ("keep_failed", "Broken")]
)
def test_resources_pending_deletion_block_new_ones(
    start_bridge, wait_for_analyses, queues, cluster, namespace, limit, stalled
):
    service = start_bridge(max_unfinished=1, **{limit: 0})
    forbid = [{"op": "test", "path": "/rules/0/verbs/5", "value": "delete"}]
    forbid.append({"op": "remove", "path": "/rules/0/verbs/5"})
    cluster.kubectl("patch", "role", ROLE, "-n", namespace, "--type=json", "-p", json.dumps(forbid))
    queues.send("first", "second")

    write_final_status(cluster, wait_for_analyses(1)["first"], stalled)
    wait_until(lambda: "deleting finished analyses failed" in service.log())
    assert queues.count_messages(queues.input) == 1
    assert set(wait_for_analyses(1)) == {"first"}

    create_bridge_login(cluster, namespace)
    wait_until(lambda: set(wait_for_analyses(1)) == {"second"})


def test_a_transient_api_error_uses_no_attempt(
    start_bridge, wait_for_analyses, queues, cluster, namespace
):
    service = start_bridge(backoff_limit=0)
    cluster.kubectl("delete", "role", ROLE, "-n", namespace)
    account = f"--as=system:serviceaccount:{namespace}:cognition-protocols-bridge"
    list_permissions = ("auth", "can-i", "--list", "-n", namespace, account)
    wait_until(lambda: "protocolanalyses" not in cluster.kubectl(*list_permissions))
    queues.send("s1")
    wait_until(lambda: scrape_metric(service, "retries_total", reason="KubernetesUnavailable"))
    create_bridge_login(cluster, namespace)
    assert "s1" in wait_for_analyses(1)
    assert (queues.count_messages(queues.dead), queues.count_messages(queues.feedback)) == (0, 1)


def test_missing_permissions_give_one_line(run_process, cluster, namespace, queues):
    login = create_bridge_login(cluster, namespace)
    reduce_verbs = [
        {"op": "replace", "path": "/rules/0/verbs", "value": ["get", "list", "watch", "create"]}
    ]
    cluster.kubectl(
        "patch", "role", ROLE, "-n", namespace, "--type=json", "-p", json.dumps(reduce_verbs)
    )
    process = run_process([*COMMAND, "bridge"], login | queues.env)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 3
    assert f"patch, delete protocolanalyses in namespace '{namespace}'" in line
    assert "manifests/install.yaml" in line


def test_a_wrong_password_gives_one_line(run_process, cluster, rabbitmq_server):
    url = f"amqp://sandbox:hunter2@127.0.0.1:{rabbitmq_server.port}/"
    process = run_process([*COMMAND, "bridge"], cluster.env | {"RABBITMQ_URL": url})
    (line,) = process.stderr.splitlines()
    assert process.returncode == 3
    assert "rejected the credentials" in line
    assert "hunter2" not in line
