import json
from itertools import compress
from urllib.parse import quote

import pytest
from typer.testing import CliRunner

from cognition_protocols.cli.main import app
from cognition_protocols.results.filters import Selection
from cognition_protocols.storage.neo4j.filters import (
    RETURN_IDS,
    build_report_query,
    to_filter_parameters,
)
from tests.support.command import EXAMPLES
from tests.support.http_server import (
    get_problem_detail,
    load_and_analyze,
    make_minimal_session,
    write_sessions,
)
from tests.support.waiting import wait_until

UNUSUAL_IDS = [
    *("a", "a/b", "/a//b/", "a%2Fb", "100%", "a/timeline", "timeline", "a b+c?d#e&f"),
    *(".", "..", "../a", "-", "line\nbreak", "сессия/会話🙂", "\uff5e", "🙂", "é" * 512),
]


def run_json_command(env, *arguments):
    result = CliRunner().invoke(app, [*arguments, "--format=json"], env=env, catch_exceptions=False)
    return json.loads(result.stdout)


def iter_pages(server, **parameters):
    while True:
        page = server.json("/api/v1/sessions", **parameters)
        yield [session["sessionId"] for session in page["sessions"]]
        if not page["nextCursor"]:
            return
        parameters["cursor"] = page["nextCursor"]


def test_the_api_matches_the_commands_for_files_and_the_graph(served_files, served_graph, graph):
    for route, command, flags in [
        ("sessions", "report", []),
        ("sessions", "report", ["protocol=CONCORD", "agent=lead", "since=2026-11-10"]),
        ("sessions", "report", ["until=2026-11-20T12:00+02:00"]),
        ("skills", "skills", []),
        ("skills", "skills", ["protocol=accord"]),
        ("metrics", "metrics", []),
        ("compare", "compare", ["by=activated.concord", "baseline=yes", "measure=tokens,seconds"]),
        ("compare", "compare", ["by=activated.accord", "pair-by=model", "min-effect=20%"]),
    ]:
        expected = run_json_command(graph.env, command, *(f"--{flag}" for flag in flags))
        assert next(iter(expected.values()))
        for server in (served_files, served_graph):
            response = server.get(f"/api/v1/{route}", params=[f.split("=") for f in flags])
            assert response.status_code == 200, response.text
            actual = {key: response.json()[key] for key in expected}
            if route == "compare":
                # The command prints these on stderr.
                keep_mask = [not text.startswith("first in") for text in actual["warnings"]]
                for key in ("warnings", "warningCodes"):
                    actual[key] = list(compress(actual[key], keep_mask))
            assert actual == expected
    (session,) = run_json_command(graph.env, "report", "no-agreement")["sessions"]
    for server in (served_files, served_graph):
        assert server.json("/api/v1/sessions/no-agreement") == session


