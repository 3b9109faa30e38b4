"""``cognition-protocols forget``"""

from functools import partial
from pathlib import Path
from typing import Annotated
lazy import asyncio

import typer

from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.base.formatting import escape_unprintable, pluralize
from cognition_protocols.cli.console import ErrorReporter, print_message, print_warning
from cognition_protocols.cli.options import DataOption, InputQueue
from cognition_protocols.cli.store import create_store
lazy from cognition_protocols.intake.sessions import extract_links, filter_out_session
lazy from cognition_protocols.kube.client import NoCluster, NotFound, connect
lazy from cognition_protocols.kube.managed import resources
lazy from cognition_protocols.messaging.broker import Broker
lazy from cognition_protocols.messaging.dead_letters import erase_dead_letters
lazy from cognition_protocols.messaging.settings import BrokerSettings, QueueSettings
lazy from cognition_protocols.storage.interface import SessionStore
lazy from cognition_protocols.storage.model import Origin

app = typer.Typer(add_completion=False)

#: Maps each session id to one description per erased item.
ErasedItems = dict[str, list[str]]


@app.command()
def forget(
    sessions: Annotated[list[str], typer.Argument(metavar="SESSION...", help="Session ids.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the data without erasing it.")
    ] = False,
    namespace: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace",
            "-n",
            help="A namespace to search for analyses. Repeatable. By default all namespaces, "
            "or the current one if you lack cluster-wide permissions.",
        ),
    ] = None,
    input_queue: InputQueue = None,
    data: DataOption = None,
) -> None:
    """Delete sessions' spans, calls, reports, judge answers, analyses and dead letters.

    Data that the platform wrote is kept. The command is safe to interrupt and rerun.
    """
    for session_id in sessions:
        if not session_id or session_id != session_id.encode(errors="replace").decode():
            raise InputError(f"{session_id!r} is not a valid session id")
    if data and (namespace or input_queue):
        raise InputError("--data cannot be combined with --namespace or --input-queue")
    errors = ErrorReporter()
    erased_items: ErasedItems = {session_id: [] for session_id in sessions}
    try:
        asyncio.run(
            _forget_embedded(data, erased_items, dry_run)
            if data
            else _forget_sessions(erased_items, namespace or [], input_queue, dry_run, errors)
        )
    finally:
        for session_id, lines in erased_items.items():
            for line in dict.fromkeys(lines):
                print(
                    escape_unprintable(
                        f"{session_id}: {'would erase' if dry_run else 'erased'} {line}"
                    )
                )
    for session_id in (candidate_id for candidate_id, lines in erased_items.items() if not lines):
        print_message(f"no data for session {session_id!r} was found")
    raise typer.Exit(errors.exit_code)


async def _forget_embedded(data: Path, erased_items: ErasedItems, dry_run: bool) -> None:
    async with create_store(data) as store:
        await _erase_from_store(store, erased_items, dry_run)


async def _forget_sessions(
    erased_items: ErasedItems,
    namespaces: list[str],
    input_queue: str | None,
    dry_run: bool,
    errors: ErrorReporter,
) -> None:
    async with create_store() as store:
        await store.check()
        try:
            # Delete analyses before the stored data, so that none rewrites its report, and again
            # afterwards, in case the intake created one in between.
            has_cluster = await _erase_from_cluster(erased_items, namespaces, dry_run)
        except Error as error:
            errors.report_error(error)
            has_cluster = False
        aliases = await _erase_from_store(store, erased_items, dry_run)
    # Items erased under an alias are listed under the requested session id.
    erased_items = aliases | erased_items
    try:
        if has_cluster and (aliases or not dry_run):
            await _erase_from_cluster(erased_items, namespaces, dry_run)
    except Error as error:
        errors.report_error(error)
    await _erase_from_broker(erased_items, input_queue, dry_run)


async def _erase_from_store(
    store: SessionStore, erased_items: ErasedItems, dry_run: bool
) -> ErasedItems:
    """Erase the sessions from ``store``. Return the aliases under which parts were stored."""

    items_by_alias: ErasedItems = {}
    for session_id, lines in erased_items.items():
        chunk_filter = partial(filter_out_session, session_id)
        origin, erased, parent_session_ids, aliases = await store.forget_session(
            session_id, chunk_filter, extract_links, dry_run=dry_run
        )
        items_by_alias |= dict.fromkeys(aliases, lines)
        lines += [f"session {alias!r}, which was merged into it" for alias in aliases]
        lines += [pluralize(count, noun) for noun, count in sorted(erased.items())]
        if origin is Origin.PLATFORM:
            print_message(
                f"session {session_id!r} was written by the platform, so its calls and content "
                "are kept"
            )
        for owner in sorted(parent_session_ids):
            print_warning(
                f"spans that name {session_id!r} are a part of session {owner!r}, "
                "and are kept until that session is erased"
            )
    return items_by_alias


async def _erase_from_cluster(
    erased_items: ErasedItems, namespaces: list[str], dry_run: bool
) -> bool:
    try:
        async with connect() as client:
            scope = namespaces or await resources.find_widest_scope(client, resources.DELETE_VERBS)
            if not namespaces and scope[0]:
                print_warning(f"searched for analyses only in namespace {scope[0]!r}")
            analyses = await resources.find_analyses(client, scope, erased_items)
            for session_id, keys in analyses.items():
                for key in keys:
                    if not dry_run:
                        await resources.delete_analysis(client, key)
                    erased_items[session_id].append(f"ProtocolAnalysis {key}")
    except (NoCluster, NotFound) as error:
        print_warning(f"did not search for analyses: {error}")
        return False
    return True


async def _erase_from_broker(
    erased_items: ErasedItems, input_queue: str | None, dry_run: bool
) -> None:
    settings = BrokerSettings.load()
    if not (settings.url or settings.host):
        print_warning("did not search for dead letters: RABBITMQ_URL is not set")
        return
    queue = QueueSettings.load().resolve_queues(input_queue, None, None).dead
    async with Broker(settings) as broker:
        erased = await erase_dead_letters(broker, queue, erased_items, dry_run=dry_run)
    for session_id, count in erased.items():
        erased_items[session_id].append(f"{pluralize(count, 'dead letter')} in {queue}")
