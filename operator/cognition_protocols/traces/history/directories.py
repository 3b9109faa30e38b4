"""Find the conversation files in a harness's home directory.

Other files there are never opened: some contain credentials, and some resemble a session file.
"""

import logging
import os
import re
from itertools import filterfalse
from pathlib import Path

from msgspec import Struct

from cognition_protocols.base.lazy_loading import defer_regex

logger = logging.getLogger(__name__)


class _Layout(Struct, frozen=True):
    #: The directory's default name, or empty if that name is not distinctive.
    name: str
    #: A renamed copy has one of these files, and a match for one of ``history_globs``.
    marker_files: tuple[str, ...]
    history_globs: tuple[str, ...]
    #: The subdirectories that contain conversations, and a regex for the conversations' paths.
    roots: tuple[str, ...]
    history_pattern: str


_LAYOUTS = (
    _Layout(
        ".qwen",
        ("settings.json", "oauth_creds.json", "installation_id", "QWEN.md", ".env"),
        ("projects/*/chats/*.jsonl*",),
        ("projects", "tmp"),
        r"projects/[^/]+/(chats|subagents)/.+\.jsonl|tmp/[^/]+/chats/session-[^/]+\.json",
    ),
    _Layout(
        ".claude",
        (
            *("settings.json", ".credentials.json", ".claude.json", "history.jsonl", "CLAUDE.md"),
            *("backups", "plugins", "shell-snapshots", "statsig", "todos"),
        ),
        ("projects/*/*.jsonl*",),
        ("projects",),
        r"projects/[^/]+/([^/]+|.+/agent-[^/]+)\.jsonl",
    ),
    _Layout(
        ".codex",
        ("config.toml", "auth.json", "history.jsonl", "installation_id", "version.json"),
        ("sessions/**/rollout-*", "archived_sessions/rollout-*"),
        ("sessions", "archived_sessions"),
        r"(archived_)?sessions/(.+\.jsonl|rollout-[^/]+\.json)",
    ),
    _Layout(
        ".gemini",
        ("settings.json", "oauth_creds.json", "installation_id", "projects.json", ".env"),
        ("tmp/*/chats/*.json*",),
        ("tmp",),
        r"tmp/[^/]+/chats/.+\.jsonl?",
    ),
    _Layout(
        ".copilot",
        ("config.json", "settings.json", "logs", "session-store.db"),
        ("session-state/*/events.jsonl*",),
        ("session-state", "otel"),
        r"session-state/([^/]+/events|[^/]+)\.jsonl|otel/.+\.jsonl",
    ),
    _Layout(
        ".pi",
        ("agent/auth.json", "agent/settings.json", "agent/models.json"),
        ("agent/sessions/--*--/*.jsonl*",),
        ("agent",),
        r"agent/sessions/.+\.jsonl",
    ),
    # A copy of ~/.pi/agent.
    _Layout(
        "",
        ("auth.json", "settings.json", "models.json"),
        ("sessions/--*--/*.jsonl*",),
        ("sessions",),
        r"sessions/.+\.jsonl",
    ),
    # A Harbor trial. It also has the harness's own history, which would repeat the calls.
    _Layout(
        "",
        ("config.json", "result.json", "trial.log"),
        ("agent/trajectory.json*",),
        ("agent",),
        r"agent/trajectory[^/]*\.json",
    ),
    _Layout(
        "",
        ("auth.json", "mcp-auth.json", "log", "snapshot", "storage", "tool-output"),
        ("opencode*.db", "storage/session/*/ses_*.json"),
        ("storage", "exports"),
        r"opencode[^/]*\.db|storage/session/[^/]+/ses_[^/]+\.json|exports/[^/]+\.json",
    ),
)
_COMPRESSION_SUFFIX = r"(\.gz|\.zst)?"
# Sidecar files of conversations, which are skipped in any directory.
_SIDECAR_FILES = defer_regex(
    r"/(agent-[^/]+\.meta\.json|sessions-index\.json|tool-results/[^/]+"
    r"|opencode[^/]*\.db-(wal|shm))\Z"
)
# Files to skip in a harness's per-project directory, by a glob that identifies such a directory.
_PROJECT_METADATA = {
    "chats/*.json*": defer_regex(
        r"logs\.json|meta\.json|extract-cursor\.json|checkpoint-.*\.json|shell_history"
        r"|checkpoints|memory|tool-outputs?"
    ),
    "????????-????-????-????-????????????.jsonl*": defer_regex("memory"),
    # One session of Copilot CLI, and a Harbor job.
    "workspace.yaml": defer_regex(
        r"workspace\.yaml|plan\.md|session\.db|checkpoints|files|research|rewind-.*|.*\.lock"
    ),
    "*/agent/trajectory.json*": defer_regex(r"(config|result|lock)\.json|job\.log"),
}
# Names that suggest a user's trace file or directory, and that no harness uses.
_TRACE_LIKE_NAME = defer_regex(
    r"(?!(history|session_index|usage_record)\.jsonl\Z)[^.].*\.(jsonl|ndjson|pb|binpb|otlp)(\.gz|\.zst)?"
    r"|(?=[^.])(.*[-_. ])?(traces?|spans?|otel|otlp)([-_\d][^.]*)?(\.json(\.gz|\.zst)?)?"
    r"|telemetry\.(json|log)",
    re.IGNORECASE,
)


