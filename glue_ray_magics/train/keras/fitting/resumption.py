"""Takes a fit to a resume point by running Keras's own loop from its start, with no steps.

That is the one way to leave every kind of input, shuffled or not, where one process would have it.
Meanwhile the user's callbacks hear nothing. One real step of each kind makes the variables, which
the point's then replace.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from glue_ray_magics.train.core.messages import Progress, Resumed
from glue_ray_magics.train.errors import CheckpointError
from glue_ray_magics.train.keras import inputs
from glue_ray_magics.train.keras.fitting.call import random_state, set_random_state
from glue_ray_magics.train.keras.fitting.entry import Entry, content_of
from glue_ray_magics.train.keras.fitting.fit_state import FitState
from glue_ray_magics.train.keras.fitting.leader import Leader
from glue_ray_magics.train.keras.fitting.orders import Kind
from glue_ray_magics.train.keras.fitting.reading import Reading, digest_of
from glue_ray_magics.train.keras.fitting.rows import Batch
from glue_ray_magics.train.worker.fit_report import FitReport

# Reading earlier epochs also repeats a pipeline's own random draws, but only while that is quick.
_READING_SECONDS = 3.0
_EDGES = ("on_train_begin", "on_train_end")
_HOOKS = [
    f"on_{of}_{edge}"
    for of in ("epoch", "test", "train_batch", "test_batch")
    for edge in ("begin", "end")
]
_MISSING = object()


@dataclass
class _Pass:
    """One of Keras's iterators, and how many of its batches were passed over unread."""

    source: object
    unread: int = 0


