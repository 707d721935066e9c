"""Tuner over a trainer, and over a function that uses the session."""

import tempfile

from ray import air, tune
from ray.air import Checkpoint, ScalingConfig, session
from ray.train.data_parallel_trainer import DataParallelTrainer


def train(config):
    loss = config["scale"] * (config["lr"] - 0.2) ** 2
    checkpoint = Checkpoint.from_dict({"lr": config["lr"]})
    session.report({"loss": loss, "workers": session.get_world_size()}, checkpoint=checkpoint)


def objective(config):
    if config["x"] < 0:
        raise ValueError("x is negative")
    session.report({"y": config["x"] ** 2}, checkpoint=Checkpoint.from_dict({"x": config["x"]}))


def main():
    run_config = air.RunConfig(local_dir=tempfile.mkdtemp())
    trainer = DataParallelTrainer(
        train,
        train_loop_config={"lr": 1, "scale": 100},
        scaling_config=ScalingConfig(num_workers=2),
    )
    grid = tune.Tuner(
        trainer,
        param_space={
            "train_loop_config": {"lr": tune.grid_search([0.1, 0.25])},
            "scaling_config": ScalingConfig(num_workers=tune.choice([1])),
        },
        tune_config=tune.TuneConfig(metric="loss", mode="min"),
        run_config=run_config,
    ).fit()
    best = grid.get_best_result()
    run_config = air.RunConfig(local_dir=tempfile.mkdtemp())
    space = {"x": tune.grid_search([3, -1])}
    squares = tune.Tuner(objective, param_space=space, run_config=run_config).fit()
    return {
        "losses": [result.metrics["loss"] for result in grid],
        "best": [best.config["train_loop_config"]["lr"], best.metrics["workers"]],
        "checkpoint": best.checkpoint.to_dict()["lr"],
        "frame": sorted(grid.get_dataframe()["config/train_loop_config/lr"]),
        "function": [squares[0].metrics["y"], squares[0].checkpoint.to_dict()["x"]],
        "error": [squares.num_errors, "x is negative" in str(squares[1].error)],
    }
