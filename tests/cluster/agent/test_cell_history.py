"""What the agent keeps of a cell draws the same page as the cell did."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glue_ray_magics.cluster.agent.cell_history import CellHistory
from glue_ray_magics.link.calls import Answer
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.link.frame_kinds import ENTRY_NUMBER
from glue_ray_magics.link.history_calls import KEPT_CELLS
from glue_ray_magics.link.messages import Mark, Message
from glue_ray_magics.session.history import ending, read_output

pytestmark = pytest.mark.no_ray


class Agent:
    """Feeds a history as the agent does, and answers the notebook's call from it."""

    def __init__(self, **limits):
        self.now = 0.0
        self.history = CellHistory(**limits, clock=lambda: self.now)
        self._numbers = itertools.count(1)

    def begin(self, code="work()"):
        self.request = Message.create("shell", "execute_request", {"code": code}, {})
        self.request.metadata = {Mark.EXECUTION_COUNT: 1}
        self.history.on_request(self.request)

    def add(self, kind, content):
        channel = "shell" if kind == "execute_reply" else "iopub"
        frame = Message.create(channel, kind, content, self.request.header).to_frame()
        frame.body[ENTRY_NUMBER] = next(self._numbers)
        self.history.on_entry(frame)

    def call(self, method, arguments, buffers):
        return Answer(*self.history.read(arguments["cell"], arguments["after"]))

    def outputs(self, number=1):
        return [each for page in read_output(self, number) for each in plain(page)]


def plain(page):
    return [(each.type, each.content()) for each in page.messages]


def text(value, name="stdout"):
    return "stream", {"name": name, "text": value}


def display(kind, name, value):
    return kind, {"data": value, "transient": {"display_id": name}}


def drawn(messages):
    """The outputs that a front end is left with. Redrawn lines are all equally long here."""
    outputs, clear_is_due = [], False
    for kind, content in messages:
        if kind == "clear_output":
            clear_is_due = content["wait"]
            outputs = outputs if clear_is_due else []
            continue
        if clear_is_due and kind != "update_display_data":
            outputs, clear_is_due = [], False
        name = content.get("name") or content["transient"]["display_id"]
        if kind == "stream":
            earlier = outputs.pop()[1] if outputs and outputs[-1][0] == name else ""
            outputs.append((name, re.sub(r"[^\n]*\r", "", earlier + content["text"])))
            continue
        outputs = [(each, content["data"] if each == name else old) for each, old in outputs]
        outputs += [(name, content["data"])] * (kind == "display_data")
    return outputs


messages = st.one_of(
    st.builds(
        text,
        st.sampled_from(["line\n", "\r1/3", "\r2/3", "\r3/3\n", "\n"]),
        st.sampled_from(["stdout", "stdout", "stderr"]),
    ),
    st.builds(
        display,
        st.sampled_from(["display_data", "update_display_data", "update_display_data"]),
        st.sampled_from("ab"),
        st.integers(0, 99),
    ),
    st.tuples(st.just("clear_output"), st.fixed_dictionaries({"wait": st.booleans()})),
)


@given(st.lists(st.tuples(messages, st.booleans()), max_size=30))
def test_reading_at_the_end_or_along_the_way_draws_what_the_cell_drew(steps):
    agent = Agent()
    agent.begin()
    followed, after = [], 0
    for message, reads_now in [*steps, (text("end\n"), True)]:
        agent.add(*message)
        if reads_now:
            page, contents = agent.history.read(1, after)
            after = page["through"]
            followed += [
                (kind, Message("iopub", {}, {}, content).content())
                for kind, content in zip(page["types"], contents)
            ]
    expected = drawn([*(message for message, _ in steps), text("end\n")])
    assert drawn(agent.outputs()) == expected
    assert drawn(followed) == expected


def test_a_long_fits_panel_and_bars_leave_room_for_its_first_line():
    agent = Agent(cell_bytes=5000)
    agent.begin()
    agent.add(*text("first\n"))
    agent.add(*display("display_data", "panel", 0))
    for step in range(2000):
        agent.add(*display("update_display_data", "panel", step))
        agent.add(*text(f"\b\b\r{step}"))
    assert drawn(agent.outputs()) == [("stdout", "first\n"), ("panel", 1999), ("stdout", "1999")]


def test_output_past_the_limit_is_marked_where_it_is_missing():
    agent = Agent(cell_bytes=4 * 2**20)
    agent.begin()
    for number in range(50):
        agent.add(*text(f"{number:<100000}\n"))
    agent.add(*text("x" * 3 * 2**20))
    gap, *kept, large = [content["text"] for _, content in agent.outputs()]
    assert "Output is missing here" in gap
    assert list(map(int, kept)) == list(range(9, 50))
    assert "3 MB was too large" in large


def test_an_output_widgets_clear_leaves_the_cells_own_output():
    agent = Agent()
    agent.begin()
    agent.add(*text("kept\n"))
    agent.add("comm_msg", {"data": {"state": {"msg_id": agent.request.id}}})
    agent.add("clear_output", {"wait": False})
    assert agent.outputs() == [text("kept\n")]


def test_the_oldest_cells_go_first_and_asking_for_one_says_which_are_left():
    agent = Agent(total_bytes=50_000)
    for _ in range(KEPT_CELLS + 5):
        agent.begin()
    with pytest.raises(SettingError, match="no cell 5; it has cells 6 to 105"):
        agent.outputs(5)
    for _ in range(3):
        agent.begin()
        agent.add(*text("x" * 20_000))
    assert [cell["number"] for cell in agent.history.cells()] == [107, 108]


def test_an_ending_is_one_line_with_no_password_and_malformed_output_does_no_harm():
    agent = Agent()
    agent.begin("# load\nread('https://me:hunter2@host/data')")
    agent.add("stream", {"no": "text"})
    agent.add("display_data", {"transient": "display_id"})
    agent.now = 7200
    failure = {"ename": "OSError", "evalue": "https://me:hunter2@host is down\nmore"}
    agent.add("execute_reply", {"status": "error", **failure})
    agent.now += 600
    cell = agent.history.latest()
    assert cell["title"] == "read('https://****@host/data')"
    assert ending(cell) == (
        "Cell 1 failed 10 min ago, after 2 h 0 min: OSError: https://****@host is down"
    )
