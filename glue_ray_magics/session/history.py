"""Reads a session's recent cells and their output, and words how they ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from glue_ray_magics.link.calls import Caller
from glue_ray_magics.link.errors import NoSessionError, NotSupportedError
from glue_ray_magics.link.frames import Bytes
from glue_ray_magics.link.history_calls import (
    CELL_OUTPUT,
    CELLS,
    KEPT_BYTES_PER_CELL,
    CellState,
    CellSummary,
    OutputArguments,
)
from glue_ray_magics.link.messages import Message, new_header
from glue_ray_magics.session.durations import duration

_NO_HISTORY = (
    "An earlier release of glue-ray-magics started this session, so it keeps no cell's output. "
    "%reconnect shows only what no notebook kernel has received."
)
_CELL_HEADINGS = ("Cell", "State", "Began", "Ran for", "Code")

_GAP = (
    "[Output is missing here: the session keeps the last "
    f"{KEPT_BYTES_PER_CELL // 2**20} MB of a cell's.]"
)
_WAIT_SECONDS = 1.0
_PAUSE_SECONDS = 0.2


@dataclass
class Page:
    """The next of a cell's output, and the cell's state after it."""

    cell: CellSummary
    messages: list[Message]


def recent_cells(agent: Caller) -> list[CellSummary]:
    """Oldest first."""
    try:
        return CELLS.ask(agent, {})
    except NotSupportedError:
        raise NotSupportedError(_NO_HISTORY) from None


def chosen_cell(agent: Caller, number: int | None) -> int:
    """That number, or else the latest cell's."""
    if cells := recent_cells(agent):
        return cells[-1]["number"] if number is None else number
    raise NoSessionError("The session has run no cell yet.")


def confirmed_output(agent: Caller, cell: CellSummary) -> list[Message]:
    """What earlier notebooks have received of a cell, under a heading. The log has the rest."""
    pages = read_output(agent, cell["number"], only_confirmed=True)
    return [remark(heading(cell), cell), *(each for page in pages for each in page.messages)]


def read_output(
    agent: Caller,
    number: int,
    *,
    follow: Callable[[], bool] = lambda: False,
    past_its_end: bool = False,
    only_confirmed: bool = False,
) -> Iterator[Page]:
    """At least one page. While `follow()` they come, perhaps empty, until the cell has ended.

    `past_its_end` is for a cell that may go on: one with a magic of ours in it runs in parts.
    """
    asked = OutputArguments(cell=number, after=0, only_confirmed=only_confirmed, wait=0.0)
    while True:
        is_following = follow()  # asked first, so that a last look comes after it says no
        answer, contents = CELL_OUTPUT.ask_with_buffers(agent, asked)
        cell = answer["cell"]
        messages = [_message(kind, each, cell) for kind, each in zip(answer["types"], contents)]
        if answer["follows_gap"]:
            # A clear comes first if at all, and would take the mark with it.
            messages.insert(answer["types"][:1].count("clear_output"), remark(_GAP, cell))
        yield Page(cell, messages)
        asked["after"] = answer["through"]
        if answer["is_last"]:
            if not (is_following and (past_its_end or cell["state"] == CellState.RUNNING)):
                return
            asked["wait"] = _WAIT_SECONDS
            time.sleep(_PAUSE_SECONDS)


def _message(kind: str, content: Bytes, cell: CellSummary) -> Message:
    message = Message("iopub", new_header(kind), {"msg_id": cell["request_id"]}, content)
    if kind != "execute_result":
        return message
    # It is not the value of the cell that shows it again.
    value = message.content()
    value.pop("execution_count", None)
    return Message.create("iopub", "display_data", value, message.parent)


def remark(line: str, cell: CellSummary) -> Message:
    """A line of ours among the cell's messages."""
    content = {"name": "stderr", "text": f"{line}\n"}
    return Message.create("iopub", "stream", content, {"msg_id": cell["request_id"]})


def heading(cell: CellSummary) -> str:
    return f"Cell {cell['number']} began {duration(cell['age'])} ago: {cell['title']}"


def ending(cell: CellSummary) -> str:
    name, ran = f"Cell {cell['number']}", duration(cell["seconds"])
    if cell["state"] == CellState.RUNNING:
        return f"{name} is still running, after {ran}."
    verb = "was interrupted" if cell["state"] == CellState.INTERRUPTED else cell["state"]
    cause = f": {cell['error']}" if cell["error"] else "."
    since = cell["age"] - cell["seconds"]
    when = f"{duration(since)} ago" if since >= 1 else "just now"
    return f"{name} {verb} {when}, after {ran}{cause}"


def cell_rows(cells: Sequence[CellSummary]) -> list[tuple[str, ...]]:
    """The first holds the headings."""
    rows = [
        (
            str(cell["number"]),
            cell["state"],
            f"{duration(cell['age'])} ago",
            duration(cell["seconds"]),
            cell["title"],
        )
        for cell in cells
    ]
    return [_CELL_HEADINGS, *rows]
