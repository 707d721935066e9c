"""Tells the session, from rank 0, how a fit goes, and gives it the model after each epoch."""

from __future__ import annotations

from typing import Any

from glue_ray_magics.train.core.messages import (
    EpochEnded,
    FitEnded,
    FitStarted,
    Notice,
    Progress,
    Snapshot,
)
from glue_ray_magics.train.worker.host import Host


class FitReport:
    """A framework makes one for each fit. On other ranks than 0 it does nothing."""

    def __init__(self, host: Host, model: Any) -> None:
        self._rank = host.rank
        self._workspace = host.workspace
        self._model = model
        self._first: Snapshot | None = None
        self._can_travel = True

    def start(self, event: FitStarted, has_weights: bool) -> None:
        if self._rank.is_chief:
            if has_weights and self._workspace.is_new(self._model):
                # The first epoch adds the optimizer's variables, so its snapshot starts afresh.
                event.snapshot, self._first = self._snapshot(), None
            self._rank.outbox.ask(event)

    def epoch_ended(self, progress: Progress) -> None:
        """Returns once the session has this epoch's model."""
        if self._rank.is_chief:
            self._rank.outbox.ask(EpochEnded(progress, self._snapshot()))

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
