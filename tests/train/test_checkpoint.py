"""The file that a trainer saves. No Ray."""

import json
import os

import keras as keras3
import numpy as np
import pytest
import tf_keras

from glue_ray_magics.train.checkpoint import Checkpoint
from glue_ray_magics.train.errors import CheckpointError

pytestmark = pytest.mark.no_ray

X = np.ones((4, 2), "float32")


def compiled(keras, units=1, optimizer="adam"):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(units)])
    model.compile(optimizer, "mse")
    return model


@pytest.fixture
def path(tmp_path):
    Checkpoint.of(compiled(tf_keras), epoch=0).write(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("keras", [tf_keras, keras3])
def test_a_restored_model_trains_on_as_the_saved_one_does(keras, path):
    saved, restored = compiled(keras), compiled(keras)
    saved.train_on_batch(X, X[:, 0])
    saved.optimizer.learning_rate.assign(0.5)
    Checkpoint.of(saved, epoch=7).write(path)
    checkpoint = Checkpoint.read(path)
    checkpoint.apply_to(restored)
    for model in (saved, restored):
        model.train_on_batch(X, X[:, 0])
    assert checkpoint.epoch == 7
    np.testing.assert_array_equal(saved.get_weights()[0], restored.get_weights()[0])


def write_by_hand(path, **changes):
    header = {
        "kind": "glue-ray-magics trainer",
        "format": 1,
        "epoch": 2,
        "optimizer": "SGD of Keras 2",
        "learning_rate": 0.25,
        "counts": [2, 1],
        "dtypes": {},
    }
    arrays = {"weights/0": np.full((2, 1), 3.0), "weights/1": np.zeros(1), "optimizer/0": 8}
    with path.open("wb") as file:
        np.savez(file, header=json.dumps({**header, **changes}), **arrays)


def test_format_1_still_opens(path):
    write_by_hand(path)
    model = compiled(tf_keras, optimizer="sgd")
    Checkpoint.read(path).apply_to(model)
    assert model(X)[0, 0] == 6
    assert (int(model.optimizer.iterations), float(model.optimizer.learning_rate)) == (8, 0.25)


def test_a_later_format_asks_for_an_upgrade(path):
    write_by_hand(path, format=2)
    with pytest.raises(CheckpointError, match=r"format 2.*Upgrade"):
        Checkpoint.read(path)


def test_a_file_cut_at_any_length_is_called_damaged(path):
    whole = path.read_bytes()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="damaged"):
            Checkpoint.read(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="absent: No such file"):
        Checkpoint.read(tmp_path / "absent")


def test_a_save_that_fails_halfway_leaves_the_earlier_one(path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    earlier = path.read_bytes()
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(CheckpointError, match="No space left"):
        Checkpoint.of(compiled(tf_keras), epoch=1).write(path)
    assert path.read_bytes() == earlier
    assert os.listdir(path.parent) == ["saved"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"units": 3}, r"shape \(2, 1\) in the checkpoint"),
        ({"optimizer": "sgd"}, "Adam of Keras 2"),
    ],
)
def test_another_model_is_refused_and_left_as_it_was(path, changes, complaint):
    model = compiled(tf_keras, **changes)
    before = model.get_weights()[0]
    with pytest.raises(CheckpointError, match=complaint):
        Checkpoint.read(path).apply_to(model)
    np.testing.assert_array_equal(model.get_weights()[0], before)
