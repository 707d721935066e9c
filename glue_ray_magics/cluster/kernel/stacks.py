"""`%stacks`: the line that each busy worker is on.

Workers dump their stacks on a signal. Unlike a profiler that needs no privilege, and unlike a
remote call it works while the worker is in native code.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import signal
import time
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from glue_ray_magics.cluster.kernel.output.worker_output import WorkerOutput, label_of

_THREAD_LINE = re.compile(r"(?:Current thread|Thread) 0x[0-9a-f]+ .*\(most recent call first\):")
_FRAME_LINE = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_LIBRARY = re.compile(
    r"[/\\](?:site|dist)-packages[/\\]|[/\\]lib[/\\]python\d|^<frozen |/glue_ray_magics/"
)
_ANSWER_SECONDS = 3.0

Line = tuple[str, int, str]


@dataclass
class _Dump:
    """One worker's stacks, as far as their lines have arrived."""

    label: str
    threads: list[list[Line]] = field(default_factory=list)


def describe_busy_workers(output: WorkerOutput) -> str:
    dumps: dict[tuple[str, str], _Dump] = {}

    def claim(batch: dict[str, Any], line: str) -> bool:
        key = (str(batch.get("ip")), str(batch["pid"]))
        if _THREAD_LINE.fullmatch(line):
            dumps.setdefault(key, _Dump(label_of(batch))).threads.append([])
            return True
        if key not in dumps or not batch["is_err"]:
            return False
        if match := _FRAME_LINE.fullmatch(line):
            dumps[key].threads[-1].append((match[1], int(match[2]), match[3]))
        return bool(match) or line.strip() in ("", "...", "<no Python frame>")

    with output.claiming(claim):
        signalled = sum(ray.get(_on_every_node(), timeout=60))
        deadline = time.monotonic() + _ANSWER_SECONDS
        while len(dumps) < signalled and time.monotonic() < deadline:
            time.sleep(0.05)
        output.collect(time.monotonic())
    lines = [
        _format(dump.label, line) for dump in dumps.values() for line in _busy_lines(dump.threads)
    ]
    if signalled > len(dumps):
        lines.append(f"{signalled - len(dumps)} workers did not answer.")
    return "\n".join(lines) or "No worker is busy."


def _on_every_node() -> list[Any]:
    def signal_workers() -> int:
        job = ray.get_runtime_context().get_job_id()
        count = 0
        for worker in psutil.Process(os.getppid()).children():
            # On macOS, psutil lets the last two through.
            with contextlib.suppress(psutil.Error, OSError, SystemError):
                title = "".join(worker.cmdline()[:1])
                if worker.pid == os.getpid() or not title.startswith("ray::"):
                    continue
                ours = worker.environ().get("RAY_JOB_ID", job) == job
                if ours and not title.startswith(("ray::IDLE", "ray::Dashboard", "ray::Runtime")):
                    worker.send_signal(signal.SIGURG)
                    count += 1
        return count

    task = ray.remote(signal_workers)
    return [
        task.options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote()
        for node in ray.nodes()
        if node["Alive"]
    ]


def _busy_lines(threads: list[list[Line]]) -> list[Line]:
    """Each thread's innermost line of users' code, or else where a busy main thread is."""
    own = [next((line for line in each if not _LIBRARY.search(line[0])), None) for each in threads]
    if any(own):
        return list(dict.fromkeys(line for line in own if line))
    main = threads[-1]
    return main[:1] if main and main[0][2] != "main_loop" else []


def _format(label: str, line: Line) -> str:
    path, number, function = line
    place = "a cell" if re.search(r"ipykernel_\d+|<ipython-input", path) else path
    source = linecache.getline(path, number).strip()
    return f"{label} {function}, line {number} of {place}" + (f": {source}" if source else "")
