"""Links each phase, score and metric of a CONCORD run to its calls.

A message is recorded several times: as its author's output, and wherever it was forwarded. A copy
counts only if its value equals the run's, so a rejected reply is never linked.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any
from xml.etree.ElementTree import Element

from cognition_protocols.activity import SegmentBoundary, group_calls_by_label
from cognition_protocols.activity.provenance import (
    EvidenceLink,
    PhaseSpans,
    PhaseStatus,
    Provenance,
    SpanReference,
    to_references,
)
from cognition_protocols.base.formatting import truncate_line
from cognition_protocols.protocols.concord.engine import list_incumbents
from cognition_protocols.protocols.concord.messages import (
    get_element_text,
    iter_elements,
    parse_rating,
    unwrap_message,
)
from cognition_protocols.protocols.concord.profile import (
    MAX_AGENTS,
    has_hidden_scores,
    select_displayed_candidates,
)
from cognition_protocols.protocols.concord.readers import list_unwrapped_turns, read_run
from cognition_protocols.protocols.concord.readers.commands import list_script_commands
from cognition_protocols.protocols.concord.run import ConcordRun, Stage
from cognition_protocols.session import Session
from cognition_protocols.session.payloads import to_list, to_object, to_text


class EvidenceIndex:
    def __init__(self, session: Session, run: ConcordRun) -> None:
        self._run = run
        #: Keyed by (candidate, agent). The agent's own calls come first.
        self.scores: dict[tuple[str, str], list[SpanReference]] = defaultdict(list)
        self.proposals: dict[str, list[SpanReference]] = defaultdict(list)
        self._ids_by_proposal: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._listings: dict[str, SpanReference] = {}
        for candidate in run.candidates.values():
            self._ids_by_proposal[candidate.proposer, candidate.text].append(candidate.id)
        start_time = run.stage_starts[0][0] if run.stage_starts and session.start else 0.0
        for span_id, end, speaker, text in _iter_texts(session):
            if end >= start_time and ("<score" in text or "<candidate" in text):
                self._index_text(span_id, speaker, text)
        # A plain-text proposal appears only where the script lists it for scoring.
        for candidate_id, reference in self._listings.items():
            self.proposals.setdefault(candidate_id, [reference])
        agent_by_span = {call.span_id: call.agent for call in session.calls}
        for (_, agent), references in self.scores.items():
            references.sort(key=lambda reference: agent_by_span.get(reference.span_id) != agent)
        for proposal_id, references in self.proposals.items():
            proposer = run.candidates[proposal_id].proposer
            references.sort(key=lambda reference: agent_by_span.get(reference.span_id) != proposer)

    def _index_text(self, span_id: str, speaker: str, text: str) -> None:
        bare_elements = (*iter_elements(text, "score"), *iter_elements(text, "candidate"))
        for part in bare_elements:
            if (candidate_id := part.get("id", "")) in self._run.candidates:
                self._listings.setdefault(
                    candidate_id, SpanReference(span_id, get_element_text(part, "text"))
                )
        for message in list(iter_elements(text)) or [_wrap_in_message(bare_elements)]:
            author = message.get("agent") or message.get("from") or speaker
            for proposal in message.iterfind("proposal"):
                self._index_score(span_id, author, proposal.get("id", ""), proposal.find("score"))
            for score in message.iterfind("score"):
                self._index_score(span_id, author, score.get("candidate_id", "").strip(), score)
            proposal_text = get_element_text(message, "candidate") or get_element_text(
                message, "proposal/candidate"
            )
            for candidate in (
                self._ids_by_proposal.get((author, proposal_text), ()) if proposal_text else ()
            ):
                stated_id = message.get("id") or next(
                    (p.get("id") for p in message.iter("proposal")), ""
                )
                if not stated_id or stated_id == candidate:
                    self.proposals[candidate].append(SpanReference(span_id, proposal_text))

    def _index_score(
        self, span_id: str, author: str, candidate: str, score: Element | None
    ) -> None:
        rating = parse_rating(score)
        if rating and rating == self._run.ratings.get(candidate, {}).get(author):
            self.scores[candidate, author].append(SpanReference(span_id, rating.reasoning))


def _wrap_in_message(parts: tuple[Element, ...]) -> Element:
    """Wrap ``parts`` in a message, because G1's script also accepts replies without one."""
    message = Element("concord-reply")
    message.extend(parts)
    return message


def _iter_texts(session: Session) -> Iterator[tuple[str, float, str, str]]:
    for turn in list_unwrapped_turns(session):
        yield turn.span_id, turn.end, turn.agent, turn.reply
    for call in session.llm_calls:
        yield call.span_id, call.end, call.agent, unwrap_message(call.output or "")
    for command in list_script_commands(session):
        if command.is_accepted:
            has_agent_operand = command.name == "record-reply" and command.operands
            author = (
                command.operands[0]
                if has_agent_operand
                else command.get_flag("from") or command.call.agent
            )
            for text in (*command.operands[1:], command.stdin, command.output):
                yield command.call.span_id, command.call.end, author, text


