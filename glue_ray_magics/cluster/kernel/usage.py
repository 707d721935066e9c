"""What the cluster has and what is in use, for `%status`."""

from __future__ import annotations

import os

import psutil
import ray

from glue_ray_magics.cluster import ray_private
from glue_ray_magics.cluster.variable_names import NODE_RESOURCES
from glue_ray_magics.link.session_calls import Status


def live_nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())


def measure() -> Status:
    if not ray.is_initialized():
        return {}
    total, free = ray.cluster_resources(), ray.available_resources()

    def used_and_total(name: str) -> list[float]:
        return [total.get(name, 0) - free.get(name, 0), total.get(name, 0)]

    memory = psutil.virtual_memory()
    usage = Status(
        cpu=used_and_total("CPU"),
        gpu=used_and_total("GPU"),
        object_store=used_and_total("object_store_memory"),
        memory=[memory.total - memory.available, memory.total],
        nodes_alive=live_nodes(),
    )
    if NODE_RESOURCES in os.environ and (address := ray_private.dashboard_address()):
        usage["dashboard_url"] = f"http://{address}"
        usage["dashboard_token_file"] = os.environ.get("RAY_AUTH_TOKEN_PATH")
    return usage
