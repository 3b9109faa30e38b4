"""Finds calls that may have used a skill or script in a way that the dialects cannot parse.

An ambiguous call is not evidence of use. It only changes the outcome from "not used" to unknown.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from cognition_protocols.base.codes import CodedWarning, has_code
from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.conversation import read_conversation
from cognition_protocols.detection.delegations import get_delegations
from cognition_protocols.detection.dialects import (
    MANAGEMENT_VERB,
    PUBLISHED_SKILLS,
    find_tool_specs,
)
from cognition_protocols.detection.listings import parse_skill_name
from cognition_protocols.detection.shell.commands import ShellCommand, ShellInterpreter
from cognition_protocols.detection.shell.programs import (
    SKILL_FILE,
    find_manifest_skill,
    find_script_invocation,
    find_untraceable_skills,
    is_non_executing,
    list_unwrapped_argvs,
)
from cognition_protocols.detection.skill_calls import (
    get_listed_skills,
    read_skill_calls,
    read_skill_directories,
)
from cognition_protocols.detection.tool_payloads import (
    ToolInput,
    extract_shell_calls,
    parse_assignments,
    parse_tool_input,
    parse_tool_output,
    read_tool_inputs,
)
from cognition_protocols.session import Session, ToolCall
from cognition_protocols.session.payloads import decode_payload, to_text
from cognition_protocols.session.wrappers import read_arguments
lazy from cognition_protocols.detection.unknown_listings import CANDIDATE_NAME

COMMAND_KEYS = ("command", "commands", "cmd", "script", "code")
# The prefixes that harnesses put before a skill's name in a prompt or a URI.
_NAME_PREFIX = defer_regex(r"\A(?:[$@]|skills?://)")
_PATH = defer_regex(r"\S++|(?:[/~]|[A-Za-z]:\\)[^\n]*+")
ACTIVATING_ACTIONS = ("load", "read", "script", "shell", "code")
# The keys of a skill's name: in any tool, and in a tool that has "skill" in its own name.
_SKILL_NAME_KEY = defer_regex("skill_?(?:name|id|slug)s?", re.IGNORECASE)
_NAME_KEY = defer_regex("(?:skill_?)?(?:name|id|slug|key)?s?", re.IGNORECASE)
_MAX_NAME_LENGTH = 200
_MAX_WARNINGS = 20
_REASONS = {
    "unfollowed": "in a command that cannot be followed",
    "conditional": "in a command that runs only under a condition",
    "edited": "to read a SKILL.md that the session also edits",
}


class AmbiguousCall(NamedTuple):
    agent: str
    tool: str
    skill: str
    #: A key of ``_REASONS``. Empty if the tool, or its argument, is unknown.
    reason: str = ""


class _Mention(NamedTuple):
    """A name that a call passes in a way that no dialect parses. It need not be a skill's."""

    call: AmbiguousCall
    #: The arguments that contain the name. None if it is the name of the tool itself.
    arguments: str | None


def find_ambiguous_calls(session: Session) -> list[AmbiguousCall]:
    """Return the calls of known tools that may or may not have used a skill."""
    ambiguous = session.derive(read_skill_calls).ambiguous
    return [AmbiguousCall(use.agent, use.rule, use.skill, reason) for use, reason in ambiguous]


def find_candidates_by_agent(session: Session) -> dict[str, set[str]]:
    """Return the probable skill names of each agent whose listing has an unknown layout.

    They come from its system prompt, and from its calls of unknown tools that take a skill's
    name, since such a tool's description may hold the listing.
    """
    conversation = session.derive(read_conversation)
    candidates = {agent: set(names) for agent, names in conversation.candidates.items()}
    for agent, tool, recorded, request in session.derive(_list_calls):
        if request or find_tool_specs(tool, session.declarations):
            continue
        is_skill_tool = "skill" in tool.lower()
        if (is_skill_tool or "skill" in to_text(recorded)) and not MANAGEMENT_VERB.search(tool):
            key_pattern = _NAME_KEY if is_skill_tool else _SKILL_NAME_KEY
            for key, text in iter_keyed_strings(read_arguments(recorded)[0]):
                if key_pattern.fullmatch(key) and re.fullmatch(CANDIDATE_NAME, text):
                    candidates.setdefault(agent, set()).add(text)
    if not candidates:
        return {}
    agents_with_listing = {
        prompt.agent
        for prompt in conversation.prompt_listings
        if any(block.is_certain for block in prompt.blocks)
    } | {call.agent for call, blocks in session.derive(read_skill_calls).listings if blocks}
    return {agent: names for agent, names in candidates.items() if agent not in agents_with_listing}


