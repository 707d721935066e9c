"""Makes an interrupt end a cell with KeyboardInterrupt, whoever has taken over SIGINT."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from glue_ray_magics.cluster.interrupt_signal import INTERRUPT_SIGNAL


class Interrupts:
    """Handles the agent's signal. `SessionKernel` tells it when a cell begins and ends."""

    def __init__(self, on_heard: Callable[[], None]) -> None:
        self._on_heard = on_heard
        self.in_cell = False
        self._failure: Exception | None = None
        self.happened = False
        signal.signal(INTERRUPT_SIGNAL, self._on_signal)

    def expect_cell(self) -> None:
        """Called before the agent learns that the cell has begun."""
        if not self.in_cell:
            self.happened, self._failure = False, None

    @contextlib.contextmanager
    def cell(self) -> Iterator[None]:
        self.in_cell = True
        try:
            if self.happened:
                raise KeyboardInterrupt
            yield
        finally:
            self.in_cell = False

    def fail_cell(self, error: Exception) -> None:
        """From another thread, end the running cell with this error."""
        if self.in_cell:
            self._failure = error
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)

    def error_in_place_of(self, error: BaseException) -> BaseException | None:
        """What the cell should report, if not this error: libraries turn interrupts into others."""
        if not self.happened:
            return None
        if self._failure:
            return self._failure
        if type(error) is KeyboardInterrupt:
            return None
        foreign = type(error).__module__.partition(".")[0] in ("ray", "asyncio")
        return KeyboardInterrupt() if foreign or isinstance(error, SystemExit) else None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        self._on_heard()
        self.happened = True
        if not self.in_cell:
            return
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler):
            raise KeyboardInterrupt
        if not str(getattr(handler, "__module__", "")).startswith("ray."):
            handler(signal.SIGINT, frame)
            # In an `await` the handler only queues a callback, for a loop that is asleep.
            with contextlib.suppress(RuntimeError):
                asyncio.get_running_loop().call_soon_threadsafe(lambda: None)
            return
        # Ray Train's handler ends its run, which we want, and then exits, which we do not.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(SystemExit, Exception):
            handler(signal.SIGINT, frame)
        raise KeyboardInterrupt
