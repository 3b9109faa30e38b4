"""Computes results from files, in parallel on all cores."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing
from copy import copy
from functools import cache as memoize
from functools import cached_property, partial
from importlib.metadata import EntryPoint
from pathlib import Path
from threading import Event
from typing import NamedTuple

from msgspec.structs import asdict

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.analysis.labels import validate_labels
from cognition_protocols.analysis.memory import estimate_session_bytes
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.base.settings import MIB, VARIABLE_PREFIX
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.builtin import ProtocolSettings
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.queries.cache import (
    Cache,
    DiskCache,
    compute_installation_key,
    compute_key,
)
from cognition_protocols.queries.file_index import FileIndex
from cognition_protocols.queries.incremental import IncrementalReader, ReadItem, store_result
from cognition_protocols.queries.source import Callbacks, OnProgress, OnWarning, Source
from cognition_protocols.results.filters import FilterDiagnostics, Selection
from cognition_protocols.results.model import SessionResult
from cognition_protocols.session import Declaration, Session
from cognition_protocols.traces.files import find_files
lazy from cognition_protocols.detection.definitions import Project, apply_definitions, read_project
lazy from cognition_protocols.mce.plugins import find_entry_points
lazy from cognition_protocols.results.summary import OnSummary, SessionSummary
lazy from cognition_protocols.runtime.threads import run_in_thread, submit_to_thread
lazy from cognition_protocols.traces.reading import build_no_calls_error
lazy from cognition_protocols.traces.score_files import ScoreFile

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

# Reading pauses while the sessions in progress need more memory than this.
_READ_AHEAD_BYTES = 128 * MIB
# Sessions are analysed in this process until their estimated sizes reach this total, because that
# takes less time than starting workers. A larger session always gets a worker's memory limit.
_MAX_IN_PROCESS_BYTES, _MAX_IN_PROCESS_SESSION_BYTES = 128 * MIB, 16 * MIB


def _prepare_session(
    labels: dict[str, str],
    declarations: tuple[Declaration, ...],
    scores: ScoreFile | None,
    project: Project | None,
    session: Session,
) -> None:
    session.labels |= labels
    session.declarations = declarations
    if scores:
        scores.add_scores(session)
    if project:
        apply_definitions(session, project)


class _WorkerAnalyzer:
    """A picklable copy of a pipeline that has no judge and no plugin."""

    def __init__(self, pipeline: Pipeline, options: AnalysisOptions) -> None:
        self._definitions = list(pipeline.catalog.declared.values())
        self._names = _list_protocol_names(pipeline.catalog)
        self._declarations, self._prices, self._options = (
            pipeline.declarations,
            pipeline.prices,
            options,
        )

    @cached_property
    def _pipeline(self) -> Pipeline:
        catalog = Catalog.load()
        for definition in self._definitions:
            catalog.add_definition(definition)
        return Pipeline(catalog, JudgeService(None, self._prices), self._declarations, self._prices)

    def analyze(self, session: Session) -> SessionResult:
        if _list_protocol_names(self._pipeline.catalog) != self._names:
            raise Error("the caller has registered a protocol that a worker cannot load")
        return self._pipeline.analyze(session, self._options)


def _list_protocol_names(catalog: Catalog) -> tuple[set[str], set[str]]:
    return set(catalog.detectors.names()), set(catalog.evaluators.names())


class _RunningAnalysis(NamedTuple):
    item: ReadItem
    cost: int
    #: None if ``item`` needs no analysis.
    result: Future[SessionResult] | None


class Files(Source):
    """Session and trace files, or directories. The arguments are the flags of ``analyze``."""

    #: Whether ``_observe_session`` must receive every session.
    _OBSERVES_SESSIONS = False

    def __init__(
        self,
        paths: Paths,
        *,
        protocol_files: Paths = (),
        judge: bool = False,
        agents_folder: PathLike | None = None,
        timeout: float | None = None,
        harness_files: Paths = (),
        evaluate: bool = True,
        labels: Mapping[str, str] | None = None,
        prices_file: PathLike | None = None,
        scores_file: PathLike | None = None,
        cache: bool = False,
    ) -> None:
        """With ``evaluate=False``, protocols are only detected, and have no metrics.

        With ``cache``, results are kept in the user's cache directory, except with a judge.
        """
        self.paths, self._timeout = expand_paths(paths), timeout
        if not self.paths:
            raise InputError("no path was given")
        if timeout is not None and not 0 < timeout < 1e9:
            raise InputError("the timeout must be a number of seconds above 0")
        self._pipeline = Pipeline.from_options(
            protocol_files=map(Path, expand_paths(protocol_files)),
            judge=judge,
            harness_files=map(Path, expand_paths(harness_files)),
            prices_file=Path(prices_file).expanduser() if prices_file else None,
        )
        self.catalog, self._declarations = self._pipeline.catalog, self._pipeline.declarations
        self._options = AnalysisOptions(evaluate=None if evaluate else ())
        self._labels = validate_labels(labels or {})
        self._scores = ScoreFile(Path(scores_file).expanduser()) if scores_file else None
        self.prices = self._pipeline.prices
        self._project = read_project(Path(agents_folder)) if agents_folder else None
        #: Adds what the user has supplied beside the files to a session.
        self.prepare_session = partial(
            _prepare_session, self._labels, self._declarations, self._scores, self._project
        )
        # A cached result would report the judge's cost again, and its answers can change.
        self.uses_shared_cache = cache and not (judge or self._OBSERVES_SESSIONS)

    def _iter_results(
        self, diagnostics: FilterDiagnostics, callbacks: Callbacks
    ) -> Iterator[SessionResult]:
        files, index = find_files(self.paths, callbacks.on_error), FileIndex()
        index.set_files(files)
        has_items, scored_ids = False, set[str]()
        with closing(DiskCache() if self.uses_shared_cache else Cache()) as cache:
            for item in self.iter_changes(
                index, cache, diagnostics.selection, callbacks.on_progress
            ):
                has_items = True
                if item.record:
                    diagnostics.add(item.record)
                    if self._scores and item.record.session_id in self._scores.scores_by_session:
                        scored_ids.add(item.record.session_id)
                for error in list_errors(item):
                    callbacks.on_error(error)
                if isinstance(item.value, SessionResult) and diagnostics.selection.matches(
                    item.value
                ):
                    yield item.value
        if files and not has_items:
            callbacks.on_error(build_no_calls_error(self.paths, files))
        self.report_unused_scores(scored_ids, callbacks.on_warning)

    def report_unused_scores(self, session_ids: set[str], on_warning: OnWarning) -> None:
        """Warn of the columns and rows of ``scores_file`` that none of ``session_ids`` gets."""
        if self._scores:
            self._scores.report_problems(session_ids, on_warning)

    def iter_changes(
        self, index: FileIndex, cache: Cache, selection: Selection, on_progress: OnProgress
    ) -> Iterator[ReadItem]:
        """Yield the sessions of the changed groups in ``index``, analysed if they may match."""
        key = self._compute_configuration_key() if cache.is_enabled else b""
        reader = IncrementalReader(index, cache, key, selection, self.prepare_session, on_progress)
        if not (self._needs_isolation or self._OBSERVES_SESSIONS):
            reader.analyze_in_worker = _WorkerAnalyzer(self._pipeline, self._options).analyze
        with ExitStack() as stack:
            items = stack.enter_context(closing(reader.iter_items()))
            for item, _, future in self._start_analyses(stack, items):
                if future and item.record:
                    try:
                        item.value = result = future.result()
                    except Error as error:
                        item.value = Error(f"session {item.record.session_id!r}: {error}")
                    else:
                        store_result(cache, item.record, result)
                yield item

    @property
    def _needs_isolation(self) -> bool:
        return bool(self._timeout or self._pipeline.has_judge or self._plugins)

    @cached_property
    def _plugins(self) -> list[EntryPoint]:
        """The entry points of the third-party code that an analysis may run."""
        plugins = [*self.catalog.detectors.entry_points, *self.catalog.evaluators.entry_points]
        # The packaged metric configs name only built-in metrics.
        if plugins or ProtocolSettings.load().metric_config_dir:
            plugins += find_entry_points().values()
        return plugins

    @cached_property
    def _installation_key(self) -> bytes:
        return compute_installation_key(self._plugins)

    def _compute_configuration_key(self) -> bytes:
        """Return a key for all that affects a result, except the files."""
        return compute_key(
            self._installation_key,
            sorted(
                item for item in os.environ.items() if item[0].upper().startswith(VARIABLE_PREFIX)
            ),
            self.catalog.detectors.names(),
            {
                name: [metric.name for metric in metrics or ()]
                for name, metrics in self.catalog.list_metrics_by_protocol().items()
            },
            [definition.model_dump_json() for definition in self.catalog.declared.values()],
            (
                self._options,
                self._timeout,
                self._pipeline.prices.private,
                self._declarations,
                self._labels,
            ),
            (self._project, self._scores and self._scores.scores_by_session),
        )

    async def _scan_summaries(
        self, selection: Selection, path: str | None, add: OnSummary, callbacks: Callbacks
    ) -> None:
        files, cancelled = copy(self), Event()
        files.paths = [path] if path else self.paths

        def scan_files() -> None:
            for result in files.stream(selection, **asdict(callbacks)):
                if cancelled.is_set():
                    return
                if path and self._scores:
                    self._scores.check_single_path(result.session_id, path)
                add(SessionSummary.from_result(result))

        try:
            await run_in_thread(scan_files)
        finally:
            cancelled.set()

    def _start_analyses(
        self, stack: ExitStack, items: Iterator[ReadItem]
    ) -> Iterator[_RunningAnalysis]:
        """Yield the analyses in order. While the caller waits for one, the next few also run."""
        core_count = os.process_cpu_count() or 1
        in_process = self._pipeline
        get_isolated = memoize(
            lambda: stack.enter_context(in_process.isolated(core_count, min_workers=1))
        )
        total_cost = 0

        def start_analysis(item: ReadItem) -> _RunningAnalysis:
            nonlocal total_cost
            if not isinstance(session := item.value, Session):
                return _RunningAnalysis(item, 0, None)
            item.value = None  # The analysis frees the session as soon as it ends.
            self._observe_session(session)
            total_cost += (cost := estimate_session_bytes(session))
            is_large = cost > _MAX_IN_PROCESS_SESSION_BYTES or total_cost > _MAX_IN_PROCESS_BYTES
            if is_large or item.needs_isolation or self._needs_isolation:
                work = partial(get_isolated().analyze, session, self._options, self._timeout)
                return _RunningAnalysis(item, cost, submit_to_thread(work))
            future = Future[SessionResult]()
            future.set_result(in_process.analyze(session, self._options))
            return _RunningAnalysis(item, cost, future)

        running: deque[_RunningAnalysis] = deque()
        for started in map(start_analysis, items):
            running.append(started)
            while (
                len(running) > core_count
                or sum(analysis.cost for analysis in running) > _READ_AHEAD_BYTES
            ):
                yield running.popleft()
        yield from running

    def _observe_session(self, session: Session) -> None:
        """Receive each session before it is analysed."""


class FilesWithContent(Files):
    """Buffers each session until ``pop_session``, because standard input cannot be read twice."""

    _OBSERVES_SESSIONS = True

    def pop_session(self, session_id: str) -> Session:
        """Call it once for each result, in the order of the stream."""
        while (session := self._buffer.popleft()).id != session_id:
            pass  # That session produced no result.
        return session

    @cached_property
    def _buffer(self) -> deque[Session]:
        return deque()

    def _observe_session(self, session: Session) -> None:
        self._buffer.append(session)


def list_errors(item: ReadItem) -> list[Error]:
    """Return the error of ``item``, or the failures in its result."""
    if not isinstance(result := item.value, SessionResult):
        return [result] if isinstance(result, Error) else []
    return [
        Error(f"{problem.protocol} in session {result.session_id!r}: {problem.message}")
        for problem in result.problems
    ]


def expand_paths(paths: Paths) -> list[str]:
    path_list = [paths] if isinstance(paths, str | os.PathLike) else paths
    # os.path, because Path would turn "./-" into the name of standard input.
    return [os.path.expanduser(path) for path in path_list]  # noqa: PTH111
