"""Recovers the replies that reached the initiator's script through a pipe, a file or a wrapper.

Such a reply is not in the script's call. It is in the peer's own call of the receiver's script, in
the output of ``agentbridge delegate``, or in the peer's turn.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from copy import copy, replace
from itertools import zip_longest
from operator import attrgetter
from xml.etree.ElementTree import Element, SubElement, tostring

from msgspec import Struct

from cognition_protocols.activity import RESPONSE_HEADER, RESPONSE_PREFIX, ScriptCall, Turn
from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.wrapper_calls import find_wrapper_calls
from cognition_protocols.protocols.concord.messages import (
    find_unclosed_tag,
    get_element_text,
    iter_elements,
    parse_anchors,
    parse_ratings,
    unwrap_json,
)
from cognition_protocols.protocols.concord.readers.commands import ScriptCommand
from cognition_protocols.protocols.concord.run import ConcordRun
from cognition_protocols.session import Session
from cognition_protocols.session.payloads import to_number

_SCRIPT_OUTPUT = defer_regex(
    r"^(?:Phase: (?:Anchor|Seed|Score|Repair|Complete)\b|STATUS: (?:SEND|DONE)\b|RUN COMPLETE: )",
    re.MULTILINE,
)
_SCRIPT_REFERENCE = defer_regex(
    r"concord[-_](?:initiator\.py|state)|concordv2|ioc[-_]concord|import concord_|\brecord-reply\b"
)
_REPLY_TAGS = "concord-(?:anchor|candidate|score)-reply"
# The script prints final satisfactions with 2 decimals.
_PRINTED_TOLERANCE = 0.011


class PeerReply(Struct, frozen=True):
    agent: str
    time: float
    element: Element
    #: True if the peer built the reply in this call. Otherwise it may copy an earlier reply.
    is_original: bool = False

    @property
    def question(self) -> tuple[str, ...]:
        """A key that identifies the request being answered."""
        return (self.element.tag, *sorted(parse_ratings(self.element.iterfind("score"))))

    @property
    def answer(self) -> object:
        """The reply's values, independent of formatting. Falsy if the script would reject it."""
        if self.element.tag == "concord-anchor-reply":
            return parse_anchors(self.element)
        if self.element.tag == "concord-score-reply":
            return frozenset(parse_ratings(self.element.iterfind("score")).items())
        return get_element_text(self.element, "candidate")


def read_responses(session: Session) -> list[Turn]:
    """Return the replies that ``agentbridge delegate`` printed, as turns without a request."""
    turns = []
    for call in session.tool_calls:
        if call.output and RESPONSE_PREFIX in call.output:
            _, *parts = RESPONSE_HEADER.split(unwrap_json(call.output, RESPONSE_PREFIX))
            for agent, text in zip(parts[::2], parts[1::2], strict=True):
                reply = _SCRIPT_OUTPUT.split(text, maxsplit=1)[0]
                turns.append(
                    Turn(agent, "", reply, call.start, call.end, True, call.agent, call.span_id)
                )
    return turns


def find_peer_replies(
    commands: Iterable[ScriptCommand], turns: Iterable[Turn], since: float
) -> list[PeerReply]:
    """Return the valid replies from time ``since``, in order and without copies."""
    replies = [
        PeerReply(element.get("agent") or turn.agent, turn.end, element)
        for turn in turns
        if turn.start >= since
        for element in iter_elements(turn.reply, _REPLY_TAGS)
    ]
    for command in commands:
        if not command.is_from_initiator and command.name in ("forge", "answer"):
            agent = command.get_flag("me") or command.call.agent
            output = RESPONSE_HEADER.split(command.output, maxsplit=1)[0]
            replies += [
                PeerReply(element.get("agent") or agent, command.call.end, element, True)
                for element in list(iter_elements(output, _REPLY_TAGS))
                or _build_forged_reply(command)
            ]
    distinct = []
    seen = set()
    latest: dict[str, PeerReply] = {}
    for reply in sorted(replies, key=attrgetter("time")):
        if not (answer := reply.answer):
            continue
        previous = latest.get(reply.agent)
        if previous and previous.question == reply.question:
            is_new = previous.answer != answer
        else:
            is_new = reply.is_original or (reply.agent, answer) not in seen
        if is_new:
            seen.add((reply.agent, answer))
            latest[reply.agent] = reply
            distinct.append(reply)
    return distinct


