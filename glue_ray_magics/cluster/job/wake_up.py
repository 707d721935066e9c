"""Wakes the agent when a notebook reads its mailbox, which it does just after it posts.

That lets a quiet agent stop asking Ray's key-value store many times a second. It rests on Linux's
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

_IN_CLOSE_NOWRITE = 0x10
# Watch, mask, cookie and the length of a name, which the events of a single file never have.
_EVENT = struct.Struct("iIII")
_CLOSE_CHECK_SECONDS = 5.0


class WakeUps:
    """Calls `wake` from its own thread. `DashboardListener` has one for all its attachments."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._libc = ctypes.CDLL(None)
        self._events: int = (
            self._libc.inotify_init1(os.O_CLOEXEC) if sys.platform == "linux" else -1
        )
        if self._events >= 0:
            threading.Thread(
                target=self._listen, args=[self._events], name="glue-ray-wake-up", daemon=True
            ).start()

    def watch(self, file: Path) -> None:
        """Call `wake` whenever this file has been read, under any name, until it is removed."""
        with self._lock:
            if self._events >= 0:
                self._libc.inotify_add_watch(self._events, os.fsencode(file), _IN_CLOSE_NOWRITE)

    def close(self) -> None:
        with self._lock:
            self._events = -1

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
            if any(mask & _IN_CLOSE_NOWRITE for _, mask, _, _ in _EVENT.iter_unpack(data)):
                self._wake()
        os.close(events)
