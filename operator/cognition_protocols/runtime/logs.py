"""Logging for long-running processes: JSON lines, or plain text on a terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pythonjsonlogger.json import JsonFormatter

from cognition_protocols.base.settings import Settings

Level = Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]

_context: ContextVar[dict[str, str]] = ContextVar("log_context")


class LogSettings(Settings):
    """What is logged, and how."""

    log_level: Annotated[Level, BeforeValidator(str.upper)] = Field(
        "INFO", description="`DEBUG`, `INFO`, `WARNING`, `ERROR` or `CRITICAL`."
    )
    log_format: Literal["auto", "json", "text"] = Field(
        "auto", description="`json`, `text`, or `auto`: text on a terminal and JSON elsewhere."
    )


def configure_logs(level: int | str | None = None) -> None:
    """Log to stderr at ``level``, which defaults to COGNITION_PROTOCOLS_LOG_LEVEL."""
    settings = LogSettings.load()
    handler = logging.StreamHandler()
    handler.addFilter(_add_context)
    if settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty()):
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s"))
    else:
        handler.setFormatter(
            JsonFormatter(
                ["levelname", "name", "message"],
                rename_fields={"levelname": "level", "name": "logger", "exc_info": "exception"},
                timestamp="time",
            )
        )
    # Libraries stay at WARNING: at lower levels, some log requests including their headers.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("cognition_protocols").setLevel(level or settings.log_level)
    logging.captureWarnings(True)


@contextmanager
def log_context(**fields: str) -> Iterator[None]:
    """Add ``fields``, such as ``session``, to the JSON log records of this task and its threads."""
    token = _context.set(_context.get({}) | fields)
    try:
        yield
    finally:
        _context.reset(token)


def _add_context(record: logging.LogRecord) -> bool:
    vars(record).update(_context.get({}))
    return True
