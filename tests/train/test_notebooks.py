"""Whole notebooks on the `glue_ray` kernel, each with a session of its own."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support.notebook import cell_text, run_nbconvert

EXAMPLES = Path(__file__).parents[2] / "example_notebooks"

pytestmark = pytest.mark.full


def execute(source, folder, env=None):
    notebook = run_nbconvert(shutil.copy(source, folder), folder, env)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return cells, "".join(map(cell_text, cells))


@pytest.mark.soak
def test_the_distributed_example_learns_and_plots(tmp_path):
    cells, text = execute(EXAMPLES / "distributed.ipynb", tmp_path)
    shown = [output.get("data", {}) for cell in cells for output in cell.outputs]
    assert "Starting 2 workers on 2 nodes." in text
    assert any("loss by epoch" in data.get("text/html", "") for data in shown)
    assert any("image/png" in data for data in shown)
    first, last = re.search(r"The loss fell from ([\d.]+) to ([\d.]+)\.", text).groups()
    assert float(last) < float(first) / 2


@pytest.mark.soak
def test_the_estimator_example_finds_its_line(tmp_path):
    _, text = execute(EXAMPLES / "estimator.ipynb", tmp_path)
    assert text.count("price = 3.0 * area + -2.0 * age + 1.0") == 2


@pytest.mark.soak
def test_tensorflows_tutorial_runs_unedited(shared, tmp_path):
    data = shutil.copytree(shared / "data" / "tfds", tmp_path / "tfds")
    source = shared / "acceptance" / "keras_mirrored_mnist.ipynb"
    _, text = execute(source, tmp_path, {"TFDS_DATA_DIR": data})
    accuracies = [float(found) for found in re.findall(r"Eval Accuracy: ([\d.]+)", text)]
    assert len(accuracies) == 3
    assert min(accuracies) >= 0.90


@pytest.mark.soak
def test_keras_3_is_tf_keras_on_the_workers_when_asked_for(notebook):
    notebook.run(
        "%keras_version 3\nimport numpy as np, tensorflow as tf\n"
        "x = np.random.default_rng(0).normal(size=(512, 4)); y = x.sum(axis=1)"
    )
    result = notebook.run("""%%distributed
model = tf.keras.Sequential([tf.keras.layers.Dense(8, "relu"), tf.keras.layers.Dense(1)])
model.compile("adam", "mse")
history = model.fit(x, y, batch_size=128, epochs=5)
print(type(model).__module__, [weights.tolist() for weights in model.get_weights()])
""")
    assert "\nkeras.src.models" in result.stdout
    assert "[rank 1]" not in result.stdout
    assert notebook.evaluate("history.history['loss'][-1] < history.history['loss'][0]")
    assert notebook.evaluate("model.predict(x, verbose=0).shape") == (512, 1)

    assert "Keras 2" not in result.text
    imported = notebook.run("from ray.train.tensorflow import TensorflowTrainer")
    assert imported.stderr.count("Ray Train makes tf.keras Keras 2") == 1


@pytest.mark.soak
def test_a_cell_brings_up_the_local_nodes_that_it_may_have(notebook):
    result = notebook.run("%min_workers 1\n%number_of_workers 2\nlen(ray.nodes())")
    assert result.value == "1"
    assert "2 workers on 2 nodes" in notebook.run("%%distributed\npass").stdout
