"""The old `XGBoostTrainer`, which took parameters and a label, and no training function."""

from __future__ import annotations

import functools
from typing import Any

import xgboost
from ray.train.xgboost.config import XGBoostConfig

from glue_ray_magics.legacy import batches, ray_private, session
from glue_ray_magics.legacy.ingest import Ingest
from glue_ray_magics.legacy.model_checkpoints import XGBoostCheckpoint
from glue_ray_magics.legacy.trainers import DataParallelTrainer

_TRAINER_ARGUMENTS = ("scaling_config", "run_config", "preprocessor", "resume_from_checkpoint")
# Arguments of DMatrix that `dmatrix_params` gave as the names of columns.
_COLUMN_PARAMETERS = ("weight", "base_margin", "qid", "label_lower_bound", "label_upper_bound")


@ray_private.handle_checkpoint_config
class XGBoostTrainer(DataParallelTrainer):
    """What `routing` makes of an old-style call to Ray's class of this name."""

    def __init__(
        self,
        train_loop_per_worker: Any = None,
        *,
        datasets: dict[str, Any] | None = None,
        label_column: str | None = None,
        params: dict[str, Any] | None = None,
        dmatrix_params: dict[str, dict[str, Any]] | None = None,
        xgboost_config: XGBoostConfig | None = None,
        **arguments: Any,
    ) -> None:
        """Arguments that a trainer does not know go to `xgboost.train`."""
        common = {"datasets": datasets, "backend_config": xgboost_config or XGBoostConfig()}
        self._has_own_loop = train_loop_per_worker is not None
        if self._has_own_loop:
            super().__init__(train_loop_per_worker, **common, **arguments)
            return
        names = list(datasets or ())
        if label_column is None:
            raise TypeError("XGBoostTrainer needs `label_column`, or a training function.")
        for name in ("train", *(dmatrix_params or ())):
            if name not in names:
                raise KeyError(f"`datasets` has no {name!r}; it has {names}.")
        self.label_column, self.params = label_column, params or {}
        common.update(
            {name: arguments.pop(name) for name in _TRAINER_ARGUMENTS if name in arguments}
        )
        saving = getattr(common.get("run_config"), "checkpoint_config", None)
        frequency = getattr(saving, "checkpoint_frequency", 0)
        train = functools.partial(
            _train,
            params=self.params,
            label_column=label_column,
            dmatrix_params={name: (dmatrix_params or {}).get(name, {}) for name in names},
            options=arguments,
            frequency=frequency if isinstance(frequency, int) else 0,
            at_end=getattr(saving, "checkpoint_at_end", None) is not False,
        )
        super().__init__(train, **common)

    def _plan_ingest(self, dataset_config: Any, datasets: dict[str, Any]) -> Ingest:
        return Ingest(dataset_config, list(datasets), split_all=not self._has_own_loop)


def _train(
    *,
    params: dict[str, Any],
    label_column: str,
    dmatrix_params: dict[str, dict[str, Any]],
    options: dict[str, Any],
    frequency: int,
    at_end: bool,
) -> None:
    matrices = {name: _matrix(name, label_column, given) for name, given in dmatrix_params.items()}
    saved = session.get_checkpoint()
    resumed = None if saved is None else XGBoostCheckpoint.from_checkpoint(saved)
    reporter = _Reporter(frequency)
    cpus = session.get_trial_resources().bundles[-1].get("CPU", 1)
    booster = xgboost.train(
        # XGBoost would otherwise start a thread for each of the machine's cores, in each worker.
        params
        if params.keys() & {"nthread", "n_jobs"}
        else {**params, "nthread": max(1, int(cpus))},
        matrices["train"],
        evals=[(matrix, name) for name, matrix in matrices.items()],
        xgb_model=None if resumed is None else resumed.get_model(),
        **{
            "verbose_eval": False,
            **options,
            "callbacks": [*options.get("callbacks", ()), reporter],
        },
    )
    if at_end:
        session.report(reporter.metrics, checkpoint=XGBoostCheckpoint.from_model(booster))


def _matrix(name: str, label_column: str, parameters: dict[str, Any]) -> xgboost.DMatrix:
    frame = batches.plain_frame(session.get_dataset_shard(name).to_pandas())
    if label_column not in frame:
        raise KeyError(f"Dataset {name!r} has no column {label_column!r}; it has {list(frame)}.")
    parameters = {key: value for key, value in parameters.items() if key != "distributed"}
    frame = frame.drop(columns=parameters.pop("ignore", []))
    for key in _COLUMN_PARAMETERS:
        if isinstance(parameters.get(key), str):
            parameters[key] = frame.pop(parameters[key])
    label = frame.pop(label_column)
    return xgboost.DMatrix(frame, label=label, **parameters)


class _Reporter(xgboost.callback.TrainingCallback):  # type: ignore[misc]
    """XGBoost calls it after each round, and it reports that round to Ray Train."""

    def __init__(self, frequency: int) -> None:
        super().__init__()
        self._frequency = frequency
        self.metrics: dict[str, float] = {}

    def after_iteration(
        self, model: xgboost.Booster, epoch: int, evals_log: dict[str, dict[str, list[float]]]
    ) -> bool:
        self.metrics = {
            f"{dataset}-{metric}": values[-1]
            for dataset, metrics in evals_log.items()
            for metric, values in metrics.items()
        }
        due = self._frequency > 0 and (epoch + 1) % self._frequency == 0
        session.report(
            self.metrics, checkpoint=XGBoostCheckpoint.from_model(model) if due else None
        )
        return False
