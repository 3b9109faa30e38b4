"""Extracts skill uses and script runs from the tool calls of a session, in one pass."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from copy import replace
from itertools import chain
from typing import Any, Literal

from cognition_protocols.detection.conversation import build_skill_use, read_conversation
from cognition_protocols.detection.detector import EvidenceKind
from cognition_protocols.detection.dialects import (
    MANAGEMENT_VERB,
    REPEATED_LOAD,
    SCRIPT_SKILLS,
    find_tool_specs,
)
from cognition_protocols.detection.listings import (
    ListingBlock,
    SkillDirectories,
    find_listing_blocks,
    parse_skill_name,
)
from cognition_protocols.detection.shell.commands import (
    PRINTING_PROGRAMS,
    ShellCommand,
    ShellInterpreter,
)
from cognition_protocols.detection.shell.programs import (
    find_edited_skills,
    find_manifest_skill,
    find_patched_skills,
    find_printed_skills,
    find_script_invocation,
    find_script_skill,
    is_silent,
)
from cognition_protocols.detection.tool_payloads import (
    ProcessOutput,
    ToolInput,
    ToolOutput,
    extract_shell_calls,
    has_ended,
    has_protocol_script_output,
    parse_process_output,
    parse_tool_output,
    read_tool_inputs,
    split_script_outputs,
)
from cognition_protocols.detection.usage import ScriptCall, SkillUse
from cognition_protocols.session import Call, Session, ToolCall
from cognition_protocols.session.payloads import decode_payload, to_optional_text

_IGNORED_ACTIONS = ("delegate", "other")
# Maps each argument key to the prefix of its option names. ADK uses all three.
_SCRIPT_ARGUMENTS = {"args": "--", "short_options": "-", "positional_args": ""}
_MULTIPLE_WORDS = re.compile(r"\S\s++\S")
# The name in a SKILL.md's front matter. A file tool may put a line number before each line.
_FRONT_MATTER_NAME = re.compile(r"""^[^a-z\n]{0,12}name: *+["']?([\w.-]++)""", re.MULTILINE)
_MAX_FRONT_MATTER_LENGTH = 2000
_FILE_ACTIONS = ("read", "write", "patch", "other")

#: Why a call may not be a use: it is behind a condition, or the session edits the file it read.
type Ambiguity = Literal["conditional", "edited"]


