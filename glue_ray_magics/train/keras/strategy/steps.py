"""One step of a model on all replicas, with a single collective in it.

Keras sums each gradient and each metric across the workers at every step. Here the gradients go
in one message, and metrics are summed when someone asks.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import STEP_CACHE
from glue_ray_magics.train.data import batches
from glue_ray_magics.train.data.feed import Layout, Step
from glue_ray_magics.train.keras import inputs, tf_private
from glue_ray_magics.train.keras.strategy import gradients, statistics
from glue_ray_magics.train.keras.strategy.server import Server
from glue_ray_magics.train.worker.host import Host


class Stepper:
    """Runs a model's `train_step`, `test_step` or `predict_step` on this rank's replicas."""

    def __init__(
        self, host: Host, server: Server, model: Any, kind: str, floatx: str | None
    ) -> None:
        """Floating-point input is cast to `floatx`, if that is given."""
        self._rank = host.rank
        self._links = host.links
        self._server = server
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
        parts = [batches.each(inputs.as_tensor, part, self._specs) for part in step.parts]
        first, total = self._rank.index * len(parts), sum(step.counts)
        own_counts = step.counts[first : first + len(parts)]
        # Keras divides a replica's mean loss by the number of replicas, as if all had equal rows.
        weights = [
            tf.constant(float(bool(rows)) if self._sums_rows else rows * len(step.counts) / total)
            for rows in own_counts
        ]
        self._links.connect()
        with self._rank.gate.step():
            if self._function is None:
                self._function = self._prepare(len(parts))
            if all(step.counts):
                return list(self._function(parts, weights))
            with statistics.ignoring_empty_batches(self._model, own_counts):
                return list(self._function(parts, weights))

    def _spec(self, layout: Layout) -> Any:
        return inputs.spec_of(inputs.with_floatx(layout, self._floatx) if self._floatx else layout)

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
        strategy, model = self._server.strategy, self._model
        method = getattr(model, f"{self._kind}_step")
        counter = tf_private.train_counter(model) if self._kind == "train" else None

        shared_sum = None
        if self._links.share_memory and not self._server.has_gpus:
            shared_sum = functools.partial(self._links.sum, "gradients")

        def on_replica(batch: Any, weight: Any) -> Any:
            with gradients.summing(weight, shared_sum):
                # As in Keras, inputs alone come bare, unless they could be taken for `(x, y)`.
                is_bare = len(batch) == 1 and not isinstance(batch[0], tuple)
                return method(batch[0] if is_bare else batch)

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
