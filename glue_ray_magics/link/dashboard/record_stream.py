"""A two-way byte stream over mailboxes that can only be posted to and polled.

Each side posts numbered records:

    last? (1 byte) | records received (8) | bytes consumed (8) | payload

The two counts are the acknowledgement. The first lets the other side discard what it posted; the
second opens its window, so neither mailbox nor memory grows while a reader is behind. A record
with no payload is a keep-alive. Several records may be on their way at once, and are collected in
order. Nothing is ever sent again: any fault breaks the stream.
"""

from __future__ import annotations

import contextlib
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from glue_ray_magics.link.dashboard.outbox import HELD_BYTES, Capacity, Load, Outbox
from glue_ray_magics.link.dashboard.pace import Looks, Pace
from glue_ray_magics.link.frames import Bytes, LinkBroken

_LARGE_BYTES = 2**16
# Each is well within the smallest window of any release.
_ACKNOWLEDGE_RECORDS = 16
_ACKNOWLEDGE_CONSUMED_BYTES = 2 * 2**20
_ACKNOWLEDGE_RECEIVED_BYTES = 2**15  # until then, every look fetches the small records again
_ACKNOWLEDGE_SECONDS = 0.03  # in which a record with a payload may save it a post of its own
_FLUSH_SECONDS = 1.0
_HEADER = struct.Struct("!?QQ")


class Mailboxes(Protocol):
    """One side's way to the other. Faults are raised as LinkBroken."""

    capacity: Capacity  # of the direction that `post` serves; a post may change it

    def post(self, number: int, record: Sequence[Bytes]) -> None:
        """The record comes in pieces. `capacity` says how many threads may call this at once."""

    def collect(self, number: int) -> Iterable[Bytes]:
        """The other side's records from this number on. Some may be left for the next call."""

    def release(self, count: int) -> None:
        """The other side has received this many of our records."""

    def close(self, *, orderly: bool) -> None:
        """Called once, after every other call has returned."""


