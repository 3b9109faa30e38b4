"""The package, installed outside the checkout. Only its dependencies come from our environment.

`make test-install` runs the tests that are marked `extended`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from cognition_protocols.sandbox.loopback import is_listening
from tests.support.chart import run_program
from tests.support.command import ROOT
from tests.support.exported_page import expand_exported_page

pytestmark = pytest.mark.slow

PIP = (sys.executable, "-m", "pip")


def install_package(source, directory):
    """Install `source` in a new virtual environment, and return the path of the CLI."""
    run_program(
        *PIP, "wheel", "--no-deps", "--no-build-isolation", "--no-index", source, cwd=directory
    )
    venv.create(directory / "venv", symlinks=True)
    python = directory / "venv" / "bin" / "python"
    run_program(
        *PIP, "--python", python, "install", "--no-deps", "--no-index", *directory.glob("*.whl")
    )
    # Python skips the .pth files of a directory added this way, and so the editable checkout.
    (site,) = directory.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    module_path = run_program(
        python, "-c", "import cognition_protocols_worker as w; print(w.__file__)", cwd=directory
    )
    assert Path(module_path).is_relative_to(site)
    return python.with_name("cognition-protocols")


def assert_analyses(command, directory):
    session = shutil.copy(ROOT / "examples" / "sessions" / "both-protocols.json", directory)
    (result,) = json.loads(
        run_program(command, "analyze", "--format=json", session, cwd=directory)
    )["sessions"]
    scored = {metric["name"] for protocol in result["protocols"] for metric in protocol["metrics"]}
    assert scored >= {"AccordConverged", "ConcordRounds"}
    assert "</html>" in run_program(command, "analyze", "--format=html", session, cwd=directory)
    packaged = command.parents[1].glob("lib/*/site-packages/cognition_protocols/crds/*.yaml")
    assert sum("kind: CustomResourceDefinition" in path.read_text() for path in packaged) == 3


@pytest.fixture(scope="module")
def wheel_cli(tmp_path_factory):
    return install_package(ROOT, tmp_path_factory.mktemp("wheel"))


def test_the_wheel_analyses(wheel_cli, tmp_path):
    assert_analyses(wheel_cli, tmp_path)


@pytest.fixture(scope="module")
def sandbox_run(wheel_cli, tmp_path_factory):
    """The demo and a probing script in one sandbox, whose start costs a minute of CPU."""
    temporary_directory, output_directory = map(tmp_path_factory.mktemp, ("sandbox", "demo"))
    script = """
        set -e
        kubectl get protocolanalyses,cognitionprotocols
        (cd "$1" && sh examples/demo.sh "$2/report.html" > "$2/demo.txt")
        echo '{"session_id": "s1"}' | cognition-protocols load -
        echo "$MINE ${NEO4J_PASSWORD-unset} ${KUBERNETES_SERVICE_HOST-unset}"
        echo "$NEO4J_URI $RABBITMQ_URL $OTEL_EXPORTER_OTLP_ENDPOINT $OTLP_GRPC_ENDPOINT"
        ps -A -o ppid=,pid= | awk -v parent=$PPID '$1 == parent { printf "%s ", $2 }'
        exit 42
    """
    user_variables = {
        "TMPDIR": str(temporary_directory),
        "COGNITION_PROTOCOLS_QUIET_SECONDS": "2",
        "MINE": "kept",
        "NEO4J_URI": "another",
        "NEO4J_PASSWORD": "another",
        "RABBITMQ_URL": "another",
        "KUBERNETES_SERVICE_HOST": "another",
    }
    result = subprocess.run(
        [wheel_cli, "sandbox", "run", "--", "sh", "-c", script, "sh", ROOT, output_directory],
        env=os.environ | user_variables,
        cwd=temporary_directory,
        capture_output=True,
        text=True,
        start_new_session=True,
    )

    assert result.returncode == 42, result.stderr
    return SimpleNamespace(
        stdout=result.stdout,
        temporary_directory=temporary_directory,
        demo_stdout=(output_directory / "demo.txt").read_text(),
        demo_page=(output_directory / "report.html").read_text(),
    )


def normalize_output(text):
    """Remove the ages of resources, and the spaces that depend on them."""
    return " ".join(re.sub(r"\b\d+(m\d*)?s\b|\b\d+m\b", "", text).split())


@pytest.mark.server
@pytest.mark.extended
def test_the_demo_prints_what_the_readme_shows(sandbox_run):
    expected = re.search(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    for part in expected.split("...\n"):
        assert normalize_output(part) in normalize_output(sandbox_run.demo_stdout)
    assert re.search(r"agreements +False +ObjectiveNotMet", sandbox_run.demo_stdout)
    assert re.findall(r'"id": "([\w-]+)", "time"', expand_exported_page(sandbox_run.demo_page)) == [
        "both-protocols",
        "never-used",
        "no-agreement",
        "no-protocol",
        "sent-live",
    ]


@pytest.mark.server
@pytest.mark.extended
def test_sandbox_isolates_the_command_and_cleans_up(sandbox_run):
    loaded, variables, addresses, pids = map(str.split, sandbox_run.stdout.splitlines())
    assert (loaded, variables) == (["s1"], ["kept", "unset", "unset"])
    assert [is_listening(urlsplit(address).port) for address in addresses] == [False] * 4
    # Five server processes, the operator, the bridge, the intake, the reaper and the command.
    assert len(pids) == 10
    remaining_processes = subprocess.run(
        ["ps", "-o", "args=", "-p", ",".join(pids)], capture_output=True
    )
    assert remaining_processes.stdout == b""
    assert list(sandbox_run.temporary_directory.iterdir()) == []


@pytest.mark.extended
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this copy has no git history")
def test_the_last_commit_installs_from_a_git_url(tmp_path):
    assert_analyses(install_package(f"git+{ROOT.as_uri()}", tmp_path), tmp_path)
