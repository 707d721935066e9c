"""Rank 0, during a call: it takes each batch that Keras has read, and has the group run it."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Callable, TypeVar

import numpy as np
import tensorflow as tf

from glue_ray_magics.train.core.messages import PanelNote
from glue_ray_magics.train.core.rank import GroupChangedError
from glue_ray_magics.train.data import batches, feed
from glue_ray_magics.train.keras import inputs
from glue_ray_magics.train.keras.fitting import causes, orders, rows
from glue_ray_magics.train.keras.fitting.call import SharedCall
from glue_ray_magics.train.keras.fitting.check import Check, trial_counts
from glue_ray_magics.train.keras.fitting.journal import Journal
from glue_ray_magics.train.keras.fitting.orders import Form, Kind
from glue_ray_magics.train.keras.fitting.rows import Batch
from glue_ray_magics.train.keras.fitting.step import Step, nested, run_whole, steps_of
from glue_ray_magics.train.worker import failures, regrouping

Result = TypeVar("Result")


@dataclass
class Traced:
    """The leader's record of one traced step."""

    order: orders.Trace
    step: Step
    runs: int = 0
    next_check: float = 0
    in_blocks: bool = False

    @property
    def key(self) -> str:
        return self.order.key

    @property
    def form(self) -> Form:
        return self.order.form


@dataclass
class Plan:
    """How one of a model's steps is run. It lasts as long as Keras would keep its own trace."""

    traced: list[Traced] = field(default_factory=list)
    cause: str | None = None  # why the leader runs it alone
    whole: Any = None  # the step as Keras would run it, if it cannot be traced in parts
    most_rows: int = 0


