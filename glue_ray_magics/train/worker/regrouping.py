"""A worker's side of a change of group in the middle of a call such as `fit`."""

from __future__ import annotations

import time

from glue_ray_magics.train.core.messages import Regroup, Regrouped, Roster
from glue_ray_magics.train.core.rank import WAKE_SECONDS
from glue_ray_magics.train.worker.host import Host

# How long Ray may take to notice a death that a closed link has shown already.
_NEWS_SECONDS = 60


class StartAgain(BaseException):
    """The call must be entered anew, or a guest is to leave. It passes through a library's loop."""


def regroup(host: Host, can_stay: bool, admits_guests: bool = False) -> None:
    """Every survivor calls this. Unless all `can_stay` and rank 0 lives, it raises `StartAgain`."""
    rank = host.rank
    host.links.close()
    with rank.doing("regrouping"):
        rank.outbox.send(Regroup(rank.calls, can_stay, admits_guests))
        answer: Regrouped = rank.mailbox.take((rank.cell, Regrouped))
    if answer.roster is not None:
        _take(host, answer.roster)
    if answer.starts_again:
        raise StartAgain


def dismiss_guests(host: Host) -> None:
    """Every member calls this as a call ends, well or badly."""
    roster = host.rank.roster
    if roster.members < len(roster.slots):
        host.links.close()
        _take(host, Roster(roster.number + 1, roster.slots[: roster.members], roster.members))


def _take(host: Host, roster: Roster) -> None:
    host.rank.regroup(roster)
    host.links.lost_a_peer = False
    host.workspace.namespace.update(rank=host.rank.index, world_size=host.rank.size)


def await_news(host: Host) -> None:
    """After a link has closed: raises `GroupChangedError` if that was for a death.

    If it was for an error, the session interrupts this wait.
    """
    deadline = time.monotonic() + _NEWS_SECONDS
    while host.rank.recovery.survives and time.monotonic() < deadline:
        host.rank.check_group()
        time.sleep(WAKE_SECONDS / 5)
