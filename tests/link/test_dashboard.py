"""Both ends of the dashboard link, with a dict and a folder in the place of Ray."""

import dataclasses
import os
import queue
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glue_ray_magics.backends.jobs import dial
from glue_ray_magics.cluster.job import listener
from glue_ray_magics.cluster.job.wake_up import WakeUps
from glue_ray_magics.link.dashboard.record_stream import WINDOW_BYTES
from glue_ray_magics.link.dashboard.wire import Handshake, Names, decode_lines, encode_line
from glue_ray_magics.link.frames import Frame, LinkBroken
from tests.support.notebook import wait_until

pytestmark = pytest.mark.no_ray

NAMES = Names.of("session")
QUICK = {"slowest": 0.02, "slowest_if_woken": 0.02, "keep_alive": 0.1}


class Middle:
    """The dashboard for one end, and the key-value store for the other."""

    def __init__(self, folder):
        self.folder = folder
        self.keys = {}
        self.bodies = []
        self.expired = []
        self.frozen = False
        self.alter = lambda body: body

    def put_package(self, name, data):
        self.bodies.append(data)
        if not self.frozen:
            self.keys[name] = data

    def expire_packages(self, names):
        self.expired += names

    def log_names(self, node_id, pattern):
        return [path.name for path in self.folder.glob(pattern)]

    def log_file(self, node_id, name):
        try:
            body = b"" if self.frozen else (self.folder / name).read_bytes()
        except FileNotFoundError as error:
            raise LinkBroken("no such file") from error
        self.bodies.append(body)
        return self.alter(body)

    def get(self, name):
        return self.keys.get(name)

    def delete(self, name):
        self.keys.pop(name, None)

    def delete_all(self, prefix):
        for name in [name for name in list(self.keys) if name.startswith(prefix)]:
            self.delete(name)


@pytest.fixture
def middle(tmp_path):
    return Middle(tmp_path)


@pytest.fixture
def agents_end(middle):
    pace = dataclasses.replace(listener.PACE, **QUICK, silence=3, linger=1)
    agents_end = listener.DashboardListener(middle, middle.folder, NAMES, pace)
    yield agents_end
    agents_end.close()


@pytest.fixture
def connect(middle, agents_end):
    made = []

    def connect():
        pace = dataclasses.replace(dial.PACE, **QUICK, silence=3)
        made.append(dial.dial(middle, "node", NAMES, check_job=bool, seconds=20, pace=pace))
        return made[-1], agents_end.accept()

    yield connect
    for connection in made:
        connection.close()


def plain(frame):
    return frame.kind, frame.body, [bytes(buffer) for buffer in frame.buffers]


def test_frames_of_any_size_cross_both_ways_at_once_in_bodies_under_a_megabyte(connect, middle):
    chance = random.Random(5)
    sizes = [0, 1, 11_900, 12_100, 3 * WINDOW_BYTES, *(chance.randrange(9000) for _ in range(300))]
    frames = [Frame("x", {"n": n}, [chance.randbytes(size)]) for n, size in enumerate(sizes)]
    ends = connect()
    with ThreadPoolExecutor(4) as pool:
        for end in ends:
            pool.submit(lambda end: [end.send([frame]) for frame in frames], end)
        received = list(pool.map(lambda end: [plain(end.receive()) for _ in frames], ends))
    assert received == [list(map(plain, frames))] * 2
    assert max(map(len, middle.bodies)) < 1_000_000


def test_files_stay_bounded_while_the_notebook_is_not_reading(connect, middle):
    notebook, agent = connect()
    block, sent = os.urandom(2**20), []

    def flood():
        for number in range(40):
            agent.send([Frame("x", {}, [block])])
            sent.append(number)

    threading.Thread(target=flood, daemon=True).start()
    wait_until(lambda: len(sent) >= 12)
    time.sleep(1)
    assert len(sent) <= 2 * WINDOW_BYTES / len(block) + 1
    assert all(notebook.receive().buffers == [block] for _ in range(40))
    wait_until(lambda: [path.name[-11:] for path in middle.folder.iterdir()] == ["list.frames"])
    assert next(middle.folder.iterdir()).stat().st_size < 50_000


def test_nothing_crosses_in_clear_text(connect, middle):
    notebook, agent = connect()
    for sender, receiver in ((notebook, agent), (agent, notebook)):
        sender.send([Frame("x", {"text": "marker" * 10})])
        assert receiver.receive().body == {"text": "marker" * 10}
    records = [record for body in middle.bodies for _, record in decode_lines(body, 0)]
    assert records
    assert not any(b"marker" in each or b"PRIVATE KEY" in each for each in middle.bodies + records)


