"""Truncated, corrupted and pathological payloads."""

import copy
import json
import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cognition_protocols.evaluation import Verdict
from tests.protocols.concord import test_exchange, test_g1, test_g2, test_g3
from tests.support.concord import (
    Recording,
    evaluate,
    make_anchor_reply,
    make_candidate_reply,
    make_score_reply,
    make_seed_score_replies,
    make_seeded_recording,
)


def _build_g1_run():
    run = test_g1.G1Recording()
    run.finish()
    return run


def _build_g2_run():
    run = make_seeded_recording(
        "--satisfaction-threshold", "0.75", "-B", "4", "--context", "An outage"
    )
    run.handle(*test_g2.CONFLICTING_SCORES)
    run.handle(*test_g2.REPAIR, stderr=test_g2.format_completion("SUCCESS", "r1-b"))
    return run


def _build_g3_run():
    run = test_g3.receive_messages(test_g3.start_run(), *test_g3.ALL_REPLIES[:-1])
    return test_g3.receive_messages(
        run, test_g3.ALL_REPLIES[-1], stdout=f"STATUS: SEND\n{test_g3.RESULT}"
    )


RUNS = {
    "G1": _build_g1_run(),
    "G2": _build_g2_run(),
    "G3": _build_g3_run(),
    "messages": test_exchange.build_exchange(test_exchange.SCRIPT),
}
for _run in RUNS.values():
    _run.session["llm_spans"] = [
        {"endTime": span["endTime"] + 0.2, "promptTokenCount": 10}
        for span in _run.session["tool_spans"]
    ]
PAYLOAD_KEYS = ("toolArguments", "toolOutput")


class AlwaysApprovingJudge:
    def require(self):
        pass

    def ask(self, question):
        stances = [{"item": item["item"], "stance": "FOR"} for item in question.data["items"]]
        verdict = Verdict(key="k", prompt_key="k", model="m", answer="")
        return question.answer(stances=stances), verdict


def assert_valid_result(session):
    result = evaluate(session, AlwaysApprovingJudge())
    for name, outcome in result.outcomes.items():
        assert outcome.status != "failed", outcome
        assert len(result.get_reasoning(name).encode()) < 8000
        if outcome.status == "scored" and outcome.unit in ("boolean", "score"):
            assert -1 <= outcome.value <= 1
    assert len(json.dumps(result.details, allow_nan=False, ensure_ascii=False).encode()) < 64_000
    return result


@pytest.mark.parametrize("source", ["G1", "G2", "G3"])
@pytest.mark.parametrize("key", PAYLOAD_KEYS)
def test_truncation_at_any_offset_gives_the_correct_value_or_none(source, key):
    session = copy.deepcopy(RUNS[source].session)
    baseline = evaluate(session)
    assert baseline.details["source"] == source and baseline["AllSteps"] == 1
    for span in session["tool_spans"]:
        payload = span[key]
        # A call that is truncated before the skill name is not a protocol call.
        min_length = payload.index('"script"') if key == "toolArguments" else 0
        for length in range(min_length, len(payload), 11):
            span[key] = payload[:length]
            result = evaluate(session)
            for name in baseline.outcomes:
                assert result[name] in (baseline[name], None), (
                    name,
                    span[key],
                    result.get_reasoning(name),
                )
        span[key] = payload


def test_truncation_skips_only_the_affected_metrics():
    session = copy.deepcopy(RUNS["G2"].session)
    span = session["tool_spans"][3]
    span["toolArguments"] = span["toolArguments"][:200]
    result = evaluate(session)
    assert result.values("ReachedEnd", "Committed", "WorstOffSatisfaction") == (1, 1, 0.8)
    assert result["ProtocolTokens"] == 40
    for name in ("AllSteps", "UsedAllCandidates", "Rounds", "TokensScores", "SelfPreferenceGap"):
        assert result[name] is None
        assert result.get_reasoning(name).startswith("cut-off or unrecorded payloads hide")


def evaluate_with_stdin(source, wrap):
    session = copy.deepcopy(RUNS[source].session)
    for span in session["tool_spans"]:
        call = json.loads(span["toolArguments"])
        if "record-reply" in call["args"]:
            call["stdin"] = call["args"].pop()
        if call["stdin"]:
            span["toolArguments"] = json.dumps(call | {"stdin": wrap(call["stdin"])})
    return evaluate(session)


@pytest.mark.parametrize(("source", "worst_off"), [("G1", 0.85), ("G2", 0.8), ("G3", 0.72)])
@pytest.mark.parametrize(
    "wrap",
    [json.dumps, lambda text: [text], lambda text: json.dumps({"from": "a", "text": text})],
    ids=["string", "list", "object"],
)
def test_replies_are_read_from_stdin_that_is_json(source, worst_off, wrap):
    result = evaluate_with_stdin(source, wrap)
    assert result.values("AllSteps", "WorstOffSatisfaction") == (1, worst_off)
    assert result.outcomes == evaluate(RUNS[source].session).outcomes


