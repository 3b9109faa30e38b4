"""Generates synthetic sessions of any size, for the examples, the tests and the benchmarks.

A session id and a scenario determine the session.
"""

import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from random import Random
from typing import Any

from cognition_protocols.sandbox.examples import accord, concord
from cognition_protocols.sandbox.examples.recorder import (
    LEAD,
    SPECIALISTS,
    TASK,
    Recorder,
    build_system_prompts,
)

__all__ = [
    "BOTH_PROTOCOLS",
    "EXAMPLES",
    "SMALL",
    "TYPICAL",
    "Scenario",
    "generate_session",
    "pick_scenario",
]


_FIRST_DAY = datetime(2026, 11, 2, tzinfo=UTC).timestamp()
_DAYS = 28
_CALLS_PER_TURN = 10


@dataclass(frozen=True)
class Scenario:
    #: Whether the agents' prompts list the protocols' skills.
    lists_skills: bool = True
    uses_accord: bool = False
    concord_ending: concord.Ending | None = None
    repairs: int = 0
    #: Specialists read logs until the session has this many model calls and about this many bytes.
    model_calls: int = 0
    text_bytes: int = 0
    #: How many recent messages each prompt records. A low value keeps the file readable.
    history_length: int = 1000


BOTH_PROTOCOLS = Scenario(uses_accord=True, concord_ending="SUCCESS", repairs=1)
TYPICAL = replace(BOTH_PROTOCOLS, model_calls=120, text_bytes=4_000_000)
SMALL = Scenario(lists_skills=False, model_calls=10)

#: The files in ``examples/sessions``.
EXAMPLES = {
    "both-protocols": replace(BOTH_PROTOCOLS, history_length=1),
    "no-agreement": Scenario(concord_ending="BEST_EFFORT", repairs=2, history_length=1),
    "never-used": Scenario(model_calls=4, history_length=1),
    "no-protocol": Scenario(lists_skills=False, model_calls=4, history_length=1),
}


def generate_session(session_id: str, scenario: Scenario) -> dict[str, Any]:
    """Return the content of a session file. ``session_id`` seeds the random generator."""
    random = Random(session_id)
    start = _FIRST_DAY + random.randrange(_DAYS * 86400)
    prompts = build_system_prompts(with_skills=scenario.lists_skills)
    recorder = Recorder(session_id, random, start, prompts, scenario.history_length)
    with recorder.record_turn(LEAD, TASK):
        if scenario.uses_accord:
            accord.record_run(recorder)
        _record_log_reads(recorder, scenario)
        if scenario.concord_ending:
            concord.record_run(recorder, scenario.repairs, scenario.concord_ending)
        recorder.record_model_call("The fix is chosen, and the incident is handed to its owner.")
    return recorder.session


def pick_scenario(session_id: str) -> Scenario:
    """Pick a scenario from a realistic mix: most agents have the protocols, and fewer use them."""
    random = Random(f"scenario of {session_id}")
    calls = random.randint(4, 60)
    if (draw := random.random()) < 0.35:
        return Scenario(lists_skills=draw > 0.15, model_calls=calls, history_length=1)
    endings: list[concord.Ending | None] = ["SUCCESS", "BEST_EFFORT", "unfinished", None]
    (ending,) = random.choices(endings, weights=(12, 2, 1, 3))
    return Scenario(
        uses_accord=ending is None or random.random() < 0.5,
        concord_ending=ending,
        repairs=random.randint(ending == "BEST_EFFORT", concord.MAX_REPAIRS),
        model_calls=calls + 20,
        history_length=1,
    )


def _record_log_reads(recorder: Recorder, scenario: Scenario) -> None:
    later_calls = 1
    if scenario.concord_ending:
        later_calls += 17 + 6 * scenario.repairs
    calls = scenario.model_calls - recorder.model_calls - later_calls
    turns = [min(_CALLS_PER_TURN, calls - offset) for offset in range(0, calls, _CALLS_PER_TURN)]
    # A log is recorded once as a result, and again in each later prompt of its turn.
    copies = sum(math.comb(length + 1, 2) - 1 for length in turns)
    log_bytes = (scenario.text_bytes - 2 * recorder.text_bytes) // max(copies, 1)
    for index, length in enumerate(turns):
        agent = SPECIALISTS[index % len(SPECIALISTS)]
        with recorder.record_turn(agent.name, f"Look through the logs of {agent.role}."):
            for page in range(length - 1):
                recorder.record_model_call("Reading on.")
                recorder.record_tool_call(
                    "read_logs", {"page": page}, _generate_log(recorder.random, log_bytes)
                )
            recorder.record_model_call("Requests slowed down right after the release.")


def _generate_log(random: Random, size: int) -> str:
    line = 'level=warn msg="order {} took {} ms" route=/orders\n'
    lines = max(size // len(line.format(10**5, 10**3)), 2)
    return "".join(
        line.format(random.randrange(10**5, 10**6), random.randrange(10**3, 10**4))
        for _ in range(lines)
    )
