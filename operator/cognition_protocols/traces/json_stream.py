"""Parse JSON through a sliding window of a few megabytes, regardless of the size of a value.

Python stores a string with one emoji at four bytes per character, so a whole file is never decoded
at once. A line of JSON Lines goes to msgspec, and any other value that fits in the window, or that
msgspec rejects, to the standard parser. Larger objects, lists and strings are parsed incrementally.

``DocumentReader`` yields the values of a file: a single value, an array, or JSON Lines. Its errors
include the line number. Long lists of spans within one value are spilled to disk, so that a session
can be measured and rejected without being loaded.
"""

import codecs
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

import msgspec

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import MIB
from cognition_protocols.session.payloads import JsonObject, to_optional_text
from cognition_protocols.traces.spill import SpilledList, SpillFile

WINDOW = MIB
#: Returned by ``JsonScanner.read_small_value`` for a value that must be parsed incrementally.
LARGE = sentinel("LARGE")

# Files concatenated with `cat` can have a byte order mark at the start of each part.
_NON_WHITESPACE = re.compile(r"[^\s\ufeff]")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# Matches the remainder of a text that ends inside a number, a literal or an escape.
_INCOMPLETE_TOKEN = re.compile(r"[\w.+\\-]{0,16}\s*\Z")
_ESCAPE_LENGTH = len(r"\u0000")
_MAX_DIGITS = 10_000
# Decoding several lines before any is interpreted keeps each step in the processor's cache.
_MAX_BUFFERED_LINES = 128
_DECODER = json.JSONDecoder()
_LINE_DECODER = msgspec.json.Decoder()


class NotJsonError(InputError):
    """The file is not JSON at all. The message gives the evidence."""


class UnexpectedEofError(InputError):
    def __init__(self, line: int) -> None:
        super().__init__(f"line {line}: invalid JSON: unexpected end of file")
        self.line = line


