"""The points that a cell's fits can resume from, kept in the session to outlive workers."""

from __future__ import annotations

from typing import Callable

from glue_ray_magics.train.core.messages import ResumePoint
from glue_ray_magics.train.driver.durations import seconds_from
from glue_ray_magics.train.driver.point_files import PointFiles
from glue_ray_magics.train.errors import CheckpointError

INTERVAL_VARIABLE = "GLUE_RAY_SNAPSHOT_SECONDS"
# A cell that fits in a loop must not pile up a model for each turn.
_EARLIER_FITS_BYTES = 256 * 2**20


def snapshot_seconds() -> float:
    return seconds_from(INTERVAL_VARIABLE, 60)


class ResumePoints:
    """The runner makes one for each cell, and the supervisor fills it."""

    def __init__(self, checkpoint: str | None, say: Callable[[str], None]) -> None:
        self._files = None if checkpoint is None else PointFiles(checkpoint)
        self._say = say
        self._by_fit: dict[int, list[ResumePoint]] = {}
        self._has_warned = False
        self.has_all = True  # whether it could give every fit so far its point
        if self._files is not None:
            self._files.check_writable()

    @property
    def folder(self) -> str | None:
        return None if self._files is None else self._files.path

    def keep(self, point: ResumePoint) -> None:
        self._by_fit[point.fit] = _current([*self._by_fit.get(point.fit, [])[:1], point])
        earlier = [fit for fit in self._by_fit if fit != point.fit]
        if sum(p.size for fit in earlier for p in self._by_fit[fit]) > _EARLIER_FITS_BYTES:
            self._by_fit = {point.fit: self._by_fit[point.fit]}
            self.has_all = self._files is not None
        if self._files is not None:
            if self._files.failure and not self._has_warned:
                self._has_warned = True
                self._say(f"{self._files.failure} Training goes on, and so do the attempts.")
            self._files.write_soon(point)

    def of(self, fit: int) -> list[ResumePoint]:
        """In order: the start of an epoch or the fit's end, and a later step of that epoch."""
        if fit not in self._by_fit and self._files is not None:
            self._files.flush()
            found = self._files.read(fit)
            # A step's file outlasts its epoch, until a later epoch is long enough to need one.
            is_stale = len(found) == 2 and not _follows(*found)
            self._by_fit[fit] = found[:1] if is_stale else found
        return self._by_fit.get(fit, [])

    def close(self, has_ended_well: bool) -> None:
        if self._files is None:
            return
        self._files.flush()
        if has_ended_well and self._files.failure:
            raise CheckpointError(
                f"{self._files.failure} The cell has ended and the session has its results: save "
                "the model yourself."
            )


def _follows(start: ResumePoint, later: ResumePoint) -> bool:
    is_same_epoch = (start.attempt, start.epoch) == (later.attempt, later.epoch)
    return is_same_epoch and later.is_within_epoch and not (start.steps or start.has_ended)


def _current(points: list[ResumePoint]) -> list[ResumePoint]:
    return points if len(points) == 2 and _follows(*points) else points[-1:]
