"""A TCP proxy on loopback that stands for a long line: every byte arrives a fixed time late."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
import time


class LongLine:
    """`seconds` is the delay each way, and may be changed. Bandwidth is not limited."""

    def __init__(self, target_port: int) -> None:
        self.seconds = 0.0
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        self._listener.close()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._join, args=[client], daemon=True).start()

    def _join(self, client: socket.socket) -> None:
        time.sleep(2 * self.seconds)  # a new connection costs a round trip
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            back = threading.Thread(target=self._carry, args=[server, client], daemon=True)
            back.start()
            self._carry(client, server)
            back.join()

    def _carry(self, source: socket.socket, target: socket.socket) -> None:
        under_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def receive() -> None:
            with contextlib.suppress(OSError):
                while data := source.recv(2**18):
                    under_way.put((time.monotonic() + self.seconds, data))
            under_way.put((0, b""))

        threading.Thread(target=receive, daemon=True).start()
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for due, data in iter(under_way.get, (0, b"")):
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
