"""Where a worker runs. The session chooses, and the worker is told."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Node:
    """A Ray node, and what it offers. One that is not up yet has no id."""

    id: str
    host: str
    cpus: float
    gpus: float
    memory: float = field(default=0, compare=False)  # in bytes


@dataclass(frozen=True)
class Place:
    """One worker's node, and its share of it."""

    node: Node
    gpus: float  # a whole number, or a fraction of one GPU
    neighbours: int  # the group's workers on this node, this one included
