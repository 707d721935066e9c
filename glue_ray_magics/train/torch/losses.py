"""Makes PyTorch's mean losses those of the whole batch, within a loop over `shard(...)`.

So every rank logs, schedules and stops by one process's loss, and class weights, ignored labels and
an empty part all count as they would there.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

import torch

from glue_ray_magics.train.torch import torch_private
from glue_ray_magics.train.torch.division import Division, Step, replace_in_steps

# Marks the graph's node for such a loss, below which the check has nothing to decide.
WHOLE_MEAN = "glue_ray_magics.whole_mean"
Arguments = dict[str, Any]


def _first(arguments: Arguments) -> Any:
    return next(iter(arguments.values()))


def _elements(arguments: Arguments) -> float:
    weights = arguments.get("weight")
    return _pairs(arguments) if weights is None else float(weights.detach().sum())


def _pairs(arguments: Arguments) -> float:
    first, second, *_ = arguments.values()
    if first.shape == second.shape:
        return float(first.numel())
    return float(torch.broadcast_shapes(first.shape, second.shape).numel())


def _rows(arguments: Arguments) -> float:
    return float(_first(arguments).shape[:-1].numel())


def _labels(arguments: Arguments) -> float:
    scores, labels, weights = arguments["input"], arguments["target"], arguments.get("weight")
    if labels.is_floating_point():  # They are probabilities.
        return float(scores.numel() / scores.shape[min(1, scores.dim() - 1)])
    counted = labels != arguments.get("ignore_index", -100)
    return float(counted.sum() if weights is None else weights.detach()[labels[counted]].sum())


def _first_axis(arguments: Arguments) -> float:
    return float(len(_first(arguments)))


def _divergences(arguments: Arguments) -> float:
    return (_first_axis if arguments.get("reduction") == "batchmean" else _pairs)(arguments)


# What each loss divides its sum by, or a number that is in proportion to that.
_DIVISORS: dict[str, Callable[[Arguments], float]] = {
    "cross_entropy": _labels,
    "nll_loss": _labels,
    "mse_loss": _elements,
    "l1_loss": _elements,
    "kl_div": _divergences,
    "ctc_loss": lambda given: float(given["log_probs"].shape[1]),
    "binary_cross_entropy": _pairs,
    "binary_cross_entropy_with_logits": _pairs,
    "gaussian_nll_loss": _pairs,
    "hinge_embedding_loss": _pairs,
    "huber_loss": _pairs,
    "margin_ranking_loss": _pairs,
    "poisson_nll_loss": _pairs,
    "smooth_l1_loss": _pairs,
    "soft_margin_loss": _pairs,
    "cosine_embedding_loss": _rows,
    "multi_margin_loss": _rows,
    "multilabel_margin_loss": _rows,
    "multilabel_soft_margin_loss": _rows,
    "triplet_margin_loss": _rows,
    "triplet_margin_with_distance_loss": _first_axis,
}


def install(division: Division) -> None:
    for name in _DIVISORS:
        signature = inspect.signature(getattr(torch.nn.functional, name))
        replace_in_steps(division, name, functools.partial(_whole_loss, division, signature))


def _whole_loss(
    division: Division,
    signature: inspect.Signature,
    step: Step,
    original: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = signature.bind(*args, **kwargs).arguments
    is_old_style = given.get("size_average") is not None or given.get("reduce") is not None
    is_mean = given.get("reduction", "mean") in ("mean", "batchmean") and not is_old_style
    own = original(*args, **kwargs)
    if not is_mean or torch_private.is_transformed(own):
        return own
    divisor = _DIVISORS[original.__name__](given)
    if not divisor:  # The mean of nothing is not a number.
        own = original(**{**given, "reduction": "sum"})
    views = division.try_to_meet(original.__name__, (divisor, float(own.detach()) * divisor))
    total = sum(each for each, _ in views or ())
    if views is None or not total:
        return original(*args, **kwargs)
    factor = divisor / total / step.share if step.share else 0.0
    whole = (own - own.detach()) * factor + sum(each for _, each in views) / total
    if whole.grad_fn is not None:
        whole.grad_fn.metadata[WHOLE_MEAN] = True
    return whole
