"""Notices other work that waits for the GPUs of an idle group."""

from __future__ import annotations

from collections.abc import Iterable

from glue_ray_magics.train.core import ray_state
from glue_ray_magics.train.core.ray_state import Demand
from glue_ray_magics.train.driver.group import Group


def is_in_the_way(group: Group) -> bool:
    held = group.gpus_held()
    if not any(held.values()):
        return False
    waiting = [each for each in ray_state.pending_demands() if each.group != group.reservation.id]
    if not any(bundle.get("GPU") for demand in waiting for bundle in demand.bundles):
        return False
    free = ray_state.free_gpus()
    freed = [gpus + held.get(node, 0) for node, gpus in free.items()]
    return any(_fits(each, freed) and not _fits(each, free.values()) for each in waiting)


def _fits(demand: Demand, gpus_by_node: Iterable[float]) -> bool:
    """Whether there are GPUs for one task or actor of the demand, or for its whole group."""
    needs = [bundle.get("GPU", 0) for bundle in demand.bundles]
    left = list(gpus_by_node)
    for need in [sum(needs)] if demand.strategy == "STRICT_PACK" else sorted(needs, reverse=True):
        fitting = [gpus for gpus in left if gpus >= need - 1e-6]
        if not fitting:
            return False
        left.remove(min(fitting))
        if demand.strategy != "STRICT_SPREAD":
            left.append(min(fitting) - need)
    return True
