"""What an idle session costs a Ray cluster: `python -m benchmarks.remote`.

It takes about six minutes, most of them spent idle on purpose.
"""

from __future__ import annotations

import contextlib
import tempfile
import time

import psutil

from tests.backends.jobs.cluster import Cluster, stock_cluster
from tests.backends.jobs.proxy import Proxy
from tests.support.notebook import Notebook

_MEASURED_SECONDS = 25
_IDLE_SECONDS = 60
_SLEEPING_JOB = "python -c 'import ray, time; ray.init(); time.sleep(60)'"


def cell_milliseconds(notebook: Notebook) -> float:
    began = time.perf_counter()
    notebook.run("print(1)")
    return (time.perf_counter() - began) * 1000


def percent_of_a_core(cluster: Cluster) -> float:
    """Of every process on the head: Ray's, the dashboard's and the session's."""

    def seconds_used() -> dict[psutil.Process, float]:
        used = {}
        for process in cluster.processes():
            with contextlib.suppress(psutil.Error):
                used[process] = sum(process.cpu_times()[:2])
        return used

    before = seconds_used()
    time.sleep(_MEASURED_SECONDS)
    spent = sum(used - before.get(process, 0) for process, used in seconds_used().items())
    return 100 * spent / _MEASURED_SECONDS


def report_idle(label: str, cluster: Cluster, notebook: Notebook) -> float:
    time.sleep(_IDLE_SECONDS - _MEASURED_SECONDS)
    used = percent_of_a_core(cluster)
    print(f"{label}: {used:.1f}% of a core; next cell {cell_milliseconds(notebook):.0f} ms")
    return used


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        stock_cluster(folder, nodes=1) as cluster,
        contextlib.closing(Proxy(cluster.port)) as proxy,
        Notebook(folder, {**cluster.variables, "GLUE_RAY_CLUSTER": proxy.url}) as remote,
    ):
        # Ray loads parts of its dashboard at their first use.
        cluster.jobs()
        time.sleep(5)
        unused = percent_of_a_core(cluster)
        print(f"Head before any job: {unused:.1f}% of a core")
        print(f"First cell, with the session's start: {cell_milliseconds(remote) / 1000:.1f} s")
        idle = [report_idle("Idle for a minute", cluster, remote)]

        reconnects = 0
        while reconnects < 50:
            handshakes = proxy.handshakes
            proxy.cut(0.1)
            cell_milliseconds(remote)
            reconnects += proxy.handshakes > handshakes
        idle.append(report_idle("Idle for a minute after 50 reconnects", cluster, remote))
        remote.run("%stop_session")

        # With its first job, Ray starts spare workers that outlast it.
        time.sleep(5)
        after = percent_of_a_core(cluster)
        print(f"Head after the session: {after:.1f}% of a core")
        cluster.request("POST", "/api/jobs/", json={"entrypoint": _SLEEPING_JOB}).raise_for_status()
        time.sleep(15)
        added = percent_of_a_core(cluster) - unused
        print(f"A Ray driver that only sleeps adds {added:.1f}% to the head before any job")
        for label, bare in (("before any job", unused), ("after the session", after)):
            added = " and ".join(f"{used - bare:.1f}%" for used in idle)
            print(f"An idle session adds {added} to the head as it is {label}")


if __name__ == "__main__":
    main()
