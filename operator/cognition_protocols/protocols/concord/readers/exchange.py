"""Reads a run from the XML messages between agents, which are the only record of a G0 run.

The messages may omit the budget and eps, so the run is not replayed. Repairs are counted from the
requests, and the outcome is the one that the initiator announces.
"""

from collections.abc import Callable
from copy import replace
from functools import partial
from operator import itemgetter
from xml.etree.ElementTree import Element

from cognition_protocols.activity import Turn
from cognition_protocols.protocols.concord.messages import (
    apply_candidate_schema,
    build_listed_candidate,
    find_unclosed_tag,
    format_candidate_id,
    get_element_text,
    iter_elements,
    parse_anchors,
    parse_count,
    parse_decision,
    parse_fraction,
    parse_ratings,
    parse_rule_params,
)
from cognition_protocols.protocols.concord.readers.commands import ScriptCommand, parse_rules
from cognition_protocols.protocols.concord.run import (
    Candidate,
    ConcordRun,
    Repair,
    Rules,
    parse_round_number,
)

_ENDINGS = "concord-commit|concord-certificate"
_REQUESTS = f"concord-anchor|concord-propose-seed|concord-score|concord-repair|{_ENDINGS}"
_REQUEST_PARTS = (
    "satisfaction_threshold|params|candidate_schema|candidate|outcome|winning_candidate_id"
)
_PROPOSALS = ("concord-candidate-reply", "concord-repair-reply")
_MAX_ROUNDS = 10_000


def read_exchange_run(
    opening: ScriptCommand | None,
    commands: list[ScriptCommand],
    turns: list[Turn],
    initiators: set[str],
) -> ConcordRun | None:
    """Return the last run, or ``None`` if there is no request to an agent and no reply."""
    start_time = opening.call.start if opening else 0.0
    rules = parse_rules(opening, commands, None) if opening else Rules(None, budget=None)
    if opening and opening.get_flag("threshold") is None:
        rules = replace(rules, threshold=None)
    reader = _ExchangeReader(rules)
    if opening:
        reader.run.start_stage(start_time, "anchors")
    events: list[tuple[float, Callable[[], None]]] = []
    initiator_turns: list[Turn] = []
    for turn in turns:
        if turn.agent in initiators and not turn.delegated:
            initiator_turns.append(turn)
        elif turn.start >= start_time:
            events.append((turn.start, partial(reader.handle_request, turn)))
            events.append((turn.end, partial(reader.handle_reply, turn)))
    # The initiator's own turn spans the whole run, and may quote any agent's messages.
    for turn in initiator_turns:
        open_ended = turn is initiator_turns[-1] and turn.end == turn.start
        end = max(other.end for other in turns) if open_ended else turn.end
        events.append((end, partial(reader.handle_output, turn.reply, end)))
    for command in commands:
        events.append(
            (command.call.end, partial(reader.handle_output, command.output, command.call.end))
        )
    for time, handle_event in sorted(events, key=itemgetter(0)):
        if time >= start_time:
            handle_event()
    return reader.finalize_run()


