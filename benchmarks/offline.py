"""Benchmarks that need no server: the cost of analysis, and how `analyze` scales.

A typical session has both protocols, 120 model calls with growing histories, and 4 MB of text. A
short one has both protocols and nothing else. A large session needs several times its file's size,
because two processes hold it, and Python stores a string that contains an emoji at four bytes per
character. A prompt within the limit is loaded to be measured, so rejecting a session with prompts
of 100 MiB can take over 1 GiB.
"""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.measurements import ROUNDS, Measurement, time_call
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import Error
from cognition_protocols.base.settings import MIB, Limits
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report.output import Format, write_results
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, SMALL, TYPICAL, generate_session
from cognition_protocols.sandbox.stack import COMMAND
from cognition_protocols.session import parse_context
from cognition_protocols.traces import read_sessions

TENFOLD = replace(TYPICAL, model_calls=10 * TYPICAL.model_calls, text_bytes=10 * TYPICAL.text_bytes)
_FILE_COUNT = 20
_SAMPLE_INTERVAL_SECONDS = 0.01


async def measure_offline(pipeline: Pipeline) -> AsyncIterator[Measurement]:
    yield _measure_against_json(pipeline)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for measurement in (
            *_measure_session_scaling(pipeline, directory),
            *_measure_file_scaling(directory),
        ):
            yield measurement


def _measure_against_json(pipeline: Pipeline) -> Measurement:
    recorded = generate_session("usual", TYPICAL)
    texts = [text for call in parse_context(recorded).calls for text in (call.input, call.output)]
    payloads = [text for text in texts if text and text.startswith(("[", "{"))]

    def run_round() -> tuple[float, float]:
        # A new session each round, so that no decoded payload is cached.
        measured = time_call(partial(pipeline.analyze, parse_context(recorded)))
        return 1000 * measured, 1000 * time_call(lambda: [json.loads(text) for text in payloads])

    return Measurement(
        name="Detection and metrics, usual session",
        against="json.loads of its payloads",
        unit="ms",
        rounds=[run_round() for _ in range(15)],
        at_most=4,
    )


def _measure_session_scaling(pipeline: Pipeline, directory: Path) -> list[Measurement]:
    large, usual = directory / "tenfold.json", directory / "usual.json"
    large.write_text(json.dumps(generate_session("usual", TENFOLD)))
    usual.write_text(json.dumps(generate_session("usual", TYPICAL)))
    measure_heap = partial(_measure_peak_heap, pipeline)
    return [
        _measure_tenfold_time("CPU time, 10x session from a file", large, usual),
        Measurement(
            name="Peak heap, 10x session from a file",
            against="1x",
            unit="MiB",
            rounds=[(measure_heap(large), measure_heap(usual)) for _ in range(ROUNDS)],
            at_most=11,
        ),
    ]


def _measure_file_scaling(directory: Path) -> list[Measurement]:
    many, few = directory / "many", directory / "many" / "few"
    few.mkdir(parents=True)
    for number in range(10 * _FILE_COUNT):
        path = (few if number < _FILE_COUNT else many) / f"{number}.json"
        path.write_text(json.dumps(generate_session(f"s{number}", BOTH_PROTOCOLS)))
    return [
        _measure_tenfold_time("CPU time, 10x files", many, few),
        Measurement(
            name="Peak memory of analyze, 10x files",
            against="1x",
            unit="MiB",
            rounds=[(measure_analyze_peak(many), measure_analyze_peak(few)) for _ in range(ROUNDS)],
            at_most=1.1,
        ),
    ]


def _measure_tenfold_time(name: str, large: Path, small: Path) -> Measurement:
    """Compare the CPU time of analysing ``large`` and ``small``.

    The target is 10% above linear, and a shared machine's speed drifts by far more. So ``small``
    runs ten times while ``large`` runs once, concurrently on the same core.
    """

    def run_round() -> tuple[float, float]:
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            measured, baseline = pool.starmap(_measure_cpu_seconds, [(large, 1), (small, 10)])
        return measured, baseline

    rounds = [run_round() for _ in range(ROUNDS)]
    return Measurement(name=name, against="1x", unit="s", rounds=rounds, at_most=11)


