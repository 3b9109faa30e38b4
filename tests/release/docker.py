"""The host's Docker daemon. Run as a script, this checks that Docker is usable."""

import secrets
import subprocess
import sys

import yaml

from cognition_protocols.sandbox.conda import conda_tools
from tests.support.chart import RELEASE, run_program
from tests.support.command import ROOT

REPOSITORY = f"localhost/{RELEASE}"


def get_kind_executable():
    return conda_tools("kubernetes-kind=0.31.0") / "kind"


class Docker:
    def __init__(self, directory):
        self.directory, self.kind = directory, get_kind_executable()
        self.kind_config = yaml.safe_load((ROOT / "manifests" / "kind.yaml").read_text())
        #: The password of the Neo4j and RabbitMQ containers.
        self.password = secrets.token_hex(16)

    def run(self, *command, input="", env=None):
        return run_program(*command, input=input, env=env)

    def forward_port(self, port):
        """Return the local port that leads to the published Docker port `port`."""
        return port

    def get_image_archive(self, source, tag):
        """Build the directory `source` as image `tag`, and return the path of its archive."""
        path, image = self.directory / f"{tag}.tar", f"{REPOSITORY}:{tag}"
        self.run("docker", "build", f"--tag={image}", source)
        self.run("docker", "save", f"--output={path}", image)
        return path


if __name__ == "__main__":
    try:
        info_command = ["docker", "info", "--format={{.CgroupVersion}}"]
        cgroup_version = subprocess.run(
            info_command, capture_output=True, check=True, timeout=60
        ).stdout
    except OSError, subprocess.SubprocessError:
        sys.exit(
            "make test-kind needs Docker, and `docker info` failed. "
            "Start Docker, or run `make test`, which needs none."
        )
    # Under cgroup v1, an OOM kill ends one process instead of the whole container.
    if cgroup_version.strip() == b"1":
        sys.exit("make test-kind needs cgroup v2, and this Docker has v1.")
