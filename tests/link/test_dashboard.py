"""Both ends of the dashboard link, with a dict and a folder in the place of Ray."""

import contextlib
import dataclasses
import json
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
from glue_ray_magics.cluster.job.upload_log import UploadLog
from glue_ray_magics.cluster.job.wake_up import WakeUps
from glue_ray_magics.link.dashboard import encryption
from glue_ray_magics.link.dashboard.outbox import HELD_BYTES
from glue_ray_magics.link.dashboard.wire import (
    TEXT_FILES,
    Handshake,
    Names,
    decode_file,
    decode_lines,
    encode_binary_file,
    encode_line,
)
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
        self.upload_limit = 1_000_000
        self.passes_binary_files = True
        self.alter = lambda body: body
        self.on_request = lambda name: None

    def put_package(self, name, *pieces):
        data = b"".join(pieces)
        if len(data) >= self.upload_limit:
            raise LinkBroken("HTTP 413")
        self.bodies.append(data)
        self.on_request(name)
        if not self.frozen:
            self.keys[name] = data

    def expire_packages(self, names):
        self.expired += names

    def log_names(self, node_id, pattern):
        return [path.name for path in self.folder.glob(pattern)]

    def log_file(self, node_id, name):
        self.on_request(name)
        try:
            body = b"" if self.frozen else (self.folder / name).read_bytes()
        except FileNotFoundError as error:
            raise LinkBroken("no such file") from error
        self.bodies.append(body)
        return self.alter(body)

    large_log_file = log_file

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


@pytest.fixture(params=["sealed", "tls"])
def either_encryption(request, monkeypatch):
    if request.param == "tls":
        monkeypatch.setattr(encryption, "_can_seal", lambda: False)


def plain(frame):
    return frame.kind, frame.body, [bytes(buffer) for buffer in frame.buffers]


def like_old_ray(body):
    return b"".join(b"1" + body[start : start + 2**16] for start in range(0, len(body), 2**16))


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "text"])
@pytest.mark.usefixtures("either_encryption")
def test_frames_of_any_size_cross_both_ways_at_once_however_requests_overtake(
    connect, middle, binary
):
    middle.passes_binary_files = binary
    chance = random.Random(5)
    sizes = [0, 1, 11_900, 12_100, 3 * HELD_BYTES, *(chance.randrange(9000) for _ in range(300))]
    frames = [Frame("x", {"n": n}, [chance.randbytes(size)]) for n, size in enumerate(sizes)]
    middle.on_request = lambda name: time.sleep(chance.uniform(0, 0.02))
    ends = connect()
    with ThreadPoolExecutor(4) as pool:
        for end in ends:
            pool.submit(lambda end: [end.send([frame]) for frame in frames], end)
        received = list(pool.map(lambda end: [plain(end.receive()) for _ in frames], ends))
    assert received == [list(map(plain, frames))] * 2
    assert (max(map(len, middle.bodies)) > 1_000_000) == binary


def test_uploads_grow_where_nothing_refuses_them_and_leave_no_key(connect, middle):
    middle.upload_limit = 100 * 2**20
    middle.on_request = lambda name: time.sleep(0.02)
    notebook, agent = connect()
    frame = Frame("x", {}, [os.urandom(20 * 2**20)])
    for _ in range(2):
        notebook.send([frame])
        assert agent.receive().buffers == frame.buffers
    assert sum(len(body) > 2_000_000 for body in middle.bodies) > 2
    wait_until(lambda: sum(map(len, middle.keys.values())) < 1000)
    notebook.close()
    wait_until(lambda: not middle.keys)


@pytest.mark.parametrize("sender", [0, 1], ids=["up", "down"])
def test_several_requests_are_under_way_at_once_and_carry_bytes_as_bytes(connect, middle, sender):
    ends = connect()
    frame = Frame("x", {}, [os.urandom(30 * 2**20)])
    under_way, together = set(), threading.Event()

    def hold_until_four_are_under_way(name):
        if name.endswith("list.frames"):
            return
        under_way.add(name)
        if len(under_way) >= 4:
            together.set()
        together.wait(0.3)
        under_way.remove(name)

    middle.on_request = hold_until_four_are_under_way
    threading.Thread(target=ends[sender].send, args=[[frame]], daemon=True).start()
    assert ends[1 - sender].receive().buffers == frame.buffers
    assert together.is_set()
    assert sum(map(len, middle.bodies)) < 1.02 * len(frame.buffers[0])


def refuse_large_answers(body):
    if len(body) >= 1_000_000:
        raise LinkBroken("HTTP 502")
    return body


@pytest.mark.parametrize(
    "proxy",
    [
        refuse_large_answers,
        lambda body: body[:1_000_000],
        lambda body: body.decode(errors="replace").encode(),
        lambda body: body.replace(b"\x80", b"?"),
    ],
    ids=["refuses", "cuts", "decodes", "recodes"],
)
def test_behind_a_proxy_that_passes_only_short_text_the_next_attachment_uses_that(
    connect, middle, proxy
):
    frame = Frame("x", {}, [os.urandom(3 * 2**20)])
    middle.alter = proxy
    notebook, agent = connect()
    agent.send([frame])
    with pytest.raises(LinkBroken):
        notebook.receive()
    notebook, agent = connect()
    agent.send([frame])
    assert notebook.receive().buffers == frame.buffers


