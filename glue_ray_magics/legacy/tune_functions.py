"""What a Tune function once called and received: `tune.report(loss=...)` and `checkpoint_dir`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ray.air

from glue_ray_magics.legacy import notice, ray_private, session, storage
from glue_ray_magics.legacy.checkpoint import Checkpoint


def report(original: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> object:
    given = args[0] if args else kwargs.get("metrics")
    if isinstance(given, Mapping) and kwargs.keys() <= {"metrics", "checkpoint"}:
        # For some releases after 2.6, Ray had no `tune.report` at all.
        return (original or session.report)(*args, **kwargs)
    if len(args) > 1:
        raise TypeError("tune.report takes a dict of metrics, or metrics as keyword arguments.")
    if args:
        kwargs["_metric"] = args[0]
    notice.note_use("tune.report(**metrics)")
    # Outside a trial it did nothing, so that the function could be tried by itself.
    if is_session_enabled():
        session.report_as("tune.report(**metrics)", kwargs)
    return None


def is_session_enabled() -> bool:
    return ray_private.v1_session() is not None


@contextlib.contextmanager
def checkpoint_dir(step: int) -> Iterator[str]:
    """A folder to write a checkpoint into, which goes with the next report."""
    if step is None:
        raise ValueError("tune.checkpoint_dir needs a step, such as the epoch's number.")
    if not is_session_enabled():
        yield os.getcwd()
        return
    folder = storage.scratch_folder()
    yield folder
    discard = functools.partial(shutil.rmtree, folder, ignore_errors=True)
    session.report_with_next(Checkpoint.from_directory(folder), discard)


def takes_checkpoint_dir(trainable: object) -> bool:
    if isinstance(trainable, type) or not callable(trainable):
        return False
    try:
        parameter = inspect.signature(trainable).parameters.get("checkpoint_dir")
    except (TypeError, ValueError):
        return False
    return parameter is not None and parameter.default in (None, parameter.empty)


def given_checkpoint_dir(function: Any) -> Any:
    """`function(config, checkpoint_dir)` as today's `function(config)`; others as they are."""
    if not takes_checkpoint_dir(function):
        return function
    notice.note_use("a Tune function's checkpoint_dir argument")

    def call(config: dict[str, Any], **parameters: object) -> Any:
        checkpoint = session.get_checkpoint()
        folder = checkpoint.to_directory(storage.scratch_folder()) if checkpoint else None
        return function(config, checkpoint_dir=folder, **parameters)

    def generate(config: dict[str, Any], **parameters: object) -> Iterator[Any]:
        yield from call(config, **parameters)

    adapted: Any = generate if inspect.isgeneratorfunction(function) else call
    # Not functools.wraps: Tune would see the old signature through it.
    adapted.__name__ = getattr(getattr(function, "func", function), "__name__", "trainable")
    vars(adapted).update(getattr(function, "__dict__", {}))
    vars(adapted).pop("__wrapped__", None)
    return adapted


def with_parameters(
    original: Callable[..., Any], /, trainable: object, **parameters: object
) -> object:
    if "checkpoint_dir" not in parameters:
        trainable = given_checkpoint_dir(trainable)
    return original(trainable, **parameters)


def with_resources(original: Callable[..., Any], /, trainable: object, resources: Any) -> object:
    if type(resources) is ray.air.ScalingConfig:
        notice.note_use("tune.with_resources with a ScalingConfig")
        resources = resources.as_placement_group_factory()
    return original(trainable, resources)


def register_trainable(
    original: Callable[..., Any], /, name: str, trainable: object, *args: object, **kwargs: object
) -> object:
    return original(name, given_checkpoint_dir(trainable), *args, **kwargs)
