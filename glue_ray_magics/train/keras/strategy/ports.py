"""The port on which a worker's TensorFlow meets its peers."""

from __future__ import annotations

import contextlib
import os
import socket
import sys

# macOS's options for tying a socket to an interface, which `socket` does not name.
_IP_BOUND_IF, _IPV6_BOUND_IF = 25, 125


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def keep_to_loopback(port: int) -> bool:
    """Make this process's listener on `port` deaf to the network. Returns whether it could.

    TensorFlow's server has no authentication and always binds every interface, whatever address
    it is given. On a laptop that would let anyone nearby run graphs, and so read files.
    """
    results = []
    for name in os.listdir("/dev/fd"):
        # Most descriptors are no sockets, and some have closed since they were listed.
        with contextlib.suppress(OSError):
            listener = socket.socket(fileno=int(name))
            try:
                is_internet = listener.family in (socket.AF_INET, socket.AF_INET6)
                if is_internet and listener.getsockname()[:2] in (("::", port), ("0.0.0.0", port)):
                    results.append(_tie_to_loopback(listener))
            finally:
                listener.detach()
    return all(results)


def _tie_to_loopback(listener: socket.socket) -> bool:
    try:
        if sys.platform != "darwin":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        elif listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, _IPV6_BOUND_IF, socket.if_nametoindex("lo0"))
        else:
            listener.setsockopt(socket.IPPROTO_IP, _IP_BOUND_IF, socket.if_nametoindex("lo0"))
    except OSError:  # Linux before 5.7 allows it to root only.
        return False
    return True
