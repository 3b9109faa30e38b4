"""The operator's settings, and the limits on managed resources."""

from pydantic import Field, NonNegativeInt, PositiveInt

from cognition_protocols.base.settings import Settings


class OperatorSettings(Settings):
    """The operator."""

    max_concurrent_analyses: PositiveInt = Field(
        16, description="Maximum concurrent analyses per operator, subject to its memory limit."
    )
    lease_seconds: int = Field(
        15,
        ge=3,
        le=3600,
        description="How long a standby waits for an unrenewed Lease before it takes over. The "
        "holder stops work after two thirds of this time. Give every replica the same value.",
    )
    watch_seconds: PositiveInt = Field(
        60,
        description="How often the operator renews its watches. `/healthz` fails when a watch "
        "has had no heartbeat for four times this interval.",
    )


class ResourceSettings(Settings):
    """How many resources the bridge, the intake, `backfill` and A2A each keep in the cluster."""

    max_unfinished: PositiveInt = Field(
        1000, description="Each process pauses at this many unfinished analyses."
    )
    keep_succeeded: NonNegativeInt = Field(
        5000, description="The number of most recent successful analyses to keep."
    )
    keep_succeeded_seconds: NonNegativeInt = Field(
        3600, lt=2**31, description="The retention period of a successful analysis."
    )
    keep_failed: NonNegativeInt = Field(
        5000, description="The number of most recent failed analyses to keep."
    )
    keep_failed_seconds: NonNegativeInt = Field(
        7 * 24 * 3600,
        description="The retention period of a failed analysis that the bridge, the intake or "
        "A2A created.",
    )
