"""XGBoostTrainer with parameters and a label, and its predictor."""

import tempfile

import pandas as pd
import ray
from ray.air import CheckpointConfig, RunConfig, ScalingConfig
from ray.data.preprocessors import MaxAbsScaler
from ray.train.batch_predictor import BatchPredictor
from ray.train.xgboost import XGBoostCheckpoint, XGBoostPredictor, XGBoostTrainer


def main():
    frame = pd.DataFrame({"a": [float(i % 4) for i in range(41)], "b": [1.0, 2.0] * 20 + [1.0]})
    frame["label"] = (frame["a"] > 1).astype(int)
    data = ray.data.from_pandas([frame[:20], frame[20:]])
    result = XGBoostTrainer(
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(
            local_dir=tempfile.mkdtemp(), checkpoint_config=CheckpointConfig(checkpoint_frequency=2)
        ),
        label_column="label",
        # XGBoost's defaults for the last two have changed since.
        params={"objective": "binary:logistic", "base_score": 0.5, "tree_method": "hist"},
        num_boost_round=5,
        datasets={"train": data, "valid": ray.data.from_pandas([frame[:4], frame[4:8]])},
        preprocessor=MaxAbsScaler(["a"]),
    ).fit()
    booster = XGBoostCheckpoint.from_checkpoint(result.checkpoint).get_model()
    scored = BatchPredictor.from_checkpoint(result.checkpoint, XGBoostPredictor).predict(
        ray.data.from_pandas(frame[:4]), feature_columns=["a", "b"], keep_columns=["label"]
    )
    return {
        "iterations": result.metrics["training_iteration"],
        "losses": [result.metrics["train-logloss"], result.metrics["valid-logloss"]],
        "rounds": booster.num_boosted_rounds(),
        "predictions": scored.to_pandas().to_dict("list"),
    }
