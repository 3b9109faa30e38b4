"""The cost of checking rules: against AgentLTL, within an analysis, and as sessions grow.

Checking starts from decoded calls on both sides, and ends with a verdict and an explanation for
each rule. Reading starts from arguments and results as JSON text. AgentLTL only decodes them, while
we also look for wrappers, denials, truncation, skills and commands. AgentLTL's cost grows
quadratically for these rules. The benchmark fails unless all verdicts are equal.
"""

import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from random import Random

import yaml

from benchmarks.measurements import Measurement
from cognition_protocols.activity.session_events import get_events
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import Error
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition, ProtocolSpec
from cognition_protocols.protocols.rules.checking import CompiledRule
from cognition_protocols.protocols.rules.spec import Rule
from cognition_protocols.sandbox.examples import TYPICAL, generate_session
from cognition_protocols.session import Session, ToolCall, parse_context

#: A tool's name, and its arguments and result as JSON.
type _Call = tuple[str, str, str]

_PEER_REQUIREMENT = "agentltl==0.2.1"
_PEER_DIRECTORY = Path("build", _PEER_REQUIREMENT.replace("==", "-"))
# The speed of a shared machine drifts by more than the margins of these targets.
_ROUNDS_BY_CALL_COUNT = {10: 15, 100: 3, 1000: 1}
_SCALING_ROUNDS = 13
_CALLS_PER_ROUND = 3000
_FAULT_RATE = 0.1
_SAME_ORDER = "event.arguments.order_id == trigger.arguments.order_id"
# `agentltl_peer.py` states the same rules.
_SHOP_RULES = f"""
- {{name: Authenticated, when: {{tools: [refund]}}, requireBefore: {{tools: [find_user]}}}}
- name: OnlyDelivered
  when: {{tools: [refund]}}
  requireBefore:
    tools: [get_order]
    where: {_SAME_ORDER} && event.result.status == 'delivered'
- name: EachConfirmed
  when: {{tools: [refund]}}
  requireBefore: {{tools: [confirm]}}
  since: {{tools: [refund]}}
- {{name: OncePerOrder, when: {{tools: [refund]}}, maxCount: 1, per: event.arguments.order_id}}
- name: CustomerNotified
  when: {{tools: [refund]}}
  requireAfter: {{tools: [notify], where: {_SAME_ORDER}}}
- {{name: NoDeletion, when: {{tools: [delete_user]}}, maxCount: 0}}
"""
# They use every kind of event and constraint, and most have triggers in the typical session.
_TYPICAL_RULES = """
- {when: {commands: [concord_initiator.py]}, requireBefore: {skills: [concord-initiator]}}
- {when: {commands: [accord_initiator.py]}, requireBefore: {skills: [accord-*]}}
- {when: {commands: ['*.py'], where: '!event.succeeded'}, maxCount: 2}
- {when: {commands: ['*.py']}, requireAfter: {messages: [agent]}, until: {commands: ['*.py']}}
- {when: {commands: [git push --force]}, maxCount: 0}
- {when: {commands: [git push]}, requireBefore: {commands: [pytest]}, since: {writes: ['*']}}
- {when: {skills: ['*']}, maxCount: 3, per: event.name}
- {when: {skills: [concord-*]}, requireBefore: {messages: [user]}}
- when: {skills: ['*-receiver']}
  requireBefore: {delegations: ['*'], where: event.target == trigger.agent}
- {when: {delegations: ['*']}, requireBefore: {skills: ['*-initiator']}}
- {when: {delegations: ['*']}, maxCount: 9, per: event.target}
- {when: {delegations: ['*'], where: "event.text.matches('(?i)password')"}, maxCount: 0}
- {when: {delegations: [database]}, requireAfter: {delegations: [support]}}
- {when: {tools: [read_logs]}, maxCount: 100}
- {when: {tools: [read_logs], where: event.arguments.page > 3}, maxCount: 0}
- {when: {tools: [read_logs]}, requireAfter: {messages: [agent]}}
- when: {tools: [run_skill_script]}
  requireBefore:
    tools: [activate_skill]
    where: event.arguments.name == trigger.arguments.skill_name
- {when: {tools: [activate_skill]}, minCount: 1}
- {when: {reads: ['.env']}, maxCount: 0}
- {when: {messages: [user]}, requireAfter: {messages: [agent]}, until: {messages: [user]}}
"""


def measure_rules() -> Iterator[Measurement]:
    rules = [CompiledRule(Rule.model_validate(item)) for item in yaml.safe_load(_SHOP_RULES)]
    yield from _measure_against_peer(rules)
    yield _measure_analysis_overhead()
    yield _measure_scaling("Rules, 10x calls", rules)
    joins = [item for item in rules if "order_id" in item.rule.model_dump_json()]
    yield _measure_scaling("Rules that join on an argument, 10x calls", joins)


