import csv
import json
import subprocess
import sys

import pytest

from cognition_protocols.sandbox.examples import EXAMPLES as SCENARIOS
from cognition_protocols.sandbox.examples import generate_session
from cognition_protocols.sandbox.judge import ScriptedJudge
from tests.support.command import EXAMPLES, run_cli

BOTH_PROTOCOLS_PATH = EXAMPLES / "both-protocols.json"


def test_the_example_files_are_what_the_generator_makes():
    files = {path.stem: json.loads(path.read_bytes()) for path in EXAMPLES.iterdir()}
    assert files == {name: generate_session(name, scenario) for name, scenario in SCENARIOS.items()}


def test_json_has_the_documented_schema():
    result = run_cli("analyze", "-", "--format", "json", stdin=BOTH_PROTOCOLS_PATH.read_text())

    assert (result.returncode, result.stderr) == (0, "")
    (session,) = json.loads(result.stdout)["sessions"]
    assert session["sessionId"] == "both-protocols"
    assert session["counts"] == {
        "agentCalls": 29,
        "llmCalls": 48,
        "toolCalls": 47,
        "inputTokens": 16306,
        "cacheReadTokens": 12814,
        "cacheWriteTokens": 0,
        "dollars": pytest.approx(((16306 - 12814) * 2.5 + 12814 * 1.25 + 1205 * 10) / 1e6),
        "seconds": 93.105,
        "outputTokens": 1205,
    }
    assert session["protocolsEnabled"] == session["protocolsActivated"] == ["accord", "concord"]
    concord = session["protocols"][1]
    assert concord["enabledEvidence"] == "system_prompt"
    assert set(concord["evidence"][0]) == {"kind", "agent", "skill", "spanId", "rule"}
    metrics = {metric["name"]: metric for metric in concord["metrics"]}
    assert (metrics["ConcordRounds"]["status"], metrics["ConcordRounds"]["value"]) == ("scored", 2)
    assert metrics["ConcordScoreFair"]["reason"] == "no judge is configured"
    assert "value" not in metrics["ConcordScoreFair"]


@pytest.mark.parametrize(
    ("threshold", "exit_code", "expected_message"),
    [
        ("ConcordRounds<=3", 0, "2 sessions passed, 0 failed, 0 unknown, 2 not applicable"),
        ("ConcordRounds<=2", 1, "failed in session 'no-agreement': ConcordRounds is 3, above 2"),
        ("concord/ConcordScoreFair>=1", 1, "ConcordScoreFair was skipped: no judge is configured"),
        ("ConcordRound>=1", 2, "ConcordRounds"),
        ("concorde/ConcordRounds>=1", 2, "no protocol 'concorde'"),
        ("accord/ConcordRounds>=1", 2, "'accord' has no metric ConcordRounds"),
        ("ConcordRounds", 2, "must be a metric, then >="),
    ],
)
def test_thresholds_set_the_exit_code(threshold, exit_code, expected_message):
    result = run_cli("analyze", EXAMPLES, "--threshold", threshold)
    assert result.returncode == exit_code
    assert expected_message in result.stderr


def test_a_broken_file_is_named_and_the_rest_is_analysed(tmp_path):
    (tmp_path / "broken.json").write_text('{\n"session_id": "s1",\n"llm_spans": [oops]\n}\n')
    result = run_cli("analyze", tmp_path, BOTH_PROTOCOLS_PATH, "-o", tmp_path / "out.csv")

    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert "broken.json" in line
    assert "line 3" in line
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("both-protocols,")


@pytest.mark.parametrize("source", ["absent.json", "kept.json", "."])
def test_a_failed_run_does_not_modify_the_output_file(tmp_path, source):
    output_path = tmp_path / "kept.json"
    output_path.write_text('{"session_id": "s1"}')
    assert run_cli("analyze", tmp_path / source, "-o", output_path).returncode == 2
    assert output_path.read_text() == '{"session_id": "s1"}'


def test_the_judge_is_only_asked_with_the_flag():
    with ScriptedJudge() as judge:
        assert run_cli("analyze", BOTH_PROTOCOLS_PATH, env=judge.env).returncode == 0
        assert judge.requests == []
        result = run_cli(
            "analyze", BOTH_PROTOCOLS_PATH, "--judge", "--format", "json", env=judge.env
        )

    protocols = json.loads(result.stdout)["sessions"][0]["protocols"]
    assert [m["status"] for p in protocols for m in p["metrics"]] == ["scored"] * 46


def test_the_flag_without_a_judge_is_an_error():
    result = run_cli("analyze", BOTH_PROTOCOLS_PATH, "--judge")
    assert (result.returncode, "LLM_API_KEY" in result.stderr) == (2, True)


def test_analyze_imports_no_server_client():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "cognition_protocols",
        "analyze",
        BOTH_PROTOCOLS_PATH,
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "pydantic" in imported
    assert not imported & {"kopf", "kubernetes", "neo4j", "aio_pika", "openai", "plotly"}


@pytest.mark.parametrize(
    ("options", "exit_code", "expected_message"),
    [
        ("--threshold ConcordProtocolShare<=30 --fail-on unknown", 1, "for 30%, write 0.3"),
        ("--require concord", 1, "'never-used': concord is required, and was not used"),
        ("--require concorde", 2, "the known ones are accord, concord"),
        ("--fail-on unknown", 2, "has nothing to check"),
        ("--threshold ConcordScoreFair>=1 --allow-unknown", 0, "warning: passed, although"),
        ("--require concord --fail-on unknown --allow-unknown", 2, "mutually exclusive"),
    ],
)
def test_the_strict_gate(options, exit_code, expected_message):
    result = run_cli("analyze", EXAMPLES, *options.split())
    assert (result.returncode, expected_message in result.stderr) == (exit_code, True)


def test_labels_rates_and_filters_reach_the_report(tmp_path):
    rates = "models: [{name: gpt-4o, input: 100, cacheRead: 100, output: 0}]"
    (tmp_path / "prices.yaml").write_text(rates)
    options = ["--label", "arm=new", "--where", "arm=new", "--where", "model=gpt-4o"]
    options += ["--since", "2026-11-08", "--until", "2026-11-09", "--format", "csv"]
    result = run_cli("analyze", EXAMPLES, "--prices", tmp_path / "prices.yaml", *options)

    (row,) = csv.DictReader(result.stdout.splitlines())
    assert (row["sessionId"], row["labels.arm"], row["dollars"]) == (
        "no-agreement",
        "new",
        "0.8286",
    )
    assert (row["concord.dollars"], row["seconds"], result.stderr) == ("0.6914", "65.839", "")


def test_a_misspelt_label_does_not_pass_a_gate():
    result = run_cli(
        "analyze", BOTH_PROTOCOLS_PATH, "--where", "modle=gpt-4o", "--threshold", "ConcordRounds<=1"
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "error: no session has the label 'modle'; there is 'model'\n"
