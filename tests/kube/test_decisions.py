"""Steps and statuses on a fake clock. Every status is checked for consistency."""

from datetime import UTC, datetime, timedelta

import pytest

from cognition_protocols.base.errors import AttemptError
from cognition_protocols.evaluation import Failed, Scored, Skipped
from cognition_protocols.evaluation.questions import JudgeSpend
from cognition_protocols.kube import status
from cognition_protocols.kube.conditions import measure_json_size
from cognition_protocols.kube.controller import to_body
from cognition_protocols.kube.decisions import ReconcileAction, build_events, decide_next_step
from cognition_protocols.kube.types import Analysis
from cognition_protocols.results.model import Failure, ProtocolResult, SessionResult
from tests.support.kube import assert_status_consistent

MISSING = AttemptError("SessionNotFound", "not there")
OUTAGE = AttemptError("GraphUnavailable", "down")
TOO_LARGE = AttemptError("SessionTooLarge", "too large", permanent=True)
REFUSED = Failed(name="J", reason="bad key", cause="JudgeUnavailable", permanent=True)


def make_time(seconds):
    return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def make_result(*metrics, **fields):
    protocol = ProtocolResult(name="p", enabled=True, activated=True, metrics=list(metrics))
    return SessionResult(session_id="s", protocols=[protocol], **fields)


class Resource:
    def __init__(self, **spec):
        metadata = {"name": "a", "uid": "u", "generation": 1, "resourceVersion": "1"}
        self.analysis = Analysis(metadata=metadata, spec={"session_id": "s", **spec})
        self.events = []

    @property
    def status(self):
        return self.analysis.status

    def apply_transition(self, transition, now=0):
        self.analysis.status = transition(self.analysis, make_time(now))
        assert_status_consistent(to_body(self.analysis))
        return self

    def start(self, now=0):
        return self.apply_transition(status.build_running_status, now)

    def attempt(self, outcome, now=0, jitter=0):
        before = self.status
        self.start(now).apply_transition(
            lambda analysis, time: status.build_outcome_status(analysis, outcome, time, jitter), now
        )
        self.events += [event.reason for event in build_events(before, self.status)]
        return self

    def edit(self, **spec):
        self.analysis.spec = self.analysis.spec.model_copy(update=spec)
        self.analysis.metadata.generation += 1
        return self

    def mark_deleted(self):
        self.analysis.metadata.deletion_timestamp = make_time(0)
        return self

    def get_state(self, type):
        condition = self.status.get_condition(type)
        return condition and (condition.status, condition.reason)


def make_resource_with_ttl(seconds):
    return Resource(ttl_seconds_after_finished=seconds)


STEPS = {
    "new": (Resource(), 0, ReconcileAction.ATTEMPT),
    "being deleted": (Resource().mark_deleted(), 0, ReconcileAction.NONE),
    "to be suspended": (Resource().start().edit(suspend=True), 0, ReconcileAction.SUSPEND),
    "suspended": (
        Resource(suspend=True).apply_transition(status.build_suspended_status),
        0,
        ReconcileAction.NONE,
    ),
    "succeeded": (Resource().attempt(make_result()), 10**6, ReconcileAction.NONE),
    "stalled": (Resource().attempt(TOO_LARGE), 10**6, ReconcileAction.NONE),
    "retry not due": (Resource().attempt(MISSING), 1, make_time(2)),
    "retry due": (Resource().attempt(MISSING), 2, ReconcileAction.ATTEMPT),
    "edit skips the backoff": (
        Resource().attempt(MISSING).edit(request_id="x"),
        0,
        ReconcileAction.ATTEMPT,
    ),
    "edit outranks expiry": (
        make_resource_with_ttl(0).attempt(make_result()).edit(request_id="x"),
        9,
        ReconcileAction.ATTEMPT,
    ),
    "not expired": (make_resource_with_ttl(60).attempt(make_result()), 59, make_time(60)),
    "expired": (make_resource_with_ttl(60).attempt(TOO_LARGE), 60, ReconcileAction.DELETE),
    "no expiry while retrying": (make_resource_with_ttl(0).attempt(MISSING), 1, make_time(2)),
    "handed back": (
        Resource(backoff_limit=0).start().apply_transition(status.build_released_status),
        0,
        ReconcileAction.ATTEMPT,
    ),
    "left by an earlier operator": (Resource().start(-1), 0, ReconcileAction.ATTEMPT),
    "left on its last attempt": (Resource(backoff_limit=0).start(-1), 0, ReconcileAction.GIVE_UP),
    "running in our time": (Resource().start(1), 2, make_time(616)),
    "running and overdue": (Resource().start(1), 616, ReconcileAction.ATTEMPT),
}


