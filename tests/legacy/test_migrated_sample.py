import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from tests.support.notebook import cell_text, kernel_environment


@pytest.mark.soak
def test_plain_papermill_runs_the_migrated_aws_sample(shared, tmp_path):
    def run(program, *arguments):
        done = subprocess.run(
            [Path(sys.executable).with_name(program), *arguments],
            cwd=tmp_path,
            env=kernel_environment(),
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    original = shared / "acceptance" / "glue_tensorflow_ray.ipynb"
    shutil.copyfile(original, tmp_path / "sample.ipynb")
    assert "with nothing found" in run("glue-ray", "migrate", "sample.ipynb")
    before, after = (nbformat.read(path, 4) for path in (original, tmp_path / "sample.ipynb"))
    assert after.cells == before.cells

    run("papermill", "sample.ipynb", "done.ipynb")
    output = cell_text(nbformat.read(tmp_path / "done.ipynb", 4).cells[2])
    assert "'training_iteration': 4" in output
    assert len(output.splitlines()) <= 40, output
