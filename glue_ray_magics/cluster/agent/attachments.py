"""The agent's end of the link: one attached notebook at a time, resumed without loss.

notebook -> agent                        agent -> notebook
attach {client}                          welcome {received, after, last, ...}
start, message, interrupt, stop {n}      received {n}
follow {after}, ack {seq}                the log's entries {seq}
call {id}                                answer {id}
                                         displaced

Requests are numbered by the notebook, so one that is sent again is acted on once.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any, Protocol

from glue_ray_magics.cluster.agent.message_log import MessageLog, number_of
from glue_ray_magics.link.calls import Handler, answer_call
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.frames import Frame, LinkBroken

_log = logging.getLogger(__name__)


class Host(Protocol):
    def describe(self) -> dict[str, Any]:
        """What a notebook that attaches must know."""

    def on_takeover(self) -> None: ...

    def on_request(self, frame: Frame) -> None: ...

    def find_handler(self, method: str) -> Handler: ...


def in_background(target: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


class Attachments:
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
        if frame.kind == "attach":
            self._attach(connection, str(frame.body["client"]))
        elif frame.kind == "call":
            # Calls need no attachment, so asking about a session never takes it over.
            in_background(self._answer, connection, frame)
        else:
            with self._lock:
                if connection is not self._connection:
                    raise LinkBroken("it is not the attached one")
                if frame.kind == "ack":
                    self._log.release(int(frame.body["seq"]))
                elif frame.kind == "follow":
                    after = max(0, min(int(frame.body["after"]), self._log.last))
                    in_background(self._write, connection, after)
                elif frame.body["n"] > self._received:
                    self._received = frame.body["n"]
                    self._host.on_request(frame)

    def _attach(self, connection: Connection, client: str) -> None:
        if client in self._displaced:
            connection.send([Frame("displaced")])
            raise LinkBroken("its notebook had been displaced")
        with self._lock:
            previous, self._connection = self._connection, connection
            takeover = client != self._client
            if takeover:
                self._displaced.add(self._client)
                self._client, self._received = client, 0
                self._host.on_takeover()
            place = {"received": self._received, "after": self._log.released}
            welcome = {**place, **self._host.describe()}
        if previous:
            in_background(_dismiss, previous, takeover)
        connection.send([Frame("welcome", {**welcome, "last": self._log.last})])

    def _write(self, connection: Connection, cursor: int) -> None:
        confirmed = 0
        with contextlib.suppress(LinkBroken):
            while self._connection is connection:
                frames = self._log.read(cursor, timeout=5)
                if frames and self._connection is connection:
                    cursor = number_of(frames[-1])
                    if confirmed != self._received:
                        confirmed = self._received
                        frames = [Frame("received", {"n": confirmed}), *frames]
                    connection.send(frames)

    def _answer(self, connection: Connection, call: Frame) -> None:
        with contextlib.suppress(LinkBroken):
            connection.send([answer_call(call, self._host.find_handler)])


def _dismiss(connection: Connection, displaced: bool) -> None:
    if displaced:
        with contextlib.suppress(LinkBroken):
            connection.send([Frame("displaced")])
    connection.close()
