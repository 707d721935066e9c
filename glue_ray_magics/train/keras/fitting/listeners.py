"""Our own Keras callbacks, which the leader puts around the user's."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any

from glue_ray_magics.train.core.messages import FitStarted
from glue_ray_magics.train.keras import inputs
from glue_ray_magics.train.keras.callbacks import Destinations
from glue_ray_magics.train.keras.fitting import orders
from glue_ray_magics.train.keras.fitting.orders import Kind
from glue_ray_magics.train.keras.fitting.step_function import Epochs
from glue_ray_magics.train.worker.fit_report import FitReport

_EDGES = ("begin", "end")
_WHOLE_HOOKS = [
    f"on_{of}_{edge}" for of in ("train", "test", "predict", "epoch") for edge in _EDGES
]
_BATCH_HOOKS = [f"on_{of}_batch_{edge}" for of in ("train", "test", "predict") for edge in _EDGES]


def _callback(keras: Any, hooks: dict[str, Any]) -> Any:
    """Keras goes by which hooks a callback overrides, so it gets only those that it needs."""
    callback = keras.callbacks.Callback()
    vars(callback).update(hooks)
    return callback


def first(epochs: Epochs, report: FitReport, verbose: Any, first_epoch: int) -> Any:
    """Tells the session how a fit goes, and the leader when callbacks have run."""
    call = epochs.leader.call
    rank, model, course = call.host.rank, call.model, epochs.course

    def on_train_begin(logs: Any = None) -> None:
        params = callback.params
        # Keras was told to be silent, since the panel takes the place of its progress bar.
        params["verbose"] = 1 if verbose == "auto" else verbose
        event = FitStarted(model.name, first_epoch, params["epochs"], params["steps"], verbose != 0)
        if course is not None:
            event.number, event.takes_guests = rank.fits, course.takes_guests
            course.train_began(params)
        report.start(event, model.built)

    def on_epoch_begin(epoch: int, logs: Any = None) -> None:
        rank.activity = "training"
        epochs.begin(Kind.TRAIN, epoch)
        if course is not None:
            course.epoch_began(epoch)

    def on_test_begin(logs: Any = None) -> None:
        rank.activity = "evaluating" if epochs.progress is None else "validating"
        epochs.count_steps()
        epochs.begin(Kind.TEST)
        if course is not None:
            course.validation_began()

    def on_epoch_end(epoch: int, logs: Any = None) -> None:
        epochs.count_steps()
        epochs.leader.touch()
        if epochs.progress is not None and not (course and course.is_skipping):
            rank.progress = dataclasses.replace(epochs.progress, logs=inputs.numbers(logs or {}))
            report.epoch_ended(rank.progress)

    hooks = (on_train_begin, on_epoch_begin, on_test_begin, on_epoch_end)
    callback = _callback(call.keras, {hook.__name__: hook for hook in hooks})
    return callback


def last(epochs: Epochs, destinations: Destinations, relays: bool, with_batches: bool) -> Any:
    """Sends the callbacks' files to the session. If it `relays`, followers have callbacks too."""
    leader, course, numbers = epochs.leader, epochs.course, itertools.count(1)

    def relay(order: orders.Hook) -> bool:
        if order.name not in _BATCH_HOOKS:
            leader.finish()  # Their callbacks may look at the model.
        leader.order(order)
        return any(leader.replies())

    def hook(name: str, *arguments: Any, **named: Any) -> None:
        if name == "on_epoch_end":
            destinations.publish()
        if relays and (course is None or not course.mutes(name)):
            order = orders.Hook(name, (*arguments, *named.values()), next(numbers))
            if leader.surviving(lambda: relay(order)):
                leader.call.model.stop_training = True
            leader.touch()
        if name == "on_train_end" and course is not None:
            course.train_ended()

    names = [*_WHOLE_HOOKS, *(_BATCH_HOOKS if relays and with_batches else ())]
    return _callback(leader.call.keras, {name: functools.partial(hook, name) for name in names})
