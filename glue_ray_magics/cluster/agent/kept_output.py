"""One cell's output as a page would hold it now, within a bound."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from glue_ray_magics.link.displays import display_id_of
from glue_ray_magics.link.messages import Message, pack

_ENTRY_OVERHEAD_BYTES = 300
_PROGRESS_BAR_BYTES = 8192
_OUTPUT_TYPES = ("stream", "display_data", "update_display_data", "execute_result", "error")
_REDRAWS_LINE = re.compile(r"\x08*\r[^\r\n]")


class Output(NamedTuple):
    """One message, without the headers that would outweigh a line of text."""

    type: str
    content: bytes
    display_id: str = ""


class KeptOutput:
    """`CellHistory` has one for each cell. Messages keep the numbers that the log gave them.

    What a page would no longer show is dropped at once: a display's earlier updates, the earlier
    states of a progress bar, and all before a `clear_output`. So a night's panel takes no room.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._outputs: OrderedDict[int, Output] = OrderedDict()
        self._updates: dict[str, int] = {}  # each display's latest
        self._open_line: tuple[int, str] | None = None  # text with no newline, and its stream
        self._cleared_at = 0
        self._clear_is_due = self._in_widget = False
        self._dropped = range(0)
        self.size = 0

    def add(self, number: int, message: Message) -> None:
        if message.type == "comm_msg":
            self._note_capture(message)
        elif message.type == "clear_output" and not self._in_widget:
            self._clear_is_due = True
            if not message.content().get("wait"):
                self._clear(number)
        elif message.type in _OUTPUT_TYPES:
            if self._clear_is_due and message.type != "update_display_data":
                self._clear(number)
            self._keep(number, message)

    def read(self, after: int) -> Iterator[tuple[int, Output]]:
        """Each display comes in its latest state."""
        # A reader that has shown nothing yet has nothing to clear.
        if 0 < after < self._cleared_at:
            yield self._cleared_at, Output("clear_output", pack({"wait": False}))
        newer = list(takewhile(lambda number: number > after, reversed(self._outputs)))
        for number in reversed(newer):
            output = self._outputs[number]
            if output.display_id in self._updates:
                latest = self._outputs[self._updates[output.display_id]]
                output = output._replace(content=latest.content)
            yield number, output

    def has_dropped(self, after: int, through: int) -> bool:
        return max(after + 1, self._dropped.start) < min(through + 1, self._dropped.stop)

    def _keep(self, number: int, message: Message) -> None:
        size = len(message.packed_content)
        if size > self._limit // 2:
            text = f"[An output of {size / 2**20:.0f} MB was too large for the session to keep.]\n"
            self._put(number, Output("stream", pack({"name": "stderr", "text": text})))
            return
        display_id = display_id_of(message) if message.type.endswith("display_data") else ""
        if display_id in self._updates:
            self._remove(self._updates[display_id])
        if message.type == "update_display_data":
            self._updates[display_id] = number
        else:
            self._drop_redrawn_line(number, message)
        self._put(number, Output(message.type, bytes(message.packed_content), display_id))

    def _drop_redrawn_line(self, number: int, message: Message) -> None:
        earlier, self._open_line = self._open_line, None
        if message.type != "stream" or len(message.packed_content) > _PROGRESS_BAR_BYTES:
            return
        content = message.content()
        if earlier and earlier[1] == content["name"] and _REDRAWS_LINE.match(content["text"]):
            self._remove(earlier[0])
        if "\n" not in content["text"] and _REDRAWS_LINE.match(content["text"]):
            self._open_line = number, content["name"]

    def _note_capture(self, message: Message) -> None:
        """While an Output widget names a request, `clear_output` is for that widget alone."""
        if len(message.packed_content) < _PROGRESS_BAR_BYTES:
            data = message.content().get("data")
            state = data.get("state") if isinstance(data, dict) else None
            if isinstance(state, dict) and "msg_id" in state:
                self._in_widget = bool(state["msg_id"])

    def _clear(self, number: int) -> None:
        self._outputs.clear()
        self._updates.clear()
        self._dropped, self.size = range(0), 0
        self._cleared_at, self._clear_is_due = number, False

    def _put(self, number: int, output: Output) -> None:
        self._outputs[number] = output
        self.size += _ENTRY_OVERHEAD_BYTES + len(output.content)
        while self.size > self._limit:
            oldest = next(iter(self._outputs))
            self._dropped = range(self._dropped.start or oldest, oldest + 1)
            self._remove(oldest)

    def _remove(self, number: int) -> None:
        if output := self._outputs.pop(number, None):
            self.size -= _ENTRY_OVERHEAD_BYTES + len(output.content)
            if self._updates.get(output.display_id) == number:
                del self._updates[output.display_id]
