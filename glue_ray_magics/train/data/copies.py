"""Private copies of the user's loading code, and a cheap way to see that it has changed.

A rank's own `Sequence` is not rank 0's: only that one hears of epochs and callbacks. So a rank
that loads for rank 0 is sent a copy of it, with the classes, functions and globals that it uses.
The copy shares nothing with the rank's own objects, but for two things that cannot travel: large
arrays, which it gets read-only, and clients, locks and open data sets.
"""

from __future__ import annotations

import abc
import contextlib
import io
import math
import pickle
import random
import sys
import types
import zlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import numpy as np

from glue_ray_magics.common.cloud_pickle import cloudpickle
from glue_ray_magics.common.user_modules import is_installed
from glue_ray_magics.train.core.names import usage_of

MOST_BYTES = 64 * 2**20  # that are sent to a rank for one copy
_LARGE_BYTES = 2**16
_SAMPLED_VALUES = 256
# Reading from one of their objects takes something away from rank 0.
_CONSUMED_PACKAGES = {"_queue", "asyncio", "multiprocessing", "queue", "ray", "socket"}
_DEFINITIONS = (type, types.FunctionType, types.ModuleType)


class NotCopyableError(Exception):
    """Says why, in words that follow "because"."""


class ArrayKey(NamedTuple):
    """Equal for large arrays with the same contents."""

    dtype: str
    shape: tuple[int, ...]
    digest: int


class Name(NamedTuple):
    """Where each rank keeps an object of its own that cannot be pickled."""

    is_global: bool  # or else an attribute of the loading object
    name: str


@dataclass(frozen=True)
class Copy:
    """An object, pickled without what is listed beside it."""

    payload: bytes
    arrays: tuple[ArrayKey, ...]


@dataclass(frozen=True)
class Library:
    """What a framework knows about its own part in loading."""

    is_live: Callable[[Any], bool] = lambda _: False  # true of a model, which training changes
    random_state: Callable[[], Any] = lambda: None


class Original:
    """An object that loads batches, in the process that has it."""

    def __init__(self, root: Any, namespace: dict[str, Any], library: Library) -> None:
        self.root = root
        self._namespace = namespace
        self._library = library
        self._stays: dict[int, tuple[Any, bool]] = {}  # by id; holding the object keeps that valid
        self._borrowed: dict[int, Name] = {}
        self._own_arrays: dict[ArrayKey, Any] | None = None

    def mark(self) -> Hashable:
        """Changes if the object, what it uses or a global random generator does.

        Large arrays are only sampled. A copy cannot write to them, and fails if it tries.
        """
        sink = _Sink()
        pickler = self._dump(sink, _Marker)
        for array in pickler.arrays:
            places = np.linspace(0, array.size - 1, _SAMPLED_VALUES).astype(int)
            sink.write(repr(array.shape).encode() + array.flat[places].tobytes())
        for module in sorted(pickler.modules):
            for value in _data_in(sys.modules[module]):
                with contextlib.suppress(Exception):
                    _Marker(sink, self, pickler.names).dump(value)
        generators = random.getstate(), np.random.get_state(), self._library.random_state()
        sink.write(pickle.dumps(generators))
        return sink.digest, sink.size

    def copy(self) -> tuple[Copy, dict[ArrayKey, Any]]:
        """With the large arrays that it leaves out."""
        file = io.BytesIO()
        arrays = self._dump(_Sink(file)).arrays
        keys = tuple(map(key_of, arrays))
        return Copy(file.getvalue(), keys), dict(zip(keys, arrays))

    def own_arrays(self) -> dict[ArrayKey, Any]:
        """On a rank that loads for another: the large arrays that need not be sent to it."""
        if self._own_arrays is None:
            self._own_arrays = {}
            with contextlib.suppress(NotCopyableError):
                self._own_arrays = {key_of(array): array for array in self._dump(_Sink()).arrays}
        return self._own_arrays

    def rebuild(self, copy: Copy, arrays: dict[ArrayKey, Any]) -> Original:
        """Rank 0's object, completed from this rank's own."""
        rebuilt = Original(None, {}, self._library)

        def left_out(what: int | Name) -> Any:
            if isinstance(what, int):
                view = arrays[copy.arrays[what]].view()
                view.flags.writeable = False
                return view
            found = (self._namespace if what.is_global else vars(self.root))[what.name]
            rebuilt._borrowed[id(found)] = what
            return found

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return left_out if found is _left_out else found

        rebuilt.root = Unpickler(io.BytesIO(copy.payload)).load()
        return rebuilt

    def _dump(self, sink: _Sink, kind: type[_Pickler] | None = None) -> _Pickler:
        pickler = (kind or _Pickler)(sink, self)
        try:
            pickler.dump(self.root)
        except NotCopyableError:
            raise
        except Exception as error:
            raise NotCopyableError(f"it cannot be copied ({error})") from None
        return pickler

    def _names(self) -> dict[int, Name]:
        attributes = list(getattr(self.root, "__dict__", {}).items())
        names = {id(value): Name(True, name) for name, value in list(self._namespace.items())}
        names.update({id(value): Name(False, name) for name, value in attributes})
        return {**names, **self._borrowed}

    def _cannot_travel(self, obj: Any) -> bool:
        if id(obj) not in self._stays:
            stays = _is_mapped_file(obj)
            is_library_object = not isinstance(obj, _DEFINITIONS) and not _is_users(type(obj))
            if is_library_object and not isinstance(obj, np.ndarray):
                try:
                    _Pickler(_Sink(), Original(obj, {}, self._library), names={}).dump(obj)
                except NotCopyableError:
                    raise
                except Exception:
                    stays = True
            self._stays[id(obj)] = obj, stays
        return self._stays[id(obj)][1]


