"""`ray.air.session`, and the functions that `ray.train` had before it.

They serve a Train V1 worker, a Tune trial and a Train V2 worker alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ray.train

from glue_ray_magics.legacy import ray_private
from glue_ray_magics.legacy.checkpoint import Checkpoint

# Added to a Tune trial's metrics, and taken out by the driver, which cannot otherwise learn that
# an old name was used in another process. A checkpoint of ours tells it so by itself.
OLD_NAME_KEY = "_old_ray_name"


def report(metrics: Mapping[str, Any], *, checkpoint: ray.train.Checkpoint | None = None) -> None:
    """Report metrics, and optionally a checkpoint. Every worker must call it equally often."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"session.report takes a dict of metrics, not {type(metrics).__name__}.")
    if checkpoint is not None and not isinstance(checkpoint, ray.train.Checkpoint):
        raise TypeError(
            f"`checkpoint` must be a Checkpoint, not {type(checkpoint).__name__}. "
            "Make one with Checkpoint.from_dict or Checkpoint.from_directory."
        )
    report_as("ray.air.session", dict(metrics), checkpoint)


def report_as(
    old_name: str, metrics: dict[str, Any], checkpoint: ray.train.Checkpoint | None = None
) -> None:
    running = ray_private.v1_session()
    if running is not None:
        if running.world_rank is None and checkpoint is None and "report" not in vars(running):
            metrics = {**metrics, OLD_NAME_KEY: old_name}
        if checkpoint is not None:
            # Only the first worker's checkpoint was ever kept.
            checkpoint = None if running.world_rank else Checkpoint.adopt(checkpoint)
        running.report(metrics, checkpoint=checkpoint)
    elif not ray_private.in_v2_worker():
        ray_private.v1_session_function("report")(metrics)  # Warns, as it did.
    elif checkpoint is None or get_world_rank() != 0:
        ray.train.report(metrics)
    else:
        with Checkpoint.adopt(checkpoint).as_complete_directory() as folder:
            ray.train.report(metrics, checkpoint=ray.train.Checkpoint.from_directory(folder))


def report_with_next(checkpoint: Checkpoint, done: Callable[[], None] = lambda: None) -> None:
    """Have the next report carry this checkpoint, be it a call or the function's return."""
    running = ray_private.v1_session()
    if running is None or running.world_rank:
        done()
        return
    waiting = checkpoint

    def report_once(
        metrics: dict[str, Any], checkpoint: ray.train.Checkpoint | None = None
    ) -> None:
        del running.report
        try:
            running.report(metrics, checkpoint=checkpoint or waiting)
        finally:
            done()

    running.report = report_once


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint to resume from, or the one last reported."""
    running = ray_private.v1_session()
    if running is not None:
        checkpoint = running.loaded_checkpoint
    else:
        checkpoint = ray.train.get_checkpoint() if ray_private.in_v2_worker() else None
    return None if checkpoint is None else Checkpoint.adopt(checkpoint)


def get_dataset_shard(dataset_name: str | None = None) -> Any:
    if ray_private.v1_session() is None and ray_private.in_v2_worker():
        return ray.train.get_dataset_shard(dataset_name)
    return ray_private.v1_session_function("get_dataset_shard")(dataset_name)


def _context_getter(name: str) -> Callable[[], Any]:
    def get() -> Any:
        if ray_private.v1_session() is None and ray_private.in_v2_worker():
            return getattr(ray.train.get_context(), name)()
        return ray_private.v1_session_function(name)()

    get.__name__ = get.__qualname__ = name
    return get


get_world_rank = _context_getter("get_world_rank")
get_world_size = _context_getter("get_world_size")
get_local_rank = _context_getter("get_local_rank")
get_local_world_size = _context_getter("get_local_world_size")
get_node_rank = _context_getter("get_node_rank")
get_experiment_name = _context_getter("get_experiment_name")
get_trial_name = _context_getter("get_trial_name")
get_trial_id = _context_getter("get_trial_id")
get_trial_dir = _context_getter("get_trial_dir")
get_trial_resources = _context_getter("get_trial_resources")


def train_report(*args: object, **kwargs: Any) -> None:
    """`ray.train.report` on an old-style worker: today's form, or Ray 2.0's keywords."""
    if args or isinstance(kwargs.get("metrics"), Mapping):
        ray_private.v1_session_function("report")(*args, **kwargs)
    else:
        report(kwargs)


def save_checkpoint(**values: object) -> None:
    report_with_next(Checkpoint.from_dict(values))


def load_checkpoint() -> dict[str, Any] | None:
    checkpoint = get_checkpoint()
    return None if checkpoint is None else checkpoint.to_dict()
