"""CONCORD's rules: which candidate leads, which agent must repair, and when a run ends.

From G2 on, the scripts do not print their phases, so those runs are replayed with these rules.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from cognition_protocols.protocols.concord.run import (
    TOLERANCE,
    Anchors,
    Candidate,
    ConcordRun,
    Rating,
    Repair,
    RepairCause,
    RunOutcome,
    find_worst_off_agent,
    is_at_least,
)


class CandidateRanking(Struct, frozen=True):
    candidate: Candidate
    #: Each agent's satisfaction with the candidate, in ascending order.
    satisfactions: list[float]
    #: Every agent scored the candidate, and none is below the threshold.
    is_acceptable: bool


class IncumbentTracker:
    """Tracks the leading candidate. Scores are immutable, so each candidate is ranked once."""

    def __init__(self, run: ConcordRun) -> None:
        self.incumbent: CandidateRanking | None = None
        self._run = run
        self._best: CandidateRanking | None = None

    def add_round(self, candidates: Iterable[Candidate]) -> None:
        """Add one round's ``candidates``, and update ``incumbent``."""
        for candidate in candidates:
            ranking = self._rank_candidate(candidate)
            if ranking and (self._best is None or self._is_better(ranking, self._best)):
                self._best = ranking
        if self._best and (
            self.incumbent is None or self._is_sufficient_gain(self._best, self.incumbent)
        ):
            self.incumbent = self._best

    def _rank_candidate(self, candidate: Candidate) -> CandidateRanking | None:
        satisfactions = sorted(self._run.compute_satisfactions(candidate.id).values())
        if not satisfactions:
            return None
        threshold, is_fully_scored = (
            self._run.rules.threshold,
            len(satisfactions) == len(self._run.roster),
        )
        is_acceptable = (
            is_fully_scored and threshold is not None and is_at_least(satisfactions[0], threshold)
        )
        return CandidateRanking(candidate, satisfactions, is_acceptable)

    def _is_better(self, new: CandidateRanking, old: CandidateRanking) -> bool:
        if new.is_acceptable != old.is_acceptable:
            return new.is_acceptable
        for new_value, old_value in zip(new.satisfactions, old.satisfactions, strict=False):
            if abs(new_value - old_value) > TOLERANCE:
                return new_value > old_value
        if len(new.satisfactions) != len(old.satisfactions):
            return len(new.satisfactions) > len(old.satisfactions)
        return self._get_tiebreak_key(new.candidate) < self._get_tiebreak_key(old.candidate)

    def _get_tiebreak_key(self, candidate: Candidate) -> tuple[int, int]:
        # G1 breaks a tie within a round in favour of the candidate that arrived first.
        by_roster = self._run.source != "G1"
        return candidate.round, self._run.roster.get(candidate.proposer, 0) if by_roster else 0

    def _is_sufficient_gain(self, new: CandidateRanking, old: CandidateRanking) -> bool:
        if self._run.source == "G3" and new.is_acceptable and not old.is_acceptable:
            return True
        for new_value, old_value in zip(new.satisfactions, old.satisfactions, strict=False):
            if is_at_least(new_value, old_value + self._run.rules.eps):
                return True
            if not is_at_least(new_value, old_value):
                return False
        return False


def list_incumbents(run: ConcordRun) -> list[str]:
    """Return the leading candidate's id after the seeds, and after each fully scored repair."""
    rounds = defaultdict(list)
    for candidate in run.candidates.values():
        rounds[candidate.round].append(candidate)
    tracker, leaders = IncumbentTracker(run), []
    for number in range(len(run.repairs) + 1):
        in_progress = not run.finished and number == len(run.repairs)
        if in_progress and (run.awaited_repair or run.has_missing_data):
            break
        tracker.add_round(rounds[number])
        if tracker.incumbent is None:
            return []
        leaders.append(tracker.incumbent.candidate.id)
    # The winner that the script announced takes precedence over the computed one.
    return [*leaders[:-1], run.winner] if run.finished else leaders


