"""Finds the programs that may have run a protocol's script in a subprocess, which is not traced."""

import posixpath
import re
from typing import NamedTuple

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.dialects import SCRIPT_SKILLS
from cognition_protocols.detection.shell.commands import ShellCommand, ShellInterpreter
from cognition_protocols.detection.shell.programs import find_script_invocation, is_non_executing
from cognition_protocols.detection.skill_calls import get_skill_script_calls
from cognition_protocols.detection.tool_payloads import (
    iter_shell_calls,
    parse_process_output,
)
from cognition_protocols.detection.usage import ScriptCall
from cognition_protocols.session import Session

# These send messages, filter text or wait. They treat a script or state file name as data.
_PASSIVE_PROGRAMS = frozenset(
    {"agentbridge", "sleep", "jq", "awk", "tr", "cut", "sort", "pwd", "date", "true", "set", "for"}
)
_INLINE_PYTHON = defer_regex(r"python[\d.]*(?: -c | -m json\.tool\b| -(?: |\Z)|\Z)")
_STARTS_CODE = defer_regex(
    r"subprocess|system\(|popen|runpy|importlib|exec\w{0,3}\(|sys\.path|(?:import|from) \w*cord"
)
_SOURCE_FILE = defer_regex(r"(?<![\w.-])[\w.-]{1,100}\.(?:py|sh|js|ts|rb)\b")


class WrapperCall(NamedTuple):
    #: The whole command line, with its output and no arguments.
    call: ScriptCall
    #: Its arguments, input or source code refer to the protocol's script or state file.
    has_reference: bool


def find_wrapper_calls(
    session: Session, agent: str, since: float, reference: re.Pattern[str]
) -> list[WrapperCall]:
    """Return the shell calls of ``agent``, from time ``since``, that run an opaque program.

    ``reference`` matches the names of the protocol's script and state file.
    """
    traced_calls = {(call.span_id, call.start) for call in get_skill_script_calls(session)}
    wrapper_files = {
        name
        for call in session.tool_calls
        if (call.span_id, call.start) not in traced_calls and reference.search(call.input or "")
        for name in _SOURCE_FILE.findall(call.input or "")
    }
    wrappers = []
    for call in session.tool_calls:
        if call.agent != agent or call.start < since:
            continue
        for request, reply in iter_shell_calls(session, call):
            commands = list(
                filter(_is_opaque, ShellInterpreter().interpret_line(request.command_line))
            )
            if not commands or not (output := parse_process_output(request.tool, reply)):
                continue
            words = [word for command in commands for word in (*command.argv, command.stdin)]
            has_reference = any(
                reference.search(word) or posixpath.basename(word) in wrapper_files
                for word in words
            )
            # The output of a line that also ran the script itself is read with that script call.
            is_traced = (call.span_id, call.start) in traced_calls
            script_call = ScriptCall(
                skill="",
                script="",
                args=(),
                stdin="",
                exit_code=output.exit_code,
                stdout="" if is_traced else output.stdout,
                stderr="",
                agent=agent,
                span_id=call.span_id,
                start=call.start,
                end=call.end,
                truncated=True,
                partial=True,
            )
            wrappers.append(WrapperCall(script_call, has_reference))
    return wrappers


def _is_opaque(command: ShellCommand) -> bool:
    if launch := find_script_invocation(command):
        program = posixpath.basename(launch.path)
        return program not in SCRIPT_SKILLS and program not in _PASSIVE_PROGRAMS
    line = " ".join((command.program, *command.argv[1:]))
    if _INLINE_PYTHON.match(line):
        # Its source is visible, and agents often use it only to inspect the state file.
        return bool(_STARTS_CODE.search(f"{line}\n{command.stdin}"))
    return not is_non_executing(command) and command.program not in _PASSIVE_PROGRAMS
