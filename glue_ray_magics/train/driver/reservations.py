"""Placement groups: the one that holds a group's room, and the one that asks for more."""

from __future__ import annotations

import contextlib
import inspect
import time
import uuid
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from glue_ray_magics.train.core import ray_state
from glue_ray_magics.train.core.places import Place
from glue_ray_magics.train.driver.placement import Offer, Plan, Shape

# A worker holds no CPU, so that Ray Data and Ray Train can use them all while it is idle. A token
# of memory marks its node as in use for the autoscaler.
TOKEN_MEMORY = 2**20
_NODE_LABEL = "ray.io/node-id"
# An autoscaler looks every 5 seconds, and starts nothing for a request that it cannot meet whole.
_UNHEEDED_SECONDS = 12


class Reservation:
    """A group's room, taken all at once, so that two groups never hold half of it each.

    Ray cannot add to a placement group, so a worker that joins later on another node is outside it.
    """

    def __init__(self, places: list[Place]) -> None:
        self.places = list(places)  # by bundle
        self._users: dict[int, int] = {}  # each slot's bundle
        nodes = {node["NodeID"]: node for node in ray.nodes()}
        bundles = [_bundle(place, nodes.get(place.node.id, {})) for place in places]
        options = {}
        # Only a label tells nodes on one machine apart, and older Ray has none.
        takes_labels = inspect.signature(ray.util.placement_group).parameters
        has_labels = all(_NODE_LABEL in node.get("Labels", ()) for node in nodes.values())
        if "bundle_label_selector" in takes_labels and has_labels:
            options["bundle_label_selector"] = [{_NODE_LABEL: place.node.id} for place in places]
        self._group = _placement_group(bundles, "SPREAD", **options)

    @property
    def id(self) -> str:
        return str(self._group.id.hex())

    def wait(self, seconds: int) -> bool:
        return bool(self._group.wait(seconds))

    def strategy_for(self, slot: int, place: Place) -> Any:
        """Ray's scheduling strategy for a new worker: a vacant bundle on its node, if any."""
        used = set(self._users.values())
        for bundle, reserved in enumerate(self.places):
            if bundle not in used and reserved.node == place.node:
                self._users[slot] = bundle
                return PlacementGroupSchedulingStrategy(self._group, bundle)
        return NodeAffinitySchedulingStrategy(place.node.id, soft=False)

    def holds(self, slot: int) -> bool:
        return slot in self._users

    def vacate(self, slot: int) -> None:
        self._users.pop(slot, None)

    def release(self) -> None:
        _remove(self._group)


class Request:
    """Tells the autoscaler, and idle groups that hold GPUs, what a group still lacks.

    It is a pending placement group, which leaves other jobs' requests alone as `request_resources`
    would not. It is withdrawn once it is met, since the workers need what it then holds.
    """

    def __init__(self) -> None:
        self.starting = 0  # nodes that the autoscaler is bringing up
        self._group: Any = None
        self._bundles: list[dict[str, float]] = []
        self._lacking = 0
        self._part = 0  # how much of that is asked for
        self._heeded, self._changed = time.monotonic(), float("-inf")

    @property
    def unheeded_seconds(self) -> float:
        """For how long even the smallest request has started no node."""
        return time.monotonic() - self._heeded if self._part <= 1 else 0

    def ask(self, shape: Shape, offer: Offer, plan: Plan, held: int = 0) -> None:
        """Call it again and again. `held` of the plan's places are the group's already."""
        now = time.monotonic()
        # With an autoscaler, asking for other work's GPUs would start nodes beyond the limit.
        for_taken = 0 if offer.later is None and plan.places else plan.for_taken_gpus
        lacking = plan.for_missing_nodes + for_taken if plan.gpus else plan.missing_nodes
        self.starting = ray_state.autoscaler().starting if plan.missing_nodes else 0
        if lacking != self._lacking:
            self._lacking = self._part = lacking
            self._heeded = now
        elif self.starting:
            self._heeded = now
        elif self._part > 1 and now - self._heeded > _UNHEEDED_SECONDS:
            self._part, self._heeded = max(1, self._part // 4), now
        if not lacking:
            bundles = []
        elif plan.gpus:
            bundles = [{"GPU": plan.gpus}] * (max(0, len(plan.places) - held) + self._part)
        else:
            up = sum(node.cpus >= (shape.cpus or 0) for node in offer.nodes)
            bundles = [{"CPU": shape.cpus or 0.01}] * (up + self._part)
        if bundles != self._bundles:
            self.withdraw()
        self.withdraw_if_met()
        if bundles and self._group is None and now - self._changed > 1:
            self._group = _placement_group(bundles, "PACK" if plan.gpus else "STRICT_SPREAD")
            self._bundles = bundles

    def withdraw_if_met(self) -> None:
        group = self._group
        if group is not None and ray.util.placement_group_table(group).get("state") == "CREATED":
            self.withdraw()

    def withdraw(self) -> None:
        group, self._group, self._bundles = self._group, None, []
        if group is not None:
            self._changed = time.monotonic()  # Ray takes a moment to count what it held as free
            _remove(group)


def _bundle(place: Place, node: dict[str, Any]) -> dict[str, float]:
    bundle = {"memory": TOKEN_MEMORY, **({"GPU": place.gpus} if place.gpus else {})}
    if (address := f"node:{place.node.host}") in node.get("Resources", ()):
        bundle[address] = 0.0001  # the least that Ray counts
    return bundle


def _placement_group(bundles: list[dict[str, float]], strategy: str, **options: Any) -> Any:
    name = ray_state.GROUP_PREFIX + uuid.uuid4().hex
    return ray.util.placement_group(bundles, strategy, name, **options)


def _remove(group: Any) -> None:
    if ray.is_initialized():  # or the call would connect anew
        with contextlib.suppress(ray.exceptions.RayError, ValueError):
            ray.util.remove_placement_group(group)
