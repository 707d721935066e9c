"""The private names of Ray's by which embedded nodes are started and scaled.

Ray's public ways either cannot scale or stop every cluster on the machine. Each name here is
needed to start a session, so tests/cluster/embedded/test_nodes.py fails when one moves.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams


class RayNode(Node):  # type: ignore[misc]
    """A node whose dashboard can be started later: Ray would wait seconds for it."""

    def __init__(self, *, head: bool, **parameters: Any) -> None:
        super().__init__(RayParams(**parameters), head, shutdown_at_exit=False, spawn_reaper=False)

    def start_api_server(self, **options: Any) -> None:
        self._dashboard_options = options

    def start_dashboard(self) -> None:
        super().start_api_server(**self._dashboard_options)

    def is_alive(self) -> bool:
        vital = [self.all_processes.get(name, []) for name in ("raylet", "gcs_server")]
        return all(each.process.poll() is None for group in vital for each in group)

    def stop(self) -> None:
        self.kill_all_processes(check_alive=False, allow_graceful=True)


def run_autoscaler(address: str, read_config: Callable[[], dict[str, Any]]) -> None:
    """Run Ray's autoscaler in this process, for ever."""
    from ray.autoscaler._private.monitor import Monitor

    Monitor(address, read_config).run()
