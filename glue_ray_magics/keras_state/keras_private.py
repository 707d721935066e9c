"""Every private name of Keras and TensorFlow that moving a model between processes relies on.

A model moves as the attributes of its objects, so that it needs no `get_config`. This module
knows which attributes belong to one process only, and how a graph of layers is wired.
"""

from __future__ import annotations

import functools
import importlib
import json
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

from glue_ray_magics.common.moved import pickle_by_stored_path

# The attribute in which a worker keeps a model's distributed step functions.
STEP_CACHE = "_glue_ray_steps"

# Compiled functions, locks and caches: made afresh wherever the object arrives.
_FRESH: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(
        (
            STEP_CACHE,
            "train_function",
            "train_tf_function",
            "test_function",
            "predict_function",
            "_adapt_function",
            "_call_result",
            "_eval_data_handler",
            "_eval_epoch_iterator",
            "_steps_per_execution_tuner",
            "_training_state",
        ),
        type(None),
    ),
    "_thread_local": threading.local,
    "_metrics_lock": threading.Lock,
    "_losses": list,
    "_loss_ids": set,
    "_self_unconditional_deferred_dependencies": dict,
    "_self_name_based_restores": set,
    # A higher number from another process would make TensorFlow skip later checkpoint restores.
    "_self_update_uid": lambda: -1,
}
# Where a layer has been called. Wiring a model fills these.
_CALLS: dict[str, Callable[[], Any]] = {
    "_inbound_nodes": list,
    "_outbound_nodes": list,
    "_inbound_nodes_value": list,
    "_outbound_nodes_value": list,
    "_created_nodes": set,
}
_GRAPH_2 = (
    "inputs",
    "outputs",
    "_nested_inputs",
    "_nested_outputs",
    "_input_layers",
    "_output_layers",
    "_input_coordinates",
    "_output_coordinates",
    "_output_mask_cache",
    "_output_tensor_cache",
    "_output_shape_cache",
    "_network_nodes",
    "_nodes_by_depth",
    "_feed_inputs",
    "_tensor_usage_count",
    "_layer_call_argspecs",
)
_GRAPH_3 = (
    "_inputs_struct",
    "_outputs_struct",
    "_inputs",
    "_outputs",
    "_nodes",
    "_nodes_by_depth",
    "_operations",
    "_operations_by_depth",
)
_STRATEGY = ("_distribution_strategy", "_distribute_strategy")
_REBUILT = ("_checkpoint", "_obj_reference_counts_dict", *_STRATEGY)
# What `load_model` hangs on a model that it read from a SavedModel.
_SAVED_MODEL = ("signatures", "keras_api", "graph_debug_info", "_serialized_attributes")
_DEPENDENCIES = "_self_unconditional_checkpoint_dependencies"
_DEPENDENCY_NAMES = "_self_unconditional_dependency_names"

_OPTIMIZERS = {"_BaseOptimizer", "BaseOptimizer", "OptimizerV2"}
_BY_ATTRIBUTES = {"Module", "Layer", "Operation", "KerasSaveable", "Metric", *_OPTIMIZERS}
_BY_CONFIG = {"InputLayer", "TFOpLambda", "InstanceProperty", "ClassMethod"}
_TF_WRAPPERS = {"ListWrapper": list, "_DictWrapper": dict, "_TupleWrapper": tuple}
_KERAS_WRAPPERS = {
    "TrackedList": list,
    "TrackedDict": dict,
    "TrackedOrderedDict": dict,
    "TrackedSet": set,
}


def _package(cls: type) -> str:
    return str(getattr(cls, "__module__", "")).partition(".")[0]


def ancestry(value: object) -> frozenset[str]:
    """The names of the Keras and TensorFlow classes that `value` is an instance of."""
    cls: Any = type(value)
    return _ancestry(cls)


@functools.lru_cache(maxsize=4096)
def _ancestry(cls: Any) -> frozenset[str]:
    frameworks = ("keras", "tf_keras", "tensorflow")
    return frozenset(base.__name__ for base in cls.__mro__ if _package(base) in frameworks)


def keras_version_of(cls: type) -> int | None:
    """2 or 3 for a class that descends from one of Keras, else None."""
    for base in cls.__mro__:
        if _package(base) in ("keras", "tf_keras"):
            version = getattr(sys.modules[_package(base)], "__version__", "2")
            return int(version.partition(".")[0])
    return None


def is_tf_variable(value: Any) -> bool:
    return "Variable" in ancestry(value) and keras_version_of(type(value)) != 3


def is_tf_dataset(value: Any) -> bool:
    return bool(ancestry(value) & {"DatasetV2", "DistributedDatasetInterface"})


def is_optimizer(value: Any) -> bool:
    return bool(ancestry(value) & _OPTIMIZERS)


def is_symbolic(value: Any) -> bool:
    names = ancestry(value)
    is_graph_tensor = "Tensor" in names and not names & {"_EagerTensorBase", "Variable"}
    return is_graph_tensor or "KerasTensor" in names


def moves_by_config(value: Any) -> bool:
    return bool(ancestry(value) & _BY_CONFIG)


