"""Says that `%keras_version 3` does not reach Ray Train's workers, once a cell may start some."""

from __future__ import annotations

import contextlib
import inspect
import sys
from types import ModuleType

from glue_ray_magics.common.after_import import after_import

_NOTICE = (
    "Ray Train makes tf.keras Keras 2 on its own workers, despite %keras_version 3, and needs "
    "tf-keras there. To train with Keras 3, use %%distributed, TFTrainer or TFEstimator."
)


def install() -> None:
    after_import("ray.train.tensorflow.config", _notify)


def _notify(backend: ModuleType) -> None:
    # Not every release of Ray sets the variable.
    with contextlib.suppress(OSError):
        if "TF_USE_LEGACY_KERAS" in inspect.getsource(backend):
            print(_NOTICE, file=sys.stderr)
