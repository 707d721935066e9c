"""Sums that cross the network while the step that started them goes on."""

from __future__ import annotations

import queue
import threading
from concurrent.futures import Future
from typing import Any

from glue_ray_magics.train.core.wires import Wires


class BackgroundSums:
    """A thread that works off sums in the order in which they were started.

    It has sockets of its own, so a step may exchange other values meanwhile. `Links` makes one
    each time it connects, so nothing of a half-done sum outlives the links.
    """

    def __init__(self, wires: Wires) -> None:
        self.wires = wires
        self._jobs: queue.SimpleQueue[tuple[Future[Any], str, Any, Any] | None]
        self._jobs = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, purpose: str, values: Any, tally: Any) -> Future[tuple[Any, Any]]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="sums", daemon=True)
            self._thread.start()
        future: Future[tuple[Any, Any]] = Future()
        self._jobs.put((future, purpose, values, tally))
        return future

    def close(self) -> None:
        if self._thread is None:
            self.wires.close()
        else:
            # Only the thread may close them: it could be left polling a number that is used again.
            self.wires.interrupt()
        self._jobs.put(None)

    def _serve(self) -> None:
        failure = None
        while job := self._jobs.get():
            try:
                if failure is None:
                    job[0].set_result(self.wires.sum(*job[1:]))
            except Exception as error:
                failure = error
            if failure is not None:  # The sockets may hold half a message.
                job[0].set_exception(failure)
            del job
        self.wires.close()
