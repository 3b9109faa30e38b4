import io
import random

import pytest
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from cognition_protocols.report.layout import Layout

WORDS = ("a", "of", "agent", "well-known", "日本語の文", "…", "x" * 45, "y" * 100, "語" * 50, "")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def terminal_variables(monkeypatch):
    monkeypatch.setenv("COLUMNS", "24")
    for name in ("FORCE_COLOR", "NO_COLOR", "TERM"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("seed", range(20))
def test_a_grid_wraps_as_in_rich(seed):
    generator = random.Random(seed)
    rows = [
        [" ".join(generator.choices(WORDS, k=generator.randint(1, n))).strip() for n in (2, 20)]
        for _ in range(4)
    ]
    table = Table.grid(padding=(0, 2))
    table.add_column(max_width=26)
    for row in rows:
        table.add_row(*(Text(cell, overflow="fold") for cell in row))
    expected = io.StringIO()
    Console(file=expected, width=80).print(Padding.indent(table, 2))

    layout = Layout(io.StringIO(), pipe_width=80)
    layout.add_table(rows, indent=2, max_label_width=26)
    assert layout.lines == [line.rstrip() for line in expected.getvalue().splitlines()]


def test_a_table_fits_the_terminal_and_keeps_its_first_column_whole(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    layout = Layout(Terminal())
    rows = [("a long label", "7", "one two three")]
    layout.add_table(rows, ("NAME", "SUM", "NOTE"), right_aligned=[1], no_wrap_columns=1)
    assert layout.lines == [
        "NAME          SUM  NOTE",
        "a long label    7  one",
        "                   two",
        "                   three",
    ]


@pytest.mark.parametrize(
    ("stream_type", "variables", "expected"),
    [
        (Terminal, {}, "\x1b[1;31ma\\x1b\x1b[0m\n"),
        (Terminal, {"NO_COLOR": "1"}, "a\\x1b\n"),
        (Terminal, {"TERM": "dumb"}, "a\\x1b\n"),
        (io.StringIO, {}, "a\\x1b\n"),
        (io.StringIO, {"FORCE_COLOR": "1"}, "\x1b[1;31ma\\x1b\x1b[0m\n"),
    ],
)
def test_styles_follow_the_stream_and_variables(monkeypatch, stream_type, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    layout = Layout(stream := stream_type())
    layout.add_text("a\x1b", "bold red")
    layout.write_lines()
    assert stream.getvalue() == expected
