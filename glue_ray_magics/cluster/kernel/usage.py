"""What the cluster has and what is in use, for `%status`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import psutil
import ray

from glue_ray_magics.cluster import ray_private
from glue_ray_magics.cluster.variable_names import NODE_RESOURCES
from glue_ray_magics.link.calls import Answer
from glue_ray_magics.link.frames import Bytes


def live_nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())


def answer(arguments: dict[str, Any], buffers: Sequence[Bytes]) -> Answer:
    if not ray.is_initialized():
        return Answer({})
    total, free = ray.cluster_resources(), ray.available_resources()
    names = {"cpu": "CPU", "gpu": "GPU", "object_store": "object_store_memory"}
    usage: dict[str, Any] = {
        key: [total.get(name, 0) - free.get(name, 0), total.get(name, 0)]
        for key, name in names.items()
    }
    memory = psutil.virtual_memory()
    usage["memory"] = [memory.total - memory.available, memory.total]
    usage["nodes_alive"] = live_nodes()
    if NODE_RESOURCES in os.environ and (address := ray_private.dashboard_address()):
        usage["dashboard_url"] = f"http://{address}"
        usage["dashboard_token_file"] = os.environ.get("RAY_AUTH_TOKEN_PATH")
    return Answer(usage)