class RunReplayer:
    """Applies replies to a run in the same way as its script. Replies may arrive in any order.

    The first reply to a request wins, so duplicates have no effect.
    """

    def __init__(self, run: ConcordRun) -> None:
        self.run = run
        self._tracker = IncumbentTracker(run)
        self._new_candidates: list[Candidate] = []
        self._early_ratings: dict[str, dict[str, Rating]] = defaultdict(dict)
        self._early_repairs: dict[int, Candidate] = {}
        self._rating_count = 0
        self._has_missing_rating = False

    def add_anchors(self, agent: str, anchors: Anchors) -> None:
        if anchors.width > 0:
            self.run.anchors.setdefault(agent, anchors)

    def add_proposal(self, candidate: Candidate) -> None:
        if self.run.outcome or candidate.id in self.run.candidates:
            return
        if candidate.round > len(self.run.repairs):
            self._early_repairs.setdefault(candidate.round, candidate)
        else:
            self._add_to_pool(candidate)

    def add_ratings(self, agent: str, ratings: Mapping[str, Rating]) -> None:
        for candidate, rating in ratings.items():
            if candidate in self.run.candidates:
                self._store_rating(agent, candidate, rating)
            else:
                # Here the last score wins: an earlier one was for a proposal that was rejected.
                self._early_ratings[candidate][agent] = rating

    def mark_missing(self, agent: str, candidate: str) -> None:
        if agent in self.run.roster and candidate in self.run.candidates:
            self._store_rating(agent, candidate, None)

    def decide_rounds(self, cause: RepairCause = "scores") -> None:
        """Decide every round that the replies so far complete."""
        while self._is_round_complete():
            self._decide_round(cause)
            if self.run.awaited_repair and len(self.run.repairs) in self._early_repairs:
                self._add_to_pool(self._early_repairs.pop(len(self.run.repairs)))
            cause = "scores"

    def set_outcome(self, outcome: RunOutcome, winner: str) -> None:
        """Apply the announced ``outcome`` and ``winner``, even if the replay did not reach them."""
        run = self.run
        if run.outcome is None:
            # The script continued after the replay stalled, so it did request these repairs.
            for _, candidate in sorted(self._early_repairs.items()):
                run.repairs.append(Repair(agent=candidate.proposer, answered=True))
                self._add_to_pool(candidate)
        run.outcome, run.winner = outcome, winner or run.winner

    def _add_to_pool(self, candidate: Candidate) -> None:
        run = self.run
        run.add_candidate(candidate)
        self._new_candidates.append(candidate)
        if not candidate.round:
            run.seeded.add(candidate.proposer)
        repair = run.awaited_repair
        if repair and (candidate.round, candidate.proposer) == (len(run.repairs), repair.agent):
            repair.answered = True
        for agent, rating in self._early_ratings.pop(candidate.id, {}).items():
            self._store_rating(agent, candidate.id, rating)

    def _store_rating(self, agent: str, candidate: str, rating: Rating | None) -> None:
        if agent not in self.run.ratings[candidate]:
            self.run.ratings[candidate][agent] = rating
            self._rating_count += 1
            self._has_missing_rating |= rating is None

    def _is_round_complete(self) -> bool:
        run = self.run
        return (
            bool(self._new_candidates)
            and not (run.outcome or run.awaited_repair)
            and run.rules.threshold is not None
            and len(run.anchors) == len(run.roster)
            and self._rating_count == len(run.roster) * len(run.candidates)
        )

    def _decide_round(self, cause: RepairCause) -> None:
        run, budget = self.run, self.run.rules.budget
        self._tracker.add_round(self._new_candidates)
        self._new_candidates.clear()
        if (leader := self._tracker.incumbent) is None:
            return
        if leader.is_acceptable and not self._has_missing_rating:
            run.outcome, run.winner = "SUCCESS", leader.candidate.id
        elif budget is not None and len(run.repairs) >= budget:
            run.outcome, run.winner = "BEST_EFFORT", leader.candidate.id
        else:
            run.repairs.append(
                Repair(cause, find_worst_off_agent(run.compute_satisfactions(leader.candidate.id)))
            )
