"""Averages dense gradients in buckets, each sent as soon as the backward pass has made it.

    backward   [ last layers ][ middle ][ first ]
    network                   [ bucket 0 ][ bucket 1 ][ bucket 2 ]
    optimizer                                    [ 0 ]  [ 1 ]    [ 2 ]

TensorFlow may run operations in any order that their inputs allow, so this order is forced with
control edges. A small model has one bucket, and one call into Python.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.divided import exchanges
from glue_ray_magics.train.keras.divided.division import Arrays, Division

# Each bucket costs two calls into Python and a round trip, so there are few, and none is small.
BUCKET_BYTES = 2 * 2**20
_MOST_BUCKETS = 16
_PURPOSE = "gradients"


def plan(sizes: list[int]) -> list[list[int]]:
    """The positions in each bucket, for gradients of these many bytes that are made in turn."""
    least = max(BUCKET_BYTES, sum(sizes) / _MOST_BUCKETS)
    buckets: list[list[int]] = [[]]
    filled = 0
    for position, size in enumerate(sizes):
        if filled >= least:
            buckets.append([])
            filled = 0
        buckets[-1].append(position)
        filled += size
    return buckets


class _Transfers:
    """What one traced exchange does at each step. A step that is run again overwrites it all."""

    def __init__(self, division: Division) -> None:
        self._division = division
        self._waits: list[Callable[[], Arrays]] = []

    def whole(self, arrays: Arrays) -> Arrays:
        *gradients, tally = self._division.mean_with_tally(_PURPOSE, arrays[:-1], arrays[-1])
        return [*self._division.shown_to_the_check(gradients, is_sparse=False), tally]

    def start(self, bucket: int, turn: Any, *arrays: Any) -> Any:
        *gradients, tally = map(np.asarray, arrays)
        self._waits[bucket:] = [self._division.start_mean(_PURPOSE, gradients, tally)]
        return turn

    def finish(self, bucket: int, _: Arrays) -> Arrays:
        if not bucket and self._division.is_watched:
            self._show_all_at_once()
        return self._waits.pop(0)()

    def _show_all_at_once(self) -> None:
        """The check measures a gradient that is nearly zero against the others."""
        buckets = [wait() for wait in self._waits]
        found = [array for bucket in buckets for array in bucket[:-1]]
        shown = iter(self._division.shown_to_the_check(found, is_sparse=False))
        self._waits = [
            [*itertools.islice(shown, len(bucket) - 1), bucket[-1]].copy for bucket in buckets
        ]


class GradientExchange:
    """Made just before a traced backward pass. `average` then adds the exchange to the graph."""

    def __init__(self, division: Division) -> None:
        self._division = division
        self.graph = tf.compat.v1.get_default_graph()
        # Buckets are started in turn, and after all exchanges that come before this pass.
        self._turn = division.span.read_value()
        self._first = len(self.graph.get_operations())
        self._finishes: list[Any] = []
        self._carrier: Any = None  # the operation that can still take a tally
        self._tally: Any = None

    def average(self, gradients: list[Any], sizes: list[int]) -> list[Any]:
        """`sizes` are in bytes."""
        backward = self.graph.get_operations()[self._first :]
        made_at = {operation: position for position, operation in enumerate(backward)}
        times = [made_at.get(gradient.op, -1) for gradient in gradients]
        order = sorted(range(len(gradients)), key=times.__getitem__)
        buckets = [[order[n] for n in each] for each in plan([sizes[n] for n in order])]
        transfers = _Transfers(self._division)
        no_tally = tf.raw_ops.PlaceholderWithDefault(input=np.empty(0), shape=[None])
        given = [[*(gradients[n] for n in bucket), no_tally] for bucket in buckets]
        if len(buckets) == 1:
            results = [exchanges.call(self._division, transfers.whole, given[0])]
            self._carrier = results[0][-1].op
        else:
            ends = [times[bucket[-1]] + 1 for bucket in buckets]
            results = self._in_buckets(transfers, given, backward, ends)
        self._finishes, self._tally = [each[-1].op for each in results], results[-1][-1]
        averaged: dict[int, Any] = {}
        for bucket, own, result in zip(buckets, given, results):
            averaged.update(zip(bucket, exchanges.as_mean(self._division, own[:-1], result[:-1])))
        return [averaged[n] for n in range(len(gradients))]

    def _in_buckets(
        self, transfers: _Transfers, given: list[list[Any]], backward: list[Any], ends: list[int]
    ) -> list[list[Any]]:
        turn = self._turn
        for bucket, tensors in enumerate(given):
            # A stateful call would be put after every exchange of the backward pass.
            start = functools.partial(transfers.start, bucket)
            turn = tf.numpy_function(
                start, [turn, *tensors], turn.dtype, stateful=False, name=exchanges.OPERATION_NAME
            )
            # A GPU has its queue of work, and would only stand idle during the copy.
            if bucket + 1 < len(given) and not tf.config.list_logical_devices("GPU"):
                made = backward[ends[bucket - 1] if bucket else 0 : ends[bucket]]
                for later in _not_needed(made, tensors) + backward[ends[bucket] : ends[bucket + 1]]:
                    if later.inputs:
                        tf_private.run_after(later, turn.op)
        self._carrier = turn.op
        return [
            exchanges.call(
                self._division,
                functools.partial(transfers.finish, bucket),
                [turn],
                [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors],
            )
            for bucket, tensors in enumerate(given)
        ]

    def carry(self, tally: Any) -> Any:
        """The sum of a flat float64 tensor, sent with the gradients; None if it cannot be."""
        if self._carrier is None or self._needs().get(tally.op, 0):
            return None
        carrier, self._carrier = self._carrier, None
        tally = tf.raw_ops.PlaceholderWithDefault(input=tally, shape=[None])
        tf_private.replace_input(carrier, len(carrier.inputs) - 1, tally)
        return self._tally

    def update_while_waiting(self) -> None:
        """At the trace's end: what needs only the first buckets is done before the next wait."""
        if len(self._finishes) > 1:
            operations = self.graph.get_operations()
            for operation in operations[operations.index(self._finishes[0]) :]:
                if operation.type == "IdentityN" and not operation.control_inputs:
                    _bypass(operation)
            for operation, needs in self._needs().items():
                if 0 < needs < len(self._finishes) and _writes(operation):
                    tf_private.run_after(self._finishes[needs], operation)

    def _needs(self) -> dict[Any, int]:
        """For each operation since the first wait, how many buckets must have arrived for it.

        `tf.function` adds edges of its own only after the trace, so they are foreseen here.
        """
        operations = self.graph.get_operations()
        needs = {finish: count for count, finish in enumerate(self._finishes, 1)}
        written: dict[str, int] = {}
        used: dict[str, int] = {}
        for each in operations[operations.index(self._finishes[0]) :]:
            if each in needs:
                continue
            handles = [tensor.name for tensor in each.inputs if tensor.dtype == tf.resource]
            is_read = each.type == "ReadVariableOp"
            found = [
                needs.get(op, 0) for op in (*(t.op for t in each.inputs), *each.control_inputs)
            ]
            found += [(written if is_read else used).get(handle, 0) for handle in handles]
            if (handles or each.op_def.is_stateful) and not (is_read or _writes(each)):
                found.append(len(self._finishes))
            needs[each] = most = max(found, default=0)
            for handle in handles:
                used[handle] = max(most, used.get(handle, 0))
                if not is_read:
                    written[handle] = most
        return needs


def _bypass(identity: Any) -> None:
    """Keras 2 passes all gradients through one such operation, so each would wait for the last."""
    for source, copy in zip(list(identity.inputs), identity.outputs):
        for consumer in copy.consumers():
            for position, tensor in enumerate(list(consumer.inputs)):
                if tensor is copy:
                    tf_private.replace_input(consumer, position, source)


def _not_needed(operations: list[Any], tensors: list[Any]) -> list[Any]:
    """Those that the tensors can do without, such as the gradient of their layer's input."""
    needed, found = {tensor.op for tensor in tensors}, []
    for each in reversed(operations):
        if each.op_def.is_stateful:  # `tf.function` may add an edge from anything before it.
            break
        if each in needed:
            needed.update(each.control_inputs, (tensor.op for tensor in each.inputs))
        else:
            found.append(each)
    return found


def _writes(operation: Any) -> bool:
    return bool(operation.type.startswith(("Assign", "ResourceApply", "ResourceScatter")))
