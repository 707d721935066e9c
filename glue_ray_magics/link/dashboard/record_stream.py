"""A two-way byte stream over mailboxes that can only be posted to and polled.

Each side posts numbered records:

    last? (1 byte) | records received (8) | bytes consumed (8) | payload

The two counts are the acknowledgement. The first lets the other side discard what it posted; the
second opens its window, so neither mailbox nor memory grows while a reader is behind. A record
with no payload is a keep-alive. Nothing is ever sent again: any fault breaks the stream.
"""

from __future__ import annotations

import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from glue_ray_magics.link.frames import Bytes, LinkBroken

WINDOW_BYTES = 8 * 2**20
WINDOW_RECORDS = 32
MAX_PAYLOAD_BYTES = 700_000  # under 1 MB, a common limit of proxies, also as base64
_MIN_PAYLOAD_BYTES = 2**16
_ACKNOWLEDGE_BYTES = 2**15
_SLOW_POST_SECONDS = 2.0
_FLUSH_SECONDS = 1.0
_HEADER = struct.Struct("!?QQ")


class Mailboxes(Protocol):
    """One side's way to the other. Faults are raised as LinkBroken."""

    def post(self, number: int, record: bytes) -> None: ...

    def collect(self, number: int) -> Iterable[bytes]:
        """The other side's records from this number on, as far as they have arrived."""

    def release(self, count: int) -> None:
        """The other side has received this many of our records."""

    def close(self, *, orderly: bool) -> None:
        """Called once, after every other call has returned."""


@dataclass(frozen=True)
class Pace:
    """Polling costs the cluster CPU, so it slows down as a conversation goes quiet."""

    asks: bool  # whether this side sends the requests
    fastest: float  # between polls, just after a request
    streaming: float  # between polls, while output flows long after a request
    slowest: float
    linger: float  # how long a closed stream waits for the other side to collect the rest
    keep_alive: float = 6.0
    silence: float = 22.0
    slowest_if_woken: float = 0.0  # once `RecordStream.wake` has shown that posts are announced

    def delay(self, since_request: float, since_data: float, *, is_woken: bool) -> float:
        floor = min(since_request / 20, self.streaming)
        slowest = max(self.slowest, self.slowest_if_woken if is_woken else 0)
        return min(max(since_data / 10, floor, self.fastest), slowest)


