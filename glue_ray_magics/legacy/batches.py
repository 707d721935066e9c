"""Batches as Ray 2.4 passed them: a DataFrame, a dict of arrays, or one array."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Union

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from numpy.typing import NDArray

Batch = Union[pd.DataFrame, dict[str, np.ndarray], np.ndarray]

OLD_DEFAULT_SIZE = 4096
# The column that stands for a batch that is one array.
TENSOR_COLUMN = "__value__"


def to_pandas(batch: Batch) -> pd.DataFrame:
    if isinstance(batch, pd.DataFrame):
        return plain_frame(batch)
    if isinstance(batch, np.ndarray):
        batch = {TENSOR_COLUMN: batch}
    if not isinstance(batch, Mapping):
        return _table(batch).to_pandas()
    return pd.DataFrame({k: list(v) if np.ndim(v) > 1 else v for k, v in batch.items()})


def to_numpy(batch: Batch) -> Any:
    """A dict of arrays or, for a batch that stands for one array, that array."""
    if isinstance(batch, np.ndarray):
        return batch
    if not isinstance(batch, Mapping):
        batch = {name: column.to_numpy() for name, column in to_pandas(batch).items()}
    arrays = {name: _stacked(np.asarray(column)) for name, column in batch.items()}
    return arrays[TENSOR_COLUMN] if list(arrays) == [TENSOR_COLUMN] else arrays


def plain_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with NumPy's types in place of the Arrow types that today's Ray gives it."""
    backed = [name for name, dtype in frame.dtypes.items() if hasattr(dtype, "pyarrow_dtype")]
    if not backed:
        return frame
    import pyarrow

    frame = frame.copy(deep=False)
    for name in backed:
        frame[name] = pyarrow.array(frame[name]).to_pandas().set_axis(frame.index)
    return frame


def _stacked(column: NDArray[Any]) -> NDArray[Any]:
    """A column whose cells are arrays of one shape, as one array."""
    if column.dtype != object or not len(column) or np.ndim(column[0]) == 0:
        return column
    if len({np.shape(cell) for cell in column}) > 1:
        return column
    return np.stack([np.asarray(cell) for cell in column])


def _table(batch: object) -> Any:
    import pyarrow

    if not isinstance(batch, pyarrow.Table):
        raise TypeError(
            f"A batch is a DataFrame, an array or a dict of arrays, not {type(batch).__name__}."
        )
    return batch
