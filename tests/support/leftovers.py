"""Finds what embedded sessions have on this machine, without the product's own bookkeeping."""

import contextlib
import json
from pathlib import Path

import psutil

from tests.support.notebook import wait_until


class Traces:
    """Follows the sessions of the kernels that are given `variables`."""

    def __init__(self, folder):
        self._state = Path(folder) / "state"
        self.variables = {"XDG_STATE_HOME": str(self._state)}
        self._seen = set()

    def records(self):
        return [json.loads(path.read_text()) for path in self._state.glob("**/record.json")]

    def processes(self):
        """Those of the sessions, and not the notebook kernels themselves."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                environment = process.environ()
                ours = environment.get("XDG_STATE_HOME") == str(self._state)
                if ours and "GLUE_RAY_SESSION_FOLDER" in environment:
                    self._seen.update([process, *process.children(recursive=True)])
        return [process for process in self._seen if _is_alive(process)]

    def find(self, module):
        """Oldest first."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if any(module in word for word in process.cmdline()):
                    found.append(process)
        return sorted(found, key=lambda process: (process.create_time(), process.pid))

    def reaper_and_agent(self):
        return self.find("embedded.main")

    def left(self):
        folders = [record["folder"] for record in self.records()]
        return self.processes() + [folder for folder in folders if Path(folder).exists()]

    def assert_gone(self, seconds=10):
        assert self.records(), "no session had begun"
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.left(), seconds)
        assert self.left() == []


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
