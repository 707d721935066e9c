"""The user's Keras callbacks, on several ranks.

Most run on every rank, so that all change the learning rate and stop alike. Those that write files
run on rank 0, and write to the session's disk.
"""

from __future__ import annotations

import os
from typing import Any

from glue_ray_magics.keras_state import keras_mix
from glue_ray_magics.keras_state.keras_private import ancestry
from glue_ray_magics.train.core.rank import Rank
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.worker.files import SessionFiles, Stage, is_url

# The attribute that says where each writes. ModelCheckpoint goes through `model.save` instead.
_DESTINATIONS = {"TensorBoard": "log_dir", "CSVLogger": "filename"}
_CHIEF_ONLY = {*_DESTINATIONS, "ModelCheckpoint", "RemoteMonitor"}
_BATCH_HOOKS = [f"on_{kind}batch_{edge}" for kind in ("", "train_") for edge in ("begin", "end")]


class Callbacks:
    """A context manager whose `hooks` is the `CallbackList` for this rank."""

    def __init__(
        self, rank: Rank, files: SessionFiles, keras: Any, model: Any, given: Any, **params: Any
    ) -> None:
        given = _flatten(getattr(given, "callbacks", given))
        for callback in given:
            _check(callback, keras)
        self.watch_batches = any(_watches_batches(callback, keras) for callback in given)
        self.any_given = bool(given)
        self._staged: list[tuple[Any, str, Any, Stage]] = []
        mine = []
        for callback in given:
            kinds = ancestry(callback)
            if "ProgbarLogger" in kinds or (kinds & _CHIEF_ONLY and not rank.is_chief):
                continue
            mine.append(callback)
            for kind in kinds & _DESTINATIONS.keys():
                self._redirect(files, callback, _DESTINATIONS[kind])
        self.history = keras.callbacks.History()
        self.hooks = keras.callbacks.CallbackList([*mine, self.history], model=model, **params)

    def _redirect(self, files: SessionFiles, callback: Any, attribute: str) -> None:
        given = getattr(callback, attribute)
        if not is_url(os.fspath(given)):
            stage = files.stage(os.fspath(given))
            if getattr(callback, "append", False):
                stage.fetch()
            setattr(callback, attribute, stage.path)
            self._staged.append((callback, attribute, given, stage))

    def publish(self) -> None:
        for _, _, _, stage in self._staged:
            stage.publish()

    def __enter__(self) -> Callbacks:
        return self

    def __exit__(self, *_: object) -> None:
        for callback, attribute, given, _stage in self._staged:
            setattr(callback, attribute, given)
        self.publish()


def _flatten(given: Any) -> list[Any]:
    if isinstance(given, (list, tuple)):
        return [callback for item in given for callback in _flatten(item)]
    return [] if given is None else [given]


def _check(callback: Any, keras: Any) -> None:
    kinds = ancestry(callback)
    if "BackupAndRestore" in kinds:
        raise TrainingError(
            "BackupAndRestore is not supported here. After a fault the session already has the "
            "model as of its last finished epoch: go on with fit(initial_epoch=N), or use "
            "TFTrainer, which resumes by itself."
        )
    if "Callback" in kinds and not isinstance(callback, keras.callbacks.Callback):
        raise TrainingError(
            f"The callback {type(callback).__name__} is from another Keras than the model.\n"
            f"{keras_mix.HINT}"
        )


def _watches_batches(callback: Any, keras: Any) -> bool:
    """Whether it may read a batch's logs, or stop training in the middle of an epoch."""
    if type(callback) is keras.callbacks.TensorBoard:
        return bool(callback.update_freq != "epoch")
    if type(callback) is keras.callbacks.ModelCheckpoint:
        return bool(callback.save_freq != "epoch")
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )
