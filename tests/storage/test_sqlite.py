"""What only the embedded store promises: a private file, a format version and real erasure."""

import sqlite3
import stat
from contextlib import closing

import pytest

from cognition_protocols.base.errors import DependencyError, InputError
from cognition_protocols.evaluation import Verdict
from cognition_protocols.results.filters import Selection
from cognition_protocols.session import Session
from cognition_protocols.storage.model import Schedule
from cognition_protocols.storage.sqlite import spans
from cognition_protocols.storage.sqlite.database import FORMAT_VERSION
from cognition_protocols.storage.sqlite.store import SqliteStore
from tests.storage.test_revisions_contract import build_definition, build_pipeline, store_session
from tests.storage.test_spans_contract import forget_session, make_call, make_chunk
from tests.support.in_process_intake import analyze_stored, expire_everything, receive_spans


def read_files(directory):
    return b"".join(path.read_bytes() for path in sorted(directory.iterdir()))


def execute_sql(path, statement):
    with closing(sqlite3.connect(path, autocommit=True)) as db:
        return db.execute(statement).fetchall()


async def test_the_directory_and_all_its_files_are_private(sqlite_factory):
    async with sqlite_factory() as store:
        await store.load_session(Session("s1"))
        directory = store.path.parent
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())]

    assert modes == [0o700, 0o600, 0o600, 0o600]
    assert list(directory.iterdir()) == [store.path]


async def test_a_missing_store_is_refused_and_not_created(tmp_path):
    with pytest.raises(InputError, match="contains no store"):
        async with SqliteStore(tmp_path / "misspelt"):
            pass
    assert not (tmp_path / "misspelt").exists()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (f"PRAGMA user_version = {FORMAT_VERSION + 1}", f"has format {FORMAT_VERSION + 1}, and"),
        ("PRAGMA application_id = 1", "another program's database"),
    ],
)
async def test_an_unknown_format_is_refused_unchanged(sqlite_factory, statement, message):
    async with sqlite_factory() as store:
        await store.load_session(Session("s1"))
    execute_sql(store.path, statement)
    before = read_files(store.path.parent)

    with pytest.raises(InputError, match=message):
        async with sqlite_factory():
            pass
    assert read_files(store.path.parent) == before


async def test_a_file_that_is_not_a_database_is_refused(tmp_path):
    (tmp_path / "store.sqlite").write_text("not a database " * 100)
    with pytest.raises(DependencyError, match=r"store\.sqlite: file is not a database"):
        async with SqliteStore(tmp_path):
            pass


async def test_forgetting_erases_the_bytes_while_another_connection_is_open(sqlite_factory):
    async with sqlite_factory() as server:
        await receive_spans(server, make_call("a", "forgotten-id"))
        await receive_spans(server, make_call("b", "retained-id", trace="2" * 32))
        for session_id in ("forgotten-id", "retained-id"):
            await analyze_stored(server, session_id)
        (chunk,), _ = await server.read_chunks("forgotten-id")
        assert chunk in read_files(server.path.parent)

        async with sqlite_factory() as command:
            await forget_session(command, "forgotten-id")

        assert await server.count_results(Selection()) == 1
        stored_bytes = read_files(server.path.parent)
    assert chunk not in stored_bytes
    assert (b"forgotten-id" in stored_bytes, b"retained-id" in stored_bytes) == (False, True)


async def test_expiry_erases_the_bytes(sqlite_factory):
    async with sqlite_factory() as store:
        await receive_spans(store, make_call("a"))
        contents = execute_sql(store.path, "SELECT data FROM chunks UNION SELECT data FROM sources")
        assert [data in read_files(store.path.parent) for (data,) in contents] == [True, True]

        await expire_everything(store)

        assert [data in read_files(store.path.parent) for (data,) in contents] == [False, False]


