"""The PyTorch example under nbconvert, in an environment that has no TensorFlow."""

import contextlib
import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nbformat
import pytest

from tests.backends.jobs.cluster import Cluster
from tests.support.notebook import cell_text, kernel_environment

EXAMPLE = Path(__file__).parents[2] / "example_notebooks" / "pytorch.ipynb"
LAST_CHECK = """
import importlib.util, sys
assert not importlib.util.find_spec("tensorflow") and not importlib.util.find_spec("keras")
trained = net[0].weight.sum().item()
%pull net trained
"""
PULLED = "%%local\nassert net[0].weight.sum().item() == trained"

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


@pytest.fixture
def python(tmp_path):
    """A copy of this environment, by links, less TensorFlow and Keras."""
    home = tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    packages = next(home.glob("lib/python*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.match("tensorflow|keras|tf_keras", entry.name):
            (packages / entry.name).symlink_to(entry)
    (home / "share").symlink_to(Path(sys.prefix) / "share")
    return home / "bin" / "python"


def run_example(python, folder, variables):
    notebook = nbformat.read(shutil.copy(EXAMPLE, folder), as_version=4)
    notebook.cells[-1:-1] = map(nbformat.v4.new_code_cell, [LAST_CHECK, PULLED])
    nbformat.write(notebook, folder / EXAMPLE.name)
    environment = kernel_environment(variables)
    environment["PATH"] = f"{python.parent}:{environment['PATH']}"
    command = [python, "-m", "nbconvert", "--to=notebook", "--execute", "--inplace", EXAMPLE.name]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=500)
    cells = nbformat.read(folder / EXAMPLE.name, as_version=4).cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    text = "".join(map(cell_text, code))
    assert re.search(r"Epoch 8/8 - step 40/40 - [\d,]+ samples/s - done - loss: ", text)
    on_workers, in_session = re.findall(r"Accuracy .*: ([\d.]+)", text)
    assert float(on_workers) == pytest.approx(float(in_session), abs=0.002)
    assert float(in_session) > 0.9
    distributed = [cell for cell in code if cell.source.startswith("%%distributed")]
    return [out.text for cell in distributed for out in cell.outputs if out.get("name") == "stderr"]


@pytest.mark.full
def test_it_runs_in_an_embedded_session_with_no_notice(python, tmp_path):
    assert run_example(python, tmp_path, {}) == []


@pytest.mark.soak
def test_it_runs_on_a_cluster(python, tmp_path):
    with contextlib.closing(Cluster(tmp_path / "cluster", python=python)) as cluster:
        cluster.add_node()
        cluster.add_node()
        assert run_example(python, tmp_path, cluster.variables) == []
