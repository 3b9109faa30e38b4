import subprocess

import pytest


@pytest.fixture
def is_alive():
    """A function that returns whether a process is running. A zombie is not running."""

    def check(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
        return state.strip()[:1] not in (b"", b"Z")

    return check
