"""Run notebook cells on a Ray cluster. Load with `%load_ext glue_ray_magics`."""

from __future__ import annotations

# Every Ray worker imports this package at start, so it imports nothing itself.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__version__ = "0.1.0"


def load_ipython_extension(shell: InteractiveShell) -> None:
    from glue_ray_magics.notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from glue_ray_magics.notebook import extension

    extension.unload(shell)
