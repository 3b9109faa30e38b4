import json

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.evaluation import Scored
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.builtin import METRIC_SETS
from cognition_protocols.protocols.catalog import DEFAULT_PROFILE, Catalog
from cognition_protocols.protocols.declared.metrics import GENERAL_METRICS
from cognition_protocols.report.comparison import format_title
from cognition_protocols.results.outcomes import get_stages
from cognition_protocols.results.redaction import redact_content
from cognition_protocols.results.rows import build_row
from cognition_protocols.sandbox.examples import Scenario, generate_session
from cognition_protocols.session import Session, parse_context
from tests.detection.builders import (
    LISTING,
    SKILL,
    build_call_context,
    build_error_result,
    build_llm_call,
    build_system_message,
    build_tool_call,
    build_user_message,
)
from tests.support.command import ROOT
from tests.support.protocols import StubProtocol, make_pipeline

CATALOG = Catalog.load([ROOT / "examples" / "release-protocol.yaml"])
MODEL_CALL = build_llm_call([build_system_message(LISTING), build_user_message("Hi")])
USAGE = {"promptTokenCount": 900, "completionTokenCount": 9}


def build_activation(skill, result="Instructions."):
    return build_tool_call("activate_skill", {"name": skill}, result)


def build_init_call(agents):
    call = {"skill": SKILL, "script": "concord_initiator.py", "args": ["init", "--agents", agents]}
    return build_tool_call("run_skill_script", call, {"exit_code": 0, "stdout": "STATUS: SEND"})


def build_release_session(tool_calls):
    session = json.loads((ROOT / "examples" / "release-session.json").read_bytes())
    return session | {"tool_spans": session["tool_spans"][:tool_calls]}


def build_concord_session(ending):
    return generate_session("made-up", Scenario(concord_ending=ending, repairs=1, history_length=1))


def build_accord_session(tool_calls=None):
    session = generate_session("made-up", Scenario(uses_accord=True, history_length=1))
    return session | {"tool_spans": session["tool_spans"][:tool_calls]}


CASES = [
    ("concord", "agreed", lambda: build_concord_session("SUCCESS")),
    ("concord", "best-effort", lambda: build_concord_session("BEST_EFFORT")),
    ("concord", "stopped", lambda: build_concord_session("unfinished")),
    ("concord", "not-started", lambda: build_call_context(MODEL_CALL, build_activation(SKILL))),
    (
        "concord",
        "not-started",
        lambda: build_call_context(MODEL_CALL, build_activation(SKILL), build_init_call("alone")),
    ),
    (
        "concord",
        "unknown",
        lambda: build_call_context(MODEL_CALL, build_activation("concord-receiver")),
    ),
    ("concord", "unused", lambda: build_call_context(MODEL_CALL)),
    (
        "concord",
        "uncertain",
        lambda: build_call_context(MODEL_CALL, build_tool_call("playbook", {"title": SKILL})),
    ),
    (
        "concord",
        "refused",
        lambda: build_call_context(build_activation(SKILL, build_error_result("Unknown skill"))),
    ),
    ("accord", "locked", build_accord_session),
    ("accord", "stopped", lambda: build_accord_session(3)),
    ("accord", "not-started", lambda: build_call_context(build_activation("accord-initiator"))),
    ("accord", "unknown", lambda: build_call_context(build_activation("accord-receiver"))),
    ("release", "stopped", lambda: build_release_session(2)),
    ("release", "not-started", lambda: build_call_context(build_activation("release-notes"))),
]


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(CATALOG, JudgeService(None))


def get_outcome(result, protocol):
    return next(
        run["outcome"] for run in build_row(result, CATALOG)["runs"] if run["name"] == protocol
    )


@pytest.mark.parametrize(("protocol", "expected", "build_context"), CASES)
def test_a_session_has_its_real_outcome_also_without_content(
    pipeline, protocol, expected, build_context
):
    result = pipeline.analyze(parse_context(build_context()))
    assert get_outcome(result, protocol) == expected
    assert get_outcome(redact_content(result, CATALOG), protocol) == expected
    assert expected in get_stages(CATALOG.get_profile(protocol))


@pytest.mark.parametrize(
    ("build_context", "expected_summary"),
    [
        (
            lambda: build_call_context(
                MODEL_CALL, build_activation(SKILL), build_init_call("alone")
            ),
            "CONCORD never started: it was not given two or more different agents",
        ),
        (
            lambda: build_call_context(build_activation("accord-initiator"), MODEL_CALL | USAGE),
            "ACCORD never started: it ran no phase and locked no contract",
        ),
    ],
)
def test_a_run_that_never_started_says_why_and_took_no_tokens(
    pipeline, build_context, expected_summary
):
    assert (
        expected_summary
        in build_row(pipeline.analyze(parse_context(build_context())), CATALOG)["verdicts"]
    )


@pytest.mark.parametrize(
    ("protocol", "values", "finished", "expected"),
    [
        ("concord", {"ConcordReachedEnd": 1, "ConcordCommitted": 1}, True, "agreed"),
        ("concord", {"ConcordReachedEnd": 1, "ConcordCommitted": 0}, True, "best-effort"),
        ("concord", {"ConcordReachedEnd": 1}, True, "unknown"),
        ("concord", {}, None, "not-evaluated"),
        ("accord", {"AccordConverged": 1}, True, "locked"),
        ("accord", {"AccordConverged": 0, "AccordCanonicalValid": 0}, False, "invalid"),
        ("accord", {"AccordConverged": 0}, False, "stopped"),
        ("release", {"StepsCompleted": 1}, True, "finished"),
        ("release", {"ScriptCalls": 1}, None, "activated"),
    ],
)
def test_a_report_with_metrics_alone_has_an_outcome(protocol, values, finished, expected):
    result = make_pipeline(StubProtocol("other")).analyze(Session("made-up"))
    (protocol_result,) = result.protocols
    protocol_result.name, protocol_result.finished = protocol, finished
    protocol_result.metrics = [Scored(name=name, value=value) for name, value in values.items()]
    assert get_outcome(result, protocol) == expected


def test_a_cancelled_run_is_distinguished_from_a_stalled_run(pipeline):
    result = pipeline.analyze(parse_context(build_concord_session("unfinished")))
    result.protocols[0].details["outcome"] = "ABORTED"
    assert get_outcome(result, "concord") == "cancelled"


def test_an_evaluator_failure_gives_the_outcome_not_evaluated():
    result = make_pipeline(StubProtocol("other", outcomes=ValueError())).analyze(Session("made-up"))
    assert (get_outcome(result, "other"), build_row(result, CATALOG)["hasFailures"]) == (
        "not-evaluated",
        True,
    )


def test_no_agreement_includes_every_unsuccessful_outcome():
    outcomes = {"best-effort", "cancelled", "stopped", "not-started"}
    assert set(get_stages(CATALOG.get_profile("concord"))["no-agreement"].outcomes) == {
        "no-agreement",
        *outcomes,
    }


def test_every_builtin_metric_has_a_unique_title():
    names = {
        *GENERAL_METRICS,
        *(name for source in METRIC_SETS.values() for name in source.definitions),
    }
    profiles = [DEFAULT_PROFILE, *map(CATALOG.get_profile, METRIC_SETS)]
    titles = {name: title for source in profiles for name, title in source.metric_titles.items()}
    assert names - set(titles) == set()
    assert len(set(titles.values())) == len(titles)
    assert [format_title(CATALOG, f"p/{name}") for name in ("Step2Tokens", "AskedFirst")] == [
        "P: Step 2 tokens",
        "P: Asked first",
    ]
