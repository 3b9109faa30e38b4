"""Reads the commands of ACCORD's script, the *kernel*: its activation, phases and contract."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import Struct, field

from cognition_protocols.activity import (
    MERGE_TOOL,
    ScriptCall,
    get_skill_script_calls,
    get_skill_uses,
    is_merge,
    is_message_log,
    list_unrecorded_commands,
)
from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.protocols.accord.contract import Contract, is_contract
from cognition_protocols.protocols.text import iter_json_objects, parse_object_at
from cognition_protocols.session import Session, ToolCall
from cognition_protocols.session.payloads import decode_payload, to_list, to_object, to_text
lazy from cognition_protocols.detection.wrapper_calls import find_wrapper_calls

PHASES = ("init", "roster", "frame", "glossary", "verify")
CONTRACT_KEY = "locked_intent_contract"
#: The key in a result, and the flagged item in a contract, by which `ioc-accord` reports that it
#: locked without VERIFY because the problem frame had nothing to verify.
VERIFY_SKIPPED = "verify_skipped"

_COMMAND_NAMES = (*PHASES, "lock", "status", "handle", "execution-message")
_ENVELOPE = defer_regex(r'\{\s*+"(?:ok|phase|data)"\s*+:')
_OK = defer_regex(r'"ok"\s*+:\s*+(true|false)')
_PHASE = defer_regex(r'"phase"\s*+:\s*+"([\w-]++)"')
_STATUS = defer_regex(r'"status"\s*+:\s*+"(\w++)"')
_SKIPPED = defer_regex(rf'"{VERIFY_SKIPPED}(?::|"\s*+:\s*+true)')
_CONTRACT = defer_regex(rf'"{CONTRACT_KEY}"\s*+:\s*+(?=\{{)')
# Error output of the kernel, Python and shells. The exit code is not enough: a shell tool may
# report none, or that of a later command in a pipeline.
_ERROR_OUTPUT = defer_regex(
    rf"^(?:usage: |Traceback |invalid JSON|(?:{'|'.join(_COMMAND_NAMES)}): )"
    r"|No such file or directory|command not found",
    re.MULTILINE,
)


class KernelCommand(Struct, frozen=True):
    #: Empty if unknown.
    name: str
    start: float
    #: ``None`` if unknown.
    succeeded: bool | None
    #: The recorded part of the ``data`` object that the kernel printed.
    data: dict[str, Any] = field(default_factory=dict)
    #: False if the output was truncated or not recorded.
    has_full_output: bool = False
    span_id: str = ""


def read_commands(calls: Iterable[ScriptCall]) -> Iterator[KernelCommand]:
    # Commands on one shell line share their output.
    for _, line in groupby(calls, attrgetter("span_id", "start", "stdout")):
        line_calls = list(line)
        yield from (
            replace(command, span_id=line_calls[0].span_id)
            for command in _read_shell_line(line_calls)
        )


def _read_shell_line(line: Sequence[ScriptCall]) -> Iterator[KernelCommand]:
    first = line[0]
    names = [_parse_command_name(call) for call in line]
    results = _parse_stdout(first.stdout, first.start)
    if results and len(line) == 1:
        yield from (replace(command, name=names[0] or command.name) for command in results)
        return
    yield from results
    result_names = {command.name for command in results}
    has_error_output = any(_ERROR_OUTPUT.search(text) for text in (first.stdout, first.stderr))
    for name, call in zip(names, line, strict=True):
        if name in result_names or not (name or call.truncated):
            continue
        failed = has_error_output or call.exit_code or call.guessed_exit_code
        if failed or {"-h", "--help"}.intersection(call.args):
            yield KernelCommand(name, call.start, succeeded=False)
        else:
            yield KernelCommand(name, call.start, succeeded=True if call.exit_code == 0 else None)


def _parse_command_name(call: ScriptCall) -> str:
    """Return the subcommand of ``call``, skipping options and ``--state``'s value.

    ``--state`` may be abbreviated.
    """
    args = iter(call.args)
    for arg in args:
        if len(arg) > len("--") and "--state".startswith(arg):
            next(args, None)
        elif not arg.startswith("--") or arg == "--help":
            return arg if arg in _COMMAND_NAMES else ""
    return ""


def _parse_stdout(stdout: str, start: float) -> list[KernelCommand]:
    """Parse the kernel's results in ``stdout``, ignoring any other output."""
    value = decode_payload(stdout)
    if isinstance(value, dict) and ("ok" in value or "data" in value):
        return [parse_kernel_result(value, start)]
    text = value if isinstance(value, str) else stdout
    return [
        _parse_truncated_result(source, start)
        if envelope is None
        else parse_kernel_result(envelope, start)
        for envelope, source in iter_json_objects(text, _ENVELOPE)
    ]


def parse_kernel_result(envelope: dict[str, Any], start: float) -> KernelCommand:
    """Build a command from ``envelope``, a complete result of the kernel."""
    name, data = envelope.get("phase"), envelope.get("data")
    return KernelCommand(
        name if name in _COMMAND_NAMES else "",
        start,
        succeeded=envelope.get("ok") is not False,
        data=data if isinstance(data, dict) else {},
        has_full_output=True,
    )


def _parse_truncated_result(source: str, start: float) -> KernelCommand:
    """Parse a truncated result. Harnesses replace the end or the middle with a notice."""
    head, _, body = source.partition('"data"')
    ok, name = _OK.search(head), _PHASE.search(head)
    data: dict[str, Any] = {
        key: match[1]
        for key, pattern in (("phase", _PHASE), ("status", _STATUS))
        if (match := pattern.search(body))
    }
    if _SKIPPED.search(body):
        data[VERIFY_SKIPPED] = True
    if contract := _CONTRACT.search(body):
        data[CONTRACT_KEY], _ = parse_object_at(body, contract.end())
    return KernelCommand(
        name[1] if name and name[1] in _COMMAND_NAMES else "",
        start,
        succeeded=ok[1] == "true" if ok else None,
        data=data,
    )


PREFIXES: tuple[str, ...] = ("l9-accord-", "accord-")

_INITIATORS = {prefix + role for prefix in PREFIXES for role in ("initiator", "orchestrator")}
_SCRIPTS = ("accord.py", "accord_initiator.py")
_SCRIPT_REFERENCE = defer_regex(r"accord_initiator|accord-state|ioc[-_]accord")
_PHASE_REQUEST = defer_regex(r"^(CONVENE|FRAME|GROUND|CLARIFY|VERIFY)_REQUEST\b", re.MULTILINE)
# `handle` prints the current phase. This maps it to the number of PHASES that are complete.
_FINISHED_PHASE_COUNTS = {
    "convene": 1,
    "frame_0": 2,
    "frame_1": 3,
    "ground": 3,
    "clarify": 4,
    "verify": 4,
    "locked": 5,
}
# The contract section that stays empty unless the phase succeeded.
_SECTION_BY_PHASE = {
    "init": "roster",
    "roster": "roster",
    "frame": "problem_frame",
    "glossary": "glossary",
}


class ContractLock(Struct, frozen=True):
    #: ``None`` if it is unknown whether the kernel locked a contract.
    time: float | None
    #: ``None`` if the kernel's output was truncated or not recorded.
    contract: Contract | None = None


class KernelState(Struct, frozen=True):
    #: The time and agent of the initiator skill's first use.
    activated_at: float | None
    initiator: str | None
    #: ``None`` when nothing was locked.
    lock: ContractLock | None
    reached: Sequence[str]
    #: Phases that were tried and never succeeded.
    failed: Sequence[str]
    #: Phases that may have succeeded, in output that was not recorded.
    unknown: Sequence[str]
    commands: Sequence[KernelCommand] = ()
    #: Phases that the kernel skipped.
    skipped: Sequence[str] = ()


