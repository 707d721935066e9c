"""Sessions on other installs of Keras than the newest, which the other tests use."""

from pathlib import Path

import numpy as np
import pytest

from tests.train.on_ray import kinds

pytestmark = pytest.mark.full

START = """
import numpy as np, tensorflow as tf, keras
x = np.random.default_rng(0).normal(size=(64, 4))
y = x @ [1, -2, 3, 0.5]
"""
SEED = "keras.utils.set_random_seed(1)\n"
TWO = "%%distributed --workers 2\n"


def folder_of(release):
    folder = Path(__file__).parents[2] / ".venvs" / f"keras{release}"
    if not folder.is_dir():
        pytest.skip(f"needs .venvs/keras{release}, from `make setup-full`")
    return folder


def assert_trains_as_one_process(notebook, cell):
    def weights_after(magic):
        stderr = notebook.run(magic + SEED + cell).stderr
        assert "rank 0 alone" not in stderr
        return notebook.evaluate("np.concatenate([*map(np.ravel, model.get_weights())]).tolist()")

    np.testing.assert_allclose(weights_after(TWO), weights_after(""), atol=1e-4)


def test_the_oldest_keras_3_gives_one_processs_result(open_notebook):
    notebook = open_notebook(env={"PYTHONPATH": folder_of("3.8")})
    assert notebook.evaluate("keras.__version__", START).startswith("3.8.")
    for kind in ("a masked loss", "dropout and noise", "batch normalisation"):
        assert_trains_as_one_process(notebook, kinds.DIVIDED[kind])
    assert_trains_as_one_process(notebook, f"{kinds.dense()}tf.distribute.get_strategy()")


def test_an_older_one_is_refused_and_so_is_a_missing_keras_2(open_notebook, tmp_path):
    (tmp_path / "image").mkdir()
    (tmp_path / "image" / "tf_keras.py").write_text("raise ModuleNotFoundError(name='tf_keras')")
    notebook = open_notebook(env={"PYTHONPATH": f"{folder_of('3.7')}:{tmp_path / 'image'}"})
    notebook.run(START)
    refused = notebook.fail(TWO + kinds.dense())
    assert refused.ename == "TrainingError"
    assert "Keras 3.7.0 has no keras.src.losses.loss.scale_loss_for_distribution" in refused.evalue
    assert "Use Keras 3.8 to" in refused.evalue
    missing = notebook.fail(f"{TWO}tf.keras.Sequential()")
    assert "%additional_python_modules tf-keras==2." in missing.evalue


@pytest.mark.soak
def test_keras_3_trains_on_an_image_without_keras_2(open_notebook, tmp_path):
    (tmp_path / "image").mkdir()
    (tmp_path / "image" / "tf_keras.py").write_text("raise ModuleNotFoundError(name='tf_keras')")
    notebook = open_notebook(env={"PYTHONPATH": tmp_path / "image"})
    notebook.run(START)
    assert_trains_as_one_process(notebook, kinds.dense())
