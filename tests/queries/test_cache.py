"""The cache of results from files."""

import asyncio
import json
import os
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.queries import Files, Selection, file_index, incremental, watched_files
from cognition_protocols.queries.cache import DiskCache, compute_installation_key, compute_key
from cognition_protocols.queries.watched_files import WatchedFiles
from cognition_protocols.traces import reading
from tests.support.command import EXAMPLES, ROOT, run_cli
from tests.support.plugins import DETECTORS, add_to_import_path, install_package
from tests.traces.builders import (
    build_agent_span,
    build_chat_span,
    build_client_span,
    build_framework_span,
    build_transcript_line,
)


@pytest.fixture
def work(monkeypatch):
    """The names of the files that are split, and the ids of the sessions that are analysed."""
    log, split_file, analyze = [], reading.split_file, Pipeline.analyze

    def record_split(path, *arguments):
        log.append(os.path.basename(path))  # noqa: PTH119
        return split_file(path, *arguments)

    def record_analysis(self, session, *arguments):
        log.append(session.id)
        return analyze(self, session, *arguments)

    monkeypatch.setattr(reading, "split_file", record_split)
    monkeypatch.setattr(Pipeline, "analyze", record_analysis)
    return log


@pytest.fixture
def cache_file(cache_directory):
    return cache_directory / "cognition-protocols" / "results" / "cache-1.db"


def read_all(path, selection=Selection(), *, cache=True, **options):  # noqa: B008
    problems = []
    results = Files(path, cache=cache, **options).stream(
        selection, on_error=problems.append, on_warning=problems.append
    )
    return [result.model_dump_json() for result in results], list(map(str, problems))


def append_lines(path, *documents):
    with path.open("a") as file:
        file.writelines(f"{json.dumps(document)}\n" for document in documents)


def build_reply(session, number, **fields):
    usage = {"input_tokens": 100 + number, "output_tokens": 1}
    message = {"id": f"msg_01{number:022}", "model": "claude-sonnet-4-5", "usage": usage}
    return build_transcript_line(
        "assistant", "Done.", number, session=session, message=message, **fields
    )


@pytest.fixture
def history(tmp_path):
    directory = tmp_path / "history"
    directory.mkdir()
    for number, session in enumerate("abc"):
        append_lines(directory / f"{session}.jsonl", build_reply(session, number))
    return directory


def test_only_a_changed_file_and_the_files_linked_to_it_are_read_again(history, work):
    append_lines(history / "a-subagent.jsonl", build_reply("a", 5, isSidechain=True, agentId="x"))
    expected = read_all(history)
    work.clear()
    assert (read_all(history), work) == (expected, [])

    append_lines(history / "a.jsonl", build_reply("a", 6))
    read_all(history)
    assert work == ["a.jsonl", "a-subagent.jsonl", "a"]


def test_only_the_changed_session_of_a_file_is_analysed_again(tmp_path, work):
    path = tmp_path / "all.jsonl"
    append_lines(path, build_reply("a", 1), build_reply("b", 2))
    read_all(path)
    work.clear()
    append_lines(path, build_reply("b", 3))
    read_all(path)
    assert work == ["all.jsonl", "b"]


def test_an_edit_that_keeps_the_size_and_the_modification_time_is_noticed(tmp_path):
    path, padding = tmp_path / "a.jsonl", build_transcript_line("user", "x" * 20_000, 0)
    append_lines(path, padding, build_reply("s1", 1), padding)
    read_all(path)
    status = path.stat()
    path.write_text(path.read_text().replace('"input_tokens": 101', '"input_tokens": 777'))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert '"inputTokens":777' in read_all(path)[0][0]


@pytest.mark.parametrize(
    "command",
    [
        ["analyze", "--format=json"],
        ["skills"],
        ["compare", "--by=model"],
        ["rules", "report", "--protocol=examples/rules/coding.yaml"],
    ],
    ids=lambda command: command[0],
)
def test_a_command_uses_the_cache_unless_told_not_to(command, history, cache_directory, work):
    expected = run_cli(*command, history, "--no-cache")
    assert not cache_directory.exists()
    run_cli(*command, history)
    work.clear()
    actual = run_cli(*command, history)
    assert (actual.stdout, actual.stderr, work) == (expected.stdout, expected.stderr, [])
    run_cli(*command, history, "--no-cache")
    assert len(work) == 6


