"""The cost of each file format through each interface, and of a line appended under `serve`."""

import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.inputs import WRITERS, write_sessions
from benchmarks.measurements import Measurement
from cognition_protocols import analyze
from cognition_protocols.queries.watched_files import WatchedFiles
from cognition_protocols.sandbox.stack import COMMAND

_APPEND_COUNT = 15
_PAUSE_SECONDS = 0.3
_SMALL_FILE = Path(__file__).parents[1] / "examples" / "sessions" / "both-protocols.json"
# No command can start faster than its argument parser and its model library.
_IMPORT_LIBRARIES = "import typer; from pydantic import BaseModel"
_STARTUP_ROUND_COUNT = 9


class Timing(NamedTuple):
    elapsed: float
    cpu: float


def time_with_children(work: Callable[[], object]) -> Timing:
    """Time ``work``. The CPU time includes the child processes that it waits for."""

    def get_cpu_seconds() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    start = Timing(time.perf_counter(), get_cpu_seconds())
    work()
    return Timing(time.perf_counter() - start.elapsed, get_cpu_seconds() - start.cpu)


def measure_startup() -> Measurement:
    """Measure the CPU time of `analyze` on one small file, with an empty cache."""
    with tempfile.TemporaryDirectory() as directory:

        def time_command(*command: str) -> float:
            env = os.environ | {
                "XDG_CACHE_HOME": tempfile.mkdtemp(dir=directory),
                "PYTHONPYCACHEPREFIX": f"{directory}/bytecode",
                "PYTHONDONTWRITEBYTECODE": "",
            }
            run = partial(subprocess.run, command, env=env, stdout=subprocess.DEVNULL, check=True)
            return time_with_children(run).cpu

        rounds = [
            (
                time_command(*COMMAND, "analyze", str(_SMALL_FILE)),
                time_command(sys.executable, "-c", _IMPORT_LIBRARIES),
            )
            for _ in range(1 + _STARTUP_ROUND_COUNT)
        ]
    return Measurement(
        name="CPU time, `analyze` of one small file",
        against="importing typer and pydantic",
        unit="s",
        rounds=rounds[1:],  # The first round compiles the bytecode.
    )


def measure_formats(session_count: int, round_count: int) -> Iterator[Measurement]:
    """Measure the CPU time from files to results, without the cache."""
    interfaces: dict[str, Callable[[str], object]] = {
        "Python": analyze,
        "CLI": _analyze_with_command,
        "HTTP": _analyze_with_server,
    }
    for format_name in WRITERS:
        for count in (1, session_count):
            with tempfile.TemporaryDirectory() as directory:
                paths = write_sessions(Path(directory), format_name, count)
                analyze(paths[0])  # The Python side is measured after its imports.
                for interface, run in interfaces.items():
                    yield Measurement(
                        name=f"CPU time, {format_name}, {count:,} sessions, {interface}",
                        against="json.loads",
                        unit="s",
                        rounds=[
                            (
                                time_with_children(partial(run, directory)).cpu,
                                time_with_children(partial(_decode_files, directory)).cpu,
                            )
                            for _ in range(round_count)
                        ],
                    )


def _decode_files(directory: str) -> None:
    for path in Path(directory).rglob("*.jsonl"):
        for line in path.read_bytes().splitlines():
            json.loads(line)


def _analyze_with_command(directory: str) -> None:
    options = ["--no-cache", "--format=json", f"--output={os.devnull}"]
    subprocess.run([*COMMAND, "analyze", directory, *options], check=True)


def _analyze_with_server(directory: str) -> None:
    command = [*COMMAND, "serve", directory, "--no-cache", "--no-auth", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"{url.rstrip('/')}/api/v1/sessions?limit=1000") as response:
                assert json.load(response)["sessions"]
        finally:
            server.terminate()


async def measure_append(transcript_count: int) -> AsyncIterator[Measurement]:
    """Time an appended line until its result, among 10 times ``transcript_count`` and among 1x."""
    with tempfile.TemporaryDirectory() as many, tempfile.TemporaryDirectory() as few:
        # The other transcripts are short, since only their number can matter.
        write_sessions(Path(many, "other"), "Claude Code", 10 * transcript_count, mean_steps=1)
        write_sessions(Path(few, "other"), "Claude Code", transcript_count, mean_steps=1)
        sides = [(WatchedFiles(name), _write_live_transcript(Path(name))) for name in (many, few)]
        async with sides[0][0], sides[1][0]:
            for repository, _ in sides:
                await repository.get_result("live")
            rounds = [
                [await _time_append(repository, path, number) for repository, path in sides]
                for number in range(_APPEND_COUNT)
            ]
    for index, clock in enumerate(Timing._fields):
        yield Measurement(
            name=f"An appended line to its result, {10 * transcript_count:,} transcripts, {clock}",
            against=f"{transcript_count:,}",
            unit="s",
            rounds=[(large[index], small[index]) for large, small in rounds],
            at_most=1.5,
        )


def _write_live_transcript(directory: Path) -> Path:
    (path,) = write_sessions(directory / "live", "Claude Code", 1)
    path.write_text(path.read_text().replace(path.stem, "live"))
    return path


async def _time_append(repository: WatchedFiles, path: Path, number: int) -> Timing:
    await asyncio.sleep(_PAUSE_SECONDS)
    previous_count = (await repository.get_result("live")).counts.llm_calls
    message = {"id": f"appended-{number}", "role": "assistant", "content": "Done."}
    line = {"type": "assistant", "sessionId": "live", "uuid": message["id"], "message": message}
    start = Timing(time.perf_counter(), time.process_time())
    with path.open("a") as file:
        file.write(f"{json.dumps(line)}\n")
    while (await repository.get_result("live")).counts.llm_calls == previous_count:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return Timing(time.perf_counter() - start.elapsed, time.process_time() - start.cpu)
