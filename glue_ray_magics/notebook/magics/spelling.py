"""Tells a slip in one of our magics' names from a magic that belongs to someone else."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from functools import lru_cache

SPARK_MAGICS = frozenset({"%etl", "%streaming", "%%sql", "%%spark", "%%pyspark", "%%scala"})
SESSION_MAGICS = ("%%distributed", "%stacks", "%matplot", "%plotly")

# Real magics, of IPython and well-known extensions, that resemble one of ours.
_LOOKALIKES = frozenset(
    {
        *("time", "timeit", "config", "pushd", "load", "connect_info", "matplotlib", "store"),
        *("pfile", "filprofile", "connect", "plot", "matplot", "plotly", "stacks"),
    }
)
# What Ray and other tools call it. By its letters, the second is nearer to %min_workers.
_OTHER_NAMES = dict.fromkeys(
    ("num_workers", "max_workers", "workers", "num_nodes"), "number_of_workers"
)


def closest(name: str, ours: Collection[str]) -> str | None:
    """The name that was probably meant, among these and the session's."""
    return None if name in _LOOKALIKES else _closest(name, frozenset(ours))


@lru_cache(maxsize=256)
def _closest(name: str, ours: frozenset[str]) -> str | None:
    known = {*ours, *_OTHER_NAMES, *(label.lstrip("%") for label in SESSION_MAGICS)}
    matches = difflib.get_close_matches(name.lower().replace("-", "_"), known, n=1, cutoff=0.8)
    return _OTHER_NAMES.get(matches[0], matches[0]) if matches else None
