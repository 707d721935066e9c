"""What a lost worker costs, and what being ready for one costs, on a session of two nodes.

python -m benchmarks.recovery [--rounds 3] [--only death|snapshots]
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
import time
from pathlib import Path

from benchmarks.compare import compare
from tests.support.notebook import Notebook

OWN_CORE = """
if hasattr(os, "sched_setaffinity"):
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {rank % os.cpu_count()})
"""
# The next step is the first that ends after the death, and that no worker had finished before it.
DEATH = """%%distributed
class Kill(tf.keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        step = int(self.model.optimizer.iterations)
        if step == 75 and not os.path.exists("died"):
            np.savetxt("died", [time.time()])
            os.kill({victim}, 9)
        if step == 76:
            np.savetxt("stepped", [time.time()])
            self.model.stop_training = True
tutorial_network().fit(images, labels, BATCH, 2, verbose=0, callbacks=[Kill()])
"""
AFRESH = """%%distributed --restart
stamp = tf.keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda *_: np.savetxt("stepped", [time.time()])
)
tutorial_network().fit(images, labels, BATCH, steps_per_epoch=1, verbose=0, callbacks=[stamp])
"""
FIT = "result = timed_fit(tutorial_network(), images, labels, BATCH)"


def death(notebook: Notebook, folder: Path, rounds: int) -> None:
    def stamp(name: str) -> float:
        value = float((folder / name).read_text())
        (folder / name).unlink()
        return value

    def after_death(rank: int) -> float:
        notebook.run("%%distributed\nnp.savetxt(f'pid{rank}', [os.getpid()])")
        notebook.run(DEATH.format(victim=int(stamp(f"pid{rank}"))))
        return stamp("stepped") - stamp("died")

    def afresh() -> float:
        began = time.time()
        notebook.run(AFRESH)
        return stamp("stepped") - began

    contenders = {
        "rank 0 dies": lambda: after_death(0),
        "rank 1 dies": lambda: after_death(1),
        "starting the group afresh": afresh,
    }
    result = compare("From a worker's death to the next step: seconds", contenders, rounds)
    print(f"{result}\n  {result.describe_ratio('rank 1 dies', 'starting the group afresh')}")


def snapshots(notebook: Notebook, folder: Path, rounds: int) -> None:
    numbers = itertools.count()

    def seconds(options: str) -> float:
        notebook.run(f"%%distributed {options}\n{FIT}")
        return float(1000 / notebook.evaluate("result[0]"))

    notebook.run(f"%%distributed\n{OWN_CORE}")
    seconds("")
    contenders = {
        "kept in the session": lambda: seconds(""),
        "also in a folder": lambda: seconds(f"--checkpoint run{next(numbers)}"),
        "off": lambda: seconds("--max-restarts 0"),
    }
    result = compare("Snapshots of the MNIST fit: seconds for 1,000 rows", contenders, 3 * rounds)
    print(f"{result}\n  {result.describe_ratio('also in a folder', 'off')}", flush=True)


def main() -> None:
    parts = {"snapshots": snapshots, "death": death}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Notebook(folder) as notebook:
        notebook.run(Path(__file__).with_name("training_peers.py").read_text())
        notebook.run("images, labels = digits()")
        for name, measure in parts.items():
            if options.only in (None, name):
                measure(notebook, Path(folder), options.rounds)


if __name__ == "__main__":
    main()
