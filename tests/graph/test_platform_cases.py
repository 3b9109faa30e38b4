"""Sessions from the platform's harness normaliser, with the values that really occurred."""

import json

import pytest

from cognition_protocols.analysis.labels import compute_labels
from cognition_protocols.results.filters import Selection
from cognition_protocols.session import to_context
from cognition_protocols.storage.neo4j.result_queries import iter_results
from tests.support.protocols import make_pipeline

CASES = [
    "claude-cache-tokens.graph.json",
    "codex-exec-cmd.json",
    "codex-namespaced-shell.json",
    "failed-skill-call.graph.json",
    "full-command.json",
    "harness-tool-label.graph.json",
    "mcp-tool-label.graph.json",
    "model-name-suffix.graph.json",
    "newest-turn-prompt.graph.json",
    "piped-forged-replies.json",
    "read-skill.json",
    "wrapper-drives-concord.json",
]


@pytest.fixture
def case_directory(recorded_data):
    return recorded_data.parent / "cases" / "platform"


def write_case(graph, path):
    """Write a graph dump or a session file to an empty graph, and return the session id."""
    graph.clear()
    document = json.loads(path.read_bytes())
    if "nodes" not in document:
        graph.load(document)
        return document["session_id"]
    graph.query(
        """
        UNWIND $nodes AS row CREATE (node:$(row.labels)) SET node = row.properties
        WITH collect(node) AS nodes
        UNWIND $edges AS edge
        WITH edge, head([n IN nodes WHERE n.id = edge.a]) AS a,
          head([n IN nodes WHERE n.id = edge.b]) AS b
        CREATE (a)-[:$(edge.type)]->(b)
        """,
        **document,
    )
    return next(node["key"] for node in document["nodes"] if "Session" in node["labels"])


@pytest.mark.parametrize("name", CASES)
async def test_a_case_gets_its_expected_values(graph, store, case_directory, name):
    expected = json.loads((case_directory / "expected.json").read_bytes())[name]
    session_id = write_case(graph, case_directory / name)

    result = await make_pipeline().run(store, session_id)

    assert result.protocols_activated == expected["protocolsActivated"]
    assert result.protocols_enabled == expected.get("protocolsEnabled", [])
    assert result.agents[0] in ("courier", "oven", "planner")
    stored, metrics = graph.read_metrics(session_id), expected.get("metrics", {})
    assert {metric: stored.get(metric) for metric in metrics} == metrics


async def test_labels_are_removed_except_for_plugins(graph, store, case_directory):
    session_id = write_case(graph, case_directory / "model-name-suffix.graph.json")

    session = (await store.read(session_id)).session

    assert compute_labels(session).labels["model"] == "claude-sonnet-4-5"
    span = to_context(session)["llm_spans"][0]
    assert span["modelName"].startswith("claude-sonnet-4-5 [harness:llm:")
    assert span["agentName"] == "planner (claude-code)"


async def test_a_report_of_the_platforms_worker_is_read_without_labels(
    graph, store, case_directory
):
    session_id = write_case(graph, case_directory / "claude-cache-tokens.graph.json")
    analyzed = await make_pipeline().run(store, session_id)
    graph.query("MATCH (n:CognitionDetection|CognitionEvaluation) DETACH DELETE n")
    graph.query(
        "MATCH (n:CognitionProtocolExecutionReport) "
        "SET n.agentsEnabled = [], n.agentsActivated = [$name]",
        name="planner (claude-code)",
    )

    (result,) = [report async for report in iter_results(store, Selection(agents=["planner"]))]

    assert result.agents == analyzed.agents
    assert result.protocols[0].agents_activated == ["planner"]
    assert result.counts.input_tokens == analyzed.counts.input_tokens
