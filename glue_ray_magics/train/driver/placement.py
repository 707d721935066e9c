"""Which nodes a group's workers go on."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Callable

import ray

from glue_ray_magics.link.errors import ResourceError
from glue_ray_magics.train.core.places import Node, Place

# How many nodes the session may have. Unset in a plain script, which uses those that exist.
NODE_LIMIT = "GLUE_RAY_NODE_LIMIT"
# An embedded node that fits always comes. A cluster may never grow.
_EMBEDDED_WAIT_SECONDS = 60
_CLUSTER_WAIT_SECONDS = 10


@dataclass(frozen=True)
class Shape:
    """The group that was asked for. None leaves the choice to us."""

    workers: int | None = None
    cpus: int | None = None
    gpus: int | None = None


def live_nodes() -> list[Node]:
    """The nodes that run work, the driver's first."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [
        Node(n["NodeID"], n["NodeManagerAddress"], cpus, n["Resources"].get("GPU", 0))
        for n in ray.nodes()
        if n["Alive"] and (cpus := n["Resources"].get("CPU", 0))
    ]
    return sorted(nodes, key=lambda node: (node.id != here, node.id))


def node_limit() -> int | None:
    limits = [os.environ.get(name) for name in (NODE_LIMIT, "GLUE_RAY_MAX_NODES")]
    return min((int(limit) for limit in limits if limit), default=None)


def assign_places(shape: Shape, nodes: list[Node], limit: int | None) -> list[Place]:
    """One worker to a node, and round again if more workers were asked for than there are nodes."""
    gpus = int(any(node.gpus >= 1 for node in nodes)) if shape.gpus is None else shape.gpus
    fitting = [n for n in nodes if n.gpus >= gpus and n.cpus >= (shape.cpus or 0)][:limit]
    if not fitting:
        raise ResourceError(
            f"No node has {shape.cpus or 1} CPUs and {gpus} GPUs for a worker. The nodes have "
            f"{_describe(nodes)}. Ask for less, or use a cluster with larger nodes."
        )
    room = [int(node.gpus // gpus) if gpus else shape.workers or 1 for node in fitting]
    turns = [node for turn in range(max(room)) for node, n in zip(fitting, room) if turn < n]
    count = shape.workers or len(fitting)
    if count > len(turns):
        if shape.gpus is None:
            return assign_places(Shape(shape.workers, shape.cpus, 0), nodes, limit)
        raise ResourceError(
            f"{count} workers with {gpus} GPUs each do not fit. The nodes have {_describe(nodes)}."
        )
    return [Place(node, gpus, turns[:count].count(node)) for node in turns[:count]]


def _describe(nodes: list[Node]) -> str:
    return "; ".join(f"{node.cpus:g} CPUs and {node.gpus:g} GPUs" for node in nodes) or "no CPUs"


def find_places(shape: Shape, notice: Callable[[str], None]) -> list[Place]:
    limit = node_limit()
    wanted = min(shape.workers or limit or 0, limit or 0)
    if len(live_nodes()) < wanted:
        _summon_nodes(wanted, shape)
    nodes = live_nodes()
    places = assign_places(shape, nodes, limit)
    if len(nodes) < wanted:
        notice(
            f"Only {len(nodes)} of {wanted} nodes are up, so the workers use those. "
            "Once more have joined, %%distributed --restart spreads over them."
        )
    return places


def _summon_nodes(count: int, shape: Shape) -> None:
    """Ask the autoscaler for nodes, in a way that leaves other jobs' requests alone."""
    bundle: dict[str, Any] = {"CPU": 0.01, **({"GPU": shape.gpus} if shape.gpus else {})}
    request = ray.util.placement_group([bundle] * count, strategy="STRICT_SPREAD")
    try:
        is_embedded = "GLUE_RAY_MAX_NODES" in os.environ
        # Short waits, because an interrupt cannot break one.
        for _ in range(_EMBEDDED_WAIT_SECONDS if is_embedded else _CLUSTER_WAIT_SECONDS):
            if request.wait(1):
                break
    finally:
        ray.util.remove_placement_group(request)
