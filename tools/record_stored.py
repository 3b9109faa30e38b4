"""Record the graph and the resources that a release stores for made-up sessions.

Run it in a checkout of the release, with that release's Python:

    .venv/bin/cognition-protocols sandbox run --bare -- \\
        .venv/bin/python THIS_FILE OUTPUT_DIRECTORY/VERSION.json.gz

The output belongs in tests/compatibility/stored.
"""

import base64
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import neo4j

from cognition_protocols.sandbox.judge import ScriptedJudge
from cognition_protocols.sandbox.stack import IntakeProcess, Service

COMMAND = [sys.executable, "-m", "cognition_protocols"]
LOADED_SESSIONS = ["both-protocols", "never-used", "no-agreement"]
#: Between them, these have log records, span events and failed spans.
RECORDINGS = ["claude-code/used", "codex/used", "strands/failed-load", "adk/used"]
NODES = "MATCH (n) RETURN elementId(n) AS key, labels(n) AS labels, properties(n) AS properties"
EDGES = """
MATCH (a)-[e]->(b)
RETURN elementId(a) AS start, type(e) AS type, elementId(b) AS end, properties(e) AS properties
"""
DUE_FEEDS = "MATCH (feed:CognitionFeed) WHERE feed.dueAt IS NOT NULL RETURN feed.id"


def run_command(*command, stdin=None, env=None):
    return subprocess.check_output(command, input=stdin, text=True, env=os.environ | (env or {}))


def query_graph(cypher):
    auth = tuple(os.environ["NEO4J_AUTH"].split("/", 1))
    with neo4j.GraphDatabase.driver(
        os.environ["NEO4J_URI"], auth=auth, notifications_min_severity="OFF"
    ) as driver:
        return [row.data() for row in driver.execute_query(cypher).records]


def apply_resource(kind, name, **spec):
    body = {"apiVersion": "protocols.cognition.io/v1alpha1", "kind": kind, "spec": spec}
    manifest = json.dumps(body | {"metadata": {"name": name}})
    run_command("kubectl", "apply", "-f", "-", stdin=manifest)


def list_resources(kinds):
    return json.loads(run_command("kubectl", "get", kinds, "-o", "json"))["items"]


def get_report():
    return json.loads(run_command(*COMMAND, "report", "--format=json"))


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} is false after {timeout_seconds} s")
        time.sleep(1)


def is_idle():
    """Whether no session is due to be built, and every analysis has succeeded."""
    return not query_graph(DUE_FEEDS) and all(
        item.get("status", {}).get("phase") == "Succeeded"
        and item["status"]["observedGeneration"] == item["metadata"]["generation"]
        for item in list_resources("protocolanalyses")
    )


@contextmanager
def run_service(create_service):
    with tempfile.TemporaryDirectory() as directory, create_service(Path(directory)) as service:
        yield service


def run_intake(*flags):
    return run_service(lambda directory: IntakeProcess(directory, os.environ, ["intake", *flags]))


def send_example(intake, name, session_id):
    script = ("examples/send.py", f"examples/sessions/{name}.json", session_id)
    variables = {
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=example,service.version=1.2",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "120",
    }
    run_command(sys.executable, *script, env=intake.env | variables)
    # The SDK only logs a failed export.
    if not query_graph(DUE_FEEDS) and not query_graph(f"MATCH (n {{id: '{session_id}'}}) RETURN n"):
        raise RuntimeError(f"the intake did not store session {session_id!r}")


def send_recordings(intake):
    for index, name in enumerate(RECORDINGS):
        path = Path("tests/harnesses/recordings", name, "otel.jsonl")
        # Each harness's recordings number their traces from the same start.
        text = path.read_text("utf-8").replace('"traceId":"a0', f'"traceId":"b{index}')
        for line in text.splitlines():
            signal = "logs" if "resourceLogs" in json.loads(line) else "traces"
            url, headers = f"{intake.endpoint}/v1/{signal}", {"Content-Type": "application/json"}
            build_opener(ProxyHandler({})).open(Request(url, line.encode(), headers)).close()


def store_expired_session():
    with run_intake("--quiet-seconds=0.5") as intake:
        send_example(intake, "no-agreement", "expired")
        wait_until(is_idle)
    with run_intake("--quiet-seconds=0", "--keep-days=0.00001"):
        wait_until(lambda: query_graph("MATCH (n:CognitionLoad {expired: true}) RETURN n.id"))
        wait_until(lambda: not query_graph("MATCH (n:LLMCall) RETURN n.id"))


def store_loaded_sessions():
    paths = [f"examples/sessions/{name}.json" for name in LOADED_SESSIONS]
    run_command(*COMMAND, "load", "--label=team=payments", *paths)
    # The scores of a loaded trace wait in the graph to be exported.
    run_command(*COMMAND, "load", "tests/harnesses/recordings/openai-agents/used/otel.jsonl")
    thresholds = [{"metric": "ConcordRounds", "max": 2}]
    for name in LOADED_SESSIONS:
        apply_resource("ProtocolAnalysis", name, sessionId=name, thresholds=thresholds)
    run_command(*COMMAND, "backfill")
    wait_until(is_idle)


def store_queue_analysis():
    analysis_count = len(list_resources("protocolanalyses"))
    with run_service(lambda directory: Service(["bridge"], directory, os.environ)):
        run_command(sys.executable, "examples/publish.py", "no-agreement")
        wait_until(lambda: len(list_resources("protocolanalyses")) > analysis_count)
        wait_until(is_idle)


def encode_property(value):
    if isinstance(value, bytes | bytearray):
        return {"$bytes": base64.b64encode(value).decode()}
    return {"$datetime": value.iso_format()}


def record_release():
    rubrics = [{"name": "Heard", "question": "Was every agent heard?"}]
    apply_resource("CognitionProtocol", "hearing", skillPrefixes=["concord-"], rubrics=rubrics)
    run_command("kubectl", "wait", "--for=condition=Ready", "--all", "cognitionprotocols")
    store_expired_session()
    store_loaded_sessions()
    store_queue_analysis()
    with run_intake("--quiet-seconds=0.5") as intake:
        send_example(intake, "both-protocols", "received")
        send_example(intake, "never-used", "resumed")
        wait_until(is_idle)
    with run_intake("--quiet-seconds=600") as intake:
        send_example(intake, "no-agreement", "pending")
        send_example(intake, "no-protocol", "resumed")
        send_recordings(intake)
    stored = {
        "nodes": query_graph(NODES),
        "edges": query_graph(EDGES),
        "resources": list_resources("cognitionprotocols,protocolanalyses"),
        "report": get_report(),
    }
    # The expected results of the pending sessions are those that the release itself gives.
    query_graph("MATCH (feed:CognitionFeed) WHERE feed.dueAt IS NOT NULL SET feed.dueAt = 1")
    with run_intake("--quiet-seconds=0.5"):
        wait_until(is_idle)
    return stored | {"reportAfterBuild": get_report()}


def main():
    with (
        ScriptedJudge() as judge,
        run_service(lambda directory: Service(["operator"], directory, os.environ | judge.env)),
    ):
        text = json.dumps(record_release(), default=encode_property)
    Path(sys.argv[1]).write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
