"""Wrong chart values fail at install time, and the message names the value."""

import pytest

from tests.support.chart import CHART, CommandFailed, filter_by_kind, render_chart

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("shard=2", "'shard' not allowed"),
        ("shards=0", "/shards"),
        ("shards=257", "/shards"),
        ("shards=two", "/shards"),
        ("logLevel=loud", "/logLevel"),
        ("neo4j=null", "'neo4j'"),
        ("image.repository=team/cp:1.0", "/image/repository"),
        ("watch.namespaces={Team_A}", "/watch/namespaces/0"),
        ("watch.namespaces={a},watch.allNamespaces=true", "watch.namespaces"),
        ("neo4j.uri=http://neo4j:7474", "neo4j.uri"),
        ("neo4j.uri=bolt://neo4j:hunter2@graph", "neo4j.uri must not contain credentials"),
        ("neo4j.password=hunter2", "'password' not allowed"),
        ("rabbitmq.host=amqp://guest:hunter2@broker", "rabbitmq.host"),
        ("rabbitmq.port=70000", "/rabbitmq/port"),
        ("rabbitmq.existingSecret=", "/rabbitmq/existingSecret"),
        ("judge.provider=opnai", "/judge/provider"),
        ("judge.provider=anthropic", "judge.model"),
        ("judge.provider=openai_compatible", "judge.baseUrl"),
        ("judge.baseUrl=user:hunter2@gateway", "judge.baseUrl"),
        ("judge.modelKey=model", "judge.existingSecret"),
        ("bridge.outputQueues=a", "/bridge/outputQueues"),
        ("bridge.inputQueue=a,bridge.feedbackQueue=a", "bridge.inputQueue"),
        ("bridge.outputQueues={amq.out}", "bridge.outputQueues"),
        ("operator.resources.limits.memory=2GB", "/operator/resources/limits/memory"),
        ("operator.extraEnv[0].name=A,operator.extraEnv[0].value=4", "/operator/extraEnv/0/value"),
        ("metricConfigs.accord={ConcordRounds}", 'metricConfigs.accord: "ConcordRounds"'),
        (
            "metricConfigs.concord={ConcordRounds},metricConfigs.existingConfigMap=mine",
            "metricConfigs.existingConfigMap",
        ),
        ("harness.skillTools[0].name=playbook", "/harness/skillTools/0"),
        ("serve.token.existingSecret=", "/serve/token/existingSecret"),
        ("serve.url=https://me:hunter2@example.com", "serve.url"),
        ("intake.keepDays=0", "/intake/keepDays"),
        ("intake.token.existingSecret=", "/intake/token/existingSecret"),
        ("intake.results.endpoint=https://me:hunter2@collector", "intake.results.endpoint"),
        ("prices.models[0].name=m,prices.models[0].input=1", "/prices/models/0"),
        ("labelAttributes=team", "/labelAttributes"),
        ("serviceMonitor.enabled=true", "serviceMonitor.enabled needs the Prometheus Operator"),
        ("prometheusRule.enabled=true", "prometheusRule.enabled"),
    ],
)
def test_error_names_the_invalid_value_and_leaks_no_password(setting, named):
    with pytest.raises(CommandFailed) as failure:
        render_chart({}, f"--set={setting}")
    assert named in str(failure.value)
    assert "hunter2" not in str(failure.value)


def test_a_values_file_that_was_saved_on_windows_gives_the_same_objects(tmp_path):
    platform, saved = CHART / "values-platform.yaml", tmp_path / "values.yaml"
    saved.write_text(platform.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert render_chart({}, f"--values={saved}") == render_chart({}, f"--values={platform}")


def test_a_tag_of_digits_is_taken_from_the_command_line():
    deployment = filter_by_kind(render_chart({}, "--set=image.tag=20261201"), "Deployment")[0]
    assert "'image': 'cognition-protocols:20261201'" in str(deployment)
