"""`backward` within a loop over `shard(...)`: all ranks get the whole batch's gradients."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, NamedTuple

import torch

from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.torch import buckets, check, torch_private
from glue_ray_magics.train.torch.check import Check, Form
from glue_ray_magics.train.torch.division import Division, Step
from glue_ray_magics.train.torch.noise import Noise
from glue_ray_magics.train.torch.process_group import ProcessGroup
from glue_ray_magics.train.torch.replicas import Replicas

_PADDED = (
    "The ranks' parts of a batch differ in shape, as when collate_fn pads each to its own longest "
    "row. The result is one process's only if the model and the loss ignore the padding."
)
_NOT_COMBINED = (
    "torch.autograd.grad gives each rank the gradient over its own rows, so the result differs "
    "from one process's. Use backward(), or leave shard(...) out."
)
_HOOKS = (
    "A parameter's gradient hook sees only its own rank's gradient, so the result may differ from "
    "one process's. Change .grad after backward() instead."
)
_TWO_LOOPS = (
    "This step is in two loops over shard(...), whose batches divide in different proportions. A "
    "mean over the first one's rows is then not quite one process's. Give both one batch size, "
    "and drop_last=True."
)
_UNKNOWN = (
    "The ranks train different parameters that no variable leads to, so their gradients cannot be "
    "matched. Give the model a name before the loop over shard(...) begins."
)


class _View(NamedTuple):
    """What one rank tells the others of its graph."""

    numbers: list[int]  # of its weights
    unknown: list[tuple[tuple[int, ...], bool]]  # other leaves' shapes, and if each is a parameter
    is_hidden: bool  # whether it has weights that show only as it runs
    wants_check: bool
    row_sizes: object
    noise: object
    loss: float | None


class Gradients:
    """One for each cell. The member sends it the calls of `backward` that are made in a step."""

    def __init__(
        self,
        division: Division,
        replicas: Replicas,
        group: ProcessGroup,
        noise: Noise,
        checks: bool,
    ) -> None:
        self._division = division
        self._replicas = replicas
        self._group = group
        self._noise = noise
        self.check = Check(division) if checks else None
        self._late: list[Any] | None = None  # during a backward: the leaves of those inside it

    def backward(self, step: Step, outputs: list[Any], run: Callable[[], None]) -> None:
        roots = [each.grad_fn for each in outputs if getattr(each, "grad_fn", None) is not None]
        nodes = check.nodes_of(roots)
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        loss = outputs[0] if len(outputs) == len(roots) == 1 else None
        if self._late is not None:
            self._late += leaves
            run()
        elif self._division.host.rank.size == 1:
            run()
            step.on_backward(leaves, _value(loss))
        else:
            self._late = []
            try:
                self._combine(step, loss, nodes, leaves, run)
            finally:
                self._late = None

    def _combine(
        self, step: Step, loss: Any, nodes: list[Any], leaves: list[Any], run: Callable[[], None]
    ) -> None:
        form, size = Form.of(nodes), self._division.host.rank.size
        wrapped, leaves = self._wrapped_and_plain(step, leaves)
        views = self._meet(step, form, loss, leaves)
        weights, of_rows = self._agree(step, leaves, [view[:2] for view in views])
        is_hidden = any(view.is_hidden for view in views)
        exchange = self._buckets(step, weights)
        with contextlib.ExitStack() as stack:
            if self.check is not None and loss is not None:
                is_due = any(view.wants_check for view in views)
                stack.enter_context(self.check.around(form, step, loss, nodes, is_due))
            elif self.check is not None:
                self.check.unchecked.add(form.place)
            # A wrapper gives all ranks equal shares.
            for tensors, factor in ((wrapped, step.share * size), (of_rows, step.share)):
                for tensor in tensors if factor != 1 else ():
                    stack.enter_context(tensor.register_hook(functools.partial(_times, factor)))
            if not is_hidden:
                stack.enter_context(exchange.overlapping(set(map(id, leaves))))
            run()
        if is_hidden:
            weights = self._with_late(step, weights)
            exchange = self._buckets(step, weights)
        exchange.finish()
        for weight in (each for each in weights if id(each) in self._replicas.sparse_ids):
            buckets.average_sparse(self._division.host.links, weight, step.share)
        self._compare_loops(step, form)
        losses = [view.loss * rows for view, rows in zip(views, step.counts) if rows and view.loss]
        step.on_backward([*weights, *wrapped], sum(losses) / sum(step.counts))

    def _meet(self, step: Step, form: Form, loss: Any, leaves: list[Any]) -> list[_View]:
        rank = self._division.host.rank
        is_due = self.check is not None and self.check.is_due(form)
        own = _View(
            *self._describe(leaves),
            any(map(torch_private.hides_a_backward_pass, form.names)),
            is_due,
            step.row_sizes if step.rows else None,
            self._noise.view(is_due),
            _value(loss),
        )
        views = [_View(*view) for view in self._division.meet("backward()", (*own,))]
        if len({view.row_sizes for view in views} - {None}) > 1:
            rank.say_once(_PADDED)
        if is_due and any(map(torch_private.has_gradient_hooks, leaves)):
            rank.say_once(_HOOKS)
        self._noise.hear([view.noise for view in views])
        return views

    def _with_late(self, step: Step, weights: list[Any]) -> list[Any]:
        """Adds those that a reentrant checkpoint has reached on any rank."""
        late = [each for each in self._late or () if self._replicas.number_of(each) is not None]
        own = self._describe([*weights, *self._wrapped_and_plain(step, late)[1]])
        return self._agree(step, [], self._division.meet("checkpointed weights", own))[0]

    def _compare_loops(self, step: Step, form: Form) -> None:
        """Gradients are weighted by the latest batch, though the loss may also cover another."""
        is_exact = self.check is not None and self.check.is_exact(form) and all(step.counts)
        for other in () if is_exact else self._division.steps[:-1]:
            pairs = zip(step.counts, other.counts)
            if any(a * sum(other.counts) != b * sum(step.counts) for a, b in pairs):
                self._division.host.rank.say_once(_TWO_LOOPS)

    def _buckets(self, step: Step, weights: list[Any]) -> buckets.Buckets:
        dense = [each for each in weights if id(each) not in self._replicas.sparse_ids]
        return buckets.Buckets(self._division.host.links, dense, step.share, self._group.uses_nccl)

    def _wrapped_and_plain(self, step: Step, leaves: list[Any]) -> tuple[list[Any], list[Any]]:
        is_sharded = self._replicas.has_sharded
        found: tuple[list[Any], list[Any]] = [], []
        for leaf in leaves:
            # `fully_shard` computes with whole copies of the parameters, which have no names.
            is_copy = is_sharded and self._replicas.number_of(leaf) is None and _is_parameter(leaf)
            found[not (id(leaf) in step.wrapped or is_copy)].append(leaf)
        return found

    def _describe(self, leaves: list[Any]) -> tuple[list[int], list[tuple[tuple[int, ...], bool]]]:
        numbers = [self._replicas.number_of(leaf) for leaf in leaves]
        unknown = [leaf for leaf, number in zip(leaves, numbers) if number is None]
        return (
            [number for number in numbers if number is not None],
            [((*leaf.shape,), _is_parameter(leaf)) for leaf in unknown],
        )

    def _agree(
        self, step: Step, leaves: list[Any], views: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        """The weights that any rank has used, and this rank's inputs that take a gradient."""
        replicas = self._replicas
        numbers = set().union(*(theirs for theirs, _ in views))
        unknown = [leaf for leaf in leaves if replicas.number_of(leaf) is None]
        lists = [theirs for _, theirs in views]
        is_aligned = len(set(map(len, lists))) == 1
        if not is_aligned and any(is_parameter for each in lists for _, is_parameter in each):
            raise TrainingError(_UNKNOWN)
        new, of_rows = [], [] if is_aligned else unknown
        for leaf, alike in zip(unknown, zip(*lists)) if is_aligned else ():
            has_rows = all(rows in shape for (shape, _), rows in zip(alike, step.counts))
            if not any(is_parameter for _, is_parameter in alike) and (
                has_rows or len({*alike}) > 1
            ):
                of_rows.append(leaf)
            elif len({*alike}) > 1:
                raise TrainingError(_UNKNOWN)
            else:
                numbers.add(len(replicas.weights))
                replicas.add(leaf)
                new.append(leaf)
        replicas.take_from_chief(new)
        replicas.of_rows.update((leaf, True) for leaf in of_rows)
        return [replicas.weights[number] for number in sorted(numbers)], of_rows

    def note_grad_call(self, inputs: list[Any]) -> None:
        """For `torch.autograd.grad`. With respect to a rank's rows it needs no exchange."""
        if any(self._replicas.number_of(each) is not None for each in inputs):
            self._division.host.rank.say_once(_NOT_COMBINED)


def _value(loss: Any) -> float | None:
    return float(loss.detach()) if loss is not None and loss.numel() == 1 else None


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _times(factor: float, gradient: Any) -> Any:
    return gradient * factor if factor else torch.zeros_like(gradient)
