"""The rows that `%status` gains on Kubernetes."""

from __future__ import annotations

from glue_ray_magics.backends.kubernetes.pods import Pod
from glue_ray_magics.link.frames import Json

_NAMED_PODS = 8


def describe_pods(pods: list[Pod]) -> str:
    def state(pod: Pod) -> str:
        return "leaving" if pod.is_leaving else pod.stage.name.lower()

    named = [f"{pod.name} ({state(pod)})" for pod in pods[:_NAMED_PODS]]
    rest = [state(pod) for pod in pods[_NAMED_PODS:]]
    return ", ".join(named + [f"{rest.count(each)} more {each}" for each in sorted(set(rest))])


def describe_hours(nodes: list[Json], now: float) -> str:
    """From Ray's list of nodes, which has those that the autoscaler has removed, too."""
    used = {"CPU": 0.0, "GPU": 0.0}
    for node in nodes:
        ended = node["end_time_ms"] / 1000 if node.get("end_time_ms") else now
        hours = max(0.0, ended - node["start_time_ms"] / 1000) / 3600
        for resource in used:
            used[resource] += hours * node["resources_total"].get(resource, 0)
    return ", ".join(f"{hours:.2f} {resource} hours" for resource, hours in used.items())