class JsonScanner:
    def __init__(self, stream: IO[bytes]) -> None:
        #: The line number of the current position.
        self.line = 1
        #: The number of characters consumed so far.
        self.position = 0
        #: An upper bound for the nesting depth of the last small value.
        self.bracket_count = 0
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")()
        self._text = ""
        self._offset = 0

    def peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        if (character := self._text[self._offset : self._offset + 1]) == "{":
            return character
        last_line = self.line
        while not (match := _NON_WHITESPACE.search(self._text, self._offset)):
            self._advance_to(len(self._text))
            if not self._read_more():
                self.line = last_line
                return ""
        self._advance_to(match.start())
        return match[0]

    def consume_delimiter(self, expected: str) -> str:
        """Consume and return the next character, which must be one of ``expected``."""
        if not (character := self.peek()):
            raise UnexpectedEofError(self.line)
        if character not in expected:
            raise build_syntax_error(self.line, "expecting " + " or ".join(map(repr, expected)))
        self._advance_to(self._offset + 1)
        return character

    def iter_members(self, brackets: str) -> Iterator[None]:
        """Yield before each member of a list or an object, so that the caller can read it."""
        self.consume_delimiter(brackets[0])
        if self.peek() == brackets[1]:
            self.consume_delimiter(brackets[1])
            return
        yield
        while self.consume_delimiter("," + brackets[1]) == ",":
            yield

    def read_object_lines(self, levels: int) -> list[JsonObject]:
        """Consume the next lines while each is a strict JSON object, at most ``levels`` deep."""
        text, start, values = self._text, self._offset, list[JsonObject]()
        # Starting only at a line's start scans each line once, however many values it has.
        if start and text[start - 1] != "\n":
            return values
        while text.startswith("{", start) and len(values) < _MAX_BUFFERED_LINES:
            line = text[start : text.find("\n", start) + 1]
            try:
                value = _LINE_DECODER.decode(line)
            except ValueError, RecursionError:
                break
            if line.count("{") + line.count("[") > levels and _is_deeper_than(value, levels):
                break
            values.append(value)
            start += len(line)
        self.line, self.position = self.line + len(values), self.position + start - self._offset
        self._offset = start
        return values

    def read_small_value(self) -> Any:
        """Return the next value, or ``LARGE`` without consuming it if it exceeds the window."""
        is_number = self.peek() not in ("{", "[", '"')
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._offset)
            except json.JSONDecodeError as error:
                self._check_is_unfinished(error)
                if not is_number and len(self._text) - self._offset >= WINDOW:
                    return LARGE
                if not self._read_more():
                    raise self._build_eof_error() from None
                continue
            except ValueError:
                raise build_syntax_error(self.line, "a number has too many digits") from None
            if is_number and end - self._offset > _MAX_DIGITS:
                raise build_syntax_error(self.line, "a number has too many digits")
            length = end - self._offset
            # The window may end in the middle of a number.
            if not (is_number and _INCOMPLETE_TOKEN.match(self._text, end) and self._read_more()):
                break
        text, start, end = self._text, self._offset, self._offset + length
        self.bracket_count = text.count("{", start, end) + text.count("[", start, end)
        if _SURROGATE.search(text, start, end):
            value = (
                to_optional_text(value)
                if isinstance(value, str)
                else json.loads(to_optional_text(value) or "")
            )
        self._advance_to(end)
        return value

    def iter_string_parts(self) -> Iterator[str]:
        """Yield the next string in parts of at most one window."""
        self.consume_delimiter('"')
        while True:
            part, length, is_last = self._read_string_part()
            self._advance_to(self._offset + length)
            yield part
            if is_last:
                return
            if not self._read_more():
                raise self._build_eof_error()

    def _read_string_part(self) -> tuple[str, int, bool]:
        """Decode the part of a string that is in the window, up to any incomplete escape."""
        rest, cause = self._text[self._offset :], ""
        # A line that was truncated inside an escape may have had a newline appended.
        for length in range(len(rest), -1, -1)[: _ESCAPE_LENGTH + len("\r\n")]:
            try:
                part, end = _DECODER.raw_decode(f'"{rest[:length]}"')
            except json.JSONDecodeError as error:
                cause = cause or _describe_decode_error(error)
                continue
            if end < length + 2:
                return part, end - 1, True
            if "\ud800" <= part[-1:] < "\udc00":
                return part[:-1], length - _ESCAPE_LENGTH, False
            return part, length, False
        raise build_syntax_error(self.line, cause)

    def _check_is_unfinished(self, error: json.JSONDecodeError) -> None:
        if not (
            error.msg.startswith("Unterminated") or _INCOMPLETE_TOKEN.match(error.doc, error.pos)
        ):
            line = self.line + self._text.count("\n", self._offset, error.pos)
            raise build_syntax_error(line, _describe_decode_error(error)) from None

    def _build_eof_error(self) -> UnexpectedEofError:
        return UnexpectedEofError(self.line + self._text[self._offset :].rstrip().count("\n"))

    def _advance_to(self, offset: int) -> None:
        self.line += self._text.count("\n", self._offset, offset)
        self.position += offset - self._offset
        self._offset = offset

    def _read_more(self) -> bool:
        data = self._stream.read(WINDOW)
        try:
            self._text = self._text[self._offset :] + self._decoder.decode(data)
        except UnicodeDecodeError as error:
            pending = self._text.count("\n", self._offset) + error.object.count(
                b"\n", 0, error.start
            )
            raise NotJsonError(f"line {self.line + pending} is not UTF-8 text") from None
        self._offset = 0
        return bool(data)


def build_syntax_error(line: int, cause: str) -> InputError:
    return InputError(f"line {line}: invalid JSON: {cause}")


def _describe_decode_error(error: json.JSONDecodeError) -> str:
    cause = error.msg.removesuffix(" at")
    return cause[0].lower() + cause[1:]


#: The nested keys under which export formats list records. At the top level, any key may.
_NESTED_LISTS = frozenset(
    {
        *("resourceSpans", "resource_spans", "batches", "spans", "observations", "child_runs"),
        *("scopeSpans", "scope_spans", "instrumentationLibrarySpans"),
        *("scopeLogs", "scope_logs", "logRecords", "log_records"),
    }
)
_BATCH_LENGTH = 1 << 18


