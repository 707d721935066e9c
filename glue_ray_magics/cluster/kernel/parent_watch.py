"""Ends the session kernel, and the programs that its cells started, if the agent is killed."""

from __future__ import annotations

import contextlib
import os
import threading
import time

import psutil

_POLL_SECONDS = 1.0


def end_with(agent_pid: int) -> None:
    threading.Thread(target=_watch, args=[agent_pid], name="parent-watch", daemon=True).start()


def _watch(agent_pid: int) -> None:
    while os.getppid() == agent_pid:
        time.sleep(_POLL_SECONDS)
    # Once we are gone, nothing ties a program with an environment of its own to the session.
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
