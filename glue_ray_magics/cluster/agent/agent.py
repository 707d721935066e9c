"""The process that owns a session: it starts it, watches it, and ends it.

It needs only the standard library until its site has prepared the environment.
"""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from glue_ray_magics.cluster.agent import head_address
from glue_ray_magics.cluster.agent.attachments import Attachments, in_background
from glue_ray_magics.cluster.agent.cell_history import CellHistory
from glue_ray_magics.cluster.agent.lifetime import Lifetime
from glue_ray_magics.cluster.agent.message_log import MessageLog
from glue_ray_magics.cluster.agent.site import Ending, Site
from glue_ray_magics.common.redact import redact_tags
from glue_ray_magics.common.session_log import SessionLog, SessionLogHandler
from glue_ray_magics.link import session_calls as calls
from glue_ray_magics.link.calls import Answer, Handler, KernelCaller
from glue_ray_magics.link.errors import (
    GlueRayError,
    SessionStartError,
    describe_error,
)
from glue_ray_magics.link.frame_kinds import Ended, Kind, Progress, Ready, Start, Stopping
from glue_ray_magics.link.frames import Bytes, Frame, Json
from glue_ray_magics.link.history_calls import CELL_OUTPUT, CELLS, OutputArguments, OutputPage
from glue_ray_magics.link.messages import Message
from glue_ray_magics.link.spec import SessionInfo, SessionSpec

if TYPE_CHECKING:
    from glue_ray_magics.cluster.agent.kernel_relay import KernelRelay

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_UNCLAIMED_SECONDS = 120.0
_CLOSING_SECONDS = 3.0


