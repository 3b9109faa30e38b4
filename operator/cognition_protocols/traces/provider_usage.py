"""Reads a provider's own usage object, which histories, events and spans may record unchanged."""

from cognition_protocols.session import Usage
from cognition_protocols.session.context import parse_usage
from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_list,
    to_number,
    to_object,
    to_text,
)

# Iteration types that are billed in addition to the response's token counts.
_SEPARATELY_BILLED_TYPES = ("advisor_message", "compaction")

#: The model and usage of each additional call that the provider made for one response.
type ExtraCalls = tuple[tuple[str, Usage], ...]


def read_service_tier(fields: JsonObject) -> str:
    """Return the tier in ``fields``, as Anthropic, OpenAI or Google records it."""
    if fields.get("speed") == "fast":
        return "fast"
    return to_text(get_first_value(fields, "service_tier", "serviceTier", "trafficType"))


def get_extra_call_tier(tier: str, *, is_same_model: bool) -> str:
    """Fast mode is a setting of one model. Any other ``tier`` applies to the whole request."""
    return tier if tier != "fast" or is_same_model else ""


def parse_anthropic_usage(counts: JsonObject) -> Usage | None:
    """Convert Anthropic's ``counts``, whose input_tokens excludes cache reads and writes."""
    if (uncached := to_number(counts.get("input_tokens"))) is None:
        return None
    written = max(to_number(counts.get("cache_creation_input_tokens")) or 0, 0)
    read = max(to_number(counts.get("cache_read_input_tokens")) or 0, 0)
    one_hour_writes = to_object(counts.get("cache_creation")).get("ephemeral_1h_input_tokens")
    prompt = max(uncached, 0) + written + read
    return parse_usage(prompt, counts.get("output_tokens"), read, written, one_hour_writes)


def find_fallback_model(counts: JsonObject) -> str:
    """Return the fallback model that answered, if any. A streamed message names the first model."""
    if "iterations" not in counts:
        return ""
    return to_text(_find_fallback(_list_iterations(counts)).get("model"))


def find_extra_calls(counts: JsonObject) -> ExtraCalls:
    """Return the billed iterations of Anthropic's ``counts`` that its top-level counts omit."""
    if "iterations" not in counts:
        return ()
    iterations = _list_iterations(counts)
    billed = [step for step in iterations if step.get("type") in _SEPARATELY_BILLED_TYPES]
    if fallback := _find_fallback(iterations):
        billed += _find_declined_attempts(iterations, fallback, counts)
    return tuple(
        (to_text(step.get("model")), usage)
        for step in billed
        if (usage := parse_anthropic_usage(step))
    )


def _list_iterations(counts: JsonObject) -> list[JsonObject]:
    return list(map(to_object, to_list(counts.get("iterations"))))


def _find_fallback(iterations: list[JsonObject]) -> JsonObject:
    return next((step for step in iterations if step.get("type") == "fallback_message"), {})


def _find_declined_attempts(
    iterations: list[JsonObject], fallback: JsonObject, counts: JsonObject
) -> list[JsonObject]:
    """Return the billed attempts before ``fallback`` that the top-level ``counts`` omit.

    An attempt without output is free. The fallback model's own tool loop has the same type.
    """
    is_last_only = counts.get("output_tokens") == fallback.get("output_tokens")
    return [
        step | {"model": step.get("model") or "unknown"}
        for step in iterations
        if step.get("type") == "message"
        and (to_number(step.get("output_tokens")) or 0) > 0
        and (is_last_only or step.get("model") not in (None, fallback.get("model")))
    ]
