"""Renders the Helm chart, and reads what its Deployments need to run as local processes."""

import base64
import json
import subprocess
from functools import cache
from pathlib import Path

import yaml

from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.process import get_inherited_environment
from tests.support.command import ROOT

CHART = ROOT / "manifests" / "chart"
RELEASE = "cognition-protocols"
_RBAC_KINDS = ("ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding")


class CommandFailed(Exception):
    pass


def run_program(*command, input="", env=None, cwd=ROOT):
    """Run `command` and return stdout, or raise CommandFailed. Only `env` can set a kubeconfig."""
    process = subprocess.run(
        command,
        input=input,
        env=get_inherited_environment() | (env or {}),
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
    )
    if process.returncode:
        raise CommandFailed(f"{Path(command[0]).name} failed: {process.stderr}{process.stdout}")
    return process.stdout


@cache
def get_helm_path():
    return conda_tools("kubernetes-helm=4.2.0") / "helm"


def render_chart(values=None, *flags, namespace=RELEASE, release=RELEASE):
    """Render the chart with `values`, and return the Kubernetes objects."""
    text = _run_helm_template(json.dumps(values or {}), release, f"--namespace={namespace}", *flags)
    return [manifest for manifest in yaml.load_all(text, yaml.CSafeLoader) if manifest]


@cache
def _run_helm_template(values, release, *flags):
    return run_program(
        get_helm_path(), "template", release, CHART, *flags, "--values=-", input=values
    )


def filter_by_kind(objects, *kinds, component=None):
    return [
        manifest
        for manifest in objects
        if manifest["kind"] in kinds
        and (not component or f"-{component}" in manifest["metadata"]["name"].removeprefix(RELEASE))
    ]


def get_pod_spec(deployment):
    return deployment["spec"]["template"]["spec"]


def get_container(deployment):
    (container,) = get_pod_spec(deployment)["containers"]
    return container


def apply_objects(cluster, objects, *flags):
    manifest_list = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    flags = ("--server-side", "--force-conflicts", *flags)
    return cluster.kubectl("apply", *flags, "-f", "-", input=manifest_list)


def apply_rbac(cluster, objects):
    """Apply the chart's ServiceAccounts, roles and bindings."""
    # Validation makes kubectl fetch the OpenAPI documents. tests/release/test_chart.py validates.
    apply_objects(cluster, filter_by_kind(objects, *_RBAC_KINDS), "--validate=false")


def prepare_component(cluster, component, *namespaces):
    """Apply the RBAC of `component`, released in `namespaces[0]`. Return args and a kubeconfig."""
    values = {"crds": {"install": False}, "watch": {"namespaces": namespaces}}
    manifests = filter_by_kind(
        render_chart(values, namespace=namespaces[0]),
        *_RBAC_KINDS,
        "Deployment",
        component=component,
    )
    apply_rbac(cluster, manifests)
    (deployment,) = filter_by_kind(manifests, "Deployment")
    return get_container(deployment)["args"], create_kubeconfig(cluster, deployment)


def create_kubeconfig(cluster, deployment):
    """Create a kubeconfig with the token of the ServiceAccount of `deployment`."""
    account = get_pod_spec(deployment)["serviceAccountName"]
    return cluster.kubeconfig_for(account, deployment["metadata"]["namespace"])


def resolve_container_env(cluster, deployment):
    """Return the container's environment, with Secret references resolved."""
    variables = {}
    for variable in get_container(deployment)["env"]:
        if "valueFrom" in variable:
            source = variable["valueFrom"]["secretKeyRef"]
            data = read_object_data(cluster, "secret", source["name"], deployment)
            variables[variable["name"]] = base64.b64decode(data[source["key"]]).decode()
        else:
            variables[variable["name"]] = variable["value"]
    return variables


def read_object_data(cluster, kind, name, deployment):
    namespace = deployment["metadata"]["namespace"]
    return json.loads(cluster.kubectl("get", kind, name, "-n", namespace, "-o", "json"))["data"]
