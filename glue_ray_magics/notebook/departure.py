"""Stops the session however the notebook kernel ends, short of SIGKILL. A kept session stays."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from glue_ray_magics.notebook.controller import Controller
from glue_ray_magics.notebook.kernel_hooks import KernelHooks, settled

_LAST_REPLY_SECONDS = 1.0
# Kubernetes allows a pod 30 seconds after SIGTERM.
_UNDO_START_SECONDS = 20.0


class Departure:
    """The extension makes one. It hears of a shutdown request, SIGTERM and the parent's death."""

    def __init__(self, hooks: KernelHooks, controller: Controller) -> None:
        self.has_begun = False  # from then on, the router runs nothing
        self._controller = controller
        # A second way out must not end the process while the first is stopping the session.
        self._leaving = threading.RLock()
        self._has_replied = threading.Event()
        self._has_replied.set()
        hooks.wrap_handler("execute_request", self._on_execute)
        hooks.wrap_method("do_shutdown", self._on_shutdown)
        hooks.before_exit_of_orphan(self._leave_abruptly)
        atexit.register(self._leave)
        # A host that handles SIGTERM itself decides whether the kernel ends.
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # loaded in a subshell's thread
                signal.signal(signal.SIGTERM, self._on_sigterm)
            # Or a child of `multiprocessing` that is terminated would stop the session.
            os.register_at_fork(
                before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
                after_in_parent=_unblock_sigterm,
                after_in_child=self._after_fork,
            )

    def unload(self) -> None:
        atexit.unregister(self._leave)
        self._leave()
        self._restore_sigterm()

    def _leave(self) -> None:
        with self._leaving:
            self.has_begun = True
            self._controller.shut_down()

    def _leave_abruptly(self) -> None:
        """As Jupyter shuts a kernel down: an interrupt has the back end undo a start."""
        with self._leaving:
            self.has_begun = True
            if self._controller.is_starting:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            deadline = time.monotonic() + _UNDO_START_SECONDS
            while self._controller.is_starting and time.monotonic() < deadline:
                time.sleep(0.02)
            self._leave()

    def _on_sigterm(self, number: int, frame: object) -> None:
        def leave_and_exit() -> None:
            try:
                self._leave_abruptly()
            finally:
                os._exit(128 + number)

        # This thread may hold the locks that stopping needs.
        with contextlib.suppress(RuntimeError):  # Python is exiting already
            threading.Thread(target=leave_and_exit, name="glue-ray-exit").start()

    def _restore_sigterm(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            with contextlib.suppress(ValueError):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _after_fork(self) -> None:
        atexit.unregister(self._leave)
        self._restore_sigterm()
        _unblock_sigterm()

    async def _on_execute(self, execute: Callable[..., Any], *arguments: object) -> None:
        self._has_replied.clear()
        try:
            await settled(execute(*arguments))
        finally:
            self._has_replied.set()

    def _on_shutdown(
        self, shut_down: Callable[..., Any], *arguments: object, **named: object
    ) -> object:
        self._leave()
        # That ends a running cell, whose reply needs the sockets that ipykernel closes next.
        self._has_replied.wait(_LAST_REPLY_SECONDS)
        return shut_down(*arguments, **named)


def _unblock_sigterm() -> None:
    """It is blocked during a fork, since Python forgets one that comes before our hook has run."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
