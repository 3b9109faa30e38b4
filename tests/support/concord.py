"""Loads recorded CONCORD runs as sessions, and builds synthetic sessions."""

import json
from datetime import datetime

from cognition_protocols.evaluation import Skip
from cognition_protocols.protocols.concord import METRICS
from cognition_protocols.session import parse_context

STATE = "runs/concord-state-0badcafe.json"


def load_scripted_session(recorded_data, session_id="concord-scripted"):
    """Load the scripted G2 run: SUCCESS in 2 rounds, with agent b worst off at 0.92."""
    path = recorded_data / "concord/scripted/g2-repair-then-success.extract.json"
    extract = json.loads(path.read_bytes())
    recording = Recording(session_id)
    for call in extract["calls"]:
        recording.script(*call.pop("args"), script=extract["script"], **call)
    return recording.session


def load_delegation_session(recorded_data, session_id="concord-exchanged"):
    """Load a real G0 run, which consists only of delegation calls."""
    recording = Recording(session_id)
    recording.activate("l9-concord-initiator")
    for line in (
        (recorded_data / "concord/real/2026-10-07-1436/exchange.jsonl").read_bytes().splitlines()
    ):
        exchange = json.loads(line)
        start, end = (datetime.fromisoformat(exchange[k]).timestamp() for k in ("t_start", "t_end"))
        span = recording.delegate(exchange["to"], exchange["prompt"], exchange["stdout"])
        span.update(startTime=start, endTime=end)
    return recording.session


class Recording:
    """A session builder. Agent `lead` makes sequential calls, one second apart."""

    def __init__(self, session_id="made-up"):
        self.session = {"session_id": session_id, "llm_spans": [], "tool_spans": []}
        self._clock = 0

    def tool(self, name, arguments, output):
        span = self._add_span("tool_spans")
        span.update(toolName=name, toolArguments=json.dumps(arguments), toolOutput=output)
        return span

    def script(
        self, *args, stdin="", stdout="", stderr="", exit_code=0, script="concord_initiator.py"
    ):
        skill = "concord-receiver" if "receiver" in script else "concord-initiator"
        return self.tool(
            "run_skill_script",
            {"skill": skill, "script": script, "args": args, "stdin": stdin},
            json.dumps({"exit_code": exit_code, "stdout": stdout, "stderr": stderr}),
        )

    def init(self, *flags, agents="a,b", state=STATE):
        return self.script(
            "init", "--quiet", "--agents", agents, *flags, stdout=f"State: {state}\n"
        )

    def handle(self, *replies, flags=(), **output):
        output.setdefault("stdout", "STATUS: SEND\n")
        return self.script("handle", *flags, stdin="\n".join(replies), **output)

    def activate(self, skill="concord-initiator"):
        return self.tool("activate_skill", {"name": skill}, "The instructions.")

    def delegate(self, agent, request, reply):
        return self.tool(f"delegate_to_{agent}", {"task": request}, reply)

    def add_llm_call(self, tokens):
        self._add_span("llm_spans").update(promptTokenCount=tokens)

    def evaluate(self, judge=None):
        return evaluate(self.session, judge)

    def _add_span(self, kind):
        self._clock += 1
        times = {"startTime": self._clock, "endTime": self._clock + 0.5}
        span = {"spanId": f"s{self._clock}", "agentName": "lead", **times}
        self.session[kind].append(span)
        return span


class NoJudge:
    def ask(self, question):
        self.require()

    def require(self):
        raise Skip("no judge is configured")


class Result:
    """An evaluation by metric name, without "Concord". A skipped metric's value is None."""

    def __init__(self, evaluation):
        self.summary, self.finished = evaluation.summary, evaluation.finished
        self.details = evaluation.details
        self.outcomes = {
            outcome.name.removeprefix("Concord"): outcome for outcome in evaluation.outcomes
        }

    def __getitem__(self, name):
        outcome = self.outcomes[name.removeprefix("Concord")]
        assert outcome.status != "failed", outcome
        return outcome.value if outcome.status == "scored" else None

    def values(self, *names):
        return tuple(self[name] for name in names)

    def get_reasoning(self, name):
        outcome = self.outcomes[name]
        return outcome.reasoning if outcome.status == "scored" else outcome.reason


def evaluate(session, judge=None):
    return Result(METRICS.evaluate(parse_context(session), judge or NoJudge()))


def make_anchor_reply(agent=None, reject=0, ideal=100, **attributes):
    body = f"<raw_reject>{reject}</raw_reject><raw_ideal>{ideal}</raw_ideal>"
    return format_element("concord-anchor-reply", body, agent=agent, **attributes)


def make_candidate_reply(agent, text, id=None):
    body = f"<candidate>{text}</candidate><rationale>It is cheap.</rationale>"
    return format_element("concord-candidate-reply", body, agent=agent, id=id)


def make_score_reply(agent, raws):
    return format_element("concord-score-reply", format_scores(raws), agent=agent)


def format_scores(raws):
    """Format `raws`, which maps candidate ids to a raw score or a (score, reasoning) pair."""
    pairs = {c: raw if isinstance(raw, tuple) else (raw, "So be it.") for c, raw in raws.items()}
    return "".join(
        format_element(
            "score", f"<raw>{raw}</raw><reasoning>{reasoning}</reasoning>", candidate_id=candidate
        )
        for candidate, (raw, reasoning) in pairs.items()
    )


def format_element(tag, body="", **attributes):
    attribute_text = "".join(f' {name}="{value}"' for name, value in attributes.items() if value)
    return f"<{tag}{attribute_text}>{body}</{tag}>"


def make_seeded_recording(*flags, texts=("restart the api", "add an index")):
    """Build a G2 run of agents a and b that stops before the seed candidates are scored."""
    recording = Recording()
    recording.init(*flags)
    recording.handle(make_anchor_reply("a"), make_anchor_reply("b"))
    recording.handle(
        make_candidate_reply("a", texts[0], "seed-a"), make_candidate_reply("b", texts[1], "seed-b")
    )
    return recording


def make_seed_score_replies(a=(90, 20), b=(85, 90)):
    """Build the score replies of agents a and b for seed-a and seed-b."""
    ids = ("seed-a", "seed-b")
    return [
        make_score_reply(n, dict(zip(ids, raws, strict=True))) for n, raws in (("a", a), ("b", b))
    ]