def _measure_cpu_seconds(path: Path, repetitions: int) -> float:
    if sys.platform == "linux":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    pipeline = Pipeline(Catalog.load(), JudgeService(None))
    # Warm up, so that lazy initialization is not measured.
    warm = pipeline.analyze(parse_context(generate_session("warm", BOTH_PROTOCOLS)))
    write_results([warm], Format.JSON, Path(os.devnull), pipeline.catalog)
    start_time = time.process_time()
    for _ in range(repetitions):
        _analyze_path(pipeline, path)
    return (time.process_time() - start_time) / repetitions


def _analyze_path(pipeline: Pipeline, path: Path) -> None:
    """Do the work of `analyze` without its start-up, which would understate the ratios."""

    def raise_error(error: Error) -> None:
        raise error

    sessions = read_sessions([str(path)], Limits(), raise_error)
    write_results(map(pipeline.analyze, sessions), Format.JSON, Path(os.devnull), pipeline.catalog)


def _measure_peak_heap(pipeline: Pipeline, path: Path) -> float:
    gc.collect()
    tracemalloc.start()
    try:
        _analyze_path(pipeline, path)
        return tracemalloc.get_traced_memory()[1] / MIB
    finally:
        tracemalloc.stop()


def measure_analyze_peak(path: Path, error: str = "") -> float:
    """Return the peak MiB of `analyze` and its children. It must succeed, or print ``error``."""
    # With a timeout, a small input also gets a child process, so that all sizes are comparable.
    options = ["--no-cache", "--timeout=3600", "--format=json", f"--output={os.devnull}"]
    return measure_command_peak("analyze", str(path), *options, error=error)


def measure_command_peak(*arguments: str, error: str = "") -> float:
    command = [*COMMAND, *arguments]
    peak = 0
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stderr=log) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                # A child that has not called exec yet reports its parent's memory.
                children = [child for child in process.children() if child.cmdline() != command]
                peak = max(peak, sum(member.memory_info().rss for member in (process, *children)))
            time.sleep(_SAMPLE_INTERVAL_SECONDS)
        log.seek(0)
        stderr = log.read()
    if bool(process.returncode) != bool(error) or error not in stderr:
        raise RuntimeError(f"{arguments[0]} ended with {process.returncode}: {stderr}")
    return peak / MIB


_SCALING_WORKLOADS = {"short": (BOTH_PROTOCOLS, 1000), "usual": (TYPICAL, 200)}


def measure_core_scaling() -> Iterator[Measurement]:
    """Time `analyze`, including start-up, on two cores and on one. CPU pinning needs Linux."""
    if sys.platform != "linux" or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        return
    for name, (scenario, count) in _SCALING_WORKLOADS.items():
        with tempfile.TemporaryDirectory() as directory:
            session = generate_session(name, scenario)
            for number in range(count):
                copy = session | {"session_id": f"{name}-{number}"}
                Path(directory, f"{number}.json").write_text(json.dumps(copy))
            rounds = [
                (
                    count / _time_analyze(directory, cores[:2]),
                    count / _time_analyze(directory, cores[:1]),
                )
                for _ in range(ROUNDS)
            ]
        yield Measurement(
            name=f"Files a second, {name} sessions, analyze on two cores",
            against="one core",
            unit="/s",
            rounds=rounds,
            at_least=1.7,
        )


def _time_analyze(directory: str, cores: list[int]) -> float:
    taskset_prefix = ["taskset", "--cpu-list", ",".join(map(str, cores))]
    command = [
        *taskset_prefix,
        *COMMAND,
        "analyze",
        directory,
        "--no-cache",
        "--format=json",
        f"--output={os.devnull}",
    ]
    return time_call(partial(subprocess.run, command, check=True))


