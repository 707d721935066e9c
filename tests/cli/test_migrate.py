import argparse
import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glue_ray_magics.cli import migrate
from glue_ray_magics.cli.migrate_checks import CellChecker

pytestmark = pytest.mark.no_ray

GLUE_METADATA = {
    "kernelspec": {"display_name": "Glue PySpark", "language": "python", "name": "glue_pyspark"},
    "language_info": {"name": "Python_Glue_Session", "pygments_lexer": "python3"},
    "instance_type": "ml.t3.medium",
}


def notebook(*sources, metadata=GLUE_METADATA):
    cells = [
        {"cell_type": "code", "metadata": {}, "outputs": [], "source": source.splitlines(True)}
        for source in sources
    ]
    return {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}


def run(*arguments):
    parser = argparse.ArgumentParser()
    migrate.add_arguments(parser)
    return migrate.run(parser.parse_args(list(map(str, arguments))))


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "café notes.ipynb"
    path.write_text(json.dumps(notebook("%glue_ray\nprint('é')"), indent=1))
    return path


def test_only_the_kernel_changes(path, capsys):
    before = json.loads(path.read_text())
    path.chmod(0o640)
    assert run(path) == 0
    after = json.loads(path.read_text())
    assert after["metadata"].pop("kernelspec")["name"] == "glue_ray"
    assert after["metadata"] == {
        "language_info": {"name": "python", "pygments_lexer": "python3"},
        "instance_type": "ml.t3.medium",
    }
    assert after["cells"] == before["cells"]
    assert path.stat().st_mode & 0o777 == 0o640
    assert list(path.parent.iterdir()) == [path]
    assert "was: Glue PySpark" in capsys.readouterr().out


