"""One session from its start to its end, and the requests that are made of it."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from glue_ray_magics.link.errors import GlueRayError, NoSessionError, SessionLostError
from glue_ray_magics.link.messages import Message
from glue_ray_magics.link.spec import SessionSpec
from glue_ray_magics.session import states
from glue_ray_magics.session.backend import Backend, Channel
from glue_ray_magics.session.states import Event, State
from glue_ray_magics.session.tensorboard import with_advice

_SHUTDOWN_FOLLOWS_SECONDS = 1.5


class FrontEnd(Protocol):
    """Where a session's output goes. Called from the back end's threads."""

    def publish(self, message: Message) -> None: ...

    def progress(self, step: str) -> None: ...

    def notice(self, text: str) -> None: ...

    def replaying(self) -> AbstractContextManager[None]:
        """What is published meanwhile is a backlog."""

    def read_input(self, prompt: str, password: bool) -> str:
        """Called in the thread that made the request."""


class Session:
    """The controller and the router call it, and it is its channel's `Listener`."""

    channel: Channel

    def __init__(self, backend: Backend, front_end: FrontEnd) -> None:
        self.backend = backend
        self.state = State.NEW
        self.loss: GlueRayError | None = None
        self._front_end = front_end
        self._lock = threading.Lock()
        self._inboxes: dict[str, queue.SimpleQueue[Message | GlueRayError]] = {}
        # While catching up, we do not yet know which request we will wait for.
        self._missed: dict[str, queue.SimpleQueue[Message | GlueRayError]] | None = None
        self._earlier: Sequence[Message] = ()
        self._showing_earlier = threading.Lock()

    def start(self, spec: SessionSpec) -> None:
        self._open(lambda: self.backend.start(spec, self))

    def attach(self, session_id: str) -> None:
        self._open(lambda: self.backend.attach(session_id, self))

    def request(self, message: Message, timeout: float | None = None) -> Message | None:
        """Send a message and wait until the session kernel is done with it.

        Returns its reply, if it has one. Raises TimeoutError, or the error that lost the session.
        """
        inbox = self._inbox(message.id)
        try:
            self.channel.send(message)
            return self._wait(inbox, timeout)
        finally:
            self._inboxes.pop(message.id, None)

    def follow(self, earlier: Sequence[Message] = ()) -> Message | None:
        """After `attach`, show what was missed and wait for the cell that is running, if any.

        `earlier` is the start of one cell's output, and goes just before the rest of it.
        """
        self._missed, self._earlier = {}, earlier
        try:
            with self._front_end.replaying():
                running = self.channel.catch_up()
                self._show_earlier()
            if not running:
                return None
            with self._lock:
                inbox = self._missed.get(running["msg_id"], queue.SimpleQueue())
                self._inboxes[running["msg_id"]] = inbox
        finally:
            self._missed = None
        try:
            return self._wait(self._inbox(running["msg_id"]), None)
        finally:
            del self._inboxes[running["msg_id"]]

    def stop(self, *, wait: bool = True) -> list[str]:
        if not self._try(Event.STOP):
            return []
        try:
            last_message = self.channel.stop(wait=wait)
        except BaseException:
            self._try(Event.STOP_FAILED)
            if self.loss:
                self._try(Event.LOSE)
            raise
        self._try(Event.STOPPED)
        self._fail_requests(SessionLostError("The session was stopped."))
        return last_message

    def detach(self) -> None:
        if self._try(Event.DETACH):
            self.channel.detach()
            self._fail_requests(SessionLostError("This notebook left the session."))

    def on_progress(self, step: str) -> None:
        self._front_end.progress(step)

    def on_notice(self, text: str) -> None:
        self._front_end.notice(text)

    def on_message(self, message: Message) -> None:
        if (earlier := self._earlier) and message.parent_id == earlier[0].parent_id:
            self._show_earlier()
        if message.channel == "iopub" and message.type not in ("status", "execute_input"):
            self._publish(message)
        elif message.channel != "iopub" or message.is_idle_status():
            with self._lock:
                inbox, missed = self._inboxes.get(message.parent_id), self._missed
                if inbox is None and missed is not None:
                    inbox = missed.setdefault(message.parent_id, queue.SimpleQueue())
            if inbox is not None:
                inbox.put(message)

    def on_lost(self, error: GlueRayError) -> None:
        self.loss = error
        if self._try(Event.LOSE):
            self._fail_requests(error)

    def _show_earlier(self) -> None:
        with self._showing_earlier:
            try:
                for message in self._earlier:
                    self._publish(message)
            finally:
                self._earlier = ()

    def _publish(self, message: Message) -> None:
        if self.state is State.READY:  # until then there is no channel
            message = with_advice(message, self.channel.info)
        self._front_end.publish(message)

    def _open(self, open_channel: Callable[[], Channel]) -> None:
        self.state = states.move(self.state, Event.START)
        try:
            self.channel = open_channel()
        except BaseException:
            self._try(Event.LOSE)
            raise
        self._try(Event.STARTED)

    def _try(self, event: Event) -> bool:
        """Threads race to end a session; the first one's event counts."""
        with self._lock:
            allowed = states.allows(self.state, event)
            if allowed:
                self.state = states.move(self.state, event)
            return allowed

    def _inbox(self, request_id: str) -> queue.SimpleQueue[Message | GlueRayError]:
        inbox = self._inboxes.setdefault(request_id, queue.SimpleQueue())
        if self.state is not State.READY:
            inbox.put(self.loss or SessionLostError("The session has ended."))
        return inbox

    def _fail_requests(self, error: GlueRayError) -> None:
        for inbox in list(self._inboxes.values()):
            inbox.put(error)

    def _wait(
        self, inbox: queue.SimpleQueue[Message | GlueRayError], timeout: float | None
    ) -> Message | None:
        reply = None
        interrupt_due: float | None = None
        while True:
            try:
                left = timeout if interrupt_due is None else interrupt_due - time.monotonic()
                item = inbox.get(timeout=None if left is None else max(left, 0))
                if isinstance(item, GlueRayError):
                    raise item
                if item.channel == "iopub":
                    return reply
                if item.channel == "shell":
                    reply = item
                elif inbox.empty():
                    self._answer_input(item)
            except queue.Empty:
                if interrupt_due is None:
                    raise TimeoutError from None
                interrupt_due = None
                self.channel.interrupt()
            except KeyboardInterrupt:
                # Jupyter interrupts a kernel just before shutting it down, and the cell of a kept
                # session must outlast that.
                pause = _SHUTDOWN_FOLLOWS_SECONDS if self.channel.info.kept else 0
                interrupt_due = time.monotonic() + pause

    def _answer_input(self, request: Message) -> None:
        asked: dict[str, Any] = request.content()
        value = self._front_end.read_input(asked["prompt"], asked["password"])
        self.channel.send(Message.create("stdin", "input_reply", {"value": value}, request.header))


def find_session(backend: Backend, wanted: str, *, running: bool) -> str:
    """The id that is `wanted`, or else the only one that starts with it."""
    if not wanted.strip():
        raise NoSessionError("The session's id is empty. %list_sessions lists them.")
    sessions = backend.list_sessions()
    exact = [each for each in sessions if each.session_id == wanted]
    matches = exact or [each for each in sessions if each.session_id.startswith(wanted)]
    live = [each for each in matches if not each.ended]
    candidates = sorted({each.session_id for each in (live if running and live else matches)})
    if not candidates:
        raise NoSessionError(
            f"There is no session {wanted!r} on {backend.place}. %list_sessions lists them; "
            "for one that runs elsewhere, give %cluster first."
        )
    if running and not live:
        reason = f" because {matches[-1].reason}" if matches[-1].reason else ""
        raise NoSessionError(f"Session {matches[-1].session_id} has ended{reason}.")
    if len(candidates) > 1:
        raise NoSessionError(f"{wanted!r} could be {' or '.join(candidates)}. Give more of the id.")
    return candidates[0]
