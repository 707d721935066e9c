"""The agent's parts that need no process: timeouts, batching, ordering, chatter and logs."""

import pytest

from glue_ray_magics.cluster.agent.lifetime import Lifetime
from glue_ray_magics.cluster.agent.open_requests import OpenRequests
from glue_ray_magics.cluster.agent.stream_batcher import StreamBatcher
from glue_ray_magics.cluster.chatter import is_chatter
from glue_ray_magics.common import session_log
from glue_ray_magics.link.messages import Message
from glue_ray_magics.link.spec import SessionSpec

pytestmark = pytest.mark.no_ray


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize(
    ("settings", "minutes", "named"),
    [
        ({}, 60, "%idle_timeout of 60"),
        ({"keep": True}, 720, "%idle_timeout of 720"),
        ({"keep": True, "idle_timeout": 0.5}, 0.5, "%idle_timeout of 0.5"),
        ({"idle_timeout": 10**6}, 2880, "%timeout of 2880"),
    ],
)
def test_timeouts(settings, minutes, named):
    clock = Clock()
    lifetime = Lifetime(SessionSpec("id", **settings), clock)
    clock.now += 60 * minutes - 1
    assert lifetime.check() is None
    clock.now += 1
    assert named in lifetime.check().reason


def stream(text, name="stdout", cell="a"):
    return Message.create("iopub", "stream", {"name": name, "text": text}, {"msg_id": cell})


def test_a_flood_is_joined_but_never_across_streams_cells_or_displays():
    sent = []
    batcher = StreamBatcher(sent.append, Clock())
    batcher.add(stream("lone"))
    assert len(sent) == 1
    display = Message.create("iopub", "display_data", {"text": "|"}, {"msg_id": "a"})
    for message in (stream("1"), stream("2"), stream("3", "stderr"), stream("4"), display):
        batcher.add(message)
    for message in (stream("5"), stream("6", cell="b")):
        batcher.add(message)
    batcher.flush()
    assert [each.content()["text"] for each in sent] == ["lone", "12", "3", "4", "|", "5", "6"]


def open_cell(clock=None):
    sent = []
    requests = OpenRequests(sent.append, clock or Clock())
    request = Message.create("shell", "execute_request", {}, {})
    requests.add(request)
    endings = {
        "reply": Message.create("shell", "execute_reply", {"status": "ok"}, request.header),
        "idle": Message.create("iopub", "status", {"execution_state": "idle"}, request.header),
        "output": stream("text", cell=request.id),
    }
    return requests, sent, endings


@pytest.mark.parametrize("order", ["reply output idle", "output idle reply", "output reply idle"])
def test_a_cell_ends_with_its_reply_and_then_idle(order):
    requests, sent, endings = open_cell()
    for name in order.split():
        assert requests.running_cell()
        requests.on_message(endings[name])
    assert [each.type for each in sent] == ["stream", "execute_reply", "status"]
    assert not requests.running_cell()


def test_a_request_that_the_kernel_drops_fails_instead_of_hanging():
    clock = Clock()
    requests, sent, endings = open_cell(clock)
    requests.on_message(endings["idle"])
    requests.fail_unanswered()
    assert sent == []
    clock.now += 60
    requests.fail_unanswered()
    assert [each.type for each in sent] == ["error", "execute_reply", "status"]
    assert sent[1].content()["status"] == "error"


@pytest.mark.parametrize(
    ("line", "chatter"),
    [
        ("I0000 00:00:1798173975.05   4021 port.cc:153] oneDNN custom operations are on.", True),
        ("2024-01-02 03:04:05.678: I tensorflow/core/util/port.cc:110] oneDNN", True),
        ("2024-01-02 03:04:05,678\tINFO worker.py:1 -- Connected to Ray cluster.", True),
        ("2024-01-02 03:04:05,678\tERROR worker.py:1 -- Unhandled error", False),
        ("E0000 00:00:1798173975.05   4021 allocator.cc:9] out of memory", False),
        ("W0000 dataset.cc:1] ... does not implement the AsGraphDefInternal() method needed", True),
        ("/job:worker/replica:0/task:1", True),
        ("/job:worker/replica:0/task:1 is unreachable", False),
        ("WARNING util.py:9 -- Truncating long operator name to 100 characters.", True),
        ("E0000 util.cc:1] ... Falling back to the default Eigen-based implementation if", True),
        ("INFO: my own progress", False),
        ("Traceback (most recent call last):", False),
    ],
)
def test_chatter(line, chatter):
    assert is_chatter(line) is chatter


def test_the_session_log_is_bounded_and_holds_no_password(tmp_path, monkeypatch):
    monkeypatch.setattr(session_log, "FILE_BYTES", 1000)
    log = session_log.SessionLog(tmp_path)
    for number in range(500):
        log.write(f"{number} https://me:hunter2@example.org/simple")
    assert 1000 <= len(log.read()) < 2200
    assert log.read().splitlines()[-1].startswith("499 ")
    assert "hunter2" not in log.read()
