"""What a worker does about a TensorFlow or a Keras that it cannot train with."""

from __future__ import annotations

import os
from types import ModuleType
from typing import NoReturn

import tensorflow as tf

from glue_ray_magics.train.errors import TrainingError


def refuse_use(library: ModuleType, reason: str) -> None:
    """Make all the ways into training with this library raise `reason`."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise TrainingError(reason)

    if library is tf:
        tf.GradientTape.__enter__ = refuse
        return
    library.layers.Layer.__call__ = refuse
    for name in ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch"):
        setattr(library.Model, name, refuse)


def missing_keras_2(error: ImportError) -> str | None:
    """Advice, if the error is that of `tf.keras` on an image that lacks its package."""
    wants_it = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
    if not (wants_it and ("Keras cannot be imported" in str(error) or error.name == "tf_keras")):
        return None
    series = ".".join(tf.__version__.split(".")[:2])
    return (
        "tf.keras is Keras 2 in this session, and the workers lack it. Start the session with "
        f"`%additional_python_modules tf-keras=={series}.*`, or with `%keras_version 3`."
    )
