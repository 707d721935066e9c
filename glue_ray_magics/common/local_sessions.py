"""Where embedded sessions leave their records and logs, for the notebook and the agent alike."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import stat
import sys
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from glue_ray_magics.common.wire_name import WireName

RECORD_VERSION = 1
AGENT_SOCKET = "agent"
LOCK_FILE = "lock"
FOLDER_PREFIX = "glue-ray-"
PLACE = "this machine"
# Every process of a session inherits this variable, so we end those and no others.
MARKER = "GLUE_RAY_SESSION_FOLDER"


class RecordState(WireName):
    """A record goes from STARTING to READY, and then to one of the other two."""

    STARTING = "STARTING"
    READY = "READY"
    STOPPED = "STOPPED"
    FAILED = "FAILED"


@dataclass
class Record:
    """An embedded session's `record.json`. Its agent writes it, and any notebook may read it."""

    key: str  # names the record's folder; a session id may hold slashes
    folder: str  # the session's private folder, which goes when it ends
    created: float
    session_id: str = ""
    state: str = RecordState.STARTING
    reason: str = ""
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def log_folder(self) -> Path:
        return records_folder() / self.key

    @property
    def ended(self) -> bool:
        return self.state in (RecordState.STOPPED, RecordState.FAILED)

    def is_running(self) -> bool:
        """Whether an agent holds the lock. Unlike a process id, that cannot be reused."""
        try:
            with open(Path(self.folder) / LOCK_FILE) as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False

    def save(self) -> None:
        """Raises OSError."""
        self.log_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.log_folder / f"record.{os.getpid()}"
        draft.write_text(json.dumps({"version": RECORD_VERSION, **asdict(self)}))
        draft.replace(self.log_folder / "record.json")


def load_record(key: str) -> Record | None:
    """None for one that is missing, damaged, or from a later release."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads((records_folder() / key / "record.json").read_text())
        if saved["version"] == RECORD_VERSION:
            return Record(**{each.name: saved[each.name] for each in fields(Record)})
    return None


def load_records() -> list[Record]:
    """Oldest first."""
    try:
        records = [load_record(key) for key in os.listdir(records_folder())]
    except OSError:
        return []
    return sorted(filter(None, records), key=lambda record: record.created)


def records_folder() -> Path:
    """In the user's state folder or, where the home is read-only, in the temporary one."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    # One home is often shared by several machines, whose sessions cannot reach each other.
    # A Mac's name, though, changes with its network.
    machine = "mac" if sys.platform == "darwin" else os.uname().nodename
    folder = Path(state) / "glue-ray" / "sessions" / machine
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    folder = short_temporary_folder() / f"glue-ray.{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to someone else")
    return folder


def short_temporary_folder() -> Path:
    """Sockets go under it, and their paths are limited to about 100 bytes."""
    for candidate in (os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp"):
        plain = candidate.isascii() and " " not in candidate and os.path.isabs(candidate)
        if plain and len(candidate) <= 24 and os.access(candidate, os.W_OK):
            return Path(candidate)
    raise PermissionError("neither /tmp nor /var/tmp is writable, and TMPDIR is not a short path")
