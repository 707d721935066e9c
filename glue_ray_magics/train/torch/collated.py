"""What a `collate_fn` makes: tensors within lists, dictionaries and the user's classes."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Callable


def _parts(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, (list, tuple)):
        return dict(enumerate(batch))
    if isinstance(batch, Mapping):
        return dict(batch)
    return {} if callable(batch) else dict(getattr(batch, "__dict__", {}))


def _with_parts(batch: Any, parts: dict[Any, Any]) -> Any:
    cls: Any = type(batch)
    if hasattr(batch, "_fields"):
        return cls(*parts.values())
    if isinstance(batch, (list, tuple, Mapping)):
        return cls(parts if isinstance(batch, Mapping) else parts.values())
    if parts:
        batch = copy.copy(batch)
        vars(batch).update(parts)
    return batch


def tensors_of(batch: Any, depth: int = 5) -> list[Any]:
    """NumPy's arrays too, and none without an axis."""
    if hasattr(batch, "shape") or not depth:
        return [batch] if getattr(batch, "shape", ()) else []
    return [tensor for part in _parts(batch).values() for tensor in tensors_of(part, depth - 1)]


def without_rows(collate: Callable[[list[Any]], Any], one_row: Any) -> Any:
    """No `collate_fn` takes an empty list. Whatever grows with a second row is cut to nothing."""
    return _emptied(collate(list(one_row)), collate([*one_row, *one_row]))


def _emptied(one: Any, two: Any) -> Any:
    if one is two:
        return one
    if hasattr(one, "shape"):
        return one[tuple(slice(None if a == b else 0) for a, b in zip(one.shape, two.shape))]
    first, second = _parts(one), _parts(two)
    keys = first if len(first) == len(second) else ()
    return _with_parts(one, {key: _emptied(first[key], second[key]) for key in keys})


def rows_at(batch: Any, span: range, rows: int) -> Any:
    """Of a batch that has this many `rows` along its first axis."""
    if hasattr(batch, "shape"):
        return batch[span.start : span.stop] if batch.shape else batch
    if not tensors_of(batch) and isinstance(batch, (list, tuple)) and len(batch) == rows:
        return batch[span.start : span.stop]
    return _with_parts(
        batch, {key: rows_at(part, span, rows) for key, part in _parts(batch).items()}
    )
