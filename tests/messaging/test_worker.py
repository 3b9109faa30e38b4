import json
import signal
from uuid import UUID

import pytest

from tests.support.services import WORKER, make_worker_service, scrape_metric
from tests.support.waiting import wait_until

PLUGIN = """
import pathlib, time
from cognition_protocols_worker.detectors import ProtocolDetector, ProtocolFinding

class Moody(ProtocolDetector):
    name = "moody"

    def detect(self, context):
        folder = pathlib.Path(__file__).parent
        if context["session_id"] == "broken":
            raise RuntimeError("out of order")
        if context["session_id"] == "slow":
            (folder / "begun").touch()
            while not (folder / "go").exists():
                time.sleep(0.02)
        return ProtocolFinding(self.name)
"""


@pytest.fixture
def start_worker(launch_service, tmp_path, neo4j_server, queues):
    """A function that launches the worker. Its detector fails on `broken` and blocks on `slow`."""
    (tmp_path / "moody.py").write_text(PLUGIN)
    (tmp_path / "moody-1.dist-info").mkdir()
    (tmp_path / "moody-1.dist-info/METADATA").write_text("Name: moody\nVersion: 1\n")
    (tmp_path / "moody-1.dist-info/entry_points.txt").write_text(
        "[cognition_protocol_detectors]\nmoody = moody:Moody\n"
    )

    def start(*flags, **settings):
        env = {f"COGNITION_PROTOCOLS_{name.upper()}": str(v) for name, v in settings.items()}
        env["PYTHONPATH"] = str(tmp_path)
        return launch_service(make_worker_service(tmp_path, neo4j_server, queues, *flags, env=env))

    return start


def test_a_message_gets_its_report_output_and_feedback(start_worker, queues, load_sessions, graph):
    load_sessions("s1", example="both-protocols")
    queues.declare(queues.input, x_queue_type="quorum")
    queues.declare("bounded", x_max_length=100)
    queues.send({"session_id": "s1", "job_id": "j", "extra": 1})
    service = start_worker("--output-queue", queues.output, "--output-queue", "bounded")

    start, complete = queues.take_json(queues.feedback, 2)
    output = {"session_id": "s1", "job_id": "j", "workflow_id": None, "local_file": None}
    assert queues.take_json(queues.output) == queues.take_json("bounded") == [output]
    assert (start["event"], complete["event"]) == ("start", "complete")
    assert UUID(start["workflow_id"]) == UUID(complete["workflow_id"])
    assert graph.read_report("s1")["protocolsActivated"] == ["accord", "concord"]
    assert graph.read_metrics("s1")["ConcordRounds"] > 0

    queues.delete(queues.input)
    queues.send("s1")
    assert len(queues.take(queues.output, 1)) == 1
    assert service.stop() == 0


def test_invalid_messages_are_dead_lettered_and_do_not_block_others(
    start_worker, queues, load_sessions
):
    unusual = ["nul\x00id", "会議 é\n'\"", "😀" * 512]
    load_sessions(*unusual)
    bad = {
        b"{": "InvalidMessage",
        b"\xff\xfe": "InvalidMessage",
        b'{"session_id": 1}': "InvalidMessage",
        rb'{"session_id": "\ud800"}': "InvalidMessage",
        b" " * 20_000: "MessageTooLarge",
    }
    queues.send(*bad, *unusual)
    service = start_worker("--max-inflight-messages", "1", max_message_bytes=10_000)

    assert [output["session_id"] for output in queues.take_json(queues.output, 3)] == unusual
    dead = queues.take(queues.dead)
    assert {letter.body: letter.headers["cognition-reason"] for letter in dead} == bad
    assert "not UTF-8" in dead[1].headers["cognition-detail"]
    assert scrape_metric(service, "dead_letters_total", reason="InvalidMessage") == 4
    assert {event["session_id"] for event in queues.take_json(queues.feedback)} == set(unusual)


def test_failures_are_retried_and_then_dead_lettered(start_worker, queues, load_sessions, graph):
    load_sessions("broken")
    load_sessions("large", example="both-protocols")
    queues.send(b'{ "session_id": "broken" }', "late", "large")
    service = start_worker(backoff_limit=2, max_session_calls=20)
    wait_until(lambda: "SessionNotFound" in service.log())
    service.freeze()
    load_sessions("late")
    service.thaw()

    dead = {
        json.loads(message.body)["session_id"]: message for message in queues.take(queues.dead, 2)
    }
    assert dead["broken"].body == b'{ "session_id": "broken" }'
    assert dead["broken"].headers["cognition-reason"] == "BackoffLimitExceeded"
    assert "attempt 3" in dead["broken"].headers["cognition-detail"]
    assert "out of order" in dead["broken"].headers["cognition-detail"]
    assert dead["large"].headers["cognition-reason"] == "SessionTooLarge"
    assert [output["session_id"] for output in queues.take_json(queues.output, 1)] == ["late"]
    assert graph.read_report("broken") is not None
    assert scrape_metric(service, "retries_total", reason="DetectorFailed") == 2
    events = [
        (message["session_id"], message["event"])
        for message in queues.take_json(queues.feedback, 6)
    ]
    assert [event for name, event in events if name == "broken"] == ["start", "error"]
    assert [event for name, event in events if name == "late"] == ["start", "complete"]


