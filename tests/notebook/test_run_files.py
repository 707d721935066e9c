"""`%run` of a notebook that has our magics."""

import pytest

from tests.support.notebook import write_notebook

pytestmark = pytest.mark.in_memory

SETUP = [
    "%load_ext glue_ray_magics\n%glue_ray",
    "minutes = 7",
    "%idle_timeout {minutes}\n%run 'my lib/arguments.ipy'",
    "import os, beside\nran_as = __file__\nprint(os.environ['stage'], beside.VALUE)\n'not shown'",
    "%%local\nhere = 'local'",
]


@pytest.fixture
def files(tmp_path):
    library = tmp_path / "my lib"
    library.mkdir()
    (library / "beside.py").write_text("VALUE = 3")
    (library / "arguments.ipy").write_text('%%configure\n{"--stage": "trial"}')
    write_notebook(library / "setup.ipynb", SETUP)
    write_notebook(tmp_path / "failing.ipynb", ["%timeout 90", "1 / 0", "print('went on')"])
    write_notebook(tmp_path / "loop.ipynb", ["%run ./loop.ipynb"])
    write_notebook(tmp_path / "plain.ipynb", ["plain = __file__"])
    (tmp_path / "damaged.ipynb").write_text("{")


def test_its_settings_shape_the_session_that_its_code_runs_on(open_notebook, traces, files):
    notebook = open_notebook()
    result = notebook.run("name = 'setup'\n%run -i 'my lib/{name}.ipynb'  # shared\nprint('after')")
    assert result.stdout.splitlines() == ["idle_timeout: 7", "--stage: trial", "trial 3", "after"]
    assert result.value is None
    assert notebook.run("%%local\nhere, '__file__' in dir()").value == "('local', False)"
    left = "ran_as, '__file__' in dir(), any('my lib' in each for each in sys.path)"
    assert notebook.evaluate(f"({left})", "import sys") == ("my lib/setup.ipynb", False, False)

    failed = notebook.fail("%run failing.ipynb\nprint('went on')")
    assert failed.ename == "ZeroDivisionError"
    assert "went on" not in failed.stdout
    assert "runs itself" in notebook.fail("%run loop.ipynb").evalue
    assert notebook.run("%run plain.ipynb\nplain").value == "'plain.ipynb'"
    assert notebook.fail("%run damaged.ipynb").ename == "NotJSONError"
    assert "not found" in notebook.fail("%run absent.ipynb").evalue
    assert len(traces.records()) == 1


@pytest.mark.full
def test_one_that_loads_the_extension_never_runs_code_in_the_wrong_place(open_notebook, files):
    notebook = open_notebook(kernel_name="python3")
    assert "next cell" in notebook.fail("%run 'my lib/setup.ipynb'").evalue
    assert "trial 3" in notebook.run("%run 'my lib/setup.ipynb'").stdout
    assert notebook.evaluate("os.getpid()") != notebook.pid
