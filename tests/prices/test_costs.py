"""Cost and duration in results. Sonnet 4.5's list prices are 3, 15, 0.30, 3.75 and 6 USD."""

import json

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.settings import Limits
from cognition_protocols.evaluation import Scored
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.sandbox.judge import COMPLETION_TOKENS, PROMPT_TOKENS, ScriptedJudge
from cognition_protocols.session import parse_context
from cognition_protocols.traces import read_sessions
from tests.support.protocols import make_pipeline

SONNET = "claude-sonnet-4-5"
NOW = 1_790_000_000


def build_call(model=SONNET, prompt=1000, completion=100, **fields):
    return {
        "modelName": model,
        "promptTokenCount": prompt,
        "completionTokenCount": completion,
    } | fields


def analyze_calls(*calls, **fields):
    return make_pipeline().analyze(parse_context({"llm_spans": list(calls), **fields}))


def get_cost_warnings(result):
    return [warning for warning in result.warnings if warning.startswith("the cost")]


def test_cache_reads_and_writes_are_priced_separately_per_agent():
    result = analyze_calls(
        build_call(
            prompt=10_000, cacheReadTokenCount=6000, cacheWriteTokenCount=3000, agentName="a"
        ),
        build_call("gpt-4o", agentName="b"),
        build_call("gpt-4o"),
    )
    counts = result.counts
    assert (counts.cache_read_tokens, counts.cache_write_tokens, get_cost_warnings(result)) == (
        6000,
        3000,
        [],
    )
    shares = {agent: agent_counts.dollars for agent, agent_counts in result.agent_counts.items()}
    assert shares == {"a": 0.01755, "b": 0.0035, "unknown": 0.0035}
    assert counts.dollars == 0.02455


def test_claude_code_one_hour_cache_writes_cost_more(tmp_path):
    usage = {"input_tokens": 0, "output_tokens": 100, "cache_creation_input_tokens": 3000}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 2000, "ephemeral_5m_input_tokens": 1000}
    message = {"id": "m", "role": "assistant", "model": SONNET, "content": "Hi", "usage": usage}
    line = {"type": "assistant", "sessionId": "s", "uuid": "u", "message": message}
    (tmp_path / "s.jsonl").write_text(json.dumps(line | {"timestamp": "2026-11-01T10:00:00Z"}))
    (session,) = read_sessions(
        [str(tmp_path)], Limits.load(), lambda error: pytest.fail(str(error))
    )
    assert make_pipeline().analyze(session).counts.dollars == 0.01725


@pytest.mark.parametrize(
    ("other", "expected_message"),
    [
        (build_call("our-llama"), "no price for 'our-llama'"),
        (build_call(""), "do not name their model"),
        ({"modelName": "gpt-4o"}, "missing for calls of 'gpt-4o'"),
        (build_call("gpt-4o", completion=0) | {"completion": "Hi"}, "of 'gpt-4o'"),
    ],
)
def test_one_call_without_a_price_makes_the_total_unknown(other, expected_message):
    result = analyze_calls(build_call(agentName="a"), other | {"agentName": "b"})
    (warning,) = get_cost_warnings(result)
    assert expected_message in warning
    assert result.counts.dollars is None
    assert [agent_counts.dollars for agent_counts in result.agent_counts.values()] == [0.0045, None]


def test_a_session_without_model_calls_is_not_free():
    assert analyze_calls().counts.dollars is None


def test_a_session_over_the_model_limit_is_not_priced():
    result = analyze_calls(*(build_call(f"gpt-4o-{number}") for number in range(101)))
    assert (result.counts.dollars, "at most 100 models" in get_cost_warnings(result)[0]) == (
        None,
        True,
    )


@pytest.mark.parametrize(("model", "expects_warning"), [(SONNET, True), ("gpt-4o", False)])
def test_unrecorded_cache_writes_give_a_warning_if_the_model_bills_them(model, expects_warning):
    result = analyze_calls(build_call(model), build_call(model, cacheReadTokenCount=900))
    assert result.counts.cache_write_tokens == (None if expects_warning else 0)
    assert ["may be too low" in warning for warning in get_cost_warnings(result)] == [
        True
    ] * expects_warning


