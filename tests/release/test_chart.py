"""The chart's objects, on a real API server."""

import json
import tomllib
from pathlib import PurePosixPath

import pytest
import yaml

from cognition_protocols.detection.harness_files import load_declarations
from cognition_protocols.kube.managed.resources import RERUN_VERBS, VERBS
from cognition_protocols.kube.monitors import list_monitor_permissions
from cognition_protocols.kube.operator import list_required_permissions
from cognition_protocols.prices import PriceList
from cognition_protocols.session import DeclaredTool, Usage
from tests.support.chart import (
    CHART,
    RELEASE,
    apply_objects,
    apply_rbac,
    filter_by_kind,
    get_container,
    get_helm_path,
    get_pod_spec,
    render_chart,
    run_program,
)
from tests.support.kube import create_namespace
from tests.support.waiting import wait_until
from tools import generate_manifests

pytestmark = pytest.mark.slow

ALL_VALUES = {
    "image": {"repository": "registry.example.com:5000/team/cp", "digest": "sha256:" + "0" * 64},
    "imagePullSecrets": [{"name": "pull"}],
    "shards": 2,
    "judge": {"existingSecret": "judge", "model": "3.5"},
    "rabbitmq": {"urlKey": "url"},
    "metricConfigs": {"concord": ["ConcordRounds"]},
    "harness": {"skillTools": [{"name": "no", "argument": "1", "refusals": ['é: "{{ x }}" # \\']}]},
    "labelAttributes": ["k8s.namespace.name", "team"],
    "prices": {
        "models": [
            {"name": "no*", "input": 0.002, "output": "1.5"},
            {"name": "no*", "tier": "flex", "input": 0.001, "output": 1},
        ]
    },
    "grafanaDashboard": {"enabled": True},
    "operator": {
        "replicas": 2,
        "extraEnv": [{"name": "NEO4J_DATABASE", "value": "other"}],
        "extraVolumes": [{"name": "ca", "secret": {"secretName": "ca"}}],
        "extraVolumeMounts": [{"name": "ca", "mountPath": "/ca"}],
        "serviceAccountAnnotations": {"example.com/role": "judge"},
        "podAnnotations": {"note": "é: {{ x }} # ノート"},
        "podLabels": {"team": "123", "app.kubernetes.io/component": "not ours"},
        "nodeSelector": {"pool": "true"},
        "tolerations": [{"operator": "Exists"}],
    },
    "intake": {
        "replicas": 3,
        "keepDays": 0.5,
        "quietSeconds": 0,
        "tls": {"existingSecret": "certificate"},
        "results": {"endpoint": "https://collector:4318", "existingSecret": "results"},
    },
    "serve": {"url": "https://example.com/protocols", "content": False},
    "podSecurityContext": {"runAsUser": None, "runAsGroup": None},
    "rbac": {"aggregate": True},
    "networkPolicy": {
        "enabled": True,
        "metricsFrom": [{"namespaceSelector": {}}],
        "extraEgress": [{"ports": [{"port": 8000}]}],
        "intakeFrom": [{"podSelector": {}}],
        "serveFrom": [{"podSelector": {}}],
        "intakeEgress": [{"ports": [{"port": 4318}]}],
    },
}
PLATFORM = f"--values={CHART / 'values-platform.yaml'}"


def get_env_variables(deployment):
    return {item.pop("name"): item for item in get_container(deployment)["env"]}


def test_generated_files_are_current():
    committed_files = {path.name: path.read_text("utf-8") for path in (CHART / "files").iterdir()}
    del committed_files["dashboard.json"]  # This file is not generated.
    assert committed_files == generate_manifests.build_chart_files(), "run make generate"
    assert (
        generate_manifests.INSTALL.read_text("utf-8") == generate_manifests.render_install_yaml()
    ), "run make generate"


def test_the_chart_passes_lint_and_has_the_version_of_the_package():
    run_program(get_helm_path(), "lint", "--strict", CHART)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    project = tomllib.loads((CHART.parents[1] / "pyproject.toml").read_text())["project"]
    assert chart["version"] == chart["appVersion"] == project["version"]


@pytest.mark.parametrize(
    ("release", "values", "flags"),
    [(RELEASE, {}, []), ("123", ALL_VALUES, []), ("a.b" + "c" * 50, {"shards": 11}, [PLATFORM])],
    ids=["defaults", "everything", "platform"],
)
def test_objects_are_valid_and_pods_meet_the_restricted_level(cluster, release, values, flags):
    namespace = create_namespace(cluster)
    cluster.kubectl("label", "ns", namespace, "pod-security.kubernetes.io/enforce=restricted")
    values = values | {"crds": {"install": False}}
    objects = render_chart(values, *flags, namespace=namespace, release=release)
    apply_objects(cluster, objects, "--validate=strict")

    pods = [
        item["spec"]["template"] | {"apiVersion": "v1", "kind": "Pod"}
        for item in filter_by_kind(objects, "Deployment")
    ]
    for index, pod in enumerate(pods):
        pod["metadata"] |= {"name": f"pod-{index}", "namespace": namespace}
    admitted = apply_objects(cluster, pods, "--dry-run=server")
    assert len(admitted.splitlines()) == values.get("shards", 1) + 3


@pytest.mark.parametrize("watch", [{}, {"namespaces": ["b", "a"]}, {"allNamespaces": True}])
def test_service_accounts_have_exactly_the_required_permissions(watch):
    objects = render_chart({"watch": watch})
    roles = {
        (item["metadata"].get("namespace"), item["metadata"]["name"]): item["rules"]
        for item in filter_by_kind(objects, "Role", "ClusterRole")
    }

    def get_permissions(component):
        (deployment,) = filter_by_kind(objects, "Deployment", component=component)
        return {
            (namespace, *rule["apiGroups"], *rule["resources"], verb)
            for binding in filter_by_kind(objects, "RoleBinding", "ClusterRoleBinding")
            if binding["subjects"][0]["name"] == get_pod_spec(deployment)["serviceAccountName"]
            for namespace in [binding["metadata"].get("namespace")]
            for rule in roles[namespace, binding["roleRef"]["name"]]
            for verb in rule["verbs"]
        }

    namespaces = watch.get("namespaces", [RELEASE])
    scope = [None] if watch.get("allNamespaces") else namespaces
    required = list_required_permissions(scope, RELEASE)
    required += [need for namespace in scope for need in list_monitor_permissions(namespace)]
    assert get_permissions("operator") == {
        (need.namespace, need.kind.group, f"{need.kind.plural}/{need.subresource}".strip("/"), verb)
        for need in required
        for verb in need.verbs
    }
    assert get_permissions("bridge") == {
        (namespaces[0], "protocols.cognition.io", "protocolanalyses", verb) for verb in VERBS
    }
    assert get_permissions("serve") == get_permissions("bridge")
    others = [None] if watch.get("allNamespaces") else namespaces[1:]
    assert get_permissions("intake") == get_permissions("bridge") | {
        (namespace, "protocols.cognition.io", "protocolanalyses", verb)
        for namespace in others
        for verb in RERUN_VERBS
    }


def test_viewers_read_and_editors_write_but_neither_writes_a_status(cluster):
    namespace = create_namespace(cluster)
    apply_rbac(cluster, render_chart(namespace=namespace))

    def is_allowed(user, verb, subresource=""):
        attributes = {"group": "protocols.cognition.io", "resource": "protocolanalyses"}
        attributes |= {"namespace": namespace, "verb": verb, "subresource": subresource}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
        review["spec"] = {"user": user, "resourceAttributes": attributes}
        response = cluster.kubectl("create", "-f", "-", "-o", "json", input=json.dumps(review))
        return json.loads(response)["status"]["allowed"]

    for user in ("viewer", "editor"):
        role = f"--clusterrole={RELEASE}-{namespace}-{user}"
        cluster.kubectl("create", "rolebinding", user, role, f"--user={user}", "-n", namespace)
    wait_until(lambda: is_allowed("viewer", "list") and is_allowed("editor", "create"))
    assert not is_allowed("viewer", "create")
    assert not is_allowed("editor", "patch", "status")


@pytest.mark.parametrize(("version", "known"), [("1.29.4", False), ("1.30.0-eks.1", True)])
def test_selectable_fields_depend_on_the_kubernetes_version(version, known):
    assert ("selectableFields" in str(render_chart({}, f"--kube-version={version}"))) == known


def test_releases_of_one_name_in_two_namespaces_share_no_object():
    def get_object_keys(namespace):
        values = {"crds": {"install": False}, "watch": {"namespaces": ["shared"]}}
        return {
            (item["kind"], item["metadata"].get("namespace"), item["metadata"]["name"])
            for item in render_chart(values, namespace=namespace)
        }

    assert not get_object_keys("one") & get_object_keys("two")


def test_each_process_gets_only_its_own_secrets_of_the_platform():
    def get_secret_references(component):
        (deployment,) = filter_by_kind(
            render_chart({}, PLATFORM), "Deployment", component=component
        )
        return {
            name: "{name}/{key}".format(**source["valueFrom"]["secretKeyRef"])
            for name, source in get_env_variables(deployment).items()
            if "valueFrom" in source
        }

    assert get_secret_references("operator") == {
        "NEO4J_AUTH": "scope-neo4j-auth/NEO4J_AUTH",
        "LLM_API_KEY": "scope-llm-secret/llmGatewayApiKey",
        "LLM_MODEL_NAME": "scope-llm-secret/llmModelName",
        "LLM_BASE_MODEL_URL": "scope-llm-secret/llmGatewayBaseUrl",
    }
    assert get_secret_references("bridge") == {
        "RABBITMQ_USER": "scope-rabbitmq-secret/username",
        "RABBITMQ_PASSWORD": "scope-rabbitmq-secret/password",
    }


def test_user_values_reach_the_pod_unchanged():
    deployment = filter_by_kind(render_chart(ALL_VALUES), "Deployment", component="operator")[1]
    assert get_container(deployment)["args"][-2:] == ["--shards=2", "--shard=1"]
    assert (
        deployment["spec"]["template"]["metadata"]["annotations"]["note"] == "é: {{ x }} # ノート"
    )
    assert "runAsUser" not in get_pod_spec(deployment)["securityContext"]
    variables = get_env_variables(deployment)
    assert variables["NEO4J_DATABASE"] == {"value": "other"}
    assert variables["LLM_MODEL_NAME"] == {"value": "3.5"}


def copy_mounted_file(objects, deployment, name, tmp_path):
    """Copy the ConfigMap file that is mounted at `name` to `tmp_path`, and return its path."""
    path = PurePosixPath(name)
    mounts = {m["mountPath"]: m["name"] for m in get_container(deployment)["volumeMounts"]}
    volumes = {item["name"]: item for item in get_pod_spec(deployment)["volumes"]}
    maps = {item["metadata"]["name"]: item["data"] for item in filter_by_kind(objects, "ConfigMap")}
    text = maps[volumes[mounts[str(path.parent)]]["configMap"]["name"]][path.name]
    (tmp_path / path.name).write_text(text, encoding="utf-8")
    return tmp_path / path.name


def test_the_operator_reads_the_harness_that_the_values_declare(tmp_path):
    objects = render_chart(ALL_VALUES)
    deployment = filter_by_kind(objects, "Deployment", component="operator")[0]
    path = get_env_variables(deployment)["COGNITION_PROTOCOLS_HARNESS_FILE"]["value"]
    assert load_declarations([copy_mounted_file(objects, deployment, path, tmp_path)]) == (
        DeclaredTool("no", "load", "1", ('é: "{{ x }}" # \\',)),
    )
    assert "harness" not in json.dumps(filter_by_kind(render_chart({}), "Deployment"))


def test_the_operator_reads_the_rates_and_label_attributes_of_the_values(tmp_path):
    objects = render_chart(ALL_VALUES)
    deployment = filter_by_kind(objects, "Deployment", component="operator")[0]
    variables = {name: item.get("value") for name, item in get_env_variables(deployment).items()}
    assert variables["COGNITION_PROTOCOLS_LABEL_ATTRIBUTES"] == "k8s.namespace.name,team"
    path = copy_mounted_file(
        objects, deployment, variables["COGNITION_PROTOCOLS_PRICES_FILE"], tmp_path
    )
    assert PriceList.load(path).compute_cost("", "none", Usage(10**6, 10**6)) == 1.502
    assert PriceList.load(path).find_schedule("", "none", "flex").output == 1


