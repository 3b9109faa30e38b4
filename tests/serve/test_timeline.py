import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from cognition_protocols.storage.neo4j.connection import Connection
from cognition_protocols.storage.neo4j.retention import expire_calls
from tests.support.command import EXAMPLES, run_cli
from tests.support.exported_page import expand_exported_page

TIMELINE = "/api/v1/sessions/no-agreement/timeline"
SENTENCE = "This leaves my part broken."


def test_a_finding_links_to_a_call_and_its_text(served_files):
    links = {link["key"]: link for link in served_files.json(TIMELINE)["links"]}
    link = links["concord/verdict"]
    first_page = served_files.json(TIMELINE, about=link["key"], limit=2)
    second_page = served_files.json(TIMELINE, about=link["key"], cursor=first_page["nextCursor"])
    text = served_files.json(f"{TIMELINE}/text", call=link["call"], part="output")

    assert len(first_page["calls"] + second_page["calls"]) == link["count"] == 3
    assert SENTENCE in text["parts"][0]["text"]


@pytest.mark.parametrize(
    ("path", "status", "expected_text"),
    [
        ("/api/v1/sessions/none/timeline", 404, "none"),
        (f"{TIMELINE}?about=none", 404, "none"),
        (f"{TIMELINE}/text?call=none", 404, "none"),
        (f"{TIMELINE}/text", 400, "call"),
        (f"{TIMELINE}?limit=501", 400, "500"),
        (f"{TIMELINE}?cursor=x", 400, "cursor"),
    ],
)
def test_a_bad_request_is_a_problem(served_files, path, status, expected_text):
    response = served_files.get(path)
    assert (response.status_code, expected_text in response.json()["detail"]) == (status, True)


def test_any_id_works(serve, tmp_path):
    ids = ["a", "a/timeline", "a/timeline/text", "é ?#%2F"]
    sessions = [
        {"session_id": session_id, "tool_spans": [{"toolName": session_id}]} for session_id in ids
    ]
    (tmp_path / "odd.json").write_text(json.dumps(sessions))
    server = serve(tmp_path)
    for session_id in ids:
        timeline = server.json(f"/api/v1/sessions/{quote(session_id, safe='')}/timeline")
        assert timeline["calls"][0]["name"] == session_id


def test_no_content_refuses_the_timeline_and_call_text(serve):
    server = serve(EXAMPLES / "no-agreement.json", content=False)
    for path in (TIMELINE, f"{TIMELINE}/text?call=llm-1"):
        response = server.get(path)
        assert (response.status_code, "--no-content" in response.text) == (403, True)


def test_the_graph_and_files_return_the_same_timeline(served_files, served_graph):
    for path in ("/api/v1/sessions/both-protocols/timeline", f"{TIMELINE}/text?call=llm-27"):
        assert served_graph.json(path) == served_files.json(path)


def test_expired_content_returns_410_and_other_sessions_are_exported(served_graph, graph):
    async def expire():
        async with Connection(graph.settings) as connection:
            await expire_calls(connection, -1)

    graph.query(
        "MATCH (:Session {id: 'both-protocols'})<-[:loadOf]-(marker) "
        "SET marker.receivedAt = 1, marker.changedAt = 1"
    )
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, expire()).result()
    response = served_graph.get("/api/v1/sessions/both-protocols/timeline")
    embedded_text = expand_exported_page(
        run_cli("report", "--format=html", "--with-content", env=graph.env).stdout
    )

    assert (response.status_code, response.json()["reason"]) == (410, "SessionExpired")
    assert "older than the intake's --keep-days" in embedded_text
    assert SENTENCE in embedded_text


def test_an_export_includes_the_conversation_only_with_the_flag():
    session = (EXAMPLES / "no-agreement.json").read_text()
    without_content, with_content, refused = (
        run_cli("analyze", "-", *flags, stdin=session)
        for flags in (["--format=html"], ["--format=html", "--with-content"], ["--with-content"])
    )
    assert SENTENCE not in expand_exported_page(without_content.stdout)
    assert SENTENCE in expand_exported_page(with_content.stdout)
    assert (refused.returncode, "--format html" in refused.stderr) == (2, True)


def test_calls_cost_the_rates_of_the_prices_file(serve, tmp_path):
    prices, path = tmp_path / "prices.yaml", tmp_path / "session.json"
    prices.write_text("models: [{name: ours, input: 7000, output: 0}]")
    call = {"modelName": "ours", "promptTokenCount": 1000}
    path.write_text(json.dumps({"session_id": "s", "llm_spans": [call]}))
    timeline = serve(path, options={"prices_file": prices}).json("/api/v1/sessions/s/timeline")
    exported = run_cli("analyze", path, "--prices", prices, "--format=html", "--with-content")

    assert timeline["calls"][0]["dollars"] == 7
    assert '"dollars":7.0,"id":"model-1"' in expand_exported_page(exported.stdout)
