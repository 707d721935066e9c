"""Shares one machine out among a session's nodes."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import TypedDict

from glue_ray_magics.cluster.embedded.machine import Machine
from glue_ray_magics.link.errors import SessionStartError
from glue_ray_magics.link.spec import SessionSpec

GIB = 2**30
# As on Glue's Z.2X. Notebooks written for it wait for ever with fewer.
GLUE_CPUS = 8
_NODES_PER_CORE = 2
_RESERVED_MEMORY = GIB  # the two kernels, the agent and Ray's head processes
_LEAST_NODE_MEMORY = GIB
_WORKER_MEMORY = 200 * 2**20
# Ray's GCS holds about this many for itself, and again for each node with its workers.
_OPEN_FILES_EACH = 64
_DEFAULT_STORE_PERCENT = 30
_LEAST_STORE = 80 * 2**20  # Ray refuses less
_LEAST_USEFUL_STORE = 256 * 2**20
_LARGEST_STORE_WITHOUT_SHM = 2 * GIB


@dataclass
class NodePlan:
    """One node's share of the machine. Sizes are in bytes."""

    cpus: int  # logical
    threads: int  # its share of the real cores
    gpus: list[str]
    memory: int
    object_store: int

    def resources(self) -> dict[str, float]:
        resources = {"CPU": self.cpus, "GPU": len(self.gpus), "memory": self.memory}
        return {name: amount for name, amount in resources.items() if amount}


@dataclass
class ClusterPlan:
    """Every node that the session may have. The agent writes it to the head process."""

    nodes: list[NodePlan]  # the head first
    min_nodes: int
    store_on_disk: bool
    notes: list[str]

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: str) -> ClusterPlan:
        given = json.loads(data)
        return cls(**{**given, "nodes": [NodePlan(**node) for node in given["nodes"]]})


class NodeStarted(TypedDict):
    """The line that the head process writes to the agent for each of the plan's first nodes."""

    address: str  # of the cluster's GCS
    logs: str  # Ray's log folder


def plan_cluster(spec: SessionSpec, machine: Machine) -> ClusterPlan:
    usable = max(machine.memory - _RESERVED_MEMORY, machine.memory // 2)
    fitting = max(1, min(_NODES_PER_CORE * machine.cores, usable // _LEAST_NODE_MEMORY))
    size = f"{machine.cores} cores and {machine.memory / GIB:.0f} GiB"
    if machine.open_files is not None and machine.open_files < _OPEN_FILES_EACH * (fitting + 1):
        fitting = machine.open_files // _OPEN_FILES_EACH - 1
        size = f"{machine.open_files} open files at most, by `ulimit -Hn`"
    if fitting < 1:
        raise SessionStartError(
            f"A session needs {2 * _OPEN_FILES_EACH} open files, more than this machine allows "
            f"({size}). Have that limit raised, or use a cluster with %cluster."
        )
    if spec.min_workers is not None and spec.min_workers > fitting:
        raise SessionStartError(
            f"%min_workers {spec.min_workers} cannot be met: this machine ({size}) holds at most "
            f"{fitting} nodes. Lower %min_workers, or use a larger cluster with %cluster."
        )
    count = min(spec.number_of_workers, fitting)
    notes = []
    if count < spec.number_of_workers:
        notes.append(
            f"%number_of_workers is {spec.number_of_workers}, but this machine ({size}) holds "
            f"{count} nodes, so that is the ceiling. %cluster runs the notebook on a larger one."
        )
    share = usable // count
    percents = [spec.object_memory_head] + [spec.object_memory_worker] * (count - 1)
    stores, on_disk = _size_stores(percents, share, machine.shared_memory)
    if on_disk and machine.shared_memory:
        notes.append(
            f"/dev/shm has {machine.shared_memory // 2**20} MB free, too little for the object "
            "stores, so they are on disk. In Docker, --shm-size makes them faster."
        )
    nodes = []
    for index, store in enumerate(stores):
        threads = len(range(index, machine.cores, count)) or 1
        cpus = max(1, min(max(GLUE_CPUS, threads), share // _WORKER_MEMORY))
        gpus = list(machine.gpus[index::count])
        nodes.append(NodePlan(cpus, threads, gpus, max(share - store, _WORKER_MEMORY), store))
    min_nodes = count if spec.min_workers is None else max(1, spec.min_workers)
    return ClusterPlan(nodes, min_nodes, on_disk, notes)


def _size_stores(percents: list[int | None], share: int, room: int) -> tuple[list[int], bool]:
    """The stores' sizes, and whether they must be on disk. Only default sizes shrink to fit."""

    def sizes(default: int) -> list[int]:
        wanted = [default if percent is None else share * percent // 100 for percent in percents]
        return [max(size, _LEAST_STORE) for size in wanted]

    usual = share * _DEFAULT_STORE_PERCENT // 100
    room = room * 9 // 10
    given = sum(size for size, percent in zip(sizes(0), percents) if percent is not None)
    default = min(usual, (room - given) // max(1, percents.count(None)))
    if default >= min(usual, _LEAST_USEFUL_STORE) or None not in percents:
        fitted = sizes(default)
        if sum(fitted) <= room:
            return fitted, False
    return sizes(min(usual, _LARGEST_STORE_WITHOUT_SHM)), True
