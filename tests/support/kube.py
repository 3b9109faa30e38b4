"""A Kubernetes API test client, independent of the product's client."""

import json
import ssl
from contextlib import closing
from datetime import UTC, datetime
from http.client import HTTPSConnection
from uuid import uuid4

from cognition_protocols.kube.kinds import ANALYSES, EVENTS
from cognition_protocols.sandbox.loopback import HOST
from tests.support.waiting import wait_until


class ApiRequestError(Exception):
    pass


def get_condition(resource, type):
    matches = [entry for entry in resource["status"].get("conditions", []) if entry["type"] == type]
    return matches[0] if matches else None


def get_condition_state(resource, type):
    """Return the status and reason of the condition `type`, or None."""
    entry = get_condition(resource, type)
    return entry and (entry["status"], entry["reason"])


def get_status_metrics(analysis):
    protocols = analysis["status"]["protocols"]
    return {metric["name"]: metric["value"] for p in protocols for metric in p.get("metrics", [])}


def assert_status_consistent(analysis):
    """Assert that the status of `analysis` is self-consistent and follows API conventions."""
    status, spec = analysis["status"], analysis["spec"]
    phase, conditions = status["phase"], status.get("conditions", [])
    if status["observedGeneration"] == 0:
        assert (phase, conditions) == ("Pending", [])
        return
    statuses = {entry["type"]: entry["status"] for entry in conditions}
    assert len(statuses) == len(conditions)
    assert {entry["observedGeneration"] for entry in conditions} == {status["observedGeneration"]}
    assert all(entry["message"] and entry["reason"][0].isupper() for entry in conditions)
    assert (statuses["Ready"] == "True") == (phase == "Succeeded")
    assert statuses.get("Stalled") == ("True" if phase == "Failed" else None)
    unfinished = phase in ("Pending", "Running", "Retrying")
    assert statuses.get("Reconciling") == ("True" if unfinished else None)
    assert ("completionTime" in status) == (phase in ("Succeeded", "Failed"))
    assert ("nextRetryTime" in status) == (phase == "Retrying")
    if phase == "Succeeded":
        assert statuses["Detected"] == statuses["Evaluated"] == "True"
    if phase in ("Retrying", "Failed", "Suspended"):
        assert statuses["Ready"] == "False"
    if status["observedGeneration"] == analysis["metadata"]["generation"]:
        assert ("Passed" in statuses) == bool(spec.get("thresholds") or spec.get("require"))
        assert 0 <= status["attempts"] <= spec["backoffLimit"] + 1
    assert len(json.dumps(status)) < 32 * 1024


def send_request(cluster, method, path, body=None):
    """Call the API server as the admin. Unlike kubectl, this is cheap enough for polling."""
    media_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {cluster.token}", "Content-Type": media_type}
    tls = ssl.create_default_context(cafile=cluster.certificate)
    with closing(HTTPSConnection(HOST, cluster.port, context=tls)) as connection:
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        response_body = json.load(response)
    if response.status >= 400:
        raise ApiRequestError(response_body["message"])
    return response_body


def create_namespace(cluster):
    name = f"test-{uuid4().hex[:8]}"
    send_request(cluster, "POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    return name


def list_analyses(cluster, namespace):
    return send_request(cluster, "GET", ANALYSES.build_path(namespace))["items"]


def write_final_status(cluster, resource, stalled=None):
    """Write a final status: Failed with the reason `stalled` if it is set, else Succeeded."""
    metadata, now = resource["metadata"], datetime.now(UTC).strftime("%FT%TZ")
    observed = {"observedGeneration": metadata["generation"]}
    status = {"phase": "Failed" if stalled else "Succeeded", "completionTime": now, **observed}
    if stalled:
        details = {"reason": stalled, "message": "as the test says", "lastTransitionTime": now}
        status["conditions"] = [{"type": "Stalled", "status": "True", **details, **observed}]
    path = ANALYSES.build_path(metadata["namespace"], metadata["name"])
    send_request(cluster, "PATCH", f"{path}/status", {"status": status})


class Namespace:
    """A new namespace. Every analysis that is read from it is checked for consistency."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.name = create_namespace(cluster)

    def request(self, method, path, body=None):
        return send_request(self.cluster, method, path, body)

    def create(self, session_id, labels=None, **spec):
        """Create an analysis and return its name."""
        body = {
            "apiVersion": ANALYSES.api_version,
            "kind": ANALYSES.name,
            "metadata": {"name": f"pa-{uuid4().hex[:8]}", "labels": labels},
            "spec": {"sessionId": session_id, **spec},
        }
        return self.request("POST", ANALYSES.build_path(self.name), body)["metadata"]["name"]

    def edit(self, name, **spec):
        return self.request("PATCH", ANALYSES.build_path(self.name, name), {"spec": spec})

    def delete(self, name=None):
        self.request("DELETE", ANALYSES.build_path(self.name, name))

    def get(self, name):
        analysis = self.request("GET", ANALYSES.build_path(self.name, name))
        assert_status_consistent(analysis)
        return analysis

    def all(self):
        items = self.request("GET", ANALYSES.build_path(self.name))["items"]
        for analysis in items:
            assert_status_consistent(analysis)
        return {analysis["metadata"]["name"]: analysis for analysis in items}

    def wait(self, name, phase):
        """Wait until the current generation of analysis `name` is in `phase`, and return it."""

        def get_if_in_phase():
            analysis = self.get(name)
            status = analysis["status"]
            if status["observedGeneration"] != analysis["metadata"]["generation"]:
                return None
            assert status["phase"] == phase or "completionTime" not in status, status
            return analysis if status["phase"] == phase else None

        return wait_until(get_if_in_phase, 60)

    def events(self, name, count):
        """Wait for `count` Events of analysis `name`, and return their types and reasons."""
        path = f"{EVENTS.build_path(self.name)}?fieldSelector=involvedObject.name={name}"
        wait_until(lambda: len(self.request("GET", path)["items"]) >= count)
        return [(event["type"], event["reason"]) for event in self.request("GET", path)["items"]]
