"""A session that the released code started and kept, taken over by today's. It starts Ray."""

from pathlib import Path

import pytest

import glue_ray_magics
from tests.released.package import ABSENT, unpack_released

pytestmark = pytest.mark.full

TODAY = Path(glue_ray_magics.__file__).resolve().parents[1]
WHICH_CODE = """
import glue_ray_magics, pathlib
print(pathlib.Path(glue_ray_magics.__file__).resolve().parents[1])
"""
MAKE_VALUES = """
import numpy as np, pandas as pd, tensorflow as tf
array = np.arange(60_000.0).reshape(-1, 3) * {scale}
frame = pd.DataFrame({{"n": [1, 2 * {scale}], "word": pd.Categorical(["fig", "pear"])}})
model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(1)])
model.compile(tf.keras.optimizers.Adam(0.1), "mse")
model.train_on_batch(array[:4], array[:4, :1])
"""
DESCRIBE_VALUES = """
print(array.shape, array.sum(), frame.to_dict("list"), frame.dtypes.to_dict())
print([each.tolist() for each in model.get_weights()], model(array[:2]).numpy().tolist())
print([each.numpy().tolist() for each in model.optimizer.variables])
"""


@pytest.fixture
def released_code(tmp_path_factory):
    return unpack_released(tmp_path_factory.mktemp("released")) or pytest.skip(ABSENT)


def test_todays_notebook_takes_over_a_released_session(released_code, open_notebook, traces):
    def on_session(code):
        return notebook.run(code).stdout

    def in_notebook(code):
        return notebook.run(f"%%local\n{code}").stdout

    notebook = open_notebook(env={"PYTHONPATH": released_code})
    notebook.run("%session_id_prefix released\n%keep_session")
    assert in_notebook(WHICH_CODE).strip() == str(released_code)
    notebook.run(MAKE_VALUES.format(scale=1))
    made_on_session = on_session(DESCRIBE_VALUES)
    notebook.close()

    notebook = open_notebook(env={"PYTHONPATH": TODAY})
    notebook.run("%reconnect released")
    assert "earlier release" in notebook.fail("%session_output").evalue
    assert in_notebook(WHICH_CODE).strip() == str(TODAY)
    assert on_session(WHICH_CODE).strip() == str(released_code)
    assert notebook.evaluate("ray.get(ray.remote(lambda: 6 * 7).remote())") == 42
    notebook.run('%%tags\n{"team": "vision"}')
    status = notebook.run("%status").text
    assert all(text in status for text in ("1 alive", "%keep_session", "team=vision"))

    notebook.run("%pull array frame model")
    assert in_notebook(DESCRIBE_VALUES) == made_on_session

    made_in_notebook = in_notebook(MAKE_VALUES.format(scale=2) + DESCRIBE_VALUES)
    assert made_in_notebook != made_on_session
    notebook.run("%push array frame model")
    assert on_session(DESCRIBE_VALUES) == made_in_notebook

    (notebook.cwd / "sent.txt").write_text("there and back")
    notebook.run("%upload sent.txt copy.txt\n%download copy.txt back.txt")
    assert (notebook.cwd / "back.txt").read_text() == "there and back"

    assert "Stopped session released" in notebook.run("%stop_session").stdout
    traces.assert_gone()
