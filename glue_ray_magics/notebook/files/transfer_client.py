"""The notebook's end of one transfer. The session's end is in cluster/kernel/transfers."""

from __future__ import annotations

import contextlib
import queue
import threading
import uuid
from collections.abc import Callable

from glue_ray_magics.link import transfer_calls as calls
from glue_ray_magics.link.calls import Caller
from glue_ray_magics.link.errors import GlueRayError, TransferError
from glue_ray_magics.transfer.chunks import Sink, Source

_IN_FLIGHT = 3
_ATTEMPTS = 3
_CLOSE_SECONDS = 2.0


class Transfer:
    """Leaving the `with` block, in any way, frees what the session holds for it.

    The block first makes one of the opening calls of link/transfer_calls.py, with `id`.
    """

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.id = uuid.uuid4().hex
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

    def send(self, source: Source, advance: Callable[[int], None]) -> list[str]:
        """Send every chunk, have the session put them to use, and return its notices."""

        def put(chunk: int) -> bool:
            data, checksum = source.read(chunk)
            arguments = calls.PutChunkArguments(id=self.id, chunk=chunk, checksum=checksum)
            return calls.PUT_CHUNK.ask_with_buffers(self._caller, arguments, [data])[0]

        _move_chunks(source, put, advance)
        notices = calls.COMMIT.ask(self._caller, {"id": self.id})
        self._is_over = True
        return notices or []

    def receive(self, sink: Sink, advance: Callable[[int], None]) -> None:
        def get(chunk: int) -> bool:
            arguments = calls.GetChunkArguments(id=self.id, chunk=chunk)
            checksum, buffers = calls.GET_CHUNK.ask_with_buffers(self._caller, arguments)
            return sink.write(chunk, buffers[0], checksum)

        _move_chunks(sink, get, advance)

    def _close(self) -> None:
        with contextlib.suppress(GlueRayError):
            calls.CLOSE.ask(self._caller, {"id": self.id})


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
