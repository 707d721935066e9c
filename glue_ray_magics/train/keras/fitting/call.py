"""One call of `fit`, `evaluate` or the like: what the leader and the followers both know of it."""

from __future__ import annotations

import contextlib
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glue_ray_magics.keras_state import keras_private
from glue_ray_magics.train.keras import tf_private, variables
from glue_ray_magics.train.keras.divided.division import Division
from glue_ray_magics.train.keras.fitting import causes
from glue_ray_magics.train.keras.fitting.orders import Form
from glue_ray_magics.train.keras.fitting.rows import Rows
from glue_ray_magics.train.keras.fitting.step import Step, steps_of
from glue_ray_magics.train.keras.own_loops import OwnLoops
from glue_ray_magics.train.worker.host import Host

# Attributes that say what a layer is, and not how it is set.
_FIXED = {"built", "name", "compiled", "stop_training", "auto_name"}


@dataclass
class SharedCall:
    """Every rank makes one as it enters a patched method of a model."""

    host: Host
    division: Division
    loops: OwnLoops
    keras: Any
    model: Any
    rows: Rows
    # False if the cell has seeded each rank its own way, which must then stay so.
    shares_random_state: bool = field(default=False, init=False)
    has_stepped: bool = field(default=False, init=False)  # on a follower
    hooks_called: int = field(default=0, init=False)

    def trace(self, key: str, form: Form) -> Step:
        step = Step(self.model, form, self.division, self.loops, causes.has_own_code(self.model))
        steps_of(self.model)[key] = step
        return step

    def synchronise(self, key: str | None) -> bool:
        """See `orders.Synchronise`. Returns, on the leader, whether the ranks' shapes agree."""
        if key is not None:
            return variables.synchronise(self.host, steps_of(self.model)[key].variables)
        return variables.synchronise(self.host, self.weights())

    def weights(self) -> list[Any]:
        weights = []
        with contextlib.suppress(ValueError):  # Keras 2, for a model that is not built
            # Keras 2 counts metrics among the weights, and makes them as it first needs them.
            apart = {id(v) for metric in self.model.metrics for v in metric.variables}
            weights = [variables.tf_variable(v) for v in self.model.weights if id(v) not in apart]
        return [weight for weight in weights if hasattr(weight, "numpy")]

    def settings(self) -> list[dict[str, Any]]:
        """Each layer's numbers and flags."""
        return [
            {
                name: value
                for name, value in [*vars(layer).items(), ("trainable", layer.trainable)]
                if isinstance(value, (int, float, np.number))
                and name[0] != "_"
                and name not in _FIXED
            }
            for layer in keras_private.layers_within(self.model)
        ]

    def take_settings(self, settings: list[dict[str, Any]]) -> None:
        layers = keras_private.layers_within(self.model)
        # Outer layers come first, so an inner one's `trainable` is not overwritten.
        for layer, theirs in zip(layers, settings) if len(layers) == len(settings) else ():
            for name, value in theirs.items():
                if getattr(layer, name, value) != value:
                    setattr(layer, name, value)

    def random_state(self) -> Any:
        return random_state() if self.shares_random_state else None

    def take_random_state(self, state: Any) -> None:
        if state is not None:
            set_random_state(state)


def set_random_state(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    for generator, inner in zip(tf_private.seed_generators(), state[2]):
        generator.setstate(inner)


def random_state() -> Any:
    """Of the generators that shuffling, callbacks and new layers draw from."""
    inner = [generator.getstate() for generator in tf_private.seed_generators()]
    return random.getstate(), np.random.get_state(), inner
