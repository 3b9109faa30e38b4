"""A2A on a real API server, as the chart's ServiceAccount."""

import asyncio
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    SubscribeToTaskRequest,
    TaskState,
)
from a2a.utils import errors
from typer.testing import CliRunner

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.cli.main import app
from cognition_protocols.kube.client import connect
from cognition_protocols.kube.managed import resources as by_session
from cognition_protocols.kube.managed import tasks
from cognition_protocols.kube.managed.resources import SOURCE_LABEL
from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.sandbox.loopback import find_free_port
from cognition_protocols.serve import server
from tests.support.a2a import (
    call_rpc,
    get_data_part,
    make_a2a_request,
    make_params,
    open_a2a_client,
)
from tests.support.chart import prepare_component
from tests.support.graph import Graph
from tests.support.http_server import make_minimal_session, run_server, write_sessions
from tests.support.kube import Namespace, write_final_status
from tests.support.services import make_operator_service
from tests.support.waiting import wait_until

NON_BLOCKING = {"returnImmediately": True}


def get_state(task_or_event):
    return TaskState.Name(task_or_event.status.state).removeprefix("TASK_STATE_").lower()


def submit_task(web_server, session_id, **options):
    answer = call_rpc(
        web_server, "SendMessage", make_params(session_id, configuration=NON_BLOCKING, **options)
    )
    return answer["result"]["task"]


@contextmanager
def deploy_namespace(cluster, neo4j_server):
    """Yield a namespace whose `.serve(**variables)` starts a server as the chart's account."""
    namespace, graph = Namespace(cluster), Graph(neo4j_server.env)
    args, namespace.kubeconfig = prepare_component(cluster, "serve", namespace.name)
    assert f"--namespace={namespace.name}" in args

    @contextmanager
    def serve(content=True, **variables):
        variables = {f"COGNITION_PROTOCOLS_{name}": value for name, value in variables.items()}
        with ExitStack() as stack:
            with mock.patch.dict("os.environ", variables, KUBECONFIG=str(namespace.kubeconfig)):
                server_context = run_server(
                    graph=graph, content=content, serve_namespace=namespace.name
                )
                web_server = stack.enter_context(server_context)
            yield web_server

    namespace.serve = serve
    yield namespace
    graph.close()
    namespace.delete()


@pytest.fixture(scope="module")
def operator_namespace(cluster, neo4j_server, plugin_directory, tmp_path_factory):
    """A namespace with an operator, and a server as `.web_server`."""
    env = neo4j_server.env | {"PYTHONPATH": str(plugin_directory), "MOODS": str(plugin_directory)}
    directory = tmp_path_factory.mktemp("operator")
    with (
        deploy_namespace(cluster, neo4j_server) as namespace,
        make_operator_service(cluster, directory, env, namespace.name),
        namespace.serve() as namespace.web_server,
    ):
        yield namespace


@pytest.fixture(scope="module")
def _idle_namespace(cluster, neo4j_server):
    with deploy_namespace(cluster, neo4j_server) as namespace:
        yield namespace


@pytest.fixture
def idle_namespace(_idle_namespace):
    """An empty namespace with no operator, so tasks stay as the test leaves them."""
    yield _idle_namespace
    _idle_namespace.delete()


