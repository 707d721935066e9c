"""What a rank does to load input for rank 0, in a thread beside its steps, and what the two say.

See `shared_reader` for the other end. Messages go by slot, so they need no agreement on the group,
and nobody depends on an answer.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
import uuid
import zlib
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Union

import numpy as np

from glue_ray_magics.train.core.rank import WAKE_SECONDS, Rank
from glue_ray_magics.train.data.copies import ArrayKey, Copy, Original

# Given a copy of the loading object, returns the function from a request to its batch.
Opener = Callable[[Any], Callable[[Any], Any]]
CHANGES_STATE = "loading a batch changes its state or draws random numbers"
_TO_LOADERS = "input to load"


class Address(NamedTuple):
    """The reader that a message is from."""

    slot: int
    reader: str


@dataclass(frozen=True)
class Offer:
    """Take this copy, and load a batch that rank 0 loads too, to show that the two agree."""

    sender: Address
    number: int
    input_name: str
    opener: Opener
    copy: Copy
    request: Any
    arrays: dict[ArrayKey, Any] = field(default_factory=dict)  # those that the rank lacked


@dataclass(frozen=True)
class Job:
    """Load these, with the copy from an offer."""

    sender: Address
    number: int
    offer: int
    requests: list[Any]


@dataclass(frozen=True)
class Answer:
    """To the offer or the job with this number."""

    slot: int
    number: int
    failure: str | None = None
    lacks: tuple[ArrayKey, ...] = ()
    digest: int = 0  # of the offer's batch
    seconds: float = 0  # that it took
    batches: list[bytes] = field(default_factory=list)  # a job's, pickled


Message = Union[Offer, Job]


class Post:
    """Sends from a thread of its own, so that the next batch need not wait for Ray."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._cell = rank.cell
        self._thread = ThreadPoolExecutor(1, "input messages")

    def send(self, slot: int, message: Message | Answer, address: str = _TO_LOADERS) -> None:
        # A mailbox drops the keys of earlier cells, by their first item.
        key = self._cell, address, uuid.uuid4().hex
        self._thread.submit(self._rank.peers[slot], key, message)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def collect(rank: Rank, address: str, seconds: float = 0) -> list[Any]:
    return rank.mailbox.take_all(lambda key: key[1] == address, seconds)


def summary_of(batch: Any, digest: int = 0) -> tuple[int, int]:
    """A checksum that is the same in every process, and the batch's size in bytes."""
    if isinstance(batch, (Mapping, tuple, list)):
        size = 0
        for item in batch.items() if isinstance(batch, Mapping) else batch:
            digest, more = summary_of(item, digest)
            size += more
        return digest, size
    if hasattr(batch, "__array__"):
        array = np.asarray(batch)
        data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        digest = zlib.crc32(f"{array.dtype}{array.shape}".encode(), digest)
    else:
        data = pickle.dumps(batch)
    return zlib.crc32(data, digest), len(data)


@dataclass
class _Opened:
    """A copy that is ready to load."""

    offer: Offer
    original: Original
    arrays: dict[ArrayKey, Any]
    load: Callable[[Any], Any]
    mark: Hashable = None


class Loader:
    """Every rank runs one during a call. `own` has this rank's object for each input's name."""

    def __init__(self, rank: Rank, own: Callable[[str], Original]) -> None:
        self._rank = rank
        self._own = own
        self._opened: dict[Address, _Opened] = {}
        self._stopped = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        threading.Thread(target=self._serve, name="input for rank 0", daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()  # A batch that is under way is not waited for.

    def _serve(self) -> None:
        with contextlib.closing(Post(self._rank)) as post:
            self._answer_all(post)

    def _answer_all(self, post: Post) -> None:
        def is_mine(key: Any) -> bool:
            return key[1] == _TO_LOADERS and not self._stopped.is_set()

        while not self._stopped.is_set():
            messages: list[Message] = self._rank.mailbox.take_all(is_mine, 5 * WAKE_SECONDS)
            for message in sorted(messages, key=lambda each: each.number):
                try:
                    answer = self._try(message) if isinstance(message, Offer) else self._do(message)
                except BaseException as error:  # Rank 0 loads the batch, and has the real error.
                    text = f"{type(error).__name__}: {error}".splitlines()[0][:200]
                    answer = self._answer(message, failure=f"it fails on other workers ({text})")
                if self._stopped.is_set():
                    return
                post.send(message.sender.slot, answer, message.sender.reader)

    def _answer(self, message: Message, **fields: Any) -> Answer:
        return Answer(self._rank.slot, message.number, **fields)

    def _try(self, offer: Offer) -> Answer:
        opened = self._opened.pop(offer.sender, None)
        if opened is None or opened.offer.copy != offer.copy:
            own = self._own(offer.input_name)
            known = {**(opened.arrays if opened else {}), **offer.arrays}
            if not known.keys() >= set(offer.copy.arrays):
                known.update(own.own_arrays())
            if lacks := tuple(key for key in offer.copy.arrays if key not in known):
                return self._answer(offer, lacks=lacks)
            arrays = {key: known[key] for key in offer.copy.arrays}
            original = own.rebuild(offer.copy, arrays)
            opened = _Opened(offer, original, arrays, offer.opener(original.root))
        opened.offer, opened.mark = offer, opened.original.mark()
        began = time.perf_counter()
        batch = opened.load(offer.request)
        seconds = time.perf_counter() - began
        if opened.original.mark() != opened.mark:
            return self._answer(offer, failure=CHANGES_STATE)
        self._opened[offer.sender] = opened
        return self._answer(offer, digest=summary_of(batch)[0], seconds=seconds)

    def _do(self, job: Job) -> Answer:
        opened = self._opened.get(job.sender)
        if opened is None or opened.offer.number != job.offer:
            return self._answer(job, failure=CHANGES_STATE)
        began = time.perf_counter()
        batches = [pickle.dumps(opened.load(request), protocol=5) for request in job.requests]
        seconds = (time.perf_counter() - began) / len(batches)
        if opened.original.mark() != opened.mark:
            del self._opened[job.sender]
            return self._answer(job, failure=CHANGES_STATE)
        return self._answer(job, batches=batches, seconds=seconds)