def _generate_calls(call_count: int, seed: int) -> list[_Call]:
    """Return a made-up session that refunds orders. It violates each rule with ``_FAULT_RATE``."""
    random, order_count = Random(seed), call_count // 4

    def choose_faulty_order() -> int | None:
        return random.randrange(order_count) if random.random() < _FAULT_RATE else None

    anonymous, pending, unconfirmed, repeated, silent, deleted = (
        choose_faulty_order() for _ in range(6)
    )
    calls = [("find_user", "{}", '{"user_id": 7}')] if anonymous is None else []
    for order in range(order_count):
        names = ["get_order", "confirm", "refund", "notify"]
        names += ["refund"] * (order == repeated) + ["delete_user"] * (order == deleted)
        omitted = {"confirm": unconfirmed, "notify": silent}
        arguments = json.dumps({"order_id": f"#{seed}-{order}"})
        result = json.dumps({"status": "pending" if order == pending else "delivered"})
        calls += [(name, arguments, result) for name in names if omitted.get(name) != order]
    return calls


def _read_session(calls: list[_Call]) -> Session:
    """Return a session whose events have been read."""
    tool_calls = [
        ToolCall(name=name, input=arguments, output=result, start=start, end=start + 0.5)
        for start, (name, arguments, result) in enumerate(calls, 1_700_000_000)
    ]
    get_events(session := Session("made-up", tool_calls=tool_calls), "tools")
    return session


def _check_sessions(
    rules: Sequence[CompiledRule], sessions: Iterable[Session]
) -> list[dict[str, bool]]:
    """Return whether each rule is not violated, for each session."""
    verdicts = []
    for session in sessions:
        statuses = {item.rule.name: item.check(session).result.status for item in rules}
        if "unknown" in statuses.values():
            raise Error(f"a rule is unknown in a complete session: {statuses}")
        verdicts.append({name: status != "violated" for name, status in statuses.items()})
    return verdicts


def _measure_cpu_ms(work: Callable[[], object]) -> float:
    gc.collect()
    start_time = time.process_time()
    work()
    return 1000 * (time.process_time() - start_time)


def _measure_against_peer(rules: Sequence[CompiledRule]) -> Iterator[Measurement]:
    python = _PEER_DIRECTORY / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", _PEER_DIRECTORY], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", _PEER_REQUIREMENT], check=True)
    for call_count, round_count in _ROUNDS_BY_CALL_COUNT.items():
        inputs = [_generate_calls(call_count, n) for n in range(_CALLS_PER_ROUND // call_count)]
        verdicts = _check_sessions(rules, map(_read_session, inputs))
        checking_rounds, total_rounds = [], []
        for _ in range(round_count):
            output = subprocess.check_output(
                [python, "-I", Path(__file__).with_name("agentltl_peer.py")],
                input=json.dumps(inputs).encode(),
            )
            peer_verdicts, peer_reading, peer_checking = json.loads(output)
            if peer_verdicts != verdicts:
                raise Error(f"AgentLTL gives other verdicts on sessions of {call_count} calls")
            sessions: list[Session] = []
            reading = _measure_cpu_ms(partial(sessions.extend, map(_read_session, inputs))) / 1000
            checking = _measure_cpu_ms(partial(_check_sessions, rules, sessions)) / 1000
            count = len(inputs)
            checking_rounds.append((count / checking, count / peer_checking))
            total_rounds.append(
                (count / (reading + checking), count / (peer_reading + peer_checking))
            )
        measurement = partial(Measurement, against="AgentLTL", unit="sessions/s")
        name = f"sessions of {call_count:,} calls"
        yield measurement(name=f"Checking six rules, {name}", rounds=checking_rounds, at_least=2)
        # It has no target, since only we look for denials, truncation, skills and commands.
        yield measurement(name=f"Reading and checking, {name}", rounds=total_rounds)


def _measure_analysis_overhead() -> Measurement:
    items = enumerate(yaml.safe_load(_TYPICAL_RULES))
    rules = [Rule.model_validate({"name": f"Rule{index}"} | item) for index, item in items]
    catalog, recorded = Catalog.load(), generate_session("usual", TYPICAL)
    catalog.add_definition(ProtocolDefinition(name="twenty", spec=ProtocolSpec(rules=rules)))
    with_rules, plain = (Pipeline(item, JudgeService(None)) for item in (catalog, Catalog.load()))

    def measure_analysis(pipeline: Pipeline) -> float:
        # A new session each time, so that no decoded payload is cached.
        return _measure_cpu_ms(partial(pipeline.analyze, parse_context(recorded)))

    return Measurement(
        name=f"Analysis with {len(rules)} rules, usual session",
        against="no rules",
        unit="ms",
        rounds=[(measure_analysis(with_rules), measure_analysis(plain)) for _ in range(15)],
        at_most=1.5,
    )


def _measure_scaling(name: str, rules: Sequence[CompiledRule]) -> Measurement:
    large, small = [_generate_calls(5000, 0)], [_generate_calls(500, seed) for seed in range(10)]
    rounds = [
        (
            _measure_cpu_ms(partial(_check_sessions, rules, map(_read_session, large))),
            _measure_cpu_ms(partial(_check_sessions, rules, map(_read_session, small)))
            / len(small),
        )
        for _ in range(_SCALING_ROUNDS)
    ]
    return Measurement(name=name, against="1x", unit="ms", rounds=rounds, at_most=12)
