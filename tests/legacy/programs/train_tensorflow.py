"""TensorflowTrainer with Ray 2.4's Keras callback, then both predictors."""

import tempfile

import numpy as np
import pandas as pd
import ray
import tensorflow as tf
from ray.air import Checkpoint, RunConfig, ScalingConfig, session
from ray.air.integrations.keras import ReportCheckpointCallback
from ray.data.preprocessors import Concatenator
from ray.train.batch_predictor import BatchPredictor
from ray.train.tensorflow import TensorflowCheckpoint, TensorflowPredictor, TensorflowTrainer


def build_model():
    layer = tf.keras.layers.Dense(1, kernel_initializer="zeros", input_shape=(2,))
    return tf.keras.Sequential([layer])


def train():
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = build_model()
        model.compile(optimizer=tf.keras.optimizers.SGD(0.1), loss="mse")
    for _ in range(3):
        # One batch holds a worker's whole share, so the order of rows does not matter.
        data = session.get_dataset_shard("train").to_tf("x", "y", batch_size=64)
        model.fit(data, callbacks=[ReportCheckpointCallback()], verbose=0)


def main():
    a = np.linspace(0, 1, 16)
    frame = pd.DataFrame({"a": a, "b": a**2, "y": 2 * a + 1})
    result = TensorflowTrainer(
        train,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(local_dir=tempfile.mkdtemp()),
        datasets={"train": ray.data.from_pandas(frame)},
        preprocessor=Concatenator("x", exclude=["y"], dtype=np.float32),
    ).fit()
    checkpoint = Checkpoint.from_bytes(result.checkpoint.to_bytes())
    model = TensorflowCheckpoint.from_checkpoint(checkpoint).get_model(build_model)
    predictor = TensorflowPredictor.from_checkpoint(checkpoint, build_model)
    from_frame = predictor.predict(frame[["a", "b"]].head(2))
    on_driver = TensorflowCheckpoint.from_model(model)
    from_array = TensorflowPredictor.from_checkpoint(on_driver, build_model).predict(
        np.ones((2, 2), np.float32)
    )
    batch_predictor = BatchPredictor.from_checkpoint(
        result.checkpoint, TensorflowPredictor, model_definition=build_model
    )
    scored = batch_predictor.predict(
        ray.data.from_pandas([frame[:3], frame[3:5]]), feature_columns=["x"], keep_columns=["y"]
    )
    return {
        "class": type(checkpoint).__name__,
        "loss": result.metrics_dataframe["loss"].tolist(),
        "weights": [weights.tolist() for weights in model.get_weights()],
        "frame": {name: np.stack(column).tolist() for name, column in from_frame.items()},
        "array": {name: column.tolist() for name, column in from_array.items()},
        "dataset": [{k: np.asarray(v).tolist() for k, v in row.items()} for row in scored.take()],
    }
