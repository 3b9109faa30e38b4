"""Spill values to a temporary file until they are needed."""

import io
import os
import pickle
import tempfile
from collections.abc import Buffer, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any, Self
from weakref import WeakValueDictionary

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.base.settings import MIB

_MAX_IN_MEMORY_BYTES = 4 * MIB
_MAX_READ_BYTES = 1024 * MIB
_OPEN_FILES: WeakValueDictionary[int, SpillFile] = WeakValueDictionary()

#: The key of a spill file, and the start and end offsets of a value in it.
type SpillLocation = tuple[int, int, int]


class SpillFile:
    """A file of pickled values. One process writes it, and any that inherit it may read it."""

    def __init__(self, descriptor: int | None = None, key: int | None = None) -> None:
        """With the ``descriptor`` and ``key`` of another process's spill file, open that file."""
        self._file: IO[bytes] = io.BytesIO() if descriptor is None else os.fdopen(descriptor, "wb")
        self._is_flushed = True
        self.key = key or id(self)
        _OPEN_FILES[self.key] = self

    def close(self) -> None:
        # It fails if buffered values cannot be written, but they are no longer needed.
        with suppress(OSError):
            self._file.close()

    def put(self, value: Any) -> SpillLocation:
        """Append ``value``. Spilled lists in it are stored by reference."""
        try:
            start = self._file.seek(0, os.SEEK_END) if self._is_flushed else self._file.tell()
            self._is_flushed = False
            pickle.dump(value, self._file)
            end = self._file.tell()
        except OSError as error:
            raise build_disk_error(error) from None
        if start <= _MAX_IN_MEMORY_BYTES < end:
            self.move_to_disk()
        return self.key, start, end

    def move_to_disk(self) -> int:
        """Stop keeping the values in memory, and return the descriptor of the file."""
        if isinstance(content := self._file, io.BytesIO):
            try:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                self._file.write(content.getbuffer())
                self._file.flush()
            except OSError as error:
                raise build_disk_error(error) from None
        return self._file.fileno()

    def flush(self) -> None:
        """Make the values visible to other processes."""
        try:
            self._file.flush()
        except OSError as error:
            raise build_disk_error(error) from None
        self._is_flushed = True

    def read_bytes(self, start: int, end: int) -> Buffer:
        if isinstance(self._file, io.BytesIO):
            return self._file.getbuffer()[start:end]
        if not self._is_flushed:
            self.flush()
        # Processes share the file's offset, so only the writer may use that.
        return b"".join(
            os.pread(self._file.fileno(), min(end - offset, _MAX_READ_BYTES), offset)
            for offset in range(start, end, _MAX_READ_BYTES)
        )


def read_spilled_value(location: SpillLocation) -> Any:
    """Return the value at ``location``, whose file must be open in this process."""
    key, start, end = location
    # Only what put() pickled is ever unpickled.
    return pickle.loads(_OPEN_FILES[key].read_bytes(start, end))


class SpilledList(list[Any]):
    """A list that is read from disk, one batch at a time, on every access.

    It subclasses list, so that format readers need no special case. It supports only ``len``,
    iteration and indexing, and only while its file is open. ``materialize`` returns real lists.
    """

    def __init__(self, locations: list[SpillLocation], length: int) -> None:
        self._locations, self._length = locations, length

    @classmethod
    def from_batches(cls, batches: Iterable[list[Any]], spill_file: SpillFile) -> Self:
        locations, length = [], 0
        for batch in batches:
            locations.append(spill_file.put(batch))
            length += len(batch)
            # Otherwise the batch would stay in memory while the next one is read.
            batch.clear()
        return cls(locations, length)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return SpilledList, (self._locations, self._length)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for location in self._locations:
            yield from read_spilled_value(location)

    def __getitem__(self, index: Any) -> Any:
        selected = range(self._length)[index]
        if isinstance(selected, range):
            return list(islice(self, selected.start, selected.stop, selected.step))
        return next(islice(self, selected, None))


def materialize(value: Any) -> Any:
    """Return ``value`` with each spilled list loaded. A real list never contains a spilled one."""
    if isinstance(value, SpilledList):
        return [materialize(item) for item in value]
    if isinstance(value, dict):
        return {key: materialize(item) for key, item in value.items()}
    return value


def build_disk_error(cause: Exception) -> DependencyError:
    return DependencyError(
        f"cannot write traces to a temporary file: {cause}; set TMPDIR to a larger file system"
    )
