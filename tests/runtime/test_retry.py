"""Retries, and the rate at which an outage is logged."""

import logging
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from cognition_protocols.runtime.retry import OutageLogger, retry_forever


@pytest.fixture
def clock():
    return SimpleNamespace(now=1000)


@pytest.fixture
def outage(caplog, clock):
    caplog.set_level(logging.INFO, __name__)
    return OutageLogger(logging.getLogger(__name__), "storing", lambda: clock.now)


def test_each_cause_is_logged_once_a_minute_and_the_recovery_once(outage, clock, caplog):
    for clock.now, cause in [(1000, "a"), (1001, "b"), (1059, "a"), (1060, "a"), (1061, "a")]:
        outage.record_failure(cause)
    outage.record_recovery()
    outage.record_recovery()
    assert not outage.is_failing
    outage.record_failure("a")

    assert caplog.messages == [
        "storing failed, retrying: a",
        "storing failed, retrying: b",
        "storing failed, retrying: a",
        "storing recovered after 61 s",
        "storing failed, retrying: a",
    ]


def test_distinct_causes_cannot_flood_the_log(outage, caplog):
    for index in range(100):
        outage.record_failure(index)
    assert (len(caplog.messages), outage.cause) == (3, "99")


async def test_only_retryable_errors_are_retried(outage, caplog):
    request = AsyncMock(side_effect=[OSError("down"), OSError("down"), "result", ValueError()])
    options = {
        "is_retryable": lambda error: isinstance(error, OSError),
        "outage": outage,
        "interval_seconds": 0,
    }

    assert await retry_forever(request, **options) == "result"
    with pytest.raises(ValueError):
        await retry_forever(request, **options)
    assert caplog.messages == ["storing failed, retrying: down", "storing recovered after 0 s"]
