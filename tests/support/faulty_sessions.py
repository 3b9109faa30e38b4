"""Sessions that trigger faults in faulty_plugin.py."""

import shutil
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from cognition_protocols.sandbox.examples import EXAMPLES, generate_session


class FaultySession:
    """A session that faulty_plugin.py detects and evaluates, with the given `faults`."""

    def __init__(self, directory, faults):
        self.id = f"moody-{uuid4().hex[:8]}"
        self._directory = directory
        for fault in faults:
            (directory / f"{self.id}.{fault}").touch()

    def clear_faults(self):
        for path in self._directory.glob(f"{self.id}.*"):
            if path.suffix not in (".runs", ".pids"):
                path.unlink()

    def get_parent_pids(self):
        """Return the parent process id of each evaluation that has started."""
        path = self._directory / f"{self.id}.runs"
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def list_live_pids(self):
        """Return the ids of live processes that evaluated this session or were spawned for it."""
        path = self._directory / f"{self.id}.pids"
        return [pid for pid in map(int, path.read_text().split()) if _is_running(pid)]


def _is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="session")
def plugin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    shutil.copy(Path(__file__).with_name("faulty_plugin.py"), directory / "moody.py")
    (info := directory / "moody-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: moody\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[cognition_protocol_detectors]\nmoody = moody:Detector\n"
        "[cognition_protocol_evaluators]\nmoody = moody:EVALUATOR\n"
    )
    return directory


@pytest.fixture
def make_faulty_session(graph, plugin_directory):
    def make_session(*faults, example="no-protocol"):
        session = FaultySession(plugin_directory, faults)
        graph.load(generate_session(session.id, EXAMPLES[example]))
        return session

    return make_session
