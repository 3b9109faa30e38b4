"""Files that change while they are served."""

import asyncio
import os
import signal
import subprocess

import httpx
import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import InputError
from cognition_protocols.queries.watched_files import WatchedFiles
from cognition_protocols.results.comparison.model import INCOMPLETE_WARNING
from cognition_protocols.sandbox.stack import COMMAND
from tests.support.command import EXAMPLES
from tests.support.http_server import get_problem_detail, make_minimal_session, write_sessions
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_file_changes_are_detected_and_only_changed_sessions_are_analysed(
    serve, tmp_path, monkeypatch
):
    analysed, analyze = [], Pipeline.analyze

    def record_and_analyze(self, session, *args, **options):
        analysed.append(session.id)
        return analyze(self, session, *args, **options)

    def get_tokens_by_session():
        sessions = server.json("/api/v1/sessions")["sessions"]
        return {session["sessionId"]: session["counts"]["inputTokens"] for session in sessions}

    monkeypatch.setattr(Pipeline, "analyze", record_and_analyze)
    server = serve(tmp_path)
    assert "contains no files" in server.json("/api/v1/sessions")["warnings"][0]

    write_sessions(
        tmp_path / "one.jsonl",
        [
            make_minimal_session("a", 1, v="1"),
            make_minimal_session("b", 2),
            make_minimal_session("c", 3),
        ],
    )
    wait_until(lambda: get_tokens_by_session() == {"a": 1, "b": 2, "c": 3})

    (tmp_path / "bad.json").write_text("{oops")
    write_sessions(
        tmp_path / "one.jsonl",
        [make_minimal_session("a", 1, v="1"), make_minimal_session("b", 5, v="2")],
    )
    wait_until(lambda: get_tokens_by_session() == {"a": 1, "b": 5})
    assert sorted(analysed) == ["a", "b", "b", "c"]
    assert get_problem_detail(server.get("/api/v1/sessions/c"), 404)
    assert "bad.json" in server.json("/api/v1/sessions")["warnings"][0]
    assert server.json("/api/v1/compare", by="v")["warnings"][0] == INCOMPLETE_WARNING

    (tmp_path / "bad.json").unlink()
    wait_until(lambda: server.json("/api/v1/sessions")["warnings"] == [])
    assert len(analysed) == 4


def test_paths_are_groups_even_where_they_share_session_ids(serve, tmp_path):
    for directory_name, tokens in (("before", 100), ("after", 300)):
        sessions = [
            make_minimal_session(f"task-{number}", tokens + number**2) for number in range(4)
        ]
        write_sessions(tmp_path / directory_name / "all.jsonl", sessions)
    server = serve(tmp_path / "before", tmp_path / "after")
    query = {"by": "path", "pair-by": "sessionId", "measure": "tokens"}

    (comparison,) = server.json("/api/v1/compare", **query)["comparisons"]
    assert (comparison["group"], comparison["difference"]) == (str(tmp_path / "after"), 200)
    reversed_report = server.json("/api/v1/compare", **query, baseline=f"{tmp_path}/after/")
    assert reversed_report["comparisons"][0]["difference"] == -200


async def test_get_session_returns_a_complete_copy_to_each_caller():
    async with WatchedFiles(EXAMPLES / "no-agreement.json") as repository:
        result, first, second = await asyncio.gather(
            repository.get_result("no-agreement"),
            *(repository.get_session("no-agreement") for _ in "12"),
        )
    assert len(first.llm_calls) == result.counts.llm_calls
    assert first.size == second.size > 10_000
    assert first is not second


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [("-", "only once"), (os.devnull, "only once"), ("absent", "no such file")],
)
def test_a_path_that_cannot_be_read_again_is_refused(path, expected_message):
    with pytest.raises(InputError, match=expected_message):
        WatchedFiles(path)


def test_the_command_generates_a_token_prints_a_sign_in_link_and_ends_cleanly():
    command = [*COMMAND, "serve", EXAMPLES / "no-protocol.json", "--port=0", "--label=team=a"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            link = server.stderr.readline().split()[-1]
            path = "/api/v1/sessions/no-protocol"
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
                assert client.get(path).status_code == 401
                headers = {"Authorization": f"Bearer {link.partition('?token=')[2]}"}
                assert client.get(path, headers=headers).status_code == 200
                assert client.get(link).status_code == 303
                assert client.get(path).json()["labels"]["team"] == "a"
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()
