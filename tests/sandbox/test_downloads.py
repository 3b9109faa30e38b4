import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.sandbox.downloads import ensure_cached, run_concurrently, run_downloader
from cognition_protocols.sandbox.neo4j import Neo4j
from cognition_protocols.sandbox.process import StartFailed


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COGNITION_PROTOCOLS_SANDBOX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_concurrent_users_download_once():
    fills = []

    def fill(directory):
        fills.append(directory)
        time.sleep(0.2)
        (directory / "tool").write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        contents = pool.map(
            lambda _: (ensure_cached("a", ["a=1"], fill) / "tool").read_text(), range(4)
        )
        assert list(contents) == ["whole"] * 4
    assert len(fills) == 1
    assert ensure_cached("a", ["a=2"], fill) != fills[0]


def test_a_failed_download_is_reported_and_retried():
    def fail_download(directory):
        (directory / "half").touch()
        run_downloader("a", ["sh", "-c", "echo connection reset; exit 1"], directory, str)

    with pytest.raises(StartFailed, match="the download of a failed") as raised:
        ensure_cached("a", ["a=1"], fail_download)
    assert raised.value.tail == "connection reset"
    directory = ensure_cached("a", ["a=1"], lambda directory: (directory / "whole").touch())
    assert (directory / "whole").exists()
    assert not (directory / "half").exists()


def test_a_failure_does_not_wait_for_concurrent_downloads():
    started, finish = threading.Barrier(2, timeout=30), threading.Event()

    def block_download():
        started.wait()
        finish.wait()

    def fail_download():
        started.wait()
        raise DependencyError("connection reset")

    with pytest.raises(DependencyError, match="connection reset"):
        run_concurrently(block_download, fail_download)
    finish.set()


def test_an_unusable_cache_names_its_setting(cache):
    cache.touch()
    with pytest.raises(DependencyError, match="COGNITION_PROTOCOLS_SANDBOX_CACHE"):
        ensure_cached("a", ["a=1"], print)


def test_a_missing_extra_error_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(DependencyError, match=r"pip install '\.\[sandbox\]'"):
        Neo4j(tmp_path)
