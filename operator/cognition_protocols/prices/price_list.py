"""Look up the price of a model, private or published, and compute the cost of a session's calls."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Self

from pydantic import Field

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.settings import Settings
from cognition_protocols.prices.rates import PriceSchedule, PrivateRate, read_rates
from cognition_protocols.session import LLMCall, Session, Usage

# Large and slow to import. Worker processes receive computed costs, and never import this.
lazy from cognition_protocols.prices.published import find_published_schedule

# Longer than any model name, including Bedrock ARNs.
_MAX_NAME_LENGTH = 512


class PriceSettings(Settings):
    """What model calls cost."""

    prices_file: Path | None = Field(None, description="A YAML file of custom prices.")


class PriceList:
    def __init__(self, private: Iterable[PrivateRate] = ()) -> None:
        self.private = sorted(private, key=lambda rate: rate.specificity, reverse=True)

    @classmethod
    def load(cls, file: Path | None = None) -> Self:
        """Load the private rates in ``file``, or else in the file that the settings name."""
        file = file or PriceSettings.load().prices_file
        return cls(read_rates(file) if file else ())

    def find_schedule(
        self, provider: str, model: str, tier: str = "", server_address: str = ""
    ) -> PriceSchedule | None:
        provider, model = provider.strip().lower(), model.strip().lower()
        rates = [rate for rate in self.private if rate.matches_model(provider, model)]
        if rate := next((rate for rate in rates if rate.matches_tier(tier)), None):
            return rate
        # A private standard rate shows that the list prices do not apply to this model.
        if any(not rate.tier for rate in rates):
            return None
        if not model or len(provider) + len(model) + len(server_address) > _MAX_NAME_LENGTH:
            return None
        return find_published_schedule(provider, model, tier, server_address.lower())

    def compute_cost(self, provider: str, model: str, usage: Usage) -> float | None:
        """Return the cost of a call at today's rates, or None if the model has no price."""
        schedule = self.find_schedule(provider, model)
        rates = schedule and schedule.get_rates(usage, 0)
        return rates.compute_cost(usage) if rates else None


_MAX_MODELS = 100
_MAX_LISTED_MODELS = 3


@dataclass
class CallCosts:
    #: The cost of each model call, in order; ``None`` if its price or its usage is unknown.
    dollars: list[float | None] = field(default_factory=list)
    #: The session wrote to a cache that charges for writes, but their size was not recorded.
    lacks_cache_writes: bool = False
    warnings: list[str] = field(default_factory=list)


_get_price_key = attrgetter("provider", "model", "service_tier", "server_address")


def compute_call_costs(session: Session, prices: PriceList) -> CallCosts:
    calls = session.llm_calls
    models = set(map(_get_price_key, calls))
    if len(models) > _MAX_MODELS:
        warning = CodedWarning(
            "CostUnknown",
            f"the cost is unknown: at most {_MAX_MODELS} models are priced in one session",
        )
        return CallCosts([None] * len(calls), warnings=[warning])
    schedules = {key: prices.find_schedule(*key) for key in models}
    costs = CallCosts()
    unpriced: dict[tuple[str, str, str, str], LLMCall] = {}
    uncounted: set[str] = set()
    incomplete: set[str] = set()
    missing_keys: set[str] = set()
    first_reads: dict[tuple[str, str], int] = {}
    cache_writers: set[str] = set()
    for call in calls:
        usage, schedule, dollars = call.usage, schedules[_get_price_key(call)], None
        if call.is_cached_response:
            dollars = 0.0
        elif not usage or call.lacks_output_tokens:
            uncounted.add(call.model)
        elif rates := schedule and schedule.get_rates(usage, call.start):
            dollars = rates.compute_cost(usage)
            # An agent's cache reads can only grow if something was written to the cache.
            first = first_reads.setdefault((call.agent, call.model), usage.cache_read)
            if usage.cache_read > first and rates.cache_write > rates.input:
                cache_writers.add(call.model)
        elif isinstance(schedule, PrivateRate):
            incomplete.add(call.model)
            missing_keys.update(schedule.list_missing_keys(usage))
        else:
            unpriced.setdefault(_get_price_key(call), call)
        costs.dollars.append(dollars)

    if named := {_describe_unpriced_call(c, prices) for c in unpriced.values() if c.model}:
        costs.warnings.append(
            CodedWarning(
                "CostUnknown",
                f"the cost is unknown: there is no price for {_format_list(named)}; "
                "give your own rates with --prices or COGNITION_PROTOCOLS_PRICES_FILE",
            )
        )
    if incomplete:
        costs.warnings.append(
            CodedWarning(
                "CostUnknown",
                f"the cost is unknown: calls of {_format_model_names(incomplete)} used the cache; "
                f"add {' and '.join(sorted(missing_keys))} to your own rates",
            )
        )
    if any(not call.model for call in unpriced.values()):
        costs.warnings.append(
            CodedWarning(
                "CostUnknown", "the cost is unknown: some model calls do not name their model"
            )
        )
    if uncounted:
        costs.warnings.append(
            CodedWarning(
                "CostUnknown",
                "the cost is unknown: token counts are missing for calls of "
                f"{_format_model_names(uncounted)}",
            )
        )
    if any(call.usage and call.omits_cache_writes for call in calls):
        costs.lacks_cache_writes = True
        costs.warnings.append(
            CodedWarning(
                "CostTooLow",
                "the cost may be too low, and so may the input tokens: the platform does not "
                "store Claude Code's cache writes, so both omit them",
            )
        )
    elif cache_writers and not _records_cache_writes(session):
        costs.lacks_cache_writes = True
        costs.warnings.append(
            CodedWarning(
                "CostTooLow",
                "the cost may be too low: "
                f"writes to the cache of {_format_model_names(cache_writers)} were not recorded, "
                "so they are priced as plain input",
            )
        )
    return costs


def _records_cache_writes(session: Session) -> bool:
    """Return whether cache writes were recorded. The platform's graph never records them."""
    return session.labels.get("harness") in ("claude-code", "codex") or any(
        call.usage and call.usage.cache_write for call in session.llm_calls
    )


def _describe_unpriced_call(call: LLMCall, prices: PriceList) -> str:
    """Name the model of ``call``, and its tier or seller if the model has a price otherwise."""
    model = repr(call.model[:100])
    if call.service_tier and prices.find_schedule(
        call.provider, call.model, "", call.server_address
    ):
        return f"{model} in tier {call.service_tier!r}"
    if (seller := call.server_address or call.provider) and prices.find_schedule("", call.model):
        return f"{model} from {seller[:100]!r}"
    return model


def _format_model_names(names: Collection[str]) -> str:
    return _format_list([repr(name[:100]) if name else "an unnamed model" for name in names])


def _format_list(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_MAX_LISTED_MODELS]) + (
        f" and {len(names) - _MAX_LISTED_MODELS} more" if len(names) > _MAX_LISTED_MODELS else ""
    )
