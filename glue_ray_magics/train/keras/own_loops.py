"""A cell's own training loop, with a `GradientTape`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import CodeType
from typing import Any

import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import ancestry
from glue_ray_magics.train.core.messages import Cell
from glue_ray_magics.train.keras import variables
from glue_ray_magics.train.keras.divided import gradients
from glue_ray_magics.train.keras.divided.division import Code, Division
from glue_ray_magics.train.worker.host import Host
from glue_ray_magics.train.worker.plain_state import functions_within

_UNDIVIDED = (
    "Nothing was divided: each worker runs this GradientTape loop by itself, and rank 0's result "
    "comes back. To share the work, loop over shard(data, batch_size=N)."
)
_AVERAGED = (
    "This loop's gradients are averaged over the workers, by rows. That gives one process's result "
    "if the loss is a mean over rows or a Keras loss object. Keras's metrics and losses cover the "
    "whole batch; any other value that the loop computes is each rank's own."
)
_SUMMED = "This code divides by world_size, so its gradients are summed over the workers."
_APART = (
    "The ranks' weights differ after this loop, so the result is not one process's. Rank 0's come "
    "back. Take gradients with a GradientTape inside the loop, in functions first called there."
)


class OwnLoops:
    """The member tells it of cells and of loops over `shard(...)`, and tapes of their gradients."""

    def __init__(self, host: Host, division: Division) -> None:
        self._host = host
        self._division = division
        self.cell: Cell | None = None  # None in a cell that uses a strategy
        self._step_sums = False

    def _shares(self) -> bool:
        return self.cell is not None and self.cell.scope and self._host.rank.size > 1

    @contextlib.contextmanager
    def stepping(self, model: Any) -> Iterator[None]:
        """Around a model's step, which may divide by `world_size` as a loop may."""
        namespace = self._host.workspace.namespace
        self._step_sums = any(
            gradients.divides_by_world_size(function.__code__)
            for name in ("train_step", "compute_loss")
            for function in functions_within(_plain_function(getattr(model, name, None)), namespace)
        )
        try:
            yield
        finally:
            self._step_sums = False

    def gradient_factor(self, caller: CodeType) -> float:
        rank, code = self._host.rank, self._division.code
        if code is None and self._shares() and not rank.in_shared_call:
            rank.say_once(_UNDIVIDED)
        if code is Code.LOOP:
            rank.say_once(_AVERAGED)
        if self._loop_sums(caller) if code is Code.LOOP else self._step_sums:
            rank.say_once(_SUMMED)
            return rank.size
        return 1

    def _loop_sums(self, caller: CodeType) -> bool:
        # AutoGraph runs a rewritten copy of a function, and calls the tape through its own code.
        namespace = self._host.workspace.namespace
        found: list[Any] = [
            getattr(namespace.get(name), "python_function", None) for name in self._names()
        ]
        codes = [caller, *(each.__code__ for each in found if hasattr(each, "__code__"))]
        return any("gradient" in c.co_names and gradients.divides_by_world_size(c) for c in codes)

    def _names(self) -> list[str]:
        return sorted(self.cell.usage.words) if self.cell else []

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        if not self._shares():
            yield
            return
        links, trains = self._host.links, "GradientTape" in self._names()
        links.connect()
        if trains:
            variables.synchronise(self._host, self._named_variables())
        yield
        if trains:
            found = [variable for variable in self._named_variables() if variable.trainable]
            digests = [variables.digest(variable.numpy()) for variable in found]
            if any(view != digests for view in links.gather_all("the end of a loop", digests)):
                self._host.rank.say_once(_APART)

    @contextlib.contextmanager
    def dividing(self, counts: list[int]) -> Iterator[None]:
        if not self._shares():
            yield
            return
        with self._division.of(counts), self._division.running(Code.LOOP):
            yield

    def _named_variables(self) -> list[Any]:
        """Those of the models and variables that the cell mentions, in one order on all ranks."""
        found = {}
        for name in self._names():
            value: Any = self._host.workspace.namespace.get(name)
            is_few = isinstance(value, (list, tuple, dict)) and len(value) < 1000
            for item in (
                (value.values() if isinstance(value, dict) else value) if is_few else [value]
            ):
                if isinstance(item, tf.Variable):
                    found[id(item)] = item
                elif ancestry(item) & {"Layer", "Module"} and "Metric" not in ancestry(item):
                    with contextlib.suppress(ValueError):  # Keras 2, for a model not yet built
                        found.update({id(v): v for v in map(variables.tf_variable, item.variables)})
        return list(found.values())


def _plain_function(method: Any) -> Any:
    method = getattr(method, "python_function", method)
    return getattr(method, "__func__", method)