def test_disabled_bridge_renders_no_bridge_or_rabbitmq_settings():
    values = {"bridge": {"enabled": False}, "networkPolicy": {"enabled": True}}
    text = json.dumps(render_chart(values | {"crds": {"install": False}})).lower()
    assert "operator" in text
    assert "bridge" not in text
    assert "rabbitmq" not in text


@pytest.mark.parametrize(
    ("uri", "port"), [("neo4j+s://graph", 7687), ("bolt://[fd00::1]:7000", 7000)]
)
def test_network_policies_restrict_egress_by_component(uri, port):
    objects = render_chart({"networkPolicy": {"enabled": True}, "neo4j": {"uri": uri}})
    for component, server in {
        "operator": port,
        "intake": port,
        "serve": port,
        "bridge": 5672,
    }.items():
        (policy,) = filter_by_kind(objects, "NetworkPolicy", component=component)
        (rule,) = policy["spec"]["egress"]
        assert {item["port"] for item in rule["ports"]} == {53, 443, 6443, server}
        assert "ingress" not in policy["spec"]


def test_only_intake_and_serve_allow_client_ingress():
    def get_ingress_ports(component):
        (policy,) = filter_by_kind(render_chart(ALL_VALUES), "NetworkPolicy", component=component)
        return [item["port"] for rule in policy["spec"]["ingress"] for item in rule["ports"]]

    assert get_ingress_ports("intake") == ["metrics", "otlp-http", "otlp-grpc"]
    assert get_ingress_ports("serve") == ["metrics", "http"]
    assert get_ingress_ports("operator") == ["metrics"]


def test_intake_file_settings_point_to_mounted_secrets():
    (deployment,) = filter_by_kind(render_chart(ALL_VALUES), "Deployment", component="intake")
    volumes = {item["name"]: item for item in get_pod_spec(deployment)["volumes"]}
    mounts = {item["mountPath"]: item["name"] for item in get_container(deployment)["volumeMounts"]}
    variables = {name: item.get("value") for name, item in get_env_variables(deployment).items()}

    def get_secret_source(variable):
        directory, _, key = variables[f"COGNITION_PROTOCOLS_INTAKE_{variable}_FILE"].rpartition("/")
        return volumes[mounts[directory]]["secret"]["secretName"], key

    assert get_secret_source("TOKEN") == ("cognition-protocols-intake", "token")
    assert get_secret_source("TLS_CERT") == ("certificate", "tls.crt")
    assert get_secret_source("TLS_KEY") == ("certificate", "tls.key")
    assert variables["COGNITION_PROTOCOLS_QUIET_SECONDS"] == "0"


@pytest.mark.parametrize("intake", [{"enabled": False}, None], ids=["disabled", "reused values"])
def test_disabled_intake_renders_nothing(intake):
    values = {"intake": intake, "networkPolicy": {"enabled": True}, "crds": {"install": False}}
    assert "intake" not in json.dumps(render_chart(values))


@pytest.mark.parametrize("serve", [{"enabled": False}, None], ids=["disabled", "reused values"])
def test_disabled_serve_renders_nothing(serve):
    values = {"serve": serve, "networkPolicy": {"enabled": True}, "crds": {"install": False}}
    assert "serve" not in json.dumps(render_chart(values))


def test_serve_token_and_role_depend_on_the_values():
    def render_serve(**serve):
        objects = render_chart({"serve": serve})
        (deployment,) = filter_by_kind(objects, "Deployment", component="serve")
        token = get_env_variables(deployment).get("COGNITION_PROTOCOLS_SERVE_TOKEN_FILE")
        roles = filter_by_kind(objects, "Role", "ClusterRole", component="serve")
        return get_container(deployment)["args"][2:], bool(token), len(roles)

    assert render_serve() == ([f"--namespace={RELEASE}"], True, 1)
    others = render_serve(behindProxy=True, content=False, createAnalyses=False)
    assert others == (["--behind-proxy", "--no-content"], False, 0)
