"""Keras and TensorFlow as they run on one worker."""

from __future__ import annotations

import contextlib
import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import tensorflow as tf

from glue_ray_magics.common.private_names import MovedNameError
from glue_ray_magics.keras_state import keras_mix
from glue_ray_magics.train.core.framework import Member
from glue_ray_magics.train.core.messages import Cell, Wait
from glue_ray_magics.train.data import batches
from glue_ray_magics.train.data.sources import Convert, Source
from glue_ray_magics.train.keras import (
    empty_parts,
    gpus,
    inputs,
    other_backends,
    refusal,
    required_names,
    tf_private,
)
from glue_ray_magics.train.keras.divided import gradients, noise, normalisation, xla
from glue_ray_magics.train.keras.divided.division import Division
from glue_ray_magics.train.keras.framework import STRATEGY, KerasFramework
from glue_ray_magics.train.keras.keras_patch import Patcher
from glue_ray_magics.train.keras.own_loops import OwnLoops
from glue_ray_magics.train.keras.strategy.server import Server
from glue_ray_magics.train.worker.host import Host

_ECHOES = ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError")


class KerasMember(Member):
    """Made by `KerasFramework.join`, when a cell imports TensorFlow or either Keras."""

    def __init__(self, host: Host) -> None:
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).setLevel(logging.ERROR)
        self._gpus = host.place.gpus
        self._said: str | None = None
        self._server = Server(host)
        self._division = Division(host)
        self._loops = OwnLoops(host, self._division)
        self._patcher = Patcher(host, self._server, self._division, self._loops)
        self._has_strategy = False
        self._scope = contextlib.ExitStack()
        self._is_in_scope = False

    def _patch_tensorflow(self) -> None:
        batches.SPECIAL_ARRAYS.update(inputs.SPECIAL_ARRAYS)
        tf_private.let_mirrored_variables_be_numbers()
        tf.saved_model.save = self._patcher.saver(tf.saved_model.save)
        gradients.install(self._division, self._loops.gradient_factor)
        tf_private.let_graphs_own_their_gradients()
        empty_parts.install()
        noise.install(self._division)
        xla.install(self._division)
        normalisation.install_fused(self._division)
        reset = tf.compat.v1.reset_default_graph

        def reset_default_graph() -> None:
            # Keras's `clear_session` calls this, and the graph holds the scope that the cell is in.
            self._scope.close()
            reset()
            self._enter_scope()

        tf.compat.v1.reset_default_graph = reset_default_graph

    def _enter_scope(self) -> None:
        if self._is_in_scope:
            self._scope.enter_context(self._server.strategy.scope())

    def imported(self, module: ModuleType) -> None:
        if module.__name__ == "keras" and other_backends.backend():
            other_backends.refuse_fit(module)
            return
        try:
            required_names.check(module)
        except MovedNameError as error:
            # TensorFlow may import a Keras that the cell never uses, so only its use fails.
            refusal.refuse_use(module, str(error))
        else:
            if module is tf:
                self._patch_tensorflow()
            else:
                self._patcher.patch(module)
        # A full collection over TensorFlow's modules would hold up every rank for 0.4 seconds.
        gc.freeze()

    def receiving(self, cell: Cell) -> AbstractContextManager[object]:
        if cell.modes.get(KerasFramework.name) != STRATEGY:
            return contextlib.nullcontext()
        if self._server.strategy is None:
            self._division.forget_span()
        scope: AbstractContextManager[object] = self._server.start().scope()
        return scope

    @contextlib.contextmanager
    def running(self, cell: Cell) -> Iterator[None]:
        self._has_strategy = cell.modes.get(KerasFramework.name) == STRATEGY
        self._is_in_scope = self._has_strategy and cell.scope
        self._loops.cell = None if self._has_strategy else cell
        complaint = gpus.complaint(self._gpus, self._has_strategy)
        if complaint not in (None, self._said):
            self._said = complaint
            # As output, since the session shows a line that all ranks print only once.
            print(complaint, file=sys.stderr)
        # A loop that an earlier cell left half done must not divide this one's work.
        with self._scope, self._division.of(None), self._division.running(None):
            self._enter_scope()
            yield

    def looping(self) -> AbstractContextManager[object]:
        return self._loops.looping()

    def dividing(self, counts: list[int]) -> AbstractContextManager[object]:
        return self._loops.dividing(counts)

    def names(self) -> dict[str, Any]:
        return {"strategy": self._server.strategy}

    def source_of(
        self, data: Any, batch_size: int | None, convert: Convert | None
    ) -> Source | None:
        return inputs.stream_of(data, self._server.strategy, batch_size, convert)

    def devices(self) -> int:
        return self._server.devices if self._has_strategy else 1

    def visit(self, model: Any) -> None:
        for methods in self._patcher.methods:
            methods.visit(model)

    def is_usable(self) -> bool:
        return self._server.works()

    def wait_in(self, filenames: list[str]) -> Wait | None:
        if tf_private.is_in_collective(filenames):
            return Wait.PEERS
        return Wait.STEP if self._has_strategy and tf_private.is_in_graph(filenames) else None

    def spins_while_waiting(self) -> bool:
        return self._has_strategy and self._server.uses_nccl

    def is_echo(self, error: BaseException) -> bool:
        return type(error).__module__.startswith("tensorflow") and (
            type(error).__name__ in _ECHOES or "Collective ops is aborted" in str(error)
        )

    def hint(self, error: BaseException) -> str | None:
        if isinstance(error, ImportError):
            return refusal.missing_keras_2(error)
        return keras_mix.HINT if keras_mix.mixes_keras_versions(error) else None
