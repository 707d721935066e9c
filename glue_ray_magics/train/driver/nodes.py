"""Reads the cluster's nodes, and the session's bounds on them, into an `Offer`."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping

import ray

from glue_ray_magics.train.core import ray_state
from glue_ray_magics.train.core.places import Node
from glue_ray_magics.train.driver.placement import Offer

# A session sets these, and a plain script has none: the most and the fewest nodes to use, and
# what each node of an embedded cluster offers, be it up or not.
NODE_LIMIT = "GLUE_RAY_NODE_LIMIT"
NODE_FLOOR = "GLUE_RAY_NODE_FLOOR"
_EMBEDDED_NODES = "GLUE_RAY_SESSION_NODE_RESOURCES"


def live_nodes() -> list[Node]:
    """The nodes that run work, the driver's first."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [
        _node(node["NodeID"], node["NodeManagerAddress"], node["Resources"])
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    ]
    return sorted(nodes, key=lambda node: (node.id != here, node.id))


def is_embedded() -> bool:
    return _EMBEDDED_NODES in os.environ


def node_floor() -> int:
    return int(os.environ.get(NODE_FLOOR) or 1)


def read_offer(ours: Mapping[str, float] | None = None, shunned: Collection[str] = ()) -> Offer:
    """`ours` has a running group's GPUs by node id. Its nodes come first, and keep its workers."""
    ours = ours or {}
    nodes = sorted(live_nodes(), key=lambda node: node.id not in ours)
    limit = int(os.environ.get(NODE_LIMIT) or 0) or None
    later: list[Node] | None
    if is_embedded():
        later = [_node("", "", each) for each in json.loads(os.environ[_EMBEDDED_NODES])]
        limit = min(limit or len(later), len(later))
        for node in nodes:
            if (alike := Node("", "", node.cpus, node.gpus)) in later:
                later.remove(alike)
    else:
        later = None if ray_state.autoscaler().is_present else []
    free = ray_state.free_gpus() if any(node.gpus for node in nodes) else {}
    taken = {n.id: max(0, n.gpus - free.get(n.id, n.gpus) - ours.get(n.id, 0)) for n in nodes}
    return Offer([node for node in nodes if node.id not in shunned], limit, later, taken)


def _node(node_id: str, host: str, resources: Mapping[str, float]) -> Node:
    cpus, gpus, memory = (resources.get(name, 0) for name in ("CPU", "GPU", "memory"))
    return Node(node_id, host, cpus, gpus, memory)
