"""The project's services, configured with the chart's arguments and ServiceAccount tokens."""

import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from cognition_protocols.sandbox.stack import IntakeProcess, Service
from tests.support.chart import prepare_component

WORKER = (Path(sys.executable).with_name("cognition-protocols-worker-cli"),)


def make_operator_service(cluster, directory, env, *namespaces, flags=()):
    """Create an operator for `namespaces`, not yet started. `env` holds the Neo4j settings.

    `flags` follow the chart's arguments, and so override them.
    """
    args, kubeconfig = prepare_component(cluster, "operator", *namespaces)
    return Service([*args, *flags], directory, env | {"KUBECONFIG": str(kubeconfig)})


def make_intake_service(cluster, directory, env, namespace, flags=()):
    """The intake with the chart's arguments and login, but on loopback. Not yet started."""
    args, kubeconfig = prepare_component(cluster, "intake", namespace)
    return IntakeProcess(directory, {"KUBECONFIG": str(kubeconfig)} | env, [*args, *flags])


def create_operator_kubeconfig(cluster, *namespaces):
    return prepare_component(cluster, "operator", *namespaces)[1]


def create_bridge_login(cluster, namespace):
    """Return the variables that authenticate as the bridge's ServiceAccount."""
    return {"KUBECONFIG": str(prepare_component(cluster, "bridge", namespace)[1])}


def make_bridge_service(directory, cluster, namespace, queues, env=None):
    """The bridge with the chart's arguments and login, not yet started."""
    args, kubeconfig = prepare_component(cluster, "bridge", namespace)
    return Service(args, directory, {"KUBECONFIG": str(kubeconfig)} | queues.env | (env or {}))


def make_worker_service(directory, neo4j, queues, *flags, env=None):
    """The direct worker, not yet started."""
    return Service(flags, directory, neo4j.env | queues.env | (env or {}), program=WORKER)


def scrape_metric(service, name, **labels):
    """Return the value of sample `name` with `labels` from the service's /metrics, or None."""
    with build_opener(ProxyHandler({})).open(f"{service.url}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    key = (f"cognition_protocols_{name}", labels)
    samples = (sample for family in families for sample in family.samples)
    return next((sample.value for sample in samples if (sample.name, sample.labels) == key), None)
