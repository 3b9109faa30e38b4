"""A declared protocol's steps, on synthetic sessions."""

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.settings import Limits
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.session import parse_context, to_context
from cognition_protocols.traces import read_sessions
from tests.detection.builders import (
    build_call_context,
    build_error_result,
    build_tool_call,
    to_parametrize_args,
    truncate_after,
)
from tools.harnesses.catalog import RECORDINGS

STEPS = ["ship-it", "check.py lint", "scripts/sign.sh", "publish"]
SCRIPT_DIRECTORY = "/skills/ship-it/scripts"
STEP_METRICS = ("StepsCompleted", "StepCompletion", "StepReached", "StepOrderViolations")


def build_bash_call(line, result="ok"):
    return build_tool_call("Bash", {"command": line.replace("@", f"{SCRIPT_DIRECTORY}/")}, result)


LOAD = build_tool_call("activate_skill", {"name": "ship-it"})
LINT, SIGN, PUBLISH = (
    build_bash_call("@check.py lint"),
    build_bash_call("@sign.sh"),
    build_tool_call("publish", {}),
)
FAILURE = build_error_result("Exit code 1\nbad")
DONE, NO_LINT, LINT_UNKNOWN = (1, 1, 4, 0), (0, 0.75, 4, 2), (None, None, 4, None)
RUNS = {
    "in order": ([LOAD, LINT, SIGN, PUBLISH], DONE),
    "stopped": ([LOAD, LINT], (0, 0.5, 2, 0)),
    "stopped by a failure": ([LOAD, LINT, build_bash_call("@sign.sh", FAILURE)], (0, 0.5, 2, 0)),
    "swapped": ([LOAD, SIGN, LINT, PUBLISH], (1, 1, 4, 1)),
    "too early, and again": ([LOAD, PUBLISH, LINT, SIGN, PUBLISH], (1, 1, 4, 1)),
    "repeated": ([LOAD, LINT, SIGN, LINT, LOAD, PUBLISH], DONE),
    "one line": ([LOAD, build_bash_call("@check.py lint && @sign.sh"), PUBLISH], DONE),
    "one line, swapped": (
        [LOAD, build_bash_call("@sign.sh && @check.py lint"), PUBLISH],
        (1, 1, 4, 1),
    ),
    "a script stands for its skill": ([LINT, SIGN, PUBLISH], DONE),
    "help does not": ([build_bash_call("@sign.sh --help")], (0, 0, 0, 0)),
    "an MCP tool": ([LOAD, LINT, SIGN, build_tool_call("mcp__hub__publish", {})], DONE),
    "a similar tool": ([LOAD, LINT, SIGN, build_tool_call("unpublish", {})], (0, 0.75, 3, 0)),
    "a tool's error": (
        [LOAD, LINT, SIGN, build_tool_call("publish", {}, build_error_result("no"))],
        (0, 0.75, 3, 0),
    ),
    "a tool's exit code": (
        [LOAD, LINT, SIGN, build_tool_call("publish", {}, {"exit_code": 1})],
        (0, 0.75, 3, 0),
    ),
    "no result": ([LOAD, LINT, SIGN, build_tool_call("publish", {}, None)], (None, None, None, 0)),
    "unknown, and stopped": ([LOAD, build_bash_call("@check.py lint | tail")], (0, None, None, 0)),
    "unknown, then done": (
        [LOAD, build_bash_call("@check.py lint | tail"), LINT, SIGN, PUBLISH],
        DONE,
    ),
    "unknown, and done late": (
        [LOAD, build_bash_call("@check.py lint | tail"), SIGN, LINT, PUBLISH],
        (1, 1, 4, None),
    ),
}
SCRIPT_TOOL = {"skill": "ship-it", "script": "scripts/check.py", "args": ["lint"]}
LINTS = {
    "a script tool": (build_tool_call("run_skill_script", SCRIPT_TOOL, {"exit_code": 0}), DONE),
    "outside the skill's folder": (build_bash_call("python scripts/check.py --all lint"), DONE),
    "a host": (build_bash_call("@check.py lint -h db"), DONE),
    "--help": (build_bash_call("@check.py lint --help"), NO_LINT),
    "-h": (build_bash_call("@check.py lint -h"), NO_LINT),
    "help": (build_bash_call("@check.py help lint"), NO_LINT),
    "another argument": (build_bash_call("@check.py test"), NO_LINT),
    "another skill's script": (build_bash_call("/skills/pdf/scripts/check.py lint"), NO_LINT),
    "a similar name": (build_bash_call("python recheck.py lint"), NO_LINT),
    "only read": (build_bash_call("cat @check.py | grep lint"), NO_LINT),
    "only planned": (build_tool_call("TodoWrite", {"todos": ["run check.py lint"]}), NO_LINT),
    "failed": (build_bash_call("@check.py lint", FAILURE), NO_LINT),
    "| tail": (build_bash_call("@check.py lint | tail"), LINT_UNKNOWN),
    "|| true": (build_bash_call("@check.py lint || true"), LINT_UNKNOWN),
    "no result": (build_bash_call("@check.py lint", None), LINT_UNKNOWN),
    "a container": (build_bash_call("docker exec app check.py lint"), LINT_UNKNOWN),
    "a variable": (build_bash_call("for a in lint test; do @check.py $a; done"), LINT_UNKNOWN),
    "an unknown shell": (build_tool_call("terminal_x", {"cmd": "./check.py lint"}), LINT_UNKNOWN),
    "cut off": (
        build_tool_call("Bash", truncate_after({"command": "python check.py"}, "che")),
        LINT_UNKNOWN,
    ),
}


