"""Tells a rank that is merely slow from one that the others wait for in vain."""

from __future__ import annotations

from glue_ray_magics.train.core.messages import Status, Wait
from glue_ray_magics.train.driver.durations import seconds_from
from glue_ray_magics.train.errors import StallError, name_ranks

TIMEOUT_VARIABLE = "GLUE_RAY_STALL_TIMEOUT"
NOTICE_SECONDS = 10.0
DEADLOCK_SECONDS = 5.0
# A worker answers every quarter of a second, unless its process is frozen.
SILENT_SECONDS = 5.0


def stall_timeout() -> float:
    return seconds_from(TIMEOUT_VARIABLE, 600)


class StallWatch:
    """The supervisor tells it each rank's status, and asks it what to say."""

    def __init__(self, size: int, timeout: float, now: float) -> None:
        self.statuses = [Status()] * size
        self._timeout = timeout
        self._heard = [now] * size
        self._since = [now] * size  # when each rank last moved, or began or ceased to wait
        self._finished: set[int] = set()
        self._told: object = None

    def hear(self, rank: int, status: Status, now: float) -> None:
        before = self.statuses[rank]
        if (status.moves, status.blocked) != (before.moves, before.blocked) or (
            status.blocked is Wait.STEP and status.line != before.line
        ):
            self._since[rank] = now
        self.statuses[rank], self._heard[rank] = status, now

    def finish(self, rank: int, now: float) -> None:
        self._finished.add(rank)
        self._since[rank] = now

    def is_silent(self, rank: int, now: float) -> bool:
        return rank not in self._finished and now - self._heard[rank] > SILENT_SECONDS

    def check(self, now: float) -> str | None:
        """A notice about a new stall, if there is one. Raises once it is hopeless."""
        running = [rank for rank in range(len(self.statuses)) if rank not in self._finished]
        waiting = [r for r in running if self.statuses[r].blocked and not self.is_silent(r, now)]
        if 0 in running and not self.is_silent(0, now):
            # Rank 0 may be in a callback, or run a whole fit alone, as one process would.
            waiting = [r for r in waiting if self.statuses[r].blocked is not Wait.LEADER]
            running = [r for r in running if self.statuses[r].blocked is not Wait.LEADER]
        late = [rank for rank in running if rank not in waiting]
        if not waiting:
            return self._check_stragglers(late, now)
        seconds = now - max(self._since[rank] for rank in [*waiting, *self._finished])
        waits = f"{name_ranks(waiting)} {'waits' if len(waiting) == 1 else 'wait'}"
        if late:
            text = f"{self._where(late, now)}; {waits} for it"
        elif self._finished:
            finished = name_ranks([*self._finished])
            text = f"{self._where(waiting, now)}, and {finished} finished the cell"
        elif all(self.statuses[rank].blocked is Wait.STEP for rank in waiting):
            return None  # Perhaps just a long step on a GPU.
        else:
            text = self._where(waiting, now)
        need_peers = all(self.statuses[rank].blocked is not Wait.STEP for rank in waiting)
        is_certain = need_peers and self._finished and not late
        if is_certain and seconds > DEADLOCK_SECONDS:
            raise StallError(
                f"{text}. That line needs all ranks: fit, evaluate, predict and loops over "
                "shard(...) must run on every rank, not under `if rank == ...`."
            )
        if seconds > self._timeout:
            raise StallError(
                f"{text}. Gave up after {self._timeout:g} s; to wait longer, set "
                f"%env {TIMEOUT_VARIABLE}=SECONDS."
            )
        episode = (tuple(waiting), tuple(self.statuses[rank].moves for rank in waiting))
        if seconds > NOTICE_SECONDS and episode != self._told:
            self._told = episode
            return f"{text} ({seconds:.0f} s so far). Interrupt the cell to stop all ranks."
        return None

    def _check_stragglers(self, late: list[int], now: float) -> str | None:
        """Nothing waits for these, so they may take as long as they like."""
        if not (late and self._finished) or self._told == late:
            return None
        if now - max(self._since[rank] for rank in [*late, *self._finished]) <= NOTICE_SECONDS:
            return None
        self._told = late
        return f"{self._where(late, now)}; {name_ranks([*self._finished])} finished the cell."

    def _where(self, ranks: list[int], now: float) -> str:
        def where(rank: int) -> str:
            status = self.statuses[rank]
            place = f"at {status.line}" if status.line else status.activity
            if self.is_silent(rank, now):
                return f"rank {rank} does not answer, and was last {place}"
            return f"rank {rank} is {'waiting' if status.blocked else 'stalled'} {place}"

        text = "; ".join(map(where, ranks))
        return text[0].upper() + text[1:]
