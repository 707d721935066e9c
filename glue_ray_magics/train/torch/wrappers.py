"""Cells that distribute for themselves, with `DistributedDataParallel` or a library built on it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from glue_ray_magics.train.core.messages import Cell
from glue_ray_magics.train.torch import pickling
from glue_ray_magics.train.torch.division import Division, uncompiled

_UNDIVIDED = (
    "Nothing was divided: backward() ran outside a loop over shard(...) and outside "
    "DistributedDataParallel, so each worker is doing all the work, and rank 0's result comes "
    "back. To share it, loop over shard(loader)."
)
_PER_DEVICE = (
    "This loader's batch size counts per worker: with {} rows on each of {}, the global batch is "
    "{}. Loop over shard(loader) instead for one process's batches."
)
_BY_HAND = {"all_reduce", "fully_shard", "FullyShardedDataParallel", "FSDP"}
# One that has no optimizer is taken to be training, and not a look at a gradient, after this many.
_LOOSE_CALLS = 10


class Wrappers:
    """Watches what trains outside loops over `shard(...)`. The member tells it of each cell."""

    def __init__(self, division: Division) -> None:
        self._division = division
        self._rank = division.host.rank
        self.start_cell(None)

    def start_cell(self, cell: Cell | None) -> None:
        self._is_watching = cell is not None and cell.scope and self._rank.size > 1
        self.is_in_use = cell is not None and bool(cell.usage.words & _BY_HAND)
        self._loose_calls = 0
        self._batch_size: int | None = None
        self._step: contextlib.ExitStack | None = None

    def install(self) -> None:
        parallel, loader = torch.nn.parallel.DistributedDataParallel, torch.utils.data.DataLoader
        forward, iterate = parallel.forward, loader.__iter__

        @functools.wraps(forward)
        def watched_forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            uncompiled(self._before_forward)(wrapper)
            return forward(wrapper, *args, **kwargs)

        @functools.wraps(iterate)
        def watched_iterate(each: Any) -> Any:
            self._batch_size = each.batch_size or getattr(each.batch_sampler, "batch_size", None)
            if getattr(each.batch_sampler, "split_batches", False):  # Accelerate's global batches
                self._batch_size = None
            return iterate(each)

        parallel.forward, loader.__iter__ = watched_forward, watched_iterate
        register_optimizer_step_post_hook(self._after_update)

    def _before_forward(self, wrapper: Any) -> None:
        if (step := self._division.step) is not None:
            step.wrapped.update(map(id, wrapper.parameters()))
        elif self._is_watching and torch.is_grad_enabled():
            self.is_in_use = True
            self._tell_of_batch()
            if self._step is None:  # A stop then halts all ranks after the same update.
                step_begun = contextlib.ExitStack()
                step_begun.enter_context(self._rank.gate.step())
                self._step = step_begun

    def _tell_of_batch(self) -> None:
        rows, self._batch_size, size = self._batch_size, None, self._rank.size
        if rows is not None and not self._rank.count(_PER_DEVICE):
            self._rank.say_once(_PER_DEVICE.format(rows, size, rows * size))

    def note_loose_backward(self) -> None:
        self._loose_calls += 1
        if self._loose_calls == _LOOSE_CALLS:
            self._tell_if_undivided()

    def _after_update(self, optimizer: Any, *_: object) -> None:
        if self._loose_calls and self._is_watching:
            if any(map(pickling.is_divided, optimizer.param_groups[0]["params"])):
                self.is_in_use = True
                self._tell_of_batch()
            self._tell_if_undivided()
        step, self._step = self._step, None
        if step is not None:
            step.close()

    def _tell_if_undivided(self) -> None:
        if self._is_watching and not self.is_in_use:
            self._rank.say_once(_UNDIVIDED)