class SkillCallCollector:
    """Collects skill uses and the scripts that ran."""

    def __init__(
        self, listed: Collection[str], directories: SkillDirectories | None = None
    ) -> None:
        self.uses: list[SkillUse] = []
        #: Calls that may or may not be activations. They are not in ``uses``.
        self.ambiguous: list[tuple[SkillUse, Ambiguity]] = []
        #: Every call that names a skill, whether or not it counts as a use.
        self.requested: list[SkillUse] = []
        self.scripts: list[ScriptCall] = []
        #: ``scripts``, plus other scripts that a shell ran (without their output).
        self.all_scripts: list[ScriptCall] = []
        self.listings: list[tuple[Call, list[ListingBlock]]] = []
        self._directories = directories or SkillDirectories(())
        #: The listed skills, and the names of their directories.
        self._listed = {*listed, *self._directories.aliases}
        self._shell = ShellInterpreter()
        self._working_directories: dict[str, str] = {}
        #: The call of each SKILL.md read, by its index in ``uses``.
        self._reads: dict[int, Call] = {}
        #: For each skill, the calls that changed its SKILL.md, or tried to.
        self._edits: dict[str, list[Call]] = defaultdict(list)

    def add(self, call: Call, request: ToolInput, reply: ToolOutput | None = None) -> None:
        """Add a call. By default, ``reply`` is its own output, which is parsed only if needed."""
        tool = request.tool
        match tool.action:
            case "read" if skill := find_manifest_skill(request.subject):
                reply = reply or _parse_reply(call)
                self._record_directory(skill, reply)
                self._record_read(call, request, skill, ran=not reply.is_refusal)
            case "shell":
                self._record_command_line(call, request, reply)
            case "write":
                self._record_edits(call, [find_manifest_skill(request.subject)])
                if not (reply or _parse_reply(call)).is_refusal:
                    content = None if request.is_truncated else request.detail or None
                    self._shell.record_write(request.subject, content)
            case "load" if request.arguments.get(tool.negating_key) not in (True, "true", "True"):
                self._record_load(call, request, reply or _parse_reply(call))
            case "list":
                text = (reply or _parse_reply(call)).text
                blocks = list(find_listing_blocks(text, require_heading=True))
                self.listings.append((call, blocks))
                names = [name for block in blocks for name in block.entry_sizes]
                self.uses += [build_skill_use(call, "enabled", name, tool.name) for name in names]
            case "patch":
                self._record_edits(call, find_patched_skills(request.subject))
            case "script":
                self._record_script_tool(call, request, reply or _parse_reply(call))

    def add_annotated_calls(self, session: Session) -> None:
        """Add each use that only the instrumentation names, as it does without content capture."""
        parsed = {(use.span_id, use.time, use.skill) for use in self.requested}
        for call in session.tool_calls:
            skill = parse_skill_name(call.skill) if call.skill else ""
            if not skill or (call.span_id, call.start, skill) in parsed:
                continue
            # Unloading a skill, or editing its files, is not a use.
            tools = find_tool_specs(call.name, session.declarations)
            if tools and all(tool.action in ("other", "write", "patch") for tool in tools):
                continue
            if not tools and MANAGEMENT_VERB.search(call.name):
                continue
            is_refusal = _parse_reply(call).is_load_refusal
            kind: EvidenceKind = "attempted" if is_refusal else "activated"
            use = build_skill_use(call, kind, call.skill, call.name)
            self.requested.append(use)
            self.uses.append(use)

    def discard_reads_for_editing(self, session: Session) -> None:
        """Remove from ``uses`` each read of a SKILL.md that the session also edits.

        If the agent did other work between the two, it may have followed the skill as well.
        """
        if not self._edits:
            return
        # Calls of one agent have the same phase if only file operations lie between them.
        phases: dict[Call, tuple[str, int]] = {}
        counts: dict[str, int] = defaultdict(int)
        file_calls = {*self._reads.values(), *chain.from_iterable(self._edits.values())}
        for call in session.tool_calls:
            tools = find_tool_specs(call.name, session.declarations)
            is_file_call = call in file_calls or any(t.action in _FILE_ACTIONS for t in tools)
            counts[call.agent] += not is_file_call
            phases[call] = call.agent, counts[call.agent]
        edited = {skill: {phases[call] for call in calls} for skill, calls in self._edits.items()}
        remaining_uses = []
        for index, use in enumerate(self.uses):
            if index not in self._reads or use.skill not in edited:
                remaining_uses.append(use)
            elif use.kind == "activated" and phases[self._reads[index]] not in edited[use.skill]:
                self.ambiguous.append((use, "edited"))
        self.uses = remaining_uses

    def _record_directory(self, directory: str, reply: ToolOutput) -> None:
        """Map an unlisted ``directory`` to the listed skill whose SKILL.md is in ``reply``."""
        if directory and directory not in self._listed:
            name = _FRONT_MATTER_NAME.search(reply.text, 0, _MAX_FRONT_MATTER_LENGTH)
            if name and name[1] in self._listed:
                self._directories.add_alias(directory, name[1])
                self._listed.add(directory)

    def _record_edits(self, call: Call, skills: Collection[str]) -> None:
        for skill in filter(None, skills):
            self._edits[parse_skill_name(self._directories.resolve(skill))].append(call)

    def _record_load(self, call: Call, request: ToolInput, reply: ToolOutput) -> None:
        subject = request.get_argument(request.tool.subject_keys)
        for raw_name in _to_words(subject) if isinstance(subject, list) else [request.subject]:
            path = "" if parse_skill_name(raw_name) else raw_name
            skill = find_manifest_skill(path) if path else raw_name
            # CrewAI prefixes the directory to a name that several skills share.
            if not skill and posixpath.basename(path) in self._listed:
                skill = posixpath.basename(path)
            refusals = (text.replace("{skill}", raw_name) for text in request.tool.refusals)
            refused = reply.is_load_refusal or any(map(reply.has_in_first_line, refusals))
            ran = not refused or reply.matches_start(REPEATED_LOAD)
            self._record_use(call, request, skill, path, ran=ran)

    def _record_read(
        self, call: Call, request: ToolInput, skill: str, *, ran: bool, conditional: bool = False
    ) -> None:
        index = len(self.uses)
        self._record_use(call, request, skill, request.subject, ran=ran, conditional=conditional)
        if len(self.uses) > index:
            self._reads[index] = call

    def _record_use(
        self,
        call: Call,
        request: ToolInput,
        name: str,
        path: str = "",
        *,
        ran: bool,
        conditional: bool = False,
    ) -> None:
        name = self._directories.resolve(name, path) if path else name
        if parse_skill_name(name):
            kind: EvidenceKind = "activated" if ran else "attempted"
            use = build_skill_use(call, kind, name, request.tool.name, path)
            self.requested.append(use)
            if ran and conditional:
                self.ambiguous.append((use, "conditional"))
            else:
                self.uses.append(use)

    def _record_script_tool(self, call: Call, request: ToolInput, reply: ToolOutput) -> None:
        output = parse_process_output(request.tool, reply)
        # MAS-Lab echoes both names in the result, which helps if the arguments are truncated.
        echoed = reply.value if request.is_truncated and isinstance(reply.value, dict) else {}
        skill = to_optional_text(echoed.get("skill")) or request.subject
        self._record_use(call, request, skill, ran=output is not None)
        if output is None:
            return
        script = to_optional_text(echoed.get("script")) or request.detail
        args = tuple(
            word
            for key, option_prefix in _SCRIPT_ARGUMENTS.items()
            for word in _to_words(request.arguments.get(key), option_prefix)
        )
        stdin = to_optional_text(request.arguments.get("stdin")) or ""
        if "script" not in request.arguments and _MULTIPLE_WORDS.search(script):
            for command in ShellInterpreter().interpret_line(script):
                if launch := find_script_invocation(command):
                    script, args, stdin = launch.path, launch.args + args, stdin or command.stdin
                    break
        script_call = _build_script_call(
            call, parse_skill_name(skill), script, args, stdin, output, partial=request.is_truncated
        )
        self.scripts.append(script_call)
        self.all_scripts.append(script_call)

    def _record_command_line(
        self, call: Call, request: ToolInput, reply: ToolOutput | None
    ) -> None:
        commands = self._parse_commands(call, request)
        self._record_edits(call, list(map(find_manifest_skill, self._shell.written_paths)))
        self._record_edits(call, [skill for c in commands for skill in find_edited_skills(c)])
        printed = [
            (command, skill) for command in commands for skill in find_printed_skills(command)
        ]
        launched = [
            (command, launch, parse_skill_name(find_script_skill(launch.path, self._listed)))
            for command in commands
            if (launch := find_script_invocation(command))
        ]
        if not printed and not launched:
            return
        reply = reply or _parse_reply(call)
        if len(printed) == 1:
            self._record_directory(printed[0][1], reply)
        skill_scripts = [(command, skill) for command, _, skill in launched if skill]
        output = parse_process_output(request.tool, reply)
        # The truncated part of a line may contain `|| true`.
        is_complete = not request.is_truncated and has_ended(request, reply)
        line_exit_code = output.exit_code if output and is_complete else None
        confirmed_ids = _find_commands_in_output(commands, output) if output else set()

        def is_conditional(command: ShellCommand) -> bool:
            return (
                not command.reachability.has_run(line_exit_code)
                and id(command) not in confirmed_ids
            )

        for command, skill in printed:
            name = parse_skill_name(self._directories.resolve(skill, request.subject))
            has_front_matter = any(f"name: {name}{end}" in reply.text for end in ("\n", "\r\n"))
            conditional = is_conditional(command) and not has_front_matter
            self._record_read(call, request, skill, ran=output is not None, conditional=conditional)
        for command, launch, skill in launched:
            conditional = is_conditional(command)
            self._record_use(
                call, request, skill, launch.path, ran=output is not None, conditional=conditional
            )
        if output is None:
            return
        ends_line = bool(skill_scripts) and skill_scripts[-1][0] is commands[-1]
        outputs = iter(
            split_script_outputs(output, len(skill_scripts), script_is_last=ends_line)
            if skill_scripts
            else ()
        )
        for command, (path, args), skill in launched:
            script_output = (
                next(outputs) if skill else ProcessOutput(None, "", "", is_truncated=True)
            )
            partial = request.is_truncated or command.partial
            skill = parse_skill_name(self._directories.resolve(skill, path))
            script_call = _build_script_call(
                call, skill, path, args, command.stdin, script_output, partial=partial
            )
            # In `a.py && b.py`, the failure is b's only if the output shows that it ran.
            is_failure_source = len(launched) == 1 or (
                len(skill_scripts) > 1 and script_output.exit_code == line_exit_code
            )
            is_code_known = (
                (command.shows_failure and is_failure_source)
                if line_exit_code
                else command.shows_success
            )
            code = line_exit_code if is_code_known else None
            script_call = replace(
                script_call, exit_code=code, guessed_exit_code=script_output.exit_code
            )
            if is_conditional(command):
                script_call = replace(
                    script_call,
                    exit_code=None,
                    guessed_exit_code=None,
                    conditional=True,
                    partial=True,
                    truncated=True,
                )
            self.all_scripts.append(script_call)
            if skill:
                self.scripts.append(script_call)

    def _parse_commands(self, call: Call, request: ToolInput) -> list[ShellCommand]:
        line = request.command_line
        commands = self._shell.interpret_line(
            line, request.detail or self._working_directories.get(call.agent, "")
        )
        if request.tool.keeps_directory:
            self._working_directories[call.agent] = self._shell.working_directory
        return commands


