"""A trainer's state on disk: one NumPy archive with a version, written whole or not at all.

It holds only arrays and JSON, so opening one runs no code, and any later Keras can use it.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from glue_ray_magics.keras_state.keras_private import keras_version_of
from glue_ray_magics.keras_state.models import build_optimizer, optimizer_variables
from glue_ray_magics.train.driver.storage import write_atomically
from glue_ray_magics.train.errors import CheckpointError

FORMAT = 1
_KIND = "glue-ray-magics trainer"


@dataclass
class Checkpoint:
    weights: list[Any]
    optimizer: str  # its class, and the version of Keras, which decide what its state means
    optimizer_state: list[Any]
    learning_rate: float | None  # a callback may have changed it; None under a schedule
    epoch: int

    @classmethod
    def of(cls, model: Any, epoch: int) -> Checkpoint:
        rate = _learning_rate_variable(model)
        return cls(
            model.get_weights(),
            _optimizer_kind(model),
            [variable.numpy() for variable in optimizer_variables(model)],
            None if rate is None else float(rate.numpy()),
            epoch,
        )

    def apply_to(self, model: Any) -> None:
        """Changes nothing unless all of it fits."""
        _check_shapes("weights", self.weights, model.get_weights())
        if self.optimizer != _optimizer_kind(model):
            raise CheckpointError(
                f"The checkpoint holds the state of {self.optimizer}, but this model is compiled "
                f"with {_optimizer_kind(model)}. Use the same optimizer and %keras_version."
            )
        if len(self.optimizer_state) > len(optimizer_variables(model)):
            build_optimizer(model)
        variables = optimizer_variables(model)
        # An optimizer that has taken no step has only its first few variables.
        state = [*self.optimizer_state]
        state += [np.zeros(v.shape, v.numpy().dtype) for v in variables[len(state) :]]
        _check_shapes("optimizer variables", state, variables)
        model.set_weights(self.weights)
        for variable, value in zip(variables, state):
            variable.assign(value)
        rate = _learning_rate_variable(model)
        if rate is not None and self.learning_rate is not None:
            rate.assign(self.learning_rate)

    def write(self, path: str | os.PathLike[str]) -> None:
        arrays: dict[str, Any] = {}
        dtypes = {}
        for group, values in (("weights", self.weights), ("optimizer", self.optimizer_state)):
            for index, value in enumerate(map(np.asarray, values)):
                if value.dtype.kind == "O":  # a vocabulary
                    value, dtypes[f"{group}/{index}"] = value.astype(bytes), "object"
                elif value.dtype.kind == "V":  # bfloat16, which the format cannot name
                    value = value.astype(np.float32)
                arrays[f"{group}/{index}"] = value
        header = {
            "kind": _KIND,
            "format": FORMAT,
            "epoch": self.epoch,
            "optimizer": self.optimizer,
            "learning_rate": self.learning_rate,
            "counts": [len(self.weights), len(self.optimizer_state)],
            "dtypes": dtypes,
        }
        arrays["header"] = np.array(json.dumps(header))
        target = _local_path(path)
        try:
            write_atomically(target, lambda file: np.savez(file, **arrays))
        except OSError as error:
            raise CheckpointError(
                f"Could not save to {target}: {error.strerror}. What was there is unchanged."
            ) from error

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Checkpoint:
        source = _local_path(path)
        try:
            file = source.open("rb")
        except OSError as error:
            raise CheckpointError(f"Could not read {source}: {error.strerror}.") from error
        try:
            with file, np.load(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].item())
                if header["kind"] == _KIND and header["format"] > FORMAT:
                    raise CheckpointError(
                        f"{source} has format {header['format']}, and this release reads up to "
                        f"{FORMAT}. Upgrade glue-ray-magics."
                    )

                def group(name: str, count: int) -> list[Any]:
                    keys = [f"{name}/{index}" for index in range(count)]
                    stored = [(archive[key], header["dtypes"].get(key)) for key in keys]
                    return [array.astype(dtype) if dtype else array for array, dtype in stored]

                weights, state = map(group, ("weights", "optimizer"), header["counts"])
                rate, epoch = header["learning_rate"], header["epoch"]
                return cls(weights, header["optimizer"], state, rate, epoch)
        except CheckpointError:
            raise
        except Exception as error:  # zipfile, NumPy and JSON each have their own ways to fail
            raise CheckpointError(
                f"{source} is damaged, or was not written by a trainer's save(). "
                "Restore from another copy."
            ) from error


def _local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise CheckpointError(f"{path} is a URL. Give a file's path, and copy the file yourself.")
    return Path(os.path.abspath(os.path.expanduser(path)))


def _optimizer_kind(model: Any) -> str:
    return f"{type(model.optimizer).__name__} of Keras {keras_version_of(type(model))}"


def _learning_rate_variable(model: Any) -> Any:
    rate = model.optimizer.learning_rate
    is_scheduled = isinstance(model.optimizer.get_config().get("learning_rate"), dict)
    return rate if hasattr(rate, "assign") and not is_scheduled else None


def _check_shapes(what: str, saved: list[Any], own: list[Any]) -> None:
    if len(saved) != len(own):
        raise CheckpointError(
            f"The checkpoint has {len(saved)} {what} and this model has {len(own)}. "
            "Restore into the kind of model that was saved."
        )
    for index, (theirs, mine) in enumerate(zip(saved, own)):
        is_vocabulary = np.asarray(theirs).dtype == object
        if not is_vocabulary and np.shape(theirs) != tuple(mine.shape):
            raise CheckpointError(
                f"Number {index} of the {what} has shape {np.shape(theirs)} in the checkpoint and "
                f"{tuple(mine.shape)} in this model. Restore into the kind of model that was saved."
            )
