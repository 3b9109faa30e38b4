"""Retries a request during an outage of a service, and logs the outage at a limited rate."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

_LOG_INTERVAL_SECONDS = 60
_MAX_CAUSES_PER_INTERVAL = 3


class OutageLogger:
    """Logs each distinct cause of failure once a minute, and the recovery once.

    ``activity`` starts each message, as in "storing spans failed, retrying: CAUSE".
    """

    def __init__(
        self, logger: logging.Logger, activity: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._logger, self._activity, self._clock = logger, activity, clock
        #: The cause of the latest failure, or ``None`` if there is no outage.
        self.cause: str | None = None
        self._outage_start = self._interval_start = 0.0
        self._logged_causes: set[str] = set()

    @property
    def is_failing(self) -> bool:
        return self.cause is not None

    def record_failure(self, cause: object) -> None:
        now = self._clock()
        if not self.is_failing:
            self._outage_start = now
        if not self.is_failing or now - self._interval_start >= _LOG_INTERVAL_SECONDS:
            self._interval_start, self._logged_causes = now, set()
        self.cause = str(cause)
        # A cause can contain a session id, so the number of distinct ones is unbounded.
        is_below_limit = len(self._logged_causes) < _MAX_CAUSES_PER_INTERVAL
        if is_below_limit and self.cause not in self._logged_causes:
            self._logged_causes.add(self.cause)
            self._logger.warning("%s failed, retrying: %s", self._activity, self.cause)

    def record_recovery(self) -> None:
        if self.is_failing:
            self.cause = None
            seconds = self._clock() - self._outage_start
            self._logger.info("%s recovered after %.0f s", self._activity, seconds)


async def retry_forever[T](
    request: Callable[[], Awaitable[T]],
    *,
    is_retryable: Callable[[Exception], bool],
    outage: OutageLogger,
    interval_seconds: float = 1,
) -> T:
    """Return the result of ``request``. Raise the first error that is not retryable."""
    while True:
        try:
            result = await request()
        except Exception as error:
            if not is_retryable(error):
                raise
            outage.record_failure(error)
        else:
            outage.record_recovery()
            return result
        await asyncio.sleep(interval_seconds)
