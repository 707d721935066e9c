"""A tape's gradients for variables become the whole batch's.

The exchange is in the tape and not in the optimizer, so that whatever a step does between the two,
such as clipping, is done to the whole batch's gradients.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType
from typing import Any, Callable

import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import ancestry
from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.divided import exchanges
from glue_ray_magics.train.keras.divided.buckets import GradientExchange
from glue_ray_magics.train.keras.divided.division import Division
from glue_ray_magics.train.keras.divided.sparse import SparseGradient


def install(division: Division, tell: Callable[[CodeType], float]) -> None:
    """`tell` hears of each gradient for variables, and from what code. It returns their factor."""
    stock = tf.GradientTape.gradient

    @tf_private.as_written
    @functools.wraps(stock)
    def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = division.code is not None and not tf.executing_eagerly()
        exchange = GradientExchange(division) if is_traced else None
        if division.trace and division.trace.scales_loss and not (args or kwargs):
            result = _at_the_whole_batchs_scale(division, stock, tape, target, sources)
        else:
            result = stock(tape, target, sources, *args, **kwargs)
        found, variables = tf.nest.flatten(result), tf.nest.flatten(sources)
        shared = [
            position
            for position, (source, value) in enumerate(zip(variables, found))
            if value is not None and ancestry(source) & {"Variable", "KerasVariable"}
        ]
        if not shared:
            return result
        factor = tell(sys._getframe(1).f_code)
        values = [_scaled(found[position], factor) for position in shared]
        if division.code is not None:
            values = _combine(division, exchange, values, [variables[n] for n in shared])
        for position, value in zip(shared, values):
            found[position] = value
        return tf.nest.pack_sequence_as(result, found)

    tf.GradientTape.gradient = gradient


def _at_the_whole_batchs_scale(
    division: Division, stock: Callable[..., Any], tape: Any, target: Any, sources: Any
) -> Any:
    """A row counts for more in a part's mean than in the batch's, and could overflow float16."""
    parts = tf.where(tf.equal(division.span[1], division.span[2]), 1, division.size)
    seeds = tf.nest.map_structure(lambda t: tf.ones_like(t) / tf.cast(parts, t.dtype), target)
    return tf.nest.map_structure(
        lambda each: None if each is None else tf.scalar_mul(tf.cast(parts, each.dtype), each),
        stock(tape, target, sources, seeds),
    )


def _scaled(gradient: Any, factor: float) -> Any:
    return gradient if factor == 1 else tf.scalar_mul(factor, gradient)


def _combine(
    division: Division,
    exchange: GradientExchange | None,
    gradients: list[Any],
    variables: list[Any],
) -> list[Any]:
    is_dense = [not isinstance(each, tf.IndexedSlices) for each in gradients]
    dense = list(itertools.compress(gradients, is_dense))
    if dense and exchange is None:
        dense = exchanges.mean(division, "gradients", dense, division.dense_gradients)
    elif dense and exchange is not None:
        shapes = [tf.TensorShape(each.shape) for each in itertools.compress(variables, is_dense)]
        sizes = [(s.num_elements() or 0) * each.dtype.size for s, each in zip(shapes, dense)]
        dense = exchange.average(dense, sizes)
        if division.trace is not None:
            division.trace.note_gradients(exchange)
    combined = []
    for each in gradients:
        if isinstance(each, tf.IndexedSlices):
            given = [each.values, each.indices]
            specs = list(map(exchanges.any_rows, given))
            values, indices = exchanges.call(division, SparseGradient(division), given, specs)
            combined.append(tf.IndexedSlices(values, indices, each.dense_shape))
        else:
            combined.append(dense.pop(0))
    return combined


@functools.lru_cache(maxsize=256)
def divides_by_world_size(code: CodeType) -> bool:
    """Whether code has `/ world_size`, or the like, as steps written for summed gradients do."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "PRECALL"]
    for position, step in enumerate(steps):
        if step.argval != "world_size" or not step.opname.startswith("LOAD"):
            continue
        # A few instructions later, to allow for `/ tf.cast(world_size, tf.float32)`.
        for later in steps[position + 1 : position + 6]:
            if "TRUE_DIVIDE" in later.opname or later.argrepr in ("/", "/="):
                return True
            if later.opname.startswith(("STORE", "POP")):
                break
    return any(isinstance(c, CodeType) and divides_by_world_size(c) for c in code.co_consts)
