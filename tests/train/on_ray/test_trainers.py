"""TFTrainer and TFEstimator, as a plain Ray script uses them."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
import ray
import tensorflow as tf
import tf_keras as keras

from glue_ray_magics.train import TFEstimator, TFTrainer
from glue_ray_magics.train.errors import DataError, TrainingError, WorkerDiedError

CONFIG = {"batch_size": 16, "fit_config": {"steps_per_epoch": 3}, "evaluate_config": {"steps": 3}}


def make_model(config):
    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
    return model


def make_data(config):
    x = np.linspace(-1, 1, 64)[:, None]
    rows = tf.data.Dataset.from_tensor_slices((x, 2 * x + 5))
    batches = rows.shuffle(64).repeat().batch(config["batch_size"])
    return batches, batches


def linear_table(rows=400):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 2)), columns=["a", "b"])
    return table.assign(y=3 * table.a - 2 * table.b + 1, note="unused")


def make_estimator(**changes):
    arguments = {
        "num_workers": 2,
        "model": keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]),
        "optimizer": keras.optimizers.SGD(0.1, momentum=0.1),
        "loss": "mse",
        "metrics": ["mae"],
        "feature_columns": ["a", "b"],
        "label_column": "y",
        "batch_size": 32,
        "num_epochs": 3,
    }
    return TFEstimator(**{**arguments, **changes})


def assert_learnt_the_line(estimator):
    kernel, bias = estimator.get_model().get_weights()
    np.testing.assert_allclose([*kernel[:, 0], *bias], [3, -2, 1], atol=0.05)


def assert_same_state(first, second):
    for read in (lambda m: m.get_weights(), lambda m: m.optimizer.get_weights()):
        for one, other in zip(read(first), read(second), strict=True):
            np.testing.assert_array_equal(one, other)


@pytest.fixture
def ended_afterwards(cluster):
    made = []
    yield lambda trainer: made.append(trainer) or trainer
    for trainer in made:
        trainer.shutdown()


@pytest.mark.full
@pytest.mark.parametrize("replicas", [pytest.param(1, marks=pytest.mark.soak), 2])
def test_a_saved_trainer_restores_into_a_new_one(ended_afterwards, tmp_path, replicas):
    first = ended_afterwards(TFTrainer(make_model, make_data, CONFIG, replicas))
    before = first.validate()["validation_loss"]
    assert first.train().keys() == first.train().keys() == {"train_loss", "train_mae"}
    assert first.validate()["validation_loss"] < before
    path = first.save(tmp_path / "checkpoint")
    first.shutdown()
    assert os.listdir(tmp_path) == ["checkpoint"]

    second = ended_afterwards(TFTrainer(make_model, make_data, CONFIG, num_replicas=replicas))
    second.restore(path)
    assert_same_state(first.get_model(), second.get_model())
    assert np.abs(second.get_model().optimizer.get_weights()[-1]).sum() > 0
    second.train()
    assert int(second.get_model().optimizer.iterations) == 9


def dying(marker, times):
    class Die(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            is_chief = tf.distribute.get_strategy().cluster_resolver.task_id == 0
            if is_chief and int(self.model.optimizer.iterations) == 20:
                with open(marker, "a") as file:
                    file.write("x")
                if os.path.getsize(marker) <= times:
                    os.kill(os.getpid(), 9)

    return Die()


@pytest.mark.full
def test_a_fit_resumes_from_its_last_epoch_after_a_death(ended_afterwards, tmp_path, capsys):
    estimator = ended_afterwards(make_estimator(callbacks=[dying(tmp_path / "deaths", 1)]))
    history = estimator.fit(linear_table())
    assert "Resuming on new workers (1/3)" in capsys.readouterr().err
    assert len(history["loss"]) == 3
    assert int(estimator.get_model().optimizer.iterations) == 3 * 13
    assert_learnt_the_line(estimator)


@pytest.mark.soak
def test_a_trainer_gives_up_after_its_restarts(ended_afterwards, tmp_path):
    fit = {"steps_per_epoch": 8, "epochs": 5, "callbacks": [dying(tmp_path / "deaths", 99)]}
    config = {"batch_size": 16, "fit_config": fit}
    trainer = ended_afterwards(TFTrainer(make_model, make_data, config, max_restarts=1))
    with pytest.raises(WorkerDiedError, match="Gave up after 1 restart"):
        trainer.train()
    assert (tmp_path / "deaths").read_text() == "xx"
    assert int(trainer.get_model().optimizer.iterations) == 16


@pytest.mark.soak
def test_an_estimator_learns_from_ray_pandas_and_spark(ended_afterwards, tmp_path, monkeypatch):
    pyspark = pytest.importorskip("pyspark")
    if not shutil.which("java"):
        pytest.skip("Spark needs Java")
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    table, estimator = linear_table(), ended_afterwards(make_estimator())
    builder = pyspark.sql.SparkSession.builder.master("local[1]").config("spark.ui.enabled", False)
    with builder.getOrCreate() as spark:
        frame = spark.range(400, numPartitions=3).selectExpr("randn(1) a", "randn(2) b")
        frame = frame.selectExpr("*", "3 * a - 2 * b + 1 y")
        for collecting in ("collect", "toPandas", "toArrow", "toLocalIterator"):
            monkeypatch.setattr(type(frame), collecting, None)
        estimator.fit_on_spark(frame, fs_directory=tmp_path / "shared", compression="gzip")
        assert_learnt_the_line(estimator)
        assert os.listdir(tmp_path / "shared") == []
        assert estimator.evaluate_on_spark(frame)["mae"] < 0.1
        with pytest.raises(DataError, match="no column 'y'"):
            estimator.fit_on_spark(frame.drop("y"))
    history = estimator.fit(ray.data.from_pandas(table), table, epochs=1)
    assert history.keys() == {"loss", "mae", "val_loss", "val_mae"}
    assert estimator.evaluate(table)["loss"] == pytest.approx(history["val_loss"][0], rel=1e-3)

    restored = make_estimator()
    restored.restore(estimator.save(tmp_path / "estimator"))
    assert_same_state(estimator.get_model(), restored.get_model())


def two_inputs():
    inputs = [keras.Input((1,)), keras.Input((2,))]
    return keras.Model(inputs, keras.layers.Dense(1)(keras.layers.concatenate(inputs)))


@pytest.mark.parametrize(
    ("changes", "table", "complaint"),
    [
        ({}, lambda t: t.drop(columns="b"), "no column 'b'. Its columns are 'a', 'y', 'note'"),
        ({}, lambda t: t[:0], "no rows"),
        ({}, lambda t: t.assign(a=t.a.where(t.index != 99)), "'a' has missing values"),
        ({}, lambda t: t.to_numpy(), "not ndarray"),
        ({"feature_columns": ["a", "note"]}, None, "'note' holds text"),
        ({"feature_columns": ["a", "b", "y"]}, None, r"shape \(3,\), but the model takes \(2,\)"),
        ({"feature_shapes": [[], [3]]}, None, r"'b' has rows of shape \(\), but its given shape"),
        ({"model": two_inputs}, None, r"'b' has rows of shape \(\), but the model takes \(2,\)"),
        ({"model": two_inputs, "feature_columns": "a"}, None, "2 inputs, but feature_columns"),
        ({}, lambda t: t.assign(y=[[1, 2]] * len(t)), r"label column 'y' has rows of shape \(2,\)"),
    ],
)
def test_data_that_does_not_fit_is_named_before_any_worker_starts(
    changes, table, complaint, monkeypatch
):
    monkeypatch.setattr("glue_ray_magics.train.driver.runner.Runner.run", None)
    if "model" in changes:
        changes = {**changes, "model": changes["model"]()}
    with pytest.raises(DataError, match=complaint):
        make_estimator(**changes).fit((table or pd.DataFrame)(linear_table()))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model": None}, "must be a Keras model"),
        ({"loss": None}, "are all needed"),
        ({"num_workers": 0}, "num_workers must be"),
        ({"num_epoch": 2}, "no argument 'num_epoch'"),
        ({"feature_types": [tf.float32]}, "1 entries for 2 feature_columns"),
    ],
)
def test_bad_arguments_are_named(changes, complaint):
    with pytest.raises(TrainingError, match=complaint):
        make_estimator(**changes)
