"""`%load_ext glue_ray_magics` in a stock kernel, and what does not start a session."""

import json
import subprocess
import sys

import pytest

from tests.support.notebook import kernel_environment

WHERE = "import os; os.getpid()"


def test_cells_are_local_until_glue_ray_and_again_after_off(open_notebook, traces, either_backend):
    notebook = open_notebook(kernel_name="python3")
    here = str(notebook.pid)
    notebook.run("%load_ext glue_ray_magics\n%idle_timeout 9")
    assert notebook.run(WHERE).value == here
    assert "%glue_ray" in notebook.fail("%%distributed\npass").evalue
    assert notebook.run(f"%glue_ray\n{WHERE}").value != here
    assert notebook.run(f"%%local\n%time x = 1\n{WHERE}").value == here
    assert notebook.run(f"%reload_ext glue_ray_magics\n%glue_ray\n{WHERE}").value != here
    assert len(traces.records()) == 1
    loaded = "%%local\nimport sys; {'ray', 'tensorflow', 'boto3'} & set(sys.modules)"
    assert notebook.run(loaded).value == "set()"
    assert notebook.run(f"%glue_ray off\n{WHERE}").value == here

    notebook.run("%glue_ray")
    notebook.run("%unload_ext glue_ray_magics")
    assert notebook.run(WHERE).value == here
    assert not notebook.execute("%status").ok
    traces.assert_gone()


@pytest.mark.in_memory
def test_code_in_the_loading_cell_never_runs_in_the_wrong_place(open_notebook):
    notebook = open_notebook(kernel_name="python3")
    result = notebook.fail("%load_ext glue_ray_magics\n%glue_ray\nprint('ran')")
    assert "next cell" in result.evalue
    assert "ran" not in result.stdout


@pytest.mark.in_memory
def test_another_extensions_magic_is_left_alone_in_a_local_cell(open_notebook):
    notebook = open_notebook(kernel_name="python3")
    notebook.run(
        "get_ipython().register_magic_function(lambda _, body: body.strip(), 'cell', 'sql')"
    )
    notebook.run("%load_ext glue_ray_magics")
    assert notebook.run("%%sql\nselect").value == "'select'"


@pytest.mark.in_memory
def test_editors_and_settings_start_nothing(open_notebook, traces):
    notebook = open_notebook()
    for cell in ("# a comment", "", "%status", "%session_id", "%help", "%stop_session", "%status?"):
        notebook.run(cell)
    for slip in ("%%distribute\nfit()", "%%Distributed\nfit()", "%num_workers 2"):
        assert "Did you mean" in notebook.fail(slip).evalue
    assert notebook.run("print(1)", store_history=False).stdout == "1\n"
    notebook.run("import os", silent=True)
    matches = notebook.client.complete("%stop_s", reply=True, timeout=60)["content"]["matches"]
    assert matches == ["%stop_session"]
    assert traces.records() == []


@pytest.mark.no_ray
def test_plain_ipython_is_told_what_it_lacks():
    command = [sys.executable, "-m", "IPython", "-c", "%load_ext glue_ray_magics"]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert outcome.returncode != 0
    assert "needs a Jupyter kernel" in outcome.stdout


@pytest.mark.no_ray
def test_install_kernel_names_this_python(tmp_path):
    command = ["glue-ray", "install-kernel", "--prefix", tmp_path]
    subprocess.run(command, env=kernel_environment(), check=True, timeout=120)
    spec = json.loads((tmp_path / "share/jupyter/kernels/glue_ray/kernel.json").read_text())
    found = subprocess.check_output([spec["argv"][0], "-c", "import sys; print(sys.prefix)"])
    assert found.decode().strip() == sys.prefix
    assert "--ext=glue_ray_magics" in spec["argv"]
