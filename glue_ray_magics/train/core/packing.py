"""Values on their way between the session and the workers.

Each name is pickled alone, so that it has a fingerprint of its own and can fail alone. A function
from the namespace is bound to the namespace at the other end, as if it had been defined there.
"""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import io
import linecache
import mmap
import pickle
import sys
import types
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glue_ray_magics.common.cloud_pickle import UnpicklableError, cloudpickle
from glue_ray_magics.common.registry import Registry
from glue_ray_magics.train.core import names, user_code
from glue_ray_magics.train.core.framework import Framework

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
    """One value, ready to travel. Only a `Packer` makes and opens these."""

    payload: bytes = b""
    buffers: list[Any] = field(default_factory=list)  # arrays' memory, not copied into `payload`
    ray_objects: list[Any] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # of the frameworks' variables, by token
    sources: dict[str, list[str]] = field(default_factory=dict)  # of its functions' cells
    usage: names.Usage = field(default_factory=names.Usage)  # of its functions
    # Whether it holds a framework's models or variables, which other names may share.
    stateful: bool = False
    is_input: bool = False  # see `Reducer.met_input`
    on_device: bool = False  # see `Reducer.met_device`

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
        return Fingerprint(digest.digest(), self.stateful, self.on_device, self.ray_objects)


@dataclass(frozen=True)
class Fingerprint:
    """Tells whether a value has changed since it was packed."""

    digest: bytes
    stateful: bool = False
    on_device: bool = False
    # Holding these keeps other objects from taking the ids that are in `digest`.
    held: Any = field(default=None, compare=False)


class Packer:
    """Packs and unpacks the values of one namespace."""

    def __init__(self, namespace: dict[str, Any], frameworks: Sequence[Framework]) -> None:
        self.namespace = namespace
        self.frameworks = frameworks
        self.registry = Registry()
        self.reserved = names.RESERVED.union(*(framework.names for framework in frameworks))

    def value_of(self, variable: Any) -> Any:
        values = (framework.value_of(variable) for framework in self.frameworks)
        return next((value for value in values if value is not None), None)

    def registrations(self) -> dict[str, object]:
        """See `Framework.registrations`. No key is an identifier, so none joins the namespace."""
        return {
            f"<{framework.name}> {key}": registration
            for framework in self.frameworks
            for key, registration in framework.registrations().items()
        }

    def pack(self, value: Any, read: dict[str, Any] | None = None) -> Packed:
        """`read` caches variables' values across calls, for values that share a model."""
        read = {} if read is None else read
        packed = Packed()
        file = io.BytesIO()
        pickler = _Pickler(file, self, packed)
        pickler.dump(value)
        packed.payload = file.getvalue()
        for reducer in pickler.reducers:
            packed.stateful |= reducer.met_state
            packed.is_input |= reducer.met_input
            packed.on_device |= reducer.met_device
            packed.usage |= names.Usage(words=frozenset(reducer.words))
            for token, variable in reducer.variables.items():
                if token not in read:
                    read[token] = self.value_of(variable)
                packed.values[token] = read[token]
        return packed

    def unpack(
        self, payloads: dict[str, Packed], in_place: bool
    ) -> tuple[dict[str, Any], dict[str, Exception]]:
        """The values that could be made, which join the namespace, and why the others could not."""
        values = {token: v for packed in payloads.values() for token, v in packed.values.items()}
        loaded, failed = {}, {}
        with contextlib.ExitStack() as stack:
            for framework in self.frameworks:
                stack.enter_context(framework.unpacking(values, self.registry, in_place))
            for name, packed in payloads.items():
                for filename, lines in packed.sources.items():
                    remember_source(filename, lines)
                reset = _destination.set((self, packed))
                try:
                    buffers = list(map(_own, packed.buffers))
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
        stranger = Packer(self.namespace, self.frameworks)
        loaded, failed = stranger.unpack({"": stranger.pack(value)}, in_place=False)
        if failed:
            raise failed[""]
        return loaded[""]