def build_timed_call(start, end, **fields):
    return build_call(startTime=start, endTime=end, **fields)


@pytest.mark.parametrize(
    ("calls", "seconds"),
    [
        ([build_timed_call(NOW, NOW + 2), build_timed_call(NOW + 10, NOW + 12.5)], 12.5),
        ([build_timed_call(0, 2), build_timed_call(10, 12)], 12),
        ([build_timed_call(NOW, NOW + 2), build_call()], None),
        ([build_call(duration=500), build_call(duration=700)], None),
        ([build_call(startTime=NOW)], None),
        ([build_timed_call(NOW * 1000, NOW * 1000 + 2000)], None),
    ],
)
def test_duration_requires_comparable_timestamps(calls, seconds):
    assert analyze_calls(*calls, agent_spans=[{"agentName": "a"}]).counts.seconds == seconds


def test_agent_duration_excludes_idle_time_and_counts_overlaps_once():
    spans = [(0, 4, "a"), (1, 2, "a"), (3, 5, "a"), (5, 20, "b"), (20, 21, "a")]
    result = analyze_calls(
        *(
            build_timed_call(NOW + start, NOW + end, agentName=agent_name)
            for start, end, agent_name in spans
        )
    )
    assert {agent: agent_counts.seconds for agent, agent_counts in result.agent_counts.items()} == {
        "a": 6,
        "b": 15,
    }


def test_protocol_counts_match_its_token_share():
    result = make_pipeline().analyze(parse_context(generate_session("s", BOTH_PROTOCOLS)))
    accord, concord = result.protocols

    def count_tokens(counts):
        return counts.input_tokens + counts.output_tokens

    share = next(
        metric.value for metric in concord.metrics if metric.name == "ConcordProtocolShare"
    )
    assert count_tokens(concord.counts) / count_tokens(result.counts) == pytest.approx(
        share, abs=1e-4
    )
    assert (
        count_tokens(accord.counts) / count_tokens(result.counts)
        == accord.details["tokens"]["share"]
    )
    for name in ("dollars", "seconds"):
        parts = getattr(accord.counts, name) + getattr(concord.counts, name)
        assert 0 < parts < getattr(result.counts, name)


@pytest.mark.parametrize(("model", "rates"), [("gpt-4o", (2.5, 10)), ("ours", (1, 4)), ("new", ())])
def test_judge_cost_is_split_across_metrics(monkeypatch, tmp_path, model, rates):
    (tmp_path / "prices.yaml").write_text("models: [{name: ours, input: 1, output: 4}]")
    monkeypatch.setenv("COGNITION_PROTOCOLS_PRICES_FILE", str(tmp_path / "prices.yaml"))
    with ScriptedJudge() as judge:
        for name, value in (judge.env | {"LLM_MODEL_NAME": model}).items():
            monkeypatch.setenv(name, value)
        result = Pipeline.from_environment().analyze(
            parse_context(generate_session("s", BOTH_PROTOCOLS))
        )
    metrics = [
        m for protocol in result.protocols for m in protocol.metrics if isinstance(m, Scored)
    ]
    costs = [
        metric.judge.cost_usd for metric in metrics if metric.judge and metric.judge.prompt_tokens
    ]
    if rates:
        request_cost = (PROMPT_TOKENS * rates[0] + COMPLETION_TOKENS * rates[1]) / 1e6
        assert result.judge.dollars == pytest.approx(len(judge.requests) * request_cost)
        assert sum(costs) == pytest.approx(result.judge.dollars)
    else:
        assert (result.judge.dollars, set(costs)) == (None, {None})


@pytest.mark.parametrize(
    ("agent", "model", "codes"),
    [
        ("lead (claude-code)", SONNET, ["CostTooLow"]),
        ("lead (claude-code)", "unpriced", ["CostUnknown", "CostTooLow"]),
        ("lead (codex)", SONNET, []),
    ],
)
def test_the_platforms_claude_code_calls_always_warn_of_omitted_cache_writes(agent, model, codes):
    result = analyze_calls(build_call(model, id="harness:llm-call:1", agentName=agent))
    assert [warning.code for warning in get_cost_warnings(result)] == codes
    assert result.counts.cache_write_tokens == (None if codes else 0)
