"""Train Keras models across a Ray cluster: the workers behind `%%distributed`, and two classes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from glue_ray_magics.common.moved import accept_stored_paths

if TYPE_CHECKING:
    from glue_ray_magics.train.estimator import TFEstimator
    from glue_ray_magics.train.trainer import TFTrainer

__all__ = ["TFEstimator", "TFTrainer"]

_HOMES = {"TFEstimator": "estimator", "TFTrainer": "trainer"}

accept_stored_paths()


def __getattr__(name: str) -> Any:
    # Imported on use: the session loads parts of this package at start, and must start quickly.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
