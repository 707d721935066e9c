"""ipykernel's own shell on a worker, with the session in place of its sockets.

It does not run the cells. It is there for `display`, widgets, figures, and the libraries that ask
whether they are in a notebook. Every rank has one, so that all take the same way through such code.
"""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
import tempfile
import traceback
import types
from collections.abc import Iterator
from typing import Any, Callable, NoReturn

import comm
from comm.base_comm import BaseComm
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.display import display
from jupyter_client.session import Session
from traitlets.config import Config

from glue_ray_magics.common import tqdm_choice
from glue_ray_magics.common.cloud_pickle import UnpicklableError
from glue_ray_magics.common.long_errors import clipped
from glue_ray_magics.train.core.messages import Cell, JupyterMessage, Shown
from glue_ray_magics.train.worker import capture
from glue_ray_magics.train.worker.call_names import CallNames
from glue_ray_magics.train.worker.plain_shell import refuse_magics

_WAYS_TO_MAGICS = ("run_line_magic", "run_cell_magic", "system", "getoutput")
# Others may read names that were never sent, since their arguments are only text to the session.
_DISPLAY_MAGICS = ("matplotlib", "config")


class _ToSession(Session):
    """What the shell and the comms send their messages with."""

    def send(
        self, stream: Any, msg_or_type: Any, content: Any = None, *_: Any, **parts: Any
    ) -> None:
        kind = msg_or_type
        if isinstance(kind, dict):  # a whole message
            kind, content = kind["msg_type"], kind["content"]
        if kind == "error":
            lines = list(map(clipped, content["traceback"]))
            content = {**content, "evalue": clipped(content["evalue"]), "traceback": lines}
        buffers = [bytes(each) for each in parts.get("buffers") or ()]
        metadata = self.plain(parts.get("metadata") or {})
        capture.publish(JupyterMessage(kind, self.plain(content), metadata, buffers))

    def plain(self, value: object) -> Any:
        """A copy as the front end would get it, which the session needs no library to read."""
        return self.unpack(self.pack(value))


class _Comm(BaseComm):
    """A widget's line to the front end."""

    def __init__(self, wire: _ToSession, **options: Any) -> None:
        self._wire = wire
        callers = (f.f_globals.get("__name__") for f, _ in traceback.walk_stack(sys._getframe()))
        self._is_a_bars = "tqdm.notebook" in callers
        super().__init__(**options)

    def publish_msg(
        self,
        msg_type: str,
        data: Any = None,
        metadata: Any = None,
        buffers: Any = None,
        **keys: Any,
    ) -> None:
        content = {"data": data or {}, "comm_id": self.comm_id, **keys}
        self._wire.send(None, msg_type, content, metadata=metadata, buffers=buffers)

    def __reduce__(self) -> NoReturn:
        raise UnpicklableError("it holds a widget", is_routine=self._is_a_bars)


class NotebookShell:
    """The `Shell` of a worker whose session has a notebook."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._wire = _ToSession()
        self._calls = CallNames()
        self._figure_options: dict[str, Any] = {}
        self._shell = shell = _new_shell()
        shell.user_module, shell.user_ns = sys.modules["__main__"], namespace
        shell.display_pub.session = shell.displayhook.session = self._wire
        shell.kernel = types.SimpleNamespace(
            shell=shell,
            session=self._wire,
            comm_manager=comm.get_comm_manager(),
            get_parent=lambda channel=None: shell.get_parent(),
        )
        shell.enable_gui = lambda gui=None: None  # A worker has no event loop, and no screen.
        for name in _WAYS_TO_MAGICS:
            setattr(shell, name, _refused_to_cells(getattr(shell, name), namespace))
        vars(builtins)["get_ipython"] = shell.get_ipython
        vars(comm)["create_comm"] = self._create_comm
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
        tqdm_choice.forget()

    def names(self) -> dict[str, Any]:
        return {"display": display, "get_ipython": self._shell.get_ipython}

    @contextlib.contextmanager
    def running(self, cell: Cell) -> Iterator[None]:
        self._calls = CallNames(f"{cell.request_id} {cell.number}")
        self._shell.set_parent({"header": {"msg_id": cell.request_id}})
        self._take_figure_options(cell.figure_options)
        self._shell.events.trigger("pre_execute")
        try:
            yield
        finally:
            self._shell.events.trigger("post_execute")

    def pass_to_widget(self, message: JupyterMessage) -> None:
        if widget := comm.get_comm_manager().comms.get(message.content["comm_id"]):
            buffers = [memoryview(each) for each in message.buffers]
            whole = {"content": message.content, "metadata": message.metadata, "buffers": buffers}
            widget.handle_msg({**self._shell.get_parent(), **whole})

    def format(self, value: object) -> Shown:
        data, metadata = self._wire.plain(self._shell.display_formatter.format(value))
        return Shown(data or {"text/plain": repr(value)}, metadata)

    def _create_comm(self, target_name: str = "comm", **options: Any) -> BaseComm:
        # With one id for all ranks' copies of a widget, each gets what the user does to it.
        options["comm_id"] = options.get("comm_id") or self._calls.next()
        return _Comm(self._wire, target_name=target_name, **options)

    def _take_figure_options(self, options: dict[str, Any]) -> None:
        if options != self._figure_options:
            self._figure_options = options
            for each in self._shell.configurables:
                each.update_config(Config({"InlineBackend": options}))


def _new_shell() -> Any:
    """Not of a subclass: libraries know that they are in a notebook by the class's name."""
    own = types.ModuleType("_glue_ray_shell")  # to take `In`, `Out` and such, and not be `__main__`
    config = Config({"HistoryManager": {"enabled": False}})
    # A node's home may be read-only, and a worker that is killed removes nothing.
    with tempfile.TemporaryDirectory() as folder:
        shell = ZMQInteractiveShell.instance(config=config, ipython_dir=folder, user_module=own)
    # Lightning takes a prompt to mean that no process group can be had.
    for prompt in ("ps1", "ps2", "ps3"):
        vars(sys).pop(prompt, None)
    return shell


def _refused_to_cells(run: Callable[..., Any], namespace: dict[str, Any]) -> Callable[..., Any]:
    def run_for_a_library(first: str, *others: object, **options: object) -> Any:
        if sys._getframe(1).f_globals is namespace and first not in _DISPLAY_MAGICS:
            refuse_magics()
        return run(first, *others, **options)

    return run_for_a_library
