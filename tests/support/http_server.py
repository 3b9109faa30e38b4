"""The real server on a loopback port, on a thread of the test's own process."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread

import httpx

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.queries.stores import Graph as GraphRepository
from cognition_protocols.queries.watched_files import WatchedFiles
from cognition_protocols.serve.server import Server
from cognition_protocols.serve.settings import ServeSettings
from cognition_protocols.storage.neo4j.store import GraphStore


class ServerClient(httpx.Client):
    """An HTTP client with `.url` and `.repository`. It sends no token by default."""

    def __init__(self, url, repository):
        super().__init__(base_url=url, trust_env=False, timeout=120)
        self.url, self.repository = url, repository

    def json(self, path, **parameters):
        """GET `path`, assert status 200, and return the JSON body."""
        response = self.get(path, params=parameters or None)
        assert response.status_code == 200, response.text
        return response.json()


@contextmanager
def run_server(
    *paths,
    graph=None,
    repository=None,
    content=True,
    options=None,
    monitors=frozendict(),
    **settings,
):
    """Serve paths, the `graph` fixture or `repository`. `settings` are fields of `ServeSettings`.

    Authentication is disabled unless `settings` include a token.
    """
    settings.setdefault("serve_auth", "serve_token" in settings or "serve_token_file" in settings)
    if graph:
        repository = GraphRepository(graph.settings, content=content)
    elif not repository:
        repository = WatchedFiles(paths, content=content, poll_seconds=0.1, **(options or {}))
    server = Server(
        repository, ServeSettings.load(serve_port=0, serve_content=content, **settings), monitors
    )
    thread = Thread(target=server.run_until_stopped, daemon=True)
    thread.start()
    try:
        while not server.started:
            assert thread.is_alive(), "the server did not start"
            time.sleep(0.01)
        with ServerClient(server.url, repository) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


def get_problem_detail(response, status):
    """Assert that `response` is an RFC 9457 problem with `status`, and return its detail."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]


def write_sessions(file, sessions):
    """Write `sessions` to `file` atomically, so that a server never reads a partial file."""
    file.parent.mkdir(exist_ok=True)
    temporary_path = file.with_name(".draft")
    temporary_path.write_text("\n".join(map(json.dumps, sessions)), encoding="utf-8")
    temporary_path.replace(file)
    return file


def make_minimal_session(session_id, tokens=10, **labels):
    """Build a synthetic session with one model call."""
    call = {"agentName": "lead", "startTime": 1.79e9, "endTime": 1.79e9 + 1, "inputContent": "hi"}
    call |= {"promptTokenCount": tokens, "completionTokenCount": 1}
    return {"session_id": session_id, "labels": labels, "llm_spans": [call]}


def load_and_analyze(graph, sessions, totals=None):
    """Load the dicts of session files into the graph, and analyse them as the operator would."""

    async def analyze_sessions():
        pipeline = Pipeline.from_environment()
        async with GraphStore(graph.settings, totals=totals) as store:
            for session in sessions:
                await pipeline.run(store, session["session_id"])

    graph.load(*sessions)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, analyze_sessions()).result()
