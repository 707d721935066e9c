"""Today's code writes and reads the bytes of the recorded conversation. No Ray."""

import contextlib
import io
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from glue_ray_magics.link.errors import GlueRayError, describe_error
from glue_ray_magics.link.frames import read_frame
from glue_ray_magics.link.messages import Message
from tests.released.conversation import CELLS
from tests.released.wire import RawFrame, exchanges, read_frames, recorded_bytes, recorded_frames
from tests.support.leftovers import Traces
from tests.support.notebook import Notebook, wait_until
from tests.support.transfers import NearSession


def todays_exchanges():
    """A `%push` asks for the session's versions only if its values depend on them."""
    return [each for each in exchanges() if each[0].body.get("method") != "transfer.versions"]


class ReplayedAgent:
    """Listens where a session's agent and kernel do, and answers as the recording did."""

    def __init__(self, folder):
        self.heard = []
        self.acks = []
        self._exchanges = iter(todays_exchanges())
        self._listeners = [socket.socket(socket.AF_UNIX) for _ in range(2)]
        for listener, name in zip(self._listeners, ("agent", "calls")):
            listener.bind(str(folder / name))
            listener.listen()
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def close(self):
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=listener.accept()[:1], daemon=True
                ).start()

    def _serve(self, connection):
        with connection, connection.makefile("rb") as file, contextlib.suppress(OSError):
            for frame in read_frames(file):
                if frame.kind == "ack":
                    self.acks.append(frame)
                    continue
                self.heard.append(frame)
                recorded, replies = next(self._exchanges, (None, None))
                if recorded is None or recorded.kind != frame.kind:
                    return
                connection.sendall(b"".join(addressed(each, frame).encode() for each in replies))


def addressed(reply, request):
    """A recorded reply, with the ids of this run's request."""
    body = reply.body
    if reply.kind == "answer":
        body["id"] = request.body["id"]
    elif reply.kind == "message":
        body["parent"] = request.body["header"]
    return RawFrame.create(reply.kind, body, reply.buffers)


def without_additions(start, released):
    """A `start` goes only to an agent of the same release, so it may gain settings and magics."""
    body, known = start.body, released.body["spec"]
    body["spec"] = spec = {key: value for key, value in body["spec"].items() if key in known}
    magics = spec["notebook_magics"]
    spec["notebook_magics"] = [each for each in known["notebook_magics"] if each in magics]
    return RawFrame.create("start", body)


@pytest.fixture
def replayed(tmp_path):
    """A notebook whose session is a `ReplayedAgent`, and that agent."""
    # Sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        program = tmp_path / "agent"
        program.write_text(f'#!/bin/sh\nln -s {name} "$GLUE_RAY_SESSION_FOLDER"\n')
        program.chmod(0o700)
        agent = ReplayedAgent(Path(name))
        with contextlib.closing(agent), Notebook(tmp_path, {"TMPDIR": name}) as notebook:
            # The notebook starts an agent with its own Python.
            notebook.run(f"%%local\nimport sys; sys.executable = {str(program)!r}")
            yield notebook, agent


def test_the_notebook_says_what_it_said_and_understands_the_answers(replayed):
    notebook, agent = replayed
    results = {cell: notebook.execute(cell, timeout=60) for cell in (*CELLS, "%stop_session")}

    expected = [frame for frame, _ in todays_exchanges()]
    heard = [
        without_additions(frame, released) if frame.kind == released.kind == "start" else frame
        for frame, released in zip(agent.heard, expected)
    ]
    assert [each.steady() for each in heard] == [each.steady() for each in expected]
    assert len(agent.heard) == len(expected)
    last_ack = recorded_frames("to_agent")[-1]
    wait_until(lambda: agent.acks[-1:] == [last_ack], what="the last ack")

    assert [cell for cell, result in results.items() if not result.ok] == ["%pull missing"]
    assert results["%pull missing"].ename == "TransferError"
    assert (results[CELLS[1]].stdout, results[CELLS[1]].value) == ("hello\n", "42")
    assert "2.61.0" in results["%status"].text
    assert notebook.run("%%local\nprint(list(back))").stdout == "[7, 6, 5, 4, 3, 2, 1, 0]\n"


@pytest.mark.parametrize("direction", ["to_agent", "from_agent"])
def test_each_frame_is_written_as_it_was_read(direction):
    data = recorded_bytes(direction)
    file = io.BytesIO(data)
    assert b"".join(read_frame(file.read).encode() for _ in recorded_frames(direction)) == data


def test_a_session_kernel_answers_the_transfers_as_it_did():
    session = NearSession()
    session.user_ns["back"] = bytes(reversed(range(8)))
    calls = [
        (frame, answer)
        for frame, replies in exchanges()
        for answer in replies
        if frame.body.get("method", "").startswith("transfer.")
    ]
    for call, expected in calls:
        method = call.body["method"]
        if "error" in expected.body:
            with pytest.raises(GlueRayError) as failure:
                session.call(method, call.body["arguments"], call.buffers)
            assert describe_error(failure.value) == expected.body["error"]
            continue
        value, buffers = session.call(method, call.body["arguments"], call.buffers)
        if method == "transfer.versions":
            assert expected.body["value"].keys() <= value.keys()
        else:
            answer = RawFrame.create("answer", {"id": 0, "value": value}, map(bytes, buffers))
            assert answer.steady() == expected.steady()
    assert session.user_ns["sent"] == bytes(range(8))


def test_an_agent_welcomes_and_ends_as_it_did(tmp_path):
    """It is sent no `start`, which would start Ray; so its entries have lower numbers."""
    (attach, welcome), (follow, _), *_, (stop, ending) = exchanges()
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name, "glue-ray-key")
        program = [sys.executable, "-m", "glue_ray_magics.cluster.embedded.main"]
        traces = Traces(name)
        launcher = subprocess.Popen(
            [*program, "key", tmp_path, str(os.getpid())],
            env={**os.environ, "GLUE_RAY_SESSION_FOLDER": str(folder), **traces.variables},
            stderr=subprocess.PIPE,
        )
        with launcher, socket.socket(socket.AF_UNIX) as connection:
            try:
                launcher.stderr.read()  # the agent closes this once it listens
                connection.settimeout(60)
                connection.connect(str(folder / "agent"))
                connection.sendall(attach.encode() + follow.encode() + stop.encode())
                heard = []
                with connection.makefile("rb") as file:
                    for frame in read_frames(file):
                        heard.append(frame)
                        if frame.kind == "ended":
                            ack = RawFrame.create("ack", {"seq": frame.body["seq"]})
                            connection.sendall(ack.encode())
            finally:
                # The launcher has long gone, and the reaper writes to the folder until it exits.
                for process in traces.reaper_and_agent()[1:]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.terminate()
                traces.assert_gone(seconds=60)
    received, *entries = ending
    renumbered = [
        RawFrame.create(each.kind, {**each.body, "seq": number})
        for number, each in enumerate(entries, 1)
    ]
    assert heard == [*welcome, received, *renumbered]


def test_an_agent_frames_a_kernels_messages_as_it_did():
    recorded = [each for each in recorded_frames("from_agent") if each.kind == "message"]
    assert recorded
    for each in recorded:
        frame = Message.from_frame(read_frame(io.BytesIO(each.encode()).read)).to_frame()
        body = {key: value for key, value in each.body.items() if key != "seq"}
        assert frame.encode() == RawFrame.create("message", body, each.buffers).encode()
