"""The command ``skills``, and a harness that is not built in, from files to the graph."""

import csv
import json

import pytest

import cognition_protocols
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.kube.status import build_result_fields
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.queries import Graph
from cognition_protocols.results.outcomes import format_outcomes
from cognition_protocols.storage.neo4j import schema
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.detection.builders import (
    LISTING,
    SKILL,
    build_call_context,
    build_llm_call,
    build_system_message,
    build_tool_call,
    build_user_message,
)
from tests.support.command import run_cli
from tools.harnesses.catalog import RECORDINGS

HARNESS = "skillTools: [{name: playbook, argument: title, refusals: No such}]"
LISTING_CALL = build_llm_call(
    [build_system_message(f"{LISTING}- **pdf**: Fills in forms."), build_user_message("Hi")]
)
SESSIONS = [
    build_call_context(LISTING_CALL, build_tool_call("playbook", {"title": SKILL}))
    | {"session_id": "listed"},
    build_call_context(build_tool_call("playbook", {"title": SKILL}, "No such one", "db"))
    | {"session_id": "refused"},
]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "sessions.json").write_text(json.dumps(SESSIONS))
    (tmp_path / "harness.yaml").write_text(HARNESS)
    return tmp_path / "sessions.json", tmp_path / "harness.yaml"


def test_a_history_directory_needs_no_other_argument():
    result = run_cli("skills", RECORDINGS / "claude-code/subagent/history")
    assert (result.returncode, result.stderr) == (0, "")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert rows[1][:4] + rows[1][5:] == ["release-notes", "1", "0", "0", "never"]
    assert rows[-3][:4] + rows[-3][5:6] == [SKILL, "1", "1", "0", "2026-01-01"]


def test_an_unknown_tool_is_named_until_it_is_declared(files, tmp_path):
    sessions, harness = files
    table = run_cli("analyze", sessions).stdout
    assert "'playbook'" in table
    assert table.count("CONCORD may have been used") == 2
    assert "not used" not in table
    assert "never used" not in table

    listed, refused = json.loads(
        run_cli("analyze", sessions, "--harness", harness, "--format=json").stdout
    )["sessions"]
    assert (listed["protocolsActivated"], refused["protocolsActivated"]) == (["concord"], [])
    assert [(s["name"], s["listed"], s["used"]) for s in listed["skills"]] == [
        (SKILL, True, True),
        ("pdf", True, False),
    ]

    result = run_cli(
        "skills", sessions, "--harness", harness, "--agent=db", "-o", tmp_path / "out.csv"
    )
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["sessionsListed"], row["sessionsFailed"], row["agentsFailed"]) == ("", "1", "db")
    assert "listed skills cannot be seen" in result.stderr


def test_doctor_checks_the_harness_file(files):
    env = {"COGNITION_PROTOCOLS_HARNESS_FILE": str(files[1])}
    assert "declares playbook" in run_cli("doctor", env=env).stdout
    files[1].write_text("skillTools: [{name: playbook}]")
    result = run_cli("doctor", env=env)
    assert result.returncode == 2
    assert "skillTools[0].argument" in result.stdout


async def test_the_graph_and_files_give_the_same_skills(graph, files, monkeypatch):
    async def analyse():
        async with GraphStore(graph.settings) as store:
            with Pipeline.from_environment().isolated(1, min_workers=1) as pipeline:
                return [await pipeline.run(store, session["session_id"]) for session in SESSIONS]

    graph.clear()
    graph.load(*SESSIONS)
    for result in [*await analyse(), *Graph(graph.settings).read()]:
        status = build_result_fields(result)
        assert format_outcomes(result, Catalog.load()) == [
            "CONCORD may have been used; the recording does not tell"
        ]
        assert status["protocols"][0]["agents_uncertain"]
        assert any("'playbook'" in warning for warning in status["warnings"])

    expected = cognition_protocols.analyze(files[0], harness_files=files[1]).skills()
    monkeypatch.setenv("COGNITION_PROTOCOLS_HARNESS_FILE", str(files[1]))
    await analyse()
    stored = json.loads(run_cli("skills", "--format=json", env=graph.env).stdout)
    assert stored == expected.model_dump(mode="json")
    assert [(s["name"], s["sessionsUsed"]) for s in stored["skills"]] == [("pdf", 0), (SKILL, 1)]

    # As version 0.1.0 stored it.
    legacy_result = {"sessionId": "listed", "agents": ["lead"], "protocols": []}
    graph.query(
        "MATCH (own:CognitionDetection {id: $id}) SET own.result = $result",
        id=schema.make_detection_id("listed"),
        result=json.dumps(legacy_result),
    )
    results = Graph(graph.settings).read()
    (skill,) = results.skills().skills
    assert results[0].skills is None
    assert (skill.sessions_listed, skill.sessions_use_unknown) == (None, 1)
    assert "backfill --all" in results.skills().warnings[0]