def find_unrecognized_calls(
    session: Session, prefixes: Sequence[str], owns: Callable[[str], bool]
) -> list[AmbiguousCall]:
    """Return the calls that pass a protocol's skill name to an unknown tool or argument.

    The arguments must contain one of ``prefixes``, or be a command that names a SKILL.md.
    """
    if not (mentions := session.derive(_find_mentions)):
        return []
    # Without the known names, a branch named `concord-fix` would be mistaken for a skill.
    known = set(filter(owns, session.derive(_list_probable_skills) | PUBLISHED_SKILLS))
    is_skill = known.__contains__ if known else owns
    ambiguous_calls: dict[AmbiguousCall, None] = {}
    for call, arguments in mentions:
        if arguments is None:
            is_match = call.skill in known
        else:
            markers = (*prefixes, "SKILL.md") if call.reason else prefixes
            is_match = is_skill(call.skill) and any(marker in arguments for marker in markers)
        if is_match:
            ambiguous_calls[call] = None
    if not ambiguous_calls:
        return []
    delegation_span_ids = {delegation.span_id for delegation in get_delegations(session)} - {""}
    callees = {call.name for call in session.tool_calls if call.span_id in delegation_span_ids}
    return [
        ambiguous_call for ambiguous_call in ambiguous_calls if ambiguous_call.tool not in callees
    ]


def _list_probable_skills(session: Session) -> set[str]:
    return get_listed_skills(session).union(*session.derive(find_candidates_by_agent).values())


def _find_mentions(session: Session) -> list[_Mention]:
    listed = session.derive(_list_probable_skills)
    directories = session.derive(read_skill_directories)
    skill_names = listed | PUBLISHED_SKILLS
    mentions: list[_Mention] = []
    for agent, tool, recorded, request in session.derive(_list_calls):
        names = [(name, "") for name in _list_unparsed_names(session, tool, recorded, request)]
        if request and request.tool.action == "shell":
            names += [
                (parse_skill_name(directories.resolve(name)), "unfollowed")
                for name in find_untraceable_skills(request.command_line, listed)
            ]
        if names:
            text = to_text(recorded)
            mentions += [_Mention(AmbiguousCall(agent, tool, *name), text) for name in names]
        # Some harnesses expose each skill as a tool.
        skill = tool.replace("_", "-")
        if skill in skill_names and not find_tool_specs(tool, session.declarations):
            mentions.append(_Mention(AmbiguousCall(agent, tool, skill), None))
    return mentions


def build_ambiguity_warnings(ambiguous_calls: Sequence[AmbiguousCall], protocol: str) -> list[str]:
    """Return one warning per tool. Agent names are omitted so that warnings can be grouped."""
    first_by_tool: dict[str, AmbiguousCall] = {}
    for ambiguous_call in ambiguous_calls:
        first_by_tool.setdefault(ambiguous_call.tool, ambiguous_call)
    return [
        _build_warning(ambiguous_call, protocol)
        for ambiguous_call in islice(first_by_tool.values(), _MAX_WARNINGS)
    ]


def _build_warning(ambiguous_call: AmbiguousCall, protocol: str) -> str:
    tool, skill = ambiguous_call.tool[:_MAX_NAME_LENGTH], ambiguous_call.skill[:_MAX_NAME_LENGTH]
    description = f"the tool {tool!r} was called with the skill {skill!r}"
    if ambiguous_call.reason:
        return CodedWarning(
            "UseUncertain",
            f"{description} {_REASONS[ambiguous_call.reason]}, so {protocol} may have been used",
        )
    return CodedWarning(
        "UseUncertain",
        f"{description} in a way that is not known, so {protocol} may have been used; "
        "declare the tool in a harness file (--harness, or COGNITION_PROTOCOLS_HARNESS_FILE)",
    )


def _list_calls(session: Session) -> list[tuple[str, str, Any, ToolInput | None]]:
    """Return each call's agent, tool, and recorded and parsed arguments.

    The model's requests are used where arguments are not recorded.
    """
    requests = session.derive(read_tool_inputs)
    calls = [(call.agent, call.name, call.input, requests.get(call)) for call in session.tool_calls]
    recorded = {(call.agent, call.name) for call in session.tool_calls if call.input}
    return calls + [
        (call.agent, name, arguments, parse_tool_input(name, arguments, session.declarations))
        for call, (name, arguments) in session.derive(read_conversation).requests
        if (call.agent, name) not in recorded
    ]


