"""Which sessions this user has kept, so that a kernel that starts afresh can name them.

A place's own list does not say whose a session is, and a restart forgets `%cluster` too. So the
notebook leaves a small file for each. They are only hints: failing to write one stops nothing.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import queue
import threading
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from glue_ray_magics.common.local_sessions import records_folder
from glue_ray_magics.link.errors import GlueRayError, NoSessionError
from glue_ray_magics.session.backend import Backend, SessionSummary

NOTE_VERSION = 1


@dataclass
class KeptSession:
    """The content of one file."""

    session_id: str
    place: str
    cluster: str  # what `%cluster` takes for that place, without credentials
    until: float  # Unix time, by which its `%timeout` has ended it


@dataclass
class Found:
    """The sessions at one place, by their ids."""

    kept: list[str]  # by this user, from this machine
    others: list[str] = field(default_factory=list)  # also running
    ended: list[SessionSummary] = field(default_factory=list)  # of those that were kept
    is_checked: bool = True  # if not, the place did not answer, and `kept` is from the notes


def remember(session: KeptSession) -> None:
    with contextlib.suppress(OSError):
        path = _path(session.place, session.session_id)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.write_text(json.dumps({"version": NOTE_VERSION, **asdict(session)}))


def forget(place: str, session_id: str) -> None:
    with contextlib.suppress(OSError):
        _path(place, session_id).unlink()


def noted_at(place: str) -> list[str]:
    """Some may have ended since."""
    return sorted(each.session_id for each in _notes() if each.place == place)


def found_at(backend: Backend) -> Found:
    # Read first, so that a session kept meanwhile is not taken for one that is gone.
    noted = set(noted_at(backend.place))
    listed = backend.list_sessions()
    running = {each.session_id for each in listed if not each.ended}
    ended = {each.session_id: each for each in listed if each.session_id in noted - running}
    for session_id in noted - running - ended.keys():
        forget(backend.place, session_id)
    return Found(sorted(running & noted), sorted(running - noted), list(ended.values()))


def found_within(backend: Backend, seconds: float, *, forget_ended: bool = False) -> Found:
    """For callers that must neither wait long on a remote place nor fail with it."""
    answers: queue.SimpleQueue[Found | None] = queue.SimpleQueue()

    def ask() -> None:
        found = None
        try:
            with contextlib.suppress(GlueRayError):
                found = found_at(backend)
                for each in found.ended if forget_ended else ():
                    forget(backend.place, each.session_id)
        finally:
            answers.put(found)

    threading.Thread(target=ask, name="glue-ray-listing", daemon=True).start()
    with contextlib.suppress(queue.Empty):
        if found := answers.get(timeout=seconds):
            return found
    return Found(noted_at(backend.place), is_checked=False)


def only_session(backend: Backend, command: str, *, kept_only: bool) -> str:
    """The session that `command` means when it is given no id."""
    found = found_at(backend)
    candidates = found.kept or found.others
    if len(candidates) == 1 and (found.kept or not kept_only):
        return candidates[0]
    problem = f"No session is running on {backend.place}."
    if candidates:
        problem = (
            f"{command} needs a session's id, or the start of one. "
            f"{'Kept' if found.kept else 'Running'} on {backend.place}: {', '.join(candidates)}."
        )
    raise NoSessionError("\n".join([problem, *hints(found, backend.place)]))


def hints(found: Found, place: str) -> list[str]:
    """What became of the kept sessions that do not run at this place."""
    lines = [
        f"Kept session {each.session_id} has ended{f' because {each.reason}' * bool(each.reason)}."
        for each in found.ended
    ]
    # Other places are not asked: that takes settings and credentials that are not given now.
    for note in _notes():
        if note.place != place and note.until < time.time():
            forget(note.place, note.session_id)
        elif note.place != place:
            lines.append(
                f"Session {note.session_id} was kept on {note.place}, and may still be running. "
                f"To reach it, first give %cluster {note.cluster}"
            )
    return lines


def _notes() -> list[KeptSession]:
    notes = []
    with contextlib.suppress(OSError):
        for path in sorted(_folder().iterdir()):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                saved = json.loads(path.read_text())
                if saved["version"] == NOTE_VERSION:
                    texts = (str(saved[name]) for name in ("session_id", "place", "cluster"))
                    session_id, place, cluster = texts
                    notes.append(KeptSession(session_id, place, cluster, float(saved["until"])))
    return notes


def _folder() -> Path:
    return records_folder() / "kept"


def _path(place: str, session_id: str) -> Path:
    digest = hashlib.sha256(json.dumps([place, session_id]).encode()).hexdigest()
    return _folder() / f"{digest[:16]}.json"
