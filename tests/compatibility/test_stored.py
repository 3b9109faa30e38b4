"""Data that a release stored in Neo4j and Kubernetes loads intact, and its verdicts are reused.

`tools/record_stored.py` wrote the files in `stored`: 0.1.0 is format 1, and 0.2.0 is format 2.
"""

import json
from collections import Counter
from compression import zstd
from contextlib import closing

import pytest

from cognition_protocols.intake.chunks import pack_chunk, unpack_chunk
from cognition_protocols.kube.kinds import ANALYSES, PROTOCOLS
from cognition_protocols.queries.overview import LiveOverview
from cognition_protocols.queries.stores import Graph as GraphRepository
from cognition_protocols.sandbox.judge import ScriptedJudge
from tests.serve.test_overview import get_outcomes, wait_for_totals
from tests.support.command import run_cli
from tests.support.graph import Graph
from tests.support.http_server import run_server
from tests.support.kube import Namespace, get_condition_state, get_status_metrics
from tests.support.services import make_intake_service, make_operator_service
from tests.support.stored_graphs import VERSIONS, migrate_graph, read_stored, restore_graph
from tests.support.waiting import wait_until

pytestmark = pytest.mark.clears_query_plans

VERSIONS_WITH_INTAKE = VERSIONS[1:]
MAX_TTL_SECONDS = 2**31 - 1


@pytest.fixture(scope="module")
def migrated_graphs(neo4j_server):
    """Each version is migrated once, since Neo4j plans all statements anew for a new schema."""
    with closing(Graph(neo4j_server.env)) as graph:
        return {version: migrate_graph(graph, read_stored(version)) for version in VERSIONS}


@pytest.fixture
def stored(version, graph, migrated_graphs):
    """The recording of `version`. The graph holds its migrated nodes and edges, and no others."""
    graph.clear()
    restore_graph(graph, *migrated_graphs[version])
    yield read_stored(version)
    graph.clear()


