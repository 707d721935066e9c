"""Keras on TensorFlow, as a `Framework`. Importing this imports neither."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from glue_ray_magics.common.registry import Registry
from glue_ray_magics.keras_state import keras_private, pickling
from glue_ray_magics.train.core.framework import Framework, Member, Reducer
from glue_ray_magics.train.core.names import Usage
from glue_ray_magics.train.core.settings import Setting
from glue_ray_magics.train.keras import (
    custom_objects,
    other_backends,
    pipelines,
    process_state,
    shuffles,
    tf_private,
)

if TYPE_CHECKING:
    from glue_ray_magics.train.worker.host import Host

# The mode of a cell that gets a real MultiWorkerMirroredStrategy.
STRATEGY = "strategy"
_STRATEGY_WORDS = {"distribute", "compute_average_loss", "scale_regularization_loss", "TF_CONFIG"}


class KerasFramework(Framework):
    """Keras 2 and Keras 3."""

    name = "keras"
    modules = ("tensorflow", "keras", "tf_keras")
    names = ("strategy",)

    def join(self, host: Host) -> Member:
        if not importlib.util.find_spec("tensorflow"):
            return other_backends.WithoutTensorFlow()
        from glue_ray_magics.train.keras.member import KerasMember

        return KerasMember(host)

    def reducer(self, registry: Registry) -> Reducer:
        return _Reducer(registry)

    def value_of(self, variable: Any) -> Any:
        return pickling.local_value(variable) if keras_private.is_tf_variable(variable) else None

    def unpacking(
        self, values: dict[str, Any], registry: Registry, in_place: bool
    ) -> AbstractContextManager[object]:
        return pickling.unpickling(values, registry, in_place)

    def settings(self) -> list[Setting]:
        return [*process_state.settings(), shuffles.setting()]

    def registrations(self) -> dict[str, object]:
        return custom_objects.registrations()

    def worker_environment(self) -> dict[str, str]:
        """Makes a worker's `tf.keras` the session's."""
        legacy = os.environ.get("TF_USE_LEGACY_KERAS", "0")
        if "tensorflow" in sys.modules:
            # The variable may have changed since TensorFlow read it.
            # Without tf-keras, `import keras` still works. A second try at `tf.keras` recurses.
            with contextlib.suppress(ImportError, RecursionError):
                home = sys.modules["tensorflow"].keras.Model.__module__
                legacy = str(int(home.startswith("tf_keras")))
        return {"TF_USE_LEGACY_KERAS": legacy}

    def share_gpus(self) -> None:
        # TensorFlow would take nearly all the memory of every GPU that it sees, at its first use.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

    def prepare_process(self, threads: int) -> None:
        self.share_gpus()
        os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

    def mode_for(self, usage: Usage) -> str | None:
        wanted = "strategy" in usage.reads or usage.words & _STRATEGY_WORDS
        return STRATEGY if wanted and importlib.util.find_spec("tensorflow") else None


class _Reducer(Reducer):
    """Adds `tf.data` pipelines and TensorFlow's lazy modules to what `keras_state` can pickle."""

    def __init__(self, registry: Registry) -> None:
        super().__init__()
        self._recipes = pickling.Recipes(registry)
        self.variables = self._recipes.variables

    def reduce(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:
            return importlib.import_module, (tf_private.module_name(obj),)
        if other_backends.owns(obj):
            return NotImplemented
        # Starting a strategy renames the devices that these were made on.
        self.met_device |= bool(keras_private.ancestry(obj) & {"DatasetV2", "EagerTensor"})
        if "DatasetV2" in keras_private.ancestry(obj):
            parts = pipelines.portable(obj)
            self.met_state |= parts.has_resources
            self.met_input |= parts.has_resources or bool(parts.callables)
            return pipelines.rebuild, (parts, obj.element_spec)
        if "_GeneratorState" in keras_private.ancestry(obj):
            return pipelines.reduce_generator_state(obj)
        recipe = self._recipes.reduce(obj)
        self.met_state |= self._recipes.met_state
        return recipe
