"""What happens around each cell on the session."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from traitlets import Type

from glue_ray_magics.cluster.kernel.cell_output import CellOutput
from glue_ray_magics.cluster.kernel.interrupts import Interrupts
from glue_ray_magics.cluster.kernel.ray_work import RayWork
from glue_ray_magics.cluster.kernel.waits import WaitWatcher
from glue_ray_magics.cluster.kernel.worker_output import WorkerOutput
from glue_ray_magics.link.session_log import SessionLog
from glue_ray_magics.link.spec import SessionSpec


class SessionShell(ZMQInteractiveShell):
    """It overrides two private methods of IPython's; see tests/contract/test_private_names.py."""

    @contextlib.contextmanager
    def _tee(self, channel: str) -> Iterator[None]:
        # IPython 9 would keep a copy of all that cells print, for ever.
        yield

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        kernel: SessionKernel = self.kernel  # type: ignore[assignment]
        kernel.collect_worker_output()
        if replacement := kernel.interrupts.error_in_place_of(evalue):
            etype, evalue = type(replacement), replacement
            stb = [f"\x1b[31m{etype.__name__}\x1b[0m: {evalue}"]
        super()._showtraceback(etype, evalue, stb)

    def ask_exit(self) -> None:
        # `exit` is for the notebook's kernel to act on.
        self.payload_manager.write_payload({"source": "ask_exit", "keepkernel": False})  # type: ignore[union-attr]


class SessionKernel(IPythonKernel):
    shell_class = Type(SessionShell)

    def watch_cluster(
        self, spec: SessionSpec, log: SessionLog, on_interrupt: Callable[[], None]
    ) -> None:
        self._output = CellOutput(self)
        self._work = RayWork()
        self.interrupts = Interrupts(on_interrupt)
        self.worker_output = WorkerOutput(self._output, log, spec.framework_logs)
        self._waits = WaitWatcher(self._output, self.interrupts.fail_cell)
        self._pid = os.getpid()

    def collect_worker_output(self) -> None:
        self.worker_output.collect(self._work.last_use)

    def set_parent(self, ident: Any, parent: Any, channel: str = "shell") -> None:
        if channel == "shell" and parent["header"]["msg_type"] == "execute_request":
            self.interrupts.expect_cell()
        super().set_parent(ident, parent, channel)

    async def do_execute(self, code: str, silent: bool, *args: Any, **kwargs: Any) -> Any:
        shell = self.shell
        assert shell is not None
        request = self.get_parent("shell")
        count = request["metadata"].get("execution_count")
        if count is not None:
            _align_history(shell, count)
        self._work.begin_cell()
        shell.last_execution_result = None
        with self._output.cell(None if count is None else request["header"]), self._waits.cell():
            try:
                with self.interrupts.cell():
                    reply = await super().do_execute(code, silent, *args, **kwargs)
                    self.collect_worker_output()
                result: Any = shell.last_execution_result
                error = result and result.error_in_exec
            except KeyboardInterrupt as interrupt:
                # It came just before or after the cell's own code.
                shell.showtraceback(exception_only=True)
                error = interrupt
                reply = {"status": "error", "ename": "KeyboardInterrupt", "evalue": ""}
                reply["traceback"] = ["KeyboardInterrupt"]
            if error and self.interrupts.happened:
                self._work.abandon(error)
                if replacement := self.interrupts.error_in_place_of(error):
                    reply.update(ename=type(replacement).__name__, evalue=str(replacement))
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
