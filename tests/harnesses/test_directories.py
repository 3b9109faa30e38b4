"""Harness directories that also contain credentials, settings and unrelated files."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from cognition_protocols.base.settings import Limits
from cognition_protocols.traces import read_sessions
from cognition_protocols.traces.files import find_files
from tests.harnesses.test_histories import HISTORY_HARNESSES, read_single_session, restore_history
from tools.harnesses.catalog import HARNESSES, RECORDINGS

SECRET = "made-up-secret"
# If a file with this content were opened, it would appear in the output as a session.
SENTINEL_CONTENT = json.dumps({"session_id": SECRET})
COMMON_EXTRA_FILES = ("notes.txt", "history.jsonl", "debug/latest.txt", "todos/a.json")
EXTRA_FILES = {
    "claude-code": (
        *(".credentials.json", "projects/-mnt-project/memory/MEMORY.md"),
        *("projects/-mnt-project/sessions-index.json", "projects/-mnt-project/s/tool-results/a"),
    ),
    "codex": ("auth.json", "log/codex-tui.log", "state_5.sqlite", "session_index.jsonl"),
    "gemini-cli": ("oauth_creds.json", "tmp/project/logs.json", "tmp/project/checkpoint-a.json"),
    "opencode": ("auth.json", "storage/session_diff/ses_a.json", "snapshot/a/HEAD"),
    "qwen-code": (
        *("oauth_creds.json", "projects/-mnt-project/meta.json"),
        "projects/-mnt-project/memory/MEMORY.md",
    ),
}


def create_harness_directory(harness, directory):
    restore_history(RECORDINGS / harness / "used", directory)
    for name in (*COMMON_EXTRA_FILES, *EXTRA_FILES[harness.removesuffix("-direct")]):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(SENTINEL_CONTENT)
    return directory


def get_read_errors(path):
    errors = []
    assert list(read_sessions([str(path)], Limits(), errors.append)) == []
    return " ".join(map(str, errors))


@pytest.mark.parametrize("location", ["usual", "copied", "inside another"])
@pytest.mark.parametrize("harness", HISTORY_HARNESSES)
def test_only_conversations_are_opened(harness, location, tmp_path, caplog):
    default_path = HARNESSES[harness].history_directory.removeprefix("~/")
    directory = create_harness_directory(
        harness, tmp_path / (default_path if location == "usual" else "my backup")
    )
    input_path = tmp_path if location == "inside another" else directory

    expected = json.loads((RECORDINGS / harness / "used/expected.json").read_text())
    assert sorted(find_files([str(input_path)], pytest.fail)) == sorted(
        str(directory / name.removeprefix("history/").removesuffix(".sql"))
        for name in expected["historyFiles"]
    )
    assert len(read_single_session(input_path).llm_calls) == expected["counts"]["llmCalls"]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("harness", "part"),
    [("claude-code", "projects"), ("gemini-cli", "tmp"), ("qwen-code", "projects")],
)
def test_a_subdirectory_is_read_in_place_or_copied(harness, part, tmp_path):
    subdirectory = create_harness_directory(harness, tmp_path / "home") / part
    copy = shutil.copytree(subdirectory, tmp_path / "sent")
    assert read_single_session(subdirectory).id == read_single_session(copy).id


def test_a_directory_without_conversations_is_an_error(tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/auth.json").write_text(SENTINEL_CONTENT)
    assert "the harness has saved no conversation" in get_read_errors(tmp_path / ".codex")


def test_no_file_is_skipped_in_other_directories(tmp_path):
    names = ["logs.json", "memory/a.json", "settings.json"]
    (tmp_path / "memory").mkdir()
    for name in names:
        (tmp_path / name).write_text(SENTINEL_CONTENT)
    assert sorted(find_files([str(tmp_path)], pytest.fail)) == [str(tmp_path / n) for n in names]


def test_opencodes_database_is_read_while_it_is_open(tmp_path):
    directory = restore_history(RECORDINGS / "opencode/used", tmp_path / "opencode")
    shutil.rmtree(directory / "exports")
    with closing(sqlite3.connect(directory / "opencode.db", isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("UPDATE part SET data = replace(data, 'Tuesday it is', 'Monday')")
        assert read_single_session(directory).output_text == "Monday."


def test_opencode_file_storage_matches_its_export(tmp_path):
    (export,) = (RECORDINGS / "opencode/used/history/exports").iterdir()
    session = json.loads(export.read_text())
    files = {"session/global": [session["info"]]}
    files[f"message/{export.stem}"] = [message["info"] for message in session["messages"]]
    files |= {f"part/{message['info']['id']}": message["parts"] for message in session["messages"]}
    for directory, records in files.items():
        (tmp_path / "storage" / directory).mkdir(parents=True)
        for record in records:
            (tmp_path / "storage" / directory / f"{record['id']}.json").write_text(
                json.dumps(record)
            )

    stored, exported = read_single_session(tmp_path), read_single_session(export)
    assert [(c.output, c.usage) for c in stored.llm_calls] == [
        (c.output, c.usage) for c in exported.llm_calls
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("DROP TABLE part", "the only supported SQLite database is opencode's"),
        (f"UPDATE part SET data = '{SECRET}'", "a row of the table part is invalid JSON"),
        ("ALTER TABLE part DROP COLUMN data", "cannot be read as opencode's database"),
    ],
)
def test_database_errors_do_not_include_row_content(change, cause, tmp_path):
    path = restore_history(RECORDINGS / "opencode/used", tmp_path / "opencode") / "opencode.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(change)
    message = get_read_errors(path)
    assert cause in message
    assert SECRET not in message


@pytest.mark.parametrize("name", ["run1.jsonl", "my-trace.json", "out.pb.gz", "traces/a.json"])
def test_a_trace_in_a_harness_directory_is_skipped_with_a_warning(name, tmp_path, caplog):
    directory = create_harness_directory("codex", tmp_path / ".codex")
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text(SENTINEL_CONTENT)

    assert read_single_session(directory).id != SECRET
    (warning,) = caplog.messages
    assert f"{name.partition('/')[0]}', since only conversations" in warning
