"""A long run that looks for leaks and leftovers. It exits non-zero if it finds any.

python -m benchmarks.soak [--cells N] [--sessions N] [--seed N] [NAME...]
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import signal
import socket
import struct
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.kernels import ONE_NODE, session_processes, timed_cell
from glue_ray_magics.link.frames import Frame
from tests.support.leftovers import Traces
from tests.support.notebook import Notebook, wait_until

CELLS = (
    "total = sum(range({n}))",
    "print('line {n}\\n' * 20)",
    "{n} * 2",
    "display({{'text/html': '<b>{n}</b>'}}, raw=True)",
)


def cells(folder: Path, options: argparse.Namespace) -> None:
    def growth(notebook: Notebook, processes: dict[str, psutil.Process]) -> dict[str, float]:
        def run(count: int) -> dict[str, int]:
            for n in range(count):
                timed_cell(notebook, CELLS[n % len(CELLS)].format(n=n))
            return {name: process.memory_info().rss for name, process in processes.items()}

        before, after = run(200), run(options.cells)
        return {name: (after[name] - before[name]) / 2**20 for name in processes}

    with Notebook(folder, kernel_name="python3") as stock:
        (allowed,) = growth(stock, {"ipykernel": psutil.Process(stock.pid)}).values()
    with Notebook(folder, ONE_NODE) as notebook:
        grown = growth(notebook, session_processes(notebook))
    print(f"Growth over {options.cells} cells: stock ipykernel {allowed:.1f} MB")
    for name, megabytes in grown.items():
        print(f"  {name}: {megabytes:.1f} MB, {megabytes / allowed:.2f} times that")
    assert max(grown.values()) <= 2 * allowed


def sessions(folder: Path, options: argparse.Namespace) -> None:
    chance = random.Random(options.seed)
    endings = {
        "%stop_session": lambda notebook, traces: notebook.interrupt(),
        "shutdown": lambda notebook, traces: notebook.manager.shutdown_kernel(),
        "restart": lambda notebook, traces: _restart(notebook),
        "notebook killed": lambda notebook, traces: os.kill(notebook.pid, signal.SIGKILL),
        "agent killed": lambda notebook, traces: traces.reaper_and_agent()[1].kill(),
        "agent terminated": lambda notebook, traces: traces.reaper_and_agent()[1].terminate(),
        "session kernel killed": lambda notebook, traces: traces.find("kernel.main")[0].kill(),
    }
    counts: Counter[str] = Counter()
    slowest = 0.0
    for number in range(options.sessions):
        traces = Traces(folder / str(number))
        name = chance.choice(sorted(endings))
        with Notebook(folder, {**ONE_NODE, **traces.variables}) as notebook:
            cell = notebook.start(
                "import time; ray.get(ray.remote(lambda: time.sleep(600)).remote())"
            )
            wait_until(lambda traces=traces: traces.find("kernel.main"), 60)
            # From the start of Ray to well into the task.
            time.sleep(chance.uniform(0, 4))
            traces.processes()
            endings[name](notebook, traces)
            if name == "%stop_session":
                notebook.finish(cell, 60)
                notebook.run("%stop_session")
            began = time.monotonic()
            traces.assert_gone()
            slowest = max(slowest, time.monotonic() - began)
        counts[name] += 1
    print(f"{options.sessions} sessions left nothing, within {slowest:.1f} s: {dict(counts)}")


def _restart(notebook: Notebook) -> None:
    notebook.manager.restart_kernel()
    notebook.client.wait_for_ready(timeout=60)


def frames(folder: Path, options: argparse.Namespace) -> None:
    chance = random.Random(options.seed)
    call = Frame("call", {"id": 1, "method": "logs", "arguments": {}}, [b"buffer"]).encode()
    traces = Traces(folder)
    with Notebook(folder, {**ONE_NODE, **traces.variables}) as notebook:
        notebook.run("kept = sum([1])")
        (record,) = traces.records()
        for number in range(1000):
            data = bytearray(call)
            data[chance.randrange(len(data))] ^= chance.randrange(1, 256)
            if number % 10 == 0:
                data = struct.pack("!2sBHI", b"GR", 1, 0, chance.randrange(2**28, 2**32))
            with socket.socket(socket.AF_UNIX) as peer, contextlib.suppress(ConnectionError):
                peer.connect(os.path.join(record["folder"], chance.choice(["agent", "calls"])))
                peer.sendall(data)
        result = notebook.run("kept")
        assert result.text == "1", result.text
    print("1,000 damaged or oversized frames ended their own connections only")


def full_disk(folder: Path, options: argparse.Namespace) -> None:
    if os.geteuid():
        print("The full disk was not tried: mounting a small one needs root")
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as disk:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], check=True)
        try:
            with Notebook(folder, {**ONE_NODE, "TMPDIR": disk}) as notebook:
                _flood_while_paused(notebook, folder / "done")
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)


def _flood_while_paused(notebook: Notebook, done: Path) -> None:
    code = "for i in range(1000):\n    print(f'{i:100000}', flush=True)"
    cell = notebook.start(f"print('start', flush=True)\n{code}\nopen({str(done)!r}, 'w').close()")
    notebook.wait_for(lambda: cell.stdout)
    os.kill(notebook.pid, signal.SIGSTOP)
    try:
        wait_until(done.exists, 120)
    finally:
        os.kill(notebook.pid, signal.SIGCONT)
    assert notebook.finish(cell).ok
    numbers = [int(word) for word in cell.stdout.split()[1:]]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == 999
    assert "missing here" in cell.stderr
    assert "Stopped" in notebook.run("%stop_session").stdout
    print(f"100 MB of output over a full 32 MB disk: {len(numbers)} of 1,000 lines, the gap shown")


PARTS = {each.__name__: each for each in (cells, frames, full_disk, sessions)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--cells", type=int, default=5000)
    parser.add_argument("--sessions", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name in options.names or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder), options)


if __name__ == "__main__":
    main()
