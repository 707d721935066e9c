"""Checkpoints and predictors, with no cluster."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import ray.train

from glue_ray_magics.legacy.checkpoint import Checkpoint
from glue_ray_magics.legacy.ingest import DatasetConfig, Ingest
from glue_ray_magics.legacy.model_checkpoints import TensorflowCheckpoint
from glue_ray_magics.legacy.predictors import Predictor
from glue_ray_magics.legacy.preprocessors import BatchMapper, Concatenator

pytestmark = pytest.mark.no_ray

RECORDED = Path(__file__).with_name("recorded")


@pytest.mark.parametrize(
    "opened",
    [
        lambda _: Checkpoint.from_directory(RECORDED / "checkpoint"),
        lambda _: Checkpoint.from_bytes((RECORDED / "checkpoint.bytes").read_bytes()),
        lambda to: Checkpoint.from_directory(
            Checkpoint.from_directory(RECORDED / "checkpoint").to_directory(to)
        ),
    ],
    ids=["folder", "bytes", "copied folder"],
)
def test_a_checkpoint_of_ray_2_4_opens(opened, tmp_path):
    checkpoint = opened(tmp_path)
    assert [each.tolist() for each in checkpoint.to_dict()["model"]] == [[[2], [3]], [1]]
    batch = checkpoint.get_preprocessor().transform_batch(pd.DataFrame({"a": [5.0], "b": [7.0]}))
    assert batch["concat_out"][0].tolist() == [3, 7]


def test_format_1_opens_in_every_release(tmp_path):
    (tmp_path / ".air_checkpoint.json").write_text('{"format": 1, "kind": "TensorflowCheckpoint"}')
    (tmp_path / "dict_checkpoint.pkl").write_bytes(pickle.dumps({"model": [1]}))
    checkpoint = Checkpoint.from_directory(tmp_path)
    assert type(checkpoint) is TensorflowCheckpoint
    assert checkpoint.to_dict()["model"] == [1]


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / ".air_checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="Upgrade glue-ray-magics"):
        Checkpoint.from_directory(tmp_path)
    with pytest.raises(ValueError, match="Upgrade glue-ray-magics"):
        Checkpoint.from_dict({"_metadata": {"format": 2}})


def test_a_dict_and_files_stay_together(tmp_path):
    folder = Path(Checkpoint.from_dict({"epoch": 1}).to_directory(tmp_path / "a"))
    (folder / "notes.txt").write_text("kept")
    pickled = pickle.dumps(Checkpoint.from_directory(folder))
    shutil.rmtree(folder)
    copy = Path(pickle.loads(pickled).to_directory(tmp_path / "b"))
    assert (copy / "notes.txt").read_text() == "kept"
    assert Checkpoint.from_directory(copy).to_dict()["epoch"] == 1


def test_a_checkpoint_does_not_follow_later_changes_to_its_dict():
    state = {"epoch": 1}
    checkpoint = Checkpoint.from_dict(state)
    state["epoch"] = 2
    checkpoint.to_dict()["epoch"] = 3
    assert checkpoint.to_dict()["epoch"] == 1


def test_a_temporary_folder_goes_even_after_an_error():
    with pytest.raises(KeyError), Checkpoint.from_dict({"a": 1}).as_directory() as folder:
        raise KeyError
    assert not Path(folder).exists()


def test_todays_checkpoint_is_adopted_with_its_metadata(tmp_path):
    todays = ray.train.Checkpoint.from_directory(tmp_path)
    todays.set_metadata({"run": 7})
    assert Checkpoint.from_checkpoint(todays).in_memory().get_metadata() == {"run": 7}


def test_bad_input_is_named(tmp_path):
    with pytest.raises(RuntimeError, match="not a folder"):
        Checkpoint.from_directory(tmp_path / "absent")
    for data in ([1], "a", None):
        with pytest.raises(TypeError, match="takes a dict"):
            Checkpoint.from_dict(data)
    with pytest.raises(ValueError, match="not from Checkpoint"):
        Checkpoint.from_bytes(b"")
    folder = Path(Checkpoint.from_dict({"a": 1}).to_directory(tmp_path / "a"))
    checkpoint = Checkpoint.from_directory(folder)
    (folder / "dict_checkpoint.pkl").write_bytes(b"\x80")
    with pytest.raises(ValueError, match="damaged"):
        checkpoint.to_dict()
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match="is gone"):
        checkpoint.to_dict()


def test_bad_dataset_configs_are_named():
    with pytest.raises(ValueError, match="required dataset 'valid'"):
        Ingest({"valid": DatasetConfig(required=True)}, ["train"])
    with pytest.raises(ValueError, match="fitted on one dataset"):
        Ingest({"valid": DatasetConfig(fit=True)}, ["train", "valid"])


def test_concatenator_keeps_rows_together_under_any_index():
    frame = pd.DataFrame({"a": [1, 2], "y": [10, 20]}, index=[5, 0])
    joined = Concatenator(exclude="y").transform_batch(frame)
    assert [(row.y, row.concat_out.tolist()) for row in joined.itertuples()] == [
        (10, [1]),
        (20, [2]),
    ]
    with pytest.raises(ValueError, match=r"lacks: \['z'\]"):
        Concatenator(include=["z"], raise_if_missing=True).transform_batch(frame)


def test_a_predictor_answers_in_the_form_it_was_asked_and_leaves_its_input():
    class Total(Predictor):
        def _predict_numpy(self, data):
            return {"total": data["a"] + data["b"]}

    def double_a(frame):
        frame["a"] *= 2
        return frame

    predictor = Total(BatchMapper(double_a))
    frame = pd.DataFrame({"a": [1], "b": [5]})
    assert predictor.predict(frame).to_dict("list") == {"total": [7]}
    assert frame["a"][0] == 1
    assert predictor.predict({"a": np.array([2]), "b": np.array([5])})["total"].tolist() == [9]
    with pytest.raises(TypeError, match="use BatchPredictor"):
        predictor.predict([1])
