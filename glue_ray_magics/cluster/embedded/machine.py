"""What this machine, or this container, can give to a session."""

from __future__ import annotations

import contextlib
import math
import os
import resource
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

# The second is for macOS, which may refuse more although its hard limit reads "unlimited".
_OPEN_FILES_WANTED = (65_536, 10_240)


@dataclass(frozen=True)
class Machine:
    """What `plan_cluster` shares out. Sizes are in bytes."""

    cores: int
    memory: int
    shared_memory: int  # free in /dev/shm; 0 where there is none
    gpus: tuple[str, ...] = ()
    open_files: int | None = None  # the most for one process; None is no limit


def measure_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    core_limit, memory_limit = container_limits()
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return Machine(
        cores=max(1, int(min(cores or 1, core_limit))),
        memory=int(min(psutil.virtual_memory().total, memory_limit)),
        shared_memory=shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0,
        gpus=_gpus(),
        open_files=None if open_files == resource.RLIM_INFINITY else open_files,
    )


def raise_open_file_limit() -> None:
    """`ray.init` does this for the nodes that it starts. Ours would inherit macOS's 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _OPEN_FILES_WANTED:
        if hard != resource.RLIM_INFINITY:
            wanted = min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def container_limits(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> tuple[float, float]:
    """The tightest limits on cores and memory, among our control groups and their parents."""
    cores = memory = math.inf
    for folder in _control_groups(root, membership):
        for name in ("memory.max", "memory.limit_in_bytes"):
            memory = min([memory, *_numbers(folder / name)])
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, quota[0] / quota[1])
    return cores, memory


def _control_groups(root: Path, membership: Path) -> list[Path]:
    folders = []
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            path = Path(group.lstrip("/"))
            folders += [root / controllers / each for each in (path, *path.parents)]
    return folders


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which mean no limit."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []


def _gpus() -> tuple[str, ...]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not shutil.which("nvidia-smi"):
        return ()
    if visible is not None:
        return tuple(each for each in visible.split(",") if each.strip() not in ("", "-1"))
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(listed.stdout.split())
