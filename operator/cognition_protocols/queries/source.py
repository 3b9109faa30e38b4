"""The base class for sources of results, with the queries that all of them support."""

import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from itertools import permutations
from pathlib import Path
from typing import Any, Self
lazy import asyncio

from msgspec import Struct, field

from cognition_protocols.base.codes import replace_text
from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.prices import PriceList
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import ALL_SESSIONS, FilterDiagnostics, Selection
from cognition_protocols.results.model import SessionResult
lazy from cognition_protocols.report.serialization import build_csv_row
lazy from cognition_protocols.results.comparison.comparer import Comparer
lazy from cognition_protocols.results.comparison.model import (
    DEFAULT_MIN_EFFECT,
    ComparisonReport,
    parse_min_effect,
)
lazy from cognition_protocols.results.redaction import redact_warning
lazy from cognition_protocols.results.rules import RulesReport, aggregate_rules
lazy from cognition_protocols.results.skills import SkillsReport, aggregate_skills
lazy from cognition_protocols.results.summary import OnSummary, SessionSummary
lazy from cognition_protocols.runtime.threads import run_in_thread, submit_to_thread

_MAX_CAVEATS = 5

type OnError = Callable[[Error], None]
type OnProgress = Callable[[int, int], None]
type OnWarning = Callable[[str], None]


def raise_error(error: Error) -> None:
    raise error


class Callbacks(Struct, frozen=True):
    #: Receives an error of one file or session. If it returns, the query continues.
    on_error: OnError = raise_error
    #: Receives the number of completed steps, and the total.
    on_progress: OnProgress = lambda done, total: None
    #: Receives a reason why the selection may have matched less than intended.
    on_warning: OnWarning = warnings.warn


_DEFAULT_CALLBACKS = Callbacks()


class ComparisonQuery(Struct, frozen=True):
    """The fields are the flags of ``compare``."""

    by: str
    baseline: str | None = None
    pair_by: str | None = None
    measures: Sequence[str] = ()
    # A factory, so that only a comparison imports its module.
    min_effect: float | str = field(default_factory=lambda: DEFAULT_MIN_EFFECT)
    #: The scores for which a lower value is better.
    lower_is_better: Sequence[str] = ()


class Results(list[SessionResult]):
    def __init__(
        self, results: Iterable[SessionResult], errors: list[Error], catalog: Catalog
    ) -> None:
        super().__init__(results)
        #: The files and sessions that could not be read, and the plugins that failed.
        self.errors = errors
        self._catalog = catalog

    def __getstate__(self) -> dict[str, Any]:
        # A catalog holds locks and plugins, which cannot be pickled.
        return {"errors": self.errors, "_catalog": None}

    def rows(self) -> list[dict[str, Any]]:
        """Return a dict for each session, with the CSV format's columns. Unknown is ``None``."""
        catalog = self._catalog or Catalog.load()
        rows = [
            build_csv_row(result, catalog) | {"startTime": result.start_time} for result in self
        ]
        columns = dict.fromkeys(name for row in rows for name in row)
        return [columns | row for row in rows]

    def skills(self) -> SkillsReport:
        """Return the report of the command ``skills`` for these sessions."""
        return aggregate_skills(self)

    def rules(self, lower_is_better: Sequence[str] = ()) -> RulesReport:
        """Return the report of the command ``rules report`` for these sessions."""
        names = [lower_is_better] if isinstance(lower_is_better, str) else lower_is_better
        return aggregate_rules(self, self._catalog or Catalog(), names)


