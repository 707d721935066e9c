"""How the two ends of a dashboard link agree on keys, and what they then write."""

import queue
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

import cryptography
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given
from hypothesis import strategies as st

from glue_ray_magics.backends.jobs.dial import new_identity
from glue_ray_magics.link.dashboard.encryption import context_trusting, secure
from glue_ray_magics.link.dashboard.sealed_connection import SealedConnection
from glue_ray_magics.link.dashboard.tls_connection import TlsConnection
from glue_ray_magics.link.frames import BadFrame, Frame, LinkBroken
from tests.link.test_frames import frames

pytestmark = pytest.mark.no_ray

UP, DOWN = bytes(range(32)), bytes(range(32, 64))
FRAME = Frame("x", {"text": "marker"}, [b"buffer"])


class Stream:
    """Stands in for a record stream. `incoming` has records, and None for the end."""

    def __init__(self, *records):
        self.incoming, self.outgoing = queue.SimpleQueue(), queue.SimpleQueue()
        self.written, self.is_closed = b"", False
        self._rest = memoryview(b"")
        for record in records:
            self.incoming.put(record)

    def write(self, data, *, more=False):
        self.written += data
        self.outgoing.put(data)

    def read(self, limit):
        while not self._rest:
            if (record := self.incoming.get(timeout=60)) is None:
                raise LinkBroken("closed")
            self._rest = memoryview(record)
        taken, self._rest = self._rest[:limit], self._rest[limit:]
        return taken

    def close(self):
        self.is_closed = True


def joined_streams():
    notebooks, agents = Stream(), Stream()
    notebooks.incoming, agents.incoming = agents.outgoing, notebooks.outgoing
    return notebooks, agents


def sealed(*sent):
    stream = Stream()
    SealedConnection(stream, UP, DOWN).send(sent)
    return stream.written


def receiver_of(*records):
    return SealedConnection(Stream(*records, None), DOWN, UP)


def as_documented(*messages):
    cipher = AESGCM(UP)
    return b"".join(
        cipher.encrypt(number.to_bytes(12, "big"), message, None)
        for number, message in enumerate(messages)
    )


def with_length(data):
    return len(data).to_bytes(4, "big"), data


@pytest.mark.parametrize("newest", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=str)
@pytest.mark.parametrize(
    ("cluster_has", "kind"),
    [("41.0.0", SealedConnection), ("3.4.8", TlsConnection), (None, TlsConnection)],
)
def test_frames_are_sealed_if_the_cluster_can_and_otherwise_stay_in_tls(cluster_has, kind, newest):
    server, certificate = new_identity()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cryptography, "__version__", cluster_has)
        if not cluster_has:
            patch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers", None)
        client = context_trusting(certificate)
    client.maximum_version = newest
    streams = joined_streams()
    with ThreadPoolExecutor(2) as pool:
        ends = list(pool.map(secure, streams, (server, client)))
    assert [type(end) for end in ends] == [kind, kind]
    for end in ends:
        end.send([FRAME])
    assert [end.receive() for end in ends] == [FRAME, FRAME]
    assert not any(b"marker" in stream.written for stream in streams)
    assert streams[0].written[-16:] != streams[1].written[-16:], "each way has its own key"


def test_a_cluster_whose_cryptography_panics_stays_in_tls(monkeypatch):
    class Panic(BaseException):
        pass

    class BrokenInstall:
        def find_spec(self, name, path, target=None):
            if name.startswith("cryptography."):
                raise Panic

    server, certificate = new_identity()
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "cryptography.hazmat.primitives.ciphers")
        patch.setattr(sys, "meta_path", [BrokenInstall(), *sys.meta_path])
        client = context_trusting(certificate)
    with ThreadPoolExecutor(2) as pool:
        ends = list(pool.map(secure, joined_streams(), (server, client)))
    assert [type(end) for end in ends] == [TlsConnection, TlsConnection]


