import sys

import pytest

from cognition_protocols.base.errors import InputError, SessionNotFound
from cognition_protocols.judge import JudgeService
from cognition_protocols.mce.results import collect_outcomes
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.session import parse_context
from cognition_protocols_worker.evaluators import McEvaluator, ProtocolEvaluator
from tests.support.plugins import DETECTORS, ENGINE_METRICS, EVALUATORS, install_package

# Platform metrics depend on the `mce` package. These files are a minimal stub of it.
FILES = {
    "mce/__init__.py": "",
    "mce/core/__init__.py": "",
    "mce/core/metric.py": "class Metric: pass",
    "mce/core/metadata.py": "from types import SimpleNamespace as MetricMetadata",
    "mce/core/types.py": """
        from dataclasses import dataclass

        @dataclass
        class MetricResult:
            metric_id: str
            resource_id: str
            provider: str
            value: float = 0.0
            reasoning: str = ""
            error: str | None = None
    """,
    "heavy.py": "class Heavy: pass",
    "theirs.py": """
        from mce.core.metadata import MetricMetadata
        from mce.core.metric import Metric
        from mce.core.types import MetricResult

        class Tools(Metric):
            def compute(self, resource_id, context):
                about = f"{context['resource_type']} {context['resource_node']['id']}"
                return MetricResult("Tools", resource_id, "Co", len(context["tool_spans"]), about)

        class Doubled(Metric):
            metadata = MetricMetadata(name="Doubled", dependencies=["Tools", "Doubled"])

            def compute(self, resource_id, context):
                tools = context["computed_metrics"]["Tools"].value
                return MetricResult("Doubled", resource_id, "Co", 2 * tools)

        class Declines(Metric):
            def compute(self, resource_id, context):
                return MetricResult("Declines", resource_id, "Co", error="no run")

        class Raises(Metric):
            def compute(self, resource_id, context):
                raise KeyError("x")

        class Exits(Metric):
            def compute(self, resource_id, context):
                raise SystemExit(0)

        class Async:
            async def compute(self, data): ...
    """,
}
ENTRY_POINTS = {
    name: f"theirs:{name}" for name in ("Tools", "Declines", "Raises", "Exits", "Async")
} | {
    "doubled_metric": "theirs:Doubled",
    "Heavy": "heavy:Heavy",
    "Missing": "a_package_that_is_missing:Missing",
}


@pytest.fixture
def write_config(site, tmp_path):
    install_package(site, "theirs", FILES, {ENGINE_METRICS: ENTRY_POINTS})

    def write(*names, file="config.yaml"):
        (tmp_path / file).write_text(f"metrics:\n  Session: {list(names)}\n")
        return tmp_path / file

    return write


def evaluate_example(evaluator, example):
    judge = JudgeService(None).session().for_protocol([])
    evaluation = evaluator.evaluate_session(parse_context(example), judge)
    return {outcome.name: outcome for outcome in collect_outcomes(evaluation)}


def test_a_package_provides_a_protocol_with_engine_metrics(site, write_config, analyze, example):
    config_path = write_config("Doubled", "Tools", "ConcordCommitted")
    code = f"""
        from cognition_protocols_worker.detectors import SkillProtocolDetector
        from cognition_protocols_worker.evaluators import McEvaluator

        detector = SkillProtocolDetector("mine", "concord-")

        def evaluator():
            return McEvaluator("mine", {str(config_path)!r})
    """
    entry_points = {DETECTORS: {"mine": "mine:detector"}, EVALUATORS: {"mine": "mine:evaluator"}}
    install_package(site, "mine", {"mine.py": code}, entry_points)
    catalog = Catalog.load()
    assert "theirs" not in sys.modules
    with pytest.raises(InputError, match="did you mean 'Doubled'"):
        catalog.check_metric("Double")

    metrics = analyze().metrics["mine"]
    tools = len(example["tool_spans"])
    assert [(m.provider, m.name, m.value) for m in metrics] == [
        ("Concord", "ConcordCommitted", 1),
        ("Co", "Tools", tools),
        ("Co", "Doubled", 2 * tools),
    ]
    assert metrics[1].reasoning == f"Session {example['session_id']}"
    assert "heavy" not in sys.modules


