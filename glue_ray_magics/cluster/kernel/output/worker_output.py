"""Shows what workers print: labelled, without chatter, and before the cell ends."""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from glue_ray_magics.cluster import ray_private
from glue_ray_magics.cluster.chatter import MARK, is_chatter
from glue_ray_magics.cluster.kernel import ray_connection
from glue_ray_magics.cluster.kernel.output.cell_output import CellOutput
from glue_ray_magics.cluster.kernel.output.progress_board import ProgressBoard
from glue_ray_magics.cluster.kernel.output.streams import CellStream
from glue_ray_magics.cluster.kernel.output.worker_logs import WorkerLogs
from glue_ray_magics.cluster.variable_names import WORKER_LOGS
from glue_ray_magics.common.session_log import SessionLog

_POLL_SECONDS = 0.1
# Ray's log monitor looks at workers' files ten times a second.
_QUIET_SECONDS = 0.3
_LONGEST_WAIT_SECONDS = 3.0
_TQDM_MARK = "__ray_tqdm_magic_token__"
_STYLE = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\x08")
_FINISHED_BAR = re.compile(r"(?<![\d.])(\d+)/\1(?![\d.])(?!.*ETA:)")

Claim = Callable[[dict[str, Any], str], bool]


class WorkerOutput:
    """Takes the place of Ray's printer. `SessionKernel` calls `collect` before a cell ends."""

    def __init__(self, output: CellOutput, log: SessionLog, show_chatter: bool) -> None:
        self._output = output
        self._log = log
        self._show_chatter = show_chatter
        self._board = ProgressBoard(output)
        self._lock = threading.RLock()
        self._claim: Claim | None = None
        self._last_arrival = 0.0
        self._reading = False
        self._drawing: set[tuple[str, bool]] = set()
        folder = os.environ.get(WORKER_LOGS)
        self._files = WorkerLogs(Path(folder)) if folder else None
        ray_private.take_worker_output(self._on_batch)
        ray_private.take_progress_bars(self._board.set_bar)
        ray_private.make_ray_data_draw_bars()
        ray_private.on_every_use(self._keep_order)
        threading.Thread(target=self._follow, name="glue-ray-workers", daemon=True).start()

    def collect(self, last_use_of_ray: float | None) -> None:
        """Bring in what workers have printed so far."""
        if last_use_of_ray is None:
            return
        CellStream.before_next_write = None
        if self._files:
            self._read_files(whole=True)
            return
        began = time.monotonic()
        while (now := time.monotonic()) < began + _LONGEST_WAIT_SECONDS:
            quiet_at = max(began, self._last_arrival) + _QUIET_SECONDS
            if now >= quiet_at:
                return
            time.sleep(quiet_at - now)

    def end_cell(self) -> None:
        self._board.end_cell()

    @contextlib.contextmanager
    def claiming(self, claim: Claim) -> Iterator[None]:
        """Offer each line to `claim` first, and show only those that it declines."""
        self._claim = claim
        try:
            yield
        finally:
            self._claim = None

    def _keep_order(self) -> None:
        """What a task printed comes before what the cell prints after waiting for it."""
        CellStream.before_next_write = self._read_files

    def _follow(self) -> None:
        while True:
            if not self._files:
                self._board.wait_until_in_use()
            time.sleep(_POLL_SECONDS)
            # The folder goes just before this process does.
            with contextlib.suppress(OSError):
                self._read_files()
            self._board.draw()

    def _read_files(self, *, whole: bool = False) -> None:
        with self._lock:
            # Showing a batch writes to a stream, which may ask for this again.
            if not self._files or self._reading:
                return
            self._reading = True
            try:
                for batch in self._files.read(whole=whole):
                    self._on_batch(batch)
            finally:
                self._reading = False

    def _on_batch(self, batch: dict[str, Any]) -> None:
        label = label_of(batch)
        if batch["pid"] == "autoscaler":
            # The rest is its whole status, every five seconds.
            events = [line for line in batch["lines"] if ":event_summary:" in line]
            batch = {**batch, "lines": events}
        shown, logged = [], []
        with self._lock:
            self._last_arrival = time.monotonic()
            for line in batch["lines"]:
                if self._claim and self._claim(batch, line):
                    continue
                blank_error = batch["is_err"] and not line.strip()
                if batch["pid"] == "autoscaler" or blank_error or is_chatter(line):
                    logged.append(f"{label} {line.removeprefix(MARK)}\n")
                    if not self._show_chatter:
                        continue
                if (text := self._without_progress(label, batch["is_err"], line)) is not None:
                    shown.append(f"{label} {text}\n")
            if logged:
                self._log.write("".join(logged))
            if shown and ray_connection.shows_worker_output():
                self._output.write("stderr" if batch["is_err"] else "stdout", "".join(shown))

    def _without_progress(self, label: str, is_err: bool, line: str) -> str | None:
        """Send a progress bar's state to the board. Anything else comes back, to be shown."""
        if _TQDM_MARK in line:
            with contextlib.suppress(ValueError, KeyError):
                self._board.set_bar(json.loads(line[line.find("{") :]), label)
            return None
        source = (label, is_err)
        was_drawing = source in self._drawing
        self._drawing.discard(source)
        if "\r" not in line and "\b" not in line:
            return None if was_drawing and not line else line
        self._drawing.add(source)
        latest = _STYLE.sub("", line.rpartition("\r")[2]).strip()
        if _FINISHED_BAR.search(latest):
            self._board.remove(label)
            return latest
        if latest:
            self._board.set_line(label, f"{label} {latest}")
        return None


def label_of(batch: dict[str, Any]) -> str:
    if not str(batch["pid"]).isdigit():
        return f"({batch['pid']})"
    name = batch.get("actor_name") or batch.get("task_name")
    elsewhere = batch.get("ip") != batch.get("localhost")
    return "({}pid={}{})".format(
        f"{name} " if name else "", batch["pid"], f", ip={batch['ip']}" if elsewhere else ""
    )
