"""Keras's metrics on part of a batch. After each update, every rank has the whole batch's state.

Keras's own metrics that only add things up exchange what they added. Any other is given the whole
batch's values, so it may keep a maximum or anything else.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Callable

import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import ancestry
from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.divided import exchanges, losses
from glue_ray_magics.train.keras.divided.division import Division
from glue_ray_magics.train.keras.divided.trace import Tally
from glue_ray_magics.train.keras.variables import tf_variable

_REDUCERS = {"Mean", "Sum", "Reduce"}
_ADDITIVE = {*_REDUCERS, "AUC", "Precision", "Recall", "SensitivitySpecificityBase", "FBetaScore"}
_ADDITIVE |= {"IoU", "TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives"}
# These only pass their arguments on to other metrics.
_CONTAINERS = {"CompileMetrics", "MetricsList"}


def install(division: Division, keras: Any) -> None:
    # No base class calls `update_state`, and Keras 2 puts it on each instance, so it can be
    # caught only as it is looked up.
    def __getattribute__(metric: Any, name: str) -> Any:
        value = object.__getattribute__(metric, name)
        if name == "result" and division.trace and division.code and division.trace.owes(metric):
            division.trace.catch_up()
        if name != "update_state" or ancestry(metric) & _CONTAINERS:
            return value
        return value if division.code is None else _divided(division, metric, value)

    keras.metrics.Metric.__getattribute__ = __getattribute__


def _divided(division: Division, metric: Any, stock: Callable[..., Any]) -> Callable[..., Any]:
    purpose = "a metric"

    @tf_private.as_written
    def update_state(*args: Any, **kwargs: Any) -> Any:
        if division.code is None:
            return stock(*args, **kwargs)
        arguments = (args, kwargs)
        shapes = [
            tf.TensorShape(v.shape) for v in tf.nest.flatten(arguments) if hasattr(v, "shape")
        ]
        if not any(exchanges.has_rows(division, shape) for shape in shapes):
            # Keras 3 weighs each output's own loss by a static shape.
            is_static = "sample_weight" in kwargs and _is_called_by("CompileLoss", sys._getframe(1))
            return _add_numbers(division, metric, stock, arguments, is_static)
        if _only_adds(metric):
            return _share_additions(division, metric, lambda: stock(*args, **kwargs))
        args, kwargs = exchanges.gather_arguments(division, purpose, arguments, True)
        with division.running(None):
            return stock(*args, **kwargs)

    return update_state


def _share(division: Division, tally: Tally) -> Any:
    if not tally.tensors:
        return tally.update([])
    if division.trace is not None and division.trace.postpone(tally):
        return None
    return tally.update(exchanges.total(division, "a metric", tally.tensors))


def _add_numbers(
    division: Division, metric: Any, stock: Callable[..., Any], arguments: Any, is_static: bool
) -> Any:
    """For arguments that sum a part up, such as its loss."""
    leaves = tf.nest.flatten(arguments)
    positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)]
    given = [tf.cast(tf.stop_gradient(leaves[n]), tf.float64) for n in positions]
    trace = division.trace
    rows = tf.cast(division.span[1] if trace is None else tf.shape(trace.array)[0], tf.float64)
    is_weighted = ancestry(metric) & _REDUCERS and [each.shape.rank for each in given] == [0, 0]
    # Otherwise integers are taken for counts, and others for means.
    are_counts = [leaves[n].dtype.is_integer for n in positions]
    if is_weighted:
        terms = [_weighted_terms(given[0], given[1], rows)]
    else:
        terms = [each if counts else each * rows for each, counts in zip(given, are_counts)]
        terms += [rows] if terms else []

    def update(sums: list[Any]) -> Any:
        if is_weighted:
            sums = _weighted_number(sums[0])
        else:
            sums = [each if counts else each / sums[-1] for each, counts in zip(sums, are_counts)]
        for position, whole in zip(positions, sums):
            leaves[position] = tf.cast(whole, leaves[position].dtype)
        args, kwargs = tf.nest.pack_sequence_as(arguments, leaves)
        if is_static:
            rows = division.all_rows()
            weight = tf.where(division.is_like_the_first(), rows, tf.ones_like(rows))
            kwargs = {**kwargs, "sample_weight": weight}
        with division.running(None):
            return stock(*args, **kwargs)

    return _share(division, Tally(metric, terms, update))


def _weighted_terms(value: Any, weight: Any, rows: Any) -> Any:
    one, apart = tf.ones_like(rows), abs(weight - rows)
    return tf.stack([one, weight, weight * weight, apart, rows, value * rows, value * weight])


def _weighted_number(sums: Any) -> list[Any]:
    """One value and its weight, as a metric would have been given them for the whole batch."""
    ranks, weights, squares, apart, rows, by_rows, by_weights = tf.unstack(sums, 7)
    # A weight that is equal on all ranks is the batch's too. Any other counts something.
    is_constant = (ranks * squares <= weights * weights * (1 + 1e-12)) & (apart > 0)
    value = tf.where(is_constant, by_rows / rows, tf.math.divide_no_nan(by_weights, weights))
    return [value, tf.where(is_constant, weights / ranks, weights)]


def _is_called_by(cls: str, frame: FrameType) -> bool:
    return cls in ancestry(frame.f_locals.get("self"))


def _only_adds(metric: Any) -> bool:
    function = tf_private.wrapped_function(metric)
    is_stock = losses.is_from_keras(type(metric).update_state)
    is_rowwise = function is None or losses.scores_each_row(function)
    return is_stock and is_rowwise and bool(ancestry(metric) & _ADDITIVE)


def _share_additions(division: Division, metric: Any, update: Callable[[], Any]) -> Any:
    if division.trace is not None and division.trace.owes(metric):
        division.trace.catch_up()
    before = {id(variable): tf_variable(variable).read_value() for variable in metric.variables}
    with division.running(None):  # Keras 2 may have kept our wrapper inside its own.
        result = update()
    # Some metrics make their variables at the first update.
    starts = [before.get(id(variable), 0) for variable in metric.variables]
    variables = list(map(tf_variable, metric.variables))
    added = [variable.read_value() - start for variable, start in zip(variables, starts)]

    def correct(sums: list[Any]) -> None:
        for variable, start, all_added in zip(variables, starts, sums):
            variable.assign(start + all_added, read_value=False)

    _share(division, Tally(metric, added, correct))
    return result