_STAGE_TITLES: dict[Stage, str] = {"anchors": "Anchors", "seeds": "Seeds", "scores": "Scores"}
_STAGE_METRICS: dict[Stage, tuple[str, str]] = {
    "before": ("ConcordTokensBeforeConcord", "before the run began"),
    "anchors": ("ConcordTokensAnchors", "while anchors were due"),
    "seeds": ("ConcordTokensSeeds", "while seeds were due"),
    "scores": ("ConcordTokensScores", "while the seeds were scored"),
    "repair": ("ConcordTokensRepair", "during repairs"),
    "after": ("ConcordTokensAfterCommit", "after the run ended"),
}


def find_provenance(session: Session, details: Mapping[str, Any]) -> Provenance:
    """Return the run's provenance. ``details`` holds each scored metric's JSON details."""
    run = session.derive(read_run)
    sources = EvidenceIndex(session, run)
    provenance = Provenance(_build_phases(session, run))
    ending = _build_ending_link(session, run)
    _add_score_links(provenance, run, sources, ending)
    _add_token_links(provenance, run)
    provenance.link_metrics(ending, "ConcordReachedEnd", "ConcordAllSteps")
    repairs = [item.id for item in run.candidates.values() if item.round]
    proposed = [reference for item in repairs for reference in sources.proposals[item]]
    provenance.link_metrics(
        EvidenceLink("The repairs that were proposed", proposed) if proposed else ending,
        *("ConcordRounds", "ConcordRepairRounds", "ConcordBudgetUsed"),
    )
    mark_missing_calls = to_references(
        c.call for c in list_script_commands(session) if c.name == "mark-missing"
    )
    provenance.link_metrics(
        EvidenceLink("Where a score was given up on", mark_missing_calls)
        if mark_missing_calls
        else ending,
        "ConcordRepairsAfterMarkMissing",
    )
    _add_judged_links(provenance, run, sources, details)
    return provenance


def _build_phases(session: Session, run: ConcordRun) -> list[PhaseSpans]:
    """Assign calls to phases by end time, consistent with token attribution."""
    if run.progress_hidden or not session.start or not run.stage_starts:
        return []
    boundaries = [
        SegmentBoundary(time, stage if stage in _STAGE_TITLES else None)
        for time, stage in run.stage_starts
        if stage != "repair"
    ]
    phase_labels: dict[str, tuple[str, int]] = {
        stage: (title, 0) for stage, title in _STAGE_TITLES.items()
    }
    if run.source == "G3":
        phase_labels["anchors"] = "Anchors and seeds", 0
    for number, repair in enumerate(run.repairs, 1):
        if repair.start_time is not None:
            by = f" by {truncate_line(repair.agent)}" if repair.agent else ""
            phase_labels[f"repair-{number}"] = f"Repair {number}{by}", number
            boundaries.append(SegmentBoundary(repair.start_time, f"repair-{number}"))
    # A script call ends the phase whose replies it processed, so it belongs to that phase.
    start_time = run.stage_starts[0][0]
    boundaries = [
        boundary._replace(exclusive=boundary.time > start_time) for boundary in boundaries
    ]
    calls_by_phase = group_calls_by_label(
        [call for call in session.calls if call.start >= start_time], boundaries, by="end"
    )
    reached = [key for key in phase_labels if calls_by_phase.get(key)]
    last_status: PhaseStatus = "done" if run.finished else "unfinished"
    return [
        PhaseSpans(
            key,
            phase_labels[key][0],
            last_status if key == reached[-1] else "done",
            to_references(calls_by_phase[key]),
            phase_labels[key][1] + 1,
        )
        for key in reached
    ]


def _build_ending_link(session: Session, run: ConcordRun) -> EvidenceLink:
    """Link the run's last command, and the last turns of the agents that it waited for."""
    initiator_calls = [
        command.call for command in list_script_commands(session) if command.is_from_initiator
    ]
    turns = list_unwrapped_turns(session)
    if run.outcome:
        end_time = next((time for time, stage in run.stage_starts if stage == "after"), None)
        final_calls = [call for call in initiator_calls if call.end == end_time][-1:]
        final_turns = [turn for turn in turns if end_time in (turn.start, turn.end)][-1:]
        return EvidenceLink(
            "Where the run ended", to_references(final_calls or final_turns or initiator_calls[-1:])
        )
    latest = {turn.agent: turn for turn in turns}
    awaited_turns = [latest[agent] for agent in run.awaited_input[1] if agent in latest]
    # An agent's reply to the last request is the most relevant, so it comes first if it exists.
    recent_turns = [
        turn
        for turn in awaited_turns
        if not initiator_calls or turn.start >= initiator_calls[-1].start
    ]
    return EvidenceLink(
        "The run's last command, and the last turn of each agent that it waited for",
        to_references([*recent_turns, *initiator_calls[-1:], *awaited_turns]),
    )


