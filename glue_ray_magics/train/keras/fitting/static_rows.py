"""Notices code of the user's own that reads `x.shape[0]` while a step is traced.

One process often has a number there, where a step for any part of a batch has None. The check
cannot see what that changes, since both of its runs use one trace.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from glue_ray_magics.common.user_modules import is_installed

if TYPE_CHECKING:
    from glue_ray_magics.train.keras.fitting.rows import Batch

# Keras gives these a shape with no batch size in one process too.
_SHAPE_FUNCTIONS = ("build", "compute_output_shape")


@contextlib.contextmanager
def readers() -> Iterator[list[str]]:
    """Yields the names of the functions that have read an unknown first dimension."""
    found: list[str] = []
    stock = tf.TensorShape.__getitem__

    def __getitem__(shape: Any, key: Any) -> Any:
        value = stock(shape, key)
        if value is None and key == 0:
            code = sys._getframe(1).f_code
            name = code.co_name.removeprefix("tf__")  # as AutoGraph renames it
            if not is_installed(code.co_filename) and name not in _SHAPE_FUNCTIONS:
                found.append(name)
        return value

    tf.TensorShape.__getitem__ = __getitem__
    try:
        yield found
    finally:
        tf.TensorShape.__getitem__ = stock


def note_what_is_known(batch: Batch, declared: Any) -> None:
    """Give a batch the shapes that one process would trace for. Keras 2 has `declared` specs."""
    specs = [spec for spec in tf.nest.flatten(declared) if hasattr(spec, "dtype")]
    shapes = [list(spec.shape) if spec.shape.rank else [None] for spec in specs]
    batch.has_static_rows = declared is None or any(shape[0] is not None for shape in shapes)
    if batch.layouts is not None and len(shapes) == len(batch.layouts):
        # Row numbers, which Keras may have been given, have fewer axes than their rows.
        batch.layouts = tuple(
            dataclasses.replace(layout, shape=tuple(shape[1:]))
            if len(shape) == len(layout.shape) + 1
            else layout
            for layout, shape in zip(batch.layouts, shapes)
        )
