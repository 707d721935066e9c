"""Random numbers for rows: each rank draws the whole batch's, and keeps those of its own rows.

So every row gets the noise and the dropout mask that one process would give it.

A draw may have several values for each row. They are taken to lie row by row, as after a reshape.
With `in_blocks` they lie as batches one after another, as after a concatenation. The check finds
out which is right.
"""

from __future__ import annotations

import functools
import secrets
import sys
import traceback
from typing import Any, Callable

import tensorflow as tf

from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.divided import exchanges
from glue_ray_magics.train.keras.divided.division import Code, Division, unseen_variable

_COMPILED = "glue_ray_draw"
_PHILOX = 1
# How far TensorFlow's random operations move their generator on, for each number drawn.
_STRIDE = 256
# Keras's functions that make weights, whose first axis may happen to be as long as the batch.
_BUILDERS = {"build", "add_weight", "add_variable"}


def install(division: Division) -> None:
    # Taken before the stateless ones are patched, or a draw would be divided twice.
    stateful = list(tf_private.stateful_draws())
    for module, name in tf_private.stateless_draws():
        setattr(module, name, _for_own_rows(division, _as_xla(division, getattr(module, name))))
    for module, name, stateless in stateful:
        stock = getattr(module, name)
        repeatable = _repeatable(division, stock, _as_xla(division, stateless))
        setattr(module, name, _for_own_rows(division, repeatable))
    cls, name = tf.random.Generator, tf_private.GENERATOR_ADVANCE
    advance = getattr(cls, name)

    @tf_private.as_written
    def advance_for_the_whole_batch(generator: Any, shape: Any) -> Any:
        return advance(
            generator, _whole(division, shape)[0] if _is_for_rows(division, shape) else shape
        )

    setattr(cls, name, advance_for_the_whole_batch)


def is_draw(operation: Any) -> bool:
    return bool(operation.type.startswith("StatelessRandom") or _COMPILED in operation.name)


def _as_xla(division: Division, stock: Callable[..., Any]) -> Callable[..., Any]:
    """XLA makes other floats from a seed than TensorFlow does.

    In a compiled step it must make them always, also in a run that TensorFlow does not compile.
    """

    @tf_private.as_written
    @functools.wraps(stock)
    def draw(shape: Any, *args: Any, **kwargs: Any) -> Any:
        if not division.compiles or tf.executing_eagerly():
            return stock(shape, *args, **kwargs)
        with tf.name_scope(_COMPILED):
            compiled = tf.function(
                lambda: stock(shape, *args, **kwargs), autograph=False, jit_compile=True
            )
            return tf.ensure_shape(compiled(), _static(shape))

    return draw


def _static(shape: Any) -> Any:
    if tf.executing_eagerly():
        return tf.TensorShape(tf.get_static_value(tf.convert_to_tensor(shape)))
    return tf.raw_ops.Fill(dims=shape, value=0).shape


def _is_for_rows(division: Division, shape: Any) -> bool:
    if division.code is None or not exchanges.has_rows(division, _static(shape)):
        return False
    stack = traceback.walk_stack(sys._getframe())
    return division.code is Code.STEP or not any(f.f_code.co_name in _BUILDERS for f, _ in stack)


def _whole(division: Division, shape: Any) -> tuple[Any, Any]:
    """The shape for the whole batch, and this rank's positions along its first axis."""
    shape = tf.cast(shape, tf.int64)
    start, rows, total, in_blocks = tf.unstack(division.span)
    length, step = shape[0], tf.maximum(rows, 1)
    each = tf.where(tf.equal(rows, 0), tf.ones_like(rows), length // step)
    own = tf.range(length)
    blocks = own // step * total + start + own % step
    positions = tf.where(in_blocks > 0, blocks, start * each + own)
    # A length that is no multiple of the rows has nothing to do with them.
    fits = tf.equal(each * rows, length)
    whole = tf.concat([[tf.where(fits, each * total, length)], shape[1:]], 0)
    return whole, tf.where(fits, positions, own)


def _for_own_rows(division: Division, stock: Callable[..., Any]) -> Callable[..., Any]:
    @tf_private.as_written
    @functools.wraps(stock)
    def draw(shape: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_for_rows(division, shape):
            return stock(shape, *args, **kwargs)
        whole, positions = _whole(division, shape)
        return tf.ensure_shape(tf.gather(stock(whole, *args, **kwargs), positions), _static(shape))

    return draw


def _repeatable(division: Division, stock: Callable[..., Any], stateless: Any) -> Any:
    """The same numbers, from a state in a variable, which the check and the ranks can copy."""

    @functools.wraps(stock)
    def draw(shape: Any, *args: Any, seed: Any = 0, seed2: Any = 0, **kwargs: Any) -> Any:
        if division.code is not Code.STEP or tf.executing_eagerly():
            return stock(shape, *args, seed=seed, seed2=seed2, **kwargs)
        is_seeded = bool(seed or seed2)
        starts = [  # one for each of Keras 3's two traces
            [seed or 0, 0, seed2 or 0] if is_seeded else [secrets.randbits(62), 0, 0]
            for _ in range(2)
        ]
        state = unseen_variable(starts)
        graph = tf.compat.v1.get_default_graph()
        while graph.building_function:  # A graph holds the variables that it uses only weakly.
            graph.add_to_collection(__name__, state)
            graph = graph.outer_graph
        which = tf.one_hot(tf.cast(division.is_like_the_first(), tf.int32), 2, dtype=tf.int64)
        now = tf.bitcast(tf.reduce_sum(state.read_value() * which[:, None], 0), tf.uint64)
        stride = tf.reduce_prod(tf.cast(shape, tf.int64)) * tf.constant([0, _STRIDE, 0], tf.int64)
        state.assign_add(which[:, None] * stride, read_value=False)
        rest = dict(zip(("dtype",) if len(args) == 1 else ("minval", "maxval"), args))
        return stateless(shape=shape, key=now[:1], counter=now[1:], alg=_PHILOX, **rest, **kwargs)

    return draw