def _add_score_links(
    provenance: Provenance, run: ConcordRun, sources: EvidenceIndex, ending: EvidenceLink
) -> None:
    def get_score_references(pairs: Iterable[tuple[str, str]]) -> list[SpanReference]:
        return [reference for pair in pairs for reference in sources.scores[pair]]

    for candidate in select_displayed_candidates(run):
        name = truncate_line(candidate.id)
        provenance.links[f"candidate/{name}"] = EvidenceLink(
            f"The proposal {name}", sources.proposals[candidate.id]
        )
        for agent in islice(run.roster, MAX_AGENTS):
            provenance.links[f"score/{name}/{truncate_line(agent)}"] = EvidenceLink(
                f"How {truncate_line(agent)} scored {name}", sources.scores[candidate.id, agent]
            )
    leader = run.winner or next(reversed(list_incumbents(run)), "")
    values = run.compute_satisfactions(leader)
    ranked = [(leader, agent) for agent in sorted(values, key=values.__getitem__)]
    leader_scores = EvidenceLink(
        f"The scores of {truncate_line(leader)}, the lowest first", get_score_references(ranked)
    )
    provenance.link_metrics(leader_scores, "ConcordMeanSatisfaction", "ConcordOutcomeSatisfied")
    provenance.link_metrics(leader_scores, "ConcordSatisfiedAgents")
    agent_clause = "".join(f", from {truncate_line(agent)}" for _, agent in ranked[:1])
    lowest_score = EvidenceLink(
        f"The lowest score of {truncate_line(leader)}{agent_clause}",
        get_score_references(ranked[:1]),
    )
    provenance.link_metrics(lowest_score, "ConcordWorstOffSatisfaction", "ConcordWorstOffAboveTau")
    # If scores are missing, the lowest recorded one may belong to a satisfied agent.
    all_known = not (run.has_score_marked_missing or has_hidden_scores(run))
    decided = run.finished and lowest_score.calls and all_known
    provenance.links["verdict"] = (
        EvidenceLink(
            f"{lowest_score.title}, and where the run ended", [*lowest_score.calls, *ending.calls]
        )
        if decided
        else ending
    )
    provenance.link_metrics(provenance.links["verdict"], "ConcordCommitted")
    all_scores = EvidenceLink("Every score", list(chain.from_iterable(sources.scores.values())))
    provenance.link_metrics(all_scores, "ConcordUsedAllCandidates", "ConcordSelfPreferenceGap")
    provenance.link_metrics(all_scores, "ConcordScoreFair", "ConcordUnfairScoreShare")


def _add_token_links(provenance: Provenance, run: ConcordRun) -> None:
    cost = run.usage
    provenance.link_metrics(
        EvidenceLink("Every model call", to_references(run.llm_calls)), "ConcordRunTokens"
    )
    during = EvidenceLink(
        "The model calls within the run", to_references(cost.run_segment.model_calls)
    )
    provenance.link_metrics(during, "ConcordProtocolTokens", "ConcordProtocolShare")
    for stage, segment in cost.stages.items():
        metric, when = _STAGE_METRICS[stage]
        provenance.link_metrics(
            EvidenceLink(f"The model calls {when}", to_references(segment.model_calls)), metric
        )


def _add_judged_links(
    provenance: Provenance, run: ConcordRun, sources: EvidenceIndex, details: Mapping[str, Any]
) -> None:
    """Restrict the judged metrics' links to the scores that the judge flagged."""
    by_name = {
        (truncate_line(pair[0]), truncate_line(pair[1])): references
        for pair, references in sources.scores.items()
    }

    def link_scores(metric: str, title: str, pairs: Iterable[tuple[str, str]]) -> None:
        if references := [reference for pair in pairs for reference in by_name.get(pair, ())]:
            provenance.link_metrics(EvidenceLink(title, references), metric)

    for metric in ("ConcordScoreFair", "ConcordUnfairScoreShare"):
        unfair = map(to_object, to_list(to_object(details.get(metric)).get("unfair")))
        pairs = [(to_text(entry.get("candidate")), to_text(entry.get("agent"))) for entry in unfair]
        link_scores(metric, "The scores that contradict their reasoning", pairs)
    for metric in ("ConcordOutcomeSatisfied", "ConcordSatisfiedAgents"):
        labels = to_object(details.get(metric))
        unsatisfied_agents = [
            agent for agent in labels if labels[agent] in ("NOT_SATISFIED", "COMPROMISE")
        ]
        pairs = [(truncate_line(run.winner), agent) for agent in unsatisfied_agents]
        link_scores(metric, "The scores of those who were not satisfied", pairs)
