"""One worker's place in the group, as the code in a cell sees it.

Ranks talk to each other through Ray, or through `Links` where speed matters, and not through a
framework's collectives: such a wait can be interrupted, and leaves the process usable.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Hashable, Iterator
from typing import Any, Callable

from glue_ray_magics.train.core.messages import (
    Event,
    Guests,
    Notice,
    Progress,
    Question,
    Recovery,
    Roster,
    Standing,
    Text,
    Wait,
)
from glue_ray_magics.train.errors import TrainingError

# Every wait wakes this often, since Python delivers an interrupt only between its own steps.
WAKE_SECONDS = 0.1


class GroupChangedError(TrainingError):
    """A worker that this one works with has been lost."""


class Mailbox:
    """Values that one thread leaves under a key, and another waits for."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._changed = threading.Condition()

    def put(self, key: Hashable, value: Any) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def take(self, key: Hashable, check: Callable[[], None] = lambda: None) -> Any:
        """`check` raises if the value can no longer come."""
        with self._changed:
            while key not in self._values:
                check()
                self._changed.wait(WAKE_SECONDS)
            return self._values.pop(key)

    def take_all(self, wanted: Callable[[Any], bool], seconds: float = 0) -> list[Any]:
        """The values under the `wanted` keys. It waits this long for there to be one."""
        with self._changed:
            keys = self._changed.wait_for(lambda: list(filter(wanted, self._values)), seconds)
            return [self._values.pop(key) for key in keys]

    def keep_only(self, wanted: Callable[[Any], bool]) -> None:
        with self._changed:
            self._values = {key: value for key, value in self._values.items() if wanted(key)}


