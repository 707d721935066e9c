"""Metrics and moving averages, which each replica keeps for itself between exchanges."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import keras_version_of
from glue_ray_magics.train.core.rank import Rank


def tf_variable(variable: Any) -> Any:
    """The TensorFlow variable inside one of Keras 3."""
    return variable.value if keras_version_of(type(variable)) == 3 else variable


def _tf_variables(model: Any) -> list[Any]:
    """The variables of a model and its metrics that a step may change, gradients aside."""
    found = [*model.non_trainable_variables, *(v for m in model.metrics for v in m.variables)]
    return list({id(variable): variable for variable in map(tf_variable, found)}.values())


def _moving_statistics(model: Any) -> list[Any]:
    """Keras 3's batch normalisation, unlike Keras 2's, leaves each replica with its own."""
    return [
        variable.value
        for variable in model.non_trainable_variables
        if keras_version_of(type(variable)) == 3
        and variable.name in ("moving_mean", "moving_variance")
    ]


def _is_on_read(variable: Any) -> bool:
    return (
        hasattr(variable, "values")
        and variable.synchronization == tf.VariableSynchronization.ON_READ
    )


@contextlib.contextmanager
def ignoring_empty_batches(model: Any, rows: list[int]) -> Iterator[None]:
    """The mean of no rows is NaN. Keep that out of metrics and batch normalisation's statistics."""
    before = [
        (variable, part, part.numpy(), count)
        for variable in _tf_variables(model)
        for part, count in zip(getattr(variable, "values", ()), rows)
        if part.dtype.is_floating
    ]
    yield
    for variable, part, value, count in before:
        if not count if _is_on_read(variable) else not np.isfinite(part.numpy()).all():
            part.assign(value)


@contextlib.contextmanager
def totals(rank: Rank, model: Any, purpose: str) -> Iterator[None]:
    """Inside this, each rank's metrics and moving averages hold the whole group's values.

    Needs `tf_private.local_reads`. Afterwards a sum is held by rank 0 alone, so it stays right.
    """
    averaged = {id(variable) for variable in _moving_statistics(model)}
    variables = [v for v in _tf_variables(model) if _is_on_read(v) or id(v) in averaged]
    views = rank.exchange(purpose, [[part.numpy() for part in v.values] for v in variables])
    sums = []
    for position, variable in enumerate(variables):
        values = [value for view in views for value in view[position]]
        if variable.aggregation == tf.VariableAggregation.SUM:
            sums.append(variable.values[0])
            for index, part in enumerate(variable.values):
                part.assign(
                    np.zeros_like(values[0]) if index else np.sum(values, 0, values[0].dtype)
                )
        else:
            value = values[0]
            if variable.aggregation == tf.VariableAggregation.MEAN or id(variable) in averaged:
                # In double precision, so that a frozen layer keeps its exact values.
                value = np.mean(values, 0, np.float64).astype(value.dtype)
            for part in variable.values:
                part.assign(value)
    yield
    for part in () if rank.is_chief else sums:
        part.assign(tf.zeros_like(part))
