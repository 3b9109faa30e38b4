"""Authentication and authorization. tests/messaging/test_chaos.py tests recovery from a kill."""

import neo4j
import pytest

from cognition_protocols.base.errors import DependencyError
from tests.support.kube import create_namespace


def test_neo4j_refuses_a_wrong_password(neo4j_server):
    with (
        neo4j.GraphDatabase.driver(neo4j_server.uri, auth=("neo4j", "neo4j")) as driver,
        pytest.raises(neo4j.exceptions.AuthError),
    ):
        driver.verify_connectivity()


def test_a_service_account_has_no_permissions_by_default(cluster):
    namespace = create_namespace(cluster)
    cluster.kubectl("create", "serviceaccount", "nobody", "-n", namespace)
    login = f"--kubeconfig={cluster.kubeconfig_for('nobody', namespace)}"
    with pytest.raises(DependencyError, match=f"Forbidden.*serviceaccount:{namespace}:nobody"):
        cluster.kubectl(login, "get", "secrets")
