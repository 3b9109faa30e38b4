import csv
import json

import pytest

from cognition_protocols.base.codes import list_codes
from cognition_protocols.base.errors import InputError
from cognition_protocols.session import Session
from cognition_protocols.storage.sources import compute_fingerprint
from cognition_protocols.traces.score_files import ScoreFile
from tests.support.command import run_cli

MESSAGES = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


@pytest.fixture
def apply_csv(tmp_path):
    def apply_csv(content):
        path, warnings = tmp_path / "scores.csv", []
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        sessions = ScoreFile(path).apply_scores([Session("a"), Session("b")], warnings.append)
        return [session.scores for session in sessions], warnings

    return apply_csv


@pytest.mark.parametrize("record", [{"session_id": "s"}, {"id": "s", "messages": MESSAGES}])
def test_records_of_one_session_combine_their_scores(read_files, record):
    scores = [{"reward": 0, "resolved": True, "rating": None}, {"reward": 0.0, "cost": "2.5"}]
    session = read_files([record | {"scores": value} for value in scores]).only_session

    assert (session.scores, session.warnings) == ({"reward": 0, "resolved": 1, "cost": 2.5}, [])


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        ([{"x": "good"}], "not a finite number"),
        ([{"x": float("nan")}], "not a finite number"),
        ([{"x": 1}, {"x": 0}, {"x": 1}], "different values"),
        ([{"x" * 129: 1}], "1 to 128 characters"),
        ([[1]], "not an object"),
    ],
)
def test_invalid_score_is_dropped_with_a_warning(read_files, scores, cause):
    records = [{"session_id": "s", "scores": value} for value in [{"reward": 1}, *scores]]
    session = read_files(records).only_session

    assert (session.scores, list_codes(session.warnings)) == ({"reward": 1}, ["ScoreDropped"])
    assert cause in session.warnings[0]


def test_fingerprint_depends_on_scores_but_not_their_order():
    scores = [{}, {"a": 0.0, "b": 1.0}, {"b": 1.0, "a": 0.0}, {"a": 1.0, "b": 1.0}]
    unscored, first, reordered, changed = (
        compute_fingerprint(Session("s", scores=value)) for value in scores
    )

    assert first == reordered
    assert len({unscored, first, changed}) == 3


@pytest.mark.parametrize(
    "content",
    [
        "sessionId,reward,rating\na,1,0.125\nb,0,\n",
        "\ufeffsep=;\r\nSession ID;reward;rating\r\na;TRUE;0,125\r\n;;\r\nb;FALSE;#N/A\r\n",
        'Results,,\n\nscores.reward, rating, id,\nyes, "12.5%", a,\nno, , b\n',
        "session_id\treward\trating\na\t1\t1.25E-01\nb\t0\na\t1\t\n".encode("utf-16"),
    ],
)
def test_csv_is_read_as_spreadsheets_save_it(apply_csv, content):
    assert apply_csv(content) == ([{"reward": 1, "rating": 0.125}, {"reward": 0}], [])


@pytest.mark.parametrize(
    "content", ["id,x\na,1.234\n", "id;x\na;1,234\nb;0,5\n", "id;x\na;1.234\nb;0.5\n"]
)
def test_decimal_mark_is_inferred_from_the_file(apply_csv, content):
    assert apply_csv(content)[0][0] == {"x": 1.234}


@pytest.mark.parametrize("cell", ["1,250.0", "1.250,0", "1\xa0250,0", "1 250"])
def test_unambiguous_thousands_separator_is_removed(apply_csv, cell):
    assert apply_csv(f"id;x\na;{cell}\n")[0][0] == {"x": 1250}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,1\nb,0\n", "no header was found"),
        ("id,x\na,good\n", "no column has a score"),
        ("id,x\na,1\nb,good\n", "line 3: x is 'good'; expected a number"),
        ("id,x\na,0,5\n", "line 2 has more cells than the header"),
        ("id,x\na,1\n,1\n", "line 3 has no session id"),
        ("id,x,x\na,1,2\n", "line 1: column 3 needs a unique name"),
        ("id,x\na,1\na,0\n", "line 3: .* different values"),
        ('id,x\na,"1,234"\n', "line 2: x is '1,234', which is ambiguous"),
        ("id;x\na;1.234\n", "line 2: x is '1.234', which is ambiguous"),
    ],
)
def test_invalid_csv_is_refused(apply_csv, content, message):
    with pytest.raises(InputError, match=message):
        apply_csv(content)


def test_text_columns_and_unmatched_ids_cause_warnings(apply_csv):
    scores, warnings = apply_csv("id,x,note\na,1,déjà vu\nz,0,\n".encode("cp1252"))

    assert scores == [{"x": 1}, {}]
    assert [warning.rpartition(".csv: ")[2] for warning in warnings] == [
        "the column 'note' has no number",
        "1 of 2 session ids, such as 'z', match no session that was read",
    ]


def test_analyze_prints_scores_and_the_csv_takes_precedence(tmp_path):
    log, scores = tmp_path / "chat.json", tmp_path / "scores.csv"
    log.write_text(json.dumps({"id": "s", "messages": MESSAGES, "scores": {"a": 1, "b": 1}}))
    scores.write_text("id,b\ns,0\n")
    command = ("analyze", log, "--scores", scores)

    (result,) = json.loads(run_cli(*command, "--format", "json").stdout)["sessions"]
    (row,) = csv.DictReader(run_cli(*command, "--format", "csv").stdout.splitlines())

    assert result["scores"] == {"a": 1, "b": 0}
    assert (row["scores.a"], row["scores.b"]) == ("1.0", "0.0")
    assert "is also read as input" in run_cli(*command, "--output", scores).stderr


@pytest.mark.parametrize("flag", ["--protocol", "--harness", "--prices"])
def test_the_output_does_not_overwrite_a_configuration_file(tmp_path, flag):
    path = tmp_path / "input.yaml"
    path.write_text("models: []")
    process = run_cli("analyze", "examples/sessions", flag, path, "--output", path)
    assert (process.returncode, path.read_text()) == (2, "models: []")
    assert "is also read as input" in process.stderr


def test_mcp_serves_the_scores_of_a_csv(tmp_path, monkeypatch):
    log, scores = tmp_path / "chat.json", tmp_path / "scores.csv"
    log.write_text(json.dumps({"id": "s", "messages": MESSAGES}))
    scores.write_text("id,reward\ns,1\n")

    async def print_scores(repository):
        async with repository:
            print((await repository.get_result("s")).scores)

    monkeypatch.setattr("cognition_protocols.cli.mcp.serve_on_stdio", print_scores)
    assert run_cli("mcp", log, "--scores", scores).stdout == "{'reward': 1.0}\n"


def test_compare_refuses_one_score_for_the_runs_of_two_paths(tmp_path):
    paths, scores = [tmp_path / "old.json", tmp_path / "new.json"], tmp_path / "scores.csv"
    for path in paths:
        path.write_text(json.dumps({"id": "s", "messages": MESSAGES}))
    scores.write_text("id,reward\ns,1\n")

    result = run_cli("compare", *paths, "--by", "path", "--scores", scores)

    assert result.returncode == 2
    assert "session 's' is in both" in result.stderr
