"""Find trace files, and open and decompress them within the size limit."""

import gzip
import io
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.base.settings import MIB
from cognition_protocols.traces.history.directories import HarnessDirectories
from cognition_protocols.traces.history.opencode import export_store
from cognition_protocols.traces.spill import build_disk_error

_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_LENGTH_PREFIX_SIZE = 4


def decompress_stream(
    stream: IO[bytes], on_truncated: Callable[[], None]
) -> Iterator[bytes] | None:
    """Return the decompressed chunks of a gzip or zstd ``stream``, or None if it is neither.

    ``on_truncated`` is called if an incomplete last request is skipped.
    """
    head = stream.read(_LENGTH_PREFIX_SIZE + len(_ZSTD_MAGIC))
    stream.seek(0)
    if head.startswith(_GZIP_MAGIC):
        return _read_chunks(gzip.GzipFile(fileobj=stream, mode="rb"), "gzip")
    if head.startswith(_ZSTD_MAGIC):
        return _read_chunks(zstd.ZstdFile(stream), "zstd")
    return (
        _read_framed_requests(stream, on_truncated)
        if head[_LENGTH_PREFIX_SIZE:] == _ZSTD_MAGIC
        else None
    )


def _read_framed_requests(stream: IO[bytes], on_truncated: Callable[[], None]) -> Iterator[bytes]:
    """Decompress the Collector's format, in which each request is a length-prefixed zstd frame.

    Concatenated protobuf requests form one valid request. JSON requests get one line each.
    """
    size, start = stream.seek(0, io.SEEK_END), stream.seek(0)
    while start < size:
        length = int.from_bytes(stream.read(_LENGTH_PREFIX_SIZE))
        if start + _LENGTH_PREFIX_SIZE + length > size:
            if not start:
                raise _build_truncation_error("zstd")
            on_truncated()
            return
        start += _LENGTH_PREFIX_SIZE + length
        frame, first_byte = io.BytesIO(stream.read(length)), b""
        for chunk in _read_chunks(zstd.ZstdFile(frame), "zstd") if length else ():
            first_byte = first_byte or chunk[:1]
            yield chunk
        if first_byte == b"{":
            yield b"\n"


def _read_chunks(stream: io.BufferedIOBase, kind: str) -> Iterator[bytes]:
    try:
        with stream:
            while chunk := stream.read(MIB):
                yield chunk
    except EOFError:
        raise _build_truncation_error(kind) from None
    except (gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"invalid {kind} file: {error}") from None


def _build_truncation_error(kind: str) -> InputError:
    return InputError(
        f"invalid {kind} file: unexpected end of file; read it again once its writer has finished"
    )


STDIN = "-"
#: The database of an embedded store, which is never read as an input. Closing a descriptor of it
#: would release this process's SQLite locks, and another process could then delete committed data.
STORE_FILE_NAME = "store.sqlite"
_STORE_FILE_NAMES = {STORE_FILE_NAME + suffix for suffix in ("", "-wal", "-shm", "-journal")}


def find_files(paths: Sequence[str], on_error: Callable[[Error], None]) -> list[str]:
    """Expand ``paths`` to distinct files, in the given order and by name within a directory."""
    files: list[str] = []
    for path in paths:
        if Path(path).name in _STORE_FILE_NAMES:
            on_error(InputError(f"{path}: a file of an embedded store; read it with --data DIR"))
        elif path == STDIN or not Path(path).is_dir():
            files.append(path)
        elif directory_files := list(_walk_directory(path, on_error)):
            files += directory_files
        elif HarnessDirectories().is_harness_directory(path):
            on_error(InputError(f"{path}: the harness has saved no conversation in this directory"))
        else:
            on_error(InputError(f"{path}: the directory contains no files"))
    return list(dict.fromkeys(files))


def _walk_directory(top: str, on_error: Callable[[Error], None]) -> Iterator[str]:
    def report_error(error: OSError) -> None:
        on_error(InputError(f"{error.filename}: {error.strerror}"))

    harnesses = HarnessDirectories()
    for directory, subdirectories, file_names in os.walk(top, onerror=report_error):
        included_directories, names = harnesses.filter_entries(
            directory, subdirectories, file_names
        )
        subdirectories[:] = sorted(
            name for name in included_directories if not name.startswith(".")
        )
        for name in sorted(set(names) - _STORE_FILE_NAMES):
            path = Path(directory, name)
            # Skip special files: opening a named pipe would block forever.
            if not name.startswith(".") and (path.is_file() or not path.exists()):
                yield str(path)


@contextmanager
def open_file(
    path: str, limit: int, on_truncated: Callable[[], None] = lambda: None
) -> Iterator[IO[bytes]]:
    """Yield the decompressed content of ``path``. Content above ``limit`` is never loaded."""
    with ExitStack() as stack:
        stream = sys.stdin.buffer if path == STDIN else stack.enter_context(Path(path).open("rb"))
        if path != STDIN and Path(path).is_file():
            _check_size(Path(path).stat().st_size, limit)
            if lines := export_store(Path(path)):
                stream = stack.enter_context(_copy_to_temporary_file(lines, limit))
        else:
            stream = stack.enter_context(
                _copy_to_temporary_file(iter(partial(stream.read, MIB), b""), limit)
            )
        if chunks := decompress_stream(stream, on_truncated):
            stream = stack.enter_context(_copy_to_temporary_file(chunks, limit))
        yield stream


@contextmanager
def _copy_to_temporary_file(chunks: Iterator[bytes], limit: int) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as copy:
        for chunk in chunks:
            _check_size(copy.tell() + len(chunk), limit)
            try:
                copy.write(chunk)
            except OSError as error:
                raise build_disk_error(error) from None
        copy.seek(0)
        yield copy


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"contains more than {limit:,} bytes; split it, or raise "
            "COGNITION_PROTOCOLS_MAX_FILE_BYTES"
        )


def build_size_error(description: str, limit: int) -> InputError:
    """Return the error for one part of a file that exceeds the session size ``limit``."""
    return InputError(
        f"{description} has more than {limit:,} bytes of text; "
        "raise COGNITION_PROTOCOLS_MAX_SESSION_BYTES to analyse it"
    )
