"""Every old name: whether we provide it, what replaces it today, and how ours differs.

The import hook, `glue-ray migrate` and docs/old-ray-names.md are all made from this table.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class OldName(NamedTuple):
    """An importable name or a member of a class; with neither `ours` nor `removed`, a note."""

    name: str
    today: str
    difference: str = ""
    # What stands for it, as `module:attribute` in this package.
    ours: str | None = None
    # Other names for the same thing.
    also: tuple[str, ...] = ()
    # Today's Ray has the name, as a stub or bound to something that no longer works.
    overrides: bool = False
    # We do not provide it, and its use raises an error that names `today`.
    removed: bool = False

    def places(self) -> Iterator[tuple[str, str]]:
        """Each module that has the name, with the attribute or the `Class.member` in it."""
        for name in (self.name, *self.also):
            *path, last = name.split(".")
            depth = next((i for i, part in enumerate(path) if part[0].isupper()), len(path))
            yield ".".join(path[:depth]), ".".join([*path[depth:], last])

    def error_message(self) -> str:
        return (
            f"Ray removed {self.name}, and glue-ray-magics does not provide it. "
            f"Use {self.today.replace('`', '')}."
        )


def _removed(name: str, today: str, *also: str) -> OldName:
    return OldName(name, today, also=also, removed=True)


def _session(function: str, today: str, difference: str = "", *also: str) -> OldName:
    name = f"ray.air.session.{function}"
    return OldName(name, today, difference, f"session:{function}", also, overrides=True)


def _context(function: str, library: str, *also: str) -> OldName:
    return _session(function, f"`ray.{library}.get_context().{function}()`", "", *also)


def _predictor(package: str, name: str) -> OldName:
    return OldName(
        f"ray.train.{package}.{name}",
        "a class that loads the model, given to `Dataset.map_batches`",
        ours=f"predictors:{name}",
        overrides=True,
    )


def _checkpoint_method(method: str) -> OldName:
    return OldName(
        f"ray.train.tensorflow.TensorflowCheckpoint.{method}",
        "`Checkpoint.to_directory`",
        ours=f"model_checkpoints:{method}",
        also=(
            f"ray.train.torch.TorchCheckpoint.{method}",
            f"ray.train.xgboost.XGBoostCheckpoint.{method}",
        ),
    )


def _dataset(method: str, today: str, difference: str = "", module: str = "datasets") -> OldName:
    return OldName(f"ray.data.Dataset.{method}", today, difference, f"{module}:{method}")


def _analysis(member: str, today: str) -> OldName:
    return OldName(f"ray.tune.ExperimentAnalysis.{member}", today, ours=f"results:{member}")


_TRAINING = [
    OldName(
        "`TensorflowTrainer`, `TorchTrainer` or `DataParallelTrainer` with a `ray.air` config",
        "the same trainer with the configs of `ray.train`",
        "Runs on Train V1. The object is not an instance of Ray's class, and a subclass of your "
        "own cannot take the old arguments. `BaseTrainer`, `LightGBMTrainer` and "
        "`HorovodTrainer` are not covered.",
    ),
    OldName(
        "`XGBoostTrainer(label_column=, params=)`",
        "`XGBoostTrainer` with a training function",
        "Needs no `xgboost_ray`. XGBoost's own defaults, such as `base_score` and `tree_method`, "
        "are today's.",
    ),
    OldName("`Trainer(preprocessor=)`", "`preprocessor.fit_transform(dataset)` before training"),
    OldName("`Trainer(resume_from_checkpoint=)`", "a checkpoint in `train_loop_config`"),
    OldName(
        "`Trainer.restore(path)`",
        "a trainer with the same `RunConfig(name=, storage_path=)`",
        "Opens runs made with this layer, not those of Ray 2.4.",
    ),
    OldName("`RunConfig(local_dir=)`, `tune.run(local_dir=)`", "`storage_path=`"),
    OldName(
        "`SyncConfig(upload_dir=, syncer=, sync_on_checkpoint=)`",
        "`RunConfig(storage_path=)`",
        "With `upload_dir`, results go there alone, and not to `local_dir` too. A syncer of your "
        "own is an error.",
    ),
    OldName("`ScalingConfig(_max_cpu_fraction_per_node=)`", "nothing", "Accepted and ignored."),
    OldName(
        "ray.air.DatasetConfig",
        "`ray.train.DataConfig`",
        "A window's size is ignored: Ray Data streams within its own memory limit.",
        "ingest:DatasetConfig",
        ("ray.air.config.DatasetConfig",),
        overrides=True,
    ),
    _session(
        "report",
        "`ray.train.report` or `ray.tune.report`",
        "Works under Train V2 too, which drops metrics that come without a checkpoint.",
    ),
    _session("get_checkpoint", "`ray.train.get_checkpoint` or `ray.tune.get_checkpoint`"),
    _session(
        "get_dataset_shard",
        "`ray.train.get_dataset_shard`",
        "As then, only `train` is split, into equal shares that leave out any remainder, "
        "and batches are DataFrames by default.",
    ),
    _context("get_world_rank", "train", "ray.train.world_rank"),
    _context("get_world_size", "train", "ray.train.world_size"),
    _context("get_local_rank", "train", "ray.train.local_rank"),
    _context("get_local_world_size", "train"),
    _context("get_node_rank", "train"),
    _context("get_experiment_name", "tune"),
    _context("get_trial_name", "tune", "ray.tune.get_trial_name"),
    _context("get_trial_id", "tune", "ray.tune.get_trial_id"),
    _context("get_trial_resources", "tune", "ray.tune.get_trial_resources"),
    _session(
        "get_trial_dir",
        "`ray.tune.get_context().get_trial_dir()`",
        "A working folder on the trial's node, not the result's folder.",
        "ray.tune.get_trial_dir",
    ),
    OldName("`ray.train.report(**metrics)`", "`ray.train.report(metrics)`"),
    OldName(
        "ray.train.save_checkpoint",
        "`ray.train.report(checkpoint=)`",
        "Goes with the next report.",
        "session:save_checkpoint",
    ),
    OldName(
        "ray.train.load_checkpoint", "`ray.train.get_checkpoint`", ours="session:load_checkpoint"
    ),
    OldName(
        "ray.air.callbacks.keras.Callback",
        "`ray.train.tensorflow.keras.ReportCheckpointCallback`",
        ours="keras_callbacks:Callback",
        also=("ray.air.integrations.keras.Callback",),
    ),
    OldName(
        "ray.air.callbacks.keras.ReportCheckpointCallback",
        "`ray.train.tensorflow.keras.ReportCheckpointCallback`",
        "The one in `ray.air.integrations.keras` saves weights too, in an old-style run.",
        "keras_callbacks:ReportCheckpointCallback",
    ),
    OldName("ray.air.Result.log_dir", "`Result.path`", ours="results:log_dir"),
    _removed("ray.train.Trainer", "`TensorflowTrainer` or `TorchTrainer`"),
    _removed("ray.train.callbacks", "`RunConfig(callbacks=)`"),
    _removed("ray.train.sklearn", "scikit-learn in a Ray task, or `ray.util.joblib`"),
    _removed("ray.train.rl", "RLlib's own `Algorithm`"),
    _removed("ray.rllib.agents", "`ray.rllib.algorithms`"),
    _removed("ray.train.gbdt_trainer", "`ray.train.xgboost.XGBoostTrainer`"),
    _removed(
        "ray.train.mosaic",
        "`TorchTrainer` with a training function",
        "ray.train.huggingface.HuggingFaceTrainer",
        "ray.train.huggingface.TransformersTrainer",
        "ray.train.huggingface.transformers.TransformersTrainer",
        "ray.train.huggingface.AccelerateTrainer",
        "ray.train.huggingface.accelerate",
        "ray.train.lightning.LightningTrainer",
    ),
    _removed("ray.air.callbacks.mlflow", "`ray.air.integrations.mlflow`"),
    _removed("ray.air.callbacks.wandb", "`ray.air.integrations.wandb`"),
    _removed("ray.air.callbacks.comet", "`ray.air.integrations.comet`"),
    _removed("ray.util.sgd", "`glue_ray_magics.train.TFTrainer`, or Ray Train")._replace(
        overrides=True
    ),
    _removed("ray.util.ml_utils", "`ray.air` and `ray.train`"),
]

_CHECKPOINTS = [
    OldName(
        "ray.air.Checkpoint",
        "`ray.train.Checkpoint`, which is always a folder",
        "Opens Ray 2.4's checkpoints too, except for functions pickled by another Python and "
        "XGBoost's old binary format. `to_dict` lacks "
        "Ray's bookkeeping keys. `to_directory` adds to a folder and does not empty it first.",
        "checkpoint:Checkpoint",
        ("ray.air.checkpoint.Checkpoint",),
    ),
    OldName(
        "`TensorflowCheckpoint.from_model`, and `TorchCheckpoint`'s and `XGBoostCheckpoint`'s",
        "saving the model in a folder, and `Checkpoint.from_directory`",
        "Outside an old-style run these save as today, and the predictors read that too.",
    ),
    OldName(
        "`TensorflowCheckpoint.get_model(model)`, and `from_checkpoint`, `from_dict`, `from_bytes` "
        "and `from_uri` on the three classes",
        "loading the model in `Checkpoint.as_directory()`",
    ),
    *map(_checkpoint_method, ("to_dict", "to_bytes", "to_uri")),
]

_DATA = [
    OldName(
        "`Concatenator(include=, exclude=)`, or with no columns",
        "`Concatenator(columns=)`",
        "An excluded column that is absent gives no warning.",
    ),
    OldName(
        "ray.data.preprocessors.BatchMapper",
        "`Dataset.map_batches`",
        ours="preprocessors:BatchMapper",
        also=("ray.data.preprocessors.batch_mapper.BatchMapper",),
        overrides=True,
    ),
    OldName(
        "A `Preprocessor` subclass that does not call `__init__`", "calling `super().__init__()`"
    ),
    OldName(
        "`map_batches(fn)` with DataFrames by default",
        '`batch_format="pandas"`',
        "Only where `fn` shows that it wants one: its batch is annotated `pd.DataFrame`, or it "
        'uses what a dict of arrays lacks, such as `df.drop` or `df["a"].str`.',
    ),
    OldName('`batch_format="native"`, `batch_size="default"`', '`"pandas"`, `4096`'),
    OldName(
        '`compute="actors"` or `"tasks"`, `ActorPoolStrategy(2, 8)`',
        "`ActorPoolStrategy(min_size=, max_size=)`",
        "A plain function runs in tasks.",
    ),
    OldName("`prefetch_blocks=`", "`prefetch_batches=`", "Accepted and ignored."),
    OldName("`Dataset.num_blocks()`", "`materialize().num_blocks()`", "Computes the dataset."),
    _dataset(
        "fully_executed",
        "`Dataset.materialize`",
        "Use what it returns: the dataset itself stays lazy.",
    ),
    _dataset("is_fully_executed", "`isinstance(dataset, MaterializedDataset)`"),
    _dataset("lazy", "nothing: every dataset is lazy"),
    _dataset("dataset_format", "`Dataset.schema`"),
    _dataset("get_internal_block_refs", "`Dataset.iter_internal_ref_bundles`"),
    _dataset("to_torch", "`Dataset.iter_torch_batches`"),
    _dataset("repeat", "a loop over the dataset", module="pipeline"),
    _dataset("window", "the dataset itself", "The whole dataset is one window.", "pipeline"),
    OldName(
        "ray.data.DatasetPipeline",
        "`Dataset`",
        "An epoch is one window, so a shuffle is global.",
        "pipeline:DatasetPipeline",
        ("ray.data.dataset_pipeline.DatasetPipeline",),
    ),
    OldName(
        "ray.data.range_table",
        "`ray.data.range`, whose column is `id`",
        ours="datasets:range_table",
    ),
    OldName(
        "ray.data.read_parquet_bulk", "`ray.data.read_parquet`", ours="datasets:read_parquet_bulk"
    ),
    OldName(
        "ray.data.set_progress_bars",
        "`DataContext.enable_progress_bars`",
        ours="datasets:set_progress_bars",
    ),
    _removed("ray.data.Dataset.write_datasource", "`Dataset.write_datasink`"),
    _removed("ray.data.Dataset.default_batch_format", "an explicit `batch_format=`"),
    _removed("ray.data.Preprocessor.transform_stats", "`stats()` of the transformed dataset"),
    _removed("ray.data.datasource.SimpleTensorFlowDatasource", "`ray.data.from_tf`"),
    _removed("ray.data.datasource.SimpleTorchDatasource", "`ray.data.from_torch`"),
    _removed("ray.data.datasource.ImageFolderDatasource", "`ray.data.read_images`"),
    _removed("ray.data.datasource.BlockWritePathProvider", "`FilenameProvider`"),
    _removed("ray.data.datasource.FileExtensionFilter", "the readers' `file_extensions=`"),
    _removed(
        "ray.data.datasource.FastFileMetadataProvider", "the readers without `meta_provider=`"
    ),
]

_TUNING = [
    OldName("`Tuner(trainer)`", "a function that builds and fits the trainer"),
    OldName("`tune.report(loss=...)`", '`tune.report({"loss": ...})`'),
    OldName(
        "ray.tune.checkpoint_dir",
        "`tune.report(checkpoint=)`",
        "Stored folders are numbered from 0, not by `step`.",
        "tune_functions:checkpoint_dir",
    ),
    OldName(
        "`def train(config, checkpoint_dir=None)`",
        "`tune.get_checkpoint()`",
        "With `tune.run(restore=)`, a function's `training_iteration` starts again from 1.",
    ),
    OldName("`Trainable.save_checkpoint` that returns a file's path", "returning None"),
    OldName("`chdir_to_trial_dir=`", "the variable `RAY_CHDIR_TO_TRIAL_DIR`"),
    OldName("`tune.with_resources` with a `ScalingConfig`", "a `PlacementGroupFactory`"),
    OldName("ray.tune.is_session_enabled", "nothing", ours="tune_functions:is_session_enabled"),
    OldName(
        "ray.tune.integration.keras.TuneReportCallback",
        "`TuneReportCheckpointCallback`",
        ours="keras_callbacks:TuneReportCallback",
        overrides=True,
    ),
    OldName("`TuneReportCheckpointCallback(filename=, frequency=, on=)`", "`checkpoint_on=`"),
    _analysis("best_logdir", "`best_path`"),
    _analysis("get_best_logdir", "`get_best_trial().path`"),
    _analysis("get_trial_checkpoints_paths", "`Result.best_checkpoints`"),
    _analysis("fetch_trial_dataframes", "`trial_dataframes`"),
    OldName(
        "`get_best_checkpoint(return_path=True)`, `trial.checkpoint.dir_or_data`",
        "`checkpoint.path`",
    ),
    _removed("ray.tune.suggest", "`ray.tune.search`"),
    _removed("ray.tune.sample", "`ray.tune.search.sample`"),
    _removed("ray.tune.trial", "`ray.tune.experiment`"),
    _removed("ray.tune.integration.wandb", "`ray.air.integrations.wandb`"),
    _removed("ray.tune.integration.mlflow", "`ray.air.integrations.mlflow`"),
    _removed("ray.tune.integration.tensorflow", "`TensorflowTrainer`"),
    _removed("ray.tune.integration.torch", "`TorchTrainer`"),
    _removed(
        "ray.tune.logger.Logger",
        "`ray.tune.logger.LoggerCallback`",
        "ray.tune.logger.UnifiedLogger",
    ),
    _removed(
        "ray.tune.search.skopt",
        "`ray.tune.search.optuna`",
        "ray.tune.search.dragonfly",
        "ray.tune.search.sigopt",
        "ray.tune.search.flaml",
    ),
    _removed("ray.tune.Trainable.save_to_object", "`Trainable.save`"),
    _removed("ray.tune.Trainable.restore_from_object", "`Trainable.restore`"),
]

_PREDICTION = [
    OldName(
        "ray.train.batch_predictor.BatchPredictor",
        "`Dataset.map_batches` with a class",
        "`predict` computes at once; `predict_pipelined` streams. `separate_gpu_stage` is ignored.",
        "batch_predictor:BatchPredictor",
        overrides=True,
    ),
    OldName(
        "ray.train.predictor.Predictor",
        "a class given to `Dataset.map_batches`",
        ours="predictors:Predictor",
    ),
    _predictor("tensorflow", "TensorflowPredictor")._replace(
        difference="A model's single output is an array of one, as in Ray 2.4; after Ray 2.0's "
        "Keras `Callback` it is a number, as it was there.",
        also=("ray.train.tensorflow.tensorflow_predictor.TensorflowPredictor",),
    ),
    _predictor("torch", "TorchPredictor"),
    _predictor("xgboost", "XGBoostPredictor"),
    _removed("ray.train.lightgbm.LightGBMPredictor", "`Dataset.map_batches` with a class"),
    _removed(
        "ray.serve.PredictorDeployment",
        "a deployment of your own that calls the predictor",
        "ray.serve.air_integrations",
    ),
    _removed("ray.air.batch_predictor", "`ray.train.batch_predictor`"),
    _removed("ray.air.predictors", "the predictors of `ray.train`"),
]

SECTIONS = {
    "Training": _TRAINING,
    "Checkpoints": _CHECKPOINTS,
    "Data": _DATA,
    "Tuning": _TUNING,
    "Prediction": _PREDICTION,
}
TABLE = [row for rows in SECTIONS.values() for row in rows]

# The same call means something else today, and nothing shows which was meant: then and now.
TODAYS_MEANING = [
    (
        "`ray.data.range(n)`, and `from_items` of plain values",
        "Rows were the values.",
        'Rows are dicts: `row["id"]`, `row["item"]`.',
    ),
    (
        "`from_numpy`, `range_tensor`, `read_text`, `read_binary_files`",
        "Rows were arrays, strings or bytes.",
        'Rows are dicts: `row["data"]`, `row["text"]`, `row["bytes"]`.',
    ),
    (
        "`map_batches(fn)` with no sign of a DataFrame, and a Dataset's `iter_batches()`",
        "Batches were DataFrames.",
        'Batches are dicts of arrays. Add `batch_format="pandas"`.',
    ),
    (
        "`map_batches(fn)` with no `batch_size`",
        "4,096 rows, which `fn` could change in place.",
        "A whole block, read-only. Add `zero_copy_batch=False`.",
    ),
    (
        '`to_pandas()` and `batch_format="pandas"`, outside a trainer or a predictor',
        "Columns had NumPy's types.",
        "They have Arrow's, so `df.values` may hold objects. Set "
        "`DataContext.get_current().enable_arrow_backed_pandas_conversion = False`.",
    ),
    (
        "The order of rows",
        "Kept in Ray 2.0.",
        "Not promised, except in `BatchPredictor` and pipelines. Set "
        "`DataContext.get_current().execution_options.preserve_order = True`.",
    ),
    (
        "Using a dataset twice",
        "The first result was kept.",
        "It is computed again. Call `materialize()`.",
    ),
    (
        "`OneHotEncoder`, `CountVectorizer`, `HashingVectorizer`, `FeatureHasher`",
        "One new column for each value.",
        "One column of vectors.",
    ),
    ("`tune.report(a_dict)`", "One metric, named `_metric`.", "The dict holds the metrics."),
    (
        "`ExperimentAnalysis.trial_dataframes`, `Trial.logdir`",
        "By the trial's folder.",
        "By the trial's id; the folder is `Trial.path`.",
    ),
]

_REMOVED = {name: row for row in TABLE if row.removed for name in (row.name, *row.also)}

# Modules that hold a name of ours, and their parents; we supply those that Ray no longer has.
PROVIDING_MODULES = frozenset(
    module.rsplit(".", depth)[0]
    for row in TABLE
    if row.ours
    for module, _ in row.places()
    for depth in range(module.count("."))
)


def removed(name: str) -> OldName | None:
    """The row for exactly this dotted name, if it is gone and we do not provide it."""
    row = _REMOVED.get(name)
    return None if row is None else row._replace(name=name)
