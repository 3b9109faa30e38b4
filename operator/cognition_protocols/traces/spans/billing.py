"""Read what a model call's price depends on, besides its model and its token counts.

Few conventions have attributes for the service tier or the cache lifetime. Most instrumentation
copies them under the provider's names, or records them only in the provider's response.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.session import Usage
from cognition_protocols.session.model import is_private_host, normalize_service_tier
from cognition_protocols.session.payloads import decode_payload, to_list, to_object, to_text
from cognition_protocols.traces.provider_usage import find_extra_calls, find_fallback_model
from cognition_protocols.traces.spans.conventions import genai, langfuse
from cognition_protocols.traces.spans.model import NO_BILLING, Billing, Span, TokenCounts
from cognition_protocols.traces.spans.usage import parse_count

# Attributes with a JSON object of request parameters, of usage, and of a whole response.
_REQUESTS = ("llm.invocation_parameters", langfuse.PARAMETERS, "mlflow.spanInputs", "request_data")
_USAGES = (
    *(langfuse.USAGE, "langsmith.metadata.usage_metadata", "mlflow.chat.tokenUsage"),
    *("gen_ai.usage.input_token_details", "gen_ai.usage.output_token_details"),
    *("ai.response.providerMetadata", "metadata.usage_object"),
)
_RESPONSES = (
    *("output.value", "gen_ai.completion", "mlflow.spanOutputs", langfuse.OUTPUT),
    *("gcp.vertex.agent.llm_response", "body", "response_data", "traceloop.entity.output"),
    *("lmnr.span.output", "lmnr.sdk.raw.response"),
)
# Attributes that may hold a whole request, with its cache breakpoints.
_REQUEST_BODIES = (*_REQUESTS, "input.value", langfuse.INPUT, "lmnr.span.input")
# The quotes of a breakpoint inside a message's text are escaped, so it does not match.
_CACHE_BREAKPOINT = defer_regex(r'"(?:cache_control|cachePoint)": ?\{([^{}]{0,100})\}')
# The keys that lead from a response to its usage. Others hold content, which may have any key.
_ENVELOPE_KEY = defer_regex(
    r"usage(?:_?[mM]etadata)?|(?:response_)?metadata|llm_?[oO]utput|generations|generation_info"
    r"|message|kwargs|cache_creation|\w+_details|anthropic|openai|azure|bedrock|google|vertex"
)
_RESPONSE_KEYS = frozenset(
    (
        "usage",
        "usage_metadata",
        "usageMetadata",
        "response_metadata",
        "choices",
        "generations",
        "lc",
    )
)
# A payload without any of these is not decoded.
_HINTS = (
    "_tier",
    "Tier",
    "raffic",
    "speed",
    "ephemeral",
    "_1h",
    "audio",
    "priority",
    "flex",
    "iterations",
    "cacheDetails",
)
_MAX_DEPTH, _MAX_NAME_LENGTH = 10, 200

_VENDOR = r"^(?:(?:gen_ai|llm|ai|openai|anthropic|aws|gcp)\.(?:.*[._])?)?"
_FIELD_PATTERNS = {
    "": defer_regex("cost|price|second|duration"),
    "requested_tier": defer_regex(_VENDOR + r"request\.service_?tier$"),
    "served_tier": defer_regex(_VENDOR + r"(?:service_?tier|traffic_?type)$"),
    "requested_speed": defer_regex(_VENDOR + r"request\.speed$"),
    "served_speed": defer_regex(_VENDOR + "speed$"),
    # LangChain counts the tokens of these tiers under the tier's name.
    "tier_tokens": defer_regex(r"(?:token_details\.|\.input_)(?:priority|flex)$"),
    "one_hour_writes": defer_regex(r"(?:cache|ephemeral).*(?<!\d)1_?h"),
    "five_minute_writes": defer_regex(r"(?:cache|ephemeral).*(?<!\d)5_?m"),
    "iterations": defer_regex(r"usage\.iterations$"),
    "audio_cache_read": defer_regex(r"(?:usage|token).*(?:audio.cache|cache.*audio)"),
    "audio_input": defer_regex(r"(?:usage|token).*(?:audio.input|(?:input|prompt)\w*.audio)"),
    "audio_output": defer_regex(
        r"(?:usage|token).*(?:audio.output|(?:output|completion)\w*.audio)"
    ),
}


def read_billing(span: Span, tokens: TokenCounts | None) -> Billing:
    names: dict[str, str] = {}
    counts: dict[str, int] = {}
    iterations = None
    for name, value in _iter_fields(span):
        field = _match_field(name[-_MAX_NAME_LENGTH:])
        if field.endswith(("_tier", "_speed")):
            # Bedrock's tier is an object.
            if isinstance(text := to_object(value).get("type", value), str) and text:
                names.setdefault(field, text)
        elif field == "tier_tokens":
            if parse_count(value):
                names.setdefault("served_tier", "flex" if name.endswith("flex") else "priority")
        elif field == "iterations":
            iterations = iterations or (decode_payload(value) if isinstance(value, str) else value)
        elif field:
            counts[field] = max(parse_count(value), counts.get(field, 0))
    if (
        tokens
        and tokens.cache_write
        and not counts.get("five_minute_writes")
        and _requests_one_hour_cache(span)
    ):
        counts.setdefault("one_hour_writes", tokens.cache_write)
    host = span.get_text("server.address").lower().rpartition("://")[2]
    host = re.split("[:/]", host, maxsplit=1)[0][:_MAX_NAME_LENGTH]
    is_default_host = host == f"api.{span.get_text(genai.PROVIDER, 'gen_ai.system').lower()}.com"
    return _read_iterations(iterations, tokens)._replace(
        server_address="" if is_default_host or is_private_host(host) else host,
        is_cached_response=genai.is_cached_response(span),
        **(names | counts),  # type: ignore[arg-type]
    )


def _requests_one_hour_cache(span: Span) -> bool:
    """Return whether all cache writes that the request asks for have a lifetime of one hour."""
    if lifetime := span.get_text("cache_ttl"):
        return lifetime == "1h"
    breakpoints = [
        options
        for name in _REQUEST_BODIES
        for options in _CACHE_BREAKPOINT.findall(span.get_text(name))
    ]
    return bool(breakpoints) and all('"1h"' in options for options in breakpoints)


def _read_iterations(iterations: Any, tokens: TokenCounts | None) -> Billing:
    """Read Anthropic's ``usage.iterations``. They add no call if ``tokens`` is their sum."""
    if not (tokens and isinstance(iterations, list)):
        return NO_BILLING
    counts = {"iterations": iterations, "output_tokens": tokens.output}
    output_sum = sum(parse_count(to_object(step).get("output_tokens")) for step in iterations)
    return Billing(
        fallback_model=find_fallback_model(counts),
        extra_calls=find_extra_calls(counts) if tokens.output < output_sum else (),
    )


