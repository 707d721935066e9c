"""What `Result` and `ExperimentAnalysis` once offered."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glue_ray_magics.legacy import notice, ray_private

if TYPE_CHECKING:
    import ray.train
    from ray.train import Result
    from ray.tune import ExperimentAnalysis
    from ray.tune.experiment import Trial


def _log_dir(result: Result) -> Path:
    return Path(result.path)


log_dir = property(_log_dir)


def get_best_logdir(
    analysis: ExperimentAnalysis,
    metric: str | None = None,
    mode: str | None = None,
    scope: str = "last",
) -> str | None:
    trial = analysis.get_best_trial(metric, mode, scope)
    return None if trial is None else str(trial.path)


best_logdir = property(get_best_logdir)


def get_trial_checkpoints_paths(
    analysis: ExperimentAnalysis, trial: Trial | str, metric: str | None = None
) -> list[tuple[str, Any]]:
    found = ray_private.trial_checkpoints(analysis, _trial(analysis, trial), metric)
    return [(checkpoint.path, value) for checkpoint, value in found]


def fetch_trial_dataframes(analysis: ExperimentAnalysis) -> dict[str, Any]:
    frames = analysis.trial_dataframes
    return {trial.path: frames[trial.trial_id] for trial in analysis.trials}


def get_best_checkpoint(
    original: Callable[..., Any],
    analysis: ExperimentAnalysis,
    /,
    trial: Trial | str,
    *args: object,
    **kwargs: object,
) -> ray.train.Checkpoint | str | None:
    return_path = kwargs.pop("return_path", False)
    if return_path or isinstance(trial, str):
        notice.note_use("ExperimentAnalysis.get_best_checkpoint with paths")
    checkpoint = original(analysis, _trial(analysis, trial), *args, **kwargs)
    return checkpoint.path if return_path and checkpoint is not None else checkpoint


def _trial(analysis: ExperimentAnalysis, trial_or_folder: Trial | str) -> Trial:
    if not isinstance(trial_or_folder, str):
        return trial_or_folder
    for trial in analysis.trials:
        if Path(trial.path) == Path(trial_or_folder):
            return trial
    raise ValueError(f"No trial of this experiment is in {trial_or_folder}.")
