"""`fit`, `evaluate` and `predict` for a model in a strategy's scope.

These drive the model's own `train_step`, `test_step` and `predict_step` and the user's callbacks.
One loop serves Keras 2 and Keras 3, whose own loops lose rows or fail on several workers.
"""

from __future__ import annotations

import contextlib
import dataclasses
import random
import time
from typing import Any

import numpy as np
import tensorflow as tf

from glue_ray_magics.train.core.messages import FitStarted, Progress
from glue_ray_magics.train.data import batches
from glue_ray_magics.train.data.feed import Feed
from glue_ray_magics.train.data.shards import Shard
from glue_ray_magics.train.errors import DataError
from glue_ray_magics.train.keras import inputs, tf_private
from glue_ray_magics.train.keras.callbacks import checked
from glue_ray_magics.train.keras.strategy import differences, statistics, steps
from glue_ray_magics.train.keras.strategy.callbacks import Callbacks
from glue_ray_magics.train.keras.strategy.server import Server
from glue_ray_magics.train.worker.fit_report import FitReport
from glue_ray_magics.train.worker.host import Host

_PROGRESS_SECONDS = 0.2
_NO_ROWS = "The data has no rows, so there is nothing to {}."


class Loops:
    """The patched methods of one Keras call these, for a model in the strategy's scope."""

    def __init__(self, host: Host, server: Server, keras: Any) -> None:
        self._host = host
        self._rank = host.rank
        self._server = server
        self._keras = keras

    def fit(
        self,
        model: Any,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: dict[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> Any:
        tf_private.check_compiled(model, "fit")
        rank = self._rank
        data = self._shard(x, y, sample_weight, batch_size)
        held_out = None
        if validation_data is not None:
            parts = (
                validation_data if isinstance(validation_data, (tuple, list)) else [validation_data]
            )
            test_x, test_y, test_weight = [*parts, None, None][:3]
            held_out = self._shard(test_x, test_y, test_weight, validation_batch_size)
        elif validation_split:
            data, held_out = inputs.split(data, validation_split, validation_batch_size)
        shuffle = bool(shuffle) if data.shuffle is None else data.shuffle
        # Drawn from `random`, so that `keras.utils.set_random_seed` fixes the order of the rows.
        seed = random.getrandbits(63)

        with contextlib.ExitStack() as stack:
            for context in (
                self._server.strategy.scope(),
                tf_private.local_reads(),
                rank.doing("training"),
            ):
                stack.enter_context(context)
            stack.enter_context(tf_private.trainable_as_compiled(model))
            feed = self._feed(data.source, data.batch_size, shuffle, "fit", steps_per_epoch, seed)
            stack.enter_context(feed)
            if held_out is not None:
                size = held_out.batch_size or data.batch_size
                test_feed = self._feed(held_out.source, size, False, "validation", validation_steps)
                stack.enter_context(test_feed)
            listeners = self._callbacks(model, callbacks, verbose, epochs, feed.steps)
            hooks = stack.enter_context(listeners).hooks
            stepper = self._stepper(model, "train", data)
            report = FitReport(self._host, model)

            model.stop_training, model.history = False, listeners.history
            if (counter := tf_private.train_counter(model)) is not None:
                counter.assign(0)
            report.start(
                FitStarted(model.name, initial_epoch, epochs, feed.steps, verbose != 0), model.built
            )
            hooks.on_train_begin()
            logs: dict[str, Any] = {}
            epoch = initial_epoch
            while epoch < epochs:
                model.reset_metrics()
                hooks.on_epoch_begin(epoch)
                progress = self._train_epoch(model, stepper, feed, listeners, epoch, class_weight)
                logs = progress.logs
                if held_out is not None and _is_due(epoch, validation_freq):
                    with rank.doing("validating"):
                        tester = self._stepper(model, "test", held_out)
                        results = self._test(model, tester, test_feed, hooks)
                    logs.update({f"val_{name}": value for name, value in results.items()})
                report.epoch_ended(dataclasses.replace(progress, logs=inputs.numbers(logs)))
                # No rank goes on, and perhaps fails, until the session has this epoch's model.
                with statistics.totals(rank, model, "the end of an epoch"):
                    hooks.on_epoch_end(epoch, logs)
                listeners.publish()
                epoch += 1
                if any(rank.exchange("the next epoch", bool(model.stop_training))):
                    model.stop_training = True
                    break
            if epoch > initial_epoch and getattr(model.optimizer, "use_ema", False):
                model.optimizer.finalize_variable_values(model.trainable_variables)
            hooks.on_train_end(logs)
            report.end(stopped_early=epoch < epochs)
            rank.exchange("the end of fit")
        return listeners.history

    def _train_epoch(
        self,
        model: Any,
        stepper: steps.Stepper,
        feed: Feed,
        listeners: Callbacks,
        epoch: int,
        class_weight: dict[int, float] | None,
    ) -> Progress:
        rank, hooks = self._rank, listeners.hooks
        started = shown = time.monotonic()
        samples, taken, outputs = 0, 0, None
        rank.progress = Progress(epoch, 0, 0, 0.0, {})
        for step in feed.epoch():
            hooks.on_train_batch_begin(taken)
            outputs = stepper.run(inputs.with_class_weights(step, class_weight))[0]
            samples, taken, rows = samples + sum(step.counts), taken + 1, step.counts
            if listeners.watch_batches:
                hooks.on_train_batch_end(taken - 1, self._results(model, outputs, rows))
                if any(rank.exchange("the next step", bool(model.stop_training))):
                    model.stop_training = True
                    break
            else:
                hooks.on_train_batch_end(taken - 1, outputs if listeners.any_given else None)
            if (now := time.monotonic()) - shown > _PROGRESS_SECONDS:
                rank.progress = Progress(
                    epoch, taken, samples, now - started, inputs.numbers(outputs)
                )
                shown = now
        if outputs is None:
            raise DataError(
                _NO_ROWS.format(f"train on in epoch {epoch + 1}")
                + (" A generator can be read only once." if epoch else "")
            )
        logs = self._results(model, outputs, rows)
        rank.progress = Progress(epoch, taken, samples, time.monotonic() - started, logs)
        return rank.progress

    def evaluate(
        self,
        model: Any,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
    ) -> Any:
        tf_private.check_compiled(model, "evaluate")
        rank, data = self._rank, self._shard(x, y, sample_weight, batch_size)
        with self._server.strategy.scope(), tf_private.local_reads(), rank.doing("evaluating"):
            feed = self._feed(data.source, data.batch_size, False, "evaluate", steps)
            with feed, self._callbacks(model, callbacks, verbose, 1, feed.steps) as listeners:
                logs = self._test(model, self._stepper(model, "test", data), feed, listeners.hooks)
        if verbose != 0:
            print(
                " - ".join(f"{name}: {value:.4f}" for name, value in inputs.numbers(logs).items())
            )
        return logs if return_dict else _listed(logs)

    def _test(self, model: Any, stepper: steps.Stepper, feed: Feed, hooks: Any) -> dict[str, Any]:
        model.reset_metrics()
        hooks.on_test_begin()
        outputs = None
        for index, step in enumerate(feed.epoch()):
            hooks.on_test_batch_begin(index)
            outputs, rows = stepper.run(step)[0], step.counts
            hooks.on_test_batch_end(index, outputs)
        feed.rewind()
        if outputs is None:
            raise DataError(_NO_ROWS.format("evaluate"))
        logs = self._results(model, outputs, rows)
        hooks.on_test_end(logs)
        return logs

    def predict(
        self,
        model: Any,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        rank, data = self._rank, self._shard(x, None, None, batch_size)
        mine, structure = [], None
        with self._server.strategy.scope(), tf_private.local_reads(), rank.doing("predicting"):
            feed = self._feed(data.source, data.batch_size, False, "predict", steps)
            with feed, self._callbacks(model, callbacks, verbose, 1, feed.steps) as listeners:
                stepper, hooks = self._stepper(model, "predict", data), listeners.hooks
                hooks.on_predict_begin()
                for index, step in enumerate(feed.epoch()):
                    hooks.on_predict_batch_begin(index)
                    outputs = stepper.run(step)
                    structure = outputs[0]
                    mine.append([batches.to_numpy(tf.nest.flatten(part)) for part in outputs])
                    hooks.on_predict_batch_end(index, {"outputs": structure})
                hooks.on_predict_end()
        if not mine:
            raise DataError(_NO_ROWS.format("predict"))
        # A rank with rows of its own gets the predictions for those.
        views = [mine] if feed.is_own else rank.exchange("the end of predict", mine)
        ordered = [part for step in zip(*views) for parts in step for part in parts]
        return tf.nest.pack_sequence_as(structure, list(batches.join(ordered)))

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_batch("train", *args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_batch("test", *args, **kwargs)

    def _on_batch(
        self,
        kind: str,
        model: Any,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: dict[int, float] | None = None,
        reset_metrics: bool | None = None,
        return_dict: bool = False,
    ) -> Any:
        purpose = f"{kind}_on_batch"
        tf_private.check_compiled(model, purpose)
        data = self._shard(x, y, sample_weight, None)
        with (
            self._server.strategy.scope(),
            tf_private.local_reads(),
            tf_private.trainable_as_compiled(model),
        ):
            if reset_metrics or (reset_metrics is None and self._keras.__version__ < "3"):
                model.reset_metrics()
            with self._feed(data.source, 2**62, False, purpose) as feed:
                step = next(feed.epoch(), None)
            if step is None:
                raise DataError(_NO_ROWS.format(kind))
            outputs = self._stepper(model, kind, data).run(
                inputs.with_class_weights(step, class_weight)
            )
            logs = self._results(model, outputs[0], step.counts)
        return logs if return_dict else _listed(logs)

    def _results(self, model: Any, outputs: dict[str, Any], rows: list[int]) -> dict[str, Any]:
        """The last step's logs for the whole group: its metrics' totals, and the others' means."""
        rank = self._rank
        with statistics.totals(rank, model, "the metrics"):
            metrics = {}
            for metric in model.metrics:
                result = metric.result()
                metrics.update(result if isinstance(result, dict) else {metric.name: result})
        logs = {name: inputs.plain(metrics[name]) for name in metrics if name in outputs}
        others = {
            name: inputs.plain(value) for name, value in outputs.items() if name not in metrics
        }
        if others:
            views = rank.exchange("the logs", others)
            weights = np.array(rows[:: len(rows) // rank.size])
            for name in others:
                values = [view[name] for view, weight in zip(views, weights) if weight]
                logs[name] = inputs.plain(np.average(values, 0, weights[weights > 0]))
        return logs

    def _feed(self, *args: Any) -> Feed:
        return Feed(self._rank, *args, devices=self._server.devices)  # type: ignore[misc]

    def _shard(self, x: Any, y: Any, sample_weight: Any, batch_size: int | None) -> Shard:
        return inputs.shard_of(self._rank, x, y, sample_weight, batch_size, self._server.strategy)

    def _stepper(self, model: Any, kind: str, data: Shard) -> steps.Stepper:
        is_pipeline = isinstance(data.source, (inputs.Pipeline, inputs.DistributedPipeline))
        floatx = None if is_pipeline else self._keras.backend.floatx()
        return steps.Stepper(self._host, self._server, model, kind, floatx)

    def _callbacks(
        self, model: Any, given: Any, verbose: Any, epochs: int, steps: int | None
    ) -> Callbacks:
        if text := differences.notice(model, checked(given, self._keras)):
            self._rank.say_once(text)
        params = {"verbose": 1 if verbose == "auto" else verbose, "epochs": epochs, "steps": steps}
        return Callbacks(self._host, self._keras, model, given, **params)


def _is_due(epoch: int, frequency: Any) -> bool:
    return (epoch + 1) % frequency == 0 if isinstance(frequency, int) else epoch + 1 in frequency


def _listed(logs: dict[str, Any]) -> Any:
    values = [logs[name] for name in sorted(logs, key=lambda name: name != "loss")]
    return values[0] if len(values) == 1 else values
