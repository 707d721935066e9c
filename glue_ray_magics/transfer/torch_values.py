"""PyTorch's tensors as arrays of bytes, for transfers and for training workers.

PyTorch's own pickles copy a view's whole storage, and do not open without the GPU that they were
made on. Importing this does not import PyTorch.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple


class Form(NamedTuple):
    """All of a dense tensor but its values."""

    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...]  # of the axes in memory, outermost first
    device: str


def is_tensor(value: Any) -> bool:
    """Whether it is a dense tensor or parameter of no other class, with values."""
    if not str(type(value).__module__).startswith("torch"):
        return False
    torch = sys.modules["torch"]
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_special = value.is_meta or value.is_quantized or value.is_nested
    return value.layout == torch.strided and not is_special


@functools.cache
def _homes() -> Any:
    """The device of each tensor that is on the CPU only because this process lacks that device."""
    from torch.utils.weak import WeakTensorKeyDictionary

    return WeakTensorKeyDictionary()


def form_of(tensor: Any) -> Form:
    device = _homes().get(tensor, "cpu") if tensor.is_cpu else tensor.device.type
    return Form(str(tensor.dtype).removeprefix("torch."), (*tensor.shape,), _order(tensor), device)


def _order(tensor: Any) -> tuple[int, ...]:
    axes = range(tensor.dim())
    return tuple(axes if tensor.is_contiguous() else sorted(axes, key=lambda n: -tensor.stride(n)))


def bytes_of(tensor: Any) -> Any:
    """A flat NumPy array, which shares a CPU tensor's memory where it can."""
    import torch

    dense = tensor.detach().permute(_order(tensor)).cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()


def tensor_from(data: Any, form: Form) -> Any:
    """It takes over the memory of `data`, if that may be written."""
    import torch

    dtype, shape = getattr(torch, form.dtype), [form.shape[axis] for axis in form.order]
    if data.size:
        flat = torch.from_numpy(data if data.flags.writeable else data.copy()).view(dtype)
    else:
        flat = torch.empty(0, dtype=dtype, device="cpu")
    tensor = flat.view(shape).permute([form.order.index(n) for n in range(len(shape))]).detach()
    return tensor.to(form.device) if _has_device(form.device) else tensor


def _has_device(kind: str) -> bool:
    return bool(getattr(sys.modules["torch"], kind).is_available())


def note_home(tensor: Any, form: Form) -> Any:
    """So that it returns to its device when it is sent to a process that has one."""
    if tensor.device.type != form.device:
        _homes()[tensor] = form.device
    elif tensor in _homes():
        del _homes()[tensor]
    return tensor


def reduce_tensor(tensor: Any) -> Any:
    """Like a pickle of PyTorch's own, it keeps neither the gradient nor the graph."""
    is_parameter, learns = type(tensor).__name__ == "Parameter", tensor.requires_grad
    recipe = bytes_of(tensor), form_of(tensor), is_parameter, learns and tensor.is_leaf
    return rebuild_tensor, recipe, vars(tensor) or None, None, None, set_attributes


def rebuild_tensor(data: Any, form: Form, is_parameter: bool, requires_grad: bool) -> Any:
    import torch

    tensor = tensor_from(data, form)
    if is_parameter:
        return note_home(torch.nn.Parameter(tensor, requires_grad), form)
    return note_home(tensor.requires_grad_(requires_grad), form)


def set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