def _parse_reply(call: Call) -> ToolOutput:
    """Parse the result of ``call``. A model call only requests a tool, so it has none."""
    if isinstance(call, ToolCall):
        return parse_tool_output(call.output, failed=call.failed)
    return parse_tool_output(None)


def _find_commands_in_output(commands: list[ShellCommand], output: ProcessOutput) -> set[int]:
    """Return the ``id`` of each command that ``output`` shows to have run."""
    printing = [command for command in commands if not is_silent(command)]
    # Without an exit code, the text may come from the harness.
    if len(printing) == 1 and output.exit_code is not None and output.stdout.strip():
        return {id(printing[0])}
    scripts = [
        command
        for command in commands
        if (launch := find_script_invocation(command))
        and posixpath.basename(launch.path) in SCRIPT_SKILLS
    ]
    # A state file that is printed looks like the output of its script.
    prints_file = any(
        c.program in PRINTING_PROGRAMS and c.is_output_visible and c.argv[-1].endswith(".json")
        for c in commands
    )
    if not prints_file and has_protocol_script_output(output, len(scripts)):
        return set(map(id, scripts))
    return set()


def _build_script_call(
    call: Call,
    skill: str,
    path: str,
    args: tuple[str, ...],
    stdin: str,
    output: ProcessOutput,
    *,
    partial: bool,
) -> ScriptCall:
    return ScriptCall(
        skill=skill,
        script=posixpath.basename(path),
        args=args,
        stdin=stdin,
        exit_code=output.exit_code,
        stdout=output.stdout,
        stderr=output.stderr,
        agent=call.agent,
        span_id=call.span_id,
        start=call.start,
        end=call.end,
        truncated=partial or output.is_truncated,
        partial=partial,
        guessed_exit_code=output.exit_code,
    )


