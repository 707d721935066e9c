"""A PyTorch loop under `%%distributed` beside `TorchTrainer` and `torchrun`, on two processes.

python -m benchmarks.pytorch [--rounds 3] [--only again|throughput]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.compare import compare
from benchmarks.training import wait_for_an_idle_machine
from tests.support.notebook import Notebook

PEERS = Path(__file__).with_name("torch_peers.py")
CELL = """%%distributed
model, data = {}()
result = train(model, shard(DataLoader(data, BATCH, shuffle=True)), {})
"""
SHORT_CELL, IMAGE_CELL = CELL.format("small_work", 5), CELL.format("image_work", 4)


def torchrun(work: str) -> float:
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*launch, "--master-addr=127.0.0.1", "--master-port=29511", PEERS, work]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return float(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def running_again(notebook: Notebook, rounds: int) -> None:
    def timed(work: Callable[[], object]) -> Callable[[], float]:
        def seconds() -> float:
            wait_for_an_idle_machine()
            started = time.perf_counter()
            work()
            return time.perf_counter() - started

        return seconds

    contenders = {
        "TorchTrainer": timed(lambda: notebook.run("through_ray_train()")),
        "%%distributed": timed(lambda: notebook.run(SHORT_CELL)),
        "torchrun": timed(lambda: torchrun("small")),
    }
    found = compare("A short PyTorch cell, run again: seconds", contenders, rounds)
    print(f"{found}\n  {found.describe_ratio('torchrun', '%%distributed')}", flush=True)


def throughput(notebook: Notebook, rounds: int) -> None:
    def ours() -> float:
        notebook.run(IMAGE_CELL)
        return float(notebook.evaluate("result"))

    notebook.run("%%distributed\nkeep_to_core(rank)")
    contenders = {"%%distributed": ours, "torchrun with DDP": lambda: torchrun("images")}
    print(compare("A small CNN on two workers: samples per second", contenders, rounds), flush=True)


def main() -> None:
    parts = {"again": running_again, "throughput": throughput}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    # Ray Train keeps its results under the home folder.
    with tempfile.TemporaryDirectory() as folder, Notebook(folder, {"HOME": folder}) as notebook:
        notebook.run(PEERS.read_text())
        notebook.run(SHORT_CELL)
        for name, measure in parts.items():
            if options.only in (None, name):
                measure(notebook, options.rounds)


if __name__ == "__main__":
    main()
