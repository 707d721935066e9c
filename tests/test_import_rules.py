"""`make check` holds the layout: its import linter fails a copy of the tree that breaks a rule."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.no_ray

ROOT = Path(__file__).parents[1]
KERAS_RULE = "Only train/keras and keras_state import Keras or TensorFlow"


@pytest.fixture
def tree(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    no_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "glue_ray_magics", tmp_path / "glue_ray_magics", ignore=no_bytecode)
    return tmp_path


def lint_with(tree, folder, line):
    """The linter's exit status and its words, once a new module in the folder has this line."""
    (tree / "glue_ray_magics" / folder / "added.py").write_text(f"def late():\n    {line}\n")
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"],
        cwd=tree,
        env={**os.environ, "PYTHONPATH": str(tree)},
        capture_output=True,
        text=True,
    )
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def test_an_import_that_the_rules_allow_passes(tree):
    status, said = lint_with(tree, "train/keras", "import keras")
    assert status == 0, said


@pytest.mark.parametrize(
    ("folder", "module", "rule"),
    [
        (
            "train/worker",
            "glue_ray_magics.train.driver.placement",
            "A training worker does not import the driver",
        ),
        ("train/driver", "keras", KERAS_RULE),
        ("train/data", "tensorflow", KERAS_RULE),
        ("cluster/kernel", "tf_keras", KERAS_RULE),
        ("notebook", "ray", "The notebook side imports neither the cluster side nor Ray"),
    ],
)
def test_a_forbidden_import_fails_and_is_named(tree, folder, module, rule):
    status, said = lint_with(tree, folder, f"import {module}")
    assert status == 1
    assert f"{rule} BROKEN" in said
    assert f"{folder.replace('/', '.')}.added -> {module}" in said
