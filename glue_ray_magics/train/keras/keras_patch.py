"""Points Keras's training and saving, in a worker's process, at ours.

Only a model whose variables the ranks share is affected. Any other gets Keras's own methods.
"""

from __future__ import annotations

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, Callable

import tensorflow as tf

from glue_ray_magics.keras_state.models import is_keras_model
from glue_ray_magics.train.data import batches
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.keras import inputs, tf_private
from glue_ray_magics.train.keras.strategy import gradients, loss_scaling, statistics
from glue_ray_magics.train.keras.strategy.loops import Loops
from glue_ray_magics.train.keras.strategy.server import Server
from glue_ray_magics.train.worker.host import Host

# Keras 2's options for reading a generator in parallel; rank 0 reads ahead instead.
_IGNORED = ("max_queue_size", "workers", "use_multiprocessing")
_PATH_NAMES = ("filepath", "export_dir")


class Patcher:
    """The member gives it TensorFlow and each Keras, as a cell imports them."""

    def __init__(self, host: Host, server: Server) -> None:
        self._host = host
        self._server = server
        self._rank, self._workspace, self._files = host.rank, host.workspace, host.files

    def patch(self, module: ModuleType) -> None:
        if module is not tf:
            self._patch_keras(module)
            return
        batches.SPECIAL_ARRAYS.update(inputs.SPECIAL_ARRAYS)
        tf_private.let_mirrored_variables_be_numbers()
        tf.saved_model.save = self.saver(tf.saved_model.save)

    def _patch_keras(self, keras: Any) -> None:
        loops = Loops(self._host, self._server, keras)
        model = keras.Model
        methods: dict[str, Callable[..., Any]] = {
            "fit": loops.fit,
            "evaluate": loops.evaluate,
            "predict": loops.predict,
            "train_on_batch": functools.partial(loops.on_batch, "train"),
            "test_on_batch": functools.partial(loops.on_batch, "test"),
        }
        for name, ours in methods.items():
            setattr(model, name, self._loop(getattr(model, name), ours))
        for name in ("save", "save_weights", "export"):
            if hasattr(model, name):
                setattr(model, name, self.saver(getattr(model, name)))
        model.load_weights = self._loader(model.load_weights, position=1)
        # `tf.keras` is a second set of modules around the same functions.
        for name, module in list(sys.modules.items()):
            is_public = name.partition(".")[0] == keras.__name__ and ".src" not in name
            if is_public and name.endswith((".models", ".saving")) and "load_model" in vars(module):
                module.load_model = self._loader(module.load_model, position=0)  # type: ignore[attr-defined]
                module.save_model = self.saver(module.save_model)  # type: ignore[attr-defined]
        gradients.fuse_in(keras)
        loss_scaling.mend(keras)

    def _is_shared(self, model: Any) -> bool:
        strategy = self._server.strategy
        if not is_keras_model(model) or model.distribute_strategy is not strategy:
            return False
        weights = map(statistics.tf_variable, model.weights if model.built else ())
        if not all(map(strategy.extended.variable_created_in_scope, weights)):
            raise TrainingError(
                f"The model {model.name} has weights that were made outside strategy.scope(), so "
                "the ranks do not share them. Build it again in a cell without --no-scope."
            )
        return True

    def _loop(self, stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_shared(model):
                return stock(model, *args, **kwargs)
            return ours(model, *args, **{k: v for k, v in kwargs.items() if k not in _IGNORED})

        return method

    def saver(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def save(model: Any, *args: Any, **kwargs: Any) -> Any:
            path, with_path = _path_argument(args, kwargs, 0)
            if path is None or not self._is_shared(model):
                return stock(model, *args, **kwargs)

            def write(destination: str) -> None:
                # Saving the shared model is a collective. A thread is outside the strategy's
                # scope, so the copy made there is an ordinary model, which rank 0 saves alone.
                more, options = with_path(destination)
                with ThreadPoolExecutor(1) as thread:
                    copy = self._workspace.packer.copy
                    thread.submit(lambda: stock(copy(model), *more, **options)).result()

            return self._files.save(path, write, kwargs.get("overwrite", True))

        return save

    def _loader(self, stock: Callable[..., Any], position: int) -> Callable[..., Any]:
        @functools.wraps(stock)
        def load(*args: Any, **kwargs: Any) -> Any:
            path, with_path = _path_argument(args, kwargs, position)
            if path is None:
                return stock(*args, **kwargs)
            if self._is_shared(args[0]) if position else tf.distribute.has_strategy():
                self._rank.exchange("loading a model")  # Rank 0 may still be saving it.
            args, kwargs = with_path(self._files.local_copy(path))
            return stock(*args, **kwargs)

        return load


def _path_argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int) -> tuple[Any, Any]:
    """The path among a call's arguments, if any, and a function that puts another in its place."""
    name = next((name for name in _PATH_NAMES if name in kwargs), None)
    path = kwargs[name] if name else args[position] if len(args) > position else None

    def with_path(other: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if name:
            return args, {**kwargs, name: other}
        return (*args[:position], other, *args[position + 1 :]), kwargs

    return os.fspath(path) if isinstance(path, (str, os.PathLike)) else None, with_path
