"""Sees a step mix the rows of its inputs or labels, which autograd's graph does not show."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from glue_ray_magics.train.torch import callers

_REDUCTIONS = {"sum", "mean", "std", "var", "std_mean", "var_mean", "median", "quantile", "norm"}
_REDUCTIONS |= {"bincount", "count_nonzero"}
# Of whole numbers, these find the length to pad to, which mixes nothing.
_EXTREMES = {"max", "min", "amax", "amin", "aminmax"}
# For each, the position of its axis among the arguments.
_ALONG_AN_AXIS = {"flip": 1, "roll": 2, "cumsum": 1, "softmax": 1}


class InputWatch(TorchFunctionMode):  # type: ignore[misc]
    """Follows a batch through each of PyTorch's functions, for one step. That is slow."""

    def __init__(self) -> None:
        super().__init__()
        # For each tensor that comes from a batch: that batch's rows, and what has mixed them.
        self._known: Any = WeakTensorKeyDictionary()

    def follow(self, tensors: list[Any], rows: int) -> None:
        self._known.update(
            (each, (rows, None)) for each in tensors if isinstance(each, torch.Tensor)
        )

    def mixed_in(self, loss: Any) -> str | None:
        """What has mixed rows on the way to this tensor."""
        cause: str | None = self._known.get(loss, (0, None))[1]
        return cause

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        given = [each for each in _tensors([*args, *kwargs.values()]) if each in self._known]
        if given and (results := _tensors(result)):
            rows, name = self._known[given[0]][0], getattr(function, "__name__", "")
            cause = next(filter(None, (self._known[each][1] for each in given)), None)
            if not given[0].requires_grad and _mixes(
                name, given[0], results[0], rows, args, kwargs
            ):
                cause = cause or f"{name} in line {callers.line()} works across them"
            self._known.update((each, (rows, cause)) for each in results)
        return result


def _mixes(name: str, given: Any, result: Any, rows: int, args: Any, kwargs: Any) -> bool:
    if name in _REDUCTIONS or (name in _EXTREMES and given.is_floating_point()):
        return rows in given.shape[:2] and rows not in result.shape
    if name not in _ALONG_AN_AXIS or given.shape[:1] != (rows,):
        return False
    position = _ALONG_AN_AXIS[name]
    axes = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("dims", -1))
    return any(axis in (0, -given.dim()) for axis in (axes if hasattr(axes, "__len__") else [axes]))


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []
