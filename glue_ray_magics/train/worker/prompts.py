"""`input()` and `getpass()` on a worker: the user is asked once, and all ranks get the answer."""

from __future__ import annotations

import builtins
import getpass
import time
from typing import TextIO

from glue_ray_magics.train.core.messages import InputWanted
from glue_ray_magics.train.core.rank import WAKE_SECONDS
from glue_ray_magics.train.worker import capture
from glue_ray_magics.train.worker.call_names import CallNames

# How long another rank leaves the asking to rank 0, whose prints belong above the prompt.
_PATIENCE_SECONDS = 3.0


class Prompts:
    """Making it replaces the two functions. The worker calls `start_cell` before each cell."""

    def __init__(self) -> None:
        self.start_cell()

        def read_line(prompt: object = "") -> str:
            return self._ask(str(prompt), is_secret=False)

        def read_secret(prompt: str = "", stream: TextIO | None = None) -> str:
            return self._ask(prompt, is_secret=True)

        replaced = ((builtins, "input", read_line), (getpass, "getpass", read_secret))
        for module, name, function in replaced:
            # So that a cell's `from getpass import getpass` gives the session its own.
            function.__module__, function.__qualname__ = module.__name__, name
            setattr(module, name, function)

    def start_cell(self) -> None:
        self._calls = CallNames()

    def _ask(self, prompt: str, is_secret: bool) -> str:
        rank = capture.current_rank()
        if rank is None:
            raise EOFError("Only a running cell can read input.")
        call, since = self._calls.next(), time.monotonic()
        while True:
            may_prompt = rank.is_chief or time.monotonic() - since > _PATIENCE_SECONDS
            answer: str | None = rank.outbox.ask(InputWanted(call, prompt, is_secret, may_prompt))
            if answer is not None:
                return answer
            time.sleep(WAKE_SECONDS)
