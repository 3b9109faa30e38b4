"""Polling helpers."""

import os
import time


def scale_timeout(seconds):
    """Multiply `seconds` by TEST_SLOWDOWN, the timeout factor for slow machines."""
    return seconds * int(os.environ.get("TEST_SLOWDOWN", "1"))


def wait_until(check, seconds=90):
    """Poll `check()` until it returns a truthy value, and return that. Fail after `seconds`."""
    seconds = scale_timeout(seconds)
    deadline = time.monotonic() + seconds
    interval = 0.02
    while not (value := check()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(interval)
        # Most checks open a connection, which takes CPU from the process that is awaited.
        interval = min(interval * 1.2, 0.2)
    return value