def test_after_an_interrupt_the_next_send_still_goes_to_the_closed_stream(monkeypatch):
    def interrupt(algorithm, mode):
        raise KeyboardInterrupt

    stream = Stream()
    connection = SealedConnection(stream, UP, DOWN)
    monkeypatch.setattr(f"{SealedConnection.__module__}.Cipher", interrupt)
    with pytest.raises(KeyboardInterrupt):
        connection.send([FRAME])
    monkeypatch.undo()
    assert (stream.is_closed, stream.written) == (True, b"")
    connection.send([FRAME])  # a real stream answers this with LinkBroken
    assert stream.written


def test_a_frame_may_share_a_record_with_the_end_of_the_handshake():
    server, certificate = new_identity()
    notebooks, agents = Stream(), Stream()
    agents.incoming = notebooks.outgoing
    with ThreadPoolExecutor(2) as pool:
        notebook = pool.submit(secure, notebooks, server)
        agent = pool.submit(secure, agents, context_trusting(certificate))
        notebooks.incoming.put(hello := agents.outgoing.get(timeout=60))
        agent.result().send([FRAME])
        notebooks.incoming.put(agents.written[len(hello) :])
        assert notebook.result().receive() == FRAME


def test_the_agent_gives_no_keys_to_the_holder_of_another_certificate():
    notebooks, agents = joined_streams()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(secure, notebooks, new_identity()[0])
        with pytest.raises(LinkBroken, match="could not agree"):
            secure(agents, context_trusting(new_identity()[1]))
        notebooks.incoming.put(None)
    assert agents.is_closed
    assert notebooks.is_closed


@pytest.mark.parametrize("size", [0, 2**16 - 1, 2**16, 3 * 2**20 + 1])
def test_version_1_is_written_and_read_as_documented(size):
    sent = [FRAME, Frame("large", {}, [bytes(size), b"after"]), *[FRAME] * 20]
    expected = as_documented(*(each for frame in sent for each in with_length(frame.encode())))
    assert sealed(*sent) == expected
    receiver = receiver_of(expected)
    assert [receiver.receive() for _ in sent] == sent


@given(st.lists(frames, max_size=4), st.integers(1, 100))
def test_frames_come_back_wherever_records_are_cut(sent, size):
    data = sealed(*sent)
    receiver = receiver_of(*(data[start : start + size] for start in range(0, len(data), size)))
    assert [receiver.receive() for _ in sent] == sent


def test_any_changed_byte_is_noticed_without_waiting_for_more():
    data = sealed(FRAME)
    for place in range(len(data)):
        changed = bytearray(data)
        changed[place] ^= 1
        with pytest.raises(LinkBroken, match="changed on its way"):
            receiver_of(changed).receive()


def test_a_frame_that_comes_twice_or_back_to_its_sender_is_refused():
    receiver = receiver_of(sealed(FRAME), sealed(FRAME))
    assert receiver.receive() == FRAME
    for connection in (receiver, SealedConnection(Stream(sealed(FRAME)), UP, DOWN)):
        with pytest.raises(LinkBroken, match="changed on its way"):
            connection.receive()


@pytest.mark.parametrize(
    ("messages", "fault"),
    [
        ([b"\xff" * 4], "larger than"),
        (with_length(FRAME.encode()[:-1]), "cut short"),
        (with_length(FRAME.encode() + b"."), "stray bytes"),
    ],
)
def test_a_message_that_is_not_one_frame_is_refused(messages, fault):
    with pytest.raises(BadFrame, match=fault):
        receiver_of(as_documented(*messages)).receive()


def test_an_interrupt_in_the_middle_of_a_frame_closes_the_stream():
    def interrupt(data, more=False):
        raise KeyboardInterrupt

    stream = Stream()
    stream.write = interrupt
    with pytest.raises(KeyboardInterrupt):
        SealedConnection(stream, UP, DOWN).send([FRAME])
    assert stream.is_closed
