"""Console output of the commands: messages and progress on stderr, and text tables."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Timer

import typer
lazy from rich.console import Console
lazy from rich.progress import Progress

from cognition_protocols.base.errors import Error
from cognition_protocols.base.formatting import escape_unprintable
lazy from cognition_protocols.queries import Selection, Source
lazy from cognition_protocols.report.layout import Layout
lazy from cognition_protocols.results.model import SessionResult

# A shorter run ends without loading the library that draws the bar.
_PROGRESS_DELAY_SECONDS = 0.5


def print_message(line: str) -> None:
    print(escape_unprintable(line), file=sys.stderr)


def print_warning(line: str) -> None:
    print_message(f"warning: {line}")


class ErrorReporter:
    """Prints non-fatal errors, and records the highest exit code among them."""

    def __init__(self) -> None:
        self.exit_code = 0

    def report_error(self, error: Error) -> None:
        print_message(f"error: {error}")
        self.exit_code = max(self.exit_code, error.exit_code)


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback ``(done, total)`` that updates a progress bar, drawn only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return

    bar: Progress | None = None
    latest: tuple[int, int | None] = 0, None

    def start_bar() -> None:
        nonlocal bar
        # Output to the same terminal must go above the bar. Piped output must stay in the pipe.
        progress = Progress(
            console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
        )
        progress.add_task(label, completed=latest[0], total=latest[1])
        progress.start()
        bar = progress

    def update_bar(done: int, total: int) -> None:
        nonlocal latest
        latest = done, total
        if bar:
            bar.update(bar.task_ids[0], completed=done, total=total)

    timer = Timer(_PROGRESS_DELAY_SECONDS, start_bar)
    timer.daemon = True
    timer.start()
    try:
        yield update_bar
    finally:
        timer.cancel()
        timer.join()
        if bar:
            bar.stop()


def stream_results(
    source: Source, selection: Selection, errors: ErrorReporter, label: str
) -> Iterator[SessionResult]:
    """Yield the results of ``selection``, reporting progress and errors on stderr."""
    result = None
    with show_progress(label) as advance:
        for result in source.stream(
            selection, on_error=errors.report_error, on_progress=advance, on_warning=print_warning
        ):
            yield result
    # If every session failed, exit so that an empty report does not overwrite a good one.
    if errors.exit_code and not result:
        raise typer.Exit(errors.exit_code)


def format_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *, no_wrap_columns: int = 0
) -> str:
    """Format a kubectl-style table. Cells wrap, except in the first ``no_wrap_columns`` columns."""
    layout = Layout(sys.stdout)
    layout.add_table(rows, headings, no_wrap_columns=no_wrap_columns)
    return "\n".join(layout.lines)
