"""One display per cell that holds the cluster's progress bars, redrawn in place."""

from __future__ import annotations

import threading
import time
import uuid
from typing import Any

from glue_ray_magics.cluster.kernel.output.cell_output import CellOutput

_REDRAW_SECONDS = 0.25
_MOST_LINES = 16
_FINISHED_LINES_KEPT = 4
_BAR_WIDTH = 20


class ProgressBoard:
    """`WorkerOutput` gives it the bars' states, and has it drawn a few times a second."""

    def __init__(self, output: CellOutput) -> None:
        self._output = output
        self._lock = threading.RLock()
        self._lines: dict[str, str] = {}
        self._finished: list[str] = []
        self._display_id: str | None = None
        self._drawn = ""
        self._drawn_at = 0.0
        self._in_use = threading.Event()

    def set_line(self, key: str, text: str) -> None:
        with self._lock:
            self._lines[key] = text
            self._in_use.set()

    def remove(self, key: str) -> None:
        with self._lock:
            self._lines.pop(key, None)

    def set_bar(self, bar: dict[str, Any], label: str = "") -> None:
        """Take the state of a tqdm_ray bar."""
        text = f"{label} {format_bar(bar)}".strip()
        with self._lock:
            self._in_use.set()
            if not bar["closed"]:
                self._lines[bar["uuid"]] = text
                return
            self._lines.pop(bar["uuid"], None)
            # Nested bars, such as those of Ray Data's operators, go when they are done.
            if not bar["pos"] and text not in self._finished:
                self._finished = [*self._finished, text][-_FINISHED_LINES_KEPT:]

    def wait_until_in_use(self) -> None:
        self._in_use.wait()

    def draw(self) -> None:
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._draw()

    def end_cell(self) -> None:
        with self._lock:
            self._draw()
            self._lines, self._finished, self._display_id, self._drawn = {}, [], None, ""
            self._in_use.clear()

    def _draw(self) -> None:
        with self._lock:
            lines = [*self._finished, *self._lines.values()]
            if len(lines) > _MOST_LINES:
                lines[_MOST_LINES:] = [f"... and {len(lines) - _MOST_LINES} more"]
            text = "\n".join(lines)
            if text != self._drawn:
                update = self._display_id is not None
                self._display_id = self._display_id or uuid.uuid4().hex
                self._output.show(self._display_id, text, update=update)
                self._drawn, self._drawn_at = text, time.monotonic()


def format_bar(bar: dict[str, Any]) -> str:
    done, total, unit = bar["x"], bar["total"], str(bar.get("unit", "it")).strip()
    title = " ".join(str(bar["desc"] or "").split())
    if not total:
        return f"{title} {done:,} {unit}"
    filled = round(_BAR_WIDTH * min(done / total, 1))
    return f"{title} |{'█' * filled:<{_BAR_WIDTH}}| {done:,}/{total:,} {unit}"
