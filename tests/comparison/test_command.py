import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

import cognition_protocols
from cognition_protocols.base.errors import InputError
from cognition_protocols.queries import Selection
from cognition_protocols.sandbox.examples import Scenario, generate_session
from cognition_protocols.storage.neo4j import result_queries
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.support.command import run_cli
from tests.support.protocols import make_pipeline

pytestmark = pytest.mark.slow


def generate_sessions(version, repairs):
    """Yield 7 successful CONCORD sessions, 1 unfinished one and 1 that does not use CONCORD."""
    endings = ["SUCCESS"] * 7 + ["unfinished", None]
    for task, ending in enumerate(endings):
        scenario = Scenario(concord_ending=ending, repairs=repairs, model_calls=4, history_length=1)
        yield generate_session(f"task-{task}", scenario) | {
            "labels": {"v": version, "task": str(task)}
        }


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """Two directories that hold the same session ids."""
    paths = [tmp_path_factory.mktemp(name) for name in ("old", "new")]
    for path, repairs in zip(paths, (0, 2), strict=True):
        (path / "runs.json").write_text(json.dumps(list(generate_sessions(path.name, repairs))))
    return paths


def test_two_directories_are_compared_and_a_regression_fails(directories, tmp_path):
    options = (
        "--by path --pair-by sessionId --measure ConcordRounds,ConcordCommitted --fail-on worse"
    )
    result = run_cli("compare", *directories, *options.split(), "-o", tmp_path / "out.md")
    assert result.returncode == 1
    assert result.stderr == f"failed: concord/ConcordRounds is worse in {directories[1]}\n"
    assert "| concord/ConcordRounds | 1 | 3 | +2 |" in (tmp_path / "out.md").read_text()


def test_min_effect_reaches_the_report(directories):
    result = run_cli(
        "compare", *directories, "--by", "path", "--min-effect", "0.7%", "--format", "json"
    )
    assert json.loads(result.stdout)["minEffect"] == 0.007
    assert cognition_protocols.compare(directories, by="path", min_effect=0.2).min_effect == 0.2


def test_a_gate_that_passes_on_unknowns_says_so(directories):
    options = ["--by", "path", "--baseline", f"{directories[1]}/", "--fail-on", "worse"]
    result = run_cli("compare", *directories, *options)
    assert (result.returncode, "--fail-on unknown fails on those" in result.stderr) == (0, True)


@pytest.mark.parametrize(
    ("options", "exit_code", "expected_text"),
    [
        ("--measure ConcordScoreFair", 1, "failed: no measure of"),
        ("--measure ConcordScoreFair,ConcordCommitted", 1, "failed: concord/ConcordScoreFair of"),
        ("--measure ConcordScoreFair --allow-unknown", 0, "passed with 1 of 1 verdicts unknown"),
        ("--allow-unknown --fail-on unknown", 2, "mutually exclusive"),
    ],
)
def test_a_gate_fails_on_a_measure_without_values(directories, options, exit_code, expected_text):
    result = run_cli(
        "compare", *directories, "--by", "path", "--fail-on", "worse", *options.split()
    )
    assert (result.returncode, expected_text in result.stderr) == (exit_code, True)


def test_paths_must_not_overlap(directories):
    with pytest.raises(InputError, match="is also read as part of"):
        cognition_protocols.compare([directories[0], directories[0] / "runs.json"], by="path")


def test_runs_that_share_an_id_are_not_credited_to_one_group(directories):
    with (
        pytest.warns(UserWarning, match="differ in the label 'v'.* --by path"),
        pytest.raises(InputError, match="no session has the label 'v'"),
    ):
        cognition_protocols.compare(directories, by="v")


def test_calls_that_were_not_recorded_are_no_saving(tmp_path):
    call_with_usage = {"modelName": "gpt-4o", "promptTokenCount": 90, "completionTokenCount": 10}
    calls = {
        "all": [call_with_usage, call_with_usage],
        "half": [call_with_usage, {"modelName": "gpt-4o"}],
        "none": [],
    }
    sessions = [{"session_id": v, "labels": {"v": v}, "llm_spans": calls[v]} for v in calls]
    (tmp_path / "runs.json").write_text(json.dumps(sessions))
    with pytest.warns(UserWarning, match="'half': the cost is unknown.*'gpt-4o'"):
        report = cognition_protocols.compare(tmp_path, by="v")
    means = {(c.group, c.measure): (c.baseline.mean, c.candidate.mean) for c in report.comparisons}
    assert means["half", "tokens"] == (200, None)
    assert means["half", "llmCalls"] == (2, 2)
    assert means["none", "llmCalls"] == (2, None)


async def test_the_graph_gives_the_same_answer_as_files_without_reading_text(graph, tmp_path):
    sessions = [
        session | {"session_id": f"{version}-{session['session_id']}"}
        for version, repairs in (("1", 0), ("2", 2))
        for session in generate_sessions(version, repairs)
    ]
    (tmp_path / "runs.json").write_text(json.dumps(sessions))
    graph.clear()
    graph.load(*sessions)
    async with GraphStore(graph.settings) as store:
        for session in sessions:
            await make_pipeline().run(store, session["session_id"])
    graph.query("MATCH (n:State|CognitionEvaluation) DETACH DELETE n")
    graph.query("MATCH (n:MetricResult) REMOVE n.reasoning")
    assert "reasoning" not in result_queries.RETURN_SUMMARIES

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cognition_protocols.storage.neo4j.filters._SCAN_BATCH_SIZE", 3)
        for name, value in graph.env.items():
            patch.setenv(name, value)
        stored = cognition_protocols.compare(by="v", pair_by="task")
        graph.load(sessions[0] | {"input_text": "changed"})
        filtered = cognition_protocols.compare(
            by="v", selection=Selection(where={"task": ["0", "7"]})
        )
    assert stored == cognition_protocols.compare(tmp_path, by="v", pair_by="task")
    committed = next(c for c in stored.comparisons if c.measure == "concord/ConcordCommitted")
    assert (committed.baseline.n, committed.baseline.mean) == (8, 7 / 8)
    assert filtered.warnings[0].startswith("1 session changed after the last analysis")
    assert [group.sessions for group in filtered.groups] == [2, 2]


async def test_the_graph_too_names_the_model_that_has_no_price(graph, monkeypatch):
    call = {"modelName": "home-made", "promptTokenCount": 90, "completionTokenCount": 10}
    graph.clear()
    graph.load(*({"session_id": v, "labels": {"v": v}, "llm_spans": [call]} for v in "ab"))
    async with GraphStore(graph.settings) as store:
        for session_id in "ab":
            await make_pipeline().run(store, session_id)
    for name, value in graph.env.items():
        monkeypatch.setenv(name, value)

    with pytest.warns(UserWarning, match="there is no price for 'home-made'") as recorded_warnings:
        cognition_protocols.compare(by="v")

    assert len(recorded_warnings) == 1


def test_a_period_that_ends_before_it_begins_cannot_be_selected():
    with pytest.raises(InputError, match="since must be earlier"):
        Selection(since=datetime(2026, 1, 3), until=datetime(2026, 1, 1, tzinfo=UTC))


def test_only_a_comparison_loads_scipy():
    program = (
        "import sys, cognition_protocols.queries.functions, cognition_protocols.cli.compare;"
        "sys.exit(bool({'scipy', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
