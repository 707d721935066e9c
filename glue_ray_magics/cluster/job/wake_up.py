"""Wakes the agent when a file shows that a notebook may have posted.

A notebook reads its mailbox just after it posts, and the dashboard writes the post into its log.
That lets an agent stop asking Ray's key-value store many times a second. It rests on Linux's
inotify; where that is missing or blind, no wake-up comes and the agent goes on asking.
"""

from __future__ import annotations

import ctypes
import os
import select
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path

_IN_MODIFY, _IN_CLOSE_NOWRITE = 0x2, 0x10
# Watch, mask, cookie and the length of a name, which the events of a single file never have.
_EVENT = struct.Struct("iIII")
_CLOSE_CHECK_SECONDS = 5.0


class WakeUps:
    """Calls back from its own thread. `DashboardListener` has one for all its attachments."""

    def __init__(self, on_read: Callable[[], None], on_write: Callable[[], None]) -> None:
        self._callbacks = {_IN_MODIFY: on_write, _IN_CLOSE_NOWRITE: on_read}
        self._lock = threading.Lock()
        self._libc = ctypes.CDLL(None)
        self._events: int = (
            self._libc.inotify_init1(os.O_CLOEXEC) if sys.platform == "linux" else -1
        )
        if self._events >= 0:
            threading.Thread(
                target=self._listen, args=[self._events], name="glue-ray-wake-up", daemon=True
            ).start()

    def watch_reads(self, file: Path) -> None:
        """Call `on_read` whenever this file has been read, under any name, until it is removed."""
        self._watch(file, _IN_CLOSE_NOWRITE)

    def watch_writes(self, file: Path) -> None:
        """Likewise `on_write`, if the file exists."""
        self._watch(file, _IN_MODIFY)

    def close(self) -> None:
        with self._lock:
            self._events = -1

    def _watch(self, file: Path, event: int) -> None:
        with self._lock:
            if self._events >= 0:
                self._libc.inotify_add_watch(self._events, os.fsencode(file), event)

    def _listen(self, events: int) -> None:
        # Unlike select, poll takes descriptors of any number.
        waiting = select.poll()
        waiting.register(events, select.POLLIN)
        while self._events >= 0:
            data = (
                os.read(events, 256 * _EVENT.size)
                if waiting.poll(1000 * _CLOSE_CHECK_SECONDS)
                else b""
            )
            for event, callback in self._callbacks.items():
                if any(mask & event for _, mask, _, _ in _EVENT.iter_unpack(data)):
                    callback()
        os.close(events)
