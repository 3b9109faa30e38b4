import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from cognition_protocols.sandbox.stack import COMMAND
from tests.support.command import EXAMPLES, ROOT, run_cli_subprocess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended


@contextmanager
def run_sandbox(data):
    """Run `sandbox up`. Yield a function that runs a shell script with its exported variables."""
    env = os.environ | {"COGNITION_PROTOCOLS_QUIET_SECONDS": "0.2"}
    command = [*COMMAND, "sandbox", "up", "--data", data]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as sandbox:
        try:
            lines = [sandbox.stdout.readline()]
            while not lines[-1].startswith("export PATH"):
                assert lines[-1], "it ended early"
                lines.append(sandbox.stdout.readline())
            yield lambda script: subprocess.getoutput("".join(lines) + script)
            sandbox.send_signal(signal.SIGTERM)
            assert sandbox.wait(200) == 0
        finally:
            sandbox.kill()


def test_sessions_resources_and_endpoints_survive_a_restart(tmp_path):
    data = tmp_path / "my data"
    status_script = """
        echo $OTEL_EXPORTER_OTLP_ENDPOINT $OTLP_GRPC_ENDPOINT $SERVE_URL
        kubectl get pa -o name
        cognition-protocols report kept
    """
    with run_sandbox(data) as shell:
        shell(f"{sys.executable} {ROOT}/examples/send.py {EXAMPLES}/no-agreement.json kept")
        wait_until(lambda: "Succeeded" in shell("kubectl get pa"), 200)
        before = shell(status_script)
        url = f"{shell('echo $SERVE_URL')}/api/v1/sessions/kept"
        assert httpx.get(url, trust_env=False, timeout=120).status_code == 401
        headers = {"Authorization": shell("echo Bearer $COGNITION_PROTOCOLS_SERVE_TOKEN")}
        response = httpx.get(url, headers=headers, trust_env=False, timeout=120)
        assert response.json()["protocolsActivated"] == ["concord"]
        assert (
            "another sandbox is using" in run_cli_subprocess("sandbox", "up", "--data", data).stderr
        )
    assert "CONCORD" in before
    with run_sandbox(data) as shell:
        assert shell(status_script) == before


def test_a_directory_with_other_files_is_rejected(tmp_path):
    (tmp_path / "notes.txt").touch()
    process = run_cli_subprocess("sandbox", "up", "--data", tmp_path)
    assert (process.returncode, list(tmp_path.iterdir())) == (2, [tmp_path / "notes.txt"])
    assert "contains other files" in process.stderr
