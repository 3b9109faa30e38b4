"""Reads the events of tool calls: the call itself, and its commands, files and skills."""

import json
import math
import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from functools import lru_cache, partial
from itertools import count
from typing import Any

from cognition_protocols.activity.session_events.model import (
    EVENT_FIELDS,
    UNKNOWN,
    EventKind,
    SessionEvent,
    build_event,
    build_gap,
    has_dates,
    has_lost_calls,
)
from cognition_protocols.detection.ambiguous_calls import (
    find_candidates_by_agent,
    has_only_model_calls,
    iter_keyed_strings,
)
from cognition_protocols.detection.conversation import read_conversation
from cognition_protocols.detection.delegations import get_delegations
from cognition_protocols.detection.dialects import REFUSAL, find_tool_specs
from cognition_protocols.detection.shell.commands import (
    ShellCommand,
    ShellInterpreter,
    resolve_path,
)
from cognition_protocols.detection.shell.programs import (
    find_patched_paths,
    find_read_paths,
    find_written_paths,
    is_non_executing,
    list_unwrapped_argvs,
)
from cognition_protocols.detection.skill_calls import get_skill_script_calls, read_skill_calls
from cognition_protocols.detection.skills import get_skill_uses
from cognition_protocols.detection.tool_payloads import (
    OMISSION_MARKER,
    ToolInput,
    ToolOutput,
    extract_shell_calls,
    has_ended,
    has_succeeded,
    is_denied,
    is_output_incomplete,
    parse_process_output,
    parse_tool_output,
    read_tool_inputs,
)
from cognition_protocols.detection.usage import SkillUse
from cognition_protocols.session import Session, ToolCall
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_object,
    to_text,
)
from cognition_protocols.session.wrappers import read_arguments

_LOOP = re.compile(r"[;\n]\s*+do\s")
_NAMESPACE_SEPARATOR = re.compile(r"__|[./:]")
_PATH_KEYS = ("path", "file_path", "filePath", "notebook_path")
#: Tools whose ``command`` argument says whether they read or write ``path``.
_EDITORS = frozenset({"editor", "file_editor", "str_replace_editor", "str_replace_based_edit_tool"})
_EDITOR_READ_COMMANDS = ("view", "find_line")
_SHELL_TOOL_NAME = re.compile("shell|bash|terminal|command", re.IGNORECASE)
_USER_ANSWER = re.compile(r"\s*+User (?:rejected|declined|denied|cancelled)")
_AMBIGUOUS_WRAPPER_KEYS = frozenset({"content", "status", "result", "output"})
_JSON_SCALAR = re.compile(r"\s*+(?:true|false|null|-?(?:0|[1-9]\d{0,17})(?:\.\d+)?)\s*+", re.ASCII)
# Many formats record no status, and tools word their errors freely.
_POSSIBLE_ERROR = re.compile(
    r"\s*+(?:[\w.]*(?:error|exception)\b|an error\b|fail(?:ed|ure)\b|fatal\b|traceback\b"
    r"|invalid\b|unable to\b|cannot\b|could not\b)",
    re.IGNORECASE,
)
_FILE_TOOL_HINT = re.compile("file|editor", re.IGNORECASE)
_FILE_TOOL_NAMES: Mapping[EventKind, re.Pattern[str]] = {
    "reads": re.compile("read|view|editor", re.IGNORECASE),
    "writes": re.compile("write|edit|create|replace", re.IGNORECASE),
}


def _has_untraced_tools(session: Session) -> bool:
    """Whether ``session`` has no tool calls, although a model requested one, or may have."""
    if has_only_model_calls(session) and not all(call.output for call in session.llm_calls):
        return True
    return not session.tool_calls and bool(session.derive(read_conversation).requests)


def read_call_events(session: Session) -> dict[EventKind, list[SessionEvent]]:
    return _CallReader(session).read_events()


