"""End-to-end scenarios on the installed chart. The same tests run on the sandbox and on kind."""

import json
from uuid import uuid4

import httpx
import pytest
import yaml

from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.sandbox.examples.otlp import build_export_request
from tests.release.installation import TOKEN
from tests.support.command import ROOT
from tests.support.kube import get_condition_state
from tests.support.otlp import export_http, generate_spans
from tests.support.waiting import scale_timeout, wait_until

pytestmark = [pytest.mark.server, pytest.mark.slow, pytest.mark.usefixtures("logs_on_failure")]


def test_an_applied_analysis_ends_with_reports_in_the_graph(installation):
    session_id = installation.load_example()
    installation.create_analysis(session_id)

    status = installation.wait_until_ready(f"pa/{session_id}")
    assert status["protocolsActivated"] == ["accord", "concord"]
    assert installation.graph.read_metrics(session_id)["AccordConverged"] == 1


def test_a_message_is_answered_on_the_output_and_feedback_queues(installation):
    queues, session_id = installation.queues, installation.load_example()
    queues.take(queues.feedback)
    queues.send(session_id)

    assert [message["session_id"] for message in queues.take_json(queues.output, 1)] == [session_id]
    assert [message["event"] for message in queues.take_json(queues.feedback, 2)] == [
        "start",
        "complete",
    ]
    assert installation.graph.read_report(session_id)


def test_authenticated_spans_produce_a_report(installation):
    intake = installation.pods.intake
    session_id, spans = generate_spans()
    request = build_export_request(spans)

    assert export_http(intake, request).status == 401
    # Like any OTLP sender, retry the 503 that is returned while a new Neo4j compiles its queries.
    wait_until(lambda: export_http(intake, request, Authorization=f"Bearer {TOKEN}").status == 200)
    assert wait_until(lambda: installation.graph.read_report(session_id))


def test_serve_requires_the_token_from_its_secret(installation):
    serving = installation.pods.serving
    for token, status in ((TOKEN, 401), (f"{TOKEN}-to-read", 200)):
        headers = {"Authorization": f"Bearer {token}"}
        response = httpx.get(
            f"{serving.page_url}/api/v1/sessions", headers=headers, trust_env=False, timeout=120
        )
        assert response.status_code == status


def test_an_a2a_message_has_the_operator_analyse_its_session(installation):
    session_id = installation.load_example()
    message = {"messageId": session_id, "role": "ROLE_USER", "parts": [{"text": session_id}]}
    response = httpx.post(
        f"{installation.pods.serving.page_url}/a2a",
        json={"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}},
        headers={"Authorization": f"Bearer {TOKEN}-to-read", "A2A-Version": "1.0"},
        trust_env=False,
        timeout=scale_timeout(120),
    )

    task = response.json()["result"]["task"]
    assert task["status"]["state"] == "TASK_STATE_COMPLETED"
    assert installation.get("pa", task["id"])["spec"]["sessionId"] == session_id


def test_messages_that_cannot_succeed_go_to_the_dead_queue(installation):
    queues = installation.queues
    queues.send(b"not json", "never-recorded")

    bodies = {message.body for message in queues.take(queues.dead, 2)}
    assert len(bodies) == 2
    assert b"not json" in bodies
    assert wait_until(lambda: "SessionNotFound" in installation.kubectl("get", "events"))


def test_a_finished_analysis_is_deleted_after_its_ttl_and_its_reports_stay(installation):
    session_id = installation.load_example("never-used")
    installation.create_analysis(session_id, ttlSecondsAfterFinished=0)

    wait_until(lambda: not installation.kubectl("get", "pa", session_id, "--ignore-not-found"))
    assert installation.graph.read_report(session_id)


def test_a_declared_protocol_is_accepted(installation):
    installation.kubectl("apply", "-f", ROOT / "examples" / "protocol.yaml")
    assert installation.wait_until_ready("cognitionprotocol/handoff")["observedGeneration"] == 1


def test_a_changed_protocol_is_applied_to_stored_sessions(installation):
    session_id = installation.load_example()
    installation.create_analysis(session_id)
    installation.wait_until_ready(f"pa/{session_id}")
    protocol = yaml.safe_load((ROOT / "examples" / "rules" / "coding.yaml").read_text())

    for max_count, expected in ((1000, 1), (0, 0)):
        rule = {"name": "FewSkills", "when": {"skills": ["*"]}, "maxCount": max_count}
        protocol["spec"] = {"rules": [rule], "reanalyzeWindow": "9999d"}
        installation.kubectl("apply", "-f", "-", input=json.dumps(protocol))
        timeout = f"--timeout={scale_timeout(120)}s"
        installation.kubectl(
            "wait", "cognitionprotocol/coding", "--for=condition=Reanalyzed", timeout
        )
        metrics = installation.graph.read_metrics(session_id)
        assert (metrics["FewSkills"], metrics["AccordConverged"]) == (expected, 1)
    installation.kubectl("delete", "cognitionprotocol/coding")


def test_a_monitor_fails_on_a_stored_result_and_posts_an_event(installation):
    session_id = f"monitored-{uuid4().hex[:8]}"
    labels = {"run": session_id}
    installation.graph.load(
        generate_session(session_id, EXAMPLES["no-agreement"]) | {"labels": labels}
    )
    installation.create_analysis(session_id)
    installation.wait_until_ready(f"pa/{session_id}")
    monitor = yaml.safe_load((ROOT / "examples" / "monitor.yaml").read_text())
    monitor["spec"] |= {"minSessions": 1, "selector": {"matchLabels": labels}}
    installation.kubectl("apply", "-f", "-", input=json.dumps(monitor))

    status = installation.wait_until_ready("pm/agreements")
    assert get_condition_state({"status": status}, "Passed") == ("False", "ObjectiveNotMet")
    assert status["objectives"][0]["offendingSessions"] == [session_id]
    assert wait_until(lambda: "ObjectiveNotMet" in installation.kubectl("get", "events"))
    installation.kubectl("delete", "pm/agreements")


def test_an_upgrade_adds_a_shard_and_chooses_metrics_and_loses_no_work(installation):
    queues, late_session_id = installation.queues, f"late-{uuid4().hex[:8]}"
    sessions = {installation.load_example("no-protocol") for _ in range(12)}
    installation.create_analysis(late_session_id, backoffLimit=scale_timeout(8))
    wait_until(
        lambda: installation.get("pa", late_session_id).get("status", {}).get("nextRetryTime")
    )
    queues.send(*sessions)
    installation.upgrade(shards=2, metricConfigs={"accord": ["AccordConverged"]})

    installation.graph.load(generate_session(late_session_id, EXAMPLES["no-protocol"]))
    assert installation.wait_until_ready(f"pa/{late_session_id}")["attempts"] > 1
    answered = set()

    def has_all_replies():
        answered.update(message["session_id"] for message in queues.take_json(queues.output))
        return answered >= sessions

    wait_until(has_all_replies)

    def get_lease_holders():
        leases = installation.get("leases")["items"]
        return {lease["spec"].get("holderIdentity") for lease in leases} - {None}

    wait_until(lambda: len(get_lease_holders()) == 2)
    # A pod of the old release may still be ending, so only a new request shows the new config.
    session_id = installation.load_example()

    def compute_accord_metrics():
        installation.create_analysis(session_id, requestId=uuid4().hex)
        installation.wait_until_ready(f"pa/{session_id}")
        return [name for name in installation.graph.read_metrics(session_id) if "Accord" in name]

    wait_until(lambda: compute_accord_metrics() == ["AccordConverged"])
