"""What a worker's cells display through: IPython if it can be had, or else a small stand-in."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

from glue_ray_magics.train.core.messages import Cell, JupyterMessage, Shown
from glue_ray_magics.train.worker.plain_shell import PlainShell


class Shell(Protocol):
    """A worker has one for life, on every rank, and calls it in the cells' thread."""

    def names(self) -> dict[str, Any]:
        """`display` and `get_ipython`, for the cell's namespace."""

    def running(self, cell: Cell) -> AbstractContextManager[None]:
        """Around a cell. At its end, the figures that are open are shown."""

    def pass_to_widget(self, message: JupyterMessage) -> None:
        """Runs the widget's callbacks, if this rank has that widget."""

    def format(self, value: object) -> Shown:
        """For a cell's last value."""


def start_shell(namespace: dict[str, Any], has_notebook: bool) -> Shell:
    if not has_notebook:
        return PlainShell()
    try:
        from glue_ray_magics.train.worker.notebook_shell import NotebookShell
    except ImportError:  # A session without packages installs nothing on a cluster's other nodes.
        return PlainShell()
    return NotebookShell(namespace)
