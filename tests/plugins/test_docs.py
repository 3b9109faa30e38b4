"""Runs the examples in the docs verbatim."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from unittest import mock

import pytest
from typer.testing import CliRunner

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.cli.main import app
from cognition_protocols.judge import JudgeService, JudgeSettings
from cognition_protocols.protocols.builtin import McEvaluator
from cognition_protocols.sandbox.judge import ScriptedJudge
from cognition_protocols.session import Session, ToolCall
from tests.judge.questions import ask_judge
from tests.plugins.test_mc_evaluator import FILES as MCE
from tests.support.command import ROOT
from tests.support.plugins import ENGINE_METRICS, install_package

pytestmark = pytest.mark.slow

GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=\n<!-- end of generated -->)", re.DOTALL)


def extract_code_blocks(page, info):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{info}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


FILES = dict(extract_code_blocks("guides/add-a-protocol.md", r'\w+ title="([^"]+)"'))
TRANSCRIPTS = extract_code_blocks("guides/add-a-protocol.md", "console")
#: The guide's `VotingBallots`, on the API of the platform's Metrics Computation Engine.
VOTING_MCE = """
from mce.core.metric import Metric
from mce.core.types import MetricResult


class VotingBallots(Metric):
    def compute(self, resource_id, context):
        count = sum(span["toolName"] == "vote" for span in context["tool_spans"])
        result = MetricResult("VotingBallots", resource_id, "Voting")
        if count < 2:
            result.error = "one ballot is no vote"
        result.value, result.reasoning = count, f"{count} ballots were cast"
        return result
"""


def run_metrics_command(*arguments):
    result = CliRunner().invoke(app, ["metrics", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize("path", ["examples/protocol.yaml", "examples/release-protocol.yaml"])
def test_the_page_shows_the_example_file_as_it_is(path):
    assert FILES[path] == (ROOT / path).read_text()


@pytest.mark.parametrize("transcript", TRANSCRIPTS, ids=["steps", "config"])
def test_commands_print_what_the_page_shows(tmp_path, transcript):
    session = "examples/release-session.json"
    install_package(tmp_path, "files", FILES | {session: (ROOT / session).read_text()}, {})
    command, _, output = transcript.removeprefix("$ ").partition("\n")
    executable = f"{shlex.quote(sys.executable)} -m cognition_protocols "
    result = subprocess.run(
        command.replace("cognition-protocols ", executable) + " 2>&1",
        shell=True,
        cwd=tmp_path,
        env=os.environ | {"COLUMNS": "100"},
        stdout=subprocess.PIPE,
        encoding="utf-8",
    )
    printed = " ".join(result.stdout.split())
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in output.split("...\n"))
    assert re.fullmatch(pattern, printed), result.stdout


@pytest.mark.parametrize(("votes", "status"), [(1, "skipped"), (2, "scored")])
def test_the_plugin_gives_the_same_on_both_apis(site, tmp_path, votes, status):
    entry_points = tomllib.loads(FILES["pyproject.toml"])["project"]["entry-points"]
    entry_points[ENGINE_METRICS] = {"VotingBallots": "voting_mce:VotingBallots"}
    install_package(site, "voting", FILES | MCE | {"voting_mce.py": VOTING_MCE}, entry_points)
    (tmp_path / "config.yaml").write_text("metrics: {Session: [VotingBallots]}")
    session = Session("s", tool_calls=[ToolCall(name="vote", agent="al") for _ in range(votes)])

    pipeline = Pipeline.from_environment()
    [native_metric] = pipeline.analyze(session).metrics["voting"]
    evaluator = McEvaluator("voting", tmp_path / "config.yaml")
    pipeline.catalog.evaluators.register(evaluator, replace=True)
    [engine_metric] = pipeline.analyze(session).metrics["voting"]

    assert native_metric.status == status
    assert native_metric.model_dump(exclude={"unit"}) == engine_metric.model_dump(exclude={"unit"})
    assert "The calls of the vote tool." in run_metrics_command()


def test_the_middleware_runs(site, caplog):
    entry_points = tomllib.loads(FILES["discreet/pyproject.toml"])["project"]["entry-points"]
    install_package(site, "discreet", FILES, entry_points)
    with ScriptedJudge() as server, mock.patch.dict(os.environ, server.env):
        ask_judge(JudgeService(JudgeSettings.load()), "Ship Bluebird.")
    assert server.requests[0].data == {"text": "Ship the project."}
    assert "the judge read 100 tokens" in caplog.text


def test_the_judged_metric_runs():
    namespace = {"__name__": "example"}
    with mock.patch.dict(os.environ):
        exec(FILES["manners.py"], namespace)
    assert namespace["server"].requests[0].data == {"answer": "Thanks!"}


def test_the_metric_reference_is_up_to_date(tmp_path):
    declared = FILES["examples/protocol.yaml"].replace("name: handoff", "name: declared")
    (tmp_path / "declared.yaml").write_text(declared.partition("  rubrics:")[0] + "  steps: [a, b]")
    current = run_metrics_command("--format", "markdown", "--protocol", tmp_path / "declared.yaml")
    page = ROOT / "docs/reference/metrics.md"
    if os.environ.get("UPDATE_DOCS") == "1":
        page.write_text(GENERATED.sub(lambda _: current, page.read_text("utf-8")), "utf-8")
    assert GENERATED.search(page.read_text("utf-8"))[0] == current, "run again with UPDATE_DOCS=1"


def test_the_metric_reference_opens_with_real_output():
    [transcript] = extract_code_blocks("reference/metrics.md", "console")
    command, *lines = transcript.splitlines()
    grep_pattern = command.rpartition("grep ")[2]
    assert (
        lines == [line for line in run_metrics_command().splitlines() if grep_pattern in line] != []
    )


def test_json_lists_all_46_metrics():
    metrics = json.loads(run_metrics_command("--format", "json"))["metrics"]
    assert [metric["protocol"] for metric in metrics] == ["accord"] * 21 + ["concord"] * 25
    assert sum(metric["judged"] for metric in metrics) == 6
    assert all(
        metric["formula"] and metric["range"] and metric["skippedWhen"] for metric in metrics
    )


def test_a_rubric_stays_text_in_every_format(tmp_path):
    text = FILES["examples/protocol.yaml"].partition("question:")[0]
    (tmp_path / "p.yaml").write_text(text + r'question: "[red]a | <b>\e[2J"')
    assert r"[red]a | <b>\x1b[2J" in run_metrics_command("--protocol", tmp_path / "p.yaml")
    markdown = run_metrics_command("--protocol", tmp_path / "p.yaml", "--format", "markdown")
    assert r"[red]a \| &lt;b>\x1b[2J" in markdown