@pytest.mark.parametrize(("resource", "now", "expected"), STEPS.values(), ids=STEPS)
def test_the_next_step(resource, now, expected):
    assert (
        decide_next_step(resource.analysis, make_time(now), active_since=make_time(0)) == expected
    )


def collect_retry_delays(resource, error, count, jitter=0):
    seconds = []
    for _ in range(count):
        now = sum(seconds)
        due = resource.attempt(error, now, jitter).status.next_retry_time
        seconds.append((due - make_time(now)).total_seconds())
    return seconds


def test_retry_delays_double_up_to_five_minutes_until_the_backoff_limit():
    resource = Resource(backoff_limit=10)
    assert collect_retry_delays(resource, MISSING, 10) == [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert resource.attempt(MISSING).get_state("Stalled") == ("True", "BackoffLimitExceeded")
    assert resource.get_state("Ready") == ("False", "SessionNotFound")
    assert resource.events == ["SessionNotFound", "BackoffLimitExceeded"]


def test_jitter_reduces_a_delay_by_at_most_20_percent():
    assert collect_retry_delays(Resource(), MISSING, 2, jitter=1) == [1.6, 3.2]


def test_an_outage_backs_off_and_uses_no_attempts():
    resource = Resource(backoff_limit=0)
    assert collect_retry_delays(resource, OUTAGE, 7) == [2, 2, 4, 8, 16, 30, 30]
    assert resource.attempt(make_result()).status.attempts == 1
    assert resource.events == ["GraphUnavailable", "Recovered"]


def test_a_spec_change_resets_the_status():
    resource = Resource().attempt(MISSING).attempt(make_result()).edit(request_id="x").start(50)
    assert (resource.status.attempts, resource.status.start_time) == (1, make_time(50))
    assert resource.status.protocols is None
    assert resource.get_state("Ready") == ("Unknown", "Progressing")


def test_a_repeated_failure_keeps_its_first_transition_time():
    ready = (
        Resource().attempt(MISSING, 0).attempt(MISSING, 5).start(9).status.get_condition("Ready")
    )
    assert (ready.reason, ready.last_transition_time) == ("SessionNotFound", make_time(0))


BROKEN = Failure(protocol="q", reason="DetectorFailed", message="boom")


@pytest.mark.parametrize(
    ("outcome", "phase", "reason", "detected", "evaluated"),
    [
        (
            make_result(Skipped(name="M", reason="no judge")),
            "Succeeded",
            "Succeeded",
            "True",
            "True",
        ),
        (make_result(failures=[BROKEN]), "Retrying", "DetectorFailed", "False", "True"),
        (
            make_result(Failed(name="M", reason="boom")),
            "Retrying",
            "EvaluatorFailed",
            "True",
            "False",
        ),
        (make_result(REFUSED), "Failed", "JudgeUnavailable", "True", "False"),
        (make_result(REFUSED, failures=[BROKEN]), "Retrying", "DetectorFailed", "False", "False"),
        (TOO_LARGE, "Failed", "SessionTooLarge", "Unknown", "Unknown"),
    ],
)
def test_an_outcome_sets_the_phase_and_conditions(outcome, phase, reason, detected, evaluated):
    resource = Resource().attempt(outcome)
    assert (resource.status.phase, resource.get_state("Ready")[1]) == (phase, reason)
    assert (resource.get_state("Detected")[0], resource.get_state("Evaluated")[0]) == (
        detected,
        evaluated,
    )


@pytest.mark.parametrize(
    ("outcome", "passed"),
    [
        (make_result(Scored(name="M", value=0.6)), ("True", "ThresholdsMet")),
        (make_result(Scored(name="M", value=0.5)), ("False", "ThresholdNotMet")),
        (make_result(Skipped(name="M", reason="no judge")), ("Unknown", "MetricMissing")),
        (make_result(), ("Unknown", "MetricMissing")),
        (MISSING, ("Unknown", "NoResult")),
    ],
)
def test_thresholds_affect_only_the_passed_condition(outcome, passed):
    resource = Resource(thresholds=[{"metric": "M", "min": 0.6}]).attempt(outcome)
    assert resource.get_state("Passed") == passed
    assert resource.status.phase == Resource().attempt(outcome).status.phase


@pytest.mark.parametrize(
    ("outcome", "passed"),
    [
        (make_result(Scored(name="M", value=0.6)), ("True", "ThresholdsMet")),
        (make_result(Skipped(name="M", reason="no judge")), ("False", "MetricMissing")),
        (make_result(Failed(name="M", reason="outage")), ("Unknown", "MetricMissing")),
        (MISSING, ("Unknown", "NoResult")),
        (AttemptError("SessionTooLarge", "too large", permanent=True), ("False", "NoResult")),
    ],
)
def test_a_strict_gate_fails_on_unknown_metrics_after_the_last_retry(outcome, passed):
    resource = Resource(thresholds=[{"metric": "M", "min": 0.6}], failOn="Unknown")
    assert resource.attempt(outcome).get_state("Passed") == passed


@pytest.mark.parametrize(
    ("fields", "passed"),
    [
        ({"activated": True}, ("True", "ThresholdsMet")),
        ({"enabled": True}, ("False", "ProtocolNotUsed")),
        ({"agents_uncertain": ["lead"]}, ("False", "ProtocolNotUsed")),
    ],
)
def test_a_required_protocol_must_be_activated(fields, passed):
    outcome = SessionResult(session_id="s", protocols=[ProtocolResult(name="concord", **fields)])
    assert Resource(require=["concord"]).attempt(outcome).get_state("Passed") == passed


def make_large_result(text, protocols, entries):
    names = [f"{number}{text}" for number in range(entries)]
    metrics = [Scored(name=name, value=-1.2345678901234567e-300) for name in names]
    metrics += [kind(name=name, reason=text) for name in names for kind in (Skipped, Failed)]
    fields = {
        "activated": True,
        "enabled": True,
        "agents_enabled": names,
        "agents_activated": names,
    }
    return SessionResult(
        session_id=text,
        protocols=[ProtocolResult(name=n, metrics=metrics, **fields) for n in names[:protocols]],
        failures=[Failure(protocol=text, reason="DetectorFailed", message=text)],
        warnings=names,
        judge=JudgeSpend(model=text),
    )


@pytest.mark.parametrize("character", ["a", "<", "🙂", "\0"])
def test_a_status_stays_under_32_kib(character):
    resource = Resource(thresholds=[{"metric": f"{n}" * 100, "min": 0} for n in range(64)])
    resource.attempt(make_large_result(character * 1200, protocols=9, entries=22))
    assert measure_json_size(to_body(resource.status)) < 32 * 1024
    assert resource.status.truncated


def test_a_status_has_the_revision_of_each_declared_protocol():
    result = make_result()
    result.protocols.append(ProtocolResult(name="declared", enabled=True, revision="r1"))
    protocols = to_body(Resource().attempt(result).status)["protocols"]
    assert protocols == [{"name": "p"}, {"name": "declared", "revision": "r1"}]


def test_truncation_drops_agent_names_before_metric_values():
    outcome = make_result(*(Scored(name=f"Metric{n}", value=n) for n in range(46)))
    assert Resource().attempt(outcome).status.truncated is None
    outcome.protocols[0].agents_enabled = [f"agent-{n}" for n in range(50_000)]
    truncated_status = Resource().attempt(outcome).status
    assert (len(truncated_status.protocols[0].metrics), truncated_status.truncated) == (46, True)
