"""Two Ray nodes, each on a core and in a network namespace of its own, joined by one link."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.train.quiet_ray import quiet_ray_environment

HEAD, OTHER, PORT = "10.77.0.1", "10.77.0.2", 6379
_START_SECONDS = 120


def enter_private_namespaces(module: str) -> None:
    """Runs the benchmark again where it can reach nothing, and where its end ends every node."""
    if os.getpid() == 1:
        return
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] * bool(os.getuid())
    probe = [*unshare, "tc", "-V"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        raise SystemExit(f"{module} needs Linux, iproute2 and the right to make namespaces.")
    os.execvp("unshare", [*unshare, sys.executable, "-u", "-m", module, *sys.argv[1:]])


class Link:
    """A pair of virtual Ethernet devices, between this namespace and a new one."""

    def __init__(self) -> None:
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        assert holder.stdout is not None
        holder.stdout.readline()
        # What to put before a command to run it at either end.
        self.ends: list[list[str]] = [[], ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]]
        _run(f"ip link add name wire type veth peer name wire netns {holder.pid}")
        for end, address in zip(self.ends, (HEAD, OTHER), strict=True):
            for command in (
                f"addr add {address}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                _run(f"ip {command}", end)

    @contextlib.contextmanager
    def shaped(self, bits_per_second: int) -> Iterator[None]:
        """In each direction. The burst is a millisecond's worth, so pauses earn little."""
        bucket = f"rate {bits_per_second}bit burst {bits_per_second // 8000} latency 50ms"
        for end in self.ends:
            _run(f"tc qdisc add dev wire root tbf {bucket}", end)
        try:
            yield
        finally:
            for end in self.ends:
                _run("tc qdisc del dev wire root", end)


def _run(command: str, end: list[str] | None = None) -> None:
    subprocess.run([*(end or ()), *command.split()], check=True)


@contextlib.contextmanager
def two_machines() -> Iterator[Link]:
    """Call `enter_private_namespaces` first. Inside this, Ray is connected to the two."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("This benchmark needs two cores.")
    link = Link()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(quiet_ray_environment(Path(folder)), TF_USE_LEGACY_KERAS="1")
        os.environ.update(GLUE_RAY_NODE_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", RAY_TMPDIR=folder)
        roles = (
            f"--head --port={PORT} --include-dashboard=false --node-ip-address={HEAD}",
            f"--address={HEAD}:{PORT} --node-ip-address={OTHER}",
        )
        for end, core, role in zip(link.ends, cores, roles, strict=False):
            start = f"start {role} --num-cpus=4 --object-store-memory={500 * 2**20}"
            program = [sys.executable, "-m", "ray.scripts.scripts", *start.split()]
            command = [*end, "taskset", "-c", str(core), *program]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=_START_SECONDS)
        import ray

        ray.init(f"{HEAD}:{PORT}", log_to_driver=False, _node_ip_address=HEAD)
        deadline = time.monotonic() + _START_SECONDS
        while len(ray.nodes()) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        try:
            yield link
        finally:
            ray.shutdown()
