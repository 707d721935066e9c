"""How fast a fit goes once it is under way, for the time that it has left."""

from __future__ import annotations

import collections
import statistics

from glue_ray_magics.train.core.messages import Progress

# The first steps are checked against one process's, so a few of them say little.
_LEAST_SECONDS = 1.0
_GAPS_KEPT = 5


class Pace:
    """The panel tells it of all progress. It leaves out the first step, which is mostly tracing."""

    def __init__(self) -> None:
        self._first: Progress | None = None  # the earliest that has a step behind it
        self._finished: Progress | None = None
        self._current: Progress | None = None
        self._ended_at = 0.0
        # Between epochs: validation, callbacks, and the model's way to the session.
        self._gaps: collections.deque[float] = collections.deque(maxlen=_GAPS_KEPT)

    def advance(self, progress: Progress) -> None:
        if progress.seconds and (self._finished is None or progress.epoch > self._finished.epoch):
            self._first, self._current = self._first or progress, progress

    def end_epoch(self, progress: Progress, now: float) -> None:
        if not progress.seconds:  # An earlier cell trained it.
            return
        if self._finished is not None and progress.epoch == self._finished.epoch + 1:
            self._gaps.append(max(0.0, now - self._ended_at - progress.seconds))
        self._first = self._first or progress
        self._finished, self._current, self._ended_at = progress, None, now

    def seconds_for(self, steps: int, epoch_ends: int) -> float | None:
        """None until enough has been seen."""
        # With the last epoch, so that a slow first batch does not count for every step.
        stretches = [self._steady(each) for each in (self._finished, self._current) if each]
        taken, seconds = sum(n for n, _ in stretches), sum(s for _, s in stretches)
        if taken <= 0 or (seconds < _LEAST_SECONDS and not self._gaps):
            return None
        return steps * seconds / taken + epoch_ends * statistics.median(self._gaps or [0.0])

    def _steady(self, progress: Progress) -> tuple[int, float]:
        if self._first is None or progress.epoch != self._first.epoch:
            return progress.step, progress.seconds
        return progress.step - self._first.step, progress.seconds - self._first.seconds
