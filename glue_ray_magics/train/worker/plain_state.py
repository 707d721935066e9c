"""Plain values that code on rank 0 alone has changed, for the other ranks to take over.

A callback runs on rank 0 only, but the rest of the cell runs everywhere, and may read the list
that the callback filled.
"""

from __future__ import annotations

import collections
import contextlib
import io
import pickle
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from glue_ray_magics.train.core import names

Path = tuple[Any, ...]
Place = tuple[Path, str]  # a holder, and a name in it
_PLAIN_PACKAGES = {"builtins", "collections", "datetime", "numpy", "pandas"}
_MISSING = object()
_COPIED_BYTES = 2**20


class _Holder(NamedTuple):
    """Somewhere that values are kept: an object's attributes, the namespace or a closure."""

    path: Path
    values: dict[str, Any]
    cells: dict[str, types.CellType]  # for a closure, whose `values` are a copy


def functions_within(root: object, namespace: dict[str, Any]) -> list[types.FunctionType]:
    """The notebook's functions that an object has, as methods or attributes, and those they use."""
    found = (value for _, value in _reachable([root], namespace))
    return [value for value in found if isinstance(value, types.FunctionType)]


def _reachable(roots: Iterable[object], namespace: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    pending: list[tuple[Path, Any]] = [((n,), root) for n, root in enumerate(roots)]
    seen = {id(root) for _, root in pending}
    while pending:
        path, value = pending.pop(0)
        yield path, value
        if isinstance(value, types.FunctionType):
            read = sorted(names.usage_of(value.__code__).reads)
            within: list[tuple[Path, Any]] = [((name,), namespace.get(name)) for name in read]
            within += [((*path, key), item) for key, item in _closure(path, value).values.items()]
        else:
            owners = [value, *(cls for cls in type(value).__mro__ if _is_own(cls))]
            attributes = (
                pair for owner in owners for pair in getattr(owner, "__dict__", {}).items()
            )
            within = [((*path, key), item) for key, item in attributes]
        for place, item in within:
            is_method = isinstance(item, types.MethodType)
            for each in (item.__func__, item.__self__) if is_method else (item,):
                is_function = isinstance(each, types.FunctionType) and each.__globals__ is namespace
                if id(each) not in seen and (is_function or _is_record(each)):
                    seen.add(id(each))
                    pending.append(((*place, is_function), each))


def _is_own(cls: type) -> bool:
    return cls.__module__ == "__main__"


def _is_record(value: object) -> bool:
    """An object of the notebook's own, and no library's model."""
    return hasattr(value, "__dict__") and all(map(_is_own, type(value).__mro__[:-1]))


def _closure(path: Path, function: types.FunctionType) -> _Holder:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    values = {}
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return _Holder(path, values, cells)


class _PlainPickler(pickle.Pickler):
    """Refuses all but data, so that a model's weights are not copied for being mentioned."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if isinstance(obj, (type, types.FunctionType)):
            is_plain = obj.__module__ != "__main__"
        else:
            is_tensor = hasattr(cls, "__array__") and not hasattr(cls, "assign")
            is_plain = is_tensor or cls.__module__.partition(".")[0] in _PLAIN_PACKAGES
        if not is_plain:
            raise pickle.PicklingError
        return NotImplemented


class _Mark(NamedTuple):
    """A plain value as it was."""

    digest: int
    copy: bytes | None  # pickled, if it is small


def _mark(value: Any) -> _Mark | None:
    """None for a value that is not plain."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    try:
        _PlainPickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    except Exception:
        return None
    digest = zlib.crc32(file.getbuffer())
    for buffer in buffers:
        digest = zlib.crc32(buffer.raw(), digest)
    size = file.tell() + sum(buffer.raw().nbytes for buffer in buffers)
    if size > _COPIED_BYTES:
        return _Mark(digest, None)
    return _Mark(digest, pickle.dumps(value, protocol=5) if buffers else file.getvalue())


class PlainState:
    """Every rank makes one for the same roots. Later rank 0 reads `changes`, for the others."""

    def __init__(self, roots: list[object], namespace: dict[str, Any], own: frozenset[str]) -> None:
        """The names in `own` have a value for each rank."""
        self._roots = roots
        self._namespace = namespace
        self._own = own
        self._before = {place: _mark(value) for place, value in self.values().items()}

    def _holders(self) -> Iterator[tuple[_Holder, Iterable[str]]]:
        for path, value in _reachable(self._roots, self._namespace):
            if isinstance(value, types.FunctionType):
                closure = _closure(path, value)
                yield closure, closure.values
                mentioned = names.usage_of(value.__code__).words & self._namespace.keys()
                yield _Holder((), self._namespace, {}), mentioned - self._own
            elif hasattr(value, "__dict__"):
                yield _Holder(path, vars(value), {}), list(vars(value))

    def values(self) -> dict[Place, Any]:
        """All that the roots keep or mention, plain or not."""
        return {
            (held.path, key): held.values[key] for held, keys in self._holders() for key in keys
        }

    def changes(self) -> dict[Place, Any]:
        return {
            place: value
            for place, value in self.values().items()
            if (now := _mark(value))
            and now.digest != getattr(self._before.get(place), "digest", None)
        }

    def take(self, changes: dict[Place, Any]) -> None:
        """A value that this rank has changed too is its own, and stays."""
        kept = self.changes().keys()
        self.overwrite({place: value for place, value in changes.items() if place not in kept})

    def rewind(self) -> None:
        """Undo this rank's changes to small values."""
        marks = {place: self._before.get(place) for place in self.changes()}
        self.overwrite({p: pickle.loads(m.copy) for p, m in marks.items() if m and m.copy})

    def overwrite(self, values: dict[Place, Any]) -> None:
        holders = {holder.path: holder for holder, _ in self._holders()}
        for (path, key), value in values.items():
            holder = holders.get(path)
            if holder is None:
                continue
            if _refill(holder.values.get(key, _MISSING), value):
                continue
            if key in holder.cells:
                holder.cells[key].cell_contents = value
            else:
                holder.values[key] = value


def _refill(mine: Any, theirs: Any) -> bool:
    """Change a container in place if possible, since other names may hold it too."""
    if type(mine) is not type(theirs):
        return False
    if isinstance(mine, np.ndarray):
        fits = mine.flags.writeable and (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        if fits:
            mine[...] = theirs
        return fits
    if not isinstance(mine, (list, collections.deque, dict, set)):
        return False
    mine.clear()
    if isinstance(mine, (dict, set)):
        mine.update(theirs)
    else:
        mine.extend(theirs)
    return True
