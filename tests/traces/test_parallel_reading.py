"""Reading files in parallel gives the same results as reading them serially."""

import gzip
import json
import os
import socket
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from cognition_protocols.base.settings import Limits
from cognition_protocols.sandbox.examples import SMALL, generate_session
from cognition_protocols.session import to_context
from cognition_protocols.traces import read_sessions, reading


@pytest.fixture
def trace_directory(tmp_path):
    for number in range(6):
        session = generate_session(f"s{number % 4}", SMALL)
        # Lists of this size are spilled to the temporary file of the reading process.
        session["llm_spans"][0]["completion"] = "x" * 3_000_000 * (number == 2)
        (tmp_path / f"{number}.json").write_text(json.dumps(session))
    (tmp_path / "2-bad.json").write_text("{ nonsense")
    (tmp_path / "3-cut.jsonl").write_text(
        json.dumps(generate_session("cut", SMALL)) + '\n{"session_id"'
    )
    (tmp_path / "4.json.gz").write_bytes(
        gzip.compress(json.dumps(generate_session("z", SMALL)).encode())
    )
    return tmp_path


def read_files(trace_directory):
    errors, progress = [], []
    sessions = read_sessions(
        [str(trace_directory)], Limits(), errors.append, lambda *s: progress.append(s)
    )
    contexts = [(dict(to_context(session)), session.warnings) for session in sessions]
    assert progress == sorted(progress)
    assert progress[-1][0] == progress[-1][1]
    return contexts, list(map(str, errors))


@pytest.fixture
def enable_workers(monkeypatch):
    def configure_workers():
        monkeypatch.setattr("os.process_cpu_count", lambda: 2)
        monkeypatch.setattr(reading, "_MIN_BYTES_PER_WORKER", 1)

    return configure_workers


def test_workers_give_the_same_sessions_errors_and_warnings(
    trace_directory, enable_workers, monkeypatch
):
    serial_result = read_files(trace_directory)
    assert [len(part) for part in serial_result] == [6, 1]
    enable_workers()
    monkeypatch.setattr(reading, "split_file", None)
    # The default socket timeout of the calling program must not apply to the workers' channels.
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(0.001)
    try:
        assert read_files(trace_directory) == serial_result
    finally:
        socket.setdefaulttimeout(previous_timeout)


def split_files_or_exit(limits, paths, context):
    if not paths[0].endswith("0.json"):
        return reading._split_files(limits, paths, context)
    Path(os.environ["CRASH_MARKER"]).touch()
    print("output of a crashing worker", file=sys.stderr, flush=True)
    os._exit(9)


def test_files_of_a_crashed_worker_are_read_again(
    trace_directory, enable_workers, monkeypatch, tmp_path_factory, capfd
):
    serial_result = read_files(trace_directory)
    enable_workers()
    crash_marker = tmp_path_factory.mktemp("worker") / "crashed"
    monkeypatch.setenv("CRASH_MARKER", str(crash_marker))
    monkeypatch.setattr(reading, "_split_files", split_files_or_exit)
    assert read_files(trace_directory) == serial_result
    assert crash_marker.exists()
    assert capfd.readouterr() == ("", "")


def test_the_parent_reads_all_files_if_no_worker_can_start(
    trace_directory, enable_workers, monkeypatch
):
    serial_result = read_files(trace_directory)
    enable_workers()
    monkeypatch.setattr(sys, "executable", str(trace_directory / "missing"))
    assert read_files(trace_directory) == serial_result


def test_the_parent_reads_the_files_that_are_too_large_for_a_worker(
    trace_directory, enable_workers, monkeypatch
):
    serial_result = read_files(trace_directory)
    enable_workers()
    monkeypatch.setattr(reading, "_MAX_PARALLEL_FILE_BYTES", 2_000_000)
    monkeypatch.setattr(reading, "split_file", split_file := Mock(wraps=reading.split_file))
    assert read_files(trace_directory) == serial_result
    assert [Path(call.args[0]).name for call in split_file.call_args_list] == ["2.json"]