def test_json_rejected_by_the_script_is_not_a_reply():
    run = make_seeded_recording()
    run.handle(json.dumps(make_seed_score_replies()), stderr="NOT RECORDED: malformed XML")
    assert (
        run.evaluate().summary
        == "CONCORD did not finish: it was still waiting for scores from a, b"
    )


NUMBERS = ["NaN", "inf", "-1e308", "1e308", "5e-324", "9" * 5000, "-0", "", "٤٢", "0x10", "1,5"]
FRAGMENTS = [
    *("<", ">", "&", "&#0;", "&#xD800;", "\\u0000", "\\ud83d", "<![CDATA[", "]]>", "<!--", "\\\\"),
    *("<concord-score-reply>", "</score>", "<concord-repair/>", "r9999-a", "--- from: b\\n", "@x"),
    *("<!DOCTYPE a [<!ENTITY b 'c'>]>", "\\nPhase: Complete", "\\nNOT RECORDED: a", "名前", '"'),
]


@settings(max_examples=200)
@given(st.sampled_from(list(RUNS)), st.data())
def test_corrupted_payloads_fail_no_metric(source, data):
    session = copy.deepcopy(RUNS[source].session)
    spans = session["tool_spans"]
    for _ in range(data.draw(st.integers(1, 4))):
        span, key = data.draw(st.sampled_from(spans)), data.draw(st.sampled_from(PAYLOAD_KEYS))
        text = span[key]
        offset = data.draw(st.integers(0, len(text)))
        match data.draw(st.sampled_from(["number", "insert", "cut", "encode", "move"])):
            case "number":
                number = data.draw(st.sampled_from(NUMBERS))
                span[key] = text[:offset] + re.sub(
                    r'(?<=[>"])[\d.]+', number, text[offset:], count=2
                )
            case "insert":
                fragment = data.draw(st.sampled_from(FRAGMENTS) | st.text(max_size=5))
                span[key] = text[:offset] + fragment + text[offset:]
            case "cut":
                span[key] = text[:offset]
            case "encode":
                span[key] = json.dumps(text)
            case "move":
                span["startTime"] = span["endTime"] = data.draw(st.integers(0, 12))
    assert_valid_result(session)


@given(st.lists(st.floats(), min_size=4, max_size=4))
def test_any_numbers_give_finite_values(numbers):
    run = Recording()
    run.init("-B", "0")
    run.handle(make_anchor_reply("a", *numbers[:2]), make_anchor_reply("a"), make_anchor_reply("b"))
    run.handle(make_candidate_reply("a", "x"), make_candidate_reply("b", "y"))
    raw_scores = dict(zip(("seed-a", "seed-b"), numbers[2:], strict=True))
    run.handle(make_score_reply("a", raw_scores), make_score_reply("b", raw_scores))
    assert_valid_result(run.session)


@pytest.mark.parametrize(
    "fragment",
    ["<concord-a>", "</concord-a>", "<concord-a ", "<![CDATA[", "&#", "<a>", " ", "\n", "| "],
)
def test_long_repetitive_text_is_read_to_the_end(fragment):
    """At this input length, a quadratic algorithm would exceed the suite's timeout."""
    long_text = fragment * 100_000
    run = make_seeded_recording()
    run.handle(long_text, make_candidate_reply("a", long_text, "r1-a"), stdout=long_text)
    assert assert_valid_result(run.session)["ReachedEnd"] == 0


def test_a_huge_run_has_small_details():
    agents = [f"{n}{'ä' * 500}" for n in range(45)]
    run = Recording()
    run.init(agents=",".join(agents))
    run.handle(
        *(
            make_anchor_reply(agent) + make_candidate_reply(agent, "long " * 2000)
            for agent in agents
        )
    )
    raw_scores = {f"seed-{agent}": 90 if agent == agents[-1] else 10 for agent in agents}
    run.handle(*(make_score_reply(agent, raw_scores) for agent in agents))
    details = assert_valid_result(run.session).details
    assert (details["moreAgents"], details["moreCandidates"]) == (25, 15)
    assert details["candidates"][-1]["id"] == details["winner"]


def evaluate_without_exit_codes(session, redirect=None):
    """Evaluate all but the last two calls of ``session`` in a shell without exit codes."""
    run = Recording()
    for span in session["tool_spans"][:-2]:
        call, output = json.loads(span["toolArguments"]), json.loads(span["toolOutput"])
        line = shlex.join(["python", call["script"], *call["args"]])
        line += redirect or f" <<'XML'\n{call['stdin']}\nXML"
        run.tool("shell", {"command": line}, f"{output['stdout']}\nNEXT: wait for replies")
        run.add_llm_call(10)
    return run.evaluate()


@pytest.mark.parametrize("source", ["G1", "G2", "G3"])
def test_an_unfinished_run_is_scored_without_exit_codes(source):
    result = evaluate_without_exit_codes(RUNS[source].session)
    assert result.values("ReachedEnd", "AllSteps", "ProtocolShare") == (0, 0, 1)


@pytest.mark.parametrize("source", ["G2", "G3"])
def test_replies_from_an_unrecorded_file_make_completion_unknown(source):
    result = evaluate_without_exit_codes(RUNS[source].session, " < replies.xml")
    assert result.values("ReachedEnd", "AllSteps") == (None, None)