def _own(buffer: Any) -> Any:
    """Memory that the new array may write to. A mapping is copy-on-write; see `large_arrays`."""
    return np.frombuffer(buffer, np.uint8) if isinstance(buffer, mmap.mmap) else np.array(buffer)


def remember_source(filename: str, lines: list[str]) -> None:
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def submodules(module: types.ModuleType, attributes: frozenset[str]) -> list[str]:
    """The imported modules below `module` that code with these attribute names could reach."""
    found, parents = [], [module.__name__]
    while parents:
        parent = parents.pop()
        children = [name for a in attributes if (name := f"{parent}.{a}") in sys.modules]
        found += children
        parents += children
    return sorted(found)


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Fills one `Packed`, and asks each framework about the objects that it meets."""

    def __init__(self, file: io.BytesIO, packer: Packer, packed: Packed) -> None:
        def keep(buffer: pickle.PickleBuffer) -> None:
            packed.buffers.append(np.frombuffer(buffer.raw(), np.uint8))

        super().__init__(file, protocol=5, buffer_callback=keep)
        self.reducers = [framework.reducer(packer.registry) for framework in packer.frameworks]
        self._namespace = packer.namespace
        self._registry = packer.registry
        self._packed = packed

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is types.CodeType:
            # cloudpickle drops the file's name, by which tracebacks and AutoGraph find the source.
            self._note_source(obj.co_filename)
            return _code_from, (obj.co_filename, self.dispatch_table[cls](obj))
        if issubclass(cls, (type, types.FunctionType)):
            self._packed.usage |= names.Usage(words=user_code.words_behind(obj))
        if issubclass(cls, type):
            self._note_name(obj)
        if cls is types.FunctionType:
            if obj.__globals__ is self._namespace:
                return self._reduce_function(obj)
        elif any(
            c.__name__ in _RAY_CLASSES and c.__module__.startswith("ray") for c in cls.__mro__
        ):
            self._packed.ray_objects.append(obj)
            return _ray_object, (len(self._packed.ray_objects) - 1,)
        elif issubclass(cls, io.IOBase) and hasattr(obj, "mode"):
            # cloudpickle would turn an open file into a copy of its text.
            raise UnpicklableError("it is a file", is_routine=True)
        for reducer in self.reducers:
            if (recipe := reducer.reduce(obj)) is not NotImplemented:
                return recipe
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

    def _note_name(self, definition: Any) -> bool:
        """`pickle` works only on a class or function that is also found under its own name."""
        is_named = self._namespace.get(definition.__name__) is definition
        if is_named and definition.__module__ == "__main__":
            self._packed.usage |= names.Usage(reads=frozenset([definition.__name__]))
        return is_named

    def _reduce_function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        self._packed.usage |= names.usage_of(code)
        contents = {}
        for index, cell in enumerate(function.__closure__ or ()):
            try:
                contents[index] = cell.cell_contents
            except ValueError:
                continue  # not assigned yet
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        is_shared = self._note_name(function) and not function.__closure__
        token = self._registry.token_of(function) if is_shared else None
        return _blank_function, (code, token), (fields, contents), None, None, _fill_function


_destination: contextvars.ContextVar[tuple[Packer, Packed]] = contextvars.ContextVar("destination")


def _ray_object(index: int) -> Any:
    return _destination.get()[1].ray_objects[index]


def _code_from(filename: str, recipe: tuple[Any, tuple[Any, ...]]) -> Any:
    make, arguments = recipe
    return make(*arguments).replace(co_filename=filename)


def _blank_function(code: types.CodeType, token: str | None) -> types.FunctionType:
    """With a token, all the values that hold a function get the same one."""
    packer = _destination.get()[0]
    function: types.FunctionType | None = packer.registry.find(token) if token else None
    if function is None or function.__code__ != code:
        closure = tuple(types.CellType() for _ in code.co_freevars)
        function = types.FunctionType(code, packer.namespace, closure=closure)
        if token:
            packer.registry.remember(token, function)
    return function


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    fields, contents = state
    for name, value in fields.items():
        setattr(function, name, value)
    for index, value in contents.items():
        function.__closure__[index].cell_contents = value
