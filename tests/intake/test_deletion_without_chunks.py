"""Sessions whose traces the intake does not hold, because they expired or were loaded."""

import json

import pytest

from tests.support.command import run_cli
from tests.support.in_process_intake import (
    analyze_stored,
    expire_everything,
    get_contents_without_tombstones,
    make_request,
    receive_records,
    receive_request,
)
from tests.traces.builders import build_chat_span


def make_turn(number, environment, session_id="s1"):
    attributes = {"session.id": session_id}
    call = build_chat_span(f"{number}" * 16, "", attributes, (number, 1), trace=f"{number}" * 32)
    return make_request(call, resource={"deployment.environment.name": environment})


def load_requests(graph, requests):
    stdin = "\n".join(map(json.dumps, requests))
    assert run_cli("load", "-", stdin=stdin, env=graph.env).returncode == 0


def list_session_ids(graph):
    return [row["id"] for row in graph.query("MATCH (s:Session) RETURN s.id AS id ORDER BY id")]


@pytest.mark.parametrize("second_environment", ["prod", "staging"])
@pytest.mark.parametrize("source", ["loaded", "expired"])
async def test_forget_covers_every_trace_and_environment(
    connection, graph, source, second_environment
):
    requests = [make_turn(1, "prod"), make_turn(2, second_environment), make_turn(3, "prod")]
    if source == "loaded":
        load_requests(graph, requests)
    else:
        for request in requests:
            await receive_request(connection, request)
        for session_id in list_session_ids(graph):
            await analyze_stored(connection, session_id)
        await expire_everything(connection)

    assert run_cli("forget", "s1", env=graph.env).returncode == 0
    for request in requests:
        await receive_request(connection, request)

    assert get_contents_without_tombstones(graph) == ([], [])


def test_forget_keeps_a_session_whose_own_id_has_the_separator(graph):
    load_requests(graph, [make_turn(1, "prod"), make_turn(2, "prod", "s1@prod")])

    assert run_cli("forget", "s1", env=graph.env).returncode == 0

    assert list_session_ids(graph) == ["s1@prod"]


async def test_a_received_session_that_an_earlier_load_replaced_is_rebuilt(connection, graph):
    await receive_request(connection, make_turn(1, "prod"))
    # Without receivedAt, `load` replaces the received calls, as it did in release 0.2.0.
    graph.query("MATCH (marker:CognitionLoad) REMOVE marker.receivedAt")
    graph.load({"session_id": "s1", "labels": {"team": "shop"}})
    assert not (await connection.read("s1")).session.llm_calls

    await connection.warm_up()
    await receive_records(connection, [])

    session = (await connection.read("s1")).session
    assert (len(session.llm_calls), session.labels["team"]) == (1, "shop")
    await connection.warm_up()
    assert await connection.lease_due_sessions(1) == []
