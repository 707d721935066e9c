"""Keras's loss objects, and so all compiled losses, on part of a batch.

One of Keras's own that scores each row by itself needs only this rank's rows. Any other may mix
rows, as a contrastive or a masked one does, so it is given the whole batch's outputs.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import tensorflow as tf

from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.divided import exchanges
from glue_ray_magics.train.keras.divided.division import Code, Division

MIX_ROWS = {"dice", "tversky", "circle"}
_MEANS = ("auto", "mean", "sum_over_batch_size")


def is_from_keras(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("keras", "tf_keras")


def scores_each_row(function: Any) -> bool:
    """Whether this is one of Keras's loss or metric functions, with a value for each row."""
    is_function = inspect.isfunction(function) and is_from_keras(function)
    return is_function and function.__name__ not in MIX_ROWS


def install(division: Division, keras: Any) -> None:
    stock = keras.losses.Loss.__call__

    @tf_private.as_written
    @functools.wraps(stock)
    def __call__(loss: Any, *args: Any, **kwargs: Any) -> Any:
        if division.code is None:
            return stock(loss, *args, **kwargs)
        has_rows = loss.reduction in (None, "none")
        is_stock = is_from_keras(type(loss).call) and scores_each_row(getattr(loss, "fn", None))
        if is_stock and (has_rows or loss.reduction in (*_MEANS, "sum")):
            value = stock(loss, *args, **kwargs)
            if loss.reduction == "sum":
                value = exchanges.unweighted(division, value)
            if division.code is Code.LOOP and not has_rows:
                (value,) = exchanges.mean(division, "a loss", [value])  # The loop may print it.
            return value
        args, kwargs = exchanges.gather_arguments(division, "a loss", (args, kwargs), not has_rows)
        with division.running(None):
            value = stock(loss, *args, **kwargs)
        return _own_rows(division, value) if has_rows and value.shape.rank else value

    keras.losses.Loss.__call__ = __call__
    _weigh_masks_by_the_whole_batch(division, keras)


def _own_rows(division: Division, whole: Any) -> Any:
    start, rows, total, _ = tf.unstack(division.span)
    each = tf.shape(whole, tf.int64)[0] // total
    return whole[start * each : (start + rows) * each]


def _weigh_masks_by_the_whole_batch(division: Division, keras: Any) -> None:
    """Keras makes a masked mean by scaling the mask up by the share that it hides."""
    module, name = tf_private.mask_weigher(keras)
    stock = getattr(module, name)
    # For a batch that is all masked, Keras 2 gives NaN.
    divide = tf.math.divide_no_nan if tf_private.is_keras_3(keras) else tf.divide
    signature = inspect.signature(stock)

    @tf_private.as_written
    @functools.wraps(stock)
    def weigh(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if division.code is None or given["mask"] is None or given["reduction"] not in _MEANS:
            return stock(*args, **kwargs)
        mask = tf.cast(given["mask"], tf.float64)
        counts = [tf.cast(tf.size(mask), tf.float64), tf.reduce_sum(mask)]
        size, valid = exchanges.total(division, "a mask", counts)
        weights = stock(**{**given, "reduction": "sum"})
        return weights * tf.cast(divide(size, valid), weights.dtype)

    setattr(module, name, weigh)
