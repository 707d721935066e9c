"""Ends workers, also one whose process is frozen and so never hears Ray's request to exit."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from glue_ray_magics.train.core.messages import Call
from glue_ray_magics.train.core.places import Node

# A worker that is dead or well answers sooner. Taking a slow one for frozen does no harm.
_ANSWER_SECONDS = 0.2


def end_workers(workers: Sequence[tuple[Any, Node, int]]) -> None:
    """Takes each one's handle, node and process id, which is 0 if it has not started."""
    probes = {
        getattr(worker, Call.PROCESS_ID.value).remote(): (node, pid)
        for worker, node, pid in workers
        if pid
    }
    silent = []
    if probes:
        silent = ray.wait(list(probes), num_returns=len(probes), timeout=_ANSWER_SECONDS)[1]
    for worker, _, _ in workers:
        with contextlib.suppress(ray.exceptions.RayError, ValueError):
            ray.kill(worker)
    for node, pid in map(probes.__getitem__, silent):
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(_kill).remote(pid)


def _kill(pid: int) -> None:
    import psutil  # Ray brings its own

    # On macOS, psutil lets the last two through.
    with contextlib.suppress(psutil.Error, OSError, SystemError):
        process = psutil.Process(pid)
        # Another process may have the id by now. Ray gives an actor's process its class's name.
        if "".join(process.cmdline()[:1]).partition(".")[0].strip() == "ray::Worker":
            process.kill()
