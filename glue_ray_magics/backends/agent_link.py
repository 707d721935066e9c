"""The notebook's end of the link to an agent: it reconnects, resumes and sends again.

The frames are listed in link/frame_kinds.py.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from glue_ray_magics.link.calls import Answer, call_answered_by, call_frame, read_answer
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.errors import GlueRayError, OutOfReachError, SessionLostError
from glue_ray_magics.link.frame_kinds import (
    ENTRY_NUMBER,
    REQUEST_NUMBER,
    Ack,
    Attach,
    Follow,
    Kind,
    Received,
    Welcome,
)
from glue_ray_magics.link.frames import Bytes, Frame, Json, LinkBroken

_QUIET_RECONNECT_SECONDS = 1.0


class LinkOwner(Protocol):
    """What `AgentLink` tells its channel, from the thread that reads the connection."""

    def on_entry(self, frame: Frame) -> None:
        """The next entry of the agent's log."""

    def on_notice(self, text: str) -> None: ...

    def on_end(self, error: GlueRayError) -> None:
        """The link is over for good, and `close` had not been called."""


class AgentLink:
    """Outlasts its connections, so `AgentChannel` gets each entry and sends each request once."""

    def __init__(
        self,
        dial: Callable[[], Connection],
        owner: LinkOwner,
        reconnect_seconds: float,
        reconnect_hint: str,
        ack_seconds: float,
    ) -> None:
        self._dial = dial
        self._owner = owner
        self._reconnect_seconds = reconnect_seconds
        self._reconnect_hint = reconnect_hint
        self._ack_seconds = ack_seconds
        self._client = uuid.uuid4().hex
        self._changed = threading.Condition()
        self._connection: Connection | None = None
        self._unsent: deque[Frame] = deque()
        self._unconfirmed: deque[Frame] = deque()
        self._calls: dict[int, tuple[Frame, Future[Frame]]] = {}
        self._request_numbers = itertools.count(1)
        self._call_numbers = itertools.count(1)
        self._following = False
        self._cursor = self._acked = 0
        self._end: GlueRayError | None = None

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def open(self) -> Welcome:
        """Attach, and return the agent's welcome. Raises LinkBroken or GlueRayError."""
        welcome = self._attach()
        threading.Thread(target=self._read, name="glue-ray-link", daemon=True).start()
        threading.Thread(target=self._write, name="glue-ray-send", daemon=True).start()
        return welcome

    def follow(self) -> None:
        """Have the agent send its log, from where the last notebook left off."""
        with self._changed:
            if not self._following:
                self._following = True
                self._unsent.append(Follow(self._cursor).to_frame())
                self._changed.notify_all()

    def request(self, frame: Frame) -> None:
        """Queue a request that the agent will act on exactly once."""
        frame.pieces()  # What cannot be sent fails here, in the caller's thread.
        with self._changed:
            self._raise_if_ended()
            frame.body[REQUEST_NUMBER] = next(self._request_numbers)
            self._unconfirmed.append(frame)
            self._unsent.append(frame)
            self._changed.notify_all()

    def call(self, method: str, arguments: Json | None, buffers: Sequence[Bytes]) -> Answer:
        number = next(self._call_numbers)
        frame = call_frame(number, method, arguments, buffers)
        frame.pieces()
        answer: Future[Frame] = Future()
        try:
            with self._changed:
                self._raise_if_ended()
                self._calls[number] = (frame, answer)
                self._unsent.append(frame)
                self._changed.notify_all()
            return read_answer(answer.result())
        finally:
            with self._changed:
                self._calls.pop(number, None)

    def close(self) -> None:
        """Confirm what has been shown, and let go."""
        connection = self._connection
        if connection and self._cursor != self._acked:
            with contextlib.suppress(LinkBroken):
                connection.send([Ack(self._cursor).to_frame()])
        self._finish(SessionLostError("This notebook is no longer attached to the session."))

    def _raise_if_ended(self) -> None:
        if self._end:
            raise self._end

    def _finish(self, error: GlueRayError) -> bool:
        with self._changed:
            if self._end:
                return False
            self._end = error
            connection, self._connection = self._connection, None
            for _, answer in self._calls.values():
                answer.set_exception(error)
            self._calls.clear()
            self._changed.notify_all()
        if connection:
            connection.close()
        return True

    def _attach(self) -> Welcome:
        connection = self._dial()
        try:
            connection.send([Attach(self._client).to_frame()])
            welcome = Welcome.of(_checked(connection.receive()))
            with self._changed:
                self._raise_if_ended()
                if not self._following:
                    self._cursor = self._acked = welcome.after
                self._confirm(welcome.received)
                self._unsent = deque([*self._unconfirmed, *(c for c, _ in self._calls.values())])
                if self._following:
                    self._unsent.appendleft(Follow(self._cursor).to_frame())
                self._connection = connection
                self._changed.notify_all()
        except BaseException:
            connection.close()
            raise
        return welcome

    def _confirm(self, received: int) -> None:
        while self._unconfirmed and self._unconfirmed[0].body[REQUEST_NUMBER] <= received:
            self._unconfirmed.popleft()

    def _read(self) -> None:
        try:
            while connection := self._connection:
                try:
                    self._dispatch(_checked(connection.receive()))
                except LinkBroken as fault:
                    self._connection = None
                    connection.close()
                    self._reconnect(fault)
        except Exception as error:
            ending = (
                error
                if isinstance(error, GlueRayError)
                else SessionLostError(f"The link to the session failed: {error!r}.")
            )
            if self._finish(ending):
                self._owner.on_end(ending)

    def _dispatch(self, frame: Frame) -> None:
        if ENTRY_NUMBER in frame.body:
            if frame.kind == Kind.ENDED:
                # Its owner closes the link on this entry, and the agent waits for the ack.
                self._cursor = frame.body[ENTRY_NUMBER]
            self._owner.on_entry(frame)
            with self._changed:
                caught_up, self._cursor = self._cursor == self._acked, frame.body[ENTRY_NUMBER]
                if caught_up:
                    self._changed.notify_all()
            return
        with self._changed:
            if frame.kind == Kind.RECEIVED:
                self._confirm(Received.of(frame).n)
            elif frame.kind == Kind.ANSWER and (number := call_answered_by(frame)) in self._calls:
                self._calls.pop(number)[1].set_result(frame)

    def _reconnect(self, fault: LinkBroken) -> None:
        told = threading.Event()

        def tell() -> None:
            told.set()
            self._owner.on_notice(
                f"The connection was lost ({str(fault).rstrip('.')}). "
                "Reconnecting; the session keeps running."
            )

        # On a silent network, the first attempt alone takes many seconds to fail.
        notice = threading.Timer(_QUIET_RECONNECT_SECONDS, tell)
        notice.daemon = True
        notice.start()
        try:
            self._keep_attaching()
        finally:
            notice.cancel()
            notice.join()
        if told.is_set() and not self._end:
            self._owner.on_notice("Reconnected.")

    def _keep_attaching(self) -> None:
        began = time.monotonic()
        pause = 0.05
        while not self._end:
            try:
                self._attach()
                return
            except LinkBroken as fault:
                waited = time.monotonic() - began
                if waited >= self._reconnect_seconds:
                    raise OutOfReachError(
                        f"The session has been out of reach for {waited:.0f} seconds "
                        f"({str(fault).rstrip('.')}). It may still be running. "
                        + self._reconnect_hint
                    ) from None
            time.sleep(pause)
            pause = min(2 * pause, 2.0)

    def _write(self) -> None:
        ack_due = 0.0
        while True:
            with self._changed:
                while not self._end:
                    owed = self._cursor != self._acked
                    wait = ack_due - time.monotonic()
                    if self._connection and (self._unsent or (owed and wait <= 0)):
                        break
                    self._changed.wait(wait if self._connection and owed else None)
                connection = self._connection
                if self._end:
                    return
                if not connection:
                    continue
                frames = list(self._unsent)
                self._unsent.clear()
                if self._cursor != self._acked:
                    self._acked = self._cursor
                    frames.append(Ack(self._acked).to_frame())
                ack_due = time.monotonic() + self._ack_seconds
            try:
                connection.send(frames)
            except LinkBroken:
                # The reader notices, once it has read what had already arrived.
                connection.close()
            del frames


def _checked(frame: Frame) -> Frame:
    if frame.kind == Kind.DISPLACED:
        raise SessionLostError(
            "Another notebook took over the session with %reconnect. It keeps running there; "
            "%reconnect with its id takes it back."
        )
    return frame
