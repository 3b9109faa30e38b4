"""``python -m benchmarks [PART]...``"""

import json
import os
import platform
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from rich.console import Console
from rich.table import Table

from benchmarks import (
    cluster,
    compare,
    embedded,
    files,
    growth,
    intake,
    monitor,
    offline,
    page,
    peers,
    population,
    reanalysis,
    rules,
)
from benchmarks import offline as cores
from benchmarks import offline as large_files
from benchmarks.measurements import ROUNDS, Measurement
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.cli.console import print_message
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, SMALL, TYPICAL
from cognition_protocols.sandbox.stack import start_sandbox
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore

_OUTPUT_PATH = Path("build/bench.json")
_SERVER_PARTS = {
    "operator": cluster.measure_operator_speed,
    "memory": cluster.measure_operator_memory,
    "backlog": cluster.measure_backlog,
    "growth": growth.measure_growth,
}
_PARTS = [
    "offline",
    "cores",
    "large",
    "rules",
    "peers",
    "startup",
    "formats",
    "append",
    "intake",
    "batches",
    "embedded",
    "live",
    "compare",
    "monitor",
    "page",
    "graph-page",
    "reanalysis",
    *_SERVER_PARTS,
]
# Cleared, so that no judge runs and the caller's settings cannot affect the measurements.
_CLEARED_ENV_PREFIXES = (
    "COGNITION_PROTOCOLS_",
    "NEO4J_",
    "LLM_",
    "OPENAI_",
    "MAX_INFLIGHT_",
    "PHOENIX_",
)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(_PARTS)}.")] = None,
    sessions: Annotated[
        int,
        typer.Option(help="For `compare`, `monitor`, both pages and, up to 1,000, `reanalysis`."),
    ] = compare.DEFAULT_SESSION_COUNT,
    transcripts: Annotated[
        int, typer.Option(min=10, help="For `peers` and `append`. `formats` uses a tenth.")
    ] = 1000,
    rounds: Annotated[
        int, typer.Option(min=1, help="For `peers`, `formats`, `monitor` and `reanalysis`.")
    ] = ROUNDS,
    data: Annotated[
        Path | None, typer.Option(help="For `page`: a directory in which its store is kept.")
    ] = None,
) -> None:
    """Measure, print a table, and write build/bench.json. A missed target is shown, not failed."""
    if unknown := set(parts or ()) - set(_PARTS):
        raise typer.BadParameter(f"no such part: {', '.join(sorted(unknown))}")
    for name in list(os.environ):
        if name.startswith(_CLEARED_ENV_PREFIXES) and "_SANDBOX_" not in name:
            del os.environ[name]
    start_time = time.monotonic()

    async def collect_measurements() -> list[Measurement]:
        measurements = []
        async for measurement in _run_parts(parts or _PARTS, sessions, transcripts, rounds, data):
            elapsed = time.monotonic() - start_time
            print_message(f"[{elapsed:4.0f} s] {measurement.name}: {measurement.ratio:.2f}")
            measurements.append(measurement)
        return measurements

    measurements = uvloop.run(collect_measurements())
    report = {
        "machine": {"cpus": os.cpu_count(), "system": platform.system(), "cpu": platform.machine()},
        "python": platform.python_version(),
        "seconds": round(time.monotonic() - start_time),
        "figures": [measurement.to_json() for measurement in measurements],
    }
    _OUTPUT_PATH.parent.mkdir(exist_ok=True)
    _OUTPUT_PATH.write_text(json.dumps(report, indent=2))
    Console(width=140).print(_build_table(measurements))
    print_message(f"Every round is in {_OUTPUT_PATH}.")


async def _run_parts(
    parts: list[str], sessions: int, transcripts: int, rounds: int, data: Path | None
) -> AsyncIterator[Measurement]:
    pipeline = Pipeline(Catalog.load(), JudgeService(None))
    if "offline" in parts:
        async for measurement in offline.measure_offline(pipeline):
            yield measurement
    if "cores" in parts:
        for measurement in cores.measure_core_scaling():
            yield measurement
    if "large" in parts:
        for measurement in large_files.measure_large_files():
            yield measurement
    if "peers" in parts:
        for measurement in peers.measure_peers(transcripts, rounds):
            yield measurement
    if "startup" in parts:
        yield files.measure_startup()
    if "formats" in parts:
        for measurement in files.measure_formats(transcripts // 10, rounds):
            yield measurement
    if "append" in parts:
        async for measurement in files.measure_append(transcripts):
            yield measurement
    if "rules" in parts:
        for measurement in rules.measure_rules():
            yield measurement
    if "intake" in parts or "batches" in parts:
        async for measurement in intake.measure_intake(
            against_phoenix="intake" in parts, growth="batches" in parts
        ):
            yield measurement
    if "embedded" in parts:
        async for measurement in embedded.measure_throughput():
            yield measurement
    if "live" in parts:
        async for measurement in embedded.measure_live_session():
            yield measurement
    if "compare" in parts:
        async for measurement in compare.measure_compare(pipeline, sessions):
            yield measurement
    if "monitor" in parts:
        async for measurement in monitor.measure_monitor(pipeline, sessions, rounds):
            yield measurement
    if "page" in parts:
        async for measurement in page.measure_embedded_page(pipeline, sessions, data):
            yield measurement
    if "graph-page" in parts:
        async for measurement in page.measure_graph_page(pipeline, sessions):
            yield measurement
    if "reanalysis" in parts:
        async for measurement in reanalysis.measure_reanalysis(sessions, rounds):
            yield measurement
    if not (selected_parts := [part for name, part in _SERVER_PARTS.items() if name in parts]):
        return
    with start_sandbox(bare=True) as servers:
        os.environ.update(servers.neo4j.env)
        async with GraphStore(GraphSettings.load()) as store:
            print_message("Loading the sessions")
            await population.load_sessions(store, population.SMALL_IDS, SMALL)
            await population.load_sessions(store, population.SHORT_IDS, BOTH_PROTOCOLS)
            await population.load_sessions(store, population.USUAL_IDS, TYPICAL)
            for part in selected_parts:
                async for measurement in part(servers, store, pipeline):
                    yield measurement


def _build_table(measurements: list[Measurement]) -> Table:
    table = Table("Measure", "Against", "Ours", "Other", "Ratio", "Target", "", box=None)
    for measurement in measurements:
        table.add_row(
            measurement.name,
            measurement.against,
            *(f"{value:.4g} {measurement.unit}" for value in measurement.medians),
            f"{measurement.ratio:.2f}",
            measurement.target,
            measurement.target and ("met" if measurement.is_target_met else "MISSED"),
        )
    return table


typer.run(main)
