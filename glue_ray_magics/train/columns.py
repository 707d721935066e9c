"""How an estimator's columns become a model's inputs and label."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from glue_ray_magics.train.data import batches
from glue_ray_magics.train.data.shards import require_columns
from glue_ray_magics.train.errors import DataError


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str  # NumPy's name for it, or "string"
    shape: tuple[int, ...] | None  # of one row; None takes it from the data

    @classmethod
    def of(cls, name: str, dtype: Any, shape: Any) -> Column:
        import tensorflow as tf

        try:
            kind = tf.as_dtype(dtype or "float32").name
            size = tf.TensorShape([shape] if isinstance(shape, int) else shape)
        except (TypeError, ValueError) as error:
            raise DataError(f"The type or shape given for {name!r} is not valid: {error}") from None
        return cls(name, kind, tuple(size.as_list()) if size.is_fully_defined() else None)

    def read(self, table: Mapping[str, Any]) -> Any:
        array = batches.column(table[self.name], self.name)
        if self.dtype != "string":
            try:
                numbers = array.astype(np.float64) if array.dtype == object else array
            except (TypeError, ValueError):
                raise DataError(
                    f"The column {self.name!r} holds text such as {array.flat[0]!r}, not "
                    f"{self.dtype}. Encode it as numbers, or give its type as tf.string."
                ) from None
            if numbers.dtype.kind == "f" and np.isnan(numbers).any():
                raise DataError(f"The column {self.name!r} has missing values. Fill or drop them.")
            array = numbers.astype(self.dtype, copy=False)
        if self.shape is None:
            return array
        return _reshaped(array, self.shape, f"The column {self.name!r}", "its given shape is")


def _reshaped(array: Any, shape: tuple[int | None, ...] | None, what: str, wanted: str) -> Any:
    if shape is None or None in shape:
        return array
    size = math.prod(length or 0 for length in shape)
    if len(array) and math.prod(array.shape[1:]) != size:
        raise DataError(f"{what} has rows of shape {array.shape[1:]}, but {wanted} {shape}.")
    return array.reshape(len(array), *shape)


@dataclass(frozen=True)
class Columns:
    """Called with named columns, it returns the batch `(x, y)`."""

    features: tuple[Column, ...]
    label: Column
    # The shape of a row for each of the model's inputs; None for a model that does not say.
    inputs: tuple[tuple[int | None, ...], ...] | None
    input_keys: tuple[str, ...] | None  # for a model that takes a dictionary

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(column.name for column in (*self.features, self.label)))

    def __call__(self, table: Mapping[str, Any]) -> tuple[Any, Any]:
        require_columns(self.names, list(table))
        label = self.label.read(table)
        x = self.to_inputs([column.read(table) for column in self.features])
        return x, label[:, None] if label.ndim == 1 and self.label.shape is None else label

    def to_inputs(self, arrays: list[Any]) -> Any:
        names = [column.name for column in self.features]
        if self.inputs is None:
            arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
            return arrays[0] if len(arrays) == 1 else tuple(arrays)
        if len(self.inputs) == 1 and len(arrays) > 1:
            what = f"The matrix of the columns {', '.join(map(repr, names))}"
            return _reshaped(batches.side_by_side(arrays), self.inputs[0], what, "the model takes")
        if len(self.inputs) != len(arrays):
            raise DataError(
                f"The model has {len(self.inputs)} inputs, but feature_columns names {len(arrays)}."
            )
        keys = self.input_keys
        if keys is not None and set(keys) != set(names):
            raise DataError(f"The model takes the inputs {list(keys)}, not the columns {names}.")
        shapes = dict(zip(keys or names, self.inputs))
        shaped = {
            name: _reshaped(array, shapes[name], f"The column {name!r}", "the model takes")
            for name, array in zip(names, arrays)
        }
        if keys is not None:
            return shaped
        return tuple(shaped.values()) if len(shaped) > 1 else shaped[names[0]]


def describe_columns(
    model: Any, names: Any, types: Any, shapes: Any, label: str, label_type: Any, label_shape: Any
) -> Columns:
    names = [names] if isinstance(names, str) else list(names)

    def for_each(argument: str, value: Any, is_one: bool) -> list[Any]:
        if not is_one and len(value) != len(names):
            raise DataError(
                f"{argument} has {len(value)} entries for {len(names)} feature_columns."
            )
        return [value] * len(names) if is_one else list(value)

    are_shapes = isinstance(shapes, (list, tuple)) and not all(isinstance(n, int) for n in shapes)
    features = map(
        Column.of,
        names,
        for_each("feature_types", types, not isinstance(types, (list, tuple))),
        for_each("feature_shapes", shapes, not are_shapes),
    )
    declared = getattr(model, "input_shape", None) if getattr(model, "built", False) else None
    keys = tuple(declared) if isinstance(declared, Mapping) else None
    if declared is not None and not isinstance(declared, list):
        declared = [declared] if keys is None else list(declared.values())
    inputs = None if declared is None else tuple(tuple(shape[1:]) for shape in declared)
    return Columns(tuple(features), Column.of(label, label_type, label_shape), inputs, keys)
