import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import InputError
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.sandbox.judge import Response, ScriptedJudge
from cognition_protocols.session import AgentCall, LLMCall, Session, ToolCall, Usage


def build_definition(name="relay", prefix="relay-", **rubrics):
    rubric_specs = [{"name": key, "question": text} for key, text in rubrics.items()]
    return ProtocolDefinition(name=name, spec={"skillPrefixes": [prefix], "rubrics": rubric_specs})


def build_script_call(start, exit_code, skill="relay-send"):
    arguments = {"skill": skill, "script": "send.py", "args": ["--to", "bo"]}
    result = None if exit_code is None else json.dumps({"exit_code": exit_code, "stdout": "sent"})
    return ToolCall(
        name="run_skill_script", agent="al", start=start, input=json.dumps(arguments), output=result
    )


def build_activation(agent, start):
    arguments = '{"name": "relay-send"}'
    return ToolCall(name="activate_skill", agent=agent, start=start, input=arguments, output="ok")


def build_model_call(agent, start, tokens):
    return LLMCall(agent=agent, start=start, usage=tokens and Usage(tokens, 1))


def build_session():
    return Session(
        "s",
        [
            AgentCall(agent="al", start=1, end=20, input="Hand over.", output="Done."),
            AgentCall(agent="al", start=30, end=40, output="Bye."),
        ],
        [
            build_model_call("al", 2, 1000),  # before it used the protocol
            build_model_call("al", 6, 10),
            build_model_call("cy", 7, 1000),  # never used it
            build_model_call("al", 8, None),
            build_model_call("al", 19, 20),
            build_model_call("al", 31, 1000),  # a later turn
            build_model_call("bo", 50, 40),  # has no recorded turn
        ],
        [
            build_activation("al", 5),
            build_script_call(9, 0),
            build_script_call(10, 2),
            build_script_call(11, 1, skill="other"),
            build_activation("bo", 12),
        ],
    )


def compute_metrics(session, *definitions):
    pipeline = Pipeline.from_environment()
    for definition in definitions or [build_definition()]:
        pipeline.catalog.add_definition(definition)
    return {metric.name: metric for metric in pipeline.analyze(session).metrics["relay"]}


@pytest.fixture
def judge(monkeypatch):
    with ScriptedJudge() as judge:
        for name, value in judge.env.items():
            monkeypatch.setenv(name, value)
        yield judge


def test_general_metrics():
    metrics = compute_metrics(build_session())
    assert {name: metric.value for name, metric in metrics.items()} == {
        "AgentsActivated": 2,
        "ScriptCalls": 2,
        "ScriptFailures": 1,
        "TokensWhileActive": 11 + 21 + 41,
    }
    assert metrics["ScriptFailures"].reasoning.endswith('; {"failed": {"al: send.py": 1}}')
    assert metrics["TokensWhileActive"].reasoning.startswith("3 of 4 model calls")
    assert {metric.provider for metric in metrics.values()} == {"CognitionProtocol/relay"}


def test_what_was_not_recorded_is_skipped_and_never_zero():
    metrics = compute_metrics(
        Session("s", [], [build_model_call("al", 9, None)], [build_script_call(5, None)]),
        build_definition(A="Good?"),
    )
    skipped = [name for name, metric in metrics.items() if metric.status == "skipped"]
    assert skipped == ["ScriptFailures", "TokensWhileActive", "A"]


def test_one_call_scores_all_rubrics(judge):
    scores = {"q1": 0.5, "q2": None, "q3": 0}
    judge.script(Response({key: {"reasoning": key, "score": n} for key, n in scores.items()}))
    metrics = compute_metrics(build_session(), build_definition(C="C?", A="A?", B="B?"))

    assert (metrics["A"].value, metrics["A"].reasoning, metrics["C"].value) == (0.5, "q1", 0)
    assert metrics["B"].status == "skipped"
    assert metrics["A"].judge.prompt_tokens + metrics["C"].judge.prompt_tokens == 100
    assert metrics["A"].judge.cost_usd == 0
    [request] = judge.requests
    assert "q1: A?\nq2: B?\nq3: C?" in request.system
    transcript = request.data["transcript"]
    assert transcript[:2] == ["[user] Hand over.", "[al uses the skill] relay-send"]
    assert "[al runs] send.py --to bo" in transcript
    assert "[send.py exits with 2] sent" in transcript


