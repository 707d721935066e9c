"""The Keras callbacks that report to Ray Train and Ray Tune."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, Union

from tensorflow import keras

from glue_ray_magics.legacy import configs, notice, ray_private, session, storage, tune_functions
from glue_ray_magics.legacy.checkpoint import Checkpoint
from glue_ray_magics.legacy.model_checkpoints import TensorflowCheckpoint

Metrics = Union[str, list[str], dict[str, str], None]
Events = Union[str, list[str]]

_EVENTS = [
    f"{stage}_{edge}"
    for stage in ("epoch", "train", "test", "predict", "train_batch", "test_batch", "predict_batch")
    for edge in ("begin", "end")
]


class _Reporting(keras.callbacks.Callback):  # type: ignore[misc]
    """Calls `_report` at the chosen events, with the chosen metrics."""

    def __init__(self, metrics: Metrics, on: Events, frequency: int | list[int] = 1) -> None:
        super().__init__()
        events = _listed(on)
        if unknown := [event for event in events if event not in _EVENTS]:
            raise ValueError(f"Keras has no event {unknown[0]!r}. Choose from {_EVENTS}.")
        frequencies = frequency if isinstance(frequency, list) else [frequency] * len(events)
        if len(frequencies) != len(events):
            raise ValueError("A list of frequencies needs one entry for each event in `on`.")
        self._frequencies = dict(zip(events, frequencies))
        self._counts: Counter[str] = Counter()
        self._metrics = metrics

    def _on_event(self, event: str, *args: object, **kwargs: object) -> None:
        if event not in self._frequencies:
            return
        logs = kwargs.get("logs", args[-1] if args else None)
        logs = logs if isinstance(logs, dict) else {}
        self._counts[event] += 1
        frequency = self._frequencies[event]
        self._report(
            event, self._select(logs), frequency > 0 and self._counts[event] % frequency == 0
        )

    def _select(self, logs: dict[str, Any]) -> dict[str, Any]:
        wanted = self._metrics or list(logs)
        sources = wanted if isinstance(wanted, dict) else {name: name for name in _listed(wanted)}
        if missing := [source for source in sources.values() if source not in logs]:
            raise KeyError(f"Keras logged no metric {missing[0]!r}; it has {list(logs)}.")
        return {name: logs[source] for name, source in sources.items()}

    def _report(self, event: str, metrics: dict[str, Any], checkpoint_is_due: bool) -> None:
        raise NotImplementedError


for _event in _EVENTS:
    setattr(_Reporting, f"on_{_event}", functools.partialmethod(_Reporting._on_event, _event))


class Callback(_Reporting):
    """Ray 2.0's `ray.air.callbacks.keras.Callback`."""

    def __init__(
        self, metrics: Metrics = None, on: Events = "epoch_end", frequency: int | list[int] = 1
    ) -> None:
        super().__init__(metrics, on, frequency)

    def _report(self, event: str, metrics: dict[str, Any], checkpoint_is_due: bool) -> None:
        checkpoint: Checkpoint | None = None
        if checkpoint_is_due:
            checkpoint = TensorflowCheckpoint.from_ray_2_0_model(self.model)
        session.report(metrics, checkpoint=checkpoint)


class ReportCheckpointCallback(_Reporting):
    """Ray 2.4's, which saves weights where today's saves the whole model."""

    def __init__(
        self,
        checkpoint_on: Events = "epoch_end",
        report_metrics_on: Events = "epoch_end",
        metrics: Metrics = None,
    ) -> None:
        self._checkpoint_on = _listed(checkpoint_on)
        super().__init__(metrics, self._checkpoint_on + _listed(report_metrics_on))

    def _report(self, event: str, metrics: dict[str, Any], checkpoint_is_due: bool) -> None:
        wanted = event in self._checkpoint_on
        checkpoint = TensorflowCheckpoint.from_model(self.model) if wanted else None
        session.report(metrics, checkpoint=checkpoint)


class TuneReportCallback(_Reporting):
    """Ray 2.4's: it reports metrics to Tune, and saves nothing."""

    def __init__(self, metrics: Metrics = None, on: Events = "epoch_end") -> None:
        super().__init__(metrics, on)

    def _report(self, event: str, metrics: dict[str, Any], checkpoint_is_due: bool) -> None:
        session.report_as("TuneReportCallback", metrics)


class TuneReportCheckpointCallback(_Reporting):
    """Saves the whole model as `filename` in the trial's checkpoint."""

    def __init__(
        self,
        metrics: Metrics = None,
        filename: str = "checkpoint",
        frequency: int | list[int] = 1,
        on: Events = "epoch_end",
    ) -> None:
        super().__init__(metrics, on, frequency)
        self._filename = filename

    def _report(self, event: str, metrics: dict[str, Any], checkpoint_is_due: bool) -> None:
        if checkpoint_is_due:
            with tune_functions.checkpoint_dir(self._counts[event]) as folder:
                self.model.save(os.path.join(folder, self._filename))
        session.report_as("TuneReportCheckpointCallback", metrics)


def new_report_checkpoint_callback(
    original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any
) -> keras.callbacks.Callback:
    # Today's callback reports to Train V2, which a Tune trial does not have.
    on_v1 = ray_private.v1_session() is not None and configs.v2_is_default()
    if cls.__module__.startswith("ray.") and (on_v1 or storage.in_old_style_run()):
        return ReportCheckpointCallback(*args, **kwargs)
    return original(cls)


def new_tune_checkpoint_callback(
    original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any
) -> keras.callbacks.Callback:
    todays = kwargs.keys() & {"checkpoint_on", "report_metrics_on"} or (
        args and isinstance(args[0], (str, list)) and set(_listed(args[0])) <= set(_EVENTS)
    )
    old = args or kwargs.keys() & {"filename", "frequency", "on"} or storage.in_old_style_run()
    if cls.__module__.startswith("ray.") and old and not todays:
        notice.note_use("TuneReportCheckpointCallback(filename=)")
        return TuneReportCheckpointCallback(*args, **kwargs)
    return original(cls)


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
