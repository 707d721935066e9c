"""The batch that the ranks are working on together, and the points in a step where they meet."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

import torch

from glue_ray_magics.train.core.links import PeerFailedError
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.torch import callers, torch_private
from glue_ray_magics.train.worker.host import Host


@dataclass(eq=False)
class Step:
    """One batch of a loop over `shard(...)`.

    On each rank, autograd computes the gradient of a loss over that rank's rows. The whole batch's
    is the sum of those, each times its rank's `share`. Whatever else is exchanged keeps to that.
    """

    counts: list[int]  # every rank's rows
    index: int
    row_sizes: object  # how many values each of the batch's tensors has for one row
    on_backward: Callable[[Any, float | None], None]  # is given the weights, and the loss
    wrapped: set[int] = field(default_factory=set)  # ids of the weights that a wrapper combines

    @property
    def rows(self) -> int:
        return self.counts[self.index]

    @property
    def share(self) -> float:
        return self.rows / sum(self.counts)


class _Point(NamedTuple):
    """Where a rank is."""

    step: int
    lines: tuple[int, ...]  # of the user's calls, outermost first; empty where all must come
    what: str


class Division:
    """Loops tell it of their steps. Losses, normalisation and `backward` ask it."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.steps: list[Step] = []  # several, in nested or zipped loops

    @property
    def step(self) -> Step | None:
        return self.steps[-1] if self.steps else None

    @contextlib.contextmanager
    def of(self, step: Step) -> Iterator[None]:
        self.steps.append(step)
        try:
            yield
        finally:
            self.steps = [each for each in self.steps if each is not step]

    def meet(self, what: str, value: Any = None) -> list[Any]:
        """Every rank's value. Any other use of the links must follow one of these."""
        values = self._meet(_Point(self.host.rank.gate.begun, (), what), value)
        assert values is not None
        return values

    def try_to_meet(self, what: str, value: Any) -> list[Any] | None:
        """None if the others are not coming, as when only rank 0 prints a loss."""
        lines = (0, *(line for _, line in reversed(callers.place())))
        try:
            return self._meet(_Point(self.host.rank.gate.begun, lines, what), value)
        except PeerFailedError:  # Or they have left the loop. If not, the next meeting fails.
            return None

    def _meet(self, point: _Point, value: Any) -> list[Any] | None:
        if self.host.rank.size == 1:
            return [value]
        while True:
            views = self.host.links.gather_all("a PyTorch loop", ((*point,), value))
            points = [_Point(*each) for each, _ in views]
            if all(each == point for each in points):
                return [theirs for _, theirs in views]
            # Those that can do without the others go on, the earliest first, and the rest wait.
            can_go_on = [each for each in points if each.lines]
            if not can_go_on:
                raise _out_of_step(points)
            if point == min(can_go_on):
                return None


def _out_of_step(points: list[_Point]) -> TrainingError:
    other = next(index for index, point in enumerate(points) if point != points[0])
    first, second = (f"{points[n].what} after {points[n].step} batches" for n in (0, other))
    return TrainingError(
        f"The ranks are out of step: rank 0 is at {first}, and rank {other} at {second}. In a loop "
        "over shard(...), all ranks must call backward(), skip a batch or break together. Decide "
        "by a value that they share, such as shard.sum(...)."
    )


def replace_in_steps(division: Division, name: str, divided: Callable[..., Any]) -> None:
    """Within a step, `torch.nn.functional.name` calls `divided(step, original, *arguments)`."""
    original = getattr(torch.nn.functional, name)
    is_inside = False

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        # Under a torch function mode, the original calls itself again by name.
        if not division.steps or is_inside or division.host.rank.size == 1:
            return original(*args, **kwargs)
        return uncompiled(run)(args, kwargs)

    def run(args: Any, kwargs: Any) -> Any:
        nonlocal is_inside
        is_inside = True
        try:
            return divided(division.step, original, *args, **kwargs)
        finally:
            is_inside = False

    vars(replacement)["__prepare_scriptable__"] = lambda: original  # for torch.jit.script
    setattr(torch.nn.functional, name, replacement)
    torch_private.let_compiler_look_inside(f"torch.nn.functional.{name}")


_uncompiled: dict[Any, Any] = {}


def uncompiled(function: Callable[..., Any]) -> Any:
    """Hidden from `torch.compile`. It is done late, since it imports the compiler."""
    if function not in _uncompiled:
        _uncompiled[function] = torch.compiler.disable(function)
    return _uncompiled[function]
