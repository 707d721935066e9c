"""Finds a loop's weights, makes them equal on all ranks, and gives each a number that all share."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from glue_ray_magics.train.core import user_code
from glue_ray_magics.train.torch import pickling
from glue_ray_magics.train.torch.division import Division
from glue_ray_magics.transfer import torch_values

_MOST_DEPTH = 3
_MOST_ITEMS = 256
_APART = (
    "The ranks' values of `{}` had come apart, so the result is not one process's, and all go on "
    "with rank 0's. Compute what changes a model or an optimizer from shard.sum(...)."
)


class Replicas:
    """A weight is known by the path to it from a name, since ranks' graphs need not be alike."""

    def __init__(self, division: Division) -> None:
        self._division = division
        self.weights: list[Any] = []  # by number
        self._numbers: dict[int, int] = {}
        self.holders: dict[str, Any] = {}  # the modules, optimizers and scalers, by path
        self.sparse_ids: set[int] = set()  # of the weights whose gradients are sparse
        self.has_sharded = False  # whether `fully_shard` has divided some module's parameters
        self.has_compiled = False  # whether some module comes from `torch.compile`
        self.has_lazy = False  # whether some module has yet to make its parameters
        self.of_rows: Any = WeakTensorKeyDictionary()  # inputs that take a gradient
        self._were_equal: Any = WeakTensorKeyDictionary()

    def number_of(self, tensor: Any) -> int | None:
        return self._numbers.get(id(tensor))

    def add(self, tensor: Any) -> None:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.weights)
            self.weights.append(tensor)

    def synchronise(self, what: str, roots: Mapping[str, Any]) -> None:
        """Every rank must call this. A path that only some ranks have is left alone."""
        self.holders = dict(
            found for name in sorted(roots) for found in _holders(name, roots[name], _MOST_DEPTH)
        )
        tops = [each for each in self.holders.values() if isinstance(each, torch.nn.Module)]
        modules = [module for top in tops for module in top.modules()]
        self.sparse_ids = {id(each.weight) for each in modules if _has_sparse_gradients(each)}
        self.has_sharded = any(map(pickling.is_divided, modules))
        self.has_compiled = any(type(each).__name__ == "OptimizedModule" for each in modules)
        self.has_lazy = any(torch.nn.parameter.is_lazy(p) for top in tops for p in top.parameters())
        tensors = {
            path: tensor
            for name, holder in self.holders.items()
            for path, tensor in _tensors(name, holder)
            if torch_values.is_tensor(tensor) and tensor not in self.of_rows
        }
        distinct = {id(tensor): tensor for tensor in tensors.values()}
        digests = {key: _digest(tensor) for key, tensor in distinct.items()}
        own = {path: ((*each.shape,), digests[id(each)]) for path, each in tensors.items()}
        views = self._division.meet(what, (own, self._rates()))
        self.weights, self._numbers = [], {}
        differing: dict[int, str] = {}
        for path, first in views[0][0].items():
            theirs = [view.get(path) for view, _ in views]
            if all(each and each[0] == first[0] for each in theirs):
                self.add(tensors[path])
                if any(each != first for each in theirs):
                    differing.setdefault(id(tensors[path]), path)
        for path in differing.values():
            if tensors[path] in self._were_equal:
                self._division.host.rank.say_once(_APART.format(path))
                break
        self.take_from_chief([tensors[path] for path in differing.values()])
        self._take_rates([rates for _, rates in views])
        self._were_equal.update((tensor, True) for tensor in self.weights)

    def take_from_chief(self, tensors: list[Any]) -> None:
        host = self._division.host
        for tensor in tensors:
            own = torch_values.bytes_of(tensor), torch_values.form_of(tensor)
            value = host.links.broadcast("weights", own if host.rank.is_chief else None)
            if not host.rank.is_chief:
                tensor.data.copy_(torch_values.tensor_from(*value))

    def _optimizers(self) -> dict[str, Any]:
        return {n: o for n, o in self.holders.items() if isinstance(o, torch.optim.Optimizer)}

    def _rates(self) -> dict[str, list[float]]:
        return {
            name: [float(group.get("lr", 0)) for group in optimizer.param_groups]
            for name, optimizer in self._optimizers().items()
        }

    def _take_rates(self, views: list[dict[str, list[float]]]) -> None:
        optimizers = self._optimizers()
        for name, rates in views[0].items():
            if any(view.get(name, rates) != rates for view in views) and name in optimizers:
                self._division.host.rank.say_once(_APART.format(f"{name}.param_groups"))
                for group, rate in zip(optimizers[name].param_groups, rates):
                    group["lr"] = rate


def _has_sparse_gradients(module: Any) -> bool:
    return isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and module.sparse


def _holders(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        if value.is_leaf and value.requires_grad:
            yield path, value
    elif isinstance(value, (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)):
        yield path, value
    elif depth:
        for key, item in _items(value):
            yield from _holders(f"{path}{key}", item, depth - 1)


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, (list, tuple, dict)):
        if len(value) > _MOST_ITEMS:
            return []
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in pairs if isinstance(key, (str, int))]
    if user_code.is_users_class(type(value)):
        return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
    return []


def _tensors(path: str, holder: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(holder, torch.Tensor):
        yield path, holder
    elif isinstance(holder, torch.nn.Module):
        for name, tensor in (*holder.named_parameters(), *holder.named_buffers()):
            yield f"{path}.{name}", tensor
    elif isinstance(holder, torch.optim.Optimizer):
        weights = (weight for group in holder.param_groups for weight in group["params"])
        for number, weight in enumerate(weights):
            yield f"{path}.params[{number}]", weight
            for name, value in holder.state.get(weight, {}).items():
                yield f"{path}.state[{number}][{name!r}]", value


def _digest(tensor: Any) -> str:
    """Text, since not a number is unequal to itself. It is taken where the tensor is."""
    flat = tensor.detach().reshape(-1)
    if flat.is_cpu:
        return str(zlib.crc32(torch_values.bytes_of(flat)))
    return str(torch.stack([flat.sum(), flat[::2].sum()]).tolist())
