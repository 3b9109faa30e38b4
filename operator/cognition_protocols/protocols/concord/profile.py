"""How reports present a CONCORD run: its summary, chart data, endings and redaction."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from pydantic import FiniteFloat

from cognition_protocols.base.formatting import format_percent, pluralize, truncate_line
from cognition_protocols.base.records import Record
from cognition_protocols.evaluation import Overview, Skipped
from cognition_protocols.evaluation.profile import (
    NOT_STARTED,
    STOPPED,
    Ending,
    EvaluatedRun,
    ProtocolProfile,
    get_metric_details,
    get_scored_values,
    redact_strings,
)
from cognition_protocols.protocols.concord.engine import list_incumbents
from cognition_protocols.protocols.concord.run import (
    Candidate,
    ConcordRun,
    RunOutcome,
    Stage,
    find_worst_off_agent,
    format_names,
)
from cognition_protocols.session import Session
lazy from cognition_protocols.activity.provenance import Provenance
lazy from cognition_protocols.protocols.concord.provenance import find_provenance

MAX_AGENTS = 20
_MAX_CANDIDATES = 30
_MAX_TEXT_LENGTH = 160
_CANCEL_REASONS = {
    "missing-agent": " because {agent} did not answer",
    "superseded": " because a newer run replaced it",
    "version": " because the agents had different versions of it",
}


class ScoredCandidate(Record):
    id: str
    proposer: str
    round: int
    text: str
    #: Each agent's satisfaction, in the order of ``agents``; ``None`` where it gave no score.
    scores: list[FiniteFloat | None]


class Round(Record):
    #: 0 for the seeds, else the number of the repair.
    round: int
    incumbent: str
    worst_off_agent: str
    worst_off: FiniteFloat


class ConcordDetails(Record):
    source: str
    outcome: RunOutcome | None
    winner: str | None
    threshold: FiniteFloat | None
    agents: list[str]
    candidates: list[ScoredCandidate]
    #: Empty when the recording hides some of the scores.
    rounds: list[Round]
    #: ``None`` if tokens cannot be attributed to phases.
    tokens_by_phase: dict[Stage, int] | None
    #: The numbers of agents and candidates omitted from the lists.
    more_agents: int
    more_candidates: int


def build_overview(run: ConcordRun) -> Overview:
    cost, agents = run.usage, list(islice(run.roster, MAX_AGENTS))
    attributed = bool(cost.total_tokens) and cost.has_times and not run.progress_hidden
    displayed = select_displayed_candidates(run)
    details = ConcordDetails(
        source=run.source,
        outcome=run.outcome,
        winner=truncate_line(run.winner) or None,
        threshold=run.rules.threshold,
        agents=[truncate_line(agent) for agent in agents],
        candidates=[_build_scored_candidate(run, candidate, agents) for candidate in displayed],
        rounds=[] if has_hidden_scores(run) else _build_rounds(run),
        tokens_by_phase=cost.tokens_by_stage if attributed else None,
        more_agents=len(run.roster) - len(agents),
        more_candidates=len(run.candidates) - len(displayed),
    )
    parts = [f"CONCORD {_describe_ending(run)}"]
    if (values := run.compute_satisfactions(run.winner)) and not has_hidden_scores(run):
        agent = find_worst_off_agent(values)
        parts.append(f"{truncate_line(agent)} was least satisfied, at {values[agent]:.2f}")
    if attributed:
        parts.append(
            f"it took {format_percent(cost.protocol_tokens / cost.total_tokens)} of the tokens"
        )
    return Overview(
        summary="; ".join(parts),
        finished=None if run.progress_hidden and not run.finished else run.finished,
        details=details.model_dump(mode="json"),
        model_calls=() if run.progress_hidden else cost.run_segment.model_calls,
    )


def select_displayed_candidates(run: ConcordRun) -> list[Candidate]:
    displayed = list(islice(run.candidates.values(), _MAX_CANDIDATES))
    if (winner := run.candidates.get(run.winner)) and winner not in displayed:
        displayed[-1] = winner
    return displayed


def has_hidden_scores(run: ConcordRun) -> bool:
    return run.replies_hidden and run.has_missing_data


def _describe_ending(run: ConcordRun) -> str:
    if not run.finished:
        return _describe_unfinished(run)
    agreed = run.outcome == "SUCCESS"
    ending = "reached agreement" if agreed else "found no agreement and settled for its best effort"
    if run.progress_hidden:
        return f"{ending}, but the recording does not show how"
    if not run.repairs:
        return f"{ending} without a repair"
    return f"{ending} after {pluralize(len(run.repairs), 'repair')}"


def _describe_unfinished(run: ConcordRun) -> str:
    if run.progress_hidden:
        return "began, but the recording does not show how it ended"
    if run.outcome == "ABORTED":
        reason, _, agent = run.abort_reason.partition(": ")
        return "was cancelled" + _CANCEL_REASONS.get(reason, "").format(agent=truncate_line(agent))
    input_name, pending_agents = run.awaited_input
    if not input_name:
        return "did not finish: it announced no outcome"
    agent_clause = f" from {format_names(pending_agents)}" if pending_agents else ""
    return f"did not finish: it was still waiting for {input_name}{agent_clause}"


def _build_scored_candidate(
    run: ConcordRun, candidate: Candidate, agents: list[str]
) -> ScoredCandidate:
    values = run.compute_satisfactions(candidate.id)
    known_agents = {
        a for a in agents if a in values and (a in run.anchors or not run.replies_hidden)
    }
    return ScoredCandidate(
        id=truncate_line(candidate.id),
        proposer=truncate_line(candidate.proposer),
        round=candidate.round,
        text=truncate_line(candidate.text, _MAX_TEXT_LENGTH),
        scores=[round(values[agent], 2) if agent in known_agents else None for agent in agents],
    )


def _build_rounds(run: ConcordRun) -> list[Round]:
    rounds = []
    for number, incumbent in list(enumerate(list_incumbents(run)))[-_MAX_CANDIDATES:]:
        if values := run.compute_satisfactions(incumbent):
            agent = find_worst_off_agent(values)
            rounds.append(
                Round(
                    round=number,
                    incumbent=truncate_line(incumbent),
                    worst_off_agent=truncate_line(agent),
                    worst_off=round(values[agent], 2),
                )
            )
    return rounds


# The keys of ``details`` whose values are constants or agent names.
_SAFE_KEYS = frozenset(
    ("name", "status", "source", "outcome", "agent", "agents", "proposer", "worstOffAgent")
)
_PSEUDONYMS = dict.fromkeys(("id", "winner", "incumbent"), "candidate")


class ConcordProfile(ProtocolProfile):
    finished_metrics = ("ConcordReachedEnd",)
    metric_titles: ClassVar = {
        "ConcordReachedEnd": "Ran to its end",
        "ConcordCommitted": "Reached agreement",
        "ConcordUsedAllCandidates": "Everyone scored every candidate",
        "ConcordAllSteps": "Followed every step",
        "ConcordRounds": "Rounds",
        "ConcordRepairRounds": "Repair rounds",
        "ConcordRepairsAfterMarkMissing": "Repairs after a missing score",
        "ConcordBudgetUsed": "Repair budget used",
        "ConcordWorstOffSatisfaction": "Lowest satisfaction",
        "ConcordMeanSatisfaction": "Mean satisfaction",
        "ConcordWorstOffAboveTau": "Everyone reached the threshold",
        "ConcordSelfPreferenceGap": "Preference for own proposals",
        "ConcordRunTokens": "Tokens of the whole session",
        "ConcordTokensBeforeConcord": "Tokens before the run",
        "ConcordTokensAnchors": "Tokens for anchors",
        "ConcordTokensSeeds": "Tokens for first proposals",
        "ConcordTokensScores": "Tokens for scoring",
        "ConcordTokensRepair": "Tokens for repairs",
        "ConcordTokensAfterCommit": "Tokens after the run",
        "ConcordProtocolTokens": "Tokens of the run",
        "ConcordProtocolShare": "Share of the session's tokens",
        "ConcordOutcomeSatisfied": "Outcome satisfies everyone",
        "ConcordSatisfiedAgents": "Agents satisfied with the outcome",
        "ConcordScoreFair": "Scores were fair",
        "ConcordUnfairScoreShare": "Unfair scores",
    }
    headline_metrics = ("ConcordWorstOffSatisfaction", "ConcordRounds", "ConcordProtocolShare")
    endings = (
        Ending("agreed", "Agreed", "good", "reached agreement"),
        Ending(
            "no-agreement",
            "No agreement",
            "bad",
            subtypes=(
                Ending(
                    "best-effort",
                    "Ran out of repairs",
                    "bad",
                    "found no agreement and settled for its best effort",
                ),
                Ending("cancelled", "Cancelled", "bad", "was cancelled"),
                STOPPED,
                NOT_STARTED,
            ),
        ),
    )
    view_script = Path(__file__).with_name("view.js")

    def classify_run(self, run: EvaluatedRun) -> str:
        values = get_scored_values(run)
        codes = {metric.code for metric in run.metrics if isinstance(metric, Skipped)}
        if not values and "RunNotStarted" in codes:
            return "not-started"
        if _is_cancelled(run):
            return "cancelled"
        if run.finished is False:
            return "stopped"
        # The queue worker stored only metrics, and a metric config may omit any of them.
        outcome = run.details.get("outcome")
        agreed = outcome == "SUCCESS" if outcome else values.get("ConcordCommitted")
        if agreed is None:
            return "unknown"
        return "agreed" if agreed else "best-effort"

    def find_provenance(self, session: Session, run: EvaluatedRun) -> Provenance:
        return find_provenance(session, get_metric_details(run))

    def redact_summary(self, run: EvaluatedRun) -> str:
        # The reason for a cancellation is the only text that summaries and skip reasons quote.
        return "CONCORD was cancelled" if _is_cancelled(run) else run.summary

    def redact_details(self, run: EvaluatedRun) -> dict[str, Any]:
        return redact_strings(run.details, _SAFE_KEYS, _PSEUDONYMS)

    def is_skip_reason_safe(self, run: EvaluatedRun, metric: str) -> bool:
        # A metric config can add a plugin's metrics, whose reasons may quote anything.
        return metric in self.metric_titles and not _is_cancelled(run)

    def infer_finished(self, values: Mapping[str, object]) -> bool | None:
        return values["ConcordReachedEnd"] == 1 if "ConcordReachedEnd" in values else None


def _is_cancelled(run: EvaluatedRun) -> bool:
    return run.details.get("outcome") == "ABORTED"
