"""`export`, from each store."""

import asyncio
import json
import stat

import pytest

from cognition_protocols.intake.local_analyses import lock_analyzer
from cognition_protocols.sandbox.examples.otlp import build_export_request
from cognition_protocols.session import LLMCall, Session, Usage, parse_context
from cognition_protocols.storage.annotations import Annotations
from tests.storage.test_spans_contract import make_call
from tests.support.command import run_cli
from tests.support.in_process_intake import (
    analyze_stored,
    expire_everything,
    read_report,
    receive_request,
    receive_spans,
)
from tests.support.otlp import generate_spans, run_analyze
from tests.traces.builders import build_chat_span


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "exported" / "sessions"


@pytest.fixture
def run_export(request, store, output_directory):
    if hasattr(store, "path"):
        flags, env = ["--data", store.path.parent], {}
    else:
        flags, env = [], request.getfixturevalue("neo4j_server").env
    return lambda *args: run_cli("export", "-o", output_directory, *flags, *args, env=env)


def list_exported_ids(directory):
    return sorted(json.loads(path.read_text())["session_id"] for path in directory.iterdir())


async def test_the_files_give_the_stored_results(store, run_export, output_directory):
    await receive_request(store, build_export_request(generate_spans("both-protocols", "s1")[1]))
    for digit in "12":
        span = build_chat_span(digit * 16, "", {"session.id": "s2"}, trace=digit * 32)
        await receive_spans(store, span, resource={"service.version": digit})
    await store.load_session(Session("s3", warnings=["a reader's warning"], scores={"reward": 0}))
    update = Annotations(scores={"reward": 1}, notes={"reward": "merged"}, labels={"team": "a"})
    await store.annotate_session("s1", update)
    for session_id in ("s1", "s2", "s3"):
        await analyze_stored(store, session_id)

    assert run_export().returncode == 0

    exported = run_analyze(output_directory)
    for session_id in ("s1", "s2", "s3"):
        stored = await read_report(store, session_id)
        assert exported[session_id] == json.loads(stored.model_dump_json())
    assert (exported["s1"]["scores"], exported["s1"]["labels"]["team"]) == ({"reward": 1}, "a")
    assert exported["s2"]["mixedLabels"] == {"service.version": ["1", "2"]}
    assert exported["s1"]["scoreNotes"] == {"reward": "merged"}


async def test_load_restores_the_notes_of_scores(sqlite_factory, tmp_path):
    document = {"session_id": "s1", "scores": {"a": 1}, "scoreNotes": {"a": "why", "b": "no score"}}
    (path := tmp_path / "s1.json").write_text(json.dumps(document))
    async with sqlite_factory() as store:
        # As if a server were running, so that `load` starts no analysis.
        with lock_analyzer(store.path.parent):
            process = await asyncio.to_thread(run_cli, "load", path, "--data", store.path.parent)

        assert process.returncode == 0
        assert (await store.read_conversation("s1")).score_notes == {"a": "why"}


async def test_a_call_keeps_what_its_price_depends_on(store, run_export, output_directory):
    attributes = {
        "session.id": "s1",
        "gen_ai.response.service_tier": "batch",
        "server.address": "openrouter.ai",
        "gen_ai.usage.cache_creation.ephemeral_1h_input_tokens": 4,
        "gen_ai.usage.audio.input_tokens": 3,
    }
    await receive_spans(store, build_chat_span("a" * 16, "", attributes))
    await analyze_stored(store, "s1")

    assert run_export().returncode == 0

    (path,) = output_directory.iterdir()
    for session in (
        await store.read_conversation("s1"),
        parse_context(json.loads(path.read_text())),
    ):
        (call,) = session.llm_calls
        assert (call.service_tier, call.server_address) == ("batch", "openrouter.ai")
        assert call.usage == Usage(10, 2, cache_write=4, cache_write_1h=4, audio_prompt=3)


async def test_any_session_id_gets_a_private_file_of_its_own(store, run_export, output_directory):
    session_ids = sorted(["../outside", "/absolute", ".", "-", "a", "A", "a/", "x" * 512, "日本"])
    for session_id in session_ids:
        await store.load_session(Session(session_id, llm_calls=[LLMCall(input="text")]))

    assert run_export().returncode == 0

    assert list(output_directory.parent.iterdir()) == [output_directory]
    assert list_exported_ids(output_directory) == session_ids
    paths = list(output_directory.iterdir())
    assert len({path.name.lower() for path in paths}) == len(session_ids)
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}


async def test_filters_select_and_missing_content_is_reported(store, run_export, output_directory):
    await receive_spans(store, make_call("a", "expired"))
    await expire_everything(store)
    for team in "ab":
        await store.load_session(Session(team, labels={"team": team}))
        await analyze_stored(store, team)

    assert run_export("--where", "team=b").returncode == 0
    assert list_exported_ids(output_directory) == ["b"]

    named = run_export("a", "expired", "unknown")
    assert (named.returncode, named.stderr.count("error: cannot export")) == (2, 2)
    assert list_exported_ids(output_directory) == ["a", "b"]

    everything = run_export()
    assert everything.returncode == 0
    assert "left out 1 session whose content has expired" in everything.stderr
