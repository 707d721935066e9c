"""Asking the cluster's other nodes things, from a Ray driver."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypedDict, TypeVar

from glue_ray_magics.cluster.nodes.node_folder import STEPS_NEEDED
from glue_ray_magics.cluster.nodes.worker_start import wait_for_steps
from glue_ray_magics.link.errors import PackageError

T = TypeVar("T")


class NodeProgress(TypedDict):
    """What a task on a node answers to `bring_packages`."""

    done: bool
    error: str | None
    doing: str | None


def other_nodes() -> dict[str, str]:
    """The addresses of the live nodes but this one, by id."""
    import ray

    own = ray.get_runtime_context().get_node_id()
    return {
        node["NodeID"]: node["NodeManagerAddress"]
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != own
    }


def ask_nodes(
    nodes: Iterable[str], seconds: float, function: Callable[..., T], *arguments: object
) -> dict[str, T]:
    """Run a function on each node, however busy. A node that fails or is late is left out."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Its worker must not wait for the packages: the task may be asking how far they are.
    task = ray.remote(num_cpus=0, runtime_env={"env_vars": {STEPS_NEEDED: "0"}})(function)
    asked = {}
    for node in nodes:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        asked[task.options(scheduling_strategy=there).remote(*arguments)] = node
    done, late = (
        ray.wait(list(asked), num_returns=len(asked), timeout=seconds) if asked else ([], [])
    )
    for reference in late:
        ray.cancel(reference)
    answers = {}
    for reference in done:
        try:
            answers[asked[reference]] = ray.get(reference)
        except ray.exceptions.RayError:
            continue
    return answers


def bring_packages(prefix: str, steps: int, report: Callable[[str], None]) -> list[str]:
    """Wait until the other nodes have taken that many steps of the recipe, and return notes.

    Raises PackageError. Each install has its own time limit, so this needs none.
    """
    waiting, notes = other_nodes(), []
    while waiting:
        answers = ask_nodes(waiting, 90, _progress, prefix, steps)
        doing = None
        for node, address in list(waiting.items()):
            if node not in answers:
                notes.append(
                    f"Node {address} did not answer. It gets the packages when first used."
                )
            elif answers[node]["error"]:
                raise PackageError(f"On node {address}: {answers[node]['error']}")
            elif not answers[node]["done"]:
                doing = f"Node {address}: {answers[node]['doing'] or 'installing packages'}"
                continue
            del waiting[node]
        if doing:
            report(doing)
    return notes


def _progress(prefix: str, steps: int) -> NodeProgress:
    status = wait_for_steps(prefix, steps, seconds=3)
    done = status.get("is_head") or status.get("steps", 0) >= steps
    error = status.get("error") if done else None
    return {"done": done, "error": error, "doing": status.get("doing")}
