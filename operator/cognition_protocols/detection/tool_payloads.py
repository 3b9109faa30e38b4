"""Parses a tool call's arguments and result according to the dialect of its harness."""

import json
import re
import shlex
from collections.abc import Collection, Iterator
from copy import replace
from typing import Any

from msgspec import Struct

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.dialects import LOAD_REFUSAL, REFUSAL, ToolSpec, find_tool_specs
from cognition_protocols.session import Declaration, Session, ToolCall
from cognition_protocols.session.payloads import (
    decode_payload,
    to_number,
    to_object,
    to_optional_text,
    to_text,
)
from cognition_protocols.session.wrappers import read_arguments, read_result

_KEY = defer_regex(r"[\s,;&]*+([A-Za-z_]\w*+)[ \t]*+=[ \t]*+")
_NEXT_KEY = defer_regex(r"[\s,;&]([A-Za-z_]\w*+)[ \t]*+=")
_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_LITERAL = defer_regex(rf"""{_STRING}|\[(?:{_STRING}|[^\]"'])*+\]""", re.DOTALL)
# Unquoted values of these keys may themselves contain assignments.
_FREE_TEXT_KEYS = ("command", "cmd", "full_command", "args", "stdin", "content", "input", "code")
_OPTIONAL_KEYS = ("args", "stdin", "description", "timeout")


def parse_assignments(text: str, keys: Collection[str] = ()) -> tuple[dict[str, Any], bool]:
    """Return the arguments in ``text``, and whether the last value is truncated.

    The result is empty if ``text`` is not a list of pairs. Unquoted free text ends only at one of
    ``keys``, the tool's known argument names.
    """
    arguments: dict[str, Any] = {}
    position, text = 0, text.rstrip().rstrip(",")
    while position < len(text):
        if not (key := _KEY.match(text, position)):
            return {}, False
        name, start = key[1], key.end()
        if literal := _LITERAL.match(text, start):
            arguments[name], position = _decode_literal(literal[0] + "}"), literal.end()
        elif text.startswith(("'", '"', "["), start):
            return arguments | {name: _decode_literal(text[start:])}, True
        else:
            end_positions = (
                match.start()
                for match in _NEXT_KEY.finditer(text, start)
                if name not in _FREE_TEXT_KEYS or match[1] in (*keys, *_OPTIONAL_KEYS)
            )
            position = next(end_positions, len(text))
            arguments[name] = text[start:position].rstrip(", \t\r\n")
    return arguments, False


def _decode_literal(source: str) -> Any:
    """Decode the JSON or Python literal at the start of ``source``, as the value of a dict."""
    decoded = decode_payload("{'value': " + source.replace("\n", "\\n"), partial=True)
    if isinstance(decoded, dict):
        return decoded.get("value")
    return source.removesuffix("}").strip("'\"")


#: The marker that Claude Code's telemetry puts in place of the middle of a long argument.
OMISSION_MARKER = defer_regex(r"…\[\d+ chars\]")


class ToolInput(Struct):
    """A parsed call of a tool that a dialect describes."""

    tool: ToolSpec
    arguments: dict[str, Any]
    #: The arguments were truncated or not recorded.
    is_truncated: bool
    #: The skill, path, command line or callee. It is derived from ``arguments``.
    subject: str = ""

    def __post_init__(self) -> None:
        self.subject = to_text(self.get_argument(self.tool.subject_keys))

    def get_argument(self, keys: tuple[str, ...]) -> Any:
        for key in keys:
            if (value := self.arguments.get(key)) is not None:
                return value
            if "." in key and (value := self._get_nested(key.split("."))) is not None:
                return value
        return None

    def _get_nested(self, path: list[str]) -> Any:
        # `read_arguments` strips a sole `input` or `arguments` key, which `path` may start with.
        value: Any = self.arguments if path[0] in self.arguments else {path[0]: self.arguments}
        for key in path:
            value = to_object(decode_payload(value) if isinstance(value, str) else value).get(key)
        return value

    @property
    def detail(self) -> str:
        keys = self.tool.detail_keys
        return to_text(self.get_argument(keys)) if keys else ""

    @property
    def command_line(self) -> str:
        """The command line of a shell call, which may be recorded as an argument vector."""
        argv = self.get_argument(self.tool.subject_keys)
        if not isinstance(argv, list):
            return self.subject
        words = list(map(to_text, argv))
        # The shell tool of Strands takes a list of whole commands instead.
        is_command_list = bool(words) and re.match(r"[\w.-]+ ", words[0])
        return "\n".join(words) if is_command_list else shlex.join(words)


