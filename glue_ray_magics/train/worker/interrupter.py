"""Raises `KeyboardInterrupt` in the thread that runs cells, but never inside an import.

Another rank's error stops this one too. A library left half imported would stay so for later
cells, and without our patches this rank would no longer train as the others do.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import time
import traceback

_RETRY_SECONDS = 0.01


class Interrupter:
    def __init__(self, thread: threading.Thread) -> None:
        self._thread_id = thread.ident or 0
        self._lock = threading.Lock()
        self._cell: int | None = None  # the one that may be interrupted now

    def allow(self, cell: int) -> None:
        self._cell = cell

    def refuse(self) -> None:
        with self._lock:
            self._cell = None
        # One that is on its way lands at this call. Withdrawing it instead would leave CPython
        # 3.11 checking for it for ever, which hangs a profiled cell.
        threading.current_thread()

    def interrupt(self) -> None:
        """Returns at once. The session ends a worker whose import takes too long."""
        cell = self._cell
        if cell is not None and not self._attempt(cell):
            threading.Thread(target=self._keep_trying, args=[cell], daemon=True).start()

    def _keep_trying(self, cell: int) -> None:
        while not self._attempt(cell):
            time.sleep(_RETRY_SECONDS)

    def _attempt(self, cell: int) -> bool:
        """Returns whether nothing is left to do."""
        with self._lock:
            if self._cell != cell:
                return True
            if self._is_importing():
                return False
            self._cell = None
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread_id), ctypes.py_object(KeyboardInterrupt)
            )
            return True

    def _is_importing(self) -> bool:
        stack = traceback.walk_stack(sys._current_frames()[self._thread_id])
        return any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in stack)
