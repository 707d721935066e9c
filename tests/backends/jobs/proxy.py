"""A TCP proxy on loopback that cuts connections, or goes silent, when a test says so."""

import contextlib
import socket
import struct
import threading
import time


class Proxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.refusing = False
        self.silent = False
        self.handshakes = 0  # one or more for each new attachment
        self._sockets = set()
        threading.Thread(target=self._serve, daemon=True).start()

    def cut(self, seconds=0.0):
        """Reset every connection, and each new one for that long."""
        self.refusing = True
        for each in list(self._sockets):
            self._reset(each)
        time.sleep(seconds)
        self.refusing = False

    def close(self):
        self._reset(self._listener)
        self.cut()

    def _reset(self, endpoint):
        self._sockets.discard(endpoint)
        with contextlib.suppress(OSError):
            endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            endpoint.shutdown(socket.SHUT_RDWR)
        endpoint.close()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    server = socket.create_connection(("127.0.0.1", self.target_port))
                except OSError:
                    self._reset(client)
                    continue
                for source, target in ((client, server), (server, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.add(source)
                    threading.Thread(target=self._pump, args=(source, target), daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**16)) and not self.refusing:
                if not self.silent:
                    self.handshakes += data.startswith(b"PUT ") and b"-knock.zip " in data
                    target.sendall(data)
        self._reset(source)
        self._reset(target)
