"""The program behind an embedded session: the agent, and a reaper that outlives it.

The reaper is the agent's parent and only waits. However the agent ends, even by SIGKILL and with
no notebook attached, the reaper clears the session away.

Neither descends from the notebook kernel, since VS Code sends its signals to all that do.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil

from glue_ray_magics.cluster.agent.agent import Agent
from glue_ray_magics.cluster.embedded.leftovers import clear_away, mark_failed, sweep
from glue_ray_magics.cluster.embedded.machine import raise_open_file_limit
from glue_ray_magics.cluster.embedded.site import EmbeddedSite
from glue_ray_magics.common.local_sessions import LOCK_FILE, MARKER, Record

_PR_SET_CHILD_SUBREAPER = 36


def main(key: str, working_dir: str, owner_pid: str) -> None:
    owner = psutil.Process(int(owner_pid))
    if os.fork():
        os._exit(0)
    os.setsid()
    raise_open_file_limit()
    record = Record(key, os.environ[MARKER], time.time())
    os.mkdir(record.folder, 0o700)
    try:
        lock = os.open(Path(record.folder) / LOCK_FILE, os.O_CREAT | os.O_WRONLY, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        record.save()
        if sys.platform == "linux":
            # Orphans then become the reaper's children, where it can find them.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        agent = os.fork()
    except BaseException:
        clear_away(record, spare={os.getpid()})
        raise
    if agent:
        _reap(agent, record)
    else:
        site = EmbeddedSite(record, Path(working_dir), owner)
        _let_go_of_notebook()
        threading.Thread(target=sweep, daemon=True).start()
        Agent(site).run()
    # Threads that still wait on sockets must not hold up the exit.
    os._exit(0)


def _reap(agent: int, record: Record) -> None:
    _let_go_of_notebook()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, frame: os.kill(agent, number))
    while (ended := os.wait())[0] != agent:
        pass
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    code = os.waitstatus_to_exitcode(ended[1])
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited ({code})"
    mark_failed(record.key, f"its agent {how}")
    clear_away(record, spare={os.getpid()})
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _let_go_of_notebook() -> None:
    """Until now the notebook was reading our errors, in case we could not start."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
