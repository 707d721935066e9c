"""Folders as bytes, and their passage between nodes that share no disk."""

from __future__ import annotations

import io
import os
import tarfile
from collections.abc import Callable, Collection
from typing import Any


def pack(folder: str, leave_out: Collection[str] = ()) -> bytes:
    buffer = io.BytesIO()
    # A link would lead nowhere on another node.
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for name in sorted(os.listdir(folder)):
            if name not in leave_out:
                archive.add(os.path.join(folder, name), arcname=name)
    return buffer.getvalue()


def unpack(packed: bytes, folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)


def send(folder: str, node_id: str, destination: str) -> None:
    _on_node(node_id, unpack, pack(folder), destination)


def fetch(node_id: str, source: str, folder: str) -> None:
    unpack(_on_node(node_id, pack, source), folder)


def _on_node(node_id: str, function: Callable[..., Any], *args: object) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # No CPU, because the trials that wait for this may hold them all.
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.get(ray.remote(num_cpus=0, scheduling_strategy=there)(function).remote(*args))