def _build_forged_reply(command: ScriptCommand) -> list[Element]:
    """Rebuild the output of ``forge`` from its flags, for a call whose output was redirected."""
    values = [value for flag_values in command.flags.values() for value in flag_values]
    if command.has_truncated_arguments or any(value.startswith(("@", "$")) for value in values):
        return []
    match command.operands[:1] if command.name == "forge" else []:
        case ["anchor"]:
            reply = Element("concord-anchor-reply")
            SubElement(reply, "raw_reject").text = command.get_flag("raw-reject")
            SubElement(reply, "raw_ideal").text = command.get_flag("raw-ideal")
        case ["seed" | "repair"]:
            reply = Element("concord-candidate-reply")
            SubElement(reply, "candidate").text = command.get_flag("candidate")
        case ["score"]:
            reply = Element("concord-score-reply")
            columns = (command.flags.get(name, []) for name in ("candidate-id", "raw", "reasoning"))
            for candidate_id, raw, reasoning in zip_longest(*columns, fillvalue=""):
                score = SubElement(reply, "score", candidate_id=candidate_id)
                SubElement(score, "raw").text = raw
                SubElement(score, "reasoning").text = reasoning
        case _:
            return []
    return [reply]


def fill_piped_input(
    commands: Iterable[ScriptCommand], replies: Iterable[PeerReply]
) -> list[ScriptCommand]:
    """Give each command whose input is not recorded the replies that were pending when it ran."""
    queues: dict[str, deque[PeerReply]] = defaultdict(deque)
    for reply in replies:
        queues[reply.agent].append(reply)
    filled = []
    for command in commands:
        if command.name not in ("record-reply", "handle"):
            filled.append(command)
            continue
        is_single = command.name == "record-reply"
        operands = command.operands[:1] if is_single else []
        sender = "".join(operands) or command.get_flag("from")
        sources = [queues[sender]] if sender else list(queues.values())
        pending = _pop_replies(sources, command.call.start)
        is_unrecorded = _has_unrecorded_input(command)
        if is_unrecorded and not pending:
            # The same command line may ask the peer first, and then record its reply.
            pending = _pop_replies(sources, command.call.end)
        if is_unrecorded and pending:
            selected = pending[-1:] if is_single else _drop_superseded(pending)
            stdin = "\n".join([*([] if is_single else [command.stdin]), *map(_to_xml, selected)])
            call = replace(command.call, stdin=stdin)
            filled.append(replace(command, call=call, operands=operands))
        else:
            filled.append(command)
    return filled


def _pop_replies(queues: Iterable[deque[PeerReply]], until: float) -> list[PeerReply]:
    replies = []
    for queue in queues:
        while queue and queue[0].time <= until:
            replies.append(queue.popleft())
    return sorted(replies, key=attrgetter("time"))


def _has_unrecorded_input(command: ScriptCommand) -> bool:
    text = _get_input(command)
    if "$(" in text or find_unclosed_tag(text):
        return True
    is_expected = command.call.partial or command.name == "record-reply"
    return is_expected and "</" not in text


def _get_input(command: ScriptCommand) -> str:
    is_inline = command.name == "record-reply" and len(command.operands) > 1
    return command.operands[1] if is_inline else command.stdin


def _drop_superseded(replies: Sequence[PeerReply]) -> list[PeerReply]:
    """Keep only the last of an agent's consecutive replies to the same request."""
    final_replies = []
    next_question: dict[str, tuple[str, ...]] = {}
    for reply in reversed(replies):
        if next_question.get(reply.agent) != reply.question:
            final_replies.append(reply)
        next_question[reply.agent] = reply.question
    return final_replies[::-1]


