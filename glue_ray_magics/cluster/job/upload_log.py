"""Learns from the dashboard's own log that a notebook has just uploaded a record.

Otherwise a lively agent must ask Ray's key-value store every millisecond, which takes about a third
of a core. If the log is missing, silent or rotated away, no news comes and the agent does that.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from glue_ray_magics.link.dashboard.wire import Names, package_uri


class UploadLog:
    """Follows the log from its present end. The listener calls this when it has been written."""

    def __init__(self, folder: Path, names: Names) -> None:
        # Newer Ray stores uploads in a process of its own, which is the first to tell of them.
        self.path = folder / "dashboard_JobHead.log"
        self._mark = f"pushed file package '{package_uri(names.prefix)}".encode()
        if not self.path.exists():
            self.path = folder / "dashboard.log"
            self._mark = f"PUT /api/packages/gcs/{names.prefix}".encode()
        self._position = 0
        with contextlib.suppress(OSError):
            self._position = self.path.stat().st_size

    def has_news(self) -> bool:
        """Whether the lines since the last call name an upload of this session's."""
        try:
            with self.path.open("rb") as log:
                if self._position > os.fstat(log.fileno()).st_size:
                    self._position = 0
                log.seek(self._position)
                lines = log.read()
        except OSError:
            return False
        self._position += len(lines)
        return self._mark in lines
