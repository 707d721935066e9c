"""What stands in a model's `train_function`, `test_function` and `predict_function`."""

from __future__ import annotations

import functools
import threading
import time
from typing import Any, Callable

import tensorflow as tf

from glue_ray_magics.train.core.messages import Progress
from glue_ray_magics.train.errors import DataError
from glue_ray_magics.train.keras import inputs, tf_private
from glue_ray_magics.train.keras.fitting import orders, read_ahead
from glue_ray_magics.train.keras.fitting.course import Course
from glue_ray_magics.train.keras.fitting.leader import Leader, Plan
from glue_ray_magics.train.keras.fitting.orders import Kind
from glue_ray_magics.train.keras.fitting.reading import Reading
from glue_ray_magics.train.keras.fitting.rows import Batch

_PROGRESS_SECONDS = 0.2


class StepFunction:
    """Keras makes and drops it as it would its own, at `compile` for one.

    Outside a shared call, such as for a callback's `predict`, it is Keras's own.
    """

    def __init__(self, kind: Kind, stock: Any, driver: Callable[[], Epochs | None]) -> None:
        self._kind = kind
        self._stock = stock
        self._driver = driver
        self.plan = Plan()

    def __call__(self, data: Any) -> Any:
        driver = self._driver()
        if driver is None:
            return self._stock(data)
        try:
            return driver.execute(self._kind, self.plan, data)
        except (StopIteration, tf.errors.OutOfRangeError):
            # Keras 2 reads inside its step. The step that finds the data's end still does all that
            # needs no data: it counts as an iteration, and decays weights and moments.
            if self._kind is Kind.TRAIN and driver.reads_as_keras_2:
                driver.leader.touch()
                self._stock(data)
            raise


class Epochs:
    """Turns Keras's calls for a step into the leader's, and keeps the progress of a fit."""

    def __init__(self, leader: Leader, touches_each_step: bool, course: Course | None) -> None:
        """A fit that takes resume points has a `course`."""
        self.leader = leader
        self.course = course
        self._has_stepped = False
        self._call = leader.call
        self._touches_each_step = touches_each_step
        self._fresh = set(Kind)
        self._last: dict[Kind, Any] = {}
        self._uncounted = 0
        self._iterators: dict[Kind, Any] = {}
        self._started = self._shown = time.monotonic()
        self.progress: Progress | None = None

    @property
    def reads_as_keras_2(self) -> bool:
        is_keras_2 = not tf_private.is_keras_3(self._call.keras)
        return is_keras_2 and self._call.rows.are_read_by_keras(Kind.TRAIN)

    def count_steps(self) -> None:
        """Bring Keras 2's counter up to date, before a callback such as TensorBoard reads it."""
        steps, self._uncounted = self._uncounted, 0
        if steps and (counter := tf_private.train_counter(self._call.model)) is not None:
            counter.assign_add(steps, read_value=False)

    def release_iterators(self) -> None:
        """On a busy machine, freeing one may wait for its autotuner's next turn: up to a minute."""
        held = [self._iterators.pop(kind) for kind in list(self._iterators)]
        threading.Thread(target=held.clear, daemon=True).start()

    def begin(self, kind: Kind, epoch: int | None = None) -> None:
        self._fresh.add(kind)
        self.leader.touch()
        if epoch is not None:
            self._started = time.monotonic()
            self.progress = Progress(epoch, 0, 0, 0.0, {})
            self._call.host.rank.progress = Progress(epoch, 0, 0, 0.0, {})

    def execute(self, kind: Kind, plan: Plan, data: Any) -> Any:
        """`data` is an iterator, or in Keras 3's `predict` a list of batches."""
        if self._touches_each_step:
            self.leader.touch()
        if not self._call.rows.are_read_by_keras(kind):  # so a late end has no effects
            if self._iterators.get(kind, data) is not data and not isinstance(data, list):
                self.release_iterators()
            self._iterators[kind] = data
        source, outputs = iter(data) if isinstance(data, list) else data, list[Any]()
        # Keras 2 traces for what its iterator declares, and Keras 3 for each batch as it comes.
        declared = None if tf_private.is_keras_3(self._call.keras) else data.element_spec
        for _ in range(tf_private.steps_per_execution(self._call.model)):
            try:
                read = functools.partial(self._read, kind, source, declared)
                outputs.append(self._step(Reading(kind, plan, source, read, not outputs)))
            except (StopIteration, tf.errors.OutOfRangeError):
                if not outputs:
                    raise
                break
        if kind is not Kind.PREDICT or len(outputs) == 1:
            return outputs[-1]
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *outputs)

    def _read(self, kind: Kind, source: Any, declared: Any) -> Batch | None:
        """None if a feed's epoch has ended before Keras's."""
        rows = self._call.rows
        if kind not in rows.feeds:
            return read_ahead.next_batch(rows, source, declared)
        next(source)
        is_first = kind in self._fresh
        self._fresh.discard(kind)
        self.leader.order(orders.Advance(kind, is_first))
        found = rows.advance(kind, is_first)
        if found is None:
            self._past_the_end(kind, is_first)
        return found

    def _step(self, reading: Reading) -> Any:
        kind, links = reading.kind, self._call.host.links
        batch = reading.read() if self.course is None else self.course.take(reading, self.progress)
        if batch is None:
            if kind is Kind.TRAIN and reading.is_skipped and self.progress is not None:
                self._uncounted += 1
                self.progress.step += 1
                self._started = time.monotonic()
            return self._last[kind]
        read_at, exchanged = time.monotonic(), links.seconds
        outputs = self._last[kind] = self.leader.step(kind, reading.plan, batch)
        if kind is Kind.TRAIN:
            self._uncounted += 1
            if self._touches_each_step:
                self.count_steps()
            if self._has_stepped and self.progress is not None:  # The first is mostly tracing.
                self.progress.input_seconds += reading.seconds
                self.progress.exchange_seconds += links.seconds - exchanged
                self.progress.divided_seconds += time.monotonic() - read_at + reading.seconds
            self._has_stepped = True
            self._count(batch.rows, outputs)
        return outputs

    def _past_the_end(self, kind: Kind, is_first: bool) -> None:
        if is_first:
            again = " A generator can be read only once." if kind in self._last else ""
            raise DataError(f"The data has no rows, so there is nothing to {kind.value} on.{again}")
        if kind is Kind.PREDICT or self._call.rows.feeds[kind].planned_steps is None:
            raise StopIteration
        # The epoch is shorter than Keras was told. At a StopIteration it would end the whole fit.

    def _count(self, rows: int, outputs: Any) -> None:
        progress, now = self.progress, time.monotonic()
        if progress is None:
            return
        progress.step += 1
        progress.samples += rows
        progress.seconds += now - self._started
        self._started = now
        if now - self._shown > _PROGRESS_SECONDS:
            logs = inputs.numbers(outputs) if isinstance(outputs, dict) else {}
            self._call.host.rank.progress = Progress(**{**vars(progress), "logs": logs})
            self._shown = now
