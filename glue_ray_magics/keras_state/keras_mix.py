"""Recognise an error that comes from using Keras 2 and Keras 3 objects together."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from glue_ray_magics.keras_state.keras_private import keras_version_of

HINT = (
    "Hint: this mixes Keras 3 objects (from `import keras`) with Keras 2 objects (from `tf.keras` "
    "or `tf_keras`). Use one of them throughout, or put `%keras_version 3` before the session "
    "starts, which makes `tf.keras` Keras 3 too."
)


def mixes_keras_versions(error: BaseException) -> bool:
    """Whether the Keras code that raised was holding objects of both versions."""
    if "tf_keras" not in sys.modules or "keras" not in sys.modules:
        return False
    versions = set()
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in ("keras", "tf_keras"):
            versions.add(2 if package == "tf_keras" else 3)
            held = _within(dict(frame.f_locals), depth=3)
            versions.update(keras_version_of(type(value)) or 0 for value in held)
    return {2, 3} <= versions


def _within(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and type(value) in (list, tuple, dict):
        for item in itertools.islice(value.values() if type(value) is dict else value, 100):
            yield from _within(item, depth - 1)
