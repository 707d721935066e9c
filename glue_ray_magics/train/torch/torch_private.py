"""The private names of PyTorch, Lightning and Accelerate that we use. It imports none of them."""

from __future__ import annotations

import functools
import sys
from typing import Any

from glue_ray_magics.common.after_import import after_import
from glue_ray_magics.common.private_names import TORCH

# A scheduler marks the `step` that it puts on its optimizer, and warns if the mark is missing.
_WATCHED = "_wrapped_by_lr_sched"
# What Fabric and Accelerate leave on a module that they have prepared.
_PREPARED = ("_fabric", "_fabric_optimizers", "_is_accelerate_prepared")
_PLAIN_FORWARD = "_original_forward"
PACK = "_pack_padded_sequence"
_REENTRANT = "CheckpointFunctionBackward"


def check() -> None:
    """Raises MovedNameError. Called as a cell's first loop over `shard(...)` begins."""
    torch = sys.modules["torch"]
    TORCH.find("torch._C:_functorch.is_functorch_wrapped_tensor")
    TORCH.find(f"torch:{PACK}")
    TORCH.find("torch.utils.checkpoint:CheckpointFunction")
    with torch.inference_mode(False), torch.enable_grad():
        rows = torch.ones(2, requires_grad=True)
        TORCH.require(rows.softmax(0).grad_fn, "_input_metadata", "_saved_dim")
        TORCH.require(rows.flip(0).grad_fn, "_saved_dims")
        loss = torch.nn.functional.mse_loss(rows, rows, reduction="sum")
        TORCH.require(loss.grad_fn, "_saved_reduction")


def let_compiler_look_inside(function: str) -> None:
    """`torch.compile` would take whatever has this name for PyTorch's own function."""

    def forget(_: object) -> None:
        for rules in TORCH.find("torch._dynamo.trace_rules:torch_name_rule_map"):
            rules.pop(function, None)
        TORCH.find("torch._dynamo.trace_rules:clear_lru_cache")()

    after_import("torch._dynamo", forget)


def is_transformed(tensor: Any) -> bool:
    """Whether it is inside `torch.func.vmap` or `grad`, where it has no value to read."""
    return bool(sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor))


def has_gradient_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def gradient_hooks(tensor: Any) -> list[Any]:
    """Those of `register_hook`, which PyTorch's own pickles drop."""
    return list((tensor._backward_hooks or {}).values())


def result_shapes(node: Any) -> list[tuple[int, ...]]:
    """Of what the node's operation gave in the forward pass."""
    return [() if each.is_nested_tensor else (*each.shape,) for each in node._input_metadata]


def axes_worked_along(node: Any) -> tuple[int, ...]:
    axes = node._saved_dims if hasattr(node, "_saved_dims") else [node._saved_dim]
    return tuple(axis - 2**64 if axis >= 2**63 else axis for axis in axes)  # They are unsigned.


def reduction_of(node: Any) -> str | None:
    """For the node of one of PyTorch's losses."""
    return {1: "mean", 2: "sum"}.get(getattr(node, "_saved_reduction", 0))


def uses_batch_statistics(node: Any) -> bool:
    return "BatchNormBackward" in node.name() and getattr(node, "_saved_training", True)


def hides_a_backward_pass(name: str) -> bool:
    """Whether a node of this name finds its parameters only when it runs."""
    return name == _REENTRANT


def state_of(obj: Any, ancestry: frozenset[str]) -> dict[str, Any]:
    """A module's, an optimizer's or a scheduler's attributes, without what a wrapper has added."""
    if "Optimizer" in ancestry:  # Its own __getstate__ leaves out a subclass's attributes.
        state = dict(vars(obj))
        if hasattr(state.pop("step", None), _WATCHED):
            state[_WATCHED] = True
        return state
    # The class that a parametrization makes refuses to be pickled, because it has no name.
    is_parametrized = "parametrizations" in vars(obj).get("_modules", ())
    read = getattr(type(obj).__base__ if is_parametrized else type(obj), "__getstate__", vars)
    state = dict(read(obj))
    if _PLAIN_FORWARD in state:
        del state[_PLAIN_FORWARD], state["forward"]
    for name in state.keys() & _PREPARED:
        state[name] = [] if isinstance(state[name], list) else None
    return state


def set_state(obj: Any, state: dict[str, Any]) -> None:
    is_watched = state.pop(_WATCHED, False)
    getattr(obj, "__setstate__", vars(obj).update)(state)
    if is_watched:
        obj.step = functools.partial(_watched_step, obj)
        setattr(obj.step, _WATCHED, True)


def _watched_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer._opt_called = True
    return type(optimizer).step(optimizer, *args, **kwargs)
