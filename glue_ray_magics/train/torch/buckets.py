"""Averages weights' gradients over the ranks, in buckets that leave while `backward` goes on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np
import torch
import torch.distributed as dist

from glue_ray_magics.train.core.links import Links
from glue_ray_magics.train.core.shared_sum import aligned

_BUCKET_BYTES = 4 * 2**20
_PURPOSE = "gradients"


class Buckets:
    """For one `backward`. All ranks give it the same weights, in the same order.

    It averages all that is in `.grad`. What earlier calls left there is equal on all ranks and the
    shares add up to one, so accumulation needs nothing more.
    """

    def __init__(self, links: Links, weights: list[Any], share: float, uses_nccl: bool) -> None:
        self._links = links
        self._share = share
        self._uses_nccl = uses_nccl
        self._buckets = _plan(weights)
        self._waits: list[Callable[[], tuple[Any, Any]]] = []

    @contextlib.contextmanager
    def overlapping(self, reached: set[int]) -> Iterator[None]:
        """Around `backward`. `reached` has the ids of the weights in this rank's graph."""
        # Through shared memory, a sum is all work for the core that `backward` needs.
        if len(self._buckets) < 2 or (self._links.share_memory and not self._uses_nccl):
            yield
            return
        awaited = [reached.intersection(map(id, bucket)) for bucket in self._buckets]

        def has_come(number: int, weight: Any) -> None:
            awaited[number].discard(id(weight))
            while len(self._waits) < len(awaited) and not awaited[len(self._waits)]:
                self._start_next()

        with contextlib.ExitStack() as hooks:
            for number, bucket in enumerate(self._buckets):
                hook = functools.partial(has_come, number)
                for weight in (each for each in bucket if id(each) in reached):
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(hook))
            yield

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _start_next(self) -> None:
        bucket = self._buckets[len(self._waits)]
        dtype, size = _summed_as(bucket[0]), sum(weight.numel() for weight in bucket)
        by_nccl = self._uses_nccl and bucket[0].is_cuda
        memory = None
        if bucket[0].is_cpu:
            allocate = self._links.buffer if len(self._buckets) == 1 else aligned
            memory = allocate(size, str(dtype).removeprefix("torch."))
        flat = (
            bucket[0].new_empty(size, dtype=dtype) if memory is None else torch.from_numpy(memory)
        )
        for weight, part in zip(bucket, _parts(flat, bucket)):
            if weight.grad is None or not self._share:  # No rows may have given not a number.
                part.zero_()
            else:
                torch.mul(weight.grad.to_dense().to(dtype), self._share, out=part)
        has_gradient = np.array([weight.grad is not None for weight in bucket], float)
        if by_nccl:
            self._waits.append(start_nccl_sum(flat, has_gradient))
        else:
            memory = flat.cpu().numpy() if memory is None else memory
            self._waits.append(self._links.start_sum(_PURPOSE, memory, has_gradient))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def finish(self) -> None:
        while len(self._waits) < len(self._buckets):
            self._start_next()
        for bucket, wait in zip(self._buckets, self._waits):
            total, have_gradients = wait()
            flat = torch.as_tensor(total, device=bucket[0].device)
            for number, (weight, part) in enumerate(zip(bucket, _parts(flat, bucket))):
                if weight.grad is not None and not weight.grad.is_sparse:
                    weight.grad.copy_(part)
                elif have_gradients[number]:  # Otherwise the optimizer must still pass it over.
                    weight.grad = torch.empty_like(weight).copy_(part)


def start_nccl_sum(flat: Any, tally: Any) -> Callable[[], tuple[Any, Any]]:
    """As `Links.start_sum`, for a tensor that stays on its GPU."""
    joined = torch.cat([flat, torch.from_numpy(tally).to(flat)])
    work = dist.all_reduce(joined, async_op=True)

    def wait() -> tuple[Any, Any]:
        work.wait()
        return joined[: len(flat)], joined[len(flat) :]

    return wait


@torch.no_grad()  # type: ignore[untyped-decorator]
def average_sparse(links: Links, weight: Any, share: float) -> None:
    """An embedding's gradient goes as the rows that it touches."""
    own = None
    if weight.grad is not None and share:
        rows = (weight.grad if weight.grad.is_sparse else weight.grad.to_sparse(1)).coalesce()
        values = rows.values().to(_summed_as(weight)) * share
        own = rows.indices().cpu().numpy(), values.cpu().numpy()
    if views := list(filter(None, links.gather_all("sparse gradients", own))):
        indices = np.concatenate([each for each, _ in views], axis=1)
        values = np.concatenate([each for _, each in views])
        total = torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)
        weight.grad = total.coalesce().to(weight.device, weight.dtype)


def _summed_as(weight: Any) -> Any:
    return torch.promote_types(weight.dtype, torch.float32)


def _parts(flat: Any, bucket: list[Any]) -> list[Any]:
    pieces = flat.split([weight.numel() for weight in bucket])
    return [piece.view(weight.shape) for piece, weight in zip(pieces, bucket)]


def _plan(weights: list[Any]) -> list[list[Any]]:
    """The last layers first, as `backward` reaches them."""
    buckets: list[list[Any]] = []
    filling: dict[object, tuple[list[Any], int]] = {}
    for weight in reversed(weights):
        kind = _summed_as(weight), weight.device
        bucket, size = filling.get(kind, ([], _BUCKET_BYTES))
        if size >= _BUCKET_BYTES:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(weight)
        filling[kind] = bucket, size + weight.nbytes
    return buckets
