"""Plain values as JSON beside a list of arrays: a form that can be stored, and holds no code."""

from __future__ import annotations

import collections
import datetime
from typing import Any

import numpy as np

_AS_THEY_ARE = {type(None), bool, int, float, str}
_SEQUENCES: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {
    cls.__name__: cls for cls in (dict, collections.OrderedDict, collections.Counter)
}
_DEFAULTS: dict[str, Any] = {cls.__name__: cls for cls in (list, dict, set, int, float)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# Callbacks that watch a metric keep one of these, from NumPy or from their own library.
_COMPARISONS = {"less": np.less, "greater": np.greater}


class NotPlainError(ValueError):
    """The value, or something in it, is of a kind that has no form here."""


def encode(value: Any, arrays: list[Any]) -> Any:
    """The JSON for `value`. Its arrays are added to `arrays`, without being copied."""
    cls = type(value)
    if cls in _AS_THEY_ARE:
        return value
    if cls in _SEQUENCES.values():
        is_flat = _AS_THEY_ARE.issuperset(map(type, value))
        return [cls.__name__, list(value) if is_flat else [encode(v, arrays) for v in value]]
    if cls in _MAPPINGS.values():
        return [cls.__name__, [[encode(k, arrays), encode(v, arrays)] for k, v in value.items()]]
    if cls is collections.defaultdict and value.default_factory in _DEFAULTS.values():
        return ["defaultdict", value.default_factory.__name__, encode(dict(value), arrays)]
    if cls is collections.deque:
        return ["deque", value.maxlen, encode(list(value), arrays)]
    if cls is bytes:
        return ["bytes", value.hex()]
    if cls is datetime.datetime:
        return ["datetime", value.isoformat()]
    if cls is np.random.RandomState:
        return ["RandomState", encode(value.get_state(), arrays)]
    if cls is np.random.Generator and type(value.bit_generator).__name__ in _BIT_GENERATORS:
        return ["Generator", encode(value.bit_generator.state, arrays)]
    if callable(value) and getattr(value, "__name__", None) in _COMPARISONS:
        return ["comparison", value.__name__]
    if isinstance(value, (np.ndarray, np.generic)) or hasattr(cls, "numpy"):
        return _encode_array(value, arrays)
    raise NotPlainError(cls.__name__)


def _encode_array(value: Any, arrays: list[Any]) -> Any:
    array = np.asarray(value)
    if array.dtype == object:
        return ["objects", list(array.shape), encode(array.ravel().tolist(), arrays)]
    if array.dtype.name == "bfloat16":  # which NumPy's file format cannot name
        return ["bfloat16", encode(array.view(np.uint16), arrays)]
    arrays.append(array)
    return ["number" if isinstance(value, np.generic) else "array", len(arrays) - 1]


def decode(tree: Any, arrays: list[Any]) -> Any:
    """Its arrays are copies. A tensor comes back as an array."""
    if not isinstance(tree, list):
        return tree
    kind, *parts = tree
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(item, arrays) for item in parts[0])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(k, arrays): decode(v, arrays) for k, v in parts[0]})
    if kind in ("array", "number"):
        array = np.array(arrays[parts[0]])
        return array if kind == "array" else array[()]
    return _rebuild(kind, parts[0], decode(parts[-1], arrays))


def _rebuild(kind: str, detail: Any, content: Any) -> Any:
    if kind == "defaultdict":
        return collections.defaultdict(_DEFAULTS[detail], content)
    if kind == "deque":
        return collections.deque(content, detail)
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "datetime":
        return datetime.datetime.fromisoformat(content)
    if kind == "comparison":
        return _COMPARISONS[content]
    if kind == "bfloat16":
        return content.view("bfloat16")
    if kind == "objects":
        array = np.empty(len(content), object)
        for position, item in enumerate(content):
            array[position] = item
        return array.reshape(detail)
    if kind == "RandomState":
        legacy = np.random.RandomState()
        legacy.set_state(content)
        return legacy
    if kind == "Generator" and content["bit_generator"] in _BIT_GENERATORS:
        bits = getattr(np.random, content["bit_generator"])()
        bits.state = content
        return np.random.Generator(bits)
    raise NotPlainError(kind)
