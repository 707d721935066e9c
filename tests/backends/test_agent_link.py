"""Both ends of the link over real sockets, with no kernel behind them."""

import contextlib
import random
import socket
import struct
import time
from types import SimpleNamespace

import pytest

from glue_ray_magics.backends.agent_link import AgentLink
from glue_ray_magics.cluster.agent.attachments import Attachments
from glue_ray_magics.cluster.agent.message_log import MessageLog
from glue_ray_magics.link.calls import Answer
from glue_ray_magics.link.connection import SocketConnection
from glue_ray_magics.link.errors import SessionLostError, TransferError
from glue_ray_magics.link.frames import Frame, LinkBroken
from tests.support.notebook import wait_until

pytestmark = pytest.mark.no_ray


class EchoingAgent:
    def __init__(self, folder):
        self.log = MessageLog(folder)
        self.attachments = Attachments(self.log, self)
        self.sockets = []
        self.reachable = True

    def session_info(self):
        return None

    def running_cell(self):
        return None

    def on_takeover(self):
        pass

    def on_request(self, frame):
        self.log.append(Frame("echo", {"value": frame.body["value"]}))

    def find_handler(self, method):
        if method != "reverse":
            raise TransferError(f"no {method}")
        return lambda arguments, buffers: Answer(arguments, [bytes(buffers[0])[::-1]])

    def raw_socket(self):
        ours, theirs = socket.socketpair()
        self.sockets.append(theirs)
        waiting = [SocketConnection(theirs)]

        def accept():
            if not waiting:
                raise OSError
            return waiting.pop()

        self.attachments.serve(accept)
        return ours

    def dial(self):
        if not self.reachable:
            raise LinkBroken("unplugged")
        return SocketConnection(self.raw_socket())

    def cut(self):
        with contextlib.suppress(OSError):
            self.sockets[-1].shutdown(socket.SHUT_RDWR)


class Client:
    def __init__(self, agent, reconnect_seconds=30):
        self.values, self.notices, self.errors = [], [], []
        self.link = AgentLink(agent.dial, self, reconnect_seconds, "Use %reconnect.", 0.001)
        self.link.open()
        self.link.follow()

    def on_entry(self, frame):
        self.values.append(frame.body["value"])

    def on_notice(self, text):
        self.notices.append(text)

    def on_end(self, error):
        self.errors.append(error)

    def say(self, value):
        self.link.request(Frame("message", {"value": value}))


@pytest.fixture
def agent(tmp_path):
    return EchoingAgent(tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_cuts_lose_nothing_and_repeat_nothing(agent, seed):
    chance = random.Random(seed)
    client = Client(agent)
    for value in range(500):
        client.say(value)
        if chance.random() < 0.1:
            time.sleep(chance.random() / 500)
            agent.cut()
        if value % 100 == 0:
            assert client.link.call("reverse", {"n": 1}, [b"ab"]) == ({"n": 1}, [b"ba"])
    wait_until(lambda: len(client.values) >= 500)
    assert client.values == list(range(500))
    wait_until(lambda: agent.log.released == 500)
    client.link.close()


def test_a_calls_error_keeps_its_kind(agent):
    client = Client(agent)
    with pytest.raises(TransferError, match="no other"):
        client.link.call("other", {}, ())
    client.link.close()


def test_an_outage_is_told_and_has_a_deadline(agent):
    client = Client(agent, reconnect_seconds=1.5)
    agent.reachable = False
    agent.cut()
    with pytest.raises(SessionLostError, match=r"unplugged.*Use %reconnect"):
        client.link.call("reverse", {}, [b""])
    assert "Reconnecting" in client.notices[0]


def test_a_displaced_notebook_is_told_even_if_it_was_away(agent):
    first = Client(agent)
    agent.reachable = False
    agent.cut()
    wait_until(lambda: not first.link.connected)

    second = Client(SimpleNamespace(dial=lambda: SocketConnection(agent.raw_socket())))
    agent.reachable = True
    assert "took over" in str(wait_until(lambda: first.errors)[0])
    second.say("mine")
    assert wait_until(lambda: second.values) == ["mine"]
    second.link.close()


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack("!2sBHI", b"GR", 1, 0, 2**32 - 1),
        struct.pack("!2sBHI", b"GR", 1, 0, 2) + b"{]",
        Frame("attach", {}).encode(),
        Frame("stop", {"n": 1}).encode(),
    ],
)
def test_a_bad_frame_ends_its_own_connection_only(agent, data):
    client = Client(agent)
    with agent.raw_socket() as stranger:
        stranger.settimeout(30)
        stranger.sendall(data)
        assert stranger.recv(1) == b""
    client.say("still here")
    assert wait_until(lambda: client.values) == ["still here"]
    client.link.close()
