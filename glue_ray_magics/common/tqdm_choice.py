"""Lets `tqdm.auto` choose between its widget and its text again."""

from __future__ import annotations

import sys


def forget() -> None:
    """It chooses as it is imported, and Ray imports it before there is a notebook's shell."""
    for name in ("auto", "autonotebook"):
        if sys.modules.pop(f"tqdm.{name}", None):
            vars(sys.modules["tqdm"]).pop(name, None)
