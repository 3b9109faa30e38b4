"""Logging in as a pod does, from the files and variables that the kubelet provides."""

import datetime
import shutil
from types import SimpleNamespace

import pytest
from kubernetes.aio.config import incluster_config

from cognition_protocols.base.errors import InputError
from cognition_protocols.kube import client as login
from cognition_protocols.kube.client import connect
from cognition_protocols.kube.kinds import ResourceKind
from cognition_protocols.sandbox.loopback import HOST

WHO_AM_I = ResourceKind("SelfSubjectReview", "selfsubjectreviews", "authentication.k8s.io", "v1")


@pytest.fixture
def credentials_directory(cluster, monkeypatch, tmp_path):
    """The directory of a pod's credentials, without a token."""
    shutil.copy(cluster.certificate, tmp_path / "ca.crt")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", HOST)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    for module in (incluster_config, login):
        monkeypatch.setattr(module, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    return tmp_path


async def test_a_pod_uses_its_namespace_and_each_new_token(
    credentials_directory, namespace, monkeypatch
):
    def issue_token(account):
        accounts = f"/api/v1/namespaces/{namespace.name}/serviceaccounts"
        namespace.request("POST", accounts, {"metadata": {"name": account}})
        issued = namespace.request("POST", f"{accounts}/{account}/token", {"spec": {}})
        (credentials_directory / "token").write_text(issued["status"]["token"])
        return f"system:serviceaccount:{namespace.name}:{account}"

    async def get_username(client):
        return (await client.create(WHO_AM_I, None, {}))["status"]["userInfo"]["username"]

    # The client rereads the token after a minute. This clock reduces that interval to zero.
    clock = SimpleNamespace(datetime=datetime.datetime, timedelta=lambda **_: datetime.timedelta())
    monkeypatch.setattr(incluster_config, "datetime", clock)
    (credentials_directory / "namespace").write_text(namespace.name)
    first = issue_token("first")
    async with connect() as client:
        assert (client.namespace, await get_username(client)) == (namespace.name, first)
        second = issue_token("second")
        assert await get_username(client) == second


async def test_a_missing_token_file_is_reported(credentials_directory):
    with pytest.raises(InputError, match=r"cannot log in to Kubernetes: .*token file"):
        await login.load_cluster_config()
