"""Gets a widget's message to a cell on the session that is awaiting it.

ipykernel 7 hands comm messages to a cell during an `await`. Our main thread is blocked for as long
as the session runs the cell, so they are picked up in the thread that reads the shell channel.
Each still goes on to the main thread, which later gives it its busy and idle statuses.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from glue_ray_magics.notebook.arrivals import watch_arrivals
from glue_ray_magics.notebook.controller import Controller
from glue_ray_magics.notebook.kernel_hooks import KernelHooks, settled
from glue_ray_magics.notebook.relay import Relay

if TYPE_CHECKING:
    from glue_ray_magics.link.frames import Json

_AWAITS = re.compile(r"await\b|async\s+(for|with)\b")


class EarlyComms:
    """`ShellRequests` asks it, of each comm message, whether that has been passed on already."""

    def __init__(self, hooks: KernelHooks, controller: Controller, relay: Relay) -> None:
        self._controller = controller
        self._relay = relay
        self._cell = ""  # the code that the main thread is busy with
        self._passed: dict[str, Future[object]] = {}
        self._sender = ThreadPoolExecutor(1, "glue-ray-comms")  # one, to keep their order
        # An older ipykernel holds these messages back from its own cells too.
        if watch_arrivals(hooks, "comm_msg", lambda: bool(self._cell), self._pass_on):
            hooks.wrap_handler("execute_request", self._on_execute)

    def take(self, request: Json) -> Future[object] | None:
        """The session's handling of this message, if it has been sent there."""
        return self._passed.pop(request["header"]["msg_id"], None)

    async def _on_execute(
        self, execute: Callable[..., Any], stream: object, to: object, request: Json
    ) -> None:
        is_main = not request["header"].get("subshell_id")
        if is_main:
            self._cell = request["content"].get("code", "")
        try:
            await settled(execute(stream, to, request))
        finally:
            if is_main:
                self._cell = ""

    def _pass_on(self, request: Json) -> None:
        """Behind a cell that cannot await, a message keeps its turn."""
        content, session = request["content"], self._controller.running()
        if session and content["comm_id"] in self._relay.comms and _AWAITS.search(self._cell):
            outgoing = self._relay.outgoing(request, content)
            self._passed[outgoing.id] = self._sender.submit(session.request, outgoing)
