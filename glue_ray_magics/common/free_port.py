"""A TCP port for a server that must be told its port before it starts."""

from __future__ import annotations

import socket


def free_port(host: str = "127.0.0.1") -> int:
    """Nothing listens on it, and for about a minute the system gives it to nobody else.

    A port that was only bound and closed can go to the next process that asks for any port. This
    one is left in TIME_WAIT, which a server that sets SO_REUSEADDR, as nearly all do, binds over.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener, socket.socket(family) as peer:
        peer.connect(listener.getsockname())
        listener.accept()[0].close()  # the side that closes first is the one that waits
        return int(listener.getsockname()[1])
