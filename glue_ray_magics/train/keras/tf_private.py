"""Every private name of TensorFlow and Keras that training relies on. See `required_names`.

TensorFlow is imported inside the functions: the session uses this module without it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Callable, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# What Keras hangs on a layer's output, for the loss to find.
ATTACHED = ("_keras_mask", "_keras_logits")
# The argument by which `evaluate` knows that `fit` is calling it.
VALIDATING = "_use_cached_eval_dataset"
# The method that moves a `tf.random.Generator` past the numbers of one draw.
GENERATOR_ADVANCE = "_prepare_key_counter"
DRAWS = {
    "random_uniform": "stateless_random_uniform_v2",
    "random_uniform_int": "stateless_random_uniform_int_v2",
    "random_standard_normal": "stateless_random_normal_v2",
    "truncated_normal": "stateless_truncated_normal_v2",
}
_local_readers = 0


def module_name(module: Any) -> str:
    """The name to import a module by, also for a stand-in such as `tf.keras`."""
    if hasattr(type(module), "_load"):
        getattr(module, "__path__", None)  # makes it load, and take the real module's name
    return str(module.__name__)


def shards_of(dataset: Any) -> list[tuple[int, ...]]:
    """The arguments of each `Dataset.shard` in a pipeline and, if it has any, of each `skip`."""
    shards: list[tuple[int, ...]] = []
    skips: list[tuple[int, ...]] = []
    pending = [dataset]
    while pending:
        step = pending.pop()
        kind = type(step).__name__.lstrip("_")
        if kind == "ShardDataset":
            shards.append((int(step._num_shards), int(step._index)))
        elif kind == "SkipDataset":
            skips.append((int(step._count),))
        pending += step._inputs()
    return shards and shards + skips


def _module(name: str) -> Any:
    return importlib.import_module(f"tensorflow.python.{name}")


def source_of(keras: Any) -> str:
    """The package that holds this Keras's private modules."""
    inner = f"{keras.__name__}.src"
    return inner if inner in sys.modules else str(keras.__name__)


def is_keras_3(keras: Any) -> bool:
    # Under TensorFlow 2.11 the package may have no version.
    return not getattr(keras, "__version__", "2.").startswith("2.")


def as_written(function: Function) -> Function:
    """Keeps AutoGraph from rewriting a function of ours, but not from rewriting what it calls."""
    vars(function)["autograph_info__"] = None
    return function


