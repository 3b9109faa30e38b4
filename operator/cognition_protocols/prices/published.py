"""The list prices that are bundled with ``genai-prices``.

The library's ``calc_price`` validates its input and uses decimals, which takes longer than the rest
of a call's analysis. Each price is therefore converted to floats once. A test compares the results.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime
from functools import lru_cache

lazy from genai_prices.data import providers
lazy from genai_prices.data_snapshot import find_provider_by_id
lazy from genai_prices.types import ModelInfo, ModelPrice, PriceVariant, Provider, TieredPrices

from cognition_protocols.base.lazy_loading import defer_package_init, defer_regex
from cognition_protocols.prices.rates import Rates
from cognition_protocols.session import Usage
from cognition_protocols.session.model import is_private_host

# Its `__init__` loads an HTTP client and asyncio, for price updates.
defer_package_init("genai_prices")

# Self-hosted model servers, to which the vendor's prices do not apply.
_SELF_HOSTED = defer_regex(r"ollama|vllm|sglang|lm.?studio|llama.?cpp|localai")
# These are also recorded for any server with the same API, such as a gateway to other vendors.
_API_DIALECTS = ("openai", "anthropic")
# OpenTelemetry's and LiteLLM's provider names, mapped to the ids in the price list.
_ALIASES = (
    (defer_regex(r"azure|^az[._]|foundry"), "azure"),
    (defer_regex(r"bedrock|^aws\b"), "aws"),
    (defer_regex(r"vertex|^gcp\b"), "google"),
    (defer_regex(r"^x[._]?ai\b"), "x-ai"),
    (defer_regex(r"^together"), "together"),
)
_ADK = "gcp.vertex.agent"
# Frameworks and placeholders that are recorded as the provider. Any other name is a seller's.
_FRAMEWORK = defer_regex(
    r"lang(?:chain|graph)|llama.?index|litellm|strands|crew.?ai|pydantic|autogen|ag2|agno|haystack"
    r"|smolagents|openhands|dspy|mastra|spring.?ai|semantic.?kernel|(?:microsoft.)?agent.?framework"
    rf"|{_ADK}|claude|codex|(?:_?other|unknown|generic|none|default)$"
)
# LiteLLM's and the Vercel AI SDK's names for a server that is known not to be the vendor's.
_COMPATIBLE_SERVER = defer_regex(r"(?:openai|anthropic)[ ._-]?(?:like|compat)")
# opencode and some gateways offer a model's tier as a model of its own.
_TIER_SUFFIX = defer_regex(r"(.+)[-:](fast|priority|flex|batch)")
_BEDROCK_MODEL = defer_regex(r"(?:[a-z-]+\.)?(?:anthropic|amazon|meta|mistral|cohere)\.")
# An Ollama model tag, as in deepseek-r1:8b.
_LOCAL_TAG = defer_regex(r":(?:latest|\d[\d.x]*b)")
# From 1973 to 2286. A timestamp outside this range is relative to the start of the recording.
_TIMESTAMP_RANGE = (1e8, 1e10)


class _PublishedSchedule:
    def __init__(self, model: ModelInfo, variants: Sequence[PriceVariant] = ()) -> None:
        """``variants`` are the prices of one service tier. Without any, the standard applies."""
        self._model, self._variants = model, variants
        starts = [getattr(variant.constraint, "start_date", date.min) for variant in variants]
        self._tier_start = datetime.combine(min(starts, default=date.min), datetime.min.time(), UTC)
        #: By id() of a price and its variants: the prompt sizes at which a tier starts, and the
        #: rates of each tier.
        self._tiers: dict[tuple[int, ...], tuple[list[int], list[Rates]]] = {}

    def get_rates(self, usage: Usage, time: float) -> Rates | None:
        has_timestamp = _TIMESTAMP_RANGE[0] < time < _TIMESTAMP_RANGE[1]
        # Some prices depend on the hour. Without a timestamp, use noon for a stable result.
        when = datetime.fromtimestamp(time, UTC) if has_timestamp else _get_noon_today()
        price = self._model.get_prices(when)
        # The list has no token rates for models that are billed differently or temporarily free.
        if price.input_mtok is None or (usage.completion and price.output_mtok is None):
            return None
        if when < self._tier_start:
            # The list dates a tier from the day that it was verified, and has no earlier history.
            when = datetime.combine(self._tier_start, when.timetz())
            if self._model.get_prices(when) is not price:
                return None
        variants = [v for v in self._variants if not v.constraint or v.constraint.active(when)]
        if self._variants and not variants:
            return None
        key = id(price), *map(id, variants)
        if key not in self._tiers:
            if variants:
                price = self._model.get_prices(when, variants[0].when)
            tiered = [
                tiered_price
                for tiered_price in vars(price).values()
                if isinstance(tiered_price, TieredPrices)
            ]
            starts = sorted({tier.start for tiered_price in tiered for tier in tiered_price.tiers})
            self._tiers[key] = (
                starts,
                [_get_tier_rates(size, price) for size in (-1, *starts)],
            )
        starts, rates = self._tiers[key]
        return rates[bisect_left(starts, usage.prompt)]


def _get_noon_today() -> datetime:
    return datetime.now(UTC).replace(hour=12, minute=0)


def _get_tier_rates(size: int, price: ModelPrice) -> Rates:
    def get_rate(name: str, default: float = 0.0) -> float:
        value = getattr(price, name)
        if isinstance(value, TieredPrices):
            value = next((t.price for t in reversed(value.tiers) if t.start <= size), value.base)
        return default if value is None else float(value)

    input_rate = get_rate("input_mtok")
    write_rate = get_rate("cache_write_mtok", input_rate)
    output_rate, read_rate = get_rate("output_mtok"), get_rate("cache_read_mtok", input_rate)
    return Rates(
        input=input_rate,
        output=output_rate,
        cache_read=read_rate,
        cache_write=write_rate,
        cache_write_1h=get_rate("cache_write_1h_mtok", write_rate),
        call=get_rate("requests_kcount") / 1000,
        audio_input_surcharge=get_rate("input_audio_mtok", input_rate) - input_rate,
        audio_output_surcharge=get_rate("output_audio_mtok", output_rate) - output_rate,
        audio_cache_read_surcharge=get_rate("cache_audio_read_mtok", read_rate) - read_rate,
    )


@lru_cache(maxsize=1024)
def find_published_schedule(
    provider: str, model: str, service_tier: str = "", server_address: str = ""
) -> _PublishedSchedule | None:
    """Look up ``model``. All names are lower case; ``provider`` may be empty or a framework."""
    if _SELF_HOSTED.search(f"{provider} {model.rpartition('/')[0]}") or _LOCAL_TAG.search(model):
        return None
    if server_address and not _is_reseller(provider):
        provider = _find_host_provider(server_address) or provider
    for seller, name in _iter_candidates(provider, model.removeprefix("models/")):
        model_info = seller.find_model(name, all_providers=providers)
        if suffix := _TIER_SUFFIX.fullmatch(name):
            # The suffix is part of the name if the list has a separate entry, as for grok-4-fast.
            base_info = seller.find_model(suffix[1], all_providers=providers)
            if (
                base_info
                and suffix[2] not in base_info.id
                and (model_info or base_info) is base_info
            ):
                model_info, service_tier = base_info, service_tier or suffix[2]
        if not model_info:
            continue
        if not service_tier:
            return _PublishedSchedule(model_info)
        # A reseller may share the vendor's standard prices, but does not share its tiers.
        is_own_model = any(model_info is listed for listed in seller.models)
        variants = _find_variants(model_info, service_tier) if is_own_model else []
        return _PublishedSchedule(model_info, variants) if variants else None
    return None


def _find_variants(model: ModelInfo, service_tier: str) -> list[PriceVariant]:
    """Return the price variants of ``model`` for ``service_tier``, under any of its names."""
    contexts = [{key: service_tier} for key in ("service_tier", "speed", "processing")]
    if service_tier == "priority":
        # OpenAI's responses report its fast mode as priority.
        contexts.append({"service_tier": "fast"})
    for context in contexts:
        if variants := [v for v in model.price_variants or () if v.when == context]:
            return variants
    return []


def _iter_candidates(provider: str, model: str) -> Iterator[tuple[Provider, str]]:
    """Yield each provider that may have billed the call, likeliest first, with its model name."""
    route, _, routed = model.partition("/")
    recorded = _find_provider(provider)
    if _is_reseller(provider):
        # A reseller's price differs from the vendor's, so do not fall back to the vendor.
        if recorded:
            yield from ((recorded, name) for name in (model, routed) if name)
    elif routed:
        if route_provider := _find_provider(route):
            yield route_provider, routed
        elif not _is_reseller(route) and "/" not in routed:
            yield from _iter_candidates("", routed)
    elif _BEDROCK_MODEL.match(model) and (bedrock := _find_provider("aws")):
        yield bedrock, model
    else:
        if recorded:
            yield recorded, model
        yield from (
            (p, model) for p in providers if p.model_match and p.model_match.is_match(model)
        )


def _is_reseller(name: str) -> bool:
    """Return whether ``name`` says who billed the call, unlike a framework or an API dialect."""
    if provider := _find_provider(name):
        return provider.id not in _API_DIALECTS
    return bool(name) and not _FRAMEWORK.match(name)


def _find_provider(name: str) -> Provider | None:
    if not name or name == _ADK or _COMPATIBLE_SERVER.match(name):
        return None
    # A cloud's name outranks the vendor's, as in az.ai.openai and anthropic_bedrock.
    alias = next((alias for pattern, alias in _ALIASES if pattern.search(name)), None)
    family = re.split(r"[._]", name)[0]
    provider = find_provider_by_id(providers, alias or family) or find_provider_by_id(
        providers, name
    )
    # The list matches any name that contains a dialect's, such as a reseller's acme-openai.
    if provider and provider.id in _API_DIALECTS:
        return provider if name.removeprefix("chat").startswith(provider.id) else None
    return provider


def _find_host_provider(host: str) -> str:
    """Return the id of the provider at ``host``, "" for the user's own proxy, or "unlisted"."""
    # A regional endpoint, such as eu.api.openai.com, has one more label.
    for candidate in (host, host.partition(".")[2]):
        for provider in providers:
            if re.match(provider.api_pattern, f"https://{candidate}/"):
                return provider.id
    return "" if is_private_host(host) else "unlisted"
