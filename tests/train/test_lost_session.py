"""A fit is killed with its whole session, and the same cell resumes in a new one."""

import contextlib

import numpy as np
import psutil
import pytest

from tests.support.notebook import Notebook, wait_until
from tests.support.s3 import BUCKET, stand_in_for_s3

SETUP = """
import os, time, numpy as np
from tensorflow import keras
x = np.random.default_rng(0).normal(size=(64, 4))
y = x @ [1, -2, 3, 0.5]
"""
FIT = """
keras.utils.set_random_seed(1)
model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
def hang(epoch, logs):
    if epoch == 3 and os.path.exists("armed"):
        time.sleep(2)  # The session writes the epoch's snapshot meanwhile.
        os.remove("armed")
        time.sleep(600)
hook = keras.callbacks.LambdaCallback(on_epoch_end=hang)
history = model.fit(x, y, batch_size=16, epochs=6, callbacks=[hook], verbose=0)
"""
RESULT = "[model.get_weights()[0].tolist(), history.history['loss']]"


@pytest.mark.parametrize(
    ("place", "workers"),
    [
        pytest.param(f"s3://{BUCKET}/run", 1, marks=pytest.mark.full),
        pytest.param("run", 3, marks=pytest.mark.soak),
    ],
)
def test_a_fit_resumes_in_a_new_session_on_other_workers(tmp_path, monkeypatch, place, workers):
    armed = tmp_path / "armed"
    with stand_in_for_s3(monkeypatch):
        with Notebook(tmp_path) as notebook:
            notebook.run(SETUP)
            reaper = psutil.Process(notebook.evaluate("os.getppid()", "import os")).parent()
            armed.touch()
            notebook.start(f"%%distributed --checkpoint {place}\n{FIT}")
            wait_until(lambda: not armed.exists(), 180)
            for process in [reaper, *reaper.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        with Notebook(tmp_path) as notebook:
            notebook.run(SETUP + FIT)
            wanted = notebook.evaluate(RESULT)
            result = notebook.run(f"%%distributed --checkpoint {place} --workers {workers}\n{FIT}")
            found = notebook.evaluate(RESULT)
    assert "The fit resumes from epoch 4, by the snapshot in " in result.stderr
    for values, expected in zip(found, wanted, strict=True):
        np.testing.assert_allclose(values, expected, atol=1e-4)
