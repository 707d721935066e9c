"""Calls: questions to a session that are not Jupyter messages, such as status and transfers.

Each is defined once, as a `Call`, in session_calls.py or transfer_calls.py. A call whose answer was
lost is sent again, so every call must be safe to repeat.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypedDict, TypeVar, cast

from glue_ray_magics.common.wire_name import WireName
from glue_ray_magics.link.connection import Connection, SocketConnection
from glue_ray_magics.link.errors import (
    ErrorDescription,
    SessionLostError,
    describe_error,
    rebuild_error,
)
from glue_ray_magics.link.frame_kinds import Kind
from glue_ray_magics.link.frames import Bytes, Frame, Json, LinkBroken

KERNEL_SOCKET = "calls"

A = TypeVar("A", bound=Mapping[str, object])
R = TypeVar("R")


class Method(WireName):
    """The calls' names. A kept session of another release knows them by this text."""

    ADOPT = "adopt"
    CELLS = "cells"
    CELL_OUTPUT = "cells.output"
    KEEP = "keep"
    LAST_MESSAGE = "farewell"
    LOGS = "logs"
    PACKAGE_PART = "package_part"
    STATUS = "status"
    STOP = "stop"
    TAGS = "tags"
    USAGE = "usage"

    VERSIONS = "transfer.versions"
    PUSH = "transfer.push"
    PULL = "transfer.pull"
    UPLOAD = "transfer.upload"
    DOWNLOAD = "transfer.download"
    PUT_CHUNK = "transfer.put"
    GET_CHUNK = "transfer.get"
    COMMIT = "transfer.commit"
    CLOSE = "transfer.close"
    COMPARE_FOLDER = "folders.compare"
    UPDATE_FOLDER = "folders.update"


class NoArguments(TypedDict):
    """The arguments of a call that takes none."""


class Answer(NamedTuple):
    """What a handler returns and a caller gets. `Call` says what type the value has."""

    value: Any = None  # JSON
    buffers: Sequence[Bytes] = ()


Handler = Callable[[Json, Sequence[Bytes]], Answer]
Handlers = dict[str, Handler]


class Caller(Protocol):
    """A way to a session's handlers, such as a channel. `Call.ask` calls it."""

    def call(
        self, method: str, arguments: Json | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        """Wait for the answer, or raise the GlueRayError that the handler raised.

        Several threads may call at once.
        """


@dataclass(frozen=True)
class Call(Generic[A, R]):
    """Ties a name to the types of its arguments and its answer, so that mypy checks both ends."""

    method: Method

    def ask(self, caller: Caller, arguments: A) -> R:
        return self.ask_with_buffers(caller, arguments)[0]

    def ask_with_buffers(
        self, caller: Caller, arguments: A, buffers: Sequence[Bytes] = ()
    ) -> tuple[R, Sequence[Bytes]]:
        return caller.call(self.method.value, dict(arguments), buffers)

    def answered_by(self, answer: Callable[[A], R]) -> Handlers:
        """An entry for a table of handlers."""
        return self.answered_with_buffers_by(lambda given, buffers: (answer(given), ()))

    def answered_with_buffers_by(
        self, answer: Callable[[A, Sequence[Bytes]], tuple[R, Sequence[Bytes]]]
    ) -> Handlers:
        return {self.method.value: lambda given, buffers: Answer(*answer(cast(A, given), buffers))}


class _CallBody(TypedDict):
    """The body of a `call` frame."""

    id: int
    method: str
    arguments: Json


class _AnswerBody(TypedDict, total=False):
    """The body of an `answer` frame: the call's id, and either a value or an error."""

    id: int | None
    value: object
    error: ErrorDescription


def call_frame(number: int, method: str, arguments: Json | None, buffers: Sequence[Bytes]) -> Frame:
    body = _CallBody(id=number, method=method, arguments=arguments or {})
    return Frame(Kind.CALL, dict(body), buffers)


def answer_call(call: Frame, find_handler: Callable[[str], Handler]) -> Frame:
    """Run a call's handler, and return its answer or its error as a frame."""
    asked = cast(_CallBody, call.body)
    body = _AnswerBody(id=asked.get("id"))
    buffers: Sequence[Bytes] = ()
    try:
        body["value"], buffers = find_handler(asked["method"])(asked["arguments"], call.buffers)
    except Exception as error:
        body["error"] = describe_error(error)
    return Frame(Kind.ANSWER, dict(body), buffers)


def call_answered_by(frame: Frame) -> int | None:
    """The number of the call that an `answer` frame belongs to."""
    return cast(_AnswerBody, frame.body)["id"]


def read_answer(frame: Frame) -> Answer:
    body = cast(_AnswerBody, frame.body)
    if "error" in body:
        raise rebuild_error(body["error"])
    return Answer(body["value"], frame.buffers)


@dataclass(frozen=True)
class SocketCaller:
    """Calls an agent or a session kernel on this machine, with no attachment. Raises LinkBroken."""

    path: Path

    def call(
        self, method: str, arguments: Json | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        with closing(SocketConnection.dial(self.path)) as connection:
            return ConnectionCaller(connection).call(method, arguments, buffers)


class ConnectionCaller:
    """Calls over a connection that carries nothing else, from one thread. Raises LinkBroken."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._numbers = itertools.count()

    def call(
        self, method: str, arguments: Json | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        self._connection.send([call_frame(next(self._numbers), method, arguments, buffers)])
        return read_answer(self._connection.receive())


@dataclass(frozen=True)
class KernelCaller:
    """Calls the session kernel in this folder, for its agent or for a notebook on its machine."""

    folder: Path

    def call(
        self, method: str, arguments: Json | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        try:
            return SocketCaller(self.folder / KERNEL_SOCKET).call(method, arguments, buffers)
        except LinkBroken as error:
            raise SessionLostError(f"The session kernel does not answer: {error}.") from error