#: The memory for each byte of a session's text, as docs/guides/operate.md states it.
NARROW_FACTOR, WIDE_FACTOR = 4, 10
_EMOJI = "\N{SLIGHTLY SMILING FACE}"
_LARGE_SCENARIO = replace(TYPICAL, model_calls=600, text_bytes=100 * MIB)
_TOO_LARGE_MIB, _MAX_REJECTION_MIB = 300, 1024


def measure_large_files() -> Iterator[Measurement]:
    """Measure the memory of `analyze` for one large session. One round: memory hardly varies."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "session.json")
        _write_json(path, generate_session("small", SMALL))
        idle = measure_analyze_peak(path)
        for name, factor, session in _iter_accepted_sessions():
            _write_json(path, session)
            yield Measurement(
                name=f"Memory for a large session: {name}",
                against="its file",
                unit="MiB",
                rounds=[(measure_analyze_peak(path) - idle, path.stat().st_size / MIB)],
                at_most=factor,
            )
        for name, session in _iter_oversized_sessions():
            _write_json(path, session)
            yield Measurement(
                name=f"Memory to refuse {_TOO_LARGE_MIB} MiB with emoji: {name}",
                against="1 GiB",
                unit="MiB",
                rounds=[
                    (measure_analyze_peak(path, error="MAX_SESSION_BYTES"), _MAX_REJECTION_MIB)
                ],
                at_most=1,
            )


def _iter_accepted_sessions() -> Iterator[tuple[str, int, Any]]:
    session = generate_session("large", _LARGE_SCENARIO)
    yield "ASCII", NARROW_FACTOR, session
    session["input_text"] = _EMOJI
    yield "one emoji", NARROW_FACTOR, session
    # A user message is repeated in every later prompt.
    for span in session["llm_spans"]:
        span["prompt"] = span["prompt"].replace('"content": "', f'"content": "{_EMOJI}', 1)
        assert _EMOJI in span["prompt"]
    yield "emoji in every prompt", WIDE_FACTOR, session
    yield "the same in OTLP", WIDE_FACTOR, _to_otlp(session)
    session["llm_spans"] = [{"prompt": _EMOJI + "x" * _LARGE_SCENARIO.text_bytes}]
    yield "one prompt with an emoji", WIDE_FACTOR, session


def _iter_oversized_sessions() -> Iterator[tuple[str, Any]]:
    for count in (_TOO_LARGE_MIB, 4, 1):
        prompt = _EMOJI + "x" * (_TOO_LARGE_MIB // count * MIB)
        spans = [{"spanId": str(number), "prompt": prompt} for number in range(count)]
        session = {"session_id": "too large", "llm_spans": spans}
        yield f"prompts of {_TOO_LARGE_MIB // count} MiB", session
        if count == _TOO_LARGE_MIB:
            yield "the same in OTLP", _to_otlp(session)
            messages = [{"id": span["spanId"], "type": "user", "content": prompt} for span in spans]
            yield (
                "the same as a chat",
                {"sessionId": "chat", "projectHash": "", "messages": messages},
            )


def _to_otlp(session: dict[str, Any]) -> dict[str, Any]:
    """Return the model calls of ``session`` as one OTLP request."""
    spans = [
        {
            "traceId": "a" * 32,
            "spanId": f"{number:016x}",
            "startTimeUnixNano": str(number * 10**9),
            "attributes": [
                {"key": "gen_ai.operation.name", "value": {"stringValue": "chat"}},
                {"key": "gen_ai.input.messages", "value": {"stringValue": call["prompt"]}},
            ],
        }
        for number, call in enumerate(session["llm_spans"], 1)
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def _write_json(path: Path, document: Any) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump(document, file, ensure_ascii=False)
