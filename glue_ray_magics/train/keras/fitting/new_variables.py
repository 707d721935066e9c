"""Variables that a step makes as it is traced, such as its optimizer's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

import tensorflow as tf

from glue_ray_magics.train.keras import tf_private


@contextlib.contextmanager
def initialised_after_an_error() -> Iterator[None]:
    """A failed trace leaves its new variables without values, and the model keeps them."""
    made = []

    def note(create: Callable[..., Any], **options: Any) -> Any:
        variable = create(**options)
        if not tf.executing_eagerly():
            made.append((variable, options["initial_value"]))
        return variable

    try:
        with tf.variable_creator_scope(note):
            yield
    except Exception:
        values = [(each, v if callable(v) else tf.get_static_value(v)) for each, v in made]
        with tf.init_scope():
            for variable, first in values:
                if first is not None:
                    variable.assign(first() if callable(first) else first)
        raise


def hidden(made: list[Any]) -> Any:
    """A scope that keeps eagerly made variables from `tf.function`, which would trace again."""

    def make(create: Callable[..., Any], **options: Any) -> Any:
        if not tf.executing_eagerly():
            return create(**options)
        made.append(tf_private.plain_variable(options))
        return made[-1]

    return tf.variable_creator_scope(make)
