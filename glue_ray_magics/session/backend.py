"""What a back end offers. Each converts its dependencies' errors into GlueRayErrors."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Protocol

from glue_ray_magics.common.redact import redact_tags
from glue_ray_magics.link.calls import Caller
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.errors import GlueRayError, SessionStartError
from glue_ray_magics.link.messages import Message
from glue_ray_magics.link.spec import SessionInfo, SessionSpec


@dataclass
class SessionSummary:
    """A row of `%list_sessions`."""

    session_id: str
    state: str  # one upper-case word, such as STARTING, READY, STOPPED or FAILED
    created: float  # Unix time
    tags: dict[str, str] = field(default_factory=dict)
    ended: bool = False
    reason: str = ""  # why it ended

    def __post_init__(self) -> None:
        # Glue, and the record of an earlier release, hold them in clear.
        self.tags = redact_tags(self.tags)


def stored_tags(text: str) -> dict[str, str]:
    """Tags from a cluster's own record of a session. Someone may have edited that."""
    try:
        return {str(key): str(value) for key, value in json.loads(text).items()}
    except (ValueError, AttributeError):
        return {}


@dataclass
class Finding:
    """A line of `glue-ray doctor`."""

    check: str
    ok: bool
    detail: str  # what was seen and, if not ok, what to fix


class Listener(Protocol):
    """Hears from a session, in order. Called from any one thread at a time."""

    def on_progress(self, step: str) -> None:
        """Session start has reached this step."""

    def on_message(self, message: Message) -> None:
        """The session kernel sent this. A request ends with its reply and its idle status."""

    def on_notice(self, text: str) -> None:
        """A line for the user that is no failure, such as that the link is reconnecting."""

    def on_lost(self, error: GlueRayError) -> None:
        """The session is gone or out of reach for good. Not called after `stop` or `detach`."""


class Channel(Caller, Protocol):
    """The notebook's end of one session.

    Every channel answers the calls STATUS and TAGS of link/session_calls.py. One without an agent
    raises NotSupportedError for calls that it lacks.
    """

    info: SessionInfo
    has_agent: bool  # without one, only execute requests are sent

    def send(self, message: Message) -> None:
        """Pass a message to the session kernel, exactly once. Does not wait for its reply."""

    def interrupt(self) -> None:
        """Stop the running request, which then ends with an error reply."""

    def catch_up(self) -> dict[str, Any] | None:
        """After `Backend.attach`, deliver what was missed, and everything from then on.

        Returns the header of the request that was running at `attach`, if any; its reply and idle
        status are among the messages delivered.
        """

    def stop(self, *, wait: bool) -> list[str]:
        """End the session, and return lines for the user, such as files left behind.

        Without `wait` it returns within two seconds: the notebook kernel is shutting down.
        """

    def detach(self) -> None:
        """Let go, and leave the session running."""


class Backend(Protocol):
    """One place where sessions run. It is built from the settings, and reaches nothing by that."""

    place: str  # as SessionInfo.place; two back ends with one place hold the same sessions

    def start(self, spec: SessionSpec, listener: Listener) -> Channel:
        """Return once cells can run. On any exception, KeyboardInterrupt too, leave nothing."""

    def attach(self, session_id: str, listener: Listener) -> Channel:
        """Take over a running session, given its whole id."""

    def dial(self, session_id: str) -> Connection:
        """For calls to a session's agent that leave it with its notebook. May raise LinkBroken."""

    def list_sessions(self) -> list[SessionSummary]:
        """Running and recently ended sessions."""

    def stop(self, session_id: str) -> list[str]:
        """End a session that we are not attached to, as `Channel.stop` does."""

    def logs(self, session_id: str) -> str:
        """The end of a running or ended session's logs."""

    def diagnose(self) -> list[Finding]:
        """Check, for `glue-ray doctor`, whether a session could start here. Starts nothing."""


def id_taken(session_id: str) -> SessionStartError:
    """For a start with an id that the user chose."""
    return SessionStartError(
        f"There is already a session {session_id}. If it is running, attach with "
        f"%reconnect {session_id}. Or give another id, or none with "
        '%%configure {"session_id": null}.'
    )
