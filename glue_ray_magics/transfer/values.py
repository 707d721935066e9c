"""Variables as a transfer, for `%push` and `%pull`.

Values are pickled together, so what they share stays shared. Large buffers stay out of the pickle
and are never copied. What one release of a library cannot read from another is taken apart into
plain data and raw buffers first.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from glue_ray_magics.common.cloud_pickle import cloudpickle
from glue_ray_magics.common.versions import library_versions
from glue_ray_magics.keras_state.models import dump_model, is_keras_model, load_model
from glue_ray_magics.link.errors import GlueRayError, TransferError
from glue_ray_magics.link.transfer_calls import ValuesOffer, Versions
from glue_ray_magics.transfer import array_values, torch_values
from glue_ray_magics.transfer.chunks import (
    Memory,
    Sink,
    Source,
    format_size,
    refuse_beyond_limit,
)

_OUT_OF_BAND_BYTES = 2**16
_RAY_ADVICE = {
    "ObjectRef": "Move ray.get() of it instead.",
    "Dataset": "Move its .to_pandas() or .take_all() instead.",
    "MaterializedDataset": "Move its .to_pandas() or .take_all() instead.",
    "Result": "Move its .metrics or .metrics_dataframe instead.",
    "Checkpoint": "Use %download on its .path instead.",
}


def require_names(namespace: Mapping[str, Any], names: Sequence[str], side: str) -> None:
    if missing := [name for name in names if name not in namespace]:
        raise TransferError(f"There is no variable {' or '.join(missing)} {side}.")


def offer_values(
    namespace: Mapping[str, Any], names: Sequence[str], theirs: Callable[[], Versions], side: str
) -> tuple[ValuesOffer, Source]:
    """A description of the values, for `ValueReceiver`, and their bytes.

    `theirs` gives the receiver's `library_versions()`. That may take a round trip, so it is called
    only for a value that depends on them, and once.
    """
    require_names(namespace, names, side)
    pickler = _Pickler(_Output(), theirs)
    for name in names:
        pickler.add(name, namespace[name])
    output = pickler.output
    sizes = [sum(piece.size for piece in output.pickled), *(each.size for each in output.buffers)]
    offer = ValuesOffer(names=list(names), sizes=sizes, versions=library_versions())
    return offer, Source([*output.pickled, *output.buffers])


class ValueReceiver:
    """Gathers the bytes of a `%push` on the session, or of a `%pull` in the notebook kernel."""

    def __init__(self, offer: ValuesOffer, namespace: dict[str, Any]) -> None:
        self._offer = offer
        self._namespace = namespace
        refuse_beyond_limit(sum(offer["sizes"]), "That")
        _require_memory(sum(offer["sizes"]))
        self._parts = [Memory.allocate(size) for size in offer["sizes"]]
        self.sink = Sink(self._parts)

    def commit(self) -> None:
        """Set every name, or none."""
        self.sink.require_whole()
        pickled, *buffers = (part.view for part in self._parts)
        unpickler = _Unpickler(io.BufferedReader(_ViewReader(pickled)), buffers=buffers)
        values = {}
        for name in self._offer["names"]:
            try:
                values[name] = unpickler.load()
            except TransferError as error:
                raise TransferError(f"Cannot move {name}. {error}") from error
            except Exception as error:
                raise TransferError(self._explain(name, error)) from error
        self._namespace.update(values)
        self.discard()

    def discard(self) -> None:
        self._parts = []
        self.sink = Sink([])

    def _explain(self, name: str, error: Exception) -> str:
        if isinstance(error, ModuleNotFoundError):
            return (
                f"{name} needs the module {error.name}, which the receiving side lacks. Install "
                "it there, or move plain data instead."
            )
        theirs, ours = self._offer["versions"], library_versions()
        differences = "".join(
            f" It comes from {library} {version} to {ours[library]}."
            for library, version in theirs.items()
            if ours.get(library, version) != version
        )
        return (
            f"{name} could not be rebuilt ({type(error).__name__}: {error}).{differences} "
            "Move plain data, arrays or DataFrames instead."
        )


class _Output:
    """Holds what a pickler writes, and stops it as soon as that is too much."""

    def __init__(self) -> None:
        self.pickled: list[Memory] = []
        self.buffers: list[Memory] = []
        self._size = 0

    def write(self, data: bytes | bytearray) -> None:
        self.pickled.append(self._counted(Memory(data)))

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """True leaves the buffer in the pickle."""
        view = buffer.raw()
        if view.nbytes < _OUT_OF_BAND_BYTES:
            return True
        self.buffers.append(self._counted(Memory(view)))
        return False

    def refuse_more_than_fits(self, size: int) -> None:
        refuse_beyond_limit(self._size + size, "It")

    def _counted(self, part: Memory) -> Memory:
        self.refuse_more_than_fits(part.size)
        self._size += part.size
        return part


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Pickles for a receiver with the given versions, and refuses what could not work there."""

    def __init__(self, output: _Output, theirs: Callable[[], Versions]) -> None:
        super().__init__(output, protocol=5, buffer_callback=output.take_buffer)
        self.output = output
        self._theirs = functools.cache(theirs)
        self._ours = library_versions()

    def add(self, name: str, value: object) -> None:
        try:
            self.dump(value)
        except TransferError as error:
            raise TransferError(f"Cannot move {name}. {error}") from error
        except GlueRayError:
            raise  # the session did not tell its versions
        except Exception as error:
            raise TransferError(
                f"Cannot move {name}, a {type(value).__name__}: {error}. Move the data that it "
                "holds instead."
            ) from error

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        library = str(kind.__module__).partition(".")[0]
        if library == "numpy" and array_values.is_plain_array(value):
            self.output.refuse_more_than_fits(value.nbytes)
            return array_values.reduce_array(value)
        if library == "pyarrow" and self._differs("pyarrow"):
            return array_values.reduce_arrow(value)
        if library == "pandas" and (self._differs("pandas") or self._differs("pyarrow")):
            from glue_ray_magics.transfer.pandas_values import reduce_pandas

            both_have_arrow = "pyarrow" in self._ours and "pyarrow" in self._theirs()
            return reduce_pandas(value, arrow=both_have_arrow)
        if library == "ray":
            advice = _RAY_ADVICE.get(kind.__name__, "Move the plain data that it gives instead.")
            raise TransferError(f"A Ray {kind.__name__} works only where it was made. {advice}")
        if kind is types.CodeType and self._differs("Python"):
            raise TransferError(
                f"It holds code ({value.co_name}), which cannot go from Python "
                f"{self._ours['Python']} to {self._theirs()['Python']}. Define that in a cell on "
                "the other side, or in a module under %working_dir."
            )
        if ("keras" in sys.modules or "tf_keras" in sys.modules) and is_keras_model(value):
            return load_model, (dump_model(value),)
        if torch_values.is_tensor(value):
            return torch_values.reduce_tensor(value)
        return super().reducer_override(value)

    def _differs(self, library: str) -> bool:
        return self._ours.get(library) != self._theirs().get(library)


