import subprocess
import sys
from datetime import UTC, datetime

import pytest
from genai_prices import Usage as Counted
from genai_prices.data import providers

from cognition_protocols.prices import PriceList
from cognition_protocols.prices.published import _PublishedSchedule, find_published_schedule
from cognition_protocols.session import Usage

TIMES = (datetime(2025, 1, 5, 3, tzinfo=UTC), datetime(2026, 12, 1, 17, tzinfo=UTC))


def test_every_listed_model_matches_the_library_price():
    comparison_count = 0
    for provider, model in ((entry, model) for entry in providers for model in entry.models):
        # The second prompt size is exactly at a tier boundary, and the third is above every tier.
        for prompt, timestamp in zip((5000, 200_000, 1_100_000), (*TIMES, TIMES[1]), strict=True):
            usage = Usage(prompt, 70, cache_read=1100, cache_write=900, cache_write_1h=300)
            if rates := _PublishedSchedule(model).get_rates(usage, timestamp.timestamp()):
                library_usage = Counted(
                    input_tokens=prompt,
                    output_tokens=70,
                    cache_read_tokens=1100,
                    cache_write_tokens=900,
                    cache_write_1h_tokens=300,
                )
                library_price = model.calc_price(
                    library_usage, provider, genai_request_timestamp=timestamp
                )
                assert rates.compute_cost(usage) == pytest.approx(
                    float(library_price.total_price)
                ), model.id
                comparison_count += 1
    assert comparison_count > 3000


def get_pricing_provider(provider, model):
    schedule = find_published_schedule(provider, model)
    return schedule and next(p.id for p in providers if any(m is schedule._model for m in p.models))


@pytest.mark.parametrize(
    ("provider", "model", "pricing_provider"),
    [
        ("", "gpt-4o-2024-08-06", "openai"),
        ("langchain", "gpt-4o", "openai"),
        ("anthropic.messages", "claude-sonnet-4-5", "anthropic"),
        ("openai", "claude-sonnet-4-5", "anthropic"),
        ("", "anthropic/claude-sonnet-4-5", "anthropic"),
        ("openai", "openai/gpt-4o", "openai"),
        ("openrouter", "openai/gpt-4o", "openrouter"),
        ("azure.ai.openai", "o1", "azure"),
        ("aws.bedrock", "us.anthropic.claude-sonnet-4-20250514-v1:0", "aws"),
        ("anthropic", "us.anthropic.claude-sonnet-4-20250514-v1:0", "aws"),
        ("gcp.vertex_ai", "gemini-2.5-flash", "google"),
        ("", "models/gemini-2.5-flash", "google"),
        ("mistral_ai", "mistral-small-latest", "mistral"),
        ("x_ai", "grok-3", "x-ai"),
        ("groq", "gpt-4o", None),
        ("ollama", "deepseek-r1", None),
        ("openai", "deepseek-r1:8b", None),
        ("", "hosted_vllm/deepseek-r1", None),
        ("", "our-own-model", None),
    ],
)
def test_the_pricing_provider_is_resolved(provider, model, pricing_provider):
    assert get_pricing_provider(provider, model) == pricing_provider


def test_a_model_that_is_listed_without_rates_is_not_free():
    pricing_provider, model = next(
        (p, m)
        for p in providers
        for m in p.models
        if m.is_match(m.id) and m.prices == type(m.prices)()
    )
    assert find_published_schedule(pricing_provider.id, model.id.lower())
    assert PriceList().compute_cost(pricing_provider.id, model.id, Usage(10, 10)) is None


def test_a_child_process_does_not_load_the_list_and_pricing_opens_no_socket():
    script = """
import sys
import cognition_protocols.analysis.pool_worker
from cognition_protocols.prices import PriceList
from cognition_protocols.session import Usage
assert "genai_prices" not in sys.modules
used = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and used.append(event))
print(PriceList().compute_cost("", "gpt-4o", Usage(1_000_000, 0)), used)
assert "httpx2" not in sys.modules
# The library stays whole for the program that imports ours.
from genai_prices import Usage, calc_price
assert calc_price(Usage(input_tokens=1_000_000), "gpt-4o").total_price == 2.5
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("2.5 []\n", "")
