"""`%pull` and `%push` of a 1 GB array, beside a bare Unix socket: `python -m benchmarks.transfers`.

The socket's sender is another process, and its receiver reads straight into a new array.
"""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy

from benchmarks.compare import compare
from tests.support.notebook import Notebook

_SIZE = 2**30
_SENDER = f"""
import numpy, socket
array = numpy.arange({_SIZE // 8})
with socket.socket(fileno=0) as link:
    while link.recv(1):
        link.sendall(array)
"""


@contextlib.contextmanager
def bare_socket() -> Iterator[Callable[[], float]]:
    ours, theirs = socket.socketpair()

    def seconds() -> float:
        began = time.perf_counter()
        ours.send(b"?")
        rest = memoryview(numpy.empty(_SIZE, "u1"))
        while rest:
            rest = rest[ours.recv_into(rest, 0, socket.MSG_WAITALL) :]
        return time.perf_counter() - began

    with theirs, subprocess.Popen([sys.executable, "-c", _SENDER], stdin=theirs.fileno()), ours:
        yield seconds


def timed(notebook: Notebook, before: str, cell: str) -> Callable[[], float]:
    def seconds() -> float:
        notebook.run(before)
        began = time.perf_counter()
        notebook.run(cell)
        return time.perf_counter() - began

    return seconds


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Notebook(folder) as notebook,
        bare_socket() as bare,
    ):
        notebook.run(f"%number_of_workers 1\nimport numpy\nbig = numpy.arange({_SIZE // 8})")
        notebook.run(f"small = big[:{_SIZE // 80}]\n%pull big")
        bare()
        pull = timed(notebook, "%%local\ndel big", "%pull big")
        push = timed(notebook, "del big", "%push big")
        tenth = timed(notebook, "%%local\nsmall = None", "%pull small")
        contenders = {"%pull": pull, "Unix socket": bare, "%pull of a tenth": tenth}
        print(compare("Seconds to pull 1 GB", contenders))
        print(compare("Seconds to push 1 GB", {"%push": push, "Unix socket": bare}))
        notebook.run("%stop_session")


if __name__ == "__main__":
    main()
