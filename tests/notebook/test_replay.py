import pytest

from glue_ray_magics.link.messages import Message
from glue_ray_magics.notebook.replay import Replay

pytestmark = pytest.mark.no_ray


def replayed(messages):
    shown, pauses = [], []
    replay = Replay(shown.append, pauses.append)
    for kind, content in messages:
        replay.add(Message.create("iopub", kind, content, {}))
    replay.finish()
    return [(each.type, each.content()) for each in shown], sum(pauses)


def text(value, name="stdout"):
    return "stream", {"name": name, "text": value}


def display(kind, value):
    return kind, {"data": value, "transient": {"display_id": "panel"}}


def test_a_backlog_keeps_its_text_in_order_and_each_displays_last_state():
    updates = [display("update_display_data", step) for step in range(10_000)]
    shown, seconds = replayed([text("a"), *updates, text("b"), text("c", "stderr"), ("error", {})])
    assert shown == [text("ab"), text("c", "stderr"), ("error", {}), updates[-1]]
    assert seconds < 0.1


def test_an_update_never_overtakes_a_newer_display():
    newer = display("display_data", "new")
    assert replayed([display("update_display_data", "old"), newer])[0] == [newer]


def test_the_pace_stays_under_jupyters_limits():
    shown, seconds = replayed([text("x" * 1000)] * 5000)
    assert sum(len(content["text"]) for _, content in shown) == 5_000_000
    assert seconds > 5
    assert replayed([("clear_output", {})] * 3000)[1] > 3
