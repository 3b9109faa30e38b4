"""Filters select the same sessions in files and in the graph, with the same diagnostics."""

import json
from datetime import UTC, datetime
from unittest.mock import AsyncMock

import pytest

from cognition_protocols.queries import Files, Graph
from cognition_protocols.results.filters import Selection
from cognition_protocols.storage.neo4j import filters as choosing
from cognition_protocols.storage.neo4j import filters as labels
from cognition_protocols.storage.neo4j import reanalysis
from tests.support.command import run_cli
from tests.support.protocols import StubProtocol, make_pipeline

DAY = 86400
START = 1_790_000_000
UNSAFE_TEXT = "'}) ü \\ $key"


def make_date(number):
    return datetime.fromtimestamp(START + number * DAY, UTC)


def make_session(name, number, **session_labels):
    start = 0 if number is None else START + number * DAY
    return {"session_id": name, "labels": session_labels, "agent_spans": [{"startTime": start}]}


SESSIONS = [
    make_session("a", 3, team="x", env="prod"),
    make_session("b", 2, team="y", env="prod"),
    make_session("c", 1, team="x", env="test", **{UNSAFE_TEXT: UNSAFE_TEXT}),
    make_session("d", None, team="x"),
    make_session("e", 2),
]
CASES = [
    (Selection(where={"team": "x"}), "acd", []),
    (Selection(where={"env": "prod", "team": ["x", "y"]}), "ab", []),
    (Selection(where={UNSAFE_TEXT: UNSAFE_TEXT}), "c", []),
    (Selection("a", where={"team": "x"}), "a", []),
    (
        Selection(since=make_date(2), where={"team": "x"}),
        "a",
        ["the filter by time leaves out 1 session with no time"],
    ),
    (
        Selection(until=make_date(3)),
        "bce",
        ["the filter by time leaves out 1 session with no time"],
    ),
    (Selection(where={"team": ["X", "y"]}), "b", ["no session has team=X; there are 'x', 'y'"]),
    (
        Selection(where={"taem": "x"}),
        "",
        [f"error: no session has the label 'taem'; there are {UNSAFE_TEXT!r}, 'env', 'team'"],
    ),
    (
        Selection(protocols="concorde"),
        "",
        ["no session has the protocol 'concorde'; there are 'accord', 'concord'"],
    ),
]


def apply_filter(source, selection):
    messages = []
    results = source.stream(
        selection,
        on_error=lambda error: messages.append(f"error: {error}"),
        on_warning=messages.append,
    )
    return "".join(sorted(result.session_id for result in results)), messages


@pytest.fixture
async def stored(graph, store):
    graph.load(*SESSIONS)
    for session in SESSIONS:
        await make_pipeline().run(store, session["session_id"])
    return Graph(graph.settings)


async def test_files_and_the_graph_give_the_same_sessions_and_diagnostics(
    stored, tmp_path, monkeypatch
):
    monkeypatch.setattr("cognition_protocols.storage.neo4j.result_queries._RESULT_BATCH_SIZE", 2)
    monkeypatch.setattr("cognition_protocols.storage.neo4j.result_queries._ID_PAGE_SIZE", 3)
    # In this process: starting a child for each case would take longer than all the rest.
    monkeypatch.setattr("cognition_protocols.analysis.pipeline.WorkerPool", lambda *_: NoPool())
    (tmp_path / "sessions.json").write_text(json.dumps(SESSIONS))
    for selection, names, messages in CASES:
        assert apply_filter(stored, selection) == (names, messages)
        assert apply_filter(Files(tmp_path), selection) == (names, messages)


class NoPool:
    def __bool__(self):
        return False

    def close(self):
        pass


async def test_filters_use_index_seeks(graph, store):
    graph.load(*SESSIONS)
    graph.query("CALL db.awaitIndexes()")
    for selection, index in [
        (Selection(since=make_date(2), where={"team": "x"}), "NodeIndexSeekByRange"),
        (Selection(until=make_date(2)), "NodeIndexSeekByRange"),
        (
            Selection(until=make_date(2), where={"team": ["x", "y"]}),
            "DirectedRelationshipIndexSeek",
        ),
    ]:
        for statement in (
            choosing.build_report_query(selection, "RETURN session.id"),
            choosing.build_match_clause(selection, labels.LABEL_SOURCE_ANY)
            + reanalysis._COUNT_BACKFILL,
        ):
            parameters = choosing.to_filter_parameters(selection) | {
                "after": "",
                "onlyUnreported": True,
            }
            operators = graph.explain_query(statement, **parameters)
            assert {name for name in operators if "Scan" in name or "Seek" in name} == {index}


async def test_a_report_without_labels_is_readable_and_a_label_filter_warns_about_it(graph, stored):
    (row,) = graph.query(
        "MATCH (own:CognitionDetection)-[edge:givesLabel|labelsOf]->(:Session {id: 'a'}) "
        "DELETE edge RETURN DISTINCT own.id AS id, own.result AS result"
    )
    old = json.loads(row["result"])
    del old["labels"], old["agentCounts"]
    old["counts"] = dict(list(old["counts"].items())[:5])
    graph.query("MATCH (n {id: $id}) SET n.result = $old", id=row["id"], old=json.dumps(old))

    (result,) = stored.stream(Selection("a"))
    assert (result.labels, result.counts.dollars, result.agent_counts) == ({}, None, None)
    names, (messages,) = apply_filter(stored, Selection(where={"team": "x"}))
    assert (names, "leaves out 1 session whose labels are unknown" in messages) == ("cd", True)
    assert not any(
        "labels" in s
        for s in apply_filter(stored, Selection(until=make_date(3), where={"team": "x"}))[1]
    )


async def test_a_new_analysis_replaces_the_labels(graph, store, stored):
    longest = {"\U0001f600" * 128: "\U0001f600" * 1024}
    graph.load(make_session("a", 3, team="z", **longest))
    await make_pipeline(StubProtocol("own")).run(store, "a")
    assert apply_filter(stored, Selection(where={"team": "x"})) == ("cd", [])
    assert apply_filter(stored, Selection(where=longest, protocols="OWN")) == ("a", [])


def test_backfill_finds_loaded_sessions_by_label_before_any_analysis(graph, store, tmp_path):
    (tmp_path / "sessions.json").write_text(json.dumps(SESSIONS))
    assert run_cli("load", tmp_path, "--label", "env=new", env=graph.env).returncode == 0
    graph.query("CREATE (:Session {id: 'of the platform', startTime: $start})", start=START)
    filters = ["--where", "env=new", "--where", "team=x", "--until", make_date(3).isoformat()]
    process = run_cli("backfill", "--dry-run", *filters, env=graph.env)
    assert (process.returncode, process.stdout) == (0, "c\n")
    assert "leaves out 1 session whose labels are unknown" in process.stderr


@pytest.mark.clears_query_plans
async def test_filters_work_without_their_indexes(graph, stored):
    selections = [Selection(since=make_date(2)), Selection(where={"team": "x"})]
    expected = [apply_filter(stored, selection) for selection in selections]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cognition_protocols.storage.neo4j.connection.ensure_schema", AsyncMock())
        graph.query("DROP INDEX session_startTime")
        graph.query("DROP INDEX giveslabel")
        assert [apply_filter(stored, selection) for selection in selections] == expected
    assert [apply_filter(stored, selection) for selection in selections] == expected
