"""Points Keras's training and saving, in a worker's process, at ours.

Only a model that the ranks share is affected. Any other gets Keras's own methods.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from typing import Any, Callable

import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import keras_version_of
from glue_ray_magics.keras_state.models import is_keras_model
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.divided import losses, metrics, normalisation
from glue_ray_magics.train.keras.divided.division import Division
from glue_ray_magics.train.keras.fitting.methods import KINDS, Methods
from glue_ray_magics.train.keras.own_loops import OwnLoops
from glue_ray_magics.train.keras.strategy import gradients, loss_scaling, statistics
from glue_ray_magics.train.keras.strategy.loops import Loops
from glue_ray_magics.train.keras.strategy.server import Server
from glue_ray_magics.train.worker.host import Host

# Keras 2's options for reading a generator in parallel, which Keras 3 and `Loops` do not take.
_KERAS_2_OPTIONS = ("max_queue_size", "workers", "use_multiprocessing")
_PATH_NAMES = ("filepath", "export_dir")


class _Sharing(Enum):
    """How the ranks share a model."""

    NOT = "each rank has its own"
    PLAIN = "by `fitting`"
    MIRRORED = "by `strategy`"


class Patcher:
    """The member gives it each Keras, as a cell imports it."""

    def __init__(self, host: Host, server: Server, division: Division, loops: OwnLoops) -> None:
        self._host = host
        self._rank = host.rank
        self._server = server
        self._division = division
        self._loops = loops
        self.methods: list[Methods] = []
        self._cell_thread = threading.current_thread()
        self._own: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def patch(self, keras: Any) -> None:
        model = keras.Model
        methods = Methods(self._host, self._division, self._loops, keras)
        mirrored = Loops(self._host, self._server, keras)
        self.methods.append(methods)
        for name in KINDS:
            setattr(model, name, self._method(getattr(model, name), methods, mirrored))
        model.__init__ = self._constructor(model.__init__)
        for name in ("save", "save_weights", "export"):
            if hasattr(model, name):
                setattr(model, name, self.saver(getattr(model, name)))
        model.load_weights = self._loader(model.load_weights, position=1)
        # `tf.keras` is a second set of modules around the same functions.
        for name, module in list(sys.modules.items()):
            is_public = name.partition(".")[0] == keras.__name__ and ".src" not in name
            # That set may be imported later, and then takes them from here.
            is_source = name == "tf_keras.src.saving.saving_api" and keras.__name__ == "tf_keras"
            is_place = is_source or (is_public and name.endswith((".models", ".saving")))
            if is_place and "load_model" in vars(module):
                module.load_model = self._loader(module.load_model, position=0)  # type: ignore[attr-defined]
                module.save_model = self.saver(module.save_model)  # type: ignore[attr-defined]
        for part in (losses, metrics, normalisation):
            part.install(self._division, keras)
        gradients.fuse_in(keras)
        loss_scaling.mend(keras)

    def _constructor(self, stock: Callable[..., None]) -> Callable[..., None]:
        loops, own = self._loops, self._own

        # Keras reads this signature, and goes by the name `self`.
        @tf_private.as_written
        @functools.wraps(stock)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            if loops.cell is not None and not loops.cell.scope:
                own[id(self)] = self
            stock(self, *args, **kwargs)

        return __init__

    def _sharing(self, model: Any) -> _Sharing:
        strategy = self._server.strategy
        if not is_keras_model(model):
            return _Sharing.NOT
        if model.distribute_strategy is not strategy:
            is_shared = self._loops.cell is not None and id(model) not in self._own
            return _Sharing.PLAIN if is_shared else _Sharing.NOT
        weights = map(statistics.tf_variable, model.weights if model.built else ())
        if not all(map(strategy.extended.variable_created_in_scope, weights)):
            raise TrainingError(
                f"The model {model.name} has weights that were made outside strategy.scope(), so "
                "the ranks do not share them. Build it again in a cell without --no-scope."
            )
        return _Sharing.MIRRORED

    def _is_alone(self) -> bool:
        """Whether the other ranks may not be making the same call, as in a callback."""
        return self._rank.in_shared_call or threading.current_thread() is not self._cell_thread

    def _method(self, stock: Any, methods: Methods, mirrored: Loops) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            sharing = self._sharing(model)
            if sharing is _Sharing.MIRRORED or keras_version_of(type(model)) == 3:
                kwargs = {
                    key: value for key, value in kwargs.items() if key not in _KERAS_2_OPTIONS
                }
            if sharing is _Sharing.MIRRORED:
                return getattr(mirrored, stock.__name__)(model, *args, **kwargs)
            if tf_private.VALIDATING in kwargs:
                return stock(model, *args, **kwargs)  # as part of the fit that asks for it
            if sharing is _Sharing.PLAIN and not self._is_alone():
                return methods.run(stock, model, *args, **kwargs)
            with methods.driving(None), self._division.running(None):
                return stock(model, *args, **kwargs)

        return method

    def saver(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def save(model: Any, *args: Any, **kwargs: Any) -> Any:
            path, with_path = _path_argument(args, kwargs, 0)
            # Keras's ways of saving call each other.
            is_inner = self._rank.activity == "saving"
            sharing = _Sharing.NOT if path is None or is_inner else self._sharing(model)
            if sharing is _Sharing.NOT:
                return stock(model, *args, **kwargs)

            def write(destination: str) -> None:
                more, options = with_path(destination)
                if sharing is _Sharing.PLAIN:
                    with self._division.running(None):
                        stock(model, *more, **options)
                    return
                # Saving a mirrored model is a collective. A thread is outside the strategy's
                # scope, so the copy made there is an ordinary model, which rank 0 saves alone.
                with ThreadPoolExecutor(1) as thread:
                    copy = self._host.workspace.packer.copy
                    thread.submit(lambda: stock(copy(model), *more, **options)).result()

            return self._host.files.save(path, write, kwargs.get("overwrite", True))

        return save

    def _loader(self, stock: Callable[..., Any], position: int) -> Callable[..., Any]:
        @functools.wraps(stock)
        def load(*args: Any, **kwargs: Any) -> Any:
            path, with_path = _path_argument(args, kwargs, position)
            if path is None or self._rank.activity == "loading":
                return stock(*args, **kwargs)
            if position:
                is_shared = self._sharing(args[0]) is not _Sharing.NOT
            else:
                cell = self._loops.cell
                is_shared = tf.distribute.has_strategy() or (cell is not None and cell.scope)
            if is_shared and not self._is_alone():
                self._rank.exchange("loading a model")  # Rank 0 may still be saving it.
            args, kwargs = with_path(self._host.files.local_copy(path))
            with self._rank.doing("loading"):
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
