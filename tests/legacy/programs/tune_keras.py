"""Keras's two callbacks for Tune."""

import os
import tempfile

import numpy as np
import tensorflow as tf
from ray import tune
from ray.tune.integration.keras import TuneReportCallback, TuneReportCheckpointCallback


def train(config):
    layer = tf.keras.layers.Dense(1, kernel_initializer="zeros", input_shape=(1,))
    model = tf.keras.Sequential([layer])
    model.compile(optimizer=tf.keras.optimizers.SGD(0.1), loss="mse")
    x = np.linspace(0, 1, 8)
    model.fit(x, 2 * x, epochs=2, callbacks=[TuneReportCallback({"error": "loss"})], verbose=0)
    saving = TuneReportCheckpointCallback({"error": "loss"}, filename="model.h5")
    model.fit(x, 2 * x, epochs=1, callbacks=[saving], verbose=0)


def main():
    analysis = tune.run(train, metric="error", mode="min", local_dir=tempfile.mkdtemp())
    with analysis.best_checkpoint.as_directory() as folder:
        model = tf.keras.models.load_model(os.path.join(folder, "model.h5"), compile=False)
    return {
        "errors": analysis.best_dataframe["error"].tolist(),
        "weights": [weights.tolist() for weights in model.get_weights()],
    }
