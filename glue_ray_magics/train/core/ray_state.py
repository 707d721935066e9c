"""What Ray knows of its queue, its free resources and its autoscaler.

These are the private names of Ray's that training needs. It runs in plain scripts too, so it cannot
use `cluster/ray_private.py`.
"""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

import ray

from glue_ray_magics.common.private_names import RAY

# The name of each placement group that reserves or asks for workers begins with this.
GROUP_PREFIX = "glue-ray-workers-"
# What the autoscaler calls a node that was started by hand, which it only watches.
_WATCHED_NODE = re.compile(r"node_[0-9a-f]{8,}|local\.cluster\.node")


class Demand(NamedTuple):
    """Waiting tasks or actors of one shape, or one waiting placement group."""

    bundles: list[dict[str, float]]
    copies: int = 1
    strategy: str = ""
    group: str = ""  # the placement group's id
    name: str = ""  # the placement group's


class Autoscaler(NamedTuple):
    """Whether a cluster can grow, and how many nodes are on their way."""

    is_present: bool
    starting: int = 0


def pending_demands() -> list[Demand]:
    groups = [
        Demand(list(group["bundles"].values()), 1, group["strategy"], group_id, group["name"])
        for group_id, group in ray.util.placement_group_table().items()
        if group["state"] in ("PENDING", "RESCHEDULING")
    ]
    client = _gcs_client()
    if client is None:  # a cell has just disconnected
        return groups
    if (state := _resource_state(client)) is not None:
        waiting = state.pending_resource_requests
        shapes = [(dict(each.request.resources_bundle), each.count) for each in waiting]
    else:
        shapes = _status(client).get("load_metrics_report", {}).get("resource_demand", [])
    # Work inside a placement group waits for the group, which is already listed.
    return groups + [
        Demand([shape], copies)
        for shape, copies in shapes
        if shape and not any("_group_" in name for name in shape)
    ]


def free_gpus() -> dict[str, float]:
    """By node id. A node that has only just joined may be missing."""
    state, name = RAY.find("ray._private.state:state"), "available_resources_per_node"
    if not RAY.require(state, name, since=(2, 30)):
        RAY.require(state, name := f"_{name}")
    return {node: free.get("GPU", 0) for node, free in getattr(state, name)().items()}


def autoscaler() -> Autoscaler:
    client = _gcs_client()
    if report := _status(client).get("autoscaler_report"):  # Ray's first autoscaler
        is_present = not all(map(_WATCHED_NODE.fullmatch, report["active_nodes"]))
        launches = sum(report["pending_launches"].values())
        return Autoscaler(is_present, launches + len(report["pending_nodes"]))
    state = _resource_state(client)
    # The second needs each node to carry its cloud's id for it.
    if state is None or not any(node.instance_id for node in state.node_states):
        return Autoscaler(False)
    RAY.require(client, "get_cluster_status")
    reply = RAY.find("ray.core.generated.autoscaler_pb2:GetClusterStatusReply")
    scaling = reply.FromString(client.get_cluster_status(timeout_s=10)).autoscaling_state
    launches = sum(request.count for request in scaling.pending_instance_requests)
    return Autoscaler(True, launches + len(scaling.pending_instances))


def _gcs_client() -> Any:
    return RAY.find("ray._private.worker:global_worker").gcs_client


def _resource_state(client: Any) -> Any:
    """None on a Ray from before there was one."""
    read, since = "get_cluster_resource_state", (2, 30)
    if RAY.require(client, read, since=since) and RAY.require(
        sdk := RAY.find("ray.autoscaler.v2.sdk"), read, since=since
    ):
        return sdk.get_cluster_resource_state(client)
    return None


def _status(client: Any) -> Any:
    return json.loads(client.internal_kv_get(b"__autoscaling_status", None) or b"{}")
