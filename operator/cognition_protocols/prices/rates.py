"""Token rates, and the YAML file in which a user sets private rates."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, ValidationError

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.records import Record
from cognition_protocols.session import Usage
from cognition_protocols.session.model import normalize_service_tier
from cognition_protocols.session.payloads import to_number
lazy from cognition_protocols.base.yaml_files import (
    format_validation_error,
    get_primary_error,
    read_documents,
)

MILLION = 1_000_000


class Rates(NamedTuple):
    """Dollars per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    #: A fixed fee per call, in dollars.
    call: float = 0.0
    #: What an audio token costs in addition to a text token of the same kind.
    audio_input_surcharge: float = 0.0
    audio_output_surcharge: float = 0.0
    audio_cache_read_surcharge: float = 0.0

    def compute_cost(self, usage: Usage) -> float:
        one_hour_writes = min(usage.cache_write_1h, usage.cache_write)
        tokens = (
            max(usage.prompt - usage.cache_read - usage.cache_write, 0) * self.input
            + usage.cache_read * self.cache_read
            + (usage.cache_write - one_hour_writes) * self.cache_write
            + one_hour_writes * self.cache_write_1h
            + usage.completion * self.output
            + max(usage.audio_prompt - usage.audio_cache_read, 0) * self.audio_input_surcharge
            + usage.audio_completion * self.audio_output_surcharge
            + usage.audio_cache_read * self.audio_cache_read_surcharge
        )
        return tokens / MILLION + self.call


class PriceSchedule(Protocol):
    """The prices of one model."""

    def get_rates(self, usage: Usage, time: float) -> Rates | None:
        """Return the rates for a call with ``usage`` at ``time``, or None if it has no price."""


_FORMAT_HELP = (
    "a prices file has models, each with name, input and output, and optionally provider, tier, "
    "cacheRead, cacheWrite and cacheWrite1h"
)
# Lower than any real rate per million tokens, and higher than any real rate per token.
_SMALLEST_RATE = 0.001


def _parse_rate(value: Any) -> float:
    rate = None if isinstance(value, bool) else to_number(value)
    if rate is None or not 0 <= rate <= 1e6:
        raise ValueError("must be dollars per million tokens, as a plain number like 2.5")
    if 0 < rate < _SMALLEST_RATE:
        raise ValueError("looks like dollars per token; specify dollars per million tokens")
    return rate


def _validate_name_pattern(name: str) -> str:
    if "*" in name[:-1]:
        raise ValueError("may have a * only at its end")
    return name


_Rate = Annotated[float, BeforeValidator(_parse_rate)]
_Name = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]


class PrivateRate(Record):
    name: Annotated[_Name, AfterValidator(_validate_name_pattern)]
    provider: _Name | None = None
    #: The service tier that the rates are for. Empty for the standard tier.
    tier: Annotated[str, AfterValidator(normalize_service_tier)] = ""
    input: _Rate
    output: _Rate
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None
    cache_write_1h: _Rate | None = Field(None, alias="cacheWrite1h")

    def matches_model(self, provider: str, model: str) -> bool:
        is_name_match = (
            model.startswith(self.name[:-1]) if self.name[-1] == "*" else model == self.name
        )
        return is_name_match and self.provider in (None, provider)

    def matches_tier(self, tier: str) -> bool:
        """Return whether the rates apply to ``tier``. A free model is free in every tier."""
        return self.tier == tier or not (self.tier or self.input or self.output)

    @property
    def specificity(self) -> tuple[bool, int, bool, bool]:
        """A sort key: of several rates that match a model, the most specific applies."""
        return self.name[-1] != "*", len(self.name), self.provider is not None, bool(self.tier)

    def list_missing_keys(self, usage: Usage) -> list[str]:
        """Return the cache rates that ``usage`` needs and the file omits. Free input needs none."""
        needs = {
            "cacheRead": (self.cache_read, usage.cache_read),
            "cacheWrite": (self.cache_write, usage.cache_write - usage.cache_write_1h),
            "cacheWrite1h": (self.cache_write_1h, usage.cache_write_1h),
        }
        missing = [key for key, (rate, tokens) in needs.items() if rate is None and tokens > 0]
        return missing if self.input else []

    def get_rates(self, usage: Usage, time: float) -> Rates | None:
        # Cache rates range from a tenth of the input rate to twice it, so none is assumed.
        if self.list_missing_keys(usage):
            return None
        cache_rates = self.cache_read or 0, self.cache_write or 0, self.cache_write_1h or 0
        return Rates(self.input, self.output, *cache_rates)


class _PricesFile(Record):
    models: list[PrivateRate]


def read_rates(path: Path) -> list[PrivateRate]:
    try:
        files = [
            _PricesFile.model_validate(document, extra="forbid", by_name=False, by_alias=True)
            for document in read_documents(path)
        ]
    except ValidationError as error:
        problem = format_validation_error(error)
        # The messages of our own validators already say what is expected.
        advice = "" if get_primary_error(error)["type"] == "value_error" else f"; {_FORMAT_HELP}"
        raise InputError(f"{path}: {problem}{advice}") from None
    rates: dict[tuple[str | None, str, str], PrivateRate] = {}
    for rate in (rate for file in files for rate in file.models):
        if rates.setdefault((rate.provider, rate.name, rate.tier), rate) != rate:
            raise InputError(f"{path}: the model {rate.name!r} has two different rates")
    if not rates:
        raise InputError(f"{path}: has no rates; {_FORMAT_HELP}")
    return list(rates.values())
