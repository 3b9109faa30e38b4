"""Reads G1 runs, which use ``record-reply``. The script prints each phase, so none is replayed."""

import re

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.protocols.concord.messages import (
    build_listed_candidate,
    format_candidate_id,
    get_element_number,
    get_element_text,
    iter_elements,
    parse_decision,
    parse_ratings,
)
from cognition_protocols.protocols.concord.readers.commands import ScriptCommand, open_run
from cognition_protocols.protocols.concord.run import Anchors, ConcordRun, Repair, Stage

PHASE_PATTERN = defer_regex(
    r"^Phase: (?P<phase>anchor|seed|score|repair|complete)\b\W{0,9}(?P<outcome>\w*)",
    re.MULTILINE | re.IGNORECASE,
)

DEFAULT_BUDGET = 10
_STAGES: dict[str, Stage] = {
    "anchor": "anchors",
    "seed": "seeds",
    "score": "scores",
    "repair": "repair",
    "complete": "after",
}


def read_g1_run(opening: ScriptCommand, later: list[ScriptCommand]) -> ConcordRun:
    reader = _G1Reader(open_run("G1", opening, later, DEFAULT_BUDGET))
    for command in later:
        reader.read_command(command)
    reader.run.replies_hidden |= reader.run.progress_hidden
    return reader.run


class _G1Reader:
    def __init__(self, run: ConcordRun) -> None:
        self.run = run
        self._phase = "anchor"
        #: Proposal texts by candidate id, used if the request that lists them is truncated.
        self._proposal_texts: dict[str, str] = {}

    def read_command(self, command: ScriptCommand) -> None:
        run = self.run
        phase_match = PHASE_PATTERN.search(command.output)
        if command.is_truncated and command.name != "status" and not run.outcome:
            run.replies_hidden = True
            run.progress_hidden |= phase_match is None
        if command.name == "record-reply" and command.operands:
            self._record_reply(command)
        elif command.name == "mark-missing" and len(command.operands) > 1:
            agent, candidate = command.operands[:2]
            if agent in run.roster:
                self._add_candidate(candidate)
                run.ratings[candidate][agent] = None
        if phase_match:
            self._enter_phase(phase_match["phase"].lower(), command)
        if phase_match and self._phase == "complete":
            self._record_ending(phase_match["outcome"], command)

    def _record_reply(self, command: ScriptCommand) -> None:
        run, (agent, *inline) = self.run, command.operands
        if agent not in run.roster:
            return
        text = inline[0] if inline else command.stdin
        run.replies_hidden |= not text.strip() or text.startswith("@")
        # An agent may resend its anchors in any phase.
        if "<raw_reject" in text or self._phase == "anchor":
            reject = get_element_number(next(iter_elements(text, "raw_reject"), None))
            ideal = get_element_number(next(iter_elements(text, "raw_ideal"), None))
            if reject is not None and ideal is not None:
                run.anchors[agent] = Anchors(reject, ideal)
            elif not run.replies_hidden:
                run.anchors.setdefault(agent, Anchors())
        elif self._phase == "score" or ("<score " in text and "<candidate>" not in text):
            self._record_scores(agent, text, overwrite="overwrite" in command.flags)
        elif self._phase in ("seed", "repair"):
            proposal = get_element_text(next(iter_elements(text, "candidate"), None))
            self._proposal_texts[format_candidate_id(agent, len(run.repairs))] = proposal
            if repair := run.awaited_repair:
                repair.agent, repair.answered = agent, True
            else:
                run.seeded.add(agent)

    def _record_scores(self, agent: str, text: str, overwrite: bool) -> None:
        ratings = parse_ratings(iter_elements(text, "score"))
        # The script accepted this reply, so it must have contained scores.
        self.run.replies_hidden |= not ratings
        for candidate, rating in ratings.items():
            self._add_candidate(candidate)
            if overwrite or agent not in self.run.ratings[candidate]:
                self.run.ratings[candidate][agent] = rating

    def _add_candidate(self, candidate: str, text: str = "") -> None:
        text = text or self._proposal_texts.get(candidate, "")
        self.run.add_candidate(build_listed_candidate(candidate, text, len(self.run.repairs)))

    def _enter_phase(self, phase: str, command: ScriptCommand) -> None:
        run = self.run
        if phase == "repair" != self._phase and command.name != "status":
            run.repairs.append(
                Repair("mark-missing" if command.name == "mark-missing" else "scores")
            )
        if phase == "score":
            for element in iter_elements(command.output, "candidate"):
                if candidate := element.get("id"):
                    self._add_candidate(candidate, get_element_text(element, "text"))
        self._phase = phase
        stage = "repair" if phase == "score" and run.repairs else _STAGES[phase]
        run.start_stage(command.call.end, stage)

    def _record_ending(self, outcome: str, command: ScriptCommand) -> None:
        run = self.run
        stated_outcome = get_element_text(next(iter_elements(command.output, "outcome"), None))
        run.outcome = parse_decision(outcome) or parse_decision(stated_outcome) or run.outcome
        winner = get_element_text(next(iter_elements(command.output, "winning_candidate_id"), None))
        run.winner = winner or run.winner
        run.progress_hidden |= run.outcome is None
        run.replies_hidden |= command.is_truncated and not run.winner
