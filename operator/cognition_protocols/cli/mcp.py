"""``cognition-protocols mcp``"""

lazy import asyncio

import typer

from cognition_protocols.cli.options import (
    DataOption,
    HarnessFiles,
    JudgeOption,
    Labels,
    NoCache,
    PricesFile,
    ProtocolFiles,
    ScoresFile,
)
from cognition_protocols.cli.serve import FileOptions, NoContent, ServedPaths, create_repository
lazy from cognition_protocols.runtime.logs import configure_logs
lazy from cognition_protocols.serve.mcp.server import serve_on_stdio
lazy from cognition_protocols.serve.settings import ServeSettings

app = typer.Typer(add_completion=False)


@app.command()
def mcp(
    paths: ServedPaths = None,
    no_content: NoContent = False,
    protocol: ProtocolFiles = None,
    judge: JudgeOption = False,
    harness: HarnessFiles = None,
    prices: PricesFile = None,
    label: Labels = None,
    scores: ScoresFile = None,
    data: DataOption = None,
    no_cache: NoCache = False,
) -> None:
    """Serve the results as MCP tools over stdin and stdout."""

    configure_logs()
    options = FileOptions(protocol, judge, harness, prices, label, scores, cache=not no_cache)
    content = not no_content and ServeSettings.load().serve_content
    asyncio.run(serve_on_stdio(create_repository(paths, options, content=content, data=data)))