async def test_a_repeated_message_creates_one_analysis(operator_namespace, graph):
    graph.load(generate_session("a2a/run, 1", EXAMPLES["no-agreement"]))
    a2a_request = make_a2a_request({"data": {"sessionId": "a2a/run, 1"}})
    async with open_a2a_client(operator_namespace.web_server, streaming=False) as client:

        async def send():
            return (await anext(client.send_message(a2a_request))).task

        first, second = await asyncio.gather(send(), send())
        assert first == second == await send() == await client.get_task(GetTaskRequest(id=first.id))
        with pytest.raises(errors.InvalidParamsError, match="send a new one"):
            await anext(
                client.send_message(
                    make_a2a_request("other", messageId=a2a_request.message.message_id)
                )
            )
        with pytest.raises(errors.TaskNotCancelableError, match="completed"):
            await client.cancel_task(CancelTaskRequest(id=first.id))
        with pytest.raises(errors.UnsupportedOperationError, match="one message"):
            await anext(client.send_message(make_a2a_request("more", taskId=first.id)))
    assert get_state(first) == "completed"
    assert get_data_part(first.artifacts[0]) == operator_namespace.web_server.json(
        "/api/v1/sessions/a2a%2Frun%2C%201"
    )
    assert get_data_part(first.artifacts[0])["protocolsActivated"] == ["concord"]
    resources = [
        r for r in operator_namespace.all().values() if r["spec"]["sessionId"] == "a2a/run, 1"
    ]
    assert [(r["metadata"]["name"], r["metadata"]["generation"]) for r in resources] == [
        (first.id, 1)
    ]

    assert "changed" not in first.status.message.parts[0].text
    graph.load(generate_session("a2a/run, 1", EXAMPLES["never-used"]))
    stale_task = call_rpc(operator_namespace.web_server, "GetTask", {"id": first.id})["result"]
    text, data = stale_task["artifacts"][0]["parts"]
    assert "the session has changed" in stale_task["status"]["message"]["parts"][0]["text"]
    assert (text["text"].count("the session has changed"), data["data"]["stale"]) == (1, True)


async def test_a_stream_can_be_resumed_on_another_server(operator_namespace, make_faulty_session):
    session = make_faulty_session("hangs")
    with operator_namespace.serve() as first:
        async with open_a2a_client(first) as client:
            stream = client.send_message(make_a2a_request(session.id))
            task = (await anext(stream)).task
            if get_state(task) == "submitted":
                assert get_state((await anext(stream)).status_update) == "working"
            await stream.aclose()
    async with open_a2a_client(operator_namespace.web_server) as client:
        stream = client.subscribe(SubscribeToTaskRequest(id=task.id))
        resumed_task = (await anext(stream)).task
        session.clear_faults()
        result, end = [event async for event in stream]
        with pytest.raises(errors.UnsupportedOperationError, match="use GetTask"):
            await anext(client.subscribe(SubscribeToTaskRequest(id=task.id)))
    assert (get_state(resumed_task), resumed_task.context_id) == ("working", task.context_id)
    assert get_data_part(result.artifact_update.artifact)["protocolsActivated"] == ["moody"]
    assert get_state(end.status_update) == "completed"


async def test_cancel_stops_the_attempt_and_ends_the_streams(
    operator_namespace, make_faulty_session
):
    session = make_faulty_session("hangs")
    task = submit_task(operator_namespace.web_server, session.id)
    wait_until(session.get_parent_pids)
    async with open_a2a_client(operator_namespace.web_server) as client:
        stream = client.subscribe(SubscribeToTaskRequest(id=task["id"]))
        assert get_state((await anext(stream)).task) == "working"
        canceled = await client.cancel_task(CancelTaskRequest(id=task["id"]))
        assert [get_state(event.status_update) async for event in stream] == ["canceled"]
        operator_namespace.wait(task["id"], "Suspended")
        assert await client.cancel_task(CancelTaskRequest(id=task["id"])) == canceled
    assert get_state(canceled) == "canceled"
    wait_until(lambda: not session.list_live_pids())


def test_a_failed_task_has_its_reason_and_partial_results(operator_namespace, make_faulty_session):
    session = make_faulty_session("evaluator-raises")
    broken = submit_task(operator_namespace.web_server, session.id)
    absent = call_rpc(operator_namespace.web_server, "SendMessage", make_params("absent"))[
        "result"
    ]["task"]
    assert absent["status"]["state"] == "TASK_STATE_FAILED"
    assert absent["metadata"] == {"sessionId": "absent", "reason": "SessionNotFound"}
    assert "artifacts" not in absent
    operator_namespace.wait(broken["id"], "Failed")
    failed_task = call_rpc(operator_namespace.web_server, "GetTask", {"id": broken["id"]})["result"]
    assert "bad mood" in failed_task["status"]["message"]["parts"][0]["text"]
    assert failed_task["artifacts"][0]["parts"][1]["data"]["protocolsActivated"] == ["moody"]
    with operator_namespace.serve(content=False) as no_content_server:
        assert "bad mood" not in str(
            call_rpc(no_content_server, "GetTask", {"id": broken["id"]})["result"]
        )


