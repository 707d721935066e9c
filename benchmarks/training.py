"""`%%distributed` beside Ray Train and stock Keras, on an embedded session of two nodes.

python -m benchmarks.training [--rounds 3] [--only again|throughput]
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.compare import compare
from tests.support.notebook import Notebook

SHORT_CELL = "%%distributed\nmodel = short_training(x, y)"
MNIST_CELL = "%%distributed\nresult = timed_fit(tutorial_network(), images, labels, BATCH)"
SAME_LOSS = 1e-4


def wait_for_an_idle_machine() -> None:
    """Ray Train's workers use a core for some seconds after its cell has ended."""
    for _ in range(30):
        if psutil.cpu_percent(interval=1) < 15:
            return


def running_again(notebook: Notebook, rounds: int) -> None:
    def seconds(cell: str) -> float:
        wait_for_an_idle_machine()
        started = time.perf_counter()
        notebook.run(cell)
        return time.perf_counter() - started

    notebook.run("x = np.random.default_rng(0).normal(size=(2048, 8)); y = x.sum(axis=1)")
    notebook.run(SHORT_CELL)
    contenders = {
        "TensorflowTrainer": lambda: seconds("through_ray_train(x, y)"),
        "%%distributed": lambda: seconds(SHORT_CELL),
    }
    print(compare("A short training cell, run again: seconds", contenders, rounds), flush=True)


def throughput(notebook: Notebook, rounds: int) -> None:
    notebook.run(
        "images, labels = digits()\nstock, silent = start_rivals(True), start_rivals(False)"
    )
    losses: dict[str, list[float]] = {}

    def ours(shared_memory: int) -> float:
        notebook.run(f"%%distributed\nos.environ['GLUE_RAY_SHARED_MEMORY'] = '{shared_memory}'")
        notebook.run(MNIST_CELL)
        speed, losses["ours"] = notebook.evaluate("result")
        return float(speed)

    def stock() -> float:
        speed, losses["stock"] = notebook.evaluate("stock_fit(stock)")
        return float(speed)

    contenders = {
        "%%distributed": lambda: ours(shared_memory=1),
        "%%distributed without shared memory, as between machines": lambda: ours(shared_memory=0),
        "stock MultiWorkerMirroredStrategy": stock,
        "two workers that never talk": lambda: float(notebook.evaluate("silent_fit(silent)")),
    }
    print(compare("Two-worker fit of the MNIST network: samples per second", contenders, rounds))
    # Later epochs prove nothing: in one process too, a change in the data's last bit can tip a
    # ReLU, and move the third epoch's loss by 0.015.
    gap = abs(losses["ours"][0] - losses["stock"][0])
    print(f"  difference from stock in the first epoch's loss: {gap:.1e}", flush=True)
    if not gap <= SAME_LOSS:
        raise SystemExit(f"The losses differ by more than {SAME_LOSS}: {losses}")


def main() -> None:
    parts = {"again": running_again, "throughput": throughput}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    # Ray Train keeps its results under the home folder.
    with tempfile.TemporaryDirectory() as folder, Notebook(folder, {"HOME": folder}) as notebook:
        notebook.run(Path(__file__).with_name("training_peers.py").read_text())
        notebook.run("%%distributed\npass")
        for name, measure in parts.items():
            if options.only in (None, name):
                measure(notebook, options.rounds)


if __name__ == "__main__":
    main()
