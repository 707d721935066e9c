"""A two-worker fit whose input sleeps, as one that reads from S3 does, beside one process.

python -m benchmarks.input [--rounds 3] [--only Sequence|pipeline]
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from benchmarks.compare import compare
from tests.support.notebook import Notebook

INPUTS = {"Sequence": "SleepingRows()", "pipeline": "sleeping_pipeline()"}
SAME_LOSS = 1e-4


def measure(notebook: Notebook, name: str, rounds: int) -> None:
    fit = f"result = timed_fit({INPUTS[name]})"
    results: dict[str, list[dict[str, float]]] = {"%%distributed": [], "one process": []}

    def speed(contender: str, cell: str) -> float:
        notebook.run(cell)
        results[contender].append(notebook.evaluate("result"))
        return results[contender][-1]["speed"]

    contenders = {
        "%%distributed": lambda: speed("%%distributed", f"%%distributed\n{fit}"),
        "one process": lambda: speed("one process", fit),
    }
    print(compare(f"A fit whose {name} sleeps: samples per second", contenders, rounds))
    pairs = list(zip(*results.values()))
    # On one core, TensorFlow sometimes pauses between two epochs of the one process.
    for key, what in (("best_epoch", "each one's best epoch"), ("seconds", "the whole fit")):
        ratios = ", ".join(f"{alone[key] / ours[key]:.2f}" for ours, alone in pairs)
        print(f"  the same for {what}: {ratios}", flush=True)
    if not all(abs(ours["loss"] - alone["loss"]) <= SAME_LOSS for ours, alone in pairs):
        raise SystemExit(f"The losses differ by more than {SAME_LOSS}: {results}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=INPUTS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Notebook(folder, {"HOME": folder}) as notebook:
        notebook.run(Path(__file__).with_name("input_cells.py").read_text())
        notebook.run("%%distributed\nkeep_to_core(rank)")
        notebook.run("keep_to_core(0)")
        for name in INPUTS:
            if options.only in (None, name):
                measure(notebook, name, options.rounds)


if __name__ == "__main__":
    main()
