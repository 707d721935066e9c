"""Every private name of Ray that the layer relies on. One that has moved is an error.

It is apart from cluster/ray_private.py because every Ray worker imports it, and users' pickles name
it. Importing this module imports nothing of Ray.
"""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from glue_ray_magics.common.private_names import RAY

if TYPE_CHECKING:
    import ray.train
    from ray.data import Dataset, Preprocessor
    from ray.tune import ExperimentAnalysis, Trainable
    from ray.tune.experiment import Trial

_SESSION = "ray.train._internal.session"
_STORAGE = "ray.train._internal.storage"
_V2_UTILITIES = "ray.train.v2._internal.util"

# The oldest release that has every name here. An older cluster keeps the parts that it can have.
_COMPLETE_SINCE = (2, 53)

# Module, target and our wrapper, as in `patches`.
PATCHES = [
    (_STORAGE, "StorageContext.__init__", "storage:init_storage"),
    (_STORAGE, "StorageContext.persist_current_checkpoint", "storage:persist"),
    ("ray.tune", "Trainable.restore", "storage:restore_trainable"),
    ("ray.tune", "Trainable._report_class_trainable_checkpoint", "storage:save_trainable"),
    (
        "ray.tune.execution.tune_controller",
        "TuneController._process_trial_result",
        "tuning:process_result",
    ),
]

# Where a class-based Trainable's dict is kept.
TRAINABLE_DICT_FILE = "_dict_checkpoint.pkl"
PROGRESS_WARNING_KEY = "ray_data_progress_manager_disabled"


def require_patched_modules() -> None:
    """A patch is applied when its module is imported, which never happens to one that has moved."""
    for module, _, _ in PATCHES:
        RAY.require_module(module, _COMPLETE_SINCE)


def on_missing_target(module: str, target: str) -> None:
    """Called when a patch finds nothing to wrap. Ray is free to drop a public name."""
    if (module, target) in (row[:2] for row in PATCHES):
        RAY.lacks(f"{module}.{target}", _COMPLETE_SINCE)


def v1_session() -> Any:
    """The session of this Train V1 worker or Tune trial, or None."""
    return RAY.find(f"{_SESSION}:get_session")()


