"""Allocate and probe ports on the loopback interface."""

import itertools
import random
import socket
import ssl
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from cognition_protocols.base.errors import DependencyError

HOST = "127.0.0.1"

# Below the kernel's ephemeral range: otherwise an outgoing connection could take a port while its
# server is starting or deliberately stopped.
_PORTS = range(10_000, 32_000)
_port_counter = itertools.count(random.SystemRandom().randrange(len(_PORTS)))


def find_free_port() -> int:
    """Return an unused port. Allocation is round-robin, so consecutive calls do not collide."""
    for index in itertools.islice(_port_counter, len(_PORTS)):
        if is_port_free(port := _PORTS[index % len(_PORTS)]):
            return port
    raise DependencyError(f"there is no free port on {HOST}")


def is_port_free(port: int) -> bool:
    with socket.socket() as probe:
        # Servers set SO_REUSEADDR too, so TIME_WAIT sockets of an earlier run do not block a port.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex((HOST, port)) == 0


def is_http_ok(port: int, path: str, *, tls: ssl.SSLContext | None = None) -> bool:
    """Return whether a GET of ``path`` returns 200. Proxy settings are ignored."""
    connection = (
        HTTPSConnection(HOST, port, timeout=5, context=tls)
        if tls
        else HTTPConnection(HOST, port, timeout=5)
    )
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except OSError, HTTPException:
        return False
    finally:
        connection.close()
