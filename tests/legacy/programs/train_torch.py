"""TorchTrainer, TorchCheckpoint and TorchPredictor."""

import tempfile

import numpy as np
import pandas as pd
import ray
import torch
from ray import train
from ray.air import RunConfig, ScalingConfig, session
from ray.train.torch import TorchCheckpoint, TorchPredictor, TorchTrainer, prepare_model


def build_model():
    model = torch.nn.Linear(1, 1)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def train_model():
    model = prepare_model(build_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        shard = session.get_dataset_shard("train")
        for batch in shard.iter_torch_batches(batch_size=64, dtypes=torch.float32):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch["x"][:, None])[:, 0], batch["y"]).backward()
            optimizer.step()
        metrics = {"device": str(train.torch.get_device()), "model": type(model).__name__}
        session.report(metrics, checkpoint=TorchCheckpoint.from_state_dict(model.state_dict()))


def main():
    x = np.linspace(0, 1, 16)
    data = ray.data.from_pandas(pd.DataFrame({"x": x, "y": 2 * x + 1}))
    result = TorchTrainer(
        train_model,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(local_dir=tempfile.mkdtemp()),
        datasets={"train": data},
    ).fit()
    predictor = TorchPredictor.from_checkpoint(result.checkpoint, model=build_model())
    batches = data.to_torch(label_column="y", batch_size=10, feature_column_dtypes=torch.float32)
    return {
        "metrics": [result.metrics[name] for name in ("device", "model", "training_iteration")],
        "state": {k: v.tolist() for k, v in result.checkpoint.to_dict()["model"].items()},
        "predictions": predictor.predict(np.ones((2, 1), np.float32))["predictions"].tolist(),
        "to_torch": [[list(x.shape), str(x.dtype), list(y.shape)] for x, y in batches],
    }