@pytest.mark.parametrize("source", ["files", pytest.param("graph", marks=pytest.mark.server)])
def test_any_id_is_found_and_paged_through_once(source, serve, tmp_path, request):
    sessions = [
        make_minimal_session(name, half=str(number % 2)) for number, name in enumerate(UNUSUAL_IDS)
    ]
    if source == "graph":
        graph = request.getfixturevalue("graph")
        graph.clear()
        load_and_analyze(graph, sessions)
        server = serve(graph=graph)
    else:
        server = serve(write_sessions(tmp_path / "odd.jsonl", sessions))

    for name in UNUSUAL_IDS:
        assert server.json("/api/v1/sessions/-", session=name)["sessionId"] == name
        path = "/api/v1/sessions/" + quote(name, safe="").replace(".", "%2E")
        assert server.json(path)["sessionId"] == name
    assert server.json("/api/v1/sessions/a/b")["sessionId"] == "a/b"
    assert "'a/c'" in get_problem_detail(server.get("/api/v1/sessions/a%2Fc"), 404)

    for filters, expected_ids in [
        ({}, UNUSUAL_IDS),
        ({"where": "half=1"}, UNUSUAL_IDS[1::2]),
        ({"since": "2020-01-01"}, UNUSUAL_IDS),
        ({"session": ["🙂", "\uff5e", "..", "absent"]}, ["🙂", "\uff5e", ".."]),
    ]:
        for limit in (2,) if filters else (1, 4):
            id_pages = list(iter_pages(server, limit=limit, **filters))
            assert [name for page in id_pages for name in page] == sorted(expected_ids)
            assert len(id_pages) == -(-len(expected_ids) // limit)
    if source == "graph":
        reported = run_json_command(graph.env, "report")["sessions"]
        assert sorted(session["sessionId"] for session in reported) == sorted(UNUSUAL_IDS)


def test_a_cursor_survives_changes_and_duplicate_session_nodes(graph, serve):
    graph.clear()
    load_and_analyze(graph, [make_minimal_session(name) for name in "bcde"])
    graph.query(
        "MATCH (:Session {id: 'b'})<-[:reportsOn]-(r) CREATE (r)-[:reportsOn]->(:Session {id: 'b'})"
    )
    page_iterator = iter_pages(serve(graph=graph), limit=2)
    assert next(page_iterator) == ["b", "c"]
    load_and_analyze(graph, [make_minimal_session("a")])
    graph.query("MATCH (session:Session {id: 'c'}) DETACH DELETE session")
    assert list(page_iterator) == [["d", "e"]]


def test_a_page_comes_from_an_index_and_is_not_sorted(served_graph, graph):
    def plan(selection):
        statement = build_report_query(selection, RETURN_IDS)
        return graph.explain_query(statement, after="", limit=10, **to_filter_parameters(selection))

    served_graph.json("/api/v1/sessions")
    for selection in (Selection(), Selection(protocols="concord", agents="lead")):
        assert "NodeIndexSeekByRange" in plan(selection)
        assert not plan(selection) & {"Sort", "Top", "Eager", "EagerAggregation"}
    assert not plan(Selection(where={"a": "b"})) & {"NodeByLabelScan", "AllNodesScan"}


@pytest.mark.parametrize(
    ("path", "status", "expected_message"),
    [
        ("sessions?protocols=concord", 400, "unknown parameter 'protocols'; there are protocol,"),
        ("sessions/no-agreement?limit=1", 400, "unknown parameter"),
        ("sessions/no-agreement?session=never-used", 400, "must be -"),
        ("metrics?protocol=/etc/passwd", 400, "unknown parameter"),
        ("compare?by=model&output=x", 400, "unknown parameter"),
        ("compare?by=model&pair_by=x", 400, "pair-by"),
        ("compare?by=model&min-effect=5", 400, "invalid min-effect '5'"),
        ("compare?by=a&by=b", 400, "only once"),
        ("compare", 400, "by: Field required"),
        ("compare?by=model", 400, "only one group"),
        ("compare?by=path&baseline=.%00", 400, "must be a path that is served"),
        ("sessions?limit=0", 400, "limit"),
        ("sessions?limit=1001", 400, "1000"),
        ("sessions?cursor=PmJvdGgtcHJvdG9jb2", 400, "cursor"),
        ("sessions?cursor=%C3%A9", 400, "cursor"),
        ("sessions?since=yesterday", 400, "is not a time"),
        ("skills?since=1d&until=2d", 400, "earlier"),
        ("skills?where=model", 400, "KEY=VALUE"),
        ("skills?where=modle=x", 400, "no session has the label 'modle'; there is 'model'"),
        pytest.param("skills?" + "where=model=x&" * 101, 400, "at most 100", id="many filters"),
        ("sessions/absent", 404, "'absent'"),
        ("nothing", 404, "Not Found"),
    ],
)
def test_a_bad_request_is_a_problem_that_names_its_cause(
    served_files, path, status, expected_message
):
    assert expected_message in get_problem_detail(served_files.get(f"/api/v1/{path}"), status)


def test_a_wrong_method_and_an_internal_error_return_problem_details(served_files, monkeypatch):
    rejected_response = served_files.delete("/api/v1/sessions/no-agreement")
    assert get_problem_detail(rejected_response, 405)
    assert "GET" in rejected_response.headers["allow"]
    monkeypatch.setattr(served_files.repository, "list_metrics", lambda: {}["secret"])
    error_response = served_files.get("/api/v1/metrics", headers={"Connection": "close"})
    assert "secret" not in get_problem_detail(error_response, 500)


def test_a_filter_that_finds_nothing_says_why(served_files):
    page = served_files.json("/api/v1/sessions", protocol=str(EXAMPLES.parent / "protocol.yaml"))
    assert page["sessions"] == []
    assert "no session has the protocol" in page["warnings"][0]
    session_ids = ["no-agreement", "absent", "never-used", "both-protocols"]
    page = served_files.json("/api/v1/sessions", session=session_ids, limit=1)
    assert [session["sessionId"] for session in page["sessions"]] == ["both-protocols"]
    assert page["warnings"] == ["there is no matching result for session 'absent'"]


@pytest.fixture
def short_graph_check(monkeypatch):
    monkeypatch.setenv("COGNITION_PROTOCOLS_GRAPH_CHECK_SECONDS", "3")


def test_an_unresponsive_graph_returns_503_until_it_recovers(
    short_graph_check, served_graph, neo4j_server, monkeypatch
):
    before = served_graph.json("/api/v1/sessions")
    assert "needs files" in get_problem_detail(served_graph.get("/api/v1/compare?by=path"), 400)
    with monkeypatch.context() as patch:
        patch.setattr("cognition_protocols.storage.neo4j.store._HEALTH_CHECK_INTERVAL_SECONDS", 0.1)
        neo4j_server.freeze()
        try:
            assert "did not answer" in get_problem_detail(served_graph.get("/api/v1/sessions"), 503)
            assert "Neo4j" not in get_problem_detail(served_graph.get("/readyz"), 503)
            assert served_graph.get("/healthz").status_code == 200
        finally:
            neo4j_server.thaw()
    wait_until(lambda: served_graph.get("/readyz").status_code == 200)
    assert served_graph.json("/api/v1/sessions") == before