async def test_early_builds_follow_new_records_at_growing_intervals(sqlite_factory, monkeypatch):
    build_times, schedule = [], Schedule(quiet_seconds=30, max_delay_seconds=600)
    async with sqlite_factory(builds_early=True) as store:
        for second in range(1, 141):
            monkeypatch.setattr(spans, "get_time_ms", lambda second=second: second * 1000)
            if second <= 100:
                await store.store_chunks([make_chunk(bytes([second]))], schedule)
            for lease in await store.lease_due_sessions(1):
                build_times.append(second)
                await store.finish_build(lease, "fingerprint", schedule)

    assert build_times[:4] == [1, 2, 3, 4]
    # A build's cost is proportional to the records so far. Building each second would cost 5,050.
    assert sum(time for time in build_times if time <= 100) < 7 * 100
    # One build covers the last records, and one finds the session quiet.
    assert [time == 130 for time in build_times if time >= 100] == [False, True]


async def test_a_change_during_an_analysis_keeps_the_session_queued(sqlite_factory):
    async with sqlite_factory() as store:
        await store.load_session(Session("s1"))
        (first,) = await store.list_due_analyses(10, ())
        await store.load_session(Session("s1", labels={"team": "a"}))
        await store.finish_analysis(first)

        (second,) = await store.list_due_analyses(10, ())
        await store.fail_analysis(second, retry_seconds=3600)
        assert (await store.list_due_analyses(10, ()), await store.count_missing_results()) == (
            [],
            1,
        )


async def test_a_poll_lists_all_sessions_only_after_a_deletion(sqlite_factory):
    async with sqlite_factory() as store:
        for session_id in ("s1", "s2"):
            await store.load_session(Session(session_id))
            await analyze_stored(store, session_id)
        await store.poll_versions()
        assert await store.poll_versions() == ({}, False)

        await forget_session(store, "s1")

        versions, is_complete = await store.poll_versions()
    assert (list(versions), is_complete) == (["s2"], True)


async def test_only_an_explicit_load_restores_a_forgotten_session(sqlite_factory):
    async with sqlite_factory() as store:
        await store.load_file_version(Session("s1"), "v1")
        await forget_session(store, "s1")

        await store.load_file_version(Session("s1"), "v2")
        assert await store.list_session_ids("", 10) == []

        await store.load_session(Session("s1"))
        assert await store.needs_file_version("s1", "v2")


async def test_an_analysis_that_failed_permanently_can_be_retried(sqlite_factory):
    async with sqlite_factory() as store:
        await store.load_session(Session("s1"))
        (analysis,) = await store.list_due_analyses(1, ())
        await store.fail_analysis(analysis, None)
        assert await store.list_due_analyses(1, ()) == []

        await store.retry_failed_analyses()
        assert await store.list_due_analyses(1, ()) == [analysis]


async def test_results_of_another_configuration_are_analysed_again(sqlite_factory):
    async def record_and_count(configuration_hash, *, reanalyze):
        await store.record_configuration(configuration_hash, reanalyze=reanalyze)
        analyses = await store.list_due_analyses(1, ())
        for analysis in analyses:
            await store.finish_analysis(analysis)
        return len(analyses)

    async with sqlite_factory() as store:
        await store.load_session(Session("s1"))
        assert await record_and_count("server", reanalyze=True) == 1
        assert await record_and_count("server", reanalyze=True) == 0
        assert await record_and_count("load", reanalyze=False) == 0
        assert await record_and_count("server", reanalyze=True) == 1


async def test_a_removed_protocol_loses_its_results_and_keeps_its_verdicts(sqlite_factory):
    verdict = Verdict(
        key="k", prompt_key="p", model="m", answer="yes", prompt_tokens=1, completion_tokens=1
    )
    async with sqlite_factory() as store:
        await store.replace_definitions([build_definition()])
        await store_session(store, "s1", build_definition())
        catalog = build_pipeline().catalog
        (result,) = await store.read_page(Selection(), "", 1, catalog)
        read_at = (await store.read("s1")).read_at
        await store.record_evaluation("s1", result.protocols[0], [verdict], read_at, None)

        await store.replace_definitions([])
        await store_session(store, "s1", team="changed")

        (result,) = await store.read_page(Selection(), "", 1, catalog)
        assert (result.protocols, result.stale) == ([], False)
        assert (await store.read("s1")).verdicts == {"shop": [verdict]}
