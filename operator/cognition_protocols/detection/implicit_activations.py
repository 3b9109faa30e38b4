"""Detects uses of a built-in protocol that name no skill. Each activates the initiator skill."""

import re
from collections.abc import Iterator, Sequence

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.tool_payloads import parse_tool_output
from cognition_protocols.detection.usage import SkillUse
from cognition_protocols.session import Session, ToolCall
from cognition_protocols.session.wrappers import read_arguments

#: The tool that implemented ACCORD before it became a skill.
MERGE_TOOL = "accord_merge"
#: The rule of a use whose only evidence is a request in an exchange log.
EXCHANGE_LOG = "exchange_log"
#: The name prefix of an exchange log's tool calls. The callee's name follows.
LOGGED_REQUEST_PREFIX = f"{EXCHANGE_LOG}.delegate_to_"

_MERGE = defer_regex(rf"(?:\A|[_.:/-]){MERGE_TOOL}\Z", re.IGNORECASE)
# A request starts a line, optionally after a delivery tag.
_REQUESTS = {
    "accord": r"(?:CONVENE|FRAME|GROUND|CLARIFY|VERIFY|EXECUTION)_REQUEST\b",
    "concord": r"<concord-(?:anchor|propose-seed|score|repair|commit|init)[\s/>]",
}
_REQUEST_PATTERNS = {
    protocol: defer_regex(rf"^[ \t]*+(?:<\w++-delivery[^<>]*+></\w++-delivery>)?{word}", re.M)
    for protocol, word in _REQUESTS.items()
}


def is_merge(call: ToolCall) -> bool:
    return bool(_MERGE.search(call.name))


def find_implicit_uses(session: Session, known: Sequence[SkillUse]) -> Iterator[SkillUse]:
    """Yield implicit uses, except for agents whose ``known`` uses activate the initiator."""
    explicit_activations = {
        (use.agent, use.skill.removeprefix("l9-").partition("-")[0])
        for use in known
        if use.kind == "activated" and "receiver" not in use.skill
    }
    for call in session.tool_calls:
        for protocol, rule in _match_protocols(call):
            if (call.agent, protocol) not in explicit_activations:
                ran = rule == EXCHANGE_LOG or _has_merge_run(call)
                yield SkillUse(
                    "activated" if ran else "attempted",
                    call.agent,
                    f"{protocol}-initiator",
                    call.span_id,
                    rule,
                    call.start,
                )


def _match_protocols(call: ToolCall) -> list[tuple[str, str]]:
    if not call.name.startswith(LOGGED_REQUEST_PREFIX):
        return [("accord", MERGE_TOOL)] if is_merge(call) else []
    arguments = read_arguments(call.arguments)[0]
    request = str(arguments.get("task")) if isinstance(arguments, dict) else ""
    return [
        (name, EXCHANGE_LOG)
        for name, pattern in _REQUEST_PATTERNS.items()
        if pattern.search(request)
    ]


def _has_merge_run(call: ToolCall) -> bool:
    """Return whether the merge ran. The kernel names the phase even when it rejects a call."""
    reply = parse_tool_output(call.output, failed=call.failed)
    return not reply.is_refusal or (isinstance(reply.value, dict) and "phase" in reply.value)
