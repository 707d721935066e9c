"""Glue's packages on import, in a real IPython shell on a session's layer, with a local index."""

import json
import os
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.no_ray

SHELL = """
import contextlib, io, json
from IPython.core.interactiveshell import InteractiveShell
from glue_ray_magics.cluster.kernel import install_on_import, pip_magic
shell = InteractiveShell.instance(colors="nocolor")
pip_magic.register(shell, lambda change: print("other nodes:", *change.requirements))
shell.register_magic_function(lambda line, cell: None, "cell", "distributed")
install_on_import.register(shell)
results = []
for cell in {cells!r}:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        error = shell.run_cell(cell).error_in_exec
    results.append([error and type(error).__name__, text.getvalue()])
print(json.dumps(results))
"""
# The real ones are hidden, so that the index's small ones can take their place.
HIDDEN = ("awswrangler", "modin", "pandas", "pyarrow", "fsspec", "ray")


@pytest.fixture
def run(machine):
    """Runs cells, and gives each one's kind of error and its output."""
    tools = machine.folder / "tools" / "site-packages"
    tools.mkdir(parents=True)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] not in HIDDEN and entry.suffix != ".pth":
            os.symlink(entry, tools / entry.name)
    machine.base_paths.append(tools)
    machine.has("pandas", "3.0")
    machine.has("pyarrow", "27.0")
    index = machine.index
    needs = ["pyarrow<27", "pandas", 'modin; extra == "modin"', 'ray; extra == "ray"']
    index.add("awswrangler", "3.0", requires=needs, extras=["modin", "ray"])
    index.add("modin", "0.30", requires=["pandas<3", 'ray; extra == "ray"'], extras=["ray"])
    for name, version in (("pandas", "2.0"), ("pyarrow", "26.0"), ("fsspec", "1"), ("kit", "1")):
        index.add(name, version)

    def run(*cells):
        return json.loads(machine.says(machine.build(), SHELL.format(cells=cells)))

    return run


def test_a_package_of_glues_is_installed_once_with_a_notice(run):
    first, second = run(
        "import pandas as pd\nimport awswrangler as wr\nprint(wr.VERSION, pd.VERSION)",
        "import awswrangler, modin\nprint(modin.VERSION)",
    )
    assert first[0] is None
    assert first[1].startswith("Installing awswrangler on this session")
    assert "Installed awswrangler 3.0, modin 0.30, pandas 2.0, pyarrow 26.0.\n" in first[1]
    assert first[1].endswith("awswrangler==3.0 modin==0.30 pandas==2.0 pyarrow==26.0\n3.0 2.0\n")
    assert second == [None, "0.30\n"]


def test_nothing_else_is_ever_installed(machine, run):
    probing = "try:\n import modin\nexcept ImportError:\n modin = None\n"
    machine.has("prober", "1", files={"prober/__init__.py": probing})
    machine.has("needy", "1", files={"needy/__init__.py": "import fsspec"})
    results = run(
        "import kit",
        "import needy",
        "import prober, importlib.util\nprint(prober.modin, importlib.util.find_spec('modin'))",
        "%%writefile job.py\nimport awswrangler",
        "text = 'import modin'  # import modin\nimport pandas",
        "from .modin import thing",
    )
    errors = ["ModuleNotFoundError", "ModuleNotFoundError", None, None, None, "ImportError"]
    assert [error for error, _ in results] == errors
    assert results[2][1] == "None None\n"
    assert machine.index.requests == []


@pytest.mark.parametrize(
    "cell",
    [
        "def task():\n    from fsspec.core import url_to_fs",
        "%%distributed --workers 2\n!ls\nimport fsspec",
        "%%time\nfrom __future__ import annotations\nimport fsspec",
        f"rows = {[0] * 8000}\nimport fsspec",
        "%run -i 'my job.py' --rows 3",
    ],
    ids=["function", "distributed", "time", "long", "script"],
)
def test_an_import_that_runs_elsewhere_or_later_counts(machine, run, cell):
    (machine.folder / "my job.py").write_text("import fsspec")
    ((error, text),) = run(cell)
    assert (error, "Installed fsspec 1." in text) == (None, True), text


def test_a_pip_line_above_the_import_comes_first(machine, run):
    machine.index.add("fsspec", "2")
    ((_, text),) = run("%pip install -q fsspec==1\nimport fsspec\nprint(fsspec.VERSION)")
    assert text == "other nodes: fsspec==1\n1\n"


def test_what_is_imported_keeps_its_version_on_every_node(run):
    _, (error, text), (_, on_disk) = run(
        "import pyarrow",
        "import awswrangler",
        "!python -c 'import pyarrow; print(pyarrow.VERSION)'",
    )
    assert error is None
    assert "awswrangler 3.0 asks for pyarrow<27, and gets pyarrow 27.0" in text
    assert "other nodes: awswrangler==3.0 modin==0.30 pandas==2.0 --no-deps\n" in text
    assert on_disk.strip() == "27.0"


def test_modin_never_joins_a_pandas_that_it_does_not_admit(run):
    _, modin, wrangler, found = run(
        "import pandas",
        "import modin.pandas",
        "import awswrangler",
        "import os, importlib.util as util\nprint(util.find_spec('modin'), os.getenv('WR_ENGINE'))",
    )
    assert modin[0] == "PackageError"
    assert "pandas 3.0" in modin[1]
    assert "%additional_python_modules modin[ray]" in modin[1]
    assert wrangler[0] is None
    assert "plain pandas DataFrames" in wrangler[1]
    assert found == [None, "None python\n"]


def test_a_failed_install_fails_the_cell_unless_it_can_do_without(machine, run):
    next(machine.index.folder.glob("fsspec-*")).unlink()
    needed, optional = run(
        "print('began')\nimport fsspec",
        "try:\n    import fsspec\nexcept (OSError, ImportError):\n    print('did without')",
    )
    assert needed[0] == "PackageError"
    assert "Could not install fsspec" in needed[1]
    assert "began" not in needed[1]
    assert optional[0] is None
    assert "goes on without fsspec" in optional[1]
    assert optional[1].endswith("did without\n")
