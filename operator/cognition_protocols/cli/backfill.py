"""``cognition-protocols backfill``"""

from collections.abc import AsyncIterator
from typing import Annotated, Any
lazy import asyncio

import typer

from cognition_protocols.base.errors import Error
from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.cli.console import (
    ErrorReporter,
    print_message,
    print_warning,
    show_progress,
)
from cognition_protocols.cli.options import Since, Until, Where, build_selection
lazy from cognition_protocols.kube.client import connect
lazy from cognition_protocols.kube.managed.requests import SELECTOR, Backfill
lazy from cognition_protocols.kube.settings import ResourceSettings
lazy from cognition_protocols.results.filters import FilterDiagnostics, Selection
lazy from cognition_protocols.storage.neo4j.connection import Connection
lazy from cognition_protocols.storage.neo4j.definitions import read_definitions
lazy from cognition_protocols.storage.neo4j.filters import diagnose_filter
lazy from cognition_protocols.storage.neo4j.reanalysis import (
    count_backfill_sessions,
    iter_backfill_ids,
)
lazy from cognition_protocols.storage.neo4j.settings import GraphSettings

app = typer.Typer(add_completion=False)


@app.command()
def backfill(
    everything: Annotated[
        bool, typer.Option("--all", help="Include sessions that have a complete report.")
    ] = False,
    since: Since = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the session ids. No cluster is needed.")
    ] = False,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            help="The namespace of the analyses; by default the current namespace.",
        ),
    ] = None,
    until: Until = None,
    where: Where = None,
) -> None:
    """Create analyses for the sessions whose report is incomplete or stale, and print their ids.

    The command is safe to interrupt and rerun.
    """
    selection, errors = build_selection((), (), (), since, until, where), ErrorReporter()
    asyncio.run(_run_backfill(not everything, selection, dry_run, namespace, errors))
    raise typer.Exit(errors.exit_code)


async def _run_backfill(
    only_unreported: bool,
    selection: Selection,
    dry_run: bool,
    namespace: str | None,
    errors: ErrorReporter,
) -> None:
    async with Connection(GraphSettings.load()) as graph:
        await graph.check()
        diagnostics = FilterDiagnostics(selection)
        await diagnose_filter(graph, diagnostics, reported=False)
        diagnostics.report_problems(errors.report_error, print_warning)
        filters: dict[str, Any] = {
            "since": selection.since,
            "until": selection.until,
            "where": selection.where,
            "revisions": {item.name: item.revision for item in await read_definitions(graph)},
        }
        total = await count_backfill_sessions(graph, only_unreported=only_unreported, **filters)
        selected_ids = iter_backfill_ids(graph, only_unreported=only_unreported, **filters)
        if dry_run:
            async for session_id in selected_ids:
                print(escape_unprintable(session_id))
            print_message(f"Sessions that would be analysed: {total:,}")
        else:
            await _request_analyses(selected_ids, total, namespace, errors)


async def _request_analyses(
    session_ids: AsyncIterator[str], total: int, namespace: str | None, errors: ErrorReporter
) -> None:
    request_count = 0
    async with connect() as client:
        namespace = namespace or client.namespace
        with show_progress("Requesting analyses") as advance:

            def on_done(session_id: str, error: Error | None) -> None:
                nonlocal request_count
                if error:
                    errors.report_error(error)
                    return
                request_count += 1
                print(escape_unprintable(session_id), flush=True)
                advance(request_count, total)

            advance(0, total)
            await Backfill(client, namespace, ResourceSettings.load()).run(session_ids, on_done)
    print_message(
        f"Analyses requested: {request_count:,}. See: kubectl get pa -n {namespace} -l {SELECTOR}"
    )
