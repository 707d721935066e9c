"""Compares a step on parts of a batch with the same step on the whole batch, from one state.

The whole batch's run is the one that counts. The run on parts is a trial, and is undone.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from glue_ray_magics.train.core.links import Links
from glue_ray_magics.train.data import batches
from glue_ray_magics.train.keras.divided.division import Arrays
from glue_ray_magics.train.keras.fitting.step import Step

_PURPOSE = "checking gradients"
# Allowed differences, as shares of a norm. Rounding stays well below them. A gradient gets more,
# since a last bit can tip a ReLU, and batch normalisation spreads that over a whole layer.
_VALUES, _GRADIENTS, _NORMALISED_GRADIENTS = 1e-4, 1e-3, 1e-2
_COARSE_VALUES, _COARSE_GRADIENTS = 1e-2, 5e-2
_NEGLIGIBLE = 1e-6


def trial_counts(rows: int, ranks: int) -> list[int]:
    """Unequal on purpose, since equal parts hide a wrong weight."""
    each = min(rows // ranks, max(2, rows // (2 * ranks)))
    return [rows - each * (ranks - 1), *[each] * (ranks - 1)]


def follow_trial(links: Links) -> Any:
    """A follower's `Division.watch` during a trial."""
    return lambda arrays, is_sparse: links.broadcast(_PURPOSE, None)


class Check:
    """The leader makes one for each check, before the whole batch's run."""

    def __init__(self, step: Step, links: Links, normalises: bool) -> None:
        self._variables = step.variables
        self._links = links
        self._before = self._after = self._read()
        self._gradients: list[Arrays] = []
        self._outputs: Any = None
        self._gradient_share = _NORMALISED_GRADIENTS if normalises else _GRADIENTS
        self._value_share = _VALUES
        if step.is_coarse:
            self._gradient_share, self._value_share = _COARSE_GRADIENTS, _COARSE_VALUES
        self._compared = 0
        self._gradients_differ = False
        self._scales_loss = step.scales_loss
        self.trial_overflowed = False  # as a small part may, under a loss scale that is settling

    def _read(self) -> list[Any]:
        return [variable.numpy() for variable in self._variables]

    def _write(self, values: list[Any]) -> None:
        for variable, value in zip(self._variables, values):
            variable.assign(value, read_value=False)

    def record(self, arrays: Arrays, is_sparse: bool) -> Arrays:
        """`Division.watch` during the whole batch's run."""
        self._gradients.append([array.copy() for array in arrays])
        return arrays

    def keep(self, outputs: Any) -> None:
        self._outputs, self._after = outputs, self._read()

    @property
    def can_tell(self) -> bool:
        """False if the gradients overflowed, as they do while a loss scale settles."""
        return all(map(_are_finite, self._gradients))

    def go_back(self) -> None:
        self._write(self._before)
        self._compared, self._gradients_differ = 0, False

    def go_forward(self) -> None:
        self._write(self._after)

    def compare(self, arrays: Arrays, is_sparse: bool) -> Arrays:
        """`Division.watch` during a trial.

        All go on with the whole batch's gradients. Adam would turn the rounding in one that is
        nearly zero into a full step, and the variables could not be compared afterwards.
        """
        wanted = self._gradients[self._compared]
        self._compared += 1
        self.trial_overflowed |= self._scales_loss and not _are_finite(arrays)
        found, expected = (_summed(*each) if is_sparse else each for each in (arrays, wanted))
        floor = _NEGLIGIBLE + 1e-2 * self._gradient_share * np.hypot.reduce(
            list(map(_norm, expected))
        )
        self._gradients_differ |= not all(
            _are_close(one, other, self._gradient_share * _norm(other) + floor)
            for one, other in zip(found, expected)
        )
        self._links.broadcast(_PURPOSE, wanted)
        return wanted

    def difference(self, outputs: Any) -> str | None:
        """After a trial: what it gave otherwise than the whole batch's run, if anything."""
        if self._gradients_differ:
            return "gradients"
        share = self._value_share
        for found, wanted, before in zip(self._read(), self._after, self._before):
            # Measured against the change, or a large total would hide it.
            is_number = np.shape(before) == np.shape(wanted) and _is_real(wanted)
            change = _norm(_real(wanted) - _real(before)) if is_number else 0
            if not _are_close(found, wanted, share * (change + 1e-2 * _norm(wanted)) + _NEGLIGIBLE):
                return "metrics or state"
        found, wanted = (_dense_leaves(each) for each in (outputs, self._outputs))
        pairs = zip(found, wanted)
        is_same = all(_are_close(a, b, share * _norm(b) + _NEGLIGIBLE) for a, b in pairs)
        return None if is_same and len(found) == len(wanted) else "outputs"


def _are_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def _dense_leaves(outputs: Any) -> list[Any]:
    leaves = tf.nest.flatten(
        outputs, expand_composites=any(map(batches.special_kind, tf.nest.flatten(outputs)))
    )
    return [np.asarray(leaf) for leaf in leaves]


def _summed(values: Any, indices: Any) -> Arrays:
    """A sparse gradient's sum for each index, and the root of the squares that Adam would add."""
    rows, positions = np.unique(indices, return_inverse=True)
    total, squares = np.zeros((2, len(rows), *values.shape[1:]))
    np.add.at(total, positions, values)
    np.add.at(squares, positions, np.square(values, dtype=np.float64))
    return [total, np.sqrt(squares)]


def _is_real(array: Any) -> bool:
    dtype = np.asarray(array).dtype
    return bool(dtype.kind == "f" or dtype.name == "bfloat16")


def _real(array: Any) -> Any:
    return np.nan_to_num(np.asarray(array, np.float64), posinf=1e100, neginf=-1e100)


def _norm(array: Any) -> float:
    return float(np.linalg.norm(_real(array))) if _is_real(array) else 0.0


def _are_close(found: Any, wanted: Any, allowed: float) -> bool:
    if np.shape(found) != np.shape(wanted) or not _is_real(wanted):
        return bool(np.array_equal(found, wanted))
    return _norm(_real(found) - _real(wanted)) <= allowed
