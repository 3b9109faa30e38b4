"""Builds and evaluates small synthetic ACCORD sessions."""

import json
import re

from cognition_protocols.evaluation import Scored
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.accord import METRICS
from cognition_protocols.session import Session, parse_context

MARKER = "LOCKED_INTENT_CONTRACT"


def make_flagged_term(term, **definitions):
    variants = [{"agent": agent, "definition": text} for agent, text in definitions.items()]
    return {"term": term, "status": "flagged", "variants": variants}


def make_agreed_term(term):
    return {"term": term, "status": "agreed", "definition": "as everyone uses it"}


def make_contract(*entries, **overrides):
    """Build a contract with no errors or warnings. ``overrides`` override its fields."""
    entries = entries or [
        make_flagged_term("lag", api="milliseconds", db="rows behind"),
        make_agreed_term("region"),
    ]
    return {
        "status": "INTENT-LOCKED",
        "roster": [{"identity": "api"}, {"identity": "db"}],
        "problem_frame": [{"id": "s1", "text": "orders go through", "support": 2}],
        "glossary": list(entries),
        "verifiable_objective": make_objective(),
        "flagged_items": [f"ambiguous_term: {e['term']}" for e in entries if "variants" in e],
        **overrides,
    }


def make_objective(**overrides):
    checks = [{"atom": "s1", "criterion": "a test order completes"}]
    return {"owners": {"s1": "api"}, "uncovered": [], "checks": checks, **overrides}


def format_script_output(command, /, **data):
    return json.dumps({"ok": True, "phase": command, "data": data}, indent=2)


def format_handover(locked):
    return f"EXECUTION_REQUEST\n\n{MARKER}: {json.dumps(locked)}\n\nASSIGNMENT: Look into it."


def iter_transcript_commands(recorded_data, name):
    """Yield the arguments, exit code, stdout and stderr of each command in transcript `name`."""
    text = (recorded_data / "accord" / "transcripts" / name).read_text(encoding="utf-8")
    text = re.sub(r"⏎\n(?:\$ | in\| |out\| |err\| )", "", text)
    for block in text.split("=== ")[1:]:
        title, command, *lines = block.splitlines()
        out, err = (
            "\n".join(line[5:] for line in lines if line.startswith(prefix))
            for prefix in ("out|", "err|")
        )
        yield command[2:].split(), int(re.search(r"exit (\d)", title)[1]), out, err


class Recording:
    """A session builder. Spans start one second apart, unless given a ``startTime``."""

    def __init__(self, request="Find the fault.", answer="Done.", skill="accord-initiator"):
        self.skill = skill
        self.context = {"session_id": "s1", "agent_spans": [], "llm_spans": [], "tool_spans": []}
        self._clock = 0
        self.add("agent", agentName="lead", inputContent=request, outputContent=answer, endTime=1e6)

    def add(self, kind, **span):
        self._clock += 1
        defaults = {"spanId": f"{kind}{self._clock}", "startTime": self._clock, "agentName": "lead"}
        self.context[f"{kind}_spans"].append(defaults | span)
        return self

    def tool(self, name, arguments, output=None, **span):
        return self.add("tool", toolName=name, toolArguments=arguments, toolOutput=output, **span)

    def activate(self, **span):
        return self.tool("activate_skill", {"name": self.skill}, "Instructions.", **span)

    def script(self, args, stdout=None, exit_code=0, stderr="", **span):
        stdout = format_script_output(args[0]) if stdout is None else stdout
        return self.tool(
            "run_skill_script",
            {"skill": self.skill, "script": "accord_initiator.py", "args": args},
            {"exit_code": exit_code, "stdout": stdout, "stderr": stderr, "ok": not exit_code},
            **span,
        )

    def lock(self, locked=None, **span):
        stdout = format_script_output("verify", locked_intent_contract=locked or make_contract())
        return self.script(["verify", "--responses", "-"], stdout, **span)

    def turn(self, agent, request, reply="Noted.", **span):
        return self.add("agent", agentName=agent, inputContent=request, outputContent=reply, **span)

    def model(self, text, tokens=100, role="user", **span):
        prompt = json.dumps([{"role": role, "content": text}])
        return self.add("llm", **{"prompt": prompt, "promptTokenCount": tokens, **span})

    def declare(self, **prompts):
        for agent, prompt in prompts.items():
            self.model(prompt, role="system", agentName=agent)
        return self

    def evaluate(self, judge=None):
        return Results(self.context, judge)


class Results:
    """Maps a metric name without ``Accord`` to its value, or to its status if not scored."""

    def __init__(self, context, judge=None):
        judge = judge or JudgeService(None).session().for_protocol([])
        session = context if isinstance(context, Session) else parse_context(context)
        self.evaluation = METRICS.evaluate(session, judge)
        self.outcomes = {o.name.removeprefix("Accord"): o for o in self.evaluation.outcomes}
        self.values = {
            name: outcome.value if isinstance(outcome, Scored) else outcome.status
            for name, outcome in self.outcomes.items()
        }

    def __getitem__(self, names):
        return self.values[names] if isinstance(names, str) else tuple(self[name] for name in names)

    def get_reasoning(self, name):
        outcome = self.outcomes[name]
        return outcome.reasoning if isinstance(outcome, Scored) else outcome.reason

    def details(self, name):
        """Parse the JSON in the reasoning of metric `name`, as the platform's API does."""
        text = self.get_reasoning(name)
        return json.loads(text if text.startswith(("[", "{")) else text.split("; ", 1)[1])

    def terms(self):
        return {row["term"]: row for row in self.details("LockedTerms")}
