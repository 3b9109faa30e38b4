"""Reads G2 runs, which use ``handle``. The script prints only the end, so replies are replayed.

The script prints ``NOT RECORDED:`` when it rejects a reply, in an undocumented format. A candidate
of that call counts as rejected if the notice names it or its author, if it is not an allowed option
or a requested repair, or if it is the only reply.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from xml.etree.ElementTree import Element

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.protocols.concord.engine import RunReplayer
from cognition_protocols.protocols.concord.messages import (
    format_candidate_id,
    get_element_text,
    iter_elements,
    parse_anchors,
    parse_decision,
    parse_ratings,
)
from cognition_protocols.protocols.concord.readers.commands import (
    NOT_RECORDED,
    ScriptCommand,
    open_run,
)
from cognition_protocols.protocols.concord.readers.g1 import PHASE_PATTERN
from cognition_protocols.protocols.concord.run import (
    Candidate,
    ConcordRun,
    RunOutcome,
    parse_round_number,
)

_STATE_ID = defer_regex(r"concord-state-([0-9a-f]{1,32})\.json")
_AUTHOR = defer_regex(r"^[ \t]*+--- from:(.*)$", re.MULTILINE)
_COMPLETE = defer_regex(r"^RUN COMPLETE: outcome (\w+)", re.MULTILINE)
_WINNER = defer_regex(r"^Winning candidate (.{1,200}?)(?: \(proposed by|\r?\n)", re.MULTILINE)
_COMMITTED_WINNER = defer_regex(r"<winning_candidate_id>([^<\s]{1,200})<")
_WORD = defer_regex(r"[\w-]+")
_NINTH_REPAIR = defer_regex(r"""\bid=["']r9-""")


def read_g2_run(opening: ScriptCommand, later: list[ScriptCommand]) -> ConcordRun:
    # The default budget changed from 10 to 8 within G2. A ninth repair implies the older script.
    is_older_script = any(_NINTH_REPAIR.search(command.stdin) for command in later)
    return replay_commands(
        open_run("G2", opening, later, 10 if is_older_script else 8), opening, later
    )


def replay_commands(
    run: ConcordRun, opening: ScriptCommand, later: list[ScriptCommand]
) -> ConcordRun:
    """Apply the replies in the ``later`` commands to ``run``, which ``opening`` started."""
    reader = _G2Reader(run, parse_state_id(opening.output))
    for _, call_commands in groupby(later, key=attrgetter("call.span_id", "call.start")):
        reader.read_call(list(call_commands))
    if run.has_missing_data or not reader.is_fully_replayed:
        is_truncated = any(command.is_truncated for command in (opening, *later))
        # The script finishes only complete runs, so it received replies that were not recorded.
        run.replies_hidden = is_truncated or (run.finished and run.has_missing_data)
        run.progress_hidden = is_truncated or run.has_missing_round
    return run


def parse_state_id(text: str) -> str | None:
    """Return the id in a state file's name, or ``None`` if the initiator chose a custom name."""
    match = _STATE_ID.search(text)
    return match[1] if match else None


