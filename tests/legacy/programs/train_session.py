"""The session, shards, results and resuming, with no framework."""

import os
import tempfile

import pandas as pd
import ray
from ray.air import Checkpoint, CheckpointConfig, DatasetConfig, RunConfig, ScalingConfig, session
from ray.data.preprocessors import BatchMapper, Chain, MaxAbsScaler
from ray.train.data_parallel_trainer import DataParallelTrainer


def read(name):
    return pd.concat(session.get_dataset_shard(name).iter_batches(batch_size=3))["x"].tolist()


def train(config):
    resumed = session.get_checkpoint()
    first = resumed.to_dict()["epoch"] + 1 if resumed else 0
    for epoch in range(first, first + config["epochs"]):
        metrics = {
            "epoch": epoch,
            "loss": abs(epoch - 1),
            "ranks": [session.get_world_rank(), session.get_world_size(), session.get_local_rank()],
            "train_rows": len(read("train")),
            "valid": sorted(read("valid")),
            "raw": sorted(read("raw")),
        }
        state = {"epoch": epoch, "rank": session.get_world_rank()}
        session.report(metrics, checkpoint=Checkpoint.from_dict(state))
    return "ignored"


def fit(epochs, **arguments):
    def numbers(values):
        return ray.data.from_pandas(pd.DataFrame({"x": [float(value) for value in values]}))

    return DataParallelTrainer(
        train,
        train_loop_config={"epochs": epochs},
        scaling_config=ScalingConfig(num_workers=2),
        datasets={"train": numbers(range(11)), "valid": numbers([5, 20]), "raw": numbers([7])},
        dataset_config={"raw": DatasetConfig(transform=False)},
        preprocessor=Chain(MaxAbsScaler(["x"]), BatchMapper(lambda df: df + 1, "pandas")),
        **arguments,
    ).fit()


def main():
    folder = tempfile.mkdtemp()
    keep = CheckpointConfig(2, checkpoint_score_attribute="loss", checkpoint_score_order="min")
    result = fit(4, run_config=RunConfig(name="run", local_dir=folder, checkpoint_config=keep))
    wanted = ("epoch", "loss", "ranks", "train_rows", "valid", "raw", "training_iteration", "done")
    best, best_metrics = result.best_checkpoints[-1]
    scaled = best.get_preprocessor().transform_batch(pd.DataFrame({"x": [30.0]}))
    resumed = fit(1, resume_from_checkpoint=best, run_config=RunConfig(local_dir=folder))
    return {
        "metrics": {name: result.metrics[name] for name in wanted},
        "error": result.error,
        "config": result.config,
        "history": result.metrics_dataframe["loss"].tolist(),
        "log_dir": [
            result.log_dir.parent.name,
            os.path.samefile(result.log_dir.parents[1], folder),
        ],
        "last": [result.checkpoint.to_dict()[key] for key in ("epoch", "rank")],
        "best": [best.to_dict()["epoch"], best_metrics["loss"]],
        "preprocessor": scaled["x"].tolist(),
        "resumed": [resumed.metrics["epoch"], resumed.metrics["training_iteration"]],
    }
