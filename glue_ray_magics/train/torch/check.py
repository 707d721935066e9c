"""Finds out how a loss combines rows, by giving the ranks unequal parts and comparing their graphs.

A tensor whose shape differs between ranks holds rows. Where one becomes a tensor of a fixed shape,
rows are combined. The gradient that arrives there tells how: if each row gets the same on all
ranks, it is a sum; if one in inverse proportion to the rank's rows, a mean. Both can be made exact.
Anything else cannot, and the user is told before the first update.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from glue_ray_magics.train.torch import callers, torch_private
from glue_ray_magics.train.torch.division import Division, Step
from glue_ray_magics.train.torch.input_watch import InputWatch
from glue_ray_magics.train.torch.losses import WHOLE_MEAN

# The way from the loss to a node: for each node on it, which of its inputs comes next.
Path = tuple[int, ...]

_MIXES = (
    "The loss whose backward() is in line {} mixes the rows of a batch ({}). Each worker sees only "
    "its own, so the result differs from one process's. For that result, leave shard(...) out."
)
_UNLIKE = (
    "The ranks compute the loss whose backward() is in line {} by different operations, as a "
    "Python loop over rows does, so it cannot be checked. It is exact if it is a mean over rows."
)
_LATE = (
    "The loss whose backward() is in line {} sums over rows, but earlier batches were too small "
    "to show that. Their gradients were averaged, so the result differs from one process's."
)
_MOST_FORMS = 64  # for one place, whose graph may depend on its data
_NEAREST_NODES = 32
_ALONG_AN_AXIS = re.compile("(Softmax|LogSoftmax|Cumsum|Cumprod|Logcumsumexp|Sort|Flip|Roll)Back")
# These pick rows, and two ranks may pick equally many by chance.
_PICKS = re.compile("Index|Masked|Gather|Slice|Select|Narrow|Split|Unbind|Take|Pack")


class Form(NamedTuple):
    """Tells one loss from another."""

    place: Hashable  # of the call of `backward`
    nearest: tuple[str, ...]  # the names of the graph's first nodes
    names: frozenset[str]

    @classmethod
    def of(cls, nodes: list[Any]) -> Form:
        names = [node.name() for node in nodes]
        return cls(callers.place(), tuple(names[:_NEAREST_NODES]), frozenset(names))


class _Node(NamedTuple):
    """A node of one rank's graph, as the other ranks are told of it."""

    name: str
    shape: tuple[int, ...]
    inputs: tuple[int | None, ...]  # positions in the graph's list
    reduction: str | None  # "sum", "mean" or WHOLE_MEAN
    mixes_axes: tuple[int, ...]


class _Reduction(NamedTuple):
    """A node that combines rows."""

    path: Path
    node: Any
    terms: list[float]  # on each rank, what it divides its sum by


def nodes_of(roots: list[Any]) -> list[Any]:
    """The graph behind these nodes, nearest first."""
    found = dict.fromkeys(roots)
    pending = list(found)
    for node in pending:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in found:
                found[earlier] = None
                pending.append(earlier)
    return pending


