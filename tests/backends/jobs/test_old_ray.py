"""Ray 2.4.0 on Python 3.9, with no ipykernel, from a notebook environment that has no Ray."""

import json
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.backends.jobs.cells import on_each_node
from tests.backends.jobs.cluster import OLD_PYTHON, OLD_WHEELS, ROOT, stock_cluster
from tests.cluster.environment.index import build_wheel
from tests.support.notebook import Notebook
from tests.support.session_files import check_pip, check_working_dir

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not OLD_WHEELS.exists(), reason="needs scripts/setup-old-ray.sh"),
]


def installed():
    return sorted(path.name for path in OLD_PYTHON.parents[1].glob("lib/*/site-packages/*"))


@pytest.fixture(scope="module")
def kernel_without_ray(tmp_path_factory):
    folder = tmp_path_factory.mktemp("no-ray")
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.partition("-")[0] != "ray":
            (site / path.name).symlink_to(path)
    python = str(folder / "bin/python")
    assert subprocess.run([python, "-c", "import ray"], capture_output=True).returncode
    spec = json.loads((ROOT / "kernelspec/kernel.json").read_text())
    (folder / "kernels/no_ray").mkdir(parents=True)
    spec["argv"][0] = python
    (folder / "kernels/no_ray/kernel.json").write_text(json.dumps(spec))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(folder))
        yield "no_ray"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Ray's own Python is not the one on the PATH, as when a service manager starts it.
    variables = {"PIP_NO_INDEX": "1", "PATH": f"{sysconfig.get_path('scripts')}:/usr/bin:/bin"}
    folder = tmp_path_factory.mktemp("cluster")
    with stock_cluster(folder, python=OLD_PYTHON, token=False, variables=variables) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def old(cluster, kernel_without_ray, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("notebook"), installed()
    with Notebook(folder, cluster.variables, kernel_name=kernel_without_ray) as notebook:
        notebook.without_an_index = notebook.fail("print(1)")
        notebook.run("%%configure\n" + json.dumps({"--PIP_FIND_LINKS": str(OLD_WHEELS)}))
        wheel = build_wheel(folder, "sent", "1.0")
        notebook.run(f"%min_workers 2\n%additional_python_modules matplotlib,{wheel}\nimport sys")
        yield notebook
        notebook.run("%stop_session")
    cluster.assert_clean()
    assert installed() == before


def test_with_no_index_the_error_lists_what_the_image_needs(old):
    assert old.without_an_index.ename == "PackageError"
    assert "-m pip install 'ipykernel" in old.without_an_index.evalue


def test_cells_run_on_the_clusters_own_python_and_ray(old):
    assert old.evaluate("(ray.__version__, sys.version_info[:2])") == ("2.4.0", (3, 9))
    assert old.run("6 * 7").value == "42"


def test_errors(old):
    failed = old.fail("def divide():\n    return 1 / 0\ndivide()")
    assert failed.ename == "ZeroDivisionError"
    assert "return 1 / 0" in failed.traceback


def test_plots(old):
    plotted = old.run("import matplotlib.pyplot as plt\nplt.plot([1, 2]);")
    assert any("image/png" in each for each in plotted.displays)


def test_interrupt(old):
    old.run("import time\nkept = 5\nsleep = ray.remote(lambda: time.sleep(99))")
    cell = old.start("print('begun')\nray.get(sleep.remote())")
    old.wait_for(lambda: "begun" in cell.stdout, result=cell)
    old.interrupt()
    assert old.finish(cell, 30).ename == "KeyboardInterrupt"
    assert old.evaluate("kept") == 5


def test_push_and_pull(old):
    old.run("%%local\nimport pandas\nframe = pandas.DataFrame({'x': range(300_000)})")
    old.run("%push frame\ndoubled = frame * 2")
    old.run("%pull doubled")
    assert old.run("%%local\ndoubled.equals(frame * 2)").value == "True"


def test_packages_reach_both_nodes(old, tmp_path):
    assert len(set(on_each_node(old, "__import__('sent').__file__"))) == 2
    check_pip(old, tmp_path)


def test_the_working_folder_reaches_both_nodes(old, tmp_path):
    check_working_dir(old, tmp_path)


def test_variables_and_the_folder_reach_both_nodes(old):
    old.run("import os\nfirst = os.getcwd()\n%env STAGE=trial\n%cd -q /usr")
    seen = on_each_node(old, "(os.getenv('STAGE'), os.getcwd())")
    old.run("os.chdir(first)\ndel os.environ['STAGE']")
    assert seen == [("trial", "/usr")] * 2


def test_status(old):
    assert "2.4.0" in old.run("%status").text
