"""PyTorch's objects on their way between the session and the workers.

Each name is pickled alone, yet an optimizer must arrive holding its model's own parameters. So
parameters, modules, optimizers and schedulers carry tokens, and each token is made only once.
Importing this does not import PyTorch.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from glue_ray_magics.common.cloud_pickle import UnpicklableError
from glue_ray_magics.common.registry import Registry
from glue_ray_magics.train.core.framework import Reducer
from glue_ray_magics.train.torch import torch_private
from glue_ray_magics.transfer import torch_values
from glue_ray_magics.transfer.torch_values import Form

# A cell that mentions one of these, or reads one of their objects, gets the process group.
LIBRARIES = frozenset(
    {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "transformers"}
)
_SHARED = {"Module", "Optimizer", "LRScheduler"}
# The attribute in which each wrapper keeps what it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "_FabricModule": "module",
    "_FabricOptimizer": "optimizer",
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
}
_OF_THE_GROUP = {
    "Accelerator",
    "DeviceMesh",
    "Fabric",
    "PartialState",
    "ProcessGroup",
    "Trainer",
    "Work",
}
_DIVIDED = {"DTensor", "FSDPModule", "FullyShardedDataParallel", "FlatParameter"}


@functools.lru_cache(maxsize=4096)
def _ancestry(cls: Any) -> frozenset[str]:
    """The names of the libraries' classes that `cls` derives from."""
    return frozenset(each.__name__ for each in cls.__mro__ if _is_theirs(each.__module__))


def _is_theirs(module: object) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


def is_divided(obj: Any) -> bool:
    """Whether each worker holds only a piece of it."""
    cls: Any = type(obj)
    return bool(_ancestry(cls) & _DIVIDED)


def is_trained(obj: Any) -> bool:
    """Whether it is a module, an optimizer, a scheduler, a scaler or a weight."""
    cls: Any = type(obj)
    is_weight = torch_values.is_tensor(obj) and obj.is_leaf and obj.requires_grad
    return bool(is_weight or _ancestry(cls) & {*_SHARED, *_WRAPPERS, "GradScaler"})


class TorchReducer(Reducer):
    """Made by `TorchFramework.reducer` for each value that is packed."""

    def __init__(self, registry: Registry) -> None:
        super().__init__()
        self._registry = registry

    def reduce(self, obj: Any) -> Any:
        cls: Any = type(obj)
        if issubclass(cls, (ModuleType, type, FunctionType)):
            is_module = issubclass(cls, ModuleType)
            if _is_theirs(obj.__name__ if is_module else obj.__module__):
                self.words.add("torch")
            return NotImplemented
        ancestry = _ancestry(cls)
        if not ancestry:
            return NotImplemented
        self.words.add("torch")
        _refuse_what_stays(ancestry)
        if torch_values.is_tensor(obj):
            is_weight = obj.is_leaf and (obj.requires_grad or "Parameter" in ancestry)
            return self._reduce_weight(obj) if is_weight else torch_values.reduce_tensor(obj)
        if "Parameter" in ancestry:  # Not yet initialised, sparse, or of a library's own class.
            self.met_state = True
            return _made_once, (self._registry.token_of(obj), *obj.__reduce_ex__(5)[:2])
        for name in ancestry & _WRAPPERS.keys():
            return _itself, (getattr(obj, _WRAPPERS[name]),)
        has_own_recipe = (cls.__reduce__, cls.__reduce_ex__) != _DEFAULT_RECIPE
        if not ancestry & _SHARED or has_own_recipe:
            return NotImplemented
        self.met_state = True
        state = torch_private.state_of(obj, ancestry)
        return _blank, (self._registry.token_of(obj), cls), state, None, None, _fill

    def _reduce_weight(self, weight: Any) -> Any:
        token = self._registry.token_of(weight)
        self.met_state, self.variables[token] = True, weight
        gradient = None
        if torch_values.is_tensor(weight.grad):
            self.variables[f"{token}.grad"], gradient = (
                weight.grad,
                torch_values.form_of(weight.grad),
            )
        is_parameter = type(weight).__name__ == "Parameter"
        recipe = token, torch_values.form_of(weight), gradient, is_parameter, weight.requires_grad
        state = vars(weight), torch_private.gradient_hooks(weight)
        return _weight, recipe, state if any(state) else None, None, None, _fill_weight


