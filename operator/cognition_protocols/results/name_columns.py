"""The ``RowNames`` of a table's rows, as integers, so that counting them is an array operation."""

from array import array
from collections.abc import Collection
from functools import lru_cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from cognition_protocols.results.row_names import RowNames

_CACHED_CELL_COUNT = 8192
_MIN_COMPACTED_NAME_COUNT = 1000

type RowIndices = NDArray[np.intp]
type Codes = NDArray[np.intc]
#: A number of rows for each item of ``NameColumns.names``.
type NameCounts = NDArray[np.intp]


class NameColumns:
    """One column for each prefix. A cell has packed *codes*, which are indices in ``names``."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._code_by_name: dict[str, int] = {}
        self._columns: dict[str, NDArray[Any]] = {}
        self._capacity, self._max_name_count = 0, _MIN_COMPACTED_NAME_COUNT
        # Rows with equal names share a cell.
        self._get_cell = lru_cache(_CACHED_CELL_COUNT)(self._encode_cell)

    @property
    def prefixes(self) -> Collection[str]:
        return self._columns.keys()

    def grow(self, row_count: int) -> None:
        self._capacity += row_count
        for prefix, cells in self._columns.items():
            self._columns[prefix] = np.append(cells, np.full(row_count, b"", object))

    def insert_names(self, index: int, groups: RowNames) -> None:
        for prefix, names in groups.items():
            if prefix not in self._columns:
                self._columns[prefix] = np.full(self._capacity, b"", object)
            self._columns[prefix][index] = self._get_cell(names)

    def clear_rows(self, indices: RowIndices) -> None:
        for cells in self._columns.values():
            cells[indices] = b""
        if len(self.names) > self._max_name_count:
            self._drop_unused_names()

    def get_names(self, index: int) -> RowNames:
        return {
            prefix: _decode_cell(cells[index], self.names)
            for prefix, cells in self._columns.items()
            if cells[index]
        }

    def count_names(self, prefix: str, indices: RowIndices) -> NameCounts:
        codes = _join_cells(self._list_cells(prefix, indices))
        return np.bincount(codes, minlength=len(self.names))

    def count_common_names(self, prefix: str, other_prefix: str, indices: RowIndices) -> NameCounts:
        """Count the rows that have a name under both prefixes. ``prefix`` should be the rarer."""
        indices = np.unique(self._list_entries(prefix, indices)[0])
        name_count = len(self.names)
        first_keys, second_keys = (
            rows * name_count + codes
            for rows, codes in (self._list_entries(key, indices) for key in (prefix, other_prefix))
        )
        common_keys = np.intersect1d(first_keys, second_keys, assume_unique=True)
        return np.bincount(common_keys % name_count, minlength=name_count)

    def find_rows(self, facet: str, indices: RowIndices) -> RowIndices:
        """Return those of ``indices`` that have a prefix and a name that make up ``facet``."""
        matches = [indices[:0]]
        for prefix in filter(facet.startswith, self._columns):
            if (code := self._code_by_name.get(facet.removeprefix(prefix))) is not None:
                rows, codes = self._list_entries(prefix, indices)
                matches.append(rows[codes == code])
        return np.concatenate(matches)

    def _list_cells(self, prefix: str, indices: RowIndices) -> list[bytes]:
        if prefix not in self._columns:
            return []
        return cast(list[bytes], self._columns[prefix][indices].tolist())

    def _list_entries(self, prefix: str, indices: RowIndices) -> tuple[RowIndices, Codes]:
        """Return the row index and the code of each name that ``indices`` have under ``prefix``."""
        cells = self._list_cells(prefix, indices)
        codes = _join_cells(cells)
        lengths = np.fromiter(map(len, cells), np.intp, len(cells)) // codes.itemsize
        return np.repeat(indices[: len(cells)], lengths), codes

    def _encode_cell(self, names: tuple[str, ...]) -> bytes:
        for name in names:
            if name not in self._code_by_name:
                self._code_by_name[name] = len(self.names)
                self.names.append(name)
        return array("i", map(self._code_by_name.__getitem__, names)).tobytes()

    def _drop_unused_names(self) -> None:
        old_names, self.names, self._code_by_name = self.names, [], {}
        self._get_cell.cache_clear()
        for cells in self._columns.values():
            new_cells = {cell: self._get_cell(_decode_cell(cell, old_names)) for cell in set(cells)}
            cells[:] = np.fromiter(map(new_cells.get, cells), object, len(cells))
        self._max_name_count = 2 * len(self.names) + _MIN_COMPACTED_NAME_COUNT


def _decode_cell(cell: bytes, names: list[str]) -> tuple[str, ...]:
    return tuple(map(names.__getitem__, array("i", cell)))


def _join_cells(cells: list[bytes]) -> Codes:
    return np.frombuffer(b"".join(cells), np.intc)
