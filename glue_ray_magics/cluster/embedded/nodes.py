"""The nodes of an embedded cluster, and the provider through which Ray's autoscaler sees them."""

from __future__ import annotations

import itertools
import os
import threading
from pathlib import Path
from typing import Any, ClassVar

from ray.autoscaler import tags
from ray.autoscaler.node_provider import NodeProvider

from glue_ray_magics.cluster.embedded.plan import ClusterPlan
from glue_ray_magics.cluster.ray_private import RayNode

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_IDLE_NODE_MINUTES = 2


class Nodes:
    """Each node has a fixed slot in the plan, so its threads and GPUs are its own."""

    def __init__(self, plan: ClusterPlan, folder: Path, variables: dict[str, str]) -> None:
        self._plan = plan
        self._folder = folder
        self._variables = variables
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._running: dict[str, tuple[int, RayNode]] = {}
        self.head = self.start(0)

    def start(self, slot: int) -> RayNode:
        plan = self._plan.nodes[slot]
        threads = str(plan.threads)
        variables = {name: os.environ.get(name, threads) for name in _THREAD_VARIABLES}
        variables.update(self._variables, GLUE_RAY_NODE_THREADS=threads)
        if self._plan.nodes[0].gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(plan.gpus)
        role: dict[str, Any] = (
            {"gcs_address": self.head.gcs_address, "webui": ""}
            if slot
            else {"session_name": "session", "dashboard_port": 0, "no_monitor": True}
        )
        # Ray would take the first free names, and so the same for nodes that start together.
        number = next(self._numbers)
        node = RayNode(
            head=not slot,
            temp_dir=str(self._folder / "ray"),
            raylet_socket_name=str(self._folder / "sockets" / f"raylet{number}"),
            plasma_store_socket_name=str(self._folder / "sockets" / f"store{number}"),
            node_ip_address="127.0.0.1",
            num_cpus=plan.cpus,
            num_gpus=len(plan.gpus),
            memory=plan.memory,
            object_store_memory=plan.object_store,
            plasma_directory=str(self._folder) if self._plan.store_on_disk else "/dev/shm",
            env_vars=variables,
            # Nodes that share this folder delete each other's packages.
            runtime_env_dir_name=f"runtime_resources_{slot}",
            # The session kernel reads workers' logs itself.
            include_log_monitor=False,
            dashboard_agent_listen_port=0,
            # Any free port: nodes on one machine would otherwise share Ray's fixed range.
            min_worker_port=0,
            max_worker_port=0,
            **role,
        )
        with self._lock:
            self._running[node.node_id] = (slot, node)
        return node

    def stop(self, node_id: str) -> None:
        with self._lock:
            _, node = self._running.pop(node_id, (0, None))
        if node:
            node.stop()

    def slots(self) -> dict[str, int]:
        """By node id. A node that has died is dropped, so that the autoscaler replaces it."""
        with self._lock:
            running = dict(self._running)
        for node_id, (slot, node) in list(running.items()):
            if slot and not node.is_alive():
                self.stop(node_id)
                del running[node_id]
        return {node_id: slot for node_id, (slot, _) in running.items()}

    def autoscaler_config(self) -> dict[str, Any]:
        node_types = {
            str(slot): {
                "resources": plan.resources(),
                "node_config": {},
                "min_workers": int(0 < slot < self._plan.min_nodes),
                "max_workers": int(slot > 0),
            }
            for slot, plan in enumerate(self._plan.nodes)
        }
        return {
            "cluster_name": "glue-ray",
            "provider": {
                "type": "external",
                "module": f"{__name__}.{Provider.__name__}",
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "worker_liveness_check": False,
                "foreground_node_launch": True,
            },
            "available_node_types": node_types,
            "head_node_type": "0",
            "max_workers": len(node_types) - 1,
            "idle_timeout_minutes": _IDLE_NODE_MINUTES,
            "upscaling_speed": len(node_types),
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            "worker_setup_commands": [],
            "worker_start_ray_commands": [],
        }


class Provider(NodeProvider):  # type: ignore[misc]
    """Ray's autoscaler calls this, in the head process, to list, start and stop nodes."""

    # The autoscaler builds its provider from a class name, so this is how it gets the nodes.
    nodes: ClassVar[Nodes]

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._slots: dict[str, int] = {}

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        running = self.nodes.slots()
        self._slots.update(running)
        return [each for each in running if tag_filters.items() <= self.node_tags(each).items()]

    def node_tags(self, node_id: str) -> dict[str, str]:
        slot = self._slots[node_id]
        return {
            tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_WORKER if slot else tags.NODE_KIND_HEAD,
            tags.TAG_RAY_USER_NODE_TYPE: str(slot),
            tags.TAG_RAY_NODE_NAME: node_id,
            tags.TAG_RAY_NODE_STATUS: tags.STATUS_UP_TO_DATE,
        }

    def internal_ip(self, node_id: str) -> str:
        return node_id

    def create_node(self, node_config: object, node_tags: dict[str, str], count: int) -> None:
        self.nodes.start(int(node_tags[tags.TAG_RAY_USER_NODE_TYPE]))

    def terminate_node(self, node_id: str) -> None:
        self.nodes.stop(node_id)
