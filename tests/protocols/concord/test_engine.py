"""The engine's rules, as cases and as invariants of generated negotiations."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cognition_protocols.protocols.concord.engine import (
    IncumbentTracker,
    RunReplayer,
    list_incumbents,
)
from cognition_protocols.protocols.concord.run import (
    Anchors,
    Candidate,
    ConcordRun,
    Rating,
    Rules,
    build_roster,
)


@pytest.mark.parametrize(
    ("source", "rounds", "leader"),
    [
        ("G2", [{"x-a": (10, 99), "y-b": (20, 21)}], "y-b"),
        ("G2", [{"x-a": (20, 30), "y-b": (31, 20)}], "y-b"),
        ("G2", [{"x-a": (99, None), "y-b": (60, 60)}], "y-b"),
        ("G2", [{"x-a": (50, None), "y-b": (40, 99)}], "x-a"),
        ("G2", [{"x-a": (50, None), "y-b": (50, 50)}], "y-b"),
        ("G2", [{"y-b": (20, 30), "x-a": (30, 20)}], "x-a"),
        ("G1", [{"y-b": (20, 30), "x-a": (30, 20)}], "y-b"),
        ("G2", [{"x-a": (58, 90)}, {"y-b": (62, 90)}], "x-a"),
        ("G3", [{"x-a": (58, 90)}, {"y-b": (62, 90)}], "y-b"),
        ("G2", [{"x-a": (10, 90)}, {"y-b": (15, 20)}], "y-b"),
        ("G2", [{"x-a": (40, 50)}, {"y-b": (41, 55)}], "y-b"),
    ],
)
def test_incumbent_selection(source, rounds, leader):
    run = ConcordRun(source, Rules(), build_roster("ab"))
    contest = IncumbentTracker(run)
    for number, raw_scores in enumerate(rounds):
        for id, agent_scores in raw_scores.items():
            run.add_candidate(Candidate(id, id[-1], "", number))
            run.ratings[id] = {
                agent: raw and Rating(raw) for agent, raw in zip("ab", agent_scores, strict=True)
            }
        contest.add_round(run.candidates[id] for id in raw_scores)
    assert contest.incumbent.candidate.id == leader


@st.composite
def negotiations(draw):
    """Generate a finished run in which each agent replies as requested or omits scores."""
    agents = "abcd"[: draw(st.integers(2, 4))]
    rules = Rules(
        draw(st.sampled_from([0, 0.4, 0.6, 0.9])),
        draw(st.sampled_from([0, 0.05, 0.2])),
        draw(st.integers(0, 4)),
    )
    replay = RunReplayer(
        run := ConcordRun(draw(st.sampled_from(["G2", "G3"])), rules, build_roster(agents))
    )
    may_omit_scores = draw(st.booleans())
    for agent in agents:
        replay.add_anchors(agent, Anchors(draw(st.integers(0, 40)), draw(st.integers(41, 100))))
    pending = [Candidate(f"seed-{agent}", agent, "") for agent in agents]
    while pending:
        for candidate in pending:
            replay.add_proposal(candidate)
            for agent in agents:
                if may_omit_scores and agent != candidate.proposer and draw(st.integers(0, 5)) == 0:
                    replay.mark_missing(agent, candidate.id)
                else:
                    replay.add_ratings(agent, {candidate.id: Rating(draw(st.integers(0, 100)))})
        replay.decide_rounds()
        repair, number = run.awaited_repair, len(run.repairs)
        pending = (
            [Candidate(f"r{number}-{repair.agent}", repair.agent, "", number)] if repair else []
        )
    return run


@given(negotiations())
def test_a_run_ends_within_its_budget_and_succeeds_only_when_everyone_is_satisfied(run):
    assert run.finished and not run.has_missing_data
    assert len(run.repairs) <= run.rules.budget
    values = run.compute_satisfactions(run.winner).values()
    assert all(0 <= value <= 1 for value in values)
    satisfied = min(values) >= run.rules.threshold - 1e-9 and not run.has_score_marked_missing
    assert (run.outcome == "SUCCESS") == satisfied
    assert satisfied or len(run.repairs) == run.rules.budget


@given(negotiations())
def test_each_repair_is_requested_from_the_least_satisfied_agent(run):
    leaders = list_incumbents(run)
    assert len(leaders) == len(run.repairs) + 1
    for leader, repair in zip(leaders, run.repairs, strict=False):
        values = run.compute_satisfactions(leader)
        assert values[repair.agent] == pytest.approx(min(values.values()))


@given(negotiations().filter(lambda run: not run.has_score_marked_missing))
def test_minimum_satisfaction_never_decreases(run):
    floors = [min(run.compute_satisfactions(leader).values()) for leader in list_incumbents(run)]
    assert floors == sorted(floors)


@given(negotiations().filter(lambda run: not run.has_score_marked_missing), st.randoms())
def test_reply_order_and_duplicates_do_not_change_the_result(run, random):
    second_replay = RunReplayer(ConcordRun(run.source, run.rules, run.roster))
    replies = [(second_replay.add_anchors, *entry) for entry in run.anchors.items()]
    replies += [(second_replay.add_proposal, entry) for entry in run.candidates.values()]
    replies += [
        (second_replay.add_ratings, a, {c: r})
        for c in run.ratings
        for a, r in run.get_ratings(c).items()
    ]
    replies *= 2
    random.shuffle(replies)
    for apply_reply, *arguments in replies:
        apply_reply(*arguments)
    second_replay.decide_rounds()
    assert (second_replay.run.outcome, second_replay.run.winner) == (run.outcome, run.winner)
    assert second_replay.run.repairs == run.repairs