def read_kernel(session: Session) -> KernelState:
    calls = [call for call in get_skill_script_calls(session) if _is_kernel_call(call)]
    calls += [_to_script_call(call) for call in session.tool_calls if is_merge(call)]
    uses = [(call.start, call.agent) for call in calls] + [
        (use.time, use.agent)
        for use in get_skill_uses(session)
        if use.kind == "activated" and use.skill in _INITIATORS
    ]
    if uses and is_message_log(session):
        return KernelState(*min(uses), ContractLock(None), reached=[], failed=[], unknown=PHASES)
    if uses:
        calls += filter(_is_possible_kernel_call, get_skill_script_calls(session))
    wrapped = _iter_custom_tool_commands(session, calls, activated=bool(uses))
    commands = sorted([*read_commands(calls), *wrapped], key=attrgetter("start"))
    activated_at, initiator = min(uses, default=(None, None))
    if uses:
        commands = _add_wrapped_commands(session, commands, *min(uses))
    lock = _find_lock(commands)
    reached, unknown = _classify_phases(commands, (lock and lock.contract) or {})
    failed = {command.name for command in commands if command.succeeded is False}
    skipped = ["verify"] if _is_verify_skipped(commands) else []
    reached, unknown = reached.difference(skipped), unknown.difference(skipped)
    return KernelState(
        activated_at,
        initiator,
        lock,
        reached=[phase for phase in PHASES if phase in reached],
        failed=[phase for phase in PHASES if phase in failed - reached - unknown],
        unknown=[phase for phase in PHASES if phase in unknown],
        commands=commands,
        skipped=skipped,
    )


def find_receivers(session: Session) -> set[str]:
    """Return the agents that activated a receiver skill."""
    return {
        use.agent
        for use in get_skill_uses(session)
        if use.kind == "activated" and use.skill.startswith(PREFIXES) and "receiver" in use.skill
    }


def _is_kernel_call(call: ScriptCall) -> bool:
    return call.skill in _INITIATORS or call.script in _SCRIPTS


def _is_possible_kernel_call(call: ScriptCall) -> bool:
    """Whether ``call`` has no recorded script name, and is consistent with a kernel command."""
    if call.script or _is_kernel_call(call):
        return False
    if call.stdout:
        return '"phase"' in call.stdout
    return call.truncated and any(name.startswith(call.skill) for name in _INITIATORS)


def _to_script_call(call: ToolCall) -> ScriptCall:
    """Convert a call of the merge tool, which is how the first generation exposed the kernel."""
    arguments = decode_payload(call.input, partial=True)
    phase = arguments.get("phase") if isinstance(arguments, dict) else None
    has_error = isinstance(call.result, dict) and "error" in call.result
    return ScriptCall(
        skill="",
        script=MERGE_TOOL,
        args=(phase,) if isinstance(phase, str) else (),
        stdin="",
        exit_code=1 if has_error else None,
        stdout=call.output or "",
        stderr="",
        agent=call.agent,
        span_id=call.span_id,
        start=call.start,
        end=call.end,
        truncated=not isinstance(call.arguments, dict),
    )


def _iter_custom_tool_commands(
    session: Session, kernel_calls: Sequence[ScriptCall], activated: bool
) -> Iterator[KernelCommand]:
    """Yield kernel commands that ran inside custom tools, identified by the tools' output.

    A locked contract always counts. Other kernel output counts only if ``activated`` is true.
    """
    seen_calls = {(call.span_id, call.start) for call in kernel_calls}
    for call in session.tool_calls:
        output = call.output or ""
        if (call.span_id, call.start) in seen_calls or not (
            CONTRACT_KEY in output or "phase" in output
        ):
            continue
        result = call.result
        if isinstance(result, dict) and isinstance(result.get("stdout"), str):
            result = decode_payload(result["stdout"])
        if isinstance(result, dict):
            command = parse_kernel_result(result, call.start)
            is_kernel_output = activated and command.name and {"ok", "data"} <= result.keys()
            if is_kernel_output or is_contract(command.data.get(CONTRACT_KEY)):
                yield replace(command, span_id=call.span_id)


