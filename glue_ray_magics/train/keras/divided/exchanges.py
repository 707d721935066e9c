"""The division's exchanges as TensorFlow operations, with their gradients.

A rank's gradient is that of its own loss, which counts in the batch's by the rank's weight.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import tensorflow as tf

from glue_ray_magics.train.keras.divided.division import Arrays, Code, Division
from glue_ray_magics.train.keras.tf_private import ATTACHED

# Tells our calls into Python from a step's own.
OPERATION_NAME = "glue_ray_exchange"


def call(
    division: Division,
    function: Callable[[Arrays], Arrays],
    tensors: list[Any],
    specs: list[Any] | None = None,
) -> list[Any]:
    """Runs `function` on the tensors' values. Its results are like them, or as `specs` says."""
    specs = specs or [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    if tf.executing_eagerly():
        values = function([np.asarray(tensor) for tensor in tensors])
        return [tf.convert_to_tensor(value, spec.dtype) for value, spec in zip(values, specs)]

    def write() -> Any:
        # TensorFlow orders writes to a variable, also across nested functions and branches.
        # Without that, two ranks could wait in different exchanges.
        return division.span.assign_add(
            tf.zeros(4, tf.int64), name=OPERATION_NAME, read_value=False
        )

    with tf.control_dependencies([write()]):
        dtypes = [spec.dtype for spec in specs]
        results = tf.numpy_function(
            lambda *values: function(list(map(np.asarray, values))),
            tensors,
            dtypes,
            name=OPERATION_NAME,
        )
    results = tf.nest.flatten(results)
    with tf.control_dependencies(results):
        write()
    for result, spec in zip(results, specs):
        result.set_shape(spec.shape)
    return list(results)


def mean(
    division: Division,
    purpose: str,
    tensors: list[Any],
    function: Callable[[Arrays], Arrays] | None = None,
) -> list[Any]:
    """Each tensor's mean over the ranks, weighted by rows. Its gradient is the same mean."""

    def average(arrays: Arrays) -> Arrays:
        return division.mean(purpose, arrays)

    def forward(*given: Any) -> Any:
        def backward(*upstream: Any) -> list[Any]:
            return mean(division, purpose, list(map(tf.convert_to_tensor, upstream)))

        return call(division, function or average, list(given)), backward

    return list(tf.nest.flatten(tf.custom_gradient(forward)(*tensors)))


def as_mean(division: Division, own: list[Any], averaged: list[Any]) -> list[Any]:
    """Gradients that have been `averaged` some other way, with the gradient that `mean` has."""

    def forward(*given: Any) -> Any:
        def backward(*upstream: Any) -> list[Any]:
            found = mean(division, "gradients", list(map(tf.convert_to_tensor, upstream)))
            return [*found, *[None] * len(own)]

        return list(map(tf.identity, given[len(own) :])), backward

    return list(tf.nest.flatten(tf.custom_gradient(forward)(*own, *averaged)))


def total(division: Division, purpose: str, tensors: list[Any]) -> list[Any]:
    """Each tensor's sum over the ranks, with no gradient."""
    given = list(map(tf.stop_gradient, tensors))
    return call(division, lambda arrays: division.total(purpose, arrays), given)


def any_rows(tensor: Any) -> Any:
    """The spec of a tensor like this one, with any number of rows."""
    return tf.TensorSpec(tf.TensorShape([None]).concatenate(tensor.shape[1:]), tensor.dtype)


def gather(division: Division, purpose: str, tensors: list[Any], is_alike: bool) -> list[Any]:
    """Each tensor with all ranks' rows. `is_alike` if all ranks go on to the same result."""

    def join(arrays: Arrays) -> Arrays:
        joined, starts = division.gather(purpose, arrays)
        return [*joined, starts]

    specs = [*map(any_rows, tensors), tf.TensorSpec([len(tensors)], tf.int64)]
    *joined, starts = call(division, join, list(map(tf.stop_gradient, tensors)), specs)

    def with_gradient(position: int) -> Any:
        def forward(own: Any, whole: Any, start: Any) -> Any:
            def backward(upstream: Any) -> Any:
                upstream = tf.convert_to_tensor(upstream)
                if not is_alike:
                    (upstream,) = mean(division, purpose, [upstream])
                mine = upstream[start : start + tf.shape(own, tf.int64)[0]]
                return tf.ensure_shape(unweighted(division, mine), own.shape), None, None

            return tf.identity(whole), backward

        return tf.custom_gradient(forward)(tensors[position], joined[position], starts[position])

    return [with_gradient(n) if t.dtype.is_floating else joined[n] for n, t in enumerate(tensors)]


def unweighted(division: Division, tensor: Any) -> Any:
    """What this rank must give to a weighted mean for `tensor` to count in full."""
    span = tf.cast(division.span, tf.float64)
    return tensor * tf.cast(tf.math.divide_no_nan(span[2], span[1]), tensor.dtype)


def has_rows(division: Division, shape: Any) -> bool:
    """Whether the first axis of a tensor of this shape runs over this rank's rows."""
    if not shape.rank:
        return False
    return shape[0] is None or (division.code is Code.LOOP and shape[0] == division.rows)


def gather_arguments(division: Division, purpose: str, arguments: Any, is_alike: bool) -> Any:
    """A call's arguments with all ranks' rows, also in the masks and logits attached to them."""
    leaves = tf.nest.flatten(arguments)
    found: dict[tuple[int, str], Any] = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
            raise TypeError(f"{purpose} is given a ragged or sparse tensor")
        for name in ("", *ATTACHED):
            value: Any = getattr(leaf, name, None) if name else leaf
            value = tf.convert_to_tensor(value) if isinstance(value, np.ndarray) else value
            if tf.is_tensor(value) and has_rows(division, value.shape):
                found[position, name] = value
    if found:
        for (position, name), whole in zip(
            found, gather(division, purpose, list(found.values()), is_alike)
        ):
            if name:
                setattr(leaves[position], name, whole)
            else:
                leaves[position] = whole
    return tf.nest.pack_sequence_as(arguments, leaves)
