"""Metrics of how a CONCORD run went.

Compliance metrics measure whether the agents followed the protocol.

Round metrics measure how many repairs the agreement took.

Satisfaction metrics rate the decision by the agents' own scores.
"""

from collections import defaultdict
from functools import partial
from itertools import islice
from statistics import fmean

from cognition_protocols.base.formatting import pluralize, truncate_line
from cognition_protocols.evaluation import Score, Skip
from cognition_protocols.protocols.concord.metrics.metric_set import (
    METRICS,
    build_unrecorded_skip,
    require_all_scores,
    require_finished,
    require_threshold,
    require_winner_scores,
)
from cognition_protocols.protocols.concord.run import (
    MAX_DETAIL_ITEMS,
    Anchors,
    ConcordRun,
    describe_stop_reason,
    find_worst_off_agent,
    format_names,
    is_at_least,
)

compliance_metric = partial(METRICS.metric, group="compliance", unit="boolean", better="higher")


@compliance_metric(
    "ConcordReachedEnd",
    formula="1 if the run ended in SUCCESS or BEST_EFFORT.",
    skipped_when="Truncated payloads hide the end of the run.",
)
def score_reached_end(run: ConcordRun) -> Score:
    if run.finished:
        return Score(1, f"The run ended in {run.outcome}")
    if run.progress_hidden:
        raise build_unrecorded_skip("whether the run finished")
    return Score(0, f"The run {describe_stop_reason(run)}")


@compliance_metric(
    "ConcordCommitted",
    if_unfinished=0,
    formula="1 if the outcome is SUCCESS.",
    skipped_when="The run did not finish.",
)
def score_committed(run: ConcordRun) -> Score:
    require_finished(run)
    winner = truncate_line(run.winner) or "a candidate"
    if run.outcome == "SUCCESS":
        return Score(1, f"The agents committed to {winner}")
    reason_clause = (
        ", and a score that is marked missing rules out SUCCESS"
        if run.has_score_marked_missing
        else ""
    )
    return Score(0, f"The repair budget ran out with {winner} in the lead{reason_clause}")


@compliance_metric(
    "ConcordUsedAllCandidates",
    formula="1 if every agent scored every candidate, and no score was marked missing.",
    skipped_when="Truncated payloads hide a score.",
)
def score_used_all_candidates(run: ConcordRun) -> Score:
    if not run.has_score_marked_missing and _has_hidden_replies(run):
        raise build_unrecorded_skip("some of the scores")
    if not run.candidates:
        return Score(0, "No candidate was put up for scoring")
    if unrated_pairs := list(islice(run.iter_unrated_pairs(), MAX_DETAIL_ITEMS)):
        pairs = format_names(
            f"{truncate_line(agent, 24)} on {truncate_line(candidate, 30)}"
            for agent, candidate in unrated_pairs
        )
        unscored = [
            {"agent": truncate_line(agent), "candidate": truncate_line(candidate)}
            for agent, candidate in unrated_pairs
        ]
        return Score(0, f"There is no score from {pairs}", {"unscored": unscored})
    pool = pluralize(len(run.candidates), "candidate")
    return Score(1, f"All {len(run.roster)} agents scored {pool}")


@compliance_metric(
    "ConcordAllSteps",
    formula="1 if the run began, everyone gave anchors, a seed and every score, each repair was "
    "answered, and the run finished.",
    skipped_when="Truncated payloads hide a step.",
)
def score_all_steps(run: ConcordRun) -> Score:
    steps = {
        "init": True,
        "anchors": len(run.anchors) == len(run.roster),
        "seeds": len(run.seeded) == len(run.roster),
        "scores": bool(run.candidates) and not any(run.iter_unrated_pairs()),
        "repairs": all(repair.answered for repair in run.repairs),
        "completed": run.finished,
    }
    missed = [step for step, done in steps.items() if not done]
    if _has_hidden_replies(run) or (missed and run.progress_hidden):
        raise build_unrecorded_skip("some of the steps")
    if not missed:
        return Score(1, "Every step was taken", steps, platform_details={"steps": steps})
    stopped = "" if run.finished else f". The run {describe_stop_reason(run)}"
    reasoning = f"Incomplete steps: {', '.join(missed)}{stopped}"
    return Score(0, reasoning, steps, platform_details={"steps": steps})


