"""Explains a cell's wait for resources, and fails one that could never end."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import ray

from glue_ray_magics.cluster import ray_private
from glue_ray_magics.cluster.demands import Resources, can_never_fit, describe, describe_resources
from glue_ray_magics.cluster.kernel.cell_output import CellOutput
from glue_ray_magics.cluster.ray_private import Demand
from glue_ray_magics.cluster.variable_names import NODE_RESOURCES
from glue_ray_magics.link.errors import ResourceError

_LOOK_SECONDS = 1.5
_EXPLAIN_SECONDS = 15.0


@dataclass
class _Cell:
    # For each request: how many copies wait, and since when that number has not fallen.
    waiting: dict[str, tuple[int, float]] = field(default_factory=dict)
    explained: bool = False


class WaitWatcher:
    def __init__(self, output: CellOutput, fail_cell: Callable[[Exception], None]) -> None:
        self._output = output
        self._fail_cell = fail_cell
        self._nodes: list[Resources] = json.loads(os.environ.get(NODE_RESOURCES, "[]"))
        self._cell: _Cell | None = None
        self._refused: set[str] = set()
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
            # The cell may be reconnecting to Ray at this moment; the next look will do.
            with contextlib.suppress(Exception):
                if (cell := self._cell) and ray.is_initialized():
                    self._look(cell)

    def _look(self, cell: _Cell) -> None:
        if not _main_thread_is_in_ray():
            return
        now = time.monotonic()
        demands = {repr(each.bundles): each for each in ray_private.pending_demands()}
        before, cell.waiting = cell.waiting, {}
        self._refused &= set(demands)
        for key, demand in demands.items():
            copies, since = before.get(key, (0, now))
            cell.waiting[key] = (demand.copies, since if demand.copies >= copies else now)
            if key in before and self._is_hopeless(key, demand) and cell is self._cell:
                self._refused.add(key)
                self._fail_cell(self._refusal(demand))
                return
        late = [demands[key] for key, (_, t) in cell.waiting.items() if now - t >= _EXPLAIN_SECONDS]
        if late and not cell.explained:
            cell.explained = True
            self._output.write("stderr", self._explanation(late))

    def _is_hopeless(self, key: str, demand: Demand) -> bool:
        if not self._nodes or not can_never_fit(demand.bundles, demand.strategy, self._nodes):
            return False
        # What an earlier cell left waiting must not fail a cell whose own work is running.
        busy = ray.available_resources().get("CPU", 0) < ray.cluster_resources().get("CPU", 0)
        return not (busy and key in self._refused)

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


def _main_thread_is_in_ray() -> bool:
    """Or in an `await`, where the cell's own frames are on no stack."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame and frame.f_globals.get("__name__") == "selectors":
        return True
    while frame:
        if str(frame.f_globals.get("__name__")).startswith("ray."):
            return True
        frame = frame.f_back
    return False


def _holders() -> str:
    holders = [
        f"actor {actor['ActorClassName']}" for actor in ray_private.live_actors() if actor["Pid"]
    ]
    holders += [
        f"placement group of {describe(list(group['bundles'].values()))}"
        for group in ray.util.placement_group_table().values()
        if group["state"] == "CREATED"
    ]
    # Only the dashboard knows of running tasks, and it may be off.
    with contextlib.suppress(Exception):
        from ray.util.state import list_tasks

        running = [("state", "=", "RUNNING"), ("type", "=", "NORMAL_TASK")]
        holders += [f"task {task.name}" for task in list_tasks(filters=running, timeout=3)]
    counted = collections.Counter(holders).most_common(8)
    named = ", ".join(name if count == 1 else f"{name} ({count})" for name, count in counted)
    return named or "no actor or task of this session's"
