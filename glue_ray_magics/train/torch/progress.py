"""Tells the session, from rank 0, how a cell's training loops go, and gives it their models."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from glue_ray_magics.train.core import messages as m
from glue_ray_magics.train.torch import pickling
from glue_ray_magics.train.torch.replicas import Replicas
from glue_ray_magics.train.worker.host import Host


@dataclass(eq=False)
class Pass:
    """One run of a loop over `shard(...)`. If it calls `backward`, it is an epoch."""

    place: Hashable
    length: int | None
    planned_epochs: int
    began: float = field(default_factory=time.perf_counter)
    trains: bool = False
    steps: int = 0
    samples: int = 0
    input_seconds: float = 0.0
    exchanged_before: float = 0.0
    losses: dict[int, list[float]] = field(default_factory=dict)  # by line: the sum, and the rows


class Reporter:
    """One for each cell. A panel lasts for as long as one loop trains the same weights."""

    def __init__(self, host: Host, cell: m.Cell, replicas: Replicas) -> None:
        self._host = host
        self._cell = cell
        self._replicas = replicas
        self._first: Pass | None = None  # of the open panel
        self._weight: Any = None
        self._epoch = 0
        self._kept_at = time.monotonic()
        self._keeps = cell.recovery.takes_points and host.rank.is_chief

    def starting(self, run: Pass) -> None:
        """The last epoch is kept only now, when its scheduler has stepped too."""
        run.exchanged_before = self._host.links.seconds
        if self._first is not None and run.place == self._first.place:
            self._keep(f"the end of epoch {self._epoch}")

    def trained(
        self, run: Pass, weights: list[Any], line: int, loss: float | None, rows: int
    ) -> None:
        if not self._host.rank.is_chief:
            run.trains = True
            return
        if not run.trains:
            run.trains = True
            self._choose_panel(run, weights)
        if loss is not None:
            scalers = self._replicas.holders.values()
            scale = next((s.get_scale() for s in scalers if isinstance(s, torch.amp.GradScaler)), 1)
            totals = run.losses.setdefault(line, [0.0, 0.0])
            totals[:] = totals[0] + loss / scale * rows, totals[1] + rows

    def _choose_panel(self, run: Pass, weights: list[Any]) -> None:
        first = self._first
        is_same = first is not None and first.place == run.place
        is_same = is_same and any(weight is self._weight for weight in self._replicas.weights)
        if is_same and self._epoch != run.planned_epochs:
            return
        self.close()
        self._first, self._weight, self._epoch = run, next(iter(weights), None), 0
        modules = [n for n, each in self._replicas.holders.items() if self._holds_weight(each)]
        name = min(modules, key=lambda path: (":" in path, len(path)), default="loop")
        started = m.FitStarted(name, 0, run.planned_epochs, run.length, True, is_loop=True)
        self._host.rank.outbox.send(started)

    def _holds_weight(self, holder: Any) -> bool:
        weights = holder.parameters() if isinstance(holder, torch.nn.Module) else ()
        return any(weight is self._weight for weight in weights)

    def stepped(self, run: Pass) -> None:
        if run.trains and self._first is not None:
            self._host.rank.progress = self._progress(run)
            if time.monotonic() - self._kept_at > self._cell.recovery.seconds:
                self._keep(f"step {run.steps} of epoch {self._epoch + 1}")

    def note(self, text: str) -> None:
        if self._first is not None:
            self._host.rank.outbox.send(m.PanelNote(text))

    def ended(self, run: Pass) -> None:
        if run.trains and self._first is not None:
            self._host.rank.outbox.send(m.EpochEnded(self._progress(run), None))
            self._host.rank.progress = None
            self._epoch += 1

    def close(self) -> None:
        if self._first is not None:
            self._host.rank.outbox.send(m.FitEnded(stopped_early=False, snapshot=None))
        self._first = self._weight = None

    def _progress(self, run: Pass) -> m.Progress:
        seconds = time.perf_counter() - run.began
        names = ["loss"] if len(run.losses) == 1 else [f"loss in line {n}" for n in run.losses]
        logs = {name: total / rows for name, (total, rows) in zip(names, run.losses.values())}
        exchanging = self._host.links.seconds - run.exchanged_before
        return m.Progress(
            self._epoch,
            run.steps,
            run.samples,
            seconds,
            logs,
            run.input_seconds,
            exchanging,
            seconds,
        )

    def _keep(self, moment: str) -> None:
        if not self._keeps:
            return
        workspace, usage = self._host.workspace, self._cell.usage
        known = (workspace.assigned() | usage.reads) & workspace.namespace.keys()
        names = tuple(sorted(n for n in known if pickling.is_trained(workspace.namespace[n])))
        try:
            payloads = workspace.pack_names(names)
        except Exception as error:
            self._keeps = False
            self.note(f"No snapshots are taken, so a fault would lose the model: {error}.")
        else:
            self._host.rank.outbox.ask(m.LoopKept(payloads, names, moment))
        self._kept_at = time.monotonic()
