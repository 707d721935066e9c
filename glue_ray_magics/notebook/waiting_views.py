"""Lets `%reconnect` and `%session_output` show a running cell while they wait behind it.

A reloaded page has lost its tie to the running cell, and the kernel would reach a new request only
when that cell has ended; or never, if it fails. But a page shows whatever is published under a
request of its own, whether or not that has begun.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable
from typing import Any

from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.link.frames import Json
from glue_ray_magics.link.history_calls import CellState
from glue_ray_magics.notebook.arrivals import watch_arrivals
from glue_ray_magics.notebook.controller import Controller
from glue_ray_magics.notebook.kernel_hooks import KernelHooks, plain_header, settled
from glue_ray_magics.notebook.output_view import Emit, show_output
from glue_ray_magics.session.history import read_output, recent_cells
from glue_ray_magics.session.session import Session

_VIEW = re.compile(r"\s*%(?P<magic>reconnect|session_output)( +(?P<id>[^\s#]+))?( +#.*)?\s*")
_LOOK_SECONDS = 1.0
_LAST_OUTPUT_SECONDS = 30.0


class _View:
    """One waiting request. It shows the session's latest cell, and those that run after it."""

    def __init__(self, session: Session, emit: Emit, *, is_reconnect: bool) -> None:
        self.session = session
        self.is_reconnect = is_reconnect
        self.shown = 0  # the number of the last cell that was shown
        self._has_shown_failure = False
        self._emit = emit
        self._pausing = threading.Event()
        self._thread: threading.Thread | None = None

    def follow(self, running_id: str) -> None:
        if not (self._thread and self._thread.is_alive()):
            self._pausing.clear()
            self._thread = threading.Thread(
                target=self._show, args=[running_id], name="glue-ray-view", daemon=True
            )
            self._thread.start()

    def pause(self, reply: Json) -> None:
        """Returns once all of the cell that has this reply has been shown."""
        assert self._thread
        self._pausing.set()
        self._thread.join(_LAST_OUTPUT_SECONDS)
        if reply["status"] == "error" and not self._has_shown_failure:
            # It failed in the notebook kernel, as when the session is lost.
            self._emit("error", {key: reply.get(key) for key in ("ename", "evalue", "traceback")})

    def _show(self, running_id: str) -> None:
        self._has_shown_failure = False
        with contextlib.suppress(GlueRayError):  # the running cell or the magic itself gives it
            while True:
                is_last_look = self._pausing.is_set()
                cells = recent_cells(self.session.channel)
                for cell in cells if self.shown else cells[-1:]:
                    if cell["number"] > self.shown:
                        self._show_cell(cell["number"], is_open=cell["request_id"] == running_id)
                if is_last_look:
                    return
                self._pausing.wait(_LOOK_SECONDS)

    def _show_cell(self, number: int, *, is_open: bool) -> None:
        pages = read_output(
            self.session.channel,
            number,
            follow=lambda: not self._pausing.is_set(),
            past_its_end=is_open,
        )
        state = show_output(self._emit, pages)["state"]
        self.shown = number
        self._has_shown_failure = state in (CellState.FAILED, CellState.INTERRUPTED)


class WaitingViews:
    """The extension makes one after the router, whose `do_execute` it wraps."""

    def __init__(self, hooks: KernelHooks, controller: Controller) -> None:
        self._hooks = hooks
        self._controller = controller
        self._lock = threading.Lock()
        self._running: Json | None = None  # the header of the main shell's cell
        self._views: dict[str, _View] = {}  # by their requests' ids
        if watch_arrivals(hooks, "execute_request", lambda: bool(self._running), self._on_arrival):
            hooks.wrap_method("do_execute", self._do_execute)

    def _on_arrival(self, request: Json) -> None:
        header, code = plain_header(request["header"]), request["content"].get("code", "")
        asked, session = _VIEW.fullmatch(code), self._controller.running()
        if not (asked and session and session.channel.has_agent):
            return
        if not session.channel.info.session_id.startswith(asked["id"] or ""):
            return

        def emit(message_type: str, content: dict[str, Any]) -> None:
            self._hooks.publish(message_type, content, header)

        with self._lock:
            # The page that sent the running cell shows it already, and may be in a Run All.
            if self._running and self._running.get("session") != header.get("session"):
                view = _View(session, emit, is_reconnect=asked["magic"] == "reconnect")
                self._views[header["msg_id"]] = view
                view.follow(self._running["msg_id"])

    async def _do_execute(self, execute: Callable[..., Any], **options: Any) -> Any:
        request = self._hooks.current_request()
        header = request["header"]
        if header.get("subshell_id"):
            return await settled(execute(**options))
        with self._lock:
            own = self._views.pop(header["msg_id"], None)
            self._running = header
            for view in self._views.values():
                view.follow(header["msg_id"])
        if own and own.shown and own.session is self._controller.running():
            self._controller.cells_on_session |= own.is_reconnect
            options["code"] = f"# {options['code'].strip()}"  # it has done its work
        try:
            reply = await settled(execute(**options))
        finally:
            with self._lock:
                self._running = None
        # A page takes no more output for a request once that has its reply.
        with contextlib.suppress(KeyboardInterrupt):
            for view in self._views.values():
                view.pause(reply)
        if reply["status"] != "ok" and request["content"].get("stop_on_error", True):
            self._views.clear()  # ipykernel now drops the requests that wait
        return reply
