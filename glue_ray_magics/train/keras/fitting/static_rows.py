"""Notices code of the user's own that reads `x.shape[0]` while a step is traced.

One process often has a number there, where a step for any part of a batch has None. The check
cannot see what that changes, since both of its runs use one trace.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from glue_ray_magics.common.user_modules import is_installed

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


def are_static(iterator: Any) -> bool:
    """Whether Keras 2 would know the size of this iterator's batches as it traces."""
    specs = tf.nest.flatten(getattr(iterator, "element_spec", ()))
    shapes = [spec.shape for spec in specs if hasattr(spec, "shape")]
    return any(shape.rank and shape[0] is not None for shape in shapes)
