"""Infers from a command line's exit code which statements ran, and which succeeded."""

import re
from collections.abc import Iterator, Sequence
from copy import replace
from functools import cached_property
from itertools import dropwhile
from typing import NamedTuple

from msgspec import Struct

lazy from cognition_protocols.detection.shell.syntax import Statement, Variable

_SHORT_OPTIONS = re.compile(r"[-+][a-zA-Z]++")
# By preceding operator, the programs that do not fail by themselves.
_NON_FAILING_PROGRAMS = {"&&": {"echo", "printf", "true", ":"}, "|": {"tail", "tee", "cat"}}


class ShellOptions(Struct, frozen=True):
    errexit: bool = False
    pipefail: bool = False
    #: Inside a subshell before && or ||, where ``errexit`` has no effect even if it is set there.
    is_in_condition: bool = False

    def apply_arguments(self, args: Sequence[str]) -> ShellOptions:
        """Return the options after applying ``args``, the arguments of ``set`` or of a shell."""
        options, enabled = self, True
        for arg in args:
            if _SHORT_OPTIONS.fullmatch(arg):
                enabled = arg[0] == "-"
                options = replace(options, errexit=enabled) if "e" in arg else options
            elif arg in ("errexit", "pipefail"):
                options = replace(options, **{arg: enabled})
        return options


class StatementNode(Struct):
    """The control-flow properties of one statement."""

    #: Empty unless the statement is a single command.
    program: str
    #: The following operator: ``|``, ``&&``, ``||``, ``&``, or ``;`` for any other terminator.
    next_operator: str
    negated: bool
    options: ShellOptions


class ExitImplications(NamedTuple):
    #: If the line exits 0, the statement ran and exited 0.
    shows_success: bool
    #: Nothing after the statement can have failed, or have hidden its failure.
    shows_failure: bool
    #: If the line exits 0, a `&&` before the statement's pipeline let it start.
    shows_start: bool = False
    #: The statement is part of the line's last pipeline.
    ends_line: bool = False


def _infer_exit_implications(nodes: Sequence[StatementNode]) -> Iterator[ExitImplications]:
    """Yield what the line's exit code implies for each of ``nodes``."""
    chains = _group_nodes(nodes, ("|", "&&", "||"))
    for chain in chains:
        pipelines = _group_nodes(chain, ("|",))
        is_last, options = chain is chains[-1], chain[0].options
        # `set -e` ignores a failure on the left of &&.
        affects_exit_code = is_last or (
            options.errexit and not options.is_in_condition and len(pipelines) == 1
        )
        if not affects_exit_code or chain[-1].next_operator == "&":
            yield from [ExitImplications(False, False)] * len(chain)
        else:
            yield from reversed(list(_iter_exits_reversed(pipelines, is_last)))


def _iter_exits_reversed(
    pipelines: list[list[StatementNode]], is_last: bool
) -> Iterator[ExitImplications]:
    determines_exit_code, is_only_failure_source = True, is_last
    for index in reversed(range(len(pipelines))):
        pipeline = pipelines[index]
        preceding_operator = pipelines[index - 1][-1].next_operator if index else ";"
        propagates_status = determines_exit_code and not pipeline[0].negated
        is_failure_source = is_only_failure_source
        ends_line = is_last and pipeline is pipelines[-1]
        for node in reversed(pipeline):
            yield ExitImplications(
                propagates_status and preceding_operator != "||",
                propagates_status and is_failure_source,
                determines_exit_code,
                ends_line,
            )
            propagates_status &= node.options.pipefail
            is_failure_source &= node.program in _NON_FAILING_PROGRAMS["|"]
        determines_exit_code &= preceding_operator == "&&"
        is_only_failure_source &= all(
            node.program in _NON_FAILING_PROGRAMS["&&"] for node in pipeline
        )


def _group_nodes(
    nodes: Sequence[StatementNode], operators: tuple[str, ...]
) -> list[list[StatementNode]]:
    groups: list[list[StatementNode]] = [[]]
    for node in nodes:
        groups[-1].append(node)
        if node.next_operator not in operators:
            groups.append([])
    return [group for group in groups if group]


# Setup commands, which are assumed to succeed. Where one fails, its error message is the result.
_SETUP_PROGRAMS = frozenset(
    {"", ":", "true", "cd", "pushd", "popd", "export", "set", "unset", "source", ".", "mkdir"}
    | {"chmod", "touch", "sleep", "pwd", "echo", "printf", "cat", "sed", "head", "tail", "tee"}
)
_BRANCH_STARTS = frozenset({"then", "elif", "else"})
_BLOCK_STARTS = frozenset({"if", "while", "until", "for", "select", "case", "{"})
_BLOCK_ENDS = frozenset({"fi", "done", "esac", "}"})
_KEYWORDS = _BRANCH_STARTS | _BLOCK_STARTS | _BLOCK_ENDS | {"do", "!"}
_ASSIGNMENT = re.compile(r"\w++=")


