"""Writes results as JSON or CSV, with only one session in memory at a time."""

import json
import re
import tempfile
from collections.abc import Iterable
from typing import Any, TextIO

from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.evaluation import Scored
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.outcomes import format_outcomes

_COLUMNS = (
    "sessionId",
    "startTime",
    "agents",
    "agentCalls",
    "llmCalls",
    "toolCalls",
    "inputTokens",
    "outputTokens",
    "protocolsEnabled",
    "protocolsActivated",
    "verdict",
    "warnings",
    "failures",
    "cacheReadTokens",
    "cacheWriteTokens",
    "dollars",
    "seconds",
    "warningCodes",
    "dollarsLowerBound",
)
# A position at which a spreadsheet would start a formula. In many locales it splits rows at
# semicolons, and then ignores the quotes around a comma-separated cell.
_FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@])')


def write_json(results: Iterable[SessionResult], stream: TextIO) -> None:
    """Write one JSON document, with one line per session."""
    stream.write('{"sessions": [')
    for index, result in enumerate(results):
        stream.write(("," if index else "") + "\n" + result.model_dump_json(ensure_ascii=True))
    stream.write("\n]}\n")


def write_csv(results: Iterable[SessionResult], stream: TextIO, catalog: Catalog) -> None:
    """Write one row per session and one column per metric. An unknown value is an empty cell."""
    columns = dict.fromkeys(_COLUMNS)
    # The header depends on all rows, so they are spooled to disk first.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        for result in results:
            row = build_csv_row(result, catalog)
            columns |= dict.fromkeys(row)
            print(json.dumps(row), file=spool)
        spool.seek(0)
        write_csv_row(columns, stream)
        for row in map(json.loads, spool):
            write_csv_row(map(row.get, columns), stream)


def build_csv_row(result: SessionResult, catalog: Catalog) -> dict[str, Any]:
    return dict.fromkeys(_COLUMNS) | {
        "sessionId": result.session_id,
        "startTime": result.start_time and result.start_time.isoformat(),
        "agents": result.agents,
        **result.counts.model_dump(exclude={"uncounted_calls"}),
        "protocolsEnabled": result.protocols_enabled,
        "protocolsActivated": result.protocols_activated,
        "verdict": format_outcomes(result, catalog),
        "warnings": result.warnings,
        "warningCodes": result.warning_codes,
        "failures": [problem.message for problem in result.problems],
        **({"staleProtocols": result.stale_protocols} if result.stale_protocols else {}),
        # Two protocols may have a metric of the same name.
        **{
            f"{protocol.name}/{metric.name}": metric.value if isinstance(metric, Scored) else None
            for protocol in result.current_protocols
            for metric in protocol.metrics
        },
        **{
            f"{protocol.name}.{name}": getattr(protocol.counts, name)
            for protocol in result.current_protocols
            for name in ("dollars", "seconds")
            if protocol.counts
        },
        **{f"labels.{key}": value for key, value in result.labels.items()},
        **{f"scores.{name}": score for name, score in result.scores.items()},
    }


def write_csv_row(values: Iterable[object], stream: TextIO) -> None:
    # The csv module has no option to quote cells that contain a semicolon.
    stream.write(",".join(map(_format_csv_cell, values)) + "\r\n")


def _format_csv_cell(value: object) -> str:
    if isinstance(value, list):
        value = " | ".join(value)
    if not isinstance(value, str):
        return "" if value is None else str(value)
    # The apostrophe marks what follows as text. printable() leaves no line break to quote.
    text = _FORMULA_START.sub("'", escape_unprintable(value))
    return '"' + text.replace('"', '""') + '"' if re.search('[,;"]', text) else text
