"""What the benchmarks need of a kernel."""

from __future__ import annotations

import time

import psutil

from tests.support.notebook import Notebook

ONE_NODE = {"GLUE_RAY_NUMBER_OF_WORKERS": "1"}


def timed_cell(notebook: Notebook, code: str) -> float:
    """Seconds from the request to its last output and its reply."""
    began = time.perf_counter()
    notebook.run(code)
    seconds = time.perf_counter() - began
    notebook.forget_output()
    return seconds


def session_processes(notebook: Notebook) -> dict[str, psutil.Process]:
    kernel = psutil.Process(notebook.evaluate("os.getpid()", "import os"))
    return {
        "notebook kernel": psutil.Process(notebook.pid),
        "agent": kernel.parent(),
        "session kernel": kernel,
    }
