"""Messages over one rank's open sockets, and sums made of them. `Links` opens the sockets.

A message is a header, with its purpose and its length, and then its bytes. Arrays are sent from
where they lie and received into their place.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from glue_ray_magics.train.core import sum_plan
from glue_ray_magics.train.core.rank import WAKE_SECONDS, Rank

_HEADER = struct.Struct("!56sQ")


@functools.lru_cache(maxsize=1024)
def _label(purpose: str) -> bytes:
    return _HEADER.pack(purpose.encode(), 0)[:-8]


def _text(label: bytes) -> str:
    return label.rstrip(b"\0").decode(errors="replace")


def _without(views: list[memoryview], count: int) -> list[memoryview]:
    """What is left of `views` after `count` bytes."""
    for position, view in enumerate(views):
        if count < len(view):
            return [view[count:], *views[position + 1 :]]
        count -= len(view)
    return []


def _views(parts: Sequence[Any]) -> list[memoryview]:
    return [memoryview(part).cast("B") for part in parts if len(part)]


class Incoming:
    """Collects one message: into `parts` if its size is known, and else into `body`."""

    def __init__(self, parts: Sequence[Any] | None = None) -> None:
        self._header = bytearray(_HEADER.size)
        self._unfilled = [memoryview(self._header), *_views(parts or ())]
        self._length = None if parts is None else sum(map(len, self._unfilled[1:]))
        self._filled = 0
        self.body = bytearray()
        self.label = b""

    def read(self, link: socket.socket, expected: bytes) -> None:
        """Raises BlockingIOError until the message is complete, or is seen to be another."""
        while self._unfilled:
            count = link.recvmsg_into(self._unfilled)[0]
            if not count:
                raise ConnectionResetError
            self._unfilled = _without(self._unfilled, count)
            self._filled += count
            if not self.label and self._filled >= _HEADER.size:
                self.label, length = _HEADER.unpack(self._header)
                if self.label != expected:
                    return
                if self._length is None:
                    self.body = bytearray(length)
                    self._unfilled = _views([self.body])
                elif length != self._length:
                    self.label = self.label.rstrip(b"\0") + b" of another type"
                    return


class Wires:
    """A set of sockets that do not block, by rank. One thread at a time may use it."""

    def __init__(self, rank: Rank, sockets: dict[int, socket.socket], awake_seconds: float) -> None:
        """A wait keeps its core for `awake_seconds` before it sleeps."""
        self._rank = rank
        self._index, self._size = rank.index, rank.size  # The sockets belong to this roster.
        self._sockets = sockets
        self._awake_seconds = awake_seconds
        self.sent_bytes = 0

    def interrupt(self) -> None:
        """Makes every use fail, here and at the other ends. Any thread may call this."""
        for link in self._sockets.values():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        opened, self._sockets = self._sockets, {}
        for link in opened.values():
            link.close()

    def move(
        self, purpose: str, outgoing: dict[int, Sequence[Any]], incoming: dict[int, Incoming]
    ) -> None:
        """Writes and reads in turn: two ranks that only wrote to each other would block."""
        label, unsent, unread = _label(purpose), {}, dict(incoming)
        for to, parts in outgoing.items():
            views = _views(parts)
            length = sum(map(len, views))
            unsent[to] = [memoryview(_HEADER.pack(label, length)), *views]
            self.sent_bytes += _HEADER.size + length
        awake_until = time.monotonic() + self._awake_seconds
        while True:
            for to in list(unsent):
                try:
                    unsent[to] = _without(unsent[to], self._sockets[to].sendmsg(unsent[to]))
                except BlockingIOError:
                    continue
                if not unsent[to]:
                    del unsent[to]
            for sender in list(unread):
                try:
                    unread[sender].read(self._sockets[sender], label)
                except BlockingIOError:
                    continue
                if (theirs := unread.pop(sender).label) != label:
                    self._rank.check_in_step(_text(label), sender, _text(theirs))
            if not (unsent or unread):
                return
            poll = select.poll()
            for other in {*unsent, *unread}:
                events = select.POLLOUT * (other in unsent) | select.POLLIN * (other in unread)
                poll.register(self._sockets[other], events)
            while not poll.poll(0) and time.monotonic() < awake_until:
                os.sched_yield()
            if time.monotonic() >= awake_until:
                poll.poll(1000 * WAKE_SECONDS)
                self._rank.check_group()  # A lost node closes no socket.

    def sum(self, purpose: str, values: Any, tally: Any) -> tuple[Any, Any]:
        """The sums of two flat arrays, as `sum_plan` says. It may overwrite `values`.

        `tally` is a short one, perhaps of another type, that goes whole with the same messages.
        """
        purpose = f"{purpose} ({len(values) + len(tally)} numbers)"
        index = self._index
        plan = sum_plan.rounds(index, self._size, len(values), values.itemsize)
        for team, pieces, _ in plan:
            own = values[pieces[team.index(index)]]
            outgoing, arrived = {}, {}
            for other, piece in zip(team, pieces):
                if other != index:
                    outgoing[other] = values[piece], tally
                    arrived[other] = np.empty_like(own), np.empty_like(tally)
            self.move(purpose, dict(outgoing), {n: Incoming(arrived[n]) for n in arrived})
            arrays, tallies = zip(*(arrived.get(other, (own, tally)) for other in team))
            tally = np.empty_like(tally)
            with np.errstate(all="ignore"):  # A loss scale is meant to overflow now and then.
                _add_into(own, arrays)
                _add_into(tally, tallies)
        for team, pieces, is_cut in reversed(plan):
            if is_cut:
                places = {other: [values[piece]] for other, piece in zip(team, pieces)}
                finished = places.pop(index)
                incoming = {other: Incoming(place) for other, place in places.items()}
                self.move(purpose, dict.fromkeys(places, finished), incoming)
        return values, tally


def _add_into(total: Any, arrays: Sequence[Any]) -> None:
    """In this order, so that all who add them get the same bits. `total` may be among them."""
    partial = arrays[0]
    if len(arrays) > 2:
        partial = partial + arrays[1]
        for array in arrays[2:-1]:
            partial += array
    np.add(partial, arrays[-1], out=total)