class RecordStream:
    """One side's end, with threads to post and one to poll. A connection reads and writes."""

    def __init__(self, mailboxes: Mailboxes, pace: Pace) -> None:
        self._mailboxes = mailboxes
        self._pace = pace
        self.looks = Looks(pace)
        # Three conditions, so that the threads which are not concerned sleep on.
        self._lock = threading.Lock()
        self._readable, self._writable, self._postable = (
            threading.Condition(self._lock) for _ in range(3)
        )
        self._posted_all = threading.Event()
        self._finished = threading.Event()
        self._fault: str | None = None
        self._closed_at: float | None = None
        self._other_closed = False

        self._outbox = Outbox(mailboxes.capacity)
        self._inbox: deque[memoryview] = deque()
        self._received = self._consumed = 0
        self._unreported_records = self._unreported_bytes = self._reported_consumed = 0

        self._last_progress = time.monotonic()
        self._report_by = self._last_progress + pace.keep_alive
        self._poster = start_thread("link-post", self._run_poster)
        start_thread("link-collect", self._run_collector)

    def write(self, data: bytes, *, more: bool = False) -> None:
        """With `more`, the bytes may wait for the next write to fill their record."""
        with self._lock:
            self._writable.wait_for(lambda: self._outbox.size < HELD_BYTES or self._over())
            self._raise_if_over()
            self._outbox.add(data, more=more)
            if self._outbox.ready_bytes():
                self._postable.notify()

    def read(self, limit: int) -> memoryview:
        """The next bytes, at least one."""
        with self._lock:
            self._readable.wait_for(lambda: self._inbox or self._over())
            if self._closed_at is not None or not self._inbox:
                self._raise_if_over()
            data = self._inbox.popleft()
            if len(data) > limit:
                self._inbox.appendleft(data[limit:])
            self._consumed += min(len(data), limit)
            self._plan_acknowledgement()
            return data[:limit]

    def close(self) -> None:
        with self._lock:
            if self._closed_at is not None:
                return
            self._closed_at = self._last_progress = time.monotonic()
            self._outbox.flush()
            self._wake_everyone()
        # The process may be about to exit.
        self._posted_all.wait(_FLUSH_SECONDS)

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

    def _wake_everyone(self) -> None:
        for condition in (self._readable, self._writable, self._postable):
            condition.notify_all()

    def _break(self, error: Exception) -> None:
        with self._lock:
            self._fault = self._fault or str(error) or type(error).__name__
            self._wake_everyone()
        self.looks.look_now()

    def _plan_acknowledgement(self) -> None:
        is_owed = (
            self._unreported_records >= _ACKNOWLEDGE_RECORDS
            or self._unreported_bytes >= _ACKNOWLEDGE_RECEIVED_BYTES
            or self._consumed - self._reported_consumed >= _ACKNOWLEDGE_CONSUMED_BYTES
        )
        if is_owed and (soon := time.monotonic() + _ACKNOWLEDGE_SECONDS) < self._report_by:
            self._report_by = soon
            self._postable.notify()

    def _run_poster(self) -> None:
        try:
            self._post_records()
        except Exception as error:
            self._break(error)
        finally:
            self._posted_all.set()
            self.looks.look_now()

    def _post_records(self) -> None:
        number, last = 0, False
        while not last:
            with self._lock:
                self._wait_for_news()
                if self._fault is not None:
                    break
                load = self._outbox.take(number)
                last = self._over() and not self._outbox.size
                header = _HEADER.pack(last, self._received, self._consumed)
                self._unreported_records = self._unreported_bytes = 0
                self._reported_consumed = self._consumed
                self._report_by = time.monotonic() + self._pace.keep_alive
                self._writable.notify_all()
            self._begin_post(number, header, load)
            number += 1
        with self._lock:
            self._postable.wait_for(lambda: not self._outbox.posts_under_way)

    def _wait_for_news(self) -> None:
        outbox = self._outbox
        while self._fault is None:
            left = self._report_by - time.monotonic()
            if not outbox.has_room_for_a_post():
                self._postable.wait()
            elif left <= 0 or outbox.ready_bytes() or (self._over() and not outbox.size):
                return
            else:
                self._postable.wait(left)

    def _begin_post(self, number: int, header: bytes, load: Load) -> None:
        if self._mailboxes.capacity.posts_at_once > 1:
            # A process that is exiting can start no thread, and may yet have a session to stop.
            with contextlib.suppress(RuntimeError):
                start_thread("link-post", self._post, number, header, load)
                return
        self._post(number, header, load)

    def _post(self, number: int, header: bytes, load: Load) -> None:
        began, is_large = time.monotonic(), load.size >= _LARGE_BYTES
        if load.size:
            self.looks.on_posting(is_large=is_large, is_followed=load.is_followed)
        try:
            self._mailboxes.post(number, [header, *load.pieces])
        except Exception as error:
            self._break(error)
        if load.size:
            self.looks.on_posted(is_large=is_large)
        with self._lock:
            self._outbox.on_posted(load, time.monotonic() - began)
            self._outbox.capacity = self._mailboxes.capacity
            self._postable.notify()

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
        while self._fault is None:
            if self._posted_all.is_set() and not self._pace.linger:
                return
            asked = time.monotonic()
            for record in self._mailboxes.collect(self._received):
                self._take(record)
                last_heard = time.monotonic()
            if self._other_closed:
                return
            if asked - last_heard > self._pace.silence:
                raise LinkBroken(f"nothing was heard for {self._pace.silence:g} seconds")
            if self._closed_at and asked - self._last_progress > (self._pace.linger or 5.0):
                raise LinkBroken("the connection is closed")
            self.looks.wait()

    def _take(self, record: Bytes) -> None:
        if len(record) < _HEADER.size:
            raise LinkBroken("a record is cut short")
        last, received, consumed = _HEADER.unpack_from(record)
        payload = memoryview(record)[_HEADER.size :]
        if payload:
            self.looks.on_data()
        with self._lock:
            self._received += 1
            if self._outbox.on_acknowledged(received, consumed):
                self._last_progress = time.monotonic()
            if self._outbox.ready_bytes():
                self._postable.notify()
            if payload:
                self._inbox.append(payload)
                self._unreported_records += 1
                self._unreported_bytes += len(payload)
                self._plan_acknowledgement()
                self._readable.notify()
            if last:
                self._other_closed = True
                self._outbox.clear()
                self._wake_everyone()
        self._mailboxes.release(received)


def start_thread(name: str, function: Callable[..., None], *arguments: object) -> threading.Thread:
    """Not from an executor, whose threads would hold up the exit of the process."""
    thread = threading.Thread(target=function, args=arguments, name=f"glue-ray-{name}", daemon=True)
    thread.start()
    return thread


@contextlib.contextmanager
def closed_on_failure(stream: RecordStream) -> Iterator[None]:
    """Half a message may have gone, as after KeyboardInterrupt; nothing can follow it."""
    try:
        yield
    except BaseException:
        stream.close()
        raise
