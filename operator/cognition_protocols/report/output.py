"""Selects the output format and destination."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TextIO

from cognition_protocols.base.errors import InputError
lazy from cognition_protocols.prices import PriceList
lazy from cognition_protocols.protocols.catalog import Catalog
lazy from cognition_protocols.report.html import write_html
lazy from cognition_protocols.report.junit import write_junit
lazy from cognition_protocols.report.markdown import write_markdown
lazy from cognition_protocols.report.serialization import write_csv, write_json
lazy from cognition_protocols.report.terminal import write_table
lazy from cognition_protocols.results.gate import Gate
lazy from cognition_protocols.results.model import SessionResult
lazy from cognition_protocols.session import Session


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    HTML = "html"
    MARKDOWN = "markdown"
    JUNIT = "junit"


_EXTENSION_ALIASES = {"md": "markdown", "xml": "junit"}


def resolve_format[F: StrEnum](formats: type[F], requested: F | None, path: Path | None) -> F:
    """Return ``requested``, or else the format that the extension of ``path`` names, or table."""
    extension = path.suffix.lower().removeprefix(".") if path else ""
    name = _EXTENSION_ALIASES.get(extension, extension)
    return requested or formats(name if name in formats else "table")


def write_results(
    results: Iterable[SessionResult],
    output_format: Format | None,
    path: Path | None,
    catalog: Catalog,
    load_session: Callable[[str], Session] | None = None,
    gate: Gate | None = None,
    prices: PriceList | None = None,
) -> None:
    """Write to ``path`` or stdout. The format defaults to the extension of ``path``.

    With a function to load sessions by id, the HTML report includes their conversations, and
    the cost of each call at ``prices``.
    Markdown and JUnit include the outcome of ``gate``, to which the caller adds each result.
    """
    output_format = resolve_format(Format, output_format, path)
    if load_session and output_format is not Format.HTML:
        raise InputError("--with-content is for the page; add --format html, or -o report.html")
    write = _get_writer(output_format, catalog, load_session, gate, prices)
    write_buffered(
        partial(write, results),
        path,
        direct=output_format is Format.TABLE,
        private=bool(load_session),
    )


def write_buffered(
    write: Callable[[TextIO], None], path: Path | None, *, direct: bool, private: bool = False
) -> None:
    """Call ``write``, and copy its output to ``path`` or stdout only if it succeeds.

    With ``direct`` and no ``path``, ``write`` gets stdout itself, so it can detect a terminal.
    With ``private``, a new file is readable only by its owner. Stdout is flushed, so that in a
    log of both streams the output precedes later messages.
    """
    if path is None and direct:
        write(sys.stdout)
        sys.stdout.flush()
        return
    if path and not _is_writable(path):
        raise InputError(f"cannot write to {path}: it must be a file in a writable directory")
    # Buffer the document, so that a failure neither replaces an earlier report nor leaves partial
    # output in a pipe, and no progress bar is drawn over it.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as buffer:
        write(buffer)
        buffer.seek(0)
        if path is None:
            shutil.copyfileobj(buffer, sys.stdout)
            sys.stdout.flush()
            return
        try:
            if private:
                path.touch(mode=0o600)
            with path.open("w", encoding="utf-8", newline="") as file:
                shutil.copyfileobj(buffer, file)
        except OSError as error:
            raise InputError(f"cannot write to {path}: {error.strerror}") from None


def _is_writable(path: Path) -> bool:
    # os.path returns False where Path raises, such as for a name that is too long.
    if os.path.exists(path):  # noqa: PTH110
        return not path.is_dir() and os.access(path, os.W_OK)
    return os.access(path.parent, os.W_OK)


def _get_writer(
    output_format: Format,
    catalog: Catalog,
    load_session: Callable[[str], Session] | None,
    gate: Gate | None,
    prices: PriceList | None,
) -> Callable[[Iterable[SessionResult], TextIO], None]:
    if output_format is Format.HTML:
        return partial(write_html, catalog=catalog, load_session=load_session, prices=prices)
    if output_format is Format.MARKDOWN:
        return partial(write_markdown, catalog=catalog, gate=gate)
    if output_format is Format.JUNIT:
        return partial(write_junit, gate=gate)
    if output_format is Format.TABLE:
        return partial(write_table, catalog=catalog)
    return write_json if output_format is Format.JSON else partial(write_csv, catalog=catalog)
