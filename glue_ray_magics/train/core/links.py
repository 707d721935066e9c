"""Direct connections among the ranks, for what they exchange at every step.

A message through Ray takes a millisecond or more; one of these takes a few hundredths. Each rank
listens only while the others connect, and accepts only those that know the group's secret.

A rank that fails closes its links. Whoever waits for it then fails and closes too, so no rank is
left waiting, and the next use connects afresh.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import pickle
import secrets
import select
import socket
import struct
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from glue_ray_magics.train.core.messages import Wait
from glue_ray_magics.train.core.rank import WAKE_SECONDS, GroupChangedError, Rank
from glue_ray_magics.train.core.shared_sum import SharedSum, empty_like
from glue_ray_magics.train.errors import TrainingError

# Set to 0 on the workers, sums go through sockets even on one machine.
SHARED_MEMORY = "GLUE_RAY_SHARED_MEMORY"
_LENGTH = struct.Struct("!Q")
_CONNECT_SECONDS = 30
_HANDSHAKE_SECONDS = 2
# A rank that has gone to sleep is slow to wake, and most waits are shorter than this.
_AWAKE_SECONDS = 0.005
# Below this, a sum's cost is in its number of messages and not in their size.
_SMALL_BYTES = 2**16


class PeerFailedError(TrainingError):
    """Another rank has closed its links. Its own error is the one to show."""


class _Reader:
    """Collects one message from a socket that does not block."""

    def __init__(self) -> None:
        self.buffer = bytearray(_LENGTH.size)
        self._filled = 0
        self._has_length = False

    def read(self, link: socket.socket) -> bool:
        """Returns whether the message is complete."""
        while True:
            count = link.recv_into(memoryview(self.buffer)[self._filled :])
            if not count:
                raise ConnectionResetError
            self._filled += count
            if self._filled == len(self.buffer):
                if self._has_length:
                    return True
                self.buffer = bytearray(_LENGTH.unpack(self.buffer)[0])
                self._filled, self._has_length = 0, True


class Links:
    """One rank's links. Frameworks use them, one thread at a time, and all ranks in one order.

    Each message names its `purpose`, so that ranks which are out of step fail at once.
    """

    def __init__(self, rank: Rank, host: str) -> None:
        self._rank = rank
        self._host = host
        self._sockets: dict[int, socket.socket] = {}
        self._shared: SharedSum | None = None
        self.lost_a_peer = False
        self.seconds = 0.0  # spent in exchanges so far, waiting included; the panel shows it

    @property
    def others(self) -> list[int]:
        """It changes only while the links are closed."""
        index = self._rank.index
        return [other for other in range(self._rank.size) if other != index]

    def connect(self) -> None:
        """Every rank must call this. It does nothing while the links are open."""
        if self._sockets or not self.others:
            return
        self.lost_a_peer = False
        rank = self._rank
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        with socket.create_server(
            (self._host, 0), family=family, backlog=4 * rank.size
        ) as listener:
            offer = listener.getsockname()[:2], secrets.token_bytes(32)
            offers = rank.exchange("connecting", offer)
            opened = {other: self._dial(other, *offers[other]) for other in range(rank.index)}
            opened.update(self._accept(listener, offer[1]))
        for link in opened.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(False)
        self._sockets = opened
        self._shared = SharedSum.connect(rank.index, rank.size, self.gather_all)

    def _dial(self, other: int, address: tuple[str, int], secret: bytes) -> socket.socket:
        try:
            link = socket.create_connection(address, _CONNECT_SECONDS)
            link.sendall(_handshake(secret, self._rank.index))
        except OSError as error:
            raise TrainingError(
                f"Rank {self._rank.index} cannot reach rank {other} at {address[0]}, port "
                f"{address[1]} ({error}). The nodes must be able to reach each other's ports."
            ) from None
        return link

    def _accept(self, listener: socket.socket, secret: bytes) -> dict[int, socket.socket]:
        later = range(self._rank.index + 1, self._rank.size)
        accepted: dict[int, socket.socket] = {}
        listener.settimeout(WAKE_SECONDS)
        while len(accepted) < len(later):
            try:
                link = listener.accept()[0]
            except socket.timeout:
                self._rank.check_group()
                continue
            link.settimeout(_HANDSHAKE_SECONDS)
            said = b""
            with contextlib.suppress(OSError):
                said = link.recv(len(_handshake(secret, 0)))
            known = [n for n in later if hmac.compare_digest(said, _handshake(secret, n))]
            if known:
                accepted.setdefault(known[0], link)
            else:
                link.close()
        return accepted

    def close(self) -> None:
        opened, self._sockets, self._shared = self._sockets, {}, None
        for link in opened.values():
            link.close()

    @property
    def share_memory(self) -> bool:
        return self._shared is not None and os.environ.get(SHARED_MEMORY) != "0"

    def send(self, purpose: str, values: dict[int, Any]) -> None:
        self._transfer(purpose, values, ())

    def receive(self, purpose: str, senders: Iterable[int], wait: Wait = Wait.PEERS) -> list[Any]:
        return self._transfer(purpose, {}, senders, wait)

    def broadcast(self, purpose: str, value: Any) -> Any:
        """Rank 0's `value`."""
        if not self._rank.is_chief:
            return self.receive(purpose, [0])[0]
        self.send(purpose, dict.fromkeys(self.others, value))
        return value

    def gather_all(self, purpose: str, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order."""
        return self._swap(purpose, [value] * self._rank.size)

    def buffer(self, size: int, dtype: Any) -> Any:
        """An array to fill for the next `sum`."""
        is_large = size * np.dtype(dtype).itemsize > _SMALL_BYTES
        if is_large and self._shared is not None and self.share_memory:
            return self._shared.next_slot(size, dtype)
        return np.empty(size, dtype)

    def sum(self, purpose: str, values: Any) -> Any:
        """The sum of every rank's flat array. All get the same bits."""
        purpose = f"{purpose} ({len(values)} numbers)"
        with np.errstate(all="ignore"):  # A loss scale is meant to overflow now and then.
            if values.nbytes <= _SMALL_BYTES:
                return _add(self.gather_all(purpose, values))
            if self._shared is not None and self.share_memory:
                return self._shared.sum(values, lambda: self.gather_all(purpose, None))
            # Each rank adds up one piece, so that none sends more than twice the array.
            piece = _add(self._swap(purpose, np.array_split(values, self._rank.size)))
        return np.concatenate(self.gather_all(purpose, piece), out=empty_like(values))

    def _swap(self, purpose: str, for_each: list[Any]) -> list[Any]:
        values = self._transfer(purpose, {n: for_each[n] for n in self.others}, self.others)
        values.insert(self._rank.index, for_each[self._rank.index])
        return values

    def _transfer(
        self, purpose: str, values: dict[int, Any], senders: Iterable[int], wait: Wait = Wait.PEERS
    ) -> list[Any]:
        frames = {id(value): value for value in values.values()}
        frames = {key: _frame(purpose, value) for key, value in frames.items()}
        unsent = {to: frames[id(value)] for to, value in values.items()}
        readers = {sender: _Reader() for sender in senders}
        began = time.perf_counter()
        try:
            with self._rank.waiting_for(wait):
                self._move(unsent, dict(readers))
        except (OSError, GroupChangedError, KeyError):  # The last if this rank has closed them.
            self.lost_a_peer = True
            self.close()
            raise PeerFailedError("Another rank has failed.") from None
        self.seconds += time.perf_counter() - began
        received = []
        for sender, reader in readers.items():
            theirs, value = pickle.loads(reader.buffer)
            self._rank.check_in_step(purpose, sender, theirs)
            received.append(value)
        return received

    def _move(self, unsent: dict[int, memoryview], unread: dict[int, _Reader]) -> None:
        """Writes and reads in turn: two ranks that only wrote to each other would block."""
        awake_until = time.monotonic() + _AWAKE_SECONDS
        while True:
            for to in list(unsent):
                try:
                    unsent[to] = unsent[to][self._sockets[to].send(unsent[to]) :]
                except BlockingIOError:
                    continue
                if not unsent[to]:
                    del unsent[to]
            for sender in list(unread):
                try:
                    unread[sender].read(self._sockets[sender])
                except BlockingIOError:
                    continue
                del unread[sender]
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


def _handshake(secret: bytes, index: int) -> bytes:
    return hmac.digest(secret, str(index).encode(), "sha256")


def _frame(purpose: str, value: Any) -> memoryview:
    payload = pickle.dumps((purpose, value), protocol=5)
    return memoryview(_LENGTH.pack(len(payload)) + payload)


def _add(arrays: list[Any]) -> Any:
    return sum(arrays[1:], arrays[0])
