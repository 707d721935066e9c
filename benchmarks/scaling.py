"""What a second worker gains, and what the network between the two costs.

python -m benchmarks.scaling [--rounds 5] [--only mnist|shaped|bytes]
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import two_machines
from benchmarks.compare import compare

GIGABIT = 10**9
WIDE_BYTES = 4 * 5_005_000
# The first leaves the link as the limit. With the second, computing takes about as long.
WIDE_BATCHES = (256, 1024)


class Session:
    """An IPython shell with `%%distributed`, in this process."""

    def __init__(self) -> None:
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        from glue_ray_magics.cluster.kernel import distributed_magic

        self._shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        distributed_magic.register(self._shell, 2)
        self.run(Path(__file__).with_name("training_peers.py").read_text())
        self.run("images, labels = digits()\nsilent = start_rivals(False)")

    def run(self, cell: str) -> Any:
        """What the cell leaves in `result`."""
        self._shell.run_cell(cell, store_history=True).raise_error()
        return self._shell.user_ns.get("result")

    def on_workers(self, expression: str, shared_memory: bool, workers: int = 2) -> Any:
        switch = f"os.environ['GLUE_RAY_SHARED_MEMORY'] = '{shared_memory:d}'"
        return self.run(f"%%distributed --workers {workers}\n{switch}\nresult = {expression}")


def mnist(session: Session, link: two_machines.Link, rounds: int) -> None:
    fit = "timed_fit(tutorial_network(), images, labels, BATCH)[0]"
    ours, apart = "with shared memory", "in two network namespaces"
    alone, silent = "one process on one core", "two workers that never talk"
    contenders = {
        ours: lambda: session.on_workers(fit, shared_memory=True),
        alone: lambda: session.run("result = ray.get(silent[0].fit_whole.remote())[0]"),
        apart: lambda: session.on_workers(fit, shared_memory=False),
        silent: lambda: session.run("result = silent_fit(silent)"),
    }
    found = compare("Two-worker fit of the MNIST network: samples per second", contenders, rounds)
    print(found)
    for pair in ((apart, silent), (apart, alone), (silent, alone)):
        print(f"  {found.describe_ratio(*pair)}")


def shaped(session: Session, link: two_machines.Link, rounds: int) -> None:
    # Each of two ranks sends the gradients once.
    transfer = f"result = bare_transfer(silent, {WIDE_BYTES})"
    at_line_rate = 8 * WIDE_BYTES / GIGABIT
    for batch in WIDE_BATCHES:
        compute = f"result = max(ray.get([each.wide_step.remote({batch // 2}) for each in silent]))"
        contenders: dict[str, Callable[[], float]] = {
            "%%distributed": functools.partial(session.on_workers, f"wide_step({batch})", False),
            "compute": functools.partial(session.run, compute),
            "its bytes": functools.partial(session.run, transfer),
        }
        name = f"5 million parameters over 1 Gbit/s, in batches of {batch}: seconds per step"
        with link.shaped(GIGABIT):
            found = compare(name, contenders, min(rounds, 3))
        samples = found.samples
        samples["the larger"] = list(map(max, samples["compute"], samples["its bytes"]))
        samples["the same with no TCP headers"] = [max(s, at_line_rate) for s in samples["compute"]]
        print(found)


def traffic(session: Session, link: two_machines.Link, rounds: int) -> None:
    print("Bytes that each rank sends for a step of the MNIST network, without shared memory")
    for workers in (2, 3, 4):
        sent = session.on_workers("bytes_per_step(images, labels)", False, workers)
        print(f"  {workers} workers: {', '.join(f'{each:,.0f}' for each in sent)}")


def main() -> None:
    parts = {"mnist": mnist, "shaped": shaped, "bytes": traffic}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    two_machines.enter_private_namespaces("benchmarks.scaling")
    with two_machines.two_machines() as link:
        session = Session()
        for name, measure in parts.items():
            if options.only in (None, name):
                measure(session, link, options.rounds)


if __name__ == "__main__":
    main()
