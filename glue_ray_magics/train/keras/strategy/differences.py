"""What may make a model in a strategy's scope train otherwise than in one process."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import ancestry, layers_within
from glue_ray_magics.train.keras import tf_private
from glue_ray_magics.train.keras.divided.losses import MIX_ROWS, is_from_keras, scores_each_row


def notice(model: Any, callbacks: list[Any]) -> str | None:
    layers = layers_within(model)
    kinds = " ".join(kind for layer in layers for kind in ancestry(layer))
    losses = [getattr(loss, "fn", loss) for loss in tf.nest.flatten(getattr(model, "loss", None))]
    is_masked = "Masking" in kinds or any(getattr(each, "mask_zero", False) for each in layers)
    is_plain = all(
        scores_each_row(loss) or loss is None or (isinstance(loss, str) and loss not in MIX_ROWS)
        for loss in losses
    )
    found = {
        "batch normalisation uses each worker's own rows": "BatchNormalization" in kinds,
        "workers may draw the same noise": any(w in kinds for w in ("Dropout", "Random", "Noise")),
        "the loss is taken over each worker's own rows": is_masked or not is_plain,
        "the gradients of its own step or loss are summed over the workers": not all(
            is_from_keras(getattr(model, name)) for name in ("train_step", "compute_loss")
        ),
        "its own layers and metrics see only each worker's rows": not all(
            is_from_keras(type(each)) for each in [*layers[1:], *_metrics(model)]
        ),
        "its own callbacks run on every rank": any(
            not is_from_keras(type(each)) or "LambdaCallback" in ancestry(each)
            for each in callbacks
        ),
    }
    causes = [cause for cause, applies in found.items() if applies]
    if not causes:
        return None
    return (
        f"This cell uses a strategy, so {model.name} may differ from one process's: "
        f"{'; '.join(causes)}. Without `strategy` and tf.distribute, it would not."
    )


def _metrics(model: Any) -> list[Any]:
    return [each for each in tf_private.compiled_metrics(model) if "Metric" in ancestry(each)]
