"""A model's `train_step`, `test_step` or `predict_step`, traced to run on any part of a batch."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import STEP_CACHE, ancestry, keras_version_of
from glue_ray_magics.train.data import batches
from glue_ray_magics.train.keras import inputs, tf_private
from glue_ray_magics.train.keras.divided import exchanges, noise, xla
from glue_ray_magics.train.keras.divided.division import Division
from glue_ray_magics.train.keras.divided.losses import is_from_keras
from glue_ray_magics.train.keras.divided.trace import Trace, Traits
from glue_ray_magics.train.keras.fitting import new_variables, static_rows
from glue_ray_magics.train.keras.fitting.orders import Form, Kind
from glue_ray_magics.train.keras.own_loops import OwnLoops

# Random operations that keep their state out of the check's reach.
_UNREPEATABLE = {"Multinomial", "RandomShuffle", "RandomGamma", "RandomPoissonV2"}
_UNREPEATABLE |= {"ParameterizedTruncatedNormal", "SampleDistortedBoundingBoxV2"}


def steps_of(model: Any) -> dict[str, Step]:
    """The steps traced for a model, by key. They go with it, and do not travel."""
    steps: dict[str, Step] = vars(model).get(STEP_CACHE) or {}
    vars(model)[STEP_CACHE] = steps
    return steps


def method_of(model: Any, kind: Kind) -> Any:
    return getattr(model, f"{kind.value}_step")


def _trace_step(model: Any, kind: Kind, data: Any) -> Any:
    with new_variables.initialised_after_an_error():
        if keras_version_of(type(model)) == 3:  # Only Keras 2 applies AutoGraph to a step.
            return tf.autograph.experimental.do_not_convert(method_of(model, kind))(data)
        return tf_private.run_autographed(method_of(model, kind), data)


class Step:
    """Every rank traces one at the leader's order."""

    def __init__(
        self, model: Any, form: Form, division: Division, loops: OwnLoops, has_own_code: bool
    ) -> None:
        self._division = division
        self._specs = [inputs.spec_of(layout) for layout in form.layouts]
        first_rows = form.first_rows if keras_version_of(type(model)) == 3 else None
        optimizer = getattr(model, "optimizer", None)
        self.scales_loss = "LossScale" in "".join(ancestry(optimizer))
        # Keras 3, a loss scale or a user's code may act otherwise once its variables exist.
        has_plain_optimizer = is_from_keras(type(optimizer)) and not self.scales_loss
        hides = not has_own_code and first_rows is None and has_plain_optimizer
        hidden: list[Any] = []
        traits = Traits(first_rows, self.scales_loss, not has_own_code)
        compiles = xla.is_asked_for(model)

        def run(*arrays: Any) -> Any:
            scope = new_variables.hidden(hidden) if hides else contextlib.nullcontext()
            with (
                scope,
                xla.scope(division, compiles),
                division.tracing(Trace(division, arrays[0], traits)),
            ):
                return _trace_step(model, form.kind, nested(form.nesting, list(arrays)))

        with loops.stepping(model), static_rows.readers() as self.static_readers:
            self._trace(run)
            # One process traces again after making variables, and each trace takes new seeds.
            if hidden and (self.has_noise or self.unrepeatable_operation):
                self._trace(run)
        self.is_keras_own = not has_own_code and not any(map(_calls_python, self._operations))
        executor = "SINGLE_THREADED_EXECUTOR" if self._suits_one_thread() else None
        self._options: Callable[[], Any]
        self._options = functools.partial(tf.experimental.function_executor_type, executor)
        if compiles:  # A merged operation loses its mark for XLA.
            self._options = tf_private.without_fused_kernels()
        self._is_dense = not any(layout.kind for layout in form.layouts)
        by_handle = {id(variable.handle): variable for variable in self._function.variables}
        by_handle.pop(id(division.span.handle), None)
        # In the order of their first use, which is the same on every rank.
        used = map(id, self._function.captured_inputs)
        self.variables = [by_handle[handle] for handle in used if handle in by_handle]

    def _trace(self, run: Callable[..., Any]) -> None:
        self._function = tf.function(run, autograph=False).get_concrete_function(*self._specs)
        self._operations = self._function.graph.get_operations()

    def _suits_one_thread(self) -> bool:
        """With one core, handing operations to other threads only costs time."""
        has_one_core = os.environ.get("TF_NUM_INTRAOP_THREADS") == "1"
        # That executor cannot run all that a branch, a loop or a user's code may hold.
        is_flat = not any(map(_calls_a_function, self._operations))
        is_plain = self.is_keras_own and is_flat
        return has_one_core and is_plain and not tf.config.list_logical_devices("GPU")

    def run(self, arrays: list[Any], counts: list[int] | None, in_blocks: bool = False) -> Any:
        """With no `counts`, the arrays are the whole batch."""
        with self._division.for_a_step(counts, in_blocks), self._options():
            tensors = list(map(inputs.as_tensor, arrays, self._specs))
            if self._is_dense:
                return tf_private.call_flat(self._function, tensors)
            return self._function(*tensors)

    @property
    def unrepeatable_operation(self) -> str | None:
        return next((each.type for each in self._operations if each.type in _UNREPEATABLE), None)

    @property
    def has_noise(self) -> bool:
        return any(map(noise.is_draw, self._operations))

    @property
    def is_coarse(self) -> bool:
        """Whether it computes with less than single precision, as a GPU's matrix units may."""
        casts = {each.outputs[0].dtype for each in self._operations if each.type == "Cast"}
        return bool(casts & {tf.float16, tf.bfloat16} or tf.config.list_logical_devices("GPU"))

    @contextlib.contextmanager
    def without_side_effects(self) -> Iterator[None]:
        """Skips the step's calls into Python whose results it does not use, such as a logger's."""
        with contextlib.ExitStack() as stack:
            for each in self._operations:
                if _calls_python(each) and not any(output.consumers() for output in each.outputs):
                    zeros = [np.zeros((), output.dtype.as_numpy_dtype) for output in each.outputs]
                    stack.enter_context(tf_private.python_call_replaced(each, zeros))
            yield


def _calls_python(operation: Any) -> bool:
    is_ours = exchanges.OPERATION_NAME in operation.name
    return operation.type in ("PyFunc", "EagerPyFunc") and not is_ours


def _calls_a_function(operation: Any) -> bool:
    return bool(operation.type.endswith(("If", "While", "Case", "Call")))


def flattened(data: Any) -> tuple[Any, list[Any]]:
    """A batch's nesting, with True for each array and None where it has None; and its arrays."""
    leaves = [
        None if isinstance(leaf, tf.experimental.Optional) else leaf
        for leaf in tf.nest.flatten(data)
    ]
    nesting = tf.nest.pack_sequence_as(data, [leaf is not None or None for leaf in leaves])
    arrays = [leaf for leaf in leaves if leaf is not None]
    return nesting, [a if batches.special_kind(a) else inputs.as_array(a) for a in arrays]


def nested(nesting: Any, arrays: list[Any]) -> Any:
    rest = iter(arrays)
    return tf.nest.map_structure(lambda place: next(rest) if place else None, nesting)


def run_whole(model: Any, kind: Kind, loops: OwnLoops) -> Any:
    """The step as Keras would run it in one process, for one that cannot be traced in parts."""

    def run(data: Any) -> Any:
        with loops.stepping(model):
            if model.run_eagerly:
                return method_of(model, kind)(data)
            return _trace_step(model, kind, data)

    if model.run_eagerly:
        return run
    compiles = xla.is_asked_for(model) or None
    return tf.function(run, autograph=False, reduce_retracing=True, jit_compile=compiles)