class _CallReader:
    """Converts the tool calls and skill uses of a session to events."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._events: dict[EventKind, list[SessionEvent]] = defaultdict(list)
        self._sequence = count(1)
        self._shell = ShellInterpreter()
        self._working_directories: dict[str, str] = {}
        self._requests = session.derive(read_tool_inputs)
        self._direct_calls = {(c.agent, r.subject) for c, r in self._requests.items()}
        self._patch_starts = [
            c.start for c, r in self._requests.items() if r.tool.action == "patch"
        ]
        self._delegations = {(d.span_id, d.start): d for d in get_delegations(session)}
        self._scripts = {(s.span_id, s.start): s for s in get_skill_script_calls(session)}
        #: The command events of the current pipeline, which are added at its end.
        self._pipeline: list[Callable[[], None]] = []
        self._activated: set[tuple[str, str]] = set()
        self._call = ToolCall()
        self._interval = 0.0, 0.0
        self._call_uncertainty = ""

    def read_events(self) -> dict[EventKind, list[SessionEvent]]:
        session = self._session
        uses: dict[tuple[str, float], list[tuple[SkillUse, str]]] = defaultdict(list)
        for use in get_skill_uses(session):
            if use.kind == "activated":
                uses[use.span_id, use.time].append((use, ""))
        for use, _ in session.derive(read_skill_calls).ambiguous:
            uses[use.span_id, use.time].append((use, "a call may or may not have used a skill"))
        call_keys = {(call.span_id, call.start) for call in session.tool_calls}
        # Skills that the harness put into a prompt get the time of that model call.
        injected = [
            ToolCall(agent=group[0][0].agent, span_id=span_id, start=time)
            for (span_id, time), group in uses.items()
            if (span_id, time) not in call_keys
        ]
        injected_calls = set(injected)
        for call in sorted([*injected, *session.tool_calls], key=lambda call: call.start):
            self._call, self._call_uncertainty = call, ""
            is_undated = not call.start and session.derive(has_dates)
            self._interval = (-math.inf, math.inf) if is_undated else (call.start, call.end)
            if call not in injected_calls:
                self._add_tool_call(call)
                self._end_pipeline()  # A truncated line may end with a pipe.
            for use, uncertainty in uses.pop((call.span_id, call.start), ()):
                self._add_skill_use(use, uncertainty)
        if session.derive(find_candidates_by_agent):
            gap = build_gap("skills", "skills are listed in an unknown layout")
            self._events["skills"].append(gap)
        if has_lost_calls(session) or _has_untraced_tools(session):
            for kind in EVENT_FIELDS:
                self._events[kind].append(build_gap(kind, "calls are missing from the recording"))
        return self._events

    def _add(
        self,
        kind: EventKind,
        values: Mapping[str, Any],
        uncertainty: str = "",
        *,
        names: tuple[str, ...] = (),
        may_repeat: bool = False,
        argvs: Sequence[Sequence[str]] = (),
        nested_text: str = "",
    ) -> None:
        call, sequence = self._call, next(self._sequence)
        uncertainty = uncertainty or self._call_uncertainty
        event = build_event(
            kind,
            call.agent,
            call.span_id,
            self._interval,
            sequence,
            values,
            names,
            uncertainty,
            may_repeat,
            call,
        )
        event.argvs, event.nested_text = argvs, nested_text
        self._events[kind].append(event)

    def _add_gaps(self, *kinds: EventKind) -> None:
        for kind in kinds:
            self._add(kind, {}, "a call's arguments are truncated or missing", may_repeat=True)

    def _add_tool_call(self, call: ToolCall) -> None:
        request, reply = (
            self._requests.get(call),
            parse_tool_output(call.output, failed=call.failed),
        )
        # A team's own tool, such as one that asks for approval, can give the same answer.
        is_user_answer = request is None and not reply.has_error_flag and _is_user_answer(reply)
        if is_denied(reply):
            if not is_user_answer:
                return
            if not call.success:
                self._call_uncertainty = "a result does not show whether the call was denied"
        action = request.tool.action if request else None
        delegation = self._delegations.get((call.span_id, call.start))
        short_name = _strip_namespace(call.name)
        if (delegation or short_name == "spawn_agent") and math.isfinite(self._interval[0]):
            # The call lasts until the callee has finished, but precedes all of the callee's work.
            self._interval = call.start, call.start
        values = _read_tool_fields(call, request, reply)
        if is_user_answer:
            values["succeeded"] = call.success or None
        self._add("tools", values, names=(call.name, short_name) if call.name else ())
        status = {"succeeded": values["succeeded"]}
        if delegation:
            text = UNKNOWN if values["arguments"] is UNKNOWN else delegation.request
            target = delegation.callee
            self._add("delegations", status | {"target": target, "text": text}, names=(target,))
        elif short_name == "spawn_agent":
            self._add_spawn(to_object(values["arguments"]), to_object(reply.value), status)
        elif action == "delegate":
            self._add("delegations", status)
        arguments = to_object(values["arguments"]) if short_name in _EDITORS else {}
        if request is None and "path" in arguments:
            is_read = arguments.get("command") in _EDITOR_READ_COMMANDS
            self._add_file("reads" if is_read else "writes", to_text(arguments["path"]), status)
        elif request is None:
            self._add_unknown_tool(call, values["arguments"])
        elif action == "shell":
            self._add_command_line(request, reply)
        elif action == "code":
            self._add_program(request, reply)
        elif action == "script":
            self._add_script(request)
        elif action == "patch":
            for path in _list_patched_paths(request):
                self._add_file("writes", path, status)
            if request.is_truncated:
                self._add_gaps("writes")
        elif action in ("read", "write"):
            # A path that is the last recorded argument may itself be truncated.
            last_value = next(reversed(request.arguments.values()), None)
            path = request.subject or to_text(request.get_argument(_PATH_KEYS))
            if request.is_truncated and last_value == path:
                path = ""
            # Without a path, it is another tool of the same name, such as an API's `delete`.
            if path or request.is_truncated:
                self._add_file("reads" if action == "read" else "writes", path, status)
        if request and request.is_truncated and action in ("load", "read", "script", "shell"):
            self._add_gaps("skills")

    def _add_spawn(self, arguments: JsonObject, result: JsonObject, status: JsonObject) -> None:
        """Add Codex's delegation, whose result has the name of the new agent."""
        keys = "task_name", "agent_id", "agent_type"
        names = [
            name
            for source in (result, arguments)
            for key in keys
            if isinstance(name := source.get(key), str)
        ]
        values = {"target": names[0] if names else UNKNOWN}
        values["text"] = arguments.get("message", UNKNOWN)
        self._add("delegations", status | values, names=tuple(names))

    def _add_unknown_tool(self, call: ToolCall, arguments: Any) -> None:
        """Add uncertain events for a tool that seems to be a shell, a file tool or a loader."""
        self._call_uncertainty = "a tool is not known; declare it in a harness file"
        if not call.name:
            self._add_gaps("commands", "reads", "writes", "skills", "delegations")
        elif arguments is UNKNOWN and _SHELL_TOOL_NAME.search(call.name):
            self._add_gaps("commands", "reads", "writes")
        elif call.name == "read_many_files":
            # Its arguments are globs, so the paths are unknown.
            self._add("reads", {}, "a tool read files by a glob", may_repeat=True)
        elif arguments is UNKNOWN and _FILE_TOOL_HINT.search(call.name):
            self._add_gaps(*(k for k, name in _FILE_TOOL_NAMES.items() if name.search(call.name)))
        fields = to_object(arguments)
        for key in ("command", "cmd"):
            if isinstance(line := fields.get(key), str):
                for command in ShellInterpreter().interpret_line(line):
                    self._add_command(command, {})
        if (value := get_first_value(fields, *_PATH_KEYS)) is not None and (path := to_text(value)):
            for kind, pattern in _FILE_TOOL_NAMES.items():
                if pattern.search(call.name):
                    self._add_file(kind, path, {})
        if "skill" in call.name.lower():
            for _, text in iter_keyed_strings(arguments):
                self._add("skills", {"name": text}, names=(text,))

    def _add_skill_use(self, use: SkillUse, uncertainty: str) -> None:
        tools = find_tool_specs(self._call.name, self._session.declarations)
        is_load = any(tool.action in ("load", "read") for tool in tools)
        # A script run, or the text that follows a load, does not activate the skill again.
        if is_load or (use.agent, use.skill) not in self._activated:
            values = {"name": use.skill, "succeeded": True}
            self._add("skills", values, uncertainty, names=(use.skill, use.qualified_name))
        if not uncertainty:
            self._activated.add((use.agent, use.skill))

    def _add_file(
        self,
        kind: EventKind,
        path: str,
        values: Mapping[str, Any],
        uncertainty: str = "",
        *,
        may_repeat: bool = False,
    ) -> None:
        if path.startswith("/dev/"):
            return
        names: tuple[str, ...] = ()
        if path and "$" not in path:
            path = resolve_path("", path)
            values, names = {**values, "path": path}, (path,)
        self._add(kind, values, uncertainty, names=names, may_repeat=may_repeat)

    def _add_script(self, request: ToolInput) -> None:
        script = self._scripts.get((self._call.span_id, self._call.start))
        if request.is_truncated:
            self._add_gaps("commands")
        elif script:
            argv = [script.script, *script.args]
            values = {
                "argv": argv,
                "succeeded": None if script.exit_code is None else script.exit_code == 0,
                "output": UNKNOWN if script.truncated else script.stdout + script.stderr,
            }
            self._add("commands", values, names=(script.script,), argvs=[argv])

    def _add_program(self, program: ToolInput, reply: ToolOutput) -> None:
        for request, result in extract_shell_calls(program, reply):
            # A recording may contain both a program and the tool calls that it made.
            if (self._call.agent, request.subject) not in self._direct_calls:
                self._add_command_line(request, result)
        if "apply_patch(" in program.subject and not self._has_direct_patch(self._call):
            for path in find_patched_paths(program.subject.replace("\\n", "\n")):
                self._add_file("writes", path, {})
        if program.is_truncated:
            self._add_gaps("commands", "reads", "writes", "skills")

    def _has_direct_patch(self, program: ToolCall) -> bool:
        """Whether a patch that was applied during ``program`` is recorded as a call of its own."""
        index = bisect_left(self._patch_starts, program.start)
        return any(start < program.end for start in self._patch_starts[index : index + 1])

    def _add_command_line(self, request: ToolInput, reply: ToolOutput) -> None:
        agent, line = self._call.agent, OMISSION_MARKER.split(request.command_line)[0]
        directory = request.detail or self._working_directories.get(agent, "")
        commands = self._shell.interpret_line(line, directory)
        if request.tool.keeps_directory:
            self._working_directories[agent] = self._shell.working_directory
        output = parse_process_output(request.tool, reply)
        exit_code = output.exit_code if output else 1
        if request.is_truncated or not has_ended(request, reply):
            exit_code = None
        is_start_unknown = output is None and (not reply.text or REFUSAL.match(reply.text))
        has_output = output is not None and not is_output_incomplete(reply)
        for command in commands:
            uncertainty = ""
            if is_start_unknown:
                uncertainty = "a command failed or was denied, and the result does not show which"
            elif not command.reachability.has_run(exit_code):
                uncertainty = "a command runs only under a condition"
            elif request.is_truncated and command is commands[-1]:
                uncertainty = "a call's arguments are truncated or missing"
            values: dict[str, Any] = {}
            if exit_code is not None and (
                command.shows_failure if exit_code else command.shows_success
            ):
                values["succeeded"] = exit_code == 0
            if output and has_output and command.is_output_visible:
                values["output"] = output.stdout + output.stderr
            may_repeat = command.partial and bool(_LOOP.search(line))
            self._add_command(command, values, uncertainty, may_repeat=may_repeat)
        if request.is_truncated or not line:
            self._add_gaps("commands", "reads", "writes")

    def _add_command(
        self,
        command: ShellCommand,
        values: Mapping[str, Any],
        uncertainty: str = "",
        *,
        may_repeat: bool = False,
    ) -> None:
        # Files are opened as a pipeline starts, so in `pytest | tee log`, pytest follows the write.
        status = {"succeeded": values.get("succeeded")}
        argvs = list_unwrapped_argvs(command.argv)
        argv = argvs[-1]
        command = replace(command, program=argv[0], argv=argv)
        for path in find_read_paths(command):
            self._add_file("reads", path, status, uncertainty, may_repeat=may_repeat)
        for path in find_written_paths(command):
            self._add_file("writes", path, status, uncertainty, may_repeat=may_repeat)
        is_installer = "install" in argv[1:3] or "add" in argv[1:3]
        is_passive = is_installer or is_non_executing(command)
        add_event = partial(
            self._add,
            "commands",
            {**values, "argv": UNKNOWN if any("$" in word for word in argv) else argv},
            uncertainty,
            names=() if "$" in posixpath.basename(argv[0]) else (argv[0],),
            may_repeat=may_repeat,
            argvs=argvs,
            nested_text="" if is_passive else " ".join([*argv, command.stdin]),
        )
        self._pipeline.append(add_event)
        if not command.is_piped:
            self._end_pipeline()

    def _end_pipeline(self) -> None:
        for add_event in self._pipeline:
            add_event()
        self._pipeline.clear()


