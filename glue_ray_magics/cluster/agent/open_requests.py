"""The requests that the session kernel has yet to finish, and the order of their last messages."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from glue_ray_magics.cluster.interrupt_signal import INTERRUPTIBLE
from glue_ray_magics.link.errors import GlueRayError, error_content
from glue_ray_magics.link.messages import Mark, Message, pack

MAX_OUTPUT_BYTES = 128 * 2**20
_REPLY_SECONDS = 10.0


@dataclass
class OpenRequest:
    """How far one request has come, and its messages that are held back to keep their order."""

    message: Message
    started: bool = False
    replied: bool = False
    held_idle: Message | None = None
    idle_since: float = 0.0
    held_reply: Message | None = None
    unanswered_input: Message | None = None
    failure: dict[str, Any] | None = None


class OpenRequests:
    """A request's reply follows its output, and its idle status comes last of all."""

    def __init__(
        self, emit: Callable[[Message], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._emit = emit
        self._clock = clock
        self._open: dict[str, OpenRequest] = {}
        self.latest_cell: dict[str, Any] = {}

    def add(self, message: Message) -> None:
        expects_reply = message.type.endswith("_request")
        self._open[message.id] = OpenRequest(message, replied=not expects_reply)

    def running_cell(self) -> OpenRequest | None:
        return self._first_of(("execute_request",))

    def running_code(self) -> OpenRequest | None:
        """A cell, or a widget's callback."""
        return self._first_of(INTERRUPTIBLE)

    def _first_of(self, types: tuple[str, ...]) -> OpenRequest | None:
        return next(
            (each for each in list(self._open.values()) if each.message.type in types), None
        )

    def on_message(self, message: Message) -> None:
        request = self._open.get(message.parent_id)
        size = len(message.packed_content) + sum(len(buffer) for buffer in message.buffers)
        if size > MAX_OUTPUT_BYTES:
            self._refuse(message, size, request)
        elif message.channel == "shell":
            if request:
                request.replied, request.held_reply = True, message
        elif message.type == "execute_input":
            if request and Mark.EXECUTION_COUNT in request.message.metadata:
                self.latest_cell = message.parent
        elif message.type != "status":
            if request and message.channel == "stdin":
                request.unanswered_input = message
            self._emit(message)
        elif request and message.is_idle_status():
            request.held_idle, request.idle_since = message, self._clock()
        elif request:
            request.started = True
        if request and request.replied and request.held_idle:
            self._finish(request)

    def fail_all(self, failure: dict[str, Any], metadata: dict[str, Any]) -> None:
        """End every open request, for a kernel that never will."""
        for request in list(self._open.values()):
            self._fail(request, failure, metadata)

    def fail_unanswered(self) -> None:
        """ipykernel goes idle with no reply when its own handler raises."""
        for request in list(self._open.values()):
            if request.held_idle and self._clock() - request.idle_since > _REPLY_SECONDS:
                text = "The session kernel failed to handle this. See %session_logs."
                self._fail(request, error_content(GlueRayError(text)), {})

    def _fail(
        self, request: OpenRequest, failure: dict[str, Any], metadata: dict[str, Any]
    ) -> None:
        header = request.message.header
        if request.message.type == "execute_request":
            self._emit(Message.create("iopub", "error", failure, header))
        if not request.replied:
            request.held_reply = _empty_reply(request)
            request.held_reply.metadata = metadata
        request.failure = failure
        request.held_idle = Message.create("iopub", "status", {"execution_state": "idle"}, header)
        self._finish(request)

    def _refuse(self, message: Message, size: int, request: OpenRequest | None) -> None:
        text = (
            f"One output of {size / 2**20:.0f} MB was not shown; the limit is "
            f"{MAX_OUTPUT_BYTES // 2**20} MB. Write it to a file and %download that, or use %pull."
        )
        failure = error_content(GlueRayError(text))
        self._emit(Message.create("iopub", "error", failure, message.parent))
        if request:
            request.failure = failure
            if message.channel == "shell":
                request.replied, request.held_reply = True, _empty_reply(request)

    def _finish(self, request: OpenRequest) -> None:
        assert request.held_idle
        if reply := request.held_reply:
            if request.failure:
                reply.packed_content = pack({"status": "error", **request.failure})
            self._emit(reply)
        # A request that follows the idle status may reuse this id.
        del self._open[request.message.id]
        self._emit(request.held_idle)


def _empty_reply(request: OpenRequest) -> Message:
    reply_type = request.message.type.replace("_request", "_reply")
    return Message.create("shell", reply_type, {}, request.message.header)
