"""Stores an old-style run's checkpoints, on the driver's node when the nodes share no disk.

Ray hands each trial and worker a copy of the run's storage object, so what they need to know
rides on it. Those are plain values, because Tune saves the object with the experiment, and an
experiment must open on a Ray without this package.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow.fs
import ray

from glue_ray_magics.legacy import checkpoint_files as files
from glue_ray_magics.legacy import folders, ray_private
from glue_ray_magics.legacy.checkpoint import Checkpoint

if TYPE_CHECKING:
    from ray.data import Preprocessor
    from ray.tune import Trainable

_starting_old_style = contextvars.ContextVar("starting_old_style", default=False)


@contextlib.contextmanager
def old_style_runs() -> Iterator[None]:
    """Runs that the driver starts inside this block are old-style."""
    token = _starting_old_style.set(True)
    try:
        yield
    finally:
        _starting_old_style.reset(token)


def in_old_style_run() -> bool:
    """Whether this process is a trial or a worker of an old-style run."""
    running = ray_private.v1_session()
    return running is not None and getattr(running.storage, "air_old_style", False)


def attach_preprocessor(preprocessor: Preprocessor | None) -> None:
    """Have every checkpoint of the workers that this trial starts carry the preprocessor."""
    storage = ray_private.v1_session().storage
    storage.air_old_style, storage.air_preprocessor = True, preprocessor


def init_storage(
    original: Callable[..., None], self: Any, /, *args: object, **kwargs: object
) -> None:
    original(self, *args, **kwargs)
    self.air_old_style = _starting_old_style.get()
    if ray.is_initialized():
        self.air_home_node = ray.get_runtime_context().get_node_id()


def persist(
    original: Callable[..., Any], storage: Any, /, checkpoint: ray.train.Checkpoint
) -> ray.train.Checkpoint:
    if not isinstance(checkpoint, Checkpoint) and not getattr(storage, "air_old_style", False):
        return original(storage, checkpoint)
    checkpoint = Checkpoint.adopt(checkpoint)
    if getattr(storage, "air_preprocessor", None) is not None:
        checkpoint = checkpoint.with_preprocessor(storage.air_preprocessor)
    filesystem, path = storage.storage_filesystem, storage.checkpoint_fs_path
    home_node = getattr(storage, "air_home_node", ray.get_runtime_context().get_node_id())
    if _is_local(filesystem) and not ray_private.storage_is_shared(storage):
        with checkpoint.as_complete_directory() as folder:
            folders.send(folder, home_node, path)
    else:
        checkpoint.store(filesystem, path)
    return checkpoint.stored_at(filesystem, path, home_node)


def save_trainable(
    original: Callable[..., Any], trainable: Trainable, /, checkpoint_dir: str, returned: object
) -> object:
    """`save_checkpoint` could once return a file in its folder, for `load_checkpoint` to get."""
    description: dict[str, Any] = {}
    if isinstance(returned, (str, os.PathLike)) and returned != checkpoint_dir:
        inner = os.path.relpath(returned, checkpoint_dir)
        if inner.split(os.sep)[0] != os.pardir:
            description["file"], returned = inner, None
    if description or getattr(ray_private.trainable_storage(trainable), "air_old_style", False):
        # A trial that is restored from the folder's path went on counting from here.
        description["progress"] = {"training_iteration": trainable.iteration}
        files.write_description(checkpoint_dir, description)
    return original(trainable, checkpoint_dir, returned)


def restore_trainable(
    original: Callable[..., Any], trainable: Trainable, /, checkpoint_path: Any
) -> object:
    saved = getattr(checkpoint_path, "checkpoint", checkpoint_path)
    metrics = getattr(checkpoint_path, "metrics", {})
    if isinstance(saved, str) and files.is_air_checkpoint(saved):
        saved = Checkpoint.from_directory(saved)
    if isinstance(saved, ray.train.Checkpoint) and not metrics and _is_local(saved.filesystem):
        metrics = files.read_description(saved.path).get("progress", {})
        saved = Checkpoint.adopt(saved) if metrics else saved
    if isinstance(saved, Checkpoint):
        # Ray looks for the folder on this node. It stays for as long as the trial may read it.
        if saved.path is None or (_is_local(saved.filesystem) and not os.path.isdir(saved.path)):
            saved = type(saved).from_directory(saved.to_directory(scratch_folder(trainable)))
        checkpoint_path = ray_private.training_result(saved, metrics)
    if isinstance(trainable, ray.tune.trainable.FunctionTrainable):
        return original(trainable, checkpoint_path)
    with _loading_the_returned_file(trainable):
        return original(trainable, checkpoint_path)


def scratch_folder(trainable: Trainable | None = None) -> str:
    """A new folder among the trial's working files, which end with the Ray session."""
    if trainable is None:
        storage = getattr(ray_private.v1_session(), "storage", None)
    else:
        storage = ray_private.trainable_storage(trainable)
    parent = None if storage is None else os.path.dirname(storage.trial_working_directory)
    if parent is not None:
        os.makedirs(parent, exist_ok=True)
    return tempfile.mkdtemp(prefix="checkpoint_", dir=parent)


@contextlib.contextmanager
def _loading_the_returned_file(trainable: Trainable) -> Iterator[None]:
    load = trainable.load_checkpoint

    def load_checkpoint(source: Any) -> object:
        inner = files.read_description(source).get("file") if isinstance(source, str) else None
        return load(os.path.normpath(os.path.join(source, inner)) if inner else source)

    trainable.load_checkpoint = load_checkpoint
    try:
        yield
    finally:
        del trainable.load_checkpoint


def _is_local(filesystem: pyarrow.fs.FileSystem) -> bool:
    return isinstance(filesystem, pyarrow.fs.LocalFileSystem)
