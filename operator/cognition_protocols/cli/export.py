"""``cognition-protocols export``"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from cognition_protocols.base.errors import DependencyError, Error, InputError
from cognition_protocols.base.formatting import pluralize
from cognition_protocols.cli.console import (
    ErrorReporter,
    print_message,
    print_warning,
    show_progress,
    stream_results,
)
from cognition_protocols.cli.options import (
    AgentFilter,
    DataOption,
    ProtocolFilter,
    Since,
    Until,
    Where,
    build_selection,
)
lazy from cognition_protocols.queries.repository import StoredResults
lazy from cognition_protocols.queries.source import BlockingSource, open_blocking
lazy from cognition_protocols.queries.stores import create_stored_results
lazy from cognition_protocols.session import Session
lazy from cognition_protocols.storage.sources import EXPIRED_REASON
lazy from cognition_protocols.traces.session_files import to_session_document

app = typer.Typer(add_completion=False)

_PAGE_SIZE = 1000


@app.command()
def export(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The directory to write to.")
    ],
    sessions: Annotated[
        list[str] | None, typer.Argument(metavar="[SESSION]...", help="By default, all.")
    ] = None,
    protocol: ProtocolFilter = None,
    agent: AgentFilter = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    data: DataOption = None,
) -> None:
    """Write stored sessions as files that `analyze` and `load` read, one for each session.

    The files contain the conversations, and only you can read them. A filter matches only sessions
    that have been analysed.
    """
    errors, source = ErrorReporter(), create_stored_results(data)
    selection = build_selection(sessions, protocol, agent, since, until, where)
    exported_count = expired_count = 0
    with open_blocking(source) as blocking:
        if protocol or agent or since or until or where:
            results = stream_results(source, selection, errors, "Selecting")
            session_ids = [result.session_id for result in results]
        else:
            session_ids = list(dict.fromkeys(sessions or _iter_session_ids(blocking)))
        with show_progress("Exporting") as advance:
            for index, session_id in enumerate(session_ids):
                advance(index, len(session_ids))
                try:
                    session = _read_session(blocking, session_id)
                except DependencyError:
                    raise
                except Error as error:
                    if error.reason == EXPIRED_REASON and not sessions:
                        expired_count += 1
                    else:
                        errors.report_error(InputError(f"cannot export {session_id!r}: {error}"))
                else:
                    _write_session(session, output)
                    exported_count += 1
    if expired_count:
        print_warning(f"left out {pluralize(expired_count, 'session')} whose content has expired")
    print_message(f"Exported {pluralize(exported_count, 'session')} to {output}")
    raise typer.Exit(errors.exit_code)


def _iter_session_ids(blocking: BlockingSource[StoredResults]) -> Iterator[str]:
    page = [""]
    while page := blocking.run(lambda source: source.store.list_session_ids(page[-1], _PAGE_SIZE)):
        yield from page


def _read_session(blocking: BlockingSource[StoredResults], session_id: str) -> Session:
    return blocking.run(lambda source: source.get_session(session_id))


def _make_file_name(session_id: str) -> str:
    """Keep only safe characters. The hash separates ids that differ in case or in other ones."""
    slug = "-".join(re.findall(r"[A-Za-z0-9]+", session_id))[:60] or "session"
    return f"{slug}-{hashlib.sha256(session_id.encode()).hexdigest()[:16]}.json"


def _write_session(session: Session, directory: Path) -> None:
    """Write a private temporary file and rename it, so that no reader sees a partial session."""
    document = to_session_document(session)
    if session.score_notes:
        document["scoreNotes"] = session.score_notes
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(
            "w", dir=directory, prefix=".", suffix=".tmp", delete_on_close=False
        ) as file:
            file.write(json.dumps(document, default=str))
            file.close()
            Path(file.name).replace(directory / _make_file_name(session.id))
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from None
