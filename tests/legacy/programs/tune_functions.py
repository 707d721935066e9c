"""tune.run with keyword reports, checkpoint_dir, ASHA, and a class that returns a file."""

import os
import pathlib
import tempfile

from ray import tune
from ray.tune.schedulers import ASHAScheduler


def descend(config, checkpoint_dir=None, steps=None):
    first = int(pathlib.Path(checkpoint_dir, "step").read_text()) + 1 if checkpoint_dir else 0
    for step in range(first, steps):
        if step == 2 and first == 0 and config["rate"] == 3:
            raise RuntimeError("Tune should restart this trial from its checkpoint")
        with tune.checkpoint_dir(step=step) as folder:
            pathlib.Path(folder, "step").write_text(str(step))
        tune.report(loss=12 / (config["rate"] * (step + 1)), first=first)


class Counter(tune.Trainable):
    def setup(self, config):
        self.count = 0

    def step(self):
        self.count += 1
        return {"count": self.count}

    def save_checkpoint(self, folder):
        path = os.path.join(folder, "count.txt")
        pathlib.Path(path).write_text(str(self.count * 10))
        return path

    def load_checkpoint(self, path):
        self.count = int(pathlib.Path(path).read_text())


def main():
    folder = tempfile.mkdtemp()
    analysis = tune.run(
        tune.with_parameters(descend, steps=4),
        config={"rate": tune.grid_search([3, 1])},
        scheduler=ASHAScheduler(max_t=4, grace_period=1, reduction_factor=2),
        metric="loss",
        mode="min",
        max_failures=1,
        max_concurrent_trials=1,
        local_dir=folder,
        name="descend",
    )
    best = analysis.best_trial
    with analysis.best_checkpoint.as_directory() as saved:
        step = pathlib.Path(saved, "step").read_text()
    counted = tune.run(
        Counter, stop={"training_iteration": 2}, checkpoint_at_end=True, local_dir=folder
    )
    again = tune.run(
        Counter,
        stop={"training_iteration": 3},
        restore=counted.trials[0].checkpoint.dir_or_data,
        local_dir=folder,
    )
    return {
        "best": [analysis.best_config, analysis.best_result["loss"], analysis.best_result["first"]],
        "iterations": [trial.last_result["training_iteration"] for trial in analysis.trials],
        "own keys": sorted(key for key in best.last_result if key.startswith("_")),
        "best checkpoint": step,
        "best_logdir": os.path.relpath(os.path.dirname(analysis.best_logdir), folder),
        "paths": sorted(loss for _, loss in analysis.get_trial_checkpoints_paths(best, "loss")),
        "restored class": again.trials[0].last_result["count"],
    }
