"""Explains a cell's wait for resources, and fails one that could never end."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType

import ray

from glue_ray_magics.cluster import ray_private
from glue_ray_magics.cluster.kernel.demands import (
    Resources,
    can_never_fit,
    describe,
    describe_resources,
)
from glue_ray_magics.cluster.kernel.output.cell_output import CellOutput
from glue_ray_magics.cluster.variable_names import NODE_RESOURCES
from glue_ray_magics.common.private_names import MovedNameError
from glue_ray_magics.link.errors import ResourceError
from glue_ray_magics.train.core.ray_state import GROUP_PREFIX, Demand, pending_demands

_LOOK_SECONDS = 1.5
_EXPLAIN_SECONDS = 15.0


@dataclass
class _Cell:
    """What has been seen of the running cell's waits."""

    # For each request: how many copies wait, and since when that number has not fallen.
    waiting: dict[str, tuple[int, float]] = field(default_factory=dict)
    explained: bool = False
    began: float = field(default_factory=time.time)


class WaitWatcher:
    """Looks at Ray's queue from its own thread, while `SessionKernel` says that a cell runs."""

    def __init__(self, output: CellOutput, fail_cell: Callable[[Exception], None]) -> None:
        self._output = output
        self._fail_cell = fail_cell
        self._nodes: list[Resources] = json.loads(os.environ.get(NODE_RESOURCES, "[]"))
        self._cell: _Cell | None = None
        self._old_groups: set[str] = set()
        threading.Thread(target=self._watch, name="glue-ray-waits", daemon=True).start()

    @contextlib.contextmanager
    def cell(self) -> Iterator[None]:
        self._cell = _Cell()
        try:
            yield
        finally:
            self._cell = None

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            try:
                if (cell := self._cell) and ray.is_initialized():
                    self._look(cell)
            except MovedNameError as error:
                self._fail_cell(error)
            except Exception:
                pass  # The cell may be reconnecting to Ray at this moment; the next look will do.

    def _look(self, cell: _Cell) -> None:
        frames = _main_frames()
        in_ray = _is_waiting_for_ray(frames)
        now = time.monotonic()
        # Training workers explain their own waits.
        others = [each for each in pending_demands() if not each.name.startswith(GROUP_PREFIX)]
        demands = {each.group or repr(each.bundles): each for each in others}
        before, cell.waiting = cell.waiting, {}
        if not in_ray:
            self._old_groups = set(demands)
            return
        for key, demand in demands.items():
            copies, since = before.get(key, (0, now))
            cell.waiting[key] = (demand.copies, since if demand.copies >= copies else now)
            hopeless = self._nodes and can_never_fit(demand.bundles, demand.strategy, self._nodes)
            if hopeless and key in before and self._holds_up(cell, demand, frames):
                self._old_groups.add(key)
                if cell is self._cell:
                    self._fail_cell(self._refusal(demand))
                return
        late = [demands[key] for key, (_, t) in cell.waiting.items() if now - t >= _EXPLAIN_SECONDS]
        if late and not cell.explained:
            cell.explained = True
            self._output.write("stderr", self._explanation(late))

    def _holds_up(self, cell: _Cell, demand: Demand, frames: list[FrameType]) -> bool:
        """What an earlier cell left waiting must not fail a cell that does not need it."""
        if demand.group:
            return demand.group not in self._old_groups
        awaited = [each.hex() for frame in frames for each in ray_private.awaited_in(frame)]
        for task in ray_private.tasks_in_state("PENDING_NODE_ASSIGNMENT"):
            # An object's id holds its task's, and its actor's.
            needed = any((task["actor_id"] or task["task_id"]) in each for each in awaited)
            is_new = (task["creation_time_ms"] or 0) >= 1000 * cell.began
            if (needed or is_new) and can_never_fit(
                [task["required_resources"] or {}], "", self._nodes
            ):
                return True
        return False

    def _refusal(self, demand: Demand) -> ResourceError:
        names = {name for bundle in demand.bundles for name in bundle}
        offers = [{name: node.get(name, 0) for name in names} for node in self._nodes]
        return ResourceError(
            f"This cell asks for {describe(demand.bundles)}, which this session can never give: "
            f"its nodes offer at most {describe(offers)}. Ask for less, raise %number_of_workers "
            "for more nodes (after %stop_session), or use a larger cluster with %cluster."
        )

    def _explanation(self, demands: list[Demand]) -> str:
        names = {name for demand in demands for bundle in demand.bundles for name in bundle}
        free, total = ray.available_resources(), ray.cluster_resources()
        asked = "; ".join(describe(demand.bundles, demand.copies) for demand in demands)
        advice = (
            "raise %number_of_workers (after %stop_session)"
            if self._nodes
            else "hold more nodes with %min_workers (after %stop_session), if the cluster can grow"
        )
        return (
            f"This cell has waited {_EXPLAIN_SECONDS:.0f} seconds for resources.\n"
            f"  Asked for: {asked}\n"
            f"  Free: {describe_resources({name: free.get(name, 0) for name in names})}, "
            f"of {describe_resources({name: total.get(name, 0) for name in names})}\n"
            f"  Held by: {_holders()}\n"
            f"  Free some with ray.kill(actor), ask for less, or {advice}.\n"
        )


def _main_frames() -> list[FrameType]:
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _is_waiting_for_ray(frames: list[FrameType]) -> bool:
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    # In an `await` the cell's own frames are on no stack, so we cannot tell what it waits for.
    awaiting = modules[:2] == ["selectors", "asyncio.base_events"]
    return awaiting or any(name.startswith("ray.") for name in modules)


def _holders() -> str:
    holders = [
        f"actor {actor['ActorClassName']}" for actor in ray_private.live_actors() if actor["Pid"]
    ]
    holders += [
        f"placement group of {describe(list(group['bundles'].values()))}"
        for group in ray.util.placement_group_table().values()
        if group["state"] == "CREATED" and not group["name"].startswith(GROUP_PREFIX)
    ]
    running = ray_private.tasks_in_state("RUNNING")
    holders += [f"task {task['name']}" for task in running if not task["actor_id"]]
    counted = collections.Counter(holders).most_common(8)
    named = ", ".join(name if count == 1 else f"{name} ({count})" for name, count in counted)
    return named or "no actor or task of this session's"