class _Unpickler(pickle.Unpickler):
    """Reads what `_Pickler` wrote on the other side."""

    def find_class(self, module: str, name: str) -> Any:
        """Some modules have another name on the other side."""
        unvendored = module.removeprefix("ray.")
        if unvendored.partition(".")[0] == "cloudpickle":
            module = cloudpickle.__name__ + unvendored.removeprefix("cloudpickle")
        elif module.startswith(("numpy.core.", "numpy._core.")):
            is_first = importlib.import_module("numpy").__version__.startswith("1.")
            module = ("numpy.core." if is_first else "numpy._core.") + module.split(".", 2)[2]
        return super().find_class(module, name)


class _ViewReader(io.RawIOBase):
    """io.BytesIO would copy the whole pickle."""

    def __init__(self, view: memoryview) -> None:
        self._rest = view

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        taken, self._rest = self._rest[: len(target)], self._rest[len(target) :]
        target[: len(taken)] = taken
        return len(taken)


def _require_memory(size: int) -> None:
    try:
        import psutil
    except ImportError:  # a cluster need not have it
        return
    available = psutil.virtual_memory().available
    if size > available:
        raise TransferError(
            f"The values need {format_size(size)}, and the receiving side has "
            f"{format_size(available)} of memory free. Move a part of them, or free some memory."
        )
