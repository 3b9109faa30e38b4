"""``cognition-protocols metrics``"""

from enum import StrEnum
from typing import Annotated

import typer

from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.cli.console import format_table, print_message
from cognition_protocols.cli.options import ProtocolFiles
lazy from cognition_protocols.evaluation.metrics import MetricDescription
lazy from cognition_protocols.protocols.catalog import Catalog

type MetricsByProtocol = dict[str, list[MetricDescription]]

app = typer.Typer(add_completion=False)


class _Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    MARKDOWN = "markdown"


@app.command()
def metrics(
    format: Annotated[_Format, typer.Option(help="The output format.")] = _Format.TABLE,
    protocol: ProtocolFiles = None,
) -> None:
    """List the metrics that are computed, with their formulas."""

    catalog = Catalog.load(protocol or [])
    listing = {}
    for name, descriptions in catalog.list_metrics_by_protocol().items():
        if descriptions is None:
            print_message(f"The evaluator of {name!r} does not list its metrics.")
        else:
            listing[name] = descriptions
    if format is _Format.JSON:
        print(catalog.list_metrics().model_dump_json(indent=2))
    else:
        print(
            _format_metric_table(listing) if format is _Format.TABLE else _format_markdown(listing)
        )


def _format_metric_table(listing: MetricsByProtocol) -> str:
    rows = [
        (protocol, metric.name, _format_direction(metric), _format_formula(metric))
        for protocol, descriptions in listing.items()
        for metric in descriptions
    ]
    return format_table(("PROTOCOL", "METRIC", "BETTER", "FORMULA"), rows, no_wrap_columns=3)


def _format_markdown(listing: MetricsByProtocol) -> str:
    lines = []
    for protocol, descriptions in listing.items():
        lines.append(f"## {_escape_cell(protocol)}")
        for group in dict.fromkeys(metric.group for metric in descriptions):
            lines += [
                f"\n### {_escape_cell(protocol)}: {_escape_cell(group)}\n",
                "| Metric | Formula | Range | Better | Skipped when |",
                "|---|---|---|---|---|",
            ]
            previous_condition = None
            for item in (metric for metric in descriptions if metric.group == group):
                condition = _format_skip_condition(item)
                cells = (
                    item.name,
                    _format_formula(item),
                    item.range,
                    _format_direction(item),
                    "As above." if condition and condition == previous_condition else condition,
                )
                previous_condition = condition
                lines.append(f"| {' | '.join(map(_escape_cell, cells))} |")
        lines.append("")
    return "\n".join(lines).rstrip()


def _escape_cell(text: str) -> str:
    return escape_unprintable(text).replace("|", "\\|").replace("<", "&lt;")


def _format_formula(metric: MetricDescription) -> str:
    return f"Judged. {metric.formula}" if metric.judged else metric.formula


def _format_skip_condition(metric: MetricDescription) -> str:
    if metric.if_unfinished is None:
        return metric.skipped_when
    return f"{metric.skipped_when} In a rate, an unfinished run counts as {metric.if_unfinished:g}."


def _format_direction(metric: MetricDescription) -> str:
    return "-" if metric.better == "neither" else metric.better
