"""The calls that read a session's recent cells and their output. They need no attachment."""

from __future__ import annotations

from typing import TypedDict

from glue_ray_magics.common.wire_name import WireName
from glue_ray_magics.link.calls import Call, Method, NoArguments

# What an agent keeps. The oldest cell, or the oldest output of one cell, goes first.
KEPT_CELLS = 100
KEPT_BYTES = 32 * 2**20
KEPT_BYTES_PER_CELL = 16 * 2**20


class CellState(WireName):
    """A cell runs, and then is one of the other three."""

    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class CellSummary(TypedDict):
    """One cell that the session ran. Its times are spans, since the two sides' clocks differ."""

    number: int  # counted by the session; a notebook's own count starts again with its kernel
    request_id: str
    title: str  # how its code begins
    state: str
    error: str  # the exception's name, and how its message begins
    age: float  # seconds since it began
    seconds: float  # how long it ran


class OutputArguments(TypedDict):
    """Which part of a cell's output to give."""

    cell: int
    after: int  # 0, or `through` of the page before
    # Leave out what no notebook has confirmed, for one that is about to get that from the log.
    only_confirmed: bool
    wait: float  # how many seconds to wait for more from a running cell


class OutputPage(TypedDict):
    """Some of a cell's output messages. Their contents are the answer's buffers."""

    cell: CellSummary
    types: list[str]
    through: int
    follows_gap: bool  # output before these has been dropped
    is_last: bool  # there is no more for now


CELLS = Call[NoArguments, list[CellSummary]](Method.CELLS)
CELL_OUTPUT = Call[OutputArguments, OutputPage](Method.CELL_OUTPUT)