def test_the_judge_sees_a_message_once_when_its_turn_has_a_label(judge):
    turn = AgentCall(agent="al", start=1, end=9, input="input:al:Go.", output="output:al:Done.")
    call = LLMCall(agent="al", start=3, output="Done.")
    compute_metrics(
        Session("s", [turn], [call], [build_activation("al", 2)]), build_definition(A="A?")
    )
    transcript = judge.requests[0].data["transcript"]
    assert transcript == ["[user] Go.", "[al uses the skill] relay-send", "[al] Done."]


def test_a_score_out_of_range_fails_the_rubric_alone(judge):
    judge.respond = lambda _: Response({"q1": {"reasoning": "", "score": 5}})
    metrics = compute_metrics(build_session(), build_definition(A="A?"))
    assert (metrics["A"].cause, metrics["ScriptCalls"].value) == ("JudgeUnavailable", 2)


def test_the_judge_sees_both_ends_of_a_long_session(judge):
    turns = [AgentCall(agent="al", start=n, output=f"turn {n} " * 900) for n in range(1, 201)]
    assert (
        compute_metrics(
            Session("s", turns, [], [build_activation("al", 1)]), build_definition(A="A?")
        )["A"].value
        == 1
    )
    text = "\n".join(judge.requests[0].data["transcript"])
    assert len(text) < 61_000
    assert all(part in text for part in ("turn 1 ", "[cut]", "entries left out]", "turn 200 "))


def test_conflicting_definitions_in_two_files_are_refused(tmp_path):
    header = "apiVersion: protocols.cognition.io/v1alpha1\nkind: CognitionProtocol\n"
    a, b = tmp_path / "a.yaml", tmp_path / "b.yaml"
    for path in (a, b):
        path.write_text(f"{header}metadata: {{name: x}}\nspec: {{skillPrefixes: [{path.stem}]}}")
    assert "x" in Catalog.load([a, a]).detectors.names()
    with pytest.raises(InputError, match=r"b\.yaml: protocol 'x' is declared differently in .*a\."):
        Catalog.load([a, b])


def test_a_definition_can_be_replaced_and_removed():
    pipeline = Pipeline.from_environment()
    catalog = pipeline.catalog
    catalog.add_definition(build_definition(prefix="unused-", Old="?"))
    assert pipeline.analyze(build_session()).protocols_activated == []
    catalog.add_definition(build_definition(New="?"))
    assert pipeline.analyze(build_session()).protocols_activated == ["relay"]
    catalog.check_metric("New")
    with pytest.raises(InputError, match="unknown metric 'Old'"):
        catalog.check_metric("Old")

    for name in ("relay", "relay", "accord"):
        catalog.remove_definition(name)
    assert catalog.detectors.names() == catalog.evaluators.names() == ["accord", "concord"]


def test_a_name_that_code_registered_is_refused():
    catalog = Pipeline.from_environment().catalog
    with pytest.raises(InputError, match="'concord' is built in or comes from a plugin"):
        catalog.add_definition(build_definition("concord"))
    assert catalog.detectors.get("concord").owns("concord-initiator")


def test_declarations_may_change_during_analyses():
    pipeline = Pipeline.from_environment()
    pipeline.catalog.add_definition(build_definition())
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(pipeline.analyze, build_session()) for _ in range(60)]
        while not runs[-1].done():
            pipeline.catalog.add_definition(build_definition())
            pipeline.catalog.add_definition(build_definition("other"))
            pipeline.catalog.remove_definition("other")
    assert {(len(r.result().metrics["relay"]), len(r.result().problems)) for r in runs} == {(4, 0)}
