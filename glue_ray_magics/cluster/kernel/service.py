"""Answers calls on the session kernel's own socket, beside whatever cell is running."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Mapping
from pathlib import Path

from glue_ray_magics.link.calls import Handler, answer_call
from glue_ray_magics.link.connection import SocketConnection, listen
from glue_ray_magics.link.errors import NotSupportedError
from glue_ray_magics.link.frames import LinkBroken


def serve(path: Path, handlers: Mapping[str, Handler]) -> None:
    def find_handler(method: str) -> Handler:
        if method not in handlers:
            raise NotSupportedError(f"This session does not offer {method!r}. Start a new one.")
        return handlers[method]

    def answer(connection: SocketConnection) -> None:
        with contextlib.closing(connection), contextlib.suppress(LinkBroken):
            connection.send([answer_call(connection.receive(), find_handler)])

    def accept(listener: socket.socket) -> None:
        while True:
            connection = SocketConnection(listener.accept()[0])
            threading.Thread(target=answer, args=[connection], daemon=True).start()

    # A kernel that was restarted finds its predecessor's socket.
    path.unlink(missing_ok=True)
    threading.Thread(target=accept, args=[listen(path)], name="glue-ray-calls", daemon=True).start()
