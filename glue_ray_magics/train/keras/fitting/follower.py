"""A rank other than 0, during a call: it obeys the leader until told that the call has ended."""

from __future__ import annotations

import contextlib
from typing import Any

import tensorflow as tf

from glue_ray_magics.train.core.messages import Wait
from glue_ray_magics.train.core.rank import GroupChangedError
from glue_ray_magics.train.data import batches
from glue_ray_magics.train.keras.fitting import check, orders
from glue_ray_magics.train.keras.fitting.call import SharedCall
from glue_ray_magics.train.keras.fitting.step import run_whole, steps_of
from glue_ray_magics.train.worker import failures, regrouping


def follow(call: SharedCall, hooks: Any) -> orders.End:
    """`hooks` is the `CallbackList` of the callbacks that run on this rank too."""
    while True:
        try:
            order = _obey_until_told(call, hooks)
        except GroupChangedError:
            order = None
        if isinstance(order, orders.End):
            return order
        regrouping.regroup(call.host, can_stay=not call.rows.feeds)


def _obey_until_told(call: SharedCall, hooks: Any) -> orders.End | orders.Admit | None:
    links = call.host.links
    while True:
        try:
            links.connect()
            order: orders.Order = links.receive(orders.ORDER, [0], Wait.LEADER)[0]
            if isinstance(order, (orders.End, orders.Admit)):
                return order
            _obey(call, hooks, order)
        except BaseException as error:
            cause, goes_on = failures.settle(call.host, error)
            if not goes_on:
                raise cause from cause.__cause__


def _obey(call: SharedCall, hooks: Any, order: orders.Order) -> None:
    def reply(value: Any) -> None:
        call.host.links.send(orders.REPLY, {0: value})

    call.has_stepped |= isinstance(order, (orders.Run, orders.Build, orders.WarmUp))
    if isinstance(order, orders.Run):
        with call.host.rank.gate.step():
            outputs = _run(call, order)
            if order.wants_outputs:
                leaves = tf.nest.flatten(outputs)
                reply([None if leaf is None else batches.to_numpy(leaf) for leaf in leaves])
    elif isinstance(order, orders.Advance):
        call.rows.advance(order.kind, order.starts_epoch)
    elif isinstance(order, orders.Collect):
        reply(call.rows.part)
    elif isinstance(order, orders.Synchronise):
        call.synchronise(order.key)
    elif isinstance(order, orders.Trace):
        if order.key not in steps_of(call.model):
            if order.sample is not None and not call.model.built:
                call.model(order.sample, training=False)
            call.take_settings(order.settings)
            call.take_random_state(order.random_state)
            call.trace(order.key, order.form)
        reply(None)
    elif isinstance(order, orders.Build):
        # The leader's run of it has the errors that matter.
        with contextlib.suppress(Exception):
            run_whole(call.model, order.kind, call.loops)(order.data)
    elif isinstance(order, orders.WarmUp):
        with contextlib.suppress(tf.errors.OpError):  # The trial will meet it again.
            steps_of(call.model)[order.key].run(call.rows.values(order.part), None)
    elif isinstance(order, orders.Hook):
        if order.number > call.hooks_called:
            getattr(hooks, order.name)(*order.arguments)
            call.hooks_called = order.number
        reply(bool(getattr(call.model, "stop_training", False)))


def _run(call: SharedCall, order: orders.Run) -> Any:
    step, rows = steps_of(call.model)[order.key], call.rows
    part = rows.part if order.part is None else rows.values(order.part)
    with contextlib.ExitStack() as stack:
        if order.is_trial:
            stack.enter_context(call.division.watched(check.follow_trial(call.host.links)))
        if order.is_trial or order.is_replay:
            stack.enter_context(step.without_side_effects())
        return step.run(part, order.counts, order.in_blocks)
