"""The model of one CONCORD negotiation, common to all generations, and its token usage."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Literal, get_args

from msgspec import Struct, field

from cognition_protocols.activity import CallSegment, SegmentBoundary, segment_model_calls
from cognition_protocols.base.formatting import format_list, truncate_line
from cognition_protocols.session import LLMCall

#: The stages of a session. Scoring that follows a repair belongs to the repair stage.
Stage = Literal["before", "anchors", "seeds", "scores", "repair", "after"]


class StageUsage(Struct, frozen=True):
    session: CallSegment
    #: Empty if calls cannot be assigned to stages because timestamps are missing.
    stages: dict[Stage, CallSegment]

    @property
    def has_times(self) -> bool:
        return bool(self.stages)

    @property
    def run_segment(self) -> CallSegment:
        """The calls from the beginning of the run to its end."""
        run_segments = (
            item for stage, item in self.stages.items() if stage not in ("before", "after")
        )
        run_calls = {call for segment in run_segments for call in segment.model_calls}
        return CallSegment([call for call in self.session.model_calls if call in run_calls])

    @property
    def tokens_by_stage(self) -> dict[Stage, int]:
        return {
            stage: self.stages.get(stage, CallSegment()).usage.total for stage in get_args(Stage)
        }

    @property
    def total_tokens(self) -> int:
        return self.session.usage.total

    @property
    def protocol_tokens(self) -> int:
        return self.run_segment.usage.total

    @property
    def reported_count(self) -> int:
        return self.session.reported_count

    @property
    def unreported_count(self) -> int:
        return self.session.unreported_count


def compute_stage_usage(
    calls: Sequence[LLMCall], stage_starts: Iterable[tuple[float, Stage]]
) -> StageUsage:
    boundaries = [SegmentBoundary(time, stage) for time, stage in stage_starts]
    segments = (
        segment_model_calls(calls, [SegmentBoundary(-math.inf, "before"), *boundaries], by="end")
        if boundaries
        else None
    )
    return StageUsage(
        CallSegment(calls),
        {item: segments.get(item, CallSegment()) for item in get_args(Stage)} if segments else {},
    )


#: Satisfactions that differ by less than this are equal.
TOLERANCE = 1e-9

RunOutcome = Literal["SUCCESS", "BEST_EFFORT", "ABORTED"]
RepairCause = Literal["scores", "mark-missing"]

_REPAIR_ID = re.compile(r"r([0-9]{1,4})-")


class Rules(Struct, frozen=True):
    """The parameters of a run. ``None`` means that the value was not recorded."""

    threshold: float | None = 0.6
    #: The minimum gain in satisfaction that replaces the incumbent.
    eps: float = 0.05
    budget: int | None = 8
    #: A description of a valid candidate.
    candidate_format: str = ""
    #: The allowed candidates. Empty if any text is allowed.
    options: tuple[str, ...] = ()


class Anchors(Struct, frozen=True):
    """The raw scores that an agent gives the worst and the best outcome."""

    reject: float = 0.0
    ideal: float = 100.0

    @property
    def width(self) -> float:
        return self.ideal - self.reject

    def normalize_score(self, raw: float) -> float:
        return min(1.0, max(0.0, (raw - self.reject) / self.width)) if self.width else 0.5


class Candidate(Struct, frozen=True):
    id: str
    proposer: str
    text: str
    #: 0 for a seed, else the number of the repair.
    round: int = 0


class Rating(Struct, frozen=True):
    raw: float
    reasoning: str = ""


class Repair(Struct):
    cause: RepairCause = "scores"
    #: The agent that was asked; empty until that is known.
    agent: str = ""
    answered: bool = False
    #: The time of the request, if recorded.
    start_time: float | None = None


class ConcordRun(Struct, eq=False, dict=True):
    #: ``G1``, ``G2``, ``G3``, or ``messages`` for a run that was read from delegations.
    source: str
    rules: Rules
    #: Each agent's index.
    roster: dict[str, int]
    anchors: dict[str, Anchors] = field(default_factory=dict)
    seeded: set[str] = field(default_factory=set)
    candidates: dict[str, Candidate] = field(default_factory=dict)
    #: Keyed by candidate, then agent. ``None`` is a score that the initiator marked missing.
    ratings: dict[str, dict[str, Rating | None]] = field(default_factory=dict)
    repairs: list[Repair] = field(default_factory=list)
    outcome: RunOutcome | None = None
    winner: str = ""
    #: Why an ``ABORTED`` run was cancelled.
    abort_reason: str = ""
    #: The start time of each stage.
    stage_starts: list[tuple[float, Stage]] = field(default_factory=list)
    llm_calls: Sequence[LLMCall] = ()
    #: The recording lost some replies, so an absent reply may still have been sent.
    replies_hidden: bool = False
    #: The recording lost phase changes, repairs or the end of the run.
    progress_hidden: bool = False

    @cached_property
    def usage(self) -> StageUsage:
        """Cached, so read it only after the run is fully parsed."""
        return compute_stage_usage(self.llm_calls, self.stage_starts)

    @property
    def finished(self) -> bool:
        return self.outcome in ("SUCCESS", "BEST_EFFORT")

    @property
    def awaited_repair(self) -> Repair | None:
        return self.repairs[-1] if self.repairs and not self.repairs[-1].answered else None

    @property
    def stage(self) -> Stage:
        if self.outcome:
            return "after"
        if self.repairs:
            return "repair"
        if len(self.anchors) < len(self.roster):
            return "anchors"
        return "seeds" if len(self.seeded) < len(self.roster) else "scores"

    @property
    def awaited_input(self) -> tuple[str, list[str]]:
        """The input that an unfinished run is waiting for, and the agents that must send it."""
        if repair := self.awaited_repair:
            return f"repair {len(self.repairs)}", [repair.agent] if repair.agent else []
        required_inputs = [("anchors", self.anchors), ("a seed", self.seeded)]
        for input_name, received in (
            *required_inputs,
            *(("scores", received) for received in self.ratings.values()),
        ):
            if pending_agents := [agent for agent in self.roster if agent not in received]:
                return input_name, pending_agents
        return "", []

    @property
    def has_score_marked_missing(self) -> bool:
        return any(None in received.values() for received in self.ratings.values())

    @property
    def has_missing_round(self) -> bool:
        """Whether the run finished, but its winner or a repair's candidate is not in the pool."""
        rounds = {candidate.round for candidate in self.candidates.values()}
        return self.finished and (
            len(rounds) <= len(self.repairs)
            or (bool(self.winner) and self.winner not in self.candidates)
        )

    @property
    def has_missing_data(self) -> bool:
        """Whether an anchor, seed, score or round is missing that the script needs to finish."""
        ready_count = min(len(self.anchors), len(self.seeded))
        rating_count = sum(map(len, self.ratings.values()))
        agent_count = len(self.roster)
        return (
            ready_count < agent_count
            or rating_count < agent_count * len(self.candidates)
            or self.has_missing_round
        )

    def add_candidate(self, candidate: Candidate) -> None:
        """Add ``candidate`` to the pool, unless its id is already present."""
        self.candidates.setdefault(candidate.id, candidate)
        self.ratings.setdefault(candidate.id, {})

    def start_stage(self, time: float, stage: Stage | None = None) -> None:
        """Record that ``stage``, by default the run's current stage, starts at ``time``."""
        stage = stage or self.stage
        self.stage_starts.append((time, stage))
        if stage == "repair" and self.repairs and self.repairs[-1].start_time is None:
            self.repairs[-1].start_time = time

    def compute_satisfaction(self, agent: str, rating: Rating) -> float:
        return self.anchors.get(agent, _FULL_SCALE).normalize_score(rating.raw)

    def get_ratings(self, candidate: str) -> dict[str, Rating]:
        """Return the ratings of ``candidate`` by agent, in roster order."""
        received = self.ratings.get(candidate, {})
        agents = sorted(received, key=self.roster.__getitem__)
        return {agent: rating for agent in agents if (rating := received[agent])}

    def compute_satisfactions(self, candidate: str) -> dict[str, float]:
        return {
            agent: self.compute_satisfaction(agent, r)
            for agent, r in self.get_ratings(candidate).items()
        }

    def iter_unrated_pairs(self) -> Iterator[tuple[str, str]]:
        """Yield each (agent, candidate) pair that has no score."""
        for candidate, received in self.ratings.items():
            yield from ((agent, candidate) for agent in self.roster if not received.get(agent))


_FULL_SCALE = Anchors()


def build_roster(agents: Sequence[str]) -> dict[str, int]:
    return {agent: index for index, agent in enumerate(dict.fromkeys(agents))}


def parse_round_number(candidate_id: str) -> int:
    """Return N for an id of the form ``r<N>-<agent>``, and 0 for any other id."""
    match = _REPAIR_ID.match(candidate_id)
    return int(match[1]) if match else 0


def is_at_least(satisfaction: float, threshold: float) -> bool:
    return satisfaction >= threshold - TOLERANCE


def find_worst_off_agent(satisfactions: dict[str, float]) -> str:
    """Return the least satisfied agent. A tie goes to the first in ``satisfactions``."""
    minimum = min(satisfactions.values())
    return next(agent for agent, value in satisfactions.items() if is_at_least(minimum, value))


#: The maximum number of entries in a list of details.
MAX_DETAIL_ITEMS = 20


def format_names(items: Iterable[str]) -> str:
    return format_list(items, limit=60)


def describe_stop_reason(run: ConcordRun) -> str:
    """Return a verb phrase that says why ``run`` stopped without a decision."""
    if run.outcome == "ABORTED":
        return f"was cancelled ({truncate_line(run.abort_reason) or 'no reason given'})"
    input_name, agents = run.awaited_input
    if not input_name:
        return "stopped without announcing an outcome"
    return (
        f"stopped waiting for {input_name} from {format_names(agents)}"
        if agents
        else f"stopped waiting for {input_name}"
    )