class Outbox:
    """Events that wait for the session's next poll."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._answers = Mailbox()

    def send(self, event: Event) -> None:
        with self._changed:
            self._events.append(event)
            self._changed.notify_all()

    def ask(self, event: Event) -> Any:
        return self.ask_later(event)()

    def ask_later(self, event: Event) -> Callable[[], Any]:
        """Sends it now. The function that is returned waits for the answer."""
        number = next(self._numbers)
        self.send(Question(number, event))

        def wait() -> Any:
            answer = self._answers.take(number)
            if isinstance(answer, Exception):
                raise answer
            return answer

        return wait

    def poll(self, answers: dict[int, Any], seconds: float) -> list[Event]:
        for number, answer in answers.items():
            self._answers.put(number, answer)
        with self._changed:
            self._changed.wait_for(lambda: self._events, seconds)
            events, self._events = self._events, []
        merged: list[Event] = []
        for stream, group in itertools.groupby(events, lambda e: isinstance(e, Text) and e.stream):
            run = list(group)
            text = "".join(event.text for event in run if isinstance(event, Text))
            merged += [Text(str(stream), text)] if stream else run
        return merged


class Gate:
    """Stops all ranks after the same step, so that none is left waiting inside a collective."""

    def __init__(self) -> None:
        self.begun = 0
        self.inside = False
        self._held = False
        self._limit: int | None = None
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        with self._changed:
            while self._held:
                self._changed.wait(WAKE_SECONDS)
            self._check()
            self.begun += 1
            self.inside = True
        try:
            yield
        finally:
            with self._changed:
                self.inside = False
        self._check()

    def hold(self) -> int:
        with self._changed:
            self._held = True
            return self.begun

    def stop_at(self, limit: int) -> bool:
        """Returns whether this rank is past its last step, and so must be interrupted directly."""
        with self._changed:
            self._limit, self._held = limit, False
            self._changed.notify_all()
            return self.begun >= limit and not self.inside

    def _check(self) -> None:
        if self._limit is not None and self.begun >= self._limit:
            raise KeyboardInterrupt


class Rank:
    """This worker's number, its ways to the other ranks and the session, and what it is doing.

    A worker keeps its `slot` in the session's `Group` for life. Its `index` is its place in the
    `roster`, which changes when a worker is lost or taken in during a fit.
    """

    def __init__(self, slot: int, peers: list[Callable[[Hashable, Any], Any]]) -> None:
        self.slot = slot
        self.mailbox = Mailbox()
        self.outbox = Outbox()
        self.peers = peers  # by slot
        self.lost: set[int] = set()  # the slots that the session has given up
        self.roster = Roster(0, tuple(range(len(peers))), len(peers))
        self._counters: dict[Hashable, int] = {}
        self.start_cell(0)

    @property
    def index(self) -> int:
        return self.roster.slots.index(self.slot)

    @property
    def size(self) -> int:
        return len(self.roster.slots)

    def regroup(self, roster: Roster) -> None:
        """Every worker in `roster` must call this before it next talks to the others."""
        self.roster, self._counters = roster, {}
        self.last_sent.clear()
        self.gate.begun = 0  # A loss leaves the ranks at different steps, and a guest at none.

    def check_group(self) -> None:
        """Every wait for another rank calls this."""
        if self.lost and not self.lost.isdisjoint(self.roster.slots):
            raise GroupChangedError("A worker has been lost.")

    def start_cell(self, number: int, recovery: Recovery | None = None) -> None:
        self.recovery = recovery or Recovery()
        self.standing = Standing.OUTSIDE
        self.guests: set[Guests] = set()  # what rank 0 has been told, and has yet to act on
        self.calls = self.fits = 0  # the shared calls that the cell has entered, and its fits
        self.gate = Gate()
        self.activity = "running"
        self.progress: Progress | None = None
        self.waiting: Wait | None = None
        # Inside a call such as `fit`, where rank 0 may run code that the others do not.
        self.in_shared_call = False
        self.has_own_totals = False  # whether a loop has left each rank with sums over its rows
        self._said: set[str] = set()
        self.received = 0
        self.last_sent: list[Any] = []  # the calls that carry the latest exchange
        self.cell = number
        self._counters = {}
        self.mailbox.keep_only(lambda key: key[0] >= number)

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def count(self, what: Hashable) -> int:
        """0, 1, 2, ... within a cell; the same on all ranks that do the same things."""
        self._counters[what] = self._counters.get(what, -1) + 1
        return self._counters[what]

    def sender(self) -> Callable[[int, Hashable, Any], Any]:
        """A `send` that stays with this cell, for a thread that may outlive it."""
        slots, origin = self.roster.slots, (self.cell, self.roster.number, self.index)
        return lambda to, key, value: self.peers[slots[to]]((*origin, key), value)

    @contextlib.contextmanager
    def waiting_for(self, what: Wait) -> Iterator[None]:
        self.waiting = what
        try:
            yield
        finally:
            self.waiting = None
            self.received += 1

    def receive(self, sender: int, key: Hashable) -> Any:
        with self.waiting_for(Wait.PEERS):
            return self.mailbox.take((self.cell, self.roster.number, sender, key), self.check_group)

    def announce(self, purpose: str, value: Any) -> Hashable:
        """This rank's half of an `exchange`, without the wait."""
        key, send = ("exchange", self.count("exchange")), self.sender()
        others = [other for other in range(self.size) if other != self.index]
        self.last_sent = [send(other, key, (purpose, value)) for other in others]
        return key

    def exchange(self, purpose: str, value: Any = None) -> list[Any]:
        """Every rank's `value`, in rank order. All ranks must call this, for the same purpose."""
        key, values = self.announce(purpose, value), []
        for other in range(self.size):
            theirs, item = (purpose, value) if other == self.index else self.receive(other, key)
            self.check_in_step(purpose, other, theirs)
            values.append(item)
        return values

    def check_in_step(self, purpose: str, other: int, theirs: str) -> None:
        if theirs != purpose:
            raise TrainingError(
                f"The ranks are out of step: rank {self.index} is at {purpose} and rank {other} "
                f"at {theirs}. Call fit, evaluate and predict on every rank, in the same order."
            )

    def say_once(self, text: str) -> None:
        """A notice from rank 0, unless this cell has had it."""
        if self.is_chief:
            self.say_from_any(text)

    def say_from_any(self, text: str) -> None:
        """As `say_once`, for what rank 0 may never see."""
        if text not in self._said:
            self._said.add(text)
            self.outbox.send(Notice(text))

    @contextlib.contextmanager
    def sharing_a_call(self, activity: str) -> Iterator[None]:
        self.in_shared_call = True
        try:
            with self.doing(activity):
                yield
        finally:
            self.in_shared_call, self.progress, self.standing = False, None, Standing.OUTSIDE

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        before, self.activity = self.activity, activity
        try:
            yield
        finally:
            self.activity = before
