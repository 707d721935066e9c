"""A fit's course on the leader: when it takes resume points, and when it takes in guests."""

from __future__ import annotations

import collections
import time
import uuid
from typing import Any

from glue_ray_magics.train.core import plain_values
from glue_ray_magics.train.core.messages import Guests, Invitation, Progress, ResumePoint
from glue_ray_magics.train.keras.callbacks import Destinations
from glue_ray_magics.train.keras.fitting.call import random_state
from glue_ray_magics.train.keras.fitting.entry import Entry, content_of
from glue_ray_magics.train.keras.fitting.fit_state import FitState, encode_changes
from glue_ray_magics.train.keras.fitting.leader import Leader
from glue_ray_magics.train.keras.fitting.orders import Kind
from glue_ray_magics.train.keras.fitting.reading import ENDS, Reading, digest_of
from glue_ray_magics.train.keras.fitting.resumption import Resumption
from glue_ray_magics.train.keras.fitting.rows import Batch
from glue_ray_magics.train.worker import invitation
from glue_ray_magics.train.worker.fit_report import FitReport


class Course:
    """The listeners tell it where the fit is, and `Epochs` takes each batch through it.

    A point is taken just before a step, once callbacks have begun it and its batch has been read.
    """

    def __init__(
        self,
        leader: Leader,
        report: FitReport,
        entry: Entry,
        destinations: Destinations,
        given: list[Any],
        arguments: dict[str, Any],
    ) -> None:
        """`arguments` are the fit's, as the user gave them."""
        self._leader = leader
        self._call = leader.call
        self._rank = leader.call.host.rank
        self._report = report
        self._entry = entry
        self._input, callbacks = entry.states
        self._state = FitState(leader.call, callbacks)
        self._resumption = None
        self._destinations = destinations
        if entry.points:
            point = entry.points[-1]
            # After a fit's end, a later one may have written the same file.
            destinations.resume_tables(None if point.has_ended else content_of(point, "tables"))
            self._resumption = Resumption(leader, report, entry, self._state, given, arguments)
        self._epoch = 0
        self._taken: collections.Counter[Kind] = collections.Counter()
        # After how many batches each pass met its input's end, by kind and epoch.
        self._ends: dict[tuple[str, int], int] = {}
        self._opening: dict[str, Any] | None = None  # None in an epoch that is skipped
        self._opening_arrays: list[Any] = []
        self._attempt = self._digest = ""
        self._has_point = self._is_owed = False
        self._last_at = 0.0
        self.takes_guests = self._rank.recovery.survives and not self._call.rows.feeds

    def __enter__(self) -> Course:
        return self

    def __exit__(self, *_: object) -> None:
        if self._resumption is not None:
            self._resumption.unmute()

    @property
    def is_skipping(self) -> bool:
        return self._resumption is not None and self._resumption.is_skipping

    def mutes(self, hook: str) -> bool:
        return self._resumption is not None and self._resumption.mutes(hook)

    def train_began(self, params: dict[str, Any]) -> None:
        if self._resumption is not None:
            self._ends = self._resumption.train_began(params)

    def epoch_began(self, epoch: int) -> None:
        self._epoch, self._taken[Kind.TRAIN], self._opening = epoch, 0, None
        if self._resumption is not None:
            self._resumption.epoch_began(epoch)
            if not self._resumption.has_reached(epoch):
                return
        if Guests.READY in self._rank.guests and self.takes_guests and not self.is_skipping:
            self._rank.guests.discard(Guests.READY)
            self._leader.admit_guests()
        self._open_epoch()

    def _open_epoch(self) -> None:
        """Input is read ahead, so its state is known only as an epoch begins."""
        self._opening_arrays, self._is_owed = [], True
        self._opening = {
            "input": encode_changes(self._input, self._opening_arrays)[0],
            "input_random": plain_values.encode(random_state(), self._opening_arrays),
        }
        self._attempt = uuid.uuid4().hex

    def validation_began(self) -> None:
        self._taken[Kind.TEST] = 0

    def train_ended(self) -> None:
        if self._resumption is not None and not self._resumption.train_ended():
            return
        if self._rank.recovery.is_stored and self._state.plans:
            self._open_epoch()
            self._keep(None, has_ended=True)

    def take(self, reading: Reading, progress: Progress | None) -> Batch | None:
        """The batch to step on. None if there is none, or if the fit resumes from past it."""
        kind, taken = reading.kind, self._taken[reading.kind]
        self._state.plans[kind] = reading.plan
        try:
            if self._resumption is None:
                batch = reading.read()
            else:
                batch = self._resumption.take(reading, self._epoch, taken, progress)
        except ENDS:
            self._ends.setdefault((kind.value, self._epoch), taken)
            raise
        if kind is Kind.TRAIN and self._opening is not None:
            if taken == 0 and reading.batch is not None:
                self._digest = digest_of(self._call.rows, reading.batch)
            if batch is not None and reading.starts_execution and not self.is_skipping:
                self._keep_if_due(reading, batch, progress)
        if Guests.SPARE in self._rank.guests and self.takes_guests and self._has_point:
            self._invite()
        self._taken[kind] += 1
        return batch

    def _keep_if_due(self, reading: Reading, batch: Batch, progress: Progress | None) -> None:
        if not (self._is_owed or time.monotonic() - self._last_at > self._rank.recovery.seconds):
            return
        leader, plan = self._leader, reading.plan
        is_traced = leader.surviving(lambda: leader.prepare(Kind.TRAIN, plan, batch)) is not None
        if is_traced or plan.whole is not None:  # Else only its first step makes the variables.
            self._keep(progress, has_ended=False)
            self._last_at, self._is_owed = time.monotonic(), False

    def _keep(self, progress: Progress | None, has_ended: bool) -> None:
        arrays = list(self._opening_arrays)
        position = {
            "entry": self._entry.random_state,
            "random": random_state(),
            "ends": self._ends,
            "digest": self._digest,
            "tables": self._destinations.table_sizes(),
            "progress": None if progress is None else (progress.samples, progress.seconds),
        }
        tree = {name: plain_values.encode(part, arrays) for name, part in position.items()}
        tree.update(self._opening or {}, **self._state.read(arrays))
        steps = self._taken[Kind.TRAIN]
        point = ResumePoint(
            self._rank.fits, self._attempt, self._epoch, steps, has_ended, tree, arrays
        )
        self._report.keep(point, is_first=not self._has_point)
        self._has_point = True

    def _invite(self) -> None:
        self._rank.guests.discard(Guests.SPARE)
        call = self._call
        assert call.loops.cell is not None
        try:
            event = invitation.invite(call.host, call.loops.cell, call.model)
        except Exception as error:
            event = Invitation(f"the model cannot be sent to them: {error}")
        self._rank.outbox.send(event)
