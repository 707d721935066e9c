"""Mends how Keras 3 divides losses by the number of replicas, which summed gradients rely on.

It does not divide a loss that is already one number, as a function that ends in `reduce_mean`
gives. And it does divide a loss object that serves as a metric.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

from glue_ray_magics.train.keras import tf_private

_replica = threading.local()


def mend(keras: Any) -> None:
    losses = tf_private.keras_3_loss_module(keras)
    if losses is None:
        return
    divide, reduce = losses.scale_loss_for_distribution, losses.reduce_values
    compute_metrics = keras.Model.compute_metrics

    def divide_unless_a_metric(value: Any) -> Any:
        return value if getattr(_replica, "is_in_metrics", False) else divide(value)

    def reduce_values(
        values: Any, sample_weight: Any = None, reduction: str = "sum_over_batch_size"
    ) -> Any:
        if tuple(values.shape) == () and reduction not in (None, "none", "sum"):
            return divide_unless_a_metric(values)
        return reduce(values, sample_weight, reduction)

    @functools.wraps(compute_metrics)
    def compute_whole_metrics(*args: Any, **kwargs: Any) -> Any:
        _replica.is_in_metrics = True
        try:
            return compute_metrics(*args, **kwargs)
        finally:
            _replica.is_in_metrics = False

    losses.scale_loss_for_distribution, losses.reduce_values = divide_unless_a_metric, reduce_values
    keras.Model.compute_metrics = compute_whole_metrics
