"""Batch normalisation by the whole batch's mean and variance."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import tensorflow as tf

from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.divided import exchanges
from glue_ray_magics.train.keras.divided.division import Division


def _whole_moments(division: Division, mean: Any, variance: Any, density: Any) -> tuple[Any, Any]:
    """`density` is how many values each of this rank's rows has given, masked ones left out."""
    # In double precision, since the variance comes back as a difference of two large numbers.
    first, second, density = (tf.cast(each, tf.float64) for each in (mean, variance, density))
    given = [density, density * first, density * (second + first * first)]
    density, first, second = exchanges.mean(division, "batch normalisation", given)
    first, second = (tf.math.divide_no_nan(each, density) for each in (first, second))
    return tf.cast(first, mean.dtype), tf.cast(tf.nn.relu(second - first * first), variance.dtype)


def install(division: Division, keras: Any) -> None:
    cls, name = tf_private.moments_method(keras)
    stock = getattr(cls, name)
    signature = inspect.signature(stock)

    @tf_private.as_written
    @functools.wraps(stock)
    def moments(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        mean, variance = stock(layer, inputs, *args, **kwargs)
        if division.code is None:
            return mean, variance
        mask = signature.bind(layer, inputs, *args, **kwargs).arguments.get("mask")
        density = 1.0
        if mask is not None:
            density = exchanges.unweighted(division, tf.reduce_sum(tf.cast(mask, tf.float64)))
        return _whole_moments(division, mean, variance, density)

    setattr(cls, name, moments)


def install_fused(division: Division) -> None:
    """Keras 2 normalises images with one operation, which takes its own rows' statistics."""
    stock = tf.compat.v1.nn.fused_batch_norm
    signature = inspect.signature(stock)

    @tf_private.as_written
    @functools.wraps(stock)
    def fused_batch_norm(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        # LayerNormalization uses the operation too, for each row apart, with no moving mean.
        is_for_the_batch = bound.arguments["is_training"] and bound.arguments["mean"] is not None
        if division.code is None or not is_for_the_batch:
            return stock(*args, **kwargs)
        return _unfused(division, bound.arguments)

    tf.compat.v1.nn.fused_batch_norm = fused_batch_norm


def _unfused(division: Division, given: dict[str, Any]) -> tuple[Any, Any, Any]:
    images = tf.cast(given["x"], given["scale"].dtype)
    channels = 1 if given["data_format"].startswith("NC") else images.shape.rank - 1
    axes = [axis for axis in range(images.shape.rank) if axis != channels]
    mean, variance = tf.nn.moments(images, axes, keepdims=True)
    mean, variance = _whole_moments(division, mean, variance, 1.0)
    offset, scale = (tf.reshape(given[name], tf.shape(mean)) for name in ("offset", "scale"))
    result = tf.nn.batch_normalization(images, mean, variance, offset, scale, given["epsilon"])
    count = tf.cast(tf.size(images) / tf.size(mean), mean.dtype)
    (count,) = exchanges.total(division, "batch normalisation", [count])
    # The operation returns the moving averages, with Bessel's correction in the variance.
    mean = tf.reshape(mean, [-1])
    variance = tf.reshape(variance, [-1]) * count / tf.maximum(count - 1, 1)
    if (rate := given["exponential_avg_factor"]) not in (None, 1.0):
        mean = (1 - rate) * given["mean"] + rate * mean
        variance = (1 - rate) * given["variance"] + rate * variance
    return tf.cast(result, given["x"].dtype), mean, variance