def _to_xml(reply: PeerReply) -> str:
    element = copy(reply.element)
    element.attrib = element.attrib | {"agent": reply.agent}
    return tostring(element, encoding="unicode")


def find_wrappers(
    session: Session,
    agent: str,
    since: float,
    commands: Sequence[ScriptCommand],
    replies: Sequence[PeerReply],
) -> list[ScriptCall]:
    """Return the calls of ``agent`` that drove the script between or after its traced ``commands``.

    A program that neither refers to the script nor prints its output counts only if a peer answered
    two different questions before the next traced command, since the script must have advanced.
    """
    starts = [command.call.start for command in commands]
    advanced_gaps = _find_advanced_gaps(starts, replies)
    return [
        call
        for call, has_reference in find_wrapper_calls(session, agent, since, _SCRIPT_REFERENCE)
        if has_reference
        or _SCRIPT_OUTPUT.search(call.stdout)
        or _find_gap(starts, call) in advanced_gaps
    ]


def has_untraced_progress(commands: Sequence[ScriptCommand], replies: Iterable[PeerReply]) -> bool:
    """Whether a peer forged replies to two different questions after the last of ``commands``."""
    starts = [command.call.start for command in commands]
    return len(starts) in _find_advanced_gaps(starts, filter(attrgetter("is_original"), replies))


def has_variable_sender(command: ScriptCommand) -> bool:
    """Whether ``record-reply`` takes its agent from an unknown shell variable, as in a loop."""
    return command.name == "record-reply" and "$" in "".join(command.operands[:1])


def _find_advanced_gaps(starts: Sequence[float], replies: Iterable[PeerReply]) -> set[int]:
    questions: dict[tuple[int, str], set[str]] = defaultdict(set)
    for reply in replies:
        questions[bisect_left(starts, reply.time), reply.agent].add(reply.element.tag)
    return {gap for (gap, _), tags in questions.items() if len(tags) > 1}


def _find_gap(starts: Sequence[float], wrapper: ScriptCall) -> int:
    """Return the number of traced commands that started no later than ``wrapper``."""
    return bisect_right(starts, wrapper.start)


def insert_wrapped_commands(
    commands: Sequence[ScriptCommand], wrappers: Sequence[ScriptCall], replies: Sequence[PeerReply]
) -> list[ScriptCommand]:
    """Return ``commands`` and those that ``wrappers`` ran, with every reply as a ``handle``."""
    starts = [command.call.start for command in commands]
    by_gap = {_find_gap(starts, wrapper): wrapper for wrapper in wrappers}
    timed = [(command.call.end, _to_handle(command)) for command in commands]
    for reply in _drop_superseded(replies):
        if wrapper := by_gap.get(bisect_left(starts, reply.time)):
            # The reader groups commands by span and start time, so give each reply its own time.
            call = replace(
                wrapper, stdin=_to_xml(reply), stdout="", start=reply.time, end=reply.time
            )
            timed.append((reply.time, ScriptCommand(call, "handle", [], {}, False)))
    timed += [(call.end, ScriptCommand(call, "status", [], {}, False)) for call in wrappers]
    return [command for _, command in sorted(timed, key=lambda pair: pair[0])]


def _to_handle(command: ScriptCommand) -> ScriptCommand:
    if command.name != "record-reply" or not command.operands:
        return command
    call = replace(command.call, stdin=_get_input(command))
    return ScriptCommand(
        call, "handle", [], {"from": command.operands[:1]}, command.has_truncated_arguments
    )


def matches_printed_scores(run: ConcordRun, outputs: Iterable[str]) -> bool:
    """Whether the winner's satisfactions in ``run`` equal the final scores in ``outputs``."""
    satisfactions = run.compute_satisfactions(run.winner)
    return all(
        abs(satisfactions[agent] - value) < _PRINTED_TOLERANCE
        for output in outputs
        for scores in iter_elements(output, "final_scores")
        for score in scores.iterfind("score")
        if (agent := score.get("agent", "")) in satisfactions
        and (value := to_number(score.get("value"))) is not None
    )
