import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.prices import PriceList
from cognition_protocols.prices.price_list import compute_call_costs
from cognition_protocols.session import Usage, parse_context

MILLION = Usage(1_000_000)
RATES = """\
models:
  - {name: "*", input: 9, output: 9, provider: vllm}
  - {name: our-*, input: 1, output: 2}
  - {name: Our-Llama, input: 0.2, output: 1, cacheRead: 0.02, cacheWrite: 0.4, cacheWrite1h: 0.8}
  - {name: our-llama, provider: spare, input: 0, output: 0}
  - {name: gpt-4o, input: "2e0", output: 8}
"""


def load_prices(tmp_path, text, **write_options):
    (tmp_path / "prices.yaml").write_text(text, **write_options)
    return PriceList.load(tmp_path / "prices.yaml")


@pytest.mark.parametrize(
    "write_options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}]
)
def test_the_most_specific_rate_overrides_the_published_rate(tmp_path, write_options):
    prices = load_prices(tmp_path, RATES, **write_options)
    calls = [("", "OUR-llama"), ("Spare", "our-llama"), ("", "our-qwen"), ("vllm", "any")]
    calls += [("openai", "gpt-4o"), ("openai", "gpt-4o-2024-08-06"), ("", "other")]
    assert [prices.compute_cost(*call, MILLION) for call in calls] == [0.2, 0, 1, 9, 2, 2.5, None]


def test_each_kind_of_token_has_its_rate_or_else_the_cost_is_unknown(tmp_path):
    prices = load_prices(tmp_path, RATES)
    usage = Usage(10_000_000, 1_000_000, 4_000_000, 3_000_000, 1_000_000)
    assert prices.compute_cost("", "our-llama", usage) == pytest.approx(0.6 + 1 + 0.08 + 0.8 + 0.8)
    assert prices.compute_cost("", "our-qwen", usage) is None
    assert prices.compute_cost("spare", "our-llama", usage) == 0


def test_the_warning_names_the_missing_cache_rate(tmp_path):
    call = {"modelName": "our-qwen", "promptTokenCount": 1000, "cacheReadTokenCount": 900}
    costs = compute_call_costs(parse_context({"llm_spans": [call]}), load_prices(tmp_path, RATES))
    assert costs.dollars == [None]
    assert costs.warnings == [
        "the cost is unknown: calls of 'our-qwen' used the cache; add cacheRead to your own rates"
    ]
    assert costs.warnings[0].code == "CostUnknown"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "has no rates"),
        ("our-llama: {input: 1, output: 2}", "our-llama: unknown key; a prices file has models"),
        ("models: [{name: m, input: 1}]", r"models\[0\].output: Field required"),
        ("models: [{name: m, input: 1, output: 1, cache_read: 1}]", "cache_read: unknown key"),
        ("models: [{name: m, input: $2.50, output: 1}]", "input: must be dollars per million"),
        ('models: [{name: m, input: "2,50", output: 1}]', "as a plain number"),
        ("models: [{name: m, input: -1, output: 1}]", "as a plain number"),
        ("models: [{name: m, input: .nan, output: 1}]", "as a plain number"),
        ("models: [{name: m, input: yes, output: 1}]", "as a plain number"),
        ("models: [{name: m, input: 3e-6, output: 1}]", "looks like dollars per token"),
        ("models: [{name: a*b, input: 1, output: 1}]", "only at its end"),
        ("models: [{name: m, input: 1, output: 1}, {name: M, input: 2, output: 1}]", "two diff"),
    ],
)
def test_an_invalid_prices_file_gives_a_specific_error(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=rf"prices\.yaml: .*{expected_message}"):
        load_prices(tmp_path, text)
