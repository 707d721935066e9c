"""Cells, output and start-up on an embedded session, beside stock ipykernel and plain Ray.

python -m benchmarks.cells [--rounds N] [NAME...]
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.compare import compare
from benchmarks.kernels import ONE_NODE, session_processes, timed_cell
from tests.cluster.environment.index import build_wheel
from tests.support.notebook import Notebook, kernel_environment

LINES = "for i in range({}):\n    print(i)"
FLUSHED = "for i in range({}):\n    print(f'{{i:2000}}', flush=True)"
TASK = "ray.get(ray.remote(lambda: 1).remote())"


@contextlib.contextmanager
def ours_and_stock(folder: Path) -> Iterator[tuple[Notebook, Notebook]]:
    with Notebook(folder, ONE_NODE) as ours, Notebook(folder, kernel_name="python3") as stock:
        ours.run("import os")
        # Ray's dashboard starts in the background, and would compete for the cores.
        time.sleep(10)
        yield ours, stock


def typical(notebook: Notebook, code: str) -> Callable[[], float]:
    return lambda: statistics.median(timed_cell(notebook, code) for _ in range(50))


def round_trip(folder: Path, rounds: int) -> None:
    with ours_and_stock(folder) as (ours, stock), Notebook(folder, kernel_name="python3") as px:
        px.run("import ipyparallel; engines = ipyparallel.Cluster(n=1).start_and_connect_sync()")
        contenders = {
            "glue_ray": typical(ours, "1 + 1"),
            "ipykernel": typical(stock, "1 + 1"),
            "%%px": typical(px, "%%px\n1 + 1"),
        }
        print(compare("Round trip of a trivial cell, seconds", contenders, rounds))
        px.run("engines.cluster.stop_cluster_sync()")


def output(folder: Path, rounds: int) -> None:
    with ours_and_stock(folder) as (ours, stock):
        for name, code in (
            ("200,000 printed lines", LINES.format(200_000)),
            ("20,000 flushed lines of 2 KB", FLUSHED.format(20_000)),
        ):
            contenders = {
                "glue_ray": lambda code=code: timed_cell(ours, code),
                "ipykernel": lambda code=code: timed_cell(stock, code),
            }
            print(compare(f"{name}, seconds", contenders, rounds))


def kernel_start(folder: Path, rounds: int) -> None:
    def start(name: str) -> float:
        began = time.perf_counter()
        with Notebook(folder, kernel_name=name, wait=False) as notebook:
            notebook.client.kernel_info(reply=True, timeout=60)
            return time.perf_counter() - began

    contenders = {"glue_ray": lambda: start("glue_ray"), "ipykernel": lambda: start("python3")}
    print(compare("Notebook kernel start, seconds", contenders, rounds))


def first_task(folder: Path, rounds: int) -> None:
    def script() -> float:
        code = f"import ray; ray.init(object_store_memory=2 * 10**8); print({TASK}, flush=True)"
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-c", code],
            env=kernel_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process:
            assert process.stdout.readline() == b"1\n"
            return time.perf_counter() - began

    def session(settings: str = "") -> float:
        with Notebook(folder, ONE_NODE) as notebook:
            seconds = timed_cell(notebook, f"{settings}\n{TASK}")
            notebook.run("%stop_session")
        return seconds

    packages = f"%additional_python_modules {build_wheel(folder, 'benchmark_kit', '1.0')}"
    session(packages)
    contenders = {
        "glue_ray": session,
        "script": script,
        "glue_ray with cached packages": lambda: session(packages),
    }
    comparison = compare("First cell to first Ray task, seconds", contenders, rounds)
    print(comparison)
    print(f"  {comparison.describe_ratio('glue_ray with cached packages', 'glue_ray')}")


def growth(folder: Path, rounds: int) -> None:
    """Ten times the work should take at most ten times the time and memory."""
    works: dict[str, Callable[[Notebook, int], float]] = {
        "100 cells": lambda notebook, n: sum(
            timed_cell(notebook, "len('')") for _ in range(100 * n)
        ),
        "200,000 lines": lambda notebook, n: timed_cell(notebook, LINES.format(200_000 * n)),
        "4 MB in flushed lines": lambda notebook, n: timed_cell(notebook, FLUSHED.format(2000 * n)),
    }
    with Notebook(folder, ONE_NODE) as notebook:
        notebook.run("import os")
        time.sleep(10)
        processes = session_processes(notebook)
        for name, work in works.items():
            seconds, memory = [], []
            for times in (1, 10):
                seconds.append(work(notebook, times))
                memory.append(sum(map(_resident, processes.values())))
            print(
                f"Ten times {name}: {seconds[1] / seconds[0]:.1f} times the time, "
                f"{memory[1] / memory[0]:.2f} times the memory of both kernels and the agent"
            )


def _resident(process: psutil.Process) -> int:
    return process.memory_info().rss


BENCHMARKS = {
    each.__name__: each for each in (round_trip, output, kernel_start, first_task, growth)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    for name in options.names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            BENCHMARKS[name](Path(folder), options.rounds)


if __name__ == "__main__":
    main()
