"""Runs every benchmark, one after another, each in a process of its own."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version

print(
    f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores,",
    f"Python {platform.python_version()},",
    ", ".join(f"{name} {version(name)}" for name in ("ray", "ipykernel", "tensorflow")),
    flush=True,
)
TRAINING = ("training", "scaling", "input", "recovery", "memory", "pytorch")
for name in (
    "cells",
    "large_cells",
    "transfers",
    *TRAINING,
    "link",
    "remote",
    "kubernetes",
    "glue",
):
    subprocess.run([sys.executable, "-u", "-m", f"benchmarks.{name}"], check=True)