_DEFAULT_RECIPE = object.__reduce__, object.__reduce_ex__


def _refuse_what_stays(ancestry: frozenset[str]) -> None:
    if ancestry & _DIVIDED:
        raise UnpicklableError(
            "its parameters are divided among them. Copy it whole with get_model_state_dict(..., "
            "options=StateDictOptions(full_state_dict=True))"
        )
    distributed = sys.modules.get("torch.distributed")
    if ancestry & _OF_THE_GROUP and distributed and distributed.is_initialized():
        raise UnpicklableError("it belongs to their process group")


@dataclass
class _Arrival:
    """One set of pickles as it is opened, and the objects made from it so far."""

    values: dict[str, Any]
    registry: Registry
    in_place: bool
    made: dict[str, Any] = field(default_factory=dict)

    def existing(self, token: str) -> Any:
        return self.registry.find(token) if self.in_place else None

    def note(self, token: str, obj: Any) -> None:
        self.made[token] = obj
        self.registry.remember(token, obj)


_arrival: contextvars.ContextVar[_Arrival] = contextvars.ContextVar("arrival")


@contextlib.contextmanager
def unpickling(values: dict[str, Any], registry: Registry, in_place: bool) -> Iterator[None]:
    reset = _arrival.set(_Arrival(values, registry, in_place))
    try:
        yield
    finally:
        _arrival.reset(reset)


def _itself(obj: Any) -> Any:
    return obj


def _weight(
    token: str, form: Form, gradient: Form | None, is_parameter: bool, requires_grad: bool
) -> Any:
    arrival = _arrival.get()
    if token in arrival.made:
        return arrival.made[token]
    # Copied, since these arrays may be the memory of the weights that were packed.
    data, weight = arrival.values[token].copy(), arrival.existing(token)
    if weight is None:
        weight = torch_values.rebuild_tensor(data, form, is_parameter, requires_grad)
    else:
        weight.grad, value = None, torch_values.tensor_from(data, form)
        if not torch_values.is_tensor(weight):  # A lazy module has made it since.
            weight.data, weight.__class__ = value, sys.modules["torch"].nn.Parameter
        elif _layout(weight) == _layout(value):
            weight.data.copy_(value)  # so that views of it, as in a `state_dict()`, follow
        else:
            weight.data = value
        torch_values.note_home(weight.requires_grad_(requires_grad), form)
    if gradient is not None:
        data = arrival.values[f"{token}.grad"].copy()
        weight.grad = torch_values.note_home(torch_values.tensor_from(data, gradient), gradient)
    arrival.note(token, weight)
    return weight


def _fill_weight(weight: Any, state: tuple[dict[str, Any], list[Any]]) -> None:
    attributes, hooks = state
    vars(weight).update(attributes)
    for hook in hooks[len(torch_private.gradient_hooks(weight)) :] if weight.requires_grad else ():
        weight.register_hook(hook)


def _made_once(token: str, make: Any, arguments: tuple[Any, ...]) -> Any:
    arrival = _arrival.get()
    if token not in arrival.made:
        new, old = make(*arguments), arrival.existing(token)
        if type(old) is type(new):
            old.data = new.data
        arrival.note(token, old if type(old) is type(new) else new)
    return arrival.made[token]


def _layout(tensor: Any) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _blank(token: str, cls: Any) -> Any:
    arrival = _arrival.get()
    if token not in arrival.made:
        obj = arrival.existing(token)
        obj = cls.__new__(cls) if obj is None else obj
        if type(obj) is not cls:  # A parametrization gives its module a new class.
            obj.__class__ = cls
        arrival.note(token, obj)
    return arrival.made[token]


def _fill(obj: Any, state: dict[str, Any]) -> None:
    vars(obj).clear()
    torch_private.set_state(obj, state)
