"""Reads what workers print straight from their log files, when all nodes are on this machine.

Ray's own log monitor is a tenth of a second late, by which time a short cell has ended.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

_WORKER_FILE = re.compile(r"worker-.*-(\d+)\.(out|err)")
_NAME_LINE = re.compile(r":(task_name|actor_name|job_id|task_attempt_start|task_attempt_end):(.*)")
_READ_BYTES = 2**20


@dataclass
class _Followed:
    """A worker's log file, and how far it has been read."""

    path: str
    pid: int
    is_err: bool
    offset: int = 0
    unfinished: bytes = b""
    names: dict[str, str] = field(default_factory=dict)


class WorkerLogs:
    """Follows the files in Ray's log folder. `WorkerOutput` polls it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: set[str] = set()
        self._followed: list[_Followed] = []

    def read(self, *, whole: bool) -> Iterator[dict[str, Any]]:
        """New lines, in batches like Ray's. With `whole`, lines that lack their end too."""
        for name in sorted(set(os.listdir(self._folder)) - self._seen):
            self._seen.add(name)
            if match := _WORKER_FILE.fullmatch(name):
                path = str(self._folder / name)
                self._followed.append(_Followed(path, int(match[1]), match[2] == "err"))
        for file in list(self._followed):
            alive = psutil.pid_exists(file.pid)
            yield from _read(file, whole or not alive)
            if not alive:
                self._followed.remove(file)


def _read(file: _Followed, whole: bool) -> Iterator[dict[str, Any]]:
    try:
        size = os.stat(file.path).st_size
        if size < file.offset:
            file.offset = 0
        while file.offset < size:
            with open(file.path, "rb") as stream:
                stream.seek(file.offset)
                data = stream.read(_READ_BYTES)
            if not data:
                break
            file.offset += len(data)
            *lines, file.unfinished = (file.unfinished + data).split(b"\n")
            # A progress bar redraws its line without ending it.
            if b"\r" in file.unfinished or len(file.unfinished) > _READ_BYTES:
                lines.append(file.unfinished)
                file.unfinished = b""
            yield from _batches(file, lines)
    except OSError:
        return
    if whole and file.unfinished:
        yield from _batches(file, [file.unfinished])
        file.unfinished = b""


def _batches(file: _Followed, lines: list[bytes]) -> Iterator[dict[str, Any]]:
    batch: list[str] = []
    for raw in lines:
        line = raw.decode(errors="replace").removesuffix("\r")
        if match := _NAME_LINE.match(line):
            yield {"pid": file.pid, "is_err": file.is_err, "lines": batch, **file.names}
            batch = []
            file.names[match[1]] = match[2]
        else:
            batch.append(line)
    yield {"pid": file.pid, "is_err": file.is_err, "lines": batch, **file.names}
