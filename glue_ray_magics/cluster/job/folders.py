"""Where a session's job keeps things on the head, and how they are removed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from glue_ray_magics.cluster.agent.site import Ending
from glue_ray_magics.cluster.folder_copies import remove_unchanged_copies
from glue_ray_magics.cluster.nodes.node_folder import NodeFolder
from glue_ray_magics.common.redact import redact
from glue_ray_magics.common.session_log import SessionLog
from glue_ray_magics.link.dashboard.wire import LoggedEnding, Names
from glue_ray_magics.link.job_variables import ENDS_CLUSTER

_LONGEST_TEMPORARY_PATH = 50  # a socket's whole path has about 100 bytes
_KEPT_LOG_CHARACTERS = 200_000
_NAMED_FILES = 10


class JobFolders:
    """Made before the agent is forked, so that its parent can close them if it is killed."""

    def __init__(self, session_id: str) -> None:
        self.names = Names.of(session_id)
        self.ray_logs = _own_output().parent
        self.node = NodeFolder(self.names.prefix)
        self.node.create()
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_PATH
        self.private = Path(tempfile.mkdtemp(prefix="glue-ray-", dir=None if short else "/tmp"))
        self.work = _new_working_folder(session_id)

    def left_files(self) -> list[str]:
        """Lines that name what an ending session leaves in its working folder."""
        remove_unchanged_copies(self.work)
        try:
            entries = sorted(self.work.iterdir())
        except OSError:
            return []
        names = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries]
        if len(names) > _NAMED_FILES:
            names[_NAMED_FILES:] = [f"and {len(names) - _NAMED_FILES} more"]
        if not names:
            return []
        if os.environ.get(ENDS_CLUSTER):
            return [
                f"These go with the head's pod, from {self.work}: {', '.join(names)}. "
                "To keep such files, %download them before %stop_session, or write them to S3."
            ]
        return [f"Left on the cluster's head, in {self.work}: {', '.join(names)}"]

    def close(self, ending: Ending) -> None:
        """Move the session's log and ending to the job's log, which outlives us, and tidy up."""
        remove_unchanged_copies(self.work)
        with contextlib.suppress(OSError):
            self.work.rmdir()  # if it is empty
        with contextlib.suppress(OSError):
            log = SessionLog(self.private).read()[-_KEPT_LOG_CHARACTERS:]
            last_line = LoggedEnding(redact(ending.reason), ending.failed).encode()
            sys.stdout.buffer.write((log + last_line).encode(errors="replace"))
            sys.stdout.flush()
        for folder in (self.node.path, self.private):
            shutil.rmtree(folder, ignore_errors=True)


def _own_output() -> Path:
    """Ray sends a job's output to a file in its log folder, and tells the job of neither."""
    if sys.platform == "darwin":
        path = os.fsdecode(fcntl.fcntl(1, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    else:
        path = os.readlink("/proc/self/fd/1")
    if not os.path.isfile(path):
        raise SystemExit(f"Cannot find Ray's log folder: this job's output goes to {path}.")
    return Path(path)


def _new_working_folder(session_id: str) -> Path:
    name = re.sub(r"[^\w-]", "_", session_id, flags=re.ASCII)[-100:]
    try:
        folder = Path.home() / "glue-ray-sessions" / name
        folder.mkdir(mode=0o700, parents=True)
    except (OSError, RuntimeError):  # containers often have no home that can be written
        return Path(tempfile.mkdtemp(prefix=f"{name}-"))
    return folder
