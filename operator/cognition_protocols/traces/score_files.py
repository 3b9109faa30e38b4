"""Reads ``--scores FILE``: a CSV with a column of session ids, and one column per score."""

import csv
import io
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.masking import mask_if_enabled
from cognition_protocols.session import Session
from cognition_protocols.session.payloads import to_number
from cognition_protocols.session.scores import parse_scores

#: In order of preference, in lower case and without separators.
_ID_HEADERS = ("sessionid", "session", "id")
_DELIMITERS = ",;\t|"
_MISSING_VALUES = frozenset({"", "-", "n/a", "na", "#n/a", "nan", "null", "none"})
_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# The separator in 1,234 or 1.234 may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3} ?%?")
_DECIMAL_NUMBER = re.compile(r"[-+]?\d*([.,])\d+ ?%?")
# In 1,250.5 or 1.250,5 or 1 250, the thousands separator is unambiguous.
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}([.,\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+|(?<=\s\d{3}))")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class ScoreFile:
    def __init__(self, path: Path) -> None:
        """Raise InputError, with the line number, if the file has a value that cannot be used."""
        self._path = path
        self._text_columns: list[str] = []
        self._paths_by_session: dict[str, str] = {}
        self.scores_by_session: dict[str, dict[str, float]] = {}
        try:
            data = path.read_bytes()
            self._parse_table(data.decode(json.detect_encoding(data), errors="replace"))
        except OSError as error:
            raise InputError(f"--scores {path}: {error.strerror}") from None
        except (InputError, csv.Error) as error:
            raise InputError(f"--scores {path}: {error}") from None

    def apply_scores(
        self, sessions: Iterable[Session], on_warning: Callable[[str], None]
    ) -> Iterator[Session]:
        """Yield ``sessions`` with the file's scores, which replace their own of the same name."""
        scored_ids = set()
        for session in sessions:
            if session.id in self.scores_by_session:
                scored_ids.add(session.id)
            self.add_scores(session)
            yield session
            del session  # Free it before the next one is read.
        self.report_problems(scored_ids, on_warning)

    def add_scores(self, session: Session) -> None:
        for name, score in self.scores_by_session.get(session.id, {}).items():
            if score != session.scores.get(name):
                session.score_notes.pop(name, None)
            session.scores[name] = score

    def report_problems(self, read_ids: Container[str], on_warning: Callable[[str], None]) -> None:
        unmatched_ids = [name for name in self.scores_by_session if name not in read_ids]
        problems = [f"the column {name!r} has no number" for name in self._text_columns]
        if unmatched_ids:
            problems.append(
                f"{len(unmatched_ids):,} of {len(self.scores_by_session):,} session ids, such as "
                f"{unmatched_ids[0][:80]!r}, match no session that was read"
            )
        for problem in problems:
            on_warning(CodedWarning("ScoreDropped", f"--scores {self._path}: {problem}"))

    def check_single_path(self, session_id: str, path: str) -> None:
        """Raise InputError if separately read paths share a scored id, and so would its scores."""
        if self.scores_by_session.get(session_id):
            first_path = self._paths_by_session.setdefault(session_id, path)
            if first_path != path:
                raise InputError(
                    f"--scores {self._path}: session {session_id!r} is in both {first_path} and "
                    f"{path}; give each run its own id, or put the scores in the session files"
                )

    def _parse_table(self, text: str) -> None:
        delimiter, header, id_index = _find_header(text)
        rows = [
            row
            for row in _iter_rows(text, delimiter)
            if row.line > header.line and any(row.cells) and row.cells != header.cells
        ]
        for line, cells in rows:
            cells += [""] * (len(header.cells) - len(cells))
            if not cells[id_index]:
                raise InputError(f"line {line} has no session id")
            if any(cells[len(header.cells) :]):
                raise InputError(f"line {line} has more cells than the header")
        columns = self._select_columns(header, id_index, rows)
        decimal_mark = _infer_decimal_mark(
            (row.cells[index] for row in rows for index in columns.values()), delimiter
        )
        for row in rows:
            values = {
                name: _parse_cell(row, index, name, decimal_mark) for name, index in columns.items()
            }
            session_id = row.cells[id_index]
            scores, problems = parse_scores([self.scores_by_session.get(session_id), values])
            if problems:
                raise InputError(f"line {row.line}: {problems[0]}")
            self.scores_by_session[session_id] = scores

    def _select_columns(self, header: _Row, id_index: int, rows: list[_Row]) -> dict[str, int]:
        """Return the index of each score's column. A column without any number is not a score."""
        columns: dict[str, int] = {}
        for index, title in enumerate(header.cells):
            cells = {row.cells[index] for row in rows}
            if index == id_index or all(cell.lower() in _MISSING_VALUES for cell in cells):
                continue
            name = re.sub(r"^scores?\.", "", mask_if_enabled(title))
            if all(_parse_number(cell) is None for cell in cells):
                self._text_columns.append(title)
            elif not name or columns.setdefault(name, index) != index:
                raise InputError(f"line {header.line}: column {index + 1} needs a unique name")
        if not columns:
            raise InputError("no column has a score; expected a number, true or false")
        return columns


def _iter_rows(text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return (_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)


def _find_header(text: str) -> tuple[str, _Row, int]:
    """Return the delimiter, the header, which may follow title rows, and the id column's index."""
    for delimiter in _DELIMITERS:
        for row in _iter_rows(text, delimiter):
            titles = [re.sub(r"[\s_.-]", "", cell.lower()) for cell in row.cells]
            for title in _ID_HEADERS:
                if title in titles and sum(map(bool, titles)) > 1:
                    return delimiter, row, titles.index(title)
    raise InputError("no header was found; expected one such as sessionId,reward")


def _infer_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    marks = {
        match[1]
        for cell in cells
        if (match := _DECIMAL_NUMBER.fullmatch(cell)) and not _AMBIGUOUS_NUMBER.fullmatch(cell)
    }
    if not marks and delimiter == ",":
        return "."
    return marks.pop() if len(marks) == 1 else None


def _parse_cell(row: _Row, index: int, name: str, decimal_mark: str | None) -> float | None:
    cell = row.cells[index]
    if cell.lower() in _MISSING_VALUES:
        return None
    location = f"line {row.line}: {name} is {cell[:40]!r}"
    if (match := _AMBIGUOUS_NUMBER.fullmatch(cell)) and match[1] != decimal_mark:
        raise InputError(
            f"{location}, which is ambiguous; remove the thousands separator, or add a decimal"
        )
    if (number := _parse_number(cell)) is None:
        raise InputError(f"{location}; expected a number, true, false or an empty cell")
    return number


def _parse_number(cell: str) -> float | None:
    if cell.lower() in _BOOLEANS:
        return _BOOLEANS[cell.lower()]
    if match := _GROUPED_NUMBER.fullmatch(cell):
        cell = cell.replace(match[1], "")
    number = to_number(cell.removesuffix("%").replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    return number / 100 if number is not None and cell.endswith("%") else number
