"""MCP tools, called through the SDK's client, which validates results against their schemas."""

import json
import os
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from cognition_protocols.base.errors import InputError
from cognition_protocols.queries import watched_files
from cognition_protocols.results.skills import SkillTotals
from cognition_protocols.serve import UNTRUSTED_DATA_NOTICE
from cognition_protocols.serve.mcp import server
from cognition_protocols.serve.mcp.responses import (
    MAX_RESPONSE_BYTES,
    SkillsResponse,
    paginate_response,
)
from tests.support.command import EXAMPLES

pytestmark = pytest.mark.slow

TOOLS = [
    "list_sessions",
    "get_session",
    "get_timeline",
    "compare",
    "list_rules",
    "list_skills",
    "list_metrics",
]
IDS = ["both-protocols", "never-used", "no-agreement", "no-protocol"]


@asynccontextmanager
async def connect_client(web_server, mode="auto", headers=None):
    async with (
        httpx2.AsyncClient(trust_env=False, timeout=120, headers=headers) as http,
        Client(
            streamable_http_client(f"{web_server.url}/mcp", http_client=http), mode=mode
        ) as client,
    ):
        yield client


async def call_tool_checked(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    (content,) = result.content
    assert not result.is_error, content.text
    assert len(content.text.encode()) <= MAX_RESPONSE_BYTES
    assert json.loads(content.text) == result.structured_content
    assert next(iter(json.loads(content.text).items())) == ("notice", UNTRUSTED_DATA_NOTICE)
    return result.structured_content


async def fetch_pages(client, tool, **arguments):
    pages = [await call_tool_checked(client, tool, **arguments)]
    while cursor := pages[-1]["nextCursor"]:
        pages.append(await call_tool_checked(client, tool, **arguments, cursor=cursor))
    return pages


async def get_tool_error(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error
    return result.content[0].text


def flatten_pages(pages, key):
    return [item for page in pages for item in page[key]]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_typed_read_only_tools_are_listed(served_files, mode):
    async with connect_client(served_files, mode) as client:
        tools = (await client.list_tools()).tools
        listing = await call_tool_checked(
            client, "list_sessions", protocol="concord", since=None, limit=None
        )
    assert [tool.name for tool in tools] == TOOLS
    for tool in tools:
        assert (tool.annotations.read_only_hint, tool.annotations.open_world_hint) == (True, False)
        assert all(item["description"] for item in tool.input_schema["properties"].values())
        assert {"notice", "nextCursor", "cut"} < set(tool.output_schema["properties"])
    assert tools[0].input_schema["properties"]["agent"]["maxItems"] == 100
    assert [item["sessionId"] for item in listing["sessions"]] == IDS[:3]


async def test_concatenated_pages_match_the_api(served_files):
    get_json = served_files.json
    session = get_json("/api/v1/sessions/both-protocols")
    async with connect_client(served_files) as client:
        sessions = flatten_pages(await fetch_pages(client, "list_sessions", limit=3), "sessions")
        assert [item["sessionId"] for item in sessions] == IDS
        assert sessions[0]["counts"] == session["counts"]
        for tool, key, arguments, limit in [
            ("list_metrics", "metrics", {}, 20),
            ("list_skills", "skills", {}, 2),
            ("compare", "comparisons", {"by": "activated.concord"}, 4),
        ]:
            pages = await fetch_pages(client, tool, **arguments, limit=limit)
            expected_items = get_json(f"/api/v1/{tool.removeprefix('list_')}", **arguments)[key]
            assert flatten_pages(pages, key) == expected_items
            assert pages[0]["total"] == len(expected_items) > limit
        for part, key in [("metrics", "metric"), ("evidence", "evidence"), ("details", "details")]:
            pages = await fetch_pages(client, "get_session", session_id=IDS[0], part=part, limit=9)
            assert [(item["protocol"], item[key]) for item in flatten_pages(pages, "items")] == [
                (protocol["name"], item)
                for protocol in session["protocols"]
                for item in ([protocol[part]] if part == "details" else protocol[part])
            ]
        skills = await call_tool_checked(client, "get_session", session_id=IDS[0], part="skills")
        assert skills["items"] == session["skills"]
        pages = await fetch_pages(client, "get_timeline", session_id=IDS[0], limit=25)
        calls = flatten_pages([page["timeline"] for page in pages], "calls")
        assert calls == get_json("/api/v1/sessions/both-protocols/timeline", limit=500)["calls"]


async def test_a_verdict_in_the_graph_links_to_its_source_text(served_graph):
    async with connect_client(served_graph) as client:
        outline = (await call_tool_checked(client, "get_timeline", session_id="no-agreement"))[
            "timeline"
        ]
        (link,) = [item for item in outline["links"] if item["key"] == "concord/verdict"]
        evidence_page = await call_tool_checked(
            client, "get_timeline", session_id="no-agreement", about=link["key"]
        )
        text = await call_tool_checked(
            client, "get_timeline", session_id="no-agreement", call=link["call"]
        )
    (call,) = [item for item in evidence_page["timeline"]["calls"] if item["id"] == link["call"]]
    assert call["quotes"][0][:30] in "".join(part["text"] for part in text["text"]["parts"])


async def test_an_error_says_what_to_do(served_files):
    cases = [
        ("get_session", {"session_id": "absent"}, "list_sessions returns the valid ids"),
        ("get_session", {}, "session_id"),
        ("list_sessions", {"protocols": ["accord"]}, "no argument 'protocols'; it takes protocol,"),
        ("list_sessions", {"since": "yesterday"}, "like 12h or 7d"),
        ("list_sessions", {"where": "model"}, "KEY=VALUE"),
        ("list_sessions", {"limit": 101}, "100"),
        ("list_sessions", {"cursor": "2"}, "unmodified nextCursor"),
        ("list_skills", {"cursor": "2"}, "pass nextCursor"),
        ("list_metrics", {"protocol": "other"}, "accord, concord"),
        ("compare", {"by": "colour"}, UNTRUSTED_DATA_NOTICE),
        ("get_timeline", {"session_id": IDS[0], "call": "none"}, "with only session_id"),
        ("get_timeline", {"session_id": IDS[0], "call": "any", "cursor": "30"}, "without one"),
        ("get_timeline", {"session_id": IDS[2], "agent": "nobody"}, "'database'"),
        ("delete", {}, "the available tools are list_sessions, "),
    ]
    async with connect_client(served_files) as client:
        for tool, arguments, expected_message in cases:
            assert expected_message in await get_tool_error(client, tool, **arguments)
        misspelt = await call_tool_checked(client, "list_sessions", protocol="acord")
    assert "there are 'accord', 'concord'" in misspelt["warnings"][0]


async def test_large_sessions_are_paged_by_bytes_and_truncated_only_if_necessary(serve, tmp_path):
    tool_output = '\x01"語' * 9_000
    sessions = [
        {
            "session_id": f"{number}" + "語" * 500,
            "agent_spans": [{"agentName": f"{item}-{'a' * 99}"} for item in range(agents)],
            "tool_spans": [{"spanId": "t", "toolName": "read", "toolOutput": tool_output}],
        }
        for number, agents in enumerate([100, 100, 100, 100, 2000, 1])
    ]
    (tmp_path / "large.json").write_text(json.dumps(sessions))
    ids = [item["session_id"] for item in sessions]
    async with connect_client(serve(tmp_path)) as client:
        pages = await fetch_pages(client, "list_sessions")
        session_answer = await call_tool_checked(client, "get_session", session_id=ids[4])
        calls = await fetch_pages(client, "get_timeline", session_id=ids[0], limit=100)
        texts = await fetch_pages(client, "get_timeline", session_id=ids[5], call="t")
    assert [item["sessionId"] for item in flatten_pages(pages, "sessions")] == ids
    assert [len(page["sessions"]) for page in pages] == [3, 1, 1, 1]
    assert flatten_pages(pages, "cut") == ["/sessions/0/agents: the first 200 of 2,000 entries"]
    assert session_answer["cut"] == ["/session/agents: the first 50 of 2,000 entries"]
    positions = [call["position"] for page in calls for call in page["timeline"]["calls"]]
    assert positions == list(range(101))
    assert "".join(page["text"]["parts"][1]["text"] for page in texts) == tool_output


def test_a_cursor_is_refused_if_it_would_skip_or_repeat_an_item():
    def get_page(names, cursor):
        skills = [SkillTotals(name=name) for name in names]
        answer = SkillsResponse(skills=skills, sessions=1, warnings=[], total=len(names))
        return paginate_response(answer, "skills", lambda item: item.name, cursor, 2)

    cursor = get_page("abcd", None).next_cursor
    assert [item.name for item in get_page("badce", cursor).skills] == ["d", "c"]
    for changed in ("cabd", "bcd", "a"):
        with pytest.raises(InputError, match="start again"):
            get_page(changed, cursor)


async def test_no_content_refuses_the_timeline_and_quotes_nothing(serve):
    path = EXAMPLES / "no-agreement.json"
    async with connect_client(serve(path, content=False)) as client:
        assert "--no-content" in await get_tool_error(
            client, "get_timeline", session_id="no-agreement"
        )
        details = await get_tool_error(
            client, "get_session", session_id="no-agreement", part="details"
        )
        metrics = await call_tool_checked(client, "get_session", session_id="no-agreement")
    assert "--no-content" in details
    assert {item["metric"].get("reasoning", "") for item in metrics["items"]} == {""}


async def test_a_client_is_answered_while_the_files_are_read(serve, monkeypatch):
    read_allowed, original_refresh = threading.Event(), watched_files._View.refresh
    monkeypatch.setattr(
        watched_files._View,
        "refresh",
        lambda *args: read_allowed.wait() and original_refresh(*args),
    )
    monkeypatch.setattr(server, "_READINESS_TIMEOUT_SECONDS", 0.05)
    async with connect_client(serve(EXAMPLES / "no-protocol.json"), "legacy") as client:
        assert "still being read" in await get_tool_error(client, "list_sessions")
        read_allowed.set()
        while (await client.call_tool("list_sessions")).is_error:
            pass
        assert len((await call_tool_checked(client, "list_sessions"))["sessions"]) == 1


def test_a_call_needs_no_session_on_the_server(served_files):
    call = {"name": "list_metrics", "arguments": {"limit": 1}}
    response = served_files.post(
        "/mcp",
        json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call},
        headers={"Accept": "application/json, text/event-stream"},
    )
    assert "mcp-session-id" not in response.headers
    assert len(response.json()["result"]["structuredContent"]["metrics"]) == 1


async def test_a_token_is_needed_where_the_server_has_one(serve, tmp_path):
    web_server = serve(tmp_path, serve_token="made-up-token-of-this-test")
    assert web_server.post("/mcp", json={}).status_code == 401
    bearer = {"Authorization": "Bearer made-up-token-of-this-test"}
    async with connect_client(web_server, headers=bearer) as client:
        assert (await call_tool_checked(client, "list_metrics"))["metrics"]


async def test_on_stdio_only_messages_reach_stdout(plugin_directory, tmp_path):
    (tmp_path / "broken.json").write_text("{")
    (tmp_path / "s.json").write_text('{"session_id": "moody-stdio"}')
    (plugin_directory / "moody-stdio.talks").touch()
    program = StdioServerParameters(
        command=str(Path(sys.executable).with_name("cognition-protocols")),
        args=["mcp", str(tmp_path)],
        env=os.environ | {"PYTHONPATH": str(plugin_directory), "MOODS": str(plugin_directory)},
    )
    unexpected_messages = []

    async def record_message(message):
        unexpected_messages.append(message)

    async with Client(program, mode="legacy", message_handler=record_message) as client:
        while (result := await client.call_tool("list_sessions")).is_error:
            assert "still being read" in result.content[0].text
    listing = result.structured_content
    assert [item["protocolsActivated"] for item in listing["sessions"]] == [["moody"]]
    assert "broken.json" in listing["warnings"][0]
    assert listing["warningCodes"] == ["ReadError"]
    assert unexpected_messages == []
