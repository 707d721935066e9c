"""`BatchPredictor`: a predictor on a pool of actors, over a whole Dataset."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pandas as pd
import ray.data

from glue_ray_magics.legacy import batches, datasets, ray_private
from glue_ray_magics.legacy.checkpoint import Checkpoint
from glue_ray_magics.legacy.pipeline import DatasetPipeline, window
from glue_ray_magics.legacy.predictors import FunctionPredictor, Predictor

if TYPE_CHECKING:
    from ray.data import Dataset, Preprocessor

    from glue_ray_magics.legacy.batches import Batch


class BatchPredictor:
    """Users' programs get this as `ray.train.batch_predictor.BatchPredictor`."""

    def __init__(
        self,
        checkpoint: ray.train.Checkpoint,
        predictor_cls: type[Predictor],
        **predictor_kwargs: object,
    ) -> None:
        if checkpoint is None:
            raise ValueError(
                "BatchPredictor was given no checkpoint. A result has one only if its training "
                "function reported one, with session.report(checkpoint=) or a Keras callback."
            )
        # In memory, since the actors may be on nodes that do not see its folder.
        self._checkpoint = Checkpoint.adopt(checkpoint).in_memory()
        self._predictor_cls = predictor_cls
        self._predictor_kwargs = predictor_kwargs

    @classmethod
    def from_checkpoint(
        cls, checkpoint: ray.train.Checkpoint, predictor_cls: type[Predictor], **kwargs: object
    ) -> BatchPredictor:
        return cls(checkpoint, predictor_cls, **kwargs)

    @classmethod
    def from_pandas_udf(cls, pandas_udf: Callable[..., pd.DataFrame]) -> BatchPredictor:
        return cls(Checkpoint.from_dict({"function": pandas_udf}), FunctionPredictor)

    def get_preprocessor(self) -> Preprocessor | None:
        return self._checkpoint.get_preprocessor()

    def set_preprocessor(self, preprocessor: Preprocessor | None) -> None:
        self._checkpoint.set_preprocessor(preprocessor)

    def predict(
        self,
        data: Dataset | DatasetPipeline,
        *,
        feature_columns: list[str] | None = None,
        keep_columns: list[str] | None = None,
        batch_size: int = batches.OLD_DEFAULT_SIZE,
        min_scoring_workers: int = 1,
        max_scoring_workers: int | None = None,
        num_cpus_per_worker: float | None = None,
        num_gpus_per_worker: float | None = None,
        separate_gpu_stage: bool = True,
        ray_remote_args: dict[str, Any] | None = None,
        **predict_kwargs: object,
    ) -> Dataset | DatasetPipeline:
        """Predictions for the rows of `data`, in their order.

        `feature_columns` and `keep_columns` name columns of the preprocessed data, as in Ray 2.4.
        Where they are not among those, they name columns of `data`, as in Ray 2.0.
        """
        if not isinstance(data, (ray.data.Dataset, DatasetPipeline)):
            raise TypeError(
                f"BatchPredictor.predict takes a Dataset, not {type(data).__name__}. "
                "Make one with ray.data.from_pandas or ray.data.from_numpy."
            )
        gpus = num_gpus_per_worker or 0
        cpus = (0 if gpus else 1) if num_cpus_per_worker is None else num_cpus_per_worker
        options = dict(self._predictor_kwargs)
        if gpus and "use_gpu" in inspect.signature(self._predictor_cls.from_checkpoint).parameters:
            options.setdefault("use_gpu", True)
        # One copy in the object store serves every actor.
        model = ray.put((self._predictor_cls, self._checkpoint, options))
        pool = ray.data.ActorPoolStrategy(
            min_size=min_scoring_workers, max_size=max_scoring_workers
        )
        features, kept = _names(feature_columns), _names(keep_columns)

        def score(dataset: Dataset) -> Dataset:
            dataset = datasets.with_old_defaults(dataset)
            preprocessor = self.get_preprocessor()
            in_actor = preprocessor is not None and _needs_raw_columns(
                dataset, preprocessor, features, kept
            )
            if preprocessor is not None and not in_actor:
                dataset = preprocessor.transform(dataset)
            return dataset.map_batches(
                Predict,
                fn_constructor_args=([model], in_actor, features, kept, predict_kwargs),
                batch_format=ray_private.predictor_batch_format(self._predictor_cls),
                batch_size=batch_size,
                zero_copy_batch=False,
                compute=pool,
                **{**(ray_remote_args or {}), "num_cpus": cpus, "num_gpus": gpus},
            )

        if isinstance(data, DatasetPipeline):
            return data.foreach_window(score)
        # Once, or each `show` and `count` would start the actors and load the model again.
        return score(data).materialize()

    def predict_pipelined(
        self,
        data: Dataset | DatasetPipeline,
        *,
        blocks_per_window: int | None = None,
        bytes_per_window: int | None = None,
        **options: Any,
    ) -> DatasetPipeline:
        """Like `predict`, but the predictions are made as they are read, and not kept."""
        return self.predict(window(data), **options)

    def __repr__(self) -> str:
        name = self._predictor_cls.__name__
        return f"BatchPredictor(checkpoint={self._checkpoint}, predictor_cls={name})"


def _names(columns: list[str] | str | None) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or ())


def _needs_raw_columns(
    dataset: Dataset, preprocessor: Preprocessor, features: list[str], kept: list[str]
) -> bool:
    """Whether a column that was asked for is one that the preprocessor takes away."""
    asked = {*features, *kept}
    if not asked:
        return False
    for row in dataset.limit(1).iter_batches(batch_format="pandas"):
        if asked <= set(row):
            return not asked <= set(batches.to_pandas(preprocessor.transform_batch(row)))
    return False


class Predict:
    """One actor of the pool. Ray Data shows this name in its progress."""

    def __init__(
        self,
        model: list[Any],
        preprocess: bool,
        features: list[str],
        kept: list[str],
        predict_kwargs: dict[str, Any],
    ) -> None:
        self._model = model[0]
        self._preprocess = preprocess
        self._features = features
        self._kept = kept
        self._predict_kwargs = predict_kwargs

    @functools.cached_property
    def _predictor(self) -> Predictor:
        """Made at the first batch: a spare actor may still be starting when the model is freed."""
        predictor_cls, checkpoint, options = ray.get(self._model)
        predictor: Predictor = predictor_cls.from_checkpoint(checkpoint, **options)
        predictor.set_preprocessor(checkpoint.get_preprocessor() if self._preprocess else None)
        return predictor

    def __call__(self, batch: Batch) -> Batch:
        if missing := [name for name in self._features + self._kept if name not in batch]:
            raise ValueError(f"The data has no column {missing[0]!r}; it has {list(batch)}.")
        features = batch
        if isinstance(batch, pd.DataFrame):
            batch = batch.reset_index(drop=True)
            features = batch[self._features or list(batch)]
        elif self._features:
            features = {name: batch[name] for name in self._features}
        output = self._predictor.predict(features, **self._predict_kwargs)
        if not hasattr(output, "keys"):
            output = {batches.TENSOR_COLUMN: output}
        for name in self._kept:
            output[name] = batch[name]
        return output