class _ExchangeReader:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._reset_run()

    def _reset_run(self) -> None:
        self.run = ConcordRun("messages", self._rules, {})
        #: Proposals that are not yet listed for scoring. A retry overwrites its entry.
        self._drafts: dict[str, Candidate] = {}
        #: The candidates that were added to the pool since the last repair request.
        self._round_candidates: list[str] = []
        self._is_truncated = False

    def handle_request(self, turn: Turn) -> None:
        if (message := self._parse_last_request(turn.request)) is None:
            return
        if message.tag == "concord-anchor" and (self.run.outcome or turn.agent in self.run.seeded):
            self._reset_run()
        run = self.run
        if message.tag in _ENDINGS.split("|"):
            self._record_ending(message, turn.start)
        if run.outcome:
            return
        self._update_rules(message)
        if message.tag in ("concord-anchor", "concord-propose-seed", "concord-score"):
            self._add_agent(turn.agent, turn.start)
            self._is_truncated |= not turn.reply
        if message.tag == "concord-score":
            for element in message.iterfind(".//candidate[@id]"):
                self._infer_repair(element.get("id", ""))
                self._add_candidate(element.get("id", ""), get_element_text(element, "text"))
        elif message.tag == "concord-repair" and self._round_candidates:
            self._open_repair(turn.agent)
        self._start_stage(message.tag, turn.start)

    def handle_reply(self, turn: Turn) -> None:
        if self.run.outcome:
            return
        self._is_truncated |= bool(find_unclosed_tag(turn.reply))
        for reply in iter_elements(turn.reply):
            author = reply.get("agent") or turn.agent
            if reply.tag == "concord-anchor-reply" and (anchors := parse_anchors(reply)):
                self._add_agent(author, turn.start)
                self.run.anchors.setdefault(author, anchors)
            elif author not in self.run.roster:
                continue
            elif reply.tag in _PROPOSALS and (text := get_element_text(reply, "candidate")):
                self._record_proposal(author, reply.get("id", ""), text, turn.start)
            elif reply.tag == "concord-score-reply":
                self._record_scores(author, reply, turn.start)

    def handle_output(self, text: str, time: float) -> None:
        for message in iter_elements(text, _ENDINGS):
            self._record_ending(message, time)

    def finalize_run(self) -> ConcordRun | None:
        run = self.run
        if not run.roster:
            return None
        proposed = {(candidate.proposer, candidate.round) for candidate in run.candidates.values()}
        for draft in self._drafts.values():
            if (draft.proposer, draft.round) not in proposed:
                run.add_candidate(draft)
        if self._is_truncated and (run.has_missing_data or not run.finished):
            run.replies_hidden = run.progress_hidden = True
        elif run.finished and not run.candidates:
            # Only the ending is in XML; the other messages used an unrecorded channel.
            run.replies_hidden = run.progress_hidden = True
        return run

    def _parse_last_request(self, text: str) -> Element | None:
        """Return the last request in ``text``, or the complete children of a truncated one.

        Earlier requests are conversation history.
        """
        if complete_requests := list(iter_elements(text, _REQUESTS)):
            return complete_requests[-1]
        if not (opening := find_unclosed_tag(text, _REQUESTS)):
            return None
        self._is_truncated = True
        partial_request = Element(opening["name"])
        partial_request.extend(iter_elements(text[opening.end() :], _REQUEST_PARTS))
        return partial_request

    def _add_agent(self, agent: str, time: float) -> None:
        self.run.roster.setdefault(agent, len(self.run.roster))
        if not self.run.stage_starts:
            self.run.start_stage(time, "anchors")

    def _start_stage(self, request: str, time: float) -> None:
        """Start a stage at its first request, even if the previous stage has missing replies."""
        if self.run.repairs:
            self.run.start_stage(time, "repair")
        elif request == "concord-propose-seed":
            self.run.start_stage(time, "seeds")
        elif request == "concord-score":
            self.run.start_stage(time, "scores")

    def _update_rules(self, request: Element) -> None:
        run = self.run
        if (
            threshold := parse_fraction(get_element_text(request, "satisfaction_threshold"))
        ) is not None:
            run.rules = replace(run.rules, threshold=threshold)
        run.rules = replace(run.rules, **parse_rule_params(request.find("params")))
        if schema := get_element_text(request, "candidate_schema"):
            run.rules = apply_candidate_schema(run.rules, schema)

    def _add_candidate(self, candidate: str, text: str) -> None:
        if candidate not in self.run.candidates:
            self.run.add_candidate(build_listed_candidate(candidate, text, len(self.run.repairs)))
            self._round_candidates.append(candidate)

    def _infer_repair(self, candidate: str) -> None:
        """Infer a repair from the id ``candidate``, since a repair request may be plain text."""
        run, proposer = self.run, candidate.partition("-")[2]
        if candidate in run.candidates or not (number := parse_round_number(candidate)):
            return
        if number > len(run.repairs) and self._round_candidates:
            self._open_repair(proposer)
        if number == len(run.repairs) and (repair := run.awaited_repair):
            repair.agent, repair.answered = proposer, True

    def _open_repair(self, agent: str) -> None:
        run = self.run
        # If scores are absent, the initiator can only have continued by marking them missing.
        has_missing_scores = any(
            len(run.ratings[candidate_id]) < len(run.roster)
            for candidate_id in self._round_candidates
        )
        run.repairs.append(Repair("mark-missing" if has_missing_scores else "scores", agent))
        self._round_candidates = []

    def _record_proposal(self, author: str, stated_id: str, text: str, request_time: float) -> None:
        run = self.run
        if parse_round_number(stated_id) > len(run.repairs) and self._round_candidates:
            self._open_repair(author)
        candidate = stated_id or format_candidate_id(author, len(run.repairs))
        self._drafts[candidate] = Candidate(candidate, author, text, parse_round_number(candidate))
        if parse_round_number(candidate) and (repair := run.awaited_repair):
            repair.agent, repair.answered = author, True
        elif not parse_round_number(candidate):
            run.seeded.add(author)
        self._start_stage("concord-propose-seed", request_time)

    def _record_scores(self, author: str, reply: Element, request_time: float) -> None:
        run, ratings = self.run, parse_ratings(reply.iterfind("score"))
        # A reply with an unknown id is rejected entirely, and requested again.
        if not all(
            candidate_id in run.candidates or candidate_id in self._drafts
            for candidate_id in ratings
        ):
            return
        for candidate, rating in ratings.items():
            if candidate not in run.candidates:
                self._add_candidate(candidate, self._drafts[candidate].text)
            run.ratings[candidate].setdefault(author, rating)
        self._start_stage("concord-score", request_time)

    def _record_ending(self, message: Element, time: float) -> None:
        run = self.run
        if not (outcome := parse_decision(get_element_text(message, "outcome"))):
            return
        winner_element = message.find("winner")
        winner = "" if winner_element is None else winner_element.get("id", "")
        winner = winner or get_element_text(message, "winning_candidate_id")
        is_id = winner in run.candidates or winner.startswith("seed-") or parse_round_number(winner)
        if winner and run.candidates and not is_id:
            return
        run.outcome, run.winner = outcome, winner or run.winner
        run.start_stage(time, "after")
        for score in message.iterfind("*/score[@agent]"):
            if (agent := score.get("agent", "")) not in run.roster:
                # The agent took part without a recorded delegation, as an initiator can.
                run.roster[agent] = len(run.roster)
                run.replies_hidden = True
        if (state := message.find("state")) is not None:
            self._apply_certificate(state)

    def _apply_certificate(self, state: Element) -> None:
        run = self.run
        threshold = parse_fraction(state.get("satisfaction-threshold"))
        run.rules = replace(
            run.rules,
            threshold=run.rules.threshold if threshold is None else threshold,
            budget=parse_count(state.get("budget")),
        )
        unrecorded_count = min(parse_count(state.get("rounds")) or 0, _MAX_ROUNDS) - len(
            run.repairs
        )
        run.repairs += [Repair(answered=True) for _ in range(unrecorded_count)]
        run.replies_hidden |= unrecorded_count > 0
