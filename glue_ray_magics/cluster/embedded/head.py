"""The program that starts an embedded cluster and then runs its autoscaler.

It reads the plan on standard input, and writes a JSON line to standard output for each node.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from glue_ray_magics.cluster.embedded.nodes import Nodes, Provider
from glue_ray_magics.cluster.embedded.plan import ClusterPlan, NodeStarted
from glue_ray_magics.cluster.ray_private import run_autoscaler

# The first cell gets the cores before the dashboard does.
_DASHBOARD_DELAY_SECONDS = 2.0


def main(folder: Path, working_dir: str) -> None:
    plan = ClusterPlan.decode(sys.stdin.read())
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # Workers start where their node did.
    os.chdir(working_dir)
    nodes = Provider.nodes = Nodes(plan, folder, _hide_home(folder))
    started = NodeStarted(address=nodes.head.gcs_address, logs=nodes.head.log_folder)
    print(json.dumps(started), file=reports)
    with ThreadPoolExecutor() as pool:
        for _ in pool.map(nodes.start, range(1, plan.min_nodes)):
            print(json.dumps(started), file=reports)
    threading.Thread(target=_exit_when_dead, args=[nodes], daemon=True).start()
    threading.Timer(_DASHBOARD_DELAY_SECONDS, nodes.head.start_dashboard).start()
    run_autoscaler(nodes.head.gcs_address, nodes.autoscaler_config)


def _hide_home(folder: Path) -> dict[str, str]:
    """Give the head's own processes a home and a TMPDIR. Returns the user's, for the workers.

    The dashboard probes cloud metadata addresses unless its home has a cluster configuration,
    and it puts sockets in TMPDIR, which may be too long for them.
    """
    users = {"HOME": os.path.expanduser("~"), "TMPDIR": os.environ.get("TMPDIR", "/tmp")}
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(folder), TMPDIR=str(folder))
    return users


def _exit_when_dead(nodes: Nodes) -> None:
    while nodes.head.is_alive():
        time.sleep(0.5)
    print("The head node's raylet or GCS has exited.", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