def test_a_long_retry_delay_does_not_block_a_short_one(start_worker, queues, load_sessions):
    queues.send("patient", headers={"cognition-run": "0" * 36, "cognition-failures": 7})
    queues.send("hasty")
    service = start_worker("--max-inflight-messages", "1")
    wait_until(lambda: service.log().count("is not in the graph") >= 2)
    load_sessions("hasty")
    assert queues.take_json(queues.output, 1)[0]["session_id"] == "hasty"
    assert queues.count_messages(f"{queues.input}.retry.256s") == 1


def test_an_unresponsive_graph_uses_no_attempt(start_worker, queues, load_sessions, neo4j_server):
    load_sessions("s1", "s2", "s3")
    service = start_worker(
        "--max-inflight-messages", "1", backoff_limit=0, timeout_seconds=1, graph_check_seconds=3
    ).start()
    neo4j_server.freeze()
    queues.send("s1", "s2", "s3")
    wait_until(lambda: scrape_metric(service, "retries_total", reason="GraphUnavailable"))
    wait_until(lambda: queues.count_messages(queues.input) == 3)
    assert (queues.count_consumers(), queues.count_messages(queues.dead)) == (0, 0)
    neo4j_server.thaw()
    wait_until(lambda: queues.count_messages(queues.input) == 0)


def test_max_sessions_exits_after_the_last_and_takes_no_more(start_worker, queues, load_sessions):
    load_sessions(*"abcdefgh")
    queues.send(b"no session", *"abc")
    service = start_worker("--max-sessions", "5", "--max-inflight-messages", "4")
    wait_until(lambda: queues.count_messages(queues.output) == 3)
    assert service.running
    queues.send(*"defgh")
    assert service.wait(60) == 0
    assert sorted(message["session_id"] for message in queues.take_json(queues.output)) == [
        *"abcde"
    ]
    assert [message.redelivered for message in queues.take(queues.input)] == [False] * 3


@pytest.mark.parametrize("finishes", [True, False])
def test_sigterm_drains_and_requeues_unfinished_messages(
    start_worker, queues, load_sessions, tmp_path, finishes
):
    load_sessions("slow", "next")
    queues.send("slow", "next")
    service = start_worker("--max-inflight-messages", "1", drain_seconds=60 if finishes else 1)
    wait_until((tmp_path / "begun").exists)
    service.send_signal(signal.SIGTERM)
    wait_until(lambda: queues.count_consumers() == 0)
    if finishes:
        (tmp_path / "go").touch()
    assert service.wait(60) == 0
    assert queues.count_messages(queues.output) == int(finishes)
    remaining = [message["session_id"] for message in queues.take_json(queues.input)]
    assert remaining == (["next"] if finishes else ["slow", "next"])


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("RABBITMQ_URL", "", "no broker is configured"),
        ("RABBITMQ_URL", "amqp://sandbox:hunter2@127.0.0.1:{port}/", "rejected the credentials"),
        ("NEO4J_AUTH", "nobody/hunter2", "rejected the credentials"),
    ],
)
def test_bad_credentials_give_one_line(
    run_process, queues, neo4j_server, rabbitmq_server, variable, value, cause
):
    env = neo4j_server.env | queues.env | {variable: value.format(port=rabbitmq_server.port)}
    process = run_process(WORKER, env)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1
    assert cause in line
    assert "hunter2" not in line


def test_the_worker_imports_no_kubernetes_library(run_process, queues, neo4j_server):
    env = neo4j_server.env | queues.env | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = run_process([*WORKER, "--max-sessions", "0"], env)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "aio_pika" in imported
    assert not imported & {"kubernetes", "kopf"}


def test_a_session_that_crashes_its_process_uses_up_its_attempts(
    launch_service, tmp_path, neo4j_server, queues, make_faulty_session, plugin_directory
):
    crashing, healthy = make_faulty_session("segfaults"), make_faulty_session()
    env = {"PYTHONPATH": str(plugin_directory), "MOODS": str(plugin_directory)}
    env["COGNITION_PROTOCOLS_BACKOFF_LIMIT"] = "1"
    service = launch_service(make_worker_service(tmp_path, neo4j_server, queues, env=env)).start()
    queues.send(crashing.id)
    queues.send(healthy.id)
    assert [message["session_id"] for message in queues.take_json(queues.output, 1)] == [healthy.id]
    assert len(queues.take(queues.dead, 1)) == 1
    assert crashing.get_parent_pids() == [service.pid] * 2