def generate_record(random):
    """Draw ids from small sets, so that files often share sessions, replies and traces."""
    session, number = f"s{random.randrange(8)}", random.randrange(16)
    span = {"trace": f"{random.randrange(1, 6):032x}", "at": (number, number + 1)}
    return random.choice(
        [
            build_reply(session, number),
            build_reply(session, number, forkedFrom={}),
            build_reply(session, number, isSidechain=True, agentId="helper"),
            build_agent_span(f"{number + 1:016x}", "", "lead", {"session.id": session}, **span),
            build_chat_span(f"{number + 17:016x}", **span),
            build_framework_span(number % 3, **span),
            build_client_span(number % 3, **span),
            {"session_id": session, "labels": {"run": str(number % 2)}},
        ]
    )


def edit_randomly(directory, random):
    path, other = (directory / f"{name}.jsonl" for name in random.sample("abcdefgh", 2))
    content = path.read_text() if path.exists() else ""
    match random.randrange(10) if content else 0:
        case 0 | 1 | 2 | 3:
            append_lines(path, *(generate_record(random) for _ in range(random.randint(1, 2))))
        case 4:
            other.write_text(content)
        case 5:
            path.rename(other)
        case 6:
            path.write_text("".join(content.splitlines(keepends=True)[1:]))
        case 7:
            path.write_text(content[:-9])
        case _:
            path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_after_any_edits_cached_results_equal_uncached_ones(seed, tmp_path, work, monkeypatch):
    # Every edit changes the size or the inode, so there is no need to wait for the clock.
    monkeypatch.setattr(file_index, "_FINE_RESOLUTION_SECONDS", 0)
    random, cached_work, uncached_work = Random(seed), 0, 0
    selections = [Selection(), Selection(), Selection(where={"run": "1"}), Selection(agents="lead")]
    view = watched_files._View(server := WatchedFiles(tmp_path, cache=True), [str(tmp_path)])
    for _ in range(20):
        for _ in range(random.randint(1, 3)):
            edit_randomly(tmp_path, random)
        selection = random.choice(selections)
        work.clear()
        actual = read_all(tmp_path, selection)
        cached_work += len(work)
        work.clear()
        assert actual == read_all(tmp_path, selection, cache=False)
        uncached_work += len(work)
        if selection == Selection():
            served = [server.results.get_result(entry) for entry in view.refresh().entries]
            assert sorted(result.model_dump_json() for result in served) == sorted(actual[0])
    assert cached_work < uncached_work


@pytest.fixture
def enable_workers(monkeypatch):
    def configure_workers():
        monkeypatch.setattr("os.process_cpu_count", lambda: 1)
        monkeypatch.setattr(incremental, "_MIN_BYTES_PER_WORKER", 1)

    return configure_workers


@pytest.mark.slow
def test_a_worker_gives_the_same_results_and_fills_the_cache(
    history, tmp_path, work, enable_workers
):
    random = Random(0)
    append_lines(history / "mixed.jsonl", *(generate_record(random) for _ in range(40)))
    (tmp_path / "prices").write_text(CHANGES["prices_file"])
    (tmp_path / "scores").write_text(CHANGES["scores_file"])
    options = CHANGES | {"prices_file": tmp_path / "prices", "scores_file": tmp_path / "scores"}
    expected = read_all(history, cache=False, **options)
    enable_workers()
    work.clear()
    assert read_all(history, **options) == expected
    assert work == ["a.jsonl", "b.jsonl", "c.jsonl", "mixed.jsonl"]
    work.clear()
    assert (read_all(history, **options), work) == (expected, [])
    # The worker builds these sessions again, and the parent finds their results in the cache.
    (history / "mixed.jsonl").touch()
    assert read_all(history, **options) == expected


def exit_for_session_b(builder, analyze, sources, context):
    results = incremental._analyze_in_worker(builder, analyze, sources, context)
    if sources[0].spooled.id == "b":
        os._exit(9)
    return results


@pytest.mark.slow
def test_only_the_session_of_a_crashed_worker_is_analysed_again(
    history, work, enable_workers, monkeypatch
):
    expected = read_all(history, cache=False)
    enable_workers()
    monkeypatch.setattr(incremental, "_analyze_in_worker", exit_for_session_b)
    monkeypatch.setattr("cognition_protocols.traces.workers._BATCH_SECONDS", 0)
    work.clear()
    assert (read_all(history), work) == (expected, ["a.jsonl", "b.jsonl", "c.jsonl", "b"])


CHANGES = {
    "labels": {"team": "a"},
    "evaluate": False,
    "agents_folder": ROOT / "examples" / "project",
    "protocol_files": ROOT / "examples" / "protocol.yaml",
    "prices_file": "models: [{name: claude-*, input: 1, output: 2}]",
    "scores_file": "sessionId,reward\na,1\nabsent,2\n",
}