class ToolOutput(Struct):
    #: The decoded object or list, else the text. ``None`` if not recorded.
    value: Any
    #: The harness marked the result as an error.
    has_error_flag: bool
    is_truncated: bool
    #: ``value`` as the tool printed it.
    text: str

    @property
    def is_refusal(self) -> bool:
        """Whether the result reports a failed call. Callers check for script failures first."""
        if self.has_error_flag:
            return True
        if isinstance(self.value, dict):
            failed = self.value.get("ok") is False or self.value.get("status") == "error"
            return bool(failed or self.value.get("error") or self.value.get("error_code"))
        return bool(REFUSAL.match(self.text))

    def matches_start(self, pattern: re.Pattern[str]) -> bool:
        """Return whether ``pattern`` matches the start of the text, or of a JSON message."""
        fields = to_object(self.value)
        texts = (self.text, *(fields.get(key) for key in ("message", "detail", "reason")))
        return any(isinstance(text, str) and pattern.match(text) for text in texts)

    @property
    def is_load_refusal(self) -> bool:
        """Whether the result of a skill tool says that the skill was not loaded."""
        has_failed = to_object(self.value).get("success") is False
        return self.is_refusal or has_failed or self.matches_start(LOAD_REFUSAL)

    def has_in_first_line(self, phrase: str) -> bool:
        """Return whether ``phrase`` starts in the first line. Later lines may be skill text."""
        texts = [self.text]
        if isinstance(self.value, dict):
            lines = {
                key: value.lstrip().partition("\n")[0] if isinstance(value, str) else value
                for key, value in self.value.items()
            }
            texts = [json.dumps(lines, default=str), *map(to_text, self.value.values())]
        stripped_texts = (text.lstrip() for text in texts)
        return any(0 <= text.find(phrase) < len(text.partition("\n")[0]) for text in stripped_texts)


def parse_tool_input(
    name: str, recorded: Any, declared: tuple[Declaration, ...] = ()
) -> ToolInput | None:
    tools = find_tool_specs(name, declared)
    if not tools:
        return None
    arguments, has_missing_data = read_arguments(recorded)
    if isinstance(arguments, str):
        known_keys = {key for tool in tools for key in tool.subject_keys + tool.detail_keys}
        assignments, is_truncated = parse_assignments(arguments, known_keys)
        if not known_keys.isdisjoint(assignments):
            arguments, has_missing_data = assignments, has_missing_data or is_truncated
    if not isinstance(arguments, dict):
        # LangChain records the only argument of a tool without its name.
        arguments = dict.fromkeys(tools[0].subject_keys[:1], arguments)
    for value in arguments.values():
        if isinstance(value, str) and OMISSION_MARKER.search(value):
            has_missing_data = True
    tool = tools[0] if len(tools) == 1 else _select_tool(tools, arguments)
    return ToolInput(tool, arguments, has_missing_data) if tool else None


def read_tool_inputs(session: Session) -> dict[ToolCall, ToolInput]:
    """Parse the arguments of each call of a known tool, in order. Use ``Session.derive``."""
    declared = session.declarations
    return {
        call: request
        for call in session.tool_calls
        if find_tool_specs(call.name, declared)
        and (request := parse_tool_input(call.name, call.arguments, declared))
    }


def _select_tool(tools: tuple[ToolSpec, ...], arguments: dict[str, Any]) -> ToolSpec | None:
    # Without its selector, it is unknown whether such a tool read or wrote.
    if any(tool.selector and tool.selector[0] not in arguments for tool in tools):
        return None
    return max(tools, key=lambda tool: _count_matching_arguments(tool, arguments))


def _count_matching_arguments(tool: ToolSpec, arguments: dict[str, Any]) -> int:
    if tool.selector:
        key, value = tool.selector
        return len(arguments) if arguments.get(key) == value else -1
    return len(arguments.keys() & {*tool.subject_keys, *tool.detail_keys})


def parse_tool_output(recorded: str | None, *, failed: bool = False) -> ToolOutput:
    """Parse a tool's ``recorded`` result. ``failed`` is the recorded status of the call."""
    value, has_error_flag, is_truncated, text = read_result(recorded)
    return ToolOutput(value, has_error_flag or failed, is_truncated, text)


