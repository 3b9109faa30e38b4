"""``cognition-protocols load``"""

from pathlib import Path
lazy import asyncio

import typer

from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.cli.console import (
    ErrorReporter,
    print_message,
    print_warning,
    show_progress,
)
from cognition_protocols.cli.options import DataOption, Labels, Paths, ScoresFile, parse_labels
from cognition_protocols.cli.store import create_store
lazy from cognition_protocols.analysis.labels import validate_labels
lazy from cognition_protocols.analysis.pipeline import Pipeline
lazy from cognition_protocols.base.settings import Limits
lazy from cognition_protocols.intake.local_analyses import (
    CONCURRENCY,
    AnalyzerLocked,
    LocalAnalyses,
    hash_configuration,
    lock_analyzer,
)
lazy from cognition_protocols.kube.client import NoCluster, NotFound, connect
lazy from cognition_protocols.kube.managed import resources
lazy from cognition_protocols.storage.annotations import Annotations
lazy from cognition_protocols.storage.sqlite.store import SqliteStore
lazy from cognition_protocols.traces import read_sessions
lazy from cognition_protocols.traces.score_files import ScoreFile

app = typer.Typer(add_completion=False)


@app.command()
def load(
    paths: Paths, label: Labels = None, scores: ScoresFile = None, data: DataOption = None
) -> None:
    """Write sessions from files into the graph or an embedded store, and print their ids.

    Loading a session again replaces what `load` wrote for it, and keeps what the intake received.
    If the session changed, its analyses in the current cluster are rerun. A session that the
    platform wrote is never modified. With --data, the store is created if needed, and the sessions
    are also analysed.
    """
    errors = ErrorReporter()
    changed_ids: set[str] = set()
    try:
        asyncio.run(_load_sessions(data, paths, parse_labels(label), scores, errors, changed_ids))
    finally:
        if changed_ids and not data:
            asyncio.run(_rerun_analyses(changed_ids))
    if data:
        asyncio.run(_analyze_loaded(data.expanduser(), errors))
    raise typer.Exit(errors.exit_code)


async def _load_sessions(
    data: Path | None,
    paths: list[str],
    labels: dict[str, str],
    scores_path: Path | None,
    errors: ErrorReporter,
    changed_ids: set[str],
) -> None:
    labels = validate_labels(labels)
    scores = ScoreFile(scores_path) if scores_path else None
    async with create_store(data, create=True) as store:
        await store.check(writable=True)
        with show_progress("Loading") as advance:
            sessions = read_sessions(paths, Limits.load(), errors.report_error, advance)
            for session in scores.apply_scores(sessions, print_warning) if scores else sessions:
                session.labels |= labels
                try:
                    # An earlier load may have been interrupted before it reran the analyses.
                    if await store.load_session(session) or await store.is_outdated(session.id):
                        changed_ids.add(session.id)
                    if session.score_notes:
                        notes = Annotations.from_score_notes(session)
                        await store.annotate_session(session.id, notes)
                except InputError as error:
                    errors.report_error(error)
                else:
                    print(escape_unprintable(session.id))


async def _analyze_loaded(data: Path, errors: ErrorReporter) -> None:
    """Analyse the sessions that are due with the stored protocols, unless a server does."""
    try:
        with lock_analyzer(data):
            async with SqliteStore(data) as store:
                pipeline = Pipeline.from_options()
                for definition in await store.read_definitions():
                    pipeline.catalog.add_definition(definition)
                await store.record_configuration(hash_configuration(pipeline), reanalyze=False)
                with pipeline.isolated(CONCURRENCY, min_workers=1) as isolated:
                    await LocalAnalyses(store, isolated, errors.report_error).run(until_idle=True)
    except AnalyzerLocked as error:
        print_message(f"{error}, and analyses the sessions")


async def _rerun_analyses(session_ids: set[str]) -> None:
    """Rerun the sessions' analyses. The load has succeeded, so failures are only warnings."""

    try:
        async with connect() as client:
            scope = await resources.find_widest_scope(client, resources.RERUN_VERBS)
            keys_by_session = await resources.find_analyses(client, scope, session_ids)
            keys = [key for session_keys in keys_by_session.values() for key in session_keys]
            await resources.rerun_analyses(client, keys)
        if keys:
            print_message(f"Analyses restarted: {len(keys):,}")
    except NoCluster, NotFound:
        pass
    except Error as error:
        print_warning(f"cannot restart existing analyses of these sessions: {error}")