def test_a_second_run_changes_nothing(path, capsys):
    run(path)
    once = path.read_bytes()
    assert run(path) == 0
    assert path.read_bytes() == once
    assert "already uses" in capsys.readouterr().out


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    source=st.text(max_size=30) | st.just('"metadata": {}'),
    indent=st.sampled_from([None, 0, 1, 4, "\t"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ascii_only=st.booleans(),
    order=st.permutations(["cells", "metadata", "nbformat"]),
    keys=st.integers(2, 3),
)
def test_cells_keep_their_very_text(
    tmp_path_factory, source, indent, newline, encoding, ascii_only, order, keys
):
    whole = notebook(source)
    content = {key: whole[key] for key in order if keys == 3 or key != "metadata"}

    def written(value):
        return json.dumps(value, indent=indent, ensure_ascii=ascii_only).replace("\n", newline)

    path = tmp_path_factory.mktemp("forms") / "a.ipynb"
    path.write_bytes(written(content).encode(encoding))
    assert run(path) == 0
    text = path.read_bytes().decode()
    assert json.loads(text)["metadata"]["kernelspec"]["name"] == "glue_ray"
    assert written({"cells": whole["cells"]})[1:-1].strip() in text


def test_check_writes_nothing_and_fails_on_a_problem(path, capsys):
    assert run("--check", path) == 0
    path.write_text(json.dumps(notebook("x = 1", "\nimport os\nfrom awsglue.job import Job")))
    before = path.read_bytes()
    assert run("--check", path) == 1
    assert path.read_bytes() == before
    assert "cell 2, line 3: will not run: awsglue" in capsys.readouterr().out


def test_a_folder_is_searched_and_a_link_stays_a_link(path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / ".ipynb_checkpoints").mkdir()
    hidden = folder / ".ipynb_checkpoints" / "a.ipynb"
    hidden.write_bytes(path.read_bytes())
    (folder / "link.IPYNB").symlink_to(path)
    assert run(folder) == 0
    assert (folder / "link.IPYNB").is_symlink()
    assert "glue_pyspark" not in path.read_text()
    assert "glue_pyspark" in hidden.read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "the file is empty"),
        (b'{"cells": [\n<<<<<<< HEAD', "line 2, column 1"),
        (b'{"cells": "caf\xe9"}', "not UTF-8"),
        (b"[]", "no list of cells"),
        (b'{"worksheets": []}', "format 3"),
        (b'{"cells": [], "metadata": []}', "metadata is not an object"),
        (b'{"cells": [{"cell_type": "code", "source": 3}]}', "cell 1 is not text"),
        (b'{"cells": [], "metadata": {"kernelspec": {"language": "scala"}}}', "a scala notebook"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_are_done(path, capsys, content, cause):
    bad = path.with_name("bad.ipynb")
    if content is not None:
        bad.write_bytes(content)
    assert run(bad, path) == 2
    error = capsys.readouterr().err
    assert error.startswith(f"{bad}: ")
    assert cause in error
    assert content is None or bad.read_bytes() == content
    assert "glue_pyspark" not in path.read_text()


@pytest.mark.parametrize(
    ("cell", "line", "text"),
    [
        ("# etl\n%streaming", 2, "is for Spark"),
        ("%%sql\nselect 1", 1, "is for Spark"),
        ("%idle_timeout 5\n%number_of_workers many", 2, "cannot take 'many'"),
        ("%number_of_worker 2", 1, "Did you mean %number_of_workers"),
        ("%iam_role <role-here>", 1, "placeholder"),
        ('%%configure\n{"a": }', 1, "%%configure"),
        ("%glue_ray\n\nfrom ray.train import Trainer", 3, "Use TensorflowTrainer"),
        ("from ray.tune.suggest.hyperopt import HyperOptSearch", 1, "ray.tune.search"),
        ("from ray import train as t\n!ls\nt.Trainer('torch')", 3, "ray.train.Trainer"),
        ("%%time\nimport ray.util.sgd.tf", 2, "TFTrainer"),
        ("%%distributed\nx = 1\nimport awsglue", 3, "Spark"),
        ("ds.write_datasource(mine)", 1, "write_datasink"),
        ("x = 1\nprint 'a'", 2, "not valid Python"),
        ("%glue_ray\n%additional_python_modules six, ray[ml]==2.4.0", 2, "cannot be met"),
        ('%%configure\n{"--pip-install": "Ray<2.5"}', 1, "cannot be met"),
        ("x = 1\n%pip install -q 'ray[air] == 2.4.0' six", 2, "cannot be met"),
        ("!python -m pip install ray==2.4.0  # as on Glue", 1, "cannot be met"),
        ("%%bash\nls\npip3 install ray~=2.4.0", 1, "cannot be met"),
        ("ray.init(\n runtime_env={'pip': ['ray==2.4.0']})", 2, "cannot be met"),
        ("from ray.rllib.agents import ppo\nppo.PPOTrainer()", 1, "ray.rllib.algorithms"),
        ("from ray.train.huggingface import TransformersTrainer", 1, "Use TorchTrainer"),
        # No table lists these.
        ("from ray.rllib.algorithms.a3c import A3CConfig", 1, "has no ray.rllib.algorithms.a3c"),
        ("from ray import tune\n\ntune.durable(f)", 3, "has no ray.tune.durable"),
        ("import ray.air\nray.air.session.nothing()", 2, "has no"),
        ("def f():\n    return ray.data.Dataset.nothing", 2, "has no"),
    ],
)
def test_what_will_not_run(cell, line, text):
    (finding,) = CellChecker().check(cell)
    assert (finding.line, finding.stops) == (line, True)
    assert text in finding.message


@pytest.mark.parametrize(
    "cell",
    [
        "%glue_ray\n%session_id_prefix a-\n%additional_python_modules ray[ml],tensorflow",
        "%glue_version 4.0\n%worker_type Z.2X\n%stop_session\n%delete_session\n%status",
        "%number_of_workers {n}",
        '"""\nimport awsglue\n%etl\n"""',
        "%%bash\nimport awsglue (",
        "!pip list\nfiles = !ls\nawait thing()\n%matplotlib inline",
        "import json as ray\nray.train.Trainer",
        "%additional_python_modules ray>=2.4, Kit\n%pip install other==1\nimport kit, other",
        "%additional_python_modules ray==2.4.0; python_version < '3'",
        "from ray import train\ntrain, test = train.get_context(), 2\ntrain.head()",
        "from ray.air import session\ndef f(session): session.client()\nsession.report({})",
        "from ray import data\n[data.shape for data in rows]\nray.data.own_mark = 1",
        "from ray.data.dataset import Dataset\nDataset.repeat, ray.ObjectRef, ray.__version__",
    ],
)
def test_what_runs(cell):
    assert CellChecker().check(cell) == []


def test_names_carry_over_between_cells():
    checker = CellChecker()
    assert checker.check("from ray.air import session, Checkpoint\nn = 2") == []
    assert checker.check('%%configure\n{"number_of_workers": n}') == []
    (finding,) = checker.check("session.report({})\nray.data.range(3)\nray.data.range(4)")
    assert (finding.line, finding.stops) == (2, False)
    assert checker.coverage.old_names == ["ray.air.Checkpoint", "ray.air.session.report"]


def test_ray_is_not_imported():
    code = """
import sys, glue_ray_magics.cli.migrate as migrate
print(migrate.CellChecker().check("import ray.train.torch"), "ray" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] False\n"


@pytest.mark.parametrize(
    ("cell", "stops", "text"),
    [
        ("%glue_ray\nimport awswrangler as wr", False, "The session installs it"),
        ("%glue_version 4.0\nimport modin.pandas", False, "The session installs it"),
        ("import awswrangler", True, "%glue_packages on"),
        ("%glue_ray\n%glue_packages off\nimport awswrangler", True, "%glue_packages on"),
        ("%glue_ray\nimport kit", False, "kit is not installed here"),
        ("try:\n    import ray.tune.suggest\nexcept ImportError:\n    pass", False, "removed"),
        ("%cluster http://head:8265\n%pip install ray==2.4.0", False, "cannot be met"),
    ],
)
def test_what_depends_on_the_session(cell, stops, text):
    (finding,) = CellChecker().check(cell)
    assert (finding.stops, text in finding.message) == (stops, True)


def test_the_report_names_what_was_not_checked(path, capsys):
    cells = (
        "import numpy as np\nfrom ray.tune import *\nnp.float, ray.get, ray.ObjectRef.nil",
        "%number_of_workers {n}\n%run other.py\n%pip install -r absent.txt",
        "%%writefile job.py\nimport awsglue",
    )
    content = notebook(*cells, "import awsglue")
    content["cells"][3]["cell_type"] = "Code"
    path.write_text(json.dumps(content))
    assert run("--check", path) == 0
    _, checked, unchecked = capsys.readouterr().out.splitlines()
    assert "with nothing found" in checked
    assert "2 Ray names against Ray " in checked
    assert unchecked.removeprefix("  not checked: ").split("; ")[:-1] == [
        "the names from ray.tune",
        "ray.ObjectRef.nil",
        "%number_of_workers with variables",
        "the code of %run",
        "absent.txt",
        "the body of %%writefile",
        "cell 4, whose type Jupyter does not know",
        "the names in numpy",
    ]


def test_files_are_found_beside_the_notebook(path, capsys):
    (path.parent / "lib").mkdir()
    (path.parent / "lib" / "helpers.py").touch()
    (path.parent / "lib" / "all.txt").write_text("-r all.txt\n-r pins.txt")
    (path.parent / "lib" / "pins.txt").write_text("ray==2.4.0 \\\n --hash=sha256:0", "utf-16")
    cells = ("%working_dir lib", "import helpers", "%pip install -r lib/all.txt")
    path.write_text(json.dumps(notebook(*cells)))
    assert run("--check", path) == 1
    (finding,) = [line for line in capsys.readouterr().out.splitlines() if ", line " in line]
    assert finding.startswith("  cell 3, line 1: will not run: ray==2.4.0 cannot be met")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_a_job_script_is_checked_and_left_alone(tmp_path, capsys, encoding):
    first = "# coding: latin-1" if encoding == "latin-1" else "#!/usr/bin/env python"
    content = f"{first}\r\n# café\r\nimport ray.rllib.agents\r\n".encode(encoding)
    script = tmp_path / "job.py"
    script.write_bytes(content)
    assert (run(script), run("--check", script)) == (0, 1)
    assert "\n  line 3: will not run: Ray removed ray.rllib.agents" in capsys.readouterr().out
    assert script.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("job.py", "x = 1".encode("utf-16"), "Save the file as UTF-8"), ("job", b"x = 1", "in .py")],
)
def test_a_script_that_cannot_be_read(tmp_path, capsys, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert run(tmp_path / name) == 2
    assert cause in capsys.readouterr().err


def test_an_ascii_locale(path):
    cells = ("%number_of_workers zwölf", "import données\n%pip install -r é.txt")
    path.write_text(json.dumps(notebook(*cells), ensure_ascii=False), "utf-8")
    done = subprocess.run(
        [sys.executable, "-m", "glue_ray_magics.cli", "migrate", path],
        env={**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert rb"cannot take 'zw\xf6lf'" in done.stdout
    assert "zwölf" in path.read_text("utf-8")
