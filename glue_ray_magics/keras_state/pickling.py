"""A pickler that also takes Keras objects, TensorFlow variables and `tf.function`s.

Keras's own pickling needs `get_config`, cannot find classes that a notebook defines, and splits
layers that two models share. Here objects move as their attributes, and each carries a token, so
that one which comes back is written into the object that it was copied from.

Nothing here imports TensorFlow until it meets one of its objects.
"""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import weakref
from collections.abc import Iterator
from typing import IO, Any

from glue_ray_magics.common.cloud_pickle import UnpicklableError, cloudpickle
from glue_ray_magics.common.moved import pickle_by_stored_path
from glue_ray_magics.common.registry import Registry
from glue_ray_magics.keras_state import keras_private


def local_value(variable: Any) -> Any:
    """The value on this process's first replica. Unlike `numpy()`, it never waits for peers."""
    return getattr(variable, "values", (variable,))[0].numpy()


class KerasPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Pickles structure only: the variables that it met are left in `variables`, by token."""

    def __init__(self, file: IO[bytes], registry: Registry) -> None:
        super().__init__(file, protocol=5)
        self._recipes = Recipes(registry)
        self.variables = self._recipes.variables

    def reducer_override(self, obj: Any) -> Any:
        recipe = self._recipes.reduce(obj)
        return super().reducer_override(obj) if recipe is NotImplemented else recipe


class Recipes:
    """Says how to pickle each Keras or TensorFlow object within one value."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.variables: dict[str, Any] = {}
        self.met_state = False

    def reduce(self, obj: Any) -> Any:
        if type(obj) is weakref.WeakKeyDictionary:
            return weakref.WeakKeyDictionary, (dict(obj),)
        return self._reduce_framework_object(obj) if keras_private.ancestry(obj) else NotImplemented

    def _reduce_framework_object(self, obj: Any) -> Any:
        recipe = keras_private.reduce_helper(obj)
        if recipe is not NotImplemented:
            return recipe
        if keras_private.is_symbolic(obj):
            raise UnpicklableError(
                "it is a symbolic tensor, which has no value",
                "Make the model from it in an ordinary cell, or build all of it inside this one.",
                is_routine=True,
            )
        if keras_private.is_tf_variable(obj):
            recipe = self._reduce_variable(obj)
        elif hasattr(type(obj), "python_function"):
            recipe = _function, (obj.python_function, obj.input_signature)
        elif keras_private.moves_by_config(obj):
            recipe = _configured, (self._registry.token_of(obj), type(obj), obj.get_config())
        elif keras_private.moves_by_attributes(obj):
            graph = keras_private.graph_of(obj) if keras_private.has_graph(obj) else None
            state = (*keras_private.attributes_of(obj), graph)
            recipe = _blank, (self._registry.token_of(obj), type(obj)), state, None, None, _fill
        self.met_state |= recipe is not NotImplemented
        return recipe

    def _reduce_variable(self, variable: Any) -> Any:
        token = self._registry.token_of(variable)
        self.variables[token] = variable
        options = {
            "name": variable.name.partition(":")[0],
            "dtype": variable.dtype,
            "shape": variable.shape,
            "trainable": variable.trainable,
            "constraint": variable.constraint,
            "synchronization": variable.synchronization,
            "aggregation": variable.aggregation,
        }
        return _variable, (token, keras_private.variable_key(variable), options)


class _Arrival:
    """The objects made so far from a set of pickles, which may share some."""

    def __init__(self, values: dict[str, Any], registry: Registry, in_place: bool) -> None:
        self.values = values
        self.registry = registry
        self.in_place = in_place
        self.objects: dict[str, Any] = {}
        self.keys: dict[str, str] = {}
        self.filled: dict[int, tuple[Any, keras_private.Graph | None]] = {}

    def existing(self, token: str) -> Any:
        if token not in self.objects and self.in_place:
            return self.registry.find(token)
        return self.objects.get(token)

    def keep(self, token: str, obj: Any) -> Any:
        self.objects[token] = obj
        self.registry.remember(token, obj)
        return obj


_arrival: contextvars.ContextVar[_Arrival] = contextvars.ContextVar("arrival")


@contextlib.contextmanager
def unpickling(values: dict[str, Any], registry: Registry, in_place: bool) -> Iterator[None]:
    """Load `KerasPickler`'s pickles inside this; their objects are usable once it ends.

    `values` holds the variables' values by token. With `in_place`, an object that `registry`
    already knows is updated rather than made anew.
    """
    arrival = _Arrival(values, registry, in_place)
    reset = _arrival.set(arrival)
    try:
        yield
    finally:
        _arrival.reset(reset)
    for obj, _ in arrival.filled.values():
        keras_private.refresh_identities(obj, arrival.keys)
    wired: set[int] = set()

    def wire(identity: int) -> None:
        obj, graph = arrival.filled.get(identity, (None, None))
        if graph is not None and identity not in wired:
            wired.add(identity)
            for layer, _ in graph.calls:
                wire(id(layer))
            keras_private.wire(obj, graph)

    for identity in arrival.filled:
        wire(identity)


def _variable(token: str, key: str, options: dict[str, Any]) -> Any:
    arrival = _arrival.get()
    variable = arrival.existing(token)
    if variable is None:
        variable = importlib.import_module("tensorflow").Variable(arrival.values[token], **options)
    elif token not in arrival.objects:
        variable.assign(arrival.values[token])
    arrival.keys[key] = keras_private.variable_key(variable)
    return arrival.keep(token, variable)


def _function(function: Any, signature: Any) -> Any:
    return importlib.import_module("tensorflow").function(function, input_signature=signature)


def _configured(token: str, cls: Any, config: dict[str, Any]) -> Any:
    arrival = _arrival.get()
    layer = arrival.existing(token)
    return arrival.keep(token, cls.from_config(config) if layer is None else layer)


def _blank(token: str, cls: Any) -> Any:
    arrival = _arrival.get()
    obj = arrival.existing(token)
    return arrival.keep(token, cls.__new__(cls) if obj is None else obj)


def _fill(obj: Any, state: tuple[dict[str, Any], list[str], keras_private.Graph | None]) -> None:
    attributes, left, graph = state
    keras_private.restore_attributes(obj, attributes, left)
    _arrival.get().filled[id(obj)] = obj, graph


pickle_by_stored_path(__name__)