def moves_by_attributes(value: Any) -> bool:
    return bool(ancestry(value) & {*_BY_ATTRIBUTES, "Variable", "KerasVariable"})


def variable_key(variable: Any) -> str:
    """What optimizers file a variable's state under. It differs from process to process."""
    return str(variable._unique_id)


def reduce_helper(value: Any) -> Any:
    """The pickle recipe for the frameworks' containers and tables, or NotImplemented."""
    cls = type(value)
    names = ancestry(value)
    if cls.__name__ in _TF_WRAPPERS:
        items = value.__wrapped__ if cls.__name__ == "_TupleWrapper" else value
        return cls, (items if items is not value else _TF_WRAPPERS[cls.__name__](value),)
    if cls.__name__ in _KERAS_WRAPPERS:
        return cls, (_KERAS_WRAPPERS[cls.__name__](value),), vars(value)
    if "StrategyBase" in names:
        return sys.modules["tensorflow"].distribute.get_strategy, ()
    if "ContextValueCache" in names:
        return cls, (value.default_factory,)
    if "DynamicBackend" in names:
        return cls, (value._backend,)
    if "AutoCastVariable" in names:
        return sys.modules[cls.__module__].create_autocast_variable, (value._variable,)
    if "StaticHashTable" in names:
        initializer = value._initializer
        if "TextFileInitializer" in ancestry(initializer):
            # The file may not exist at the other end.
            initializer = sys.modules["tensorflow"].lookup.KeyValueTensorInitializer(
                *value.export()
            )
        return cls, (initializer, value.default_value)
    if "MutableHashTable" in names:
        return _filled_table, (cls, value._default_value, *value.export())
    return NotImplemented


