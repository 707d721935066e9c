"""The notebook's end of one transfer. The session's end is in cluster/kernel/transfers."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable

from glue_ray_magics.link import transfer_calls as calls
from glue_ray_magics.link.calls import Caller
from glue_ray_magics.link.errors import GlueRayError, TransferError
from glue_ray_magics.transfer.chunks import Sink, Source

_LEAST_IN_FLIGHT, _MOST_IN_FLIGHT = 4, 28
_MORE_FOR_AN_ARRIVAL = 3
_PROMPT_SECONDS = 0.05
_RECENT_SECONDS = 0.7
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


class _Flight:
    """How many chunks to keep on their way.

    A long, fast line needs many. On a slow one they would hold up the cell after an interrupt, so
    the number follows how many have lately arrived.
    """

    def __init__(self) -> None:
        self._arrivals: deque[float] = deque(maxlen=_MOST_IN_FLIGHT)

    def on_arrival(self, seconds_taken: float) -> None:
        # One that took no time shows that the line is short, and more would only cost memory.
        if seconds_taken > _PROMPT_SECONDS:
            self._arrivals.append(time.monotonic())

    def allowed(self) -> int:
        since = time.monotonic() - _RECENT_SECONDS
        recent = sum(each > since for each in self._arrivals)
        return min(_LEAST_IN_FLIGHT + _MORE_FOR_AN_ARRIVAL * recent, _MOST_IN_FLIGHT)


def _move_chunks(
    stream: Source | Sink, move: Callable[[int], bool], advance: Callable[[int], None]
) -> None:
    """`move` runs in several threads, and `advance` in this one, where the cell's output goes."""
    moved: queue.SimpleQueue[tuple[int, float] | Exception] = queue.SimpleQueue()
    flight = _Flight()

    def work(chunk: int) -> None:
        began = time.monotonic()
        try:
            if not any(move(chunk) for _ in range(_ATTEMPTS)):
                raise TransferError(
                    f"A chunk arrived damaged {_ATTEMPTS} times, so nothing was changed. Stop "
                    "whatever is writing to the data, or check the connection, and try again."
                )
        except Exception as error:
            moved.put(error)
        else:
            moved.put((chunk, time.monotonic() - began))

    started = 0
    for arrived in range(stream.chunk_count):
        while started < min(arrived + flight.allowed(), stream.chunk_count):
            threading.Thread(
                target=work, args=[started], name="glue-ray-transfer", daemon=True
            ).start()
            started += 1
        outcome = moved.get()
        if isinstance(outcome, Exception):
            raise outcome
        chunk, seconds = outcome
        flight.on_arrival(seconds)
        advance(stream.chunk_size(chunk))
