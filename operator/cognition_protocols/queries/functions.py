"""The public functions ``analyze``, ``reports`` and ``compare``."""

import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.queries.files import Files, PathLike, Paths, expand_paths
from cognition_protocols.queries.source import (
    Callbacks,
    ComparisonQuery,
    Results,
    Source,
    open_blocking,
)
from cognition_protocols.queries.stores import create_stored_results
from cognition_protocols.results.comparison.model import DEFAULT_MIN_EFFECT, ComparisonReport
from cognition_protocols.results.filters import ALL_SESSIONS, Selection, Where
from cognition_protocols.results.gate import Gate, ThresholdsFailed, parse_thresholds


def analyze(
    paths: Paths,
    *,
    protocol_files: Paths = (),
    judge: bool = False,
    agents_folder: PathLike | None = None,
    timeout: float | None = None,
    harness_files: Paths = (),
    labels: Mapping[str, str] | None = None,
    prices_file: PathLike | None = None,
    scores_file: PathLike | None = None,
    where: Where | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    thresholds: str | Sequence[str] = (),
    allow_unknown: bool = False,
) -> Results:
    """Detect and evaluate the protocols in one or more files or directories.

    With ``thresholds``, raise an ``AssertionError`` that lists the violations wherever the command
    would not exit with 0.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line, and not this function.
    files = Files(
        paths,
        protocol_files=protocol_files,
        judge=judge,
        agents_folder=agents_folder,
        timeout=timeout,
        harness_files=harness_files,
        labels=labels,
        prices_file=prices_file,
        scores_file=scores_file,
    )
    texts = [thresholds] if isinstance(thresholds, str) else thresholds
    gate = Gate(
        files.catalog,
        parse_thresholds(texts, files.catalog, warnings.warn),
        fail_on_unknown="never" if allow_unknown else "applicable",
    )
    results = files.read(Selection(since=since, until=until, where=where or {}))
    for result in results:
        gate.add(result)
    if texts and (gate.failed or results.errors):
        lines = [*(f"error: {error}" for error in results.errors), *gate.format_lines()]
        raise ThresholdsFailed("\n".join(map(escape_unprintable, lines)))
    return results


def reports(
    sessions: Sequence[str] = (),
    *,
    protocols: Sequence[str] = (),
    agents: Sequence[str] = (),
    since: datetime | None = None,
    until: datetime | None = None,
    where: Where | None = None,
    data: PathLike | None = None,
) -> Results:
    """Return the matching results from the graph or the data directory ``data``, by default all."""
    selection = Selection(sessions, protocols, agents, since, until, where or {})
    return create_stored_results(data).read(selection)


def compare(
    paths: Paths = (),
    *,
    by: str,
    baseline: str | None = None,
    pair_by: str | None = None,
    measures: Sequence[str] = (),
    min_effect: float | str = DEFAULT_MIN_EFFECT,
    lower_is_better: Sequence[str] = (),
    selection: Selection = ALL_SESSIONS,
    protocol_files: Paths = (),
    judge: bool = False,
    prices_file: PathLike | None = None,
    scores_file: PathLike | None = None,
    data: PathLike | None = None,
) -> ComparisonReport:
    """Compare groups of the sessions in files or, with no path, in ``data`` or the graph."""
    names = [measures] if isinstance(measures, str) else measures
    inverted = [lower_is_better] if isinstance(lower_is_better, str) else lower_is_better
    query = ComparisonQuery(by, baseline, pair_by, names, min_effect, inverted)
    source = create_source(
        paths,
        protocol_files=protocol_files,
        judge=judge,
        prices_file=prices_file,
        scores_file=scores_file,
        data=data,
    )
    with open_blocking(source) as blocking:
        return blocking.run(lambda source: source.compare(query, selection, Callbacks()))


def create_source(
    paths: Paths,
    *,
    protocol_files: Paths = (),
    harness_files: Paths = (),
    judge: bool = False,
    prices_file: PathLike | None = None,
    scores_file: PathLike | None = None,
    cache: bool = False,
    data: PathLike | None = None,
) -> Source:
    """Return the files at ``paths`` or, if there are none, ``data`` or the graph."""
    if path_list := expand_paths(paths):
        if data:
            raise InputError("--data cannot be combined with a PATH")
        return Files(
            path_list,
            protocol_files=protocol_files,
            harness_files=harness_files,
            judge=judge,
            prices_file=prices_file,
            scores_file=scores_file,
            cache=cache,
        )
    flags = {
        "--judge": judge,
        "--harness": harness_files,
        "--prices": prices_file,
        "--scores": scores_file,
    }
    for flag in filter(flags.get, flags):
        raise InputError(f"{flag} needs a PATH: stored sessions are analysed already")
    return create_stored_results(data, Catalog.load(map(Path, expand_paths(protocol_files))))
