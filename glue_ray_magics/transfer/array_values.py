"""NumPy arrays and Arrow data as raw buffers, which every release of either can read.

Each `reduce_` function answers as `__reduce__` does.
"""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from glue_ray_magics.common.moved import pickle_by_stored_path

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


# A function that rebuilds a value, and its arguments.
Reduction = tuple[Callable[..., object], tuple[object, ...]]


def is_plain_array(value: Any) -> bool:
    numpy = importlib.import_module("numpy")
    is_array = type(value) in (numpy.ndarray, numpy.memmap)
    return bool(is_array and not value.dtype.hasobject and value.nbytes)


def reduce_array(array: NDArray[Any]) -> Reduction:
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    flat = importlib.import_module("numpy").asarray(array).ravel(order)  # copies only if it must
    return _rebuild_array, (array.dtype, array.shape, order, pickle.PickleBuffer(flat.view("u1")))


def _rebuild_array(dtype: DTypeLike, shape: tuple[int, ...], order: str, buffer: Any) -> Any:
    # Pickle keeps a read-only buffer so, as those from Ray's object store are. This is a copy.
    if isinstance(buffer, memoryview):
        buffer = buffer.obj
    elif isinstance(buffer, bytes):
        buffer = bytearray(buffer)
    return importlib.import_module("numpy").frombuffer(buffer, dtype).reshape(shape, order=order)


def reduce_arrow(value: object) -> Any:
    """In Arrow's own stream format."""
    import pyarrow

    if isinstance(value, (pyarrow.Table, pyarrow.RecordBatch)):
        table = value
    elif isinstance(value, (pyarrow.Array, pyarrow.ChunkedArray)):
        table = pyarrow.table({"": value})
    else:
        return NotImplemented
    stream = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(stream, table.schema) as writer:
        writer.write(table)
    kind = "Array" if isinstance(value, pyarrow.Array) else type(value).__name__
    return _rebuild_arrow, (kind, pickle.PickleBuffer(stream.getvalue()))


def _rebuild_arrow(kind: str, buffer: memoryview) -> object:
    import pyarrow

    reader = pyarrow.ipc.open_stream(pyarrow.py_buffer(buffer))
    if kind == "RecordBatch":
        return reader.read_next_batch()
    table = reader.read_all()
    if kind == "Table":
        return table
    column = table.column(0)
    if kind == "ChunkedArray":
        return column
    return column.chunk(0) if column.num_chunks else pyarrow.array([], column.type)


pickle_by_stored_path(__name__)