def drop_added_keys(old, new):
    """Return `new` without the keys that `old` lacks."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: drop_added_keys(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(drop_added_keys, old, new, strict=True))
    return new


def correct_unpriced_cost(value):
    """The tokens of a judge with no price have an unknown cost, for which 0.1.0 gave 0."""
    is_unpriced = value.get("costUsd") == 0 and value.get("promptTokens")
    return value | {"costUsd": None} if is_unpriced else value


def upgrade_summary(value):
    """The summaries of 0.1.0 are read in the current wording."""
    for old, new in (
        ("CONCORD committed", "CONCORD reached agreement"),
        ("CONCORD settled", "CONCORD found no agreement and settled"),
        ("satisfied, 0", "satisfied, at 0"),
        *((f"{share}% of tokens", f"it took {share}% of the tokens") for share in (19, 54, 85)),
    ):
        if old in value.get("summary", ""):
            value["summary"] = value["summary"].replace(old, new)
    return value


def index_by_session(report):
    return {result["sessionId"]: result for result in report["sessions"]}


def get_report(graph, *arguments):
    process = run_cli("report", "--format=json", *arguments, env=graph.env)
    assert process.returncode == 0, process.stderr
    return index_by_session(json.loads(process.stdout))


def get_scores(result):
    return {
        metric["name"]: metric["value"]
        for protocol in result["protocols"]
        for metric in protocol["metrics"]
        if metric["status"] == "scored"
    }


@pytest.mark.parametrize("version", VERSIONS)
def test_report_preserves_all_fields_of_the_release_report(stored, graph):
    report = json.loads(
        json.dumps(stored["report"]),
        object_hook=lambda value: upgrade_summary(correct_unpriced_cost(value)),
    )
    expected = index_by_session(report)
    actual = get_report(graph)
    assert actual.keys() == expected.keys()
    assert drop_added_keys(expected, actual) == expected
    for name in ("table", "html"):
        process = run_cli("report", "both-protocols", f"--format={name}", env=graph.env)
        assert (process.returncode, "ConcordRounds" in process.stdout) == (0, True), process.stderr


@pytest.mark.parametrize("version", VERSIONS_WITH_INTAKE)
def test_stored_labels_select_sessions(stored, graph):
    loaded = {"both-protocols", "never-used", "no-agreement"}
    assert get_report(graph, "--where=team=payments").keys() == loaded
    received = {"expired", "received", "resumed"}
    assert get_report(graph, "--where=service.version=1.2").keys() == received


@pytest.mark.parametrize("version", VERSIONS)
def test_reports_get_a_timeline_with_the_calls_behind_each_metric(stored, graph):
    with run_server(graph=graph) as client:
        for session_id, result in index_by_session(stored["report"]).items():
            path = f"/api/v1/sessions/{session_id}/timeline"
            if session_id == "expired":
                assert client.get(path).status_code == 410
                continue
            timeline = client.json(path)
            assert timeline["calls"]
            assert timeline["notes"] == [] or result.get("stale")
            assert {link["key"] for link in timeline["links"]} >= {
                f"{protocol['name']}/metric/{metric['name']}"
                for protocol in result["protocols"]
                for metric in protocol["metrics"]
                if metric.get("value")
            }


@pytest.mark.parametrize("version", VERSIONS)
async def test_the_reports_of_a_release_have_their_outcomes(graph, stored):
    async with GraphRepository(graph.settings) as repository, LiveOverview(repository) as overview:
        totals = await wait_for_totals(overview, lambda totals: not totals["reading"])
    agreed = graph.query("MATCH (r:MetricResult {name: 'ConcordCommitted'}) RETURN r.result AS is")
    outcome_counts = Counter(get_outcomes(totals).values())
    assert totals["total"] == len(graph.query("MATCH (r:CognitionProtocolReport) RETURN r.id"))
    assert outcome_counts["agreed"] == sum(item["is"] for item in agreed) > 0
    assert outcome_counts["best-effort"] == len(agreed) - outcome_counts["agreed"] > 0


@pytest.mark.parametrize("version", VERSIONS_WITH_INTAKE)
def test_no_field_of_a_stored_span_or_log_record_is_dropped(version):
    """Unknown keys of a chunk are ignored, so a renamed field would lose its data silently."""
    nodes = read_stored(version)["nodes"]
    chunks = [node["properties"]["data"] for node in nodes if "CognitionChunk" in node["labels"]]
    keys = set()
    for chunk in chunks:
        _, *expected = map(json.loads, zstd.decompress(chunk).splitlines())
        _, *actual = map(
            json.loads, zstd.decompress(pack_chunk(*unpack_chunk(chunk)).data).splitlines()
        )
        assert drop_added_keys(expected, actual) == expected
        keys.update(*expected)
    assert keys >= {"attributes", "events", "resource", "scope", "start", "time"}


def restore_resource(namespace, resource):
    """Create `resource` with its status, as generation 1, and return its path."""
    metadata = resource["metadata"]
    is_analysis = resource["kind"] == ANALYSES.name
    kind, namespace_name = (ANALYSES, namespace.name) if is_analysis else (PROTOCOLS, None)
    spec = resource["spec"]
    if "ttlSecondsAfterFinished" in spec:
        spec = spec | {"ttlSecondsAfterFinished": MAX_TTL_SECONDS}
    status = resource["status"] | {"observedGeneration": 1}
    status["conditions"] = [entry | {"observedGeneration": 1} for entry in status["conditions"]]
    metadata = {key: metadata.get(key) for key in ("name", "labels", "annotations")}
    body = resource | {"metadata": metadata, "spec": spec}
    namespace.request("POST", kind.build_path(namespace_name), body)
    path = kind.build_path(namespace_name, metadata["name"])
    restored = namespace.request("PATCH", f"{path}/status", {"status": status})
    assert drop_added_keys(spec, restored["spec"]) == spec
    assert restored["status"] == status
    return path


@pytest.fixture
def namespace(stored, cluster):
    """A namespace with the recorded resources."""
    namespace = Namespace(cluster)
    paths = [restore_resource(namespace, resource) for resource in stored["resources"]]
    yield namespace
    for path in paths:
        namespace.request("DELETE", path)


def drop_staleness(analysis):
    """Blank what the operator changes in a finished analysis when it finds a protocol stale."""
    return analysis | {
        "metadata": analysis["metadata"] | {"resourceVersion": None, "managedFields": None},
        "status": analysis["status"] | {"staleProtocols": None},
    }


@pytest.mark.parametrize("version", VERSIONS)
def test_operator_reuses_stored_verdicts(namespace, graph, cluster, tmp_path):
    before = namespace.all()
    with (
        ScriptedJudge() as judge,
        make_operator_service(cluster, tmp_path, graph.env | judge.env, namespace.name),
    ):
        for name, old in before.items():
            session_id = old["spec"]["sessionId"]
            assert drop_staleness(namespace.get(name)) == drop_staleness(old)
            namespace.edit(name, requestId="again")
            if session_id == "expired":
                new = namespace.wait(name, "Failed")
                assert get_condition_state(new, "Stalled") == ("True", "SessionExpired")
                assert get_status_metrics(old) == graph.read_metrics(session_id) != {}
                continue
            new = namespace.wait(name, "Succeeded")
            assert get_status_metrics(old).keys() <= get_status_metrics(new).keys()
            assert get_status_metrics(new) == graph.read_metrics(session_id)
            assert get_condition_state(new, "Passed") == get_condition_state(old, "Passed")
    assert {"Heard", "ConcordScoreFair"} <= get_status_metrics(before["both-protocols"]).keys()
    assert judge.requests == []


@pytest.mark.parametrize("version", VERSIONS_WITH_INTAKE)
def test_an_intake_builds_the_sessions_that_were_pending(
    stored, namespace, graph, cluster, tmp_path
):
    def is_idle():
        return not graph.query("MATCH (n:CognitionFeed) WHERE n.dueAt > 0 RETURN n.id") and all(
            analysis["status"]["phase"] == "Succeeded"
            and analysis["status"]["observedGeneration"] == analysis["metadata"]["generation"]
            for analysis in namespace.all().values()
        )

    # The recorded completion times are older than the default retention of finished analyses.
    intake_env = graph.env | {"COGNITION_PROTOCOLS_KEEP_SUCCEEDED_SECONDS": str(MAX_TTL_SECONDS)}
    before = get_report(graph)
    assert (before["resumed"]["stale"], "pending" in before) == (True, False)
    with (
        ScriptedJudge() as judge,
        make_operator_service(cluster, tmp_path, graph.env | judge.env, namespace.name),
        make_intake_service(cluster, tmp_path, intake_env, namespace.name, ["--keep-days=36500"]),
    ):
        wait_until(is_idle, 180)

    actual, expected = get_report(graph), index_by_session(stored["reportAfterBuild"])
    assert actual.keys() == expected.keys()
    for session_id, result in expected.items():
        assert actual[session_id]["protocolsActivated"] == result["protocolsActivated"]
        assert "Stale" not in actual[session_id]["warningCodes"]
    # Only a new analysis gives the result of a declared protocol its revision.
    assert actual["both-protocols"]["staleProtocols"]
    assert not any(actual[session_id].get("stale") for session_id in ("pending", "resumed"))
    for session_id in ("pending", "resumed", "received", "expired"):
        for key in ("counts", "labels", "agents"):
            old = expected[session_id][key]
            assert drop_added_keys(old, actual[session_id][key]) == old
        assert get_scores(actual[session_id]).items() >= get_scores(expected[session_id]).items()
