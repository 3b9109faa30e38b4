"""A virtual machine with Docker, so that nothing privileged runs on the host.

The guest cannot open outbound connections, and is reachable only by ssh on a loopback port.
"""

import shlex
import shutil
import subprocess

import pytest

from cognition_protocols.sandbox.loopback import HOST, find_free_port
from cognition_protocols.sandbox.process import Process
from tests.release.debian import build_debian_rootfs
from tests.release.guest.node import SUITE
from tests.support.chart import run_program

#: The guest's address, at which its containers reach it.
ADDRESS = "10.0.2.15"
_PACKAGES = (
    *("linux-image-cloud-amd64", "initramfs-tools", "systemd-sysv", "openssh-server"),
    *("docker.io", "docker-cli", "docker-compose", "containerd", "runc", "iptables"),
)
_FILES = {
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
    "etc/resolv.conf": "nameserver 10.0.2.3\n",
    "etc/systemd/network/lan.network": (
        f"[Match]\nName=eth0\n[Network]\nAddress={ADDRESS}/24\nGateway=10.0.2.2\n"
    ),
    "etc/ssh/sshd_config.d/guest.conf": "GatewayPorts clientspecified\nUsePAM no\n",
    # Each context switch flushes the emulator's caches, so reduce their number.
    "etc/systemd/system.conf.d/guest.conf": "[Manager]\nTimerSlackNSec=4ms\n",
    "etc/tmpfiles.d/guest.conf": (
        "w /sys/kernel/debug/sched/features - - - - NO_WAKEUP_PREEMPTION\n"
        "w /sys/kernel/debug/sched/base_slice_ns - - - - 12000000\n"
    ),
}
_KERNEL_ARGUMENTS = (
    "root=/dev/vda rw console=ttyS0 net.ifnames=0 mitigations=off init_on_alloc=0 tsc=reliable "
    "systemd.wants=systemd-networkd.service systemd.default_timeout_start_sec=600"
)
_BOOT_TIMEOUT_SECONDS = 900


class Machine:
    """A QEMU guest. Put files under `rootfs` before `start`. Commands run in `/project`."""

    def __init__(self, directory):
        for program in ("qemu-system-x86_64", "ssh", "mke2fs"):
            if not shutil.which(program):
                pytest.exit(f"make test-guest needs {program}", 3)
        self._directory, self.rootfs, self._port = directory, directory / "tree", find_free_port()
        self._processes = []
        self.rootfs.mkdir()
        run_program("tar", "-C", self.rootfs, "-xf", build_debian_rootfs(SUITE, *_PACKAGES))
        run_program("ssh-keygen", "-t", "ed25519", "-N", "", "-f", directory / "key")
        key = {"root/.ssh/authorized_keys": (directory / "key.pub").read_text()}
        for name, text in (_FILES | key).items():
            (self.rootfs / name).parent.mkdir(parents=True, exist_ok=True)
            (self.rootfs / name).write_text(text)
        host_key = (self.rootfs / "etc/ssh/ssh_host_ed25519_key.pub").read_text()
        (directory / "known").write_text(f"[{HOST}]:{self._port} {host_key}")
        self._ssh = [
            *("ssh", "-F", "none", "-i", directory / "key", "-p", str(self._port), "-l", "root"),
            *(f"-oUserKnownHostsFile={directory / 'known'}", f"-oControlPath={directory / 'ssh'}"),
            *("-oBatchMode=yes", "-oIdentitiesOnly=yes", "-oConnectTimeout=20"),
        ]

    def start(self):
        disk = self._directory / "disk"
        run_program("mke2fs", "-t", "ext4", "-d", self.rootfs, disk, "20G")
        (kernel,), (initrd,) = self.rootfs.glob("boot/vmlinuz-*"), self.rootfs.glob("boot/initrd*")
        network = f"user,model=virtio,restrict=on,hostfwd=tcp:{HOST}:{self._port}-{ADDRESS}:22"
        command = [
            *("qemu-system-x86_64", "-accel", "tcg,tb-size=1024", "-cpu", "Westmere"),
            *("-smp", "2", "-m", "8G", "-nodefaults", "-display", "none", "-serial", "stdio"),
            *("-kernel", kernel, "-initrd", initrd, "-append", _KERNEL_ARGUMENTS, "-nic", network),
            *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe", "-device", "virtio-rng"),
        ]
        self._start_process(
            Process("the guest", command, self._directory / "log", is_ready=self._is_docker_ready)
        )
        connection = [*self._ssh, "-M", "-N", HOST]
        control = self._directory / "ssh"
        self._start_process(
            Process("ssh", connection, self._directory / "ssh.log", is_ready=control.exists)
        )

    def close(self):
        for process in reversed(self._processes):
            process.kill()

    def run(self, *command, input="", env=None):
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        line = shlex.join(map(str, ["env", "--chdir=/project", *variables, *command]))
        return run_program(*self._ssh, HOST, line, input=input)

    def forward_port(self, port):
        """Return a host port that is forwarded to `port` on the guest's loopback interface."""
        local_port = find_free_port()
        run_program(*self._ssh, "-O", "forward", "-L", f"{HOST}:{local_port}:{HOST}:{port}", HOST)
        return local_port

    def expose_host_port(self, port):
        """Make `port` of the host's loopback reachable from containers, at `ADDRESS`."""
        run_program(*self._ssh, "-O", "forward", "-R", f"{ADDRESS}:{port}:{HOST}:{port}", HOST)

    def _start_process(self, process):
        self._processes.append(process)
        process.launch()
        process.wait_until_ready(_BOOT_TIMEOUT_SECONDS)

    def _is_docker_ready(self):
        result = subprocess.run([*self._ssh, HOST, "docker info"], capture_output=True, input="")
        return result.returncode == 0
