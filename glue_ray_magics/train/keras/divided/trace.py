"""What the exchanges know of the step that is being traced, and what they put off until its end."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import tensorflow as tf

from glue_ray_magics.train.keras.divided import exchanges
from glue_ray_magics.train.keras.divided.buckets import GradientExchange
from glue_ray_magics.train.keras.divided.division import Division


class Tally(NamedTuple):
    """A metric's update, which needs these tensors' sums over the ranks."""

    metric: Any
    tensors: list[Any]
    update: Callable[[list[Any]], object]


class Traits(NamedTuple):
    """What is known of a step before it is traced."""

    first_rows: int | None  # of its first batch; None for Keras 2, which has one trace for all
    scales_loss: bool
    postpones: bool  # metrics' updates until one is read; not if code may read their variables


class Trace:
    """A `Step` makes one inside its `tf.function`, and the division holds it meanwhile."""

    def __init__(self, division: Division, array: Any, traits: Traits) -> None:
        self._division = division
        self.array = array  # one of the step's inputs
        self.first_rows, self.scales_loss, self._postpones = traits
        self._graph = tf.compat.v1.get_default_graph()
        self._postponed: list[Tally] = []
        self._gradients: GradientExchange | None = None

    def _is_outermost(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph

    def note_gradients(self, exchange: GradientExchange) -> None:
        if self._is_outermost():
            self._gradients = exchange

    def postpone(self, tally: Tally) -> bool:
        if not (self._postpones and self._is_outermost()):
            return False
        self._postponed.append(tally)
        return True

    def owes(self, metric: Any) -> bool:
        return any(tally.metric is metric for tally in self._postponed)

    def catch_up(self) -> None:
        """Make the postponed updates, with one exchange for all: the gradients' if possible."""
        if not (self._postponed and self._is_outermost()):
            return
        tallies, self._postponed = self._postponed, []
        tensors = [tensor for tally in tallies for tensor in tally.tensors]
        pieces = [tf.reshape(tf.cast(tensor, tf.float64), [-1]) for tensor in tensors]
        flat = tf.stop_gradient(tf.concat(pieces, 0))
        summed = None if self._gradients is None else self._gradients.carry(flat)
        if summed is None:
            (summed,) = exchanges.total(self._division, "metrics", [flat])
        pieces = tf.split(summed, tf.stack(list(map(tf.size, pieces))), num=len(pieces))
        sums = (tf.cast(tf.reshape(p, tf.shape(t)), t.dtype) for p, t in zip(pieces, tensors))
        for tally in tallies:
            tally.update([next(sums) for _ in tally.tensors])

    def end(self) -> None:
        self.catch_up()
        if self._gradients is not None:
            self._gradients.update_while_waiting()
