"""The examples of the install and operation guides, run in a reader's order."""

import os
import re
import subprocess

import pytest

from cognition_protocols.sandbox.process import get_inherited_environment
from tests.support.chart import filter_by_kind, get_helm_path, render_chart
from tests.support.command import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def read_code_blocks(page, language):
    text = (ROOT / "docs/guides" / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_commands_print_what_the_pages_show(empty_cluster):
    env = get_inherited_environment() | empty_cluster.env
    env["PATH"] = os.pathsep.join(
        [str(get_helm_path().parent), str(empty_cluster.bin_directory), env["PATH"]]
    )
    env |= {"NEO4J_AUTH": "neo4j/secret", "RABBITMQ_USER": "user", "RABBITMQ_PASSWORD": "secret"}
    env["KUBECACHEDIR"] = str(empty_cluster.kubectl_cache)

    def run_shell(command):
        result = subprocess.run(
            command, shell=True, env=env, cwd=ROOT, capture_output=True, text=True
        )
        return (result.stderr + result.stdout).strip()

    def run_examples(examples):
        for step in re.split(r"^\$ ", "".join(examples), flags=re.MULTILINE)[1:]:
            command, expected = re.split(r"(?<!\\)\n", step, maxsplit=1)
            if "can-i" in command:
                # The authorizer learns of a new binding a moment after it is stored.
                wait_until(lambda: run_shell(command) == expected.strip())  # noqa: B023
            else:
                assert run_shell(command) == expected.strip(), command

    *installing, uninstalling, without_helm = read_code_blocks("install.md", "console")
    _running_by_hand, sharding = read_code_blocks("operate.md", "console")
    run_examples([*installing, sharding])
    run_examples([uninstalling])
    assert run_shell("kubectl get deployments,roles -n cognition-protocols -o name") == ""
    assert "cognition-protocols" not in run_shell("kubectl get clusterroles,clusterrolebindings")
    run_examples([without_helm])


@pytest.mark.parametrize(
    ("page", "variable"), [("install.md", "SSL_CERT_FILE"), ("operate.md", "4Gi")]
)
def test_values_are_accepted_and_reach_the_operator(tmp_path, page, variable):
    (values,) = read_code_blocks(page, "yaml")
    (tmp_path / "values.yaml").write_text(values)
    objects = render_chart({}, f"--values={tmp_path / 'values.yaml'}")
    assert variable in str(filter_by_kind(objects, "Deployment", component="operator"))
