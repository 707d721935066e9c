"""`TFTrainer`, with the interface of the class of that name in Ray SGD."""

from __future__ import annotations

import os
from typing import Any, Callable

from glue_ray_magics.keras_state.keras_private import is_tf_dataset
from glue_ray_magics.train.checkpoint import Checkpoint
from glue_ray_magics.train.errors import DataError, TrainingError
from glue_ray_magics.train.trainer_engine import (
    DEFAULT_MAX_RESTARTS,
    Engine,
    check_count,
    checked_model,
)

_Creator = Callable[[dict[str, Any]], Any]
# The data is made once on each group of workers, and stays there.
_DATA = "if 'data' not in globals():\n    data = data_creator(config)\n"


class TFTrainer:
    """Trains a Keras model on `num_replicas` Ray workers, which start at first use.

    Args:
        model_creator: Takes `config` and returns a compiled model. Runs on the workers.
        data_creator: Takes `config` and returns the training data and the validation data (or
            None), each a batched `tf.data` pipeline or a tuple of arrays. Runs on the workers.
        config: Passed to both. Its `fit_config` and `evaluate_config` hold keyword arguments for
            `model.fit` and `model.evaluate`, and its `batch_size` applies to arrays.
        num_replicas: The number of workers.
        num_cpus_per_worker: TensorFlow's threads on each; by default, its share of its node.
        use_gpu: Whether each worker gets a GPU.
        verbose: Whether `train` shows its progress.
        max_restarts: How often one call may replace its workers after a death.
    """

    def __init__(
        self,
        model_creator: _Creator,
        data_creator: _Creator,
        config: dict[str, Any] | None = None,
        num_replicas: int = 1,
        num_cpus_per_worker: int | None = None,
        use_gpu: bool = False,
        verbose: bool = False,
        max_restarts: int = DEFAULT_MAX_RESTARTS,
    ) -> None:
        for name, creator in (("model_creator", model_creator), ("data_creator", data_creator)):
            if not callable(creator):
                raise TrainingError(f"{name} must be a function that takes the config.")
        self.config = {} if config is None else config
        self._verbose = verbose
        workers = check_count("num_replicas", num_replicas)
        self._engine = Engine(workers, num_cpus_per_worker, use_gpu, max_restarts)
        self._engine.names.update(
            model_creator=model_creator,
            data_creator=data_creator,
            config=self.config,
            checked_model=checked_model,
            inputs_from=_inputs_from,
        )

    def train(self) -> dict[str, float]:
        """Train for one more epoch, or for `fit_config["epochs"]`. Returns the last one's logs."""
        self._create_model()
        options = {"verbose": int(self._verbose), **self.config.get("fit_config", {})}
        history = self._engine.fit(f"{_DATA}inputs = inputs_from(data, 0, config)", options)
        return {f"train_{name}": value for name, value in (history or [{}])[-1].items()}

    def validate(self) -> dict[str, float]:
        """Evaluate the model on the validation data."""
        self._create_model()
        options = self.config.get("evaluate_config", {})
        logs = self._engine.evaluate(f"{_DATA}inputs = inputs_from(data, 1, config)", options)
        return {f"validation_{name}": value for name, value in logs.items()}

    def get_model(self) -> Any:
        """A copy of the model as it is now, with its optimizer's state."""
        self._create_model()
        return self._engine.copy_of_model()

    def save(self, checkpoint: str | os.PathLike[str]) -> str:
        """Write the weights, the optimizer's state and the epoch to one file. Returns its path."""
        self._create_model()
        return self._engine.save(checkpoint)

    def restore(self, checkpoint: str | os.PathLike[str]) -> None:
        """Go on from a file that `save` wrote, with any number of replicas."""
        saved = Checkpoint.read(checkpoint)
        self._create_model()
        if saved.weights and not self._engine.model.built:
            # Such a model has no weights until it has seen a batch.
            predict = "_ = model.predict(inputs_from(data, 0, config)['x'], steps=1)"
            self._engine.run(f"{_DATA}{predict}")
        self._engine.restore(saved)

    def shutdown(self) -> None:
        """End the workers. The model remains, and a later call starts new ones."""
        self._engine.shutdown()

    def _create_model(self) -> None:
        if "model" not in self._engine.names:
            self._engine.run("model = checked_model(model_creator(config))")
        if "model" not in self._engine.names:
            raise TrainingError(
                "The model holds something that cannot be pickled, such as a lock or an open "
                "file, so it cannot leave the workers. Remove that attribute."
            )


def _inputs_from(data: Any, position: int, config: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `fit` (position 0) or `evaluate` (1), from what data_creator returned."""
    pair = (data, None) if is_tf_dataset(data) else data
    if not isinstance(pair, (tuple, list)) or len(pair) != 2 or hasattr(pair[0], "shape"):
        raise DataError(
            "data_creator must return (training data, validation data or None), each a tf.data "
            "pipeline or a tuple (x, y)."
        )
    chosen = pair[position]
    if chosen is None:
        raise DataError(f"data_creator returned no {('training', 'validation')[position]} data.")
    if not isinstance(chosen, (tuple, list)):
        return {"x": chosen}
    return {
        **dict(zip(("x", "y", "sample_weight"), chosen)),
        "batch_size": config.get("batch_size"),
    }
