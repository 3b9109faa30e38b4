"""Lays out paragraphs and tables for a terminal or a pipe.

Importing and running the renderer of ``rich`` takes longer than analysing a small file. All text
is escaped here, so that it is never interpreted as an escape sequence.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TextIO

lazy from rich.cells import cell_len, chop_cells

from cognition_protocols.base.formatting import escape_unprintable

_SGR_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}
_COLUMN_GAP = "  "
_WORD = re.compile(r"\s*\S+\s*")


class Layout:
    """Collects the ``lines`` for ``stream``. A style is keys of ``_SGR_CODES``, such as "bold red".

    By default, each row in a pipe stays on one line for grep.
    """

    def __init__(self, stream: TextIO, pipe_width: int = 4000) -> None:
        self.lines: list[str] = []
        self._stream = stream
        self._width = shutil.get_terminal_size().columns if stream.isatty() else pipe_width
        self._has_styles = (
            (stream.isatty() or bool(os.environ.get("FORCE_COLOR")))
            and not os.environ.get("NO_COLOR")
            and os.environ.get("TERM") != "dumb"
        )

    def add_text(self, text: str = "", style: str = "", *, indent: int = 0) -> None:
        """Add a paragraph, or an empty line."""
        for line in _wrap_text(escape_unprintable(text), self._width - indent):
            self.lines.append((" " * indent + self._apply_style(line, style)).rstrip())

    def add_table(
        self,
        rows: Iterable[Iterable[str]],
        headings: Sequence[str] = (),
        *,
        indent: int = 0,
        right_aligned: Collection[int] = (),
        no_wrap_columns: int = 0,
        max_label_width: int | None = None,
        label_style: str = "",
        row_styles: Sequence[str] = (),
    ) -> None:
        """Add a table without borders. The first cell of each row is its label.

        ``right_aligned`` has column indices. The first ``no_wrap_columns`` columns never wrap.
        """
        if headings:
            rows, row_styles = [headings, *rows], ["bold", *row_styles]
        cell_rows = [list(map(escape_unprintable, row)) for row in rows]
        columns = zip_longest(*cell_rows, fillvalue="")
        if not (widths := [max(map(_measure_width, column)) for column in columns]):
            return
        widths[0] = min(widths[0], max_label_width or widths[0])
        available_width = self._width - indent - len(_COLUMN_GAP) * (len(widths) - 1)
        _shrink_columns(widths, available_width, no_wrap_columns)
        for cells, row_style in zip_longest(cell_rows, row_styles, fillvalue=""):
            for texts in zip_longest(*map(_wrap_text, cells, widths, strict=False), fillvalue=""):
                parts = []
                for index, text in enumerate(texts):
                    padding = " " * (widths[index] - _measure_width(text))
                    styled = self._apply_style(text, row_style or ("" if index else label_style))
                    parts.append(padding + styled if index in right_aligned else styled + padding)
                self.lines.append((" " * indent + _COLUMN_GAP.join(parts)).rstrip())

    def write_lines(self) -> None:
        self._stream.write("".join(f"{line}\n" for line in self.lines))

    def _apply_style(self, text: str, style: str) -> str:
        if not (self._has_styles and text and style):
            return text
        return f"\x1b[{';'.join(_SGR_CODES[name] for name in style.split())}m{text}\x1b[0m"


def _measure_width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _shrink_columns(widths: list[int], available_width: int, no_wrap_columns: int) -> None:
    """Narrow the widest columns that may wrap, until the sum of ``widths`` fits."""
    indices = range(no_wrap_columns, len(widths))
    for index in indices:
        widths[index] = min(widths[index], max(available_width, 1))
    while indices and sum(widths) > available_width:
        widest = max(indices, key=widths.__getitem__)
        if widths[widest] <= 1:
            return
        widths[widest] -= 1


def _wrap_text(text: str, width: int) -> Iterator[str]:
    """Yield at least one line. A word that exceeds ``width`` starts a line and is split."""
    width = max(width, 1)
    line, line_width = "", 0
    for word in _WORD.findall(text.rstrip()):
        word_width = _measure_width(word.rstrip())
        if line and line_width + word_width > width:
            yield line.rstrip()
            line, line_width = "", 0
        if word_width > width:
            *pieces, word = chop_cells(word, width)
            yield from map(str.rstrip, pieces)
        line += word
        line_width += _measure_width(word)
    yield line.rstrip()
