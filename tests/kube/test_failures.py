"""Operator failover, lost dependencies, sharding and startup errors."""

import subprocess

import pytest

from cognition_protocols.kube.kinds import LEASES
from cognition_protocols.kube.shards import BUCKET_LABEL, build_shard_labels
from cognition_protocols.sandbox.loopback import HOST, find_free_port, is_http_ok
from cognition_protocols.sandbox.process import get_inherited_environment
from cognition_protocols.sandbox.stack import COMMAND
from tests.support.kube import get_condition_state
from tests.support.services import create_operator_kubeconfig, scrape_metric
from tests.support.waiting import wait_until

NO_LEADER_ELECTION = ["--no-leader-elect"]


def is_leader(operator):
    return scrape_metric(operator, "leader") == 1


def test_only_the_leader_works_and_a_standby_takes_over(
    namespace, start_operators, make_faulty_session
):
    replicas = start_operators([], [], [], env={"COGNITION_PROTOCOLS_LEASE_SECONDS": "9"})
    lease = LEASES.build_path(namespace.name, "cognition-protocols-operator-0")

    def wait_for_leader():
        (active,) = wait_until(
            lambda: [replica for replica in replicas if replica.running and is_leader(replica)]
        )
        return active

    succeeded = namespace.wait(namespace.create(make_faulty_session().id), "Succeeded")
    session, last = make_faulty_session("hangs"), make_faulty_session("hangs")
    name, last_name = namespace.create(session.id), namespace.create(last.id, backoffLimit=0)
    first = wait_for_leader()
    wait_until(lambda: session.get_parent_pids() == last.get_parent_pids() == [first.pid])
    holder = namespace.request("GET", lease)["spec"]["holderIdentity"]
    assert namespace.request("GET", lease)["spec"]["leaseDurationSeconds"] == 9

    assert first.stop() == 0
    assert namespace.request("GET", lease)["spec"].get("holderIdentity") != holder
    second = wait_for_leader()
    wait_until(
        lambda: session.get_parent_pids() == last.get_parent_pids() == [first.pid, second.pid]
    )
    assert namespace.get(name)["status"]["attempts"] == 1

    second.kill()
    session.clear_faults()
    assert namespace.wait(name, "Succeeded")["status"]["attempts"] == 2
    assert session.get_parent_pids() == [first.pid, second.pid, wait_for_leader().pid]
    assert get_condition_state(namespace.wait(last_name, "Failed"), "Ready") == (
        "False",
        "Interrupted",
    )
    assert namespace.get(succeeded["metadata"]["name"]) == succeeded


def test_a_replica_that_loses_the_lease_stops_work(namespace, start_operators, make_faulty_session):
    (operator,) = start_operators([])
    session = make_faulty_session("hangs")
    name = namespace.create(session.id)
    wait_until(session.get_parent_pids)
    lease = LEASES.build_path(namespace.name, "cognition-protocols-operator-0")
    namespace.request("PATCH", lease, {"spec": {"holderIdentity": "another"}})
    wait_until(lambda: not is_leader(operator))
    assert scrape_metric(operator, "analyses_in_progress") == 0
    session.clear_faults()
    assert namespace.get(name)["status"]["phase"] == "Running"

    namespace.request("PATCH", lease, {"spec": {"holderIdentity": None}})
    assert namespace.wait(name, "Succeeded")["status"]["attempts"] == 2


def test_an_analysis_survives_an_api_server_restart(
    namespace, start_operators, make_faulty_session, cluster
):
    (operator,) = start_operators([])
    session = make_faulty_session("hangs")
    name = namespace.create(session.id)
    wait_until(session.get_parent_pids)
    cluster.kill()
    session.clear_faults()
    wait_until(lambda: "writing the status of" in operator.log())
    assert is_http_ok(operator.port, "/healthz")
    cluster.start()
    namespace.wait(name, "Succeeded")
    namespace.wait(namespace.create(make_faulty_session().id), "Succeeded")


