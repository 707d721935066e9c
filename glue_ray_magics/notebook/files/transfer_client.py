"""The notebook's end of one transfer. The session's end is in cluster/kernel/transfers."""

from __future__ import annotations

import contextlib
import queue
import threading
import uuid
from collections.abc import Callable
from typing import Any

from glue_ray_magics.link.calls import Caller
from glue_ray_magics.link.errors import GlueRayError, TransferError
from glue_ray_magics.transfer.chunks import Sink, Source

_IN_FLIGHT = 3
_ATTEMPTS = 3
_CLOSE_SECONDS = 2.0


class Transfer:
    """Leaving the `with` block, in any way, frees what the session holds for it."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._id = uuid.uuid4().hex
        self._is_over = False

    def __enter__(self) -> Transfer:
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_over:
            return
        # An interrupt must end the cell even while the link is down.
        closing = threading.Thread(target=self._close, daemon=True)
        closing.start()
        closing.join(_CLOSE_SECONDS)

    def open(self, method: str, **arguments: Any) -> Any:
        return self._caller.call(method, {"id": self._id, **arguments}).value

    def send(self, source: Source, advance: Callable[[int], None]) -> Any:
        """Send every chunk, have the session put them to use, and return what it says to that."""

        def put(chunk: int) -> bool:
            data, checksum = source.read(chunk)
            arguments = {"id": self._id, "chunk": chunk, "checksum": checksum}
            return bool(self._caller.call("transfer.put", arguments, [data]).value)

        _move_chunks(source, put, advance)
        result = self._caller.call("transfer.commit", {"id": self._id}).value
        self._is_over = True
        return result

    def receive(self, sink: Sink, advance: Callable[[int], None]) -> None:
        def get(chunk: int) -> bool:
            answer = self._caller.call("transfer.get", {"id": self._id, "chunk": chunk})
            return sink.write(chunk, answer.buffers[0], answer.value)

        _move_chunks(sink, get, advance)

    def _close(self) -> None:
        with contextlib.suppress(GlueRayError):
            self._caller.call("transfer.close", {"id": self._id})


def _move_chunks(
    stream: Source | Sink, move: Callable[[int], bool], advance: Callable[[int], None]
) -> None:
    """Keep a few chunks in flight. `advance` runs in this thread, where the cell's output goes."""
    chunks = iter(range(stream.chunk_count))
    moved: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()
    stopped = threading.Event()

    def work() -> None:
        try:
            for chunk in chunks:
                if stopped.is_set():
                    return
                if not any(move(chunk) for _ in range(_ATTEMPTS)):
                    raise TransferError(
                        f"A chunk arrived damaged {_ATTEMPTS} times, so nothing was changed. Stop "
                        "whatever is writing to the data, or check the connection, and try again."
                    )
                moved.put(stream.chunk_size(chunk))
        except Exception as error:
            moved.put(error)

    try:
        for _ in range(min(_IN_FLIGHT, stream.chunk_count)):
            threading.Thread(target=work, name="glue-ray-transfer", daemon=True).start()
        for _ in range(stream.chunk_count):
            outcome = moved.get()
            if isinstance(outcome, Exception):
                raise outcome
            advance(outcome)
    finally:
        stopped.set()
