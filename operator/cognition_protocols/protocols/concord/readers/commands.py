"""Parses the calls of CONCORD's scripts into commands with flags and output."""

import re
from collections import deque
from copy import replace
from functools import cached_property
from itertools import pairwise
from xml.etree.ElementTree import Element

from msgspec import Struct

from cognition_protocols.activity import ScriptCall, get_skill_script_calls
from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.evaluation import Skip
from cognition_protocols.protocols.concord.messages import (
    apply_candidate_schema,
    get_element_text,
    iter_elements,
    parse_count,
    parse_fraction,
    parse_rule_params,
    unwrap_json,
)
from cognition_protocols.protocols.concord.run import ConcordRun, Rules, build_roster
from cognition_protocols.protocols.text import iter_strings
from cognition_protocols.session import Session
from cognition_protocols.session.payloads import decode_payload
from cognition_protocols.session.wrappers import read_arguments

PREFIXES = ("l9-concord-", "concord-")
G0_SCRIPT = "concord.py"
#: The notice with which G2's script rejects a reply. The exit code is still 0.
NOT_RECORDED = defer_regex(r"^NOT RECORDED:(.*)$", re.MULTILINE)

_SCRIPTS = (G0_SCRIPT, "concordv2.py", "concord_initiator.py", "concord_receiver.py")

_FLAG = defer_regex(r"--(?P<long>[A-Za-z][\w-]*+)(?:=|\Z)|-(?P<short>[Bh])=?")
_SWITCHES = frozenset({"help", "quiet", "overwrite", "no-relay", "resend", "force"})
_VALUE_FLAGS = frozenset(
    {"agents", "participants", "satisfaction-threshold", "eps", "B", "budget", "schema", "option"}
    | {"context", "x-reject", "x-ideal", "state", "state-dir", "format", "from", "me", "relay"}
    | {"timeout", "retries", "poll", "max-nudges"}
)
_COMMAND_NAMES = frozenset(
    {"init", "record-reply", "mark-missing", "status", "handle", "watchdog", "start", "receive"}
    | {"tick", "wait", "report", "forward", "answer", "task"}
)
_ALIASES = {
    "h": "help",
    "B": "budget",
    "participants": "agents",
    "satisfaction-threshold": "threshold",
}
# For shell tools, which may not report an exit code. argparse errors start with "usage: ".
_FAILURE = defer_regex(r"^(?:error:|REJECTED:|STATUS: ERROR|usage: |Traceback \()", re.MULTILINE)
# The line with the initiator's next action. It is printed last, so the output is complete.
_NEXT_ACTION = defer_regex(r"^(?:NEXT|Awaiting replies):", re.MULTILINE)
_JSON = defer_regex(r"^\{", re.MULTILINE)
_PRINTED_THRESHOLD = defer_regex(r"(?:<satisfaction_threshold>|\(threshold )([0-9.]{1,20})[<)]")


class ScriptCommand(Struct, dict=True):
    call: ScriptCall
    name: str
    operands: list[str]
    #: All values of each flag.
    flags: dict[str, list[str]]
    #: The arguments are truncated, so an absent flag may not have had its default value.
    has_truncated_arguments: bool

    def get_flag(self, name: str) -> str | None:
        return self.flags[name][-1] if name in self.flags else None

    @property
    def is_from_initiator(self) -> bool:
        script = self.call.script
        return "receiver" not in (script if script in _SCRIPTS else self.call.skill)

    @property
    def is_accepted(self) -> bool:
        if "help" in self.flags:
            return False
        if self.call.guessed_exit_code is not None:
            # A pipeline or a list of commands reports the code of its last one.
            return self.call.guessed_exit_code == 0 and not _FAILURE.match(self.output)
        return not _FAILURE.search(self.output)

    @cached_property
    def is_truncated(self) -> bool:
        """Whether the recording may lack any part of this call other than its exit code."""
        call = self.call
        if call.guessed_exit_code is None and not call.partial and _NEXT_ACTION.search(self.output):
            return False
        return call.truncated

    @cached_property
    def stdin(self) -> str:
        """The replies that the script received, decoded if the harness recorded them as JSON."""
        stdin = self.call.stdin
        # If the script rejected the input, the JSON encoding may be the cause, so keep it.
        return stdin if NOT_RECORDED.search(self.output) else unwrap_json(stdin, "</")

    @cached_property
    def output(self) -> str:
        """stdout and stderr combined, with ``--format json`` output converted to plain lines."""
        stdout = self.call.stdout
        if match := _JSON.search(stdout):
            value = decode_payload(stdout[match.start() :], partial=True)
            if isinstance(value, dict) and (self.get_flag("format") == "json" or not match.start()):
                lines = [stdout[: match.start()], *iter_strings(value)]
                if phase := value.get("phase"):
                    lines.insert(0, f"Phase: {phase} {value.get('outcome') or ''}")
                if state := value.get("state_file"):
                    lines.append(f"State: {state}")
                stdout = "\n".join(lines)
        return "\n".join(filter(None, (stdout, self.call.stderr))).lstrip()


