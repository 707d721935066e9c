"""Where a worker runs. The session chooses, and the worker is told."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Node:
    """A live Ray node, and what it offers."""

    id: str
    host: str
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Place:
    """One worker's node, and its share of it."""

    node: Node
    gpus: int
    neighbours: int  # the group's workers on this node, this one included