async def test_tasks_are_paginated_by_descending_update_time(idle_namespace):
    idle_namespace.create("not-a-task")
    with idle_namespace.serve() as web_server:
        ids = [submit_task(web_server, f"s{n}", contextId=f"talk {n % 2}")["id"] for n in range(5)]
        async with open_a2a_client(web_server) as client:

            async def list_task_ids(**filters):
                page = await client.list_tasks(ListTasksRequest(**filters))
                return [task.id for task in page.tasks], page

            times = [
                (await client.cancel_task(CancelTaskRequest(id=ids[n]))).status.timestamp
                for n in (3, 0, 1)
            ]
            first, page = await list_task_ids(page_size=3)
            assert (first, page.total_size) == ([ids[1], ids[0], ids[3]], 5)
            idle_namespace.delete(ids[3])
            rest, page = await list_task_ids(page_size=3, page_token=page.next_page_token)
            assert (set(rest), page.next_page_token) == ({ids[2], ids[4]}, "")
            assert (await list_task_ids(context_id="talk 1"))[0] == [ids[1]]
            assert (await list_task_ids(status=TaskState.TASK_STATE_SUBMITTED))[0] == rest
            assert (await list_task_ids(status_timestamp_after=times[1]))[0] == [ids[1], ids[0]]


async def test_shutdown_tells_a_blocked_caller_to_retry(idle_namespace, monkeypatch):
    monkeypatch.setattr(server, "_DRAIN_SECONDS", 0.1)
    with ExitStack() as stack:
        async with open_a2a_client(
            stack.enter_context(idle_namespace.serve()), streaming=False
        ) as client:
            pending_response = asyncio.ensure_future(
                anext(client.send_message(make_a2a_request("s")))
            )
            await asyncio.to_thread(wait_until, idle_namespace.all)
            await asyncio.to_thread(stack.close)
            with pytest.raises(errors.InternalError, match="send the same message again"):
                await pending_response


def test_a_stalled_watch_fails_the_liveness_probes(idle_namespace, monkeypatch):
    address = f"127.0.0.1:{find_free_port()}"
    with idle_namespace.serve(MONITORING_ADDRESS=address) as web_server:
        probes = "/healthz", f"http://{address}/healthz"
        assert [web_server.get(probe).status_code for probe in probes] == [200, 200]
        monkeypatch.setattr("cognition_protocols.kube.client._MAX_MISSED_PERIODS", -1)
        assert [web_server.get(probe).status_code for probe in probes] == [503, 503]


def test_an_analysis_not_created_by_a2a_is_not_a_task(idle_namespace):
    with idle_namespace.serve() as web_server:
        unmanaged_name = submit_task(web_server, "s", messageId="m")["id"]
        prefix = "/apis/protocols.cognition.io/v1alpha1"
        path = f"{prefix}/namespaces/{idle_namespace.name}/protocolanalyses"
        idle_namespace.request(
            "PATCH", f"{path}/{unmanaged_name}", {"metadata": {"labels": {SOURCE_LABEL: "me"}}}
        )
        names = [
            unmanaged_name,
            idle_namespace.create("s"),
            "",
            "../leases",
            f"{unmanaged_name}/status",
        ]
        before = idle_namespace.all()
        for method in ("GetTask", "CancelTask", "SubscribeToTask"):
            assert {
                call_rpc(web_server, method, {"id": name})["error"]["code"] for name in names
            } == {-32001}
        assert (
            call_rpc(web_server, "SendMessage", make_params("s", messageId="m"))["error"]["code"]
            == -32602
        )
    assert idle_namespace.all() == before