@pytest.mark.parametrize(
    ("name", "status", "expected_message"),
    [
        ("Declines", "skipped", "no run"),
        ("Raises", "failed", "KeyError"),
        ("Exits", "failed", "SystemExit"),
        ("Missing", "failed", "a_package_that_is_missing"),
        ("Async", "failed", "another engine"),
    ],
)
def test_only_an_exception_fails_a_metric_and_no_other(
    write_config, example, name, status, expected_message
):
    outcomes = evaluate_example(McEvaluator("mine", write_config(name, "Tools")), example)
    assert (outcomes[name].status, outcomes["Tools"].status) == (status, "scored")
    assert expected_message in outcomes[name].reason


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("Tool", "'Tools'"),
        ("AcordConverged", "'AccordConverged'"),
        ("WorstOff", "'ConcordWorstOff"),
        ("VotingBallots", "protocols metrics"),
        ("指标", "protocols metrics"),
    ],
)
def test_an_unknown_name_suggests_the_nearest(write_config, name, hint):
    with pytest.raises(InputError, match=f"config.yaml: unknown metric '{name}'.*{hint}"):
        McEvaluator("mine", write_config(name))


def test_a_service_factory_is_accepted_with_a_warning(write_config, example, caplog):
    assert list(
        evaluate_example(McEvaluator("mine", write_config("Tools"), service_factory=dict), example)
    ) == ["Tools"]
    assert "service_factory" in caplog.text


def test_old_subclasses_and_wrappers_can_call_evaluate(write_config, example):
    path = write_config("Tools", "ConcordRounds", "Raises")

    def remove_tools_metric(evaluation):
        evaluation.passed = [
            outcome for outcome in evaluation.passed if outcome.metric_id != "Tools"
        ]
        return evaluation

    class Subclass(McEvaluator):
        def evaluate(self, session_id):
            return remove_tools_metric(super().evaluate(session_id))

    class Wrapper(ProtocolEvaluator):
        def evaluate(self, session_id):
            return remove_tools_metric(McEvaluator("mine", path).evaluate(session_id))

    for evaluator in (Subclass("mine", path), Wrapper()):
        statuses = {
            name: outcome.status for name, outcome in evaluate_example(evaluator, example).items()
        }
        assert statuses == {"ConcordRounds": "scored", "Raises": "failed"}
    assert Subclass("mine", path).list_metrics() is None


def test_outside_an_analysis_evaluate_reads_the_graph(write_config, example, graph, monkeypatch):
    graph.load(example | {"session_id": "standalone"})
    for name, value in graph.env.items():
        monkeypatch.setenv(name, value)
    evaluator = McEvaluator("mine", write_config("Tools", "Declines"))

    evaluation = evaluator.evaluate("standalone")

    assert [outcome.value for outcome in evaluation.passed] == [len(example["tool_spans"])]
    assert [outcome.error for outcome in evaluation.failed] == ["no run"]
    assert graph.read_report("standalone") is None
    with pytest.raises(SessionNotFound):
        evaluator.evaluate("absent")


def test_a_config_directory_overrides_the_packaged_configs(
    write_config, analyze, monkeypatch, tmp_path, caplog
):
    write_config("ConcordRounds", "Tools", file="concord_mce_config.yaml")
    write_config("AccordConverged", file="acord_mce_config.yaml")
    monkeypatch.setenv("COGNITION_PROTOCOLS_METRIC_CONFIG_DIR", str(tmp_path))

    accord, concord = analyze().protocols

    assert [metric.name for metric in concord.metrics] == ["ConcordRounds", "Tools"]
    assert concord.summary
    assert len(accord.metrics) == 21
    assert "acord_mce_config.yaml': the supported files" in caplog.text
    Catalog.load().check_metric("ConcordCommitted")


def test_a_missing_config_directory_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("COGNITION_PROTOCOLS_METRIC_CONFIG_DIR", str(tmp_path / "absent"))
    with pytest.raises(InputError, match="COGNITION_PROTOCOLS_METRIC_CONFIG_DIR"):
        Catalog.load()
