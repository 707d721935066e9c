"""The speed of the link to a Ray cluster, over loopback: `python -m benchmarks.link [PART...]`.

With `--rounds 2`, all parts together take under three minutes.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.compare import compare
from benchmarks.kernels import timed_cell
from benchmarks.long_line import LongLine
from benchmarks.plain_http import PlainHttp
from tests.backends.jobs.cluster import Cluster, stock_cluster
from tests.released.package import ABSENT, unpack_released
from tests.support.notebook import Notebook

_DELAY_SECONDS = 0.03
_CELL_ROUNDS = 60  # one round's ratio varies by a fifth either way
_HTTP_METHODS = {"%pull": "GET", "%push": "PUT"}


@dataclass
class Bench:
    """What the parts share."""

    folder: Path
    cluster: Cluster
    megabytes: int
    rounds: int

    @contextlib.contextmanager
    def session(self, **variables: object) -> Iterator[Notebook]:
        """Both of its kernels hold `big`, and have made a first transfer each way."""
        with Notebook(self.folder, {**self.cluster.variables, **variables}) as notebook:
            make = f"import numpy\nbig = numpy.random.rand({self.megabytes * 2**17})"
            notebook.run(f"%%local\n{make}")
            notebook.run(f"{make}\nsmall = big[: 2**19]")
            notebook.run("%pull small\n%push small")
            yield notebook
            notebook.run("%stop_session")


def cells(bench: Bench) -> None:
    def milliseconds(notebook: Notebook) -> float:
        return 1000 * statistics.median(timed_cell(notebook, "print(1)") for _ in range(20))

    with bench.session() as ours, Notebook(bench.folder, kernel_name="python3") as stock:
        contenders = {
            "cluster": partial(milliseconds, ours),
            "ipykernel": partial(milliseconds, stock),
        }
        print(compare("Round trip of a trivial cell, ms", contenders, _CELL_ROUNDS))


def _alone(notebook: Notebook, rivals: list[Notebook], code: str) -> float:
    """A rival's notebook kernel is held still: it polls the same Ray long after its own turn."""
    time.sleep(1)
    with contextlib.ExitStack() as held:
        for rival in rivals:
            kernel = psutil.Process(rival.pid)
            kernel.suspend()
            held.callback(kernel.resume)
        return timed_cell(notebook, code)


def transfers(bench: Bench) -> None:
    with contextlib.ExitStack() as stack:
        notebooks = {"today": stack.enter_context(bench.session())}
        if released := unpack_released(bench.folder / "released"):
            notebooks["released"] = stack.enter_context(bench.session(PYTHONPATH=released))
        else:
            print(f"The released version is left out: {ABSENT}")
        http = stack.enter_context(contextlib.closing(PlainHttp(bench.megabytes * 2**20)))
        for magic, method in _HTTP_METHODS.items():
            contenders = {
                name: partial(
                    _alone,
                    notebook,
                    [each for each in notebooks.values() if each is not notebook],
                    f"{magic} big",
                )
                for name, notebook in notebooks.items()
            }
            contenders["plain HTTP"] = partial(http.seconds, method)
            print(compare(f"Seconds to {magic} {bench.megabytes} MB", contenders, bench.rounds))


def delay(bench: Bench) -> None:
    """Both contenders go through the same proxy, so its own work cancels out."""
    with (
        contextlib.closing(LongLine(bench.cluster.port)) as line,
        bench.session(GLUE_RAY_CLUSTER=line.url) as notebook,
    ):

        def seconds(magic: str, each_way: float) -> float:
            line.seconds = each_way
            return timed_cell(notebook, f"{magic} big")

        for magic in _HTTP_METHODS:
            contenders = {
                f"{1000 * _DELAY_SECONDS:.0f} ms each way": partial(seconds, magic, _DELAY_SECONDS),
                "no delay": partial(seconds, magic, 0),
            }
            print(compare(f"Seconds to {magic} {bench.megabytes} MB", contenders, bench.rounds))


def main() -> None:
    parts = {part.__name__: part for part in (cells, transfers, delay)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5, help="of each transfer")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder, stock_cluster(folder, nodes=1) as cluster:
        bench = Bench(Path(folder), cluster, given.megabytes, given.rounds)
        for name in given.parts or parts:
            parts[name](bench)


if __name__ == "__main__":
    main()
