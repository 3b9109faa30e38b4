import doctest
import json
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

import cognition_protocols
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import InputError
from cognition_protocols.queries import Files, Graph, Selection
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.support.command import EXAMPLES

pytestmark = pytest.mark.slow


def test_rows_have_the_same_columns_and_none_for_what_is_unknown():
    paths = [EXAMPLES / "no-protocol.json", str(EXAMPLES / "no-agreement.json")]
    unused_row, used_row = cognition_protocols.analyze(iter(paths)).rows()
    assert list(unused_row) == list(used_row)
    assert (unused_row["concord/ConcordRounds"], used_row["concord/ConcordRounds"]) == (None, 3)
    assert used_row["concord/ConcordScoreFair"] is None
    assert used_row["startTime"].tzinfo


def test_a_bad_file_is_a_warning_beside_good_ones_and_an_error_alone(tmp_path):
    with pytest.warns(UserWarning, match="absent"):
        results = cognition_protocols.analyze([EXAMPLES / "no-protocol.json", tmp_path / "absent"])
    assert (len(results), len(results.errors)) == (1, 1)
    with pytest.raises(InputError, match="absent"):
        cognition_protocols.analyze(tmp_path / "absent")
    with pytest.raises(InputError, match="no path"):
        cognition_protocols.analyze(tmp_path.glob("*.json"))


async def test_files_and_the_graph_give_the_same_results_inside_an_event_loop(graph, monkeypatch):
    graph.clear()
    sessions = [json.loads(path.read_bytes()) for path in sorted(EXAMPLES.iterdir())]
    graph.load(*sessions)
    async with GraphStore(graph.settings) as store:
        for session in sessions:
            await Pipeline.from_environment().run(store, session["session_id"])
    all_results = Files(EXAMPLES).read()
    median_time = sorted(result.start_time for result in all_results)[2]

    for selection, expected_count in [
        (Selection(), 4),
        (Selection(protocols="CONCORD"), 3),
        (Selection(sessions=["never-used", "no-protocol"], agents=["lead"]), 2),
        (Selection(since=median_time.replace(microsecond=0)), 2),
        (Selection(until=datetime(2001, 1, 1, tzinfo=UTC)), 0),
    ]:
        expected = [result for result in all_results if selection.matches(result)]
        assert Graph(graph.settings).read(selection) == expected
        assert len(expected) == expected_count

    for name, value in graph.env.items():
        monkeypatch.setenv(name, value)
    assert cognition_protocols.reports("never-used") == Files(EXAMPLES).read(
        Selection("never-used")
    )
    with pytest.raises(InputError, match="no matching report for session 'nobody'"):
        cognition_protocols.reports("nobody")

    partial_read_script = (
        "from cognition_protocols.queries import *\n"
        f"streams = Graph().stream(), Files({str(EXAMPLES)!r}).stream()\n"
        "print(*(next(stream).session_id for stream in streams))"
    )
    output = subprocess.check_output([sys.executable, "-c", partial_read_script], timeout=120)  # noqa: ASYNC221
    assert output.split() == [b"both-protocols"] * 2


def test_the_examples_in_the_docs_run_as_shown(monkeypatch):
    root = Path(__file__).parents[2]
    monkeypatch.chdir(root)
    outcome = doctest.testfile(str(root / "docs/reference/apis.md"), module_relative=False)
    assert outcome.attempted > 5
    assert outcome.failed == 0
