"""What a notebook says of sessions that run without it, such as one kept before a restart."""

from __future__ import annotations

from glue_ray_magics.backends import backend_for
from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.session import kept
from glue_ray_magics.session.backend import Backend
from glue_ray_magics.settings.settings import Settings

_STATUS_SECONDS = 2.0
_START_SECONDS = 1.0
_NAMED_OTHERS = 5
_NONE = "No session is running. The first cell that needs one starts it."


def without_a_session(settings: Settings) -> str:
    """What `%status` says in a notebook that has none."""
    try:
        backend = backend_for(settings)
    except GlueRayError:  # the cell that needs a session says what is wrong with `%cluster`
        return _NONE
    place, found = backend.place, kept.found_within(backend, _STATUS_SECONDS)
    lines = []
    for session_id in found.kept:
        argument = f" {session_id}" if len(found.kept) > 1 else ""
        lines.append(
            f"Kept session {session_id} {_runs(found)} on {place}. %reconnect{argument} comes "
            f"back to it, and %session_output{argument} only shows its output."
        )
    if found.others:
        more = len(found.others) - _NAMED_OTHERS
        names = ", ".join(found.others[:_NAMED_OTHERS]) + (f" and {more} more" * (more > 0))
        lines.append(f"Running on {place}: {names}. %reconnect with an id takes one over.")
    lines += kept.hints(found, place)
    if not found.is_checked:
        lines.append(f"{place} has not said which sessions it has. %list_sessions asks again.")
    if not lines:
        return _NONE
    opening = "This notebook has no session. The first cell that needs one starts a new one."
    return "\n".join([opening, *lines])


def beside_a_new_session(backend: Backend) -> list[str]:
    """Notices for before a start, while the user can still interrupt it."""
    if not kept.noted_at(backend.place):
        return []
    found = kept.found_within(backend, _START_SECONDS, forget_ended=True)
    return [
        f"This starts a new session, though kept session {each} {_runs(found)}. "
        f"%reconnect {each} goes back to that one, and %stop_session {each} ends it."
        for each in found.kept
    ]


def _runs(found: kept.Found) -> str:
    return "is still running" if found.is_checked else "may still be running"
