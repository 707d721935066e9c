"""Training on Python 3.9, Ray 2.4 and TensorFlow 2.11, which is what Glue for Ray had."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from glue_ray_magics.keras_state.models import load_model
from tests.train.quiet_ray import quiet_ray_environment

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venvs" / "ray24" / "bin" / "python"


@pytest.mark.full
@pytest.mark.skipif(not PYTHON.exists(), reason="needs .venvs/ray24, from `make setup-full`")
def test_a_model_trains_there_and_opens_here(tmp_path):
    # A copy, since the folder `keras` beside the script would hide the library.
    script = shutil.copy(Path(__file__).with_name("old_runtime_script.py"), tmp_path)
    environment = {**os.environ, **quiet_ray_environment(tmp_path), "PYTHONPATH": str(ROOT)}
    subprocess.run(
        [PYTHON, script, "model"], cwd=tmp_path, env=environment, check=True, timeout=300
    )
    model = load_model((tmp_path / "model").read_bytes())
    kernel, bias = model.get_weights()
    np.testing.assert_allclose([*kernel[:, 0], *bias], [3, -2, 1], atol=0.05)
    assert int(model.optimizer.iterations) == 6 * 9
    assert model.evaluate(np.zeros((1, 2)), np.ones(1), verbose=0, return_dict=True)["mae"] < 0.05
