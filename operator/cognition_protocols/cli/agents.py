"""``cognition-protocols agents``"""

from pathlib import Path
from typing import Annotated

import typer

from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.cli.console import format_table
from cognition_protocols.cli.options import ProtocolFiles, TableOrJson, TableOrJsonOption
lazy from cognition_protocols.detection import SkillProtocolDetector
lazy from cognition_protocols.detection.definitions import (
    ProjectReport,
    read_project,
    validate_project,
)
lazy from cognition_protocols.protocols.catalog import Catalog

app = typer.Typer(add_completion=False)


@app.command()
def agents(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The root of a Cognition project.")
    ],
    format: TableOrJsonOption = TableOrJson.TABLE,
    protocol: ProtocolFiles = None,
) -> None:
    """Show the protocols of a Cognition project's agents, and configuration that blocks them."""

    project = read_project(directory)
    catalog = Catalog.load(protocol or [])
    detectors = [d for d in catalog.detectors.items() if isinstance(d, SkillProtocolDetector)]
    report = validate_project(project, detectors)
    if format is TableOrJson.JSON:
        print(report.model_dump_json(indent=2))
    else:
        _print_table(report)


def _print_table(report: ProjectReport) -> None:
    rows = [
        (agent.name, f"{agent.mode}, A2A" if agent.exposed else agent.mode, *role)
        for agent in report.agents
        for role in [(r.protocol, r.role, r.skill) for r in agent.protocols] or [("-", "-", "-")]
    ]
    print(format_table(("AGENT", "MODE", "PROTOCOL", "ROLE", "SKILL"), rows))
    if report.warnings:
        print()
    for warning in report.warnings:
        subject = ", ".join(filter(None, (warning.agent, warning.protocol))) or "project"
        print(escape_unprintable(f"Warning ({subject}): {warning.message}"))
