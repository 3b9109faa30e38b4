"""Read a harness's conversation history files as redacted text."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

from tools.harnesses.harness import Harness
from tools.harnesses.redact import Redactor, dumps

_MAX_OTHER_FILE_BYTES = 1000


def read_conversations(harness: Harness, run_directory: Path, redactor: Redactor) -> dict[str, str]:
    directory, files = _get_history_directory(harness, run_directory), {}
    for path in _find_conversation_files(harness, directory):
        name = str(path.relative_to(directory))
        if path.suffix == ".db":
            files[f"{name}.sql"] = _dump_database(path, redactor)
        else:
            files[name] = _read_redacted_text(path, redactor)
    return files


def read_other_files(
    harness: Harness, run_directory: Path, redactor: Redactor
) -> dict[str, str | None]:
    """Return the directory's other files by name; ``None`` for a large or binary file."""
    directory = _get_history_directory(harness, run_directory)
    others = set(filter(Path.is_file, directory.rglob("*"))) - {
        *_find_conversation_files(harness, directory)
    }
    files = {}
    for path in sorted(others):
        name = str(path.relative_to(directory))
        is_small_text = (
            path.stat().st_size <= _MAX_OTHER_FILE_BYTES and b"\0" not in path.read_bytes()
        )
        if not name.startswith("skills/"):  # The vendor's bundled skills.
            files[name] = _read_redacted_text(path, redactor) if is_small_text else None
    return files


def _get_history_directory(harness: Harness, run_directory: Path) -> Path:
    return run_directory / "project" / harness.history_directory.replace("~", "../home")


def _find_conversation_files(harness: Harness, directory: Path) -> list[Path]:
    paths = (path for pattern in harness.history for path in directory.glob(pattern))
    return sorted(filter(Path.is_file, paths))


def _read_redacted_text(path: Path, redactor: Redactor) -> str:
    text = path.read_text()
    if path.suffix == ".jsonl":
        return "".join(dumps(redactor.value(json.loads(line))) + "\n" for line in text.splitlines())
    if path.suffix == ".json":
        value = redactor.value(json.loads(text))
        indented = "\n" in text.strip()
        return (
            json.dumps(value, indent=2, ensure_ascii=False) if indented else dumps(value)
        ) + "\n"
    return redactor.value(text)


def _dump_database(path: Path, redactor: Redactor) -> str:
    """Return redacted SQL for the non-empty tables, except migration tables."""
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(":memory:")) as copy:
        tables = source.execute("select name, sql from sqlite_master where type = 'table'")
        for name, definition in tables.fetchall():
            rows = source.execute(f'select * from "{name}"').fetchall()
            if rows and "migration" not in name and not name.startswith("sqlite_"):
                copy.execute(definition)
                placeholders = ", ".join("?" * len(rows[0]))
                redacted = [redactor.value(list(row)) for row in rows]
                copy.executemany(f'insert into "{name}" values ({placeholders})', redacted)
        dump = "".join(f"{statement}\n" for statement in copy.iterdump())
    # Expand timestamps in exponent notation, which normalisation would not recognise.
    return re.sub(r"\b\d\.\d+e\+09", lambda match: f"{float(match[0]):.6f}", dump)
