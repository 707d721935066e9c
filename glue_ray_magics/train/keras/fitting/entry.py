"""How a rank stood as it entered a call, so that it can enter again after rank 0 is lost."""

from __future__ import annotations

from typing import Any

from glue_ray_magics.train.core import plain_values
from glue_ray_magics.train.core.messages import PointsWanted, Resumed, ResumePoint, Standing
from glue_ray_magics.train.errors import WorkerDiedError
from glue_ray_magics.train.keras import callbacks
from glue_ray_magics.train.keras.fitting.call import SharedCall, random_state, set_random_state
from glue_ray_magics.train.worker.host import Host
from glue_ray_magics.train.worker.plain_state import PlainState


def content_of(point: ResumePoint, part: str) -> Any:
    return plain_values.decode(point.tree[part], point.arrays)


class Entry:
    """Every rank makes one for each shared call, however often that starts again."""

    def __init__(self, host: Host, method: str) -> None:
        self._host = host
        self._method = method
        self._is_again = False
        self._has_stepped = self._has_own_rows = False
        self._call: SharedCall | None = None
        host.rank.calls += 1
        host.rank.fits += method == "fit"
        self._keeps_state = method == "fit" and host.rank.recovery.takes_points
        self.random_state = random_state() if self._keeps_state else None
        # The plain values of the fit's input and of its callbacks, once they have been noted.
        self.states: list[PlainState] = []
        self.points: list[ResumePoint] = []  # on rank 0, if the fit resumes
        self.folder: str | None = None  # where they are from, if an earlier cell took them

    def begin(self, call: SharedCall, has_own_rows: bool) -> None:
        """Called once all ranks have entered, and before the input is opened."""
        rank, self._call = self._host.rank, call
        self._has_own_rows |= has_own_rows
        is_half_done = self._method == "train_on_batch" and self._has_stepped
        if self._is_again and (self._has_own_rows or is_half_done):
            raise WorkerDiedError(
                f"A worker was lost, and {self._method} cannot go on without it. "
                "Run the cell again."
            )
        if has_own_rows:
            rank.standing = Standing.NEEDS_ALL
        else:
            is_repeatable = self._method != "train_on_batch"
            rank.standing = Standing.NEEDS_NONE if is_repeatable else Standing.NEEDS_LEADER
        if not rank.is_chief:
            return
        if self._method == "fit" and (self._is_again or rank.recovery.resumes):
            self._fetch_points()
        if self._is_again and not self.points:
            rank.outbox.send(Resumed(""))

    def _fetch_points(self) -> None:
        rank = self._host.rank
        self.points, folder = rank.outbox.ask(PointsWanted(rank.fits))
        self.folder = None if self._is_again else folder
        if self.points:
            # Keras and `shard` draw the seeds of their shuffles from these.
            self.random_state = content_of(self.points[0], "entry")
            set_random_state(self.random_state)
        elif self._has_stepped:
            raise WorkerDiedError(
                "Rank 0 was lost before the fit's first snapshot. Run the cell again."
            )

    def note_state(self, stateful_inputs: list[object], given: list[Any]) -> None:
        if self._keeps_state and not self.states:
            workspace = self._host.workspace
            kept: list[object] = [None if callbacks.is_a_log(each) else each for each in given]
            self.states = [
                PlainState(roots, workspace.namespace, workspace.packer.reserved)
                for roots in (stateful_inputs, kept)
            ]

    def go_back(self) -> None:
        self._is_again = True
        self._has_stepped |= self._call is not None and self._call.has_stepped
        for state in self.states:
            state.rewind()
        if self.random_state is not None:
            set_random_state(self.random_state)
