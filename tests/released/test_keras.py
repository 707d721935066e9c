"""Trainers and models that the released code saved or sent, under each Keras. No Ray."""

import importlib
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from tests.released import examples
from tests.released.transfers import our_modules_in, pull_recorded, pushed_bytes


@pytest.fixture(params=[("keras2", "tf_keras"), ("keras3", "keras")], ids=lambda each: each[0])
def released(request):
    name, package = request.param
    folder = examples.RECORDED / name
    expected = json.loads((folder / "expected.json").read_text())
    return SimpleNamespace(folder=folder, expected=expected, keras=importlib.import_module(package))


def assert_arrays(found, expected, tolerance=0):
    assert len(found) == len(expected)
    for one, other in zip(found, expected):
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance)


def assert_state(model, expected, tolerance=0):
    assert_arrays(model.get_weights(), expected["weights"], tolerance)
    assert_arrays(model.optimizer.get_weights(), expected["optimizer"], tolerance)
    assert_arrays(model(examples.INPUTS), expected["predictions"], 1e-4)


def test_a_saved_trainer_is_restored_and_trains_on(released, tmp_path):
    estimator = examples.estimator_for(released.keras)
    estimator.restore(released.folder / "trainer.npz")
    model = estimator.get_model()
    assert_state(model, released.expected)

    model.fit(examples.INPUTS, examples.LABELS, batch_size=4, shuffle=False, verbose=0)
    assert_state(model, released.expected["an_epoch_later"], 1e-4)

    estimator.save(tmp_path / "again")
    with np.load(tmp_path / "again") as archive:
        assert json.loads(archive["header"].item())["epoch"] == released.expected["epoch"]


def test_the_estimator_takes_its_further_arguments():
    names = json.loads((examples.RECORDED / "names" / "public.json").read_text())
    values = {"config": {}, "max_restarts": 1, "use_gpu": False}
    options = {name: values.get(name) for name in names["estimator_options"]}
    assert examples.estimator_for(importlib.import_module("tf_keras"), **options).get_model().built


def test_pulled_models_arrive(released):
    path = examples.RECORDED / "models" / released.folder.name
    pulled = pull_recorded(path)
    assert_arrays(pulled["model"].get_weights(), released.expected["weights"])
    assert np.ravel(pulled["lookup"](examples.WORDS)).tolist() == [2, 1, 0]

    made_by = json.loads(path.with_suffix(".versions.json").read_text())
    if made_by != examples.versions_of(released.keras):
        pytest.skip(f"the rest is pickled objects, which only {made_by} reads")
    # A model that fell back on its configuration would lack `get_weights` and `counts`.
    assert_state(pulled["model"], released.expected)
    assert pulled["lookup"].counts.export()[1].numpy().tolist() == [7]
    sent = path.with_suffix(".chunk").read_bytes()
    assert our_modules_in(pushed_bytes(pulled)) == our_modules_in(sent)


def test_a_plain_pickle_of_what_get_model_adds_opens(released):
    get_weights = pickle.loads((released.folder / "get_weights.pickle").read_bytes())
    assert_arrays(get_weights(), released.expected["optimizer"])
