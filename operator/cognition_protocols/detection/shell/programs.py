"""Recognises the commands that run a skill's script or print its instructions."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from copy import replace
from fnmatch import fnmatchcase
from itertools import chain, pairwise
from typing import NamedTuple

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.dialects import (
    PACKAGED_SCRIPTS,
    SCRIPT_SKILLS,
    SKILL_NAME_PATTERN,
)
from cognition_protocols.detection.shell.commands import (
    PRINTING_PROGRAMS,
    ShellCommand,
    ShellInterpreter,
    resolve_path,
)
lazy from cognition_protocols.detection.shell.syntax import MAX_DEPTH

# Programs that run their first non-option argument.
_LAUNCHER = defer_regex(
    r"(?:python[\d.]*|py|node|deno|bun|ruby|perl|(?:ba|z|da)?sh|uvx?|pipx|poetry|pipenv"
    r"|env|exec|time|timeout|nohup|sudo|\$\{?PYTHON\w*\}?)(?:\.exe)?"
)
# A launcher's options, subcommands, durations and variables.
_LAUNCHER_WORD = defer_regex(r"-.*|run|tool|[\d.]++[smh]?|\w++=.*", re.DOTALL)
_VALUE_OPTIONS = frozenset(
    {"--with", "--from", "--spec", "--python", "-p", "--project", "--directory", "-W", "-X"}
    | {"--package", "--with-editable", "--extra", "--group", "--index", "--index-url"}
)
# The same letters are plain flags of interpreters.
_VALUE_OPTIONS_BY_LAUNCHER = {"sudo": ("-u", "-g"), "env": ("-u",), "timeout": ("-s",)}
# With these options, the launcher runs other code or only checks the script.
_NO_FILE_OPTIONS = frozenset({"-c", "-m", "-e", "-n", "-", "--check"})
# What may follow the name of a package: a version, extras, or the suffix that Windows gives it.
_VERSION = defer_regex(r"[@=<>~\[]|\.exe\Z")
# Programs that take a file name without running the file.
_NON_EXECUTING_PROGRAMS = PRINTING_PROGRAMS.union(
    ("echo", "printf", "tee", "grep", "rg", "ls", "wc", "chmod", "git", "cp", "mv", "rm"),
    ("file", "stat", "test", "[", "[[", "which", "diff", "find", "cd", "mkdir", "touch", "ln"),
    ("tar", "zip", "rsync", "curl", "wget", "sha256sum", "md5sum", "ruff", "apply_patch"),
)
_SILENT_PROGRAMS = frozenset(
    {"test", "[", "[[", "true", "false", ":", "set", "exit", "sleep", "for", "fi", "esac", "}"}
)
_PATCHED_FILE = defer_regex(
    r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): ([^\r\n]++)", re.MULTILINE
)
_DIFF_HEADER = defer_regex(
    r"^--- (?:a/)?([^\t\n]++)[^\n]*+\n\+\+\+ (?:b/)?([^\t\n]++)", re.MULTILINE
)
_DRY_RUN_OPTIONS = frozenset({"--check", "--stat", "--numstat", "--dry-run", "--cached"})
_IN_PLACE_OPTIONS = {
    "sed": defer_regex(r"-[nErsuz]*+i|--in-place"),
    "perl": defer_regex(r"-[\dpnlaw]*+i"),
}
# Wrappers other than launchers, and the launchers that are wrappers only before `run`.
_OTHER_WRAPPERS = frozenset({"nice", "npx", "bunx"})
_PACKAGE_RUNNERS = frozenset({"uvx", "npx", "bunx", "pipx"})
_PROJECT_MANAGERS = frozenset({"uv", "poetry", "pipenv", "pipx"})
# By program, the options whose value is the next word, and is not a file to read or edit.
_NON_FILE_OPTIONS = {
    "head": ("-n", "-c"),
    "tail": ("-n", "-c"),
    "Get-Content": ("-Encoding", "-TotalCount", "-First", "-Head", "-Tail", "-Last"),
    "sed": ("-e", "-f", "--expression"),
    "perl": ("-e", "-pe", "-E"),
}


class ScriptInvocation(NamedTuple):
    path: str
    args: tuple[str, ...]


def find_script_invocation(command: ShellCommand) -> ScriptInvocation | None:
    """Return the file that ``command`` runs, skipping interpreters. None for a PATH program."""
    argv = command.argv
    index = 0
    while index < len(argv) and _LAUNCHER.fullmatch(launcher := argv[index].rpartition("/")[2]):
        index += 1
        value_options = _VALUE_OPTIONS.union(_VALUE_OPTIONS_BY_LAUNCHER.get(launcher, ()))
        while index < len(argv) and _LAUNCHER_WORD.fullmatch(argv[index]):
            if argv[index] in _NO_FILE_OPTIONS:
                return None
            index += 2 if argv[index] in value_options else 1
    if index >= len(argv):
        return None
    program, args = argv[index], tuple(argv[index + 1 :])
    package = _VERSION.split(program.rpartition("/")[2])[0]
    if args and (script := PACKAGED_SCRIPTS.get((package, args[0]))):
        return ScriptInvocation(script, args[1:])
    if args and (script := PACKAGED_SCRIPTS.get((package, ""))):
        return ScriptInvocation(script, args)
    if "/" in program or "." in program.lstrip("."):
        return ScriptInvocation(resolve_path(command.working_directory, program), args)
    return None


def list_unwrapped_argvs(argv: Sequence[str]) -> list[list[str]]:
    """Return ``argv``, then what remains without each wrapper, such as ``env`` or ``python -m``.

    The program of each item has no directory.
    """
    argvs: list[list[str]] = []
    index = 0
    while index < len(argv) and len(argvs) < MAX_DEPTH:
        program = posixpath.basename(argv[index])
        if argvs and argvs[-1][0] in _PACKAGE_RUNNERS:
            program = _VERSION.split(program)[0]
        argvs.append([program, *argv[index + 1 :]])
        if not _LAUNCHER.fullmatch(program) and program not in _OTHER_WRAPPERS:
            break
        start = index = index + 1
        value_options = _VALUE_OPTIONS.union(_VALUE_OPTIONS_BY_LAUNCHER.get(program, ()))
        while index < len(argv) and _LAUNCHER_WORD.fullmatch(argv[index]):
            if argv[index] in _NO_FILE_OPTIONS - {"-m"} and program != "nice":
                return argvs
            index += 2 if argv[index] in value_options else 1
        if program in _PROJECT_MANAGERS and "run" not in argv[start:index]:
            break
    return argvs


def find_read_paths(command: ShellCommand) -> list[str]:
    """Return the files that ``command`` prints, or gets on stdin."""
    is_printing = command.program in PRINTING_PROGRAMS and not _is_in_place_edit(command)
    return [*command.input_paths, *(_find_file_operands(command) if is_printing else ())]


def find_written_paths(command: ShellCommand) -> list[str]:
    """Return the files that ``command`` writes by a redirect, a patch or an in-place edit.

    An empty path stands for files whose names are not recorded.
    """
    paths = list(command.output_paths)
    if command.program == "apply_patch":
        patched = find_patched_paths("\n".join([*command.argv[1:], command.stdin]))
        paths += (resolve_path(command.working_directory, path) for path in patched)
    elif command.program == "tee" or _is_in_place_edit(command):
        paths += _find_file_operands(command)
    elif command.program == "patch" or command.argv[:2] == ["git", "apply"]:
        if _DRY_RUN_OPTIONS.isdisjoint(command.argv):
            names = dict.fromkeys(chain.from_iterable(_DIFF_HEADER.findall(command.stdin)))
            paths += [resolve_path(command.working_directory, name) for name in names] or [""]
    elif command.program in ("xargs", "find"):
        for program in _IN_PLACE_OPTIONS.keys() & set(command.argv):
            argv = command.argv[command.argv.index(program) :]
            paths += [""] * _is_in_place_edit(replace(command, program=program, argv=argv))
    return paths


def _find_file_operands(command: ShellCommand) -> list[str]:
    value_options = _NON_FILE_OPTIONS.get(command.program, ())
    operands = [
        arg
        for previous, arg in pairwise(command.argv)
        if arg and not arg.startswith("-") and previous not in value_options
    ]
    if command.program in ("sed", "perl") and set(value_options).isdisjoint(command.argv):
        del operands[:1]  # The script.
    return [resolve_path(command.working_directory, operand) for operand in operands]


def find_patched_paths(patch: str) -> list[str]:
    return _PATCHED_FILE.findall(patch)


def is_non_executing(command: ShellCommand) -> bool:
    """Return whether ``command`` is known to run none of the files in its arguments."""
    return command.program in _NON_EXECUTING_PROGRAMS and "-exec" not in command.argv


def find_script_skill(path: str, listed: Collection[str]) -> str:
    """Return the skill that contains script ``path``. A skill-like directory name is not enough."""
    *directories, script = path.split("/")
    # A skill's virtual environment contains installed programs, not the skill's scripts.
    if any(directory in (".venv", "venv", "node_modules") for directory in directories[-2:]):
        return ""
    for directory in reversed(directories):
        if directory in listed:
            return directory
    if "skills" in directories:
        subdirectories = directories[directories.index("skills") + 1 :]
        if "scripts" in subdirectories:
            subdirectories = subdirectories[: subdirectories.index("scripts")]
        if subdirectories and not subdirectories[-1].startswith("$"):
            return subdirectories[-1]
    return SCRIPT_SKILLS.get(script, "")


def find_manifest_skill(path: str) -> str:
    if "SKILL.md" not in path:
        return ""
    directory, name = posixpath.split(resolve_path("", path))
    return posixpath.basename(directory) if name == "SKILL.md" else ""


def find_printed_skills(command: ShellCommand) -> list[str]:
    """Return the skills whose SKILL.md ``command`` prints to the model."""
    if (
        command.program not in PRINTING_PROGRAMS
        or _is_in_place_edit(command)
        or not command.is_output_visible
    ):
        return []
    return _find_manifest_arguments(command)


def find_edited_skills(command: ShellCommand) -> list[str]:
    """Return the skills whose SKILL.md the command changes, other than by a redirect."""
    if command.program == "apply_patch":
        return find_patched_skills("\n".join([*command.argv[1:], command.stdin]))
    if command.program == "tee" or _is_in_place_edit(command):
        return _find_manifest_arguments(command)
    return []


def find_patched_skills(patch: str) -> list[str]:
    return [skill for path in find_patched_paths(patch) if (skill := find_manifest_skill(path))]


def is_silent(command: ShellCommand) -> bool:
    """Whether the command is known to add nothing to the output of its line."""
    is_quiet_grep = command.program == "grep" and "-q" in command.argv
    return command.program in _SILENT_PROGRAMS or is_quiet_grep


def _is_in_place_edit(command: ShellCommand) -> bool:
    option = _IN_PLACE_OPTIONS.get(command.program)
    return option is not None and any(map(option.match, command.argv[1:]))


def _find_manifest_arguments(command: ShellCommand) -> list[str]:
    directory = command.working_directory
    return [
        skill
        for arg in command.argv[1:]
        if ("SKILL.md" in arg or "SKILL.md" in directory)
        and (skill := find_manifest_skill(resolve_path(directory, arg)))
    ]


SKILL_FILE = defer_regex(rf"(?<![\w.:-])({SKILL_NAME_PATTERN})[/\\]++(?:SKILL\.md|scripts[/\\])")


def find_untraceable_skills(line: str, listed: Collection[str]) -> Iterator[str]:
    """Yield skills that ``line`` may use untraceably: in a container, inline code or a glob."""
    if "SKILL.md" not in line and not ("scripts" in line and SKILL_FILE.search(line)):
        return
    for command in ShellInterpreter().interpret_line(line):
        for directory in find_printed_skills(command):
            pattern = "*" if "$" in directory else directory
            if "*" in pattern:
                yield from sorted(skill for skill in listed if fnmatchcase(skill, pattern))
        launch = find_script_invocation(command)
        if not is_non_executing(command) and not (
            launch and find_script_skill(launch.path, listed)
        ):
            for word in (*command.argv, command.stdin):
                yield from SKILL_FILE.findall(word)