_JS_STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|`(?:[^`\\]|\\.)*+`"""
# Strings and comments are tokens too, so that a call quoted in them is skipped.
_TOKEN = defer_regex(
    r"\btools\.(?P<tool>\w++)\s*+\("
    rf"""|["']?\b(?P<key>cmd|command|workdir)["']?\s*+:\s*+(?P<value>{_JS_STRING})(?P<more>\s*+[+.])?"""
    rf"""|{_JS_STRING}|["'][^\n]*+|`.*+|//[^\n]*+|/\*.*?(?:\*/|\Z)""",
    re.DOTALL,
)
_ESCAPE = defer_regex(r"\\(?:u([0-9a-fA-F]{4})|(.))", re.DOTALL)
_ESCAPE_CHARACTERS = {"n": "\n", "t": "\t", "r": "\r", "\n": ""}
_PRINTED_RESULT = defer_regex(r'^\{"chunk_id":.*', re.MULTILINE)


def extract_shell_calls(
    program: ToolInput, reply: ToolOutput
) -> Iterator[tuple[ToolInput, ToolOutput]]:
    """Yield each shell call in ``program``, with its result if ``reply`` contains it.

    ``program`` is the JavaScript through which Codex's models call their tools. It is never run:
    a command is found only if it is a string literal in the call.
    """
    requests = _parse_shell_requests(program)
    printed_results = _PRINTED_RESULT.findall(reply.text)
    if len(printed_results) == len(requests):
        return zip(requests, map(parse_tool_output, printed_results), strict=True)
    fallback_reply = reply if reply.is_refusal else parse_tool_output(None)
    return ((request, fallback_reply) for request in requests)


def _parse_shell_requests(program: ToolInput) -> list[ToolInput]:
    calls: list[ToolInput | None] = []
    for token in _TOKEN.finditer(program.subject):
        if token["tool"]:
            calls.append(parse_tool_input(token["tool"], {}))
        elif token["key"] and calls and (call := calls[-1]):
            literal = token["value"]
            is_computed = bool(token["more"]) or (literal.startswith("`") and "${" in literal)
            arguments = {token["key"]: _ESCAPE.sub(_unescape, literal[1:-1])} | call.arguments
            calls[-1] = ToolInput(call.tool, arguments, call.is_truncated or is_computed)
    return [call for call in calls if call and call.tool.action == "shell"]


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else _ESCAPE_CHARACTERS.get(escape[2], escape[2])


_EXIT_CODE_KEYS = ("exit_code", "returncode", "exit")
# A cheap filter for the ways in which shells report an exit code other than 0.
_NONZERO_EXIT_HINT = defer_regex(r'ode"?:? ?-?[1-9]')
# ADK reports a status in place of a code.
_STATUS_CODES = {"success": 0, "warning": 0, "error": 1}
_STDERR_MARK = "[stderr] "
_NO_OUTPUT = frozenset({"<no output>", "(empty)", "(Bash completed with no output)"})
_UNFINISHED = defer_regex(
    r"Command running in background|Command moved to background"
    r"|Command was (?:automatically )?cancelled"
)
_BACKGROUND_KEYS = ("run_in_background", "is_background")
_TRUNCATED_OUTPUT = defer_regex(
    r"\[Output was truncated|\d (?:lines|characters|chars|tokens) truncated"
    rf"|Output truncated at|<persisted-output>|{_UNFINISHED.pattern}"
    r"|…\[truncated\]|\[TRUNCATED\b"
)
# Each alternative of `_TRUNCATED_OUTPUT` contains one of these.
_TRUNCATION_WORDS = ("truncated", "TRUNCATED", "<persisted-output>", "Command ")
_DENIAL = defer_regex(
    r"Permission to use \S+ .{0,2000}?denied|PreToolUse:\S+ hook|The user rejected permission"
    r"|(?:exec command |patch )?rejected by user|Tool execution (?:denied|for .{1,100} denied)",
    re.DOTALL,
)
# Matches the error of a shell or interpreter that could not find or open the file.
_NOT_STARTED = defer_regex(
    r"(?:\S{0,200}(?:sh|python[\d.]{0,6}(?:\.exe)?|cat|sed|head|tail)|\(eval\)):[^\n]{0,500}?"
    r"(?:No such file|no such file|not found|can't cd|Permission denied)"
    # PowerShell may colour its error, and quote the command before the reason.
    r"|(?:\x1b\[[\d;]{1,10}m)?(?:Get-Content|gc|cat|type) ?:(?s:.){0,1000}?"
    r"(?:Cannot find path|Access to the path)"
    r"|The system cannot find the (?:file|path) specified"
)
# The first output line of a protocol script, by script generation.
_OPENING_LINES = tuple(
    defer_regex(rf"\n(?={line})") for line in (r"\{", "State: |STATUS: ", "Phase: ")
)
_FAILURE = defer_regex(r'^(?:error:|usage:|Traceback |STATUS: ERROR)|"ok": ?false', re.MULTILINE)
# Printed only by a script that started, never by a harness that refuses a call.
_SCRIPT_OUTPUT = defer_regex(
    r'^(?:State: |STATUS: |Phase: |REJECTED:|error: |usage: |Traceback \()|"phase":', re.MULTILINE
)


