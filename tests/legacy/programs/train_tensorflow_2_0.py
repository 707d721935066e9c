"""The names that only Ray 2.0 has: its Keras callback, and functions of `ray.train`."""

import tempfile

import numpy as np
import pandas as pd
import ray
import tensorflow as tf
from ray import train
from ray.air import RunConfig, ScalingConfig
from ray.air.callbacks.keras import Callback
from ray.train.batch_predictor import BatchPredictor
from ray.train.tensorflow import TensorflowPredictor, TensorflowTrainer


def build_model():
    layer = tf.keras.layers.Dense(1, kernel_initializer="zeros", input_shape=(1,))
    return tf.keras.Sequential([layer])


def train_model():
    shard = train.get_dataset_shard("train")
    frame = shard.to_pandas()
    model = build_model()
    model.compile(optimizer=tf.keras.optimizers.SGD(0.1), loss="mse")
    callback = Callback({"error": "loss"}, frequency=2)
    size = shard.count() * train.world_size() + train.world_rank()
    x, y = frame["x"].to_numpy("float32"), frame["y"].to_numpy("float32")
    model.fit(x, y, batch_size=size, epochs=4, callbacks=[callback], verbose=0)


def main():
    x = np.linspace(0, 1, 8)
    result = TensorflowTrainer(
        train_model,
        scaling_config=ScalingConfig(num_workers=1),
        run_config=RunConfig(local_dir=tempfile.mkdtemp()),
        datasets={"train": ray.data.from_pandas(pd.DataFrame({"x": x, "y": 2 * x}))},
    ).fit()
    predictor = BatchPredictor.from_checkpoint(
        result.checkpoint, TensorflowPredictor, model_definition=build_model
    )
    scored = predictor.predict(ray.data.from_numpy(np.array([[0.0], [1.0]], np.float32)))
    return {
        "error": result.metrics_dataframe["error"].tolist(),
        "checkpoints": sorted({m["training_iteration"] for _, m in result.best_checkpoints}),
        "weights": [weights.tolist() for weights in result.checkpoint.to_dict()["model"]],
        "dataset": [{k: np.asarray(v).tolist() for k, v in row.items()} for row in scored.take()],
    }
