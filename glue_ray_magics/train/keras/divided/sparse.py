"""Joins the ranks' gradients for an embedding into the very slices that one process would have.

An equal sum is not enough: Keras's Adam squares each slice by itself, also where an index repeats.
Lookups for each row give more slices for more rows. Others, such as a position embedding's, give
the same indices on every rank, and their values must be added.
"""

from __future__ import annotations

import numpy as np

from glue_ray_magics.train.keras.divided.division import Arrays, Division


class SparseGradient:
    """Made for each such gradient as it is traced, and called with its values at each step."""

    def __init__(self, division: Division) -> None:
        self._division = division
        self._is_by_row: bool | None = None

    def __call__(self, arrays: Arrays) -> Arrays:
        division, (values, indices) = self._division, arrays
        views = division.views("gradients", (values * values.dtype.type(division.weight), indices))
        counts = division.counts or [1]
        parts, places = zip(*(view for view, rows in zip(views, counts) if rows))
        if self._goes_by_row(list(places), [rows for rows in counts if rows]):
            joined = [np.concatenate(parts), np.concatenate(places)]
        else:
            joined = [sum(parts[1:], parts[0]), places[0]]
        return division.shown_to_the_check(joined, is_sparse=True)

    def _goes_by_row(self, places: Arrays, counts: list[int]) -> bool:
        first = places[0]
        if not all(np.array_equal(first, other) for other in places[1:]):
            self._is_by_row = True
        elif len(set(counts)) > 1 or len(first) % counts[0]:
            self._is_by_row = False
        if self._is_by_row is None:
            # Equal parts cannot tell. The check's are unequal, so this guess is for loops.
            return len(np.unique(first)) < len(first)
        return self._is_by_row
