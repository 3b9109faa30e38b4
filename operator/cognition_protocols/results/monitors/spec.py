"""The spec of a ProtocolMonitor, from which its CRD is generated, and the reader of its files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.filters import DURATION_PATTERN
from cognition_protocols.base.records import Record, build_cel_rules
from cognition_protocols.base.yaml_files import (
    format_validation_error,
    get_primary_error,
    iter_resources,
    strip_resource_header,
)
from cognition_protocols.protocols.rules.spec import LabelSelector

_Name = Annotated[str, Field(min_length=1, max_length=253)]
_Bound = Annotated[float, Field(strict=True, allow_inf_nan=False)]

_NO_BOUND_MESSAGE = "an objective needs min, max or both"
_BOUND_ORDER_MESSAGE = "min must not be greater than max"
_EMPTY_SPEC_MESSAGE = "a monitor needs objectives, compare or both"


class Objective(Record):
    """Bounds on the mean of one measure. Both are inclusive."""

    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            ("has(self.min) || has(self.max)", _NO_BOUND_MESSAGE),
            ("!has(self.min) || !has(self.max) || self.min <= self.max", _BOUND_ORDER_MESSAGE),
        )
    )

    measure: _Name = Field(
        description="A measure of `compare`, such as dollars, score.NAME, PROTOCOL/METRIC or "
        "PROTOCOL/RULE."
    )
    min: _Bound | None = Field(None, description="The lowest mean that passes.")
    max: _Bound | None = Field(None, description="The highest mean that passes.")
    max_unknown: float = Field(
        0.1,
        ge=0,
        le=1,
        description="The objective is Unknown if a larger share of the sessions that it applies "
        "to has no value. It is still False if the mean is beyond a bound for all possible unknown "
        "values, which cannot be shown for a score.",
    )

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError(_NO_BOUND_MESSAGE)
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(_BOUND_ORDER_MESSAGE)
        return self


class ComparisonSpec(Record):
    """Compares groups of sessions with a baseline, and fails on a `worse` verdict."""

    by: _Name = Field(description="The key to group by, as for `compare --by`.")
    baseline: _Name | None = Field(
        None,
        description="The group to compare with. By default the one named baseline, control, "
        "before or old, and otherwise the first.",
    )
    measures: list[_Name] = Field(
        default_factory=list, max_length=64, description="The measures to compare; by default all."
    )


class MonitorSpec(Record):
    """Which sessions to monitor, and what must hold for them."""

    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            (
                "has(self.compare) || has(self.objectives) && size(self.objectives) > 0",
                _EMPTY_SPEC_MESSAGE,
            )
        )
    )

    selector: LabelSelector | None = Field(
        None, description="Selects sessions by their labels; by default all."
    )
    window: str = Field(
        "24h",
        pattern=DURATION_PATTERN,
        description="Only sessions that started within this duration, such as 90m, 24h or 7d.",
    )
    interval: str = Field(
        "1m", pattern=DURATION_PATTERN, description="The duration between two evaluations."
    )
    min_sessions: int = Field(
        20,
        ge=1,
        le=2**31 - 1,
        description="The fewest sessions that give a result other than Unknown.",
    )
    objectives: list[Objective] = Field(
        default_factory=list, max_length=20, description="Bounds on the means of measures."
    )
    compare: ComparisonSpec | None = None

    @model_validator(mode="after")
    def _reject_empty_spec(self) -> Self:
        if not (self.objectives or self.compare):
            raise ValueError(_EMPTY_SPEC_MESSAGE)
        return self


class _Metadata(Record):
    name: _Name


class _Header(Record):
    kind: Literal["ProtocolMonitor"]
    api_version: Literal["protocols.cognition.io/v1alpha1"]
    metadata: _Metadata


class _Body(Record):
    spec: MonitorSpec


def read_monitors(paths: Iterable[Path]) -> dict[str, MonitorSpec]:
    """Return the specs of the ProtocolMonitors in the files at ``paths``, by name."""
    specs: dict[str, MonitorSpec] = {}
    for path in paths:
        for location, document in iter_resources(path, "ProtocolMonitor"):
            try:
                name = _Header.model_validate(document).metadata.name
                body = _Body.model_validate(
                    strip_resource_header(document), extra="forbid", by_name=False, by_alias=True
                )
            except ValidationError as error:
                is_duration = get_primary_error(error)["loc"][-1:] in (("window",), ("interval",))
                message = "must be a duration such as 30s, 5m, 24h or 7d" if is_duration else ""
                raise InputError(f"{location}: {format_validation_error(error, message)}") from None
            if specs.setdefault(name, body.spec) is not body.spec:
                raise InputError(f"{location}: monitor {name!r} is declared twice")
    return specs