class RecordStream:
    """One side's end, with a thread to post and one to poll. `TlsConnection` reads and writes."""

    def __init__(self, mailboxes: Mailboxes, pace: Pace) -> None:
        self._mailboxes = mailboxes
        self._pace = pace
        self._changed = threading.Condition()
        self._poll_now = threading.Event()
        self._posted_all = threading.Event()
        self._finished = threading.Event()
        self._fault: str | None = None
        self._closed_at: float | None = None
        self._other_closed = self._is_woken = False

        self._outbox = bytearray()
        self._posted_bytes = 0
        self._window_end = WINDOW_BYTES
        self._in_flight: deque[int] = deque()  # numbers of unacknowledged records with a payload

        self._inbox: deque[Bytes] = deque()
        self._received = 0
        self._consumed = 0
        self._unreported_records = self._unreported_bytes = self._reported_consumed = 0

        self._last_request = self._last_data = self._last_progress = time.monotonic()
        self._poster = _start("link-post", self._run_poster)
        _start("link-collect", self._run_collector)

    def write(self, data: Bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._outbox) < WINDOW_BYTES or self._over())
            self._raise_if_over()
            self._outbox += data
            self._changed.notify_all()

    def read(self) -> Bytes:
        """The next bytes, at least one."""
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or self._over())
            if self._closed_at is not None or not self._inbox:
                self._raise_if_over()
            data = self._inbox.popleft()
            self._consumed += len(data)
            if self._owes_acknowledgement():
                self._changed.notify_all()
            return data

    def close(self) -> None:
        with self._changed:
            if self._closed_at is not None:
                return
            self._closed_at = self._last_progress = time.monotonic()
            self._changed.notify_all()
        # The process may be about to exit.
        self._posted_all.wait(_FLUSH_SECONDS)

    def wake(self) -> None:
        """The other side may have posted, so look now."""
        self._is_woken = True
        self._poll_now.set()

    def wait_until_finished(self, seconds: float) -> bool:
        """Whether the stream is over and its mailboxes are closed."""
        return self._finished.wait(seconds)

    def _over(self) -> bool:
        return self._fault is not None or self._closed_at is not None or self._other_closed

    def _raise_if_over(self) -> None:
        if self._other_closed:
            raise LinkBroken("the other side closed the connection")
        if self._over():
            raise LinkBroken(self._fault or "the connection is closed")

    def _break(self, error: Exception) -> None:
        with self._changed:
            self._fault = self._fault or str(error) or type(error).__name__
            self._changed.notify_all()
        self._poll_now.set()

    def _note_data(self, *, is_request: bool) -> None:
        self._last_data = time.monotonic()
        if is_request:
            self._last_request = self._last_data

    def _owes_acknowledgement(self) -> bool:
        return (
            self._unreported_records >= WINDOW_RECORDS // 2
            or self._unreported_bytes >= _ACKNOWLEDGE_BYTES
            or self._consumed - self._reported_consumed >= WINDOW_BYTES // 4
        )

    def _postable_bytes(self) -> int:
        if len(self._in_flight) >= WINDOW_RECORDS:
            return 0
        return min(len(self._outbox), self._window_end - self._posted_bytes)

    def _has_news(self) -> bool:
        if self._fault is not None or (self._over() and not self._outbox):
            return True
        return self._postable_bytes() > 0 or self._owes_acknowledgement()

    def _run_poster(self) -> None:
        try:
            self._post_records()
        except Exception as error:
            self._break(error)
        finally:
            self._posted_all.set()
            self._poll_now.set()

    def _post_records(self) -> None:
        number, limit, last = 0, _MIN_PAYLOAD_BYTES, False
        while not last:
            with self._changed:
                self._changed.wait_for(self._has_news, self._pace.keep_alive)
                if self._fault is not None:
                    return
                size = min(self._postable_bytes(), limit)
                last = self._over() and size == len(self._outbox)
                record = _HEADER.pack(last, self._received, self._consumed) + self._outbox[:size]
                del self._outbox[:size]
                self._unreported_records = self._unreported_bytes = 0
                self._reported_consumed = self._consumed
                if size:
                    self._posted_bytes += size
                    self._in_flight.append(number)
                    self._changed.notify_all()
            began = time.monotonic()
            self._mailboxes.post(number, record)
            number += 1
            # On a slow line, one large record would take long enough to look like silence.
            if time.monotonic() - began > _SLOW_POST_SECONDS:
                limit = max(limit // 2, _MIN_PAYLOAD_BYTES)
            elif size == limit:
                limit = min(limit * 2, MAX_PAYLOAD_BYTES)
            if size:
                self._note_data(is_request=self._pace.asks)
                self._poll_now.set()

    def _run_collector(self) -> None:
        try:
            self._collect_records()
        except Exception as error:
            self._break(error)
        try:
            self._poster.join()
            self._mailboxes.close(orderly=self._fault is None)
        finally:
            self._finished.set()

    def _collect_records(self) -> None:
        last_heard = time.monotonic()
        while self._fault is None and not self._other_closed:
            if self._posted_all.is_set() and not self._pace.linger:
                return
            self._poll_now.clear()
            asked, bulk = time.monotonic(), False
            for record in self._mailboxes.collect(self._received):
                self._take(record)
                last_heard = time.monotonic()
                bulk = bulk or len(record) >= _MIN_PAYLOAD_BYTES
            if asked - last_heard > self._pace.silence:
                raise LinkBroken(f"nothing was heard for {self._pace.silence:g} seconds")
            if self._closed_at and asked - self._last_progress > (self._pace.linger or 5.0):
                raise LinkBroken("the connection is closed")
            if not bulk and not self._other_closed:
                now = time.monotonic()
                quiet = now - self._last_request, now - self._last_data
                self._poll_now.wait(self._pace.delay(*quiet, is_woken=self._is_woken))

    def _take(self, record: bytes) -> None:
        if len(record) < _HEADER.size:
            raise LinkBroken("a record is cut short")
        last, received, consumed = _HEADER.unpack_from(record)
        payload = memoryview(record)[_HEADER.size :]
        with self._changed:
            self._received += 1
            self._window_end = consumed + WINDOW_BYTES
            while self._in_flight and self._in_flight[0] < received:
                self._in_flight.popleft()
                self._last_progress = time.monotonic()
            if payload:
                self._inbox.append(payload)
                self._unreported_records += 1
                self._unreported_bytes += len(payload)
                self._note_data(is_request=not self._pace.asks)
            if last:
                self._other_closed = True
                self._outbox.clear()
            self._changed.notify_all()
        self._mailboxes.release(received)


def _start(name: str, function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, name=f"glue-ray-{name}", daemon=True)
    thread.start()
    return thread
