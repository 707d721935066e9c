"""Who runs a cell, as workers are lost and others are taken in.

Members run the cell. A worker that comes later has not, so it is a guest: it takes its part of
the steps of one fit, and leaves when that ends.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Callable

import ray

from glue_ray_magics.train.core import messages as m
from glue_ray_magics.train.driver.group import Group
from glue_ray_magics.train.errors import WorkerDiedError

_ANSWER_SECONDS = 5


@dataclass
class Restarts:
    """A cell's allowance. Workers that are lost together, as with their node, count once."""

    most: int
    used: int = 0

    def __str__(self) -> str:
        return f"restart {self.used} of {self.most}"


class Membership:
    """The supervisor tells it of deaths and requests, and asks it who is which rank.

    All numbers are the group's slots.
    """

    def __init__(
        self, group: Group, cell: m.Cell, restarts: Restarts, say: Callable[[str], None]
    ) -> None:
        self._group = group
        self._restarts = restarts
        self._say = say
        self._reads_rank = "rank" in cell.usage.reads
        self._trains = "fit" in cell.usage.words
        self._survives = cell.recovery.survives
        self.members = list(range(len(group.workers)))
        self._guests: list[int] = []
        self.leader = 0  # rank 0 of the latest roster, even if it has since been lost
        self._number = 0
        self._requests: dict[int, m.Regroup] = {}
        self.unmended: list[WorkerDiedError] = []  # the deaths since the latest roster
        self.fatal: WorkerDiedError | None = None
        self._untold = ""  # a notice that waits to hear where the fit resumes
        self._spare: list[int] = []
        self._invited: set[int] = set()
        self._awaits_invitation = False
        self._can_invite = True

    @property
    def ranks(self) -> list[int]:
        return self.members + self._guests

    def lose(self, slot: int, error: Exception | None) -> None:
        """Afterwards either the survivors will ask to regroup, or `fatal` is set."""
        rank = self.ranks.index(slot) if slot in self.ranks else None
        death = self._group.death_of(slot, error, rank)
        self._group.give_up(slot)
        self._requests.pop(slot, None)
        self._invited.discard(slot)
        if rank is None:
            return
        is_member = slot in self.members
        (self.members if is_member else self._guests).remove(slot)
        self.fatal = self.fatal or self._verdict(slot, death, is_member)
        self.unmended.append(death)
        self._regroup_if_all_ask()

    def _verdict(
        self, slot: int, death: WorkerDiedError, is_member: bool
    ) -> WorkerDiedError | None:
        """The error to end the cell with, unless the others can go on."""
        if not (self._survives and self.members):
            # The runner counts this loss, if it runs the cell again.
            self._restarts.used -= self._survives and bool(self.unmended)
            return death
        if not self.unmended and self._restarts.used >= self._restarts.most:
            return out_of_restarts(death, self._restarts)
        standings = self._tell_of_loss(slot)
        if m.Standing.NEEDS_ALL in standings:
            return WorkerDiedError(f"{death} It had rows of its own, so no other can take over.")
        if slot == self.leader:
            # Only a cell that reads `rank` can have left work to one worker alone.
            is_entering = m.Standing.ENTERING in standings and not self._reads_rank
            can_go_on = m.Standing.NEEDS_NONE in standings or is_entering
        else:
            is_in_call = bool(standings & {m.Standing.NEEDS_NONE, m.Standing.NEEDS_LEADER})
            can_go_on = is_in_call or not is_member or (self._trains and not self._reads_rank)
        # With no answer, the others may have been lost too. Their polls will tell.
        if standings and not can_go_on:
            return death
        self._restarts.used += not self.unmended
        return None

    def _tell_of_loss(self, slot: int) -> set[m.Standing]:
        calls = [self._group.call(other, m.Call.LOSE, slot) for other in self.ranks]
        del calls[len(self.members) :]
        standings = set()
        for call in ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_SECONDS)[0]:
            with contextlib.suppress(ray.exceptions.RayError):  # Its poll tells of its death.
                standings.add(ray.get(call))
        return standings

    def note_finish(self, slot: int, done: m.Finished) -> None:
        if slot in self.members:
            return
        if slot in self._guests:
            self._guests.remove(slot)
        elif done.failure is not None and not done.failure.is_echo:
            self.stop_inviting(f"{done.failure.kind}: {done.failure.message}")
        self._invited.discard(slot)
        self._spare.append(slot)
        self._regroup_if_all_ask()

    def stop_inviting(self, cause: str) -> None:
        if self._can_invite:
            self._say(f"New workers cannot join this cell ({cause}), so it goes on without them.")
        self._can_invite = False

    def hear(self, slot: int, request: m.Regroup) -> None:
        if slot in self.ranks:
            self._requests[slot] = request
            self._regroup_if_all_ask()
        elif slot in self._invited:
            self._requests[slot] = request
            self._group.call(self.members[0], m.Call.EXPECT_GUESTS, m.Guests.READY)
        else:
            self._dismiss(slot)

    def check_finished(self, finished: set[int]) -> None:
        """Members that have left the cell can neither regroup nor stand in for rank 0."""
        is_awaited = self._requests.keys() & set(self.members) or self.leader not in self.members
        if self.unmended and is_awaited and finished.intersection(self.members):
            self.fatal = self.fatal or self.unmended[0]

    def _regroup_if_all_ask(self) -> None:
        if self.fatal or not self._requests.keys() >= set(self.ranks):
            return
        asked = [self._requests[slot] for slot in self.members]
        if len({request.call for request in asked}) > 1:
            self.fatal = self.unmended[0]
            return
        starts_again = self.leader != self.members[0] or not all(r.can_stay for r in asked)
        if starts_again:
            for slot in self._guests:
                self._dismiss(slot)
            self._guests = []
            self.withdraw_invitations()
        elif asked[0].admits_guests:
            ready = sorted(self._invited & self._requests.keys())
            self._guests += ready
            self._invited -= set(ready)
        # Members take the odd numbers for themselves, when their guests leave.
        self._number, self.leader = self._number + 2, self.members[0]
        answer = m.Regrouped(
            m.Roster(self._number, tuple(self.ranks), len(self.members)), starts_again
        )
        for slot in self.ranks:
            del self._requests[slot]
            self._group.call(slot, m.Call.REGROUP, answer, self._group.workers)
        self._write_notice()
        if not starts_again:
            self.tell()

    def _dismiss(self, slot: int) -> None:
        self._requests.pop(slot, None)
        self._group.call(slot, m.Call.REGROUP, m.Regrouped(None, True), self._group.workers)

    def _write_notice(self) -> None:
        if self.unmended:
            count, deaths = len(self.ranks), " ".join(map(str, self.unmended))
            self.tell()
            self._untold = (
                f"{deaths} The cell goes on with {count} worker{'s' * (count > 1)} "
                f"({self._restarts})."
            )
            if self._reads_rank:
                self._untold += " The ranks are numbered anew, and its own values are gone."
            self.unmended = []

    def tell(self, more: str = "") -> bool:
        """Give the notice of the latest loss, if it is still owed."""
        text, self._untold = self._untold, ""
        if text:
            self._say(f"{text} {more}".strip())
        return bool(text)

    def close(self, has_ended_well: bool) -> None:
        if has_ended_well:
            self._write_notice()
        self.tell()

    def look_for_guests(self) -> None:
        """Called again and again while a fit that takes guests is running."""
        if not self._can_invite or self.fatal or self.unmended:
            return
        if len(self.ranks) + len(self._spare) + len(self._invited) < self._group.wanted:
            self._spare += self._group.recruit()
        if self._spare and not self._awaits_invitation:
            self._awaits_invitation = True
            self._group.call(self.members[0], m.Call.EXPECT_GUESTS, m.Guests.SPARE)

    def take_spares(self) -> list[int]:
        """Those who are to be sent the invitation that has come."""
        if not self._awaits_invitation:
            return []
        spare, self._spare, self._awaits_invitation = self._spare, [], False
        self._invited.update(spare)
        return spare

    def withdraw_invitations(self) -> None:
        """A guest that is still on its way is dismissed when it arrives."""
        for slot in self._invited & self._requests.keys():
            self._dismiss(slot)
        self._invited, self._awaits_invitation = set(), False


def out_of_restarts(death: WorkerDiedError, restarts: Restarts) -> WorkerDiedError:
    return WorkerDiedError(
        f"{death} Gave up after {restarts.most} restart{'s' * (restarts.most > 1)}; to allow more, "
        "use %%distributed --max-restarts N."
    )
