"""The Channel of a session that has our agent, over any kind of connection."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from glue_ray_magics.backends.agent_link import AgentLink
from glue_ray_magics.link.calls import Answer
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.errors import (
    ClusterError,
    GlueRayError,
    NoSessionError,
    OutOfReachError,
    SessionLostError,
    SessionStartError,
    rebuild_error,
)
from glue_ray_magics.link.frame_kinds import (
    ENTRY_NUMBER,
    Ended,
    Gap,
    Interrupt,
    Kind,
    Notice,
    Progress,
    Ready,
    Start,
    Stop,
    Welcome,
)
from glue_ray_magics.link.frames import Bytes, Frame, Json, LinkBroken
from glue_ray_magics.link.messages import Message
from glue_ray_magics.link.spec import SessionInfo, SessionSpec
from glue_ray_magics.session.backend import Listener

_STOP_SECONDS = 30.0
_HURRIED_STOP_SECONDS = 1.5


class AgentChannel:
    """Turns the log's entries into calls to a `Listener`. Two back ends subclass it.

    `dial` raises LinkBroken for a passing fault, and a GlueRayError for a final one.
    """

    has_agent = True
    info: SessionInfo

    def __init__(
        self,
        dial: Callable[[], Connection],
        listener: Listener,
        *,
        reconnect_seconds: float,
        reconnect_hint: str,
        ack_seconds: float,
    ) -> None:
        self._listener = listener
        self._link = AgentLink(dial, self, reconnect_seconds, reconnect_hint, ack_seconds)
        self._welcome = Welcome(received=0, after=0, info=None, running=None, last=0)
        self._ready: Future[SessionInfo] = Future()
        self._caught_up = threading.Event()
        self._stop_heard = threading.Event()
        self._over = threading.Event()
        self._leaving = False
        self._last_message: list[str] = []
        self._end: GlueRayError | None = None

    def open(self) -> None:
        try:
            self._welcome = self._link.open()
        except LinkBroken as error:
            raise ClusterError(f"The session does not answer: {error}.") from error
        if self._welcome.last <= self._welcome.after:
            self._caught_up.set()

    def start(self, spec: SessionSpec) -> None:
        """Start the session behind a new agent. On any exception the caller must `stop`."""
        self._link.follow()
        self._link.request(Start(spec).to_frame())
        self.info = self._ready.result()

    def join(self) -> None:
        """Take over a session that is running."""
        if not self._welcome.info:
            self.detach()
            raise NoSessionError("That session is still starting. Try again in a moment.")
        self.info = self._welcome.info
        self._ready.set_result(self.info)

    def catch_up(self) -> Json | None:
        self._link.follow()
        self._caught_up.wait()
        return self._welcome.running

    def send(self, message: Message) -> None:
        try:
            self._link.request(message.to_frame())
        except ValueError as error:
            raise GlueRayError(f"This cannot be sent to the session: {error}.") from error

    def interrupt(self) -> None:
        self._link.request(Interrupt().to_frame())
        if not self._link.connected:
            raise ClusterError(
                "The session is out of reach, so the cell may still be running. "
                "It will be interrupted when the connection is back."
            )

    def call(
        self, method: str, arguments: Json | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        return self._link.call(method, arguments, buffers)

    def stop(self, *, wait: bool) -> list[str]:
        self._leaving = True
        try:
            with contextlib.suppress(GlueRayError):
                self._link.follow()
                self._link.request(Stop().to_frame())
            if not wait:
                self._stop_heard.wait(_HURRIED_STOP_SECONDS)
            elif not self._over.wait(_STOP_SECONDS) or isinstance(self._end, OutOfReachError):
                raise ClusterError(
                    "The session did not confirm its stop, and may still be running. Try "
                    "%stop_session again, or `glue-ray stop ID`; %list_sessions shows its state."
                )
        except BaseException:
            # The channel serves on, and tells of the session's end if that comes after all.
            self._leaving = False
            if self._end and self._ready.done() and not self._ready.exception():
                self._listener.on_lost(self._end)
            raise
        self._link.close()
        return self._last_message

    def detach(self) -> None:
        self._leaving = True
        self._link.close()

    def on_entry(self, frame: Frame) -> None:
        if frame.kind == Kind.MESSAGE and not self._leaving:
            self._listener.on_message(Message.from_frame(frame))
        elif frame.kind == Kind.PROGRESS:
            self._listener.on_progress(Progress.of(frame).step)
        elif frame.kind == Kind.NOTICE:
            self._listener.on_notice(Notice.of(frame).text)
        elif frame.kind == Kind.GAP:
            self._listener.on_notice(
                f"[{Gap.of(frame).count} messages of output are missing here: the session made "
                "more than its log could hold while this notebook was not reading.]"
            )
        elif frame.kind == Kind.READY and not self._ready.done():
            self._ready.set_result(Ready.of(frame).info)
        elif frame.kind == Kind.STOPPING:
            self._stop_heard.set()
        elif frame.kind == Kind.ENDED:
            self._on_ended(Ended.of(frame))
        if frame.body[ENTRY_NUMBER] >= self._welcome.last:
            self._caught_up.set()

    def on_notice(self, text: str) -> None:
        if not self._leaving:
            self._listener.on_notice(text)

    def on_end(self, error: GlueRayError) -> None:
        self._end = error
        if not self._ready.done():
            self._ready.set_exception(error)
        elif not self._leaving:
            self._listener.on_lost(error)
        self._caught_up.set()
        self._over.set()

    def _on_ended(self, ended: Ended) -> None:
        self._last_message = ended.last_message
        self._link.close()
        if ended.error:
            self.on_end(rebuild_error(ended.error))
        elif not self._ready.done():
            self.on_end(SessionStartError(f"The session could not start, as {ended.reason}"))
        else:
            self.on_end(session_ended(ended.reason))
        self._stop_heard.set()


def session_ended(reason: str) -> SessionLostError:
    return SessionLostError(
        f"The session ended because {reason}.\nIts variables are gone. "
        "The next cell starts a new session; %session_logs shows this one's logs."
    )
