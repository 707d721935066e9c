"""Tells the session, from rank 0, how a fit goes, and gives it the model after each epoch."""

from __future__ import annotations

from typing import Any, Callable

from glue_ray_magics.train.core.messages import (
    EpochEnded,
    FitEnded,
    FitStarted,
    Notice,
    Progress,
    ResumePoint,
    Snapshot,
)
from glue_ray_magics.train.worker.host import Host

# More than this travels while training goes on. Less is waited for, so that no death can lose it.
_AWAITED_BYTES = 4 * 2**20


class FitReport:
    """A framework makes one for each fit. On other ranks than 0 it does nothing."""

    def __init__(self, host: Host, model: Any) -> None:
        self._rank = host.rank
        self._workspace = host.workspace
        self._model = model
        self._first: Snapshot | None = None
        self._can_travel = True
        self._in_flight: dict[type, Callable[[], object]] = {}

    def start(self, event: FitStarted, has_weights: bool) -> None:
        if self._rank.is_chief:
            if has_weights and self._workspace.is_new(self._model):
                # The first epoch adds the optimizer's variables, so its snapshot starts afresh.
                event.snapshot, self._first = self._snapshot(), None
            self._rank.outbox.ask(event)

    def epoch_ended(self, progress: Progress) -> None:
        if self._rank.is_chief:
            snapshot = self._snapshot()
            size = sum(getattr(v, "nbytes", 0) for v in snapshot.values.values()) if snapshot else 0
            self._send(EpochEnded(progress, snapshot), is_awaited=size <= _AWAITED_BYTES)

    def keep(self, point: ResumePoint, is_first: bool) -> None:
        """No step may come before the session has a fit's first point."""
        self._send(point, is_awaited=is_first or point.size <= _AWAITED_BYTES)

    def recall(self, history: dict[str, Any]) -> None:
        """Give the panel the epochs that an earlier cell trained: their numbers and their logs."""
        epochs = history["epoch"] or []
        series = {
            name: v for name, v in (history["history"] or {}).items() if len(v) == len(epochs)
        }
        for position, epoch in enumerate(epochs):
            logs = {n: v[position] for n, v in series.items() if isinstance(v[position], float)}
            self._rank.outbox.send(EpochEnded(Progress(epoch, 0, 0, 0.0, logs), None))

    def _send(self, event: EpochEnded | ResumePoint, is_awaited: bool) -> None:
        # One of a kind at a time, or a slow session would let copies pile up here.
        self._in_flight.pop(type(event), lambda: None)()
        wait = self._rank.outbox.ask_later(event)
        if is_awaited:
            wait()
        else:
            self._in_flight[type(event)] = wait

    def end(self, stopped_early: bool) -> None:
        if self._rank.is_chief:
            self._rank.outbox.ask(FitEnded(stopped_early, self._snapshot()))
        self._rank.progress = None

    def _snapshot(self) -> Snapshot | None:
        if not self._can_travel:
            return None
        try:
            snapshot = self._workspace.snapshot(self._model, self._first)
        except Exception as error:
            self._can_travel = False
            text = (
                f"This model cannot be copied to the session ({error}), so a fault would lose it."
            )
            self._rank.outbox.send(Notice(text))
            return None
        self._first = self._first or Snapshot(None, dict.fromkeys(snapshot.values))
        return snapshot
