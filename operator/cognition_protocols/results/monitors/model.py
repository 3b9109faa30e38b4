"""The result of a monitor. It is JSON output and resource status, so keys may only be added."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.records import Record
from cognition_protocols.results.monitors.spec import MonitorSpec

Passed = Literal["True", "False", "Unknown"]

OBJECTIVE_MET = "ObjectiveMet"
OBJECTIVE_NOT_MET = "ObjectiveNotMet"
NOT_WORSE = "NotWorse"
WORSE = "Worse"
TOO_FEW_SESSIONS = "TooFewSessions"
TOO_MANY_UNKNOWN = "TooManyUnknown"
NOT_COMPARABLE = "NotComparable"
READ_ERROR = "ReadError"


class CheckResult(Record):
    passed: Passed = Field(description="True, False or Unknown.")
    reason: str = Field(description="A machine-readable reason in CamelCase.")
    message: str = Field(description="Why, for people.")


class ObjectiveResult(CheckResult):
    """The result of one objective."""

    measure: str = Field(description="The measure, as the spec names it.")
    min: float | None = Field(None, description="The lowest mean that passes.")
    max: float | None = Field(None, description="The highest mean that passes.")
    unit: str | None = Field(None, description="The measure's unit, such as boolean or dollars.")
    value: float | None = Field(None, description="The mean of the known values.")
    low: float | None = Field(None, description="The lower end of the mean's 95% interval.")
    high: float | None = Field(None, description="The upper end of the mean's 95% interval.")
    count: int | None = Field(None, description="The number of sessions that have a value.")
    unknown_count: int | None = Field(
        None, description="The number of sessions whose value is unknown."
    )
    not_applicable_count: int | None = Field(
        None, description="The number of sessions that the measure does not apply to."
    )
    offending_sessions: list[str] = Field(
        default_factory=list,
        description="If the mean is beyond a bound: the ids of the newest sessions whose own "
        "value is beyond it, newest first.",
    )


class Regression(Record):
    """A measure whose verdict is `worse` in one group."""

    group: str = Field(description="The name of the group.")
    measure: str = Field(description="The name of the measure.")
    unit: str = Field(description="The measure's unit.")
    baseline_value: float | None = Field(None, description="The baseline's mean.")
    baseline_count: int = Field(description="The number of values in the baseline.")
    value: float | None = Field(None, description="The group's mean.")
    count: int = Field(description="The number of values in the group.")
    low: float | None = Field(None, description="The lower end of the difference's 95% interval.")
    high: float | None = Field(None, description="The upper end of the difference's 95% interval.")


class ComparisonResult(CheckResult):
    """The result of `spec.compare`."""

    regressions: list[Regression] = Field(
        default_factory=list, description="The most significant `worse` verdicts."
    )


class MonitorFindings(Record):
    """The values of an evaluation. All are absent if the sessions could not be read."""

    session_count: int | None = Field(
        None, description="The number of selected sessions in the window, without stale ones."
    )
    stale_count: int | None = Field(
        None, description="The number of sessions that are left out because their result is stale."
    )
    objectives: list[ObjectiveResult] = Field(
        default_factory=list, description="The results of `spec.objectives`, in the same order."
    )
    comparison: ComparisonResult | None = None
    warnings: list[str] = Field(
        default_factory=list, description="Limitations, such as sessions that have no start time."
    )


class MonitorResult(MonitorFindings, CheckResult):
    @property
    def spec_error(self) -> str | None:
        """The message of an invalid part of the spec, even if another part decides ``passed``."""
        checks = (self, *self.objectives, self.comparison)
        return next((c.message for c in checks if c and c.reason == InputError.reason), None)


class MonitorReport(MonitorResult):
    name: str
    spec: MonitorSpec
    #: The end of the window.
    evaluation_time: datetime


class MonitorsReport(Record):
    """The schema of ``report --monitor FILE --format json``."""

    monitors: list[MonitorReport]
