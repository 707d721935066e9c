"""Rank 0's way to have other ranks load some of its batches, ahead of need.

Rank 0 still goes through the input in one process's order. For each batch it asks `take`, and
loads the batch itself unless another rank has. So a rank that is lost, late, new or without the
files costs only time.

Another rank's batch is used only if loading it here would have given the same and changed nothing:

- The rank loads from a copy of rank 0's object, and that object has not changed since.
- Loading changed neither the copy nor a global random generator.
- With that copy the rank has loaded a batch that rank 0 loaded too, and the two were equal. This
  finds what a copy does not show, such as other files or a library's own random generator.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import pickle
import statistics
import threading
import time
import uuid
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from glue_ray_magics.train.core.messages import PanelNote
from glue_ray_magics.train.core.rank import WAKE_SECONDS, Rank
from glue_ray_magics.train.data import copies, loading
from glue_ray_magics.train.data.copies import ArrayKey, NotCopyableError, Original
from glue_ray_magics.train.data.loading import Address, Answer, Job, Offer, Opener

# A batch is worth sending only if loading it takes longer than this, and than its bytes do.
_LEAST_SECONDS = 0.001
_BYTES_PER_SECOND = 400e6
_JOB_SECONDS = 0.03  # A job is at least this long, to spread the cost of its messages.
_AHEAD_BYTES = 256 * 2**20  # the most that is loaded ahead of need
_OVERHEAD = 0.1  # the most of the loading time that goes into copies and comparisons
_SLOWEST_MARK = 0.5  # If a comparison takes this much of a job, nothing is gained.
PATIENCE_SECONDS = 0.5  # A job is waited for this long, and twice what it would take here.
_FIRST_LOADS = 2  # that are timed before anything else is done
_STRIKES_TO_TELL = 3


@dataclass
class _Job:
    """Batches that another rank has been asked for."""

    slot: int
    number: int
    tickets: list[int]
    answer: Answer | None = None


@dataclass
class _Sharing:
    """One copy of the object, and the ranks that load from it."""

    offer: Offer
    arrays: dict[ArrayKey, Any]
    ticket: int  # of the offer's batch
    planned: int  # the last ticket that has been given a rank
    digest: int | None = None  # of the offer's batch, as rank 0 loaded it
    offered: set[int] = field(default_factory=set)
    answers: list[Answer] = field(default_factory=list)  # to the offer, not yet judged
    unable: set[int] = field(default_factory=set)
    ready: list[int] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)  # the slots that are left in this round
    jobs: dict[int, _Job] = field(default_factory=dict)  # by ticket


class SharedReader:
    """One input of one call. One thread may call `expect` while another calls the rest."""

    def __init__(
        self, rank: Rank, name: str, original: Original, opener: Opener, ahead: int
    ) -> None:
        """The caller `expect`s batches up to `ahead` before it needs them."""
        self.ahead = ahead
        self.compares = True  # False for input that is meant to be different each time
        self._rank = rank
        self._name = name
        self._original = original
        self._opener = opener
        self._address = Address(rank.slot, uuid.uuid4().hex)
        self._post = loading.Post(rank)
        self._numbers = itertools.count()
        self._tickets = itertools.count()
        self._requests: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._sharing: _Sharing | None = None
        self._has_shared = False
        self._refused: set[int] = set()  # the slots whose batch was not rank 0's
        self._used: set[int] = set()
        self._failures: collections.Counter[int] = collections.Counter()
        self._rests_until: dict[int, int] = {}  # a ticket, by slot
        self._strikes = 0
        self._next_try = 0
        self._noted = False

        self._mark: Hashable = None
        self._is_mark_old = False
        self._marked_at = self._mark_seconds = 0.0
        self._copied_at = self._copy_seconds = 0.0
        self._began: float | None = None
        self._own_seconds: collections.deque[float] = collections.deque(maxlen=5)
        self._their_seconds: collections.deque[float] = collections.deque(maxlen=5)
        self._bytes = 0

    def expect(self, request: Any) -> int:
        """Returns the ticket to `take` this batch with."""
        ticket = next(self._tickets)
        self._requests[ticket] = request
        return ticket

    def take(self, ticket: int, starts_pass: bool = False) -> tuple[Any] | None:
        """The batch, in a tuple; or None if the caller must now load it."""
        with self._lock:
            if starts_pass:
                self._began = self._sharing = None
            self._stop_clock()
            found = None
            if ticket in self._requests and not self._is_closed:
                try:
                    found = self._take(ticket)
                except NotCopyableError as error:
                    self._back_off(ticket, str(error))
            for old in [each for each in list(self._requests) if each <= ticket]:
                del self._requests[old]
            if found is None:
                self._began, self._is_mark_old = time.perf_counter(), True
            return found

    def wants(self, ticket: int) -> bool:
        """Whether the caller must show this batch to `loaded`. It may show any."""
        sharing = self._sharing
        return sharing is not None and sharing.ticket == ticket

    def loaded(self, ticket: int, batch: Any) -> None:
        with self._lock:
            self._stop_clock()
            if self._sharing is not None and self.wants(ticket):
                try:
                    self._sharing.digest, self._bytes = loading.summary_of(batch)
                except Exception as error:
                    self._back_off(ticket, f"its batches cannot be sent ({error})")

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            self._sharing = None
            self._requests.clear()
            self._post.close()
            loading.collect(self._rank, self._address.reader)

    def _stop_clock(self) -> None:
        if self._began is not None:
            self._own_seconds.append(time.perf_counter() - self._began)
            self._began = None

    @property
    def _seconds(self) -> float:
        """To load one batch. Rank 0's time may include waiting for the batch to be wanted."""
        times = [each for each in (self._own_seconds, self._their_seconds) if each]
        return min(map(statistics.median_low, times), default=0)

    @property
    def _is_slow(self) -> bool:
        return self._seconds > _LEAST_SECONDS + self._bytes / _BYTES_PER_SECOND

    def _take(self, ticket: int) -> tuple[Any] | None:
        sharing = self._sharing
        if sharing is None:
            self._consider(ticket)
            return None
        self._invite(sharing)
        self._read_answers(sharing, ticket, 0)
        if self._sharing is sharing:
            self._plan(sharing, ticket)
        job = sharing.jobs.pop(ticket, None)
        if job is None or self._sharing is not sharing:
            return None
        is_due = time.perf_counter() - self._marked_at > self._mark_seconds / _OVERHEAD
        if (self._is_mark_old or is_due) and self._has_changed():
            self._back_off(ticket, loading.CHANGES_STATE)
            return None
        answer = self._wait(sharing, job, ticket)
        if answer is None or answer.failure is not None:
            self._give_up_on(sharing, job, ticket)
            return None
        self._strikes, self._has_shared = 0, True
        self._used.add(job.slot)
        return (pickle.loads(answer.batches[job.tickets.index(ticket)]),)

    def _has_changed(self) -> bool:
        began, before = time.thread_time(), self._mark
        self._mark, self._is_mark_old = self._original.mark(), False
        self._marked_at, self._mark_seconds = time.perf_counter(), time.thread_time() - began
        return self._mark != before

    def _consider(self, ticket: int) -> None:
        """Make an offer, if loading is slow and has been seen to change nothing."""
        is_timed = len(self._own_seconds) >= _FIRST_LOADS
        if not (is_timed and self._is_slow and self._others() and ticket >= self._next_try):
            return
        if time.perf_counter() - self._copied_at < self._copy_seconds / _OVERHEAD:
            return
        is_first = self._mark is None
        if self._has_changed() and not self._has_shared:
            if not is_first:
                self._back_off(ticket, loading.CHANGES_STATE)
            return
        began = time.thread_time()
        copy, arrays = self._original.copy()
        self._copied_at, self._copy_seconds = time.perf_counter(), time.thread_time() - began
        number, request = next(self._numbers), self._requests[ticket]
        offer = Offer(self._address, number, self._name, self._opener, copy, request)
        self._sharing = _Sharing(offer, arrays, ticket, ticket)
        self._invite(self._sharing)

    def _back_off(self, ticket: int, reason: str) -> None:
        """Try again later, since a cache fills up, and a callback or a trace may be the cause."""
        self._sharing, self._mark, self._has_shared = None, None, False
        self._next_try = ticket + 2**self._strikes
        self._strikes += 1
        if self._strikes == _STRIKES_TO_TELL:
            self._note(reason)

    def _note(self, reason: str) -> None:
        if not self._noted:
            self._noted = True
            self._rank.outbox.send(PanelNote(read_alone(reason)))

    def _others(self) -> list[int]:
        rank = self._rank
        absent = {rank.slot, *rank.lost, *self._refused}
        return [slot for slot in rank.roster.slots if slot not in absent]

    def _invite(self, sharing: _Sharing) -> None:
        for slot in self._others():
            if slot not in sharing.offered:
                sharing.offered.add(slot)
                self._post.send(slot, sharing.offer)

    def _read_answers(self, sharing: _Sharing, ticket: int, seconds: float) -> None:
        for answer in loading.collect(self._rank, self._address.reader, seconds):
            if answer.seconds:
                self._their_seconds.append(answer.seconds)
            if answer.number == sharing.offer.number:
                sharing.answers.append(answer)
            for job in sharing.jobs.values():
                if job.number == answer.number:
                    job.answer = answer
        while sharing.answers and sharing.digest is not None and self._sharing is sharing:
            self._judge(sharing, sharing.answers.pop(), ticket)

    def _judge(self, sharing: _Sharing, answer: Answer, ticket: int) -> None:
        if answer.lacks:
            arrays = {key: sharing.arrays[key] for key in answer.lacks}
            if sum(array.nbytes for array in arrays.values()) > copies.MOST_BYTES:
                self._note(f"over {copies.MOST_BYTES >> 20} MB of its arrays differ among ranks")
            else:
                offer = dataclasses.replace(sharing.offer, arrays=arrays)
                self._post.send(answer.slot, offer)
        elif answer.failure == loading.CHANGES_STATE:
            self._back_off(ticket, loading.CHANGES_STATE)
        elif answer.failure is not None:
            sharing.unable.add(answer.slot)
            if sharing.unable == sharing.offered:
                self._note(answer.failure)
        elif answer.digest == sharing.digest or not self.compares:
            sharing.ready.append(answer.slot)
        elif self._has_changed():
            self._back_off(ticket, loading.CHANGES_STATE)
        else:
            self._refuse(answer.slot)

    def _refuse(self, slot: int) -> None:
        self._refused.add(slot)
        earlier = " Batches that it loaded earlier may differ too." if slot in self._used else ""
        self._rank.say_once(
            "A batch that was loaded twice, on rank 0 and on another worker, came out differently, "
            f"so that worker loads no more input.{earlier} To have every worker load, make each "
            "batch depend only on its index, with a seed for any random numbers."
        )

    def _plan(self, sharing: _Sharing, ticket: int) -> None:
        """Deal the coming batches out in rounds. Rank 0 has the first turn in each."""
        present = set(self._others())
        slots = [s for s in sharing.ready if s in present and self._rests_until.get(s, 0) <= ticket]
        if not slots or not self._is_slow:
            return
        room = max(4, min(self.ahead, _AHEAD_BYTES // max(self._bytes, 1))) // 2
        slots = [self._rank.slot, *slots][:room]
        wanted = max(_JOB_SECONDS, self._mark_seconds / _OVERHEAD) / self._seconds
        size = min(math.ceil(wanted), room // len(slots))
        if self._mark_seconds > _SLOWEST_MARK * size * self._seconds:
            self._note("its state takes longer to compare than its batches to load")
            return
        if sharing.planned < ticket:
            sharing.planned, sharing.turns = ticket - 1, []
        while sharing.planned - ticket + size < 2 * size * len(slots):
            coming = range(sharing.planned + 1, sharing.planned + 1 + size)
            tickets = list(itertools.takewhile(self._requests.__contains__, coming))
            if not tickets:
                return
            sharing.turns = [slot for slot in sharing.turns if slot in slots] or list(slots)
            slot, sharing.planned = sharing.turns.pop(0), tickets[-1]
            if slot != self._rank.slot:
                job = _Job(slot, next(self._numbers), tickets)
                sharing.jobs.update(dict.fromkeys(tickets, job))
                requests = [self._requests[each] for each in tickets]
                message = Job(self._address, job.number, sharing.offer.number, requests)
                self._post.send(slot, message)

    def _wait(self, sharing: _Sharing, job: _Job, ticket: int) -> Answer | None:
        deadline = time.monotonic() + PATIENCE_SECONDS + 2 * len(job.tickets) * self._seconds
        sharing.jobs[ticket] = job
        while job.answer is None and job.slot in self._others() and time.monotonic() < deadline:
            if self._is_closed or self._sharing is not sharing:
                break
            self._read_answers(sharing, ticket, WAKE_SECONDS)
        del sharing.jobs[ticket]
        return job.answer

    def _give_up_on(self, sharing: _Sharing, job: _Job, ticket: int) -> None:
        """The rank's other jobs go too, and it rests for twice as long each time."""
        if job.answer is not None and job.answer.failure == loading.CHANGES_STATE:
            self._back_off(ticket, loading.CHANGES_STATE)
            return
        sharing.jobs = {key: each for key, each in sharing.jobs.items() if each.slot != job.slot}
        self._failures[job.slot] += 1
        self._rests_until[job.slot] = sharing.planned + 2 ** self._failures[job.slot]


def read_alone(reason: str) -> str:
    return f"Rank 0 loads the input alone, because {reason}."
