"""Services and environments that use the same session id, in files and in the intake."""

import json

import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.session import Session
from cognition_protocols.storage.neo4j.session_writer import load_session
from tests.support.command import run_cli
from tests.support.in_process_intake import (
    analyze_stored,
    expire_everything,
    get_contents_without_tombstones,
    make_request,
    receive_request,
    receive_spans,
)
from tests.traces.builders import (
    build_agent_span,
    build_chat_span,
    build_client_span,
    build_framework_span,
)

ENVIRONMENT = "deployment.environment.name"


def make_turn(number, resource):
    call = build_chat_span(
        f"{number}" * 16, "", {"session.id": "s1"}, (number, 1), trace=f"{number}" * 32
    )
    return make_request(call, resource=resource)


SERVICES = [make_turn(1, {"service.name": "shop"}), make_turn(2, {"service.name": "search"})]
ENVIRONMENTS = [
    make_turn(1, {ENVIRONMENT: "prod"}),
    make_turn(2, {"deployment.environment": "staging"}),
    make_turn(4, {ENVIRONMENT: "prod"}),
]


def read_results(*arguments, documents=(), env=None):
    stdin = "\n".join(map(json.dumps, documents))
    process = run_cli(*arguments, "--format=json", stdin=stdin, env=env)
    assert process.returncode == 0, process.stderr
    return {result["sessionId"]: result for result in json.loads(process.stdout)["sessions"]}


def list_session_ids(graph):
    return [row["id"] for row in graph.query("MATCH (s:Session) RETURN s.id AS id ORDER BY id")]


@pytest.mark.parametrize("service", ["shop", "search"])
@pytest.mark.parametrize("key", [None, "labels", "resource"])
def test_a_session_of_two_services_is_found_by_either(service, key):
    session_files = [{"session_id": "s1", key: {"service.name": n}} for n in ("shop", "search")]
    documents = session_files if key else SERVICES

    results = read_results("analyze", "-", f"--where=service.name={service}", documents=documents)

    assert "service.name" not in results["s1"]["labels"]
    assert results["s1"]["mixedLabels"] == {"service.name": ["search", "shop"]}
    assert "differ in the label 'service.name'" in results["s1"]["caveats"][0]


def test_attributes_that_are_not_labels_may_differ():
    documents = [make_turn(number, {"process.pid": number}) for number in (1, 2)]
    assert "mixedLabels" not in read_results("analyze", "-", documents=documents)["s1"]


def test_each_environment_in_files_is_a_session():
    results = read_results("analyze", "-", documents=ENVIRONMENTS)

    assert {
        session_id: (result["labels"][ENVIRONMENT], result["counts"]["inputTokens"])
        for session_id, result in results.items()
    } == {"s1@prod": ("prod", 5), "s1@staging": ("staging", 2)}


@pytest.mark.parametrize("requests", [SERVICES, ENVIRONMENTS, ENVIRONMENTS[::-1]])
async def test_the_intake_agrees_with_files(connection, graph, requests):
    for request in requests:
        await receive_request(connection, request)
    for session_id in list_session_ids(graph):
        await analyze_stored(connection, session_id)

    assert read_results("report", env=graph.env) == read_results("analyze", "-", documents=requests)
    if requests is SERVICES:
        for service in ("shop", "search"):
            assert "s1" in read_results("report", f"--where=service.name={service}", env=graph.env)


async def test_one_environment_or_all_can_be_forgotten(connection, graph):
    for request in ENVIRONMENTS:
        await receive_request(connection, request)

    assert run_cli("forget", "s1@staging", env=graph.env).returncode == 0
    await receive_request(connection, ENVIRONMENTS[1])
    assert list_session_ids(graph) == ["s1@prod"]

    assert run_cli("forget", "s1", env=graph.env).returncode == 0
    assert get_contents_without_tombstones(graph) == ([], [])


async def test_a_client_s_trace_joins_its_environment(connection):
    await receive_request(connection, ENVIRONMENTS[1])
    root_span = build_agent_span("a" * 16, "", "lead", {"session.id": "s1"})
    await receive_spans(
        connection,
        root_span,
        build_framework_span(1, "a" * 16),
        build_client_span(1, trace="c" * 32),
        resource={ENVIRONMENT: "prod"},
    )

    assert len((await connection.read("s1@prod")).session.llm_calls) == 1


async def test_an_expired_session_is_not_resumed_by_another_environment(connection, graph):
    await receive_request(connection, ENVIRONMENTS[0])
    await expire_everything(connection)

    for request in ENVIRONMENTS[1:]:
        await receive_request(connection, request)

    assert list_session_ids(graph) == ["s1", "s1@staging"]
    assert (await analyze_stored(connection, "s1")).counts.input_tokens == 5
    with pytest.raises(InputError, match="'prod', and the file is from 'staging'"):
        await load_session(connection, Session("s1", labels={ENVIRONMENT: "staging"}))
