"""Cells that hold a lot of data, on an embedded session, beside stock ipykernel.

python -m benchmarks.large_cells [--rounds N]
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.cells import ours_and_stock
from benchmarks.compare import compare
from benchmarks.kernels import timed_cell
from tests.support.notebook import Notebook

LIST = f"values = {list(range(100_000, 225_000))}"
STRING = f"text = '{'lorem ips ' * 1_000_000}'"
CELLS = {
    "A 1 MB list literal": LIST,
    "A 10 MB string": STRING,
    "A 10 MB string, and code below it": f"{STRING}\nsize = len(text)",
}


def timed(notebook: Notebook, code: str) -> Callable[[], float]:
    """Each round's cell is new, so that no cache answers for it."""
    rounds = itertools.count()
    # The empty cell counts any work that the first one put off.
    return lambda: timed_cell(notebook, f"{code}  # {next(rounds)}") + timed_cell(notebook, "pass")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, ours_and_stock(Path(folder)) as (ours, stock):
        for name, code in CELLS.items():
            contenders = {"glue_ray": timed(ours, code), "ipykernel": timed(stock, code)}
            print(compare(f"{name}, seconds", contenders, rounds))


if __name__ == "__main__":
    main()