class Leader:
    """Keras's `train_function` and its like call `step` through a `StepFunction`."""

    def __init__(self, call: SharedCall, known: set[str], checks: bool) -> None:
        """`known` are the keys of the steps that every follower has traced."""
        self.call = call
        self._links = call.host.links
        self._rank = call.host.rank
        self._known = known
        self._checks = checks
        self._in_step: set[str] = set()  # the steps whose variables are equal on all ranks
        self._used: dict[str, Traced] = {}
        self._is_touched = False
        self._is_built = False
        self._noted: set[str] = set()
        self._journal: Journal[Traced] = Journal()
        self._unconfirmed: Traced | None = None  # traced here, when a loss cut the answers off
        self._untaught: set[str] = set()  # the steps that a guest may lack

    @property
    def _size(self) -> int:
        return self._rank.size

    def surviving(self, work: Callable[[], Result]) -> Result:
        """Does `work`, and does it again with the others if a worker is lost meanwhile."""
        host = self.call.host
        while True:
            try:
                self._rank.check_group()
                self._links.connect()
                self._catch_up()
                return work()
            except GroupChangedError:
                pass
            except Exception as error:
                if not (self._rank.recovery.survives and failures.concerns_peers(host, error)):
                    raise
                with contextlib.suppress(GroupChangedError):
                    cause = failures.mark_settled(failures.settle(host, error)[0])
                    raise cause from cause.__cause__
            regrouping.regroup(host, can_stay=not self.call.rows.feeds)
            self.touch()

    def admit_guests(self) -> None:
        self.surviving(lambda: self.order(orders.Admit()))
        regrouping.regroup(self.call.host, can_stay=True, admits_guests=True)
        self._untaught = set(self._known)
        self.touch()

    def _catch_up(self) -> None:
        """A step that a loss cut short has left variables half changed. Return to before it."""
        if not self._journal.is_mid_step:
            return
        traced, done = self._journal.rewind()
        self._bring_in_step(traced)
        with traced.step.without_side_effects():
            for batch in done:
                if self._size == 1:
                    traced.step.run(self.call.rows.values(batch.arrays or []), None)
                else:
                    counts = batches.split_evenly(batch.rows, self._size)
                    self._together(traced.form.kind, traced, batch, counts, is_replay=True)
        self._journal.is_mid_step = False
        self.touch()

    def order(self, order: orders.Order) -> None:
        self._links.send(orders.ORDER, dict.fromkeys(self._links.others, order))

    def replies(self) -> list[Any]:
        return self._links.receive(orders.REPLY, self._links.others)

    def touch(self) -> None:
        """Something has run on this rank alone, and may have changed variables."""
        self._in_step.clear()
        self._is_touched = True
        self._journal.expire()

    def finish(self) -> None:
        """Leave the followers with this rank's variables."""
        if self._is_touched:
            for key in [*sorted(self._used.keys() - self._in_step), None]:
                self._synchronise(key)

    def _synchronise(self, key: str | None) -> bool:
        if key is not None and key in self._untaught:
            traced = self._used[key]
            self.order(traced.order)
            self.replies()
            self._untaught.discard(key)
            # A guest has traced the code as it is now, which a callback may have changed.
            traced.next_check = min(traced.next_check, traced.runs)
        self.order(orders.Synchronise(key))
        return self.call.synchronise(key)

    def _bring_in_step(self, traced: Traced) -> None:
        if traced.key not in self._in_step:
            if not self._synchronise(traced.key):
                raise causes.DifferentModelsError
            self._in_step.add(traced.key)

    def step(self, kind: Kind, plan: Plan, batch: Batch) -> Any:
        """The step's outputs for the whole batch."""
        return self.surviving(lambda: self._step(kind, plan, batch))

    def prepare(self, kind: Kind, plan: Plan, batch: Batch) -> Traced | None:
        """Trace the step for this batch, which makes its variables. None if it cannot be."""
        plan.cause = plan.cause or causes.before_tracing(self.call.model, batch)
        plan.most_rows = max(plan.most_rows, batch.rows)
        traced = self._find(plan, kind, batch) if plan.whole is None else None
        recovery = self._rank.recovery
        # Only such a trace can be shared with workers that come later, or that resume the fit.
        may_be_shared = self._size > 1 or recovery.may_grow or recovery.resumes or self._rank.lost
        if traced is None and plan.cause is None and plan.whole is None and may_be_shared:
            with self._or_alone(plan):
                traced = self._trace(plan, kind, batch)
            self._unconfirmed = None
        return traced

    def _step(self, kind: Kind, plan: Plan, batch: Batch) -> Any:
        traced = self.prepare(kind, plan, batch)
        if traced is not None and plan.cause is None:
            with self._or_alone(plan):
                self._used[traced.key] = traced
                self._bring_in_step(traced)
        if traced is None or plan.cause is not None or self._size == 1:
            return self._alone(kind, plan, traced, batch)
        counts = batch.counts or batches.split_evenly(batch.rows, self._size)
        # A part of one row trips code that squeezes, so it is not used for just a last batch.
        least = 2 if plan.most_rows >= 2 * self._size else 1
        is_short = batch.rows < least * self._size or not all(counts)
        if is_short and self._collect(batch):
            return self._alone(kind, plan, traced, batch)
        # Where all ranks read a feed, a loss makes them start again from a resume point.
        if not self._rank.recovery.survives or self.call.rows.feeds:
            return self._divided(kind, plan, traced, batch, counts)
        self._journal.begin(traced, traced.step.variables)
        before = traced.runs, traced.next_check
        try:
            outputs = self._divided(kind, plan, traced, batch, counts)
        except BaseException:
            traced.runs, traced.next_check = before
            raise
        self._journal.add(batch)
        return outputs

    def _divided(
        self, kind: Kind, plan: Plan, traced: Traced, batch: Batch, counts: list[int]
    ) -> Any:
        traced.runs += 1
        if not self._checks:
            self._note("Not checked against the whole batch: --no-check was given.")
        elif traced.runs > traced.next_check:
            return self._check(kind, plan, traced, batch, counts)
        return self._together(kind, traced, batch, counts)

    @contextlib.contextmanager
    def _or_alone(self, plan: Plan) -> Iterator[None]:
        """An error inside this, on any rank, only means that the step cannot be divided."""
        try:
            yield
        except Exception as error:
            cause, goes_on = failures.settle(self.call.host, error, goes_on=True)
            if not goes_on:
                raise cause from None
            plan.cause = causes.of_error(self.call.model, cause)
            self._links.connect()
            self.touch()

    def _find(self, plan: Plan, kind: Kind, batch: Batch) -> Traced | None:
        return next(
            (
                traced
                for traced in reversed(plan.traced)
                if traced.key in self._known and _widened(traced.form, batch) == traced.form
            ),
            None,
        )

    def _trace(self, plan: Plan, kind: Kind, batch: Batch) -> Traced | None:
        widened = (_widened(traced.form, batch) for traced in reversed(plan.traced))
        first = Form(kind, batch.nesting, batch.layouts or (), batch.rows)
        form = next(filter(None, widened), first)
        call, traced = self.call, self._unconfirmed
        if traced is None:
            state = call.settings(), call.random_state(), self._sample(form, batch)
            order = orders.Trace(uuid.uuid4().hex, form, *state)
            self.order(order)
            # Kept through a loss, since tracing again would draw other seeds than one process.
            traced = self._unconfirmed = Traced(order, call.trace(order.key, form))
        else:
            self.order(traced.order)
        self.replies()
        if batch.has_static_rows and traced.step.static_readers:
            plan.cause = causes.STATIC_ROWS
            return None
        plan.cause = causes.after_tracing(traced.step)
        if plan.cause is not None and batch.has_static_rows:
            return None  # Each of one process's traces has its own stream of random numbers.
        self._known.add(traced.key)
        plan.traced.append(traced)
        return traced

    def _sample(self, form: Form, batch: Batch) -> Any:
        """Keras 2 builds a model on a generator's first batch, and declares no lengths for it."""
        is_open = any(None in layout.shape for layout in form.layouts)
        if not (is_open and self.call.model.built and batch.arrays):
            return None
        arrays = self.call.rows.values(batch.arrays)
        data = nested(
            form.nesting, list(map(inputs.as_tensor, arrays, map(inputs.spec_of, form.layouts)))
        )
        return data[0] if isinstance(data, tuple) else data

    def _collect(self, batch: Batch) -> bool:
        """Get the whole batch. It fails only if the ranks' own rows have different shapes."""
        if batch.arrays is None:
            self.order(orders.Collect())
            parts = [self.call.rows.part, *self.replies()]
            filled = [tuple(part) for part, count in zip(parts, batch.counts or ()) if count]
            with contextlib.suppress(ValueError):
                batch.arrays = list(batches.join(filled))
        return batch.arrays is not None

    def _alone(self, kind: Kind, plan: Plan, traced: Traced | None, batch: Batch) -> Any:
        call = self.call
        if plan.cause is not None and self._size > 1:
            call.host.rank.say_once(causes.notice(call.model, kind, plan.cause))
            self._note(f"On rank 0 alone: {plan.cause}.")
        if not self._collect(batch):
            raise causes.cannot_join(plan.cause)
        arrays = call.rows.values(batch.arrays or [])
        self.touch()
        if traced is not None:
            return traced.step.run(arrays, None)
        if batch.layouts is not None:
            arrays = list(map(inputs.as_tensor, arrays, map(inputs.spec_of, batch.layouts)))
        plan.whole = plan.whole or run_whole(call.model, kind, call.loops)
        data = nested(batch.nesting, arrays)
        outputs = plan.whole(data)
        if not self._is_built:
            self.surviving(lambda: self._have_followers_build(kind, data))
        self._is_built = True
        return outputs

    def _have_followers_build(self, kind: Kind, data: Any) -> None:
        if not self._synchronise(None):
            self.order(orders.Build(kind, data))

    def _together(
        self,
        kind: Kind,
        traced: Traced,
        batch: Batch,
        counts: list[int],
        is_trial: bool = False,
        is_replay: bool = False,
    ) -> Any:
        own = self.call.rows.part
        parts: list[Any] = [None] * self._size
        if batch.arrays is not None:
            parts = rows.cut(batch.arrays, counts)
            own = self.call.rows.values(parts[0])
            members = self._rank.roster.members  # Guests hold none of the cell's arrays.
            parts[members:] = map(self.call.rows.values, parts[members:])
        # Keras's own step returns only metrics, which are the same on every rank.
        gathers = is_trial or kind is not Kind.TRAIN or not traced.step.is_keras_own
        with self.call.host.rank.gate.step():
            options = traced.in_blocks, is_trial, gathers, is_replay
            given = {
                n: orders.Run(traced.key, counts, parts[n], *options) for n in self._links.others
            }
            self._links.send(orders.ORDER, given)
            outputs = traced.step.run(own, counts, traced.in_blocks)
            if not gathers:
                return outputs
            views = [tf.nest.flatten(outputs), *self.replies()]
        merged = [_merge(kind, list(leaves), counts) for leaves in zip(*views)]
        return tf.nest.pack_sequence_as(outputs, merged)

    def _check(
        self, kind: Kind, plan: Plan, traced: Traced, batch: Batch, counts: list[int]
    ) -> Any:
        call, step = self.call, traced.step
        # Code of the user's own may go wrong only on some batches, so it is checked now and then.
        traced.next_check = 2 * traced.runs - 1 if causes.has_own_code(call.model) else np.inf
        if not self._collect(batch):
            self._note("Not checked against the whole batch: the ranks' rows differ in shape.")
            return self._together(kind, traced, batch, counts)
        if traced.runs == 1 and step.is_keras_own:  # Other code may have side effects.
            part = rows.cut(batch.arrays or [], counts)[-1]
            self.order(orders.WarmUp(traced.key, call.rows.values(part)))
            self.touch()
        check = Check(step, self._links, causes.normalises(call.model))
        try:
            with call.division.watched(check.record):
                outputs = step.run(call.rows.values(batch.arrays or []), None)
        except tf.errors.ResourceExhaustedError:
            check.go_back()
            traced.next_check = np.inf
            self._note("Not checked against the whole batch: it does not fit one device.")
            self._bring_in_step(traced)
            return self._together(kind, traced, batch, counts)
        check.keep(outputs)
        if not check.can_tell:
            traced.next_check = traced.runs
        else:
            try:
                with self._or_alone(plan):
                    plan.cause = self._trial(kind, traced, batch, check)
            finally:
                check.go_forward()
        self.touch()
        if plan.cause is not None:
            call.host.rank.say_once(causes.notice(call.model, kind, plan.cause, traced.runs))
        return outputs

    def _trial(self, kind: Kind, traced: Traced, batch: Batch, check: Check) -> str | None:
        """Why the step cannot be divided, if it cannot."""
        counts, step = trial_counts(batch.rows, self._size), traced.step
        layouts = [False, True] if step.has_noise and traced.runs == 1 else [traced.in_blocks]
        for traced.in_blocks in layouts:
            check.go_back()
            self._bring_in_step(traced)
            self._in_step.clear()
            with self.call.division.watched(check.compare), step.without_side_effects():
                outputs = self._together(kind, traced, batch, counts, is_trial=True)
            if check.trial_overflowed:
                traced.next_check = traced.runs
                return None
            if (difference := check.difference(outputs)) is None:
                return None
        return causes.of_difference(self.call.model, kind, str(difference))

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.call.host.rank.outbox.send(PanelNote(text))