def _list_unparsed_names(
    session: Session, tool: str, recorded: Any, request: ToolInput | None
) -> list[str]:
    if request and request.subject:
        return _list_computed_names(request) if request.tool.action == "code" else []
    tools = [request.tool] if request else find_tool_specs(tool, session.declarations)
    if tools and not any(spec.action in ACTIVATING_ACTIONS for spec in tools):
        return []
    arguments = read_arguments(recorded)[0]
    if isinstance(arguments, str):
        arguments = parse_assignments(arguments)[0] or arguments
    names = []
    for key, text in iter_keyed_strings(arguments):
        names.append(parse_skill_name(_NAME_PREFIX.sub("", text)))
        if (skill := find_manifest_skill(text)) and _PATH.fullmatch(text):
            names.append(skill)
        if key in COMMAND_KEYS:
            names += SKILL_FILE.findall(text)
    return list(filter(None, names))


def _list_computed_names(program: ToolInput) -> list[str]:
    """List the skills whose files ``program`` names outside of its literal shell commands."""
    parsed_counts = Counter(
        name
        for call, _ in extract_shell_calls(program, parse_tool_output(None))
        if not call.is_truncated
        for name in SKILL_FILE.findall(call.subject)
    )
    return list(Counter(SKILL_FILE.findall(program.subject)) - parsed_counts)


def iter_keyed_strings(arguments: Any) -> Iterator[tuple[str, str]]:
    """Yield each string in ``arguments``, at any depth, with its nearest enclosing key."""
    stack = [("", arguments)]
    while stack:
        key, value = stack.pop()
        if isinstance(value, str) and value.startswith(("{", "[")):
            value = decode_payload(value)
        if isinstance(value, dict):
            stack += reversed(value.items())
        elif isinstance(value, list):
            stack += ((key, item) for item in reversed(value))
        elif isinstance(value, str):
            yield key, value


def find_unrecorded_agents(session: Session) -> set[str]:
    """Return the agents whose skill activations may be missing from the recording."""
    if session.derive(has_missing_calls):
        return {call.agent for call in session.calls}
    return session.derive(find_agents_without_arguments)


def find_agents_without_arguments(session: Session) -> set[str]:
    return {
        call.agent
        for call in session.tool_calls
        if not (call.input or call.skill)
        for tool in find_tool_specs(call.name, session.declarations)
        if tool.action in ACTIVATING_ACTIONS
    }


def list_unrecorded_commands(session: Session, agents: Collection[str]) -> list[ToolCall]:
    """Return the calls of ``agents`` without any content that may have run a protocol's script."""
    return [
        call
        for call in session.tool_calls
        if call.agent in agents and not (call.input or call.output)
        if not (tools := find_tool_specs(call.name, session.declarations))
        or any(tool.action in ("shell", "code") for tool in tools)
    ]


def has_missing_calls(session: Session) -> bool:
    return has_code(session.warnings, "CallsMissing", "ContentExpired")


def has_only_model_calls(session: Session) -> bool:
    """Return whether ``session`` lacks the spans that show if a requested tool ran."""
    return not session.agent_calls and not session.tool_calls


def explain_undetected_use(session: Session, name: str, args: Collection[str] = ()) -> str:
    """Return why a use of ``name`` with ``args`` could go undetected, or an empty string."""
    if not session.tool_calls:
        return "no tool call was recorded"
    reasons = (_explain_hidden_use(session, call, name, args) for call in session.tool_calls)
    return next(filter(None, reasons), "")


def _explain_hidden_use(session: Session, call: ToolCall, name: str, args: Collection[str]) -> str:
    request = session.derive(read_tool_inputs).get(call)
    if request is None:
        strings = (
            iter_keyed_strings(read_arguments(call.input)[0]) if name in (call.input or "") else ()
        )
        if any(
            text == name or (key in COMMAND_KEYS and _contains_name(text, name))
            for key, text in strings
        ):
            return "it was given to a tool that is not known"
        return ""
    action, line = request.tool.action, request.subject
    if action in ACTIVATING_ACTIONS and (request.is_truncated or not call.input):
        return "the arguments of a call are cut off or not recorded"
    if action in ("code", "shell") and _contains_name(line, name):
        commands = ShellInterpreter().interpret_line(line) if action == "shell" else []
        if not commands or any(_may_run(command, name, args) for command in commands):
            return "it is in a command that cannot be followed"
    return ""


def _may_run(command: ShellCommand, name: str, args: Collection[str]) -> bool:
    """Return whether ``command`` may run ``name`` indirectly, as ``docker`` or ``xargs`` can."""
    launch = find_script_invocation(command)
    if launch and posixpath.basename(launch.path) == name:
        # The run is detected, but a variable may expand to `args`.
        return bool(args) and any("$" in arg for arg in launch.args)
    if (argv := list_unwrapped_argvs(command.argv)[-1])[0] == name:
        return bool(args) and any("$" in arg for arg in argv)
    if is_non_executing(command):
        return False
    return any(_contains_name(word, name) for word in (*command.argv, command.stdin))


def _contains_name(text: str, name: str) -> bool:
    return name in text and bool(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w/-])", text))
