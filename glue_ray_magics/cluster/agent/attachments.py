"""The agent's end of the link: one attached notebook at a time, resumed without loss.

The frames are listed in link/frame_kinds.py.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Protocol

from glue_ray_magics.cluster.agent.message_log import MessageLog, number_of
from glue_ray_magics.link.calls import Handler, answer_call
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.frame_kinds import (
    REQUEST_NUMBER,
    Ack,
    Attach,
    Displaced,
    Follow,
    Kind,
    Received,
    Welcome,
)
from glue_ray_magics.link.frames import Frame, Json, LinkBroken
from glue_ray_magics.link.spec import SessionInfo

_log = logging.getLogger(__name__)


class Host(Protocol):
    """What `Attachments` needs of the agent."""

    def session_info(self) -> SessionInfo | None:
        """None until the session has started."""

    def running_cell(self) -> Json | None:
        """The header of its request."""

    def on_takeover(self) -> None: ...

    def on_request(self, frame: Frame) -> None: ...

    def find_handler(self, method: str) -> Handler: ...


def in_background(target: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


class Attachments:
    """Serves each connection that the agent accepts, on threads of its own."""

    def __init__(self, log: MessageLog, host: Host) -> None:
        self._log = log
        self._host = host
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._client = ""
        self._received = 0
        self._displaced: set[str] = set()

    @property
    def attached(self) -> bool:
        return self._connection is not None

    def serve(self, accept: Callable[[], Connection]) -> None:
        while True:
            try:
                connection = accept()
            except (OSError, LinkBroken):
                return
            in_background(self._read, connection)

    def close(self) -> None:
        if connection := self._connection:
            connection.close()

    def _read(self, connection: Connection) -> None:
        try:
            while True:
                self._dispatch(connection, connection.receive())
        except LinkBroken as error:
            _log.info("A connection ended: %s", error)
        except Exception as error:
            # Only the kind is logged: the text could quote what a cell holds.
            _log.warning("A connection sent a frame that made no sense (%s)", type(error).__name__)
        finally:
            with self._lock:
                if self._connection is connection:
                    self._connection = None
            connection.close()

    def _dispatch(self, connection: Connection, frame: Frame) -> None:
        if frame.kind == Kind.ATTACH:
            self._attach(connection, str(Attach.of(frame).client))
        elif frame.kind == Kind.CALL:
            # Calls need no attachment, so asking about a session never takes it over.
            in_background(self._answer, connection, frame)
        else:
            with self._lock:
                if connection is not self._connection:
                    raise LinkBroken("it is not the attached one")
                if frame.kind == Kind.ACK:
                    self._log.release(int(Ack.of(frame).seq))
                elif frame.kind == Kind.FOLLOW:
                    after = max(0, min(int(Follow.of(frame).after), self._log.last))
                    in_background(self._write, connection, after)
                elif frame.body[REQUEST_NUMBER] > self._received:
                    self._received = frame.body[REQUEST_NUMBER]
                    self._host.on_request(frame)

    def _attach(self, connection: Connection, client: str) -> None:
        if client in self._displaced:
            connection.send([Displaced().to_frame()])
            raise LinkBroken("its notebook had been displaced")
        with self._lock:
            previous, self._connection = self._connection, connection
            takeover = client != self._client
            if takeover:
                # If that notebook is away now, its reconnecting must not take the session back.
                self._displaced.add(self._client)
                self._client, self._received = client, 0
                self._host.on_takeover()
            info, running = self._host.session_info(), self._host.running_cell()
            welcome = Welcome(self._received, self._log.released, info, running, self._log.last)
        if previous:
            in_background(_dismiss, previous, takeover)
        connection.send([welcome.to_frame()])

    def _write(self, connection: Connection, cursor: int) -> None:
        confirmed = 0
        with contextlib.suppress(LinkBroken):
            while self._connection is connection:
                frames = self._log.read(cursor, timeout=5)
                if frames and self._connection is connection:
                    cursor = number_of(frames[-1])
                    if confirmed != self._received:
                        confirmed = self._received
                        frames = [Received(confirmed).to_frame(), *frames]
                    connection.send(frames)

    def _answer(self, connection: Connection, call: Frame) -> None:
        with contextlib.suppress(LinkBroken):
            connection.send([answer_call(call, self._host.find_handler)])


def _dismiss(connection: Connection, displaced: bool) -> None:
    if displaced:
        with contextlib.suppress(LinkBroken):
            connection.send([Displaced().to_frame()])
    connection.close()
