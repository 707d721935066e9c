"""Carries Jupyter messages between the front end and a session."""

from __future__ import annotations

import contextlib
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from glue_ray_magics.link.displays import display_id_of
from glue_ray_magics.link.errors import NotSupportedError
from glue_ray_magics.link.messages import Mark, Message, pack
from glue_ray_magics.notebook.kernel_hooks import KernelHooks, plain_header
from glue_ray_magics.notebook.replay import Replay

# Marks our requests, and so comes back in the parent header of what they cause.
_SENDER = "glue_ray_sender"
_MUTED = "muted"
_CELL_MAGIC = re.compile(r"\s*%%")


class Relay:
    """The `FrontEnd` of each session. It also marks the requests that the router sends."""

    def __init__(self, hooks: KernelHooks) -> None:
        self._hooks = hooks
        self._sender = uuid.uuid4().hex
        self._latest_cell: dict[str, Any] = {}
        self._publishing = threading.Lock()
        self._replay: Replay | None = None
        self._adopted_displays: set[str] = set()
        self.on_progress: Callable[[str], None] | None = None
        self.comms: dict[str, str] = {}  # the session's open comms, and their targets

    def begin_cell(self) -> None:
        self._latest_cell = self._hooks.current_header()

    def outgoing(
        self, request: dict[str, Any], content: dict[str, Any], **metadata: object
    ) -> Message:
        """A request of the front end's, for the session.

        It keeps its id, so that widgets and late output find their cell.
        """
        header = {**plain_header(request["header"]), _SENDER: self._sender}
        # It names a subshell of the notebook kernel, which the session kernel does not have.
        header.pop("subshell_id", None)
        buffers = [bytes(buffer) for buffer in request.get("buffers") or ()]
        metadata = {**(request.get("metadata") or {}), **metadata}
        code = content.get("code", "")
        if header["msg_type"] == "execute_request" and _CELL_MAGIC.match(code):
            # It takes the rest of the cell, and IPython wants nothing above it, not even comments.
            whole = request["content"]["code"].replace("\r\n", "\n")
            if whole.endswith(code):  # and so is not a cell of a notebook that this one runs
                metadata[Mark.LINES_ABOVE.value] = whole.count("\n") - code.count("\n")
        return Message("shell", header, {}, pack(content), metadata, buffers)

    def muted_cell(self, source: str) -> Message:
        """A request of our own, whose output is not shown."""
        content = {"code": source, "silent": False, "store_history": False, "stop_on_error": False}
        request = Message.create("shell", "execute_request", content, {})
        request.header[_SENDER] = _MUTED
        return request

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        # The cells that asked for all this have ended here, and a page shows no more under them.
        self._sender = uuid.uuid4().hex
        self._adopted_displays.clear()
        self._replay = Replay(self._publish)
        try:
            yield
        finally:
            with self._publishing:
                self._replay.finish()
                self._replay = None

    def publish(self, message: Message) -> None:
        if message.parent.get(_SENDER) != _MUTED:
            with self._publishing:
                (self._replay.add if self._replay else self._publish)(message)

    def _publish(self, message: Message) -> None:
        parent = dict(message.parent)
        # What an earlier notebook asked for has no cell here, so it goes under the latest one.
        if parent.pop(_SENDER, None) != self._sender:
            parent = self._latest_cell
            self._give_display_a_place(message)
        if message.type == "comm_open":
            content = message.content()
            self.comms[content["comm_id"]] = content["target_name"]
        elif message.type == "comm_close":
            self.comms.pop(message.content()["comm_id"], None)
        self._hooks.publish(
            message.type,
            bytes(message.packed_content),
            parent,
            metadata=message.metadata,
            buffers=list(message.buffers),
        )

    def _give_display_a_place(self, message: Message) -> None:
        """An update shows nothing in a notebook that never got the display itself."""
        if message.type.endswith("display_data"):
            display_id = display_id_of(message)
            if display_id not in self._adopted_displays:
                self._adopted_displays.add(display_id)
                message.header["msg_type"] = "display_data"

    def progress(self, step: str) -> None:
        if self.on_progress:
            self.on_progress(step)

    def notice(self, text: str) -> None:
        self.emit("stream", {"name": "stderr", "text": f"{text}\n"})

    def emit(self, message_type: str, content: dict[str, Any]) -> None:
        self._hooks.publish(message_type, content, self._latest_cell)

    def read_input(self, prompt: str, password: bool) -> str:
        try:
            return self._hooks.read_input(prompt, password)
        except EOFError:
            # How Jupyter's protocol says that the input has ended.
            return "\x04"
        except NotImplementedError as error:
            raise NotSupportedError(
                "The running cell is waiting for input, which this front end cannot give. "
                "Use %reconnect from JupyterLab."
            ) from error