class HarnessDirectories:
    """Caches which directories belong to a harness, for the duration of one directory walk."""

    def __init__(self) -> None:
        self._homes: dict[Path, tuple[Path, _Layout] | None] = {}

    def filter_entries(
        self, path: str, directories: list[str], files: list[str]
    ) -> tuple[list[str], list[str]]:
        """Filter the subdirectories and files of ``path``, dropping a harness's other data."""
        directory = Path(path).resolve()
        files = [name for name in files if not _SIDECAR_FILES.search(f"{directory}/{name}")]
        if not (harness_home := self._find_home(directory)):
            for pattern, metadata_name in _PROJECT_METADATA.items():
                if any(map(metadata_name.fullmatch, directories + files)) and any(
                    directory.glob(pattern)
                ):
                    directories = list(filterfalse(metadata_name.fullmatch, directories))
                    files = list(filterfalse(metadata_name.fullmatch, files))
            return directories, files
        home, layout = harness_home
        skipped = [name for name in directories if directory == home and name not in layout.roots]
        directories = [name for name in directories if name not in skipped]
        history, relative_path = (
            re.compile(f"({layout.history_pattern}){_COMPRESSION_SUFFIX}"),
            directory.relative_to(home),
        )
        history_files = {
            name for name in files if history.fullmatch((relative_path / name).as_posix())
        }
        # At deeper levels, a harness stores its journals and logs under arbitrary names.
        if len(relative_path.parts) <= 2:
            skipped += [name for name in files if name not in history_files]
        for name in sorted(filter(_TRACE_LIKE_NAME.fullmatch, skipped)):
            logger.warning(
                "skipping %r, since only conversations are read in a harness's directory; pass "
                "its path explicitly to read it",
                str(Path(path, name)),
            )
        return directories, [
            name for name in files if name in history_files and not _is_empty(directory / name)
        ]

    def is_harness_directory(self, path: str) -> bool:
        return self._find_home(Path(path).resolve()) is not None

    def _find_home(self, directory: Path) -> tuple[Path, _Layout] | None:
        """Return the harness home that is ``directory``, or has it under a conversation root."""
        if directory not in self._homes:
            parent_home = (
                self._find_home(directory.parent) if directory.parent != directory else None
            )
            if (
                parent_home
                and directory.relative_to(parent_home[0]).parts[0] in parent_home[1].roots
            ):
                self._homes[directory] = parent_home
            else:
                layout = _detect_layout(directory)
                self._homes[directory] = (directory, layout) if layout else None
        return self._homes[directory]


def _detect_layout(directory: Path) -> _Layout | None:
    for layout in _LAYOUTS:
        if layout.name and directory.name == layout.name:
            return layout
    for layout in _LAYOUTS:
        is_marked = any(os.path.lexists(f"{directory}/{name}") for name in layout.marker_files)
        if is_marked and any(any(directory.glob(pattern)) for pattern in layout.history_globs):
            return layout
    return None


def _is_empty(path: Path) -> bool:
    """Return whether ``path`` has size 0, as a harness that is stopped early leaves it."""
    try:
        return not path.stat().st_size
    except OSError:
        return False