class Resumption:
    """The `Course` of a fit that resumes makes one, and tells it where Keras's loop is."""

    def __init__(
        self,
        leader: Leader,
        report: FitReport,
        entry: Entry,
        state: FitState,
        given: list[Any],
        arguments: dict[str, Any],
    ) -> None:
        self._leader = leader
        self._call = leader.call
        self._report = report
        self._entry = entry
        self._state = state
        self._given = given
        held_out = arguments.get("validation_data")
        self._inputs = {Kind.TRAIN: arguments.get("x")}
        self._inputs[Kind.TEST] = self._inputs[Kind.TRAIN] if held_out is None else held_out
        self._point = entry.points[-1]
        self._source = f" in {entry.folder}" if entry.folder else ""
        self._ends: dict[tuple[str, int], int] = content_of(self._point, "ends")
        self._has_nothing_left = False
        self._muted: list[tuple[Any, str, Any]] = []
        self._passes: dict[Kind, _Pass] = {}
        self._stepped: set[Kind] = set()
        self._reading_seconds = 0.0
        self._random_before: bytes | None = None
        self._caveats: list[str] = []
        self.is_skipping = True

    def mutes(self, hook: str) -> bool:
        return self.is_skipping and (self._has_nothing_left or hook not in _EDGES)

    def train_began(self, params: dict[str, Any]) -> dict[tuple[str, int], int]:
        """Returns where the input ended in earlier epochs."""
        point, epochs = self._point, params["epochs"]
        if point.epoch >= epochs:
            raise CheckpointError(
                f"The snapshot{self._source} is from epoch {point.epoch + 1}, and this fit ends "
                f"with epoch {epochs}. Raise epochs, or give --checkpoint another path."
            )
        is_over = point.epoch + 1 == epochs or content_of(point, "is_stopping")
        self._has_nothing_left = point.has_ended and is_over
        for callback in self._given:
            for hook in filter(self.mutes, [*_EDGES, *_HOOKS]):
                self._muted.append((callback, hook, vars(callback).get(hook, _MISSING)))
                vars(callback)[hook] = lambda *_, **__: None
        return self._ends

    def unmute(self) -> None:
        while self._muted:
            callback, hook, own = self._muted.pop()
            if own is _MISSING:
                del vars(callback)[hook]
            else:
                vars(callback)[hook] = own

    def has_reached(self, epoch: int) -> bool:
        return not self.is_skipping or (epoch == self._point.epoch and not self._point.has_ended)

    def epoch_began(self, epoch: int) -> None:
        point = self._point
        if not self.is_skipping or epoch < point.epoch:
            return
        if epoch > point.epoch and point.has_ended:  # The fit has been given more epochs.
            self._restore_input()
            self._restore(f"from epoch {epoch + 1}")
            self._call.model.reset_metrics()
        elif epoch > point.epoch and self._stepped:
            raise self._other_data()
        elif epoch > point.epoch:  # as `initial_epoch` or `BackupAndRestore` can have it
            self._leave(f"The fit starts at epoch {epoch + 1}, past the snapshot{self._source}.")
        elif not point.has_ended and inputs.is_indexed(self._inputs[Kind.TRAIN]):
            self._restore_input()

    def train_ended(self) -> bool:
        """Returns whether the fit has gone past its point."""
        if not self.is_skipping:
            return True
        if not self._has_nothing_left:
            raise self._other_data()
        self._restore_input()
        self._restore(
            f"at its end, after epoch {self._point.epoch + 1}, with nothing left to train"
        )
        return False

    def take(
        self, reading: Reading, epoch: int, taken: int, progress: Progress | None
    ) -> Batch | None:
        """`taken` is how many batches of its kind came before it in this pass."""
        if not self.is_skipping:
            return self._read(reading)
        is_last_epoch = reading.kind is Kind.TRAIN and epoch == self._point.epoch
        if is_last_epoch and not self._point.has_ended:
            batch = self._read(reading)
            if taken == 0 and batch is not None:
                self._compare(batch)
            if taken >= self._point.steps and reading.starts_execution and batch is not None:
                self._arrive(reading, batch, progress)
                return batch
        else:
            batch = self._pass_over(reading, epoch, taken)
        if is_last_epoch and self._point.has_ended and taken + 1 >= self._point.steps:
            self._call.model.stop_training = content_of(self._point, "is_stopping")
        if batch is not None and reading.kind not in self._stepped:
            self._prepare(reading, batch)
            return batch
        reading.is_skipped = True
        return None

    def _read(self, reading: Reading) -> Batch | None:
        earlier = self._passes.pop(reading.kind, None)
        if earlier is not None and earlier.source is reading.source:
            for _ in range(earlier.unread):
                reading.read()
        return reading.read()

    def _pass_over(self, reading: Reading, epoch: int, taken: int) -> Batch | None:
        """A batch is left unread until it is known that its iterator will be used again."""
        kind, known = reading.kind, self._passes.get(reading.kind)
        # An iterator's first batch is always read, since that is what moves a shuffle on.
        if known is None or known.source is not reading.source or self._must_read(kind):
            batch = self._read(reading)
            self._reading_seconds += reading.seconds
            self._passes[kind] = _Pass(reading.source)
            return batch
        if self._ends.get((kind.value, epoch)) == taken:
            del self._passes[kind]
            raise StopIteration
        known.unread += 1
        return None

    def _must_read(self, kind: Kind) -> bool:
        data, feed = self._inputs[kind], self._call.rows.feeds.get(kind)
        if feed is not None:
            return feed.has_limit
        if isinstance(data, Iterator):  # It goes on from where it was, whatever Keras makes of it.
            return True
        return not _is_arrays(data) and self._reading_seconds < _READING_SECONDS

    def _prepare(self, reading: Reading, batch: Batch) -> None:
        leader = self._leader
        traced = leader.surviving(lambda: leader.prepare(reading.kind, reading.plan, batch))
        if traced is not None and not self._stepped:  # before a step has changed a wrong model
            self._state.check(content_of(self._point, "model"), self._source)
        if not self._stepped:
            self._random_before = self._random_before or _random_marks()
        self._stepped.add(reading.kind)

    def _compare(self, first: Batch) -> None:
        if digest_of(self._call.rows, first) != content_of(self._point, "digest"):
            # The rest of an epoch in another order would miss some rows and double others.
            self._point = self._entry.points[0]
            self._caveats.append(
                "Its input gives other batches than before, as a shuffle with no seed does."
            )

    def _arrive(self, reading: Reading, batch: Batch, progress: Progress | None) -> None:
        point, plan = self._point, reading.plan
        was_built = Kind.TRAIN in self._stepped
        self._prepare(reading, batch)
        if not (was_built or plan.traced):
            self._leader.step(Kind.TRAIN, plan, batch)  # It makes the variables.
        step = f", step {point.steps + 1}" if point.steps else ""
        self._restore(f"from epoch {point.epoch + 1}{step}")
        if progress is not None:
            progress.samples, progress.seconds = content_of(point, "progress")

    def _restore_input(self) -> None:
        self._entry.states[0].overwrite(content_of(self._point, "input"))
        set_random_state(content_of(self._point, "input_random"))
        self._random_before = _random_marks()

    def _restore(self, where: str) -> None:
        point = self._point
        self.unmute()
        if not self._state.write(point.tree, point.arrays, self._source):
            self._caveats.append(
                "Its random numbers, and this epoch's metrics, may not be as before."
            )
        if left_out := content_of(point, "left_out"):
            self._caveats.append(f"Callbacks' values were not kept: {', '.join(left_out)}.")
        wanted = content_of(point, "random")
        # Input that draws from Python's or NumPy's generator has brought those here by itself.
        if not _is_arrays(self._inputs[Kind.TRAIN]) and _random_marks() != self._random_before:
            wanted = (*random_state()[:2], wanted[2])
        set_random_state(wanted)
        self._leader.touch()
        if self._entry.folder:
            self._report.recall(content_of(point, "history"))
        self._leave(
            f"The fit resumes {where}{self._source and f', by the snapshot{self._source}'}."
        )

    def _leave(self, text: str) -> None:
        self.unmute()
        self.is_skipping = False
        self._call.host.rank.outbox.send(Resumed(" ".join([text, *self._caveats])))

    def _other_data(self) -> CheckpointError:
        point = self._point
        return CheckpointError(
            f"The snapshot{self._source} is from step {point.steps + 1} of epoch "
            f"{point.epoch + 1}, which this fit's data does not reach. It was left as it is. Use "
            "the same data and batch size, or give --checkpoint another path."
        )


def _is_arrays(data: Any) -> bool:
    return all(leaf is None or isinstance(leaf, np.ndarray) for leaf in tf.nest.flatten(data))


def _random_marks() -> bytes:
    return pickle.dumps(random_state()[:2])
