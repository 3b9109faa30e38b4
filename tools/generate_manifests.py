"""Writes what is derived from the CRDs, the metrics and the chart. `make generate` runs this."""

import json

import yaml

from cognition_protocols.protocols.builtin import METRIC_SETS
from tests.support.chart import CHART, RELEASE, render_chart
from tests.support.command import ROOT

INSTALL = ROOT / "manifests" / "install.yaml"


def build_chart_files():
    """Return the chart's generated files by name. They are copies: Helm warns about symlinks."""
    files = {path.name: path.read_text("utf-8") for path in (ROOT / "crds").glob("*.yaml")}
    metrics = {name: list(metric_set.definitions) for name, metric_set in METRIC_SETS.items()}
    return files | {"metrics.json": json.dumps(metrics, indent=2) + "\n"}


def render_install_yaml():
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": RELEASE, "labels": labels}
    objects = [{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}]
    objects += render_chart({"crds": {"keep": False}})
    lines = yaml.safe_dump_all(objects, sort_keys=False, width=100).splitlines(keepends=True)
    header = "# Rendered from the chart's default values by `make generate`. Do not edit.\n"
    return header + "".join(line for line in lines if "managed-by: Helm" not in line)


if __name__ == "__main__":
    for name, text in build_chart_files().items():
        (CHART / "files" / name).write_text(text, encoding="utf-8")
    INSTALL.write_text(render_install_yaml(), encoding="utf-8")
