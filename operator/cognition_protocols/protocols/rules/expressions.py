"""CEL expressions over events, with three-valued results and a cost limit.

Two deviations of the library from the specification are corrected.

- ``size`` must count the code points of a string. The library counts its bytes.
- ``exists`` and ``all`` must ignore an error on one item if another item decides the result. The
  library stops at the first error.

Each such call is rewritten to a Python function. The library logs exceptions, so a function returns
a list of its value instead, which is empty for an error.
"""

import json
import operator
import re
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, lru_cache
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema
lazy import cel

from cognition_protocols.activity.session_events import UNKNOWN, SessionEvent

STRING_PATTERN = (
    r"""[rR](?:"{3}.*?"{3}|'{3}.*?'{3}|"[^"]*"|'[^']*')"""
    r"""|"{3}(?:\\.|[^\\])*?"{3}|'{3}(?:\\.|[^\\])*?'{3}|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
)
MACRO_PATTERN = r"\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\("
_STRING_OR_COMMENT = re.compile(rf"{STRING_PATTERN}|//[^\n]*", re.DOTALL)
_BOUND_VARIABLE = re.compile(rf"{MACRO_PATTERN}\s*(\w+)")
_CORRECTED_CALL = re.compile(r"\bsize\s*\(|\.\s*(exists|all)\s*\(\s*(\w+)\s*,")
_TYPE_NAMES = frozenset({"int", "uint", "double", "bool", "string", "bytes", "list", "map"})


def mask_text(source: str) -> str:
    """Return ``source`` with the same offsets, but without the text of strings and comments."""
    return _STRING_OR_COMMENT.sub(
        lambda match: (" " if match[0].startswith("//") else "0") * len(match[0]), source
    )


def list_free_variables(source: str) -> list[str]:
    bound = {*_BOUND_VARIABLE.findall(mask_text(source)), *_TYPE_NAMES}
    names = cel.compile(source).variables()
    return [name for name in names if name.isidentifier() and name not in bound]


def evaluate_cel(source: str, variables: dict[str, Any]) -> Any:
    return _compile_program(source).execute(cel.Context(variables, _CUSTOM_FUNCTIONS))


@lru_cache(maxsize=4096)
def _compile_program(source: str) -> Any:
    return cel.compile(_rewrite_calls(source))


@lru_cache(maxsize=4096)
def _compile_quantifier(macro: str, variable: str, predicate: str) -> Any:
    return cel.compile(f"_items.{macro}({variable}, {_rewrite_calls(predicate)})")


def _rewrite_calls(source: str) -> str:
    code = mask_text(source)
    if not (match := _CORRECTED_CALL.search(code)):
        return source
    end, depth = match.end(), 1
    while depth := depth + (code[end] == "(") - (code[end] == ")"):
        end += 1
    body = source[match.end() : end]
    if match[1]:
        names = set(list_free_variables(body)) - {match[2]}
        scope = ", ".join(f"'{name}': {name}" for name in sorted(names))
        arguments = json.dumps([*match.groups(), body], ensure_ascii=False)[1:-1]
        call = f"._quantify({arguments}, {{{scope}}})"
    else:
        call = f"_size({_rewrite_calls(body)})"
    return f"{source[: match.start()]}{call}[0]{_rewrite_calls(source[end + 1 :])}"


def _compute_size(*values: Any) -> list[int]:
    is_sized = len(values) == 1 and isinstance(values[0], str | bytes | list | dict)
    return [len(values[0])] if is_sized else []


def _evaluate_quantifier(
    items: Any, macro: str, variable: str, predicate: str, scope: dict[str, Any]
) -> list[bool]:
    program = _compile_quantifier(macro, variable, predicate)

    def evaluate_on(subset: Any) -> list[bool]:
        try:
            return [program.execute(cel.Context(scope | {"_items": subset}, _CUSTOM_FUNCTIONS))]
        except Exception:  # The library maps CEL's errors to many built-in types.
            return []

    if (result := evaluate_on(items)) or not isinstance(items, list | dict):
        return result
    decisive = [macro == "exists"]
    return decisive if any(evaluate_on([item]) == decisive for item in items) else []


_CUSTOM_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_size": _compute_size,
    "_quantify": _evaluate_quantifier,
}


#: The work allowed for one rule on one session. An evaluation or a comparison is one step.
MAX_STEPS = 1_000_000
_ITERATIONS_PER_STEP = 10
_MAX_NESTING = 32

_LITERAL_PATTERN = re.compile(rf"\bmatches\(\s*({STRING_PATTERN})\s*\)", re.DOTALL)
_OPERATOR = re.compile(rf"(?P<macro>{MACRO_PATTERN})|[(\[{{}}\])?]|&&|\|\|")
_REFERENCE = re.compile(r"(?<![\w.])(event|trigger)\b(?:\s*\.\s*(\w++)(?!\s*\())?")
_PRESENCE_TEST = re.compile(r"\bhas\(\s*(?:event|trigger)\s*\.\s*\w+\s*\)")
_PATH = r"(?:event|trigger)(?:\.\w+|\[[^\[\]a-zA-Z]*\])+"
_EQUALITY = re.compile(rf"\s*({_PATH})\s*==\s*({_PATH})\s*")
_FIELD = r"(?:event|trigger)(?:\.\w+)+"
_FIELD_TEST = re.compile(rf"(!?)({_FIELD})(?:\.matches\(({STRING_PATTERN})\))?", re.ASCII)
_OPERAND = rf"""{_FIELD}|'[^'\\\n]*'|"[^"\\\n]*"|0|[1-9]\d{{0,17}}"""
_COMPARISON = re.compile(rf"({_OPERAND})\s*([=!]=|[<>]=?)\s*({_OPERAND})", re.ASCII)
_COMPARATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_INT64 = range(-(2**63), 2**63)
_FUNCTIONS = re.compile(
    r"size|contains|startsWith|endsWith|matches|u?int|double|string|bytes|duration|timestamp"
    r"|type|dyn|get[A-Z]\w+|[^a-zA-Z].*"
)

