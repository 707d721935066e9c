"""Running an installer so that it can be watched and stopped, and cannot outlive us."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from glue_ray_magics.link.errors import PackageError

POLL_SECONDS = 0.05
# Our end of its input closes however we die, and then the whole process group is killed.
_WATCHED = 'exec 3<&0; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


class Supervision:
    """Who hears of an install's progress, and what ends it early."""

    def __init__(
        self, report: Callable[[str], None], cancelled: threading.Event, timeout: float
    ) -> None:
        self.report = report
        self._cancelled = cancelled
        self._timeout = timeout
        self.restart_clock()

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self._timeout

    def check(self, doing: str) -> None:
        if self._cancelled.is_set():
            raise PackageError("The install was cancelled, and nothing of it was kept.")
        if time.monotonic() > self._deadline:
            raise PackageError(
                f"The install was stopped after {self._timeout:g} seconds, at: {doing}\n"
                "Check the connection to the package index and try again. Finished downloads "
                "are not repeated."
            )


def run_watched(
    command: Sequence[str],
    variables: Mapping[str, str],
    on_line: Callable[[str], None],
    check: Callable[[], None],
) -> int:
    """Run to the end and return the exit status. `check` stops the command by raising."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHED, "sh", *command],
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        assert process.stdout is not None
        output = process.stdout.fileno()
        pending = b""
        try:
            while True:
                check()
                if not select.select([output], [], [], POLL_SECONDS)[0]:
                    if process.poll() is None:
                        continue
                    break  # something that a build started still holds the pipe
                data = os.read(output, 2**16)
                if not data:
                    break
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    on_line(line.decode(errors="replace").rstrip())
            if pending:
                on_line(pending.decode(errors="replace").rstrip())
            return process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