def get_listed_skills(session: Session) -> set[str]:
    return {use.skill for use in session.derive(read_conversation).uses if use.kind == "enabled"}


def read_skill_directories(session: Session) -> SkillDirectories:
    """Return the listed directories. `read_skill_calls` adds those that front matter shows."""
    listings = session.derive(read_conversation).prompt_listings
    return SkillDirectories(block for listing in listings for block in listing.blocks)


def read_skill_calls(session: Session) -> SkillCallCollector:
    directories = session.derive(read_skill_directories)
    collector = SkillCallCollector(get_listed_skills(session), directories)
    requests = session.derive(read_tool_inputs).items()
    # A recording may contain both a program and the tool calls that it made.
    direct_calls = {
        (call.agent, request.subject)
        for call, request in requests
        if request.tool.action not in _IGNORED_ACTIONS
    }
    for call, request in requests:
        if request.tool.action != "code":
            collector.add(call, request)
            continue
        for inner, result in extract_shell_calls(request, _parse_reply(call)):
            if (call.agent, inner.subject) not in direct_calls:
                collector.add(call, inner, result)
    collector.add_annotated_calls(session)
    collector.discard_reads_for_editing(session)
    return collector


def _to_words(args: Any, option_prefix: str = "") -> tuple[str, ...]:
    """Convert ``args`` to words from a list, a command line, or ADK's option mapping."""
    args = decode_payload(args) if isinstance(args, str) and args.startswith("[") else args
    if isinstance(args, str):
        return tuple(
            word
            for command in ShellInterpreter().interpret_line(f": {args}")[:1]
            for word in command.argv[1:]
        )
    if isinstance(args, dict):
        args = [word for name, value in args.items() for word in (f"{option_prefix}{name}", value)]
    return tuple(to_optional_text(arg) or "" for arg in args) if isinstance(args, list) else ()


def get_skill_script_calls(session: Session) -> Sequence[ScriptCall]:
    """Return the skill scripts that ran, sorted by start time. Refused calls are excluded."""
    return session.derive(read_skill_calls).scripts


def get_all_script_calls(session: Session) -> Sequence[ScriptCall]:
    """Return the skill scripts, plus other scripts that a shell ran (without their output)."""
    return session.derive(read_skill_calls).all_scripts
