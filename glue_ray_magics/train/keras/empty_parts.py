"""Keeps a part with no rows away from cuDNN, whose recurrent layers refuse one.

Such a part gets one row of zeros on its way in, which is cut off again on its way out. TensorFlow's
other operations that use cuDNN look for an empty batch themselves.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow as tf

from glue_ray_magics.train.keras import tf_private


def install() -> None:
    for module in (tf.raw_ops, tf.compat.v2.raw_ops):  # as Keras 3 and Keras 2 reach it
        module.CudnnRNNV3 = _with_a_row_at_least(module.CudnnRNNV3)


def _with_a_row_at_least(stock: Callable[..., Any]) -> Callable[..., Any]:
    @tf_private.as_written
    @functools.wraps(stock)
    def run(**given: Any) -> Any:
        axis = int(given.get("time_major", True))  # of the rows, in the states too
        inputs = tf.convert_to_tensor(given["input"])
        if inputs.shape.rank and inputs.shape[axis]:
            return stock(**given)
        rows = tf.shape(inputs)[axis]
        lacking = tf.maximum(1 - rows, 0)
        paddings = tf.one_hot(axis, 3, dtype=tf.int32)[:, None] * tf.stack([0, lacking])
        has_cell_state = given.get("rnn_mode", "lstm") == "lstm"
        names = ("input", "input_h", "input_c")[: 2 + has_cell_state]
        padded = {name: tf.pad(given[name], paddings) for name in names}
        lengths = tf.pad(given["sequence_lengths"], [[0, lacking]], constant_values=1)
        results = list(stock(**{**given, **padded, "sequence_lengths": lengths}))
        for position in range(len(names)):
            results[position] = results[position][(*[slice(None)] * axis, slice(rows))]
        return results

    return run
