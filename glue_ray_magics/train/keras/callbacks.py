"""The user's Keras callbacks: which can run here, and where their files go."""

from __future__ import annotations

import os
from typing import Any

from glue_ray_magics.keras_state import keras_mix
from glue_ray_magics.keras_state.keras_private import ancestry
from glue_ray_magics.train.core.messages import S3
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.worker.files import SessionFiles, Stage, is_url

# The attribute that says where each writes. ModelCheckpoint goes through `model.save` instead.
_DESTINATIONS = {"TensorBoard": "log_dir", "CSVLogger": "filename"}
_WRITERS = {*_DESTINATIONS, "ModelCheckpoint", "RemoteMonitor", "BackupAndRestore"}
_BATCH_HOOKS = [
    f"on_{kind}batch_{edge}"
    for kind in ("", "train_", "test_", "predict_")
    for edge in ("begin", "end")
]


class Destinations:
    """While this is open, on rank 0, what the callbacks write goes to the session's disk."""

    def __init__(self, files: SessionFiles, given: list[Any]) -> None:
        self._files = files
        self._stages: list[Stage] = []
        self._tables: list[tuple[Any, Stage]] = []  # each CSVLogger's
        self._replaced: list[tuple[Any, str, Any]] = []
        for callback in given:
            kinds = ancestry(callback)
            for kind in kinds & _DESTINATIONS.keys():
                self._redirect(callback, _DESTINATIONS[kind])
            if "BackupAndRestore" in kinds:
                files.keep_on_this_node(os.fspath(callback.backup_dir))
            if "ModelCheckpoint" in kinds and str(callback.filepath).startswith(S3):
                self._replace(callback, "filepath", files.stand_in_for(callback.filepath))

    def _replace(self, callback: Any, attribute: str, value: Any) -> None:
        self._replaced.append((callback, attribute, getattr(callback, attribute)))
        setattr(callback, attribute, value)

    def _redirect(self, callback: Any, attribute: str) -> None:
        path = os.fspath(getattr(callback, attribute))
        if not is_url(path):
            self._stages.append(self._files.stage(path))
            if getattr(callback, "append", False):
                self._stages[-1].fetch()
            self._replace(callback, attribute, self._stages[-1].path)
            if "CSVLogger" in ancestry(callback):
                self._tables.append((callback, self._stages[-1]))

    def table_sizes(self) -> list[int]:
        paths = [stage.path for _, stage in self._tables]
        return [os.path.getsize(path) if os.path.exists(path) else 0 for path in paths]

    def resume_tables(self, sizes: list[int] | None) -> None:
        """Have each CSVLogger add to its file, which is cut back to the snapshot's rows."""
        for position, (callback, stage) in enumerate(self._tables):
            callback.writer = None  # It may hold the file of a fit that was cut short.
            is_its_own = not callback.append and stage.fetch()
            if is_its_own and sizes is not None and position < len(sizes):
                os.truncate(stage.path, min(sizes[position], os.path.getsize(stage.path)))
            self._replace(callback, "append", True)

    def publish(self) -> None:
        for stage in self._stages:
            stage.publish()

    def __enter__(self) -> Destinations:
        return self

    def __exit__(self, *_: object) -> None:
        for callback, attribute, given in self._replaced:
            setattr(callback, attribute, given)
        self.publish()


def is_a_log(callback: Any) -> bool:
    """Whether its state is only that of the files that it has open."""
    return bool(ancestry(callback) & {*_DESTINATIONS, "BackupAndRestore"})


def writes_files(callback: Any) -> bool:
    return bool(ancestry(callback) & _WRITERS)


def checked(given: Any, keras: Any) -> list[Any]:
    """The callbacks in a `CallbackList` or in nested lists, as one list."""
    given = getattr(given, "callbacks", given)
    if isinstance(given, (list, tuple)):
        return [callback for item in given for callback in checked(item, keras)]
    if "Callback" in ancestry(given) and not isinstance(given, keras.callbacks.Callback):
        raise TrainingError(
            f"The callback {type(given).__name__} is from another Keras than the model.\n"
            f"{keras_mix.HINT}"
        )
    return [] if given is None else [given]


def watches_batches(callback: Any, keras: Any) -> bool:
    """Whether it may read a batch's logs, or act in the middle of an epoch."""
    if type(callback) is keras.callbacks.TensorBoard:
        return bool(callback.update_freq != "epoch")
    if type(callback) in (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore):
        return bool(callback.save_freq != "epoch")
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )
