"""Sources that store finished results, and so support lookup by id, pagination and monitors."""

import asyncio
import base64
import logging
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from copy import replace
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import PurePath
from typing import Self

from cognition_protocols.base.codes import CodedWarning, WarningText
from cognition_protocols.base.errors import Error, InputError, SessionNotFound
from cognition_protocols.base.filters import parse_duration
from cognition_protocols.base.records import RecordWithWarnings
from cognition_protocols.detection.harness_files import load_declarations
from cognition_protocols.evaluation.profile import REDACTED
from cognition_protocols.protocols.catalog import Catalog, MetricsReport
from cognition_protocols.queries.source import (
    Callbacks,
    ComparisonQuery,
    Source,
    open_blocking,
    raise_error,
)
from cognition_protocols.results.comparison.model import INCOMPLETE_WARNING, ComparisonReport
from cognition_protocols.results.filters import ALL_SESSIONS, FilterDiagnostics, Selection
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.monitors.model import READ_ERROR, MonitorReport, MonitorsReport
from cognition_protocols.results.monitors.scan import evaluate_monitor
from cognition_protocols.results.monitors.spec import MonitorSpec
from cognition_protocols.results.redaction import redact_content
from cognition_protocols.results.row_facts import RowFacts, get_profile_key
from cognition_protocols.results.rules import RulesCounter, RulesReport
from cognition_protocols.results.skills import SkillsCounter, SkillsReport
from cognition_protocols.results.summary import OnSummary
from cognition_protocols.runtime.threads import run_in_thread
from cognition_protocols.session import Session
from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.interface import StoreFactory

DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE = 100, 1000
_MAX_READ_ERRORS = 10
# The limit on full scans, and on reads of conversations. More would only use more memory.
_CONCURRENCY = 2


class ContentWithheld(Error):
    exit_code = 2
    reason = "ContentWithheld"
    permanent = True


class ReadOnlySource(Error):
    exit_code = 2
    reason = "ReadOnlySource"
    permanent = True


class ResultPage(RecordWithWarnings):
    """The schema of ``--format json``, one page at a time, sorted by session id."""

    sessions: list[SessionResult]
    #: ``None`` on the last page.
    next_cursor: str | None
    #: Files that could not be read, and filters that may have matched less than intended.
    warnings: list[WarningText]


class ResultRepository(Source):
    """Enter it once, and call it from any task of that event loop, which it never blocks.

    An invalid query raises ``InputError``, an unknown id ``SessionNotFound``, and an outage
    ``GraphUnavailable``.
    """

    def __init__(self, catalog: Catalog, *, content: bool, paths: Sequence[str] = ()) -> None:
        self.catalog, self.paths, self.has_content = catalog, paths, content
        self._scan_slots = asyncio.Semaphore(_CONCURRENCY)
        self._read_slots = asyncio.Semaphore(_CONCURRENCY)

    async def get_page(
        self,
        selection: Selection = ALL_SESSIONS,
        cursor: str | None = None,
        limit: int = DEFAULT_PAGE_SIZE,
    ) -> ResultPage:
        """Return a page. Cursors survive inserts and deletes. Only the first page has warnings."""
        if not 1 <= limit <= MAX_PAGE_SIZE:
            raise InputError(f"the limit must be from 1 to {MAX_PAGE_SIZE:,}")
        after = _decode_cursor(cursor) if cursor else ""
        warnings = [] if cursor else await self.list_warnings(selection)
        requested_ids = () if cursor else selection.sessions
        results = await self._read_page(selection, after, max(limit + 1, len(requested_ids)))
        found_ids = {result.session_id for result in results}
        warnings += [
            CodedWarning(
                "FilterMismatch", f"there is no matching result for session {session_id!r}"
            )
            for session_id in dict.fromkeys(requested_ids)
            if session_id not in found_ids
        ]
        return ResultPage(
            sessions=await self._redact(results[:limit]),
            next_cursor=_encode_cursor(results[limit - 1].session_id) if results[limit:] else None,
            warnings=warnings,
        )

    async def iter_batches(
        self, selection: Selection = ALL_SESSIONS
    ) -> AsyncIterator[list[SessionResult]]:
        """Yield all matching results, sorted by session id."""
        async for batch in self._read_batches(selection):
            yield await self._redact(batch)

    async def read_row_facts(self, versions: Mapping[str, object]) -> dict[str, RowFacts]:
        """Return those facts that are stored, which are much faster to read than to build."""
        return {}

    async def build_row_facts(self, session_ids: Sequence[str]) -> dict[str, RowFacts]:
        """Return the facts of each result. They have both the full and the redacted verdicts."""

        def convert_results(results: list[SessionResult]) -> dict[str, RowFacts]:
            return {item.session_id: RowFacts.from_result(item, self.catalog) for item in results}

        facts_by_id: dict[str, RowFacts] = {}
        # Results that outlive their batch would cause full garbage collections.
        async for batch in self._read_batches(Selection(sessions=session_ids)):
            facts_by_id |= await run_in_thread(partial(convert_results, batch))
        return facts_by_id

    async def get_result(self, session_id: str) -> SessionResult:
        results = await self._read_page(Selection(sessions=[session_id]), "", 1)
        if not results:
            raise SessionNotFound(f"there is no result for session {session_id!r}")
        return (await self._redact(results))[0]

    async def get_session(self, session_id: str) -> Session:
        """Return a new copy of the conversation."""
        if not self.has_content:
            raise ContentWithheld("conversations are not served here, because of --no-content")
        async with self._read_slots:
            return await self._read_session(session_id)

    async def annotate_session(self, session_id: str, update: Annotations) -> Annotations:
        """Add scores and labels to a stored session, and return all of its annotations."""
        raise ReadOnlySource(
            "sessions that are served from files cannot be annotated; "
            "pass --scores FILE, or load them into a store and serve that"
        )

    async def get_comparison(
        self, query: ComparisonQuery, selection: Selection
    ) -> ComparisonReport:
        """``compare`` for a remote caller: all warnings are in the report."""
        if self.paths and query.by.strip() == "path" and query.baseline is not None:
            query = replace(query, baseline=self._find_served_path(query.baseline))
        errors = await self._format_read_errors()
        warnings = [INCOMPLETE_WARNING, *errors] if errors else []
        async with self._scan_slots:
            report = await self.compare(query, selection, Callbacks(on_warning=warnings.append))
        report.warnings[:0] = dict.fromkeys(warnings)
        return report

    async def evaluate_monitor(
        self, name: str, spec: MonitorSpec, end_time: datetime | None = None
    ) -> MonitorReport:
        """Evaluate the window that ends at ``end_time``, or now. An outage gives Unknown."""
        end_time, read_errors = end_time or datetime.now(UTC), []

        async def scan(
            diagnostics: FilterDiagnostics, add: OnSummary, metrics: Sequence[str] | None
        ) -> None:
            await self._refresh_catalog()
            read_errors.extend(await self._format_read_errors())
            await self._diagnose_filter(diagnostics)
            await self._scan_metrics(diagnostics.selection, add, metrics)

        async with self._scan_slots:
            result = await evaluate_monitor(spec, self.catalog, scan, end_time)
        result.warnings[:0] = read_errors
        if read_errors and result.passed == "True":
            result.passed, result.reason, result.message = "Unknown", READ_ERROR, INCOMPLETE_WARNING
        return MonitorReport(**dict(result), name=name, spec=spec, evaluation_time=end_time)

    async def _scan_metrics(
        self, selection: Selection, add: OnSummary, metrics: Sequence[str] | None
    ) -> None:
        """Like ``_scan_summaries``, but values other than ``metrics`` may be omitted."""
        await self._scan_summaries(selection, None, add, Callbacks())

    async def get_skills(self, selection: Selection = ALL_SESSIONS) -> SkillsReport:
        warnings, counter = await self.list_warnings(selection), SkillsCounter()
        async with self._scan_slots:
            await self._count_skills(selection, counter)
        report = counter.build_report()
        report.warnings[:0] = warnings
        return report

    async def get_rules(
        self, selection: Selection = ALL_SESSIONS, lower_is_better: Sequence[str] = ()
    ) -> RulesReport:
        await self._refresh_catalog()
        warnings = await self.list_warnings(selection)
        # The first use imports scipy, which takes a second or more.
        counter = await run_in_thread(lambda: RulesCounter(self.catalog))
        async with self._scan_slots:
            async for batch in self.iter_batches(selection):
                await run_in_thread(partial(counter.add, batch))
            report = await run_in_thread(lambda: counter.build_report(lower_is_better))
        report.warnings[:0] = warnings
        return report

    async def list_metrics(self) -> MetricsReport:
        await self._refresh_catalog()
        return self.catalog.list_metrics()

    async def list_warnings(self, selection: Selection = ALL_SESSIONS) -> list[str]:
        """Return reasons why results may be incomplete. Raise for an unknown label key."""
        warnings, diagnostics = (
            await self._format_read_errors(),
            self._create_diagnostics(selection),
        )
        await self._diagnose_filter(diagnostics)
        diagnostics.report_problems(raise_error, warnings.append)
        return warnings

    def _iter_results(
        self, diagnostics: FilterDiagnostics, callbacks: Callbacks
    ) -> Iterator[SessionResult]:
        selection, read_count = diagnostics.selection, 0
        with open_blocking(self) as blocking:
            blocking.run(lambda repository: repository._diagnose_filter(diagnostics))
            total = blocking.run(lambda repository: repository._count_results(selection))
            batches = blocking.source.iter_batches(selection)
            while batch := blocking.run(lambda _: anext(batches, None)):
                callbacks.on_progress(read_count := read_count + len(batch), total)
                yield from batch

    async def _prepare_scan(self, selection: Selection, callbacks: Callbacks) -> None:
        await self._refresh_catalog()
        diagnostics = self._create_diagnostics(selection)
        await self._diagnose_filter(diagnostics)
        diagnostics.report_problems(callbacks.on_error, callbacks.on_warning)

    async def _format_read_errors(self) -> list[str]:
        errors = await self._list_read_errors()
        omitted = errors[_MAX_READ_ERRORS:]
        more = [f"and {len(omitted):,} more; see the log"] if omitted else []
        return [CodedWarning("ReadError", text) for text in errors[:_MAX_READ_ERRORS] + more]

    def _find_served_path(self, requested: str) -> str:
        """Match ``requested`` as text: a remote caller's path must never be resolved on disk."""
        for path in self.paths:
            if PurePath(path) == PurePath(requested):
                return path
        raise InputError(f"the baseline must be a path that is served: {', '.join(self.paths)}")

    async def _redact(self, results: list[SessionResult]) -> list[SessionResult]:
        if self.has_content:
            return results
        return await run_in_thread(
            lambda: [redact_content(result, self.catalog) for result in results]
        )

    async def _refresh_catalog(self) -> None:
        """Add the protocols that are declared in the underlying store."""

    async def _list_read_errors(self) -> list[str]:
        """Describe the input that could not be turned into results."""
        return []

    @abstractmethod
    async def check(self) -> None:
        """Raise an ``Error`` if no query could be answered now."""

    @abstractmethod
    async def poll_versions(self) -> tuple[dict[str, object], bool]:
        """Return, by session id and oldest first, a value that changes with the result.

        If the flag is true, these are all sessions. Otherwise they are those that may have changed
        since the last call, so there can be only one caller.
        """

    @abstractmethod
    async def _count_results(self, selection: Selection) -> int: ...

    @abstractmethod
    async def _read_page(
        self, selection: Selection, after: str, limit: int
    ) -> list[SessionResult]: ...

    @abstractmethod
    def _read_batches(self, selection: Selection) -> AsyncIterator[list[SessionResult]]: ...

    @abstractmethod
    async def _read_session(self, session_id: str) -> Session: ...

    @abstractmethod
    async def _count_skills(self, selection: Selection, counter: SkillsCounter) -> None: ...

    @abstractmethod
    async def _diagnose_filter(self, diagnostics: FilterDiagnostics) -> None: ...


