import asyncio
import json
import os
import subprocess
import sys

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import InputError
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.storage.neo4j.store import GraphStore
from cognition_protocols_worker import detectors, evaluators
from tests.support.plugins import DETECTORS, EVALUATORS, install_package

PLUGIN = """
    import sys, threading
    from types import SimpleNamespace
    from cognition_protocols_worker.detectors import (
        ProtocolDetector, ProtocolFinding, SessionSpans, SkillProtocolDetector,
    )
    from cognition_protocols_worker.evaluators import Evaluation, ProtocolEvaluator

    class MyDetector(ProtocolDetector):
        name = "mine"

        def detect(self, context):
            spans = SessionSpans.of(context)
            found = ProtocolFinding(self.name)
            for span in spans.tools:
                if span["toolName"].startswith("delegate_to_"):
                    found.enabled = found.activated = True
                    found.activated_by_agent[spans.agent_of(span)] = ["delegation"]
            return found

    class MyEvaluator(ProtocolEvaluator):
        name = "mine"

        def evaluate(self, session_id):
            return Evaluation(
                passed=[SimpleNamespace(metric_id="Echo", value=1, reasoning=session_id)],
                failed=[SimpleNamespace(metric_id="Absent", error="does not apply")],
            )

    started, released = threading.Event(), threading.Event()

    class Blocking(MyEvaluator):
        def evaluate(self, session_id):
            started.set()
            assert released.wait(60)
            return super().evaluate(session_id)

    class Nameless(MyDetector):
        name = ""

    detector, evaluator = MyDetector(), MyEvaluator()
    def make_detector(): return MyDetector()
    def make_evaluator(): return MyEvaluator()
    clash = SkillProtocolDetector("concord", "other-")
    def exits(): sys.exit(1)
"""
FILES = {"mine.py": PLUGIN, "mine_broken.py": "import a_package_that_is_missing"}


def install_plugin(site, detector="MyDetector", evaluator="MyEvaluator", **more_detectors):
    entry_points = {
        DETECTORS: {"mine": f"mine:{detector}", **more_detectors},
        EVALUATORS: {"mine": f"mine:{evaluator}"},
    }
    install_package(site, "mine", FILES, entry_points)


@pytest.mark.parametrize(
    "targets",
    [("MyDetector", "MyEvaluator"), ("detector", "evaluator"), ("make_detector", "make_evaluator")],
)
def test_an_entry_point_names_a_class_an_instance_or_a_function(site, analyze, targets):
    install_plugin(site, *targets)
    result = analyze()

    assert (result.protocols_activated, result.problems) == (["accord", "concord", "mine"], [])
    assert result.protocols[-1].agents_activated == ["lead"]
    echo, absent = result.metrics["mine"]
    assert (echo.value, echo.reasoning) == (1, result.session_id)
    assert (absent.status, absent.reason) == ("skipped", "does not apply")


@pytest.mark.parametrize(
    ("target", "expected_message"),
    [
        ("mine:clash", "'concord' is already registered"),
        ("mine:make_detector", "'mine' is already registered"),
        ("mine:Nameless", "has no name"),
        ("mine:MyEvaluator", "expected a ProtocolDetector"),
        ("mine:exits", "SystemExit"),
        ("mine:absent", "AttributeError"),
        ("mine_broken:x", "a_package_that_is_missing"),
    ],
)
def test_a_bad_entry_point_only_gets_a_warning(site, analyze, caplog, target, expected_message):
    install_plugin(site, other=target)
    result = analyze()

    assert (result.protocols_activated, result.problems) == (["accord", "concord", "mine"], [])
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert "'other'" in record.message
    assert expected_message in record.message


def test_the_command_finds_plugins_and_exits_0_despite_a_broken_one(site, example):
    install_plugin(site, other="mine_broken:x")
    result = subprocess.run(
        [sys.executable, "-m", "cognition_protocols", "analyze", "-", "--format", "json"],
        input=json.dumps(example),
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "mine" in json.loads(result.stdout)["sessions"][0]["protocolsActivated"]
    assert "'other' (mine_broken:x)" in result.stderr


async def test_a_blocking_plugin_does_not_block_the_event_loop(site, graph, example):
    install_plugin(site, evaluator="Blocking")
    import mine

    graph.load(example | {"session_id": "blocked"})
    async with GraphStore(graph.settings) as store:
        task = asyncio.create_task(Pipeline.from_environment().run(store, "blocked"))
        assert await asyncio.to_thread(mine.started.wait, 60)
        mine.released.set()
        assert (await task).problems == []
    assert graph.read_metrics("blocked")["Echo"] == 1


def test_any_metric_name_is_accepted_if_an_evaluator_lists_no_metrics(site):
    with pytest.raises(InputError, match="did you mean 'ConcordRounds'"):
        Catalog.load().check_metric("concordround")
    install_plugin(site)
    catalog = Catalog.load()
    catalog.check_metric("concordround")
    assert catalog.list_metrics_by_protocol()["mine"] is None


def test_the_old_functions_see_built_in_and_installed_protocols(site, example):
    install_plugin(site)
    names = ["accord", "concord", "mine"]
    assert detectors.default_registry().names() == evaluators.default_registry().names() == names
    assert [evaluator.name for evaluator in evaluators.builtin_evaluators()] == names[:2]
    assert list(detectors.detect(example)) == names
    assert detectors.detect(example, detectors.builtin_detectors())["accord"].activated
    assert not any(finding.enabled for finding in detectors.detect({}).values())


def test_a_detector_registered_in_code_runs_with_its_registry(example):
    registry = detectors.default_registry()
    registry.register(detectors.SkillProtocolDetector("mine", "concord-"))
    assert detectors.detect(example, registry)["mine"].activated
    assert "mine" not in detectors.detect(example)


def test_the_old_detect_leaves_out_a_detector_that_raises(caplog):
    class Broken(detectors.ProtocolDetector):
        name = "broken"

        def detect(self, context):
            raise KeyError("x")

    registry = detectors.DetectorRegistry([Broken(), *detectors.builtin_detectors()])
    assert list(detectors.detect({}, registry)) == ["accord", "concord"]
    assert "'broken' failed" in caplog.text


def test_a_registry_replaces_only_when_asked():
    b, a, new_a = (detectors.SkillProtocolDetector(name, "x-") for name in "baa")
    registry = detectors.DetectorRegistry([b, a])
    with pytest.raises(ValueError, match="already registered"):
        registry.register(new_a)
    with pytest.raises(TypeError, match="expected a ProtocolDetector"):
        registry.register(detectors.SkillProtocolDetector)
    assert registry.items() == registry.items == [a, b]
    assert registry.names() == registry.names == ["a", "b"]
    registry.register(new_a, replace=True)
    assert (registry.get("a"), registry.get("c")) == (new_a, None)
