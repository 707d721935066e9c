"""Removes all that an embedded session made, except a bounded amount of logs."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path

import psutil

from glue_ray_magics.common.local_sessions import (
    FOLDER_PREFIX,
    LOCK_FILE,
    MARKER,
    Record,
    RecordState,
    load_record,
    load_records,
)

ENDED_SESSIONS_KEPT = 20
_RAY_LOGS_KEPT = ("gcs_server.*", "raylet*", "dashboard*.err")
_RAY_LOG_BYTES = 2**17
_KILL_SECONDS = 5.0


def clear_away(record: Record, spare: set[int], *, leave_lock: bool = False) -> None:
    """End the session's processes, but for those in `spare`, and remove its folder.

    The lock goes last, since a notebook takes its absence to mean that all is gone.
    """
    folder = Path(record.folder)
    if not folder.name.startswith(FOLDER_PREFIX):
        return
    deadline = time.monotonic() + _KILL_SECONDS
    while (found := _processes_of(record, spare)) and time.monotonic() < deadline:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    with contextlib.suppress(OSError):
        _keep_ray_logs(folder / "ray" / "session" / "logs", record.log_folder)
    with contextlib.suppress(OSError):
        for entry in [each for each in folder.iterdir() if each.name != LOCK_FILE]:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink(missing_ok=True)
    if not leave_lock:
        shutil.rmtree(folder, ignore_errors=True)


def mark_failed(key: str, reason: str) -> None:
    record = load_record(key)
    if record and not record.ended:
        record.state, record.reason = RecordState.FAILED, reason
        with contextlib.suppress(OSError):
            record.save()


def sweep() -> None:
    """Clear away sessions whose agents were killed, and forget the oldest ended ones."""
    finished = [record for record in load_records() if not record.is_running()]
    for record in finished:
        if not record.ended or os.path.exists(record.folder):
            clear_away(record, spare={os.getpid()})
            mark_failed(record.key, "its agent was killed")
    for record in finished[:-ENDED_SESSIONS_KEPT]:
        shutil.rmtree(record.log_folder, ignore_errors=True)


def _processes_of(record: Record, spare: set[int]) -> set[psutil.Process]:
    # The reaper and the agent are in a Unix session that holds only what they started.
    own = os.getsid(0) if os.environ.get(MARKER) == record.folder else None
    found = {each for each in psutil.process_iter() if _belongs(each, record, own)}
    # A program that a cell started with an empty environment is known by its parent.
    for process in [each for each in found if each.pid in spare or _parent(each) not in found]:
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return {each for each in found if each.pid not in spare and _is_alive(each)}


def _belongs(process: psutil.Process, record: Record, unix_session: int | None) -> bool:
    """macOS hides the environment of Apple's programs, and psutil lets odd errors through there."""
    with contextlib.suppress(psutil.Error, OSError, SystemError):
        # To getsid, macOS's process 0 would mean this one.
        if process.pid and os.getsid(process.pid) == unix_session:
            return True
        return process.environ().get(MARKER) == record.folder
    return False


def _parent(process: psutil.Process) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        return process.parent()
    return None


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _keep_ray_logs(source: Path, destination: Path) -> None:
    for path in [path for pattern in _RAY_LOGS_KEPT for path in source.glob(pattern)][:16]:
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - _RAY_LOG_BYTES))
            if tail := log.read():
                (destination / path.name).write_bytes(tail)
