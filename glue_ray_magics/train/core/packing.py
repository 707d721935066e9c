"""Values on their way between the session and the workers.

Each name is pickled alone, so that it has a fingerprint of its own and can fail alone. A function
from the namespace is bound to the namespace at the other end, as if it had been defined there.
"""

from __future__ import annotations

import contextvars
import hashlib
import importlib
import io
import linecache
import pickle
import sys
import types
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glue_ray_magics.keras_state import keras_private
from glue_ray_magics.keras_state.pickling import KerasPickler, Registry, local_value, unpickling
from glue_ray_magics.train.core import names
from glue_ray_magics.train.keras import tf_private

# Ray pickles these itself, since it counts the references that they hold.
_RAY_CLASSES = {
    "ObjectRef",
    "ActorHandle",
    "ActorClass",
    "RemoteFunction",
    "Dataset",
    "DataIterator",
}
_FUNCTION_FIELDS = (
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
    "__doc__",
    "__module__",
    "__name__",
    "__qualname__",
)


@dataclass
class Packed:
    payload: bytes = b""
    buffers: list[Any] = field(default_factory=list)  # arrays' memory, not copied into `payload`
    ray_objects: list[Any] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # of TensorFlow variables, by token
    sources: dict[str, list[str]] = field(default_factory=dict)  # for tracebacks and AutoGraph
    references: set[str] = field(default_factory=set)  # the global names that its functions read
    attributes: set[str] = field(default_factory=set)
    # Whether it holds Keras objects or variables, which other names may share.
    stateful: bool = False

    def fingerprint(self) -> Fingerprint:
        digest = hashlib.sha1(self.payload, usedforsecurity=False)
        for buffer in self.buffers:
            digest.update(buffer)
        for value in self.values.values():
            array = np.ascontiguousarray(value)
            digest.update(
                repr(value).encode() if array.dtype == object else array.view(np.uint8).data
            )
        digest.update(repr([id(obj) for obj in self.ray_objects]).encode())
        return Fingerprint(digest.digest(), self.stateful, self.ray_objects)


@dataclass(frozen=True)
class Fingerprint:
    digest: bytes
    stateful: bool = False
    # Holding these keeps other objects from taking the ids that are in `digest`.
    held: Any = field(default=None, compare=False)


class Packer:
    """Packs and unpacks the values of one namespace."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.registry = Registry()

    def pack(self, value: Any, read: dict[str, Any] | None = None) -> Packed:
        """`read` caches variables' values across calls, for values that share a model."""
        read = {} if read is None else read
        packed = Packed()
        file = io.BytesIO()
        pickler = _Pickler(file, self, packed)
        pickler.dump(value)
        packed.payload = file.getvalue()
        packed.stateful = pickler.met_state
        for token, variable in pickler.variables.items():
            if token not in read:
                read[token] = local_value(variable)
            packed.values[token] = read[token]
        return packed

    def unpack(
        self, parcel: dict[str, Packed], in_place: bool
    ) -> tuple[dict[str, Any], dict[str, Exception]]:
        """The values that could be made, which join the namespace, and why the others could not."""
        values = {token: v for packed in parcel.values() for token, v in packed.values.items()}
        loaded, failed = {}, {}
        with unpickling(values, self.registry, in_place):
            for name, packed in parcel.items():
                for filename, lines in packed.sources.items():
                    remember_source(filename, lines)
                reset = _destination.set((self.namespace, packed))
                try:
                    # Copied, since the object store's memory is read-only.
                    buffers = [np.array(buffer) for buffer in packed.buffers]
                    loaded[name] = pickle.loads(packed.payload, buffers=buffers)
                except Exception as error:
                    failed[name] = error
                finally:
                    _destination.reset(reset)
            # Leaving this block calls the models' layers, which may read any of these names.
            self.namespace.update({name: loaded[name] for name in loaded if name.isidentifier()})
        return loaded, failed

    def copy(self, value: Any) -> Any:
        """A copy that shares no layer or variable with `value`."""
        stranger = Packer(self.namespace)
        loaded, failed = stranger.unpack({"": stranger.pack(value)}, in_place=False)
        if failed:
            raise failed[""]
        return loaded[""]


def remember_source(filename: str, lines: list[str]) -> None:
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def submodules(module: types.ModuleType, attributes: set[str]) -> list[str]:
    """The imported modules below `module` that code with these attribute names could reach."""
    found, parents = [], [module.__name__]
    while parents:
        parent = parents.pop()
        children = [name for a in attributes if (name := f"{parent}.{a}") in sys.modules]
        found += children
        parents += children
    return sorted(found)


class _Pickler(KerasPickler):
    def __init__(self, file: io.BytesIO, packer: Packer, packed: Packed) -> None:
        def keep(buffer: pickle.PickleBuffer) -> None:
            packed.buffers.append(np.frombuffer(buffer.raw(), np.uint8))

        super().__init__(file, packer.registry, buffer_callback=keep)
        self._namespace = packer.namespace
        self._packed = packed

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is types.FunctionType:
            self._note_source(obj.__code__.co_filename)
            if obj.__globals__ is self._namespace:
                return self._reduce_function(obj)
        elif issubclass(cls, types.ModuleType) and cls is not types.ModuleType:
            return importlib.import_module, (tf_private.module_name(obj),)
        elif any(
            c.__name__ in _RAY_CLASSES and c.__module__.startswith("ray") for c in cls.__mro__
        ):
            self._packed.ray_objects.append(obj)
            return _ray_object, (len(self._packed.ray_objects) - 1,)
        elif "DatasetV2" in keras_private.ancestry(obj):
            return tf_private.dataset_from_graph, (tf_private.dataset_graph(obj), obj.element_spec)
        elif issubclass(cls, io.IOBase) and hasattr(obj, "mode"):
            # cloudpickle would turn an open file into a copy of its text.
            raise pickle.PicklingError("it is a file")
        return super().reducer_override(obj)

    def dump(self, obj: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            super().dump(obj)

    def _note_source(self, filename: str) -> None:
        entry = linecache.cache.get(filename, ())
        # No modification time marks a cell, as opposed to a file.
        if len(entry) == 4 and entry[1] is None:
            self._packed.sources[filename] = entry[2]

    def _reduce_function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        self._packed.references |= names.globals_read(code) - names.RESERVED
        self._packed.attributes.update(code.co_names)
        contents = {}
        for index, cell in enumerate(function.__closure__ or ()):
            try:
                contents[index] = cell.cell_contents
            except ValueError:
                continue  # not assigned yet
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        return _blank_function, (code,), (fields, contents), None, None, _fill_function


_destination: contextvars.ContextVar[tuple[dict[str, Any], Packed]] = contextvars.ContextVar(
    "destination"
)


def _ray_object(index: int) -> Any:
    return _destination.get()[1].ray_objects[index]


def _blank_function(code: types.CodeType) -> types.FunctionType:
    closure = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, _destination.get()[0], closure=closure)


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    fields, contents = state
    for name, value in fields.items():
        setattr(function, name, value)
    for index, value in contents.items():
        function.__closure__[index].cell_contents = value
