"""What a record stream has yet to post, and how much of that may go now."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from glue_ray_magics.link.frames import Bytes

HELD_BYTES = 8 * 2**20
_FIRST_BUDGET_BYTES = 2**17
_LEAST_BUDGET_BYTES = 2**16
_MOST_GROWTH = 16
_GOOD_POST_SECONDS, _SLOW_POST_SECONDS = 1.5, 2.0
_SHORT_POSTS_AT_ONCE = 2
_POSTS_THAT_KEEP_RAY_BUSY = 2
_HEADROOM = 2  # so that a line which could hold more soon shows it


@dataclass(frozen=True)
class Capacity:
    """What one direction may carry. It binds only the sender, so each side chooses its own."""

    payload_bytes: int  # of one record; at most HELD_BYTES
    window_bytes: int  # posted, and not yet consumed
    window_records: int  # with a payload, posted and not yet received
    posts_at_once: int


@dataclass(frozen=True)
class Load:
    """The payload of one record, from `Outbox.take` until `Outbox.on_posted`."""

    pieces: list[memoryview]
    size: int
    is_full: bool
    is_followed: bool  # by bytes that have been written, or are about to be
    bytes_under_way: int  # as it set out, its own included


class Outbox:
    """Cuts written bytes into payloads. `RecordStream` calls it, under its own lock.

    Every request costs the same few milliseconds, so it makes few and full records. Its budget of
    bytes under way follows the line's speed: on a slow one, many large posts at once would each
    take long enough to look like silence. It also follows the line's length: what the line does not
    hold waits in Ray's dashboard, whose copying then costs more.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._pieces: deque[memoryview] = deque()
        self.size = 0
        self.posts_under_way = 0
        self._bytes_under_way = 0
        self._budget = _FIRST_BUDGET_BYTES
        self._round_trip = math.inf  # of the latest small post that had the line to itself
        self._bytes_on_line = 0.0
        self._more_is_coming = False
        self._taken_bytes = self._consumed_bytes = 0
        self._unreceived: deque[int] = deque()  # numbers of records with a payload

    def add(self, data: Bytes, *, more: bool) -> None:
        self._pieces.append(memoryview(data))
        self.size += len(data)
        self._more_is_coming = more

    def flush(self) -> None:
        """What was said to be coming never will."""
        self._more_is_coming = False

    def clear(self) -> None:
        self._pieces.clear()
        self.size = 0

    def has_room_for_a_post(self) -> bool:
        return self.posts_under_way < self.capacity.posts_at_once

    def ready_bytes(self) -> int:
        if len(self._unreceived) >= self.capacity.window_records:
            return 0
        window = self._consumed_bytes + self.capacity.window_bytes - self._taken_bytes
        size = min(self.size, window, self._full_size())
        useful = _HEADROOM * self._bytes_on_line + _POSTS_THAT_KEEP_RAY_BUSY * self._full_size()
        if self._bytes_under_way + size > min(self._budget, useful):
            return 0
        may_fill = self._more_is_coming or self.posts_under_way >= _SHORT_POSTS_AT_ONCE
        return 0 if may_fill and size < self._full_size() else size

    def take(self, number: int) -> Load:
        """All that is ready, which may be nothing."""
        size = missing = self.ready_bytes()
        pieces = []
        while missing:
            piece = self._pieces.popleft()
            if len(piece) > missing:
                self._pieces.appendleft(piece[missing:])
            pieces.append(piece[:missing])
            missing -= len(pieces[-1])
        if size:
            self._unreceived.append(number)
        self.size -= size
        self._taken_bytes += size
        self._bytes_under_way += size
        self.posts_under_way += 1
        is_followed = self.size > 0 or self._more_is_coming
        return Load(pieces, size, size == self._full_size(), is_followed, self._bytes_under_way)

    def on_posted(self, load: Load, seconds: float) -> None:
        self.posts_under_way -= 1
        self._bytes_under_way -= load.size
        if load.is_full:
            growth = _GOOD_POST_SECONDS / max(seconds, _GOOD_POST_SECONDS / _MOST_GROWTH)
            fitting = max(int(load.bytes_under_way * growth), _LEAST_BUDGET_BYTES)
            self._budget = fitting if seconds > _SLOW_POST_SECONDS else max(fitting, self._budget)
            share_on_line = self._round_trip / seconds if seconds > self._round_trip else 1
            self._bytes_on_line = load.bytes_under_way * share_on_line
        elif load.bytes_under_way < _LEAST_BUDGET_BYTES:
            self._round_trip = seconds

    def on_acknowledged(self, records: int, consumed_bytes: int) -> bool:
        """Whether the other side has received a payload since it last said."""
        self._consumed_bytes = consumed_bytes
        before = len(self._unreceived)
        while self._unreceived and self._unreceived[0] < records:
            self._unreceived.popleft()
        return len(self._unreceived) < before

    def _full_size(self) -> int:
        return min(self.capacity.payload_bytes, self._budget)
