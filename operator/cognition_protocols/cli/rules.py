"""``cognition-protocols rules``"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, TextIO

import typer

from cognition_protocols.base.errors import DependencyError, Error, InputError
from cognition_protocols.base.formatting import pluralize
from cognition_protocols.base.settings import MIB
from cognition_protocols.cli.console import ErrorReporter, print_message, stream_results
from cognition_protocols.cli.options import (
    AgentFilter,
    DataOption,
    HarnessFiles,
    NoCache,
    OutputOption,
    PricesFile,
    ProtocolFiles,
    ScoresFile,
    Since,
    TableOrJson,
    Until,
    Where,
    build_selection,
    check_output,
)
from cognition_protocols.report.output import resolve_format, write_buffered
lazy from cognition_protocols.analysis.memory import estimate_session_bytes
lazy from cognition_protocols.protocols.catalog import Catalog
lazy from cognition_protocols.protocols.rules.mining import MIN_SESSIONS, is_held_out, mine_rules
lazy from cognition_protocols.queries.drafts import check_drafts
lazy from cognition_protocols.queries.files import FilesWithContent
lazy from cognition_protocols.queries.functions import create_source
lazy from cognition_protocols.queries.repository import ResultRepository
lazy from cognition_protocols.queries.source import Source, open_blocking
lazy from cognition_protocols.report.rules import write_suggestions, write_table
lazy from cognition_protocols.results.comparison.model import INCOMPLETE_WARNING
lazy from cognition_protocols.results.rules import aggregate_rules, rank_rules
lazy from cognition_protocols.session import Session
lazy from cognition_protocols.storage.sources import EXPIRED_REASON

app = typer.Typer(add_completion=False, no_args_is_help=True)

# Mining holds its sessions in memory, and uses only the first ones that fit in these limits.
_MAX_MINED_SESSIONS, _MAX_MINED_BYTES = 2000, 1024 * MIB

_OptionalPaths = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PATH]...",
        help="Files, directories, or - for stdin. By default, the stored sessions.",
    ),
]
_LowerIsBetter = Annotated[
    list[str] | None,
    typer.Option(metavar="SCORE", help="A score for which lower is better. Repeatable."),
]


@app.callback()
def rules() -> None:
    """Show how often rules are violated and what that costs, or suggest new rules."""


@app.command()
def report(
    paths: _OptionalPaths = None,
    protocol: ProtocolFiles = None,
    agent: AgentFilter = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    harness: HarnessFiles = None,
    prices: PricesFile = None,
    scores: ScoresFile = None,
    lower_is_better: _LowerIsBetter = None,
    format: Annotated[
        TableOrJson | None,
        typer.Option("--format", help="By default the extension of --output, or else table."),
    ] = None,
    output: OutputOption = None,
    no_cache: NoCache = False,
    data: DataOption = None,
) -> None:
    """Show each rule's violations, and how scores and cost differ when it is violated.

    With --protocol and no PATH, check the file's rules on the stored sessions. Nothing is written.
    """
    check_output(output, *(paths or ()), scores, prices, *(protocol or ()), *(harness or ()))
    if paths and not protocol:
        raise InputError("files have no rules; add --protocol FILE, or try `rules suggest`")
    is_json = resolve_format(TableOrJson, format, output) is TableOrJson.JSON
    selection, errors = build_selection((), (), agent, since, until, where), ErrorReporter()
    source = create_source(
        paths or [],
        protocol_files=protocol or [],
        harness_files=harness or [],
        prices_file=prices,
        scores_file=scores,
        data=data,
        cache=not no_cache,
    )
    if protocol and not any(item.spec.rules for item in source.catalog.declared.values()):
        raise InputError(f"{', '.join(map(str, protocol))}: spec.rules is empty")
    inverted = lower_is_better or ()
    results = stream_results(source, selection, errors, "Checking")
    if not isinstance(source, ResultRepository):
        totals = aggregate_rules(results, source.catalog, inverted)
    elif protocol:
        drafts = Catalog.load(protocol)
        with _open_session_loader(source, errors) as load_session:
            totals = aggregate_rules(check_drafts(drafts, results, load_session), drafts, inverted)
    else:
        with open_blocking(source) as blocking:
            totals = blocking.run(lambda repository: repository.get_rules(selection, inverted))
    if not totals.sessions:
        hint = "check the paths and the filters" if paths else "check the filters"
        if not (paths or data):
            hint += ", or run `backfill`"
        raise InputError(f"there is no analysed session to report on; {hint}")
    if errors.exit_code:
        totals.warnings.insert(0, INCOMPLETE_WARNING)

    def write_report(file: TextIO) -> None:
        if is_json:
            print(totals.model_dump_json(indent=2, ensure_ascii=True), file=file)
        else:
            write_table(totals, file)

    write_buffered(write_report, output, direct=not is_json)
    raise typer.Exit(errors.exit_code)


@app.command()
def suggest(
    paths: _OptionalPaths = None,
    min_support: Annotated[
        float,
        typer.Option(
            min=0.5, max=1, metavar="SHARE", help="The share of sessions in which a rule must hold."
        ),
    ] = 0.8,
    limit: Annotated[
        int, typer.Option(min=1, max=64, metavar="N", help="The maximum number of rules.")
    ] = 12,
    agent: AgentFilter = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    harness: HarnessFiles = None,
    scores: ScoresFile = None,
    lower_is_better: _LowerIsBetter = None,
    output: OutputOption = None,
    data: DataOption = None,
) -> None:
    """Print a CognitionProtocol with the rules that the sessions nearly always follow.

    No model is used. The rules whose violation goes with a worse score come first.
    """
    check_output(output, *(paths or ()), scores, *(harness or ()))
    selection, errors = build_selection((), (), agent, since, until, where), ErrorReporter()
    options: dict[str, Any] = {"harness_files": harness or [], "scores_file": scores}
    source = (
        FilesWithContent(paths, evaluate=False, **options)
        if paths and not data
        else create_source(paths or [], data=data, **options)
    )
    sessions: list[Session] = []
    session_scores, size, sample_note = [], 0, ""
    with _open_session_loader(source, errors) as load_session:
        for result in stream_results(source, selection, errors, "Reading"):
            if len(sessions) == _MAX_MINED_SESSIONS or size > _MAX_MINED_BYTES:
                sample_note = "the first "
                break
            if session := load_session(result.session_id):
                sessions.append(session)
                session_scores.append(result.scores)
                size += estimate_session_bytes(session)
    ranked = rank_rules(mine_rules(sessions, min_support), session_scores, lower_is_better or ())
    sample = f"{sample_note}{pluralize(len(sessions), 'session')}"
    if ranked:
        held_out_count = sum(is_held_out(session.id) for session in sessions)
        summary = f"Mined from {sample}, of which {held_out_count:,} were held out."
        if omitted := ranked[limit:]:
            summary += f" --limit omits {pluralize(len(omitted), 'more rule')}."
        write_buffered(partial(write_suggestions, ranked[:limit], summary), output, direct=False)
    else:
        print_message(
            f"No rule was found in {sample}. A rule must apply to {MIN_SESSIONS} sessions or "
            f"more, hold in {min_support:.0%} of them, and also hold in held-out sessions."
        )
    raise typer.Exit(errors.exit_code)


@contextmanager
def _open_session_loader(
    source: Source, errors: ErrorReporter
) -> Iterator[Callable[[str], Session | None]]:
    """Yield a function that returns a result's session, or None if it is expired or unreadable."""
    if isinstance(source, FilesWithContent):
        yield source.pop_session
        return
    assert isinstance(source, ResultRepository)
    with open_blocking(source) as blocking:

        def load_session(session_id: str) -> Session | None:
            try:
                return blocking.run(lambda repository: repository.get_session(session_id))
            except DependencyError:
                raise
            except Error as error:
                if error.reason != EXPIRED_REASON:
                    errors.report_error(Error(f"session {session_id!r}: {error}"))
                return None

        yield load_session
