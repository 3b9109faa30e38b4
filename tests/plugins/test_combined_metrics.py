"""A plugin's metrics are combined with those of the declared protocol of the same name."""

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import InputError
from cognition_protocols.evaluation.thresholds import Threshold
from tests.plugins.test_declared import build_definition, build_session, compute_metrics
from tests.support.plugins import EVALUATORS, install_package

PLUGIN = """
from cognition_protocols.evaluation import Evaluation, MetricSet, ProtocolEvaluator, Score

COUNTING = MetricSet("Mine", lambda session: session.tool_calls)
BROKEN = MetricSet("Mine", lambda session: 1 / 0)
for each in (COUNTING, BROKEN):
    each.metric("Tools", unit="count", formula="Tool calls.")(lambda run: Score(len(run)))

class Old(ProtocolEvaluator):
    name = "relay"

    def evaluate(self, session_id):
        return Evaluation(passed=[{"metric_id": n, "value": 7} for n in ("Tools", "ScriptCalls")])
"""


@pytest.fixture
def install_plugin(site):
    def install_plugin(target):
        install_package(
            site, "mine", {"mine.py": PLUGIN}, {EVALUATORS: {"relay": f"mine:{target}"}}
        )

    return install_plugin


def test_both_sets_of_metrics_are_computed(install_plugin):
    install_plugin("COUNTING")
    metrics = compute_metrics(build_session(), build_definition(Old="?"), build_definition())
    assert (metrics["Tools"].value, metrics["Tools"].provider) == (5, "Mine")
    assert (metrics["ScriptCalls"].value, len(metrics)) == (2, 5)


def test_the_plugin_outlives_the_declaration(install_plugin):
    install_plugin("COUNTING")
    catalog = Pipeline.from_environment().catalog
    catalog.add_definition(build_definition())
    catalog.remove_definition("relay")
    assert [metric.name for metric in catalog.list_metrics_by_protocol()["relay"]] == ["Tools"]
    catalog.add_definition(build_definition())
    for name in ("Tools", "ScriptCalls"):
        catalog.check_threshold(Threshold.parse(f"relay/{name}>=1"))
    with pytest.raises(InputError, match="did you mean 'Tools'"):
        catalog.check_threshold(Threshold.parse("relay/Tool>=1"))


def test_a_duplicate_metric_name_is_refused(install_plugin):
    install_plugin("COUNTING")
    catalog = Pipeline.from_environment().catalog
    with pytest.raises(InputError, match="both have a metric 'Tools'"):
        catalog.add_definition(build_definition(Tools="?"))
    assert "relay" not in catalog.declared


def test_a_failing_plugin_fails_only_its_own_metrics(install_plugin):
    install_plugin("BROKEN")
    metrics = compute_metrics(build_session())
    assert (metrics["Tools"].status, metrics["ScriptCalls"].value) == ("failed", 2)


def test_a_plugin_without_a_metric_list_cannot_replace_declared_metrics(install_plugin):
    install_plugin("Old")
    metrics = compute_metrics(build_session())
    assert (metrics["Tools"].value, metrics["ScriptCalls"].value) == (7, 2)
    assert metrics["plugin/ScriptCalls"].status == "failed"
