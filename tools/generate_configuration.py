"""Writes docs/reference/configuration.md from the settings classes, for `make generate`."""

from pkgutil import resolve_name

from tests.support.command import ROOT

PAGE = ROOT / "docs/reference/configuration.md"
SECTIONS = {
    "Neo4j": ["storage.neo4j.settings.GraphSettings"],
    "Queues": [
        "messaging.settings.BrokerSettings",
        "messaging.settings.QueueSettings",
        "messaging.settings.WorkerSettings",
    ],
    "Kubernetes": ["kube.settings.OperatorSettings", "kube.client.ClusterSettings"],
    "Created resources": ["kube.settings.ResourceSettings"],
    "Intake": ["intake.settings.IntakeSettings", "intake.settings.ResultSettings"],
    "Serving": ["serve.settings.ServeSettings"],
    "Analysis": [
        "protocols.builtin.ProtocolSettings",
        "detection.harness_files.HarnessSettings",
        "analysis.labels.LabelSettings",
        "prices.price_list.PriceSettings",
        "base.masking.MaskingSettings",
    ],
    "Judge": ["judge.settings.JudgeSettings"],
    "Limits": [
        "base.settings.Limits",
        "analysis.memory.MemorySettings",
        "queries.cache.CacheSettings",
    ],
    "Logs and probes": ["runtime.logs.LogSettings", "runtime.monitoring.MonitoringSettings"],
    "Sandbox": ["sandbox.settings.SandboxSettings"],
}
SECTION_INTRODUCTIONS = {
    "Created resources": "These apply separately to the bridge, the intake, `backfill` and A2A.",
}
INTRODUCTION = """\
# Configuration

<!-- `make generate` writes this page from the settings classes. -->

Settings are environment variables. `doctor` tests each configured connection:

```console
$ cognition-protocols doctor
protocols   ok       accord (21 metrics), concord (25 metrics)
neo4j       skipped  not configured; set NEO4J_URI and NEO4J_AUTH
rabbitmq    skipped  not configured; set RABBITMQ_URL
kubernetes  skipped  not configured; set KUBECONFIG
judge       skipped  not configured; set LLM_API_KEY to compute the judged metrics
```

An empty variable counts as unset. If a row has several names, the first one set wins. \
Kubernetes is found \
through `KUBECONFIG`, `~/.kube/config` or the pod's ServiceAccount, in that order. Each command's \
`--help` lists its flags, and [Install](../guides/install.md#values) has the chart's values.
"""


def list_settings_classes(title):
    return [resolve_name(f"cognition_protocols.{path}") for path in SECTIONS[title]]


def iter_settings_classes():
    for title in SECTIONS:
        yield from list_settings_classes(title)


def iter_rows(settings):
    for name, field in settings.model_fields.items():
        variables = ", ".join(f"`{variable}`" for variable in settings.list_variables(name))
        default = field.get_default(call_default_factory=True)
        default_text = str(default).lower() if isinstance(default, bool) else default
        cell = "" if default in (None, "") else f"`{default_text}`"
        yield f"| {variables} | {cell} | {field.description} |"


def render():
    lines = [INTRODUCTION]
    for title in SECTIONS:
        lines.append(f"## {title}\n")
        if title in SECTION_INTRODUCTIONS:
            lines.append(f"{SECTION_INTRODUCTIONS[title]}\n")
        lines += ["| Variable | Default | Meaning |", "|---|---|---|"]
        for settings in list_settings_classes(title):
            lines += iter_rows(settings)
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