class DocumentReader:
    def __init__(
        self,
        stream: IO[bytes],
        max_nesting: int,
        spill_file: SpillFile | None = None,
        max_string: int = sys.maxsize,
        check_list_length: Callable[[int], None] = lambda length: None,
        is_message: Callable[[Any], bool] = lambda value: False,
    ) -> None:
        """With ``spill_file``, a long list of records is returned as a ``SpilledList``.

        ``check_list_length`` may raise to stop the parsing of such a list. A list whose first item
        satisfies ``is_message`` is not flattened, but yielded as ``{"messages": [...]}``.
        """
        #: The line on which the last yielded value starts.
        self.line = 1
        #: Whether a string longer than ``max_string`` was dropped from that value.
        self.has_dropped_string = False
        #: Whether any value so far contains a ``SpilledList``.
        self.has_spilled_list = False
        #: The number of the last line, if that line is incomplete and was skipped.
        self.truncated_line: int | None = None
        self._text = JsonScanner(stream)
        self._max_nesting = max_nesting
        self._spill_file = spill_file
        self._max_string = max_string
        self._check_list_length = check_list_length
        self._is_message = is_message

    def __iter__(self) -> Iterator[Any]:
        if (character := self._text.peek()) not in ("{", "["):
            raise NotJsonError("it does not begin with { or [" if character else "it is empty")
        is_first = True
        while character := self._text.peek():
            self.line, self.has_dropped_string = self._text.line, False
            try:
                if documents := self._text.read_object_lines(self._max_nesting):
                    for line, document in enumerate(documents, self.line):
                        self.line = line
                        yield document
                else:
                    yield from self._parse_documents(self._max_nesting)
            except UnexpectedEofError as error:
                if is_first or character == "[" or error.line != self.line:
                    raise
                self.truncated_line = self.line
                return
            is_first = False

    def _parse_documents(self, levels: int) -> Iterator[Any]:
        """Yield the next value, flattening lists: Zipkin lists traces, which are lists of spans."""
        character = self._text.peek()
        self.line, self.has_dropped_string = self._text.line, False
        try:
            if character != "[":
                yield self._parse_value(levels, is_document=True)
            elif not levels:
                raise self._build_nesting_error()
            else:
                yield from self._parse_list(levels - 1)
        except RecursionError:
            raise self._build_nesting_error() from None

    def _parse_list(self, levels: int) -> Iterator[Any]:
        members = self._text.iter_members("[]")
        for index, _ in enumerate(members):
            is_first_object = index == 0 and self._text.peek() == "{"
            for document in self._parse_documents(levels):
                if is_first_object and self._is_message(document):
                    yield {"messages": [document, *(self._parse_value(levels) for _ in members)]}
                else:
                    yield document

    def _parse_value(
        self, levels: int, *, is_document: bool = False, may_spill: bool = False
    ) -> Any:
        value = self._text.read_small_value()
        if value is not LARGE:
            if self._text.bracket_count > levels and _is_deeper_than(value, levels):
                raise self._build_nesting_error()
            return value
        character = self._text.peek()
        if character == '"':
            return self._parse_string()
        if not levels:
            raise self._build_nesting_error()
        if character == "{":
            return self._parse_object(levels - 1, is_document, may_spill)
        items = self._parse_items(levels - 1, may_spill)
        if may_spill and self._spill_file:
            self.has_spilled_list = True
            return SpilledList.from_batches(self._iter_batches(items), self._spill_file)
        return list(items)

    def _parse_items(self, levels: int, holds_records: bool) -> Iterator[Any]:
        for length, _ in enumerate(self._text.iter_members("[]"), 1):
            if holds_records:
                self._check_list_length(length)
            yield self._parse_value(levels, may_spill=holds_records)

    def _parse_object(self, levels: int, is_document: bool, may_spill: bool) -> dict[str, Any]:
        members = {}
        for _ in self._text.iter_members("{}"):
            if self._text.peek() not in ('"', ""):
                raise build_syntax_error(
                    self._text.line, "expecting property name enclosed in double quotes"
                )
            key = self._parse_value(0)
            self._text.consume_delimiter(":")
            holds_records = is_document or (may_spill and key in _NESTED_LISTS)
            members[key] = self._parse_value(levels, may_spill=holds_records)
        return members

    def _iter_batches(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        batch, start = [], self._text.position
        for item in items:
            batch.append(item)
            del item
            if self._text.position - start >= _BATCH_LENGTH:
                yield batch
                batch, start = [], self._text.position
        yield batch

    def _parse_string(self) -> str:
        data, length = bytearray(), 0
        for part in self._text.iter_string_parts():
            length += len(part)
            if length > self._max_string:
                self.has_dropped_string = True
                data.clear()
            else:
                data += part.encode(errors="replace")
        return data.decode()

    def _build_nesting_error(self) -> InputError:
        return InputError(
            f"line {self.line}: nested more than {self._max_nesting} levels deep, "
            "which is the limit of COGNITION_PROTOCOLS_MAX_NESTING"
        )


def _is_deeper_than(value: Any, levels: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(levels):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            break
    return bool(level)
