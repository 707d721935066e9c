"""Why a step cannot be divided, in words for the user."""

from __future__ import annotations

import re
from typing import Any

import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import ancestry, layers_within
from glue_ray_magics.train.errors import DataError
from glue_ray_magics.train.keras.divided.losses import is_from_keras
from glue_ray_magics.train.keras.fitting.orders import Kind
from glue_ray_magics.train.keras.fitting.rows import Batch
from glue_ray_magics.train.keras.fitting.step import Step, method_of

_VERBS = {Kind.TRAIN: "trains", Kind.TEST: "is evaluated", Kind.PREDICT: "predicts"}
_LONGEST = 120
STATIC_ROWS = "its code reads the batch's size as x.shape[0], not as tf.shape(x)[0]"
_PREAMBLES = ("[[", "File", "in user code", "Exception encountered")


class DifferentModelsError(Exception):
    """The ranks' steps use variables of different shapes."""


def notice(model: Any, kind: Kind, cause: str, step: int = 1) -> str:
    if step > 1:
        return (
            f"From step {step} on, {model.name} {_VERBS[kind]} on rank 0 alone: {cause}. Steps "
            "since the last check may differ from one process's; --workers 1 is exact throughout."
        )
    return f"{model.name} {_VERBS[kind]} on rank 0 alone, which is exact but no faster: {cause}."


def before_tracing(model: Any, batch: Batch) -> str | None:
    if model.run_eagerly or tf.config.functions_run_eagerly():
        return "it runs eagerly, and only a traced step can be checked"
    if batch.layouts is None:
        return "its batches hold values that do not have one entry for each row"
    return None


def after_tracing(step: Step) -> str | None:
    operation = step.unrepeatable_operation
    return operation and f"its random numbers from {operation} cannot be shared out by row"


def _stateful(model: Any) -> str | None:
    layers = layers_within(model)[::-1]  # In Keras 2, a model is as stateful as its layers.
    name = next((layer.name for layer in layers if getattr(layer, "stateful", False)), None)
    return name and f"the stateful layer {name} needs every row of the batch"


def of_error(model: Any, error: BaseException) -> str:
    if isinstance(error, DifferentModelsError):
        return "the ranks have built different models"
    message = re.sub(r"\x1b\[\d*m", "", str(getattr(error, "message", error)))
    lines = [line.strip() for line in message.splitlines()]
    # TensorFlow puts the stack first, and the cause after it.
    is_from_graph = isinstance(error, tf.errors.OpError)
    said = [line for line in lines if line and not line.startswith(_PREAMBLES)]
    text = said[-is_from_graph][:_LONGEST] if said else ""
    return _stateful(model) or (
        f"it fails on part of a batch, as with a fixed batch size ({type(error).__name__}: {text})"
    )


def of_difference(model: Any, kind: Kind, difference: str) -> str:
    suspects = [layer.name for layer in layers_within(model)[1:] if _is_own(layer)]
    if not is_from_keras(method_of(model, kind)):
        where = f"its {kind.value}_step"
    else:
        where = (
            f"its own layers ({', '.join(suspects[:3])})" if suspects else "its layers or losses"
        )
    return _stateful(model) or (
        f"parts of a batch give other {difference} than the whole, so something in {where} mixes "
        "rows or is not a mean over them"
    )


def _is_own(layer: Any) -> bool:
    return not is_from_keras(type(layer)) or "Lambda" in ancestry(layer)


def has_own_code(model: Any) -> bool:
    return any(map(_is_own, layers_within(model)))


def normalises(model: Any) -> bool:
    return any("BatchNormalization" in "".join(ancestry(each)) for each in layers_within(model))


def cannot_join(cause: str | None) -> DataError:
    return DataError(
        f"This model needs whole batches ({cause}), but the ranks' own rows differ in shape. Pad "
        "them to one shape, or give every rank the same data."
    )
