"""Keras 3 on JAX or PyTorch, whose `fit` is not divided. This needs no TensorFlow."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, NoReturn

from glue_ray_magics.train.core.framework import Member
from glue_ray_magics.train.errors import TrainingError


def backend() -> str | None:
    """Keras 3's, if that has been imported and does not run on TensorFlow."""
    config = getattr(sys.modules.get("keras"), "config", None)
    name = config.backend() if hasattr(config, "backend") and config else "tensorflow"
    return None if name == "tensorflow" else str(name)


def owns(obj: Any) -> bool:
    """Whether it is such a Keras's object, which only Keras's own pickling knows."""
    return backend() is not None and any(
        str(cls.__module__).partition(".")[0] == "keras" for cls in type(obj).__mro__
    )


def refuse_fit(keras: ModuleType) -> None:
    def fit(*args: object, **kwargs: object) -> NoReturn:
        raise TrainingError(
            f"%%distributed divides fit only on Keras's TensorFlow back end, and KERAS_BACKEND is "
            f"{backend()}: restart the session without it, or run this cell without %%distributed."
        )

    keras.Model.fit = fit


class WithoutTensorFlow(Member):
    """What `KerasFramework.join` gives on a worker that has Keras alone."""

    def imported(self, module: ModuleType) -> None:
        if module.__name__ == "keras":
            refuse_fit(module)