def _widened(form: Form, batch: Batch) -> Form | None:
    """The form that fits this batch as well, if only lengths must vary for that."""
    if batch.layouts is None or repr(form.nesting) != repr(batch.nesting):
        return None
    if form.layouts == batch.layouts:
        return form
    one, other = (
        [(each.dtype, len(each.shape), each.kind, each.form) for each in layouts]
        for layouts in (form.layouts, batch.layouts)
    )
    return replace(form, layouts=feed.widen(form.layouts, batch.layouts)) if one == other else None


def _merge(kind: Kind, leaves: list[Any], counts: list[int]) -> Any:
    """One output of the ranks' steps, as the whole batch's step would have given it."""
    if leaves[0] is None:
        return None
    arrays = [batches.to_numpy(leaf) for leaf, count in zip(leaves, counts) if count]
    counts = [count for count in counts if count]
    if batches.special_kind(arrays[0]):
        return batches.join(arrays)
    is_same = all(np.array_equal(array, arrays[0]) for array in arrays[1:])
    has_rows = all(array.shape[:1] == (count,) for array, count in zip(arrays, counts))
    if has_rows and (kind is Kind.PREDICT or not is_same):
        return tf.convert_to_tensor(np.concatenate(arrays))
    if is_same and len(arrays) == len(leaves):
        return leaves[0]
    whole = sum(arrays) if arrays[0].dtype.kind in "iu" else np.average(arrays, 0, counts)
    return tf.convert_to_tensor(np.asarray(arrays[0] if is_same else whole, arrays[0].dtype))


def forget_unused_steps(model: Any, keys: set[str]) -> None:
    steps = steps_of(model)
    for key in steps.keys() - keys:
        del steps[key]
