"""Builds the image and runs pods from it, with no daemon and no image registry."""

import os
import tomllib

from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.downloads import print_status
from cognition_protocols.sandbox.loopback import HOST
from tests.release.debian import build_debian_rootfs
from tests.release.docker import REPOSITORY
from tests.release.pods import Pods
from tests.support.chart import get_container, get_pod_spec, resolve_container_env, run_program

_DEBIAN_IMAGE, _DEBIAN_SUITE = "localhost/debian:test", "trixie"
# No release of Debian has each version of Python that is needed, so that comes from conda-forge.
_BASE_DOCKERFILE = f"""
FROM {_DEBIAN_IMAGE}
COPY . /usr/local
ENV PATH=/usr/local/bin:/usr/bin:/bin SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
"""
_SERVICE_ACCOUNT_PATH = "/var/run/secrets/kubernetes.io/serviceaccount"
# podman's default ulimits can exceed those of a container that podman itself runs in.
_ISOLATION_FLAGS = ("--pull=never", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024")


class Podman:
    """Runs podman with all of its storage under `directory`."""

    def __init__(self, directory):
        base = build_debian_rootfs(_DEBIAN_SUITE, "ca-certificates")
        tools = conda_tools("podman=5.8.2")
        self._directory = directory
        self._policy = f"--signature-policy={tools.parent}/etc/containers/policy.json"
        self.env = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        storage_flags = [f"--{name}={directory / name}" for name in ("root", "runroot", "tmpdir")]
        self.command = [tools / "podman", *storage_flags]
        self.command += ["--cgroup-manager=cgroupfs", "--events-backend=none"]
        self("import", self._policy, base, _DEBIAN_IMAGE)

    def __call__(self, *args, input=""):
        return run_program(*self.command, *args, input=input, env=self.env)

    def run(self, *args, input=""):
        flags = ("--rm", "--interactive", "--read-only", "--network=none", *_ISOLATION_FLAGS)
        return self("run", *flags, *args, input=input)

    def build(self, source, tag):
        """Build `source` as `tag`, offline, from wheels that pip downloads on the host."""
        image, wheels = f"{REPOSITORY}:{tag}", self._directory / "wheels"
        print_status(f"building {image}")
        project = tomllib.loads((source / "pyproject.toml").read_text("utf-8"))["project"]
        python_version = project["requires-python"].removeprefix(">=")
        python = conda_tools(f"python={python_version}", "pip") / "python"
        base_image = f"localhost/python:{python_version}"
        self(
            *("build", self._policy, "--network=none", *_ISOLATION_FLAGS),
            *("--file=-", f"--tag={base_image}", python.parents[1]),
            input=_BASE_DOCKERFILE,
        )
        run_program(
            *(python, "-m", "pip", "download", f"--constraint={source}/constraints.txt"),
            *(f"--dest={wheels}", "--only-binary=:all:", "hatchling", *project["dependencies"]),
        )
        settings = self._directory / "pip.conf"
        settings.write_text("[global]\nno-index = true\nfind-links = /wheels\n")
        self(
            *("build", self._policy, "--network=none", *_ISOLATION_FLAGS),
            *(f"--volume={wheels}:/wheels:ro", f"--volume={settings}:/etc/pip.conf:ro"),
            *(f"--build-arg=BASE_IMAGE={base_image}", f"--tag={image}", source),
        )
        return image

    def save(self, image, path):
        self("save", self._policy, f"--output={path}", image)

    def close(self):
        self("rm", "--all", "--force", "--time=0")
        self("rmi", "--all", "--force")


class Containers(Pods):
    """Pods as containers, with the chart's security context and service account credentials."""

    def __init__(self, podman, image, *args):
        super().__init__(*args)
        self._podman, self._image = podman, image

    def close(self):
        self._podman("rm", "--all", "--force", "--time=0")
        super().close()

    def _create_service(self, deployment):
        pod, container = get_pod_spec(deployment), get_container(deployment)
        variables = resolve_container_env(self._cluster, deployment)
        variables["KUBERNETES_SERVICE_HOST"] = HOST
        variables["KUBERNETES_SERVICE_PORT"] = str(self._cluster.port)
        mounts = self._write_volumes(deployment) | {
            _SERVICE_ACCOUNT_PATH: self._write_credentials(deployment)
        }
        program = [
            *(*self._podman.command, "run", "--rm", *_ISOLATION_FLAGS),
            # The servers listen on this machine's loopback, and so do the probes.
            "--network=host",
            *("--read-only", "--read-only-tmpfs=false", "--tmpfs=/tmp", "--passwd=false"),
            *("--cap-drop=all", "--security-opt=no-new-privileges"),
            "--user={runAsUser}:{runAsGroup}".format(**pod["securityContext"]),
            *(f"--env={name}" for name in variables),
            *(f"--volume={directory}:{path}:ro" for path, directory in mounts.items()),
            self._image,
        ]
        variables |= self._podman.env
        return self._create_process(container["args"], variables, program=program)

    def _write_credentials(self, deployment):
        account = get_pod_spec(deployment)["serviceAccountName"]
        directory = self._directory / account
        if not directory.exists():
            directory.mkdir()
            token = self._cluster.kubectl("create", "token", account, "-n", self._namespace)
            (directory / "token").write_text(token.strip())
            (directory / "namespace").write_text(self._namespace)
            (directory / "ca.crt").write_bytes(self._cluster.certificate.read_bytes())
        return directory
