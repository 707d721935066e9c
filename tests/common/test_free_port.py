"""A port stays ours between choosing it and serving on it."""

import errno
import socket

import pytest

from glue_ray_magics.common.free_port import free_port

pytestmark = pytest.mark.no_ray


def test_the_system_counts_the_port_as_taken():
    with socket.socket() as other, pytest.raises(OSError, match="in use") as refusal:
        other.bind(("127.0.0.1", free_port()))
    assert refusal.value.errno == errno.EADDRINUSE


def test_nothing_listens_on_it_until_a_server_does():
    address = ("127.0.0.1", free_port())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    with socket.create_server(address), socket.create_connection(address) as client:
        assert client.getpeername() == address
