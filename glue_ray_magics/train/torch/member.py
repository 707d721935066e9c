"""PyTorch as it runs on one worker."""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from glue_ray_magics.train.core.framework import Member
from glue_ray_magics.train.core.messages import Cell, Wait
from glue_ray_magics.train.data.shards import Shard
from glue_ray_magics.train.data.sources import Convert, Source
from glue_ray_magics.train.torch import empty_parts, lightning_setup, losses, normalisation
from glue_ray_magics.train.torch.division import Division
from glue_ray_magics.train.torch.files import Files
from glue_ray_magics.train.torch.framework import TorchFramework
from glue_ray_magics.train.torch.loaders import LoaderSource
from glue_ray_magics.train.torch.loops import Loops
from glue_ray_magics.train.torch.process_group import ProcessGroup
from glue_ray_magics.train.torch.wrappers import Wrappers
from glue_ray_magics.train.worker.host import Host

_ECHOES = ("Connection closed by peer", "Connection reset by peer", "remote process exited")
_COLLECTIVES = os.path.join("torch", "distributed", "")
_IN_A_WRAPPERS_STEP = tuple(os.path.join("torch", name, "") for name in ("autograd", "nn/parallel"))


class TorchMember(Member):
    """Made by `TorchFramework.join`, when a cell imports PyTorch."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._group = ProcessGroup(host)
        self._division = Division(host)
        self._wrappers = Wrappers(self._division)
        self._files = Files(host)
        self._cell: Cell | None = None
        self._loops: Loops | None = None
        self._had_no_rows = False
        self._has_complained = False

    def imported(self, module: ModuleType) -> None:
        # Python looks there last, so a notebook's own `device` wins, and this one never travels.
        vars(builtins)["device"] = self._group.device
        self._group.accept_calls()
        self._wrappers.install()
        self._files.install()
        losses.install(self._division)
        normalisation.install(self._division)
        lightning_setup.install(lambda: self._group.is_ready and "WORLD_SIZE" in os.environ)
        self._patch_autograd()
        gc.freeze()  # A full collection over PyTorch's modules would hold up every rank.

    def _patch_autograd(self) -> None:
        backward, grad = torch.autograd.backward, torch.autograd.grad

        @functools.wraps(backward)
        def combining_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            run = functools.partial(backward, tensors, *args, **kwargs)
            if self._loops is None or (step := self._division.step) is None:
                self._wrappers.note_loose_backward()
                run()
            else:
                self._loops.gradients.backward(step, _listed(tensors), run)

        @functools.wraps(grad)
        def watched_grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if self._loops is not None and self._division.steps and self._host.rank.size > 1:
                inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
                self._loops.gradients.note_grad_call(_listed(inputs))
            return grad(outputs, inputs, *args, **kwargs)

        torch.autograd.backward, torch.autograd.grad = combining_backward, watched_grad

    @staticmethod
    def _wants_group(cell: Cell) -> bool:
        return TorchFramework.name in cell.joined and cell.scope

    @contextlib.contextmanager
    def receiving(self, cell: Cell) -> Iterator[None]:
        if self._wants_group(cell):
            self._group.open()
        elif not cell.scope and self._group.is_ready:
            self._group.close()
        # Lightning reads its rank as it is imported, which rebuilding a value may do.
        with self._group.variables(self._wants_group(cell)):
            yield

    @contextlib.contextmanager
    def running(self, cell: Cell) -> Iterator[None]:
        self._cell, self._had_no_rows = cell, False
        self._group.accepts_calls = cell.scope
        self._files.words = cell.usage.words if cell.scope else None
        self._wrappers.start_cell(cell)
        if self._wants_group(cell):
            self._complain_of_gpus()
        try:
            with self._group.variables(self._wants_group(cell)):
                yield
            if self._loops is not None:
                self._loops.close()
        finally:
            if self._loops is not None:
                self._loops.abandon()
                self._had_no_rows = self._loops.had_no_rows
            self._cell = self._loops = self._files.words = None
            self._division.steps.clear()
            self._wrappers.start_cell(None)

    def _complain_of_gpus(self) -> None:
        if self._host.place.gpus and self._group.device.type == "cpu" and not self._has_complained:
            self._has_complained = True
            cause = (
                "it finds no NVIDIA driver, or one that is too old. Check `nvidia-smi` on its node"
                if torch.backends.cuda.is_built()
                else "it was built for CPUs alone. Install a CUDA build: pip install torch"
            )
            # As output, since the session shows a line that all ranks print only once.
            print(
                f"This cell trains on CPUs: the worker holds a GPU that PyTorch "
                f"{torch.__version__} cannot use, because {cause}. With --gpus 0, the workers "
                "leave the GPUs alone.",
                file=sys.stderr,
            )

    def source_of(
        self, data: Any, batch_size: int | None, convert: Convert | None
    ) -> Source | None:
        kinds = torch.utils.data.DataLoader, torch.utils.data.Dataset
        is_ours = isinstance(data, kinds) and convert is None
        return LoaderSource(data, batch_size) if is_ours else None

    def loop_over(self, shard: Shard) -> Iterator[Any] | None:
        cell = self._cell
        if cell is None or not cell.scope or "GradientTape" in cell.usage.words:
            return None
        if not (self._wants_group(cell) or isinstance(shard.source, LoaderSource)):
            return None
        self._loops = self._loops or Loops(self._division, self._group, cell)
        return self._loops.begin(shard)

    def before_exchange(self, purpose: str) -> None:
        if self._division.steps:  # A rank may be waiting there, with a loss that only it computes.
            self._division.meet(purpose)

    def is_usable(self) -> bool:
        self._group.close()  # It may hold half an exchange. The next cell makes another.
        return True

    def wait_in(self, filenames: list[str]) -> Wait | None:
        if filenames and _COLLECTIVES in filenames[-1]:
            return Wait.PEERS
        is_in_step = filenames and any(part in filenames[-1] for part in _IN_A_WRAPPERS_STEP)
        return Wait.STEP if is_in_step and self._wrappers.is_in_use else None

    def spins_while_waiting(self) -> bool:
        return self._group.uses_nccl

    def is_echo(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError) and any(text in str(error) for text in _ECHOES)

    def hint(self, error: BaseException) -> str | None:
        return empty_parts.HINT if self._had_no_rows else None


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]