class ProcessOutput(Struct, frozen=True):
    exit_code: int | None
    stdout: str
    stderr: str
    is_truncated: bool


def parse_process_output(tool: ToolSpec, reply: ToolOutput) -> ProcessOutput | None:
    """Parse the exit code, stdout and stderr in ``reply``. Return None if nothing started."""
    if tool.action == "script":
        return _parse_script_output(tool, reply)
    output = _match_output_patterns(tool, reply) or _parse_output_fields(reply)
    if output is None and reply.has_error_flag and _SCRIPT_OUTPUT.search(reply.text):
        # The recording has the failure without its exit code.
        output = ProcessOutput(1, *_split_streams(reply.text), False)
    if output is None:
        # This text is the program's output, which may itself be JSON that reports an error.
        if reply.has_error_flag or REFUSAL.match(reply.text):
            return None
        is_code_known = tool.omits_zero_exit_code and reply.value is not None
        output = ProcessOutput(
            0 if is_code_known else None, *_split_streams(reply.text), not is_code_known
        )
    if output.exit_code and _NOT_STARTED.match(output.stdout.strip() or output.stderr):
        return None
    return replace(
        output,
        is_truncated=output.is_truncated
        or reply.is_truncated
        or _has_truncation_notice(reply.text),
    )


def _parse_script_output(tool: ToolSpec, reply: ToolOutput) -> ProcessOutput | None:
    if output := _match_output_patterns(tool, reply) or _parse_output_fields(reply):
        return output
    # A tool with result patterns returns the script's own text, which may be JSON with an error.
    is_refused = (
        reply.has_error_flag or REFUSAL.match(reply.text) or LOAD_REFUSAL.match(reply.text)
        if tool.result_patterns
        else reply.is_refusal
    )
    return None if is_refused else ProcessOutput(None, reply.text, "", True)


def has_succeeded(call: ToolCall, reply: ToolOutput | None = None) -> bool | None:
    """Return whether ``call`` succeeded, or None if unknown. ``reply`` is its parsed output."""
    reply = reply or parse_tool_output(call.output, failed=call.failed)
    output = _parse_output_fields(reply)
    if reply.is_refusal or (output and output.exit_code):
        return False
    return True if call.output is not None or call.success else None


def has_nonzero_exit_code(call: ToolCall) -> bool:
    """Return whether the result of ``call`` reports that a shell command exited with an error."""
    tools = [tool for tool in find_tool_specs(call.name) if tool.action in ("shell", "code")]
    if not tools or not _NONZERO_EXIT_HINT.search(call.output or ""):
        return False
    tool, reply = tools[-1], parse_tool_output(call.output)
    request = parse_tool_input(call.name, call.input) if tools[0].action == "code" else None
    if request and request.tool.action == "code":
        results = (result for _, result in extract_shell_calls(request, reply))
        outputs = list(map(_parse_output_fields, results))
    else:
        outputs = [_match_output_patterns(tool, reply)]
        # The result of such a shell is the command's own output, which may be JSON.
        if not tool.omits_zero_exit_code:
            outputs.append(_parse_output_fields(reply))
    return any(output and output.exit_code for output in outputs)


def is_denied(reply: ToolOutput) -> bool:
    """Whether the harness, a policy or the user stopped the call, as opposed to a failure."""
    if not isinstance(reply.value, dict):
        text = reply.text.lstrip()
    elif "error" in reply.value:
        text = to_text(reply.value["error"])
    else:
        return False
    text = text.removeprefix("Error: ")
    return bool(_DENIAL.match(text) or (REFUSAL.match(text) and not text.startswith("Error")))


def is_output_incomplete(reply: ToolOutput) -> bool:
    """Whether ``reply`` is missing, or was truncated by the harness or the instrumentation."""
    is_partial_list = isinstance(reply.value, str) and reply.text.startswith(('[{"', '["'))
    return reply.is_truncated or is_partial_list or _has_truncation_notice(reply.text)


def _has_truncation_notice(text: str) -> bool:
    # On a long output, searching for substrings is many times as fast as the pattern.
    for word in _TRUNCATION_WORDS:
        if word in text:
            return bool(_TRUNCATED_OUTPUT.search(text))
    return False