def _has_hidden_replies(run: ConcordRun) -> bool:
    return run.replies_hidden and (run.has_missing_data or not run.finished)


_ROUNDS_SKIP = "The run did not finish, or truncated payloads hide its repairs."

round_metric = partial(METRICS.metric, group="rounds", unit="count", better="lower")


@round_metric(
    "ConcordRounds",
    formula="1 plus the number of repairs requested.",
    range="1 or more",
    skipped_when=_ROUNDS_SKIP,
)
def score_rounds(run: ConcordRun) -> Score:
    repairs = _count_repairs(run)
    table = {
        "outcome": run.outcome,
        "agents": len(run.roster),
        "candidates": len(run.candidates),
        "budget": run.rules.budget,
        "repair_rounds": repairs,
    }
    reasoning = f"One round of seeds and {pluralize(repairs, 'repair')}"
    return Score(1 + repairs, reasoning, platform_details=table)


@round_metric(
    "ConcordRepairRounds", formula="The number of repairs requested.", skipped_when=_ROUNDS_SKIP
)
def score_repair_rounds(run: ConcordRun) -> Score:
    if not (repairs := _count_repairs(run)):
        return Score(0, "No repair was requested")
    agents = format_names(dict.fromkeys(repair.agent for repair in run.repairs if repair.agent))
    return Score(repairs, pluralize(repairs, "repair") + (f", asked of {agents}" if agents else ""))


@round_metric(
    "ConcordRepairsAfterMarkMissing",
    formula="The number of repairs that began because the initiator stopped waiting for a score "
    "(`mark-missing`).",
    skipped_when=_ROUNDS_SKIP,
)
def score_repairs_after_mark_missing(run: ConcordRun) -> Score:
    repairs = pluralize(_count_repairs(run), "repair")
    forced = sum(repair.cause == "mark-missing" for repair in run.repairs)
    return Score(forced, f"{forced} of {repairs} followed a score that was given up on")


@round_metric(
    "ConcordBudgetUsed",
    formula="The repairs requested divided by the repair budget, to 2 decimals.",
    unit="share",
    range="0 to 1, or more if the budget was overrun",
    skipped_when=f"{_ROUNDS_SKIP} Also when the budget is 0, or there were repairs and it is not "
    "recorded.",
)
def score_budget_used(run: ConcordRun) -> Score:
    repairs, budget = _count_repairs(run), run.rules.budget
    if budget == 0:
        raise Skip("the repair budget is 0", code="NotApplicable")
    if budget is not None:
        return Score(round(repairs / budget, 2), f"{repairs} of {pluralize(budget, 'repair')} used")
    if repairs:
        raise Skip("the recording does not show the repair budget", code="NotRecorded")
    return Score(0, "No repair was requested")


def _count_repairs(run: ConcordRun) -> int:
    require_finished(run)
    if run.progress_hidden:
        raise build_unrecorded_skip("how many repairs there were")
    return len(run.repairs)


# With a narrower range, a single raw point changes the satisfaction too much to be meaningful.
_MIN_ANCHOR_WIDTH = 10
_SATISFACTION_SKIP = (
    "The run did not finish, the winner's scores are missing or truncated, or the least "
    f"satisfied agent's anchors are under {_MIN_ANCHOR_WIDTH} points apart."
)

satisfaction_metric = partial(METRICS.metric, group="satisfaction", better="higher")


@satisfaction_metric(
    "ConcordWorstOffSatisfaction",
    formula="The lowest satisfaction with the winner, to 2 decimals. Satisfaction is (score - "
    "worst anchor) / (ideal anchor - worst anchor), clamped to the range.",
    range="0 to 1",
    skipped_when=_SATISFACTION_SKIP,
)
def score_worst_off_satisfaction(run: ConcordRun) -> Score:
    values, agent = _get_winner_satisfactions(run)
    reasoning = f"{truncate_line(agent)} was least satisfied with {truncate_line(run.winner)}"
    reasoning += _describe_excluded_agents(run)
    scores = _build_agent_details(values)
    return Score(round(values[agent], 2), reasoning, scores, platform_details={"agents": scores})


