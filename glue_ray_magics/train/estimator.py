"""`TFEstimator`, with the interface of the class of that name in RayDP."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import numpy as np

from glue_ray_magics.keras_state.models import is_keras_model
from glue_ray_magics.train.checkpoint import Checkpoint
from glue_ray_magics.train.columns import describe_columns
from glue_ray_magics.train.core.packing import Packer
from glue_ray_magics.train.data import batches, sources, spark
from glue_ray_magics.train.data.shards import require_columns
from glue_ray_magics.train.errors import DataError, TrainingError
from glue_ray_magics.train.frameworks import FRAMEWORKS
from glue_ray_magics.train.trainer_engine import DEFAULT_MAX_RESTARTS, Engine, check_count

_SAMPLE_ROWS = 2
_EXTRAS = {
    "callbacks",
    "config",
    "evaluate_config",
    "fit_config",
    "get_shard",
    "max_restarts",
    "num_cpus_per_worker",
    "use_gpu",
    "verbose",
}


class TFEstimator:
    """Fits a Keras model to the columns of a Ray dataset, a pandas frame or a Spark frame.

    Args:
        num_workers: The number of Ray workers, which start at first use.
        model: A Keras model with one output. It is copied, with its weights, and left as it is.
        optimizer, loss, metrics: As for `model.compile`.
        feature_columns: One column for each of the model's inputs, or several that make up its
            only input.
        feature_types, feature_shapes: For each feature column, or one for all. By default float32,
            and the shape that the model takes.
        label_column, label_type, label_shape: Likewise, for the label.
        batch_size: The rows in one step, on all workers together.
        num_epochs: How many epochs each `fit` adds.
        shuffle: Whether each epoch takes the rows in a new order.
        extra_config: `callbacks`, `verbose`, `fit_config` and `evaluate_config` for Keras;
            `num_cpus_per_worker`, `use_gpu` and `max_restarts` as for `TFTrainer`.
    """

    def __init__(
        self,
        num_workers: int = 1,
        model: Any = None,
        optimizer: Any = None,
        loss: Any = None,
        metrics: list[Any] | None = None,
        feature_columns: str | list[str] | None = None,
        feature_types: Any = None,
        feature_shapes: Any = None,
        label_column: str | None = None,
        label_type: Any = None,
        label_shape: Any = None,
        batch_size: int = 128,
        num_epochs: int = 1,
        shuffle: bool = True,
        **extra_config: Any,
    ) -> None:
        if not is_keras_model(model):
            raise TrainingError(f"model must be a Keras model, not {type(model).__name__}.")
        if optimizer is None or loss is None or not feature_columns or label_column is None:
            raise TrainingError("optimizer, loss, feature_columns and label_column are all needed.")
        unknown = sorted(extra_config.keys() - _EXTRAS)
        if unknown:
            raise TrainingError(
                f"TFEstimator has no argument {unknown[0]!r}. Its further arguments are "
                f"{', '.join(sorted(_EXTRAS))}."
            )
        self._config = {**extra_config.pop("config", {}), **extra_config}
        self._batch_size = check_count("batch_size", batch_size)
        self._num_epochs = check_count("num_epochs", num_epochs)
        self._shuffle = shuffle
        self._engine = Engine(
            check_count("num_workers", num_workers),
            self._config.get("num_cpus_per_worker"),
            self._config.get("use_gpu", False),
            self._config.get("max_restarts", DEFAULT_MAX_RESTARTS),
        )
        model, optimizer, loss, metrics = Packer({}, FRAMEWORKS).copy(
            (model, optimizer, loss, metrics)
        )
        model.compile(optimizer=optimizer, loss=loss, metrics=metrics)
        self._columns = describe_columns(
            model,
            feature_columns,
            feature_types,
            feature_shapes,
            label_column,
            label_type,
            label_shape,
        )
        self._engine.names.update(model=model, columns=self._columns)

    def fit(self, train_ds: Any, evaluate_ds: Any = None, **fit_config: Any) -> dict[str, Any]:
        """Train for `num_epochs` more. Returns each metric's values, by epoch."""
        options = {
            "epochs": self._num_epochs,
            "shuffle": self._shuffle,
            **{
                name: self._config[name]
                for name in ("callbacks", "verbose")
                if name in self._config
            },
            **self._config.get("fit_config", {}),
            **fit_config,
        }
        with contextlib.ExitStack() as stack:
            setup = self._hand_over(stack, x=train_ds, validation_data=evaluate_ds)
            epochs = self._engine.fit(setup, options)
        names = dict.fromkeys(name for logs in epochs for name in logs)
        return {name: [logs[name] for logs in epochs if name in logs] for name in names}

    def evaluate(self, df: Any, **evaluate_config: Any) -> dict[str, float]:
        """The loss and the metrics on these rows."""
        options = {
            "verbose": self._config.get("verbose", 1),
            **self._config.get("evaluate_config", {}),
        }
        with contextlib.ExitStack() as stack:
            return self._engine.evaluate(
                self._hand_over(stack, x=df), {**options, **evaluate_config}
            )

    def fit_on_spark(
        self,
        train_df: Any,
        evaluate_df: Any = None,
        fs_directory: str | None = None,
        compression: str | None = None,
        **fit_config: Any,
    ) -> dict[str, Any]:
        """`fit`, through Parquet files in `fs_directory`, which a local Spark can do without."""
        with contextlib.ExitStack() as stack:
            train, held_out = (
                None if frame is None else self._from_spark(stack, frame, fs_directory, compression)
                for frame in (train_df, evaluate_df)
            )
            return self.fit(train, held_out, **fit_config)

    def evaluate_on_spark(
        self,
        df: Any,
        fs_directory: str | None = None,
        compression: str | None = None,
        **evaluate_config: Any,
    ) -> dict[str, float]:
        with contextlib.ExitStack() as stack:
            dataset = self._from_spark(stack, df, fs_directory, compression)
            return self.evaluate(dataset, **evaluate_config)

    def get_model(self) -> Any:
        """A copy of the model as it is now, with its optimizer's state."""
        return self._engine.copy_of_model()

    def save(self, file_path: str | os.PathLike[str]) -> str:
        """Write the weights, the optimizer's state and the epoch to one file. Returns its path."""
        return self._engine.save(file_path)

    def restore(self, file_path: str | os.PathLike[str]) -> None:
        """Go on from a file that `save` wrote. No `fit` need come first."""
        saved = Checkpoint.read(file_path)
        if saved.weights and not self._engine.model.built:
            # Such a model has no weights until it has seen a batch.
            blank = {
                column.name: np.full(
                    (1, *(column.shape or ())), "" if column.dtype == "string" else 0
                )
                for column in (*self._columns.features, self._columns.label)
            }
            self._check_against_model(*self._columns(blank))
        self._engine.restore(saved)

    def shutdown(self) -> None:
        """End the workers. The model remains, and a later call starts new ones."""
        self._engine.shutdown()

    def _from_spark(
        self,
        stack: contextlib.ExitStack,
        frame: Any,
        directory: str | None,
        compression: str | None,
    ) -> Any:
        names = self._columns.names
        return stack.enter_context(spark.as_ray_dataset(frame, names, directory, compression))

    def _hand_over(self, stack: contextlib.ExitStack, **tables: Any) -> str:
        """Check each table, and return the code that makes Keras's arguments from them."""
        names = self._engine.names
        given = {key: table for key, table in tables.items() if table is not None or key == "x"}
        names["tables"] = {key: self._checked(stack, table) for key, table in given.items()}
        stack.callback(names.pop, "tables")
        return (
            "inputs = {key: shard(table, convert=columns, batch_size="
            f"{self._batch_size}) for key, table in tables.items()}}"
        )

    def _checked(self, stack: contextlib.ExitStack, table: Any) -> Any:
        """The table's needed columns, once its first rows have been seen to fit the model."""
        if spark.is_spark_frame(table):
            table = self._from_spark(stack, table, None, None)
        if sources.is_ray_dataset(table):
            first = table.limit(_SAMPLE_ROWS).iter_batches(batch_size=None, batch_format="numpy")
            sample = next((block for block in first if len(next(iter(block.values()), ()))), None)
        elif batches.is_frame(table):
            require_columns(self._columns.names, list(table.columns))
            table = table[self._columns.names]
            sample = sources.columns_of(table) if len(table) else None
        else:
            raise DataError(
                "The data must be a Ray dataset, a pandas DataFrame or a Spark DataFrame, not "
                f"{type(table).__name__}."
            )
        if sample is None:
            raise DataError("The data has no rows.")
        self._check_against_model(*batches.take(self._columns(sample), slice(_SAMPLE_ROWS)))
        return table

    def _check_against_model(self, x: Any, y: Any) -> None:
        import tensorflow as tf

        model, label = self._engine.model, self._columns.label.name
        try:
            output = model(batches.each(tf.convert_to_tensor, x))
        except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
            shapes = batches.each(lambda array: array.shape[1:], x)
            raise DataError(f"The model cannot take features of shape {shapes}: {error}") from None
        outputs = tf.nest.flatten(output)
        if len(outputs) != 1:
            raise DataError(f"TFEstimator needs a model with one output, not {len(outputs)}.")
        wanted, found = tuple(outputs[0].shape[1:]), y.shape[1:]
        loss = str(getattr(model.loss, "name", getattr(model.loss, "__name__", model.loss))).lower()
        is_keras_loss = isinstance(model.loss, str) or "keras" in model.loss.__module__
        if "sparse" in loss:
            wanted = wanted[:-1]
        # Keras would broadcast the one against the other, and train on nonsense.
        if is_keras_loss and _squeezed(wanted) != _squeezed(found):
            raise DataError(
                f"The label column {label!r} has rows of shape {found}, but the loss {loss} needs "
                f"{wanted} for this model. Set label_shape, or change the last layer or the loss."
            )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