def test_a_changed_record_breaks_the_link(connect, middle):
    notebook, agent = connect()

    def flip(body):
        lines = decode_lines(body, 0)
        return b"".join(encode_line(n, r[:500] + r[500:][::-1]) for n, r in lines)

    middle.alter = flip
    agent.send([Frame("x", {}, [bytes(1000)])])
    with pytest.raises(LinkBroken, match="changed on its way"):
        notebook.receive()


@pytest.mark.parametrize("closer", [0, 1], ids=["notebook", "agent"])
def test_closing_delivers_what_was_sent_and_leaves_nothing(connect, middle, closer):
    ends = connect()
    ends[closer].send([Frame("last", {}, [bytes(2**20)])])
    ends[closer].close()
    assert ends[1 - closer].receive().kind == "last"
    for end in ends:
        with pytest.raises(LinkBroken, match="closed"):
            end.receive()
        with pytest.raises(LinkBroken, match="closed"):
            end.send([Frame("late")])
    wait_until(lambda: not middle.keys and not list(middle.folder.iterdir()))


def test_quiet_is_not_silence_but_silence_is_noticed_at_both_ends(connect, middle):
    notebook, agent = connect()
    time.sleep(3.5)
    notebook.send([Frame("still here")])
    assert agent.receive().kind == "still here"
    middle.frozen = True
    for end in (notebook, agent):
        with pytest.raises(LinkBroken, match="nothing was heard"):
            end.receive()
    wait_until(lambda: middle.expired and not list(middle.folder.iterdir()))


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_a_wake_up_comes_for_each_read_and_follows_a_renamed_file(tmp_path):
    woken = queue.SimpleQueue()
    wake_ups = WakeUps(lambda: woken.put(None))
    draft, file = tmp_path / "draft", tmp_path / "list"
    for _ in range(2):
        draft.write_text("")
        wake_ups.watch(draft)
        draft.replace(file)
        file.write_text("written, which is no reason to wake")
        with pytest.raises(queue.Empty):
            woken.get(timeout=0.2)
        file.read_text()
        woken.get(timeout=30)
    wake_ups.close()


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_an_agent_that_has_stopped_polling_is_woken_by_the_notebook(middle):
    never = {"fastest": 600, "slowest_if_woken": 600}
    agents_end = listener.DashboardListener(
        middle, middle.folder, NAMES, dataclasses.replace(listener.PACE, **never)
    )
    notebook = dial.dial(middle, "node", NAMES, check_job=bool, seconds=20)
    agent = agents_end.accept()
    # Enough for the agent to replace its list several times.
    for number in range(12):
        agent.send([Frame("down", {}, [bytes(5000)])])
        notebook.send([Frame("up", {"n": number}, [bytes(2**15)])])
        assert notebook.receive().kind == "down"
        assert agent.receive().body == {"n": number}
    notebook.close()
    agents_end.close()


def test_the_real_paces_notice_silence_within_thirty_seconds():
    for pace in (dial.PACE, listener.PACE):
        assert 3 * pace.keep_alive < pace.silence < 30 - max(pace.slowest, pace.slowest_if_woken)


@pytest.mark.parametrize(
    "handshake",
    [
        b"\xff",
        b"[]",
        Handshake("../../x", "").encode(),
        Handshake("0" * 16, "no certificate").encode(),
    ],
)
def test_a_damaged_handshake_does_not_stop_the_listener(connect, middle, handshake):
    middle.keys[NAMES.handshake] = handshake
    wait_until(lambda: not middle.keys)
    notebook, agent = connect()
    notebook.send([Frame("hello")])
    assert agent.receive().kind == "hello"


@given(st.lists(st.binary(max_size=40), max_size=15), st.integers(0, 15), st.data())
def test_a_list_is_read_whatever_old_ray_inserts_and_wherever_it_is_cut(records, first, data):
    lines = [encode_line(number, record) for number, record in enumerate(records)]
    text = bytearray(b"".join(lines))
    cut = data.draw(st.integers(0, len(text)))
    whole = sum(len(b"".join(lines[: n + 1])) - 1 <= cut for n in range(len(lines)))
    del text[cut:]
    for position in data.draw(st.lists(st.integers(0, cut), max_size=5)):
        text.insert(position, ord("1"))
    assert list(decode_lines(bytes(text), first)) == list(enumerate(records))[first:whole]
