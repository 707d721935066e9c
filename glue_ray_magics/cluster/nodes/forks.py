"""Lets a forked child, such as a `multiprocessing.Pool`'s, be ended quietly.

It inherits Ray's native handler for SIGTERM, which would print a crash dump.
"""

from __future__ import annotations

import functools
import os
import signal
import threading

_forking = threading.local()


@functools.cache
def end_quietly() -> None:
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_drop_handler)


def _hold() -> None:
    # A pool with little to do may end a child before that has run any Python.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _drop_handler() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    is_rays = handler is None or str(getattr(handler, "__module__", "")).startswith("ray.")
    # Setting the user's own handler again also displaces the native one.
    signal.signal(signal.SIGTERM, signal.SIG_DFL if is_rays else handler)
    _release()
