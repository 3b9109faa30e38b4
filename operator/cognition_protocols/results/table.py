"""Rows stored as columns, so that a query over 100,000 sessions takes a few array operations.

Each row has its own numbers, names, labels and verdicts, and shares a ``RowTemplate`` for the rest.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, repeat
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.comparison.model import SCORE_PREFIX
from cognition_protocols.results.filters import Selection
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.name_columns import NameColumns, RowIndices
from cognition_protocols.results.row_facts import LabelPairs, RowFacts
from cognition_protocols.results.row_names import AGENT_PREFIX
from cognition_protocols.results.row_templates import (
    RowTemplate,
    build_template,
    create_skill_filter,
)
from cognition_protocols.results.rows import Legend, Row, RunRow, add_names, omit_stale_names

#: All but the last are the keys of ``get_row_numbers``.
NUMBER_COLUMNS = ("time", "tokens", "dollars", "seconds", "dollarsLowerBound", "rulesPassed")
_OBJECT_COLUMNS = ("id", "labels", "label_pairs", "verdicts", "text")

type Values = NDArray[np.float64]
#: One of ``NUMBER_COLUMNS``, a score, or a protocol with a metric or with None for its dollars.
type Column = str | tuple[str, str | None]


def list_protocol_states(catalog: Catalog) -> list[tuple[str, str, bool]]:
    """Return each declared protocol's name, revision and existence, on which rows depend.

    A deleted protocol keeps its revision, but its rules no longer count as unknown.
    """
    return sorted(
        (name, item, name in catalog.declared) for name, item in catalog.revisions.items()
    )


class SessionTable:
    """Each session has the same index in every column. An unknown number is NaN."""

    def __init__(self, catalog: Catalog, *, has_content: bool = True) -> None:
        self.catalog, self.legend, self._has_content = catalog, Legend(catalog), has_content
        self.index_by_key: dict[str, int] = {}
        #: The cells of an unused index are empty strings.
        self.objects = {name: np.empty(0, object) for name in _OBJECT_COLUMNS}
        #: The number of sessions with each ``KEY=VALUE``.
        self.label_counts: Counter[str] = Counter()
        self.name_columns = NameColumns()
        self._numbers: dict[Column, Values] = {}
        self._free_indices: list[int] = []
        #: Each row's index in ``_templates``, or -1 for an unused index.
        self._codes: RowIndices = np.zeros(0, np.intp)
        self._templates: list[RowTemplate] = []
        self._code_by_outlines: dict[tuple[object, ...], int] = {}
        self._protocol_states = list_protocol_states(catalog)
        self._id_order: RowIndices = np.zeros(0, np.intp)
        self._is_id_order_current = True

    @property
    def capacity(self) -> int:
        return len(self._codes)

    @property
    def indices(self) -> RowIndices:
        return np.flatnonzero(self._codes >= 0)

    def add(self, result: SessionResult, key: str | None = None) -> None:
        """Add or replace the row with ``key``, which defaults to the session id."""
        facts = RowFacts.from_result(result, self.catalog)
        self.add_facts({result.session_id if key is None else key: facts})

    def add_facts(self, facts_by_key: Mapping[str, RowFacts]) -> None:
        """Add or replace rows. A large batch is many times as fast as single rows."""
        self.discard(facts_by_key)
        if (states := list_protocol_states(self.catalog)) != self._protocol_states:
            self._protocol_states, self._code_by_outlines = states, {}
        while len(self._free_indices) < len(facts_by_key):
            self._grow()
        for code, keys in self._group_by_template(facts_by_key).items():
            self._insert_rows(code, keys, [facts_by_key[key] for key in keys])

    def discard(self, keys: Iterable[str]) -> None:
        indices = [self.index_by_key.pop(key) for key in keys if key in self.index_by_key]
        if not indices:
            return
        self._free_indices += indices
        removed = np.array(indices)
        for label, count in _count_labels(self.objects["labels"][removed].tolist()).items():
            self.label_counts[label] -= count
            if not self.label_counts[label]:
                del self.label_counts[label]
        self._codes[removed] = -1
        self.name_columns.clear_rows(removed)
        for numbers in self._numbers.values():
            numbers[removed] = math.nan
        for objects in self.objects.values():
            objects[removed] = ""
        if len(self._templates) > 2 * len(self.index_by_key):
            self._drop_unused_templates()

    def get_numbers(self, column: Column) -> Values:
        numbers = self._numbers.get(column)
        return np.full(self.capacity, math.nan) if numbers is None else numbers

    def filter_by(
        self, column: str, indices: RowIndices, predicate: Callable[[Any], object]
    ) -> RowIndices:
        """Return those of ``indices`` whose object in ``column`` satisfies ``predicate``."""
        values = self.objects[column][indices].tolist()
        mask: NDArray[np.bool_] = np.fromiter(map(predicate, values), bool, len(indices))
        return indices[mask]

    def map_templates(
        self, indices: RowIndices, function: Callable[[RowTemplate], object], dtype: type = bool
    ) -> NDArray[Any]:
        """Return ``function`` of the template of each of ``indices``, calling it once for each."""
        values: NDArray[Any] = np.array(list(map(function, self._templates)), dtype)
        return cast(NDArray[Any], values[self._codes[indices]])

    def filter_templates(
        self, indices: RowIndices, predicate: Callable[[RowTemplate], bool]
    ) -> RowIndices:
        return cast(RowIndices, indices[self.map_templates(indices, predicate)])

    def count_templates(self, indices: RowIndices) -> list[tuple[RowTemplate, int]]:
        """Return the templates of the rows at ``indices``, each with its number of rows."""
        counts = np.bincount(self._codes[indices]).tolist()
        return [(self._templates[code], count) for code, count in enumerate(counts) if count]

    def match_facets(self, indices: RowIndices, facets: Iterable[str]) -> NDArray[np.bool_]:
        """Return whether each of ``indices`` has any of ``facets``."""
        facets, is_match = set(facets), np.zeros(self.capacity, bool)
        is_match[indices] = self.map_templates(
            indices, lambda template: not facets.isdisjoint(template.row["facets"])
        )
        for facet in facets:
            is_match[self.name_columns.find_rows(facet, indices)] = True
        return is_match[indices]

    def count_facets(self, indices: RowIndices, kinds: Container[str]) -> Counter[str]:
        """Count the rows at ``indices`` by each ``KIND=VALUE`` whose kind is among ``kinds``."""
        counts: Counter[str] = Counter()
        for template, row_count in self.count_templates(indices):
            for facet in template.row["facets"]:
                if facet.partition("=")[0] in kinds:
                    counts[facet] += row_count
        for prefix in self.name_columns.prefixes:
            if prefix.partition("=")[0] in kinds:
                name_counts = self.name_columns.count_names(prefix, indices)
                for code in np.flatnonzero(name_counts).tolist():
                    counts[prefix + self.name_columns.names[code]] += int(name_counts[code])
        return counts

    def list_protocols(self) -> list[str]:
        """Return the sorted names of the protocols that have a run."""
        templates = self.count_templates(self.indices)
        return sorted({name for template, _ in templates for name in template.runs})

    def select(self, selection: Selection, indices: RowIndices) -> RowIndices:
        """Return those of ``indices`` that match the time range and labels of ``selection``."""
        if selection.has_time_range:
            indices = indices[selection.matches_time(self.get_numbers("time")[indices] / 1000)]
        for alternatives in selection.label_sets:
            indices = self.filter_by("label_pairs", indices, alternatives.intersection)
        return indices

    def sort_by_id(self, indices: RowIndices) -> RowIndices:
        if not self._is_id_order_current:
            # The previous order is nearly sorted, for which a stable sort takes linear time.
            ids = self.objects["id"][self._id_order]
            self._id_order = self._id_order[np.argsort(ids, kind="stable")]
            self._is_id_order_current = True
        is_selected = np.zeros(self.capacity, bool)
        is_selected[indices] = True
        return self._id_order[is_selected[self._id_order]]

    def get_row(self, index: int) -> Row:
        def get_number(column: Column) -> float | None:
            value = float(self._numbers[column][index]) if column in self._numbers else math.nan
            return None if math.isnan(value) else value

        def complete_run(run: RunRow) -> dict[str, object]:
            values = {metric: get_number((run["name"], metric)) for metric in run["values"]}
            values = {metric: value for metric, value in values.items() if value is not None}
            return {**run, "dollars": get_number((run["name"], None)), "values": values}

        shared = self._templates[self._codes[index]].row
        cells = {
            **shared,
            **{name: self.objects[name][index] for name in ("id", "labels", "verdicts")},
            **{name: get_number(name) for name in NUMBER_COLUMNS},
            "scores": {name: get_number(SCORE_PREFIX + name) for name in shared["scores"]},
            "runs": list(map(complete_run, shared["runs"])),
        }
        return add_names(cast(Row, cells), self.name_columns.get_names(index))

    def _group_by_template(self, facts_by_key: Mapping[str, RowFacts]) -> dict[int, list[str]]:
        """Return the keys by the code of their template, and build the templates that are new."""
        selector_keys = _list_selector_keys(self.catalog)
        filter_skills = create_skill_filter(self.catalog)
        groups, tested_pairs = defaultdict(list), []
        for key, facts in facts_by_key.items():
            if selector_keys:
                pairs = facts.labels + facts.mixed_labels
                tested_pairs = [pair for pair in pairs if pair[0] in selector_keys]
            outlines = (
                facts.outline,
                facts.is_incomplete,
                facts.has_session_changed,
                facts.stale_protocols,
                tested_skills := filter_skills(facts.skills),
                *[evaluation.outline for evaluation in facts.evaluations],
                *facts.scores,
                *tested_pairs,
            )
            if (code := self._code_by_outlines.get(outlines)) is None:
                template, outline = build_template(facts, tested_pairs, tested_skills, self.catalog)
                code = self._code_by_outlines[outlines] = len(self._templates)
                self._templates.append(template)
                self.legend.add(outline)
            groups[code].append(key)
        return groups

    def _insert_rows(self, code: int, keys: list[str], group: list[RowFacts]) -> None:
        template, count = self._templates[code], len(keys)
        self.index_by_key.update(zip(keys, free := self._free_indices[-count:], strict=True))
        del self._free_indices[-count:]
        indices = np.array(free)
        self._codes[indices], self._is_id_order_current = code, False
        for column, numbers in _collect_numbers(template, group).items():
            if column not in self._numbers:
                self._numbers[column] = np.full(self.capacity, math.nan)
            self._numbers[column][indices] = numbers
        stale_protocols = template.row["staleProtocols"]
        for index, facts in zip(free, group, strict=True):
            self.name_columns.insert_names(index, omit_stale_names(facts.names, stale_protocols))
            for evaluation in facts.evaluations:
                if evaluation.names and evaluation.protocol not in stale_protocols:
                    self.name_columns.insert_names(index, evaluation.names)

        label_pairs, labels = zip(
            *[_format_labels(facts.labels + facts.mixed_labels) for facts in group], strict=True
        )
        verdicts = self._collect_verdicts(template, group)
        agents = [facts.names.get(AGENT_PREFIX, ()) for facts in group]
        texts = [
            "\n".join((key, *chain(*parts))).lower()
            for key, *parts in zip(keys, agents, labels, verdicts, strict=True)
        ]
        columns: tuple[Sequence[object], ...] = keys, labels, label_pairs, verdicts, texts
        for name, cells in zip(_OBJECT_COLUMNS, columns, strict=True):
            self.objects[name][indices] = np.fromiter(cells, object, count)
        self.label_counts.update(_count_labels(labels))

    def _collect_verdicts(
        self, template: RowTemplate, group: list[RowFacts]
    ) -> list[tuple[str, ...]]:
        def iter_column(start: str, index: int | None) -> Iterable[str]:
            if index is None:
                return repeat(start, len(group))
            evaluations = [facts.evaluations[index] for facts in group]
            if self._has_content:
                return [start + item.verdict for item in evaluations]
            return [start + (item.redacted_verdict or item.verdict) for item in evaluations]

        return list(zip(*(iter_column(*verdict) for verdict in template.verdicts), strict=True))

    def _grow(self) -> None:
        extra = max(self.capacity // 2, 64)
        new_indices = np.arange(self.capacity, self.capacity + extra)
        self._free_indices[:0] = new_indices[::-1].tolist()
        self._id_order = np.append(self._id_order, new_indices)
        self.name_columns.grow(extra)
        self._codes = np.append(self._codes, np.full(extra, -1))
        for column, numbers in self._numbers.items():
            self._numbers[column] = np.append(numbers, np.full(extra, math.nan))
        for name, objects in self.objects.items():
            self.objects[name] = np.append(objects, np.full(extra, "", object))

    def _drop_unused_templates(self) -> None:
        indices = self.indices
        used_codes, self._codes[indices] = np.unique(self._codes[indices], return_inverse=True)
        self._templates = [self._templates[code] for code in used_codes]
        self._code_by_outlines = {}


def _list_selector_keys(catalog: Catalog) -> set[str]:
    """Return the label keys on which the scope of a declared protocol depends."""
    selectors = filter(None, (item.spec.selector for item in catalog.declared.values()))
    return {
        key
        for selector in selectors
        for key in (*selector.match_labels, *(item.key for item in selector.match_expressions))
    }


def _collect_numbers(template: RowTemplate, group: list[RowFacts]) -> dict[Column, ArrayLike]:
    """Return the cells of ``group`` by column. A single number applies to all of its rows."""
    matrix = np.array([facts.numbers for facts in group], float)
    columns: dict[Column, Any] = dict(zip(NUMBER_COLUMNS[:-1], matrix.T, strict=True))
    columns["rulesPassed"] = template.row["rulesPassed"]
    for name in template.row["scores"]:
        columns[SCORE_PREFIX + name] = [facts.scores[name] for facts in group]
    for index, names in enumerate(template.value_names):
        evaluations = [facts.evaluations[index] for facts in group]
        # A stale protocol has no run.
        if run := template.runs.get(protocol := evaluations[0].protocol):
            packed = b"".join([item.values for item in evaluations])
            matrix = np.frombuffer(packed).reshape(len(group), len(names))
            values = run["values"] | dict(zip(names, matrix.T, strict=True))
            columns |= {(protocol, name): cells for name, cells in values.items()}
            columns[protocol, None] = np.array([item.dollars for item in evaluations], float)
    return columns


@lru_cache(4096)
def _format_labels(pairs: LabelPairs) -> tuple[LabelPairs, tuple[str, ...]]:
    """Return ``pairs`` and each ``KEY=VALUE``, as tuples that rows with equal labels share."""
    return pairs, tuple(f"{key}={value}" for key, value in pairs)


def _count_labels(rows: Sequence[tuple[str, ...]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for labels, row_count in Counter(rows).items():
        for label in labels:
            counts[label] += row_count
    return counts
