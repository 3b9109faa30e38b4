"""Finds the tool calls by which one agent delegated work to another."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.dialects import find_tool_specs
from cognition_protocols.detection.shell.commands import ShellCommand, ShellInterpreter
from cognition_protocols.detection.tool_payloads import (
    iter_shell_calls,
    parse_process_output,
    parse_tool_output,
)
from cognition_protocols.detection.usage import Delegation
from cognition_protocols.session import Session
from cognition_protocols.session.payloads import get_first_value, to_optional_text
from cognition_protocols.session.wrappers import read_arguments

#: The line that ``agentbridge delegate`` prints before a reply. Group 1 is the callee.
RESPONSE_PREFIX = "Response from '"
RESPONSE_HEADER = defer_regex(rf"^{RESPONSE_PREFIX}([^'\n]{{1,200}})'[^\n]*+\n", re.MULTILINE)

_HANDOFF_TOOL = defer_regex(r"(?:delegate|transfer)_to_(.+)")
_OPTION = defer_regex(r"--(?P<name>[\w-]++)(?:=(?P<value>.*))?")
_REQUEST_KEYS = ("task", "query", "request", "instruction", "message", "input")


def get_delegations(session: Session) -> Sequence[Delegation]:
    """Return the delegations in ``session``, sorted by start time."""
    return session.derive(_find_delegations)


def _find_delegations(session: Session) -> list[Delegation]:
    agents = {_to_tool_name(agent): agent for agent in session.agents}
    results = []
    for call in session.tool_calls:
        tools = [tool for tool in find_tool_specs(call.name) if tool.action == "delegate"]
        # Other harnesses have a tool for each callee, named after it.
        handoff = _HANDOFF_TOOL.search(call.name)
        callee = handoff[1] if handoff else agents.get(_to_tool_name(call.name), "")
        if not tools and not callee:
            continue
        arguments = request = read_arguments(call.arguments)[0]
        if isinstance(arguments, dict):
            keys = (*(key for tool in tools for key in tool.detail_keys), *_REQUEST_KEYS)
            request = next(filter(None, map(arguments.get, keys)), arguments or None)
            subject = get_first_value(arguments, *(tool.subject_keys[0] for tool in tools))
            callee = to_optional_text(subject) or callee
        if callee:
            results.append(
                Delegation(
                    caller=call.agent,
                    callee=agents.get(_to_tool_name(callee), callee),
                    request=to_optional_text(request) or "",
                    reply=parse_tool_output(call.output).text,
                    span_id=call.span_id,
                    start=call.start,
                    end=call.end,
                )
            )
    return results


def iter_shell_delegations(session: Session) -> Iterator[Delegation]:
    """Yield the calls of ``agentbridge delegate``. A reply that was not printed is empty."""
    for call in session.tool_calls:
        if "agentbridge" not in (call.input or ""):
            continue
        for tool_input, tool_output in iter_shell_calls(session, call):
            if output := parse_process_output(tool_input.tool, tool_output):
                for exchange in _pair_messages(tool_input.command_line, output.stdout):
                    yield Delegation(call.agent, *exchange, call.span_id, call.start, call.end)


def _pair_messages(command_line: str, stdout: str) -> list[tuple[str, str, str]]:
    """Return the callee, request and reply of each ``agentbridge delegate`` in ``command_line``."""
    requests = [
        _parse_delegate_arguments(command)
        for command in ShellInterpreter().interpret_line(command_line)
        if command.program == "agentbridge" and command.argv[1:2] == ["delegate"]
    ]
    _, *parts = RESPONSE_HEADER.split(stdout)
    callees, replies = parts[::2], parts[1::2]
    # In a loop the callee is a variable, so commands and replies are paired by order.
    messages = [message for _, message in requests] if len(requests) == len(replies) else []
    exchanges = list(zip_longest(callees, messages, replies, fillvalue=""))
    if len(requests) > len(replies):
        exchanges += [(callee, text, "") for callee, text in requests if callee not in callees]
    return exchanges


def _parse_delegate_arguments(command: ShellCommand) -> tuple[str, str]:
    """Return the callee and the message of ``agentbridge delegate MESSAGE --to CALLEE``."""
    callee = message = ""
    arguments = iter(command.argv[2:])
    for argument in arguments:
        if option := _OPTION.fullmatch(argument):
            value = next(arguments, "") if option["value"] is None else option["value"]
            callee = value if option["name"] == "to" else callee
        else:
            message = message or argument
    return callee, message


def _to_tool_name(agent: str) -> str:
    return agent.lower().replace("-", "_").replace(" ", "_")
