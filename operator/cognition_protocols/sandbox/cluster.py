"""A Kubernetes API server with RBAC, and its etcd. There are no controllers, and no pod runs."""

import base64
import json
import secrets
import ssl
import subprocess
from pathlib import Path

lazy from cryptography.hazmat.primitives.asymmetric import rsa
lazy from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.loopback import HOST, find_free_port, is_http_ok
from cognition_protocols.sandbox.process import Process, get_inherited_environment
lazy from cognition_protocols.kube.crds import build_crds

_PACKAGE_SPECS = ("kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16")


class Cluster(Process):
    """A kube-apiserver process. Its ``etcd`` process is started and killed with it."""

    @staticmethod
    def download() -> Path:
        return conda_tools(*_PACKAGE_SPECS)

    def __init__(self, directory: Path, etcd_directory: Path | None = None) -> None:
        self.bin_directory = self.download()
        self.directory = directory = directory.absolute()
        self.port = find_free_port()
        self.url = f"https://{HOST}:{self.port}"
        self.token = secrets.token_hex(24)
        self.certificate = directory / "certs" / "apiserver.crt"
        self.kubeconfig = directory / "admin.kubeconfig"
        self.kubectl_cache = directory / "cache"
        self.env = {"KUBECONFIG": str(self.kubeconfig)}
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        (directory / "accounts.key").write_bytes(_generate_signing_key())
        etcd_port = find_free_port()
        self.etcd = _create_etcd_process(self.bin_directory, etcd_directory or directory, etcd_port)
        command: list[str | Path] = [
            self.bin_directory / "kube-apiserver",
            f"--etcd-servers=http://{HOST}:{etcd_port}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={self.port}",
            f"--cert-dir={self.certificate.parent}",
            f"--token-auth-file={directory / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={directory / 'accounts.key'}",
            f"--service-account-signing-key-file={directory / 'accounts.key'}",
            f"--service-account-issuer={self.url}",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--endpoint-reconciler-type=none",
            "--shutdown-watch-termination-grace-period=1s",
        ]
        super().__init__(
            "kube-apiserver", command, directory / "apiserver.log", is_ready=self._is_serving
        )

    def launch(self) -> None:
        self.etcd.start()
        super().launch()

    def wait_until_ready(self, timeout: float | None = None) -> None:
        super().wait_until_ready(timeout)
        if not self.kubeconfig.exists():
            self._write_kubeconfig(self.kubeconfig, self.token, "default")

    def kill(self) -> None:
        super().kill()
        self.etcd.kill()

    def kubectl(self, *args: str | Path, input: str | None = None) -> str:
        """Run kubectl as the admin and return stdout. Raise DependencyError on a non-zero exit."""
        completed = subprocess.run(
            [self.bin_directory / "kubectl", *args],
            input=input or "",
            env=get_inherited_environment() | self.env | {"KUBECACHEDIR": str(self.kubectl_cache)},
            capture_output=True,
            encoding="utf-8",
        )
        if completed.returncode:
            raise DependencyError(
                f"kubectl failed: {(completed.stderr or completed.stdout).strip()}"
            )
        return completed.stdout

    def install_crds(self) -> None:
        crds = json.dumps({"apiVersion": "v1", "kind": "List", "items": build_crds()})
        self.kubectl("apply", "--server-side", "--validate=false", "-f", "-", input=crds)
        self.kubectl("wait", "--for=condition=Established", "--timeout=120s", "-f", "-", input=crds)

    def kubeconfig_for(self, account: str, namespace: str = "default") -> Path:
        """Write a kubeconfig for the existing ServiceAccount ``account``, and return its path."""
        token = self.kubectl("create", "token", account, "-n", namespace, "--duration=24h")
        path = self.directory / f"{namespace}.{account}.kubeconfig"
        self._write_kubeconfig(path, token.strip(), namespace)
        return path

    def _is_serving(self) -> bool:
        try:
            tls = ssl.create_default_context(cafile=self.certificate)
        except OSError:  # The server has yet to write its certificate.
            return False
        return is_http_ok(self.port, "/readyz", tls=tls)

    def _write_kubeconfig(self, path: Path, token: str, namespace: str) -> None:
        authority = base64.b64encode(self.certificate.read_bytes()).decode()
        cluster = {"server": self.url, "certificate-authority-data": authority}
        context = {"cluster": "sandbox", "user": "sandbox", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": context}],
            "current-context": "sandbox",
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(config, indent=2))


def _create_etcd_process(tools: Path, directory: Path, port: int) -> Process:
    client_url, peer_url = f"http://{HOST}:{port}", f"http://{HOST}:{find_free_port()}"
    command: list[str | Path] = [
        tools / "etcd",
        f"--data-dir={directory / 'etcd'}",
        f"--listen-client-urls={client_url}",
        f"--advertise-client-urls={client_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
        # Even a single-member cluster waits for the election timeout before it serves.
        "--heartbeat-interval=50",
        "--election-timeout=250",
        "--unsafe-no-fsync",
    ]
    return Process(
        "etcd",
        command,
        directory / "etcd.log",
        # This etcd release refuses to start on arm64 without this variable.
        variables={"ETCD_UNSUPPORTED_ARCH": "arm64"},
        is_ready=lambda: is_http_ok(port, "/health"),
    )


def _generate_signing_key() -> bytes:
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    return key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
