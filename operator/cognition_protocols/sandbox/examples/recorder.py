"""The fictional agents of the synthetic sessions, and the recorder of their conversation.

The recorder writes a session file in the format of the MAS-Lab harness.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random
from typing import Any

LEAD = "lead"
TASK = "Orders have been timing out since this morning's release. Agree on one fix."


@dataclass(frozen=True)
class Specialist:
    name: str
    role: str
    #: The agent's definition of each term. Some definitions conflict, for ACCORD to resolve.
    vocabulary: dict[str, str]
    proposal: str


SPECIALISTS = (
    Specialist(
        "api",
        "the order service",
        {"lag": "milliseconds until the first byte", "region": "a cloud region"},
        "Roll the order service back to yesterday's build",
    ),
    Specialist(
        "database",
        "the order database",
        {"lag": "rows that a replica has yet to apply", "region": "a cloud region"}
        | {"backlog": "transactions waiting on a lock"},
        "Add the missing index to the orders table",
    ),
    Specialist(
        "support",
        "customer support",
        {"region": "a cloud region", "backlog": "unanswered customer e-mails"},
        "Switch off gift wrapping until the cause is known",
    ),
)

_SKILLS = {
    "accord": "Settle what the task and its terms mean before work starts.",
    "concord": "Reach one decision that every agent can accept.",
}


def build_system_prompts(*, with_skills: bool) -> dict[str, str]:
    def format_skill_list(role: str) -> str:
        bullets = "".join(
            f"\n- **{name}-{role}**: {description}" for name, description in _SKILLS.items()
        )
        return f"\n\n## Available Skills{bullets}" if with_skills else ""

    prompts = {LEAD: f"You lead the response to an incident.{format_skill_list('initiator')}"}
    for agent in SPECIALISTS:
        terms = "".join(f"\n- {term} means {meaning}" for term, meaning in agent.vocabulary.items())
        prompts[agent.name] = f"You speak for {agent.role}.{terms}{format_skill_list('receiver')}"
    return prompts


NOTE = "Made up by cognition_protocols.sandbox.examples. No real agent or model took part."
#: A real model name, so that the synthetic token counts have a price.
MODEL = "gpt-4o"
_CHARACTERS_PER_TOKEN = 4


@dataclass
class RecordedTurn:
    """One call of an agent, with the conversation that its model sees."""

    span: dict[str, Any]
    messages: list[dict[str, str]] = field(default_factory=list)


class Recorder:
    def __init__(
        self, session_id: str, random: Random, start: float, prompts: Mapping[str, str], keep: int
    ) -> None:
        """``prompts`` are system prompts by agent. A prompt records the last ``keep`` messages."""
        self.random = random
        self.text_bytes = 0
        self.session: dict[str, Any] = {
            "note": NOTE,
            "session_id": session_id,
            "agent_spans": [],
            "llm_spans": [],
            "tool_spans": [],
        }
        self._now, self._prompts, self._history_length = start, prompts, keep
        self._turns: list[RecordedTurn] = []

    @property
    def model_calls(self) -> int:
        return len(self.session["llm_spans"])

    @contextmanager
    def record_turn(self, agent: str, request: str) -> Iterator[None]:
        """Attribute the calls in the block to ``agent``. The last message is the turn's output."""
        span = self._start_span("agent", agentName=agent, inputContent=request)
        self._turns.append(RecordedTurn(span, [{"role": "user", "content": request}]))
        yield
        self._end_span(span, 0.01, outputContent=self._turns.pop().messages[-1]["content"])

    def record_model_call(self, text: str) -> None:
        """Record a model call whose completion is ``text``."""
        turn = self._turns[-1]
        system = {"role": "system", "content": self._prompts[turn.span["agentName"]]}
        messages = [system, *turn.messages]
        tokens = sum(len(message["content"]) for message in messages) // _CHARACTERS_PER_TOKEN
        uncached_tokens = len(messages[-1]["content"]) // _CHARACTERS_PER_TOKEN
        prompt = json.dumps([system, *turn.messages[-self._history_length :]])
        self._end_span(
            self._start_span("llm", modelName=MODEL, provider="openai", prompt=prompt),
            self.random.uniform(0.8, 3),
            completion=text,
            promptTokenCount=tokens,
            completionTokenCount=len(text) // _CHARACTERS_PER_TOKEN + 1,
            cacheReadTokenCount=tokens - uncached_tokens if len(turn.messages) > 1 else 0,
        )
        self.text_bytes += len(prompt) + len(text)
        turn.messages.append({"role": "assistant", "content": text})

    def record_tool_call(self, name: str, arguments: Mapping[str, Any], result: str) -> None:
        self._end_tool_span(self._start_tool_span(name, arguments), result)

    def record_script_call(self, skill: str, args: list[str], stdin: str, stdout: str) -> None:
        script = f"{skill.replace('-', '_')}.py"
        self.record_model_call(f"Running {script}.")
        self.record_tool_call(
            "run_skill_script",
            {"skill": skill, "script": script, "args": args, "stdin": stdin},
            json.dumps({"ok": True, "exit_code": 0, "stdout": stdout, "stderr": ""}),
        )

    def record_activation(self, skill: str) -> None:
        self.record_model_call(f"This calls for {skill}.")
        self.record_tool_call("activate_skill", {"name": skill}, f"The instructions of {skill}.")

    def record_delegation(
        self, agent: str, request: str, reply: str, skill: str | None = None
    ) -> None:
        span = self._start_tool_span(f"delegate_to_{agent}", {"task": request})
        with self.record_turn(agent, request):
            if skill:
                self.record_activation(skill)
            self.record_model_call(reply)
        self._end_tool_span(span, reply)

    def _start_tool_span(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return self._start_span("tool", toolName=name, toolArguments=json.dumps(arguments))

    def _end_tool_span(self, span: dict[str, Any], result: str) -> None:
        self._end_span(span, self.random.uniform(0.05, 0.3), toolOutput=result)
        self.text_bytes += len(span["toolArguments"]) + len(result)
        self._turns[-1].messages.append({"role": "tool", "content": result})

    def _start_span(self, kind: str, **fields: str) -> dict[str, Any]:
        spans = self.session[f"{kind}_spans"]
        self._now += 0.01
        span = {
            "spanId": f"{kind}-{len(spans) + 1}",
            "parentSpanId": self._turns[-1].span["spanId"] if self._turns else "",
            "startTime": round(self._now, 3),
            **fields,
        }
        spans.append(span)
        return span

    def _end_span(self, span: dict[str, Any], seconds: float, **fields: Any) -> None:
        self._now += seconds
        span.update(endTime=round(self._now, 3), success=True, **fields)