def test_a_graph_outage_uses_no_attempts_and_only_a_stalled_watch_fails_liveness(
    namespace, start_operators, load_example, cluster
):
    env = {
        "NEO4J_URI": f"bolt://{HOST}:{find_free_port()}",
        "COGNITION_PROTOCOLS_WATCH_SECONDS": "1",
    }
    (disconnected,) = start_operators(NO_LEADER_ELECTION, env=env)
    name = namespace.create(load_example(), backoffLimit=0)
    retries = "retries_total"
    wait_until(lambda: (scrape_metric(disconnected, retries, reason="GraphUnavailable") or 0) >= 3)
    analysis = namespace.wait(name, "Retrying")
    assert get_condition_state(analysis, "Ready") == ("False", "GraphUnavailable")
    assert analysis["status"]["attempts"] == 0
    wait_until(lambda: is_http_ok(disconnected.port, "/healthz"))

    cluster.kubectl(
        "delete", "rolebinding", "cognition-protocols-operator-analyses", "-n", namespace.name
    )
    wait_until(lambda: not is_http_ok(disconnected.port, "/healthz"))
    assert is_http_ok(disconnected.port, "/readyz")
    disconnected.kill()

    start_operators(NO_LEADER_ELECTION)
    assert namespace.wait(name, "Succeeded")["status"]["attempts"] == 1


def test_shards_share_the_work_and_their_number_can_change(
    namespace, start_operators, make_faulty_session
):
    old_shards = start_operators(*(["--shards=3", f"--shard={index}"] for index in range(3)))
    cases = [({BUCKET_LABEL: str(bucket)}, bucket % 3) for bucket in (0, 1, 2, 253, 254, 255)]
    cases += [(None, 0), ({BUCKET_LABEL: "wrong"}, 0), ({BUCKET_LABEL: "256"}, 0)]
    for labels, index in cases:
        session = make_faulty_session()
        namespace.wait(namespace.create(session.id, labels), "Succeeded")
        assert session.get_parent_pids() == [old_shards[index].pid]

    sessions = [make_faulty_session("hangs") for _ in range(6)]
    names = [namespace.create(session.id, build_shard_labels(session.id)) for session in sessions]
    wait_until(lambda: all(session.get_parent_pids() for session in sessions))
    new_shards = start_operators(*(["--shards=2", f"--shard={index}"] for index in range(2)))
    # One at a time, as in a rolling update, so that old and new shards overlap.
    for old, new in zip(old_shards, new_shards, strict=False):
        old.stop()
        wait_until(lambda new=new: is_leader(new))
    old_shards[2].stop()
    for session in sessions:
        session.clear_faults()
    for name in names:
        assert namespace.wait(name, "Succeeded")["status"]["attempts"] <= 2


def run_failing_operator(env, *flags):
    """Run an operator that fails at startup. Return its exit code and single line of stderr."""
    process = subprocess.run(
        [*COMMAND, "operator", *flags],
        env=get_inherited_environment() | env,
        capture_output=True,
        text=True,
        timeout=120,
    )
    (line,) = process.stderr.splitlines()
    return process.returncode, line


def test_missing_permissions_are_named_in_one_line(namespace, cluster, neo4j_server):
    env = neo4j_server.env | {
        "KUBECONFIG": str(create_operator_kubeconfig(cluster, namespace.name))
    }
    code, line = run_failing_operator(env, "--all-namespaces")
    assert code == 3
    assert "may not get, list, watch, delete protocolanalyses cluster-wide" in line
    assert "manifests/install.yaml" in line


def test_a_wrong_password_gives_a_one_line_error_without_the_password(cluster, neo4j_server):
    code, line = run_failing_operator(
        cluster.env | neo4j_server.env | {"NEO4J_AUTH": "nobody/hunter2"}
    )
    assert code == 3
    assert "rejected the credentials" in line
    assert "hunter2" not in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "there is no kubeconfig"), (["--shards=2", "--shard=2"], "--shard must be from 0 to 1")],
)
def test_bad_usage_gives_one_line(tmp_path, flags, message):
    code, line = run_failing_operator({"KUBECONFIG": str(tmp_path / "absent")}, *flags)
    assert code == 2
    assert message in line
