"""The two ends of a transfer, joined by real frames but with no session around them."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import glue_ray_magics
from glue_ray_magics.cluster.kernel.transfers import transfer_service
from glue_ray_magics.link.calls import Answer, answer_call, call_frame, read_answer
from glue_ray_magics.link.frames import LinkBroken, read_frame
from tests.support.frames import decode_frame

REPOSITORY = Path(glue_ray_magics.__file__).parent.parent


class Host:
    """The notebook's end. Its magics are its attributes."""

    def __init__(self, session):
        from glue_ray_magics.notebook.magics.transfer_magics import transfer_magics

        self.namespace = {}
        self.session = session
        vars(self).update(transfer_magics(self))

    def caller(self):
        return self.session


class NearSession:
    """The session's end in this process. `meddle(method, arguments, call)` stands in between."""

    def __init__(self):
        self.user_ns = {}
        self.methods = []
        self.meddle = lambda method, arguments, call: call()
        self._handlers = transfer_service.handlers(self)

    def call(self, method, arguments=None, buffers=()):
        def call(change=lambda data: data):
            sent = call_frame(0, method, arguments, [change(each) for each in buffers])
            answer = answer_call(decode_frame(sent.encode()), self._handlers.__getitem__)
            value, returned = read_answer(decode_frame(answer.encode()))
            return Answer(value, [change(each) for each in returned])

        self.methods.append(method)
        return self.meddle(method, arguments, call)


class FarSession:
    """The session's end in another Python."""

    def __init__(self, python):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [python, "-m", __name__], cwd=REPOSITORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def call(self, method, arguments=None, buffers=()):
        with self._lock:
            self._process.stdin.write(call_frame(0, method, arguments, buffers).encode())
            self._process.stdin.flush()
            return read_answer(read_frame(_reader(self._process.stdout)))

    def run(self, code):
        self.call("run", {"code": code})

    def close(self):
        self._process.communicate()


def _reader(file):
    def read(size):
        data = file.read(size)
        if len(data) < size:
            raise LinkBroken
        return data

    return read


def _serve():
    shell = SimpleNamespace(user_ns={"__name__": "__main__"})
    handlers = transfer_service.handlers(shell)
    handlers["run"] = lambda given, _: Answer(exec(given["code"], shell.user_ns))
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while sys.stdin.buffer.peek(1):
            call = read_frame(_reader(sys.stdin.buffer))
            answers.write(answer_call(call, handlers.__getitem__).encode())
            answers.flush()


if __name__ == "__main__":
    _serve()