class Source(ABC):
    """``stream`` and ``read`` block. To await a method, enter the source with ``async with``."""

    catalog: Catalog
    #: The files and directories that it reads; empty for a database.
    paths: Sequence[str] = ()
    #: If false, conversations are not returned, and text that may quote one is redacted.
    has_content = True
    #: What messages call a database.
    store_name = "the graph"

    @cached_property
    def prices(self) -> PriceList:
        """The rates of the settings, unless a subclass assigns those that it analyses with."""
        return PriceList.load()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None

    def stream(
        self,
        selection: Selection = ALL_SESSIONS,
        *,
        on_error: OnError = _DEFAULT_CALLBACKS.on_error,
        on_progress: OnProgress = _DEFAULT_CALLBACKS.on_progress,
        on_warning: OnWarning = _DEFAULT_CALLBACKS.on_warning,
    ) -> Iterator[SessionResult]:
        """Yield one result at a time, so that any number fit in memory. See ``Callbacks``."""
        missing_ids, diagnostics = set(selection.sessions), self._create_diagnostics(selection)
        for result in self._iter_results(diagnostics, Callbacks(on_error, on_progress, on_warning)):
            missing_ids.discard(result.session_id)
            yield result
        diagnostics.report_problems(on_error, on_warning)
        prefix = (
            "the files contain no matching"
            if self.paths
            else f"{self.store_name} contains no matching report for"
        )
        for session_id in sorted(missing_ids):
            on_error(InputError(f"{prefix} session {session_id!r}"))

    def read(self, selection: Selection = ALL_SESSIONS) -> Results:
        """Return all results. An error becomes a warning, or is raised if there is no result."""
        errors: list[Error] = []
        results = Results(self.stream(selection, on_error=errors.append), errors, self.catalog)
        if errors and not results:
            raise errors[0]
        if errors:
            more = f" (and {len(errors) - 1} more in .errors)" if errors[1:] else ""
            warnings.warn(f"{errors[0]}{more}", stacklevel=2)
        return results

    async def compare(
        self, query: ComparisonQuery, selection: Selection, callbacks: Callbacks
    ) -> ComparisonReport:
        min_effect = parse_min_effect(query.min_effect)
        is_by_path = "path" in (query.by.strip(), query.pair_by and query.pair_by.strip())
        if is_by_path:
            _check_path_groups(self.paths)
        # The first use imports scipy, which takes a second or more.
        comparer = await run_in_thread(lambda: Comparer(self.catalog, query.by, query.pair_by))
        await self._prepare_scan(selection, callbacks)
        caveats: set[str] = set()

        def add_summary(path: str | None, session: SessionSummary) -> None:
            comparer.add(session._replace(path=path) if path else session)
            for text in (
                session.caveats if self.has_content else map(redact_warning, session.caveats)
            ):
                if text not in caveats and len(caveats) < _MAX_CAVEATS:
                    caveats.add(text)
                    located = f"first in session {session.session_id!r}: {text}"
                    callbacks.on_warning(replace_text(text, located))

        # Each path is read separately, so that two runs which share a session id are not merged.
        for path in self.paths if is_by_path else [None]:
            previous_count = comparer.session_count
            await self._scan_summaries(selection, path, partial(add_summary, path), callbacks)
            if path and comparer.session_count == previous_count:
                raise InputError(f"{path} contains no session to compare")
        return await run_in_thread(
            lambda: comparer.build_report(
                query.baseline, query.measures, min_effect, query.lower_is_better
            )
        )

    def _create_diagnostics(self, selection: Selection) -> FilterDiagnostics:
        return FilterDiagnostics(selection, protocols=set(self.catalog.detectors.names()))

    async def _prepare_scan(self, selection: Selection, callbacks: Callbacks) -> None:  # noqa: B027
        """Run once before the calls of ``_scan_summaries``."""

    @abstractmethod
    def _iter_results(
        self, diagnostics: FilterDiagnostics, callbacks: Callbacks
    ) -> Iterator[SessionResult]:
        """Yield the results that match ``diagnostics.selection``, and fill ``diagnostics``."""

    @abstractmethod
    async def _scan_summaries(
        self, selection: Selection, path: str | None, add: OnSummary, callbacks: Callbacks
    ) -> None:
        """Call ``add`` for each matching session, in any order. Read only ``path``, if given."""


class BlockingSource[S: Source]:
    """An entered copy of a source, for a caller that does not await.

    Its event loop has its own thread, because the caller's may already run one, as in a notebook.
    """

    def __init__(self, source: S, loop: asyncio.AbstractEventLoop) -> None:
        self.source, self._loop = copy(source), loop

    def run[T](self, call: Callable[[S], Awaitable[T]]) -> T:
        async def await_call() -> T:
            return await call(self.source)

        future = asyncio.run_coroutine_threadsafe(await_call(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


@contextmanager
def open_blocking[S: Source](source: S) -> Iterator[BlockingSource[S]]:
    loop = asyncio.new_event_loop()
    blocking, stopped = BlockingSource(source, loop), submit_to_thread(loop.run_forever)
    try:
        blocking.run(lambda source: source.__aenter__())
        try:
            yield blocking
        finally:
            # When a partly read stream is collected at exit, the loop's thread no longer runs.
            if not sys.is_finalizing():
                blocking.run(lambda source: source.__aexit__())
    finally:
        if not sys.is_finalizing():
            loop.call_soon_threadsafe(loop.stop)
            stopped.result()
            loop.close()


def _check_path_groups(paths: Sequence[str]) -> None:
    if not paths:
        raise InputError("grouping by path needs files, but these sessions are stored")
    for inner, outer in permutations(paths, 2):
        if Path(os.path.realpath(inner)).is_relative_to(os.path.realpath(outer)):
            raise InputError(
                f"{inner} is also read as part of {outer}; give paths that do not overlap"
            )