def has_ended(request: ToolInput, reply: ToolOutput) -> bool:
    """Return whether the command finished. A background command reports success at its start."""
    in_background = any(request.arguments.get(key) in (True, "true") for key in _BACKGROUND_KEYS)
    return not in_background and not _UNFINISHED.search(reply.text)


def _parse_output_fields(reply: ToolOutput) -> ProcessOutput | None:
    if not isinstance(reply.value, dict):
        return None
    fields: dict[str, Any] = reply.value
    if isinstance(fields.get("metadata"), dict):
        fields = fields["metadata"] | fields
    numbers = [to_number(fields[key]) for key in _EXIT_CODE_KEYS if key in fields]
    code = next((number for number in numbers if number is not None), None) if numbers else None
    if code is None:
        if "stdout" not in fields or fields.get("error"):
            return None
        code = _STATUS_CODES.get(str(fields.get("status")))
        if fields.get("interrupted") is False and not reply.has_error_flag:
            code = 0
    stdout = to_optional_text(fields.get("stdout", fields.get("output"))) or ""
    stderr = to_optional_text(fields.get("stderr", fields.get("error"))) or ""
    return ProcessOutput(
        None if code is None else int(code), stdout, stderr, reply.is_truncated or code is None
    )


def _match_output_patterns(tool: ToolSpec, reply: ToolOutput) -> ProcessOutput | None:
    for pattern in tool.result_patterns:
        if match := re.fullmatch(pattern, reply.text, re.DOTALL):
            code = match.groupdict().get("code")
            # A pattern without a `code` group implies success, so it cannot match a failed call.
            if code is not None or not reply.has_error_flag:
                return ProcessOutput(int(code or 0), *_split_streams(match["output"]), False)
    return None


def _split_streams(text: str) -> tuple[str, str]:
    """Split ``text`` into stdout and stderr. Without stderr markers, all of it is stdout."""
    if text in _NO_OUTPUT:
        return "", ""
    stdout, *marked = f"\n{text}".split(f"\n{_STDERR_MARK}")
    return stdout[1:], "".join(f"{line}\n" for line in marked)


def split_script_outputs(
    output: ProcessOutput, script_count: int, *, script_is_last: bool
) -> list[ProcessOutput]:
    """Divide a command line's output among the scripts that it ran.

    A shell reports only the last command's exit code. An earlier script is assumed to have
    succeeded if its part of the output is known and shows no failure.
    """
    parts = _split_stdout(output.stdout, script_count)
    if parts is None:
        is_clean = output.exit_code == 0 and not _FAILURE.search(
            f"{output.stdout}\n{output.stderr}"
        )
        last = ProcessOutput(0 if is_clean else None, output.stdout, output.stderr, True)
        return [replace(last, stdout="", stderr="")] * (script_count - 1) + [last]
    outputs = []
    for number, part in enumerate(parts, 1):
        stderr = output.stderr if number == script_count else ""
        if number == script_count and script_is_last:
            code = output.exit_code
        elif output.exit_code is None or _FAILURE.search(f"{part}\n{stderr}"):
            code = None
        else:
            code = 0 if number < script_count or output.exit_code == 0 else None
        outputs.append(ProcessOutput(code, part, stderr, output.is_truncated or code is None))
    return outputs


def has_protocol_script_output(output: ProcessOutput, script_count: int) -> bool:
    """Whether ``script_count`` scripts of ACCORD or CONCORD began to print in ``output``."""
    text = f"\n{output.stdout}"
    return any(len(opening.findall(text)) == script_count for opening in _OPENING_LINES)


def _split_stdout(stdout: str, script_count: int) -> list[str] | None:
    if script_count == 1:
        return [stdout]
    for opening in _OPENING_LINES:
        before, *parts = opening.split(f"\n{stdout}")
        if len(parts) == script_count:
            parts[0] = f"{before}\n{parts[0]}"[1:]
            return [*(f"{part}\n" for part in parts[:-1]), parts[-1]]
    return None


def iter_shell_calls(session: Session, call: ToolCall) -> Iterator[tuple[ToolInput, ToolOutput]]:
    """Yield each shell call in ``call``: itself, or those of the program that it ran."""
    request = session.derive(read_tool_inputs).get(call)
    if request and request.tool.action in ("shell", "code"):
        reply = parse_tool_output(call.output, failed=call.failed)
        is_code = request.tool.action == "code"
        yield from extract_shell_calls(request, reply) if is_code else [(request, reply)]