class Agent:
    """The main program of an embedded session or of a job gives it a `Site`, and calls `run`."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._history = CellHistory()
        self._messages = MessageLog(site.folder, on_entry=self._history.on_entry)
        self._session_log = SessionLog(site.log_folder)
        self._attachments = Attachments(self._messages, self)
        self._spec: SessionSpec | None = None
        self._lifetime: Lifetime | None = None
        self._info: SessionInfo | None = None
        self._relay: KernelRelay | None = None
        self._starter: threading.Thread | None = None
        self._start_error: GlueRayError | None = None
        self._ending: Ending | None = None
        self._cancelled = threading.Event()
        self._kernel = KernelCaller(site.folder)
        self._kernel_calls: set[object] = set()

    def run(self) -> None:
        """Serve until the session has ended and its site is closed."""
        package_log = logging.getLogger("glue_ray_magics")
        package_log.addHandler(SessionLogHandler(self._session_log, "agent"))
        package_log.setLevel(logging.INFO)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, self._on_signal)
        in_background(self._attachments.serve, self._site.accept)
        born = time.monotonic()
        try:
            while not self._cancelled.wait(_TICK_SECONDS):
                if ending := self._ending or self._check(time.monotonic() - born):
                    self._end(ending)
        finally:
            self._end(Ending("its agent failed", failed=True))
            self._close()

    def session_info(self) -> SessionInfo | None:
        return self._info and replace(self._info, kept=bool(self._spec and self._spec.keep))

    def running_cell(self) -> Json | None:
        return self._relay.running_cell() if self._relay else None

    def on_takeover(self) -> None:
        if self._relay:
            self._relay.ask_for_input_again()

    def on_request(self, frame: Frame) -> None:
        if frame.kind == Kind.STOP:
            self._stop()
        elif frame.kind == Kind.START and not self._spec:
            self._spec = Start.of(frame).spec
            self._spec.tags = redact_tags(self._spec.tags)  # they are only shown and stored
            self._lifetime = Lifetime(self._spec)
            self._starter = threading.Thread(target=self._start, args=[self._spec], daemon=True)
            self._starter.start()
        elif frame.kind == Kind.MESSAGE and self._relay:
            message = Message.from_frame(frame)
            self._history.on_request(message)
            self._relay.send(message)
        elif frame.kind == Kind.INTERRUPT and self._relay:
            self._relay.interrupt()

    def find_handler(self, method: str) -> Handler:
        own = {
            **CELLS.answered_by(lambda given: self._history.cells()),
            **CELL_OUTPUT.answered_with_buffers_by(self._cell_output),
            **calls.KEEP.answered_by(self._keep),
            **calls.LOGS.answered_by(lambda given: self._session_log.read()),
            **calls.STATUS.answered_by(lambda given: self._status()),
            **calls.STOP.answered_by(lambda given: self._stop()),
            **calls.TAGS.answered_by(self._set_tags),
        }
        return own.get(method) or self._site.calls.get(method) or partial(self._ask_kernel, method)

    def _start(self, spec: SessionSpec) -> None:
        try:
            plan = self._site.prepare(spec, self._report, self._cancelled)
            from glue_ray_magics.cluster.agent.kernel_relay import KernelRelay

            if self._cancelled.is_set():
                return
            self._relay = KernelRelay(plan, spec, self._site, self._messages, self._end)
            info = self._site.wait_until_ready(self._report, self._cancelled)
            self._report("Connecting the session kernel to Ray")
            connected = self._relay.begin()
        except Exception as error:
            if self._cancelled.is_set():
                return
            if isinstance(error, GlueRayError):
                self._start_error = error
            else:
                _log.exception("The session could not start")
                self._start_error = SessionStartError(f"The session could not start: {error}")
            self._end(Ending(f"it could not start: {error}", failed=True))
            return
        info.versions = {**connected.versions, **info.versions}
        info.nodes = connected.nodes
        info.tags = spec.tags
        info.head_host, info.head_namespace = head_address.host_name(), head_address.pod_namespace()
        self._info = info
        self._messages.append(Ready(info).to_frame(), essential=True)
        _log.info("Session %s is ready", spec.session_id)

    def _report(self, step: str) -> None:
        _log.info("%s", step)
        self._messages.append(Progress(step).to_frame())

    def _check(self, age: float) -> Ending | None:
        if ending := self._site.check(bool(self._spec and self._spec.keep and self._info)):
            return ending
        if not self._lifetime:
            unclaimed = age > _UNCLAIMED_SECONDS and not self._attachments.attached
            return Ending("no notebook came to start it", failed=True) if unclaimed else None
        if not self._info or self._kernel_calls or (self._relay and self._relay.was_active()):
            self._lifetime.note_activity()
        return self._lifetime.check()

    def _on_signal(self, number: int, frame: object) -> None:
        # Taking a lock here could deadlock, so the next tick does the rest.
        name = signal.Signals(number).name
        self._ending = self._ending or Ending(f"its agent was sent {name}")

    def _end(self, ending: Ending) -> None:
        self._ending = self._ending or ending
        self._cancelled.set()

    def _close(self) -> None:
        assert self._ending
        try:
            _log.info("The session is ending because %s", self._ending.reason)
            self._messages.append(Stopping().to_frame(), essential=True)
            if self._relay:
                self._relay.close()
            if self._starter:
                self._starter.join(_CLOSING_SECONDS)
            error = describe_error(self._start_error) if self._start_error else None
            ended = Ended(self._ending.reason, error, self._site.last_message())
            self._messages.append(ended.to_frame(), essential=True)
            if self._attachments.attached:
                self._messages.wait_until_released(_CLOSING_SECONDS)
        finally:
            self._site.close(self._ending)
            self._attachments.close()

    def _stop(self) -> None:
        self._end(Ending("it was stopped"))

    def _keep(self, given: calls.KeepArguments) -> None:
        assert self._spec
        self._spec.keep = bool(given["keep"])

    def _set_tags(self, given: calls.TagsArguments) -> None:
        assert self._spec
        self._spec.tags.update(redact_tags(given["tags"]))
        self._site.save_tags(self._spec.tags)

    def _cell_output(
        self, given: OutputArguments, buffers: Sequence[Bytes]
    ) -> tuple[OutputPage, Sequence[Bytes]]:
        through = self._messages.released if given["only_confirmed"] else None
        return self._history.read(
            given["cell"], given["after"], through=through, wait=given["wait"]
        )

    def _status(self) -> calls.Status:
        if not (self._spec and self._lifetime and self._relay and self._info):
            return {"state": "STARTING"}
        busy = self._relay.running_cell() is not None
        status: calls.Status = {
            "state": "BUSY" if busy else "READY",
            "kept": self._spec.keep,
            "tags": self._spec.tags,
            "nodes_asked": self._spec.number_of_workers,
            "idle_seconds_left": None if busy else self._lifetime.idle_seconds_left(),
            "seconds_left": self._lifetime.seconds_left(),
            "last_cell": self._history.latest(),
        }
        if not busy:
            # A cell in native code could keep the kernel from answering.
            status.update(calls.USAGE.ask(self._kernel, {}))
        return status

    def _ask_kernel(self, method: str, arguments: Json, buffers: Sequence[Bytes]) -> Answer:
        token = object()
        self._kernel_calls.add(token)
        try:
            return self._kernel.call(method, arguments, buffers)
        finally:
            self._kernel_calls.discard(token)
            if self._lifetime:
                self._lifetime.note_activity()