class Check:
    """One for each cell. A call of `backward` is checked again whenever its graph is a new one."""

    def __init__(self, division: Division) -> None:
        self._division = division
        self._sums: dict[Form, list[tuple[Path, str]]] = {}
        self._latest: dict[Hashable, Form] = {}  # by place
        self._decided: set[Form] = set()
        self._exact: set[Form] = set()  # those with none but PyTorch's own mean losses
        self._forms: collections.Counter[Hashable] = collections.Counter()  # by place
        self._told: set[Hashable] = set()  # the places that have had a notice
        self.unchecked: set[Hashable] = set()  # the places that have run on a guess
        self.watch: InputWatch | None = None  # during the first step of a loop

    def is_due(self, form: Form) -> bool:
        return form not in self._decided and self._forms[form.place] < _MOST_FORMS

    def is_exact(self, form: Form) -> bool:
        return form in self._exact

    def around(
        self, form: Form, step: Step, loss: Any, nodes: list[Any], is_due: bool
    ) -> contextlib.AbstractContextManager[None]:
        """For `backward`, on all ranks. `is_due` is whether it is so on any."""
        if is_due and min(step.counts) >= 2 and len(set(step.counts)) > 1:
            return self._checking(form, step, loss, nodes)
        if form.place not in self._latest:
            self.unchecked.add(form.place)
        known = form if form in self._sums else self._latest.get(form.place, form)
        return self._applying(self._sums.get(known, []), step, nodes[0])

    @contextlib.contextmanager
    def _checking(self, form: Form, step: Step, loss: Any, nodes: list[Any]) -> Iterator[None]:
        own = _describe(nodes), None if self.watch is None else self.watch.mixed_in(loss)
        graphs, causes = zip(*self._division.meet("the check of a loss", own))
        reductions, cause = _compare(list(graphs), nodes, step)
        # One rank alone may take another axis for the rows, if it is as long.
        cause = cause or (causes[0] if all(causes) else None)
        verdicts: list[tuple[_Reduction, str]] = []
        with contextlib.ExitStack() as hooks:
            for each in reductions:
                judge = functools.partial(self._judge, each, step, verdicts)
                hooks.enter_context(each.node.register_prehook(judge))
            yield
        self._conclude(form, verdicts, cause)

    def _conclude(
        self, form: Form, verdicts: list[tuple[_Reduction, str]], cause: str | None
    ) -> None:
        say, kinds = self._division.host.rank.say_once, {kind for _, kind in verdicts}
        cause = cause or ("it is not a mean or a sum over them" if "other" in kinds else None)
        if cause and form.place not in self._told:
            self._told.add(form.place)
            say((_UNLIKE if cause == _UNLIKE else _MIXES).format(callers.line(), cause))
        elif "sum" in kinds and form.place in self.unchecked:
            say(_LATE.format(callers.line()))
        if verdicts or cause:
            self.unchecked.discard(form.place)
        else:
            self.unchecked.add(form.place)
        if verdicts and all(WHOLE_MEAN in each.node.metadata for each, _ in verdicts):
            self._exact.add(form)
        self._sums[form] = [(r.path, r.node.name()) for r, kind in verdicts if kind == "sum"]
        self._latest[form.place] = form
        if cause or "undecided" not in kinds:
            self._decided.add(form)
            self._forms[form.place] += 1

    def _judge(self, reduction: _Reduction, step: Step, verdicts: list[Any], gradients: Any) -> Any:
        if gradients[0] is None:
            return None
        tolerance = max(1e-4, torch.finfo(gradients[0].dtype).eps)
        own = gradients[0].detach().double().cpu().numpy()
        views = self._division.meet(f"the check of the loss's part {reduction.path}", own)
        per_term = [view / terms for view, terms in zip(views, reduction.terms)]
        is_sum = _are_equal(per_term, tolerance)
        is_mean = _are_equal([each * rows for each, rows in zip(per_term, step.counts)], tolerance)
        kind = "other" if is_sum == is_mean else "sum" if is_sum else "mean"
        # A term whose weight is still zero fits both, and an overflow neither.
        if (is_sum and is_mean) or not all(np.isfinite(view).all() for view in views):
            kind = "undecided"
        verdicts.append((reduction, kind))
        return _undo_share(step, gradients) if kind == "sum" else None

    @contextlib.contextmanager
    def _applying(self, sums: list[tuple[Path, str]], step: Step, root: Any) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, name in sums if step.rows else ():
                node = root
                for position in path:
                    inputs = node.next_functions if node is not None else ()
                    node = inputs[position][0] if position < len(inputs) else None
                if node is not None and node.name() == name:
                    hooks.enter_context(node.register_prehook(functools.partial(_undo_share, step)))
                else:
                    cause = "it sums over them in another way than when it was checked"
                    self._division.host.rank.say_from_any(_MIXES.format(callers.line(), cause))
            yield


