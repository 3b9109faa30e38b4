"""Interprets a command line to find each program's arguments, stdin and working directory."""

import posixpath
import re
from collections import deque
from copy import replace
from itertools import dropwhile, takewhile

from msgspec import Struct, field

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.shell.control_flow import (
    ControlFlow,
    ExitImplications,
    Reachability,
    ShellOptions,
    StatementNode,
)
lazy from cognition_protocols.detection.shell.syntax import (
    MAX_DEPTH,
    Statement,
    Variable,
    Word,
    parse_line,
    unescape,
)

#: Programs that print their file arguments, or else their stdin.
PRINTING_PROGRAMS = frozenset(
    {"cat", "sed", "head", "tail", "less", "more", "bat", "nl", "Get-Content"}
)
_PASS_THROUGH_PROGRAMS = PRINTING_PROGRAMS.union(
    ("tee", "tr", "cut", "fold", "echo", "printf"),
    ("Select-Object", "Out-String", "Write-Output"),
)
# PowerShell's command names ignore case, and have aliases.
_CMDLETS = {
    alias: cmdlet
    for cmdlet, aliases in {
        "Get-Content": ("get-content", "gc"),
        "Select-Object": ("select-object",),
        "Out-String": ("out-string",),
        "cd": ("set-location", "push-location"),
    }.items()
    for alias in aliases
}
_WINDOWS_SHELL = defer_regex(r"(?:powershell|pwsh|cmd)(?:\.exe)?", re.IGNORECASE)
_WINDOWS_SCRIPT_OPTIONS = ("-command", "-c", "/c")
_DRIVE = defer_regex(r"[A-Za-z]:/")
_STDOUT_REDIRECT = defer_regex(r"[1&]?>[>|&]?")
# Output redirected to these targets still reaches the tool's result.
_STREAMS = ("1", "2", "/dev/stdout", "/dev/stderr")
_BLOCK_STARTS = (["{"], ["do"], ["if"])
_BLOCK_ENDS = (["}"], ["done"], ["fi"])
_COMPOUND = (*_BLOCK_STARTS, ["while"], ["until"], ["for"], ["case"], ["function"])
_HIDDEN_EXIT = ExitImplications(shows_success=False, shows_failure=False)
_ALWAYS = Reachability()
_DEFAULT_OPTIONS = ShellOptions()
_ASSIGNMENT = defer_regex(r"(\w++)=(.*)", re.DOTALL)
_KEYWORDS = frozenset({"if", "then", "elif", "else", "while", "until", "do", "{", "!", "export"})
_SHELLS = frozenset({"sh", "bash", "zsh", "dash"})
_INLINE_SCRIPT_OPTION = defer_regex(r"-[a-z]{0,3}c")
_SHELL_OPTION = defer_regex(r"[-+][\w-]++|pipefail")
_ECHO_OPTION = defer_regex(r"-[neE]++")
_PLACEHOLDER = defer_regex(r"(%[sdb%])")
_MAX_PATH = 4096
# Far more than a model writes in one call.
_MAX_LINE = 1 << 20
# Variables and files can double a text with every statement, so copied characters are limited.
_COPY_BUDGET = 4 << 20


class ShellCommand(Struct):
    #: The file name in ``argv[0]``.
    program: str
    argv: list[str]
    stdin: str
    working_directory: str
    #: The arguments or stdin are partly unknown, or some output did not reach the result.
    partial: bool
    #: The output reached the result, wholly or in part.
    is_output_visible: bool = True
    #: The next command is in the same pipeline.
    is_piped: bool = False
    #: The files that the shell opened for it with ``<``, and with ``>`` or ``>>``.
    input_paths: tuple[str, ...] = ()
    output_paths: tuple[str, ...] = ()
    #: The statements that contain it, innermost first, each as an index in its control flow.
    #: None is a construct that hides the exit code, such as ``$(...)``.
    scopes: list[tuple[ControlFlow, int] | None] = field(default_factory=list)

    @property
    def shows_success(self) -> bool:
        """Whether it ran and exited 0 if the line exits 0."""
        return all(scope and scope[0].exits[scope[1]].shows_success for scope in self.scopes)

    @property
    def shows_failure(self) -> bool:
        """Whether nothing after it can have failed, or have hidden its failure."""
        return all(scope and scope[0].exits[scope[1]].shows_failure for scope in self.scopes)

    @property
    def reachability(self) -> Reachability:
        result = _ALWAYS
        for scope in self.scopes:
            if scope:
                flow, index = scope
                result = result.nest_in(flow.reachabilities[index], flow.exits[index])
            else:
                result = result.nest_in(_ALWAYS, _HIDDEN_EXIT)
        return result


