"""Detect the format of one file, and split the file into fragments."""

from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import IO

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import MIB, Limits
from cognition_protocols.traces.chat_logs import ChatLog, is_bare_message
from cognition_protocols.traces.exchange_logs import ExchangeLog
from cognition_protocols.traces.files import STDIN, build_size_error, open_file
from cognition_protocols.traces.fragments import TraceFormat
from cognition_protocols.traces.history import HISTORIES
from cognition_protocols.traces.json_stream import DocumentReader, NotJsonError
from cognition_protocols.traces.maslab import MasLab
from cognition_protocols.traces.protobuf_files import ProtobufFile, is_protobuf
from cognition_protocols.traces.session_files import SessionFile
from cognition_protocols.traces.spans import SpanFormat
from cognition_protocols.traces.spill import SpillFile, SpillLocation, materialize
from cognition_protocols.traces.spool import SpoolWriter

# Session files and chat logs come last, since other formats have `session_id` and `messages` too.
FORMATS: tuple[type[TraceFormat], ...] = (
    SpanFormat,
    *HISTORIES,
    MasLab,
    ExchangeLog,
    SessionFile,
    ChatLog,
)
_SUPPORTED_FORMATS = (
    "the formats are session files, chat logs, OTLP, Tempo, Jaeger, Zipkin, ClickHouse rows, "
    "span lists, the exports of Langfuse, LangSmith, MLflow and Phoenix, MAS-Lab events, "
    "exchange logs, ATIF, and the histories of Claude Code, Codex, Gemini CLI, GitHub Copilot CLI, "
    "opencode, pi and Qwen Code"
)
_NOT_A_TRACE = f"not a trace; {_SUPPORTED_FORMATS}"


@dataclass
class SplitResult:
    """The result of splitting one file. A file that cannot be read completely has no rows."""

    row_locations: list[SpillLocation] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    #: A warning for every session that has a fragment in the file.
    warning: str = ""


def format_file_name(path: str) -> str:
    return "standard input" if path == STDIN else path.encode(errors="replace").decode()


def split_file(path: str, limits: Limits, spill_file: SpillFile) -> SplitResult:
    return _Splitter(path, limits, spill_file).run()


class _Splitter:
    def __init__(self, path: str, limits: Limits, spill_file: SpillFile) -> None:
        self._path, self._limits, self._spill_file = path, limits, spill_file
        self._result = SplitResult()
        self._writer = SpoolWriter(spill_file, limits.max_session_bytes)
        self._warn_last_request_truncated = partial(self._warn_truncated, "the last request")

    def run(self) -> SplitResult:
        limit = self._limits.max_file_bytes
        try:
            with open_file(self._path, limit, self._warn_last_request_truncated) as stream:
                # Protobuf starts with a control character, unlike most JSON.
                head = stream.read(1)
                head += stream.read(MIB - 1) if head < b" " else b""
                stream.seek(0)
                if is_protobuf(head):
                    self._split_protobuf(stream)
                else:
                    self._split_json(stream)
                self._result.row_locations = self._writer.finish()
        except NotJsonError as error:
            self._report_error(f"not a trace, as {error}; {_SUPPORTED_FORMATS}")
        except InputError as error:
            self._report_error(str(error))
        except OSError as error:
            self._report_error(error.strerror or str(error))
        except RecursionError:
            self._report_error("nested too deeply to be read")
        except MemoryError:
            self._report_error(
                "too large for the available memory; split it, or write one record per line"
            )
        return self._result

    def _split_protobuf(self, stream: IO[bytes]) -> None:
        records, reader = ProtobufFile(stream, self._limits.max_session_bytes), SpanFormat()
        items = chain(reader.split_records(records), reader.finish())
        self._writer.add_items(items, FORMATS.index(SpanFormat), reader)
        if records.is_truncated:
            self._warn_last_request_truncated()

    def _split_json(self, stream: IO[bytes]) -> None:
        limit = self._limits.max_session_bytes
        documents = DocumentReader(
            stream, self._limits.max_nesting, self._spill_file, limit, is_message=is_bare_message
        )
        formats = [kind() for kind in FORMATS]
        used: dict[int, TraceFormat] = {}
        unrecognized_line = 0
        for document in documents:
            index = _detect_format(formats, document)
            if index is None:
                unrecognized_line = unrecognized_line or documents.line
                continue
            reader = used[index] = formats[index]
            try:
                if documents.has_dropped_string:
                    raise build_size_error("one string", limit)
                needs_loading = documents.has_spilled_list and not reader.accepts_spilled_lists
                fragments = reader.split(materialize(document) if needs_loading else document)
                self._writer.add_items(fragments, index, reader)
            except InputError as error:
                if not reader.has_independent_documents:
                    raise InputError(f"line {documents.line}: {error}") from None
                self._report_error(f"line {documents.line}: {error}")
        if not used:
            raise InputError(_NOT_A_TRACE)
        for index, reader in used.items():
            self._writer.add_items(reader.finish(), index, reader)
        if unrecognized_line and not any(reader.allows_unknown_records for reader in used.values()):
            self._report_error(f"line {unrecognized_line}: {_NOT_A_TRACE}")
        if documents.truncated_line:
            self._warn_truncated(f"line {documents.truncated_line}")

    def _warn_truncated(self, location: str) -> None:
        self._result.warning = CodedWarning(
            "FileTruncated",
            f"{format_file_name(self._path)}: {location} is cut off and was left out; "
            "read the file again once its writer has finished",
        )

    def _report_error(self, cause: str) -> None:
        self._result.errors.append(f"{format_file_name(self._path)}: {cause}")


def _detect_format(formats: list[TraceFormat], document: object) -> int | None:
    if isinstance(document, dict):
        for index, candidate in enumerate(formats):
            if candidate.can_parse(document):
                return index
    return None