#: The result of an expression that reads an absent field, or a value of another type.
INVALID = sentinel("INVALID")


class CostLimitExceeded(Exception):
    """A rule needs more than ``MAX_STEPS`` steps."""


class Evaluator:
    """Evaluates the expressions of one rule on one session, and tracks their cost and errors."""

    def __init__(self) -> None:
        self._remaining_steps = MAX_STEPS
        self._errors: dict[Expression, str] = {}
        self._succeeded: set[Expression] = set()

    def charge(self, steps: int = 1) -> None:
        self._remaining_steps -= steps
        if self._remaining_steps < 0:
            raise CostLimitExceeded

    def evaluate(
        self, expression: Expression, event: SessionEvent, trigger: SessionEvent | None = None
    ) -> Any:
        """Return the value of ``expression``, ``UNKNOWN`` or ``INVALID``."""
        if expression.shortcut and (value := expression.shortcut(event, trigger)) is not None:
            self._succeeded.add(expression)
            return value
        context: dict[str, dict[str, Any]] = {}
        has_unknown_input = False
        for variable, names in expression.fields.items():
            fields = (trigger if trigger and variable == "trigger" else event).fields
            values = fields if "" in names else {n: fields[n] for n in names if n in fields}
            context[variable] = {n: value for n, value in values.items() if value is not UNKNOWN}
            has_unknown_input |= len(context[variable]) < len(values)
        if has_unknown_input and expression.tests_presence:
            return UNKNOWN
        self.charge(1 + expression.estimate_iterations(context) // _ITERATIONS_PER_STEP)
        try:
            # Unknown fields are absent. CEL ignores an error that cannot change `&&` or `||`.
            value = evaluate_cel(expression.source, context)
        except Exception as error:  # The library maps CEL's errors to many built-in types.
            if has_unknown_input:
                return UNKNOWN
            self._errors[expression] = _describe_error(expression, error)
            return INVALID
        self._succeeded.add(expression)
        return value

    def test(
        self, expression: Expression, event: SessionEvent, trigger: SessionEvent | None = None
    ) -> bool | None:
        """Return whether ``expression`` is true, or None if that depends on an unknown field."""
        if isinstance(value := self.evaluate(expression, event, trigger), bool):
            return value
        if value is not UNKNOWN and value is not INVALID:
            self._succeeded.discard(expression)
            self._errors[expression] = "its value is not a boolean"
        return None if value is UNKNOWN else False

    def compute_key(self, expression: Expression, event: SessionEvent) -> Hashable:
        """Return the value of ``expression`` in a hashable form that has CEL's equality."""
        value = self.evaluate(expression, event)
        return value if type(value) is str else _to_key(value)

    def list_errors(self) -> list[str]:
        """Describe each expression that could not be evaluated on any event."""
        return [
            f"`{expression.source}` could not be evaluated on any event: {error}"
            for expression, error in self._errors.items()
            if expression not in self._succeeded
        ]


class Expression:
    """A compiled expression. Use ``compile_expression``, which caches it."""

    def __init__(self, source: str) -> None:
        self.source = source.strip()
        self._code = mask_text(self.source)
        self._macro_depth = 0
        self._top_level_operators: list[re.Match[str]] = []
        self._scan_operators()
        try:
            self._functions = cel.compile(self.source).functions()
        except ValueError as error:
            if match := re.search(
                r"<input>:(\d+):(\d+): (.*?)(?: expecting .*)?$", str(error), re.M
            ):
                raise ValueError(f"line {match[1]}, column {match[2]}: {match[3]}") from None
            raise
        self.shortcut = _compile_shortcut(self.source)
        #: The fields that it reads, by variable. An empty name stands for all fields.
        self.fields: dict[str, set[str]] = {}
        for variable, name in _REFERENCE.findall(self._code):
            self.fields.setdefault(variable, set()).add(name)
        #: Whether an absent field can give a value instead of an error.
        self.tests_presence = bool(_PRESENCE_TEST.search(self._code)) or any(
            "" in names for names in self.fields.values()
        )

    def _scan_operators(self) -> None:
        brackets: list[bool] = []
        for match in _OPERATOR.finditer(self._code):
            if match[0][-1] in "([{":
                brackets.append(bool(match["macro"]))
                self._macro_depth = max(self._macro_depth, sum(brackets))
                if len(brackets) > _MAX_NESTING:
                    position = self._format_position(match.start())
                    raise ValueError(f"{position}: more than {_MAX_NESTING} nested brackets")
            elif match[0] in ")]}":
                del brackets[-1:]
            elif not brackets:
                self._top_level_operators.append(match)

    def _format_position(self, offset: int) -> str:
        lines = self.source[:offset].split("\n")
        return f"line {len(lines)}, column {len(lines[-1]) + 1}"

    def validate(self, *variables: str) -> None:
        """Raise ValueError for an undefined name, or an invalid literal regular expression."""
        undefined = [name for name in list_free_variables(self.source) if name not in variables]
        undefined += [name for name in self._functions if not _FUNCTIONS.fullmatch(name)]
        for name in undefined:
            if match := re.search(rf"\b{re.escape(name)}\b", self._code):
                raise ValueError(
                    f"{self._format_position(match.start())}: {name!r} is not defined; "
                    f"the variables here are: {', '.join(variables)}"
                )
        for match in _LITERAL_PATTERN.finditer(self.source):
            try:
                cel.evaluate(f"''.matches({match[1]})")
            except RuntimeError:
                position = self._format_position(match.start(1))
                raise ValueError(f"{position}: invalid regular expression") from None

    @cached_property
    def conjuncts(self) -> list[Expression]:
        """Expressions that are all true if and only if this one is."""
        operators = self._top_level_operators
        if not operators or any(match[0] != "&&" for match in operators):
            return [self]
        starts = [0, *(match.end() for match in operators)]
        ends = [*(match.start() for match in operators), len(self.source)]
        return [compile_expression(self.source[a:b]) for a, b in zip(starts, ends, strict=True)]

    @cached_property
    def join(self) -> tuple[Expression, Expression] | None:
        """If this is ``event.a == trigger.b``, the event's side and the trigger's side."""
        if len(self.fields) < 2 or not (match := _EQUALITY.fullmatch(self._code)):
            return None
        event_side, trigger_side = sorted(self.source[slice(*match.span(n))] for n in (1, 2))
        return compile_expression(event_side), compile_expression(trigger_side)

    def estimate_iterations(self, context: Mapping[str, Any]) -> int:
        """Estimate the iterations of macros, since a running evaluation cannot be interrupted."""
        if not self._macro_depth:
            return 0
        longest = self._code.count(",")
        pending: list[Any] = [context]
        while pending:
            if isinstance(value := pending.pop(), dict | list):
                longest = max(longest, len(value))
                pending += value.values() if isinstance(value, dict) else value
        return int(longest**self._macro_depth)


@lru_cache(maxsize=4096)
def compile_expression(source: str) -> Expression:
    """Compile ``source``. Raise ValueError, with the line and column, if it is invalid."""
    return Expression(source)


type _Shortcut = Callable[[SessionEvent, SessionEvent | None], str | int | None]


def _compile_shortcut(source: str) -> _Shortcut | None:
    """Compile a test of one field, or a comparison of fields and literals, to a Python function.

    Most conditions have this form, and a call of the library would convert whole payloads. The
    function returns None unless the operands are strings, integers or booleans of one type.
    """
    if match := _FIELD_TEST.fullmatch(source):
        return _compile_field_test(match[2], match[3], is_negated=bool(match[1]))
    if not (match := _COMPARISON.fullmatch(source)):
        return None
    read_left, read_right = _compile_operand(match[1]), _compile_operand(match[3])
    compare = _COMPARATORS[match[2]]

    def compare_operands(event: SessionEvent, trigger: SessionEvent | None) -> bool | None:
        left, right = read_left(event, trigger), read_right(event, trigger)
        return compare(left, right) if left is not None and type(left) is type(right) else None

    return compare_operands


def _compile_field_test(path: str, pattern: str | None, *, is_negated: bool) -> _Shortcut | None:
    read_field = _compile_operand(path)
    if not pattern and not is_negated:
        return read_field
    try:
        # The library compiles `pattern` on every call. pydantic uses the same Rust crate, once.
        schema = core_schema.str_schema(pattern=pattern and cel.evaluate(pattern))
        matches = SchemaValidator(schema).isinstance_python
    except SchemaError, ValueError:
        return None

    def test_field(event: SessionEvent, trigger: SessionEvent | None) -> bool | None:
        value = read_field(event, trigger)
        if pattern:
            return matches(value) != is_negated if isinstance(value, str) else None
        return not value if isinstance(value, bool) else None

    return test_field


def _compile_operand(source: str) -> _Shortcut:
    if not source[0].isalpha():
        literal = int(source) if source.isdigit() else source[1:-1]
        return lambda event, trigger: literal
    variable, *keys = source.split(".")
    is_trigger = variable == "trigger"

    def read_field(event: SessionEvent, trigger: SessionEvent | None) -> str | int | None:
        value: Any = (trigger if is_trigger and trigger else event).fields
        try:
            for key in keys:
                value = value[key]
        except KeyError, TypeError:
            return None
        is_scalar = isinstance(value, str) or (isinstance(value, int) and value in _INT64)
        return value if is_scalar else None

    return read_field


def _describe_error(expression: Expression, error: Exception) -> str:
    # The library's messages may quote the session, so only names from the source are repeated.
    if isinstance(error, KeyError) and str(error.args[0]) in expression.source:
        return f"there is no field {error.args[0]!r}"
    return "a value is absent or has another type"


def _to_key(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _to_key(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(_to_key, value))
    # In Python, but not in CEL, True equals 1.
    key: Hashable = (bool, value) if isinstance(value, bool) else value
    return key