@lru_cache(maxsize=4096)
def _match_field(name: str) -> str:
    name = name.lower()
    return next((field for field, pattern in _FIELD_PATTERNS.items() if pattern.search(name)), "")


def _iter_fields(span: Span) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of ``span``, then the fields of its payloads under attribute names."""
    yield from span.attributes.items()
    for key, value in span.get_event("metadata").items():
        yield f"gen_ai.usage.{key}", value
    for name in chain(_REQUESTS, _USAGES, _RESPONSES):
        if name not in span.attributes:
            continue
        text = to_text(span.attributes[name])
        if not any(hint in text for hint in _HINTS):
            continue
        payload = to_object(decode_payload(text))
        if name in _USAGES:
            yield from _flatten_envelope(f"gen_ai.usage.{name.rpartition('.')[2]}", payload)
        elif name in _RESPONSES and not _RESPONSE_KEYS.isdisjoint(payload):
            yield from _flatten_envelope("gen_ai.response", payload)
        elif name in _REQUESTS or payload.keys() >= {"model", "messages"}:
            yield from ((f"gen_ai.request.{key}", value) for key, value in payload.items())


def _flatten_envelope(prefix: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, list) and value:
        yield from _flatten_envelope(prefix, value[0], depth + 1)
    for key, inner in to_object(value).items():
        if _ENVELOPE_KEY.fullmatch(key[:_MAX_NAME_LENGTH]):
            yield from _flatten_envelope(f"{prefix}.{key}", inner, depth + 1)
        elif key == "cacheDetails":
            # Bedrock lists the cache writes of each lifetime.
            for detail in map(to_object, to_list(inner)):
                yield f"{prefix}.cache_{detail.get('ttl')}", detail.get("inputTokens")
        else:
            yield f"{prefix}.{key}", inner


def get_service_tier(billing: Billing) -> str:
    """Return the tier that served the call. A provider may decline the one that was requested."""
    if (billing.served_speed or billing.requested_speed) == "fast":
        return "fast"
    return normalize_service_tier(billing.served_tier or billing.requested_tier)


def add_billed_parts(usage: Usage, billing: Billing) -> Usage:
    """Add the parts of ``usage`` that have their own rates."""
    return replace(
        usage,
        cache_write_1h=min(billing.one_hour_writes, usage.cache_write),
        audio_prompt=min(billing.audio_input, usage.prompt),
        audio_completion=min(billing.audio_output, usage.completion),
        audio_cache_read=min(billing.audio_cache_read, usage.cache_read),
    )
