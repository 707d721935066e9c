"""What a library keeps for the whole process, and the settings of Python's own and common ones."""

from __future__ import annotations

import logging
import random
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glue_ray_magics.common import surroundings

Entries = dict[Any, Any]


@dataclass(frozen=True)
class Setting:
    """Some of a library's process-wide state, as entries that can change one by one.

    `write` is given only entries that differ from what `read` gave, and None for one that is gone.
    Neither is called before `module` has been imported by someone else.
    """

    name: str
    module: str
    read: Callable[[], Entries]
    write: Callable[[Entries], None]
    # Whether every rank starts every cell with the session's entries. If not, a rank keeps its
    # own value of an entry until the session changes that entry.
    in_lockstep: bool = False
    comes_back: bool = True  # whether the session takes what a cell has changed on rank 0
    affects_imports: bool = False  # so is written before any value is rebuilt


def _write_numpy_random(entries: Entries) -> None:
    kind = entries["state"]["bit_generator"]
    if kind != np.random.get_state(legacy=False)["bit_generator"]:
        vars(np.random)["set_bit_generator"](getattr(np.random, kind)())  # it has no stub
    np.random.set_state(entries["state"])


def _write_numpy_printing(entries: Entries) -> None:
    # Every call resets an option that it does not name, `formatter`.
    np.set_printoptions(**{**np.get_printoptions(), **entries})


def _write_numpy_errors(entries: Entries) -> None:
    np.seterr(**entries)


def _read_pandas() -> Entries:
    def flatten(prefix: str, group: dict[str, Any]) -> None:
        for key, value in group.items():
            if isinstance(value, dict):
                flatten(f"{prefix}{key}.", value)
            else:
                found[prefix + key] = value

    found: Entries = {}
    # `get_option` would warn of each deprecated option.
    flatten("", vars(sys.modules["pandas"].options)["d"])
    return found


def _write_pandas(entries: Entries) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for key, value in entries.items():
            sys.modules["pandas"].set_option(key, value)


def _read_matplotlib() -> Entries:
    # Each process draws in its own way, and reading "backend" would choose one.
    entries = dict.items(sys.modules["matplotlib"].rcParams)
    return {key: value for key, value in entries if key not in ("backend", "interactive")}


def _read_log_levels() -> Entries:
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {
        name: logger.level
        for name, logger in loggers
        if isinstance(logger, logging.Logger) and logger.level and name.split(".")[0] != "ray"
    }
    return {**levels, "": logging.root.level, None: logging.root.manager.disable}


def _write_log_levels(entries: Entries) -> None:
    for name, level in entries.items():
        if name is None:
            logging.disable(level)
        else:
            logging.getLogger(name).setLevel(level or logging.NOTSET)


def common_settings() -> list[Setting]:
    here = surroundings.here()
    return [
        Setting(
            "environment variables", "os", here.variables, here.take_variables, affects_imports=True
        ),
        Setting("sys.path", "sys", here.path, here.take_path, affects_imports=True),
        Setting(
            "NumPy's print options",
            "numpy",
            lambda: {**np.get_printoptions()},
            _write_numpy_printing,
        ),
        Setting("NumPy's error handling", "numpy", lambda: {**np.geterr()}, _write_numpy_errors),
        Setting("pandas's options", "pandas", _read_pandas, _write_pandas),
        Setting(
            "Matplotlib's rcParams",
            "matplotlib",
            _read_matplotlib,
            lambda entries: sys.modules["matplotlib"].rcParams.update(entries),
        ),
        # Workers quieten some loggers for themselves, which the session must not take over.
        Setting("logging levels", "logging", _read_log_levels, _write_log_levels, comes_back=False),
        Setting(
            "Python's random state",
            "random",
            lambda: {"state": random.getstate()},
            lambda entries: random.setstate(entries["state"]),
            in_lockstep=True,
        ),
        Setting(
            "NumPy's random state",
            "numpy",
            lambda: {"state": np.random.get_state(legacy=False)},
            _write_numpy_random,
            in_lockstep=True,
        ),
    ]
