"""Tells a slip in one of our magics' names from a magic that belongs to someone else."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from functools import lru_cache

SPARK_MAGICS = frozenset({"%etl", "%streaming", "%%sql", "%%spark", "%%pyspark", "%%scala"})

# Real magics, of IPython, well-known extensions and the session, that resemble one of ours.
_LOOKALIKES = frozenset(
    {
        *("time", "timeit", "config", "pushd", "load", "connect_info", "matplotlib", "store"),
        *("pfile", "filprofile", "connect", "plot", "matplot", "plotly", "stacks", "distributed"),
    }
)


def closest(name: str, ours: Collection[str]) -> str | None:
    """The name of ours that was probably meant."""
    return None if name in _LOOKALIKES else _closest(name, frozenset(ours))


@lru_cache(maxsize=256)
def _closest(name: str, ours: frozenset[str]) -> str | None:
    matches = difflib.get_close_matches(name.lower().replace("-", "_"), ours, n=1, cutoff=0.8)
    return matches[0] if matches else None