class _G2Reader:
    def __init__(self, run: ConcordRun, state: str | None) -> None:
        self.is_fully_replayed = False
        self._run, self._replay, self._state = run, RunReplayer(run), state

    def read_call(self, commands: list[ScriptCommand]) -> None:
        """Read the ``commands`` of one tool call, whose output cannot be reliably separated."""
        run, replay = self._run, self._replay
        was_finished, repairs = run.finished, len(run.repairs)
        for command in commands:
            if command.name == "handle" and not run.finished:
                self._apply_replies(command)
            elif command.name == "mark-missing" and len(command.operands) > 1:
                replay.mark_missing(*command.operands[:2])
                replay.decide_rounds("mark-missing")
        self.is_fully_replayed |= run.finished and not was_finished
        output = "\n".join(command.output for command in commands)
        if outcome := parse_outcome(output):
            if run.awaited_repair and len(run.repairs) > repairs:
                # The script ended the run instead of requesting this repair.
                run.repairs.pop()
            winner = _WINNER.search(output) or _COMMITTED_WINNER.search(output)
            replayed = run.outcome, run.winner
            replay.set_outcome(outcome, winner[1] if winner else "")
            self.is_fully_replayed &= replayed == (run.outcome, run.winner)
        run.start_stage(commands[-1].call.end)

    def _apply_replies(self, command: ScriptCommand) -> None:
        replies = list(self._iter_replies(command))
        proposals = []
        for author, reply in replies:
            if reply.tag == "concord-anchor-reply" and (anchors := parse_anchors(reply)):
                self._replay.add_anchors(author, anchors)
            elif reply.tag == "concord-score-reply":
                self._replay.add_ratings(author, parse_ratings(reply.iterfind("score")))
            elif reply.tag == "concord-candidate-reply":
                proposals.append((author, reply))
        rejections = _RejectionFilter(self._run, command, is_only_reply=len(replies) == 1)
        for author, reply in proposals:
            stated_id = reply.get("id", "").strip()
            if parse_round_number(stated_id) or (not stated_id and author in self._run.seeded):
                # The scores in this call may trigger the repair that this proposal answers.
                self._replay.decide_rounds()
            candidate = self._build_candidate(
                stated_id, author, get_element_text(reply, "candidate")
            )
            if candidate and not rejections.is_rejected(candidate):
                self._replay.add_proposal(candidate)
        self._replay.decide_rounds()

    def _iter_replies(self, command: ScriptCommand) -> Iterator[tuple[str, Element]]:
        parts = [command.get_flag("from") or "", *_AUTHOR.split(command.stdin)]
        for sender, text in zip(parts[::2], parts[1::2], strict=True):
            for reply in iter_elements(text):
                author = reply.get("agent") or sender.strip()
                is_same_run = self._state is None or reply.get("state", self._state) == self._state
                if is_same_run and author in self._run.roster and reply.tag.endswith("-reply"):
                    yield author, reply

    def _build_candidate(self, stated_id: str, author: str, text: str) -> Candidate | None:
        repair = self._run.awaited_repair
        if not text or (not stated_id and repair and repair.agent != author):
            return None
        candidate_id = stated_id or format_candidate_id(
            author, len(self._run.repairs) if repair else 0
        )
        return Candidate(candidate_id, author, text, parse_round_number(candidate_id))


class _RejectionFilter:
    """Identifies the candidates of one call that the script rejected."""

    def __init__(self, run: ConcordRun, command: ScriptCommand, is_only_reply: bool) -> None:
        notices = NOT_RECORDED.findall(command.output)
        self._run = run
        self._has_notices = bool(notices)
        self._rejects_all = self._has_notices and is_only_reply
        self._is_truncated = command.is_truncated
        self._rejected_agents: set[str] = set()
        for notice in notices:
            words = _WORD.findall(notice)
            if not any("score" in word or "anchor" in word for word in words):
                self._rejected_agents.update(self._find_agents(words)[:1])
        self._options = set()
        if self._has_notices or self._is_truncated:
            self._options = {" ".join(option.casefold().split()) for option in run.rules.options}

    def is_rejected(self, candidate: Candidate) -> bool:
        if self._rejects_all or candidate.proposer in self._rejected_agents:
            return True
        if self._options and candidate.text.casefold() not in self._options:
            return True
        repair = self._run.awaited_repair
        was_requested = repair is not None and repair.agent == candidate.proposer
        return self._has_notices and candidate.round > 0 and not was_requested

    def _find_agents(self, words: list[str]) -> list[str]:
        """Return the agents that ``words`` refer to, by name or by candidate id."""
        names = (
            word.partition("-")[2] if word.startswith("seed-") or parse_round_number(word) else word
            for word in words
        )
        return [name for name in names if name in self._run.roster]


def parse_outcome(output: str) -> RunOutcome | None:
    """Return the outcome that the script announced in ``output``, if any."""
    if match := _COMPLETE.search(output):
        return parse_decision(match[1])
    status = PHASE_PATTERN.search(output)
    return parse_decision(status["outcome"]) if status else None
