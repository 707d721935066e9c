"""Puts a stop off while the session acts on what the workers have told it.

A worker sends each event once, and may be waiting for its answer. An interrupt in the middle would
lose printed lines or a snapshot, and leave that rank short of the step at which all are to stop.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


class InterruptShield:
    """`Supervisor` has one. A second interrupt goes straight through, as for a slow upload."""

    def __init__(self) -> None:
        self._is_lowered = self._is_owed = False

    @contextlib.contextmanager
    def raised(self) -> Iterator[None]:
        usual = signal.getsignal(signal.SIGINT)
        if not callable(usual) or threading.current_thread() is not threading.main_thread():
            yield
            return

        def on_interrupt(number: int, frame: FrameType | None) -> None:
            self._is_owed = not (self._is_owed or self._is_lowered)
            if not self._is_owed:
                usual(number, frame)

        try:
            signal.signal(signal.SIGINT, on_interrupt)
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
            self._deliver()

    @contextlib.contextmanager
    def lowered(self) -> Iterator[None]:
        """Inside `raised`, for a wait that only the user can end."""
        try:
            self._is_lowered = True
            self._deliver()
            yield
        finally:
            self._is_lowered = False

    def _deliver(self) -> None:
        if self._is_owed:
            self._is_owed = False
            signal.raise_signal(signal.SIGINT)
