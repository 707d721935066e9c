"""The text behind `%session_logs`: a bounded file that several processes append to."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path

from glue_ray_magics.common.redact import redact

FILE_BYTES = 2 * 2**20


class SessionLog:
    """The agent and the session kernel write to it. Credentials are masked on the way in."""

    def __init__(self, folder: Path) -> None:
        self._current = folder / "session.log"
        self._previous = folder / "session.log.1"

    def write(self, text: str) -> None:
        data = (redact(text[-FILE_BYTES:]).rstrip("\n") + "\n").encode(errors="replace")
        # A full disk costs log lines, never the session.
        with contextlib.suppress(OSError), self._current.open("ab") as file:
            file.write(data)
            if file.tell() > FILE_BYTES:
                os.replace(self._current, self._previous)

    def read(self) -> str:
        parts = []
        for path in (self._previous, self._current):
            with contextlib.suppress(OSError):
                parts.append(path.read_bytes().decode(errors="replace"))
        return "".join(parts)


class SessionLogHandler(logging.Handler):
    """Sends the agent's `logging` records to the session's log."""

    def __init__(self, log: SessionLog, source: str) -> None:
        super().__init__()
        self._log = log
        self.setFormatter(logging.Formatter(f"%(asctime)s {source}: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self._log.write(self.format(record))