def test_unfinished_tasks_are_limited_and_finished_tasks_are_deleted(idle_namespace, monkeypatch):
    monkeypatch.setattr(tasks, "_CAPACITY_TIMEOUT_SECONDS", 1)
    with idle_namespace.serve(MAX_UNFINISHED="2", KEEP_SUCCEEDED_SECONDS="0") as web_server:
        canceled, finished = (
            submit_task(web_server, "a", messageId="m"),
            submit_task(web_server, "b"),
        )
        error_message = call_rpc(web_server, "SendMessage", make_params("c"))["error"]["message"]
        assert "the limit is 2 (COGNITION_PROTOCOLS_MAX_UNFINISHED)" in error_message
        assert submit_task(web_server, "a", messageId="m") == canceled
        call_rpc(web_server, "CancelTask", {"id": canceled["id"]})
        write_final_status(idle_namespace.cluster, idle_namespace.get(finished["id"]))
        wait_until(lambda: call_rpc(web_server, "ListTasks", {})["result"]["totalSize"] == 0)
        assert submit_task(web_server, "c")["status"]["state"] == "TASK_STATE_SUBMITTED"


async def test_a_completed_task_is_reopened_when_load_changes_its_session(
    idle_namespace, graph, tmp_path
):
    graph.load(make_minimal_session("changed"))
    file = write_sessions(tmp_path / "sessions.jsonl", [make_minimal_session("changed", tokens=20)])
    with idle_namespace.serve() as web_server:
        completed, canceled = submit_task(web_server, "changed"), submit_task(web_server, "changed")
        write_final_status(idle_namespace.cluster, idle_namespace.get(completed["id"]))
        call_rpc(web_server, "CancelTask", {"id": canceled["id"]})

        def get_states():
            answers = (
                call_rpc(web_server, "GetTask", {"id": task["id"]})
                for task in (completed, canceled)
            )
            return [answer["result"]["status"]["state"] for answer in answers]

        assert get_states() == ["TASK_STATE_COMPLETED", "TASK_STATE_CANCELED"]
        env = graph.env | {"KUBECONFIG": str(idle_namespace.kubeconfig)}
        result = await asyncio.to_thread(CliRunner().invoke, app, ["load", str(file)], env=env)
        assert result.exit_code == 0, result.stderr
        assert get_states() == ["TASK_STATE_SUBMITTED", "TASK_STATE_CANCELED"]


async def test_a_task_is_deleted_with_its_session(idle_namespace, graph, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(idle_namespace.kubeconfig))
    with idle_namespace.serve() as web_server:
        async with open_a2a_client(web_server) as client, connect() as cluster:
            stream = client.send_message(make_a2a_request("to-forget"))
            task, other = (await anext(stream)).task, idle_namespace.create("to-forget")
            analyses = await by_session.find_analyses(cluster, [idle_namespace.name], ["to-forget"])
            assert {key.name for key in analyses["to-forget"]} == {other, task.id}
            forget_arguments = ["forget", "to-forget", "--namespace", idle_namespace.name]
            result = await asyncio.to_thread(
                CliRunner().invoke, app, forget_arguments, env=graph.env
            )
            assert f"erased ProtocolAnalysis {idle_namespace.name}/{task.id}" in result.stdout, (
                result.stderr
            )
            with pytest.raises(errors.TaskNotFoundError, match="deleted before it ended"):
                await anext(stream)


async def test_the_charts_account_may_create_tasks_only_in_its_namespace(
    idle_namespace, monkeypatch
):
    monkeypatch.setenv("KUBECONFIG", str(idle_namespace.kubeconfig))
    with pytest.raises(DependencyError, match="may not create, get, list, watch, patch, delete"):
        await tasks.open_task_manager("default").__aenter__()
