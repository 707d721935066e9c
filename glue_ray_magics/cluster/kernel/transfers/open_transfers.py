"""The transfers that a session is in the middle of. Each step may be asked for more than once."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from glue_ray_magics.link.errors import TransferError
from glue_ray_magics.transfer.chunks import Sink, Source

# After this long without a call, the notebook is taken to be gone.
ABANDONED_SECONDS = 600.0
_REMEMBERED = 200

R = TypeVar("R")


class Receiver(Protocol):
    """Gathers what is sent to the session, and changes nothing before `commit`."""

    sink: Sink

    def commit(self) -> list[str] | None:
        """Put the bytes to use, and return any notices for the user."""

    def discard(self) -> None: ...


@dataclass
class Opening(Generic[R]):
    """What an opening call made: its answer, and where the bytes come from or go to."""

    answer: R
    source: Source | None = None
    receiver: Receiver | None = None


@dataclass
class _Transfer:
    """One transfer's state, which is kept so that a repeated call gets the same answer."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    opening: Opening[Any] | None = None
    is_closed: bool = False
    is_committed: bool = False
    result: list[str] | None = None
    failure: str | None = None
    last_call: float = field(default_factory=time.monotonic)


class OpenTransfers:
    """The transfers by their ids. The handlers of calls use it, from several threads at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._transfers: dict[str, _Transfer] = {}
        self._timer: threading.Timer | None = None

    def open(self, name: str, begin: Callable[[], Opening[R]]) -> R:
        with self._held(name) as transfer:
            if transfer.opening is None and not transfer.is_closed:
                transfer.opening = begin()
                self._watch()
            answer: R = _opening_of(transfer).answer
            return answer

    def source(self, name: str) -> Source:
        source = _opening_of(self._find(name)).source
        assert source is not None
        return source

    def sink(self, name: str) -> Sink:
        receiver = _opening_of(self._find(name)).receiver
        assert receiver is not None
        return receiver.sink

    def commit(self, name: str) -> list[str] | None:
        with self._held(name) as transfer:
            if not transfer.is_committed:
                receiver = _opening_of(transfer).receiver
                assert receiver is not None
                transfer.is_committed = True
                try:
                    transfer.result = receiver.commit()
                except Exception as error:
                    # Only the words are kept: the traceback would keep the data alive.
                    is_ours = isinstance(error, TransferError)
                    transfer.failure = str(error) if is_ours else repr(error)
                finally:
                    _let_go(transfer)
            if transfer.failure is not None:
                raise TransferError(transfer.failure)
            return transfer.result

    def close(self, name: str) -> None:
        with self._held(name) as transfer:
            _let_go(transfer)

    def close_all(self, idle_seconds: float = 0) -> None:
        with self._lock:
            transfers = list(self._transfers.values())
        for transfer in transfers:
            if time.monotonic() - transfer.last_call >= idle_seconds:
                with transfer.lock:
                    _let_go(transfer)

    def _find(self, name: str) -> _Transfer:
        """Closed ones are remembered for a while, so that a late call cannot open them again."""
        with self._lock:
            transfer = self._transfers.setdefault(name, _Transfer())
            transfer.last_call = time.monotonic()
            for old in list(self._transfers)[:-_REMEMBERED]:
                if self._transfers[old].opening is None:
                    del self._transfers[old]
            return transfer

    @contextlib.contextmanager
    def _held(self, name: str) -> Iterator[_Transfer]:
        transfer = self._find(name)
        with transfer.lock:
            yield transfer

    def _watch(self) -> None:
        with self._lock:
            if self._timer is None and any(each.opening for each in self._transfers.values()):
                self._timer = threading.Timer(ABANDONED_SECONDS / 4, self._sweep)
                self._timer.daemon = True
                self._timer.start()

    def _sweep(self) -> None:
        self.close_all(ABANDONED_SECONDS)
        self._timer = None
        self._watch()


def _opening_of(transfer: _Transfer) -> Opening[Any]:
    opening = transfer.opening
    if opening is None:
        raise TransferError(
            "The session has given up this transfer, and changed nothing. Run the cell again."
        )
    return opening


def _let_go(transfer: _Transfer) -> None:
    if transfer.opening and transfer.opening.receiver:
        transfer.opening.receiver.discard()
    transfer.opening, transfer.is_closed = None, True
