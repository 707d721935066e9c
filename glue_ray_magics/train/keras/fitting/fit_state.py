"""What a fit has changed so far, in the model, its optimizers and its callbacks."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from glue_ray_magics.keras_state import keras_private
from glue_ray_magics.train.core import plain_values
from glue_ray_magics.train.errors import CheckpointError
from glue_ray_magics.train.keras.fitting.call import SharedCall
from glue_ray_magics.train.keras.fitting.leader import Plan
from glue_ray_magics.train.keras.fitting.orders import Kind
from glue_ray_magics.train.keras.variables import tf_variable
from glue_ray_magics.train.worker.plain_state import Place, PlainState

# A model fits a snapshot only if these match. The rest are restored as far as they do.
_REQUIRED = ("weights", "optimizers")
# A callback's attributes that come from Keras, or from `Destinations`.
_SET_FOR_EACH_FIT = ("params", "filepath")


def encode_changes(state: PlainState, arrays: list[Any]) -> tuple[Any, list[str]]:
    """The values that have changed, copied; and the names of those that have no stored form."""
    encoded, left_out = [], []
    for place, value in state.changes().items():
        if len(place[0]) == 1 and place[1] in _SET_FOR_EACH_FIT:
            continue
        first = len(arrays)
        try:
            encoded.append([plain_values.encode(each, arrays) for each in (place, value)])
        except plain_values.NotPlainError:
            left_out.append(place[1])
        arrays[first:] = [array.copy() for array in arrays[first:]]
    return ["dict", encoded], left_out


class FitState:
    """The leader's `Course` reads it for each resume point, and writes it to resume."""

    def __init__(self, call: SharedCall, callbacks: PlainState) -> None:
        self._call = call
        self._callbacks = callbacks
        self._first_settings: dict[int, dict[str, Any]] = {}  # by layer, since building adds some
        self._changed_settings()
        self.plans: dict[Kind, Plan] = {}  # of the steps that the fit has run

    def _changed_settings(self) -> list[dict[str, Any]]:
        changed = []
        for layer, now in zip(keras_private.layers_within(self._call.model), self._call.settings()):
            first = self._first_settings.setdefault(id(layer), now)
            changed.append({name: v for name, v in now.items() if first.get(name) != v})
        return changed

    def describe(self) -> dict[str, list[str]]:
        """What tells one model from another. Names do not, since Keras numbers them."""
        model = self._call.model
        layers = [
            f"{type(layer).__name__} {getattr(getattr(layer, 'activation', ''), '__name__', '')}"
            for layer in keras_private.layers_within(model)
            if not keras_private.ancestry(layer) & {"InputLayer", "Metric"}
        ]
        return {
            "Keras version": [str(keras_private.keras_version_of(type(model)))],
            "layers": [layer.strip() for layer in layers],
            "optimizers": [type(optimizer).__name__ for optimizer in self._optimizers()],
            "weights": sorted(str(tuple(weight.shape)) for weight in self._call.weights()),
        }

    def check(self, described: dict[str, list[str]], source: str) -> None:
        for what, own in self.describe().items():
            for theirs, mine in itertools.zip_longest(described[what], own, fillvalue="nothing"):
                if theirs != mine:
                    raise _mismatch(source, f"among its {what}, {theirs} where this has {mine}")

    def _optimizers(self) -> list[Any]:
        attributes = vars(self._call.model)
        found = (attributes[name] for name in sorted(attributes))
        return list({id(o): o for o in found if keras_private.is_optimizer(o)}.values())

    def _variables(self) -> dict[str, list[Any]]:
        model = self._call.model
        groups = {
            "weights": self._call.weights(),
            "optimizers": [v for each in self._optimizers() for v in _variables_of(each)],
            "rates": [getattr(each, "learning_rate", None) for each in self._optimizers()],
        }
        groups = {name: _tf_variables(group) for name, group in groups.items()}
        seen = {id(variable) for group in groups.values() for variable in group}
        others = {
            "metrics": [variable for metric in model.metrics for variable in metric.variables],
            "layers": list(model.variables) if model.built else [],  # such as dropout's seeds
            **{repr(place): held for place, held in self._held_by_callbacks().items()},
            **{k.value: p.traced[-1].step.variables for k, p in self.plans.items() if p.traced},
        }
        # A step's come last, since their order is only that of its trace.
        for name, group in others.items():
            groups[name] = [v for v in _tf_variables(group) if id(v) not in seen]
            seen.update(map(id, groups[name]))
        return groups

    def _held_by_callbacks(self) -> dict[Place, Any]:
        found = {
            place: value if isinstance(value, (list, tuple)) else [value]
            for place, value in self._callbacks.values().items()
        }
        return {place: held for place, held in found.items() if _tf_variables(held[:1])}

    def read(self, arrays: list[Any]) -> dict[str, Any]:
        """Each part as JSON, whose arrays are added to `arrays`."""
        model = self._call.model
        history = getattr(model, "history", None)
        callbacks, left_out = encode_changes(self._callbacks, arrays)
        parts = {
            "model": self.describe(),
            "settings": self._changed_settings(),
            "variables": {
                name: [variable.numpy() for variable in group]
                for name, group in self._variables().items()
            },
            "history": {name: getattr(history, name, None) for name in ("history", "epoch")},
            "left_out": left_out,
            "is_stopping": bool(model.stop_training),
        }
        encoded = {name: plain_values.encode(part, arrays) for name, part in parts.items()}
        return {**encoded, "callbacks": callbacks}

    def write(self, tree: dict[str, Any], arrays: list[Any], source: str) -> bool:
        """Returns whether the step's own variables, such as its random state, were all there."""

        def part(name: str) -> Any:
            return plain_values.decode(tree[name], arrays)

        model, saved = self._call.model, part("variables")
        self.check(part("model"), source)
        self._call.take_settings(part("settings"))  # first, as `trainable` orders the weights
        groups = self._variables()
        for name in _REQUIRED:
            if not _fit(groups[name], saved[name]):
                raise _mismatch(source, f"other variables in its {name}")
        for name, group in groups.items():
            if _fit(group, saved.get(name)):
                for variable, value in zip(group, saved[name]):
                    variable.assign(value, read_value=False)
        self._callbacks.overwrite(part("callbacks"))
        vars(model.history).update({k: v for k, v in part("history").items() if v is not None})
        model.stop_training = part("is_stopping")
        # Keras 3 keeps its layers' random state in variables, and Keras 2 inside the trace.
        has_all = Kind.TRAIN.value in groups or keras_private.keras_version_of(type(model)) == 3
        wanted = [name for name in ("metrics", "layers", Kind.TRAIN.value) if groups.get(name)]
        return has_all and all(_fit(groups[name], saved.get(name)) for name in wanted)


def _variables_of(optimizer: Any) -> list[Any]:
    found = optimizer.variables
    return list(found if isinstance(found, list) else found())


def _tf_variables(values: Any) -> list[Any]:
    kinds = {"Variable", "KerasVariable"}
    return [tf_variable(value) for value in values if keras_private.ancestry(value) & kinds]


def _fit(variables: list[Any], values: list[Any] | None) -> bool:
    if values is None or len(values) != len(variables):
        return False
    return all(v.shape.is_compatible_with(np.shape(x)) for v, x in zip(variables, values))


def _mismatch(source: str, difference: str) -> CheckpointError:
    return CheckpointError(
        f"The snapshot{source} is of another model: it has {difference}. It was left as it is. To "
        "train this model from the start, give --checkpoint another path."
    )
