"""Passes messages between the agent's log and the session kernel, and interrupts the kernel.

One thread does all of it, and never waits for the notebook: ZeroMQ drops what a stalled reader
leaves.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import zmq

from glue_ray_magics.cluster.agent.kernel_process import KernelProcess
from glue_ray_magics.cluster.agent.message_log import MessageLog
from glue_ray_magics.cluster.agent.native_output import NativeOutput
from glue_ray_magics.cluster.agent.open_requests import OpenRequests
from glue_ray_magics.cluster.agent.site import Ending, KernelPlan, Site
from glue_ray_magics.cluster.agent.stream_batcher import StreamBatcher
from glue_ray_magics.cluster.kernel_pipes import Connected, KernelOrders, decode_report
from glue_ray_magics.common.session_log import SessionLog
from glue_ray_magics.link.errors import SessionStartError, error_content
from glue_ray_magics.link.frame_kinds import Notice
from glue_ray_magics.link.frames import Json
from glue_ray_magics.link.messages import Mark, Message
from glue_ray_magics.link.spec import SessionSpec

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_STUCK_SECONDS = 4.0


class KernelRelay:
    """Owns the session kernel's process. Any of the agent's threads may call it."""

    def __init__(
        self,
        plan: KernelPlan,
        spec: SessionSpec,
        site: Site,
        messages: MessageLog,
        end_session: Callable[[Ending], None],
    ) -> None:
        self._plan, self._spec, self._site = plan, spec, site
        self._messages = messages
        self._end_session = end_session
        self._session_log = SessionLog(site.log_folder)
        self._batcher = StreamBatcher(self._append)
        self._requests = OpenRequests(self._batcher.add)
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._woken, self._wake = os.pipe()
        self._ready: Future[Connected] = Future()
        self._active = self._closing = self._restarting = False
        self._launch()
        self._thread = threading.Thread(target=self._run, name="kernel-relay", daemon=True)
        self._thread.start()

    def begin(self) -> Connected:
        """Have the kernel connect to Ray, and return what it says of itself."""
        self._schedule(self._give_orders)
        return self._ready.result()

    def send(self, message: Message) -> None:
        self._schedule(lambda: self._send(message))

    def interrupt(self) -> None:
        self._schedule(self._on_interrupt)

    def running_cell(self) -> Json | None:
        request = self._requests.running_cell()
        return request.message.header if request else None

    def ask_for_input_again(self) -> None:
        """For a notebook that takes over while the cell is waiting in `input()`."""
        cell = self._requests.running_cell()
        if cell and (question := cell.unanswered_input):
            self._append(question)

    def was_active(self) -> bool:
        """Whether a cell has run since this was last asked."""
        active, self._active = self._active, False
        return active or self._requests.running_code() is not None

    def close(self) -> None:
        self._closing = True
        self._schedule(lambda: None)
        self._thread.join()

    def _schedule(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        os.write(self._wake, b".")

    def _launch(self) -> None:
        self._kernel = KernelProcess(self._plan, self._site.folder, self._site.log_folder)
        self._native = NativeOutput(self._session_log, self._spec.framework_logs)
        self._poller = zmq.Poller()
        kernel = self._kernel
        for source in (*kernel.sockets.values(), *kernel.pipes, kernel.reports, self._woken):
            self._poller.register(source, zmq.POLLIN)
        self._connected: Connected | None = None
        self._subscribed = self._serving = False
        self._connect_by: float | None = None
        self._interrupt_owed = self._said_stuck = False
        self._unheard_since: float | None = None

    def _give_orders(self) -> None:
        self._connect_by = time.monotonic() + 60 * self._spec.start_timeout
        self._kernel.begin(KernelOrders(self._spec, self._plan.variables))

    def _run(self) -> None:
        try:
            while not self._closing:
                self._turn()
        except Exception as error:
            _log.exception("The relay failed")
            self._lose(f"the agent could not relay its messages ({error!r})")
        finally:
            self._batcher.flush()
            self._kernel.close(politely=self._serving and not self._requests.running_cell())
            if not self._ready.done():
                self._ready.set_exception(SessionStartError("The session was stopped."))

    def _turn(self) -> None:
        due = self._batcher.seconds_until_due()
        ready = dict(self._poller.poll(math.ceil(1000 * (_POLL_SECONDS if due is None else due))))
        kernel = self._kernel
        # Pipes come first, so what a program wrote lands before the end of its cell.
        for descriptor in [each for each in kernel.pipes if each in ready]:
            self._read_pipe(descriptor)
        for channel, socket in kernel.sockets.items():
            if socket in ready and (message := kernel.receive(channel)):
                self._subscribed = self._subscribed or channel == "iopub"
                if message.type != "iopub_welcome" and channel != "control":
                    self._requests.on_message(message)
        if kernel.reports in ready:
            self._read_reports()
        if self._woken in ready:
            os.read(self._woken, 4096)
            with contextlib.suppress(queue.Empty):
                while True:
                    self._tasks.get_nowait()()
        if self._batcher.seconds_until_due() == 0:
            self._batcher.flush()
        if not self._serving:
            self._watch_start()
        self._watch_interrupt()
        if not any(socket in ready for socket in kernel.sockets.values()):
            self._requests.fail_unanswered()
            self._watch_death()

    def _append(self, message: Message) -> None:
        essential = message.channel != "iopub" or message.type in ("status", "error")
        self._messages.append(message.to_frame(), essential=essential)

    def _send(self, message: Message) -> None:
        if message.channel == "shell":
            self._requests.add(message)
            # An editor that polls for variables must not keep a forgotten session alive.
            self._active |= message.type == "comm_msg" or Mark.EXECUTION_COUNT in message.metadata
        elif cell := self._requests.running_cell():
            cell.unanswered_input = None
        self._kernel.send(message)

    def _read_pipe(self, descriptor: int) -> None:
        name = self._kernel.pipes[descriptor]
        text = self._native.read(descriptor, name)
        if text is None:
            self._poller.unregister(descriptor)
            del self._kernel.pipes[descriptor]
        elif text and self._serving and self._requests.latest_cell:
            running = self.running_cell() or self._requests.latest_cell
            content = {"name": name, "text": text}
            self._batcher.add(Message.create("iopub", "stream", content, running))
        elif text and not self._serving:
            self._session_log.write(text)

    def _read_reports(self) -> None:
        data = os.read(self._kernel.reports, 2**16)
        if not data:
            self._poller.unregister(self._kernel.reports)
        for line in data.splitlines():
            report = decode_report(line)
            if isinstance(report, Connected):
                self._connected = report
            else:
                self._unheard_since, self._said_stuck = None, False

    def _watch_start(self) -> None:
        if self._connected and self._subscribed:
            self._serving = True
            if self._restarting:
                self._restarting = False
                text = "The session kernel was restarted, so its variables are gone."
                failure = error_content(KeyboardInterrupt(text))
                self._requests.fail_all(failure, {Mark.KERNEL_RESTARTED: True})
            else:
                self._ready.set_result(self._connected)
        elif self._connected:
            # Whatever is published before our subscription arrives is lost, so ask until we hear.
            self._kernel.send(Message.create("shell", "kernel_info_request", {}, {}))
        elif self._connect_by and time.monotonic() > self._connect_by:
            limit = f"its %start_timeout of {self._spec.start_timeout:g} minutes"
            self._lose(f"its kernel could not connect to Ray within {limit}")

    def _on_interrupt(self) -> None:
        if not self._requests.running_code() or not self._serving:
            return
        if not self._said_stuck:
            self._interrupt_owed = True
            # Counted from now: native code may hold back even the news that the cell has started.
            self._unheard_since = self._unheard_since or time.monotonic()
            return
        self._notice("Restarting the session kernel.")
        self._kernel.close(politely=False)
        self._restarting = True
        self._launch()
        self._give_orders()

    def _watch_interrupt(self) -> None:
        cell = self._requests.running_code()
        if not cell:
            self._interrupt_owed = self._said_stuck = False
            self._unheard_since = None
        elif self._interrupt_owed and cell.started:
            self._interrupt_owed = False
            self._kernel.interrupt()
        elif self._unheard_since and time.monotonic() - self._unheard_since > _STUCK_SECONDS:
            self._unheard_since, self._said_stuck = None, True
            self._notice(
                "The cell is stuck in native code and has not seen the interrupt. Wait for it, or "
                "interrupt again to restart the session kernel, which loses its variables."
            )

    def _watch_death(self) -> None:
        if death := self._kernel.death():
            for descriptor in list(self._kernel.pipes):
                self._read_pipe(descriptor)
            last_errors = "" if self._serving else self._native.last_errors()
            self._lose(f"its kernel {death}" + (f":\n{last_errors}" if last_errors else ""))

    def _notice(self, text: str) -> None:
        self._batcher.flush()
        self._messages.append(Notice(text).to_frame(), essential=True)

    def _lose(self, reason: str) -> None:
        self._closing = True
        self._end_session(Ending(reason, failed=True))
