"""Every private name of TensorFlow and Keras that training relies on.

TensorFlow is imported inside the functions: the session uses this module without it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

_local_readers = 0


def module_name(module: Any) -> str:
    """The name to import a module by, also for a stand-in such as `tf.keras`."""
    if hasattr(type(module), "_load"):
        getattr(module, "__path__", None)  # makes it load, and take the real module's name
    return str(module.__name__)


def is_sharded_by_hand(dataset: Any) -> bool:
    """Whether `Dataset.shard` is among the steps of a pipeline."""
    pending = [dataset]
    while pending:
        step = pending.pop()
        if type(step).__name__.lstrip("_") == "ShardDataset":
            return True
        pending += step._inputs()
    return False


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
    """Holds `reduce_values` and `scale_loss_for_distribution`. None for a Keras without them."""
    module = sys.modules.get(f"{keras.__name__}.src.losses.loss")
    return module if hasattr(module, "scale_loss_for_distribution") else None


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
