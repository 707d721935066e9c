"""One attachment between a notebook and an agent, and its form over a Unix socket."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from glue_ray_magics.link.frames import Bytes, Frame, LinkBroken, read_frame

_JOIN_BELOW_BYTES = 2**16


class Connection(Protocol):
    """Carries frames both ways, whole and in order, until it breaks.

    It need not retry or replay: the two ends resume over a new connection.
    """

    def send(self, frames: Sequence[Frame]) -> None:
        """Send, waiting while the other side is behind. Any thread may call this.

        Raises LinkBroken.
        """

    def receive(self) -> Frame:
        """Wait for the next frame. One thread calls this.

        Raises LinkBroken once closed or broken, and when a network has gone silent.
        """

    def close(self) -> None:
        """Wake `send` and `receive` in other threads. Frames already sent still arrive."""


class SocketConnection:
    """A `Connection` between two processes on one machine."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._sending = threading.Lock()
        self._reader = connected.makefile("rb", buffering=_JOIN_BELOW_BYTES)

    @classmethod
    def dial(cls, path: Path) -> SocketConnection:
        endpoint = socket.socket(socket.AF_UNIX)
        try:
            endpoint.connect(str(path))
        except OSError as error:
            endpoint.close()
            raise LinkBroken(f"cannot connect to {path}: {error}") from error
        return cls(endpoint)

    def send(self, frames: Sequence[Frame]) -> None:
        pieces = [piece for frame in frames for piece in frame.pieces()]
        if all(len(piece) < _JOIN_BELOW_BYTES for piece in pieces):
            pieces = [b"".join(pieces)]
        try:
            with self._sending:
                for piece in pieces:
                    self._socket.sendall(piece)
        except OSError as error:
            raise LinkBroken(str(error)) from error

    def receive(self) -> Frame:
        try:
            return read_frame(self._read_exactly)
        except LinkBroken:
            self._reader.close()
            raise

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read_exactly(self, size: int) -> Bytes:
        try:
            data = self._reader.read(size)
        except (OSError, ValueError) as error:
            raise LinkBroken(str(error)) from error
        if len(data) < size:
            raise LinkBroken("the other side closed the connection")
        return data


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    return listener