@satisfaction_metric(
    "ConcordMeanSatisfaction",
    formula="The mean of the agents' rounded satisfactions with the winner, to 2 decimals.",
    range="0 to 1",
    skipped_when=_SATISFACTION_SKIP,
)
def score_mean_satisfaction(run: ConcordRun) -> Score:
    values, _ = _get_winner_satisfactions(run)
    mean = round(fmean(round(value, 2) for value in values.values()), 2)
    reasoning = f"The mean of {pluralize(len(values), 'agent')} on {truncate_line(run.winner)}"
    return Score(mean, reasoning + _describe_excluded_agents(run), _build_agent_details(values))


@satisfaction_metric(
    "ConcordWorstOffAboveTau",
    if_unfinished=0,
    formula="1 if the lowest satisfaction with the winner, unrounded, reaches the threshold.",
    unit="boolean",
    skipped_when=f"{_SATISFACTION_SKIP} Also when the threshold is not recorded.",
)
def score_worst_off_above_tau(run: ConcordRun) -> Score:
    values, agent = _get_winner_satisfactions(run)
    threshold = require_threshold(run)
    passed = is_at_least(values[agent], threshold)
    verb = "reaches" if passed else "is below"
    reasoning = (
        f"{truncate_line(agent)}, at {values[agent]:.4g}, {verb} the threshold of {threshold:g}"
    )
    return Score(passed, reasoning + _describe_excluded_agents(run))


@satisfaction_metric(
    "ConcordSelfPreferenceGap",
    formula="An agent's mean satisfaction with its own candidates minus that with other "
    "candidates, averaged over the agents, to 2 decimals.",
    range="-1 to 1",
    better="lower",
    skipped_when="The run did not finish, scores are truncated, or no agent scored both its own "
    "and another candidate.",
)
def score_self_preference_gap(run: ConcordRun) -> Score:
    require_all_scores(run)
    own_scores: dict[str, list[float]] = defaultdict(list)
    other_scores: dict[str, list[float]] = defaultdict(list)
    for candidate in run.candidates.values():
        for agent, value in run.compute_satisfactions(candidate.id).items():
            (own_scores if agent == candidate.proposer else other_scores)[agent].append(value)
    gaps = {
        agent: round(fmean(own_scores[agent]) - fmean(other_scores[agent]), 2)
        for agent in run.roster
        if agent in own_scores and agent in other_scores
    }
    if not gaps:
        raise Skip(
            "no agent scored both a candidate of its own and another's", code="NotApplicable"
        )
    widest = max(gaps, key=gaps.__getitem__)
    reasoning = (
        f"{truncate_line(widest)} has the widest gap in favour of its own, {gaps[widest]:.2f}"
    )
    return Score(fmean(gaps.values()), reasoning, _build_agent_details(gaps))


def _get_winner_satisfactions(run: ConcordRun) -> tuple[dict[str, float], str]:
    """Return each agent's satisfaction with the winner, and the worst-off agent."""
    require_winner_scores(run)
    values = run.compute_satisfactions(run.winner)
    agent = find_worst_off_agent(values)
    if (width := run.anchors.get(agent, Anchors()).width) < _MIN_ANCHOR_WIDTH:
        raise Skip(
            f"the worst-off agent, {truncate_line(agent)}, is an outlier: its anchors are only "
            f"{width:g} points apart",
            code="NotApplicable",
        )
    return values, agent


def _describe_excluded_agents(run: ConcordRun) -> str:
    agents = format_names(agent for agent in run.roster if not run.ratings[run.winner].get(agent))
    return f", leaving out {agents}, who did not score it" if agents else ""


def _build_agent_details(values: dict[str, float]) -> dict[str, float]:
    return {
        truncate_line(agent): round(value, 2)
        for agent, value in islice(values.items(), MAX_DETAIL_ITEMS)
    }
