"""Sums a step's gradients across the replicas: in one message, weighted by each one's rows."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from glue_ray_magics.train.keras import tf_private

# While a replica's step is traced: how its gradients are to be summed, and whether they have been.
_replica = threading.local()
# The optimizers that are applying summed gradients, in any thread.
_applying: list[Any] = []


@contextlib.contextmanager
def summing(weight: Any, shared_sum: Any) -> Iterator[None]:
    """Around a replica's step. Without a `shared_sum`, TensorFlow's collectives do the summing."""
    _replica.weight, _replica.shared_sum = weight, shared_sum
    try:
        yield
    finally:
        _replica.weight = None


def fuse_in(keras: Any) -> None:
    """Make this Keras's optimizers sum gradients our way, inside our steps only."""
    is_keras_3 = keras.__version__.startswith("3.")
    for cls, name in tf_private.gradient_entry_points(keras):
        wrap = _wrap_apply if is_keras_3 else _wrap_aggregate
        setattr(cls, name, wrap(getattr(cls, name)))
    if is_keras_3:
        cls, name = keras.optimizers.Optimizer, tf_private.KERAS_3_ALL_REDUCE
        stock = getattr(cls, name)
        setattr(cls, name, lambda self, pairs: pairs if _are_summed() else stock(self, pairs))


def _is(flag: str) -> bool:
    return getattr(_replica, flag, None) is not None


def _are_summed() -> bool:
    # A loss scale's optimizer hands the gradients to its inner one in threads that are not ours.
    return _is("summed") if _is("weight") else bool(_applying)


def _wrap_aggregate(stock: Any) -> Any:
    @functools.wraps(stock)
    def aggregate(optimizer: Any, pairs: Any) -> Any:
        if not _is("weight"):
            return stock(optimizer, pairs)
        pairs = list(pairs)
        return list(zip(_sum_gradients([g for g, _ in pairs]), [v for _, v in pairs]))

    return aggregate


def _wrap_apply(stock: Any) -> Any:
    @functools.wraps(stock)
    def apply(optimizer: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is("weight") or _is("summed"):
            return stock(optimizer, grads, *args, **kwargs)
        summed = _sum_gradients(list(grads))
        _replica.summed = True
        _applying.append(optimizer)
        try:
            return stock(optimizer, summed, *args, **kwargs)
        finally:
            _replica.summed = None
            _applying.pop()

    return apply


def _sum_gradients(gradients: list[Any]) -> list[Any]:
    all_reduce = functools.partial(tf.distribute.get_replica_context().all_reduce, "SUM")

    def weighted(values: Any) -> Any:
        # A replica without rows has a weight of zero, and may have NaN for a gradient.
        return tf.math.multiply_no_nan(values, tf.cast(_replica.weight, values.dtype))

    summed = list(gradients)
    dense: dict[Any, list[int]] = {}
    for index, gradient in enumerate(gradients):
        if isinstance(gradient, tf.IndexedSlices):
            rows = tf.IndexedSlices(
                weighted(gradient.values), gradient.indices, gradient.dense_shape
            )
            summed[index] = all_reduce(rows)
        elif gradient is not None:
            dense.setdefault(gradient.dtype, []).append(index)
    for indices in dense.values():
        flat = [tf.reshape(gradients[index], [-1]) for index in indices]
        mine = weighted(tf.concat(flat, 0))
        if _replica.shared_sum is None:
            total = all_reduce(mine)
        else:
            total = tf.ensure_shape(
                tf.numpy_function(_replica.shared_sum, [mine], mine.dtype), [None]
            )
        for index, piece in zip(indices, tf.split(total, [tf.size(part) for part in flat])):
            shaped = tf.reshape(piece, tf.shape(gradients[index]))
            summed[index] = tf.ensure_shape(shaped, gradients[index].shape)
    return summed