def run_autographed(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call it as a `tf.function` would, with `if` and `for` on tensors, also in Keras's layers."""
    contexts = _module("autograph.core.ag_ctx")
    with contexts.ControlStatusCtx(contexts.Status.ENABLED) as context:
        return _module("autograph.impl.api").tf_convert(function, context)(*args, **kwargs)


@contextlib.contextmanager
def python_call_replaced(operation: Any, results: list[Any]) -> Iterator[None]:
    """Inside this, a graph's `py_function` or `numpy_function` only returns `results`."""
    functions = _module("ops.script_ops")._py_funcs._funcs
    token = operation.get_attr("token").decode()
    stock = functions[token]

    def stand_in(*_: Any) -> Any:
        return results if len(results) > 1 else next(iter(results), None)

    if operation.type == "EagerPyFunc":
        inner, stock._func = stock._func, stand_in
    else:
        functions[token] = stand_in
    try:
        yield
    finally:
        functions[token] = stock
        if operation.type == "EagerPyFunc":
            stock._func = inner


def run_after(operation: Any, earlier: Any) -> None:
    """Add a control edge between two operations of a graph that is being traced."""
    operation._add_control_input(earlier)


def replace_input(operation: Any, position: int, tensor: Any) -> None:
    operation._update_input(position, tensor)


def let_graphs_own_their_gradients() -> None:
    """TensorFlow keeps each traced `custom_gradient` for ever, and so its graph's variables."""
    ops = _module("framework.ops")
    stock = ops.RegisterGradient.__call__

    def register(registration: Any, function: Any) -> Any:
        name, graph = registration._op_type, ops.get_default_graph()
        if not (name.startswith("CustomGradient-") and graph.building_function):
            return stock(registration, function)
        # The graph of a branch may be dropped, and be rebuilt from its definition for a gradient.
        while graph.building_function:
            graph.glue_ray_gradients = [*getattr(graph, "glue_ray_gradients", ()), function]
            graph = graph.outer_graph
        weak = weakref.proxy(function)
        stock(registration, as_written(lambda operation, *upstream: weak(operation, *upstream)))
        weakref.finalize(function, ops._gradient_registry._registry.pop, name)
        return function

    ops.RegisterGradient.__call__ = register


def call_flat(function: Any, tensors: list[Any]) -> Any:
    """Call a concrete function on plain tensors, without matching them to its signature."""
    return function._call_flat(tensors, function.captured_inputs)


def without_fused_kernels() -> Callable[[], AbstractContextManager[None]]:
    """A scope for calls of a function in which TensorFlow does not merge operations itself."""
    context = _module("eager.context").context()
    config = context.config
    config.graph_options.rewrite_options.remapping = config.graph_options.rewrite_options.OFF
    wanted = _module("eager.context").FunctionCallOptions(config_proto=config)

    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        before, context.function_call_options = context.function_call_options, wanted
        try:
            yield
        finally:
            context.function_call_options = before

    return scope


def must_compile(function: Any) -> bool:
    """Whether a `tf.function` was made with `jit_compile=True`."""
    return bool(function._jit_compile)


def run_python_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Trace a `tf.function`'s code into the present graph."""
    if function._autograph:
        return run_autographed(function.python_function, *args, **kwargs)
    return function.python_function(*args, **kwargs)


def plain_variable(options: dict[str, Any]) -> Any:
    """The variable that `tf.function` makes of a creator's options in eager mode."""
    kept = ("initial_value", "trainable", "caching_device", "name", "dtype", "constraint")
    cls = _module("ops.resource_variable_ops").ResourceVariable
    return cls(**{name: options.get(name) for name in kept})


def stateless_draws() -> list[tuple[Any, str]]:
    """The operations under all random numbers that are drawn from a seed or a `Generator`."""
    return [(_module("ops.gen_stateless_random_ops_v2"), name) for name in DRAWS.values()]


def stateful_draws() -> list[tuple[Any, str, Any]]:
    """The operations that keep their own state, each with the one that takes it as an input."""
    stateless = _module("ops.gen_stateless_random_ops_v2")
    module = _module("ops.gen_random_ops")
    return [(module, name, getattr(stateless, other)) for name, other in DRAWS.items()]


def seed_generators() -> list[Any]:
    """The `random.Random` objects that give this thread's seeded operations and layers a seed."""
    found = [getattr(_module("eager.context").context(), "_rng", None)]
    for name in ("tf_keras.src.backend", "keras.backend"):
        holder = vars(sys.modules[name]).get("_SEED_GENERATOR") if name in sys.modules else None
        found.append(getattr(holder, "generator", None))
    return [generator for generator in found if generator is not None]


def mask_weigher(keras: Any) -> tuple[Any, str]:
    """The function that turns a mask into a loss's weights, as its module and its name."""
    if is_keras_3(keras):
        return sys.modules["keras.src.losses.loss"], "apply_mask"
    return sys.modules[f"{source_of(keras)}.utils.losses_utils"], "apply_valid_mask"


def moments_method(keras: Any) -> tuple[type, str]:
    """Where batch normalisation takes its statistics, as a class and a name."""
    classes = keras.layers.BatchNormalization.__mro__
    return next(cls for cls in classes if "_moments" in vars(cls)), "_moments"


def wrapped_function(metric: Any) -> Any:
    """The function whose mean a metric keeps, if it is of that kind."""
    return vars(metric).get("_fn")


def compiled_metrics(model: Any) -> list[Any]:
    """As they were given to `compile`."""
    import tensorflow as tf

    container = vars(model).get("_compile_metrics") or vars(model).get("compiled_metrics")
    given = container and [container._user_metrics, container._user_weighted_metrics]
    return list(tf.nest.flatten(given))


def steps_per_execution(model: Any) -> int:
    count = vars(model).get("steps_per_execution", vars(model).get("_steps_per_execution"))
    return 1 if count is None else int(count)


@contextlib.contextmanager
def late_collectives() -> Iterator[None]:
    """Lets a strategy start in a process that has used TensorFlow already.

    TensorFlow refuses, since the variables and pipelines made so far stop working. The session
    sends those again.
    """
    context = importlib.import_module("tensorflow.python.eager.context").context()
    stock = context.configure_collective_ops

    def configure(*args: Any, **kwargs: Any) -> None:
        handle, context._context_handle = context._context_handle, None
        try:
            stock(*args, **kwargs)
        finally:
            context._context_handle = handle

    context.configure_collective_ops = configure
    try:
        yield
    finally:
        del context.configure_collective_ops
    # It remembers what `tf.device("CPU")` meant before the devices were renamed.
    _module("eager.context")._device_parsing_cache.clear()
    if "keras.src.backend.common.global_state" in sys.modules:
        state = sys.modules["keras.src.backend.common.global_state"]
        state.set_global_attribute("global_seed_generator", None)


@contextlib.contextmanager
def local_reads() -> Iterator[None]:
    """Read metrics and other on-read variables from this worker alone, without a collective.

    It holds for the whole process, because each replica is traced in a thread of its own.
    """
    global _local_readers
    _patch_on_read_variables()
    _local_readers += 1
    try:
        yield
    finally:
        _local_readers -= 1


@functools.cache
def _patch_on_read_variables() -> None:
    import tensorflow as tf

    cls = importlib.import_module("tensorflow.python.distribute.values").SyncOnReadVariable
    across_workers = cls._get_cross_replica

    def read(variable: Any) -> Any:
        if not _local_readers:
            return across_workers(variable)
        if variable.aggregation == tf.VariableAggregation.SUM:
            return tf.add_n([part.read_value() for part in variable.values])
        return variable.values[0].read_value()

    cls._get_cross_replica = read


def let_mirrored_variables_be_numbers() -> None:
    """`float(optimizer.learning_rate)` works in one process, so it should in a group too."""
    cls = importlib.import_module("tensorflow.python.distribute.values").DistributedVariable
    cls.__int__ = lambda variable: int(variable.numpy())
    cls.__float__ = lambda variable: float(variable.numpy())


def compiled_loss(model: Any) -> Any:
    """An object that `compile` replaces each time."""
    return vars(model).get("_compile_loss", vars(model).get("compiled_loss"))


def check_compiled(model: Any, method: str) -> None:
    if not (vars(model).get("_is_compiled") or vars(model).get("compiled")):
        raise RuntimeError(f"You must call compile() before calling {method}().")


def train_counter(model: Any) -> Any:
    """The variable that Keras 2's TensorBoard callback takes as its step; None on Keras 3."""
    return vars(model).get("_train_counter")


@contextlib.contextmanager
def trainable_as_compiled(model: Any) -> Iterator[None]:
    """Keras trains the layers that were trainable at `compile`, whatever was set since."""
    compiled = vars(model).get("_compiled_trainable_state") or {}
    changed = {layer: layer.trainable for layer, was in compiled.items() if layer.trainable != was}
    for layer, now in changed.items():
        layer._trainable = not now
    try:
        yield
    finally:
        for layer, now in changed.items():
            layer._trainable = now


def gradient_entry_points(keras: Any) -> list[tuple[type, str]]:
    """The methods through which gradients enter the optimizers of this Keras."""
    if keras.__version__.startswith("3."):
        return [
            (keras.optimizers.Optimizer, "apply"),
            (keras.optimizers.LossScaleOptimizer, "apply"),
        ]
    if keras.__name__ == "keras":  # Up to 2.12, its public names are only in `tf.keras`.
        keras = importlib.import_module("tensorflow").keras
    return [
        (keras.optimizers.Optimizer, "aggregate_gradients"),
        (keras.optimizers.legacy.Optimizer, "_aggregate_gradients"),
    ]


def keras_3_loss_module(keras: Any) -> Any:
    """Holds `reduce_values` and `scale_loss_for_distribution`. None for Keras 2."""
    return sys.modules["keras.src.losses.loss"] if is_keras_3(keras) else None


@contextlib.contextmanager
def without_merge_calls(strategy: Any) -> Iterator[None]:
    """Have each replica update its own variables, which it may then do inside a `tf.cond`."""
    strategy.extended._use_merge_call = lambda: False
    try:
        yield
    finally:
        del strategy.extended._use_merge_call


# Where Keras 3 sums gradients itself, one at a time and only after clipping them.
KERAS_3_ALL_REDUCE = "_all_reduce_sum_gradients"


def is_in_collective(filenames: list[str]) -> bool:
    """Whether a stack, given by its files, is blocked in one of TensorFlow's eager collectives."""
    return any(name.endswith("gen_collective_ops.py") for name in filenames[-3:])


def is_in_graph(filenames: list[str]) -> bool:
    """Whether a stack is running a `tf.function`, which may be waiting in a collective."""
    return len(filenames) > 3 and (
        filenames[-1].endswith("eager/execute.py") and "function" in "".join(filenames[-5:])
    )