class ShellInterpreter:
    """The known state of one machine: the working directory and the files the session wrote."""

    def __init__(self) -> None:
        self.working_directory = ""
        #: The files that the last line redirected output to.
        self.written_paths: list[str] = []
        self._files: dict[str, str | None] = {}
        self._variables: dict[str, str | None] = {}
        self._commands: list[ShellCommand] = []
        self._copy_budget = _COPY_BUDGET
        self._is_in_loop = False
        self._options = _DEFAULT_OPTIONS

    def record_write(self, path: str, content: str | None) -> None:
        """Record the new ``content`` of ``path``. None means that it is unknown."""
        self._copy_budget += len(content or "")
        self._files[resolve_path(self.working_directory, path)] = content

    def interpret_line(self, line: str, directory: str = "") -> list[ShellCommand]:
        """Return the commands of ``line`` in order, starting in the working ``directory``."""
        self.working_directory, self._variables, self._commands, self._is_in_loop = (
            directory,
            {},
            [],
            False,
        )
        self._options = _DEFAULT_OPTIONS
        self.written_paths = []
        self._copy_budget += 4 * min(len(line), _MAX_LINE)
        self._interpret(parse_line(line[:_MAX_LINE]), "", 0)
        if len(line) > _MAX_LINE:
            self._mark_partial(0)
            self._add_scope(None, 0)
        return self._commands

    def _interpret(
        self, statements: list[Statement], initial_stdin: str | None, depth: int
    ) -> str | None:
        """Interpret ``statements`` and return their output. None always means unknown text."""
        printed: list[str | None] = []
        stdin = initial_stdin
        # The index of the first command whose output may reach this statement through pipes.
        pipe_start = len(self._commands)
        blocks: deque[int] = deque(maxlen=MAX_DEPTH)
        flow = ControlFlow(statements)
        ranges: list[tuple[int, int]] = []
        for statement in statements:
            first = len(self._commands)
            first_word = statement.words[0] if statement.words else []
            if first_word in _BLOCK_STARTS:
                blocks.append(first)
            if first_word in _COMPOUND:
                # A block's body may never run, and `set -e` does not apply to its conditions.
                self._options = replace(self._options, errexit=False)
            options = self._options
            output = self._interpret_statement(statement, stdin, depth)
            program = self._commands[first].program if len(self._commands) == first + 1 else ""
            flow.nodes.append(
                StatementNode(program, statement.next_operator, first_word == ["!"], options)
            )
            ranges.append((first, len(self._commands)))
            if pipe_start < first and not any(
                command.program in _PASS_THROUGH_PROGRAMS for command in self._commands[first:]
            ):
                self._mark_output_hidden(pipe_start, first)
                pipe_start = first
            if first_word in _BLOCK_ENDS and blocks:
                pipe_start = first = blocks.pop()
            written_count = len(self.written_paths)
            if statement.redirects and self._apply_redirects(statement, output, depth):
                self._mark_partial(first)
                self._mark_output_hidden(pipe_start)
                output, pipe_start = "", len(self._commands)
            for command in self._commands[first:][-1:]:
                command.output_paths += tuple(self.written_paths[written_count:])
            if statement.piped:
                self._mark_partial(first)
                for command in self._commands[first:][-1:]:
                    command.is_piped = True
            else:
                pipe_start = len(self._commands)
            stdin = output if statement.piped else initial_stdin
            printed.append("" if statement.piped else output)
        for index, (first, end) in enumerate(ranges):
            self._add_scope((flow, index), first, end)
        return _join_outputs(printed)

    def _interpret_nested(
        self,
        statements: list[Statement],
        stdin: str | None,
        depth: int,
        options: ShellOptions | None = None,
    ) -> str | None:
        outer = self.working_directory, self._options
        self._options = options or self._options
        printed = self._interpret(statements, stdin, depth + 1) if depth < MAX_DEPTH else None
        self.working_directory, self._options = outer
        return printed

    def _apply_redirects(self, statement: Statement, output: str | None, depth: int) -> bool:
        """Write the files that ``statement`` redirects to. Return True if one gets ``output``."""
        written = False
        for operator, target in statement.redirects:
            if ">" not in operator:
                continue
            path = self._expand_word(target, depth)[0]
            # The target of `2>&` is always a file descriptor.
            if path in _STREAMS or (operator[-1] == "&" and not _STDOUT_REDIRECT.match(operator)):
                continue
            path = resolve_path(self.working_directory, path)
            self.written_paths.append(path)
            self._files[path] = None
            if _STDOUT_REDIRECT.fullmatch(operator):
                self._files[path] = None if ">>" in operator else output
                output, written = "", True
        return written

    def _mark_partial(self, first: int) -> None:
        for command in self._commands[first:]:
            command.partial = True

    def _mark_output_hidden(self, first: int, end: int | None = None) -> None:
        for command in self._commands[first:end]:
            command.is_output_visible = False

    def _add_scope(
        self, scope: tuple[ControlFlow, int] | None, first: int, end: int | None = None
    ) -> None:
        for command in self._commands[first:end]:
            command.scopes.append(scope)

    def _interpret_statement(
        self, statement: Statement, stdin: str | None, depth: int
    ) -> str | None:
        first = len(self._commands)
        is_known = not statement.is_truncated
        input_paths: tuple[str, ...] = ()
        for operator, target in statement.redirects:
            if operator in ("<", "<<", "<<-", "<<<"):
                text, is_complete = self._expand_word(target, depth)
                stdin = (
                    self._read_file(text) if operator == "<" else text + "\n" * (operator == "<<<")
                )
                is_known &= is_complete or operator == "<"
                if operator == "<" and text:
                    input_paths += (resolve_path(self.working_directory, text),)
        if statement.group:
            tested = statement.next_operator in ("&&", "||") or self._options.is_in_condition
            options = replace(self._options, is_in_condition=tested)
            return self._interpret_nested(statement.group, stdin, depth, options)

        argv, is_complete = self._expand_arguments(statement.words, depth)
        program = _get_program(argv)
        if program not in _PASS_THROUGH_PROGRAMS:
            # The commands added so far are the command substitutions in this statement.
            self._mark_output_hidden(first)
        if not argv:
            return ""
        if program in _SHELLS and (lines := self._get_inline_script(argv[1:], stdin)):
            options = _DEFAULT_OPTIONS.apply_arguments(
                [*takewhile(_SHELL_OPTION.fullmatch, argv[1:])]
            )
            return self._interpret_nested(
                parse_line(lines), "" if lines is stdin else stdin, depth, options
            )
        if _WINDOWS_SHELL.fullmatch(program):
            for index, option in enumerate(argv[1:-1], 2):
                if option.lower() in _WINDOWS_SCRIPT_OPTIONS:
                    return self._interpret_nested(parse_line(" ".join(argv[index:])), stdin, depth)
        if program == "set":
            self._options = self._options.apply_arguments(argv[1:])
        if program in ("cd", "pushd"):
            self.working_directory = (
                resolve_path(self.working_directory, argv[-1]) if len(argv) > 1 else ""
            )
            return ""
        stdin = self._charge_copy(stdin)
        partial = stdin is None or self._is_in_loop or not is_known
        self._commands.append(
            ShellCommand(
                program, argv, stdin or "", self.working_directory, partial, input_paths=input_paths
            )
        )
        return self._predict_output(program, argv[1:], stdin) if is_known and is_complete else None

    def _get_inline_script(self, args: list[str], stdin: str | None) -> str | None:
        """Return the script that a nested shell runs: its ``-c`` argument, or else ``stdin``."""
        operands = list(dropwhile(_SHELL_OPTION.fullmatch, args))
        options = args[: len(args) - len(operands)]
        if "-n" in options:
            return None
        if operands:
            return operands[0] if any(map(_INLINE_SCRIPT_OPTION.fullmatch, options)) else None
        return self._charge_copy(stdin)

    def _expand_arguments(self, words: list[Word], depth: int) -> tuple[list[str], bool]:
        argv: list[str] = []
        is_known = True
        for word in words:
            text, is_complete = self._expand_word(word, depth)
            if not argv and text in ("do", "done"):
                self._is_in_loop = text == "do"
            elif not argv and (assignment := _ASSIGNMENT.fullmatch(text)):
                self._variables[assignment[1]] = assignment[2] if is_complete else None
            elif argv or text not in _KEYWORDS:
                unquoted_variable = len(word) == 1 and isinstance(word[0], Variable)
                argv += text.split() if unquoted_variable else [text]
                is_known &= is_complete
        return argv, is_known

    def _expand_word(self, word: Word, depth: int) -> tuple[str, bool]:
        """Return the expanded text of ``word``, and whether all of it is known."""
        if len(word) == 1 and isinstance(word[0], str):
            return word[0], True
        parts = []
        is_known = True
        for part in word:
            if isinstance(part, str):
                parts.append(part)
                continue
            if isinstance(part, Variable):
                value = self._charge_copy(self._variables.get(part.name))
                parts.append(part.source_text if value is None else value)
            else:
                first = len(self._commands)
                value = self._interpret_nested(part, "", depth)
                self._mark_partial(first)
                self._add_scope(None, first)
                parts.append("$(...)" if value is None else value.rstrip("\n"))
            is_known &= value is not None
        return "".join(parts), is_known

    def _predict_output(self, program: str, args: list[str], stdin: str | None) -> str | None:
        if program == "cat":
            return _join_outputs(
                [stdin if path == "-" else self._read_file(path) for path in args or ["-"]]
            )
        if program == "echo":
            words = list(dropwhile(_ECHO_OPTION.fullmatch, args))
            options = "".join(args[: len(args) - len(words)])
            text = " ".join(words) + "\n" * ("n" not in options)
            return unescape(text) if "e" in options else text
        if program == "printf" and args:
            return self._format_printf(args[0], args[1:])
        return None

    def _format_printf(self, template: str, values: list[str]) -> str | None:
        pieces = _PLACEHOLDER.split(unescape(template))
        remaining_values = values[::-1]
        printed = []
        # printf reuses the template as long as it consumes values.
        while self._charge_copy(template) is not None:
            previous_count = len(remaining_values)
            for piece in pieces:
                if piece in ("%s", "%d", "%b"):
                    value = remaining_values.pop() if remaining_values else ""
                    printed.append(unescape(value) if piece == "%b" else value)
                else:
                    printed.append("%" if piece == "%%" else piece)
            if len(remaining_values) in (0, previous_count):
                return "".join(printed)
        return None

    def _read_file(self, path: str) -> str | None:
        if path == "/dev/null":
            return ""
        return self._charge_copy(self._files.get(resolve_path(self.working_directory, path)))

    def _charge_copy(self, text: str | None) -> str | None:
        if text is None or len(text) > self._copy_budget:
            return None
        self._copy_budget -= len(text)
        return text


def _get_program(argv: list[str]) -> str:
    program = argv[0].replace("\\", "/").rpartition("/")[2] if argv else ""
    # `type` prints a file on Windows, and describes a command in a POSIX shell.
    if program == "type" and argv[-1].endswith(".md"):
        return "Get-Content"
    return _CMDLETS.get(program.lower(), program)


def resolve_path(directory: str, path: str) -> str:
    path = path.replace("\\", "/")
    directory = "" if _DRIVE.match(path) else directory.replace("\\", "/")
    return posixpath.normpath(posixpath.join(directory, path)[-_MAX_PATH:])


def _join_outputs(texts: list[str | None]) -> str | None:
    return None if None in texts else "".join(filter(None, texts))
