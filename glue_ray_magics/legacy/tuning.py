"""`tune.run` and `Tuner`: their old arguments, and how a run shows in a notebook."""

from __future__ import annotations

import contextlib
import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import ray.air

from glue_ray_magics.common.environ import with_variables
from glue_ray_magics.legacy import configs, notice, ray_private, routing, storage, tune_functions
from glue_ray_magics.legacy.session import OLD_NAME_KEY

if TYPE_CHECKING:
    from ray.tune import ExperimentAnalysis, Tuner
    from ray.tune.experiment import Trial

_old_style_tuners: weakref.WeakSet[Any] = weakref.WeakSet()


def init_tuner(
    original: Callable[..., None], self: Tuner, /, trainable: object = None, **kwargs: Any
) -> None:
    trainable = routing.for_tuner(trainable)
    if configs.is_old_config(kwargs.get("run_config")):
        notice.note_use("ray.air.RunConfig")
        _old_style_tuners.add(self)
    space = kwargs.get("param_space")
    if isinstance(space, dict) and type(space.get("scaling_config")) is ray.air.ScalingConfig:
        # Tune looks for search spaces in dicts only.
        kwargs["param_space"] = {**space, "scaling_config": dict(vars(space["scaling_config"]))}
    if _is_old_trainer(trainable):
        notice.note_use("Tuner(trainer)")
    with _without_migration_warnings(self in _old_style_tuners or _is_old_trainer(trainable)):
        original(self, trainable, **kwargs)


def restore_tuner(
    original: Callable[..., Any], cls: type, /, *args: object, **kwargs: object
) -> Tuner:
    if "overwrite_trainable" in kwargs:
        notice.note_use("Tuner.restore(overwrite_trainable=)")
        kwargs["trainable"] = kwargs.pop("overwrite_trainable")
    trainable = args[1] if len(args) > 1 else kwargs.get("trainable")
    with _without_migration_warnings(_is_old_trainer(trainable)):
        return original(cls, *args, **kwargs)


def fit_tuner(original: Callable[..., Any], self: Tuner, /) -> Any:
    with storage.old_style_runs() if self in _old_style_tuners else contextlib.nullcontext():
        return original(self)


def run(
    original: Callable[..., Any], /, run_or_experiment: object, **kwargs: Any
) -> ExperimentAnalysis:
    with contextlib.ExitStack() as stack:
        old_style = _translate_arguments(kwargs, stack)
        if (
            old_style
            or getattr(run_or_experiment, "old_style", False)
            or tune_functions.takes_checkpoint_dir(run_or_experiment)
        ):
            stack.enter_context(storage.old_style_runs())
        if _in_notebook() and kwargs.get("progress_reporter") is None:
            _show_table(kwargs, stack)
        try:
            return original(run_or_experiment, **kwargs)
        except KeyboardInterrupt as interrupt:
            ray_private.end_interrupted_run(interrupt)
            raise


def process_result(
    original: Callable[..., Any], self: object, /, trial: Trial, result: dict[str, Any]
) -> object:
    if OLD_NAME_KEY in result:
        notice.note_use(result.pop(OLD_NAME_KEY))
    return original(self, trial, result)


def _translate_arguments(kwargs: dict[str, Any], stack: contextlib.ExitStack) -> bool:
    """Put today's arguments in place of removed ones, and say whether there were any."""
    old = []
    path = configs.storage_path(kwargs.pop("local_dir", None), kwargs.get("sync_config"))
    if path is not None:
        old.append("local_dir")
        kwargs["storage_path"] = kwargs.get("storage_path") or path
    if isinstance(kwargs.get("chdir_to_trial_dir"), bool):
        old.append("chdir_to_trial_dir")
        wanted = str(int(kwargs.pop("chdir_to_trial_dir")))
        stack.enter_context(with_variables(RAY_CHDIR_TO_TRIAL_DIR=wanted))
    for name in ("server_port", "trial_executor"):
        if kwargs.pop(name, None) is not None:
            raise TypeError(f"Ray removed tune.run({name}=), with no replacement. Leave it out.")
    if old:
        notice.note_use(f"tune.run({old[0]}=)")
    return bool(old)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _show_table(kwargs: dict[str, Any], stack: contextlib.ExitStack) -> None:
    """Tune's own notebook reporter clears the cell, and with it whatever the user printed."""
    from glue_ray_magics.legacy.trial_table import TrialTable

    stack.enter_context(with_variables(RAY_AIR_NEW_OUTPUT="0"))
    verbose = kwargs.get("verbose")
    if getattr(verbose, "value", verbose) == 0:
        return
    # A trainer's `fit` raises its error, so the table need not repeat it.
    table = TrialTable(show_errors=not ray_private.is_trainer_run(kwargs))
    kwargs.update(progress_reporter=table, verbose=1)
    logger = logging.getLogger("ray.tune")
    stack.callback(logger.setLevel, logger.level)
    logger.setLevel(logging.WARNING)
    controller_logger = logging.getLogger("ray.tune.execution.tune_controller")
    stack.callback(controller_logger.removeFilter, _is_not_trial_failure)
    controller_logger.addFilter(_is_not_trial_failure)


def _is_not_trial_failure(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("Trial task failed")


def _is_old_trainer(trainable: object) -> bool:
    return isinstance(trainable, ray_private.V1Trainer)


@contextlib.contextmanager
def _without_migration_warnings(silent: bool) -> Iterator[None]:
    """Our one line stands for Ray's paragraphs."""
    with (
        with_variables(RAY_TRAIN_ENABLE_V2_MIGRATION_WARNINGS="0")
        if silent
        else contextlib.nullcontext()
    ):
        yield
