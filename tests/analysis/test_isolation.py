"""Plugins that hang, crash or exhaust memory, in real child processes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import Crashed
from cognition_protocols.detection import SkillProtocolDetector
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.session import parse_context
from tests.support.command import run_cli_subprocess
from tests.support.faulty_sessions import FaultySession
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def make_session(name="no-protocol", session_id="s"):
    return parse_context(generate_session(session_id, EXAMPLES[name]))


@pytest.fixture
def pipeline(with_plugin, monkeypatch):
    monkeypatch.setenv("COGNITION_PROTOCOLS_MEMORY_LIMIT_BYTES", str(3 << 30))
    with Pipeline.from_environment().isolated(4, min_workers=1) as pipeline:
        yield pipeline


def test_a_child_process_gives_the_same_result(pipeline):
    for name in EXAMPLES:
        assert pipeline.analyze(make_session(name)) == Pipeline.from_environment().analyze(
            make_session(name)
        )


def test_a_timeout_kills_a_regex_and_the_plugin_s_subprocesses(pipeline, plugin_directory):
    session = FaultySession(plugin_directory, ["spawns", "spins"])
    result = pipeline.analyze(make_session("both-protocols", session.id), seconds=2)
    assert [(failure.protocol, failure.reason) for failure in result.failures] == [
        ("moody", "TimedOut")
    ]
    assert result.metrics["concord"]
    wait_until(lambda: session.list_live_pids() == [])
    assert pipeline.analyze(make_session()).problems == []


def test_a_crash_fails_only_its_own_analysis(pipeline, plugin_directory):
    hanging, crashing = (
        FaultySession(plugin_directory, ["hangs"]),
        FaultySession(plugin_directory, ["segfaults"]),
    )
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(pipeline.analyze, make_session(session_id=hanging.id))
        wait_until(hanging.get_parent_pids)
        (failure,) = pipeline.analyze(make_session(session_id=crashing.id)).failures
        with pytest.raises(Crashed, match="exited with code 7"):
            pipeline.analyze(
                make_session(session_id=FaultySession(plugin_directory, ["detector-exits"]).id)
            )
        hanging.clear_faults()
    assert failure.reason == "Crashed"
    assert "signal 11" in failure.message
    assert other.result().metrics["moody"][0].value == 0.5


def test_a_crash_is_detected_while_a_forked_process_is_alive(pipeline, plugin_directory):
    session = FaultySession(plugin_directory, ["forks", "segfaults"])
    (failure,) = pipeline.analyze(make_session(session_id=session.id), seconds=20).failures
    assert (failure.reason, "signal 11" in failure.message) == ("Crashed", True)
    wait_until(lambda: session.list_live_pids() == [])


def test_plugin_subprocesses_count_against_the_memory_limit(
    with_plugin, plugin_directory, monkeypatch
):
    limit = psutil.Process().memory_info().rss + (350 << 20)
    monkeypatch.setenv("COGNITION_PROTOCOLS_MEMORY_LIMIT_BYTES", str(limit))
    session = FaultySession(plugin_directory, ["spawns-an-eater", "hangs"])
    with Pipeline.from_environment().isolated(1) as pipeline:
        (failure,) = pipeline.analyze(make_session(session_id=session.id), seconds=20).failures
    assert failure.reason == "OutOfMemory"
    wait_until(lambda: session.list_live_pids() == [])


def test_a_script_may_have_put_a_path_object_on_the_import_path(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    with Pipeline.from_environment().isolated(1) as pipeline:
        assert pipeline.analyze(make_session("no-agreement")).protocols_activated == ["concord"]


def test_children_follow_the_declared_protocols(pipeline):
    def list_activated():
        return pipeline.analyze(make_session("no-agreement")).protocols_activated

    assert list_activated() == ["concord"]
    pipeline.catalog.add_definition(
        ProtocolDefinition(name="mine", spec={"skillPrefixes": ["concord-"]})
    )
    assert list_activated() == ["concord", "mine"]
    pipeline.catalog.remove_definition("mine")
    assert list_activated() == ["concord"]


def test_a_detector_that_child_processes_cannot_load_is_an_error():
    catalog = Catalog.load()
    catalog.detectors.register(SkillProtocolDetector("local", "local-"))
    with (
        Pipeline(catalog, JudgeService(None)).isolated(1) as pipeline,
        pytest.raises(Crashed, match="'local' cannot be loaded in a child process"),
    ):
        pipeline.analyze(make_session())


def test_an_empty_catalog_gives_a_warning():
    result = Pipeline(Catalog(), JudgeService(None)).analyze(make_session("both-protocols"))
    assert any("Catalog.load()" in warning for warning in result.warnings)


def _format_jsonl(*sessions):
    return "\n".join(
        json.dumps(generate_session(session.id, EXAMPLES["no-protocol"])) for session in sessions
    )


def test_analyze_reports_other_sessions_when_a_plugin_fails(plugin_directory):
    names = ("eats", "talks", "spins", "detector-exits", "calm")
    sessions = {name: FaultySession(plugin_directory, [name]) for name in names}
    env = {"PYTHONPATH": str(plugin_directory), "MOODS": str(plugin_directory)}
    env["COGNITION_PROTOCOLS_MEMORY_LIMIT_BYTES"] = str(450 << 20)
    process = run_cli_subprocess(
        "analyze",
        "-",
        "--format=json",
        "--timeout=5",
        env=env,
        stdin=_format_jsonl(*sessions.values()),
    )

    assert process.returncode == 3
    failures = {
        result["sessionId"]: [failure["reason"] for failure in result["failures"]]
        for result in json.loads(process.stdout)["sessions"]
    }
    assert list(failures.items()) == [
        (sessions["eats"].id, ["OutOfMemory"]),
        (sessions["talks"].id, []),
        (sessions["spins"].id, ["TimedOut"]),
        (sessions["calm"].id, []),
    ]
    for message in ("a plugin's print", "a plugin's log", "MEMORY_LIMIT_BYTES", "with code 7"):
        assert message in process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere SIGIO ends no process")
def test_a_killed_parent_leaves_no_child_behind(plugin_directory, tmp_path):
    session = FaultySession(plugin_directory, ["spawns", "spins"])
    (path := tmp_path / "session.json").write_text(_format_jsonl(session))
    env = os.environ | {"PYTHONPATH": str(plugin_directory), "MOODS": str(plugin_directory)}
    command = [sys.executable, "-m", "cognition_protocols", "analyze", path]
    with subprocess.Popen(command, env=env) as parent:
        try:
            wait_until(session.get_parent_pids)
            assert len(session.list_live_pids()) == 2
        finally:
            parent.kill()
    wait_until(lambda: session.list_live_pids() == [])