def _add_wrapped_commands(
    session: Session, commands: list[KernelCommand], activated_at: float, initiator: str
) -> list[KernelCommand]:
    """Add the results that wrapper programs printed, and one unknown command per wrapper.

    A program that does not refer to the script counts if requests of two phases were sent while it
    ran. The traced ``commands`` are returned unchanged if they show a lock and every phase.
    """
    lock = _find_lock(commands)
    if lock and len(_classify_phases(commands, lock.contract or {})[0]) == len(PHASES):
        return commands
    requests = [
        (call.start, request[1])
        for call in session.agent_calls
        if (request := _PHASE_REQUEST.search(call.input or ""))
    ]
    starts = [start for start, _ in requests]
    added: list[KernelCommand] = []
    for call, has_reference in find_wrapper_calls(
        session, initiator, activated_at, _SCRIPT_REFERENCE
    ):
        first, end = bisect_left(starts, call.start), bisect_right(starts, call.end)
        if has_reference or len({phase for _, phase in requests[first:end]}) > 1:
            added += filter(attrgetter("name"), read_commands([call]))
            added.append(KernelCommand("", call.start, succeeded=None, span_id=call.span_id))
    added += [
        KernelCommand("", call.start, succeeded=None, span_id=call.span_id)
        for call in list_unrecorded_commands(session, [initiator])
        if call.start >= activated_at
    ]
    return sorted([*commands, *added], key=attrgetter("start"))


def _is_verify_skipped(commands: Sequence[KernelCommand]) -> bool:
    """Whether the kernel skipped VERIFY, and no explicit `verify` command succeeded."""
    if any(command.name == "verify" and command.succeeded for command in commands):
        return False
    for command in commands:
        contract = to_object(command.data.get(CONTRACT_KEY)) or command.data
        flags = map(to_text, to_list(contract.get("flagged_items")))
        if command.data.get(VERIFY_SKIPPED) or any(f.startswith(VERIFY_SKIPPED) for f in flags):
            return True
    return False


def _find_lock(commands: Sequence[KernelCommand]) -> ContractLock | None:
    """Return the first lock. The `lock` command prints any state, so it is only a fallback."""
    unrecorded_lock: ContractLock | None = None
    printed_lock: ContractLock | None = None
    may_be_locked = False
    for command in commands:
        if command.succeeded is False:
            continue
        time = unrecorded_lock.time if unrecorded_lock else command.start
        if is_contract(contract := command.data.get(CONTRACT_KEY)):
            return ContractLock(time, contract)
        if command.name == "lock" and _has_content(command.data):
            printed_lock = printed_lock or ContractLock(time, command.data)
        elif _is_confirmed_lock(command):
            if not unrecorded_lock:
                unrecorded_lock, printed_lock = ContractLock(time), None
        elif command.name == "status" and isinstance(command.data.get("locked"), bool):
            may_be_locked = command.data["locked"]
        elif command.name == "handle" and count_finished_phases(command):
            may_be_locked = False
        elif not command.has_full_output and command.name in ("verify", "lock", "handle", ""):
            may_be_locked = True
    return printed_lock or unrecorded_lock or (ContractLock(None) if may_be_locked else None)


def _has_content(contract: dict[str, Any]) -> bool:
    return is_contract(contract) and any(
        contract.get(section) for section in _SECTION_BY_PHASE.values()
    )


def _is_confirmed_lock(command: KernelCommand) -> bool:
    if command.name == "handle":
        return count_finished_phases(command) == len(PHASES)
    return command.name == "verify" and bool(command.succeeded) and not command.has_full_output


def count_finished_phases(handle: KernelCommand) -> int:
    if handle.data.get("status") == "LOCKED" or is_contract(handle.data.get(CONTRACT_KEY)):
        return len(PHASES)
    phase = handle.data.get("phase")
    return _FINISHED_PHASE_COUNTS.get(phase, 0) if isinstance(phase, str) else 0


def _classify_phases(
    commands: Sequence[KernelCommand], contract: Contract
) -> tuple[set[str], set[str]]:
    """Return the phases that succeeded, and the phases that may have succeeded."""
    reached: set[str] = set()
    unknown: set[str] = set()
    for command in commands:
        if command.succeeded is False:
            continue
        if command.name in PHASES:
            (reached if command.succeeded else unknown).add(command.name)
        elif command.name == "handle" and (finished_count := count_finished_phases(command)):
            reached.update(PHASES[:finished_count])
            unknown.clear()
        elif command.name in ("handle", "") and not command.has_full_output:
            unknown.update(PHASES)
    reached.update(
        phase
        for phase, section in _SECTION_BY_PHASE.items()
        if phase in unknown and contract.get(section)
    )
    return reached, unknown - reached
