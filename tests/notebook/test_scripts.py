"""nbconvert and papermill."""

import re
import subprocess
import sys
import time

import nbformat
import pytest

from tests.support.notebook import (
    cell_text,
    kernel_environment,
    run_nbconvert,
    start_nbconvert,
    wait_until,
    write_notebook,
)

full, soak = pytest.mark.full, pytest.mark.soak
in_memory, no_ray = pytest.mark.in_memory, pytest.mark.no_ray
MARK = "import os, pathlib, signal, time\npathlib.Path('marked').touch()\n"


@pytest.fixture
def convert(tmp_path, traces):
    def convert(*cells, options=()):
        path = write_notebook(tmp_path / "given.ipynb", ["%number_of_workers 1", *cells])
        return start_nbconvert(path, tmp_path, traces.variables, options)

    return convert


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param("raise KeyError('in a cell')", "KeyError: 'in a cell'", marks=in_memory),
        pytest.param("os._exit(3)", "its kernel exited with status 3", marks=in_memory),
        pytest.param(
            "os.kill(os.getpid(), 9)", "its kernel was killed by SIGKILL", marks=[full, in_memory]
        ),
        pytest.param("os.kill(os.getppid(), 9); time.sleep(99)", "agent was killed", marks=full),
    ],
)
def test_a_fault_on_the_session_fails_the_run(convert, traces, tmp_path, fault, cause):
    process = convert(MARK + fault, "pathlib.Path('next cell').touch()")
    output, _ = process.communicate(timeout=200)
    assert process.returncode != 0
    assert cause in re.sub(r"\x1b\[[\d;]*m", "", output)
    assert time.time() - (tmp_path / "marked").stat().st_mtime < 10
    assert not (tmp_path / "next cell").exists()
    traces.assert_gone()


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        pytest.param("%number_of_workers many", "SettingError", marks=in_memory),
        pytest.param(
            "%additional_python_modules ./absent-1.0-py3-none-any.whl\nprint(1)",
            "absent-1.0",
            marks=in_memory,
        ),
        pytest.param("%additional_python_modules ray==1.0\nprint(1)", "PackageError", marks=no_ray),
        ("%env RAY_ROTATION_MAX_BYTES=broken\n%status\nprint(1)", "SessionStartError"),
    ],
)
def test_a_fault_before_the_session_fails_the_run(convert, traces, cell, cause):
    process = convert(cell)
    output, _ = process.communicate(timeout=200)
    assert process.returncode != 0
    assert cause in "".join(output.splitlines()[-12:])
    assert traces.left() == []


@full
@pytest.mark.parametrize("seconds", [2, pytest.param(15, marks=soak)], ids=["starting", "running"])
def test_a_cell_timeout_leaves_nothing(convert, traces, seconds):
    timeout = f"--ExecutePreprocessor.timeout={seconds}"
    process = convert(MARK + "time.sleep(500)", options=[timeout])
    assert "CellTimeoutError" in process.communicate(timeout=200)[0]
    traces.assert_gone()


@full
@pytest.mark.parametrize("when", [pytest.param("starting", marks=soak), "running"])
def test_sigterm_to_nbconvert_leaves_nothing(convert, traces, tmp_path, when):
    process = convert(MARK + "time.sleep(500)")
    wait_until(lambda: traces.find("gcs_server"), 100)
    wait_until(lambda: when == "starting" or (tmp_path / "marked").exists(), 100)
    traces.processes()
    process.terminate()
    traces.assert_gone()
    process.kill()
    process.communicate()


@full
def test_papermill_parameters_reach_the_magics_and_the_session(tmp_path, traces):
    cells = ["n = 2", "%number_of_workers {n}", "print(n, len(ray.nodes()))"]
    path = write_notebook(tmp_path / "given.ipynb", cells)
    notebook = nbformat.read(path, as_version=4)
    notebook.cells[0].metadata.tags = ["parameters"]
    nbformat.write(notebook, path)
    command = [sys.executable, "-m", "papermill", path, tmp_path / "out.ipynb", "-p", "n", "1"]
    subprocess.run(command, env=kernel_environment(traces.variables), check=True, timeout=200)
    last = nbformat.read(tmp_path / "out.ipynb", as_version=4).cells[-1]
    assert cell_text(last).splitlines()[-1] == "1 1"
    assert len(traces.records()) == 1
    traces.assert_gone()


@pytest.mark.full
def test_the_aws_sample_runs_unchanged(shared, tmp_path, traces):
    path = shared / "acceptance" / "glue_tensorflow_ray.ipynb"
    notebook = run_nbconvert(path, tmp_path, traces.variables)
    text = cell_text(next(cell for cell in notebook.cells if "trainer.fit()" in cell.source))
    assert "'loss': nan" in text
    assert "'training_iteration': 4" in text
    assert len(set(re.findall(r"\(RayTrainWorker pid=(\d+)", text))) == 2
    assert len(text.splitlines()) <= 40, text
    traces.assert_gone()
