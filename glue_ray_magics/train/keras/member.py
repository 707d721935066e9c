"""Keras and TensorFlow as they run on one worker."""

from __future__ import annotations

import contextlib
import gc
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from glue_ray_magics.keras_state import keras_mix
from glue_ray_magics.train.core.framework import Member
from glue_ray_magics.train.core.messages import Cell, Wait
from glue_ray_magics.train.data.sources import Convert, Source
from glue_ray_magics.train.keras import inputs, tf_private
from glue_ray_magics.train.keras.framework import STRATEGY, KerasFramework
from glue_ray_magics.train.keras.keras_patch import Patcher
from glue_ray_magics.train.keras.strategy.server import Server
from glue_ray_magics.train.worker.host import Host

_ECHOES = ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError")


class KerasMember(Member):
    """Made by `KerasFramework.join`, when a cell imports TensorFlow or either Keras."""

    def __init__(self, host: Host) -> None:
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).setLevel(logging.ERROR)
        self._server = Server(host)
        self._patcher = Patcher(host, self._server)
        self._has_strategy = False

    def imported(self, module: ModuleType) -> None:
        self._patcher.patch(module)
        # A full collection over TensorFlow's modules would hold up every rank for 0.4 seconds.
        gc.freeze()

    def receiving(self, cell: Cell) -> AbstractContextManager[object]:
        if cell.modes.get(KerasFramework.name) != STRATEGY:
            return contextlib.nullcontext()
        scope: AbstractContextManager[object] = self._server.start().scope()
        return scope

    @contextlib.contextmanager
    def running(self, cell: Cell) -> Iterator[None]:
        self._has_strategy = cell.modes.get(KerasFramework.name) == STRATEGY
        in_scope = self._has_strategy and cell.scope
        with self._server.strategy.scope() if in_scope else contextlib.nullcontext():
            yield

    def names(self) -> dict[str, Any]:
        return {"strategy": self._server.strategy}

    def source_of(
        self, data: Any, batch_size: int | None, convert: Convert | None
    ) -> Source | None:
        return inputs.stream_of(data, self._server.strategy, batch_size, convert)

    def devices(self) -> int:
        return self._server.devices if self._has_strategy else 1

    def is_usable(self) -> bool:
        return self._server.works()

    def wait_in(self, filenames: list[str]) -> Wait | None:
        if tf_private.is_in_collective(filenames):
            return Wait.PEERS
        return Wait.STEP if self._has_strategy and tf_private.is_in_graph(filenames) else None

    def is_echo(self, error: BaseException) -> bool:
        return type(error).__module__.startswith("tensorflow") and (
            type(error).__name__ in _ECHOES or "Collective ops is aborted" in str(error)
        )

    def hint(self, error: BaseException) -> str | None:
        return keras_mix.HINT if keras_mix.mixes_keras_versions(error) else None
