"""Direct connections among the ranks, for what they exchange at every step.

A message through Ray takes a millisecond or more; one of these takes a few hundredths. Each rank
listens only while the others connect, and accepts only those that know the group's secret.

A rank that fails closes its links. Whoever waits for it then fails and closes too, so no rank is
left waiting, and the next use connects afresh.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import hmac
import os
import pickle
import secrets
import socket
import struct
import time
from collections.abc import Iterable
from typing import Any, Callable, TypeVar

import numpy as np

from glue_ray_magics.train.core import sum_plan
from glue_ray_magics.train.core.background_sums import BackgroundSums
from glue_ray_magics.train.core.messages import Wait
from glue_ray_magics.train.core.rank import WAKE_SECONDS, GroupChangedError, Rank
from glue_ray_magics.train.core.shared_sum import SharedSum, aligned
from glue_ray_magics.train.core.wires import Incoming, Wires
from glue_ray_magics.train.errors import TrainingError

# Set to 0 on the workers, sums go through sockets even on one machine.
SHARED_MEMORY = "GLUE_RAY_SHARED_MEMORY"
NO_TALLY = np.empty(0)
_CONNECT_SECONDS = 30
_HANDSHAKE_SECONDS = 2
# A rank that has gone to sleep is slow to wake, and most waits are shorter than this.
_AWAKE_SECONDS = 0.005
# The caller's rank, and whether the socket is for sums in the background.
_CALLER = struct.Struct("!I?")

Caller = tuple[int, bool]
Result = TypeVar("Result")


class PeerFailedError(TrainingError):
    """Another rank has closed its links. Its own error is the one to show."""


class Links:
    """One rank's links. Frameworks use them, one thread at a time, and all ranks in one order.

    Each message names its `purpose`, so that ranks which are out of step fail at once.
    """

    def __init__(self, rank: Rank, host: str) -> None:
        self._rank = rank
        self._host = host
        self._wires: Wires | None = None
        self._background: BackgroundSums | None = None
        self._shared: SharedSum | None = None
        self._sent_earlier = 0
        self.lost_a_peer = False
        self.seconds = 0.0  # spent in exchanges so far, waiting included; the panel shows it

    @property
    def others(self) -> list[int]:
        """It changes only while the links are closed."""
        index = self._rank.index
        return [other for other in range(self._rank.size) if other != index]

    @property
    def sent_bytes(self) -> int:
        """All that this rank has written to sockets so far."""
        opened = [self._wires, self._background and self._background.wires]
        return self._sent_earlier + sum(wires.sent_bytes for wires in opened if wires)

    def connect(self) -> None:
        """Every rank must call this. It does nothing while the links are open."""
        if self._wires or not self.others:
            return
        self.lost_a_peer = False
        rank, index = self._rank, self._rank.index
        wanted = [(other, False) for other in self.others]
        wanted += [(other, True) for other in sum_plan.partners(index, rank.size)]
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        opened: dict[Caller, socket.socket] = {}
        address = self._host, 0
        try:
            with socket.create_server(address, family=family, backlog=4 * rank.size) as listener:
                offer = listener.getsockname()[:2], secrets.token_bytes(32)
                offers = rank.exchange("connecting", offer)
                for other, is_for_sums in wanted:
                    if other < index:
                        place, secret = offers[other]
                        opened[other, is_for_sums] = self._dial(other, place, secret, is_for_sums)
                self._accept(listener, offer[1], set(wanted), opened)
        except BaseException:
            for link in opened.values():
                link.close()
            raise
        main: dict[int, socket.socket] = {}
        for_sums: dict[int, socket.socket] = {}
        for (other, is_for_sums), link in opened.items():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(False)
            (for_sums if is_for_sums else main)[other] = link
        self._wires = Wires(rank, main, _AWAKE_SECONDS)
        self._background = BackgroundSums(Wires(rank, for_sums, 0))  # The step needs the core.
        self._shared = SharedSum.connect(index, rank.size, self.gather_all)

    def _dial(
        self, other: int, address: tuple[str, int], secret: bytes, is_for_sums: bool
    ) -> socket.socket:
        try:
            link = socket.create_connection(address, _CONNECT_SECONDS)
            link.sendall(_handshake(secret, (self._rank.index, is_for_sums)))
        except OSError as error:
            raise TrainingError(
                f"Rank {self._rank.index} cannot reach rank {other} at {address[0]}, port "
                f"{address[1]} ({error}). The nodes must be able to reach each other's ports."
            ) from None
        return link

    def _accept(
        self,
        listener: socket.socket,
        secret: bytes,
        wanted: set[Caller],
        opened: dict[Caller, socket.socket],
    ) -> None:
        listener.settimeout(WAKE_SECONDS)
        while len(opened) < len(wanted):
            try:
                link = listener.accept()[0]
            except socket.timeout:
                self._rank.check_group()
                continue
            link.settimeout(_HANDSHAKE_SECONDS)
            said = b""
            with contextlib.suppress(OSError):
                said = link.recv(len(_handshake(secret, (0, False))))
            caller: Any = _CALLER.unpack_from(said.ljust(_CALLER.size))
            is_member = hmac.compare_digest(said, _handshake(secret, caller))
            if is_member and caller in wanted and caller not in opened:
                opened[caller] = link
            else:
                link.close()

    def close(self) -> None:
        self._sent_earlier = self.sent_bytes
        opened = self._wires, self._background
        self._wires = self._background = self._shared = None
        for each in opened:
            if each is not None:
                each.close()

    @property
    def share_memory(self) -> bool:
        return self._shared is not None and os.environ.get(SHARED_MEMORY) != "0"

    def send(self, purpose: str, values: dict[int, Any]) -> None:
        self._transfer(purpose, values, ())

    def receive(self, purpose: str, senders: Iterable[int], wait: Wait = Wait.PEERS) -> list[Any]:
        return self._transfer(purpose, {}, senders, wait)

    def broadcast(self, purpose: str, value: Any) -> Any:
        """Rank 0's `value`. Each rank passes it on to two more."""
        index = self._rank.index
        if index:
            value = self.receive(purpose, [(index - 1) // 2])[0]
        later = range(2 * index + 1, min(2 * index + 3, self._rank.size))
        self.send(purpose, dict.fromkeys(later, value))
        return value

    def gather_all(self, purpose: str, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order."""
        others = self.others
        values = self._transfer(purpose, dict.fromkeys(others, value), others)
        values.insert(self._rank.index, value)
        return values

    def buffer(self, size: int, dtype: Any) -> Any:
        """An array to fill for the next `sum_with_tally`."""
        if self._shared is not None and self._goes_by_memory(size * np.dtype(dtype).itemsize):
            return self._shared.next_slot(size, dtype)
        return aligned(size, dtype)

    def _goes_by_memory(self, size: int) -> bool:
        return size > sum_plan.SMALL_BYTES and self.share_memory

    def sum(self, purpose: str, values: Any) -> Any:
        """The sum of every rank's flat array. All get the same bits."""
        flat = self.buffer(len(values), values.dtype)
        flat[:] = values
        return self.sum_with_tally(purpose, flat, NO_TALLY)[0]

    def sum_with_tally(self, purpose: str, values: Any, tally: Any) -> tuple[Any, Any]:
        """Also sums a short array, at no further wait. It may overwrite `values`."""
        if self._rank.size == 1:
            return values, tally
        shared = self._shared
        if shared is None or not self._goes_by_memory(values.nbytes):
            return self._wait(lambda wires: wires.sum(purpose, values, tally))
        purpose, totals = f"{purpose} of {len(values)}", []

        def wait_for_all() -> None:  # A sum ends on no rank before all have begun it.
            totals.append(self._wait(lambda wires: wires.sum(purpose, values[:0], tally))[1])

        return shared.sum(values, wait_for_all), totals[0]

    def start_sum(self, purpose: str, values: Any, tally: Any) -> Callable[[], tuple[Any, Any]]:
        """`sum_with_tally` in the background. The result waits for it; call those in order."""
        if self._background is None or self.share_memory:  # Then it is all work for this core.
            return lambda: self.sum_with_tally(purpose, values, tally)
        background = self._background
        future = background.start(purpose, values, tally)

        def result(_: Wires) -> tuple[Any, Any]:
            if background is not self._background:
                raise ConnectionResetError
            while not concurrent.futures.wait([future], WAKE_SECONDS).done:
                self._rank.check_group()
            return future.result()

        return lambda: self._wait(result)

    def _transfer(
        self, purpose: str, values: dict[int, Any], senders: Iterable[int], wait: Wait = Wait.PEERS
    ) -> list[Any]:
        distinct = {id(value): value for value in values.values()}
        pickled = {key: [pickle.dumps(value, protocol=5)] for key, value in distinct.items()}
        outgoing: dict[int, Any] = {to: pickled[id(value)] for to, value in values.items()}
        incoming = {sender: Incoming() for sender in senders}
        if outgoing or incoming:
            self._wait(lambda wires: wires.move(purpose, outgoing, incoming), wait)
        return [pickle.loads(message.body) for message in incoming.values()]

    def _wait(self, work: Callable[[Wires], Result], wait: Wait = Wait.PEERS) -> Result:
        began = time.perf_counter()
        try:
            with self._rank.waiting_for(wait):
                if self._wires is None:
                    raise ConnectionResetError
                return work(self._wires)
        except (OSError, GroupChangedError, KeyError):  # The last if this rank has closed them.
            self.lost_a_peer = True
            self.close()
            raise PeerFailedError("Another rank has failed.") from None
        finally:
            self.seconds += time.perf_counter() - began


def _handshake(secret: bytes, caller: Caller) -> bytes:
    claim = _CALLER.pack(*caller)
    return claim + hmac.digest(secret, claim, "sha256")
