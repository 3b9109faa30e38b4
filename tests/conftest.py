import atexit
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs
import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "tests.support.browser",
    "tests.support.servers",
    "tests.support.graph",
    "tests.support.markers",
    "tests.support.faulty_sessions",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Remove ambient connection settings, so that tests reach only the servers that they start.
_AMBIENT = ("COGNITION_PROTOCOLS_", "NEO4J_", "RABBITMQ_", "KUBE", "LLM_", "OPENAI_", "ANTHROPIC_")
_AMBIENT += ("OTEL_", "OTLP_")
for _name in list(os.environ):
    if _name.startswith(_AMBIENT) and not _name.startswith("COGNITION_PROTOCOLS_SANDBOX_"):
        del os.environ[_name]
os.environ["KUBECONFIG"] = os.devnull
# The idle threads of OpenBLAS spin, in each of the many processes that import numpy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Tests never use the user's cache of results, but downloads stay in the user's cache directory.
for _name, _directory in (
    ("COGNITION_PROTOCOLS_SANDBOX_CACHE", "cognition-protocols"),
    ("PLAYWRIGHT_BROWSERS_PATH", "ms-playwright"),
):
    os.environ.setdefault(_name, platformdirs.user_cache_dir(_directory))
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="cache-")
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)
_cache_numbers = itertools.count()


@pytest.fixture(autouse=True)
def cache_directory():
    """A new XDG_CACHE_HOME for each test, so that none gets the results of another."""
    parent = os.environ["XDG_CACHE_HOME"]
    directory = Path(parent, str(next(_cache_numbers)))
    os.environ["XDG_CACHE_HOME"] = str(directory)
    yield directory
    os.environ["XDG_CACHE_HOME"] = parent


@pytest.fixture(scope="session")
def recorded_data():
    """The directory of recorded runs and traces, which is outside the repository."""
    directory = Path(os.environ.get("RECORDED_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        reason = f"no recorded data in {directory}; set RECORDED_DATA to its directory"
        if os.environ.get("REQUIRE_RECORDED_DATA") == "1":
            pytest.fail(reason)
        pytest.skip(reason)
    return directory