@pytest.mark.parametrize("option", CHANGES)
def test_an_option_is_part_of_the_key(option, history, tmp_path, work):
    options = {option: CHANGES[option]}
    if option.endswith("_file"):
        options[option] = tmp_path / "option"
        options[option].write_text(CHANGES[option])
    read_all(history)
    work.clear()
    expected = read_all(history, **options)
    assert "a" in work
    work.clear()
    assert (read_all(history, **options), work) == (expected, [])


def test_a_setting_is_part_of_the_key(history, monkeypatch):
    read_all(history)
    monkeypatch.setenv("COGNITION_PROTOCOLS_MAX_SESSION_BYTES", "1")
    assert read_all(history)[0] == []


def test_an_edit_of_a_plugin_changes_the_key(tmp_path):
    files = {"edited/__init__.py": "", "edited/rules.py": "LIMIT = 1"}
    install_package(tmp_path, "edited", files, {DETECTORS: {"edited": "edited:Detector"}})
    with add_to_import_path(tmp_path):
        plugins = Files(EXAMPLES).catalog.detectors.entry_points
        key = compute_installation_key(plugins)
        assert compute_installation_key(plugins) == key
        (tmp_path / "edited" / "rules.py").write_text("LIMIT = 10")
        assert compute_installation_key(plugins) != key


def test_a_call_without_a_date_is_priced_again_on_the_next_day(history, work, monkeypatch):
    append_lines(history / "d.jsonl", {"session_id": "d", "llm_spans": [{"modelName": "gpt-5"}]})
    read_all(history)
    work.clear()
    tomorrow = time.time() + 24 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    read_all(history)
    assert work == ["d.jsonl", "d"]


def test_the_cache_is_private_and_holds_no_readable_text(cache_file, monkeypatch):
    # Without compression, which would hide the text too.
    monkeypatch.setattr("compression.zstd.compress", lambda data, level: data)
    (result,), _ = read_all(EXAMPLES / "both-protocols.json")
    content = cache_file.read_bytes()
    assert len(content) > 10_000
    for text in ("both-protocols", "concord"):
        assert text in result
        assert text.encode() not in content
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache_file, cache_file.parent)]
    assert modes == [0o600, 0o700]


def overwrite_bodies(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE entry SET body = randomblob(length(body))")


@pytest.mark.parametrize(
    "damage",
    [
        overwrite_bodies,
        lambda path: path.write_bytes(b"not a database" * 100),
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\7")),
    ],
)
def test_a_damaged_cache_is_rebuilt(damage, history, cache_file, work):
    expected = read_all(history)
    damage(cache_file)
    assert read_all(history) == expected
    work.clear()
    assert (read_all(history), work) == (expected, [])


def test_an_unwritable_cache_directory_is_no_error(history, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(history / "a.jsonl"))
    assert read_all(history) == read_all(history, cache=False)


def test_a_user_without_a_home_directory_gets_results(history, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert read_all(history) == read_all(history, cache=False)


def test_the_oldest_entries_are_evicted_above_the_size_limit(cache_file, monkeypatch):
    monkeypatch.setenv("COGNITION_PROTOCOLS_CACHE_MAX_BYTES", "100000")
    with closing(DiskCache()) as cache:
        for number in range(300):
            cache.put(compute_key(number), Random(number).randbytes(1000))
    assert cache_file.stat().st_size <= 100_000
    with closing(DiskCache()) as cache:
        assert cache.get(compute_key(0)) is None
        assert cache.get(compute_key(299)) == Random(299).randbytes(1000)


def test_concurrent_readers_share_the_cache(history, work):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(read_all, [history] * 3)
    assert others == [first, first]
    work.clear()
    assert (read_all(history), work) == (first, [])


def test_standard_input_and_failures_are_not_cached(history, monkeypatch, work):
    assert not file_index._read_version("-").is_cacheable
    with monkeypatch.context() as patch:
        patch.setattr("cognition_protocols.detection.SkillProtocolDetector.detect", None)
        assert read_all(history)[1]
    assert read_all(history) == read_all(history, cache=False)


async def test_a_server_checks_only_the_file_that_an_event_names(history, work):
    async with WatchedFiles(history, cache=True, poll_seconds=300) as repository:
        await repository.get_result("a")
        work.clear()
        # The listener may not be watching yet, so repeat the write.
        while (await repository.get_result("a")).counts.llm_calls != 2:
            append_lines(history / "a.jsonl", build_reply("a", 6))
            await asyncio.sleep(0.2)
        assert set(work) == {"a.jsonl", "a"}
        assert len((await repository.get_session("a")).llm_calls) == 2
