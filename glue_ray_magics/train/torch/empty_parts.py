"""Lets common code run on the rank that gets no rows of a batch smaller than the group."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from glue_ray_magics.train.torch import torch_private

_RESHAPES = (torch.Tensor.view, torch.Tensor.reshape, torch.reshape)
HINT = (
    "This rank has no rows of the batch, which is smaller than the group. Make the step work on "
    "empty tensors, or give the DataLoader drop_last=True."
)


class NoRows(TorchFunctionMode):  # type: ignore[misc]
    """PyTorch refuses `x.view(len(x), -1)` and `pack_padded_sequence` for an empty `x`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _RESHAPES and len(args) > 1 and not args[0].numel():
            shape = args[1] if isinstance(args[1], (tuple, list)) else args[1:]
            if -1 in shape and 0 in shape:
                values = math.prod(length or 1 for length in args[0].shape)
                missing = values // math.prod(length for length in shape if length > 0)
                args = args[0], [missing if length == -1 else length for length in shape]
        elif getattr(function, "__name__", "") == torch_private.PACK and not args[0].numel():
            return _packed(*args)
        return function(*args, **(kwargs or {}))


def _packed(sequences: Any, lengths: Any, batch_first: bool) -> tuple[Any, Any]:
    """The values, and how many sequences reach each position."""
    positions = max(1, sequences.shape[int(batch_first)])
    return sequences.flatten(0, 1), torch.zeros(positions, dtype=torch.int64, device="cpu")
