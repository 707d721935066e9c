"""Sees a request as it reaches the notebook kernel, while the main thread is busy with a cell."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from glue_ray_magics.link.frames import Json
from glue_ray_magics.notebook.kernel_hooks import KernelHooks, settled

_RECEIVER = "shell_channel_thread_main"


def watch_arrivals(
    hooks: KernelHooks,
    message_type: str,
    is_wanted: Callable[[], bool],
    tell: Callable[[Json], None],
) -> bool:
    """Tell of the main shell's requests of this type, on ipykernel's thread for that channel.

    Each then takes its usual way. Returns False before ipykernel 7, which has no such thread.
    """
    kernel = hooks.kernel
    if not (getattr(kernel, "shell_channel_thread", None) and hasattr(kernel, _RECEIVER)):
        return False

    async def receive(pass_on: Callable[..., Any], frames: Sequence[Any]) -> None:
        try:
            if is_wanted() and (request := _read(kernel.session, frames, message_type)):
                tell(request)
        finally:
            await settled(pass_on(frames))

    hooks.wrap_method(_RECEIVER, receive)
    stream = kernel.shell_stream
    if stream.receiving():  # then the kernel has started, and gave the stream the old method
        stream.io_loop.add_callback(
            stream.on_recv, lambda frames: getattr(kernel, _RECEIVER)(frames), copy=False
        )
    return True


def _read(wire: Any, frames: Sequence[Any], message_type: str) -> Json | None:
    # ipykernel reports a request that is unsigned or malformed.
    with contextlib.suppress(ValueError, KeyError, TypeError):
        _, parts = wire.feed_identities(frames, copy=False)
        # With its content, the request would be remembered, and later refused as a repeat.
        request = wire.deserialize(parts, content=False, copy=False)
        if request["msg_type"] == message_type and not request["header"].get("subshell_id"):
            return {**request, "content": wire.unpack(request["content"])}
    return None
