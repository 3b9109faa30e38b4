import io
import sys
import threading

from cognition_protocols.cli import console


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_percentage = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "25%" in text:
            self.has_percentage.set()
        return super().write(text)


def test_a_short_run_draws_no_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(console, "_PROGRESS_DELAY_SECONDS", 3600)
    with console.show_progress("Reading") as advance:
        advance(1, 4)
    assert terminal.getvalue() == ""


def test_a_long_run_draws_a_bar_and_restores_the_cursor(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(console, "_PROGRESS_DELAY_SECONDS", 0.01)
    with console.show_progress("Reading") as advance:
        advance(1, 4)
        assert terminal.has_percentage.wait(60)
    assert "\x1b[?25h" in terminal.getvalue()
