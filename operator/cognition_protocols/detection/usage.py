"""Harness-independent records of skill uses, script runs and delegations."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from cognition_protocols.detection.detector import EvidenceKind


class SkillUse(Struct, frozen=True):
    """A skill was listed for an agent, used by it, or refused to it."""

    kind: EvidenceKind
    agent: str
    #: The skill's name, without any ``plugin:`` prefix.
    skill: str
    span_id: str
    rule: str
    time: float
    #: The part of the qualified name before the last colon.
    plugin: str = ""
    #: Text that contains the file's path, if a file identified the skill instead of its name.
    path: str = ""

    @property
    def qualified_name(self) -> str:
        return f"{self.plugin}:{self.skill}" if self.plugin else self.skill


class ScriptCall(Struct, frozen=True):
    """A script that the harness ran, through a script tool or a shell."""

    #: Empty if the call does not identify the script's skill.
    skill: str
    #: The file name, without its directory.
    script: str
    args: tuple[str, ...]
    stdin: str
    #: ``None`` if the result is missing or truncated before the code, or the command line
    #: hid the code, as ``| tail`` and ``|| true`` do.
    exit_code: int | None
    stdout: str
    stderr: str
    agent: str
    span_id: str
    start: float
    end: float
    #: The arguments or the result are truncated or missing, so the fields may be incomplete.
    truncated: bool = False
    #: More than the result is incomplete: part of the script's input, or of the output that it
    #: wrote to a pipe, is unknown.
    partial: bool = False
    #: The exit code inferred from the line's exit code and output, even if ``exit_code`` is None.
    #: Use it only if you can verify it against the script's output.
    guessed_exit_code: int | None = None
    #: The script is behind a condition, and the result does not show whether it ran.
    conditional: bool = False


class Delegation(Struct, frozen=True):
    """A tool call by which one agent delegated work to another."""

    caller: str
    callee: str
    request: str
    reply: str
    span_id: str
    start: float
    end: float


class SkillResolver:
    """Maps each use in a session to qualified names, such as ``kit:review``."""

    def __init__(self, uses: Iterable[SkillUse]) -> None:
        self._known: dict[str, set[str]] = defaultdict(set)
        self._called: dict[tuple[str, str], set[str]] = defaultdict(set)
        for use in uses:
            if use.plugin or (use.kind == "enabled" and not use.path):
                self._known[use.skill].add(use.qualified_name)
            if use.kind == "activated" and not use.path:
                self._called[use.agent, use.skill].add(use.qualified_name)

    def resolve(self, use: SkillUse) -> set[str]:
        """Return the qualified name that ``use`` refers to, or all candidates if ambiguous."""
        known = self._known.get(use.skill, set())
        if use.plugin or not known or (use.skill in known and not use.path):
            return {use.qualified_name}
        directories = set(re.split(r"[/\\]", use.path)) - {""}
        in_path = {name for name in known if name.rpartition(":")[0] in directories}
        called = known & self._called.get((use.agent, use.skill), set())
        return in_path or called or known
