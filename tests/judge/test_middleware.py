"""Installed middleware, and a plugin's `call_llm`, in this process and in a subprocess."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import JudgeBudgetExceeded, JudgeUnavailable
from cognition_protocols.judge import JudgeService
from cognition_protocols.mce.results import collect_outcomes
from cognition_protocols.protocols.builtin import McEvaluator
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.sandbox.judge import Response
from cognition_protocols.session import Session, parse_context
from tests.judge.questions import ask_judge, build_question
from tests.support.plugins import (
    ENGINE_METRICS,
    JUDGE_MIDDLEWARE,
    add_to_import_path,
    install_package,
)

EXAMPLE = Path(__file__).parents[2] / "examples/sessions/both-protocols.json"
FILES = {
    "steps.py": """
        from dataclasses import replace

        from cognition_protocols.base.errors import JudgeRefused
        from cognition_protocols.judge.middleware import JudgeMiddleware, Reply

        seen = []

        class Audit(JudgeMiddleware):
            def before_call(self, call):
                seen.append(call.prompt.user)

            def after_call(self, call, reply):
                seen.append(reply.text)

        class Mask(JudgeMiddleware):
            version = "1"

            def before_call(self, call):
                return call.rewritten(lambda text: text.replace("Bluebird", "X"))

        class Invert(JudgeMiddleware):
            def after_call(self, call, reply):
                return replace(reply, text=reply.text.replace("1", "0"))

        class Forever(JudgeMiddleware):
            def wrap_call(self, call, handler):
                while True:
                    handler(call)

        class Canned(JudgeMiddleware):
            def wrap_call(self, call, handler):
                return Reply('{"score": 0.25}', 0, 0)

        class Forbids(JudgeMiddleware):
            def before_call(self, call):
                raise JudgeRefused("our policy forbids it")

        class Raises(JudgeMiddleware):
            def before_call(self, call):
                raise KeyError(call.prompt.user)

        class Forgets(JudgeMiddleware):
            def wrap_call(self, call, handler): ...
    """,
    # Platform metrics depend on the `mce` package. These files are a minimal stub of it.
    "mce/__init__.py": "",
    "mce/core/__init__.py": "",
    "mce/core/metric.py": """
        class Metric:
            def call_llm(self, prompt, **kwargs):
                return "from its own client"
    """,
    "asking.py": """
        from concurrent.futures import ThreadPoolExecutor

        from mce.core.metric import Metric

        class Asks(Metric):
            def compute(self, resource_id, context):
                try:
                    return {"value": 1, "reasoning": self.ask()}
                except Exception:
                    return {"value": 0}

            def ask(self):
                return self.call_llm(
                    "Is Bluebird for ann@example.com?",
                    system_prompt="Be brief.",
                    temperature=0.3,
                    max_tokens=5,
                )

        class Samples(Asks):
            def call_llm(self, prompt):
                return super().call_llm(prompt, model="small")

            def ask(self):
                with ThreadPoolExecutor(3) as threads:
                    return "".join(sorted(threads.map(self.call_llm, ["Pick one."] * 3)))

        class FallsBack(Asks):
            def ask(self):
                try:
                    return self.call_llm("Well?", no_such_argument=1)
                except Exception:
                    return self.call_llm("Well?")
    """,
}


@pytest.fixture
def install_middleware(tmp_path):
    """Function that installs the middleware in `names`, in order, and every metric."""

    def install_middleware(*names):
        steps = {f"{number}-{name}": f"steps:{name}" for number, name in enumerate(names)}
        metrics = {name: f"asking:{name}" for name in ("Asks", "Samples", "FallsBack")}
        install_package(
            tmp_path, "theirs", FILES, {JUDGE_MIDDLEWARE: steps, ENGINE_METRICS: metrics}
        )

    with add_to_import_path(tmp_path):
        install_middleware()
        yield install_middleware


def test_middleware_sees_each_request_in_order_and_after_redaction(
    server, service, install_middleware
):
    install_middleware("Mask", "Audit", "Invert")
    server.script(Response(status=503), Response("No idea."), Response({"score": 1}))

    answer = ask_judge(service(JUDGE_REDACT="true"), "Bluebird for ann@example.com")

    first, second, third = (request.user for request in server.requests)
    assert sys.modules["steps"].seen == [first, second, "No idea.", third, '{"score": 0}']
    assert server.requests[2].data == {"text": "X for [EMAIL_1]"}
    assert answer.score == 0
    assert service().probe().endswith("middleware: 0-Mask, 1-Audit, 2-Invert")


def test_only_middleware_with_a_version_changes_a_verdict_s_key(service, install_middleware):
    def get_verdict_key(*names):
        install_middleware(*names)
        return service().session().for_protocol([]).ask(build_question())[1].key

    assert get_verdict_key() == get_verdict_key("Audit") != get_verdict_key("Mask")


def test_the_budget_counts_what_is_really_sent(server, service, install_middleware):
    install_middleware("Canned")
    session = service().session()
    assert session.for_protocol([]).ask(build_question())[0].score == 0.25
    assert (session.spend, server.requests) == (None, [])

    install_middleware("Forever")
    with pytest.raises(JudgeBudgetExceeded):
        ask_judge(service(JUDGE_MAX_CALLS=3))
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("name", "expected_message", "permanent"),
    [
        ("Absent", "'0-Absent' .steps:Absent. does not load", True),
        ("seen.copy", "expected a JudgeMiddleware", True),
        ("Forbids", "our policy forbids it", True),
        ("Raises", "'0-Raises' failed with KeyError", False),
        ("Forgets", "'0-Forgets' failed with TypeError", False),
    ],
)
def test_failing_middleware_blocks_the_request(
    server, service, install_middleware, name, expected_message, permanent
):
    install_middleware(name)
    with pytest.raises(JudgeUnavailable, match=expected_message) as raised:
        ask_judge(service())
    assert (raised.value.permanent, server.requests) == (permanent, [])
    assert "fine day" not in str(raised.value)


@pytest.fixture
def compute_metric(install_middleware, tmp_path):
    def compute_metric(name, judge):
        (tmp_path / "config.yaml").write_text(f"metrics: {{Session: [{name}]}}")
        evaluator = McEvaluator("mine", tmp_path / "config.yaml")
        [outcome] = collect_outcomes(evaluator.evaluate_session(Session("s1"), judge))
        return outcome

    return compute_metric


@pytest.mark.parametrize("in_subprocess", [False, True])
def test_call_llm_goes_through_every_step(
    server, service, install_middleware, tmp_path, monkeypatch, in_subprocess
):
    install_middleware("Mask")
    (tmp_path / "concord_mce_config.yaml").write_text("metrics: {Session: [Asks]}")
    monkeypatch.setenv("COGNITION_PROTOCOLS_METRIC_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    server.script(Response(status=503), Response("Ask [EMAIL_1]."))
    pipeline = Pipeline(Catalog.load(), service(JUDGE_REDACT="true"))

    with ExitStack() as stack:
        if in_subprocess:
            pipeline = stack.enter_context(pipeline.isolated(1))
        session = parse_context(json.loads(EXAMPLE.read_bytes()))
        result = pipeline.analyze(session, AnalysisOptions(["concord"]))

    assert server.requests[1].body == {
        "model": "scripted-judge",
        "temperature": 0.3,
        "max_tokens": 5,
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Is X for [EMAIL_1]?"},
        ],
    }
    [metric] = result.protocols[1].metrics
    assert (metric.reasoning, metric.judge.prompt_tokens) == ("Ask ann@example.com.", 100)
    assert (result.judge.calls, result.judge.unanswered) == (1, 1)


def test_each_sample_is_requested_once_and_then_reused(server, service, compute_metric):
    server.script(*map(Response, "abc"))
    judge = service().session().for_protocol([])
    first = compute_metric("Samples", judge)
    second = compute_metric("Samples", JudgeService(None).session().for_protocol(judge.verdicts))
    assert first == second
    assert (first.reasoning, first.judge.model, first.judge.prompt_tokens) == ("abc", "small", 300)
    assert [request.body["model"] for request in server.requests] == ["small"] * 3


@pytest.mark.parametrize(
    ("policy", "status", "outcome", "expected_message", "requests"),
    [
        ("Never", 200, "skipped", "switched off", 0),
        ("IfNeeded", 200, "failed", "2 calls", 2),
        ("IfNeeded", 401, "failed", "rejected the key", 3),
    ],
)
def test_a_plugin_that_swallows_the_error_scores_no_zero(
    server, service, compute_metric, policy, status, outcome, expected_message, requests
):
    server.respond = lambda _: Response(status=status)
    metric = compute_metric("Samples", service(JUDGE_MAX_CALLS=2).session(policy).for_protocol([]))
    assert (metric.status, len(server.requests)) == (outcome, requests)
    assert expected_message in metric.reason


def test_a_plugin_may_retry_with_other_arguments(server, service, compute_metric):
    server.script(Response("Yes."))
    assert compute_metric("FallsBack", service().session().for_protocol([])).reasoning == "Yes."


def test_outside_an_evaluation_call_llm_is_the_plugin_s_own(service, compute_metric):
    compute_metric("Asks", service().session().for_protocol([]))
    assert sys.modules["asking"].Asks().ask() == "from its own client"
