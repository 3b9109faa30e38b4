"""Every output uses a plugin's profile, and every rate uses its `if_unfinished` value."""

import io
import re
from pathlib import Path

import pytest

import cognition_protocols
from cognition_protocols.analysis.exporter import TotalsExporter
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.report.assets import get_page_context
from cognition_protocols.report.terminal import write_table
from cognition_protocols.results.overview import OverviewQuery, compute_totals
from cognition_protocols.results.redaction import redact_content
from cognition_protocols.results.rows import build_row
from cognition_protocols.results.table import SessionTable
from cognition_protocols.results.timeline import Timeline
from cognition_protocols.session import parse_context
from tests.plugins.test_docs import FILES
from tests.support.http_server import load_and_analyze
from tests.support.plugins import DETECTORS, EVALUATORS, install_package
from tests.support.prometheus import collect_samples

PLUGIN = """
from cognition_protocols.evaluation import MetricSet, Overview, Score, Skip
from voting import read_ballots
from voting_profile import VotingProfile

def summarize(ballots):
    return Overview(f"{len(ballots)} voted", len(ballots) > 1, {"first": ballots[0].input})

METRICS = MetricSet("Voting", read_ballots, summarize, profile=VotingProfile())
METRICS.metric("VotingBallots", unit="count", formula="Votes.")(lambda run: Score(len(run)))

@METRICS.metric("VotingPassed", unit="boolean", formula="1 if it passed.", if_unfinished=0)
def score_passed(ballots):
    if len(ballots) < 2:
        raise Skip("no quorum")
    return Score(1)
"""


@pytest.fixture
def pipeline(site):
    entry_points = {
        DETECTORS: {"voting": "voting:VotingDetector"},
        EVALUATORS: {"voting": "voting_plugin:METRICS"},
    }
    install_package(site, "voting", FILES | {"voting_plugin.py": PLUGIN}, entry_points)
    return Pipeline.from_environment()


def make_session(session_id, vote_count, team="a"):
    vote = {"toolName": "vote", "agentName": "al", "toolArguments": "the merger"}
    votes = [vote | {"startTime": 1.79e9 + index} for index in range(vote_count)]
    return {"session_id": session_id, "labels": {"team": team}, "tool_spans": votes}


@pytest.fixture
def results(pipeline):
    return [pipeline.analyze(parse_context(make_session(f"s{count}", count))) for count in (1, 2)]


def test_endings_headlines_and_titles_come_from_the_profile(pipeline, results):
    runs = [build_row(result, pipeline.catalog)["runs"][0] for result in results]
    assert [(run["outcome"], run["tone"]) for run in runs] == [
        ("no-quorum", "bad"),
        ("decided", "good"),
    ]
    write_table(results, output := io.StringIO(), pipeline.catalog)
    assert "decided: 1, no quorum: 1" in output.getvalue()
    assert "VotingBallots" in output.getvalue() and "VotingPassed" not in output.getvalue()
    assert (
        get_page_context(pipeline.catalog)["glossary"]["VotingBallots"]["title"] == "Ballots cast"
    )


def test_provenance_and_redaction_come_from_the_profile(pipeline, results):
    page = Timeline(parse_context(make_session("s2", 2)), results[1], pipeline.catalog).get_page()
    assert [(link.key, link.count) for link in page.links] == [("voting/metric/VotingBallots", 2)]
    assert "merger" in results[1].model_dump_json()
    redacted = redact_content(results[1], pipeline.catalog)
    assert redacted.protocols[0].summary == "2 voted"
    assert "merger" not in redacted.model_dump_json()


@pytest.mark.parametrize("classify_run", [lambda run: 1 / 0, lambda run: "not an ending"])
def test_a_faulty_profile_gives_an_unknown_outcome(pipeline, results, classify_run):
    pipeline.catalog.get_profile("voting").classify_run = classify_run
    assert build_row(results[0], pipeline.catalog)["runs"][0]["outcome"] == "unknown"


def test_the_page_counts_an_unfinished_run_as_if_unfinished(pipeline, results):
    table = SessionTable(pipeline.catalog)
    for result in results:
        table.add(result)
    (totals,) = compute_totals(table, OverviewQuery(chart=["voting/VotingPassed"]))["protocols"]
    assert (totals["metrics"][-1]["count"], totals["metrics"][-1]["mean"]) == (2, 0.5)


def test_prometheus_and_the_graph_count_an_unfinished_run_as_if_unfinished(
    pipeline, graph, monkeypatch
):
    exporter = TotalsExporter()
    exporter.catalog = pipeline.catalog
    for name, value in graph.env.items():
        monkeypatch.setenv(name, value)
    graph.clear()
    sessions = [make_session(f"{team}{n}", n, team) for team in "ab" for n in (1, 2)]
    load_and_analyze(graph, sessions, exporter)
    assert collect_samples(exporter)["metric_value_count", "voting", "VotingPassed"] == 4

    def get_baseline():
        (row,) = cognition_protocols.compare(by="team", measures="VotingPassed").comparisons
        return row.baseline.n, row.baseline.mean

    assert get_baseline() == (2, 0.5)
    # Version 0.2.0 did not store these properties.
    graph.query("MATCH (node:CognitionEvaluation) REMOVE node.finished, node.notApplicable")
    assert get_baseline() == (2, 0.5)


@pytest.mark.parametrize("package", ["results", "report", "storage", "queries"])
def test_the_read_side_names_no_builtin_protocol(package):
    directory = Path(cognition_protocols.__file__).with_name(package)
    sources = [path for path in directory.rglob("*") if path.suffix in (".py", ".js", ".html")]
    pattern = re.compile(r"accord(?!ing)|concord", re.IGNORECASE)
    assert sources
    names = [path.name for path in sources if pattern.search(path.read_text("utf-8"))]
    # The upgrade of stored text describes what earlier releases wrote for those two.
    assert names == (["upgrades.py"] if package == "storage" else [])
