"""Gives batch normalisation the whole batch's statistics, within a loop over `shard(...)`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from glue_ray_magics.train.torch import callers
from glue_ray_magics.train.torch.division import Division, Step, replace_in_steps

_ALONE = (
    "Batch normalisation in line {} does not run on all ranks alike, so it used one rank's "
    "statistics. The result may differ from one process's."
)


def install(division: Division) -> None:
    replace_in_steps(division, "batch_norm", functools.partial(_batch_norm, division))


def _batch_norm(
    division: Division,
    step: Step,
    original: Any,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    as_given = input, running_mean, running_var, weight, bias, training, momentum, eps
    if not training:
        return original(*as_given)
    what = f"batch normalisation of {input.shape[1]} channels"
    views = division.try_to_meet(what, _moments(input))
    if views is None:
        if not division.host.links.lost_a_peer:
            division.host.rank.say_from_any(_ALONE.format(callers.line()))
        return original(*as_given)
    count = sum(each[0] for each in views)
    if count < 2:
        raise ValueError(f"Expected more than 1 value per channel when training, got {count}")
    means = sum(n * mean for n, mean, _ in views) / count
    variances = sum(n * (variance + (mean - means) ** 2) for n, mean, variance in views) / count
    like = next((each for each in (weight, running_mean) if each is not None), input)
    mean, variance = (torch.from_numpy(each).to(like) for each in (means, variances))
    if running_mean is not None:
        with torch.no_grad():
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * (count / (count - 1)), momentum)
    meet = functools.partial(division.meet, f"the gradient of {what}")
    return _Normalise.apply(input, weight, bias, mean, variance, eps, count, step.share, meet)


def _other_axes(tensor: Any) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _precise(tensor: Any) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _moments(rows: Any) -> tuple[int, Any, Any]:
    channels = rows.shape[1]
    if not rows.numel():
        return 0, np.zeros(channels), np.zeros(channels)
    variance, mean = torch.var_mean(_precise(rows.detach()), _other_axes(rows), correction=0)
    return rows.numel() // channels, *torch.stack([mean, variance]).double().cpu().numpy()


class _Normalise(torch.autograd.Function):  # type: ignore[misc]
    """Each row's gradient depends on two sums over all ranks' rows."""

    @staticmethod
    def forward(context: Any, rows: Any, weight: Any, bias: Any, *settings: Any) -> Any:
        mean, variance, eps, context.count, context.share, context.meet = settings
        context.save_for_backward(rows, weight, mean, torch.rsqrt(variance + eps))
        return torch.batch_norm(
            rows, weight, bias, mean, variance, False, 0.0, eps, torch.backends.cudnn.enabled
        )

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        rows, weight, mean, scale = context.saved_tensors
        axes, per_channel = _other_axes(rows), (-1, *[1] * (rows.dim() - 2))
        gradient = _precise(gradient)
        normalised = (_precise(rows) - mean.view(per_channel)).mul_(scale.view(per_channel))
        own = torch.stack([(gradient * normalised).sum(axes), gradient.sum(axes)])
        needs_rows, needs_weight, needs_bias, *others = context.needs_input_grad
        for_rows = None
        if needs_rows:
            total = sum(context.meet(own.double().cpu().numpy() * context.share))
            slope, level = torch.from_numpy(total / context.count / (context.share or 1)).to(own)
            for_rows = normalised.mul_(-slope.view(per_channel)).add_(gradient)
            for_rows.sub_(level.view(per_channel))
            for_rows.mul_((scale if weight is None else scale * weight).view(per_channel))
        for_weight, for_bias = own[0] if needs_weight else None, own[1] if needs_bias else None
        return for_rows, for_weight, for_bias, *[None] * len(others)
