"""Where the workers' output appears: a notebook cell, or a script's terminal."""

from __future__ import annotations

import collections
import sys
import time
import uuid
from typing import Any

from glue_ray_magics.train.core.messages import JupyterMessage
from glue_ray_magics.train.driver.panel import Panel
from glue_ray_magics.train.driver.widgets import Receiver, Widgets
from glue_ray_magics.train.errors import name_ranks

_REDRAW_SECONDS = 0.25
# How long another rank's line waits for rank 0 to print the same.
_PATIENCE_SECONDS = 5.0
_REMEMBERED_LINES = 100_000


def notebook_shell() -> Any:
    """IPython's shell if this process is a Jupyter kernel, or else None."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


class Screen:
    """The output of one cell. The runner makes it, and the supervisor writes to it."""

    def __init__(self, widgets: Widgets | None = None) -> None:
        self._shell = shell = notebook_shell()
        self._publisher = shell.display_pub if shell else None
        self._widgets = widgets or Widgets()
        self._panels: dict[int, tuple[Panel, str, float, int]] = {}
        self._clears_next = False
        # Given the front end's messages for the widgets that are opened from now on.
        self.to_workers: Receiver = lambda message: None

    @property
    def request_id(self) -> str:
        return str(self._shell.get_parent().get("msg_id", "")) if self._shell else ""

    @property
    def figure_options(self) -> dict[str, Any]:
        return dict(self._shell.config.get("InlineBackend", {})) if self._shell else {}

    def write(self, stream: str, text: str) -> None:
        self._before_output()
        getattr(sys, stream).write(text)

    def notice(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def publish(self, message: JupyterMessage) -> None:
        """Displays go through the shell's publisher, so that %%capture sees them."""
        kind, content = message.kind, message.content
        if self._publisher is None:
            print(content["data"]["text/plain"])
        elif kind in ("display_data", "update_display_data"):
            if kind == "display_data":
                self._before_output()
            self._publisher.publish(**content, update=kind == "update_display_data")
        elif kind == "clear_output":
            self._publisher.clear_output(content["wait"])
            self._clears_next |= not self._widgets.capturing
            if not content["wait"]:
                self._before_output()
        else:
            # An `Output` widget takes what comes between two of its messages.
            sys.stdout.flush()
            sys.stderr.flush()
            if kind.startswith("comm_"):
                self._widgets.publish(message, self.to_workers)
            else:
                kernel = self._shell.kernel
                kernel.session.send(kernel.iopub_socket, kind, content, self._shell.get_parent())

    def _before_output(self) -> None:
        """A panel that is cleared away, as by a callback that plots, must be displayed anew."""
        if self._clears_next:
            self._clears_next = False
            self._panels.clear()

    def draw(self, panel: Panel) -> None:
        """One live output in a notebook; elsewhere, a line for each finished epoch."""
        if not panel.fit.visible:
            return
        _, name, drawn, printed = self._panels.get(id(panel), (panel, "", 0.0, 0))
        if self._publisher is None:
            if len(panel.epochs) > printed:
                notes = [] if printed else panel.notes
                print(panel.line(), *notes, sep="\n", flush=True)
            if panel.outcome and panel.advice:
                print(*panel.advice, sep="\n", flush=True)
        elif panel.outcome or not name or time.monotonic() - drawn > _REDRAW_SECONDS:
            is_update, name, drawn = bool(name), name or uuid.uuid4().hex, time.monotonic()
            bundle = {"text/plain": panel.text(), "text/html": panel.html()}
            self._publisher.publish(bundle, transient={"display_id": name}, update=is_update)
        self._panels[id(panel)] = panel, name, drawn, len(panel.epochs)


class RankOutput:
    """Shows rank 0's text as it comes, and another rank's lines where rank 0 printed none alike."""

    def __init__(self, screen: Screen, stream: str, size: int) -> None:
        self._screen = screen
        self._stream = stream
        self._partial = [""] * size
        self._chief: collections.OrderedDict[str, None] = collections.OrderedDict()
        self._counts = [0] * size
        self._held: list[collections.deque[tuple[int, float, str]]] = [
            collections.deque() for _ in range(size)
        ]
        self._mid_line = False

    def add(self, rank: int, text: str) -> None:
        if rank == 0 and text:
            self._screen.write(self._stream, text)
            self._mid_line = not text.endswith("\n")
        *lines, rest = (self._partial[rank] + text).split("\n")
        # Of a progress bar that redraws itself, only the last state counts.
        self._partial[rank] = rest[rest.rstrip("\r").rfind("\r") + 1 :]
        for line in lines:
            self._add_line(rank, line.rstrip("\r").rpartition("\r")[2])

    def _add_line(self, rank: int, line: str) -> None:
        self._counts[rank] += 1
        if rank:
            self._held[rank].append((self._counts[rank], time.monotonic(), line))
            return
        self._chief[line] = None
        self._chief.move_to_end(line)
        if len(self._chief) > _REMEMBERED_LINES:
            self._chief.popitem(last=False)

    def release(self, everything: bool = False) -> None:
        if everything:
            for rank, rest in enumerate(self._partial):
                if rest:
                    self._add_line(rank, rest)
                self._partial[rank] = ""
        differing: dict[tuple[int, str], list[int]] = {}
        for rank, held in enumerate(self._held):
            while held:
                position, since, line = held[0]
                is_overdue = time.monotonic() - since > _PATIENCE_SECONDS
                if line not in self._chief:
                    if not (everything or is_overdue or position <= self._counts[0]):
                        break
                    differing.setdefault((position, line), []).append(rank)
                held.popleft()
        shown = [
            f"[{name_ranks(r)}] {line}\n" for (_, line), r in differing.items() if line.strip()
        ]
        if shown:
            self._screen.write(self._stream, "\n" * self._mid_line + "".join(shown))
            self._mid_line = False