def _filled_table(cls: Any, default: Any, keys: Any, values: Any) -> Any:
    table = cls(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


@functools.lru_cache(maxsize=4096)
def _wrapped_methods(cls: Any) -> frozenset[str]:
    """The methods that `__new__` wraps for each instance, such as `build` and `update_state`."""
    return frozenset(name for name, value in vars(cls.__new__(cls)).items() if callable(value))


def attributes_of(obj: Any) -> tuple[dict[str, Any], list[str]]:
    """The attributes that can move, and the names of those left for `restore_attributes`."""
    local = {*_FRESH, *_CALLS, *_REBUILT, *_wrapped_methods(obj.__class__)}
    if has_graph(obj):
        local.update(_GRAPH_3 if keras_version_of(type(obj)) == 3 else _GRAPH_2)
    if "_serialized_attributes" in vars(obj):
        local.update(_SAVED_MODEL)
    state: dict[str, Any] = {
        name: None if is_symbolic(value) else value
        for name, value in vars(obj).items()
        if name not in local
    }
    if _DEPENDENCIES in state:
        kept = [entry for entry in state[_DEPENDENCIES] if entry.name not in local]
        state[_DEPENDENCIES] = kept
        state[_DEPENDENCY_NAMES] = {entry.name: entry.ref for entry in kept}
    return state, sorted(local & vars(obj).keys())


def restore_attributes(obj: Any, state: dict[str, Any], left: list[str]) -> None:
    tf = importlib.import_module("tensorflow")
    own = vars(obj)
    own.update(state)
    for name in left:
        if name in _FRESH:
            own[name] = _FRESH[name]()
        elif name in _CALLS:
            own.setdefault(name, _CALLS[name]())
        elif name in _STRATEGY:
            in_force = is_optimizer(obj) or tf.distribute.has_strategy()
            own.setdefault(name, tf.distribute.get_strategy() if in_force else None)
    if "_obj_reference_counts_dict" in left:
        own.pop("_obj_reference_counts_dict", None)
        counts = obj._obj_reference_counts
        for value in state.values():
            counts[value] = counts.get(value, 0) + 1
    if "_checkpoint" in left and "_checkpoint" not in own:
        own["_checkpoint"] = tf.train.Checkpoint(root=weakref.ref(obj))


def refresh_identities(obj: Any, keys: dict[str, str]) -> None:
    """Correct what a complete object has filed under `id()` or under `variable_key`."""
    own = vars(obj)
    tracker = own.get("_tracker")
    if tracker is not None:
        tracker.stored_ids = {
            name: {id(item) for item in store} for name, (_, store) in tracker.config.items()
        }
    if not is_optimizer(obj):
        return
    for name, value in own.items():
        if isinstance(value, dict) and any(key in keys for key in value):
            entries = {keys.get(key, key): item for key, item in value.items()}
            # One by one: TensorFlow's wrapper does not notice `clear`, and then refuses to save.
            for key in list(value):
                del value[key]
            value.update(entries)
        elif name == "_exclude_from_weight_decay":
            own[name] = [keys.get(key, key) for key in value]


class Slot(NamedTuple):
    """Stands for one output of one call in a `Graph`."""

    call: int
    output: int


class Graph(NamedTuple):
    """How a functional or sequential model calls its layers, in an order that can be replayed."""

    calls: list[tuple[Any, Any]]  # the layer, and its arguments (None for an input)
    inputs: Any
    outputs: Any


def has_graph(obj: Any) -> bool:
    return "_nodes_by_depth" in vars(obj)


def _nodes(model: Any) -> list[Any]:
    by_depth = model._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def _layer_of(node: Any) -> Any:
    return node.operation if hasattr(node, "operation") else node.layer


def _replace(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Slot) or is_symbolic(value):
        return change(value)
    if isinstance(value, dict):
        return {key: _replace(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_replace(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _tensors(value: Any) -> list[Any]:
    found: list[Any] = []
    _replace(value, found.append)
    return found


def graph_of(model: Any) -> Graph:
    is_keras_3 = keras_version_of(type(model)) == 3
    slots: dict[int, Slot] = {}

    def with_slots(value: Any) -> Any:
        return _replace(value, lambda tensor: slots[id(tensor)])

    calls = []
    for position, node in enumerate(_nodes(model)):
        if node.is_input:
            arguments = None
        elif is_keras_3:
            arguments = with_slots((node.arguments.args, node.arguments.kwargs))
        else:
            arguments = with_slots((node.call_args, node.call_kwargs))
        calls.append((_layer_of(node), arguments))
        for index, tensor in enumerate(_tensors(node.outputs)):
            slots[id(tensor)] = Slot(position, index)
    if is_keras_3:
        return Graph(calls, with_slots(model._inputs_struct), with_slots(model._outputs_struct))
    return Graph(calls, with_slots(model._nested_inputs), with_slots(model._nested_outputs))


def wire(model: Any, graph: Graph) -> None:
    """Call the layers on symbolic inputs again, and make `model` the graph that results."""
    layers = [layer for layer, _ in graph.calls]
    if has_graph(model) and _same(layers, map(_layer_of, _nodes(model))):
        return
    results: list[list[Any]] = []

    def with_tensors(value: Any) -> Any:
        return _replace(value, lambda slot: results[slot.call][slot.output])

    nodes = []
    for layer, arguments in graph.calls:
        if arguments is None:
            results.append([layer.output])
        else:
            args, kwargs = with_tensors(arguments)
            results.append(_tensors(layer(*args, **kwargs)))
            nodes.append(layer._inbound_nodes[-1])
    inputs, outputs = with_tensors(graph.inputs), with_tensors(graph.outputs)
    _make_functional(type(model))
    if keras_version_of(type(model)) == 3:
        function = sys.modules["keras"].Function(inputs, outputs)
        vars(model).update({name: getattr(function, name) for name in _GRAPH_3})
    else:
        _wire_keras_2(model, inputs, outputs, nodes)


def _same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _make_functional(cls: Any) -> None:
    """Keras changes a subclass's bases when one is first made from `inputs` and `outputs`."""
    if "Model" in _ancestry(cls) and not any(c.__name__ == "Functional" for c in cls.__mro__):
        model_class = next(
            c for c in cls.__mro__ if c.__name__ == "Model" and "keras" in _package(c)
        )
        sys.modules[model_class.__module__].inject_functional_model_class(cls)


def _wire_keras_2(model: Any, inputs: Any, outputs: Any, nodes: list[Any]) -> None:
    tracked = model._self_tracked_trackables
    model._init_graph_network(inputs, outputs)
    # `add_loss` and `add_metric` leave calls that no output depends on.
    wired = set(_nodes(model))
    aside = [node for node in nodes if node not in wired]
    if aside:
        model._insert_layers([node.layer for node in aside], aside)
    vars(model)["_self_tracked_trackables"] = tracked


def layers_within(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def build_legacy_optimizer(optimizer: Any, variables: list[Any]) -> None:
    optimizer._create_all_weights(variables)


def _saving_utils(model: Any) -> Any:
    """Keras 2's helpers for its HDF5 format, whose form of `compile` all its releases read."""
    package = next(_package(cls) for cls in type(model).__mro__ if "keras" in _package(cls))
    source = ".src" if f"{package}.src" in sys.modules else ""
    return importlib.import_module(f"{package}{source}.saving.legacy.saving_utils")


def compile_config_as_json(model: Any) -> str:
    if keras_version_of(type(model)) == 3:
        return json.dumps(model.get_compile_config())
    config = _saving_utils(model).model_metadata(model, require_config=False)["training_config"]
    config["optimizer_config"]["class_name"] = type(model.optimizer).__name__
    config["optimizer_config"]["config"].setdefault("is_legacy_optimizer", True)
    return json.dumps(config, default=lambda number: number.item())


def compile_from_json(model: Any, text: str) -> None:
    if keras_version_of(type(model)) == 3:
        model.compile_from_config(json.loads(text))
    else:
        arguments = _saving_utils(model).compile_args_from_training_config(json.loads(text))
        model.compile(**arguments)


def has_config(model: Any) -> bool:
    """Whether a subclassed model wrote `get_config`, or Keras could record its arguments."""
    written = "keras" not in type(model).get_config.__module__.partition(".")[0]
    return written or getattr(model, "_auto_config", None) is not None


pickle_by_stored_path(__name__)
