"""`make test-addresses`: each listener on `::`, in a network namespace that has only loopback."""

import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from cognition_protocols.sandbox.process import Process
from cognition_protocols.sandbox.stack import COMMAND
from tests.support.command import EXAMPLES, ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

# As under a kernel that was booted with ipv6.disable=1.
NO_IPV6 = """
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
int socket(int family, int type, int protocol) {
  if (family == AF_INET6) { errno = EAFNOSUPPORT; return -1; }
  return syscall(SYS_socket, family, type, protocol);
}
"""
HOSTS = {
    "both": ("true", ["127.0.0.1", "::1"]),
    "IPv6 only": ("ip address del 127.0.0.1/8 dev lo", ["::1"]),
    "IPv6 sockets take no IPv4 by default": (
        "echo 1 > /proc/sys/net/ipv6/bindv6only",
        ["127.0.0.1", "::1"],
    ),
    "no IPv6 address": ("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6", ["127.0.0.1"]),
    "no IPv6 at all": (
        'cc -shared -fPIC -o "$1/no.so" "$1/no.c" && export LD_PRELOAD="$1/no.so"',
        ["127.0.0.1"],
    ),
}


@pytest.mark.parametrize("host", HOSTS)
def test_every_listener_responds_on_every_address(host, tmp_path):
    prepare, addresses = HOSTS[host]
    (tmp_path / "no.c").write_text(NO_IPV6)
    script = f'ip link set lo up && {prepare} && exec "$0" -m tests.runtime.test_addresses "$@"'
    inner_command = ["sh", "-c", script, sys.executable, tmp_path, *addresses]
    subprocess.run(["unshare", "--map-root-user", "--net", *inner_command], cwd=ROOT, check=True)


def get_status(address, port, path):
    try:
        with socket.create_connection((address, port), 60) as client:
            client.sendall(f"GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
            return int(client.makefile().readline().split()[1])
    except ConnectionRefusedError:
        return None


def main(directory, addresses):
    # Nothing listens at the Neo4j and RabbitMQ addresses, so the intake waits for them.
    variables = {
        "NEO4J_URI": "bolt://localhost:7687",
        "RABBITMQ_URL": "amqp://localhost:5672",
        "COGNITION_PROTOCOLS_MONITORING_ADDRESS": "[::]:8080",
    }
    intake = [*COMMAND, "intake", "--queue", "--host=::"]
    serve = [*COMMAND, "serve", EXAMPLES, "--host=::", "--port=8000"]
    token = {"COGNITION_PROTOCOLS_SERVE_TOKEN": "made-up-" * 4}
    with (
        Process("intake", intake, directory / "intake.log", variables=variables) as first,
        Process("serve", serve, directory / "serve.log", variables=token) as second,
    ):

        def has_started():
            assert first.running and second.running, first.log() + second.log()
            return all(get_status(addresses[0], port, "/healthz") for port in (8080, 8000))

        wait_until(has_started, 240)
        for address in addresses:
            assert get_status(address, 8080, "/healthz") == 200
            assert get_status(address, 8000, "/healthz") == 200
            assert get_status(address, 4318, "/v1/traces") == 405
            target = f"ipv6:[{address}]:4317" if ":" in address else f"ipv4:{address}:4317"
            with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
                grpc.channel_ready_future(channel).result(60)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
