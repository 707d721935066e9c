"""An array's bytes in one HTTP request over loopback, to or from another process."""

from __future__ import annotations

import contextlib
import http.client
import io
import multiprocessing
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy


class PlainHttp:
    """Each end sends from an array's own memory, and reads straight into a new array."""

    def __init__(self, size: int) -> None:
        self._array = numpy.ones(size, "u1")
        context = multiprocessing.get_context("spawn")
        ports = context.SimpleQueue()
        self._server = context.Process(target=_serve, args=[size, ports], daemon=True)
        self._server.start()
        self._port = ports.get()

    def seconds(self, method: str) -> float:
        began = time.perf_counter()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, "/", self._array.data if method == "PUT" else None)
            response = connection.getresponse()
            _read_array(response, response.length)
        return time.perf_counter() - began

    def close(self) -> None:
        self._server.kill()
        self._server.join()


def _read_array(source: io.BufferedIOBase, size: int) -> None:
    rest = memoryview(numpy.empty(size, "u1"))
    while rest:
        rest = rest[source.readinto(rest) :]


def _serve(size: int, ports: multiprocessing.SimpleQueue) -> None:
    array = numpy.ones(size, "u1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._answer(array.data)

        def do_PUT(self) -> None:
            _read_array(self.rfile, size)
            self._answer(b"")

        def _answer(self, body: bytes | memoryview) -> None:
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        ports.put(server.server_port)
        server.serve_forever()
