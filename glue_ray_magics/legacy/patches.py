"""The calls that today's Ray still has, but that once took other arguments.

Each is wrapped by a function of ours that receives Ray's original first, and hands it every call
that is written for today's Ray, unchanged. A public target that a release lacks is skipped.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from glue_ray_magics.legacy import ray_private


class Patch(NamedTuple):
    """A call of Ray's, and our function that `adapting` wraps around it."""

    module: str
    target: str
    around: str
    # The last two are added where they are missing; the original is then None.
    kind: Literal["call", "added function", "class method"] = "call"


def _trainer(package: str, name: str) -> list[Patch]:
    module = f"ray.train.{package}"
    return [
        Patch(module, f"{name}.__new__", "routing:new_trainer"),
        Patch(module, f"{name}.restore", "routing:restore", "class method"),
        Patch(module, f"{name}.can_restore", "routing:restore", "class method"),
    ]


def _model_checkpoint(package: str, name: str, *factories: str) -> list[Patch]:
    module = f"ray.train.{package}"
    removed = ("from_checkpoint", "from_dict", "from_bytes", "from_uri")
    return [
        Patch(module, f"{name}.{factory}", f"model_checkpoints:{factory}", "class method")
        for factory in (*removed, "from_directory", *factories)
    ]


_ITERATING = ("iter_batches", "iter_rows", "iter_tf_batches", "iter_torch_batches", "to_tf")

PATCHES = [
    Patch("ray.air.config", "RunConfig.__init__", "configs:init_run_config"),
    Patch("ray.air.config", "ScalingConfig.__init__", "configs:init_scaling_config"),
    Patch("ray.tune", "SyncConfig.__init__", "configs:init_sync_config"),
    *_trainer("data_parallel_trainer", "DataParallelTrainer"),
    *_trainer("tensorflow", "TensorflowTrainer"),
    *_trainer("torch", "TorchTrainer"),
    *_trainer("xgboost", "XGBoostTrainer"),
    *_model_checkpoint(
        "tensorflow", "TensorflowCheckpoint", "from_model", "from_h5", "from_saved_model"
    ),
    *_model_checkpoint("torch", "TorchCheckpoint", "from_model", "from_state_dict"),
    *_model_checkpoint("xgboost", "XGBoostCheckpoint", "from_model"),
    Patch("ray.train.tensorflow", "TensorflowCheckpoint.get_model", "model_checkpoints:get_model"),
    Patch(
        "ray.air.integrations.keras",
        "ReportCheckpointCallback.__new__",
        "keras_callbacks:new_report_checkpoint_callback",
    ),
    Patch(
        "ray.tune.integration.keras",
        "TuneReportCheckpointCallback.__new__",
        "keras_callbacks:new_tune_checkpoint_callback",
    ),
    Patch("ray.tune", "run", "tuning:run"),
    Patch("ray.tune", "Tuner.__init__", "tuning:init_tuner"),
    Patch("ray.tune", "Tuner.fit", "tuning:fit_tuner"),
    Patch("ray.tune", "Tuner.restore", "tuning:restore_tuner", "class method"),
    Patch("ray.tune", "report", "tune_functions:report", "added function"),
    Patch("ray.tune", "with_parameters", "tune_functions:with_parameters"),
    Patch("ray.tune", "with_resources", "tune_functions:with_resources"),
    Patch("ray.tune", "register_trainable", "tune_functions:register_trainable"),
    Patch("ray.tune", "ExperimentAnalysis.get_best_checkpoint", "results:get_best_checkpoint"),
    Patch("ray.data.preprocessors", "Concatenator.__new__", "preprocessors:new_concatenator"),
    Patch("ray.data.preprocessors", "Concatenator.__init__", "preprocessors:init_concatenator"),
    Patch("ray.data.preprocessor", "Preprocessor.fit", "preprocessors:fit"),
    Patch("ray.data", "ActorPoolStrategy.__init__", "datasets:init_actor_pool"),
    Patch("ray.data", "Dataset.map_batches", "datasets:map_batches"),
    Patch("ray.data", "Dataset.num_blocks", "datasets:num_blocks"),
    *(Patch("ray.data", f"Dataset.{name}", "datasets:map_rows") for name in ("map", "flat_map")),
    Patch("ray.data", "Dataset.filter", "datasets:map_rows"),
    *(Patch("ray.data", f"Dataset.{name}", "datasets:iterate") for name in _ITERATING),
    *(Patch(*row) for row in ray_private.PATCHES),
]
