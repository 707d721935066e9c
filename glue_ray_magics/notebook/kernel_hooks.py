"""Where we join the notebook's ipykernel, and every private name of its that we use.

Each is exercised by tests/notebook/test_extension.py or tests/contract/test_protocol.py.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ipykernel import parentpoller
from jupyter_client.jsonutil import squash_dates

from glue_ray_magics.common.private_names import IPYKERNEL

# Of `do_execute`. Older ipykernel, such as Colab's 6.17, passes them by place and not by name.
EXECUTE_PARAMETERS = ("code", "silent", "store_history", "user_expressions", "allow_stdin")


class KernelHooks:
    """The rest of the notebook side reaches ipykernel through this. Unloading calls `undo`."""

    def __init__(self, kernel: Any) -> None:
        IPYKERNEL.require(kernel, "_allow_stdin")
        self.kernel = kernel
        self._undo: list[Callable[[], object]] = []

    def wrap_method(self, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper(original, ...)` stand in for a method of the kernel's."""
        own = vars(self.kernel).get(name)
        original = getattr(self.kernel, name)
        # With the original's signature, from which ipykernel learns what it may pass.
        setattr(self.kernel, name, functools.wraps(original)(functools.partial(wrapper, original)))
        self._undo.append(
            lambda: setattr(self.kernel, name, own) if own else delattr(self.kernel, name)
        )

    def wrap_handler(self, message_type: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper(original, stream, identities, message)` handle a kind of shell message."""
        handlers = self.kernel.shell_handlers
        original = handlers[message_type]
        handlers[message_type] = functools.partial(wrapper, original)
        self._undo.append(lambda: handlers.__setitem__(message_type, original))

    def before_exit_of_orphan(self, act: Callable[[], None]) -> None:
        """ipykernel calls `os._exit` when the program that started it has died. Act first."""
        IPYKERNEL.require(parentpoller, "os")
        names = vars(parentpoller)
        original = names["os"]

        def act_and_exit(status: int) -> None:
            try:
                act()
            finally:
                original._exit(status)

        names["os"] = SimpleNamespace(**{**vars(original), "_exit": act_and_exit})
        self._undo.append(lambda: names.update(os=original))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def current_request(self) -> dict[str, Any]:
        request: dict[str, Any] = self.kernel.get_parent("shell")
        return request

    def current_header(self) -> dict[str, Any]:
        return plain_header(self.current_request().get("header", {}))

    def publish(
        self,
        message_type: str,
        content: dict[str, Any] | bytes,
        parent: dict[str, Any],
        **parts: object,
    ) -> None:
        """Safe from any thread, whatever request the kernel is handling now."""
        self.kernel.session.send(
            self.kernel.iopub_socket,
            message_type,
            content,
            parent=parent,
            ident=message_type.encode(),
            **parts,
        )

    def read_input(self, prompt: str, password: bool) -> str:
        # ipykernel sets this in `do_execute`, which a cell on the session never enters.
        self.kernel._allow_stdin = self.current_request()["content"].get("allow_stdin", False)
        return str(self.kernel.getpass(prompt) if password else self.kernel.raw_input(prompt))

    def knows_comm_target(self, name: str) -> bool:
        return name in self.kernel.comm_manager.targets


def plain_header(header: dict[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = squash_dates(header)
    return plain


async def settled(result: Any) -> Any:
    """ipykernel's handlers may or may not be coroutines."""
    return await result if inspect.isawaitable(result) else result
