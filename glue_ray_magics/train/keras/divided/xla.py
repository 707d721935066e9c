"""`jit_compile=True` for code that runs on part of a batch.

XLA cannot call Python, so it cannot take such code whole. Each operation is marked instead, and
TensorFlow compiles the stretches that lie between the exchanges.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import Any, Callable

import tensorflow as tf

from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.divided import exchanges
from glue_ray_magics.train.keras.divided.division import Division

# What these compile holds no exchange.
_LIBRARIES = ("keras", "tf_keras", "tensorflow", "glue_ray_magics")


def is_asked_for(model: Any) -> bool:
    return bool(getattr(model, "jit_compile", False))


@contextlib.contextmanager
def scope(division: Division, compiles: bool = True) -> Iterator[None]:
    """Around code that is being traced."""
    if not compiles or tf.executing_eagerly():
        yield
        return
    before, division.compiles = division.compiles, True
    try:
        with tf.xla.experimental.jit_scope(lambda node: exchanges.OPERATION_NAME not in node.name):
            yield
    finally:
        division.compiles = before


def install(division: Division) -> None:
    """On part of a batch, a twin runs in the place of the user's own compiled `tf.function`."""
    cls = type(tf.function(lambda: None))
    stock = cls.__call__
    twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @tf_private.as_written
    @functools.wraps(stock)
    def __call__(function: Any, *args: Any, **kwargs: Any) -> Any:
        if division.code is not None and tf_private.must_compile(function):
            home = str(getattr(function.python_function, "__module__", ""))
            if home.partition(".")[0] not in _LIBRARIES:
                if function not in twins:
                    twins[function] = _twin(division, function)
                function = twins[function]
        return stock(function, *args, **kwargs)

    cls.__call__ = __call__


def _twin(division: Division, function: Any) -> Callable[..., Any]:
    original = weakref.ref(function)  # or it would keep its own entry alive

    def marked(*args: Any, **kwargs: Any) -> Any:
        with scope(division):
            return tf_private.run_python_of(original(), args, kwargs)

    marked.__signature__ = inspect.signature(function.python_function)  # type: ignore[attr-defined]
    twin: Callable[..., Any] = tf.function(marked, function.input_signature, autograph=False)
    return twin
