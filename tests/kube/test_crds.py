"""The CRDs, as files and as the API server enforces them."""

from importlib.resources import files

import pytest

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.kube import crds
from cognition_protocols.kube.client import connect
from cognition_protocols.kube.kinds import PROTOCOLS, ResourceKind
from cognition_protocols.kube.permissions import RequiredPermission, check_permissions
from cognition_protocols.kube.shards import BUCKET_LABEL, build_shard_labels
from tests.support.command import ROOT
from tests.support.kube import ApiRequestError


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_crd_files_match_the_generated_ones(tmp_path):
    crds.write_crds(tmp_path)
    hint = "run: python -m cognition_protocols.kube.crds crds"
    assert read_files(ROOT / "crds") == read_files(tmp_path), hint
    assert read_files(files("cognition_protocols") / "crds") == read_files(tmp_path)


def iter_fields(schema):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield name, field
        yield from iter_fields(field)


@pytest.mark.parametrize("crd", crds.build_crds(), ids=lambda crd: crd["spec"]["names"]["kind"])
def test_every_field_is_explained_and_every_spec_field_is_in_the_manual(crd):
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert [name for name, field in iter_fields(schema) if not field.get("description")] == []
    manual = (ROOT / "docs/reference/data-model.md").read_text()
    assert [
        name for name, _ in iter_fields(schema["properties"]["spec"]) if f"`{name}`" not in manual
    ] == []


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"sessionId": None}, "spec.sessionId: Required value"),
        ({"sessionId": ""}, "at least 1 chars"),
        ({"sessionId": "x" * 513}, "spec.sessionId: Too long"),
        ({"sessionId": 7}, "must be of type string"),
        ({"judgePolicy": "Sometimes"}, 'supported values: "IfNeeded", "Always", "Never"'),
        ({"backoffLimit": -1}, "greater than or equal to 0"),
        ({"timeoutSeconds": 0}, "greater than or equal to 1"),
        ({"ttlSecondsAfterFinished": 2**40}, "less than or equal to"),
        ({"thresholds": [{"metric": "M"}]}, "a threshold needs min, max or both"),
        ({"thresholds": [{"metric": "M", "min": 2, "max": 1.5}]}, "min must not be greater"),
    ],
)
def test_an_invalid_analysis_is_refused(namespace, spec, message):
    with pytest.raises(ApiRequestError, match=message):
        namespace.create("s", **spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"steps": ["a", "b", "a"]}, "a step is repeated"),
        ({"steps": ["*.py"]}, "should match"),
        ({"steps": ["a"], "rubrics": [{"name": "Step1Tokens", "question": "?"}]}, "a step metric"),
    ],
)
def test_invalid_steps_are_refused(namespace, spec, message):
    body = {"apiVersion": PROTOCOLS.api_version, "kind": PROTOCOLS.name}
    body |= {"metadata": {"name": "steps"}, "spec": {"skillPrefixes": ["a-"], **spec}}
    with pytest.raises(ApiRequestError, match=message):
        namespace.request("POST", PROTOCOLS.build_path(None), body)


def test_a_new_analysis_is_pending_and_its_session_id_is_immutable(namespace):
    name = namespace.create("s")
    assert namespace.get(name)["status"]["phase"] == "Pending"
    with pytest.raises(ApiRequestError, match="sessionId cannot be changed"):
        namespace.edit(name, sessionId="other")


async def test_a_missing_crd_error_names_the_apply_command(cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    async with connect() as client:
        with pytest.raises(DependencyError, match="no Absent CRD; run: kubectl apply -f crds/"):
            await check_permissions(
                client, [RequiredPermission(ResourceKind("Absent", "absents"), "default", ["list"])]
            )


def test_a_bucket_is_the_first_byte_of_the_ids_sha256():
    assert build_shard_labels("abc") == {BUCKET_LABEL: str(0xBA)}
