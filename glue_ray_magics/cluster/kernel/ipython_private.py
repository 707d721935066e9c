"""Every private name of IPython's and ipykernel's that the session kernel uses.

tests/contract/test_cells.py and test_protocol.py exercise each.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ipykernel.kernelbase import Kernel
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from glue_ray_magics.common.private_names import IPYKERNEL, IPYTHON
from glue_ray_magics.link.frames import Json

# Given the error's class, the error or its text, and the lines of its traceback.
ShowError = Callable[[type[BaseException], object, list[str]], None]


def skip_pause_before_replies(config: Config) -> None:
    """ipykernel pauses so that output comes first. The agent keeps that order instead."""
    IPYKERNEL.require(Kernel, "_execute_sleep")
    config.Kernel._execute_sleep = 0.0


def wrap_error_display(shell: InteractiveShell, wrap: Callable[[ShowError], ShowError]) -> None:
    """Nothing public sees every error of a cell before it is sent."""
    IPYTHON.require(shell, "_showtraceback")
    vars(shell)["_showtraceback"] = wrap(shell._showtraceback)


def keep_no_copy_of_prints(shell: InteractiveShell) -> None:
    """IPython 9 would keep all that cells print, for ever."""
    if IPYTHON.require(shell, "_tee", since=(9, 19)):
        vars(shell)["_tee"] = lambda channel: contextlib.nullcontext()


def echo_no_code(kernel: Kernel) -> None:
    """The notebook kernel shows a cell's code, and the agent needs only to hear that it began."""
    IPYKERNEL.require(kernel, "_publish_execute_input")
    publish: Callable[..., None] = kernel._publish_execute_input
    vars(kernel)["_publish_execute_input"] = lambda code, *rest: publish("", *rest)


def idle_publisher(kernel: Kernel) -> Callable[[Json], None]:
    """A function that says that the kernel is done with a request of the shell channel."""
    IPYKERNEL.require(kernel, "_publish_status")
    return lambda request: kernel._publish_status("idle", "shell", request)