class _Sink:
    """A file that keeps a checksum of what is written to it."""

    def __init__(self, file: io.BytesIO | None = None) -> None:
        self._file = file
        self.digest = self.size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > MOST_BYTES:
            raise NotCopyableError(f"it holds over {MOST_BYTES >> 20} MB beside its arrays")
        self.digest = zlib.crc32(data, self.digest)
        if self._file is not None:
            self._file.write(data)


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Leaves out what cannot travel, and notes the user's modules that it meets."""

    def __init__(
        self, file: _Sink, original: Original, names: dict[int, Name] | None = None
    ) -> None:
        super().__init__(file, protocol=5)
        self._original = original
        self.names = original._names() if names is None else names
        self.arrays: list[Any] = []
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        cls, original = type(obj), self._original
        is_consumed = cls.__module__.partition(".")[0] in _CONSUMED_PACKAGES or (
            hasattr(cls, "__next__") and not _is_users(cls)
        )
        if is_consumed or original._library.is_live(obj):
            raise NotCopyableError(f"it uses a {cls.__name__}")
        if id(obj) in self.names and original._cannot_travel(obj):
            return _left_out, (self.names[id(obj)],)
        if _is_mapped_file(obj):
            raise NotCopyableError("it holds a memmap that is not an attribute or a global")
        if cls in (np.ndarray, np.memmap) and obj.nbytes >= _LARGE_BYTES and obj.dtype.kind != "O":
            self.arrays.append(obj)
            return _left_out, (len(self.arrays) - 1,)
        if isinstance(obj, _DEFINITIONS):
            module = obj.__name__ if isinstance(obj, types.ModuleType) else obj.__module__
            if _is_users_module(module):
                self.modules.add(module)
        if isinstance(obj, type) and (obj.__module__ == "__main__" or "<" in obj.__qualname__):
            return _reduce_class(obj)
        return super().reducer_override(obj)


class _Marker(_Pickler):
    """Its output is only compared. cloudpickle searches all modules for each function."""

    def reducer_override(self, obj: Any) -> Any:
        is_function = type(obj) is types.FunctionType
        if not (is_function and (obj.__module__ == "__main__" or "<" in obj.__qualname__)):
            return super().reducer_override(obj)
        if _is_users_module(obj.__module__):
            self.modules.add(obj.__module__)
        held = [obj.__globals__.get(name) for name in sorted(usage_of(obj.__code__).reads)]
        for cell in obj.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                held.append(cell.cell_contents)
        state = held, obj.__defaults__, obj.__kwdefaults__, obj.__dict__
        return _left_out, (id(obj.__code__),), state


def _reduce_class(cls: type) -> Any:
    """cloudpickle would find the receiver's own class, and overwrite its methods."""
    if type(cls) not in (type, abc.ABCMeta):
        raise NotCopyableError(f"it uses {cls.__name__}, a class of the kind {type(cls).__name__}")
    made_by_python = (types.GetSetDescriptorType, types.MemberDescriptorType)
    attributes = {
        name: value
        for name, value in vars(cls).items()
        # The first pickling of an instance adds `__slotnames__`.
        if name not in ("_abc_impl", "__slotnames__") and not isinstance(value, made_by_python)
    }
    first = {
        name: attributes.pop(name) for name in ("__module__", "__slots__") if name in vars(cls)
    }
    return type(cls), (cls.__name__, cls.__bases__, first), attributes, None, None, _fill_class


def _fill_class(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(cls, name, value)


def _left_out(what: int | Name) -> Any:
    raise pickle.UnpicklingError("Only `Original.rebuild` can open a copy.")


def _is_mapped_file(obj: Any) -> bool:
    return isinstance(obj, np.memmap) and obj.filename is not None


def _is_users_module(name: str | None) -> bool:
    path = getattr(sys.modules.get(name or ""), "__file__", None)
    return name != "__main__" and isinstance(path, str) and not is_installed(path)


def _is_users(cls: type) -> bool:
    return cls.__module__ == "__main__" or _is_users_module(cls.__module__)


def _data_in(module: types.ModuleType) -> list[Any]:
    """The globals and class attributes of a module, which a pickle only names."""
    own = (v for v in vars(module).values() if isinstance(v, type))
    holders = [module, *(cls for cls in own if cls.__module__ == module.__name__)]
    return [
        value
        for holder in holders
        for name, value in list(vars(holder).items())
        if not name.startswith("__") and not isinstance(value, _DEFINITIONS)
    ]


def key_of(array: Any) -> ArrayKey:
    digest = 0
    # In parts, since an array that is not contiguous is copied.
    for part in np.array_split(array, math.ceil(array.nbytes / MOST_BYTES)):
        digest = zlib.crc32(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data, digest)
    return ArrayKey(str(array.dtype), array.shape, digest)
