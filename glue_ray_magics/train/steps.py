"""One step of a model on all replicas, with a single collective in it.

Keras sums each gradient and each metric across the workers at every step. Here the gradients go
in one message, weighted by each replica's rows, and metrics are summed when someone asks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from glue_ray_magics.link.keras_private import STEP_CACHE, keras_version_of
from glue_ray_magics.train import batches, tf_private
from glue_ray_magics.train.feed import Layout, Step
from glue_ray_magics.train.rank import Rank

# Set to 0 on the workers, gradients go through TensorFlow's collectives even on one machine.
SHARED_MEMORY = "GLUE_RAY_SHARED_MEMORY"

# While a replica's step is traced: how its gradients are to be summed, and whether they have been.
_replica = threading.local()
# The optimizers that are applying summed gradients, in any thread.
_applying: list[Any] = []


def communication_for(gpus: int) -> Any:
    kinds = tf.distribute.experimental.CommunicationImplementation
    return kinds.NCCL if gpus else kinds.RING


def make_strategy(gpus: int) -> Any:
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=communication_for(gpus)
    )
    return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)


def collectives_work(rank: Rank) -> bool:
    if tf.distribute.has_strategy() or not tf.executing_eagerly():
        return False  # An interrupt landed while a scope was being left.
    ones = rank.strategy.experimental_distribute_values_from_function(lambda _: tf.ones([]))
    return bool(rank.strategy.reduce("SUM", ones, axis=None) == rank.strategy.num_replicas_in_sync)


def fuse_gradients_in(keras: Any) -> None:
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


class Stepper:
    """Runs a model's `train_step`, `test_step` or `predict_step` on this rank's replicas."""

    def __init__(self, rank: Rank, model: Any, kind: str, floatx: str | None) -> None:
        """Floating-point input is cast to `floatx`, if that is given."""
        self._rank = rank
        self._model = model
        self._kind = kind
        self._floatx = floatx
        self._layout = None
        self._function: Any = None
        losses = tf.nest.flatten(getattr(model, "loss", None))
        self._sums_rows = {getattr(loss, "reduction", "") for loss in losses} == {"sum"}

    def run(self, step: Step) -> list[Any]:
        """What each local replica's step returned."""
        if step.layout != self._layout:
            self._specs = batches.each(self._spec, step.layout)
            self._function, self._layout = None, step.layout
        parts = [batches.each(_as_tensor, part, self._specs) for part in step.parts]
        first, total = self._rank.index * len(parts), sum(step.counts)
        # Keras divides a replica's mean loss by the number of replicas, as if all had equal rows.
        weights = [
            tf.constant(float(bool(rows)) if self._sums_rows else rows * len(step.counts) / total)
            for rows in step.counts[first : first + len(parts)]
        ]
        with self._rank.gate.step():
            if self._function is None:
                self._function = self._prepare(len(parts))
            if all(step.counts):
                return list(self._function(parts, weights))
            with _ignoring_empty_batches(self._model, step.counts[first : first + len(parts)]):
                return list(self._function(parts, weights))

    def _spec(self, layout: Layout) -> Any:
        is_float = layout.dtype in ("float32", "float64")
        dtype = self._floatx if is_float and self._floatx else layout.dtype
        shape = (None, *layout.shape)
        if layout.ragged_rank:
            return tf.RaggedTensorSpec(shape, layout.dtype, layout.ragged_rank)
        return (
            tf.SparseTensorSpec(shape, layout.dtype)
            if layout.is_sparse
            else tf.TensorSpec(shape, dtype)
        )

    def _prepare(self, replicas: int) -> Any:
        model = self._model
        if model.run_eagerly:
            return self._on_replicas
        cache = vars(model)[STEP_CACHE] = vars(model).get(STEP_CACHE) or {}
        key = (self._kind, repr(self._specs))
        if key not in cache or cache[key][0] != self._traced_with():
            signature = [[self._specs] * replicas, [tf.TensorSpec([])] * replicas]
            function = tf.function(self._on_replicas, input_signature=signature)
            # Tracing makes any variable that is still missing.
            concrete = function.get_concrete_function()
            cache[key] = self._traced_with(), concrete, function
        return cache[key][1]

    def _traced_with(self) -> list[Any]:
        model = self._model
        trainable = [id(variable) for variable in model.trainable_variables]
        return [getattr(model, "optimizer", None), tf_private.compiled_loss(model), trainable]

    def _on_replicas(self, parts: list[Any], weights: list[Any]) -> Any:
        strategy, model = self._rank.strategy, self._model
        method = getattr(model, f"{self._kind}_step")
        counter = tf_private.train_counter(model) if self._kind == "train" else None

        shared_sum = None if os.environ.get(SHARED_MEMORY) == "0" else self._rank.shared_sum

        def on_replica(batch: Any, weight: Any) -> Any:
            _replica.weight, _replica.shared_sum = weight, shared_sum
            try:
                # As in Keras, inputs alone come bare, unless they could be taken for `(x, y)`.
                is_bare = len(batch) == 1 and not isinstance(batch[0], tuple)
                return method(batch[0] if is_bare else batch)
            finally:
                _replica.weight = None

        def per_replica(*values: Any) -> Any:
            return strategy.experimental_distribute_values_from_function(
                lambda context: values[context.replica_id_in_sync_group % len(values)]
            )

        arguments = batches.each(per_replica, *parts), per_replica(*weights)
        with contextlib.ExitStack() as stack:
            if getattr(getattr(model, "optimizer", None), "gradient_accumulation_steps", None):
                stack.enter_context(tf_private.without_merge_calls(strategy))
            outputs = strategy.run(on_replica, args=arguments)
        if counter is not None:
            counter.assign_add(1)
        return strategy.experimental_local_results(outputs)


def _as_tensor(array: Any, spec: Any) -> Any:
    if batches.is_composite(array):
        return array
    return tf.convert_to_tensor(array.astype(spec.dtype.as_numpy_dtype, copy=False), spec.dtype)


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
def _ignoring_empty_batches(model: Any, rows: list[int]) -> Iterator[None]:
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
