"""Calls: questions to a session that are not Jupyter messages, such as status and transfers.

A call whose answer was lost is sent again, so every call must be safe to repeat.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from glue_ray_magics.link.connection import SocketConnection
from glue_ray_magics.link.errors import describe_error, rebuild_error
from glue_ray_magics.link.frames import Bytes, Frame

KERNEL_SOCKET = "calls"


class Answer(NamedTuple):
    value: Any = None  # JSON
    buffers: Sequence[Bytes] = ()


Handler = Callable[[dict[str, Any], Sequence[Bytes]], Answer]


class Caller(Protocol):
    def call(
        self, method: str, arguments: dict[str, Any] | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        """Wait for the answer, or raise the GlueRayError that the handler raised.

        Several threads may call at once.
        """


def call_frame(
    number: int, method: str, arguments: dict[str, Any] | None, buffers: Sequence[Bytes]
) -> Frame:
    return Frame("call", {"id": number, "method": method, "arguments": arguments or {}}, buffers)


def answer_call(call: Frame, find_handler: Callable[[str], Handler]) -> Frame:
    """Run a call's handler, and return its answer or its error as a frame."""
    try:
        handler = find_handler(call.body["method"])
        value, buffers = handler(call.body["arguments"], call.buffers)
    except Exception as error:
        return Frame("answer", {"id": call.body.get("id"), "error": describe_error(error)})
    return Frame("answer", {"id": call.body.get("id"), "value": value}, buffers)


def read_answer(frame: Frame) -> Answer:
    if "error" in frame.body:
        raise rebuild_error(frame.body["error"])
    return Answer(frame.body["value"], frame.buffers)


def call_socket(
    path: Path, method: str, arguments: dict[str, Any] | None, buffers: Sequence[Bytes]
) -> Answer:
    """Make one call to the session kernel's own socket. Raises LinkBroken."""
    with closing(SocketConnection.dial(path)) as connection:
        connection.send([call_frame(0, method, arguments, buffers)])
        return read_answer(connection.receive())
