"""Arguments and options that several commands share."""

import os
from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.filters import parse_key_values, parse_time_or_age
from cognition_protocols.report.output import Format
lazy from cognition_protocols.results.filters import Selection


class TableOrJson(StrEnum):
    TABLE = "table"
    JSON = "json"


Paths = Annotated[
    list[str],
    typer.Argument(metavar="PATH...", help="Session or trace files, directories, or - for stdin."),
]
FormatOption = Annotated[
    Format | None,
    typer.Option("--format", help="By default the extension of --output, or else table."),
]
TableOrJsonOption = Annotated[TableOrJson, typer.Option("--format", help="The output format.")]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write to this file, not to stdout.")
]
WithContent = Annotated[
    bool,
    typer.Option("--with-content", help="Put the conversations in the HTML page, as timelines."),
]
ProtocolFiles = Annotated[
    list[Path] | None,
    typer.Option("--protocol", metavar="FILE", help="A CognitionProtocol to load. Repeatable."),
]
HarnessFiles = Annotated[
    list[Path] | None,
    typer.Option("--harness", metavar="FILE", help="The tools of your own harness. Repeatable."),
]
JudgeOption = Annotated[
    bool, typer.Option("--judge", help="Send text to the judge model, for the judged metrics.")
]
PricesFile = Annotated[
    Path | None, typer.Option("--prices", metavar="FILE", help="Your own rates for models.")
]
ScoresFile = Annotated[
    Path | None,
    typer.Option("--scores", metavar="FILE", help="A CSV of scores, keyed by session id."),
]

DataOption = Annotated[
    Path | None,
    typer.Option("--data", metavar="DIR", help="Use the embedded store in DIR, not the graph."),
]
NoCache = Annotated[
    bool, typer.Option("--no-cache", help="Neither read nor write the cache of files' results.")
]

GATE_FAILED = 1


def parse_time(text: str) -> datetime:
    try:
        return parse_time_or_age(text)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


ProtocolFilter = Annotated[
    list[str] | None, typer.Option("--protocol", help="Filter by enabled protocol. Repeatable.")
]
AgentFilter = Annotated[
    list[str] | None,
    typer.Option("--agent", help="Only sessions with this agent. Repeatable."),
]
Since = Annotated[
    datetime | None,
    typer.Option(parser=parse_time, metavar="TIME", help="Started at or after: a date, or 7d."),
]
Until = Annotated[
    datetime | None, typer.Option(parser=parse_time, metavar="TIME", help="Started before.")
]
Where = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="KEY=VALUE", help="Only sessions with this label. Repeatable."),
]
Labels = Annotated[
    list[str] | None,
    typer.Option(
        "--label", metavar="KEY=VALUE", help="Add this label to each session. Repeatable."
    ),
]


def build_selection(
    sessions: Sequence[str] | None,
    protocols: Sequence[str] | None,
    agents: Sequence[str] | None,
    since: datetime | None,
    until: datetime | None,
    where: Sequence[str] | None = None,
) -> Selection:
    label_filters = parse_key_values("--where", where)
    return Selection(sessions or (), protocols or (), agents or (), since, until, label_filters)


def parse_labels(texts: Sequence[str] | None) -> dict[str, str]:
    labels = parse_key_values("--label", texts)
    for key, values in labels.items():
        if len(set(values)) > 1:
            raise InputError(f"--label gives {key!r} more than one value")
    return {key: values[0] for key, values in labels.items()}


def check_output(output: Path | None, *inputs: str | Path | None) -> None:
    """Raise InputError if ``output`` is an existing file that is among or under ``inputs``."""
    if output and os.path.isfile(output):  # noqa: PTH113
        target = Path(os.path.realpath(output))
        if any(target.is_relative_to(os.path.realpath(path)) for path in inputs if path):
            raise InputError(f"--output {output} is also read as input; write the report elsewhere")


InputQueue = Annotated[
    str | None,
    typer.Option(
        help="The queue to consume. By default COGNITION_PROTOCOLS_INPUT_QUEUE, "
        "or else new_session_to_cognition_protocols."
    ),
]
OutputQueues = Annotated[
    list[str] | None,
    typer.Option(
        help="A queue that receives each successfully processed message. Repeatable. "
        "By default COGNITION_PROTOCOLS_OUTPUT_QUEUE."
    ),
]
FeedbackQueue = Annotated[
    str | None,
    typer.Option(
        help="The queue for start, complete and error events. "
        "By default COGNITION_PROTOCOLS_FEEDBACK_QUEUE."
    ),
]