def analyze_context(session_context, prefix="ship-", steps=STEPS):
    pipeline = Pipeline.from_environment()
    spec = {"skillPrefixes": [prefix], "steps": steps}
    pipeline.catalog.add_definition(ProtocolDefinition(name="ship", spec=spec))
    result = pipeline.analyze(parse_context(session_context))
    assert not result.problems
    return result


def get_metric_values(session_context, names=STEP_METRICS):
    metrics = {item.name: item for item in analyze_context(session_context).metrics["ship"]}
    return tuple(getattr(metrics[name], "value", None) for name in names)


@pytest.mark.parametrize(("spans", "expected"), **to_parametrize_args(RUNS))
def test_step_progress_and_order(spans, expected):
    assert get_metric_values(build_call_context(*spans)) == expected


@pytest.mark.parametrize(("lint", "expected"), **to_parametrize_args(LINTS))
def test_which_calls_complete_a_script_step(lint, expected):
    assert get_metric_values(build_call_context(LOAD, lint, SIGN, PUBLISH)) == expected


def test_a_retry_is_no_violation():
    assert (
        get_metric_values(
            build_call_context(
                LOAD, build_bash_call("@check.py lint", FAILURE), LINT, SIGN, PUBLISH
            )
        )
        == DONE
    )


def test_the_summary_names_the_step_where_it_stopped():
    result = analyze_context(build_call_context(LOAD, LINT, build_bash_call("@sign.sh", FAILURE)))
    (ship,) = (item for item in result.protocols if item.name == "ship")
    assert ship.summary == "2 of 4 steps done; step 3 ('scripts/sign.sh') failed."
    assert ship.finished is False


def test_one_hidden_exit_code_keeps_the_failures_from_being_zero():
    hidden = build_bash_call("@sign.sh || true")
    assert get_metric_values(build_call_context(LINT, hidden), ["ScriptFailures"]) == (None,)
    assert get_metric_values(
        build_call_context(build_bash_call("@sign.sh", FAILURE), hidden), ["ScriptFailures"]
    ) == (1,)


TOKEN_METRICS = [f"Step{number}Tokens" for number in (1, 2, 3, 4)]


def build_model_span(tokens, agent="lead"):
    return {"agentName": agent, "prompt": "Go on.", "promptTokenCount": tokens}


def test_each_model_call_belongs_to_the_step_that_was_tried_last():
    failed = build_bash_call("@check.py lint", FAILURE)
    spans = [
        build_model_span(1000),
        LOAD,
        build_model_span(1),
        failed,
        build_model_span(2),
        build_model_span(4, "aide"),
        SIGN,
        build_model_span(8),
    ]
    session_context = build_call_context(*spans, LINT, build_model_span(16), build_model_span(1000))
    session_context["agent_spans"] = [{"agentName": "lead", "startTime": 0.5, "endTime": 10.5}]
    assert get_metric_values(session_context, TOKEN_METRICS) == (1, 2 + 4 + 16, 8, None)


def test_a_step_with_an_uncounted_call_has_no_tokens():
    session_context = build_call_context(
        LOAD, build_model_span(5), build_model_span(None), LINT, SIGN, build_model_span(7)
    )
    assert get_metric_values(session_context, TOKEN_METRICS) == (None, 0, 7, None)


def test_without_times_only_completion_is_known():
    session_context = build_call_context(LOAD, build_model_span(5), LINT, SIGN, PUBLISH)
    for span in session_context["tool_spans"] + session_context["llm_spans"]:
        del span["startTime"]
    assert get_metric_values(session_context, [*STEP_METRICS, *TOKEN_METRICS]) == (
        1,
        1,
        4,
        *[None] * 5,
    )


@pytest.mark.parametrize(
    "harness",
    ["adk", "claude-code", "codex", "deep-agents", "gemini-cli", "openai-agents", "opencode"],
)
def test_steps_are_followed_in_what_real_harnesses_record(harness):
    path = RECORDINGS / harness / "used/otel.jsonl"
    (session,) = read_sessions([str(path)], Limits.load(), pytest.fail)
    steps = ["concord-initiator", "tally.sh tuesday", "announce.sh"]
    metrics = analyze_context(dict(to_context(session)), "concord-", steps).metrics["ship"]
    assert [item.value for item in metrics if item.name in STEP_METRICS] == [0, 2 / 3, 2, 0]


def test_a_rubric_may_use_a_step_metric_name_without_steps():
    spec = {"skillPrefixes": ["a-"], "rubrics": [{"name": "StepsCompleted", "question": "All?"}]}
    assert ProtocolDefinition(name="a", spec=spec).spec.rubrics[0].name == "StepsCompleted"
