"""Lets any thread of the session kernel write under the running cell, or else the latest one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


class CellOutput:
    """`SessionKernel` names the cell; workers' output, bars and notices of waits write here."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._parent: dict[str, Any] = {}
        self._running = False

    @contextlib.contextmanager
    def cell(self, header: dict[str, Any] | None) -> Iterator[None]:
        """`header` is None for an editor's own request, which shows no output."""
        if header:
            self._parent, self._running = header, True
        try:
            yield
        finally:
            self._running = False

    def write(self, name: str, text: str) -> None:
        if self._running:
            # Through the stream, so that it keeps its order and %%capture sees it.
            getattr(sys, name).write(text)
        else:
            self._send("stream", {"name": name, "text": text})

    def show(self, display_id: str, text: str, *, update: bool) -> None:
        if not update:
            sys.stdout.flush()
        content = {
            "data": {"text/plain": text},
            "metadata": {},
            "transient": {"display_id": display_id},
        }
        self._send("update_display_data" if update else "display_data", content)

    def _send(self, message_type: str, content: dict[str, Any]) -> None:
        if self._parent:
            kernel = self._kernel
            kernel.session.send(kernel.iopub_socket, message_type, content, parent=self._parent)
