"""Reply with a scenario's steps, and log each request and reply."""

from dataclasses import asdict

from tools.harnesses.harness import Harness
from tools.harnesses.model.exchange import Call, Reply, Request, Usage
from tools.harnesses.scenarios import TASK, Scenario

# Each caller has its own counter, so that concurrent calls get the same tokens in every run.
_FIRST_NUMBER = {"lead": 1, "helper": 11, None: 21}


class Script:
    def __init__(self, harness: Harness, scenario: Scenario):
        self._answer_side_call = harness.answer_side_call
        self.steps = {"lead": list(scenario.lead), "helper": list(scenario.helper)}
        self.log: list[dict] = []
        self.errors: list[str] = []

    def reply(self, request: Request, counts: set[str]) -> Reply:
        agent, purpose, action = self._choose_action(request)
        number = _FIRST_NUMBER[agent] + sum(entry["agent"] == agent for entry in self.log)
        usage = _compute_usage(number, counts)
        self.log.append(
            {
                "number": number,
                "agent": agent,
                "purpose": purpose,
                "model": request.model,
                "usage": asdict(usage),
                "call": asdict(action) if isinstance(action, Call) else None,
                "request": request.body,
            }
        )
        return Reply(number, action, usage)

    def _choose_action(self, request: Request) -> tuple[str | None, str | None, Call | str]:
        if side_reply := self._answer_side_call(request):
            return None, *side_reply
        agent = "helper" if TASK in request.user_text else "lead"
        if not self.steps[agent]:
            self.errors.append(f"the {agent} made a call that the script does not have")
            return agent, None, "The script is over."
        step = self.steps[agent].pop(0)
        return agent, None, step(request) if callable(step) else step


def _compute_usage(number: int, counts: set[str]) -> Usage:
    """Return token counts that differ by call and kind, so that a wrong sum can be traced."""
    cache_read = 2000 + 101 * number if "cache_read" in counts else 0
    cache_write = 300 + 13 * number if "cache_write" in counts else 0
    reasoning = 7 + 2 * number if "reasoning" in counts else 0
    uncached, answer = 1000 + 37 * number, 50 + 5 * number
    return Usage(
        uncached + cache_read + cache_write, answer + reasoning, cache_read, cache_write, reasoning
    )
