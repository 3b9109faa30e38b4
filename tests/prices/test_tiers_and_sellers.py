"""Service tiers, sellers and the lower bound. gpt-5 lists at 1.25 and 10 USD a million tokens."""

import csv
import io
import json

import pytest
from genai_prices.data import providers

from cognition_protocols.prices import PriceList, compute_call_costs
from cognition_protocols.prices.rates import PrivateRate
from cognition_protocols.session import parse_context
from cognition_protocols.storage.sources import compute_fingerprint, decode_session, encode_session
from tests.support.command import run_cli

SEPTEMBER_2026, JANUARY_2027 = 1_789_000_000, 1_799_000_000
GPT_5_DOLLARS = 0.225


def build_call(model="gpt-5", **fields):
    counts = {"promptTokenCount": 100_000, "completionTokenCount": 10_000}
    return {"modelName": model, "startTime": SEPTEMBER_2026} | counts | fields


def compute_costs(*calls, rates=()):
    prices = PriceList(PrivateRate(**rate) for rate in rates)
    return compute_call_costs(parse_context({"llm_spans": list(calls)}), prices)


@pytest.mark.parametrize("time", [SEPTEMBER_2026, JANUARY_2027])
@pytest.mark.parametrize(
    ("model", "tier", "factor"),
    [
        ("gpt-5", "default", 1),
        ("gpt-5", "auto", 1),
        ("gpt-5", "priority", 2),
        ("gpt-5", "fast", 2),
        ("gpt-5", "flex", 0.5),
        ("gpt-5", "batch", 0.5),
        ("claude-opus-4-8", "fast", 2),
        ("claude-sonnet-4-6", "batch", 0.5),
        ("gemini-2.5-flash-lite", "ON_DEMAND", 1),
        ("gemini-2.5-flash-lite", "ON_DEMAND_FLEX", 0.5),
    ],
)
def test_a_tier_has_its_own_rates(model, tier, factor, time):
    standard, tiered = compute_costs(
        build_call(model, startTime=time), build_call(model, startTime=time, serviceTier=tier)
    ).dollars
    assert tiered == pytest.approx(standard * factor)


@pytest.mark.parametrize(
    ("fields", "description"),
    [
        ({"serviceTier": "scale"}, "'gpt-5' in tier 'scale'"),
        ({"serviceTier": "priority", "provider": "az.ai.openai"}, "'gpt-5' in tier 'priority'"),
        ({"serviceTier": "priority", "modelName": "claude-opus-4-8"}, "in tier 'priority'"),
        ({"provider": "acme"}, "'gpt-5' from 'acme'"),
        ({"provider": "acme-openai"}, "'gpt-5' from 'acme-openai'"),
        ({"provider": "acme", "modelName": "openai/gpt-5"}, "from 'acme'"),
        ({"provider": "openai", "modelName": "acme/gpt-5"}, "'acme/gpt-5'"),
        ({"provider": "openai", "serverAddress": "api.acme.example"}, "from 'api.acme.example'"),
    ],
)
def test_an_unlisted_tier_or_seller_has_no_price(fields, description):
    costs = compute_costs(build_call(**fields))
    assert costs.dollars == [None]
    assert description in costs.warnings[0]


@pytest.mark.parametrize(
    ("provider", "model", "server_address", "seller"),
    [
        ("az.ai.openai", "o1", "", "azure"),
        ("azure-openai", "o1", "", "azure"),
        ("openai", "azure/o1", "", "azure"),
        ("openai", "o1", "acme.openai.azure.com", "azure"),
        ("openai", "openai/gpt-4o", "openrouter.ai", "openrouter"),
        ("openai", "o1", "llm-proxy.acme.internal", "openai"),
        ("openai", "o1", "eu.api.openai.com", "openai"),
        ("gcp.vertex.agent", "openai/o1", "", "openai"),
        ("litellm", "litellm_proxy/o1", "", "openai"),
        ("microsoft.agent_framework", "o1", "", "openai"),
        ("anthropic_vertex", "claude-sonnet-4-5", "", "google"),
    ],
)
def test_the_seller_selects_the_price_list(provider, model, server_address, seller):
    listed = PriceList().find_schedule(provider, model, "", server_address)._model
    assert [p.id for p in providers if any(m is listed for m in p.models)] == [seller]