def v1_session_function(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = RAY.find(f"{_SESSION}:{name}")
    return function


def in_v2_worker() -> bool:
    if _V2_UTILITIES not in sys.modules:
        RAY.require_module(_V2_UTILITIES, _COMPLETE_SINCE)
        return False
    return bool(RAY.find(f"{_V2_UTILITIES}:_in_ray_train_worker")())


def use_v1_functions() -> None:
    """Make the functions of `ray.train` those of Train V1, for the life of this process."""
    import ray.train
    from ray.train import context

    ray.train.get_context = context.get_context
    if "ray.train.torch" not in sys.modules:
        return
    v1 = sys.modules["ray.train.torch.train_loop_utils"]
    # A training function that imported one of these by name looks it up in V2's module.
    for holder in ("ray.train.torch", "ray.train.v2.torch.train_loop_utils"):
        for name in sys.modules["ray.train.torch"].__all__:
            if holder in sys.modules and name.islower() and hasattr(v1, name):
                setattr(sys.modules[holder], name, getattr(v1, name))


def leave_placement_group() -> Callable[[], None]:
    """Let this process's tasks run anywhere, until the function that is returned is called.

    A trial's tasks are confined to its placement group, which the workers fill. Ray Data lets its
    maps out, but not its shuffles, and fitting a preprocessor is one.
    """
    worker = RAY.find("ray._private.worker:Worker")
    name = "should_capture_child_tasks_in_placement_group"
    RAY.require(worker, name)
    confined = getattr(worker, name)
    setattr(worker, name, False)
    return lambda: setattr(worker, name, confined)


def storage_is_shared(storage: Any) -> bool:
    """Whether this node sees the experiment's folder."""
    RAY.require(storage, "_check_validation_file")
    try:
        storage._check_validation_file()
    except RuntimeError:
        return False
    return True


def training_result(checkpoint: ray.train.Checkpoint | None, metrics: dict[str, Any]) -> Any:
    return RAY.find(f"{_SESSION}:_TrainingResult")(checkpoint, metrics)


def trainable_storage(trainable: Trainable) -> Any:
    RAY.require(trainable, "_storage")
    return trainable._storage


def trial_checkpoints(
    analysis: ExperimentAnalysis, trial: Trial, metric: str | None
) -> list[tuple[Any, Any]]:
    RAY.require(analysis, "_get_trial_checkpoints_with_metric")
    return list(analysis._get_trial_checkpoints_with_metric(trial, metric))


def is_trainer_run(run_arguments: dict[str, Any]) -> bool:
    """Whether these arguments of `tune.run` come from a trainer's `fit`."""
    if "_entrypoint" not in inspect.signature(RAY.find("ray.tune.tune:run")).parameters:
        RAY.lacks("argument _entrypoint of ray.tune.run", _COMPLETE_SINCE)
    return getattr(run_arguments.get("_entrypoint"), "name", None) == "TRAINER"


def end_interrupted_run(error: BaseException) -> None:
    """Save and release what `tune.run` holds, which it does itself only after an Exception."""
    controller_class = RAY.find("ray.tune.execution.tune_controller:TuneController")
    for frame, _ in traceback.walk_tb(error.__traceback__):
        controller = frame.f_locals.get("runner")
        if isinstance(controller, controller_class):
            try:
                controller.checkpoint(force=True, wait=True)
            finally:
                controller.cleanup()
            return


def skip_progress_bar_warning() -> None:
    """Ray Data warns in each process that its progress bars are off, unless it already has."""
    from ray.util.debug import log_once

    log_once(PROGRESS_WARNING_KEY)


def with_own_context(dataset: Dataset) -> Dataset:
    return type(dataset).copy(dataset, _deep_copy=True)


def predictor_batch_format(predictor_cls: Any) -> str:
    """Also for a subclass of Ray's own Predictor, on a release that still has that."""
    choose = getattr(predictor_cls, "batch_format", None) or predictor_cls._batch_format_to_use
    chosen = choose()
    return str(getattr(chosen, "value", chosen))


def lacks_base_state(preprocessor: Preprocessor) -> bool:
    name = "_stat_computation_plan"
    if hasattr(preprocessor, name):
        return False
    code = getattr(RAY.find("ray.data.preprocessor:Preprocessor.__init__"), "__code__", None)
    if not code or name not in code.co_names:
        RAY.lacks(f"Preprocessor.{name}", since=(2, 61))
    return True


class V1Trainer:
    """Goes before one of Train V1's trainers among a class's bases, and opens it to us."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        # Ray would simply not call an override whose name it has changed.
        overridden = ("_log_v2_deprecation_warnings", "_backend_executor_cls", "_propagate_results")
        base = RAY.find("ray.train.data_parallel_trainer:DataParallelTrainer")
        RAY.require(base, *overridden, since=_COMPLETE_SINCE)
        super().__init__(*args, **kwargs)

    def _log_v2_deprecation_warnings(self) -> None:
        """Ray's version refuses to go on while V2 is enabled."""

    def _backend_executor_cls(self, **arguments: object) -> Any:
        executor = RAY.find("ray.train._internal.backend_executor:BackendExecutor")(**arguments)
        start = executor.start

        def start_workers() -> None:
            start(initialization_hook=self.worker_setup())
            # The workers are in the group now, and what is left to run is the datasets.
            self._rejoin_placement_group = leave_placement_group()

        executor.start = start_workers
        return executor

    def training_loop(self) -> None:
        self._rejoin_placement_group = lambda: None
        try:
            super().training_loop()  # type: ignore[misc]
        finally:
            self._rejoin_placement_group()

    def worker_setup(self) -> Callable[[], None]:
        """A function that each worker runs before anything of the user's is unpickled."""
        raise NotImplementedError

    def _propagate_results(self, results: list[Any]) -> None:
        # Ray's version builds a plain Checkpoint here, which would lose the old methods.
        session, metrics = v1_session(), results[0].metrics
        checkpoint = next((each.checkpoint for each in results if each.checkpoint), None)
        RAY.require(session, "_report_training_result")
        if checkpoint is not None:
            RAY.require(session.storage, "_update_checkpoint_index")
            session.storage._update_checkpoint_index(metrics)
        session._report_training_result(training_result(checkpoint, metrics))


def make_unfittable(cls: Any) -> Any:
    """A class decorator for a Preprocessor that learns nothing from data."""
    RAY.require(cls, "_is_fittable")
    cls._is_fittable = False
    return cls


def handle_checkpoint_config(cls: Any) -> Any:
    """A class decorator for a trainer that obeys `checkpoint_frequency` and `checkpoint_at_end`."""
    RAY.require(cls, "_handles_checkpoint_freq", "_handles_checkpoint_at_end")
    cls._handles_checkpoint_freq = cls._handles_checkpoint_at_end = True
    return cls
