"""What happens around each cell on the session."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ipykernel.ipkernel import IPythonKernel

from glue_ray_magics.cluster.interrupt_signal import INTERRUPTIBLE
from glue_ray_magics.cluster.kernel import ipython_private
from glue_ray_magics.cluster.kernel.interrupts import Interrupts
from glue_ray_magics.cluster.kernel.ipython_private import ShowError
from glue_ray_magics.cluster.kernel.output.cell_output import CellOutput
from glue_ray_magics.cluster.kernel.output.worker_output import WorkerOutput
from glue_ray_magics.cluster.kernel.ray_work import RayWork
from glue_ray_magics.cluster.kernel.waits import WaitWatcher
from glue_ray_magics.common.long_errors import clipped
from glue_ray_magics.common.session_log import SessionLog
from glue_ray_magics.link.errors import error_content, error_lines
from glue_ray_magics.link.frames import Json
from glue_ray_magics.link.messages import Mark
from glue_ray_magics.link.spec import SessionSpec


class SessionKernel(IPythonKernel):
    """ipykernel makes it, and main.py calls `watch_cluster` before it takes any request."""

    def watch_cluster(
        self, spec: SessionSpec, log: SessionLog, on_interrupt: Callable[[], None]
    ) -> None:
        self._output = CellOutput(self)
        self._work = RayWork()
        self.interrupts = Interrupts(on_interrupt)
        self.worker_output = WorkerOutput(self._output, log, spec.framework_logs)
        self._waits = WaitWatcher(self._output, self.interrupts.fail_cell)
        self._publish_idle = ipython_private.idle_publisher(self)
        ipython_private.echo_no_code(self)
        self._pid = os.getpid()
        self._adapt_shell(self.shell)
        for kind in ("comm_open", "comm_msg", "comm_close"):
            self.shell_handlers[kind] = partial(self._handle_comm, self.shell_handlers[kind])

    def _adapt_shell(self, shell: Any) -> None:
        """Not by a subclass: libraries know that they are in a notebook by the class's name."""

        def after_worker_output(show: ShowError) -> ShowError:
            def show_error(kind: type[BaseException], error: Any, lines: list[str]) -> None:
                self.collect_worker_output()
                if replacement := self.interrupts.error_in_place_of(error):
                    kind, error, lines = type(replacement), replacement, error_lines(replacement)
                show(kind, clipped(str(error)), list(map(clipped, lines)))

            return show_error

        ipython_private.wrap_error_display(shell, after_worker_output)
        ipython_private.keep_no_copy_of_prints(shell)
        # `exit` is for the notebook's kernel to act on.
        exit_payload = {"source": "ask_exit", "keepkernel": False}
        shell.ask_exit = lambda: shell.payload_manager.write_payload(exit_payload)

    def collect_worker_output(self) -> None:
        self.worker_output.collect(self._work.last_use)

    def set_parent(self, ident: object, parent: Json, channel: str = "shell") -> None:
        if channel == "shell" and parent["header"]["msg_type"] in INTERRUPTIBLE:
            self.interrupts.expect_cell()
        super().set_parent(ident, parent, channel)

    def _handle_comm(
        self, handle: Callable[..., object], stream: object, ident: object, message: Json
    ) -> None:
        """A widget's callback may run as long as a cell does, and is interrupted like one."""
        if self.interrupts.in_cell:
            # ipykernel handles this during a cell's `await`, and then gives it no idle status.
            handle(stream, ident, message)
            sys.stdout.flush()
            self._publish_idle(message)
            return
        self._work.begin_cell()
        try:
            with self.interrupts.cell():
                handle(stream, ident, message)
        except KeyboardInterrupt as interrupt:
            self._work.abandon(interrupt)

    async def do_execute(self, code: str, silent: bool, *args: object, **kwargs: object) -> Json:
        shell = self.shell
        assert shell is not None
        request = self.get_parent("shell")
        count = request["metadata"].get(Mark.EXECUTION_COUNT)
        if count is not None:
            _align_history(shell, count)
        self._work.begin_cell()
        # Or an earlier cell's error would be taken for this one's.
        shell.last_execution_result = None
        with self._output.cell(None if count is None else request["header"]), self._waits.cell():
            try:
                with self.interrupts.cell():
                    reply: Json = await super().do_execute(code, silent, *args, **kwargs)
                    self.collect_worker_output()
                result: Any = shell.last_execution_result
                error = result and result.error_in_exec
            except KeyboardInterrupt as interrupt:
                # It came just before or after the cell's own code.
                shell.showtraceback(exception_only=True)
                error = interrupt
                reply = {"status": "error", **error_content(interrupt)}
            if error and self.interrupts.happened:
                self._work.abandon(error)
                if replacement := self.interrupts.error_in_place_of(error):
                    reply.update(error_content(replacement))
            if "evalue" in reply:
                reply["evalue"] = clipped(reply["evalue"])
            self.worker_output.end_cell()
        _forget_outputs(shell)
        if os.getpid() != self._pid:
            # A child that the cell forked has run on to the cell's end, and must not serve.
            sys.stdout.flush()
            os._exit(0)
        return reply


def _align_history(shell: Any, count: int) -> None:
    """Cells that ran only in the notebook kernel have counts too, so `In[n]` must skip them."""
    shell.execution_count = count
    history = shell.history_manager
    for inputs in (history.input_hist_parsed, history.input_hist_raw):
        inputs[count:] = []
        inputs.extend([""] * (count - len(inputs)))


def _forget_outputs(shell: Any) -> None:
    """IPython 9 keeps every display for `%notebook`, which would grow with a flood of them."""
    getattr(shell.history_manager, "outputs", {}).clear()
