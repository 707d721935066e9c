"""A Ray driver beside the session kernel: it holds nodes, and sees that they get the packages.

The kernel cannot do the holding, since a cell's `ray.init` may reconnect it. Ray frees a driver's
placement group when the driver exits, however that happens.
"""

from __future__ import annotations

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TypedDict

from glue_ray_magics.cluster.nodes.other_nodes import bring_packages, other_nodes
from glue_ray_magics.common.wire_name import WireName
from glue_ray_magics.link.errors import (
    ErrorDescription,
    SessionStartError,
    describe_error,
    rebuild_error,
)
from glue_ray_magics.link.frames import Json

_NODE_WAIT_SECONDS = 10
# A sliver of a CPU would keep a task that needs the whole node from ever running.
_BUNDLE = {"memory": 2**20}


@dataclass
class Orders:
    """The line that the agent writes to that process's standard input."""

    prefix: str  # of the session's keys
    runtime_env: Json
    nodes: int  # how many to hold
    steps: int  # of the recipe, for the other nodes to take


class Event(WireName):
    """The process answers with lines of JSON, each an `_EventLine` with one of these keys."""

    STEP = "step"
    READY = "notes"
    FAILED = "error"


class _EventLine(TypedDict, total=False):
    """What comes with each `Event`."""

    step: str
    notes: list[str]
    error: ErrorDescription


class NodeReservation:
    """The agent's handle on that process."""

    def __init__(self, orders: Orders) -> None:
        self._events: queue.SimpleQueue[_EventLine] = queue.SimpleQueue()
        events, events_end = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(events_end)],
            # With the job's config, older Ray would ignore the runtime_env of the orders.
            env={k: v for k, v in os.environ.items() if k != "RAY_JOB_CONFIG_JSON_ENV_VAR"},
            stdin=subprocess.PIPE,
            pass_fds=[events_end],
        )
        os.close(events_end)
        assert self._process.stdin
        self._process.stdin.write(json.dumps(asdict(orders)).encode() + b"\n")
        self._process.stdin.flush()
        threading.Thread(target=self._listen, args=[events], daemon=True).start()

    def wait(self, report: Callable[[str], None], cancelled: threading.Event) -> list[str]:
        """Return notes for the user, once the nodes are ready. Raises GlueRayError."""
        while not cancelled.is_set():
            try:
                event = self._events.get(timeout=0.2)
            except queue.Empty:
                continue
            if Event.FAILED in event:
                raise rebuild_error(event["error"])
            if Event.READY in event:
                return event["notes"]
            report(event["step"])
        raise SessionStartError("The session was stopped while it started.")

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _listen(self, events: int) -> None:
        with open(events, "rb") as lines:
            for line in lines:
                self._events.put(json.loads(line))
        died = SessionStartError("The cluster's nodes could not be prepared; see %session_logs.")
        self._events.put({"error": describe_error(died)})


def _hold(nodes: int, report: Callable[[str], None]) -> list[str]:
    from ray.util.placement_group import placement_group

    report(f"Asking for {nodes} nodes")
    # Unlike the autoscaler's request_resources, this leaves other users' requests alone.
    group = placement_group([_BUNDLE] * nodes, strategy="STRICT_SPREAD")
    if group.wait(_NODE_WAIT_SECONDS):
        return []
    return [
        f"%min_workers asks for {nodes} nodes, and the cluster has {len(other_nodes()) + 1}. "
        "The request stands: more will join if the cluster can grow that far."
    ]


def main(events: int) -> None:
    import ray

    def tell(event: _EventLine) -> None:
        os.write(events, json.dumps(event).encode() + b"\n")

    def report(step: str) -> None:
        tell({"step": step})

    os.set_inheritable(events, False)
    orders = Orders(**json.loads(sys.stdin.readline()))
    try:
        ray.init(runtime_env=orders.runtime_env, log_to_driver=False, logging_level="error")
        notes = _hold(orders.nodes, report) if orders.nodes > 1 else []
        if orders.steps:
            notes += bring_packages(orders.prefix, orders.steps, report)
    except Exception as error:
        tell({"error": describe_error(error)})
        return
    tell({"notes": notes})
    if orders.nodes > 1:
        sys.stdin.read()  # until the agent is gone


if __name__ == "__main__":
    main(int(sys.argv[1]))
