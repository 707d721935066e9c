"""`glue-ray output`: a cell's output as text in a terminal."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterable

from glue_ray_magics.link.displays import display_id_of
from glue_ray_magics.link.history_calls import CellSummary
from glue_ray_magics.link.messages import Message
from glue_ray_magics.session.history import Page, ending, heading

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_REPRINT_SECONDS = 5.0


class Terminal:
    """Prints messages. A display that updates is printed anew, at most every few seconds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._printed: dict[str, tuple[str, float]] = {}  # by display: its text, and when
        self._held: dict[str, str] = {}
        self._mid_line = False

    def show(self, message: Message) -> None:
        content = message.content()
        if message.type == "stream":
            self._write(content["text"])
        elif message.type == "error":
            self.print_updates(everything=True)
            lines = content["traceback"] or [f"{content['ename']}: {content['evalue']}"]
            self._write_lines("\n".join(lines))
        elif message.type == "update_display_data":
            self._held[display_id_of(message)] = _as_text(content["data"])
        elif "data" in content:
            self._print_display(display_id_of(message), _as_text(content["data"]))

    def print_updates(self, *, everything: bool = False) -> None:
        for display_id, text in list(self._held.items()):
            printed, moment = self._printed.get(display_id, (None, -_REPRINT_SECONDS))
            if text == printed:
                del self._held[display_id]
            elif everything or self._clock() - moment >= _REPRINT_SECONDS:
                self._print_display(display_id, text)

    def say(self, line: str) -> None:
        """Our own lines go to standard error, so that the output alone can be saved."""
        self._write("\n" * self._mid_line)
        print(line, file=sys.stderr, flush=True)

    def _print_display(self, display_id: str, text: str) -> None:
        self._held.pop(display_id, None)
        self._printed[display_id] = text, self._clock()
        self._write_lines(text)

    def _write_lines(self, text: str) -> None:
        self._write("\n" * self._mid_line + text.rstrip("\n") + "\n")

    def _write(self, text: str) -> None:
        if text:
            self._mid_line = not text.endswith("\n")
            print(text if sys.stdout.isatty() else _COLOUR.sub("", text), end="", flush=True)


def print_output(pages: Iterable[Page]) -> CellSummary:
    """Returns the cell's last state."""
    terminal = Terminal()
    for index, page in enumerate(pages):
        if not index:
            terminal.say(heading(page.cell))
        for message in page.messages:
            terminal.show(message)
        terminal.print_updates()
    terminal.print_updates(everything=True)
    terminal.say(ending(page.cell))
    return page.cell


def collect_output(pages: Iterable[Page]) -> tuple[CellSummary, list[dict[str, object]]]:
    """The cell's last state, and its messages as plain data."""
    outputs: list[dict[str, object]] = []
    for page in pages:
        outputs += [{"type": each.type, "content": each.content()} for each in page.messages]
    return page.cell, outputs


def _as_text(data: dict[str, object]) -> str:
    return str(data.get("text/plain", f"[{', '.join(data)}]"))