def _encode_cursor(session_id: str) -> str:
    return base64.urlsafe_b64encode(f">{session_id}<".encode()).decode().rstrip("=")


def _decode_cursor(cursor: str) -> str:
    try:
        session_id = base64.urlsafe_b64decode(f"{cursor}==").decode()[1:-1]
    except ValueError:
        session_id = ""
    # Without this check, a truncated cursor would decode to another session id.
    if _encode_cursor(session_id) != cursor:
        raise InputError(
            f"invalid cursor {cursor[:40]!r}: expected the unmodified nextCursor "
            "of the previous page"
        )
    return session_id


logger = logging.getLogger(__name__)


class StoredResults(ResultRepository):
    """Each ``async with`` block uses a new store from ``create_store``. It analyses nothing."""

    def __init__(self, create_store: StoreFactory, catalog: Catalog, *, content: bool) -> None:
        super().__init__(catalog, content=content)
        self._create_store, self._declarations = create_store, load_declarations()
        #: The protocols of ``--protocol`` files, which take precedence over the cluster's.
        self._local_protocols = set(self.catalog.declared)

    async def __aenter__(self) -> Self:
        # Not entered, so that a server can start while its store is unreachable.
        self.store = self._create_store()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.store.close()

    async def check(self) -> None:
        await self.store.check()

    async def poll_versions(self) -> tuple[dict[str, object], bool]:
        await self._refresh_catalog()
        return await self.store.poll_versions()

    async def read_row_facts(self, versions: Mapping[str, object]) -> dict[str, RowFacts]:
        """Omit the facts that come from other profiles than those of the catalog."""
        facts_by_id = await self.store.read_row_facts(versions)
        get_key = cache(partial(get_profile_key, catalog=self.catalog))
        other_ids = {
            session_id
            for session_id, facts in facts_by_id.items()
            for evaluation in facts.evaluations
            if evaluation.profile_key != get_key(evaluation.protocol)
        }
        return {key: facts for key, facts in facts_by_id.items() if key not in other_ids}

    async def annotate_session(self, session_id: str, update: Annotations) -> Annotations:
        annotations = await self.store.annotate_session(session_id, update)
        if not self.has_content:
            annotations.notes = dict.fromkeys(annotations.notes, REDACTED)
        return annotations

    async def _refresh_catalog(self) -> None:
        stored = {item.name: item for item in await self.store.read_definitions()}
        deleted = await self.store.read_definitions(deleted=True)
        for name in self.catalog.declared.keys() - stored.keys() - self._local_protocols:
            self.catalog.remove_definition(name)
        for name, definition in stored.items():
            if name not in self._local_protocols and self.catalog.declared.get(name) != definition:
                try:
                    self.catalog.add_definition(definition)
                except InputError as error:
                    logger.warning("ignoring the stored protocol %r: %s", name, error)
        for definition in deleted:
            self.catalog.add_deleted_definition(definition)

    async def _count_results(self, selection: Selection) -> int:
        return await self.store.count_results(selection)

    async def _read_page(self, selection: Selection, after: str, limit: int) -> list[SessionResult]:
        await self._refresh_catalog()
        return await self.store.read_page(selection, after, limit, self.catalog)

    async def _read_batches(self, selection: Selection) -> AsyncIterator[list[SessionResult]]:
        await self._refresh_catalog()
        batch = []
        async for result in self.store.iter_results(selection, self.catalog):
            batch.append(result)
            if len(batch) == DEFAULT_PAGE_SIZE:
                yield batch
                batch = []
        if batch:
            yield batch

    async def _read_session(self, session_id: str) -> Session:
        session = await self.store.read_conversation(session_id)
        session.declarations = self._declarations
        return session

    async def _scan_summaries(
        self, selection: Selection, path: str | None, add: OnSummary, callbacks: Callbacks
    ) -> None:
        await self.store.scan_summaries(selection, self.catalog, add)

    async def _scan_metrics(
        self, selection: Selection, add: OnSummary, metrics: Sequence[str] | None
    ) -> None:
        await self.store.scan_summaries(selection, self.catalog, add, metrics)

    async def _count_skills(self, selection: Selection, counter: SkillsCounter) -> None:
        await self.store.scan_detections(selection, lambda result: counter.add([result]))

    async def _diagnose_filter(self, diagnostics: FilterDiagnostics) -> None:
        await self.store.diagnose_filter(diagnostics)


class MonitorCache:
    """Evaluates a monitor on request, at most once per ``spec.interval``."""

    def __init__(self, repository: ResultRepository, specs: Mapping[str, MonitorSpec]) -> None:
        self._repository, self._specs = repository, specs
        self._reports: dict[str, MonitorReport] = {}
        self._lock = asyncio.Lock()

    async def get_report(self) -> MonitorsReport:
        request_time = datetime.now(UTC)
        async with self._lock:
            for name, spec in self._specs.items():
                cached = self._reports.get(name)
                if not cached or request_time - cached.evaluation_time >= parse_duration(
                    spec.interval
                ):
                    self._reports[name] = await self._repository.evaluate_monitor(name, spec)
            return MonitorsReport(monitors=list(self._reports.values()))
