"""Old-style trainers: Train V1's, with the preprocessor and the datasets of Ray 2.4."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray.air
import ray.data
import ray.train
from ray.train import data_parallel_trainer
from ray.train.base_trainer import TrainingFailedError

from glue_ray_magics.legacy import install, ray_private, session, storage
from glue_ray_magics.legacy.checkpoint import Checkpoint
from glue_ray_magics.legacy.ingest import DatasetConfig, Ingest

if TYPE_CHECKING:
    from ray.data import Preprocessor
    from ray.train.tensorflow import TensorflowConfig
    from ray.train.torch import TorchConfig


class DataParallelTrainer(ray_private.V1Trainer, data_parallel_trainer.DataParallelTrainer):  # type: ignore[misc]
    """Ray builds a trainer twice from the same arguments: on the driver, and in the trial."""

    datasets: dict[str, Any]
    starting_checkpoint: Any

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        preprocessor: Preprocessor | None = None,
        dataset_config: dict[str, DatasetConfig] | Any = None,
        scaling_config: object = None,
        run_config: object = None,
        resume_from_checkpoint: ray.train.Checkpoint | None = None,
        **arguments: Any,
    ) -> None:
        if preprocessor is not None and not isinstance(preprocessor, ray.data.Preprocessor):
            raise ValueError(
                f"`preprocessor` must be a Preprocessor, not {type(preprocessor).__name__}. "
                "Wrap a function in BatchMapper, and several preprocessors in Chain."
            )
        self.preprocessor = preprocessor
        self._ingest = self._plan_ingest(dataset_config, arguments.get("datasets") or {})
        super().__init__(
            _in_own_folder(train_loop_per_worker),
            dataset_config=self._ingest,
            scaling_config=_as_v1(scaling_config, ray.air.ScalingConfig),
            run_config=_as_v1(run_config, ray.air.RunConfig),
            resume_from_checkpoint=resume_from_checkpoint,
            **arguments,
        )

    def _plan_ingest(self, dataset_config: Any, datasets: dict[str, Any]) -> Ingest:
        return Ingest(dataset_config, list(datasets))

    @property
    def resume_from_checkpoint(self) -> ray.train.Checkpoint | None:
        return self.starting_checkpoint

    def fit(self) -> ray.air.Result:
        try:
            return super().fit()
        except TrainingFailedError as error:
            cause = error.__cause__
            if cause is None:
                raise
            # Ray's message does not name the fault, and is all that nbconvert's last line shows.
            raise TrainingFailedError(f"Training failed: {_summary(cause)}") from cause

    def as_trainable(self) -> Any:
        trainable = super().as_trainable()
        trainable.old_style = True
        return trainable

    def setup(self) -> None:
        _quieten()
        # Ray hands this on to the workers.
        ray.data.DataContext.get_current().enable_arrow_backed_pandas_conversion = False
        rejoin = ray_private.leave_placement_group()
        try:
            self.datasets = self._ingest.preprocess(self.datasets, self.preprocessor)
        finally:
            rejoin()
        storage.attach_preprocessor(self.preprocessor)
        if self.starting_checkpoint is not None:
            self.starting_checkpoint = Checkpoint.adopt(self.starting_checkpoint).in_memory()

    def worker_setup(self) -> Callable[[], None]:
        return _set_up_worker


class TensorflowTrainer(DataParallelTrainer):
    """What `routing` makes of an old-style call to Ray's class of this name."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        tensorflow_config: TensorflowConfig | None = None,
        **arguments: Any,
    ) -> None:
        from ray.train.tensorflow import TensorflowConfig

        backend = tensorflow_config or TensorflowConfig()
        super().__init__(train_loop_per_worker, backend_config=backend, **arguments)


class TorchTrainer(DataParallelTrainer):
    """What `routing` makes of an old-style call to Ray's class of this name."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        torch_config: TorchConfig | None = None,
        **arguments: Any,
    ) -> None:
        from ray.train.torch import TorchConfig

        backend = torch_config or TorchConfig()
        super().__init__(train_loop_per_worker, backend_config=backend, **arguments)

    def worker_setup(self) -> Callable[[], None]:
        return _set_up_torch_worker


def _in_own_folder(train: Callable[..., Any]) -> Callable[..., Any]:
    """Workers each had a working folder, so programs save to "my_model" on every rank at once."""
    if not callable(train):
        raise TypeError(f"`train_loop_per_worker` must be a function, not {train!r}.")

    @functools.wraps(train)
    def train_in_own_folder(*args: object) -> object:
        if os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0":
            folder = f"rank_{session.get_world_rank()}"
            os.makedirs(folder, exist_ok=True)
            os.chdir(folder)
        return train(*args)

    return train_in_own_folder


def _set_up_worker() -> None:
    """Runs in a process that serves this one trainer, so it may change `ray.train` for good."""
    install()
    _quieten()
    ray_private.leave_placement_group()
    ray_private.use_v1_functions()
    ray.train.report = session.train_report
    ray.train.get_checkpoint = session.get_checkpoint
    ray.train.get_dataset_shard = session.get_dataset_shard


def _set_up_torch_worker() -> None:
    import ray.train.torch  # noqa: F401

    _set_up_worker()


def _quieten() -> None:
    """Ray logs several lines for each checkpoint and for each pass over a dataset."""
    for name in ("ray.data", "ray.train", "ray.tune"):
        logging.getLogger(name).setLevel(logging.WARNING)
    ray_private.skip_progress_bar_warning()


def _as_v1(config: object, v1_class: type) -> object:
    """Train V1's form of a config, which may be a dict, or Train V2's beside an old argument."""
    if isinstance(config, dict):
        return v1_class(**config)
    if type(config) is v1_class or type(config) is not getattr(ray.train, v1_class.__name__):
        return config
    nested = {
        "checkpoint_config": ray.air.CheckpointConfig,
        "failure_config": ray.air.FailureConfig,
    }
    values = {}
    for field in dataclasses.fields(v1_class):
        value = getattr(config, field.name, None)
        # V2 fills the fields that it dropped with a placeholder.
        if value is not None and not (isinstance(value, str) and value == "DEPRECATED"):
            values[field.name] = (
                _as_v1(value, nested[field.name]) if field.name in nested else value
            )
    return v1_class(**values)


def _summary(error: BaseException) -> str:
    while isinstance(inner := getattr(error, "cause", None), BaseException):
        error = inner
    return f"{type(error).__name__}: {error}"
