"""A synthetic CONCORD run, driven by the ``handle`` command.

The scores are chosen so that the protocol's rules produce the requested ending.
"""

from collections.abc import Mapping
from typing import Literal

from cognition_protocols.sandbox.examples.recorder import SPECIALISTS, TASK, Recorder

Ending = Literal["SUCCESS", "BEST_EFFORT", "unfinished"]

_THRESHOLD = 70
_STATE = "5eed0001"
_NAMES = [agent.name for agent in SPECIALISTS]
_REPAIRS = (
    "Roll back now, and add the index tonight",
    "Add the index while orders queue behind a holding page",
    "Roll back one region first and compare",
)
MAX_REPAIRS = len(_REPAIRS)

#: Each agent's raw score, from 0 to 100, for each candidate.
_Scores = Mapping[str, Mapping[str, int]]


def record_run(recorder: Recorder, repairs: int, ending: Ending) -> None:
    run, random = _RunRecorder(recorder), recorder.random
    run.record_init(budget=repairs if ending == "BEST_EFFORT" else 8)

    def generate_scores(proposer: str, floor: int) -> dict[str, int]:
        """Return a candidate's scores: high from ``proposer``, and ``floor`` from another agent."""
        loser = random.choice([name for name in _NAMES if name != proposer])
        agent_scores = {name: random.randint(max(floor + 2, 72), 94) for name in _NAMES}
        return agent_scores | {proposer: random.randint(90, 98), loser: floor}

    def pick_min_score(repair: int) -> int:
        if repair == repairs and ending == "SUCCESS":
            return random.randint(_THRESHOLD + 1, 88)
        # Each repair gains more than eps, so it always becomes the incumbent.
        return 42 + 7 * repair + random.randint(0, 1)

    run.record_proposals({f"seed-{agent.name}": agent.proposal for agent in SPECIALISTS})
    leader = random.choice(_NAMES)
    scores = {
        f"seed-{name}": generate_scores(
            name, pick_min_score(0) if name == leader else random.randint(15, 35)
        )
        for name in _NAMES
    }
    incumbent = f"seed-{leader}"
    for repair in range(1, repairs + 1):
        run.record_scores(scores)
        worst_off = min(scores[incumbent], key=scores[incumbent].__getitem__)
        incumbent = f"r{repair}-{worst_off}"
        run.record_proposals({incumbent: _REPAIRS[repair - 1]})
        scores = {incumbent: generate_scores(worst_off, pick_min_score(repair))}
    if ending != "unfinished":
        run.record_scores(
            scores, f"RUN COMPLETE: outcome {ending}.\nWinning candidate {incumbent}\n"
        )


class _RunRecorder:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._state = f"/runs/concord-state-{_STATE}.json"

    def record_init(self, budget: int) -> None:
        self._recorder.record_activation("concord-initiator")
        flags = ["--agents", ",".join(_NAMES), "--budget", str(budget), "--context", TASK]
        flags += ["--satisfaction-threshold", str(_THRESHOLD / 100)]
        self._recorder.record_script_call(
            "concord-initiator", ["init", *flags], "", f"State: {self._state}\n"
        )
        anchors = "<raw_reject>0</raw_reject><raw_ideal>100</raw_ideal>"
        replies = {name: _format_reply("anchor", name, anchors) for name in _NAMES}
        self._record_exchange(
            "Rate the worst and the best outcome.", replies, skill="concord-receiver"
        )

    def record_proposals(self, candidates: Mapping[str, str]) -> None:
        replies = {}
        for candidate, text in candidates.items():
            author = candidate.partition("-")[2]
            body = f"<candidate>{text}</candidate><rationale>It is quick to do.</rationale>"
            replies[author] = _format_reply("candidate", author, body, f' id="{candidate}"')
        self._record_exchange("Propose a fix.", replies)

    def record_scores(self, scores: _Scores, stdout: str = "") -> None:
        replies = {
            name: _format_reply(
                "score", name, "".join(_format_score(c, raw[name]) for c, raw in scores.items())
            )
            for name in _NAMES
        }
        self._record_exchange(f"Score {', '.join(scores)}.", replies, stdout=stdout)

    def _record_exchange(
        self, request: str, replies: Mapping[str, str], stdout: str = "", skill: str | None = None
    ) -> None:
        for agent, reply in replies.items():
            self._recorder.record_delegation(agent, request, reply, skill)
        args, stdin = ["--state", self._state, "handle"], "\n".join(replies.values())
        self._recorder.record_script_call(
            "concord-initiator", args, stdin, f"STATUS: SEND\n{stdout}"
        )


def _format_reply(kind: str, agent: str, body: str, attributes: str = "") -> str:
    tag = f"concord-{kind}-reply"
    return f'<{tag}{attributes} agent="{agent}" state="{_STATE}">{body}</{tag}>'


def _format_score(candidate: str, raw: int) -> str:
    reason = "This solves my part." if raw >= _THRESHOLD else "This leaves my part broken."
    body = f"<raw>{raw}</raw><reasoning>{reason}</reasoning>"
    return f'<score candidate_id="{candidate}">{body}</score>'
