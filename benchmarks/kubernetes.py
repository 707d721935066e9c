"""What Kubernetes costs a session: `python -m benchmarks.kubernetes`.

It runs on the tests' control plane, so it needs root and `make setup-kubernetes`.
"""

from __future__ import annotations

import base64
import statistics
import tempfile
import time
from pathlib import Path

import pytest

from benchmarks.compare import compare
from benchmarks.kernels import ONE_NODE, timed_cell
from tests.backends.kubernetes.places import Namespace, kubernetes
from tests.support.notebook import Notebook

_STARTS = 3


def seconds_added(notebook: Notebook, namespace: Namespace) -> tuple[float, float]:
    """Ours, before the RayJob exists and after it runs, and the cluster's own in between."""
    seen: dict[str, float] = {}

    def job_is_submitted() -> bool:
        if "running" not in seen:
            for job in namespace.ray_jobs():
                seen.setdefault("created", time.perf_counter())
                if job.get("status", {}).get("jobDeploymentStatus") == "Running":
                    seen["running"] = time.perf_counter()
        return "running" in seen and "Starting the session's job" in str(cell.messages)

    began = time.perf_counter()
    cell = notebook.start("print(1)")
    notebook.wait_for(job_is_submitted, 180, cell)
    whole, clusters = time.perf_counter() - began, seen["running"] - seen["created"]
    assert notebook.finish(cell).ok, cell.text
    return whole - clusters, clusters


def round_trip(notebook: Notebook) -> float:
    return 1000 * statistics.median(timed_cell(notebook, "print(1)") for _ in range(20))


def compare_with_its_own_port(notebook: Notebook, namespace: Namespace) -> None:
    status = namespace.ray_jobs()[0]["status"]
    token = namespace.objects.get("secrets", status["rayClusterName"])["data"]["auth_token"]
    variables = {
        **namespace.variables,
        "GLUE_RAY_CLUSTER": f"http://{status['rayClusterStatus']['head']['podIP']}:8265",
        "RAY_AUTH_TOKEN": base64.b64decode(token).decode(),
    }
    with Notebook(notebook.cwd, variables) as direct:
        direct.run("print(1)")
        ways = {"proxy": lambda: round_trip(notebook), "own port": lambda: round_trip(direct)}
        print(compare("Round trip of a trivial cell, ms", ways))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, kubernetes(Path(folder)) as place:
        namespace, starts = place.new_namespace(), []
        for number in range(_STARTS):
            with Notebook(folder, {**namespace.variables, **ONE_NODE}) as notebook:
                starts.append(seconds_added(notebook, namespace))
                if number == _STARTS - 1:
                    compare_with_its_own_port(notebook, namespace)
            namespace.assert_clean()
        for label, seconds in zip(("We add", "The cluster takes"), zip(*starts)):
            spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
            print(f"{label}, until a job can run: {statistics.median(seconds):.2f} s ({spread})")


if __name__ == "__main__":
    try:
        main()
    except pytest.skip.Exception as reason:
        print(f"Kubernetes was not measured: {reason}")
