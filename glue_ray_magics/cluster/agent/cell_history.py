"""The session's recent cells, with their output and how they ended.

The message log forgets what a notebook kernel has confirmed, but that kernel may have had no page
to show it on. This history is in memory only, and its bounds are in link/history_calls.py.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from glue_ray_magics.cluster.agent.kept_output import KeptOutput
from glue_ray_magics.cluster.agent.message_log import number_of
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.link.frame_kinds import Kind
from glue_ray_magics.link.frames import Bytes, Frame
from glue_ray_magics.link.history_calls import (
    KEPT_BYTES,
    KEPT_BYTES_PER_CELL,
    KEPT_CELLS,
    CellState,
    CellSummary,
    OutputPage,
)
from glue_ray_magics.link.messages import Mark, Message

_PAGE_BYTES = 2**19
_PARSED_CODE_BYTES = 2**18
_TITLE_CHARACTERS = 60
_ERROR_CHARACTERS = 200


@dataclass
class _Cell:
    """One of the user's cells. Our magics may have split it into several requests with one id."""

    number: int
    request_id: str
    title: str
    began: float
    output: KeptOutput
    ended: float | None = None
    state: CellState = CellState.RUNNING
    error: str = ""
    newest: int = 0  # the number of its latest message


class CellHistory:
    """The agent tells it of requests and of the log's messages, and answers calls from it."""

    def __init__(
        self,
        total_bytes: int = KEPT_BYTES,
        cell_bytes: int = KEPT_BYTES_PER_CELL,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._total_limit = total_bytes
        self._cell_limit = cell_bytes
        self._clock = clock
        self._changed = threading.Condition()
        self._cells: OrderedDict[str, _Cell] = OrderedDict()
        self._numbers = itertools.count(1)
        self._size = 0

    def on_request(self, request: Message) -> None:
        if request.type != "execute_request" or Mark.EXECUTION_COUNT not in request.metadata:
            return
        with self._changed:
            if cell := self._cells.get(request.id):
                cell.state, cell.ended = CellState.RUNNING, None
                return
            output = KeptOutput(self._cell_limit)
            number = next(self._numbers)
            self._cells[request.id] = _Cell(
                number, request.id, _title(request), self._clock(), output
            )
            self._forget_oldest()

    def on_entry(self, frame: Frame) -> None:
        if frame.kind == Kind.MESSAGE:
            # A cell can publish any content, and a malformed one must not end the session.
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                self._on_message(number_of(frame), Message.from_frame(frame))

    def _on_message(self, number: int, message: Message) -> None:
        with self._changed:
            if not (cell := self._cells.get(message.parent_id)):
                return
            cell.newest = number
            self._changed.notify_all()
            if message.type == "execute_reply":
                cell.ended = self._clock()
                cell.state, cell.error = _outcome(message)
            elif message.channel == "iopub":
                before = cell.output.size
                cell.output.add(number, message)
                self._size += cell.output.size - before
                self._forget_oldest()

    def cells(self) -> list[CellSummary]:
        """Oldest first."""
        with self._changed:
            return [self._summary(cell) for cell in self._cells.values()]

    def latest(self) -> CellSummary | None:
        with self._changed:
            return self._summary(next(reversed(self._cells.values()))) if self._cells else None

    def read(
        self, number: int, after: int, *, through: int | None = None, wait: float = 0.0
    ) -> tuple[OutputPage, Sequence[Bytes]]:
        """The next of a cell's messages whose numbers are above `after` and up to `through`."""
        with self._changed:
            cell = self._find(number)
            self._changed.wait_for(lambda: cell.newest > after or cell.ended is not None, wait)
            through = cell.newest if through is None else min(through, cell.newest)
            types, contents = [], []
            size, last, is_last = 0, after, True
            for each, output in cell.output.read(after):
                if each > through:
                    break
                if size >= _PAGE_BYTES and each > last:
                    through, is_last = last, False
                    break
                types.append(output.type)
                contents.append(output.content)
                size, last = size + len(output.content) + len(output.type), each
            page = OutputPage(
                cell=self._summary(cell),
                types=types,
                through=max(after, through),
                follows_gap=cell.output.has_dropped(after, through),
                is_last=is_last,
            )
            return page, contents

    def _find(self, number: int) -> _Cell:
        numbered = {cell.number: cell for cell in self._cells.values()}
        if number not in numbered:
            kept = f"cells {min(numbered)} to {max(numbered)}" if numbered else "none yet"
            raise SettingError(f"The session has no cell {number}; it has {kept}.")
        return numbered[number]

    def _forget_oldest(self) -> None:
        while len(self._cells) > KEPT_CELLS or self._size > self._total_limit:
            self._size -= self._cells.popitem(last=False)[1].output.size

    def _summary(self, cell: _Cell) -> CellSummary:
        now = self._clock()
        return CellSummary(
            number=cell.number,
            request_id=cell.request_id,
            title=cell.title,
            state=cell.state.value,
            error=cell.error,
            age=now - cell.began,
            seconds=(now if cell.ended is None else cell.ended) - cell.began,
        )


def _title(request: Message) -> str:
    size = len(request.packed_content)
    if size > _PARSED_CODE_BYTES:  # reading it here would delay the cell
        return f"({size / 2**20:.1f} MB of code)"
    lines = (line.strip() for line in request.content()["code"].splitlines())
    code = "; ".join(line for line in lines if line and not line.startswith("#"))
    return _shortened(code, _TITLE_CHARACTERS)


def _outcome(reply: Message) -> tuple[CellState, str]:
    content = reply.content()
    if content.get("status") == "ok":
        return CellState.FINISHED, ""
    name, text = content.get("ename", ""), str(content.get("evalue", "")).strip()
    if name == "KeyboardInterrupt":
        return CellState.INTERRUPTED, ""
    line = ": ".join(filter(None, (name, text.partition("\n")[0])))
    return CellState.FAILED, _shortened(line, _ERROR_CHARACTERS)


def _shortened(text: str, length: int) -> str:
    # Masked before it is cut: half a URL no longer shows which part is its password.
    text = redact(text[: length + 1000])
    return text if len(text) <= length else f"{text[: length - 3]}..."
