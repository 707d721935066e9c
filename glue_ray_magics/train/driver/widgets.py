"""The session's end of the widgets that live on the workers.

Each is an ordinary comm of the session kernel's, so the front end and the relay need know nothing.
"""

from __future__ import annotations

from typing import Any, Callable

from glue_ray_magics.train.core.messages import JupyterMessage

Receiver = Callable[[JupyterMessage], None]


class _Widget:
    """One comm, and the state that has passed through it."""

    def __init__(self, opening: JupyterMessage, to_workers: Receiver) -> None:
        import comm  # ipykernel's dependency, which a script may lack

        self.state: dict[str, Any] = {}
        self._buffers: dict[tuple[Any, ...], bytes] = {}
        self._to_workers = to_workers
        self._note(opening)
        self.comm = comm.create_comm(
            **opening.content, metadata=opening.metadata, buffers=opening.buffers
        )
        self.comm.on_msg(self._on_front_end)

    def send(self, message: JupyterMessage) -> None:
        self._note(message)
        self.comm.send(message.content["data"], message.metadata, message.buffers)

    def _note(self, message: JupyterMessage) -> None:
        data = message.content["data"]
        if isinstance(data, dict) and isinstance(state := data.get("state"), dict):
            self.state.update(state)
            kept = {path: each for path, each in self._buffers.items() if path[0] not in state}
            paths = map(tuple, data.get("buffer_paths", ()))
            self._buffers = {**kept, **dict(zip(paths, message.buffers))}

    def _on_front_end(self, request: dict[str, Any]) -> None:
        content = request["content"]
        if isinstance(content["data"], dict) and content["data"].get("method") == "request_state":
            # A page that has been reloaded waits for every answer, also if the workers are gone.
            data = {"method": "update", "state": self.state, "buffer_paths": list(self._buffers)}
            self.comm.send(data, buffers=list(self._buffers.values()))
        else:
            buffers = list(map(bytes, request["buffers"]))
            self._to_workers(JupyterMessage("comm_msg", content, request["metadata"], buffers))


class Widgets:
    """A runner has one, for as long as it lives: a widget outlasts its cell, and its workers."""

    def __init__(self) -> None:
        self._open: dict[str, _Widget] = {}
        self.capturing: set[str] = set()  # the `Output` widgets that take the cell's output now

    def publish(self, message: JupyterMessage, to_workers: Receiver) -> None:
        """If it opens a widget, the front end's messages for that will go `to_workers`."""
        name = message.content["comm_id"]
        if name not in self._open:
            if message.kind == "comm_open":
                self._open[name] = _Widget(message, to_workers)
            return
        self.capturing.discard(name)
        if message.kind == "comm_close":
            self._open.pop(name).comm.close(message.content["data"])
        elif message.kind == "comm_msg":
            self._open[name].send(message)
            if self._open[name].state.get("msg_id"):
                self.capturing.add(name)