def _undo_share(step: Step, gradients: Any) -> tuple[Any, ...]:
    """A sum over a rank's rows counts in full."""
    return tuple(None if each is None else each / step.share for each in gradients)


def _are_equal(arrays: list[Any], tolerance: float) -> bool:
    scale = max(np.abs(array).max(initial=0) for array in arrays)
    return all(np.abs(array - arrays[0]).max(initial=0) <= tolerance * scale for array in arrays)


def _describe(nodes: list[Any]) -> list[_Node]:
    positions = {node: position for position, node in enumerate(nodes)}
    described = []
    for node in nodes:
        name, shape = node.name(), [*torch_private.result_shapes(node), ()][0]
        inputs = tuple(positions.get(earlier) for earlier, _ in node.next_functions)
        reduction = torch_private.reduction_of(node)
        if name.startswith(("SumBackward", "MeanBackward")):
            reduction = name.partition("Backward")[0].lower()
        axes: tuple[int, ...] = ()
        if shape and _ALONG_AN_AXIS.match(name):
            axes = tuple(axis % len(shape) for axis in torch_private.axes_worked_along(node))
        elif torch_private.uses_batch_statistics(node):
            axes = (0,)
        reduction = WHOLE_MEAN if WHOLE_MEAN in node.metadata else reduction
        described.append(_Node(name, shape, inputs, reduction, axes))
    return described


def _compare(
    graphs: list[list[_Node]], nodes: list[Any], step: Step
) -> tuple[list[_Reduction], str | None]:
    """Follows the graphs from the loss for as long as they are alike. Also says what mixes rows."""
    reductions, causes = [], []
    start = (0,) * len(graphs)
    pending: Any = collections.deque([(start, (), False)])
    seen = {start}
    while pending:
        positions, path, is_settled = pending.popleft()
        alike = [graph[position] for graph, position in zip(graphs, positions)]
        if len({(each.name, len(each.shape), len(each.inputs)) for each in alike}) > 1:
            if not is_settled and not any(each.shape for each in alike):
                causes.append(_UNLIKE)
            continue
        node, first = nodes[positions[step.index]], alike[0]
        inputs = {
            n: each for n, each in enumerate(zip(*(a.inputs for a in alike))) if None not in each
        }
        shapes = [[g[p].shape for g, p in zip(graphs, each)] for each in inputs.values()]
        row_axes = _row_axes([each.shape for each in alike], step.counts)
        operation = first.name.partition("Backward")[0]
        if len(row_axes) > 1:
            causes.append(f"{operation} pairs each row with the others")
        elif set(row_axes) & set(first.mixes_axes):
            causes.append(f"{operation} works across them")
        if len({each.shape for each in alike}) > 1:
            is_settled = False
        elif first.reduction == WHOLE_MEAN and not is_settled:
            reductions.append(_Reduction(path, node, list(map(float, step.counts))))
            is_settled = True
        elif not is_settled and (varying := [each for each in shapes if len(set(each)) > 1]):
            if first.reduction is not None:
                is_mean = first.reduction == "mean"
                terms = [float(max(1, math.prod(each)) if is_mean else 1) for each in varying[0]]
                reductions.append(_Reduction(path, node, terms))
            elif not _PICKS.search(first.name) and any(_row_axes(v, step.counts) for v in varying):
                causes.append(f"{operation} combines them")
        for number, each in inputs.items():
            if each not in seen:
                seen.add(each)
                pending.append((each, (*path, number), is_settled))
    return reductions, next(iter(causes), None)


def _row_axes(shapes: list[tuple[int, ...]], counts: list[int]) -> list[int]:
    """Those whose length is in proportion to the rank's rows."""
    return [
        axis
        for axis, lengths in enumerate(zip(*shapes))
        if lengths[0]
        and all(n * counts[0] == lengths[0] * rows for n, rows in zip(lengths, counts))
    ]
