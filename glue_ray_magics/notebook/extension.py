"""Puts the notebook side together, and takes it apart again."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ipykernel
from IPython.core.magic import no_var_expand
from traitlets import Bool
from traitlets.config import Configurable

from glue_ray_magics.common.versions import version_of
from glue_ray_magics.link.errors import NotSupportedError, SettingError
from glue_ray_magics.notebook.cells.cell_reader import MagicCall, Part, Where
from glue_ray_magics.notebook.cells.completion import Completion
from glue_ray_magics.notebook.cells.router import Router
from glue_ray_magics.notebook.cells.shell_requests import ShellRequests
from glue_ray_magics.notebook.controller import Controller
from glue_ray_magics.notebook.departure import Departure
from glue_ray_magics.notebook.kernel_hooks import KernelHooks
from glue_ray_magics.notebook.magics.session_magics import SessionMagics, session_only
from glue_ray_magics.notebook.magics.setting_magics import setting_magics
from glue_ray_magics.notebook.magics.spelling import SESSION_MAGICS
from glue_ray_magics.notebook.magics.transfer_magics import transfer_magics
from glue_ray_magics.notebook.relay import Relay
from glue_ray_magics.notebook.waiting_views import WaitingViews

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_OLDEST_IPYKERNEL = "6.17"
_SWITCHES = ("glue_ray", "session_type", "reconnect")


class GlueRay(Configurable):
    """The loaded extension: one for each kernel. The kernelspec sets its one option."""

    cells_on_session = Bool(False, help="Begin as if %glue_ray had been run.").tag(config=True)

    def __init__(self, shell: Any) -> None:
        super().__init__(parent=shell)
        self._shell = shell
        self._hooks = hooks = KernelHooks(shell.kernel)
        relay = Relay(hooks)
        self._controller = controller = Controller(
            shell, relay, cells_on_session=self.cells_on_session
        )
        line, cell = setting_magics(controller.settings, controller)
        line |= transfer_magics(controller) | SessionMagics(controller).line_magics()
        labels = [f"%{name}" for name in line] + [f"%%{name}" for name in (*cell, "local")]
        controller.magic_labels = labels

        self._departure = Departure(hooks, controller)
        self._router = Router(hooks, controller, relay, self._departure, line, cell)
        hooks.wrap_method("do_execute", self._router.do_execute)
        WaitingViews(hooks, controller)
        ShellRequests(hooks, controller, relay, {*line, *cell})
        Completion(hooks, controller, relay)

        self._replaced: list[tuple[str, str, Any]] = []
        magics: dict[str, Callable[..., None]] = {
            **{label: session_only(label) for label in SESSION_MAGICS},
            **{f"%{name}": magic for name, magic in line.items()},
            **{f"%%{name}": magic for name, magic in cell.items()},
            "%%local": self._local,
        }
        for label, magic in magics.items():
            self._register(label, magic)

    def unload(self) -> None:
        self._departure.unload()
        self._hooks.undo()
        self._router.is_unloaded = True
        table = self._shell.magics_manager.magics
        for kind, name, earlier in self._replaced:
            table[kind].pop(name, None)
            if earlier:
                table[kind][name] = earlier

    def _register(self, label: str, magic: Callable[..., None]) -> None:
        """The router calls magics itself; this serves completion, `?` and `run_line_magic`."""
        kind, name = "cell" if label.startswith("%%") else "line", label.lstrip("%")

        def call(*arguments: str) -> None:
            magic(*arguments)
            if not self._router.has_routed:
                self._refuse_code_below()

        call.__name__, call.__doc__ = name, magic.__doc__
        self._replaced.append((kind, name, self._shell.magics_manager.magics[kind].get(name)))
        self._shell.register_magic_function(no_var_expand(call), kind, name)

    def _refuse_code_below(self) -> None:
        """The cell that loads us is already running here, and cannot be sent anywhere."""
        if not self._controller.cells_on_session:
            return
        code = self._hooks.current_request().get("content", {}).get("code", "")
        below = itertools.dropwhile(_is_no_switch, self._router.files.all_parts(code))
        if not all(map(_is_local, below)):
            raise SettingError(
                "The code below %glue_ray would run in the notebook kernel, because this cell "
                "also loads the extension. Move that code to the next cell, or load it earlier."
            )

    def _local(self, line: str, cell: str) -> None:
        """Run the cell in the notebook's own kernel."""
        self._shell.ex(self._shell.transform_cell(cell))


def _is_no_switch(part: Part) -> bool:
    return not (isinstance(part, MagicCall) and part.name in _SWITCHES)


def _is_local(part: Part) -> bool:
    return isinstance(part, MagicCall) or part.where in (Where.LOCAL, Where.ENVIRONMENT)


_loaded: dict[int, GlueRay] = {}


def load(shell: InteractiveShell) -> None:
    if not hasattr(getattr(shell, "kernel", None), "shell_handlers"):
        raise NotSupportedError(
            "glue_ray_magics needs a Jupyter kernel, and this is plain IPython. "
            "In a terminal, use `jupyter console --kernel glue_ray`."
        )
    running = vars(ipykernel)["__version__"]  # which an upgrade on disk does not change
    if version_of(running) < version_of(_OLDEST_IPYKERNEL):
        raise NotSupportedError(
            f"glue_ray_magics needs ipykernel {_OLDEST_IPYKERNEL} or later, and this kernel runs "
            f"{running}. Run `%pip install --upgrade ipykernel`, and restart it."
        )
    if id(shell) not in _loaded:
        _loaded[id(shell)] = GlueRay(shell)


def unload(shell: InteractiveShell) -> None:
    if extension := _loaded.pop(id(shell), None):
        extension.unload()
