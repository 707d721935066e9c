"""`optimizer.get_weights()`, which programs for the two trainers call and Keras dropped in 2.11."""

from __future__ import annotations

from typing import Any

from glue_ray_magics.common.moved import pickle_by_stored_path
from glue_ray_magics.keras_state.models import optimizer_variables


class _OptimizerWeights:
    """The method, as an object that can be pickled with its model."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self) -> list[Any]:
        return [variable.numpy() for variable in optimizer_variables(self._model)]


def offer_get_weights(model: Any) -> None:
    if not hasattr(model.optimizer, "get_weights"):
        vars(model.optimizer)["get_weights"] = _OptimizerWeights(model)


pickle_by_stored_path(__name__)