def list_script_commands(session: Session) -> list[ScriptCommand]:
    """Return the calls of CONCORD's scripts, including rejected ones."""
    calls = [call for call in get_skill_script_calls(session) if _is_concord_call(call)]
    if not session.start:
        # Without start times, an end time is only a duration and must not order the commands.
        calls = [replace(call, end=call.start) for call in calls]
    truncated_spans = {call.span_id for call in calls if call.truncated}
    truncated_argument_spans = {
        tool.span_id
        for tool in session.tool_calls
        if tool.span_id in truncated_spans and read_arguments(tool.arguments)[1]
    }
    for index, (call, following) in enumerate(pairwise(calls)):
        if call.truncated and _get_output_key(call) == _get_output_key(following):
            # Both ran on one command line and share its output. That output shows the state after
            # the last command, and a rejection in it does not apply to all of them.
            calls[index] = replace(call, stdout="", stderr="")
    return [
        _parse_command(call, call.truncated and call.span_id in truncated_argument_spans)
        for call in calls
    ]


def open_run(
    source: str, opening: ScriptCommand, later: list[ScriptCommand], budget: int = 8
) -> ConcordRun:
    """Create the run that ``opening`` started. ``budget`` is the generation's default."""
    agents = [
        name.strip() for name in (opening.get_flag("agents") or "").split(",") if name.strip()
    ]
    # The flag may be truncated, or be a shell variable whose value is not recorded.
    if (printed := _find_first_printed("participants", opening, later)) is not None:
        agents = [get_element_text(agent) for agent in printed.iterfind("agent")] or agents
    if opening.is_truncated and len(agents) < 2:
        raise Skip(
            f"cut-off or unrecorded arguments of `{opening.name}` hide who took part",
            code="NotRecorded",
            summary="CONCORD was used, but its run cannot be read: the recording does not show "
            "who took part",
        )
    if len(agents) < 2 or len(set(agents)) < len(agents):
        raise Skip(
            f"`{opening.name}` did not name two or more different agents, so no run began",
            code="RunNotStarted",
            summary="CONCORD never started: it was not given two or more different agents",
        )
    run = ConcordRun(source, parse_rules(opening, later, budget), build_roster(agents))
    run.start_stage(opening.call.start)
    return run


def parse_rules(opening: ScriptCommand, later: list[ScriptCommand], budget: int | None) -> Rules:
    """Return the run's rules. Printed values override flags, which override the defaults."""
    rules = Rules(budget=budget)
    if opening.has_truncated_arguments:
        matches = (_PRINTED_THRESHOLD.search(command.output) for command in (opening, *later))
        rules = Rules(
            next((parse_fraction(match[1]) for match in matches if match), None), budget=None
        )
    values = parse_rule_params(_find_first_printed("params", opening, later))
    for name, parse_value in (
        ("threshold", parse_fraction),
        ("eps", parse_fraction),
        ("budget", parse_count),
    ):
        if name not in values and (text := opening.get_flag(name)) is not None:
            if (value := parse_value(text)) is None:
                raise Skip(
                    f"`{opening.name}` was given no valid {name}, so its run cannot be read",
                    code="RunUnreadable",
                    summary="CONCORD was used, but its run cannot be read: "
                    f"it was given no valid {name}",
                )
            values[name] = value
    rules = replace(rules, **values)
    return apply_candidate_schema(rules, opening.get_flag("schema") or "")


def _find_first_printed(
    name: str, opening: ScriptCommand, later: list[ScriptCommand]
) -> Element | None:
    """Return the first printed ``name`` element. Later ones may be part of a forwarded reply."""
    outputs = (command.output for command in (opening, *later) if f"<{name}>" in command.output)
    return next((element for output in outputs for element in iter_elements(output, name)), None)


def _get_output_key(call: ScriptCall) -> tuple[str, float, str]:
    return call.span_id, call.start, call.stdout


def _is_concord_call(call: ScriptCall) -> bool:
    if call.script in _SCRIPTS:
        return True
    # The truncation may be before or inside the script's name.
    return call.truncated and not call.args and call.skill.startswith(PREFIXES)


def _parse_command(call: ScriptCall, has_truncated_arguments: bool) -> ScriptCommand:
    words: list[str] = []
    flags: dict[str, list[str]] = {}
    arguments, name = deque(call.args), ""
    while arguments:
        argument, name = arguments.popleft(), ""
        if not (match := _FLAG.match(argument)):
            words.append(argument)
            continue
        full_name = _expand_flag(match["long"] or match["short"])
        name, value = _ALIASES.get(full_name, full_name), argument[match.end() :]
        if (
            not (value or argument.endswith("="))
            and arguments
            and _has_value(full_name, arguments[0])
        ):
            value = arguments.popleft()
        flags.setdefault(name, []).append(value)
    if has_truncated_arguments and name and not call.stdin:
        # The last value may be truncated, such as "0." for "0.75".
        del flags[name]
    return ScriptCommand(call, words[0] if words else "", words[1:], flags, has_truncated_arguments)


def _expand_flag(flag: str) -> str:
    """Expand ``flag`` if it is an unambiguous prefix, as the scripts do."""
    matches = [known for known in _SWITCHES | _VALUE_FLAGS if known.startswith(flag)]
    return matches[0] if len(matches) == 1 else flag


def _has_value(flag: str, following: str) -> bool:
    """Whether ``flag`` takes a value. An unknown one does, unless a flag or command follows."""
    if flag in _SWITCHES or flag in _VALUE_FLAGS:
        return flag in _VALUE_FLAGS
    return not (_FLAG.match(following) or following in _COMMAND_NAMES)
