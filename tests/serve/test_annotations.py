"""Scores and rules through the `annotate` command, HTTP and MCP."""

import asyncio
from functools import partial

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.cli import annotate
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.queries.repository import StoredResults
from cognition_protocols.storage.sqlite.store import SqliteStore
from tests.serve.test_mcp import call_tool_checked, connect_client
from tests.support.command import run_cli
from tests.support.http_server import get_problem_detail
from tests.support.rules import build_call, build_session, write_protocol, write_refund_logs

TOKEN = "made-up-token"
SESSION = "/api/v1/sessions/made-up"
ANNOTATIONS = f"{SESSION}/annotations"
RATING = {"scores": {"rating": 4}, "notes": {"rating": "polite"}, "labels": {"team": "a"}}
RULE = "name: LookedUp, when: {tools: [refund]}, requireBefore: {tools: [get_order]}"


@pytest.fixture
def create_store(tmp_path):
    """Creates stores of one analysed session."""
    create_store = partial(SqliteStore, tmp_path / "data", create=True)

    async def store_session():
        async with create_store() as store:
            await store.load_session(build_session(build_call("refund")))
            await Pipeline.from_environment().run(store, "made-up")

    asyncio.run(store_session())
    return create_store


@pytest.fixture
def serve_store(serve, create_store):
    def serve_store(content=True, **settings):
        repository = StoredResults(create_store, Catalog.load(), content=content)
        return serve(repository=repository, content=content, **settings)

    return serve_store


@pytest.fixture
def run_annotate(create_store, monkeypatch):
    monkeypatch.setattr(annotate, "create_store", lambda *_, **__: create_store())
    return partial(run_cli, "annotate")


def test_the_command_sets_and_removes_annotations(run_annotate):
    run_annotate("made-up", "--score", "rating=4.5", "--note", "polite", "--label", "team=a")
    run_annotate("made-up", "--score", "resolved=true", "--label", "site=b")

    output = run_annotate("made-up", "--remove-label", "team")

    assert output.stdout == "score rating=4.5 (polite)\nscore resolved=1\nlabel site=b\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["made-up"], "expected --score"),
        (["made-up", "--score", "a=nan"], "not a finite number"),
        (["made-up", "--score", "a=1", "--score", "a=2"], "more than one value"),
        (["made-up", "--label", "a=b", "--note", "text"], "--note needs a --score"),
        (["made-up", "--label", "a=b", "--remove-label", "a"], "both set and removed"),
        (["made-up", "--score", "a=1", "--note", "x" * 2001], "at most 2000"),
        (["unknown", "--score", "a=1"], "session 'unknown'"),
    ],
)
def test_the_command_refuses_invalid_input(run_annotate, arguments, message):
    output = run_annotate(*arguments)
    assert (output.returncode, message in output.stderr) == (2, True), output.stderr


def test_a_token_or_a_same_origin_cookie_may_annotate(serve_store):
    server = serve_store(serve_token=TOKEN)
    patch = partial(server.patch, ANNOTATIONS, json=RATING)
    assert get_problem_detail(patch(), 401)
    assert patch(headers={"Authorization": f"Bearer {TOKEN}"}).json() == RATING

    server.get("/", params={"token": TOKEN})
    assert get_problem_detail(patch(), 401)
    for origin in ("https://example.com", "http://127.0.0.1:1", "null"):
        assert "cross-origin" in get_problem_detail(patch(headers={"Origin": origin}), 403)
    server.headers["Origin"] = server.url
    assert get_problem_detail(server.post(ANNOTATIONS, json=RATING), 401)
    assert patch(json={"scores": {"reward": 0}}).status_code == 200

    result = server.json(SESSION)
    assert (result["scores"], result["labels"]) == ({"rating": 4, "reward": 0}, {"team": "a"})
    assert result["scoreNotes"] == RATING["notes"]


def test_the_command_and_http_annotate_a_session_in_the_graph(graph, served_graph):
    run_cli("annotate", "no-agreement", "--score", "resolved=false", env=graph.env)
    path = "/api/v1/sessions/no-agreement"

    assert served_graph.patch(f"{path}/annotations", json=RATING).status_code == 200

    assert served_graph.json(path)["scores"] == {"resolved": 0, "rating": 4}


def test_invalid_requests_are_refused(serve_store):
    server = serve_store()
    for body in [
        {"score": {"a": 1}},
        {"scores": {"a": "1"}},
        {"scores": {"": 1}},
        {"notes": {"a": "no score"}},
        {"labels": {"a": " "}},
    ]:
        assert get_problem_detail(server.patch(ANNOTATIONS, json=body), 400), body
    headers = {"Content-Type": "application/json"}
    for text in ['{"scores": {"a": NaN}}', r'{"labels": {"a": "\ud800"}}', "{"]:
        assert get_problem_detail(server.patch(ANNOTATIONS, content=text, headers=headers), 400)
    assert server.patch(ANNOTATIONS, content=" " * 2**21, headers=headers).status_code == 413
    assert get_problem_detail(server.patch("/api/v1/sessions/x/annotations", json=RATING), 404)
    assert "scores" not in server.json(SESSION)


def test_notes_are_masked_and_withheld_like_content(serve_store):
    secret = "ghp_" + "a1B2c3D4e5F6" * 3
    body = {"scores": {"a": 1}, "notes": {"a": f"leaked {secret}"}, "labels": {"key": secret}}
    response = serve_store().patch(ANNOTATIONS, json=body)
    assert ("leaked" in response.text, secret in response.text) == (True, False)

    server = serve_store(content=False)

    assert "leaked" not in server.patch(ANNOTATIONS, json={}).text + server.get(SESSION).text


def test_scores_that_match_no_served_session_are_logged(serve, tmp_path, caplog):
    scores = tmp_path / "scores.csv"
    scores.write_text("id,reward\ns000,1\nmisspelled,0\n")

    serve(write_refund_logs(tmp_path, 1, 0), options={"scores_file": scores}).json(
        "/api/v1/sessions"
    )

    assert "1 of 2 session ids, such as 'misspelled'" in caplog.text


async def test_served_files_have_rules_and_scores_but_no_annotations(serve, tmp_path):
    scores = tmp_path / "scores.csv"
    scores.write_text(
        "id,errors\n" + "".join(f"s{n:03},{n // 20 * 9 + n % 2}\n" for n in range(40))
    )
    options = {"protocol_files": [write_protocol(tmp_path, RULE)], "scores_file": scores}
    server = serve(write_refund_logs(tmp_path, 20, 20), options=options)
    query = {"by": "rule.LookedUp", "measure": "score.errors"}

    def get_verdict(report):
        return report["comparisons"][0]["verdict"]

    assert get_verdict(server.json("/api/v1/compare", **query)) == "better"
    inverted = server.json("/api/v1/compare", **query, **{"lower-is-better": "errors"})
    assert get_verdict(inverted) == "worse"
    async with connect_client(server) as client:
        report = await call_tool_checked(client, "compare", **query, lower_is_better="errors")
        session = await call_tool_checked(client, "get_session", session_id="s039", part="rules")
    assert get_verdict(report) == "worse"
    assert session["session"]["scores"] == {"reward": 0, "errors": 10}
    (rule,) = server.json("/api/v1/sessions/s039")["protocols"][0]["rules"]
    assert session["items"] == [{"protocol": "shop", "rule": rule}]
    assert (rule["status"], rule["violations"][0]["cause"]) == ("violated", "missing")
    response = server.patch("/api/v1/sessions/s000/annotations", json=RATING)
    assert "--scores FILE" in get_problem_detail(response, 409)
