"""A PyTorch cell's loops over `shard(...)`."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Generator, Iterator
from typing import Any, Callable

import numpy as np
import torch

from glue_ray_magics.train.core.messages import Cell
from glue_ray_magics.train.data import batches
from glue_ray_magics.train.data.feed import Feed
from glue_ray_magics.train.data.shards import Shard
from glue_ray_magics.train.data.sources import Arrays
from glue_ray_magics.train.torch import callers, collated, loaders, torch_private
from glue_ray_magics.train.torch.division import Division, Step
from glue_ray_magics.train.torch.empty_parts import NoRows
from glue_ray_magics.train.torch.gradients import Gradients
from glue_ray_magics.train.torch.input_watch import InputWatch
from glue_ray_magics.train.torch.loaders import Part
from glue_ray_magics.train.torch.noise import Noise
from glue_ray_magics.train.torch.process_group import ProcessGroup
from glue_ray_magics.train.torch.progress import Pass, Reporter
from glue_ray_magics.train.torch.replicas import Replicas

_UNCHECKED = "Not checked that the loss is a mean or a sum over rows: {}."
_ON_CPUS = (
    "This loop trains on CPUs, though each worker holds a GPU. Move the model and each batch "
    "with .to(device). If the notebook has a `device` of its own, delete it."
)


class Loops:
    """One for each cell. It holds all that the cell's loops share."""

    def __init__(self, division: Division, group: ProcessGroup, cell: Cell) -> None:
        self._division = division
        self._host = host = division.host
        self._group = group
        self._cell = cell
        self._replicas = Replicas(division)
        self._noise = Noise(host)
        self.gradients = Gradients(division, self._replicas, group, self._noise, cell.checks)
        self.reporter = Reporter(host, cell, self._replicas)
        self._places: set[object] = set()
        # The check needs parts of unequal size, and so does the notice about a rank's own totals.
        self._split = batches.split_unevenly if cell.checks else batches.split_evenly
        self._is_over = False
        self._watching = contextlib.ExitStack()
        self._was_left = False  # whether a loop has ended with no meeting of the ranks
        self.had_no_rows = False  # in the latest step

    def begin(self, shard: Shard) -> Iterator[Any]:
        """What `iter(loader)` would do happens now, so that zipped loaders draw in their order."""
        rank = self._host.rank
        if not self._places:
            torch_private.check()
        self._host.links.connect()
        self._meet("the start of a loop")
        run = Pass(callers.place(), _length(shard), callers.planned_epochs())
        self.reporter.starting(run)
        rank.has_own_totals = rank.size > 1
        is_watched = run.place not in self._places and torch.is_grad_enabled()
        self._places.add(run.place)
        return self._run(run, self._parts(shard), is_watched)

    def _run(
        self, run: Pass, parts: Generator[Part, None, None], is_watched: bool
    ) -> Iterator[Any]:
        with contextlib.closing(parts):
            try:
                yield from self._steps(run, parts, is_watched)
            except GeneratorExit:  # The others may have failed, so this cannot wait for them.
                self._was_left = True
                if not (self._division.steps or self._is_over):
                    self._noise.leave()
                self._report_end(run)
                raise
        if not self._is_over:
            if self._noise.has_drawn():
                self._noise.tell()
            self._meet("the end of a loop")
            self._report_end(run)
            if self._division.steps:  # Another loop's step goes on.
                self._noise.part()

    def _meet(self, what: str) -> None:
        namespace, usage = self._host.workspace.namespace, self._cell.usage
        roots = {name: namespace[name] for name in (usage.words | usage.reads) & namespace.keys()}
        self._replicas.synchronise(what, {**roots, **callers.local_values()})
        self._noise.join()

    def _steps(self, run: Pass, parts: Iterator[Part], is_watched: bool) -> Iterator[Any]:
        rank = self._host.rank
        while not self._is_over:
            waiting_since = time.perf_counter()
            if (part := next(parts, None)) is None:
                return
            run.input_seconds += time.perf_counter() - waiting_since
            rows = part.counts[rank.index]
            sizes = (np.prod(each.shape) / (rows or 1) for each in collated.tensors_of(part.batch))
            trained = functools.partial(self._trained, run, sum(part.counts))
            step = Step(part.counts, rank.index, (*map(float, sizes),), trained)
            run.steps, run.samples = run.steps + 1, run.samples + sum(part.counts)
            self.had_no_rows = not rows
            with rank.gate.step(), self._division.of(step), contextlib.ExitStack() as stack:
                if not rows:
                    stack.enter_context(NoRows())
                elif is_watched and run.steps == 1:
                    self._watch(part, rows, stack)
                yield part.batch
            self.had_no_rows = False
            self._noise.stepped()
            self.reporter.stepped(run)
        raise RuntimeError("This loop over shard(...) began in an earlier cell. Start it again.")

    def _part_noise(self) -> None:
        """A lazy module draws its weights in the first step, which all ranks must do alike."""
        self._noise.part(is_postponed=self._replicas.has_lazy)

    def _watch(self, part: Part, rows: int, step: contextlib.ExitStack) -> None:
        check = self.gradients.check
        # A compiled model would be compiled once more, together with the watch.
        if check is None or self._host.rank.size == 1 or self._replicas.has_compiled:
            return
        if check.watch is None and "compile" not in self._cell.usage.words:
            check.watch = self._watching.enter_context(InputWatch())
            self._watching.callback(setattr, check, "watch", None)
            step.callback(self._watching.close)
        if check.watch is not None:
            check.watch.follow(collated.tensors_of(part.batch), rows)

    def abandon(self) -> None:
        """As the cell ends. A loop that it leaves half done must not reach into the next."""
        self._is_over = True
        self._watching.close()

    def _trained(self, run: Pass, rows: int, weights: list[Any], loss: float | None) -> None:
        if self._group.device.type == "cuda" and weights and all(each.is_cpu for each in weights):
            self._host.rank.say_once(_ON_CPUS)
        self.reporter.trained(run, weights, callers.line(), loss, rows)

    def _report_end(self, run: Pass) -> None:
        if not self._is_over and run.trains:
            self.reporter.ended(run)

    def close(self) -> None:
        """After a cell that has ended well."""
        check = self.gradients.check
        if self._host.rank.size > 1 and (check is None or check.unchecked):
            cause = "the batches are too small, or autograd does not show the loss's operations"
            self.reporter.note(_UNCHECKED.format("--no-check" if check is None else cause))
        self.reporter.close()
        if self._was_left:  # One rank may still wait there, with a loss that only it computes.
            self._host.links.close()

    def _parts(self, shard: Shard) -> Generator[Part, None, None]:
        if not isinstance(shard.source, loaders.LoaderSource):
            return self._parts_of_arrays(shard)
        loader, size = shard.source.loader(bool(shard.shuffle)), self._host.rank.size
        draw = loaders.start(self._division, loader, lambda rows: self._split(rows, size))
        return self._loaded(loader, draw)

    def _loaded(
        self, loader: Any, draw: Callable[[], Iterator[Part]]
    ) -> Generator[Part, None, None]:
        parts = draw()
        self._part_noise()
        for part in parts:
            if part.has_drawn:
                self._noise.part_python()
            # Then rank 0 alone reads, and draws as one process would.
            if loaders.is_stream(loader) or self._host.rank.size == 1:
                self._noise.mark()
            yield part

    def _parts_of_arrays(self, shard: Shard) -> Generator[Part, None, None]:
        seed = int(torch.randint(2**62, (), device="cpu")) if shard.shuffle else 0
        feed = Feed(
            shard.rank,
            shard.source,
            shard.batch_size,
            bool(shard.shuffle),
            "shard",
            seed=seed,
            split=self._split,
        )
        is_in_memory = isinstance(shard.source, Arrays)
        keeps_types = is_in_memory and any(
            isinstance(each, torch.Tensor) for each in collated.tensors_of(shard.given, depth=3)
        )
        convert = functools.partial(_as_tensor, keeps_types)
        stays = callers.converts_its_batches()
        self._part_noise()
        with feed:
            for step in feed.epoch():
                batch = step.parts[0] if stays else batches.each(convert, step.parts[0])
                yield Part(batch[0] if len(batch) == 1 else batch, step.counts)


def _length(shard: Shard) -> int | None:
    try:
        return len(shard)
    except TypeError:
        return None


def _as_tensor(keeps_type: bool, array: Any) -> Any:
    if array.dtype == object:
        return array.tolist()
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    is_converted = tensor.is_floating_point() and not keeps_type
    return tensor.to(torch.get_default_dtype()) if is_converted else tensor