@pytest.mark.parametrize("failures", [1, 1000], ids=["one request", "the line"])
def test_a_fault_that_passes_is_not_taken_for_such_a_proxy(connect, middle, failures):
    notebook, agent = connect()
    failed = []

    def fail_from_the_first_file(name):
        is_file = name.endswith(".frames") and not name.endswith("list.frames")
        if (is_file or failed) and len(failed) < failures:
            failed.append(name)
            raise LinkBroken("cut")

    middle.on_request = fail_from_the_first_file
    agent.send([Frame("x", {}, [bytes(2**15)])])
    with pytest.raises(LinkBroken) if failures > 1 else contextlib.nullcontext():
        assert notebook.receive().kind == "x"
    assert failed
    assert middle.passes_binary_files


def test_a_handshake_of_the_first_release_asks_for_text():
    first = json.dumps({"version": 1, "attachment": "0" * 16, "certificate": ""})
    assert Handshake.decode(first.encode()).files == TEXT_FILES


def test_files_stay_bounded_while_the_notebook_is_not_reading(connect, middle):
    notebook, agent = connect()
    block, sent = os.urandom(2**20), []
    held = (listener.BINARY_CAPACITY.window_bytes + HELD_BYTES) // len(block)

    def flood():
        for number in range(held + 20):
            agent.send([Frame("x", {}, [block])])
            sent.append(number)

    threading.Thread(target=flood, daemon=True).start()
    wait_until(lambda: len(sent) >= held - 8)
    time.sleep(1)
    assert len(sent) <= held + 1
    assert all(notebook.receive().buffers == [block] for _ in range(held + 20))
    wait_until(lambda: [path.name[-11:] for path in middle.folder.iterdir()] == ["list.frames"])
    assert next(middle.folder.iterdir()).stat().st_size < 50_000


@pytest.mark.usefixtures("either_encryption")
def test_nothing_crosses_in_clear_text(connect, middle):
    notebook, agent = connect()
    for sender, receiver in ((notebook, agent), (agent, notebook)):
        for text in ("marker" * 10, "marker" * 10_000):
            sender.send([Frame("x", {"text": text})])
            assert receiver.receive().body == {"text": text}
    records = [record for body in middle.bodies for _, record in decode_lines(body, 0)]
    assert records
    assert not any(b"marker" in each or b"PRIVATE KEY" in each for each in middle.bodies + records)


@pytest.mark.usefixtures("either_encryption")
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
@pytest.mark.usefixtures("either_encryption")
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
    wake_ups = WakeUps(on_read=lambda: woken.put(None), on_write=bool)
    draft, file = tmp_path / "draft", tmp_path / "list"
    for _ in range(2):
        draft.write_text("")
        wake_ups.watch_reads(draft)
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


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_the_dashboards_log_alone_wakes_the_agent(middle, monkeypatch):
    monkeypatch.setattr(WakeUps, "watch_reads", lambda self, file: None)
    log, store = middle.folder / "dashboard.log", middle.put_package
    log.touch()

    def store_and_log(name, *pieces):
        store(name, *pieces)
        with log.open("a") as file:
            file.write(f"'PUT /api/packages/gcs/{name} HTTP/1.1' 200\n")

    middle.put_package = store_and_log
    never = dict.fromkeys(["fastest", "streaming", "slowest"], 600)
    agents_end = listener.DashboardListener(
        middle, middle.folder, NAMES, dataclasses.replace(listener.PACE, **never)
    )
    notebook = dial.dial(middle, "node", NAMES, check_job=bool, seconds=20)
    agent = agents_end.accept()
    for number in range(5):
        notebook.send([Frame("up", {"n": number})])
        assert agent.receive().body == {"n": number}
    notebook.close()
    agents_end.close()


def test_only_this_sessions_new_uploads_are_news(tmp_path):
    ours, theirs = (f"PUT /api/packages/gcs/{each.source}\n" for each in (NAMES, Names.of("other")))
    assert not UploadLog(tmp_path, NAMES).has_news()
    (tmp_path / "dashboard.log").write_text(ours)
    log = UploadLog(tmp_path, NAMES)
    # The last is a log that has been cut back.
    for text, is_news in ((ours + theirs, False), (ours + theirs + ours, True), (ours, True)):
        log.path.write_text(text)
        assert log.has_news() == is_news
        assert not log.has_news()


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
        Handshake("0" * 16, "", "no number").encode(),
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


@given(
    size=st.integers(1, 300) | st.integers(2**16 - 300, 2**16) | st.integers(2**17 - 300, 2**17),
    binary=st.booleans(),
    old_ray=st.booleans(),
    cut=st.integers(2, 400),
)
def test_a_records_file_is_read_from_old_and_new_ray_unless_it_is_cut(size, binary, old_ray, cut):
    record = random.Random(size).randbytes(size)
    pieces = encode_binary_file([record[:9], record[9:]]) if binary else [encode_line(1, record)]
    served = like_old_ray if old_ray else bytes
    assert decode_file(served(b"".join(pieces)), 1) == record
    with pytest.raises(LinkBroken, match="cut short"):
        decode_file(served(b"".join(pieces)[:-cut]), 1)
