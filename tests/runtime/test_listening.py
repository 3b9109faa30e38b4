"""Listeners on loopback. `test_addresses.py` tests wildcard addresses in a network namespace."""

import errno
import socket

import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.runtime.http_server import open_listeners

V4 = (socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))
V6 = (socket.AF_INET6, socket.SOCK_STREAM, 0, "", ("::1", 0, 0, 0))


def get_bound_addresses(host):
    addresses = []
    for listener in open_listeners(host, 0, hint="change it"):
        with listener:
            addresses.append(listener.getsockname()[0])
    return sorted(addresses)


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_an_ipv6_address_with_or_without_brackets(host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no ::1")
    assert get_bound_addresses(host) == ["::1"]


def test_a_name_is_served_in_the_families_that_the_host_has(monkeypatch):
    create = socket.create_server

    def create_ipv4_server(address, family):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, "")
        return create(address)

    monkeypatch.setattr(socket, "create_server", create_ipv4_server)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [V6, V4, V4])
    assert get_bound_addresses("localhost") == ["127.0.0.1"]


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(InputError, match=rf"port {port} of 127.0.0.1 \(.* in use\); change it"):
            open_listeners("127.0.0.1", port, hint="change it")