@lru_cache(maxsize=1024)
def _strip_namespace(tool: str) -> str:
    return _NAMESPACE_SEPARATOR.split(tool)[-1]


def _is_user_answer(reply: ToolOutput) -> bool:
    return bool(_USER_ANSWER.match(reply.text)) and "tool" not in reply.text


def _decode_result(call: ToolCall, reply: ToolOutput) -> Any:
    """Return the value of ``reply``, with the keys that may or may not be only its wrapper."""
    recorded = None if reply.text == call.output else call.result
    if isinstance(recorded, dict) and recorded.keys() <= _AMBIGUOUS_WRAPPER_KEYS:
        return recorded | to_object(reply.value)
    if isinstance(reply.value, str) and _JSON_SCALAR.fullmatch(reply.value):
        return json.loads(reply.value)
    return reply.value


def _list_patched_paths(request: ToolInput) -> list[str]:
    """List the files of a patch in Codex's text format, or in OpenAI's JSON operations."""
    if paths := find_patched_paths(request.subject):
        return paths
    operations = decode_payload(request.subject) or request.arguments
    return [text for key, text in iter_keyed_strings(operations) if key in ("path", "move_to")]


def _read_tool_fields(
    call: ToolCall, request: ToolInput | None, reply: ToolOutput
) -> dict[str, Any]:
    arguments, is_truncated = read_arguments(call.arguments)
    if is_truncated or OMISSION_MARKER.search(call.input or ""):
        arguments = UNKNOWN
    elif not isinstance(arguments, dict):
        arguments = request.arguments if request else call.arguments
    elif (
        request is None and arguments is not call.arguments and len(to_object(call.arguments)) == 1
    ):
        # A sole key such as `input` may be a wrapper, or the tool's own argument.
        arguments = call.arguments | arguments
    succeeded = has_succeeded(call, reply)
    if request and request.tool.action == "shell":
        if output := parse_process_output(request.tool, reply):
            is_code_known = output.exit_code is not None and has_ended(request, reply)
            succeeded = output.exit_code == 0 if is_code_known else None
    elif succeeded and not call.success:
        succeeded = None if reply.is_truncated or _POSSIBLE_ERROR.match(reply.text) else True
    values = {"name": call.name or UNKNOWN, "arguments": arguments, "succeeded": succeeded}
    if not is_output_incomplete(reply):
        values["result"], values["output"] = _decode_result(call, reply), reply.text
    return values
