"""What TFTrainer and TFEstimator share: a model on the driver, and workers that outlive a death.

The model lives in a namespace of the engine's own, and the work is written as cells. So new
workers get the model of the last finished epoch the way that `%%distributed` ones do.
"""

from __future__ import annotations

import os
import weakref
from typing import Any, Callable

from glue_ray_magics.keras_state.models import is_keras_model
from glue_ray_magics.keras_state.optimizer_weights import offer_get_weights
from glue_ray_magics.train.checkpoint import Checkpoint
from glue_ray_magics.train.core.packing import Packer
from glue_ray_magics.train.driver.placement import Shape
from glue_ray_magics.train.driver.runner import Runner
from glue_ray_magics.train.driver.screen import Screen
from glue_ray_magics.train.errors import TrainingError, WorkerDiedError
from glue_ray_magics.train.frameworks import FRAMEWORKS

DEFAULT_MAX_RESTARTS = 3


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise TrainingError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


class Engine:
    """The model and the workers of one `TFTrainer` or `TFEstimator`."""

    def __init__(self, workers: int, cpus: int | None, use_gpu: bool, max_restarts: int) -> None:
        cpus = None if cpus is None else check_count("num_cpus_per_worker", cpus)
        self._shape = Shape(workers, cpus, int(use_gpu))
        for framework in FRAMEWORKS if use_gpu else ():
            framework.share_gpus()
        self._max_restarts = check_count("max_restarts", max_restarts, least=0)
        self.names: dict[str, Any] = {}
        self._runner = Runner(self.names, quiet=True)
        # The workers hold each other's handles, so Ray would never end them by itself.
        weakref.finalize(self, self._runner.stop).atexit = False
        self.epoch = 0  # how many have been finished, in all

    @property
    def model(self) -> Any:
        return self.names["model"]

    def run(self, source: str, before_each: Callable[[], None] = lambda: None) -> Any:
        """Run a cell; if a worker dies, run it again on new ones."""
        restarts = 0
        while True:
            before_each()
            try:
                return self._runner.run(source, self._shape, bring_back={"model"})
            except WorkerDiedError as error:
                restarts += 1
                if restarts > self._max_restarts:
                    raise WorkerDiedError(
                        f"{error} Gave up after {self._max_restarts} restarts (max_restarts). "
                        "get_model() and save() have the last finished epoch."
                    ) from None
                Screen().notice(
                    f"{error} Resuming on new workers ({restarts}/{self._max_restarts})."
                )

    def fit(self, setup: str, options: dict[str, Any]) -> list[dict[str, float]]:
        """Each epoch's logs. `setup` assigns `inputs`: the arguments of `fit` that hold data."""
        first = options.get("initial_epoch", self.epoch)
        last = options.get("epochs", 1) + (0 if "initial_epoch" in options else first)
        history: list[dict[str, float]] = []

        def catch_up() -> None:
            history.extend(progress.logs for progress in self._runner.take_finished_epochs())
            self.epoch = first + len(history)
            self.names["options"] = {**options, "initial_epoch": self.epoch, "epochs": last}

        self._runner.take_finished_epochs()
        try:
            self.run(f"{setup}\n_ = model.fit(**{{**inputs, **options}})", catch_up)
        finally:
            catch_up()
        return history

    def evaluate(self, setup: str, options: dict[str, Any]) -> dict[str, float]:
        self.names["options"] = {"verbose": 0, **options, "return_dict": True}
        return dict(self.run(f"{setup}\nmodel.evaluate(**{{**inputs, **options}})"))

    def copy_of_model(self) -> Any:
        model = Packer({}, FRAMEWORKS).copy(self.model)
        offer_get_weights(model)
        return model

    def save(self, path: str | os.PathLike[str]) -> str:
        Checkpoint.of(self.model, self.epoch).write(path)
        return os.fspath(path)

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.apply_to(self.model)
        self.epoch = checkpoint.epoch

    def shutdown(self) -> None:
        self._runner.stop()


def checked_model(model: Any) -> Any:
    if not is_keras_model(model):
        raise TrainingError(
            f"model_creator must return a Keras model, not a {type(model).__name__}."
        )
    if getattr(model, "optimizer", None) is None:
        raise TrainingError("model_creator must compile the model that it returns.")
    return model
