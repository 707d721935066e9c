"""What a session keeps of replaced models, and of large arrays, on two embedded nodes.

python -m benchmarks.memory [--only models|arrays] [--keras 2|3]
"""

from __future__ import annotations

import argparse
import tempfile
import time

import psutil

from tests.support.notebook import Notebook

MUST_REACH = 1.1
RUNS = 10
ARRAY_BYTES = 500 * 10**6

SETUP = """
import os, time, numpy as np
from tensorflow import keras
x = np.random.default_rng(0).normal(size=(128, 5000)).astype("float32")
"""
# 25 million parameters, and twice as many values again in the optimizer.
MODEL_CELL = """%%distributed
model = keras.Sequential([keras.Input((5000,)), keras.layers.Dense(5000), keras.layers.Dense(1)])
model.compile("adam", "mse")
history = model.fit(x, x[:, 0], batch_size=64, verbose=0)
"""
ARRAY_CELL = """%%distributed
model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
steps = []
note = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: steps.append(time.time()))
model.fit(rows, labels, batch_size=4096, verbose=0, callbacks=[note])
"""


def own_processes(notebook: Notebook) -> dict[str, psutil.Process]:
    kernel = psutil.Process(notebook.evaluate("os.getpid()"))
    everyone = kernel.parent().children(recursive=True)
    workers = [each for each in everyone if "".join(each.cmdline()).startswith("ray::Worker")]
    return {"session": kernel, **{f"worker {n}": each for n, each in enumerate(workers)}}


def megabytes(notebook: Notebook) -> dict[str, float]:
    """Proportional sizes, so that shared pages count once. Ray's fixed store is left out."""
    time.sleep(2)  # for what is freed after the cell has ended
    return {
        name: sum(m.pss for m in process.memory_maps() if "plasma" not in m.path) / 1e6
        for name, process in own_processes(notebook).items()
    }


def describe(sizes: dict[str, float]) -> str:
    each = ", ".join(f"{name} {size:.0f}" for name, size in sizes.items())
    return f"{sum(sizes.values()):.0f} MB ({each})"


def models(notebook: Notebook) -> None:
    print("Memory after runs of a cell with 25 million parameters", flush=True)
    totals = {}
    for run in range(1, RUNS + 1):
        notebook.run(MODEL_CELL)
        if run in (1, 2, RUNS):
            sizes = megabytes(notebook)
            totals[run] = sum(sizes.values())
            print(f"  after {run}: {describe(sizes)}", flush=True)
    ratio = totals[RUNS] / totals[2]
    print(f"  after {RUNS} / after 2: {ratio:.2f} (must reach {MUST_REACH}, goal 1)", flush=True)
    notebook.run("del model, history")


def arrays(notebook: Notebook) -> None:
    def first_step(rows: int) -> float:
        notebook.run(f"rows = np.ones(({rows}, 1000), 'float32'); labels = rows[:, 0].copy()")
        began = time.time()
        notebook.run(ARRAY_CELL)
        return float(notebook.evaluate("steps[0]")) - began

    first_step(8192)
    small, before = first_step(8192), megabytes(notebook)
    large, after = first_step(ARRAY_BYTES // 4000), megabytes(notebook)
    added = sum(after[name] - before[name] for name in after if name != "session")
    print("A fit on an array of 500 MB")
    print(f"  first step after {large:.1f} s, and after {small:.1f} s with 33 MB")
    print(f"  copies in the two workers: {added * 1e6 / ARRAY_BYTES:.2f}", flush=True)


def main() -> None:
    parts = {"arrays": arrays, "models": models}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--keras", choices=["2", "3"], default="2")
    options = parser.parse_args()
    if not psutil.LINUX:
        print("The memory benchmarks need Linux.")
        return
    for name, measure in parts.items():
        if options.only in (None, name):
            variables = {"GLUE_RAY_KERAS_VERSION": options.keras}
            with tempfile.TemporaryDirectory() as folder, Notebook(folder, variables) as notebook:
                notebook.run(SETUP)
                measure(notebook)


if __name__ == "__main__":
    main()