@pytest.mark.parametrize(
    ("provider", "server_address"),
    [("openai", "router.reseller.example"), ("openai_like", ""), ("openai-compatible", "")],
)
def test_an_unlisted_server_with_the_vendors_api_has_no_price(provider, server_address):
    assert PriceList().find_schedule(provider, "o1", "", server_address) is None


@pytest.mark.parametrize(
    ("model", "tier", "factor"),
    [("claude-opus-4-8", "fast", 2), ("gpt-5.4", "fast", 2), ("gpt-5.4", "flex", 0.5)],
)
def test_a_tier_may_be_a_suffix_of_the_models_name(model, tier, factor):
    standard, suffixed = compute_costs(build_call(model), build_call(f"{model}-{tier}")).dollars
    assert suffixed == pytest.approx(standard * factor)


def test_a_custom_rate_applies_to_its_tier_only():
    standard = {"name": "gpt-5", "input": 1, "output": 0}
    calls = [build_call(serviceTier=tier) for tier in ("", "priority", "flex")]
    priority = standard | {"tier": "priority", "input": 3}

    assert compute_costs(*calls, rates=[standard, priority]).dollars == [0.1, 0.3, None]
    assert compute_costs(*calls, rates=[standard | {"input": 0}]).dollars == [0, 0, 0]


def test_audio_tokens_have_their_own_rates():
    audio = {"audioPromptTokenCount": 50_000, "audioCompletionTokenCount": 10_000}
    costs = compute_costs(build_call("gpt-realtime", **audio))
    assert costs.dollars == [pytest.approx(0.05 * 4 + 0.05 * 32 + 0.01 * 64)]


@pytest.mark.parametrize(
    "fields",
    [
        {"serviceTier": "flex"},
        {"serverAddress": "openrouter.ai"},
        {"responseIsCached": True},
        {"audioPromptTokenCount": 5},
    ],
)
def test_billing_fields_are_stored_and_change_the_fingerprint(fields):
    plain, session = (parse_context({"llm_spans": [build_call(**f)]}) for f in ({}, fields))
    for call in (*plain.llm_calls, *session.llm_calls):
        call.properties = {}

    assert compute_fingerprint(session) != compute_fingerprint(plain)
    assert decode_session(encode_session(session)).llm_calls[0].properties.items() >= fields.items()


def test_a_lower_bound_is_shown_and_never_summed():
    sessions = json.dumps(
        [
            {"session_id": "partial", "llm_spans": [build_call(), build_call("our-model")]},
            {"session_id": "priced", "llm_spans": [build_call()]},
            {"session_id": "unpriced", "llm_spans": [build_call("our-model")]},
        ]
    )
    table, as_json, as_csv = (
        run_cli("analyze", "-", "--format", name, stdin=sessions).stdout
        for name in ("table", "json", "csv")
    )

    counts = [session["counts"] for session in json.loads(as_json)["sessions"]]
    assert [(c["dollars"], c.get("dollarsLowerBound")) for c in counts] == [
        (None, GPT_5_DOLLARS),
        (GPT_5_DOLLARS, None),
        (None, None),
    ]
    rows = csv.DictReader(io.StringIO(as_csv))
    assert [(row["dollars"], row["dollarsLowerBound"]) for row in rows] == [
        ("", "0.225"),
        ("0.225", ""),
        ("", ""),
    ]
    partial = json.dumps(json.loads(sessions)[0])
    assert "unknown, at least $0.2250" in run_cli("analyze", "-", stdin=partial).stdout
    assert "$0.2250 for 1 of 3" in table