class Reachability(NamedTuple):
    """Whether a statement is known to have run if its line exits with 0, and if it does not."""

    on_success: bool = True
    on_failure: bool = True

    def has_run(self, exit_code: int | None) -> bool:
        if exit_code is None:
            return self.on_success and self.on_failure
        return self.on_failure if exit_code else self.on_success

    def nest_in(self, outer: Reachability, outer_exit: ExitImplications) -> Reachability:
        """Convert from the exit code of a subshell to that of the line which contains it."""
        always = self.has_run(None)
        return Reachability(
            outer.on_success and (always or (self.on_success and outer_exit.shows_success)),
            outer.on_failure and (always or (self.on_failure and outer_exit.shows_failure)),
        )


class ControlFlow:
    """The statements of a line or a subshell. It is analysed on first use, which most never get."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self._statements = statements
        #: One item per statement, which the interpreter appends.
        self.nodes: list[StatementNode] = []

    @cached_property
    def exits(self) -> list[ExitImplications]:
        return list(_infer_exit_implications(self.nodes))

    @cached_property
    def reachabilities(self) -> list[Reachability]:
        return list(_compute_reachability(self._statements, self.nodes, self.exits))


class _BlockTracker:
    """Tracks whether the position is inside a block whose body may be skipped."""

    def __init__(self) -> None:
        #: For each open block: whether it is conditional so far, and whether its `do` will be.
        self._stack: list[tuple[bool, bool]] = []
        self._in_function_header = False

    @property
    def is_conditional(self) -> bool:
        return bool(self._stack) and self._stack[-1][0]

    def enter(self, statement: Statement, words: list[str], *, guarded: bool) -> list[str]:
        """Apply the keywords at the start of ``words``, and return the other words."""
        if statement.defines_function or words[:1] == ["function"]:
            self._in_function_header = True
            words = list(dropwhile("{".__ne__, words))
        index = 0
        while index < len(words) and (keyword := words[index]) in _KEYWORDS:
            index += 1
            if keyword in _BLOCK_STARTS:
                skipped = guarded or self._in_function_header or keyword == "case"
                is_literal_loop = keyword == "for" and not any(
                    character in word for word in words[index:] for character in "$("
                )
                self._stack.append((self.is_conditional or skipped, not is_literal_loop))
                self._in_function_header = False
            elif self._stack and keyword in _BLOCK_ENDS:
                self._stack.pop()
            elif keyword in _BRANCH_STARTS or (keyword == "do" and self._is_body_conditional()):
                self._stack[-1:] = [(True, True)]
        if self._in_function_header and statement.group:
            self._in_function_header = False
        return words[index:]

    def _is_body_conditional(self) -> bool:
        return bool(self._stack) and self._stack[-1][1]


def _compute_reachability(
    statements: Sequence[Statement],
    nodes: Sequence[StatementNode],
    exits: Sequence[ExitImplications],
) -> Iterator[Reachability]:
    """Yield one value per statement. ``nodes`` and ``exits`` describe the same statements."""
    blocks = _BlockTracker()
    # The reachability of later statements, given earlier `exit` statements and `set -e`.
    rest = Reachability()
    # Whether the pipeline runs, and whether the and-or list has succeeded. None is unknown.
    runs: bool | None = True
    status: bool | None = True
    operator = previous = ";"
    # True from a `break` or `continue` to the end of its loop.
    after_jump = False
    for statement, node, implications in zip(statements, nodes, exits, strict=True):
        if previous != "|":
            operator, runs = previous, True
            if operator in ("&&", "||"):
                runs = None if status is None else status == (operator == "&&")
        words = blocks.enter(statement, _get_literal_words(statement), guarded=not runs)
        after_jump &= statement.words[:1] != [["done"]]
        program, *arguments = list(dropwhile(_ASSIGNMENT.match, words)) or [""]
        if blocks.is_conditional or statement.defines_function or after_jump:
            yield Reachability(False, False)
        else:
            yield Reachability(
                rest.on_success and bool(runs or (operator == "&&" and implications.shows_start)),
                rest.on_failure and bool(runs or (operator == "||" and implications.ends_line)),
            )
        result = _predict_status(program, statement, node)
        if runs is not False:
            if program == "exit" or (program == "exec" and arguments):
                fails = program == "exit" and arguments[:1] not in ([], ["0"])
                rest = Reachability(rest.on_success and fails and arguments[0].isdigit(), False)
            elif program in ("break", "continue"):
                after_jump = True
            elif node.options.errexit and node.next_operator == ";" and not result:
                rest = rest._replace(on_failure=False)
        if node.next_operator != "|" and runs is not False:
            status = result if runs or result == (operator == "||") else None
        previous = node.next_operator


def _get_literal_words(statement: Statement) -> list[str]:
    """Return the words, with ``$`` in place of each expansion."""
    return [
        "".join(part if isinstance(part, str) else "$" for part in word) for word in statement.words
    ]


def _is_block_end(statement: Statement) -> bool:
    return not _BLOCK_ENDS.isdisjoint(_get_literal_words(statement)[:1])


def _predict_status(program: str, statement: Statement, node: StatementNode) -> bool | None:
    hides_errors = any(operator.startswith(("2", "&")) for operator, _ in statement.redirects)
    is_compound = bool(statement.group) or (not program and _is_block_end(statement))
    has_substitution = any(
        not isinstance(part, str | Variable) for word in statement.words for part in word
    )
    if node.negated or hides_errors or is_compound or (not program and has_substitution):
        return None
    return True if program in _SETUP_PROGRAMS else False if program == "false" else None
